"""Clusters of observations, such as schools: their codes, sizes and intraclass correlations."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.row_sources import Chunk, RowSource
from fa_pymc.data.standardized import Standardized
from fa_pymc.display import count

NO_CLUSTER = -1


def as_codes(labels: Any, among: Iterable[Any] | None = None) -> Array:
    """Each label's number (n,), in order of appearance in `among` or in the labels themselves.

    Text is never read as a number, so "01" and "1" are two. A blank label has `NO_CLUSTER`.
    """
    index, distinct = pd.factorize(pd.Series(labels))
    known = dict.fromkeys(map(_stripped, distinct if among is None else among))
    numbers = {label: number for number, label in enumerate(known) if label != ""}
    codes = [numbers.get(_stripped(label), NO_CLUSTER) for label in distinct]
    return np.array([*codes, NO_CLUSTER])[index]


def _stripped(label: Any) -> Any:
    return label.strip() if isinstance(label, str) else label


@dataclass(frozen=True, eq=False)
class ClusterSums:
    """Sums (clusters, m) over the rows of each cluster, up to the highest code met so far."""

    values: Array

    @classmethod
    def of(cls, terms: Array, codes: Array) -> "ClusterSums":
        """The sums of the rows' terms (n, m). A row with no cluster does not count."""
        from scipy.sparse import csr_array

        rows = np.flatnonzero(codes != NO_CLUSTER)
        shape = codes.max(initial=0) + 1, len(codes)
        return cls(csr_array((np.ones(len(rows)), (codes[rows], rows)), shape) @ terms)

    def __add__(self, other: "ClusterSums | float") -> "ClusterSums":
        if not isinstance(other, ClusterSums):  # the 0 from which a sum starts
            return self
        size = max(len(self.values), len(other.values))
        return ClusterSums(self.padded(size) + other.padded(size))

    __radd__ = __add__

    def padded(self, size: int) -> Array:
        """The sums for exactly this many codes."""
        return np.pad(self.values[:size], [(0, max(size - len(self.values), 0)), (0, 0)])


class Clustering(NamedTuple):
    """How some rows fall into clusters. It holds no cluster's values, so a saved fit can keep it.

    `sizes` has the number of rows for each code, which all groups share. `intraclass` (p,) has each
    variable's unweighted intraclass correlation, from a one-way analysis of variance.
    """

    sizes: Array
    intraclass: Array

    @classmethod
    def of(cls, source: RowSource, units: Standardized) -> "Clustering":
        """The clustering of rows that have their codes, found in one pass; or a ValueError."""

        def sums(chunk: Chunk) -> tuple[ClusterSums, int]:
            assert chunk.clusters is not None
            is_used = ~np.isnan(chunk.values).all(axis=1)
            if chunk.weights is not None:
                is_used &= chunk.weights > 0
            used = np.flatnonzero(is_used)
            total = ClusterSums(np.zeros((0, 3 * units.n_variables + 1)))
            for some in batches(len(used), units.n_variables):
                scores = (chunk.values[used[some]] - units.center) / units.scale
                filled = np.nan_to_num(scores)
                terms = np.column_stack([np.ones(len(some)), ~np.isnan(scores), filled, filled**2])
                total += ClusterSums.of(terms, chunk.clusters[used[some]])
            return total, int(np.sum(chunk.clusters[used] == NO_CLUSTER))

        total, n_without = source.reduce(sums, lambda a, b: (a[0] + b[0], a[1] + b[1]))
        if n_without:
            raise ValueError(
                f"cluster is missing for {count(n_without, 'observation')}. Fill it in, or drop "
                "them. An observation that is independent of all the others needs a label of its "
                "own."
            )
        sizes = total.values[:, 0].round().astype(int)
        if np.count_nonzero(sizes) < 2:
            raise ValueError(
                "All the observations are in one cluster, but cluster-robust standard errors need "
                "at least two. Name the smaller units that were sampled, or drop cluster."
            )
        return cls(sizes, _intraclass(*np.hsplit(total.values[:, 1:], 3)))

    @property
    def n_clusters(self) -> int:
        return int(np.count_nonzero(self.sizes))

    @property
    def typical_size(self) -> float:
        """The mean, over the rows, of the size of a row's cluster."""
        return float(self.sizes @ self.sizes / self.sizes.sum())

    @property
    def effective_clusters(self) -> float:
        """How many clusters of equal size would be as precise: a few large ones count for most."""
        return float(self.sizes.sum() / self.typical_size)

    @property
    def design_effect(self) -> float:
        """By how much the clusters multiply the variance of a correlation between unrelated items.

        For the intraclass correlations ρ and the typical size m it is 1 + (m − 1) ρᵢρⱼ, which is
        averaged over the pairs.
        """
        rho = np.nan_to_num(self.intraclass).clip(0)
        of_pairs = (rho.sum() ** 2 - rho @ rho) / max(len(rho) * (len(rho) - 1), 1)
        return float(1 + (self.typical_size - 1) * of_pairs)

    def merge(self, other: "Clustering") -> "Clustering":
        """Two groups together. The correlations stay within groups, averaged by their sizes."""
        size, both = max(len(self.sizes), len(other.sizes)), (self, other)
        sizes = np.array([np.pad(one.sizes, (0, size - len(one.sizes))) for one in both])
        rho = np.ma.masked_invalid([one.intraclass for one in both])
        mean = np.ma.average(rho, axis=0, weights=sizes.sum(axis=1))
        return Clustering(sizes.sum(axis=0), np.ma.filled(mean, np.nan))


def _intraclass(counts: Array, sums: Array, squares: Array) -> Array:
    """ICC(1) for unequal sizes (Donner, 1986), from each cluster's sums (clusters, p).

    It is NaN for a variable that no cluster has twice, or that only one cluster has.
    """
    n, n_clusters = counts.sum(axis=0), np.count_nonzero(counts, axis=0)
    of_means = np.sum(sums**2 / np.maximum(counts, 1), axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        between = (of_means - sums.sum(axis=0) ** 2 / n) / (n_clusters - 1)
        within = (squares.sum(axis=0) - of_means) / (n - n_clusters)
        size = (n - np.sum(counts**2, axis=0) / n) / (n_clusters - 1)
        found = (between - within) / (between + (size - 1) * within)
    return np.where((n > n_clusters) & (n_clusters > 1), found, np.nan)
