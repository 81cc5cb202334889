"""Gaussian factor analysis for PyMC: checked optima, exact posteriors and identification."""

import os
import signal
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if os.path.basename("".join(sys.argv[:1])) == "fa-pymc":
    # The imports below run before `cli.main` can; until then, Ctrl-C just ends the command.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

from fa_pymc import datasets
from fa_pymc.core.criteria import Rotation
from fa_pymc.core.priors import Priors
from fa_pymc.data.moments import Moments
from fa_pymc.workflow.compare import compare, parallel_analysis
from fa_pymc.workflow.evaluate import classify, log_likelihood, score
from fa_pymc.workflow.fit import ConvergenceWarning, fit
from fa_pymc.workflow.identify import identify
from fa_pymc.workflow.parameters import Parameters
from fa_pymc.workflow.replicates import bootstrap, simulation_study
from fa_pymc.workflow.result import Fit

if TYPE_CHECKING:
    from fa_pymc import plots
    from fa_pymc.data.files import read_table
    from fa_pymc.model.distribution import FactorNormal
    from fa_pymc.model.modes import find_map
    from fa_pymc.workflow.checks import predictive_checks
    from fa_pymc.workflow.diagnose import diagnose
    from fa_pymc.workflow.groups import extend, factor_scores
    from fa_pymc.workflow.methods import compare_methods
    from fa_pymc.workflow.posterior import covariance_draws
    from fa_pymc.workflow.rotate import align, rotate
    from fa_pymc.workflow.sample import build_model, laplace, sample
    from fa_pymc.workflow.storage import load, save
    from fa_pymc.workflow.verify import verify
    from fa_pymc.workflow.walks import profile, walk

# These need PyMC, ArviZ, xarray or Matplotlib, which take seconds to import.
_LAZY = {
    "data.files": ["read_table"],
    "model.distribution": ["FactorNormal"],
    "model.modes": ["find_map"],
    "workflow.checks": ["predictive_checks"],
    "workflow.diagnose": ["diagnose"],
    "workflow.groups": ["extend", "factor_scores"],
    "workflow.methods": ["compare_methods"],
    "workflow.posterior": ["covariance_draws"],
    "workflow.rotate": ["align", "rotate"],
    "workflow.sample": ["build_model", "laplace", "sample"],
    "workflow.storage": ["load", "save"],
    "workflow.verify": ["verify"],
    "workflow.walks": ["profile", "walk"],
}

__all__ = [
    "ConvergenceWarning", "FactorNormal", "Fit", "Moments", "Parameters", "Priors", "Rotation",
    "align", "bootstrap", "build_model", "classify", "compare", "compare_methods",
    "covariance_draws", "datasets", "diagnose", "extend", "factor_scores", "find_map", "fit",
    "identify", "laplace", "load", "log_likelihood", "parallel_analysis", "plots",
    "predictive_checks", "profile", "read_table", "rotate", "sample", "save", "score",
    "simulation_study", "verify", "walk",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("fa_pymc.plots")
    if name == "__version__":
        return import_module("importlib.metadata").version("fa-pymc")
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"fa_pymc.{module}"), name)
    raise AttributeError(f"module 'fa_pymc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
