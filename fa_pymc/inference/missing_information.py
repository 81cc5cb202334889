"""The saturated normal model's trace tr(A⁻¹B) where values are missing.

At the maximum the trace is the same in any parameters, so it is taken in the natural ones. Their
sufficient statistic is T = zzᵀ, for z = (x − μ, 1). Given a row's observed values, let z have the
mean ẑ and the covariance C, which is zero outside the missing variables. Then (Louis, 1982)

    the row's score            = ẑẑᵀ + C − E[T],
    the observed information A = n Var(T) − Σ Var(T | row),
    Cov(T_ab, T_cd | row)      = C_ac W_bd + C_ad W_bc + C_bc W_ad + C_bd W_ac,   W = ẑẑᵀ + C/2.

So the work for A is in proportion to the number of missing values. Symmetric matrices are packed
here: a column holds the lower triangle of one, row after row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.saturated import Saturated
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.inference.row_scores import (
    PatternRows,
    Share,
    batch_size,
    complete_trace,
    rows_by_pattern,
)
from fa_pymc.inference.score_sums import sum_products, sum_squares

MANY_ROWS = 4  # for each parameter: then B is quicker to form than each row's score is to solve

# A large A is held in single precision, which halves the time and the memory. The rounding errors
# average out in the trace, whose relative error is about 2 × 10⁻⁷ over A's typical pivot.
MANY_ENTRIES = 2000
LEAST_SINGLE_PIVOT = 0.05


def saturated_trace(data: Standardized, estimate: Saturated) -> Share:
    """Σ w² sᵀA⁻¹s, over μ and the entries of Σ that some row observes. NaN if A is singular."""
    if data.is_complete:
        return complete_trace(data, estimate.mean, estimate.covariance)
    if (information := SaturatedInformation.of(data, estimate)) is None:
        return lambda chunk: np.nan

    def share(chunk: Chunk) -> Any:
        if chunk.clusters is None:
            roots = map(information.whitened, information.score_roots(chunk))
            return sum(np.sum(root**2, dtype=float) for root in roots)
        return sum(
            sum_squares(information.whitened(scores).astype(float), rows.weights, rows.clusters)
            for scores, rows in information.scores(chunk)
        )

    return share


@dataclass(frozen=True, eq=False)
class SaturatedInformation:
    """A = RᵀR, for the upper triangle R of `root`. The `unknown` entries have no score."""

    data: Standardized
    estimate: Saturated
    precision: Array
    unknown: Array
    root: Array

    @classmethod
    def of(cls, data: Standardized, estimate: Saturated) -> "SaturatedInformation | None":
        """None if A is singular."""
        from scipy.linalg import get_lapack_funcs

        p, precision = data.n_variables, np.linalg.inv(estimate.covariance)
        lower, is_asked = np.tril_indices(p + 1), data.counts > 0
        is_known = np.block([[~data.unpaired(), is_asked[:, None]], [is_asked, False]])
        unknown = np.flatnonzero(~is_known[lower])  # and the constant 1

        def factorize(dtype: type) -> tuple[Array, float]:
            """A's Cholesky factor, and its typical pivot as a share of the diagonal, erring low."""
            information = _information(data.stack, estimate, precision, dtype)
            information[unknown], information[:, unknown] = 0, 0
            information[unknown, unknown] = 1  # their scores are 0, so any value serves
            diagonal, cholesky = (
                information.diagonal().copy(),
                get_lapack_funcs("potrf", dtype=dtype),
            )
            root, has_failed = cholesky(information.T, overwrite_a=True, clean=False)
            if has_failed:
                return root, 0.0
            return root, np.mean((diagonal / root.diagonal() ** 2) ** 2) ** -0.5

        pivot, as_if_complete = 0.0, precision.diagonal().mean() ** -2
        if len(lower[0]) > MANY_ENTRIES and as_if_complete > LEAST_SINGLE_PIVOT:
            root, pivot = factorize(np.float32)
        if pivot < LEAST_SINGLE_PIVOT:
            root, pivot = factorize(np.float64)
        return cls(data, estimate, precision, unknown, root) if pivot > 0 else None

    def scores(self, chunk: Chunk) -> Iterator[tuple[Array, PatternRows]]:
        """Batches of rows, after their scores (m, entries)."""
        dtype, lower = self.root.dtype, np.tril_indices(len(self.precision) + 1)
        expected = np.pad(self.estimate.covariance, (0, 1))[lower].astype(dtype)
        for rows in rows_by_pattern(
            chunk, self.data, self.estimate.mean, batch_size(len(self.root))
        ):
            scores, (entries, columns, values) = _conditional_moments(
                rows.residuals, 1.0, rows.observed, rows.pattern, self.precision, dtype
            )
            scores[entries, columns] += values
            scores -= expected[:, None]
            scores[self.unknown] = 0
            yield scores.T, rows

    def score_sums(self, chunk: Chunk) -> Any:
        """What these rows add to B."""
        return sum(
            sum_products(scores.astype(float), rows.weights, rows.clusters)
            for scores, rows in self.scores(chunk)
        )

    def score_roots(self, chunk: Chunk) -> Iterator[Array]:
        """Matrices G whose GᵀG add up to B, for independent rows."""
        from scipy.linalg import lapack

        if len(chunk.values) <= MANY_ROWS * len(self.root) or self.root.dtype != float:
            for scores, rows in self.scores(chunk):
                if rows.weights is not None:
                    scores *= rows.weights[:, None]
                yield scores
        elif np.ndim(total := self.score_sums(chunk)):
            factor, pivots, rank, _ = lapack.dpstrf(total)
            yield np.triu(factor[:rank])[:, np.argsort(pivots)]

    def whitened(self, scores: Array) -> Array:
        """Each row times R⁻¹."""
        return self._blas("trsm")(1.0, self.root, scores, side=1)

    def solved(self, whitened: Array) -> Array:
        """A⁻¹s for each row, from its `whitened` score."""
        return self._blas("trsm")(1.0, self.root, whitened, side=1, trans_a=1)

    def between(self, moves: Array) -> Array:
        """ΔᵀAΔ, for these moves Δ (entries, ·)."""
        half = self._blas("trmm")(1.0, self.root, moves.T, side=1, trans_a=1).astype(float)
        return half @ half.T

    def _blas(self, name: str) -> Any:
        from scipy.linalg import get_blas_funcs

        return get_blas_funcs(name, [self.root])


