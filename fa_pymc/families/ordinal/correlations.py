"""The polychoric, polyserial and Pearson correlations of the latent responses.

Given the `Margins`, each correlation maximises its pair's likelihood over the rows that observe
both (Olsson, 1979). With covariates, the correlations are those of the residuals (Muthén, 1984).
Every sum over the rows has their sampling weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.special import ndtr

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.items import Items
from fa_pymc.families.ordinal.margins import Margins, Selection, StandardizedRows
from fa_pymc.families.ordinal.normal_integrals import (
    FAR,
    Interval,
    bivariate_cdf,
    bivariate_density,
    density,
    dependence,
)

type Pairs = Polychoric | PolychoricByRow | Polyserial | Pearson

LARGEST = 0.999  # a table with empty corners can be likeliest at ±1, where nothing is defined
FEWEST_ROWS = 5  # a pair that is seen together less often has no usable estimate or weight
PRECISION = 1e-9  # the last step in a correlation
MAX_STEPS = 60  # enough for bisection alone
CELLS_AT_ONCE = 2**21  # rows times pairs
TERMS_AT_ONCE = 2**15  # the same, where each has a term of its own, which should stay in the cache
LEAST_PROBABILITY = 1e-14  # of a cell: differences of Φ₂ that are smaller are mostly rounding
HALF_COUNT = 0.5  # put into an empty cell of a table whose correlation would be ±1
CHECKERBOARD = np.array([[1.0, -1.0], [-1.0, 1.0]])  # a change that keeps a 2 × 2 table's margins


@dataclass(frozen=True, eq=False)
class Correlations:
    """The estimated correlations. `estimates` has those of each batch of `pairs`."""

    responses: StandardizedRows
    pairs: list[Pairs]
    estimates: list[Array]

    @classmethod
    def of(cls, items: Items) -> "Correlations":
        margins = Margins.of(items)
        responses = StandardizedRows(
            margins, margins.standardize(items.values), items.relative_weights
        )
        pairs, rough = _pairs_by_kind(responses), _rough_correlations(responses)
        estimates = [_maximize(some, rough[some.first, some.second]) for some in pairs]
        return cls(responses, pairs, estimates)

    @property
    def margins(self) -> Margins:
        return self.responses.margins

    @cached_property
    def matrix(self) -> Array:
        """The correlations (p, p), with NaN for pairs that are too rarely observed together.

        A covariate's row and column hold the slopes on it, and its correlations with the others.
        """
        margins, responses = self.margins, self.responses
        matrix = np.where(np.eye(len(margins.counts)), 1.0, np.nan)
        given, slopes = responses.rows[:, margins.covariates], margins.slopes.copy()
        slopes[margins.covariates] = given.T * responses.weights @ given / len(given)
        matrix[:, margins.covariates], matrix[margins.covariates] = slopes, slopes.T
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


def _pairs_by_kind(responses: StandardizedRows) -> list[Pairs]:
    margins, observed = responses.margins, responses.is_observed.astype(float)
    is_paired = (observed @ observed.T >= FEWEST_ROWS) & ~np.eye(len(observed), dtype=bool)
    ordinal, continuous = margins.is_ordinal, ~margins.is_ordinal & ~margins.is_covariate
    kinds: list[tuple[type[Pairs], Array]] = [
        (
            PolychoricByRow if margins.covariates.size else Polychoric,
            np.triu(np.outer(ordinal, ordinal)),
        ),
        (Polyserial, np.outer(continuous, ordinal)),
        (Pearson, np.triu(np.outer(continuous, continuous))),
    ]
    found = []
    for kind, is_of_kind in kinds:
        first, second = np.nonzero(is_of_kind & is_paired)
        budget = CELLS_AT_ONCE if kind is Polychoric else TERMS_AT_ONCE
        for some in batches(len(first), len(responses.rows), budget) if len(first) else []:
            found.append(kind(responses, first[some], second[some]))
    return found


def _rough_correlations(responses: StandardizedRows) -> Array:
    """Starting values: the correlations of the category numbers' residuals, mean-imputed."""
    centred = np.nan_to_num(responses.rows - np.nanmean(responses.rows, axis=0))
    basis = np.linalg.qr(centred[:, responses.margins.covariates]).Q
    centred -= basis @ (basis.T @ centred)
    centred /= np.maximum(np.linalg.norm(centred, axis=0), PRECISION)
    return (centred.T @ centred).clip(-0.9, 0.9)


