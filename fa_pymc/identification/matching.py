"""Solving for the parameters that have given moments, and following a ridge of them."""

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.identification.model_point import ModelPoint

# Lengths of the vector of differences in the standardised moments.
SOLVED = 1e-12  # where iteration stops
SAME_MOMENTS = 1e-7  # what counts as none; a fit is not more exact than this on a ridge

MAX_STEPS = 80
FIRST_DAMPING, LEAST_DAMPING, HOPELESS_DAMPING = 0.3, 1e-3, 1e7  # times the misfit
RIDGE_DAMPING = 1e-13  # keeps a step finite where the Jacobian has a null space
STALLED = 1e-4  # a step that lowers the misfit by a smaller share has met a local minimum
SETTLED = 0.02  # the same, where the moments are only to be approached
RUNAWAY = 50  # standardised parameters this large are on their way to infinity

FLAT = 1e-5  # a singular value of the Jacobian below this may belong to a ridge
RIDGE_STEPS = (0.05, -0.05, 0.01, -0.01)  # the short ones are for a ridge that soon ends


def match_moments(point: ModelPoint, starts: Array, held: Array | None = None) -> list[Array]:
    """The admissible θ with the moments of `point` that `starts` (s, q) lead to.

    This is Levenberg and Marquardt's method, on all starts at once. No step has a component
    along the unit vector `held`.
    """
    target, theta = point.moments(point.theta), starts.copy()
    residuals = point.moments(theta) - target
    misfit, damping = np.linalg.norm(residuals, axis=1), np.full(len(theta), FIRST_DAMPING)
    going = np.flatnonzero(misfit > SOLVED)
    for _ in range(MAX_STEPS):
        if not len(going):
            break
        progress.tick()
        penalty = damping[going] * misfit[going] + RIDGE_DAMPING
        trial = theta[going] - _damped_steps(point, theta[going], residuals[going], penalty, held)
        trial_residuals = point.moments(trial) - target
        gain = 1 - np.linalg.norm(trial_residuals, axis=1) / misfit[going]
        is_better = gain > 0
        better = going[is_better]
        theta[better], residuals[better] = trial[is_better], trial_residuals[is_better]
        misfit[going] = np.linalg.norm(residuals[going], axis=1)
        damping[going] *= np.where(is_better, 1 / 4, 8)
        damping = np.maximum(damping, LEAST_DAMPING)

        is_over = (misfit[going] < SOLVED) | (is_better & (gain < STALLED))
        is_over |= damping[going] > HOPELESS_DAMPING
        is_over |= np.abs(theta[going]).max(axis=1) > RUNAWAY
        going = going[~is_over]
    return [end for end in theta[misfit < SAME_MOMENTS] if point.is_admissible(end)]


def nearest_to_moments(point: ModelPoint, target: Array) -> Array:
    """An admissible θ near the point's, whose moments are about as near `target` as any are.

    The steps are damped, so that θ does not drift along a ridge.
    """
    theta, damping = point.theta, FIRST_DAMPING
    residuals = point.moments(theta) - target
    for _ in range(MAX_STEPS):
        misfit = np.linalg.norm(residuals)
        if misfit < SAME_MOMENTS or damping > HOPELESS_DAMPING:
            break
        penalty = np.array([damping * misfit])
        trial = theta - _damped_steps(point, theta[None], residuals[None], penalty, None)[0]
        trial_residuals = point.moments(trial) - target
        gain = 1 - np.linalg.norm(trial_residuals) / misfit
        if gain <= 0 or not point.is_admissible(trial):
            damping *= 8
            continue
        theta, residuals, damping = trial, trial_residuals, max(damping / 4, LEAST_DAMPING)
        if gain < SETTLED:
            break
    return theta


def _damped_steps(
    point: ModelPoint, theta: Array, residuals: Array, penalty: Array, held: Array | None
) -> Array:
    """(JᵀJ + penalty I)⁻¹ Jᵀr for each θ."""
    jacobian = point.jacobian(theta)
    if held is not None:
        jacobian = jacobian - (jacobian @ held)[..., None] * held
    gram = jacobian.mT @ jacobian
    sizes = np.maximum(np.linalg.diagonal(gram).max(axis=1), 1)
    gram += np.maximum(penalty, RIDGE_DAMPING * sizes)[:, None, None] * np.eye(theta.shape[1])
    steps = np.linalg.solve(gram, jacobian.mT @ residuals[..., None])[..., 0]
    return steps if held is None else steps - np.outer(steps @ held, held)


def flat_directions(point: ModelPoint, tolerance: float = FLAT) -> Array:
    """An orthonormal basis (q, d) of the Jacobian's null space, without the rotations."""
    rows = np.vstack([point.jacobian(point.theta[None])[0], point.rotations.T])
    _, sizes, vectors = np.linalg.svd(np.linalg.qr(rows, mode="r"))
    return vectors[np.sum(sizes > tolerance) :].T


def ridge_neighbour(point: ModelPoint, flat: Array) -> Array | None:
    """A nearby θ with the same moments, if the `flat` directions (q, d) lead to any.

    A null direction alone shows no ridge. Where two solutions merge into one, or a ridge leads
    only to negative variances, the point is isolated all the same.
    """
    for direction in flat.T:
        starts = point.theta + np.outer(RIDGE_STEPS, direction)
        for end in match_moments(point, starts, held=direction):
            if point.distance(end) > abs(RIDGE_STEPS[-1] * direction).max() / 2:
                return end
    return None


def follow_ridge(point: ModelPoint, direction: Array, step: float, n_steps: int) -> list[Array]:
    """Up to `n_steps` values of θ with the same moments, each `step` on from the last."""
    path = [point.theta]
    for _ in range(n_steps):
        direction = direction / np.linalg.norm(direction)
        ends = match_moments(point, (path[-1] + step * direction)[None], held=direction)
        if not ends:
            break
        direction = ends[0] - path[-1]
        path.append(ends[0])
    return path[1:]
