"""Keeps values for a while, each for its owner alone: in this process, or in Valkey."""
