"""A Llama with a prefix cache, for the reward guard and the embedded worker. It needs torch."""
