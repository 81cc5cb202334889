"""From a PyMC distribution to a `Tabulated` prior, and back to a variable of a PyMC model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.abstract import MeasurableOp
from pymc.printing import str_for_dist
from pymc.pytensorf import rvs_in_graph
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.spec.tabulated import DEGREE, Tabulated, bounded, tabulate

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


def as_variable(prior: Tabulated, name: str, dims: str) -> Tensor:
    """In the current model: the user's own distribution if it is at hand, or else its pieces."""
    model = pm.modelcontext(None)
    size = len(model.coords[dims])
    transform = pm.distributions.transforms.Interval(bounds_fn=lambda *_: prior.support)
    if not prior.lower.any() and np.isinf(prior.upper).all():
        transform = pm.distributions.transforms.log
    if prior.source is not None and prior.source.dtype == pytensor.config.floatX:
        variable = change_dist_size(prior.source, (size,))
        return model.register_rv(variable, name, dims=dims, default_transform=transform)
    return pm.CustomDist(
        name,
        logp=lambda value: _log_density(prior, value),
        random=lambda rng, size: prior.draw(rng, tuple(size)),
        support_point=lambda rv, size: pt.full(size, bounded(0.0, *prior.support)),
        dims=dims,
        default_transform=transform,
    )


def _log_density(prior: Tabulated, values: Tensor) -> Tensor:
    """`Tabulated.log_densities` as a graph."""
    lower, upper, edges = prior.lower, prior.upper, pt.as_tensor(prior.edges)
    is_open = np.isinf(upper)
    t = pt.log(values - lower) - pt.log(pt.where(is_open, 1, np.where(is_open, 0, upper) - values))
    within = pt.clip(t, prior.edges[0], prior.edges[-1])
    piece = pt.sum(within[..., None] > prior.edges[1:-1], axis=-1)
    half = (edges[piece + 1] - edges[piece]) / 2
    place = (within - edges[piece]) / half - 1
    coefficients = pt.as_tensor(prior.coefficients)[np.arange(len(lower)), piece]
    value, slope = pt.zeros_like(t), pt.zeros_like(t)
    for power in range(DEGREE, -1, -1):
        value, slope = value * place + coefficients[..., power], slope * place + value
    value += slope / half * (t - within)
    return pt.where((values > lower) & (values < upper), value, -np.inf)


def _label(distribution: Tensor) -> str:
    """The family alone: PyMC keeps parameters in forms of its own, such as a rate's inverse."""
    if not isinstance(distribution.owner.op, MeasurableOp):
        return "a transformed distribution"
    return str(str_for_dist(distribution, include_params=False)).split(" ~ ")[-1]
