"""The thresholds and the correlations of the latent responses.

Thresholds, means and variances come first, from each column's observed values. Each correlation
then maximises its pair's likelihood over the rows that observe both (Olsson, 1979). With
covariates, each column is first regressed on them, and the correlations are those of the residuals
(Muthén, 1984). Every sum over the rows has their sampling weights.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.legendre import leggauss
from scipy.special import log_ndtr, ndtr, ndtri, owens_t

from fa_pymc import progress
from fa_pymc.data.arrays import Array, Names, batches
from fa_pymc.data.items import Items
from fa_pymc.display import listing, visible

FAR = 1e3  # stands for an infinite threshold, which would turn differences into NaN
NEAR_ZERO = 1e-14  # stands for a threshold of zero, by which Owen's formula divides
LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2
MEAN, VARIANCE = 0, 1  # the places of a continuous variable's parameters
type Rows = Array | slice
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
# The largest |ρ| for which each Gauss–Legendre rule gives Φ₂ to rounding error (Genz, 2004).
RULES = {0.3: leggauss(6), 0.75: leggauss(12), 0.925: leggauss(20)}

# Standard deviations. A threshold that is extrapolated further is little but its slope's error.
REMOTE = 20
PROBIT_GAIN = 1e-12  # in the log-likelihood, that Newton's last step promises
COLLINEAR = 1e-10  # the least eigenvalue of the standardised covariates' covariance matrix
NO_MAXIMUM = 1e-4  # a probit regression that ends with less information is rising without bound
SEPARATED_PRECISION = 4.0  # of a normal prior on its slopes: about half a count in an empty cell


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


def dependence(h: Array, k: Array, rho: float) -> tuple[Array, Array]:
    """Φ₂(h, k; ρ) − Φ(h)Φ(k), and φ₂, at many points (n,) for one ρ.

    The first is the integral of the second from 0 to ρ, which is smooth in arcsin ρ.
    """
    rule = next((rule for limit, rule in RULES.items() if abs(rho) <= limit), None)
    if rule is None:
        at = np.array(rho)
        return bivariate_cdf(h, k, at) - ndtr(h) * ndtr(k), bivariate_density(h, k, at)
    (nodes, weights), angle = rule, np.arcsin(rho)
    sines = np.append(np.sin(angle * (1 + nodes) / 2), rho)
    coefficients = np.array([sines, np.full_like(sines, -0.5)]) / (1 - sines**2)
    heights = coefficients.T @ np.array([h * k, h**2 + k**2])
    np.exp(heights, out=heights)
    return weights * angle / (4 * np.pi) @ heights[:-1], heights[-1] / (2 * np.pi * np.cos(angle))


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

    Any other variable has `slopes` (p, q) on the standardised columns `covariates` (q,). Its `cuts`
    and `center` are then those at their means, and its `scale` is that of its residual.
    `separated` lists the items that have an answer which the covariates rule out for some rows.
    """

    is_ordinal: Array
    cuts: Array
    center: Array
    scale: Array
    counts: Array
    covariates: Array = field(default_factory=lambda: np.arange(0))
    slopes: Array = field(default_factory=lambda: np.zeros((1, 0)))
    separated: Array = field(default_factory=lambda: np.arange(0))

    @classmethod
    def of(cls, items: Items) -> "Margins":
        values, names, is_ordinal = items.values, items.coding.names, items.coding.is_ordinal
        is_observed, weights = ~np.isnan(values), items.relative_weights
        p, covariates = len(names), np.flatnonzero([name in items.covariates for name in names])
        cuts = np.full((p, items.coding.n_categories.max() + 1), FAR)
        cuts[:, 0] = -FAR
        center, scale = np.zeros(p), np.ones(p)
        slopes, separated = np.zeros((p, len(covariates))), []
        for j in covariates:
            center[j], _, scale[j] = _linear_regression(values[:, j], values[:, :0], weights)
        given = (values[:, covariates] - center[covariates]) / np.where(scale, scale, 1)[covariates]
        for j in np.setdiff1d(np.arange(p), covariates):
            column, x, own = (part[is_observed[:, j]] for part in (values[:, j], given, weights))
            mean, whitening = _whitening(x, own, names[j], tuple(names[i] for i in covariates))
            x = (x - mean) @ whitening
            if is_ordinal[j]:
                thresholds, found, is_separated = _probit_regression(column.astype(int), x, own)
                slopes[j] = whitening @ found
                cuts[j, 1 : len(thresholds) + 1] = thresholds + mean @ slopes[j]
                separated += [j] * is_separated
            else:
                center[j], found, scale[j] = _linear_regression(column, x, own)
                slopes[j] = whitening @ found / scale[j]
                center[j] -= scale[j] * mean @ slopes[j]
        counts = np.count_nonzero(is_observed, axis=0)
        return cls(
            is_ordinal, cuts, center, scale, counts, covariates, slopes, np.array(separated, int)
        )

    @cached_property
    def is_covariate(self) -> Array:
        return np.isin(np.arange(len(self.counts)), self.covariates)

    @property
    def n_parameters(self) -> int:
        """The most that any variable has: thresholds, or a mean and a variance; and then slopes."""
        return max(self.cuts.shape[1] - 2, 2) + len(self.covariates)

    @property
    def origin(self) -> Array:
        """The standardised covariates (q,) at which intercepts and thresholds are compared.

        That is where they are 0, as in lavaan; but the mean of one whose 0 is `is_remote`.
        """
        return np.where(self.is_remote, 0, -self.center / self.scale)[self.covariates]

    @property
    def is_remote(self) -> Array:
        """True (p,) for the covariates, such as a year, whose values are all very far from 0."""
        return self.is_covariate & (np.abs(self.center) > REMOTE * self.scale)

    @property
    def intercepts(self) -> Array:
        """Each continuous variable's mean (p,) at the `origin`, in the data's units."""
        shifts = np.zeros(len(self.center)) + self.slopes @ self.origin
        shifts[self.covariates] = self.origin
        return np.where(self.is_ordinal, 0, self.center + self.scale * shifts)

    @property
    def thresholds(self) -> Array:
        """(p, C − 1) at the `origin`, with NaN where a variable has no more."""
        inner = self.cuts[:, 1:-1]
        return np.where(inner < FAR, inner - (self.slopes @ self.origin)[:, None], np.nan)

    @cached_property
    def threshold_places(self) -> tuple[Array, ...]:
        """Each threshold's variable, and its number among those of that variable."""
        return np.nonzero(~np.isnan(self.thresholds))

    def standardize(self, values: Array) -> Array:
        return (values - self.center) / self.scale


