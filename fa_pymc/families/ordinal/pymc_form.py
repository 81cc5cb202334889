"""The ordinal family: the model in PyMC and PyTensor."""

from dataclasses import dataclass

from fa_pymc.data.items import Coding
from fa_pymc.families.pymc_form import PyMCForm


@dataclass(frozen=True)
class OrdinalPyMCForm(PyMCForm):
    coding: Coding
