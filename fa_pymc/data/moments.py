"""All that a Gaussian likelihood needs to know about a table."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc import display, progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, Names, as_frame, as_integer, as_rows, check_finite, frozen
from fa_pymc.data.clusters import Clustering
from fa_pymc.data.missing_codes import Excerpt, check_rows, check_tallies, declared_real, tally
from fa_pymc.data.row_sources import Chunk, DaskRows, RowSource
from fa_pymc.data.saturated import Saturated, saturate
from fa_pymc.data.standardized import Block, Standardized, regroup, standardize, summarize
from fa_pymc.data.tolerances import NEGATIVE_BY_ROUNDING, SINGLE_PRECISION
from fa_pymc.display import listing

GLANCE_ROWS = 200  # without a gap in this many, a table is first summed as if it were complete
SQUARE_COPIES = 4  # the covariances, the correlations, and two for their Cholesky factor

PRINTED_ASYMMETRY = 0.011  # of correlations with two decimals, rounded up on one side only


class Weighting(NamedTuple):
    """What weighted moments no longer show. The weights have a mean of 1."""

    n_missing: int
    sum_of_squares: float


@dataclass(frozen=True, eq=False, repr=False)
class Moments(display.Printable):
    """Sufficient statistics of a table, by pattern of missing values.

    Make one with `from_data`, `from_chunks` or `from_covariance`. A pattern with no more
    observations than variables keeps them, so wide data never become a p × p matrix.

    Attributes
    ----------
    names : tuple
        Column labels, or positions for an array.
    n_empty_rows : int
        The number of observations with every value missing. They are not counted in `n_obs`.
    has_mean : bool
        False for a covariance matrix given without means; `mean` is then zero.
    is_correlation : bool
        True for a matrix given with ones on its diagonal. Standard errors allow for that.
    """

    names: Names
    blocks: tuple[Block, ...]
    rows: Array
    n_empty_rows: int = 0
    has_mean: bool = True
    excerpt: Excerpt | None = None
    is_correlation: bool = False
    weighting: Weighting | None = None
    source: RowSource | None = None  # the rows themselves, which only a fit's own moments have
    clustering: Clustering | None = None

    @classmethod
    def from_data(cls, rows: Any) -> "Moments":
        """Summarise a DataFrame or an (n, p) array, NumPy or Dask, in one pass. NaN is missing.

        A likely missing-value code, such as -99, is an error; see `declare_real`. In chunks and
        in Dask collections it is an error once the moments are used for a model.
        """
        if hasattr(rows, "to_delayed"):
            return DaskRows.of(rows).reduce(_from_chunk, Moments.merge)
        values, names = as_rows(rows)
        refuse_matrix(values)
        moments = summarize_rows(values, names)
        check_rows(values, names, declared_real(rows))
        is_wide = len(values) <= len(names)  # then the moments hold the rows already
        return replace(moments, excerpt=Excerpt.of(values[:0] if is_wide else values))

    @classmethod
    def from_chunks(cls, chunks: Iterable[Any]) -> "Moments":
        """Summarise a stream of tables with the same columns, holding one at a time."""
        with progress.task("Summing the observations"):
            parts = map(_from_chunk, chunks)
            first = next(parts, None)
            if first is None:
                raise ValueError("chunks is empty; give at least one table.")
            return reduce(cls.merge, parts, first)

    @classmethod
    def from_covariance(cls, S: Any, n_obs: int, ddof: int = 0, mean: Any = None) -> "Moments":
        """Take a covariance or correlation matrix.

        Parameters
        ----------
        S : DataFrame or array (p, p)
            Symmetric and positive semi-definite.
        n_obs : int
            The sample size, N.
        ddof : int
            S has divisor `n_obs - ddof`. 0 takes S as given; use 1 for the output of
            `DataFrame.cov`, `numpy.cov` or R's `cov`.
        mean : array (p,), optional
            Needed only for factor scores.
        """
        ddof = as_integer(ddof, "ddof", 0)
        n_obs = as_integer(n_obs, "n_obs", max(2, ddof + 1))
        S = as_frame(S)
        if isinstance(S, pd.DataFrame) and S.index.is_unique and set(S.index) == set(S.columns):
            S = S.loc[S.columns]
        values, names = as_rows(S if isinstance(S, pd.DataFrame) else np.atleast_2d(S))
        covariance = checked_covariance(values.astype(float), names) * ((n_obs - ddof) / n_obs)
        if isinstance(mean, pd.Series) and set(mean.index) == set(names):
            mean = mean[list(names)]
        center = frozen(np.zeros(len(names)) if mean is None else mean)
        if center.shape != (len(names),) or not np.isfinite(center).all():
            raise ValueError(f"mean must hold {len(names)} finite values; got {center!r}.")
        block = Block(np.ones(len(names), dtype=bool), n_obs, center, covariance)
        return cls(
            names,
            (block,),
            np.empty((0, len(names))),
            has_mean=mean is not None,
            is_correlation=has_unit_diagonal(values),
        )

    @property
    def is_simple_sample(self) -> bool:
        """Whether the observations are independent and of equal weight."""
        return self.weighting is None and self.clustering is None

    @property
    def effective_rows(self) -> float:
        """The effective sample size of a correlation, allowing for weights and clusters."""
        return self.unweighted_rows / (self.clustering.design_effect if self.clustering else 1)

    @property
    def unweighted_rows(self) -> float:
        """The effective sample size, allowing for the weights alone (Kish, 1965)."""
        if self.weighting is None:
            return self.n_obs
        return self.n_obs**2 / self.weighting.sum_of_squares

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both tables' observations together."""
        if other.names != self.names:
            raise ValueError(
                f"Moments merge only with the same columns in the same order: expected "
                f"{listing(self.names)}; got {listing(other.names)}."
            )
        if not (self.has_mean and other.has_mean):
            raise ValueError("Moments merge only with their means: pass mean= to from_covariance.")
        blocks, rows = regroup(self.blocks + other.blocks, np.vstack([self.rows, other.rows]))
        n_empty_rows = self.n_empty_rows + other.n_empty_rows
        excerpts = [part.excerpt for part in (self, other) if part.excerpt is not None]
        excerpt = reduce(Excerpt.merge, excerpts) if excerpts else None
        merged = Moments(self.names, blocks, rows, n_empty_rows, excerpt=excerpt)
        if self.clustering and other.clustering:
            merged = replace(merged, clustering=self.clustering.merge(other.clustering))
        if self.weighting is None and other.weighting is None:
            return merged
        if self.weighting is None or other.weighting is None:
            raise ValueError("Weighted moments merge only with other weighted moments.")
        weighting = Weighting(
            self.n_missing + other.n_missing,
            self.weighting.sum_of_squares + other.weighting.sum_of_squares,
        )
        return replace(merged, weighting=weighting)

    @property
    def n_obs(self) -> int:
        """The number of observations with at least one value."""
        return round(sum(block.count for block in self.blocks)) + len(self.rows)

    @property
    def n_missing(self) -> int:
        """The number of missing values in the observations that are counted."""
        if self.weighting is not None:
            return self.weighting.n_missing
        return int((self.n_obs - self.standardized.counts).sum())

    @property
    def mean(self) -> Array:
        """Means (p,). With missing values, their maximum-likelihood estimates."""
        data = self.standardized
        if data.is_complete:
            return data.center.copy()
        return np.where(data.counts > 0, data.center + data.scale * self._estimates.mean, np.nan)

    @property
    def covariance(self) -> Array:
        """Covariance (p, p) with divisor n.

        With missing values, its maximum-likelihood estimate; NaN for pairs never observed together.
        """
        data = self.standardized
        if data.is_complete and self.blocks:
            return self.blocks[0].covariance.copy()
        matrix = data.dense() if data.is_complete else self._estimates.covariance
        if data.n_unpaired:
            matrix = np.where(data.unpaired(), np.nan, matrix)
        return matrix * np.outer(data.scale, data.scale)

    @cached_property
    def standardized(self) -> Standardized:
        return standardize(self.blocks, self.rows)

    @cached_property
    def saturated(self) -> Saturated | str:
        """The unrestricted Gaussian fit on the standardised scale, or why there is none."""
        return saturate(self.standardized)

    @property
    def _estimates(self) -> Saturated:
        if isinstance(self.saturated, str):
            raise ValueError(f"The mean and covariance have no estimate: {self.saturated}.")
        return self.saturated

    @property
    def n_pairs(self) -> int:
        """The number of pairs of variables that are observed together at least once."""
        p = len(self.names)
        return p * (p - 1) // 2 - self.standardized.n_unpaired

    def rows_in_memory(self) -> Chunk:
        """The rows that count, with any weights: those with a value and a weight above zero."""
        assert self.source is not None
        rows = Chunk.joined(self.source.reduce(lambda chunk: [chunk], operator.add))
        counts = ~np.isnan(rows.values).all(axis=1)
        return rows.take(counts if rows.weights is None else counts & (rows.weights > 0))

    def describe(self) -> str:
        """The numbers of observations, variables and missing values, in a phrase."""
        counts = self.n_obs, len(self.names), self.n_missing
        text = ", ".join(map(display.count, counts, ("observation", "variable", "missing value")))
        if self.n_empty_rows:
            text += f" ({display.count(self.n_empty_rows, 'empty observation')} not counted)"
        if self.weighting is not None:
            text += f", with sampling weights (effective N = {self.unweighted_rows:,.0f})"
        if self.clustering is not None:
            text += f", from {display.count(self.clustering.n_clusters, 'cluster')}"
        return text

    def presentation(self) -> list[display.Part]:
        data = self.standardized
        columns = {"observed": data.counts, "mean": data.center, "sd": np.sqrt(data.variance)}
        frame = pd.DataFrame(columns, list(self.names))
        return [display.Table(f"Moments of {self.describe()}; {display.IN_UNITS}", frame)]


