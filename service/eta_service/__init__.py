"""What several ETA processes share."""
