"""Checking observations, and summarising them as moments."""
