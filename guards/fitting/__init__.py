"""Fits and measures the lite reward model. It is not part of the wheel."""
