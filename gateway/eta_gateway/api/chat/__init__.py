"""Chat completions: one parser and one renderer."""
