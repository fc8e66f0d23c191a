"""The HTTP side: access, the one endpoint, and the protocols that it speaks."""
