"""L-BFGS-B over all parameters, for any density: priors, missing cells, zero patterns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fa_pymc.core.problem import Problem, Solution, to_objective
from fa_pymc.core.rotation.alignment import procrustes
from fa_pymc.core.solvers import subspace
from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point

type Density = Callable[[Point], tuple[float, Point]]

# Stop only on the gradient, or when rounding ends all progress.
OPTIONS = {"ftol": 0.0, "maxcor": 20, "maxls": 40}


@dataclass(frozen=True, eq=False)
class Frame:
    """Steps from `origin` in which the likelihood is about equally curved every way.

    Λ and μ step through a square root of Σ, diag(spread) + left rightᵀ, and ψ through 1 / diag Σ⁻¹.
    """

    problem: Problem
    origin: Point
    spread: Array
    left: Array
    right: Array
    partial: Array

    @classmethod
    def at(cls, problem: Problem, origin: Point) -> "Frame":
        partial = 1 / origin.precisions()
        if problem.pattern is not None:  # mixing the variables would fill in the zeros
            none = np.zeros((len(partial), 1))
            return cls(problem, origin, np.sqrt(partial)[:, None], none, none, partial)
        spread = np.sqrt(origin.uniquenesses)[:, None]
        right, sizes, _ = np.linalg.svd(origin.loadings / spread, full_matrices=False)
        return cls(
            problem, origin, spread, spread * right * (np.hypot(1, sizes) - 1), right, partial
        )

    @property
    def lower_bounds(self) -> Array:
        p, k = self.origin.loadings.shape
        room = (self.problem.floor - self.origin.uniquenesses) / self.partial
        return np.concatenate([np.full(p * (k + 1), -np.inf), room])

    def move(self, step: Any) -> Point:
        """The point after `step` (pk + 2p,), which may be a NumPy array or a symbolic one."""
        p, k = self.origin.loadings.shape
        block = step[:-p].reshape((p, k + 1))
        block = block * self.spread + (block.T @ self.right @ self.left.T).T
        return Point(
            block[:, :k] * self.problem.free + self.origin.loadings,
            step[-p:] * self.partial + self.origin.uniquenesses,
            block[:, k] + self.origin.mean,
        )

    def move_within_bounds(self, step: Array) -> Point:
        """`move`, with rounding at the floor undone."""
        point, floor = self.move(step), self.problem.floor
        resting = (step <= self.lower_bounds)[-len(self.partial) :]
        return point._replace(uniquenesses=np.where(resting, floor, point.uniquenesses.clip(floor)))

    def pull(self, gradient: Point) -> Array:
        """A gradient, as one with respect to the step."""
        block = np.column_stack([gradient.loadings * self.problem.free, gradient.mean])
        block = block * self.spread + self.right @ (self.left.T @ block)
        return np.concatenate([block.ravel(), gradient.uniquenesses * self.partial])


def assess(problem: Problem, density: Density, point: Point) -> Solution:
    value, gradient = density(point)
    return Solution(point, to_objective(value, problem.data), problem.stationarity(point, gradient))


def starting_point(problem: Problem, uniquenesses: Array) -> Point:
    """The best loadings for this ψ, kept off the stationary point at a zero column."""
    values, vectors = subspace.leading(problem.data, uniquenesses, problem.n_factors)
    loadings = np.sqrt(uniquenesses)[:, None] * vectors * np.sqrt(np.maximum(values - 1, 0.05))
    if problem.pattern is not None:
        loadings = _toward_pattern(loadings, problem.pattern, uniquenesses)
    return Point(loadings, uniquenesses, np.zeros_like(uniquenesses))


def _toward_pattern(loadings: Array, pattern: Array, uniquenesses: Array) -> Array:
    """Rotate until little is lost by zeroing, from a turn that differs with each start's ψ."""
    rng = np.random.default_rng(np.sort(uniquenesses).view(np.uint64) >> 32)
    kept = rng.standard_normal(loadings.shape) * pattern
    for _ in range(30):
        kept = loadings @ procrustes(loadings, kept) * pattern
    return kept + 0.02 * rng.standard_normal(loadings.shape) * pattern


def climb(problem: Problem, density: Density, start: Point, tolerance: float) -> Solution:
    """Rounds of L-BFGS-B, each longer than the last and in a frame fitted to where it begins."""
    from scipy.optimize import Bounds, minimize

    def loss(step: Array, frame: Frame) -> tuple[float, Array]:
        value, gradient = density(frame.move_within_bounds(step))
        return -value / problem.data.n_obs, -frame.pull(gradient) / problem.data.n_obs

    best = assess(problem, density, start)
    for iterations in (10, 30, 60, 100, 200, 400, 800, 1600):
        if best.stationarity < tolerance:
            break
        frame = Frame.at(problem, best.point)
        bounds = Bounds(frame.lower_bounds, np.inf)
        options = OPTIONS | {"maxiter": iterations, "gtol": tolerance / 5}
        result = minimize(
            loss,
            np.zeros(len(bounds.lb)),
            (frame,),
            "L-BFGS-B",
            True,
            bounds=bounds,
            options=options,
        )
        previous, best = best, assess(problem, density, frame.move_within_bounds(result.x))
        if not best.objective < previous.objective or (best.converged and result.nit < iterations):
            break
    return best
