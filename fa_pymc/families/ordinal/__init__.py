"""Ordinal items: a Gaussian factor model behind thresholds."""
