"""Maximum likelihood for small complete data: damped Newton on the profile, many starts at once.

The loadings are profiled out through the eigenpairs (θ, u) of Ψ^(-1/2) R Ψ^(-1/2). The "head" is
the largest k of them that exceed 1, and the "tail" is the rest. Then

    F = ∑ log ψ + ∑_head (log θ + 1) + ∑_tail θ,      ∂F/∂log ψⱼ = ∑_tail (1 − θ) uⱼ².

Steps are taken in log(ψ + offset). That is like log ψ in the interior, but linear near the floor,
where the gradient in log ψ would vanish whichever way it points.
"""

from typing import NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import FINAL_SCORE
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.spec.point import Point

OFFSET_SHARE = 0.1  # of each variable's variance given the others
ROUNDING_SCORE = 1e-7  # a step that fails below this score has met rounding, and ends the descent
LONGEST_STEP = 4  # in log(ψ + offset)

# Levenberg–Marquardt damping, as a multiple of the largest gradient so that it fades at an optimum.
FIRST_DAMPING, LEAST_DAMPING, HOPELESS_DAMPING = 0.3, 0.02, 1e8
DAMPING_AFTER_SUCCESS, DAMPING_AFTER_FAILURE = 1 / 3, 8
LEAST_CURVATURE = 1e-12  # keeps the step finite on a ridge

SADDLE_CURVATURE, SADDLE_GRADIENT = -1e-7, 1e-6  # a point below both is a saddle
SADDLE_STEP = 1 / 3  # along the negative curvature; shorter after each failure

# Rounding in F: a constant, plus a multiple of the largest θ while `eigh` is used.
OBJECTIVE_ROUNDING, ROUNDING_PER_EIGENVALUE = 1e-13, 2e-15
SMALLEST_FOR_EIGH = 1e-7  # with a smaller ψ, `eigh` would lose the tail beside so large a head
SMALLEST_GAP = 1e-8  # where θₖ = θₖ₊₁, the profile has a kink and no finite curvature
REGULARISER = 1e-7  # lets a singular R be inverted


class _State(NamedTuple):
    """The profile at s values of ψ."""

    uniquenesses: Array  # (s, p)
    objective: Array  # (s,)
    gradient: Array  # (s, p): in log ψ, and zero where the floor holds
    stationarity: Array  # (s,)
    held: Array  # (s, p): fixed, or at a lower bound that is active
    values: Array  # (s, p): θ, largest first
    vectors: Array  # (s, p, p)
    in_tail: Array  # (s, p)

    def select(self, chosen: Array) -> "_State":
        return _State._make(field[chosen] for field in self)


def minimize(
    problem: Problem, starts: Array, max_iterations: int = 200, fixed: int | None = None
) -> list[Solution]:
    """A local optimum from each row of `starts` (s, p). Saddles are left along their downturn.

    The uniqueness of any `fixed` variable stays where it starts.
    """
    is_fixed = np.arange(starts.shape[1]) == fixed
    highest = np.where(is_fixed, np.inf, 1)
    offset = OFFSET_SHARE * partial_variances(problem.data.dense())
    state = _evaluate(problem, starts.clip(problem.floor, highest), is_fixed)
    damping = np.full(len(starts), FIRST_DAMPING)
    stalled = np.zeros(len(starts), dtype=bool)
    unfinished = np.arange(len(starts))
    ends: dict[int, Solution] = {}
    for _ in range(max_iterations):
        step, at_saddle = _step(state, offset, damping, problem.n_factors)
        going = at_saddle | ((state.stationarity > FINAL_SCORE) & ~stalled)
        going &= damping < HOPELESS_DAMPING
        if not going.all():
            if not going.any():
                break
            ends.update(zip(unfinished[~going], _solutions(problem, state.select(~going))))
            state, step = state.select(going), step[going]
            unfinished, damping = unfinished[going], damping[going]

        proposal = state.uniquenesses + (state.uniquenesses + offset) * np.expm1(step)
        trial = _evaluate(problem, proposal.clip(problem.floor, highest), is_fixed)
        better = _is_better(trial, state)
        stalled = ~better & (state.stationarity < ROUNDING_SCORE)
        relaxed = np.maximum(damping * DAMPING_AFTER_SUCCESS, LEAST_DAMPING)
        damping = np.where(better, relaxed, damping * DAMPING_AFTER_FAILURE)
        if not better.all():
            for new, old in zip(trial, state):
                new[~better] = old[~better]
        state = trial
        progress.tick()
    ends.update(zip(unfinished, _solutions(problem, state)))
    return [ends[start] for start in sorted(ends)]


def partial_variances(correlation: Array) -> Array:
    """1 / diag R⁻¹, which bounds ψ where the model fits; near zero if R is singular."""
    return 1 / np.linalg.inv(correlation + REGULARISER * np.eye(len(correlation))).diagonal()


def _evaluate(problem: Problem, uniquenesses: Array, is_fixed: Array) -> _State:
    values, vectors = _eigenpairs(problem.data.dense(), uniquenesses)
    in_tail = values <= 1
    in_tail[:, problem.n_factors :] = True
    fitted = np.where(in_tail, 1, values)  # the eigenvalues of Ψ^(-1/2) Σ Ψ^(-1/2)
    ratios, squares = values / fitted, vectors**2
    objective = (np.log(uniquenesses * fitted) + ratios).sum(axis=1)
    gradient = np.matvec(squares, 1 - ratios)
    held = is_fixed | ((uniquenesses <= problem.floor) & (gradient > 0))
    gradient[held] = 0
    scaled_score = gradient / np.matvec(squares, 1 / fitted)  # the divisor is ψ diag Σ⁻¹
    stationarity = np.abs(scaled_score).max(axis=1)
    return _State(uniquenesses, objective, gradient, stationarity, held, values, vectors, in_tail)


