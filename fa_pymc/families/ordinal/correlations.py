"""The thresholds and the correlations of the latent responses.

Thresholds, means and variances come first, from each column's observed values. Each correlation
then maximises its pair's likelihood over the rows that observe both (Olsson, 1979).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri, owens_t

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.items import Items

FAR = 1e3  # stands for an infinite threshold, which would turn differences into NaN
NEAR_ZERO = 1e-14  # stands for a threshold of zero, by which Owen's formula divides
LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2
MEAN, VARIANCE = 0, 1  # the places of a continuous variable's parameters
type Pairs = Polychoric | Polyserial | Pearson

LARGEST = 0.999  # a table with empty corners can be likeliest at ±1, where nothing is defined
FEWEST_ROWS = 5  # a pair that is seen together less often has no usable estimate or weight
PRECISION = 1e-9  # the last step in a correlation
MAX_STEPS = 60  # enough for bisection alone
CELLS_AT_ONCE = 2**21  # rows times pairs
LEAST_PROBABILITY = 1e-14  # of a cell: differences of Φ₂ that are smaller are mostly rounding
HALF_COUNT = 0.5  # put into an empty cell of a table whose correlation would be ±1
CHECKERBOARD = np.array([[1.0, -1.0], [-1.0, 1.0]])  # a change that keeps a 2 × 2 table's margins


def density(x: Array) -> Array:
    return np.exp(-(x**2) / 2 - LOG_ROOT_TWO_PI)


def bivariate_density(h: Array, k: Array, rho: Array) -> Array:
    """φ₂(h, k; ρ), which is also the derivative of Φ₂ in ρ."""
    unexplained = 1 - rho**2
    exponent = (h**2 - 2 * rho * h * k + k**2) / (2 * unexplained)
    return np.exp(-exponent) / (2 * np.pi * np.sqrt(unexplained))


def bivariate_cdf(h: Array, k: Array, rho: Array) -> Array:
    """Φ₂(h, k; ρ) for |ρ| < 1, from Owen's (1956) T function."""
    h, k = np.where(h == 0, NEAR_ZERO, h), np.where(k == 0, NEAR_ZERO, k)
    spread = np.sqrt(1 - rho**2)
    wedges = owens_t(h, (k - rho * h) / (h * spread)) + owens_t(k, (h - rho * k) / (k * spread))
    return (ndtr(h) + ndtr(k)) / 2 - wedges - np.where(h * k < 0, 0.5, 0.0)


class Interval(NamedTuple):
    """For P = Φ(upper) − Φ(lower): log P, and the density at each end over P."""

    log_probability: Array
    at_lower: Array
    at_upper: Array

    @classmethod
    def between(cls, lower: Array, upper: Array) -> "Interval":
        """Accurate far into either tail, since an interval above zero is reflected."""
        is_above = lower + upper > 0
        low, high = np.where(is_above, -upper, lower), np.where(is_above, -lower, upper)
        log_high = log_ndtr(high)
        log_probability = log_high + np.log(-np.expm1(log_ndtr(low) - log_high))
        return cls(
            log_probability,
            at_lower=np.exp(-(lower**2) / 2 - LOG_ROOT_TWO_PI - log_probability),
            at_upper=np.exp(-(upper**2) / 2 - LOG_ROOT_TWO_PI - log_probability),
        )


@dataclass(frozen=True, eq=False)
class Margins:
    """Variable j answers c where its standardised latent response is in `cuts[j, c : c + 2]`.

    `cuts` (p, C + 1) has each variable's thresholds between −FAR and as many FAR as fill the row.
    An ordinal variable has the `center` 0 and the `scale` 1, and `counts` its observed cells.
    """

    is_ordinal: Array
    cuts: Array
    center: Array
    scale: Array
    counts: Array

    @classmethod
    def of(cls, items: Items) -> "Margins":
        values, is_ordinal = items.values, items.coding.is_ordinal
        counts = np.count_nonzero(~np.isnan(values), axis=0)
        cuts = np.full((len(counts), items.coding.n_categories.max() + 1), FAR)
        cuts[:, 0] = -FAR
        for j in np.flatnonzero(is_ordinal):
            answers = values[~np.isnan(values[:, j]), j].astype(int)
            below = np.bincount(answers).cumsum()[:-1] / counts[j]
            cuts[j, 1 : len(below) + 1] = ndtri(below)
        center, scale = np.zeros(len(counts)), np.ones(len(counts))
        center[~is_ordinal] = np.nanmean(values[:, ~is_ordinal], axis=0)
        scale[~is_ordinal] = np.nanstd(values[:, ~is_ordinal], axis=0)
        return cls(is_ordinal, cuts, center, scale, counts)

    @property
    def n_parameters(self) -> int:
        """The most that any variable has: its thresholds, or a mean and a variance."""
        return max(self.cuts.shape[1] - 2, 2)

    @property
    def thresholds(self) -> Array:
        """(p, C − 1), with NaN where a variable has no more."""
        inner = self.cuts[:, 1:-1]
        return np.where(inner < FAR, inner, np.nan)

    @cached_property
    def threshold_places(self) -> tuple[Array, ...]:
        """Each threshold's variable, and its number among those of that variable."""
        return np.nonzero(~np.isnan(self.thresholds))

    @property
    def threshold_errors(self) -> Array:
        """√(F(1 − F)/n) / φ(τ), where F = Φ(τ) is the share of answers below the threshold."""
        below = ndtr(self.thresholds)
        return np.sqrt(below * (1 - below) / self.counts[:, None]) / density(self.thresholds)

    def standardize(self, values: Array) -> Array:
        return (values - self.center) / self.scale


