"""From a PyMC distribution to a `Tabulated` prior."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pymc.printing import str_for_dist
from pymc.pytensorf import rvs_in_graph
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.spec.tabulated import Tabulated, tabulate

UNCOMPILED = "FAST_COMPILE"  # the density is called too few times to be worth compiling
# In log density. Chains cross a deeper one so seldom that all may stay on one side, and agree.
DEEPEST_VALLEY = 5


def from_distribution(distribution: Any) -> Tabulated:
    """The prior, or a ValueError that says why this cannot be one."""
    if not isinstance(distribution, Tensor) or not rvs_in_graph(distribution):
        raise ValueError(
            "uniquenesses must be a PyMC distribution, such as pm.InverseGamma.dist(1.1, 0.05); "
            f"got {distribution!r}."
        )
    label, shape = _label(distribution), tuple(distribution.shape.eval(mode=UNCOMPILED).tolist())
    is_joint = getattr(distribution.owner.op, "ndim_supp", 0) or len(shape) > 1
    if is_joint or not distribution.dtype.startswith("float"):
        raise ValueError(
            "uniquenesses must be a continuous distribution of one positive value, or a vector of "
            f"independent ones with an entry for each variable; got {label} with shape {shape}."
        )
    size = int(np.prod(shape))
    values = pt.tensor("values", dtype="float64", shape=(None, size))
    logp = pm.logp(distribution, values, warn_rvs=False)
    if rvs_in_graph(logp):
        raise ValueError(
            f"The parameters of {label} must be numbers. For a prior on a prior's parameters, "
            "write the model in PyMC, with FactorNormal."
        )
    function = pm.compile([values], logp, mode=UNCOMPILED)

    def log_density(at: Array) -> Array:
        with np.errstate(all="ignore"):  # it is tried outside its support
            return function(at)

    prior = tabulate(log_density, size, label)
    if not prior.is_proper:
        raise ValueError(f"A prior must integrate to 1, and {label} does not. Use a proper one.")
    if prior.deepest_valley > DEEPEST_VALLEY:
        raise ValueError(
            f"{label} has separate peaks, with a valley that the sampler would not cross. Widen "
            "them until they overlap, or compare the evidence under each by itself."
        )
    is_variable = isinstance(distribution.owner.op, MeasurableOp)  # and no function of one
    return replace(prior, source=distribution if is_variable else None)


def _label(distribution: Tensor) -> str:
    """The family alone: PyMC keeps parameters in forms of its own, such as a rate's inverse."""
    if not isinstance(distribution.owner.op, MeasurableOp):
        return "a transformed distribution"
    return str(str_for_dist(distribution, include_params=False)).split(" ~ ")[-1]
