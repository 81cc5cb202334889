"""Multivariate normal observations."""
