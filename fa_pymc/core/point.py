"""A point in parameter space, the problem that it solves, and how near it is to stationary."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fa_pymc.core.priors import Priors
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Standardized

STATIONARY = 1e-5  # the largest scaled score that counts as zero


class Point(NamedTuple):
    """Λ (p, k), ψ (p,) and μ (p,); or a gradient, a direction or a batch in the same layout."""

    loadings: Array
    uniquenesses: Array
    mean: Array

    def ravel(self) -> Array:
        return np.concatenate([part.ravel() for part in self])

    def unravel(self, vector: Array) -> "Point":
        """`vector` (..., pk + 2p) in this point's layout."""
        p, k = self.loadings.shape
        loadings, uniquenesses, mean = np.split(vector, [p * k, p * k + p], axis=-1)
        return Point(loadings.reshape(*vector.shape[:-1], p, k), uniquenesses, mean)

    def variances(self) -> Array:
        """diag Σ."""
        return np.vecdot(self.loadings, self.loadings) + self.uniquenesses

    def precisions(self) -> Array:
        """diag Σ⁻¹: one over each variable's variance given all the others."""
        whitened = self.loadings / np.sqrt(self.uniquenesses)[:, None]
        basis = np.linalg.qr(np.vstack([whitened, np.eye(whitened.shape[1])]))[0][: len(whitened)]
        return np.maximum((1 - np.vecdot(basis, basis)) / self.uniquenesses, 1 / self.variances())

    def simulate(self, n: int, rng: np.random.Generator) -> Array:
        """Rows (..., n, p)."""
        *batch, p, k = self.loadings.shape
        rows = rng.standard_normal((*batch, n, k)) @ self.loadings.mT + self.mean[..., None, :]
        rows += rng.standard_normal((*batch, n, p)) * np.sqrt(self.uniquenesses)[..., None, :]
        return rows

    def take(self, index: int | slice | Array) -> "Point":
        """Part of a batch, or some variables of a single point."""
        return Point(*(part[index] for part in self))

    def as_batch(self) -> "Point":
        return Point(*(part[None] for part in self))

    def unit_variance(self) -> "Point":
        """On the correlation scale of the model's own Σ, with mean zero."""
        return self.rescaled(self.variances() ** -0.5)._replace(mean=np.zeros_like(self.mean))

    def standardize(self, center: Array, scale: Array) -> "Point":
        """The same model for the variables `(x - center) / scale`."""
        return self._replace(mean=self.mean - center).rescaled(1 / scale)

    def rescaled(self, scale: Array, shift: Array | float = 0.0) -> "Point":
        """The same model for the variables `scale * x + shift`."""
        return Point(
            self.loadings * scale[..., None],
            self.uniquenesses * scale**2,
            self.mean * scale + shift,
        )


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
        return replace(self, priors=self.priors and self.priors.for_mode())

    def on_floor(self, point: Point) -> Array:
        return point.uniquenesses <= self.floor * (1 + 1e-3)

    def scaled_score(self, point: Point, gradient: Point) -> Point:
        """The score per row, in units of each variable's spread given the others.

        Fixed loadings, and uniquenesses that press on the floor, count as zero.
        """
        n, precision = self.data.n_obs, point.precisions()
        pressing = self.on_floor(point) & (gradient.uniquenesses < 0)
        return Point(
            gradient.loadings * self.free / (n * np.sqrt(precision))[:, None],
            np.where(pressing, 0, 2 * gradient.uniquenesses / (n * precision)),
            gradient.mean / (n * np.sqrt(precision)),
        )

    def stationarity(self, point: Point, gradient: Point) -> float:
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
    return float(-2 * log_density - data.counts.sum() * np.log(2 * np.pi)) / data.n_obs


def from_objective(objective: float, data: Standardized) -> float:
    return -0.5 * float(objective * data.n_obs + data.counts.sum() * np.log(2 * np.pi))


def factor_names(k: int) -> list[str]:
    return [f"F{i + 1}" for i in range(k)]
