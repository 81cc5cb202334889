"""The likelihood along one parameter, with everything else fitted again at each of its values."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.exploratory.quasi_newton import climb, starting_point
from fa_pymc.gaussian.likelihood import log_density
from fa_pymc.optimize import solve as constrained
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.starts import made_proper
from fa_pymc.optimize.ties import with_signs_of
from fa_pymc.rotation.alignment import procrustes
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import (
    Scaling,
    fix_parameter,
    standard_deviations,
    standardized_values,
    unit_of,
)

SCORE = 1e-8  # the scaled score to which each point is climbed
HIGHER = 1e-11  # a smaller gain in the objective is rounding
GROWTH, MOST_STEPS = 1.5, 22  # of the steps outward, which end some 10,000 first steps away
END_PRECISION = 1e-5  # of an interval's end, as a share of the last step
IMPOSSIBLE = 1e6  # the objective where no proper solution has the held value


class Stop(NamedTuple):
    """A point of a path: the cells in the user's terms and units, and the objective there."""

    values: Array
    objective: float


@dataclass(eq=False)
class Path(ABC):
    """The optima with one cell held, each climbed from the nearest one known."""

    origin: Stop
    cell: int
    first_step: float  # about one standard error, if all else were known
    lowest: float  # the floor for a variance, and otherwise −∞
    known: dict[float, Stop] = field(default_factory=dict)

    @property
    def start(self) -> float:
        return float(self.origin.values[self.cell])

    def at(self, value: float) -> Stop:
        if value not in self.known:
            possible = {at: stop for at, stop in self.known.items() if stop.objective < IMPOSSIBLE}
            possible[self.start] = self.origin
            near = possible[min(possible, key=lambda other: abs(other - value))].values.copy()
            near[self.cell] = value
            with one_blas_thread():
                self.known[value] = self._climb(near)
        return self.known[value]

    def along(self, values: Array) -> list[Stop]:
        for value in sorted(values, key=lambda value: abs(value - self.start)):
            self.at(value)
        return [self.at(value) for value in values]

    def excess(self, value: float) -> float:
        """The rise in the objective: the likelihood-ratio statistic over n."""
        return self.at(value).objective - self.origin.objective

    def reach(self, allowed: float) -> tuple[float, float]:
        """The lowest and highest values connected to the origin with at most this excess."""
        return self._end(allowed, -self.first_step), self._end(allowed, self.first_step)

    def _end(self, allowed: float, step: float) -> float:
        from scipy.optimize import brentq

        inner = self.start
        for _ in range(MOST_STEPS):
            outer = max(inner + step, self.lowest)
            if self.excess(outer) > allowed:
                precision = END_PRECISION * abs(step)
                end = brentq(lambda at: self.excess(at) - allowed, inner, outer, xtol=precision)
                return float(end)
            if outer == self.lowest:
                return outer
            inner, step = outer, GROWTH * step
        return float(np.copysign(np.inf, step))

    @abstractmethod
    def _climb(self, near: Array) -> Stop:
        """The optimum with the held cell as in `near`.

        Far from the estimate another branch can be higher, so a fresh start competes with `near`.
        """


