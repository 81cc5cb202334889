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
from fa_pymc.sampling.kernels.likelihood import (
    Rows,
    Values,
    factorize,
    log_likelihood,
    solve_in_place,
)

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
    (rows, n_covariates, of_covariates), nu = student.group, student.nu
    n, p = rows.values.shape
    n_observed, correction, slope = np.zeros(len(rows.counts)), 0.0, 0.0
    for g in range(len(rows.counts)):
        n_observed[g] -= n_covariates
        for j in range(p):
            n_observed[g] += rows.observed[g, j]
        half, power = nu / 2, (nu + n_observed[g]) / 2
        constant = math.lgamma(power) - math.lgamma(half) - n_observed[g] / 2 * math.log(half)
        correction += rows.counts[g] * constant
        slope += rows.counts[g] * (_digamma(power) - _digamma(half))

    distances, values, roots = _distances(rows, point), np.empty((n, p)), np.empty(n)
    for i in range(n):
        d, q = distances[i] - of_covariates[i], n_observed[rows.missingness[i]]
        weight, log_term = (nu + q) / (nu + d), math.log1p(d / nu)
        correction += (weight * distances[i] - of_covariates[i] - (nu + q) * log_term) / 2
        slope += (d - q) / (nu + d) - log_term
        roots[i] = math.sqrt(weight)
        for j in range(p):
            values[i, j] = roots[i] * rows.values[i, j]
    student.in_log_nu[0] += nu / 2 * slope

    weighted = Rows(
        values,
        roots,
        rows.missingness,
        rows.observed,
        rows.counts,
        rows.column_counts,
        rows.scatter,
        rows.n_scatter_rows,
    )
    value, gradient = log_likelihood(weighted, point)
    return value + correction, gradient


@kernel
def _distances(rows: Rows, point: Values) -> Array:
    """Each row's rᵀΣ⁻¹r, as eᵀWe + fᵀf in the terms of `likelihood`."""
    (n, p), k = rows.values.shape, point.loadings.shape[1]
    precisions, weighted, residuals = np.empty(p), np.empty((p, k)), np.empty((n, p))
    for j in range(p):
        precisions[j] = 1 / point.uniquenesses[j]
        for a in range(k):
            weighted[j, a] = precisions[j] * point.loadings[j, a]
    roots, _ = factorize(rows, point.loadings, weighted)
    for i in range(n):
        for j in range(p):
            residuals[i, j] = (
                rows.values[i, j] - point.mean[j] * rows.observed[rows.missingness[i], j]
            )

    factors, distances = np.dot(residuals, weighted), np.empty(n)
    for i in range(n):
        distances[i] = solve_in_place(roots, rows.missingness[i], factors, i)
    fitted = np.dot(factors, point.loadings.T)
    for i in range(n):
        g, total = rows.missingness[i], 0.0
        for j in range(p):
            total += precisions[j] * (residuals[i, j] - fitted[i, j] * rows.observed[g, j]) ** 2
        distances[i] += total
    return distances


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
