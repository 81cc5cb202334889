"""The steps of `core/constrained/exchangeable.py` and their gradients, for compiled code."""

import math
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import kernel


class Rescaling(NamedTuple):
    variances: Array
    powers: Array


class Polynomial(NamedTuple):
    targets: Array
    coefficients: Array
    positions: Array  # negative where unused


@kernel
def rescale(step: Rescaling, x: Array) -> Array:
    result = _multipliers(step, x)
    for i in range(len(x)):
        result[i] *= x[i]
    for position in step.variances:
        result[position] = math.log(x[position])
    return result


@kernel
def pull_back_rescaling(step: Rescaling, x: Array, in_result: Array, in_x: Array) -> None:
    """Add the gradient in x to `in_x`."""
    pulled = _multipliers(step, x)
    for i in range(len(x)):
        pulled[i] *= in_result[i]
    for v in range(len(step.variances)):
        position = step.variances[v]
        for i in range(len(x)):
            pulled[position] += step.powers[i, v] * pulled[i] * x[i]
        pulled[position] /= x[position]
    for i in range(len(x)):
        in_x[i] += pulled[i]


@kernel
def add_terms(step: Polynomial, x: Array) -> Array:
    result = x.copy()
    for t in range(len(step.targets)):
        term = step.coefficients[t]
        for a in range(step.positions.shape[1]):
            if step.positions[t, a] >= 0:
                term *= x[step.positions[t, a]]
        result[step.targets[t]] += term
    return result


@kernel
def pull_back_terms(step: Polynomial, x: Array, in_result: Array) -> Array:
    in_x, degree = in_result.copy(), step.positions.shape[1]
    for t in range(len(step.targets)):
        for a in range(degree):
            if step.positions[t, a] >= 0:
                slope = step.coefficients[t] * in_result[step.targets[t]]
                for b in range(degree):
                    if b != a and step.positions[t, b] >= 0:
                        slope *= x[step.positions[t, b]]
                in_x[step.positions[t, a]] += slope
    return in_x


@kernel
def _multipliers(step: Rescaling, x: Array) -> Array:
    multipliers = np.zeros(len(x))
    for v in range(len(step.variances)):
        log_variance = math.log(x[step.variances[v]])
        for i in range(len(x)):
            multipliers[i] += step.powers[i, v] * log_variance
    for i in range(len(x)):
        multipliers[i] = math.exp(multipliers[i]) if multipliers[i] != 0 else 1.0
    return multipliers
