"""The PyMC engine: a model's own log density and PyTensor's gradient, under `pm.find_MAP`."""

import numpy as np

from fa_pymc.families.normal.solvers.search import Search
from fa_pymc.graph.precision import double_precision
from fa_pymc.model.engine import constrained, exploratory
from fa_pymc.optimize.problem import ConstrainedProblem
from fa_pymc.optimize.solution import Problem


@double_precision()
def solve(
    problem: Problem | ConstrainedProblem, n_starts: int | None, rng: np.random.Generator
) -> Search:
    """The PyMC engine's search, by the problem's own route."""
    if isinstance(problem, Problem):
        return exploratory.solve(exploratory.Graph.of(problem), n_starts, rng)
    return constrained.solve(constrained.Graph.of(problem), n_starts, rng)