@dataclass(eq=False, kw_only=True)
class UniquenessPath(Path):
    """In an exploratory model, whose cells are `Point.ravel()` and then the factors' variances."""

    problem: Problem
    variable: int

    @classmethod
    def through(cls, problem: Problem, values: Array, variable: int) -> "UniquenessPath":
        """From the maximum nearest to `values`, which may be those of a MAP."""
        data, density = problem.data, partial(log_density, problem)
        top = climb(problem, density, _point_of(problem, values), SCORE)
        residual_variance = data.variance[variable] / top.point.precisions()[variable]
        return cls(
            origin=Stop(_values_of(problem, top.point), top.objective),
            cell=top.point.loadings.size + variable,
            first_step=np.sqrt(2 / data.n_obs) * residual_variance,
            lowest=problem.floor * data.variance[variable],
            problem=problem,
            variable=variable,
        )

    def _climb(self, near: Array) -> Stop:
        problem, start = self.problem, _point_of(self.problem, near)

        def density(point: Point) -> tuple[float, Point]:
            # L-BFGS-B never moves a coordinate whose gradient is always zero.
            total, gradient = log_density(problem, point)
            gradient.uniquenesses[self.variable] = 0
            return total, gradient

        warm = climb(problem, density, start, SCORE)
        fresh = climb(problem, density, starting_point(problem, start.uniquenesses), SCORE)
        if fresh.objective > warm.objective - HIGHER:
            return Stop(_values_of(problem, warm.point), warm.objective)
        rotated = fresh.point.loadings @ procrustes(fresh.point.loadings, start.loadings)
        return Stop(_values_of(problem, fresh.point._replace(loadings=rotated)), fresh.objective)


@dataclass(eq=False, kw_only=True)
class ParameterPath(Path):
    """In a constrained model. Each point is the fit of the model with that parameter fixed."""

    problem: Problem

    @classmethod
    def through(cls, problem: Problem, values: Array, cell: int) -> "ParameterPath":
        """From the maximum nearest to `values`, which may be those of a MAP."""
        stated = problem.scaling.stated
        origin = _best_climb(problem, values, [problem.scaling.theta_of(values)])
        unit = unit_of(stated.cells, standard_deviations(stated, origin.values))[cell]
        lowest = -np.inf
        if stated.cells.is_variance[cell]:
            lowest = problem.floor * unit_of(stated.cells, problem.scaling.units)[cell]
        return cls(
            origin=origin,
            cell=cell,
            first_step=unit / np.sqrt(problem.data.n_obs),
            lowest=min(lowest, origin.values[cell]),
            problem=problem,
        )

    def _climb(self, near: Array) -> Stop:
        stated, data = self.problem.scaling.stated, self.problem.data
        held = fix_parameter(stated, self.cell, near[self.cell])
        near = np.where(held.is_free, near, held.offset)
        scaling = Scaling.standardize(held, data.center, data.scale)
        scaling = scaling.with_free_markers(standardized_values(stated, self.origin.values))
        problem, starts = replace(self.problem, scaling=scaling), []
        with suppress(ValueError):  # raised if the fixed values leave no proper solution
            starts.append(made_proper(problem.boundary, _on_or_above_floor(problem, near)))
        with suppress(ValueError):
            starts.append(next(constrained.starts(problem, np.random.default_rng(0))))
        return _best_climb(problem, near, starts) if starts else Stop(near, IMPOSSIBLE)


def _on_or_above_floor(problem: Problem, values: Array) -> Array:
    return np.maximum(problem.scaling.theta_of(values), problem.boundary.lower)


def _best_climb(problem: Problem, near: Array, starts: list[Array]) -> Stop:
    """The first start's end, unless another's is higher; with the open signs of `near`."""
    best, *others = (constrained.climb(problem, start, SCORE) for start in starts)
    for end in others:
        if end.objective < best.objective - HIGHER:
            best = end
    stated, values = problem.scaling.stated, problem.scaling.stated_values(best.theta)
    signed = with_signs_of(stated, near, values)
    is_allowed = np.allclose(stated.values(stated.nearest_theta(signed)), signed, rtol=1e-9, atol=0)
    return Stop(signed if is_allowed else values, best.objective)


def _point_of(problem: Problem, values: Array) -> Point:
    p, k = problem.data.n_variables, problem.n_factors
    layout = Point(np.empty((p, k)), np.empty(p), np.empty(p))
    point = layout.unravel(values[: p * (k + 2)])
    point = point.standardize(problem.data.center, problem.data.scale)
    return point._replace(uniquenesses=np.maximum(point.uniquenesses, problem.floor))


def _values_of(problem: Problem, point: Point) -> Array:
    in_units = point.rescaled(problem.data.scale, problem.data.center)
    return np.append(in_units.ravel(), np.ones(problem.n_factors))
