"""Telling apart a constrained model's optima of equal height."""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.exploratory.ties import separate_by
from fa_pymc.gaussian.stationary import Kind
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.stationary import examine
from fa_pymc.spec.scales import bottom_up, unit_of
from fa_pymc.spec.syntax import LOADING
from fa_pymc.spec.table import ParameterTable


def with_signs_of(table: ParameterTable, reference: Array, values: Array) -> Array:
    """The cells `values`, with each factor's sign the one that agrees best with `reference`."""
    op, group, row, column = table.cells
    signs = np.ones((len(table.groups), table.n_variables + table.n_factors))
    products = np.where(op == LOADING, values * reference, 0)
    for factor in bottom_up(table):
        agreement = np.where(column == factor, products * signs[group, row], 0)
        signs[:, factor] = np.where(np.bincount(group, agreement) < 0, -1, 1)
    return values * unit_of(table.cells, signs)


def separate(problem: Problem, tied: list[Solution]) -> list[list[Solution]]:
    """Solutions of equal height, grouped by the isolated optimum that each has reached."""

    def distance(first: Solution, second: Solution) -> float:
        one, other = (problem.table.values(end.theta) for end in (first, second))
        return float(np.abs(with_signs_of(problem.table, one, other) - one).max())

    def kind_and_curvature(solution: Solution) -> tuple[Kind, float]:
        theta = solution.theta
        kind, _, curvature, _ = examine(problem, theta, rotations=np.empty((0, len(theta))))
        return kind, curvature

    return separate_by(tied, distance, kind_and_curvature)
