"""Fitting, verifying and sampling the Student t family."""
