"""The PyMC engine for ordinal items: the weighted sum of squares, as a graph in θ."""

from dataclasses import replace

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.families.ordinal.least_squares import LeastSquares
from fa_pymc.model.engine.constrained import Graph
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.table import ParameterTable


def least_squares_graph(problem: Problem[LeastSquares]) -> Graph:
    """One graph serves each objective that the method of multipliers makes of the first."""
    table, statistics = problem.table, problem.objective.statistics
    multipliers = pytensor.shared(np.zeros(table.n_variables))
    stiffness = pytensor.shared(np.float64(1))

    def up_to_date(objective: LeastSquares) -> None:
        multipliers.set_value(objective.multipliers + np.zeros(table.n_variables))
        stiffness.set_value(np.float64(objective.stiffness))

    theta = pt.tensor("theta", shape=(table.n_parameters,))
    mean, covariance = _moments(table, theta)
    residuals = np.nan_to_num(statistics.correlations) - covariance
    shortfalls = pt.diagonal(residuals) * statistics.margins.is_ordinal
    total = pt.sum(np.triu(statistics.weights) * residuals**2) + pt.sum(mean**2)
    total += pt.sum(stiffness * shortfalls**2 + 2 * multipliers * shortfalls)
    graph = Graph.compile(problem, theta, -statistics.n_obs * total / 2)
    return replace(graph, up_to_date=up_to_date)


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
