"""The normal family: the model in PyMC and PyTensor."""

from dataclasses import dataclass

from fa_pymc.families.pymc_form import PyMCForm


@dataclass(frozen=True)
class NormalPyMCForm(PyMCForm):
    pass
