"""Coordinates in which a posterior is near Gaussian."""
