"""Optimisers for the exploratory model, and the search over their starts."""
