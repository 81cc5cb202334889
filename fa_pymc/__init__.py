"""Gaussian factor analysis for PyMC."""
