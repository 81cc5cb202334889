"""Rotation criteria, their optimiser, and the alignment of draws."""
