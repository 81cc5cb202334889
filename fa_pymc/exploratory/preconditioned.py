"""Coordinates in which `optimize/quasi_newton.py` fits an exploratory model quickly.

It serves where the loadings cannot be profiled out: with priors, or with missing values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.exploratory import subspace
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.quasi_newton import climb_in_rounds
from fa_pymc.spec.point import Point

type Density = Callable[[Point], tuple[float, Point]]

ROUND_LENGTHS = (10, 30, 60, 100, 200, 400, 800, 1600)  # iterations between changes of coordinates
WEAKEST_START = 0.05  # of θ − 1: a factor that starts without loadings would never get any


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """Steps from `origin` in which the likelihood is about equally curved every way.

    ψ steps in units of 1 / diag Σ⁻¹. Λ and μ step through a square root of Σ: with U diag(s) Vᵀ
    the singular value decomposition of Ψ^(-1/2) Λ, that is Ψ^(1/2) [I + U diag(√(1 + s²) − 1) Uᵀ].
    A step holds the p × (k + 1) matrix for Λ and μ, row by row, and then the p values for ψ.
    """

    problem: Problem
    origin: Point
    unique_deviations: Array  # Ψ^(1/2), as a column (p, 1)
    directions: Array  # U (p, k)
    stretches: Array  # Ψ^(1/2) U diag(√(1 + s²) − 1) (p, k)
    partial_variances: Array  # (p,)

    @classmethod
    def at(cls, problem: Problem, origin: Point) -> "Preconditioner":
        deviations = np.sqrt(origin.uniquenesses)[:, None]
        directions, sizes, _ = np.linalg.svd(origin.loadings / deviations, full_matrices=False)
        return cls(
            problem,
            origin,
            unique_deviations=deviations,
            directions=directions,
            stretches=deviations * directions * (np.hypot(1, sizes) - 1),
            partial_variances=1 / origin.precisions(),
        )

    @cached_property
    def _uniqueness_bounds(self) -> list[Array]:
        boundary = self.problem.boundary
        return [
            self.origin.unravel(bound).uniquenesses for bound in (boundary.lower, boundary.upper)
        ]

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """The least and the greatest step (pk + 2p,) that keep every ψ within its bounds."""
        free = np.full(self.origin.loadings.size + len(self.origin.mean), np.inf)
        down, up = (
            (bound - self.origin.uniquenesses) / self.partial_variances
            for bound in self._uniqueness_bounds
        )
        return np.concatenate([-free, down]), np.concatenate([free, up])

    def move(self, step: Any) -> Point:
        """The point after `step` (pk + 2p,), which may be a NumPy array or a symbolic one."""
        p, k = self.origin.loadings.shape
        block = step[:-p].reshape((p, k + 1))
        block = block * self.unique_deviations + (block.T @ self.directions @ self.stretches.T).T
        return Point(
            loadings=block[:, :k] + self.origin.loadings,
            uniquenesses=step[-p:] * self.partial_variances + self.origin.uniquenesses,
            mean=block[:, k] + self.origin.mean,
        )

    def theta_after(self, step: Array) -> Array:
        """The θ after `step`, with rounding at the bounds undone."""
        point, (lower, upper) = self.move(step), self._uniqueness_bounds
        at_lower = (step <= self.bounds[0])[-len(point.mean) :]
        uniquenesses = np.where(at_lower, lower, point.uniquenesses.clip(lower, upper))
        return point._replace(uniquenesses=uniquenesses).ravel()

    def gradient_in_steps(self, gradient: Array) -> Array:
        of_loadings, of_uniquenesses, of_mean = self.origin.unravel(gradient)
        block = np.column_stack([of_loadings, of_mean])
        block = block * self.unique_deviations + self.directions @ (self.stretches.T @ block)
        return np.concatenate([block.ravel(), of_uniquenesses * self.partial_variances])


def assess(problem: Problem, density: Density, point: Point) -> Solution:
    """The point, with its objective and its distance from stationarity."""
    value, gradient = density(point)
    return problem.solution(point.ravel(), value, gradient.ravel())


def starting_point(problem: Problem, uniquenesses: Array) -> Point:
    """The best loadings for this ψ, kept off the stationary point at a zero column."""
    values, vectors = subspace.leading(problem.data, uniquenesses, problem.n_factors)
    strengths = np.sqrt(np.maximum(values - 1, WEAKEST_START))
    loadings = np.sqrt(uniquenesses)[:, None] * vectors * strengths
    return Point(loadings, uniquenesses, np.zeros_like(uniquenesses))


def climb(problem: Problem, density: Density, start: Point, tolerance: float) -> Solution:
    """The optimum of `density` that L-BFGS-B reaches from `start`, preconditioned each round."""

    def in_theta(theta: Array) -> tuple[float, Array]:
        value, gradient = density(start.unravel(theta))
        return value, gradient.ravel()

    def coordinates_at(theta: Array) -> Preconditioner:
        return Preconditioner.at(problem, start.unravel(theta))

    inside = problem.boundary.brought_inside(start.ravel())
    return climb_in_rounds(problem, in_theta, coordinates_at, inside, tolerance, ROUND_LENGTHS)
