"""Each variable by itself: an ordinal one's thresholds, or a continuous one's mean and spread.

The standard normal distribution, in one and two dimensions and on whole arrays, comes first.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri, owens_t

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Items

FAR = 1e3  # stands for an infinite threshold, which would turn differences into NaN
NEAR_ZERO = 1e-14  # stands for a threshold of zero, by which Owen's formula divides
LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2
MEAN, VARIANCE = 0, 1  # the places of a continuous variable's parameters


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