def _maximize(pairs: Pairs, start: Array) -> Array:
    """The root of each score, by the secant method; with bisection if that leaves its bracket."""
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

    responses: StandardizedRows
    first: Array
    second: Array

    @property
    def margins(self) -> Margins:
        return self.responses.margins

    @cached_property
    def tables(self) -> Array:
        """The weighted counts (m, C, C), over the rows that have both answers."""
        size, m, weights = self._size + 1, len(self.first), self.responses.weights
        by_cell = None if (weights == 1).all() else np.repeat(weights, m)
        counts = np.bincount(self._cells(slice(None)).ravel(), by_cell, m * size**2)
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
        least = tables.min(axis=(1, 2), where=tables > 0, initial=1)  # below 1 only with weights
        found[are_binary, :2, :2] = (
            -HALF_COUNT * (least * trend)[are_binary, None, None] * CHECKERBOARD
        )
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

    def scorer(self, rho: Array) -> Callable[[Array], Array]:
        """A function for that derivative in some rows (m, some); 0 if a response is missing."""
        scores = np.pad(self._cell_scores(rho)[0], [(0, 0), (0, 1), (0, 1)]).ravel()
        return lambda some: scores[self._cells(some)].T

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

    def _cells(self, some: Selection) -> Array:
        """Each row's place (some, m) in the tables, with a last category added for missing."""
        size = self._size + 1
        answers = np.nan_to_num(self.responses.rows[some], nan=size - 1).astype(np.int32)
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
        of_cells = (np.diff(np.diff(part, axis=1)) for part in (below, slopes))
        return _rectangle_scores(rho[:, None, None], *of_cells)

    def _with_thresholds(self, weighted: Array, own: Array, other: Array, rho: Array) -> Array:
        """Σ over cells of `weighted` ∂π/∂τ, for each of the row variable's thresholds τ.

        Raising τ moves φ(τ) P(column | τ) from the row above it to the row below it.
        """
        thresholds, rho = own[:, 1:-1, None], rho[:, None, None]
        columns = np.diff(ndtr((other[:, None, :] - rho * thresholds) / np.sqrt(1 - rho**2)))
        sums = np.sum(density(thresholds) * columns * -np.diff(weighted, axis=1), axis=-1)
        return np.pad(sums, [(0, 0), (0, self.margins.n_parameters - sums.shape[1])])


