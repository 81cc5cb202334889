"""L-BFGS-B over all parameters, for what has no profile: priors and missing cells."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.exploratory import subspace
from fa_pymc.optimize.boundary import brought_inside, mode_bounds, presses_on_bound
from fa_pymc.optimize.problem import Problem, Solution, to_objective
from fa_pymc.spec.point import Point

type Density = Callable[[Point], tuple[float, Point]]

# Stop only on the gradient, or when rounding ends all progress.
OPTIONS = {"ftol": 0.0, "maxcor": 20, "maxls": 40}
ROUND_LENGTHS = (10, 30, 60, 100, 200, 400, 800, 1600)  # iterations between changes of frame
SCORE_PER_GRADIENT = 5  # about the most by which the scaled score exceeds the gradient in a frame
ROUNDING = 1e-14  # relative, in the loss
IDLE_STEPS = 4  # with the loss level to rounding and the gradient not halved, these end a round
WEAKEST_START = 0.05  # of θ − 1: a factor that starts without loadings would never get any


@dataclass(frozen=True, eq=False)
class Frame:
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
    def at(cls, problem: Problem, origin: Point) -> "Frame":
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
    def bounds(self) -> tuple[Array, Array]:
        """The least and the greatest step (pk + 2p,) that keep every ψ within its bounds."""
        free = np.full(self.origin.loadings.size + len(self.origin.mean), np.inf)
        down, up = (
            (bound - self.origin.uniquenesses) / self.partial_variances
            for bound in uniqueness_bounds(self.problem)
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

    def move_within_bounds(self, step: Array) -> Point:
        """`move`, with rounding at the bounds undone."""
        point, (lower, upper) = self.move(step), uniqueness_bounds(self.problem)
        at_lower = (step <= self.bounds[0])[-len(point.mean) :]
        uniquenesses = np.where(at_lower, lower, point.uniquenesses.clip(lower, upper))
        return point._replace(uniquenesses=uniquenesses)

    def gradient_in_steps(self, gradient: Point) -> Array:
        """A gradient in Λ, ψ and μ, as one with respect to the step."""
        block = np.column_stack([gradient.loadings, gradient.mean])
        block = block * self.unique_deviations + self.directions @ (self.stretches.T @ block)
        return np.concatenate([block.ravel(), gradient.uniquenesses * self.partial_variances])


def assess(problem: Problem, density: Density, point: Point) -> Solution:
    """The point, with its objective and its distance from stationarity."""
    value, gradient = density(point)
    return Solution.at(
        point, to_objective(value, problem.data), largest_score(problem, point, gradient)
    )


def starting_point(problem: Problem, uniquenesses: Array) -> Point:
    """The best loadings for this ψ, kept off the stationary point at a zero column."""
    values, vectors = subspace.leading(problem.data, uniquenesses, problem.n_factors)
    strengths = np.sqrt(np.maximum(values - 1, WEAKEST_START))
    loadings = np.sqrt(uniquenesses)[:, None] * vectors * strengths
    return Point(loadings, uniquenesses, np.zeros_like(uniquenesses))


def climb(problem: Problem, density: Density, start: Point, tolerance: float) -> Solution:
    """Rounds of L-BFGS-B, each longer than the last and in a frame fitted to where it begins."""
    best = assess(problem, density, within_bounds(problem, start))
    with progress.task("Climbing", "steps") as task:
        for n_iterations in ROUND_LENGTHS:
            if best.stationarity < tolerance:
                break
            frame = Frame.at(problem, best.point)
            end, stopped_early = _one_round(frame, density, n_iterations, tolerance, task)
            previous, best = best, assess(problem, density, end)
            has_improved = best.objective < previous.objective
            if not has_improved or (best.converged and stopped_early):
                break
    return best


class _MetRounding(Exception):
    """Rounding hides any further progress."""


@dataclass(eq=False)
class _Record:
    """The best step so far: by the loss, and by the gradient where rounding makes losses level.

    There, L-BFGS-B would spend dozens of evaluations on a line search that cannot succeed.
    """

    step: Array
    loss: float = np.inf
    slope: float = np.inf
    n_idle: int = 0

    def note(self, step: Array, loss: float, gradient: Array) -> None:
        slope = float(np.abs(gradient).max())
        is_level = abs(loss - self.loss) <= ROUNDING * abs(loss)
        self.n_idle = self.n_idle + 1 if is_level and slope > self.slope / 2 else 0
        is_better = slope < self.slope if is_level else loss < self.loss
        if is_better:
            self.step, self.loss, self.slope = step.copy(), loss, slope
        if self.n_idle >= IDLE_STEPS:
            raise _MetRounding


def _one_round(
    frame: Frame, density: Density, n_iterations: int, tolerance: float, task: progress.Task
) -> tuple[Point, bool]:
    """Where L-BFGS-B ends, and whether it stopped of its own accord."""
    from scipy.optimize import Bounds, minimize

    n, (lower, upper) = frame.problem.data.n_obs, frame.bounds
    record = _Record(step=np.zeros(len(lower)))

    def loss_and_gradient(step: Array) -> tuple[float, Array]:
        value, of_point = density(frame.move_within_bounds(step))
        loss, gradient = -value / n, -frame.gradient_in_steps(of_point) / n
        task.advance()
        is_held = np.where(gradient > 0, step <= lower, step >= upper)
        record.note(step, loss, np.where(is_held, 0, gradient))
        return loss, gradient

    try:
        result = minimize(
            loss_and_gradient,
            record.step,
            method="L-BFGS-B",
            jac=True,
            bounds=Bounds(lower, upper),
            options=OPTIONS | {"maxiter": n_iterations, "gtol": tolerance / SCORE_PER_GRADIENT},
        )
    except _MetRounding:
        return frame.move_within_bounds(record.step), True
    return frame.move_within_bounds(result.x), result.nit < n_iterations


def uniqueness_bounds(problem: Problem) -> tuple[Array, Array]:
    """The floor of the uniquenesses, and any bounds that their prior sets."""
    support = (0.0, np.inf) if problem.priors is None else problem.priors.of_uniquenesses.support
    return mode_bounds(support, problem.floor)


def within_bounds(problem: Problem, point: Point) -> Point:
    uniquenesses = brought_inside(point.uniquenesses, *uniqueness_bounds(problem))
    return point._replace(uniquenesses=uniquenesses)


def largest_score(problem: Problem, point: Point, gradient: Point) -> float:
    """The largest score per row, in units of each variable's spread given the others.

    Uniquenesses that press on a bound count as zero.
    """
    n, precision = problem.data.n_obs, point.precisions()
    bounds = uniqueness_bounds(problem)
    pressing = presses_on_bound(point.uniquenesses, gradient.uniquenesses, *bounds)
    scaled = Point(
        gradient.loadings / (n * np.sqrt(precision))[:, None],
        np.where(pressing, 0, 2 * gradient.uniquenesses / (n * precision)),
        gradient.mean / (n * np.sqrt(precision)),
    )
    return float(np.abs(scaled.ravel()).max())