def _eigenpairs(correlation: Array, uniquenesses: Array) -> tuple[Array, Array]:
    """The eigenpairs of Ψ^(-1/2) R Ψ^(-1/2), largest first."""
    whiten = uniquenesses**-0.5
    if uniquenesses.min() > SMALLEST_FOR_EIGH:
        values, vectors = np.linalg.eigh(correlation * whiten[:, :, None] * whiten[:, None, :])
        return values[:, ::-1], np.ascontiguousarray(vectors[:, :, ::-1])
    values, vectors = np.linalg.eigh(correlation)
    root = vectors * np.sqrt(values.clip(0))
    vectors, singular_values, _ = np.linalg.svd(whiten[:, :, None] * root)
    return singular_values**2, vectors


def _step(state: _State, offset: Array, damping: Array, k: int) -> tuple[Array, Array]:
    """The damped Newton steps (s, p), and which of the points (s,) are saddles.

    Where the Hessian is indefinite, its eigenvalues count by their size, so the step goes downhill.
    """
    stretch = 1 + offset / state.uniquenesses  # d log ψ / d log(ψ + offset)
    gradient = state.gradient * stretch
    hessian = _hessian(state, stretch, k)
    largest = np.abs(gradient).max(axis=1)
    added = damping * largest + LEAST_CURVATURE
    if _is_positive_definite(hessian):  # the same step, without the cost of eigenvectors
        _diagonals(hessian)[:] += added[:, None]
        step = -np.linalg.solve(hessian, gradient[:, :, None])[:, :, 0]
        at_saddle = np.zeros(len(step), dtype=bool)
    else:
        curvatures, axes = np.linalg.eigh(hessian)
        slopes = np.vecmat(gradient, axes)
        moves = -slopes / (np.abs(curvatures) + added[:, None])
        at_saddle = (curvatures[:, 0] < SADDLE_CURVATURE) & (largest < SADDLE_GRADIENT)
        if at_saddle.any():
            length = SADDLE_STEP * np.minimum(FIRST_DAMPING / damping, 1)
            moves[at_saddle, 0] = np.copysign(length, -slopes[:, 0])[at_saddle]
        step = np.matvec(axes, moves)
    step[state.held] = 0
    return step.clip(-LONGEST_STEP, LONGEST_STEP), at_saddle


def _is_positive_definite(matrices: Array) -> bool:
    """Whether all the matrices are positive definite, by more than rounding."""
    try:
        pivots = np.linalg.cholesky(matrices).diagonal(axis1=1, axis2=2)
    except np.linalg.LinAlgError:
        return False
    return bool(pivots.min() ** 2 > -SADDLE_CURVATURE)


def _hessian(state: _State, stretch: Array, k: int) -> Array:
    """The exact Hessian in log(ψ + offset), arranged so that nothing cancels near the floor.

    In log ψ, with m and n over the tail, h over the head and ∘ the elementwise product, it is

        (∑ uₘuₘᵀ) ∘ (∑ (2θₙ − 1) uₙuₙᵀ) + ∑ 2θₘ(1 − θₘ)/(θₕ − θₘ) (uₕ∘uₘ)(uₕ∘uₘ)ᵀ + diag(gradient).
    """
    values, vectors = state.values[:, None, :], state.vectors
    n_starts, p = stretch.shape
    tail = vectors * state.in_tail[:, None, :]
    hessian = (tail @ tail.mT) * ((tail * (2 * values - 1)) @ tail.mT)
    gaps = np.maximum(state.values[:, :k, None] - values, SMALLEST_GAP)
    coupling = np.where(state.in_tail[:, :k, None], 0, 2 * values * (1 - values) / gaps)
    pairs = (vectors[:, :, :k, None] * tail[:, :, None, :]).reshape(n_starts, p, k * p)
    hessian += (pairs * coupling.reshape(n_starts, 1, k * p)) @ pairs.mT

    # To log(ψ + offset). A held ψ gets the row and column of an identity matrix.
    scale = np.where(state.held, 0, stretch)
    hessian *= scale[:, :, None] * scale[:, None, :]
    _diagonals(hessian)[:] += np.where(state.held, 1, state.gradient * stretch)
    return hessian


def _diagonals(matrices: Array) -> Array:
    """The matrices' diagonals (s, p), as a view that can be written to."""
    return np.einsum("sii->si", matrices)


def _is_better(trial: _State, state: _State) -> Array:
    """True where the trial has a lower objective; or, if rounding hides that, a lower score."""
    largest = np.minimum(trial.values[:, 0], 1 / SMALLEST_FOR_EIGH)
    rounding = OBJECTIVE_ROUNDING + ROUNDING_PER_EIGENVALUE * largest
    change = trial.objective - state.objective
    return (change < -rounding) | ((change < rounding) & (trial.stationarity < state.stationarity))


def _solutions(problem: Problem, state: _State) -> list[Solution]:
    """The solutions with the best loadings for each ψ: Ψ^(1/2) u √(θ − 1), over the head."""
    k = problem.n_factors
    strengths = np.sqrt(np.maximum(state.values[:, None, :k] - 1, 0))
    loadings = np.sqrt(state.uniquenesses)[:, :, None] * state.vectors[:, :, :k] * strengths
    points = Point(loadings, state.uniquenesses, np.zeros_like(state.uniquenesses))
    return [
        Solution.at(points.take(i), float(state.objective[i]), float(state.stationarity[i]))
        for i in range(len(loadings))
    ]
