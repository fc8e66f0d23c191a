"""Evaluate, then align. Nothing here knows of HTTP, a wire format or metrics."""
