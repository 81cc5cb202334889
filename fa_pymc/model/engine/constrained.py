"""The PyMC engine for constrained models: any objective that is a graph in the table's θ."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.graph.likelihood import held_constant
from fa_pymc.model.build.constrained import constrained_model
from fa_pymc.model.build.parameters import FreeVariables, block_matrix
from fa_pymc.model.engine.optimiser import (
    UNCOMPILED,
    best_step,
    climb_as_high,
    untransformed,
    without_units,
)
from fa_pymc.optimize import solve as screening
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search
from fa_pymc.spec.table import ParameterTable

# A singular covariance is no bound that L-BFGS-B knows. It is approached under the barrier
# weight × log|covariance − floor|. The last weight is how far ℓ per row may end from the edge's.
BARRIER_WEIGHTS = (1e-3, 1e-5, 1e-7, 1e-9)
RIDGE = 1e-4  # added to the curvature per row, in natural units, so that no step is endless


@dataclass(frozen=True, eq=False)
class Graph:
    """`logp` is the problem's `log_density` as a graph in the vector `theta`.

    `of` makes the Gaussian one. Another objective passes its own two tensors and, if a solver
    changes it as it goes, a function that brings the graph's shared variables `up_to_date`.
    """

    problem: Problem
    theta: Tensor
    logp: Tensor
    function: Any
    up_to_date: Callable[[Any], None] | None = None

    @classmethod
    def of(cls, problem: Problem) -> "Graph":
        """From the PyMC model, with each free variable written in terms of θ."""
        table, theta = problem.table, pt.tensor("theta", shape=(problem.table.n_parameters,))
        model, free = constrained_model(without_units(problem))
        return cls.compile(problem, theta, log_density_in(theta, table, model, free))

    @classmethod
    def compile(cls, problem: Problem, theta: Tensor, logp: Tensor) -> "Graph":
        gradient = pt.grad(logp, theta, disconnected_inputs="ignore")
        return cls(problem, theta, logp, pm.compile([theta], [logp, gradient], mode=UNCOMPILED))

    def density(self, theta: Array) -> tuple[float, Array]:
        return self._density_for(self.problem, theta)

    def _density_for(self, problem: Problem, theta: Array) -> tuple[float, Array]:
        if self.up_to_date is not None:
            self.up_to_date(problem.objective)
        value, gradient = self.function(theta)
        return float(value), gradient

    @cached_property
    def on_graph(self) -> Problem:
        """The problem with this graph as its `log_density`, so that solvers climb the graph."""
        return replace(self.problem, density=self._density_for)

    def finish(self, found: Search) -> Search:
        """A search on this graph, with its best optimum as `pm.find_MAP` reaches it."""
        if not self.problem.table.n_parameters:
            return found
        with one_blas_thread():
            best = self.climb_to(self.on_graph.assess(found.optima[0].theta))
        counts = (max(found.counts[0], 1) if best.converged else 0, *found.counts[1:])
        return replace(found, optima=(best, *found.optima[1:]), counts=counts)

    def climb_to(self, optimum: Solution) -> Solution:
        """The end of `pm.find_MAP`'s own climb to this screened optimum, or to one as high."""
        usual = next(screening.starts(self.problem, np.random.default_rng(0)))

        def start_at(distance: float) -> Solution:
            return self.on_graph.assess(distance * usual + (1 - distance) * optimum.theta)

        boundary = self.problem.boundary
        if boundary.edges(optimum.theta):
            climb = partial(self._climb_to_edge, on_floor=boundary.on_bound(optimum.theta))
            return climb_as_high(optimum, start_at, climb)
        return climb_as_high(optimum, start_at, self._climb)

    def _climb(self, start: Solution) -> Solution:
        steps = np.diag(self.problem.natural_units(start.theta))
        everything = np.ones(len(steps), dtype=bool)
        return self.on_graph.assess(self._maximise(start.theta, steps, everything, weight=0))

    def _climb_to_edge(self, start: Solution, on_floor: Array) -> Solution:
        theta = start.theta
        for weight in BARRIER_WEIGHTS:
            steps = self._whitened_steps(theta, weight, on_floor)
            theta = self._maximise(theta, steps, on_floor, weight)
        return self.on_graph.assess(theta)

    def _whitened_steps(self, theta: Array, weight: float, is_bounded: Array) -> Array:
        """Steps (q, q) of equal curvature under the barrier. Bounded parameters step alone."""
        problem, units = self.problem, self.problem.natural_units(theta)
        curvature = problem.information(theta, expected=True) / problem.data.n_obs
        curvature += weight * problem.boundary.barrier_curvature(theta)
        others = np.ix_(~is_bounded, ~is_bounded)
        values, vectors = np.linalg.eigh((curvature * np.outer(units, units))[others])
        steps = np.eye(len(theta))
        steps[others] = vectors / np.sqrt(np.abs(values) + RIDGE)
        return units[:, None] * steps

    def _maximise(self, start: Array, steps: Array, is_bounded: Array, weight: float) -> Array:
        """One call to `pm.find_MAP`, over θ = start + steps × step."""
        lower, upper = self.problem.boundary.lower, self.problem.boundary.upper
        least, greatest = np.full(len(start), -np.inf), np.full(len(start), np.inf)
        least[is_bounded] = (lower - start)[is_bounded] / steps.diagonal()[is_bounded]
        greatest[is_bounded] = (upper - start)[is_bounded] / steps.diagonal()[is_bounded]

        def objective(step: Tensor) -> Tensor:
            # L-BFGS-B backs off from a low value but not from NaN. So an improper θ is evaluated
            # at the start instead, and scores lower than that.
            proposed = start + steps @ step
            is_proper = pt.isfinite(self._barrier(held_constant(proposed)))
            is_proper &= pt.all(((proposed > lower) & (proposed < upper)) | is_bounded)
            theta = self.theta.type.filter_variable(pt.switch(is_proper, proposed, start))
            value = graph_replace(self.logp, {self.theta: theta}) / self.problem.data.n_obs
            if weight:
                value += weight * self._barrier(theta)
            return value - pt.switch(is_proper, 0.0, 1.0)

        return self.problem.boundary.clip(start + steps @ best_step(objective, least, greatest))

    def _barrier(self, theta: Tensor) -> Tensor:
        """The sum of log|block − floor| over the covariance blocks; NaN beyond the edge."""
        boundary, values = self.problem.boundary, self.problem.table.values(theta)
        total = pt.zeros(())
        for block in boundary.blocks:
            slack = block_matrix(block, values) - boundary.floor * np.eye(len(block.variables))
            total += 2 * pt.log(pt.diagonal(pt.linalg.cholesky(slack))).sum()
        return total


def log_density_in(
    theta: Tensor, table: ParameterTable, model: Any, free: FreeVariables, **others: Tensor
) -> Tensor:
    """A model's logp, with its `free` variables written in θ and any `others` as given."""
    model, values = untransformed(model), table.values(theta)
    u = free.prior.exchangeable.from_theta(theta, pt)
    in_theta = {name: u[positions] for name, positions in free.direct.items()} | others
    constant = 0.0  # the normalising constants of the correlations, which fits leave out
    for name, positions in free.correlations.items():
        in_theta[name] = theta[positions] / free.prior.correlation_units(values, positions, pt)
        constant += pm.logp(model[name], np.zeros(len(positions))).sum().eval(mode=UNCOMPILED)
    replacements = {}
    for name, expression in in_theta.items():
        variable = model.rvs_to_values[model[name]]
        replacements[variable] = variable.type.filter_variable(expression)
    return graph_replace(model.logp(), replacements) - constant
