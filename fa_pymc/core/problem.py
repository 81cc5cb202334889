"""What a solver maximises, and how near a point is to stationary."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Standardized
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors

STATIONARY = 1e-5  # the largest scaled score that counts as zero
FLOOR_MARGIN = 1e-3  # relative: a uniqueness this near the floor lies on it, but for rounding


@dataclass(frozen=True, eq=False)
class Problem:
    """What to maximise. `pattern` (p, k) is True where a loading is free."""

    data: Standardized
    n_factors: int
    floor: float = 1e-6
    priors: Priors | None = None
    pattern: Array | None = None

    @cached_property
    def free(self) -> Array:
        shape = self.data.n_variables, self.n_factors
        return np.ones(shape, dtype=bool) if self.pattern is None else self.pattern

    def for_mode(self) -> "Problem":
        """With the priors that a MAP fit uses; see `Priors.for_mode`."""
        return self if self.priors is None else replace(self, priors=self.priors.for_mode())

    def on_floor(self, point: Point) -> Array:
        return point.uniquenesses <= self.floor * (1 + FLOOR_MARGIN)

    def scaled_score(self, point: Point, gradient: Point) -> Point:
        """The score per row, in units of each variable's spread given the others.

        Uniquenesses that press on the floor count as zero.
        """
        n, precision = self.data.n_obs, point.precisions()
        pressing = self.on_floor(point) & (gradient.uniquenesses < 0)
        return Point(
            gradient.loadings / (n * np.sqrt(precision))[:, None],
            np.where(pressing, 0, 2 * gradient.uniquenesses / (n * precision)),
            gradient.mean / (n * np.sqrt(precision)),
        )

    def stationarity(self, point: Point, gradient: Point) -> float:
        """The largest scaled score."""
        return float(np.abs(self.scaled_score(point, gradient).ravel()).max())


@dataclass(frozen=True, eq=False)
class Solution:
    """Where a solver ended.

    `objective` is −2/n times the log-likelihood plus log prior, without the 2π term: for maximum
    likelihood on complete rows, F. `stationarity` is the largest scaled score.
    """

    point: Point
    objective: float
    stationarity: float

    @property
    def converged(self) -> bool:
        return bool(self.stationarity < STATIONARY)


def to_objective(log_density: float, data: Standardized) -> float:
    """A log density as a `Solution.objective`."""
    return float(-2 * log_density - data.counts.sum() * np.log(2 * np.pi)) / data.n_obs


def from_objective(objective: float, data: Standardized) -> float:
    """The inverse of `to_objective`."""
    return -0.5 * float(objective * data.n_obs + data.counts.sum() * np.log(2 * np.pi))
