"""The compiled t posteriors: a Gaussian density's coordinates and priors, and a last z for ν.

`tails.py` has the formulas. Numba's cache watches only this file and `sampling/kernels`, so the
code here may call nothing else.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels import constrained, exploratory
from fa_pymc.sampling.kernels.common import Positive, positive_log_density
from fa_pymc.sampling.kernels.compiler import SUCCESS, hand_over, kernel
from fa_pymc.sampling.kernels.likelihood import LARGE_PRODUCT, Rows, Values, weighted_log_likelihood
from fa_pymc.sampling.kernels.products import combine_rows

ASYMPTOTIC = 10.0  # from here on, five terms of digamma's series are good to 1e-13

_exploratory_outputs = kernel(exploratory.parameters)
_constrained_outputs = kernel(constrained.parameters)


class Tails(NamedTuple):
    """ν has a `prior` between `lower` and `upper`, and is `unbounded` as `center` + `scale` z.

    `n_free` is 1; or 0 if the model fixes ν, which then has no z and no prior.
    """

    n_free: int
    center: float
    scale: float
    lower: float
    upper: float
    prior: Positive


class Group(NamedTuple):
    """Rows that each stand for themselves, and the covariates' part (n,) of their distances."""

    rows: Rows
    n_covariates: int
    covariate_distances: Array


class StudentRows(NamedTuple):
    """A group's rows, with ν and a sum (1,) for the gradient in log ν."""

    group: Group
    nu: float
    in_log_nu: Array


class Inputs(NamedTuple):
    normal: Any  # the Gaussian density's own; its rows go unused
    groups: list[Group]
    tails: Tails


def exploratory_density(
    size: int, z: Any, gradient_out: Any, value_out: Any, inputs_pointer: Any
) -> int:
    inputs = inputs_pointer[0]
    normal, n_normal = inputs.normal, np.int64(size) - inputs.tails.n_free
    student = StudentRows(inputs.groups[0], _nu(inputs.tails, z, size), np.zeros(1))
    mapped = exploratory.to_point(normal.coordinates, z)
    value, gradient = student_log_likelihood(student, mapped.point)
    value += exploratory.log_prior(normal, mapped.point, gradient) + mapped.log_jacobian
    in_z = exploratory.pull_back(normal.coordinates, mapped, gradient, n_normal)
    return _hand_over(
        inputs.tails, student.nu, student.in_log_nu[0], value, in_z, value_out, gradient_out
    )


def constrained_density(
    size: int, z: Any, gradient_out: Any, value_out: Any, inputs_pointer: Any
) -> int:
    inputs = inputs_pointer[0]
    normal, nu, in_log_nu = inputs.normal, _nu(inputs.tails, z, size), np.zeros(1)
    mapped = constrained.to_theta(normal.coordinates, normal.lkj_eta, z)
    theta, in_theta = mapped.theta, np.zeros(len(mapped.theta))
    value = mapped.log_jacobian + mapped.log_lkj
    for g in range(len(normal.groups)):
        student = StudentRows(inputs.groups[g], nu, in_log_nu)
        value += constrained.group_log_likelihood(
            normal.groups[g], theta, in_theta, student_log_likelihood, student
        )
    value += constrained.log_prior(normal, theta, in_theta)
    in_z = constrained.pull_back(normal.coordinates, normal.lkj_eta, mapped, in_theta)
    return _hand_over(inputs.tails, nu, in_log_nu[0], value, in_z, value_out, gradient_out)


def exploratory_parameters(
    size: int, n_outputs: int, z: Any, outputs: Any, inputs_pointer: Any
) -> int:
    inputs = inputs_pointer[0]
    n_free = inputs.tails.n_free
    _exploratory_outputs(size - n_free, n_outputs - n_free, z, outputs, (inputs.normal,))
    return _insert_nu(inputs.tails, _nu(inputs.tails, z, size), outputs, np.int64(n_outputs))


def constrained_parameters(
    size: int, n_outputs: int, z: Any, outputs: Any, inputs_pointer: Any
) -> int:
    inputs = inputs_pointer[0]
    n_free = inputs.tails.n_free
    _constrained_outputs(size - n_free, n_outputs - n_free, z, outputs, (inputs.normal,))
    return _insert_nu(inputs.tails, _nu(inputs.tails, z, size), outputs, np.int64(n_outputs))


