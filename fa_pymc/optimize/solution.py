"""What a solver maximises, and how near a point is to stationary."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Standardized
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors

STATIONARY = 1e-5  # the largest scaled score that counts as zero
FLOOR_MARGIN = 1e-3  # relative: a uniqueness this near the floor lies on it, but for rounding
BOUND_MARGIN = 1e-6  # relative: a mode stays this far inside its prior's support
RETURN_SHARE = 0.05  # of the support's width: a start above it is put this far inside


def mode_bounds(support: tuple[Any, Any], floor: float) -> tuple[Array, Array]:
    """The least and the greatest value at a mode, of variances whose prior has this support."""
    lower, upper = (
        np.maximum(support[0] * (1 + BOUND_MARGIN), floor),
        support[1] * (1 - BOUND_MARGIN),
    )
    if np.any(lower >= upper):
        raise ValueError(f"The prior allows no uniqueness above min_uniqueness, {floor:g}.")
    return lower, upper


def brought_inside(values: Array, lower: Any, upper: Any) -> Array:
    """Values within the bounds stay. At an upper bound itself a prior may have a steep wall."""
    inside = (1 - RETURN_SHARE) * upper + RETURN_SHARE * np.maximum(lower, 0)
    return np.where(values > upper, inside, np.maximum(values, lower))


def presses_on_bound(values: Array, gradient: Array, lower: Any, upper: Any) -> Array:
    """True where a bound holds a value against its uphill `gradient`."""
    downward = (values <= lower * (1 + FLOOR_MARGIN)) & (gradient < 0)
    return downward | ((values >= upper * (1 - BOUND_MARGIN)) & (gradient > 0))


@dataclass(frozen=True, eq=False)
class Problem:
    """What to maximise, for a model whose factors can be rotated."""

    data: Standardized
    n_factors: int
    floor: float = 1e-6
    priors: Priors | None = None

    def for_mode(self) -> "Problem":
        """With the priors that a MAP fit uses; see `Priors.for_mode`."""
        return self if self.priors is None else replace(self, priors=self.priors.for_mode())

    def for_center(self) -> "Problem":
        return self if self.priors is None else replace(self, priors=self.priors.for_center())

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """Of the uniquenesses: the floor, and any that their prior sets."""
        support = (0.0, np.inf) if self.priors is None else self.priors.of_uniquenesses.support
        return mode_bounds(support, self.floor)

    def within_bounds(self, point: Point) -> Point:
        return point._replace(uniquenesses=brought_inside(point.uniquenesses, *self.bounds))

    def on_floor(self, point: Point) -> Array:
        return point.uniquenesses <= self.floor * (1 + FLOOR_MARGIN)

    def scaled_score(self, point: Point, gradient: Point) -> Point:
        """The score per row, in units of each variable's spread given the others.

        Uniquenesses that press on a bound count as zero.
        """
        n, precision = self.data.n_obs, point.precisions()
        pressing = presses_on_bound(point.uniquenesses, gradient.uniquenesses, *self.bounds)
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
