"""The part of a family that says the model in PyMC and PyTensor."""


class PyMCForm:
    """What each family's own `pymc_form.py` supplies."""
