"""Choosing between models and between methods."""
