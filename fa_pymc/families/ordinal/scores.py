"""Ordinal factor scores: the posterior mode of the factors, given an observation.

Given the factors f, the variables are independent, and each one's log-likelihood is concave in its
predictor μ + λᵀf. So Newton's method finds the one mode of the posterior.
"""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.families.ordinal.normal_integrals import LOG_ROOT_TWO_PI, Interval
from fa_pymc.spec.point import Point

MAX_STEPS, MAX_HALVINGS = 100, 40
CONVERGED = 1e-12  # the gain in log density that Newton's step still promises


@dataclass(frozen=True, eq=False)
class Answers:
    """Rows (n, p), as the `lower` and `upper` ends of each standardised latent response.

    The two are equal for a continuous variable, and NaN for a missing value.
    """

    lower: Array
    upper: Array

    @classmethod
    def of(cls, rows: Array, cuts: Array, is_ordinal: Array) -> "Answers":
        """From standardised `rows`, and `cuts` as `Margins` has them."""
        is_category = is_ordinal & ~np.isnan(rows)
        category, variable = np.where(is_category, rows, 0).astype(int), np.arange(len(cuts))
        return cls(
            lower=np.where(is_category, cuts[variable, category], rows),
            upper=np.where(is_category, cuts[variable, category + 1], rows),
        )

    def take(self, rows: Array) -> "Answers":
        return Answers(self.lower[rows], self.upper[rows])

    def terms(self, point: Point, factors: Array) -> tuple[Array, Array, Array]:
        """Each value's log-likelihood (n, p), its slope in the predictor, and its curvature."""
        spread, predictor = np.sqrt(point.uniquenesses), point.mean + factors @ point.loadings.T
        lower, upper = (self.lower - predictor) / spread, (self.upper - predictor) / spread
        value = -(lower**2) / 2 - LOG_ROOT_TWO_PI - np.log(spread)
        slope, curvature = lower.copy(), np.ones_like(lower)

        is_category = self.lower < self.upper
        low, high = lower[is_category], upper[is_category]
        interval = Interval.between(low, high)
        value[is_category] = interval.log_probability
        slope[is_category] = interval.at_lower - interval.at_upper
        bending = high * interval.at_upper - low * interval.at_lower
        curvature[is_category] = (slope[is_category] ** 2 + bending).clip(0, 1)

        is_missing = np.isnan(self.lower)
        value[is_missing] = slope[is_missing] = curvature[is_missing] = 0
        return value, slope / spread, curvature / spread**2


def answers_to(responses: Array, cuts: Array) -> Array:
    """The category (n, p) of each latent response, for `cuts` (p, C + 1)."""
    return np.count_nonzero(responses[..., None] > cuts[:, 1:-1], axis=-1)


def posterior_modes(answers: Answers, point: Point) -> tuple[Array, Array]:
    """The modes (n, k) of standard normal factors, and the curvature (n, k, k) at each."""
    n, (p, k) = len(answers.lower), point.loadings.shape
    parts = [_modes(answers.take(some), point) for some in batches(n, p * max(k, 1))]
    return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])


def _modes(answers: Answers, point: Point) -> tuple[Array, Array]:
    loadings, k = point.loadings, point.loadings.shape[1]

    def height(rows: Array, factors: Array) -> Array:
        values = answers.take(rows).terms(point, factors)[0]
        return values.sum(axis=1) - np.vecdot(factors, factors) / 2

    n = len(answers.lower)
    modes, curvatures, rows = np.zeros((n, k)), np.zeros((n, k, k)), np.arange(n)
    for _ in range(MAX_STEPS):
        values, slopes, bends = answers.take(rows).terms(point, modes[rows])
        gradient = slopes @ loadings - modes[rows]
        curvatures[rows] = np.eye(k) + (loadings.T * bends[:, None, :]) @ loadings
        steps = np.linalg.solve(curvatures[rows], gradient[..., None])[..., 0]
        here = values.sum(axis=1) - np.vecdot(modes[rows], modes[rows]) / 2
        is_moving = np.vecdot(gradient, steps) > CONVERGED
        rows, steps, here = rows[is_moving], steps[is_moving], here[is_moving]
        if not len(rows):
            break
        falling = np.arange(len(rows))
        for _ in range(MAX_HALVINGS):
            trial = modes[rows[falling]] + steps[falling]
            falling = falling[height(rows[falling], trial) < here[falling] - CONVERGED]
            if not len(falling):
                break
            steps[falling] /= 2
        modes[rows] += steps
    return modes, curvatures