@kernel
def _nu(tails: Tails, z: Any, size: int) -> float:
    shift = tails.scale * z[np.int64(size) - 1] if tails.n_free else 0.0
    if math.isinf(tails.upper):
        return tails.lower + math.exp(tails.center + shift)
    return tails.lower + (tails.upper - tails.lower) / (1 + math.exp(-tails.center - shift))


@kernel
def _slope(tails: Tails, nu: float) -> tuple[float, float]:
    """dν/dz, and the derivative of its log in z."""
    share = (nu - tails.lower) / (tails.upper - tails.lower)
    return tails.scale * (nu - tails.lower) * (1 - share), tails.scale * (1 - 2 * share)


@kernel
def _hand_over(
    tails: Tails,
    nu: float,
    in_log_nu: float,
    value: float,
    in_z: Array,
    value_out: Any,
    gradient_out: Any,
) -> int:
    """With ν's prior and Jacobian in the value, and its entry after the rest of the gradient."""
    if tails.n_free:
        log_prior, in_nu = positive_log_density(tails.prior, 0, nu)
        slope, of_jacobian = _slope(tails, nu)
        value += log_prior + math.log(slope)
        gradient_out[len(in_z)] = (in_log_nu / nu + in_nu) * slope + of_jacobian
    return hand_over(value, in_z, value_out, gradient_out)


@kernel
def _insert_nu(tails: Tails, nu: float, outputs: Any, n_outputs: int) -> int:
    """End θ with 1/ν, if that is free. The log-Jacobian stays last."""
    if tails.n_free:
        outputs[n_outputs - 1] = outputs[n_outputs - 2] + math.log(_slope(tails, nu)[0])
        outputs[n_outputs - 2] = 1 / nu
    return SUCCESS


@kernel
def student_log_likelihood(student: StudentRows, point: Values) -> tuple[float, Values]:
    """The Gaussian ℓ of the weighted rows has the right gradient; its value is then corrected."""
    (rows, n_covariates, _), half = student.group, student.nu / 2
    by_size, correction = np.zeros(len(point.mean) + 1), np.zeros(1)
    for g in range(len(rows.counts)):
        by_size[rows.sizes[g] - n_covariates] += rows.counts[g]
    for q in range(len(by_size)):
        if by_size[q] > 0:
            constant = math.lgamma(half + q / 2) - math.lgamma(half) - q / 2 * math.log(half)
            correction[0] += by_size[q] * constant
            student.in_log_nu[0] += half * by_size[q] * (_digamma(half + q / 2) - _digamma(half))
    value, gradient = weighted_log_likelihood(rows, point, _weights, (student, correction))
    return value + correction[0], gradient


@kernel
def _weights(
    own: tuple[StudentRows, Array], start: int, precisions: Array, squares: Array
) -> Array:
    """A chunk's weights. Its terms are added to the correction, and to the gradient in log ν."""
    student, correction = own
    (rows, n_covariates, of_covariates), nu = student.group, student.nu
    distances = combine_rows(precisions, squares)
    n_rows = distances.shape[1]
    weights, change, slope, excess = np.empty((1, n_rows)), 0.0, 0.0, 0.0
    for i in range(n_rows):
        row, size = start + i, rows.sizes[rows.missingness[start + i]]
        is_real = rows.mean_weights[row]  # 0 for padding
        given = is_real * of_covariates[rows.positions[row]]
        d, q = distances[0, i] - given, size - n_covariates
        inverse = 1 / (nu + d)
        weights[0, i] = (nu + q) * inverse
        change += weights[0, i] * distances[0, i] - given
        slope += is_real * (d - q) * inverse
        # Successive rows with the same q share one logarithm, of 1 + excess = ∏(1 + d/ν).
        excess += d * (1 / nu) * (1 + excess)
        is_last = i == n_rows - 1 or rows.sizes[rows.missingness[row + 1]] != size
        if is_last or excess > LARGE_PRODUCT:
            log_terms, excess = math.log1p(excess), 0.0
            change -= (nu + q) * log_terms
            slope -= log_terms
    correction[0] += change / 2
    student.in_log_nu[0] += nu / 2 * slope
    return weights


@kernel
def _digamma(x: float) -> float:
    """By ψ(x) = ψ(x + 1) − 1/x, and then the asymptotic series."""
    total = 0.0
    while x < ASYMPTOTIC:
        total -= 1 / x
        x += 1
    y = 1 / (x * x)
    series = y * (1 / 12 - y * (1 / 120 - y * (1 / 252 - y * (1 / 240 - y / 132))))
    return total + math.log(x) - 1 / (2 * x) - series
