"""The two forms in which compiled code takes a prior, so that a new prior compiles nothing."""

import math
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.core.sampling.kernels.compiler import kernel
from fa_pymc.data.arrays import Array

# The table covers variances from 2e-16 to 1e6 on the standardised scale. At this spacing, cubic
# interpolation gives the default prior's log density to about 1e-11, and its slope to 1e-8.
FIRST_LOG, LAST_LOG, KNOTS_PER_UNIT = -36.0, 14.0, 256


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
    size = int(included.sum())
    return StudentT(
        precisions=np.where(included, prior.scale**-2.0, 0.0),
        degrees_of_freedom=float(prior.degrees_of_freedom),
        size=size,
        log_peak=float(prior.log_density(np.zeros(size))),
    )


def tabulate(prior: Any) -> Array:
    """The log density of any prior on one positive value, at evenly spaced logs of that value."""
    logs = FIRST_LOG + np.arange((LAST_LOG - FIRST_LOG) * KNOTS_PER_UNIT) / KNOTS_PER_UNIT
    return np.asarray(prior.log_density(np.exp(logs)[:, None]), dtype=float)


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
def tabulated_log_density(table: Array, value: float) -> tuple[float, float]:
    """The log density at a positive value, and its derivative, from the table of `tabulate`.

    It is the cubic through the four nearest knots. Below the table it goes on as a power of the
    value, as the Gamma does; above the table the density is zero.
    """
    position = (math.log(value) - FIRST_LOG) * KNOTS_PER_UNIT
    if position < 1:
        step = table[1] - table[0]
        return table[0] + position * step, step * KNOTS_PER_UNIT / value
    if not position < len(table) - 2:
        return -math.inf, 0.0
    i = int(position)
    x = position - i
    quadratic = (table[i - 1] + table[i + 1]) / 2 - table[i]
    cubic = (table[i + 2] - table[i - 1]) / 6 - (table[i + 1] - table[i]) / 2
    linear = table[i + 1] - table[i] - quadratic - cubic
    slope = linear + x * (2 * quadratic + 3 * x * cubic)
    return table[i] + x * (linear + x * (quadratic + x * cubic)), slope * KNOTS_PER_UNIT / value
