"""Variances are kept positive as transition × softplus(u), for an unbounded u.

Below the transition that is like exp(u), which suits a variance that may be near zero. Above it
the map is linear, which keeps a ridge such as λ² + ψ = constant straighter than log ψ would.
"""

import numpy as np

from fa_pymc.data.arrays import Array

# Where softplus turns linear, in standard errors of the variance given all other parameters.
TRANSITION = 3.0
ALWAYS_LOG = 1e12  # a transition so far out that u is the log of the variance, less a constant


def inverse_softplus(x: Array) -> Array:
    return x + np.log(-np.expm1(-x))
