"""PyMC distributions for users' own models."""
