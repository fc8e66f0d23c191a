"""The Responses API: one parser, one renderer, and the responses that are stored between them."""
