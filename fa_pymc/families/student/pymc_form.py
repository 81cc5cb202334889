"""The student family: the model in PyMC and PyTensor."""

from dataclasses import dataclass

from fa_pymc.families.pymc_form import PyMCForm


@dataclass(frozen=True)
class StudentPyMCForm(PyMCForm):
    pass
