"""The likelihood of the correlation behind two ordinal variables, from their table of counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.margins import Margins
from fa_pymc.families.ordinal.normal import bivariate_cdf, bivariate_density, density

LEAST_PROBABILITY = 1e-14  # of a cell: differences of Φ₂ that are smaller are mostly rounding
HALF_COUNT = 0.5  # put into an empty cell of a table whose correlation would be ±1
CHECKERBOARD = np.array([[1.0, -1.0], [-1.0, 1.0]])  # a change that keeps a 2 × 2 table's margins


@dataclass(frozen=True, eq=False)
class Polychoric:
    """The pairs of ordinal columns `first` and `second` (m,) of `rows`."""

    margins: Margins
    rows: Array
    first: Array
    second: Array

    @cached_property
    def tables(self) -> Array:
        """The counts (m, C, C), over the rows that have both answers."""
        size = self._size + 1
        cells = self._cells(slice(None))
        counts = np.bincount(cells.ravel(), minlength=len(self.first) * size**2)
        return counts.reshape(-1, size, size)[:, :-1, :-1].astype(float)

    @cached_property
    def corrections(self) -> Array:
        """What is added (m, C, C) to the tables that no row keeps from a correlation of ±1.

        In a 2 × 2 table half a count moves into the empty cell, and the margins stay, as in lavaan.
        A larger table gains half a count in its likeliest empty cell against the trend.
        """
        tables, cuts = self.tables, self.margins.cuts
        found, trend = np.zeros_like(tables), _perfect_trend(tables)
        is_binary = np.count_nonzero(~np.isnan(self.margins.thresholds), axis=1) == 1
        are_binary = is_binary[self.first] & is_binary[self.second]
        found[are_binary, :2, :2] = -HALF_COUNT * trend[are_binary, None, None] * CHECKERBOARD
        for pair in np.flatnonzero((trend != 0) & ~are_binary):
            shares = [np.diff(ndtr(cuts[j])) for j in (self.first[pair], self.second[pair])]
            upright = np.s_[:, :: int(trend[pair])]
            is_against = _discordant_with(tables[pair][upright])[upright] > 0
            found[pair].flat[np.argmax(np.outer(*shares) * is_against)] = HALF_COUNT
        return found

    def score(self, rho: Array) -> tuple[Array, Array]:
        """The derivative (m,) of each log-likelihood in ρ, and its rows' sum of squares."""
        tables, scores = self.tables + self.corrections, self._cell_scores(rho)[0]
        return np.sum(tables * scores, axis=(1, 2)), np.sum(tables * scores**2, axis=(1, 2))

    def row_scores(self, rho: Array, some: Array) -> Array:
        """That derivative for some rows (some, m), and 0 where either answer is missing."""
        return np.pad(self._cell_scores(rho)[0], [(0, 0), (0, 1), (0, 1)]).ravel()[
            self._cells(some)
        ]

    def information(self, rho: Array) -> tuple[Array, Array, Array]:
        """Sums over rows of ρ's score times: itself, and each variable's thresholds' scores."""
        scores, probabilities = self._cell_scores(rho)
        weighted = self.tables * scores / probabilities
        first, second = self.margins.cuts[self.first], self.margins.cuts[self.second]
        return (
            np.sum(self.tables * scores**2, axis=(1, 2)),
            self._with_thresholds(weighted, first, second, rho),
            self._with_thresholds(weighted.mT, second, first, rho),
        )

    @property
    def _size(self) -> int:
        return self.margins.cuts.shape[1] - 1

    def _cells(self, some: Array | slice) -> Array:
        """Each row's place (some, m) in the tables, with a last category added for missing."""
        size = self._size + 1
        answers = np.nan_to_num(self.rows[some], nan=size - 1).astype(np.int32)
        tables = np.arange(len(self.first), dtype=np.int32) * size**2
        return (answers * size)[:, self.first] + answers[:, self.second] + tables

    def _cell_scores(self, rho: Array) -> tuple[Array, Array]:
        """∂ log π/∂ρ and π (m, C, C). Each π is a double difference of Φ₂ at its cell's corners."""
        h, k = self.margins.cuts[self.first, :, None], self.margins.cuts[self.second, None, :]
        inner = h[:, 1:-1], k[..., 1:-1], rho[:, None, None]
        below = ndtr(h) * ndtr(k)  # which is exact along the edges
        below[:, 1:-1, 1:-1] = bivariate_cdf(*inner)
        slopes = np.zeros_like(below)
        slopes[:, 1:-1, 1:-1] = bivariate_density(*inner)
        probabilities = np.maximum(np.diff(np.diff(below, axis=1)), LEAST_PROBABILITY)
        scores = np.diff(np.diff(slopes, axis=1)) / probabilities
        # A cell that is lost in rounding has log π ≈ −c / (1 − |ρ|), which gives its derivative.
        vanishing = np.sign(rho) * np.log(LEAST_PROBABILITY) / (1 - np.abs(rho))
        is_lost = probabilities == LEAST_PROBABILITY
        return np.where(is_lost, vanishing[:, None, None], scores), probabilities

    def _with_thresholds(self, weighted: Array, own: Array, other: Array, rho: Array) -> Array:
        """Σ over cells of `weighted` ∂π/∂τ, for each of the row variable's thresholds τ.

        Raising τ moves φ(τ) P(column | τ) from the row above it to the row below it.
        """
        thresholds, rho = own[:, 1:-1, None], rho[:, None, None]
        columns = np.diff(ndtr((other[:, None, :] - rho * thresholds) / np.sqrt(1 - rho**2)))
        sums = np.sum(density(thresholds) * columns * -np.diff(weighted, axis=1), axis=-1)
        return np.pad(sums, [(0, 0), (0, self.margins.n_parameters - sums.shape[1])])


def _perfect_trend(tables: Array) -> Array:
    """1 (m,) if no two rows rank in opposite orders, −1 if no two rank alike, and otherwise 0."""
    opposite, alike = (
        np.sum(each * _discordant_with(each), axis=(1, 2)) for each in (tables, tables[..., ::-1])
    )
    return np.sign(alike) - np.sign(opposite)


def _discordant_with(tables: Array) -> Array:
    """For each cell (..., C, C), the rows higher on one variable and lower on the other."""
    order = np.tri(tables.shape[-1], k=-1)
    return order @ tables @ order + order.T @ tables @ order.T
