"""The PyMC engine for exploratory models."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import graph_replace

from fa_pymc.exploratory.quasi_newton import Frame, assess, starting_point, within_bounds
from fa_pymc.exploratory.search import usual_start
from fa_pymc.exploratory.solve import solve_density
from fa_pymc.model.build.exploratory import exploratory_model
from fa_pymc.model.engine.optimiser import (
    UNCOMPILED,
    best_step,
    climb_as_high,
    untransformed,
    without_units,
)
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search
from fa_pymc.rotation.alignment import procrustes
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import DEFAULT_PRIORS
from fa_pymc.spec.tabulated import log_jacobian, unbounded


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's log density on the standardised scale, as a function of (Λ, ψ, μ)."""

    problem: Problem
    model: Any
    inputs: list[Any]
    logp: Any
    function: Any

    @classmethod
    def of(cls, problem: Problem) -> "Graph":
        names = tuple(range(problem.data.n_variables))
        model = exploratory_model(without_units(problem), names)
        plain = untransformed(model)
        inputs = _value_variables(plain)
        logp = plain.logp()
        function = pm.compile(inputs, [logp, *pt.grad(logp, inputs)], mode=UNCOMPILED)
        return cls(problem, model, inputs, logp, function)

    def density(self, point: Point) -> tuple[float, Point]:
        value, *gradient = self.function(*point)
        return float(value), Point(*gradient)

    def transformed_density(self) -> Any:
        """Like `density`, but by way of the logp that PyMC's samplers see, which takes t = log ψ.

        That one has the Jacobian added. Under a prior with bounds, t is ψ's logit between them.
        """
        inputs, logp = _value_variables(self.model), self.model.logp()
        function = pm.compile(inputs, [logp, *pt.grad(logp, inputs)], mode=UNCOMPILED)
        lower, upper = map(
            np.asarray, (self.problem.priors or DEFAULT_PRIORS).of_uniquenesses.support
        )

        def density(point: Point) -> tuple[float, Point]:
            psi, t = point.uniquenesses, unbounded(point.uniquenesses, lower, upper)
            value, of_loadings, of_t, of_mean = function(point.loadings, t, point.mean)
            below, above = 1 / (psi - lower), 1 / (upper - psi)
            of_psi = of_t * (below + above) - (below - above)
            return value - log_jacobian(t, lower, upper).sum(), Point(of_loadings, of_psi, of_mean)

        return density

    def climb_to(self, optimum: Point) -> Solution:
        """The end of `pm.find_MAP`'s own climb to this screened optimum, or to one as high."""
        problem = self.problem
        usual = starting_point(problem, usual_start(problem))
        usual = within_bounds(problem, usual)
        facing = procrustes(usual.loadings, optimum.loadings)
        usual = usual._replace(loadings=usual.loadings @ facing)

        def start_at(distance: float) -> Solution:
            between = distance * usual.ravel() + (1 - distance) * optimum.ravel()
            return assess(problem, self.density, optimum.unravel(between))

        return climb_as_high(assess(problem, self.density, optimum), start_at, self._climb)

    def _climb(self, start: Solution) -> Solution:
        """One call to `pm.find_MAP`, in well-scaled steps and within the problem's bounds."""
        frame = Frame.at(self.problem, start.point)

        def log_density_per_row(step: Any) -> Any:
            moved = zip(self.inputs, frame.move(step))
            replacements = {old: old.type.filter_variable(new) for old, new in moved}
            return graph_replace(self.logp, replacements) / self.problem.data.n_obs

        step = best_step(log_density_per_row, *frame.bounds)
        return assess(self.problem, self.density, frame.move_within_bounds(step))


def solve(graph: Graph, n_starts: int | None, rng: np.random.Generator) -> Search:
    """Screen the starts with L-BFGS-B on the graph, then let `pm.find_MAP` climb to the best."""
    return solve_density(graph.problem, graph.density, graph.climb_to, n_starts, rng)


def _value_variables(model: Any) -> list[Any]:
    return [model.rvs_to_values[model[f"{name}_std"]] for name in Point._fields]
