"""The loops over every cell, compiled by Numba. They hold no GIL, so chains can share the cores.

Ordinal item j answers c where aⱼᵀf + ε lies between `cuts[j, c]` and `cuts[j, c + 1]`, for a
standard normal ε. A continuous one, divided by its residuals' spread, is aⱼᵀf + ε itself.
`answers` (n, p) has each cell's category, or MISSING, or CONTINUOUS.
"""

import math

import numpy as np
from scipy.special import ndtr

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import compiled, kernel
from fa_pymc.sampling.kernels.variates import truncated_normal

MISSING, CONTINUOUS = -1, -2
# Φ and φ come from a table and three terms of Taylor's series, to about nine digits. That is
# several times quicker than erfc and exp. Beyond the table's reach, Φ underflows.
REACH, PER_UNIT = 37, 128
_GRID = np.linspace(-REACH, REACH, 2 * REACH * PER_UNIT + 1)
_TABLE = np.column_stack([ndtr(_GRID), np.exp(-(_GRID**2) / 2) / np.sqrt(2 * np.pi)])
LEAST_PROBABILITY = 1e-200
# An answer's log probability is wanted at so many predictors that it is interpolated: by Hermite's
# cubics on a grid about 0, to about seven decimals.
CUBICS_REACH, CUBICS_PER_UNIT = 8, 8


@kernel
def _cdf_and_density(x: float) -> tuple[float, float]:
    x = min(max(x, -REACH), REACH)
    index = np.uint32((x + REACH) * PER_UNIT + 0.5)
    node = index * (1 / PER_UNIT) - REACH
    step, density = x - node, _TABLE[index, 1]
    first, second = -node * step, (node * node - 1) * step * step * 0.5
    cdf = _TABLE[index, 0] + density * step * (1 + first * 0.5 + second * (1 / 3))
    third = first * (node * node - 3) * step * step * (1 / 6)
    return cdf, density * (1 + first + second + third)


@kernel
def _interval(lower: float, upper: float) -> tuple[float, float, float]:
    """Φ(upper) − Φ(lower), and φ at each end. Above zero it is reflected, to keep its digits."""
    sign = math.copysign(1.0, -(lower + upper))
    below, at_lower = _cdf_and_density(sign * lower)
    above, at_upper = _cdf_and_density(sign * upper)
    return max(sign * (above - below), LEAST_PROBABILITY), at_lower, at_upper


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


@kernel
def _log_probability(lower: float, upper: float, predictor: float) -> tuple[float, float]:
    """Of the answer between these cuts, with its slope in the predictor."""
    probability, at_lower, at_upper = _interval(lower - predictor, upper - predictor)
    return math.log(probability), (at_lower - at_upper) / probability


@compiled
def add_log_probabilities(
    answers: Array, residuals: Array, predictors: Array, cuts: Array, logs: Array
) -> None:
    """Add log P(row | f) to `logs` (n, m), given aⱼᵀf (p, n, m) at m values of each row's factors.

    A continuous cell adds only −(z − aᵀf)²/2.
    """
    (p, n, m), size = predictors.shape, 2 * CUBICS_REACH * CUBICS_PER_UNIT
    cubics = np.empty((cuts.shape[1] - 1, size, 4))
    for j in range(p):
        for c in range(len(cubics)):
            left, left_slope = _log_probability(cuts[j, c], cuts[j, c + 1], -CUBICS_REACH)
            for cell in range(size):
                end = (cell + 1) / CUBICS_PER_UNIT - CUBICS_REACH
                right, right_slope = _log_probability(cuts[j, c], cuts[j, c + 1], end)
                first, second = left_slope / CUBICS_PER_UNIT, right_slope / CUBICS_PER_UNIT
                cubics[c, cell, 0], cubics[c, cell, 1] = left, first
                cubics[c, cell, 2] = 3 * (right - left) - 2 * first - second
                cubics[c, cell, 3] = first + second - 2 * (right - left)
                left, left_slope = right, right_slope
        for i in range(n):
            if answers[i, j] == CONTINUOUS:
                for node in range(m):
                    logs[i, node] -= (residuals[i, j] - predictors[j, i, node]) ** 2 / 2
            elif answers[i, j] != MISSING:
                answer = np.uint8(answers[i, j])
                for node in range(m):
                    predictor = predictors[j, i, node]
                    place = (predictor + CUBICS_REACH) * CUBICS_PER_UNIT
                    if 0 <= place < size:
                        at, t = np.uint32(place), place - np.floor(place)
                        value = cubics[answer, at, 2] + t * cubics[answer, at, 3]
                        value = cubics[answer, at, 0] + t * (cubics[answer, at, 1] + t * value)
                    else:
                        lower, upper = cuts[j, answer], cuts[j, answer + 1]
                        value = _log_probability(lower, upper, predictor)[0]
                    logs[i, node] += value