@dataclass(frozen=True, eq=False)
class MarginInfluence:
    """What each row adds to the error of each variable's own estimates.

    It is the row's score over the information, and that is estimated by the scores' outer product,
    as in Muthén (1984). `rows` are standardised.
    """

    margins: Margins
    rows: Array

    def of(self, some: Array) -> Array:
        """(p, some rows, `n_parameters`), and 0 for a missing cell."""
        margins, columns = self.margins, self.rows[some].T
        found = np.zeros((*columns.shape, margins.n_parameters))
        thresholds = margins.thresholds[:, None, :]
        is_below = columns[..., None] <= np.arange(thresholds.shape[-1])
        per_row = 1 / (margins.counts[:, None, None] * density(thresholds))
        found[..., : thresholds.shape[-1]] = (is_below - ndtr(thresholds)) * np.nan_to_num(per_row)
        found[np.isnan(found) | np.isnan(columns)[..., None]] = 0
        continuous = ~margins.is_ordinal
        found[continuous, :, :2] = _normal_scores(columns[continuous]) @ self._inverse_information
        return found

    @cached_property
    def _inverse_information(self) -> Array:
        scores = _normal_scores(self.rows.T[~self.margins.is_ordinal])
        # The two scores of a column with two values are proportional, so there is no true inverse.
        return np.linalg.pinv(scores.mT @ scores, rtol=1e-10, hermitian=True)


def _normal_scores(columns: Array) -> Array:
    """In the mean and the variance (..., 2), of standardised values."""
    return np.nan_to_num(np.stack([columns, (columns**2 - 1) / 2], axis=-1))


@dataclass(frozen=True, eq=False)
class Correlations:
    """`estimates` has the correlations of each batch of `pairs`. `rows` are standardised."""

    margins: Margins
    rows: Array
    pairs: list[Pairs]
    estimates: list[Array]

    @classmethod
    def of(cls, items: Items) -> "Correlations":
        margins = Margins.of(items)
        rows = margins.standardize(items.values)
        pairs, rough = _pairs_by_kind(margins, rows), _rough_correlations(rows)
        estimates = [_maximize(some, rough[some.first, some.second]) for some in pairs]
        return cls(margins, rows, pairs, estimates)

    @cached_property
    def matrix(self) -> Array:
        """(p, p), with NaN for pairs that are too rarely observed together."""
        matrix = np.where(np.eye(self.rows.shape[1]), 1.0, np.nan)
        for some, rho in zip(self.pairs, self.estimates):
            matrix[some.first, some.second] = matrix[some.second, some.first] = rho
        return matrix

    @property
    def corrected(self) -> Array:
        """The pairs (·, 2) whose table had an empty cell filled."""
        found = [
            np.column_stack([some.first, some.second])[some.corrections.any(axis=(1, 2))]
            for some in self.pairs
            if isinstance(some, Polychoric)
        ]
        return np.vstack([np.empty((0, 2), dtype=int), *found])


def _pairs_by_kind(margins: Margins, rows: Array) -> list[Pairs]:
    observed = (~np.isnan(rows)).astype(float)
    is_paired = (observed.T @ observed >= FEWEST_ROWS) & ~np.eye(rows.shape[1], dtype=bool)
    ordinal, continuous = margins.is_ordinal, ~margins.is_ordinal
    kinds: list[tuple[type[Pairs], Array]] = [
        (Polychoric, np.triu(np.outer(ordinal, ordinal))),
        (Polyserial, np.outer(continuous, ordinal)),
        (Pearson, np.triu(np.outer(continuous, continuous))),
    ]
    found = []
    for kind, is_of_kind in kinds:
        first, second = np.nonzero(is_of_kind & is_paired)
        for some in batches(len(first), len(rows), CELLS_AT_ONCE) if len(first) else []:
            found.append(kind(margins, rows, first[some], second[some]))
    return found


def _rough_correlations(rows: Array) -> Array:
    """Of the category numbers, with missing cells at their means: a start."""
    centred = np.nan_to_num(rows - np.nanmean(rows, axis=0))
    centred /= np.linalg.norm(centred, axis=0)
    return (centred.T @ centred).clip(-0.9, 0.9)


