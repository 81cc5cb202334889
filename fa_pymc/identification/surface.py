"""The likelihood over one variable's uniqueness ψ and variance v, maximised over all the rest.

A maximum of ℓ − ½ Σ stiffness × ((ψ, v) − target)² is also the maximum of ℓ among all points with
its own ψ and v. So each penalised climb gives one exact point of the surface, near its target.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.optimize import quasi_newton as constrained_solver
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.matrices import Reduction
from fa_pymc.spec.point import Point

STIFFNESS = 0.5  # per squared step of the grid, times its size: enough to get close to a target
SHORTFALL = 1e-3  # about the log-likelihood that a climb may leave unclimbed, in each parameter


class Surface(NamedTuple):
    """On the standardised scale, each (uniquenesses, variances)."""

    uniqueness: Array
    communality: Array
    log_likelihood: Array


@dataclass(frozen=True)
class _Penalty:
    variable: int
    n_factors: int
    target: Array  # ψ and v
    stiffness: Array

    def at(self, loadings: Array, uniquenesses: Array) -> tuple[float, Point]:
        """With its gradient. Columns after the first `n_factors` are no part of the communality."""
        row, psi = loadings[self.variable, : self.n_factors], uniquenesses[self.variable]
        gaps = np.array([psi, psi + row @ row]) - self.target
        in_psi, in_variance = self.stiffness * gaps
        gradient = Point(np.zeros_like(loadings), *np.zeros((2, len(uniquenesses))))
        gradient.loadings[self.variable, : self.n_factors] = 2 * in_variance * row
        gradient.uniquenesses[self.variable] = in_psi + in_variance
        return float(self.stiffness @ gaps**2) / 2, gradient


def _penalised_density(
    penalty: _Penalty, group: int, problem: Problem, theta: Array
) -> tuple[float, Array]:
    value, gradient = problem.value_and_gradient(theta)
    table, matrices = problem.table, problem.table.matrices(theta)
    reduction = Reduction.of(matrices.take(group), table.correlated)
    cost, in_point = penalty.at(reduction.point.loadings, reduction.matrices.uniquenesses)
    in_group = reduction.pullback(in_point)
    unaffected = type(in_group)(*map(np.zeros_like, in_group))
    by_group = [in_group if g == group else unaffected for g in range(len(table.groups))]
    return value - cost, gradient - table.pullback(by_group)


def likelihood_surface(
    problem: Problem,
    optimum: Array,
    variable: int,
    group: int,
    uniquenesses: Array,
    variances: Array,
) -> Surface:
    """Near each pair of these increasing, evenly spaced values. `optimum` is θ at the maximum.

    The climbs go outward from the optimum, each from the end of its neighbour.
    """
    steps = np.array([np.diff(uniquenesses).mean(), np.diff(variances).mean()])
    stiffness = STIFFNESS * len(uniquenesses) * len(variances) / steps**2
    tolerance = np.sqrt(2 * SHORTFALL / problem.data.n_obs) / 10
    psi, communality, _ = _describe(problem, optimum, variable, group)
    found = np.empty((3, len(uniquenesses), len(variances)))
    ends: dict[tuple[int, int], Array] = {}
    order = _outward(np.abs(uniquenesses - psi), np.abs(variances - psi - communality))
    with one_blas_thread(), progress.task("Profiling", "points", len(order)) as task:
        for (i, j), neighbour in order:
            target = np.array([uniquenesses[i], variances[j]])
            penalty = _Penalty(variable, problem.n_factors, target, stiffness)
            penalised = replace(problem, density=partial(_penalised_density, penalty, group))
            ends[i, j] = constrained_solver.climb(
                penalised, ends.get(neighbour, optimum), tolerance
            )
            found[:, i, j] = _describe(problem, ends[i, j], variable, group)
            task.advance()
    return Surface(*found)


def _outward(
    row_distances: Array, column_distances: Array
) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """A grid's cells from the nearest outward, each with a neighbour that comes before it."""
    row, column = int(row_distances.argmin()), int(column_distances.argmin())
    cells = [(i, j) for i in range(len(row_distances)) for j in range(len(column_distances))]
    cells.sort(key=lambda cell: abs(cell[0] - row) + abs(cell[1] - column))
    return [
        (
            (i, j),
            (i - int(np.sign(i - row)), j) if j == column else (i, j - int(np.sign(j - column))),
        )
        for i, j in cells
    ]


def _describe(
    problem: Problem, theta: Array, variable: int, group: int
) -> tuple[float, float, float]:
    """The variable's uniqueness and communality, and ℓ."""
    matrices = problem.table.matrices(theta).take(group)
    communality = matrices.communalities()[variable]
    return matrices.uniquenesses[variable], communality, problem.value_and_gradient(theta)[0]
