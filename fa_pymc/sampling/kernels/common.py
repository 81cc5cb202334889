"""What several kernels use: linear algebra, changes of variables, and priors.

Compiled code takes a prior in one of two forms, so that a new prior compiles nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import kernel
from fa_pymc.spec.priors import Gamma
from fa_pymc.spec.tabulated import Rescaled, Tabulated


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
def cholesky(matrix: Array, share: float) -> Array:
    """The lower Cholesky factor of `matrix` less this share of its diagonal.

    Only the lower triangle is read. As in PyTensor, the result is all NaN if there is no factor.
    """
    size = len(matrix)
    root = np.zeros((size, size))
    for i in range(size):
        for j in range(i + 1):
            rest = matrix[i, j]
            for c in range(j):
                rest -= root[i, c] * root[j, c]
            root[i, j] = rest / root[j, j] if j < i else math.sqrt(rest - share * matrix[i, i])
        if not root[i, i] > 0:
            return np.full((size, size), np.nan)
    return root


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
    """The map of `transforms.py`: the variance, its slope, log(slope/transition), and its slope."""
    excess, capped = (0.0, 0.0) if math.isinf(cap) else softplus(u - cap)
    positive, slope = softplus(u - excess)
    return (
        lower + transition * positive,
        transition * slope * (1 - capped),
        u - 2 * excess - positive,
        (1 - slope) * (1 - capped) - capped,
    )


class StudentT(NamedTuple):
    """A prior on a vector x that is a function of q = Σ precisionᵢ xᵢ².

    It is the multivariate t, log_peak − (ν + size)/2 × log(1 + q/ν), or for ν = ∞ the normal,
    log_peak − q/2. Entries with precision 0 are not part of it.
    """

    precisions: Array
    degrees_of_freedom: float
    size: int
    log_peak: float


def as_student_t(prior: Any, included: Array) -> StudentT:
    """A prior of `spec.priors` on those entries of a vector where `included` is True."""
    size, precisions = int(included.sum()), np.zeros(len(included))
    precisions[included] = np.ravel(prior.scale) ** -2.0
    return StudentT(
        precisions=precisions,
        degrees_of_freedom=float(prior.degrees_of_freedom),
        size=size,
        log_peak=float(prior.log_density(np.zeros(size))),
    )


class Positive(NamedTuple):
    """A prior on single values: the arrays of a `Tabulated`, moved as a `Rescaled` moves it.

    Without `edges` it is the Gamma, whose log density is constant + power × log x − rate × x.
    """

    lower: Array = np.zeros(0)
    upper: Array = np.zeros(0)
    edges: Array = np.zeros(0)
    coefficients: Array = np.zeros((0, 0, 0))
    constant: float = 0.0
    power: float = 0.0
    rate: float = 0.0
    location: float = 0.0
    scale: float = 1.0


def as_positive(prior: Gamma | Tabulated | Rescaled) -> Positive:
    if isinstance(prior, Rescaled):
        moved = {"location": float(prior.location), "scale": float(prior.scale)}
        return as_positive(prior.base)._replace(**moved)  # type: ignore[arg-type]
    if isinstance(prior, Tabulated):
        return Positive(prior.lower, prior.upper, prior.edges, prior.coefficients)
    constant = float(prior.log_density(np.ones(1))) + prior.rate
    return Positive(constant=constant, power=prior.shape - 1.0, rate=float(prior.rate))


@kernel
def student_t_log_density(prior: StudentT, values: Array, gradient: Array) -> float:
    """The log density at `values` (m,), adding its derivatives to `gradient`."""
    squares = 0.0
    for i in range(len(values)):
        squares += prior.precisions[i] * values[i] * values[i]
    nu = prior.degrees_of_freedom
    if math.isinf(nu):
        fall, weight = squares / 2, 1.0
    else:
        fall = (nu + prior.size) / 2 * math.log1p(squares / nu)
        weight = (nu + prior.size) / (nu + squares)
    for i in range(len(values)):
        gradient[i] -= weight * prior.precisions[i] * values[i]
    return prior.log_peak - fall


@kernel
def positive_log_density(prior: Positive, i: int, value: float) -> tuple[float, float]:
    """The log density of the prior's value number i, and its derivative."""
    if len(prior.edges) == 0:
        log_density = prior.constant + prior.power * math.log(value) - prior.rate * value
        return log_density, prior.power / value - prior.rate
    own = i if len(prior.lower) > 1 else 0
    value = (value - prior.location) / prior.scale
    below, above = value - prior.lower[own], prior.upper[own] - value
    if not (below > 0 and above > 0):
        return -math.inf, 0.0
    if math.isinf(below):
        t, of_t = math.asinh(value), 1 / math.sqrt(1 + value * value)
    else:
        t, of_t = math.log(below if math.isinf(above) else below / above), 1 / below + 1 / above
    piece, after = 0, len(prior.edges) - 1
    within = min(max(t, prior.edges[piece]), prior.edges[after])
    while after - piece > 1:
        middle = (piece + after) // 2
        if prior.edges[middle] < within:
            piece = middle
        else:
            after = middle
    half = (prior.edges[after] - prior.edges[piece]) / 2
    place, log_density, slope = (within - prior.edges[piece]) / half - 1, 0.0, 0.0
    for power in range(prior.coefficients.shape[2] - 1, -1, -1):
        slope = slope * place + log_density
        log_density = log_density * place + prior.coefficients[own, piece, power]
    slope /= half
    log_density += slope * (t - within) - math.log(abs(prior.scale))
    return log_density, slope * of_t / prior.scale