def _maximize(pairs: Pairs, start: Array) -> Array:
    """Where each score vanishes: by the secant method, with bisection if it leaves its bracket."""
    low, high = np.full_like(start, -LARGEST), np.full_like(start, LARGEST)
    rho, (score, curvature) = start, pairs.score(start)
    is_moving = np.ones(len(rho), dtype=bool)
    for _ in range(MAX_STEPS):
        progress.tick()
        low, high = np.where(score > 0, rho, low), np.where(score < 0, rho, high)
        proposal = rho + score / np.maximum(curvature, np.finfo(float).eps)
        proposal = np.where((low <= proposal) & (proposal <= high), proposal, (low + high) / 2)
        is_moving &= np.abs(proposal - rho) > PRECISION
        if not is_moving.any():
            break
        step = np.where(is_moving, proposal - rho, 0.0)
        before, rho = score, rho + step
        score, outer_product = pairs.score(rho)
        secant = (before - score) / np.where(is_moving, step, 1.0)
        curvature = np.where(secant > 0, secant, outer_product)
    return rho


@dataclass(frozen=True, eq=False)
class Polychoric:
    """The likelihood of pairs of ordinal columns `first` and `second` (m,), from their tables."""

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


@dataclass(frozen=True, eq=False)
class _ByRow:
    """Pairs whose `first` variable is continuous. They offer what `Polychoric` does."""

    margins: Margins
    rows: Array
    first: Array
    second: Array

    def row_scores(self, rho: Array, some: Array | slice) -> Array:
        raise NotImplementedError

    def score(self, rho: Array) -> tuple[Array, Array]:
        scores = self.row_scores(rho, slice(None))
        return scores.sum(axis=0), np.sum(scores**2, axis=0)

    def _columns(self, some: Array | slice) -> tuple[Array, Array, Array]:
        """Both columns of each pair (some, m) with 0 where missing, and where both are observed."""
        first, second = self.rows[some][:, self.first], self.rows[some][:, self.second]
        return np.nan_to_num(first), np.nan_to_num(second), ~np.isnan(first + second)

    def _with_moments(self, scores: Array, x: Array, slopes: Array) -> Array:
        """Σ of `scores` times those of a mean and a variance, from the `slopes` ∂ℓ/∂x."""
        sums = np.zeros((len(self.first), self.margins.n_parameters))
        sums[:, MEAN] = -np.sum(scores * slopes, axis=0)
        sums[:, VARIANCE] = -np.sum(scores * (1 + x * slopes), axis=0) / 2
        return sums


class Polyserial(_ByRow):
    """ℓ = log φ(x) + log[Φ(u₊) − Φ(u₋)], with u = (τ − ρx)/√(1 − ρ²) at the answer's two ends."""

    def row_scores(self, rho: Array, some: Array | slice) -> Array:
        return self._terms(rho, some)[0]

    def information(self, rho: Array) -> tuple[Array, Array, Array]:
        scores, interval = self._terms(rho, slice(None))
        x, answers, _ = self._columns(slice(None))
        at_lower, at_upper = np.array([interval.at_lower, interval.at_upper]) / np.sqrt(1 - rho**2)
        with_thresholds = [
            np.sum(scores * (at_upper * (answers == t) - at_lower * (answers == t + 1)), axis=0)
            for t in range(self.margins.n_parameters)
        ]
        with_moments = self._with_moments(scores, x, -x - rho * (at_upper - at_lower))
        return np.sum(scores**2, axis=0), with_moments, np.transpose(with_thresholds)

    def _terms(self, rho: Array, some: Array | slice) -> tuple[Array, Interval]:
        x, answers, is_observed = self._columns(some)
        lower = self.margins.cuts[self.second, answers.astype(int)]
        upper = self.margins.cuts[self.second, answers.astype(int) + 1]
        spread = np.sqrt(1 - rho**2)
        interval = Interval.between((lower - rho * x) / spread, (upper - rho * x) / spread)
        scores = interval.at_upper * (rho * upper - x) - interval.at_lower * (rho * lower - x)
        return np.where(is_observed, scores / spread**3, 0.0), interval


class Pearson(_ByRow):
    """ℓ = log φ₂(x, y; ρ). Without missing cells, its maximum is the usual correlation."""

    def row_scores(self, rho: Array, some: Array | slice) -> Array:
        x, y, is_observed = self._columns(some)
        unexplained = 1 - rho**2
        scores = rho / unexplained + (x - rho * y) * (y - rho * x) / unexplained**2
        return np.where(is_observed, scores, 0.0)

    def information(self, rho: Array) -> tuple[Array, Array, Array]:
        scores, (x, y, _) = self.row_scores(rho, slice(None)), self._columns(slice(None))
        return (
            np.sum(scores**2, axis=0),
            self._with_moments(scores, x, (rho * y - x) / (1 - rho**2)),
            self._with_moments(scores, y, (rho * x - y) / (1 - rho**2)),
        )
