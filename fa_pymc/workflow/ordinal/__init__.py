"""Fits, comparisons and posteriors for ordinal items."""
