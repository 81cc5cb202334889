"""Each row's score, the gradient of its own log density; and sums over the rows.

With K = Σ⁻¹ on a row's observed variables and u = K(x − μ), its Gaussian score is (uuᵀ − K)/2 in Σ
and u in μ. Robust standard errors need the covariance of the scores' sum. `score_products` gives it
for every family with a likelihood, by way of `score_sums`, which allows for weights and clusters.

Let A be a model's observed information, and B the sum of the outer products of the rows' scores.
For Gaussian rows tr(A⁻¹B) is about its number of parameters. In general the test of one model
against a larger one has as its mean the difference of their traces, and is divided by that over
its degrees of freedom (Yuan and Bentler, 2000, in the form that Mplus and lavaan's MLR use).
Each `_trace` function returns another, which gives a chunk of rows' share of one such trace. They
sum the squares of scores that A has been taken out of, or use a closed form for independent rows.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, order_of
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.standardized import Standardized, find_patterns
from fa_pymc.gaussian.objective import observed_precisions
from fa_pymc.inference.score_sums import ScoreSums, sum_products, sum_squares
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.spec.point import Point

BATCH_VALUES = 2**17  # of scores at a time, which then stay in the processor's cache
PRECISION_VALUES = 2**20  # of the patterns' p × p matrices at a time
LEAST_BATCH = 512  # rows: a product of fewer is slow, however many parameters there are
UNCHANGED = 1e-6  # in standard deviations: how near a second pass's means are to the first's
type Share = Callable[[Chunk], Any]  # for `total_trace`


class SolvedRows(NamedTuple):
    """m rows, which have g patterns of missing values between them."""

    residuals: Array  # (m, p): x − μ, and 0 where missing
    solved: Array  # (m, p): u
    weights: Array  # (m,)
    precisions: Array  # (g, p, p): K
    pattern: Array  # (m,): which K each row has
    clusters: Array | None = None  # (m,)


class PatternRows(NamedTuple):
    """The same rows before they are solved, in the order of their patterns."""

    residuals: Array
    observed: Array  # (g, p)
    pattern: Array
    weights: Array | None
    clusters: Array | None


def _zero_if_missing(values: Array) -> Array:
    """The same array, with 0 for NaN. `np.nan_to_num` takes three times as long."""
    np.copyto(values, 0, where=np.isnan(values))
    return values


def batch_size(n_scores: int) -> int:
    """How many rows to take at a time, with `n_scores` values for each."""
    return max(BATCH_VALUES // n_scores, LEAST_BATCH)


def rows_by_pattern(
    chunk: Chunk, units: Standardized, mean: Array, size: int, most_patterns: int | None = None
) -> Iterator[PatternRows]:
    """The rows that have any value, on the scale of `units`, in batches of up to `size`."""
    patterns, index, counts = find_patterns(~np.isnan(chunk.values))
    order, ends = order_of(index), np.cumsum(counts)
    start = counts[~patterns.any(axis=1)].sum()  # an empty pattern sorts first
    while start < len(order):
        first = index[order[start]]
        last = min(first + (most_patterns or size), len(ends)) - 1
        positions = order[start : min(start + size, ends[last])]
        rows, pattern = chunk.take(positions), index[positions] - first
        residuals = np.subtract(rows.values, units.center, order="F")
        residuals /= units.scale
        residuals -= mean
        observed = patterns[first : first + pattern[-1] + 1]
        residuals = residuals if observed.all() else _zero_if_missing(residuals)
        yield PatternRows(residuals, observed, pattern, rows.weights, rows.clusters)
        start += len(positions)
        progress.tick()


def solve_rows(
    chunk: Chunk, units: Standardized, mean: Array, covariance: Array, n_scores: int
) -> Iterator[SolvedRows]:
    """`rows_by_pattern` with their u, in batches that suit `n_scores` values for each."""
    most_patterns = max(PRECISION_VALUES // len(mean) ** 2, 1)
    known = np.empty(0)
    for rows in rows_by_pattern(chunk, units, mean, batch_size(n_scores), most_patterns):
        if not np.array_equal(rows.observed, known):
            known = rows.observed
            precisions = observed_precisions(covariance, known.astype(float))
        solved = np.empty_like(rows.residuals)
        ends = np.cumsum(np.bincount(rows.pattern)).tolist()
        for precision, start, end in zip(precisions, [0, *ends], ends):
            solved[start:end] = (precision @ rows.residuals[start:end].T).T
        weights = np.ones(len(solved)) if rows.weights is None else rows.weights
        yield SolvedRows(rows.residuals, solved, weights, precisions, rows.pattern, rows.clusters)


def cell_scores(rows: SolvedRows, moves: CellDerivatives) -> Array:
    """The scores (m, cells): w (uᵀa · uᵀb − aᵀKb) + m uᵀa, in the terms of `CellDerivatives`."""
    in_basis = moves.basis.T @ rows.solved.T
    expected = moves.in_basis(rows.precisions)[:, moves.a, moves.b].T
    of_a, scores = in_basis[moves.a], in_basis[moves.b]
    scores *= of_a
    scores -= expected if len(rows.precisions) == 1 else expected.take(rows.pattern, axis=1)
    scores *= moves.w[:, None]
    of_a *= moves.m[:, None]
    scores += of_a
    return scores.T


def score_products(
    chunk: Chunk,
    units: Standardized,
    moves: CellDerivatives,
    row_scores: Callable[[SolvedRows, CellDerivatives], Array] = cell_scores,
) -> ScoreSums:
    """What these rows add to the covariance of the score."""
    total: Any = 0.0
    for rows in solve_rows(chunk, units, moves.mean, moves.covariance, len(moves.a)):
        weights = None if chunk.weights is None else rows.weights
        total = total + sum_products(row_scores(rows, moves), weights, rows.clusters)
    return total


def can_read_rows(data: GroupedMoments) -> bool:
    return all(moments.source is not None for moments in data.groups.values())


def sum_over_rows(moments: Moments, shares: list[Callable[[Chunk], Any]]) -> list[Any]:
    """Each function's sum over the chunks; a ValueError if they are no longer the same rows."""
    source, data = moments.source, moments.standardized
    assert source is not None
    if not shares:
        return []
    if not source.can_change:
        return source.reduce(lambda chunk: [share(chunk) for share in shares], added)

    def powers(chunk: Chunk) -> Array:
        total = np.zeros((2, data.n_variables))
        for rows in chunk.slices(BATCH_VALUES // data.n_variables):
            scores = _zero_if_missing((rows.values - data.center) / data.scale)
            weights = np.ones(len(scores)) if rows.weights is None else rows.weights
            total += weights @ scores, weights @ scores**2
        return total / data.divisors

    *found, (mean, variance) = source.reduce(
        lambda chunk: [share(chunk) for share in (*shares, powers)], added
    )
    if max(np.abs(mean).max(), np.abs(variance - 1).max()) > UNCHANGED:
        raise ValueError(
            "The data changed between two readings, and robust standard errors need both. Fit a "
            "copy that nothing is writing to."
        )
    return found


def added(first: list[Any], second: list[Any]) -> list[Any]:
    """Two lists of sums, which may hold lists themselves, added entry by entry."""
    return [added(a, b) if isinstance(a, list) else a + b for a, b in zip(first, second)]


def correlation_correction(moves: CellDerivatives) -> Array:
    """What one row adds to the scores' covariance (cells, cells), if S is standardised.

    The score of cell c is tr(G dS), with G = K (∂Σ/∂c) K / 2. Standardising takes (DΣ + ΣD)/2 from
    dS, where D = diag(dS)/diag(Σ), and so takes hᵀ diag(dS) from the score, with
    h = diag(GΣ)/diag(Σ). For Gaussian rows, diag(dS) has the covariance 2 Σ∘Σ, and its covariance
    with the score is diag(∂Σ/∂c).
    """
    a, b = moves.basis[:, moves.a], moves.basis[:, moves.b]
    precision, variances = np.linalg.inv(moves.covariance), moves.covariance.diagonal()
    taken = moves.w * ((precision @ a) * b + (precision @ b) * a) / (2 * variances[:, None])
    shared = taken.T @ (2 * moves.w * a * b)
    return 2 * taken.T @ moves.covariance**2 @ taken - shared - shared.T


def independence_trace(data: Standardized, columns: Any = slice(None)) -> Share:
    """Each standardised value z has the score z for its mean and (z² − 1)/√2 for its variance."""
    center, scale = data.center[columns], data.scale[columns]
    roots = np.sqrt(data.divisors[columns])

    def share(chunk: Chunk) -> Any:
        total: Any = 0.0
        for rows in chunk.slices(BATCH_VALUES // data.n_variables):
            z = (rows.values[:, columns] - center) / scale
            scores = np.hstack([z / roots, (z**2 - 1) / (np.sqrt(2) * roots)])
            total += sum_squares(_zero_if_missing(scores), rows.weights, rows.clusters)
        return total

    return share


def complete_trace(
    data: Standardized, mean: Array, covariance: Array, columns: Any = slice(None)
) -> Share:
    """That of the saturated model of some complete columns, which have these moments.

    A whitened row z has the scores z, zᵢzⱼ and (zᵢ² − 1)/√2. Their squares add up to (d⁴ + p)/2 at
    the squared distance d², which is Mardia's kurtosis, so only clusters need them one by one.
    """
    p, whiten = len(mean), np.linalg.inv(np.linalg.cholesky(covariance)).T
    center, scale = data.center[columns], data.scale[columns]

    def share(chunk: Chunk) -> Any:
        total: Any = 0.0
        width = p if chunk.clusters is None else p * p
        for rows in chunk.slices(batch_size(width)):
            z = ((rows.values[:, columns] - center) / scale - mean) @ whiten
            if rows.clusters is None:
                scores = np.sqrt((np.einsum("ij,ij->i", z, z)[:, None] ** 2 + p) / 2)
            else:
                first, second = np.triu_indices(p, 1)
                scores = np.hstack([z, (z**2 - 1) / np.sqrt(2), z[:, first] * z[:, second]])
            scores = _zero_if_missing(scores) / np.sqrt(data.n_obs)  # NaN in empty rows
            total += sum_squares(scores, rows.weights, rows.clusters)
            progress.tick()
        return total

    return share


def exploratory_trace(data: Standardized, point: Point, on_floor: Array) -> Share:
    """For complete, independent rows, with the expected information, which need not be formed.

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
