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
from fa_pymc.spec.tabulated import LogDensity, Rescaled, Tabulated, tabulate, tabulate_anywhere

UNCOMPILED = "FAST_COMPILE"  # the density is called too few times to be worth compiling
# In log density. Chains cross a deeper one so seldom that all may stay on one side, and agree.
DEEPEST_VALLEY = 5
N_DRAWS = 21  # which say roughly where a distribution lies


def from_distribution(distribution: Any) -> Tabulated:
    """The prior of the uniquenesses, or a ValueError that says why this cannot be one."""
    shape = _shape(distribution, "uniquenesses", "pm.InverseGamma.dist(1.1, 0.05)")
    if shape is None or len(shape) > 1:
        raise ValueError(
            "uniquenesses must be a continuous distribution of one positive value, or a vector of "
            f"independent ones with an entry for each variable; got {_label(distribution)} with "
            f"shape {_evaluated_shape(distribution)}."
        )
    size = int(np.prod(shape))
    prior = tabulate(_log_density(distribution, size), size, _label(distribution))
    _check_shape_of_density(prior)
    return replace(prior, source=_source(distribution))


def term_prior(distribution: Any, term: str) -> Rescaled:
    """The prior of one term, or a ValueError that says why this cannot be one."""
    if _shape(distribution, f"The prior of {term}", "pm.Normal.dist(1, 0.5)") != ():
        raise ValueError(
            f"The prior of {term} must be a continuous distribution of one value; got "
            f"{_label(distribution)} with shape {_evaluated_shape(distribution)}."
        )
    try:
        log_density = _log_density(distribution, 1)
        prior = tabulate_anywhere(log_density, *_bulk(distribution), _label(distribution))
        _check_shape_of_density(prior.base)
    except ValueError as error:
        raise ValueError(f"For the prior of {term}: {error}") from None
    return replace(prior, source=_source(distribution))


def _shape(distribution: Any, subject: str, example: str) -> tuple[int, ...] | None:
    """The distribution's shape; None unless its values are continuous and independent."""
    if not isinstance(distribution, Tensor) or not rvs_in_graph(distribution):
        raise ValueError(
            f"{subject} must be a PyMC distribution, such as {example}; got {distribution!r}."
        )
    if getattr(distribution.owner.op, "ndim_supp", 0) or not distribution.dtype.startswith("float"):
        return None
    return _evaluated_shape(distribution)


def _evaluated_shape(distribution: Tensor) -> tuple[int, ...]:
    return tuple(distribution.shape.eval(mode=UNCOMPILED).tolist()) if distribution.ndim else ()


def _log_density(distribution: Tensor, size: int) -> LogDensity:
    values = pt.tensor("values", dtype="float64", shape=(None, size))
    logp = pm.logp(distribution, values, warn_rvs=False)
    if rvs_in_graph(logp):
        raise ValueError(
            f"The parameters of {_label(distribution)} must be numbers. For a prior on a prior's "
            "parameters, write the model in PyMC, with FactorNormal."
        )
    function = pm.compile([values], logp, mode=UNCOMPILED)

    def log_density(at: Array) -> Array:
        with np.errstate(all="ignore"):  # it is tried outside its support
            return function(at)

    return log_density


def _bulk(distribution: Tensor) -> tuple[float, float]:
    """A rough centre and spread; 0 and 1 for a distribution that has no draws."""
    try:
        draws = pm.draw(distribution, N_DRAWS, random_seed=0, mode=UNCOMPILED)
    except (NotImplementedError, ValueError):
        return 0.0, 1.0
    low, center, high = np.quantile(draws, [0.25, 0.5, 0.75]).tolist()
    return (center, high - low) if 0 < high - low < np.inf else (0.0, 1.0)


def _check_shape_of_density(prior: Tabulated) -> None:
    if not prior.is_proper:
        raise ValueError(
            f"A prior must integrate to 1, and {prior.label} does not. Use a proper one."
        )
    if prior.deepest_valley > DEEPEST_VALLEY:
        raise ValueError(
            f"{prior.label} has separate modes, and the sampler would not move between them. Widen "
            "them until they overlap, or compare the marginal likelihoods under each by itself."
        )


def _source(distribution: Tensor) -> Tensor | None:
    """A function of a random variable cannot be a model's free variable."""
    return distribution if isinstance(distribution.owner.op, MeasurableOp) else None


def _label(distribution: Tensor) -> str:
    """The family alone: PyMC keeps parameters in forms of its own, such as a rate's inverse."""
    if not isinstance(distribution.owner.op, MeasurableOp):
        return "a transformed distribution"
    return str(str_for_dist(distribution, include_params=False)).split(" ~ ")[-1]
