"""The part of a family that says the distribution of single observations, given the parameters."""


class Distribution:
    """What each family's own `distribution.py` supplies."""