def _rectangle_scores(rho: Array, probabilities: Array, slopes: Array) -> tuple[Array, Array]:
    """∂ log π/∂ρ and a positive π, from π and ∂π/∂ρ."""
    is_lost = probabilities <= LEAST_PROBABILITY
    probabilities = np.maximum(probabilities, LEAST_PROBABILITY)
    # A cell that is lost in rounding has log π ≈ −c / (1 − |ρ|), which gives its derivative.
    vanishing = np.sign(rho) * np.log(LEAST_PROBABILITY) / (1 - np.abs(rho))
    return np.where(is_lost, vanishing, slopes / probabilities), probabilities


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
    """Pairs whose rows do not fall into a table. They offer what `Polychoric` does.

    Each kind has its own ℓ, a function of ρ (m, 1) and of the two residuals' ends (2, m, rows).
    """

    responses: StandardizedRows
    first: Array
    second: Array

    def _scores(self, rho: Array, first: Array, second: Array) -> Array:
        """∂ℓ/∂ρ, which a kind may compute more quickly by itself."""
        return self._derivatives(rho, first, second)[0]

    def _derivatives(self, rho: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
        """∂ℓ/∂ρ, and the derivatives in `first` and in `second`."""
        raise NotImplementedError

    def scorer(self, rho: Array) -> Callable[[Array], Array]:
        return partial(self.row_scores, rho)

    def row_scores(self, rho: Array, some: Selection) -> Array:
        first, second, is_observed = self._ends(some)
        return np.where(is_observed, self._scores(rho[:, None], first, second), 0.0)

    def score(self, rho: Array) -> tuple[Array, Array]:
        scores, weights = self.row_scores(rho, slice(None)), self.responses.weights
        return scores @ weights, scores**2 @ weights

    def information(self, rho: Array) -> tuple[Array, Array, Array]:
        responses, (first, second, is_observed) = self.responses, self._ends(slice(None))
        scores, of_first, of_second = self._derivatives(rho[:, None], first, second)
        weighted = scores * is_observed * responses.weights
        return (
            np.vecdot(scores, weighted),
            np.matvec(responses.own_scores(self.first, slice(None), *of_first), weighted),
            np.matvec(responses.own_scores(self.second, slice(None), *of_second), weighted),
        )

    def _ends(self, some: Selection) -> tuple[Array, Array, Array]:
        """The ends of both variables' residuals, and where both are observed (m, some)."""
        ends, is_observed = self.responses.ends[..., some], self.responses.is_observed[:, some]
        is_paired = is_observed[self.first] & is_observed[self.second]
        return ends[:, self.first], ends[:, self.second], is_paired


class PolychoricByRow(_ByRow):
    """ℓ = log π, the probability of a rectangle whose corners the covariates move."""

    def _scores(self, rho: Array, first: Array, second: Array) -> Array:
        return self._rectangles(rho, first, second)[0]

    def _derivatives(self, rho: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
        scores, probabilities = self._rectangles(rho, first, second)
        signs = np.array([-1, 1])[:, None, None] * (probabilities > LEAST_PROBABILITY)

        def along_edges(own: Array, other: Array) -> Array:
            low, high = ndtr((other[:, None] - rho * own) / np.sqrt(1 - rho**2))
            return signs * density(own) * (high - low) / probabilities

        return scores, along_edges(first, second), along_edges(second, first)

    def _rectangles(self, rho: Array, first: Array, second: Array) -> tuple[Array, Array]:
        """π is that of independent answers, plus what ρ adds at each corner that is finite."""
        probabilities = np.diff(ndtr(first), axis=0)[0] * np.diff(ndtr(second), axis=0)[0]
        slopes, n = np.zeros_like(probabilities), first.shape[-1]
        for pair, (h, k) in enumerate(zip(first.swapaxes(0, 1), second.swapaxes(0, 1))):
            corners = np.flatnonzero((np.abs(h) < FAR)[:, None] & (np.abs(k) < FAR))
            at_corners = np.zeros((2, 4 * n))
            at_corners[0, corners], at_corners[1, corners] = dependence(
                np.repeat(h, 2, axis=0).take(corners),
                np.tile(k, (2, 1)).take(corners),
                rho[pair, 0],
            )
            excess, slopes[pair] = CHECKERBOARD.ravel() @ at_corners.reshape(2, 4, n)
            probabilities[pair] += excess
        return _rectangle_scores(rho, probabilities, slopes)


class Polyserial(_ByRow):
    """ℓ = log φ(x) + log[Φ(u₊) − Φ(u₋)], with u = (τ − ρx)/√(1 − ρ²) at the answer's two ends."""

    def _derivatives(self, rho: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
        spread = np.sqrt(1 - rho**2)
        interval = Interval.between(*(second - rho * first) / spread)
        of_ends = np.array([-interval.at_lower, interval.at_upper]) / spread
        scores = np.sum(of_ends * (rho * second - first), axis=0) / spread**2
        return scores, -first / 2 - rho * of_ends, of_ends


class Pearson(_ByRow):
    """ℓ = log φ₂(x, y; ρ). Without missing values, its maximum is the usual correlation."""

    def _scores(self, rho: Array, first: Array, second: Array) -> Array:
        x, y, unexplained = first[0], second[0], 1 - rho**2
        return rho / unexplained + (x - rho * y) * (y - rho * x) / unexplained**2

    def _derivatives(self, rho: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
        halves = np.array([rho * second - first, rho * first - second]) / (2 * (1 - rho**2))
        return self._scores(rho, first, second), halves[0], halves[1]
