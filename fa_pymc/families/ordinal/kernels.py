"""The loops over every cell, compiled by Numba. They hold no GIL, so chains can share the cores.

Ordinal item j answers c where aⱼᵀf + ε lies between `cuts[j, c]` and `cuts[j, c + 1]`, for a
standard normal ε. A continuous one, divided by its residuals' spread, is aⱼᵀf + ε itself.
`answers` (n, p) has each cell's category, or MISSING, or CONTINUOUS.

Compiled code may use only what is defined in this file, since the cache watches no other.
"""

import math

import numpy as np
from numba.extending import register_jitable
from scipy.special import ndtr

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import compiled

MISSING, CONTINUOUS = -1, -2
# Φ and φ come from a table and three terms of Taylor's series, to about nine digits. That is
# several times quicker than erfc and exp. Beyond the table's reach, Φ underflows.
REACH, PER_UNIT = 37, 128
_GRID = np.linspace(-REACH, REACH, 2 * REACH * PER_UNIT + 1)
_TABLE = np.column_stack([ndtr(_GRID), np.exp(-(_GRID**2) / 2) / np.sqrt(2 * np.pi)])
NEAR_UNDERFLOW = 1e-100  # a product of probabilities goes into its logarithm before it gets there
LEAST_PROBABILITY = 1e-200
TAIL = 0.4  # beyond this, exponential proposals are accepted more often than normal ones
NARROW = 2.0  # an interval about zero that is narrower takes uniform proposals

helper = register_jitable(error_model="numpy", inline="always")


@helper
def _cdf_and_density(x: float) -> tuple[float, float]:
    x = min(max(x, -REACH), REACH)
    index = np.uint32((x + REACH) * PER_UNIT + 0.5)
    node = index * (1 / PER_UNIT) - REACH
    step, density = x - node, _TABLE[index, 1]
    first, second = -node * step, (node * node - 1) * step * step * 0.5
    cdf = _TABLE[index, 0] + density * step * (1 + first * 0.5 + second * (1 / 3))
    third = first * (node * node - 3) * step * step * (1 / 6)
    return cdf, density * (1 + first + second + third)


@helper
def _interval(lower: float, upper: float) -> tuple[float, float, float]:
    """Φ(upper) − Φ(lower), and φ at each end. Above zero it is reflected, to keep its digits."""
    sign = math.copysign(1.0, -(lower + upper))
    below, at_lower = _cdf_and_density(sign * lower)
    above, at_upper = _cdf_and_density(sign * upper)
    return max(sign * (above - below), LEAST_PROBABILITY), at_lower, at_upper


@register_jitable
def truncated_normal(lower: float, upper: float, rng: np.random.Generator) -> float:
    """By rejection, from whichever proposal suits the interval (Robert, 1995)."""
    sign = 1.0
    if lower + upper < 0:
        lower, upper, sign = -upper, -lower, -1.0
    nearest, width = max(lower, 0.0), upper - lower
    if width * (1 + nearest) < NARROW:
        while True:
            x = lower + width * rng.random()
            if 2 * rng.standard_exponential() > x * x - nearest * nearest:
                return sign * x
    if lower > TAIL:
        rate = (lower + math.sqrt(lower * lower + 4)) / 2
        while True:
            x = lower + rng.standard_exponential() / rate
            if x < upper and 2 * rng.standard_exponential() > (x - rate) ** 2:
                return sign * x
    while True:
        x = rng.standard_normal()
        if lower > 0:
            x = abs(x)
        if lower < x < upper:
            return sign * x


@compiled
def redraw_factors(
    answers: Array,
    residuals: Array,
    loadings: Array,
    cuts: Array,
    roots: Array,
    missingness: Array,
    persistence: float,
    factors: Array,
    rng: np.random.Generator,
) -> None:
    """Draw each row's latent responses z given its `factors`, and then those given z, in place.

    Given z, the factors are N(RRᵀAᵀz, RRᵀ), where R is the root for the row's missing cells. Their
    departure from that mean is correlated by `persistence` with the one before. `residuals` has
    the z of the continuous cells.
    """
    (n, p), k = answers.shape, factors.shape[1]
    total, white, fresh = np.empty(k), np.empty(k), math.sqrt(1 - persistence**2)
    for i in range(n):
        total[:] = 0
        for j in range(p):
            answer = answers[i, j]
            if answer == MISSING:
                continue
            if answer == CONTINUOUS:
                response = residuals[i, j]
            else:
                predictor = 0.0
                for a in range(k):
                    predictor += loadings[j, a] * factors[i, a]
                lower, upper = cuts[j, answer] - predictor, cuts[j, answer + 1] - predictor
                response = predictor + truncated_normal(lower, upper, rng)
            for a in range(k):
                total[a] += loadings[j, a] * response
        pattern = missingness[i]
        for b in range(k):
            white[b] = fresh * rng.standard_normal()
            for a in range(k):
                white[b] += (1 - persistence) * roots[pattern, a, b] * total[a]
        for a in range(k):
            factors[i, a] *= persistence
            for b in range(k):
                factors[i, a] += roots[pattern, a, b] * white[b]


@compiled
def integrate_rows(
    answers: Array,
    residuals: Array,
    loadings: Array,
    cuts: Array,
    modes: Array,
    roots: Array,
    nodes: Array,
    log_weights: Array,
) -> Array:
    """log Σ over the nodes u (m, k) of weight · exp(−|f|²/2) · P(row | f), at f = mode + Ru.

    A continuous cell adds only −(z − aᵀf)²/2 to log P.
    """
    (n, p), (m, k) = answers.shape, nodes.shape
    found, factors = np.empty(n), np.empty((k, m))
    logs, products, predictors = np.empty(m), np.empty(m), np.empty(m)
    for i in range(n):
        for node in range(m):
            logs[node], products[node] = log_weights[node], 1.0
            for a in range(k):
                factor = modes[i, a]
                for b in range(k):
                    factor += roots[i, a, b] * nodes[node, b]
                factors[a, node] = factor
                logs[node] -= factor * factor / 2
        for j in range(p):
            answer = answers[i, j]
            if answer == MISSING:
                continue
            predictors[:] = 0
            for a in range(k):
                for node in range(m):
                    predictors[node] += loadings[j, a] * factors[a, node]
            if answer == CONTINUOUS:
                for node in range(m):
                    logs[node] -= (residuals[i, j] - predictors[node]) ** 2 / 2
                continue
            lower, upper = cuts[j, answer], cuts[j, answer + 1]
            for node in range(m):
                products[node] *= _interval(lower - predictors[node], upper - predictors[node])[0]
                if products[node] < NEAR_UNDERFLOW:
                    logs[node] += math.log(products[node])
                    products[node] = 1.0
        highest, total = -np.inf, 0.0
        for node in range(m):
            highest = max(highest, logs[node])
        for node in range(m):
            total += products[node] * math.exp(logs[node] - highest)
        found[i] = highest + math.log(total)
    return found
