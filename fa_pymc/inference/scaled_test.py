"""The traces that scale a likelihood-ratio test for rows that are not Gaussian.

Let A be a model's observed information, and B the sum of the outer products of the rows' scores.
For Gaussian rows tr(A⁻¹B) is about its number of parameters. In general the test of one model
against a larger one has as its mean the difference of their traces, and is divided by that over
its degrees of freedom (Yuan and Bentler, 2000, in the form that Mplus and lavaan's MLR use).

Each function here returns another, which gives a chunk of rows' share of one trace.
"""

from collections.abc import Callable

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.saturated import Saturated
from fa_pymc.data.standardized import Standardized
from fa_pymc.gaussian.information import saturated_information
from fa_pymc.inference.row_scores import BATCH_VALUES, solve_rows
from fa_pymc.spec.point import Point

type Share = Callable[[Chunk], float]


def independence_trace(data: Standardized) -> Share:
    """Each standardised cell z adds z² for its mean and (z² − 1)²/2 for its variance, over n."""

    def share(chunk: Chunk) -> float:
        total = 0.0
        for rows in batches(len(chunk.values), len(data.center), BATCH_VALUES):
            squares = ((chunk.values[rows] - data.center) / data.scale) ** 2
            by_row = np.nan_to_num((squares**2 + 1) / 2) @ (1 / data.counts)
            total += by_row.sum() if chunk.weights is None else chunk.weights[rows] ** 2 @ by_row
        return total

    return share


def saturated_trace(data: Standardized, estimate: Saturated) -> Share:
    """A complete row at the squared distance d² adds (d⁴ + p)/2n: this is Mardia's kurtosis."""
    if not data.is_complete:
        return _saturated_trace_with_gaps(data, estimate)
    p = data.n_variables

    def share(chunk: Chunk) -> float:
        total = 0.0
        for rows in solve_rows(chunk, data, estimate.mean, estimate.covariance, p):
            total += rows.weights**2 @ (np.vecdot(rows.residuals, rows.solved) ** 2 + p)
        return total / (2 * data.n_obs)

    return share


def exploratory_trace(data: Standardized, point: Point, on_floor: Array) -> Share:
    """For complete rows, with the expected information, which need not be formed.

    μ and Λ account for all of the saturated model's scores, but for those in the p − k dimensions
    that the factors leave. Those have the precision M = K − KΛ(ΛᵀKΛ)⁻¹ΛᵀK. In them ψ has the
    scores g/2, where g = (Mr)² − diag M for a residual r, and the information M∘M/2. So a row adds

        (d⁴ + p)/2 − ((rᵀMr − 1)² + p − k − 1)/2 + gᵀ(M∘M)⁻¹g/2,   over n.
    """
    p, k = point.loadings.shape
    covariance = point.loadings @ point.loadings.T + np.diag(point.uniquenesses)
    whiten = point.uniquenesses**-0.5
    spanned = np.linalg.qr(point.loadings * whiten[:, None])[0]
    left = (np.eye(p) - spanned @ spanned.T) * np.outer(whiten, whiten)  # M
    free = left[:, ~on_floor] / np.sqrt(left.diagonal()[~on_floor])  # so that diag M is 1
    inverse = np.linalg.pinv((free[~on_floor].T / np.sqrt(left.diagonal()[~on_floor])) ** 2)

    def share(chunk: Chunk) -> float:
        total = 0.0
        for rows in solve_rows(chunk, data, point.mean, covariance, p):
            distances = np.vecdot(rows.residuals, rows.solved)
            left_distances = np.vecdot(rows.residuals @ left, rows.residuals)
            scores = (rows.residuals @ free) ** 2 - 1
            terms = distances**2 - (left_distances - 1) ** 2 + k + 1
            terms += np.vecdot(scores @ inverse, scores)
            total += rows.weights**2 @ terms
        return total / (2 * data.n_obs)

    return share


def _saturated_trace_with_gaps(data: Standardized, estimate: Saturated) -> Share:
    """Σ w² sᵀA⁻¹s, over Σ's entries that some row observes, and μ. NaN if A is singular."""
    from scipy.linalg import cholesky, solve_triangular

    first, second = np.nonzero(np.tril(~data.unpaired()))
    halves = np.where(first == second, 0.5, 1.0)
    information = saturated_information(
        data.stack, estimate.mean, estimate.covariance, first, second
    )
    try:
        root = cholesky(information, lower=True, overwrite_a=True)
    except np.linalg.LinAlgError:
        return lambda chunk: np.nan

    def share(chunk: Chunk) -> float:
        total = 0.0
        for rows in solve_rows(chunk, data, estimate.mean, estimate.covariance, len(root)):
            expected = rows.precisions[:, first, second][rows.pattern]
            of_covariance = halves * (rows.solved[:, first] * rows.solved[:, second] - expected)
            scores = np.hstack([of_covariance, rows.solved]) * rows.weights[:, None]
            total += np.sum(solve_triangular(root, scores.T, lower=True, check_finite=False) ** 2)
        return total

    return share
