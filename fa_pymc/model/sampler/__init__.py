"""NUTS for the package's own models."""
