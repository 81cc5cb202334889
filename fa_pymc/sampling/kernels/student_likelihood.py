"""The t log-likelihood, for compiled code. `core.student` has the formulas."""

import math
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import kernel
from fa_pymc.sampling.kernels.likelihood import (
    Rows,
    Values,
    factorize,
    log_likelihood,
    solve_in_place,
)

ASYMPTOTIC = 10.0  # from here on, five terms of digamma's series are good to 1e-13


class StudentRows(NamedTuple):
    """Rows that each stand for themselves, with ν and a sum (1,) for the gradient in log ν."""

    rows: Rows
    nu: float
    in_log_nu: Array


@kernel
def student_log_likelihood(student: StudentRows, point: Values) -> tuple[float, Values]:
    """The Gaussian ℓ of the weighted rows has the right gradient; its value is then corrected."""
    rows, nu = student.rows, student.nu
    n, p = rows.values.shape
    n_observed, correction, slope = np.zeros(len(rows.counts)), 0.0, 0.0
    for g in range(len(rows.counts)):
        for j in range(p):
            n_observed[g] += rows.observed[g, j]
        half, power = nu / 2, (nu + n_observed[g]) / 2
        constant = math.lgamma(power) - math.lgamma(half) - n_observed[g] / 2 * math.log(half)
        correction += rows.counts[g] * constant
        slope += rows.counts[g] * (_digamma(power) - _digamma(half))

    distances, values, roots = _distances(rows, point), np.empty((n, p)), np.empty(n)
    for i in range(n):
        d, q = distances[i], n_observed[rows.missingness[i]]
        weight, log_term = (nu + q) / (nu + d), math.log1p(d / nu)
        correction += (weight * d - (nu + q) * log_term) / 2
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