def _whitening(given: Array, weights: Array, name: Any, covariates: Names) -> tuple[Array, Array]:
    """The mean (q,) of the covariates in one variable's rows, and what makes them orthonormal."""
    mean = weights @ given / weights.sum()
    values, vectors = np.linalg.eigh((given - mean).T * weights @ (given - mean) / weights.sum())
    if (is_flat := values < COLLINEAR).any():
        involved = np.abs(vectors[:, is_flat]).max(axis=1) ** 2 > COLLINEAR
        raise ValueError(
            f"The slopes of {visible(name)} cannot be estimated: among the rows that have it, "
            f"{listing(compress(covariates, involved))} must vary, and not in step with each "
            "other. Drop the variable or a covariate."
        )
    return mean, vectors / np.sqrt(values)


def _linear_regression(column: Array, given: Array, weights: Array) -> tuple[float, Array, float]:
    """The intercept, the slopes and the residuals' spread, for orthonormal covariates."""
    shares = weights / weights.sum()
    mean = shares @ column
    slopes = shares * (column - mean) @ given
    return mean, slopes, np.sqrt(shares @ (column - mean - given @ slopes) ** 2)


def _probit_regression(
    answers: Array, given: Array, weights: Array, precision: float = 0.0
) -> tuple[Array, Array, bool]:
    """The thresholds and slopes, and whether a prior was needed to keep the slopes finite.

    The log-likelihood is concave, so Newton's method finds its maximum.
    """
    thresholds = ndtri(np.bincount(answers, weights).cumsum()[:-1] / weights.sum())
    size, q = len(thresholds), given.shape[1]
    if not q:
        return thresholds, np.zeros(0), False
    lower, upper = (np.hstack([np.eye(size + 1, size, k)[answers], -given]) for k in (-1, 0))
    prior = np.repeat([0, precision], [size, q])

    def evaluate(estimates: Array) -> tuple[float, Array, Array]:
        low = np.where(answers > 0, lower @ estimates, -FAR)
        high = np.where(answers < size, upper @ estimates, FAR)
        log_probability, at_lower, at_upper = Interval.between(low, high)
        scores = upper.T * at_upper - lower.T * at_lower
        information = scores * weights @ scores.T + np.diag(prior)
        information += upper.T * (weights * high * at_upper) @ upper
        information -= lower.T * (weights * low * at_lower) @ lower
        value = weights @ log_probability - prior @ estimates**2 / 2
        return value, scores @ weights - prior * estimates, information

    estimates = np.append(thresholds, np.zeros(q))
    (value, score, information), length = evaluate(estimates), 1.0
    for _ in range(MAX_STEPS):
        step = length * np.linalg.lstsq(information, score)[0]
        if score @ step < PROBIT_GAIN:
            break
        trial, length = estimates + step, length / 2
        is_in_order = (np.diff(trial[:size]) > 0).all()
        if is_in_order and (found := evaluate(trial))[0] > value - PRECISION:
            estimates, (value, score, information), length = trial, found, 1.0
    if not precision and np.linalg.eigvalsh(information)[0] < NO_MAXIMUM * weights.mean():
        return _probit_regression(answers, given, weights, SEPARATED_PRECISION)
    return estimates[:size], estimates[size:], precision > 0


