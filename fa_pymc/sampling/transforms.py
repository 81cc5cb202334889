"""Two changes of variables that every kind of model uses: for variances, and for whitening.

Variances are kept positive as transition × softplus(u), for an unbounded u.

Below the transition that is like exp(u), which suits a variance that may be near zero. Above it
the map is linear, which keeps a ridge such as λ² + ψ = constant straighter than log ψ would.

If a prior has bounds, the variance is lower + transition × softplus(u − softplus(u − cap)). That
nears the upper bound as it does the lower one, so the sampler meets no wall at either.

Whitening undoes a posterior's correlations, with a matrix that differs from I in few directions.
"""

from typing import Any

import numpy as np
from scipy.special import expit

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.common import LowRankUpdate

# Where softplus turns linear, in standard errors of the variance given all other parameters.
TRANSITION = 3.0
ALWAYS_LOG = 1e12  # a transition so far out that u is the log of the variance, less a constant

# Directions whose curvature is within this factor of 1 are left alone: whitening them would cost
# more in each gradient than it saves in steps.
NEAR_ONE = 1.1
# A direction with less curvature is no wider for it, since a ridge that long is seldom straight.
LEAST_CURVATURE = 1e-3


def inverse_softplus(x: Array) -> Array:
    return x + np.log(-np.expm1(-x))


def cap_for(transition: Array, lower: Any, upper: Any) -> Array:
    """The cap on u that gives this upper bound; ∞ where there is none."""
    return inverse_softplus((upper - lower) / transition)


def from_variance(variance: Array, transition: Array, lower: Array, cap: Array) -> Array:
    """The unbounded u that gives this variance."""
    capped = inverse_softplus((variance - lower) / transition)
    return capped - np.log(-np.expm1(capped - cap))


def variance_slope(u: Array, transition: Array, cap: Array) -> Array:
    """The derivative of the variance in u."""
    return transition * expit(u - np.logaddexp(0, u - cap)) * expit(cap - u)


def no_whitening(size: int) -> LowRankUpdate:
    return LowRankUpdate(np.zeros((size, 1)), np.zeros((size, 1)))


def inverse_root(curvature: Array, near_one: float = NEAR_ONE) -> LowRankUpdate:
    """The whitening matrix: about `curvature`^(−1/2), which has ones on its diagonal."""
    values, vectors = np.linalg.eigh(curvature)
    values = np.maximum(np.abs(values), LEAST_CURVATURE)
    kept = (values > near_one) | (values < 1 / near_one)
    if not kept.any():
        return no_whitening(len(values))
    return LowRankUpdate(vectors[:, kept] * (values[kept] ** -0.5 - 1), vectors[:, kept])


def unwhiten(update: LowRankUpdate, vectors: Array) -> Array:
    """The inverse of the matrix times each of `vectors` (..., size), by Woodbury's identity."""
    left, right = update
    inner = np.linalg.inv(np.eye(left.shape[1]) + left.T @ right)
    return vectors - vectors @ right @ inner @ left.T


def log_det(update: LowRankUpdate) -> float:
    left, right = update
    return float(np.linalg.slogdet(np.eye(left.shape[1]) + right.T @ left).logabsdet)
