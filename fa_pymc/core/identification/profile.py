"""The likelihood along one uniqueness, with everything else re-fitted."""

from dataclasses import dataclass, field

import numpy as np
from threadpoolctl import threadpool_limits

from fa_pymc.core.gaussian.likelihood import log_density
from fa_pymc.core.problem import Problem, Solution
from fa_pymc.core.rotation.alignment import procrustes
from fa_pymc.core.solvers.quasi_newton import climb, starting_point
from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point


@dataclass(eq=False)
class Path:
    """Constrained optima with ψ[variable] held, each started from the nearest one known."""

    problem: Problem
    origin: Solution
    variable: int
    known: dict[float, Solution] = field(default_factory=dict)

    @property
    def start(self) -> float:
        return float(self.origin.point.uniquenesses[self.variable])

    def at(self, value: float) -> Solution:
        if value in self.known:
            return self.known[value]
        held = np.arange(self.problem.data.n_variables) == self.variable

        def density(point: Point) -> tuple[float, Point]:
            # L-BFGS-B never moves a coordinate whose gradient is always zero.
            total, gradient = log_density(self.problem, point)
            return total, gradient._replace(uniquenesses=gradient.uniquenesses * ~held)

        known = self.known | {self.start: self.origin}
        near = known[min(known, key=lambda other: abs(other - value))].point
        near = near._replace(uniquenesses=np.where(held, value, near.uniquenesses))
        # Far from the estimate another branch can be higher, so a fresh start competes.
        with threadpool_limits(1):
            starts = near, starting_point(self.problem, near.uniquenesses)
            warm, fresh = (climb(self.problem, density, start, 1e-8) for start in starts)
        if fresh.objective < warm.objective - 1e-11:
            if self.problem.pattern is None:
                turned = fresh.point.loadings @ procrustes(fresh.point.loadings, near.loadings)
                fresh = Solution(
                    fresh.point._replace(loadings=turned), fresh.objective, fresh.stationarity
                )
            warm = fresh
        self.known[value] = warm
        return warm

    def excess(self, value: float) -> float:
        """The rise in the objective: the likelihood-ratio statistic over n."""
        return self.at(value).objective - self.origin.objective

    def reach(self, allowed: float) -> tuple[float, float]:
        """The lowest and highest ψ connected to the origin with at most the `allowed` excess."""
        from scipy.optimize import brentq

        precision = self.origin.point.precisions()[self.variable]
        ends = []
        for sign in (-1, 1):
            inner, step = self.start, np.sqrt(2 / self.problem.data.n_obs) / precision
            while True:
                outer = max(inner + sign * step, self.problem.floor)
                if self.excess(outer) > allowed:
                    outer = brentq(
                        lambda v: self.excess(v) - allowed, inner, outer, xtol=1e-5 * step
                    )
                    break
                if outer == self.problem.floor:
                    break
                inner, step = outer, 1.5 * step
            ends.append(float(outer))
        return ends[0], ends[1]

    def along(self, values: Array) -> list[Solution]:
        for value in sorted(values, key=lambda v: abs(v - self.start)):
            self.at(value)
        return [self.at(value) for value in values]
