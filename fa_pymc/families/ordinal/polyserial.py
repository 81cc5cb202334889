"""The likelihood of a continuous variable's correlation with an ordinal one, or with another.

Both kinds offer what `Polychoric` does. `rows` are standardised, and `first` is continuous.
"""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.margins import MEAN, VARIANCE, Margins
from fa_pymc.families.ordinal.normal import Interval


@dataclass(frozen=True, eq=False)
class _ByRow:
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
