"""Small pieces of algebra that both densities use."""

import math
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import kernel


class LowRankUpdate(NamedTuple):
    """The p × p matrix I + left rightᵀ, from two (p, r) factors."""

    left: Array
    right: Array


@kernel
def multiply(left: Array, right: Array, matrix: Array) -> None:
    """Replace `matrix` (p, c) by (I + left rightᵀ) times it. Swap the factors to transpose."""
    change = np.dot(left, np.dot(right.T, matrix))
    for j in range(matrix.shape[0]):
        for a in range(matrix.shape[1]):
            matrix[j, a] += change[j, a]


@kernel
def softplus(u: float) -> tuple[float, float]:
    """log(1 + eᵘ) and its derivative, without overflow. The derivative's log is u − softplus(u)."""
    small = math.exp(-abs(u))
    if u > 0:
        return u + math.log1p(small), 1 / (1 + small)
    return math.log1p(small), small / (1 + small)


@kernel
def to_variance(
    u: float, transition: float, lower: float, cap: float
) -> tuple[float, float, float, float]:
    """The map of `positive.py`: the variance, its slope, log(slope/transition), and its slope."""
    excess, capped = (0.0, 0.0) if math.isinf(cap) else softplus(u - cap)
    positive, slope = softplus(u - excess)
    return (
        lower + transition * positive,
        transition * slope * (1 - capped),
        u - 2 * excess - positive,
        (1 - slope) * (1 - capped) - capped,
    )
