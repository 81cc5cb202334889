"""The part of a family that says how the posterior is drawn."""


class Sampler:
    """What each family's own `sampler.py` supplies."""
