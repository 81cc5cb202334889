"""Maximum likelihood for small complete data: damped Newton on the profile, many starts at once.

The loadings are profiled out through the eigenpairs (θ, u) of Ψ^(-1/2) R Ψ^(-1/2). The "head"
is the largest k of them that exceed 1, and the "tail" is the rest.
"""

from typing import NamedTuple

import numpy as np

from fa_pymc.core.problem import Problem, Solution
from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point


class _State(NamedTuple):
    uniquenesses: Array
    objective: Array
    gradient: Array  # in log ψ, zero where the floor holds
    stationarity: Array
    held: Array
    values: Array
    vectors: Array


def solve(problem: Problem, starts: Array, max_iterations: int = 200) -> list[Solution]:
    """A local optimum from each row of `starts` (s, p). Saddles are left along their downturn."""
    k, floor, correlation = problem.n_factors, problem.floor, problem.data.dense()
    # Steps are taken in log(ψ + offset): like log ψ in the interior, but linear near the floor,
    # where the gradient in log ψ would vanish whichever way it points.
    offset = 0.1 * partial_variances(correlation)
    state = _evaluate(correlation, starts.clip(floor, 1), k, floor)
    damping, active = np.full(len(starts), 0.3), np.arange(len(starts))
    stalled = np.zeros(len(starts), dtype=bool)
    for _ in range(max_iterations):
        now = _State(*(field[active] for field in state))
        stretch = 1 + offset / now.uniquenesses
        gradient = now.gradient * stretch
        curvatures, axes = np.linalg.eigh(_hessian(now, stretch, k))
        size = np.abs(gradient).max(axis=1)
        saddle = (curvatures[:, 0] < -1e-7) & (size < 1e-6)
        going = saddle | ((now.stationarity > 1e-9) & ~stalled[active])
        going &= damping[active] < 1e8
        if not going.any():
            break
        slopes = np.vecmat(gradient, axes)
        moves = -slopes / (np.abs(curvatures) + (damping[active] * size + 1e-12)[:, None])
        leave = np.copysign(0.1 / np.maximum(damping[active], 0.3), -slopes[:, 0])
        moves[:, 0] = np.where(saddle, leave, moves[:, 0])
        step = np.matvec(axes, moves).clip(-4, 4) * ~now.held
        proposal = (now.uniquenesses + (now.uniquenesses + offset) * np.expm1(step)).clip(floor, 1)

        active = active[going]
        trial = _evaluate(correlation, proposal[going], k, floor)
        # Near an optimum, rounding hides changes in the objective, and the score decides.
        noise = 1e-13 + 2e-15 * np.minimum(trial.values[:, 0], 1e7)
        change = trial.objective - state.objective[active]
        progress = trial.stationarity < state.stationarity[active]
        better = (change < -noise) | ((change < noise) & progress)
        stalled[active] = ~better & (state.stationarity[active] < 1e-7)
        damping[active] = np.where(
            better, np.maximum(damping[active] / 3, 0.02), damping[active] * 8
        )
        for field, new in zip(state, trial):
            field[active[better]] = new[better]

    strengths = np.sqrt((state.values[:, None, :k] - 1).clip(0))
    loadings = np.sqrt(state.uniquenesses)[:, :, None] * state.vectors[:, :, :k] * strengths
    return [
        Solution(Point(lam, psi, np.zeros_like(psi)), float(objective), float(score))
        for lam, psi, objective, score in zip(
            loadings, state.uniquenesses, state.objective, state.stationarity
        )
    ]


def partial_variances(correlation: Array) -> Array:
    """1 / diag R⁻¹, which bounds ψ where the model fits; near zero if R is singular."""
    return 1 / np.linalg.inv(correlation + 1e-7 * np.eye(len(correlation))).diagonal()


def _head(values: Array, k: int) -> Array:
    return (np.arange(values.shape[1]) < k) & (values > 1)


def _evaluate(correlation: Array, uniquenesses: Array, k: int, floor: float) -> _State:
    whiten = uniquenesses**-0.5
    if uniquenesses.min() > 1e-7:
        values, vectors = np.linalg.eigh(correlation * whiten[:, :, None] * whiten[:, None, :])
        values, vectors = values[:, ::-1], vectors[:, :, ::-1]
    else:  # eigh would lose the tail beside so large a head; a square root keeps it
        values, vectors = np.linalg.eigh(correlation)
        vectors, values, _ = np.linalg.svd(whiten[:, :, None] * vectors * np.sqrt(values.clip(0)))
        values = values**2
    head, squares = _head(values, k), vectors**2
    fitted = np.where(head, values, 1)
    objective = (np.log(uniquenesses * fitted) + values / fitted).sum(axis=1)
    gradient = np.matvec(squares, np.where(head, 0, 1 - values))
    held = (uniquenesses <= floor) & (gradient > 0)
    gradient[held] = 0
    stationarity = np.abs(gradient / np.matvec(squares, 1 / fitted)).max(axis=1)
    return _State(uniquenesses, objective, gradient, stationarity, held, values, vectors)


def _hessian(state: _State, stretch: Array, k: int) -> Array:
    """The exact Hessian in log(ψ + offset), arranged so that nothing cancels near the floor."""
    values, vectors = state.values, state.vectors
    head = _head(values, k)
    tail = vectors * ~head[:, None, :]
    hessian = (tail @ tail.mT) * ((tail * (2 * values - 1)[:, None, :]) @ tail.mT)
    gaps = np.maximum(values[:, :k, None] - values[:, None, :], 1e-8)
    coupling = 2 * (values * (1 - values))[:, None, :] / gaps * head[:, :k, None]
    pairs = (vectors[:, :, :k, None] * tail[:, :, None, :]).reshape(*stretch.shape, -1)
    hessian += (pairs * coupling.reshape(len(values), 1, -1)) @ pairs.mT
    scale = stretch * ~state.held
    hessian *= scale[:, :, None] * scale[:, None, :]
    diagonal = np.arange(stretch.shape[1])
    hessian[:, diagonal, diagonal] += state.gradient * stretch + state.held
    return hessian
