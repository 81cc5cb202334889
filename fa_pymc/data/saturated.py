"""The unrestricted Gaussian fit: the sample moments, or their estimates where values are missing.

EM gets near the maximum safely, but crawls when much is missing, so L-BFGS finishes.

The E-step finds what the rows' sums would be if the missing values were seen, under N(μ, Σ).
With o the observed variables of a row, m the missing ones and r = x − μ,

    E[rₘ | rₒ]   = Σₘₒ Σₒₒ⁻¹ rₒ          = −Pₘₘ⁻¹ Pₘₒ rₒ
    Cov[rₘ | rₒ] = Σₘₘ − Σₘₒ Σₒₒ⁻¹ Σₒₘ   = Pₘₘ⁻¹            where P = Σ⁻¹.

Each pattern of missing values uses the form that inverts the smaller block.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import FINAL_SCORE, SINGULAR, STATIONARY

LEAST_EIGENVALUE = 100 * SINGULAR  # an estimate with a smaller one has become singular
STAND_IN_STEPS = 12  # of EM, at most. Stopping early shrinks what the data say little about.
STAND_IN_GAIN = 1e-4  # per variable: a smaller fall in the objective ends those steps
ROUND_LENGTHS = (50, 100, 200, 400)  # iterations of L-BFGS between changes of its units

NO_MAXIMUM = "with these missing values, the saturated model is singular or not identified"


@dataclass(frozen=True, eq=False)
class Saturated:
    """Standardised estimates, and their −2ℓ/n without the 2π term: the least that F can be."""

    mean: Array
    covariance: Array
    objective: float


@dataclass(frozen=True, eq=False)
class Batch:
    """g patterns that invert blocks of one size q, and the m stand-in rows that have them."""

    inverts_observed: bool  # Σₒₒ if so, and otherwise Pₘₘ
    columns: Array  # (g, q): the variables of each block
    counts: Array  # (g,)
    values: Array  # (m, p)
    mean_weights: Array  # (m,)
    missingness: Array  # (m,): which of the g patterns each row has


class _BecameSingular(Exception):
    """The likelihood rises all the way to a singular covariance."""


_stand_ins: WeakKeyDictionary[Standardized, Saturated] = WeakKeyDictionary()


def saturate(data: Standardized) -> Saturated | str:
    """The saturated model's estimates, or the reason why its likelihood has no maximum."""
    n, p = data.n_obs, data.n_variables
    if data.pivots.min() < SINGULAR:
        cause = f"{n:,} observations, {p:,} variables" if n <= p else "dependent columns"
        return f"the sample covariance matrix is singular ({cause})"
    if data.is_complete:
        return Saturated(np.zeros(p), data.dense(), float(np.log(data.pivots).sum()) + p)

    batches = split_into_batches(data.stack)
    # NumPy and SciPy each bring a BLAS, whose idle threads spin against each other in this loop.
    with progress.task("Fitting the saturated model", "steps") as task, one_blas_thread():
        estimate = stand_in(data)
        for n_iterations in ROUND_LENGTHS:
            try:
                estimate, score = _improve(batches, estimate, n_iterations, task)
            except _BecameSingular:
                return NO_MAXIMUM
            if score < STATIONARY:
                return estimate
    return NO_MAXIMUM


def stand_in(data: Standardized) -> Saturated:
    """A mean and a positive-definite covariance, as if nothing were missing, for screening starts.

    They are a few steps of EM: near the estimates if little is missing, and shrunk toward
    independence if much is. They exist even where the estimates do not, and are computed once.
    """
    if data not in _stand_ins:
        previous = np.inf
        with progress.task("Filling in missing values", "steps") as task:
            for estimate in islice(em_steps(data), STAND_IN_STEPS + 1):
                task.advance()
                if previous - estimate.objective < STAND_IN_GAIN * data.n_variables:
                    break
                previous = estimate.objective
        _stand_ins[data] = estimate
    return _stand_ins[data]


def em_steps(data: Standardized) -> Iterator[Saturated]:
    """Successive EM estimates, from independence. Ends only if they become singular."""
    batches = split_into_batches(data.stack)
    mean, covariance = np.zeros(data.n_variables), np.eye(data.n_variables)
    while not _is_singular(covariance):
        expected = expect(batches, mean, covariance)
        yield Saturated(mean, covariance, expected.objective)
        mean = mean + expected.residual
        covariance = expected.scatter - np.outer(expected.residual, expected.residual)


def _is_singular(covariance: Array) -> bool:
    return bool(np.linalg.eigvalsh(covariance)[0] <= LEAST_EIGENVALUE)


def _improve(
    batches: list[Batch], start: Saturated, n_iterations: int, task: progress.Task
) -> tuple[Saturated, float]:
    """Where L-BFGS gets from `start`, and the largest score there.

    With A a square root of the starting covariance, a step (X, z) leads to Σ = LLᵀ with
    L = A(I + X/2), and to μ + Az/√2. In these units complete data have a curvature of 1, and
    minus the gradient is the step of EM. A singular Σ is an ordinary point of L, which is
    reached in a few steps where EM would take thousands.
    """
    from scipy.optimize import minimize

    p = len(start.mean)
    units = np.linalg.cholesky(start.covariance)

    def root_and_mean(step: Array) -> tuple[Array, Array]:
        root = units + units @ step[p:].reshape(p, p) / 2
        return root, start.mean + units @ step[:p] / np.sqrt(2)

    def objective_and_gradient(step: Array) -> tuple[float, Array]:
        root, mean = root_and_mean(step)
        covariance = root @ root.T
        if _is_singular(covariance):
            raise _BecameSingular
        expected = expect(batches, mean, covariance)
        task.advance()
        # By Fisher's identity, the gradient is that of complete data with the expected moments.
        precision = np.linalg.inv(covariance)
        of_covariance = precision @ (covariance - expected.scatter) @ precision
        of_mean = -2 * precision @ expected.residual
        gradient = [units.T @ of_mean / np.sqrt(2), (units.T @ of_covariance @ root).ravel()]
        return expected.objective, np.concatenate(gradient)

    result = minimize(
        objective_and_gradient,
        np.zeros(p + p * p),
        method="L-BFGS-B",
        jac=True,
        options={"maxiter": n_iterations, "gtol": FINAL_SCORE, "ftol": np.finfo(float).eps},
    )
    root, mean = root_and_mean(result.x)
    return Saturated(mean, root @ root.T, float(result.fun)), float(np.abs(result.jac).max())


