"""The PyMC engine for ordinal items: the weighted sum of squares, as a graph in θ."""

from dataclasses import replace

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.families.normal.solvers.search import Search
from fa_pymc.families.ordinal import solve as screening
from fa_pymc.families.ordinal.least_squares import LeastSquaresProblem
from fa_pymc.graph.precision import double_precision
from fa_pymc.model.engine.constrained import Graph
from fa_pymc.spec.table import ParameterTable


class Graphs:
    """One compiled graph, for each problem that the method of multipliers makes of the first."""

    def __init__(self, problem: LeastSquaresProblem) -> None:
        table, statistics = problem.table, problem.statistics
        self._multipliers = pytensor.shared(np.zeros(table.n_variables))
        self._stiffness = pytensor.shared(np.float64(1))
        theta = pt.tensor("theta", shape=(table.n_parameters,))
        mean, covariance = _moments(table, theta)
        residuals = np.nan_to_num(statistics.correlations) - covariance
        shortfalls = pt.diagonal(residuals) * statistics.margins.is_ordinal
        total = pt.sum(np.triu(statistics.weights) * residuals**2) + pt.sum(mean**2)
        total += pt.sum(self._stiffness * shortfalls**2 + 2 * self._multipliers * shortfalls)
        self._first = Graph(problem, theta, -statistics.n_obs * total / 2)

    def of(self, problem: LeastSquaresProblem) -> Graph:
        """Valid until the next call."""
        self._multipliers.set_value(problem.multipliers + np.zeros(problem.table.n_variables))
        self._stiffness.set_value(np.float64(problem.stiffness))
        graph = replace(self._first, problem=problem)
        vars(graph)["density"] = self._first.density
        return graph


@double_precision()
def solve(
    problem: LeastSquaresProblem,
    is_exploratory: bool,
    n_starts: int | None,
    rng: np.random.Generator,
) -> Search:
    """Screen the starts on the graph, then let `pm.find_MAP` climb to the best."""
    graphs = Graphs(problem)

    def ascend(tightened: LeastSquaresProblem, start: Array, tolerance: float) -> Array:
        return screening.ascend(graphs.of(tightened).on_graph, start, tolerance)

    found = screening.solve(problem, is_exploratory, n_starts, rng, ascend)
    screened = screening.best_of(found)
    end = graphs.of(screened.problem).climb_to(screened)
    return replace(found, optima=(screening.solution_of(screened.problem, end), *found.optima[1:]))


def _moments(table: ParameterTable, theta: Tensor) -> tuple[Tensor, Tensor]:
    """μ = ν and Σ = ΛTZTᵀΛᵀ + Θ, where T = (I − B)⁻¹. Such a model's factors have no means."""
    matrices, correlated = table.matrices(theta).take(0), table.correlated
    covariance = pt.diag(matrices.uniquenesses)
    if table.n_factors:
        effects = pt.linalg.inv(np.eye(table.n_factors) - matrices.higher_order)
        loadings = matrices.loadings @ effects
        covariance += loadings @ matrices.disturbance_covariance @ loadings.T
    if len(correlated):
        covariance = covariance[correlated[:, None], correlated].inc(matrices.residual_covariance)
    return matrices.intercepts, covariance
