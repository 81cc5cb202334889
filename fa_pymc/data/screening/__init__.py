"""Refusing data that are not what they seem, or that no factor model can fit."""