@dataclass(frozen=True, eq=False)
class Responses:
    """The standardised `rows` (n, p), with their `weights` (n,) and their `margins`."""

    margins: Margins
    rows: Array
    weights: Array

    @cached_property
    def ends(self) -> Array:
        """The least and the most (2, p, n) that each residual can be. Continuous ones are known."""
        margins, columns = self.margins, np.nan_to_num(self.rows.T)
        ends, ordinal = np.array([columns, columns]), np.flatnonzero(margins.is_ordinal)
        answers = columns[ordinal].astype(int)
        ends[:, ordinal] = [margins.cuts[ordinal[:, None], answers + end] for end in (0, 1)]
        predicted = margins.slopes @ columns[margins.covariates]
        return np.where(np.abs(ends) == FAR, ends, ends - predicted)

    @cached_property
    def is_observed(self) -> Array:
        """(p, n)."""
        return ~np.isnan(self.rows.T)

    def own_scores(self, variables: Array, some: Rows, of_lower: Array, of_upper: Array) -> Array:
        """A log-likelihood's derivatives (m, `n_parameters`, some) in m variables' own parameters.

        They follow from those (m, some) in the residuals' two ends, of which a continuous variable
        needs only the sum.
        """
        margins, rows, both = self.margins, self.rows[some].T, of_lower + of_upper
        size = margins.n_parameters - len(margins.covariates)
        answers, number = rows[variables, None], np.arange(size)[:, None]
        own = of_upper[:, None] * (answers == number) + of_lower[:, None] * (answers == number + 1)
        continuous = ~margins.is_ordinal[variables]
        residuals = self.ends[0][:, some][variables[continuous]]
        own[continuous] = 0
        own[continuous, MEAN] = -both[continuous]
        own[continuous, VARIANCE] = -(1 + residuals * both[continuous]) / 2
        return np.concatenate([own, -both[:, None] * rows[margins.covariates]], axis=1)

    def influence(self, some: Array) -> Array:
        """What some rows add to the error of each variable's own estimates (p, ·, some).

        It is the row's score over the information, and that is estimated by the scores' outer
        product, as in Muthén (1984). Without covariates, a threshold's has a closed form.
        """
        margins, columns = self.margins, self.rows[some].T[:, None]
        found = np.zeros((len(columns), margins.n_parameters, len(some)))
        if not len(margins.covariates):
            thresholds = margins.thresholds[..., None]
            is_below = columns <= np.arange(thresholds.shape[1])[:, None]
            per_row = 1 / (self._total_weights[:, None, None] * density(thresholds))
            found[:, : thresholds.shape[1]] = (is_below - ndtr(thresholds)) * per_row
            found[np.isnan(found) | np.isnan(columns)] = 0
        found[self._regressed] = self._inverse_information @ self._marginal_scores(some)
        return found

    @cached_property
    def _total_weights(self) -> Array:
        return self.is_observed @ self.weights

    @cached_property
    def _regressed(self) -> Array:
        """The variables whose influence has no closed form."""
        margins = self.margins
        return np.flatnonzero(
            ~(margins.is_covariate if margins.covariates.size else margins.is_ordinal)
        )

    def _marginal_scores(self, some: Array) -> Array:
        variables = self._regressed
        if not len(variables):
            return np.zeros((0, self.margins.n_parameters, len(some)))
        ends, ordinal = self.ends[..., some][:, variables], self.margins.is_ordinal[variables]
        derivatives, interval = -ends / 2, Interval.between(*ends[:, ordinal])
        derivatives[:, ordinal] = -interval.at_lower, interval.at_upper
        is_observed = self.is_observed[:, some][variables, None]
        return self.own_scores(variables, some, *derivatives) * is_observed

    @cached_property
    def _inverse_information(self) -> Array:
        n, size = len(self.rows), self.margins.n_parameters
        information = np.zeros((len(self._regressed), size, size))
        for some in batches(n, len(self._regressed) * size):
            scores = self._marginal_scores(some)
            information += scores * self.weights[some] @ scores.mT
        # The two scores of a column with two values are proportional, so there is no true inverse.
        return np.linalg.pinv(information, rtol=1e-12, hermitian=True)