def positions(size: int) -> Array:
    """Where each entry of a symmetric matrix (size, size) is, once it is packed."""
    larger = np.maximum.outer(np.arange(size), np.arange(size))
    return larger * (larger + 1) // 2 + np.minimum.outer(np.arange(size), np.arange(size))


def _conditional_moments(
    residuals: Array, constant: Any, observed: Array, pattern: Array, precision: Array, dtype: Any
) -> tuple[Array, tuple[Array, Array, Array]]:
    """For m rows, ẑẑᵀ (entries, m); and the entries, rows and values of C where it is not zero.

    The residuals (m, p) are 0 where they are missing. With P = Σ⁻¹, C is the inverse of P's block
    for the missing variables, whose mean is −CPr.
    """
    m, p = residuals.shape
    filled, position = np.empty((p + 1, m), dtype), positions(p + 1)
    filled[:p], filled[p] = residuals.T, constant
    n_missing = p - np.count_nonzero(observed, axis=1)
    found = [(np.empty(0, dtype=int), np.empty(0, dtype=int), np.empty(0))]
    for size in np.unique(n_missing[n_missing > 0]):
        is_alike = n_missing == size
        missing = np.nonzero(~observed[is_alike])[1].reshape(-1, size)
        blocks = np.linalg.inv(precision[missing[:, :, None], missing[:, None, :]])
        rows = np.flatnonzero(is_alike[pattern])
        own = (np.cumsum(is_alike) - 1)[pattern[rows]]
        pulls = np.take_along_axis(residuals[rows] @ precision, missing[own], axis=1)
        filled[missing[own], rows[:, None]] = -np.matvec(blocks[own], pulls)
        first, second = np.tril_indices(size)
        entries = position[missing[:, first], missing[:, second]][own]
        values = blocks[:, first, second][own]
        found.append((entries.ravel(), rows.repeat(len(first)), values.ravel()))
    products = np.empty((position[p, p] + 1, m), dtype)
    for a, start in enumerate(position[:, 0]):
        np.multiply(filled[: a + 1], filled[a], out=products[start : start + a + 1])
    entries, rows, values = map(np.concatenate, zip(*found))
    return products, (entries, rows, values)


def _information(stack: Stack, estimate: Saturated, precision: Array, dtype: type) -> Array:
    """The lower triangle of A, over all the entries of T."""
    p = len(precision)
    position = positions(p + 1)
    size, starts = position[p, p] + 1, position[:, 0]

    # Σ C_ac W_bd. Var(T) is that of a row with no value, whose C is Σ.
    whole = np.pad(estimate.covariance, (0, 1))[np.tril_indices(p + 1)]
    of_all: Array = (stack.counts.sum() * whole).astype(dtype)
    products = np.outer(of_all, np.append(whole[:-1] / 2, 1).astype(dtype))
    is_observed, residuals = stack.observed.astype(bool), stack.residuals(estimate.mean)
    incomplete = np.flatnonzero(~is_observed.all(axis=1)[stack.missingness])
    for some in batches(len(incomplete), 1, batch_size(size)):
        rows = incomplete[some]
        present, pattern = np.unique(stack.missingness[rows], return_inverse=True)
        seen, constant = is_observed[stack.missingness[rows]], stack.mean_weights[rows]
        moments, (entries, columns, values) = _conditional_moments(
            residuals[rows] * seen, constant, is_observed[present], pattern, precision, dtype
        )
        moments[entries, columns] += constant[columns] ** 2 * values / 2
        moments = moments.T.copy()
        covariances: Array = np.zeros((len(rows), size), dtype)
        covariances[columns, entries] = values
        for a in np.flatnonzero(~seen.all(axis=0)).tolist():
            lacking, own = np.flatnonzero(~seen[:, a]), slice(starts[a], starts[a] + a + 1)
            products[own] -= covariances[lacking, own].T @ moments[lacking]
        progress.tick()

    # The rows of A for (a, b) need only the products among the variables up to a. Those for a
    # larger a are done first, so that A can take the place of the products.
    for a in range(p, -1, -1):
        own, end = slice(starts[a], starts[a] + a + 1), starts[a] + a + 1
        both = products[own, :end] + products[:end, own].T  # for (a, c) and (b, d)
        terms = both.T[position[: a + 1, : a + 1]]  # b, d, c
        for c, start in enumerate(starts[: a + 1]):
            np.add(
                terms[:, : c + 1, c], terms[:, c, : c + 1], out=products[own, start : start + c + 1]
            )
        progress.tick()
    return products
