"""The embedded VLM worker: one transformers model behind vLLM's chat completions dialect."""