# The E-step.


class Expectation(NamedTuple):
    """Averages over the n rows, given their observed values."""

    residual: Array  # E[x − μ] (p,)
    scatter: Array  # E[(x − μ)(x − μ)ᵀ] (p, p)
    objective: float  # −2ℓ/n without the 2π term


class _Sums(NamedTuple):
    """A batch's share of the sums over rows."""

    residuals: Array  # (m, p), with expectations in the missing values
    uncertainty: Array  # (p, p): the conditional covariances of the missing values
    deviance: float  # log|Σₒₒ| + rₒᵀ Σₒₒ⁻¹ rₒ


def split_into_batches(stack: Stack) -> list[Batch]:
    """The stack, arranged once for many E-steps."""
    p = stack.observed.shape[1]
    n_observed = stack.observed.sum(axis=1).astype(int)
    result = []
    for number in np.unique(n_observed):
        inverts_observed = bool(number < p - number)
        size = min(number, p - number)
        alike = np.flatnonzero(n_observed == number)
        for some in batches(len(alike), size**2):
            patterns = alike[some]
            rows = np.flatnonzero(np.isin(stack.missingness, patterns))
            in_block = stack.observed[patterns] == (1 if inverts_observed else 0)
            batch = Batch(
                inverts_observed=inverts_observed,
                columns=np.nonzero(in_block)[1].reshape(len(patterns), size),
                counts=stack.counts[patterns],
                values=stack.values[rows],
                mean_weights=stack.mean_weights[rows],
                missingness=np.searchsorted(patterns, stack.missingness[rows]),
            )
            result.append(batch)
    return result


def expect(data: list[Batch], mean: Array, covariance: Array) -> Expectation:
    """The E-step at (μ, Σ)."""
    precision = np.linalg.inv(covariance)
    log_det = np.linalg.slogdet(covariance).logabsdet
    residual, scatter = np.zeros_like(mean), np.zeros_like(covariance)
    n, deviance = 0.0, 0.0
    for batch in data:
        if batch.inverts_observed:
            sums = _from_observed_block(batch, mean, covariance)
        else:
            sums = _from_missing_block(batch, mean, precision, log_det)
        residual += batch.mean_weights @ sums.residuals
        scatter += sums.residuals.T @ sums.residuals + sums.uncertainty
        deviance += sums.deviance
        n += batch.counts.sum()
        progress.tick()
    return Expectation(residual / n, (scatter + scatter.T) / (2 * n), float(deviance / n))


def _from_observed_block(batch: Batch, mean: Array, covariance: Array) -> _Sums:
    inverses, total_inverse, total_log_det = _invert_blocks(batch, covariance)
    columns = batch.columns[batch.missingness]
    cells = np.arange(len(columns))[:, None], columns
    seen = batch.values[cells] - batch.mean_weights[:, None] * mean[columns]
    solved = np.matvec(inverses[batch.missingness], seen)
    padded = np.zeros_like(batch.values)
    padded[cells] = solved
    return _Sums(
        residuals=padded @ covariance,
        uncertainty=batch.counts.sum() * covariance - covariance @ total_inverse @ covariance,
        deviance=total_log_det + np.vdot(seen, solved),
    )


def _from_missing_block(batch: Batch, mean: Array, precision: Array, log_det: float) -> _Sums:
    """Uses |Σₒₒ| = |Σ| |Pₘₘ|, and that rₒᵀ Σₒₒ⁻¹ rₒ = rᵀPr once r is filled in."""
    inverses, total_inverse, total_log_det = _invert_blocks(batch, precision)
    columns = batch.columns[batch.missingness]
    cells = np.arange(len(columns))[:, None], columns
    residuals = batch.values - np.outer(batch.mean_weights, mean)
    residuals[cells] = 0
    residuals[cells] = -np.matvec(inverses[batch.missingness], (residuals @ precision)[cells])
    distances = np.vdot(residuals @ precision, residuals)
    return _Sums(
        residuals=residuals,
        uncertainty=total_inverse,
        deviance=batch.counts.sum() * log_det + total_log_det + distances,
    )


def _invert_blocks(batch: Batch, matrix: Array) -> tuple[Array, Array, float]:
    """The blocks' inverses (g, q, q); their sum over rows, each in its place in a (p, p) matrix;
    and the sum over rows of the blocks' log-determinants."""
    p = len(matrix)
    cells = p * batch.columns[:, :, None] + batch.columns[:, None, :]
    blocks = matrix.ravel()[cells]
    inverses = np.linalg.inv(blocks)
    weighted = inverses * batch.counts[:, None, None]
    total = np.bincount(cells.ravel(), weighted.ravel(), minlength=p * p).reshape(p, p)
    return inverses, total, batch.counts @ np.linalg.slogdet(blocks).logabsdet
