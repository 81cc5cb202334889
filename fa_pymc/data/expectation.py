"""The E-step of EM: what the rows' sums would be if the missing cells were seen, under N(μ, Σ).

With o the observed variables of a row, m the missing ones and r = x − μ,

    E[rₘ | rₒ]   = Σₘₒ Σₒₒ⁻¹ rₒ          = −Pₘₘ⁻¹ Pₘₒ rₒ
    Cov[rₘ | rₒ] = Σₘₘ − Σₘₒ Σₒₒ⁻¹ Σₒₘ   = Pₘₘ⁻¹            where P = Σ⁻¹.

Each pattern of missing cells uses the form that inverts the smaller block.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Stack


class Expectation(NamedTuple):
    """Averages over the n rows, given their observed cells."""

    residual: Array  # E[x − μ] (p,)
    scatter: Array  # E[(x − μ)(x − μ)ᵀ] (p, p)
    objective: float  # −2ℓ/n without the 2π term


@dataclass(frozen=True, eq=False)
class Batch:
    """g patterns that invert blocks of one size q, and the m stand-in rows that have them."""

    inverts_observed: bool  # Σₒₒ if so, and otherwise Pₘₘ
    columns: Array  # (g, q): the variables of each block
    counts: Array  # (g,)
    values: Array  # (m, p)
    mean_weights: Array  # (m,)
    missingness: Array  # (m,): which of the g patterns each row has


class _Sums(NamedTuple):
    """A batch's share of the sums over rows."""

    residuals: Array  # (m, p), with expectations in the missing cells
    uncertainty: Array  # (p, p): the conditional covariances of the missing cells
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