def as_moments(data: Any) -> Moments:
    """A user's data as moments, screened for missing-value codes."""
    moments = data if isinstance(data, Moments) else Moments.from_data(data)
    if moments.excerpt is not None:
        check_tallies(moments.excerpt.tallies, moments.names, moments.excerpt.real)
    return moments


def _from_chunk(chunk: Any) -> Moments:
    """Part of a table keeps its tallies: codes are judged once all the parts are in."""
    values, names = as_rows(chunk)
    moments = summarize_rows(values, names)
    return replace(moments, excerpt=Excerpt.of(values, map(tally, values.T), declared_real(chunk)))


def summarize_rows(values: Array, names: Names | None = None) -> Moments:
    """The moments of rows (n, p), unscreened: for replicates, subsets and rows already checked."""
    n, p = values.shape
    names = tuple(range(p)) if names is None else names
    if p == 0:
        raise ValueError("data has no columns; give at least one numeric variable.")
    limits.check_variables(p)
    remedy = "Select fewer columns."
    limits.require(min(n, p), limits.SQUARE, "variables for this many observations", remedy)
    if n > p:
        limits.check_covariances(p, SQUARE_COPIES)
    if n > p and not np.isnan(values[:: max(n // GLANCE_ROWS, 1)]).any():
        block = summarize(values, np.ones(p, dtype=bool))
        if np.isfinite(block.covariance.diagonal()).all():
            return Moments(names, (block,), np.empty((0, p)))
    elif n <= p and np.isfinite(values).all():
        return Moments(names, (), frozen(values))
    check_finite(values, names)
    empty = np.isnan(values).all(axis=1)
    if empty.any():
        values = values[~empty]
    blocks, rows = regroup((), values.astype(float, copy=False))
    return Moments(names, blocks, rows, n_empty_rows=int(empty.sum()))


# Recognising a covariance matrix, and checking one that a user gives


def refuse_matrix(values: Array) -> None:
    """Raise a ValueError if these "rows" are a symmetric matrix, or one triangle of it."""
    n, p = values.shape
    if n != p or p < 2 or not (values.diagonal() > 0).all():
        return
    values = values.astype(float, copy=False)
    one_triangle = np.isnan(values) != np.isnan(values.T)
    if (is_mirrored(values) | one_triangle).all():
        raise ValueError(
            "data is square and symmetric, so it is a covariance or correlation matrix, not raw "
            "data. Use Moments.from_covariance(S, n_obs), or --n-obs on the command line."
        )


def is_mirrored(matrix: Array) -> Array:
    """True (p, p) where an entry equals its mirror image, to the precision of a printed table."""
    scale = np.sqrt(np.abs(np.outer(matrix.diagonal(), matrix.diagonal())))
    with np.errstate(invalid="ignore"):
        return np.abs(matrix - matrix.T) <= PRINTED_ASYMMETRY * scale


def has_unit_diagonal(matrix: Array) -> bool:
    """Whether it is a correlation matrix, to the precision with which one is computed."""
    return bool(np.abs(matrix.diagonal() - 1).max() < SINGLE_PRECISION)


def checked_covariance(matrix: Array, names: Names) -> Array:
    """The matrix, made exactly symmetric; or a ValueError that says why it is no covariance."""
    if matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(
            f"S must be square; got shape {matrix.shape}. For raw data, use Moments.from_data."
        )
    not_finite = ~np.isfinite(matrix).all(axis=0)
    if not_finite.any():
        raise ValueError(
            f"S has missing or infinite entries for {listing(np.array(names)[not_finite])}. "
            "Fill them in, or give the raw data instead."
        )
    scale = np.sqrt(np.where(matrix.diagonal() == 0, 1, np.abs(matrix.diagonal())))
    scaled = matrix / np.outer(scale, scale)
    symmetric = (matrix + matrix.T) / 2
    asymmetry = np.abs(scaled - scaled.T)
    if asymmetry.max() > SINGLE_PRECISION:
        i, j = np.unravel_index(asymmetry.argmax(), matrix.shape)
        raise ValueError(
            f"S is not symmetric: {listing([names[i], names[j]])} have {matrix[i, j]:g} "
            f"and {matrix[j, i]:g} (smallest eigenvalue of its symmetric part: "
            f"{np.linalg.eigvalsh(symmetric)[0]:.4g}). Correct the entries."
        )
    if np.linalg.eigvalsh(scaled)[0] < -NEGATIVE_BY_ROUNDING:
        raise ValueError(
            f"S is not positive definite: its smallest eigenvalue is "
            f"{np.linalg.eigvalsh(symmetric)[0]:.4g}. Check it for typing errors; if it comes "
            "from pairwise deletion, give the raw data with their missing values instead."
        )
    return symmetric
