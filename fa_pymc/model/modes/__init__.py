"""The modes of any PyMC model."""