@dataclass(frozen=True, eq=False)
class Correlations:
    """`estimates` has the correlations of each batch of `pairs`."""

    responses: Responses
    pairs: list[Pairs]
    estimates: list[Array]

    @classmethod
    def of(cls, items: Items) -> "Correlations":
        margins = Margins.of(items)
        responses = Responses(margins, margins.standardize(items.values), items.relative_weights)
        pairs, rough = _pairs_by_kind(responses), _rough_correlations(responses)
        estimates = [_maximize(some, rough[some.first, some.second]) for some in pairs]
        return cls(responses, pairs, estimates)

    @property
    def margins(self) -> Margins:
        return self.responses.margins

    @cached_property
    def matrix(self) -> Array:
        """(p, p), with NaN for pairs that are too rarely observed together.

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


def _pairs_by_kind(responses: Responses) -> list[Pairs]:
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


def _rough_correlations(responses: Responses) -> Array:
    """Of the category numbers' residuals, with missing cells at their means: a start."""
    centred = np.nan_to_num(responses.rows - np.nanmean(responses.rows, axis=0))
    basis = np.linalg.qr(centred[:, responses.margins.covariates]).Q
    centred -= basis @ (basis.T @ centred)
    centred /= np.maximum(np.linalg.norm(centred, axis=0), PRECISION)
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

    responses: Responses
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

    def row_scores(self, rho: Array, some: Array) -> Array:
        """That derivative for some rows (m, some), and 0 where either answer is missing."""
        scores = np.pad(self._cell_scores(rho)[0], [(0, 0), (0, 1), (0, 1)])
        return scores.ravel()[self._cells(some)].T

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

    def _cells(self, some: Rows) -> Array:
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

    responses: Responses
    first: Array
    second: Array

    def _scores(self, rho: Array, first: Array, second: Array) -> Array:
        """∂ℓ/∂ρ."""
        raise NotImplementedError

    def _derivatives(self, rho: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
        """∂ℓ/∂ρ, and the derivatives in `first` and in `second`."""
        raise NotImplementedError

    def row_scores(self, rho: Array, some: Rows) -> Array:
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

    def _ends(self, some: Rows) -> tuple[Array, Array, Array]:
        """Those of both variables, and where both are observed (m, some)."""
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

    def _scores(self, rho: Array, first: Array, second: Array) -> Array:
        return self._derivatives(rho, first, second)[0]

    def _derivatives(self, rho: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
        spread = np.sqrt(1 - rho**2)
        interval = Interval.between(*(second - rho * first) / spread)
        of_ends = np.array([-interval.at_lower, interval.at_upper]) / spread
        scores = np.sum(of_ends * (rho * second - first), axis=0) / spread**2
        return scores, -first / 2 - rho * of_ends, of_ends


class Pearson(_ByRow):
    """ℓ = log φ₂(x, y; ρ). Without missing cells, its maximum is the usual correlation."""

    def _scores(self, rho: Array, first: Array, second: Array) -> Array:
        x, y, unexplained = first[0], second[0], 1 - rho**2
        return rho / unexplained + (x - rho * y) * (y - rho * x) / unexplained**2

    def _derivatives(self, rho: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
        halves = np.array([rho * second - first, rho * first - second]) / (2 * (1 - rho**2))
        return self._scores(rho, first, second), halves[0], halves[1]
