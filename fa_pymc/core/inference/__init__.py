"""Sampling errors of estimates."""
