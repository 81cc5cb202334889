"""BFGS from many starts in lockstep, for small tables with missing cells.

On a small table one likelihood costs little more than the calls to NumPy, so thirty starts take
hardly longer than one. The coordinates are Λ, μ and t with ψ = floor + t², which need no bounds.
The ends are only approximate: they tell which starts lead to the same optimum.
"""

from dataclasses import dataclass

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.gaussian import normal_equations
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.point import Point

LOWEST_FLOOR = 1e-6  # below this, the normal equations have too few digits left
LEAST_GAIN = 1e-10  # a climb ends when its next step promises no more than this, per row
MAX_ITERATIONS = 400
LONGEST_STEP = 0.5  # in any one coordinate: half a standard deviation
SUFFICIENT_DECREASE = 1e-4  # Armijo's condition, with its customary constant
BACKTRACKING = 0.3  # a step that fails is shortened to this share


@dataclass(eq=False)
class _Climbs:
    """The state of s unfinished climbs in d coordinates."""

    starts: Array  # (s,): which of the starts these are
    position: Array  # (s, d)
    loss: Array  # (s,): −ℓ/n
    gradient: Array  # (s, d)
    inverse_hessian: Array  # (s, d, d)
    length: Array  # (s,): the share of the full step to try next

    def select(self, chosen: Array) -> "_Climbs":
        return _Climbs(**{name: values[chosen] for name, values in vars(self).items()})


def approach(problem: Problem, starts: list[Point]) -> list[Point]:
    """A point near a local maximum of the likelihood, from each start."""
    floor, layout = max(problem.floor, LOWEST_FLOOR), starts[0]

    def to_points(positions: Array) -> Point:
        points = layout.unravel(positions)
        return points._replace(uniquenesses=floor + points.uniquenesses**2)

    def loss_and_gradient(positions: Array) -> tuple[Array, Array]:
        values, gradient = normal_equations.evaluate(problem.data.stack, to_points(positions))
        of_roots = 2 * layout.unravel(positions).uniquenesses * gradient.uniquenesses
        flat = np.hstack([gradient.loadings.reshape(len(values), -1), of_roots, gradient.mean])
        return -values / problem.data.n_obs, -flat / problem.data.n_obs

    # Each start has t = √ψ, not √(ψ − floor): t = 0 is stationary, and would never be left.
    ends = np.array([s._replace(uniquenesses=np.sqrt(s.uniquenesses)).ravel() for s in starts])
    n_starts, size = ends.shape
    loss, gradient = loss_and_gradient(ends)
    climbs = _Climbs(
        starts=np.arange(n_starts),
        position=ends.copy(),
        loss=loss,
        gradient=gradient,
        inverse_hessian=np.tile(np.eye(size), (n_starts, 1, 1)),
        length=np.ones(n_starts),
    )
    for _ in range(MAX_ITERATIONS):
        step = -np.matvec(climbs.inverse_hessian, climbs.gradient) * climbs.length[:, None]
        going = -np.vecdot(step, climbs.gradient) > LEAST_GAIN
        if not going.any():
            break
        if not going.all():
            climbs, step = climbs.select(going), step[going]
        step /= np.maximum(np.abs(step).max(axis=1, keepdims=True) / LONGEST_STEP, 1)
        loss, gradient = loss_and_gradient(climbs.position + step)
        _update(climbs, step, loss, gradient)
        ends[climbs.starts] = climbs.position
        progress.tick()
    return [to_points(end) for end in ends]


def _update(climbs: _Climbs, step: Array, loss: Array, gradient: Array) -> None:
    """Take the steps that lowered the loss enough, and shorten the others."""
    taken = loss <= climbs.loss + SUFFICIENT_DECREASE * np.vecdot(step, climbs.gradient)
    change = gradient - climbs.gradient
    climbs.inverse_hessian += _bfgs_correction(climbs.inverse_hessian, step, change, taken)
    climbs.position[taken] += step[taken]
    climbs.loss[taken] = loss[taken]
    climbs.gradient[taken] = gradient[taken]
    climbs.length = np.where(taken, 1.0, BACKTRACKING * climbs.length)


def _bfgs_correction(inverse_hessian: Array, step: Array, change: Array, taken: Array) -> Array:
    """svᵀ + vsᵀ with v = (ρ + ρ² yᵀHy) s/2 − ρHy, for the step s and the gradient's change y.

    ρ = 1/sᵀy. The correction is zero unless the step was taken and met positive curvature.
    """
    curvature = np.vecdot(step, change)
    rho = 1 / np.where(taken & (curvature > 0), curvature, np.inf)[:, None]
    image = np.matvec(inverse_hessian, change)
    partner = (rho + rho**2 * np.vecdot(change, image)[:, None]) * step / 2 - rho * image
    return np.stack([step, partner], axis=2) @ np.stack([partner, step], axis=1)
