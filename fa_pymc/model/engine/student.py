"""The t family's log density as a graph in θ, from a PyMC model with `FactorStudentT`."""

import pytensor.tensor as pt

from fa_pymc.families.student.likelihood import StudentLikelihood
from fa_pymc.model.build.constrained import constrained_model
from fa_pymc.model.engine.constrained import Graph, log_density_in
from fa_pymc.model.engine.optimiser import without_units
from fa_pymc.optimize.problem import Problem


def student_graph(problem: Problem[StudentLikelihood]) -> Graph:
    theta, data = pt.tensor("theta", shape=(problem.table.n_parameters,)), problem.data
    rows = [(own - data.center) / data.scale for own in problem.objective.rows]
    model, free = constrained_model(without_units(problem), rows, is_student=True)
    nu = 1 / problem.table.values(theta)[-1]
    return Graph.compile(problem, theta, log_density_in(theta, problem.table, model, free, nu=nu))
