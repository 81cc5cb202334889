"""Variances are kept positive as transition × softplus(u), for an unbounded u.

Below the transition that is like exp(u), which suits a variance that may be near zero. Above it
the map is linear, which keeps a ridge such as λ² + ψ = constant straighter than log ψ would.

If a prior has bounds, the variance is lower + transition × softplus(u − softplus(u − cap)). That
nears the upper bound as it does the lower one, so the sampler meets no wall at either.
"""

from typing import Any

import numpy as np
from scipy.special import expit

from fa_pymc.data.arrays import Array

# Where softplus turns linear, in standard errors of the variance given all other parameters.
TRANSITION = 3.0
ALWAYS_LOG = 1e12  # a transition so far out that u is the log of the variance, less a constant


def inverse_softplus(x: Array) -> Array:
    return x + np.log(-np.expm1(-x))


def cap_for(transition: Array, lower: Any, upper: Any) -> Array:
    """∞ where there is no upper bound."""
    return inverse_softplus((upper - lower) / transition)


def from_variance(variance: Array, transition: Array, lower: Array, cap: Array) -> Array:
    """u."""
    capped = inverse_softplus((variance - lower) / transition)
    return capped - np.log(-np.expm1(capped - cap))


def variance_slope(u: Array, transition: Array, cap: Array) -> Array:
    """d variance/du."""
    return transition * expit(u - np.logaddexp(0, u - cap)) * expit(cap - u)
