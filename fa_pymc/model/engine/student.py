"""The PyMC engine for the t family: `pm.find_MAP` on `FactorStudentT`, over θ and log ν at once."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.families.student.problem import StudentProblem
from fa_pymc.families.student.tails import LEAST_NU, MOST_NU
from fa_pymc.graph.mahalanobis import held_constant
from fa_pymc.graph.precision import double_precision
from fa_pymc.model.build.constrained import constrained_model
from fa_pymc.model.engine.constrained import log_density_in
from fa_pymc.model.engine.optimiser import MOST_RESTARTS, UNCOMPILED, best_step, without_units
from fa_pymc.optimize.problem import ConstrainedSolution

START_NU = 8.0


@dataclass(frozen=True, eq=False)
class Graph:
    """`logp` is the log density on the standardised scale, in the `vector` of θ and then log ν."""

    problem: StudentProblem
    vector: Tensor
    logp: Tensor

    @classmethod
    @double_precision()
    def of(cls, problem: StudentProblem) -> "Graph":
        vector, data = pt.tensor("vector", shape=(problem.table.n_parameters + 1,)), problem.data
        rows = [(own - data.center) / data.scale for own in problem.rows]
        model, free = constrained_model(
            replace(problem, data=without_units(data)), rows, is_student=True
        )
        logp = log_density_in(vector[:-1], problem.table, model, free, nu=pt.exp(vector[-1]))
        return cls(problem, vector, logp)

    def density(self, vector: Array) -> tuple[float, Array]:
        value, gradient = self._function(vector)
        return float(value), gradient

    @double_precision()
    def climb(self, theta: Array) -> ConstrainedSolution:
        """The analytic score judges only whether the end has converged."""
        vector = np.append(theta, np.log(START_NU))
        for _ in range(MOST_RESTARTS):
            vector = self._maximise(vector)
            if (end := self.problem.assess(vector[:-1])).converged:
                break
        return end

    @cached_property
    def _function(self) -> Any:
        gradient = pt.grad(self.logp, self.vector)
        return pm.compile([self.vector], [self.logp, gradient], mode=UNCOMPILED)

    def _maximise(self, start: Array) -> Array:
        """In steps of θ's natural units, and of 1/ν, in which ℓ stays curved as ν grows."""
        problem = self.problem
        origin = np.append(start[:-1], np.exp(-start[-1]))
        units = np.append(
            problem.natural_units(start[:-1]), origin[-1] + 1 / problem.data.n_variables
        )
        lower = np.append(problem.boundary.lower, 1 / MOST_NU)
        upper = np.append(np.broadcast_to(problem.boundary.upper, len(start) - 1), 1 / LEAST_NU)

        def objective(step: Tensor) -> Tensor:
            def at(moved: Tensor) -> Tensor:
                vector = pt.concatenate([moved[:-1], -pt.log(moved[-1:])])
                vector = self.vector.type.filter_variable(vector)
                return graph_replace(self.logp, {self.vector: vector}) / problem.data.n_obs

            proposed = origin + units * step
            if not problem.boundary.blocks:
                return at(proposed)
            # L-BFGS-B backs off from a low value but not from NaN. So an improper θ is evaluated
            # at the start instead, and scores lower than that.
            is_proper = pt.isfinite(at(held_constant(proposed)))
            return at(pt.switch(is_proper, proposed, origin)) - pt.switch(is_proper, 0.0, 1.0)

        step = best_step(objective, (lower - origin) / units, (upper - origin) / units)
        end = np.clip(origin + units * step, lower, upper)
        return np.append(end[:-1], -np.log(end[-1]))
