"""Each variable's own estimates: its thresholds, or its mean and variance; and its slopes.

They come from the column's observed values alone, regressed on any covariates (Muthén, 1984).
Every sum over the rows has their sampling weights.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from fa_pymc.data.arrays import Array, Names, batches
from fa_pymc.data.items import Items
from fa_pymc.data.tolerances import SINGULAR
from fa_pymc.display import listing, visible
from fa_pymc.families.ordinal.normal_integrals import FAR, Interval, density

MEAN, VARIANCE = 0, 1  # the places of a continuous variable's parameters
type Selection = Array | slice

# Standard deviations. A threshold that is extrapolated further is mostly its slope's error.
REMOTE = 20
MAX_STEPS = 60  # of Newton's method, in a probit regression
ALLOWED_FALL = 1e-9  # in the log-likelihood, which rounding alone can cause in a step
PROBIT_GAIN = 1e-12  # in the log-likelihood, that Newton's last step promises
NO_MAXIMUM = 1e-4  # a probit regression that ends with less information is rising without bound
SEPARATED_PRECISION = 4.0  # of a normal prior on its slopes: about half a count in an empty cell


@dataclass(frozen=True, eq=False)
class Margins:
    """Variable j answers c where its standardised latent response is in `cuts[j, c : c + 2]`.

    `cuts` (p, C + 1) has each variable's thresholds between −FAR and as many FAR as fill the row.
    An ordinal variable has the `center` 0 and the `scale` 1, and `counts` its observed values.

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
        """The thresholds (p, C − 1) at the `origin`, with NaN where a variable has no more."""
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
    if (is_flat := values < SINGULAR).any():
        involved = np.abs(vectors[:, is_flat]).max(axis=1) ** 2 > SINGULAR
        raise ValueError(
            f"The slopes of {visible(name)} cannot be estimated: among the observations that have "
            f"it, {listing(compress(covariates, involved))} must vary, and must not be collinear. "
            "Drop the variable or a covariate."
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
        if is_in_order and (found := evaluate(trial))[0] > value - ALLOWED_FALL:
            estimates, (value, score, information), length = trial, found, 1.0
    if not precision and np.linalg.eigvalsh(information)[0] < NO_MAXIMUM * weights.mean():
        return _probit_regression(answers, given, weights, SEPARATED_PRECISION)
    return estimates[:size], estimates[size:], precision > 0


@dataclass(frozen=True, eq=False)
class StandardizedRows:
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
        """True (p, n) for the values that are not missing."""
        return ~np.isnan(self.rows.T)

    def own_scores(
        self, variables: Array, some: Selection, of_lower: Array, of_upper: Array
    ) -> Array:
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
