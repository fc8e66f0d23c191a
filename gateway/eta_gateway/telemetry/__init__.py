"""What the gateway tells its operator about each request."""
