"""Profile likelihoods: along one parameter, and over a variable's uniqueness and variance."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.exploratory import newton
from fa_pymc.exploratory.preconditioned import starting_point
from fa_pymc.exploratory.subspace import FULL_EIGENPROBLEM
from fa_pymc.gaussian.objective import GaussianLikelihood
from fa_pymc.optimize import quasi_newton
from fa_pymc.optimize import solve as constrained
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.solve import with_positive_definite_blocks
from fa_pymc.rotation.orientation import procrustes
from fa_pymc.spec.matrices import Reduction
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import (
    Scaling,
    fix_parameter,
    standard_deviations,
    standardized_values,
    unit_of,
)
from fa_pymc.spec.signs import OpenSigns
from fa_pymc.spec.syntax import COVARIANCE, LOADING
from fa_pymc.spec.table import ParameterTable

SCORE = 1e-8  # the scaled score to which each point is climbed
HIGHER = 1e-11  # a smaller gain in the objective is rounding
GROWTH, MOST_STEPS = 1.5, 22  # of the steps outward, which end some 10,000 first steps away
END_PRECISION = 1e-5  # of an interval's end, as a share of the last step
IMPOSSIBLE = 1e6  # the objective where no proper solution has the held value
WITHOUT_END = 3.0  # standardised units that stand for an end which a path does not have

type Climb = Callable[[Problem, Array, float], Solution]  # a family's
type Smooth = Callable[[Array], tuple[float, Array]]  # a function's value and gradient

HELD = 1e-5  # in standard errors: how near a function must come to the value that it is held at
LEVEL_STEPS = 3  # standard errors from the origin, at which a path is tested for a ridge
SETTLED, MOST_ITERATIONS = 1e-9, 300  # the change in ℓ at which SLSQP stops, and its budget

STIFFNESS = 0.5  # per squared step of the grid, times its size: enough to get close to a target
SHORTFALL = 1e-3  # about the log-likelihood that a climb may leave unclimbed, in each parameter


class Stop(NamedTuple):
    """A point of a path: the cells in the user's terms and units, and the objective there."""

    values: Array
    objective: float


@dataclass(eq=False)
class Path(ABC):
    """The fits of a model with one cell held, each climbed from the nearest one known."""

    rounding: ClassVar[float] = 1e-10  # the rise in the objective that an exact ridge may show

    origin: Stop
    cell: int
    unit: float  # one standardised unit of the cell
    first_step: float  # about one standard error, if all else were known
    lowest: float  # the cell's bounds, which may be infinite
    highest: float
    known: dict[float, Stop] = field(default_factory=dict, kw_only=True)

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
                self.known[value] = self._fit_near(near)
        return self.known[value]

    def along(self, values: Array) -> list[Stop]:
        for value in sorted(values, key=lambda value: abs(value - self.start)):
            self.at(value)
        return [self.at(value) for value in values]

    def excess(self, value: float) -> float:
        """The rise in the objective: the likelihood-ratio statistic, which a table has over n."""
        return self.at(value).objective - self.origin.objective

    def reach(self, allowed: float) -> tuple[float, float]:
        """The lowest and highest values connected to the origin with at most this excess."""
        return self._end(allowed, -self.first_step), self._end(allowed, self.first_step)

    def finite(self, ends: tuple[float, float]) -> Array:
        """`ends`, with an infinite one brought to a few units from the origin."""
        far = self.start + WITHOUT_END * max(self.unit, self.first_step) * np.array([-1, 1])
        return np.where(np.isinf(ends), far.clip(self.lowest, self.highest), ends)

    def _end(self, allowed: float, step: float) -> float:
        from scipy.optimize import brentq

        inner = self.start
        for _ in range(MOST_STEPS):
            outer = min(max(inner + step, self.lowest), self.highest)
            if self.excess(outer) > allowed:
                precision = END_PRECISION * min(abs(step), self.unit)
                end = brentq(lambda at: self.excess(at) - allowed, inner, outer, xtol=precision)
                return float(end)
            if outer == self.lowest:
                return outer
            inner, step = outer, GROWTH * step
        return float(np.copysign(np.inf, step))

    @abstractmethod
    def _fit_near(self, near: Array) -> Stop:
        """The optimum with the held cell as in `near`."""


@dataclass(eq=False)
class CellPath(Path):
    """Along a cell of a table, which is fixed in the table and left to the family's own climb."""

    problem: Problem
    climb: Climb

    @staticmethod
    def can_hold(table: ParameterTable, cell: int) -> bool:
        """Effects coding rescales every cell but the residuals' and the family's, once fitted."""
        is_residual = (
            table.cells.row[cell] < table.n_variables and table.cells.op[cell] == COVARIANCE
        )
        return not table.codings or is_residual or not table.cells.is_structural[cell]

    @classmethod
    def through(cls, problem: Problem, climb: Climb, values: Array, cell: int) -> "CellPath":
        """The path from the maximum nearest to `values`, which may be those of a MAP."""
        scaling, stated = problem.scaling, problem.scaling.stated
        origin = _best_climb(problem, climb, values, [scaling.theta_of(values)])
        unit = unit_of(stated.cells, standard_deviations(stated, origin.values))[cell]
        step, lowest, highest = unit, -np.inf, np.inf
        if stated.cells.is_variance[cell]:
            lowest = problem.floor * unit_of(stated.cells, scaling.units)[cell]
        if not stated.cells.is_structural[cell]:  # such as ν, whose bounds are the family's
            at_bounds = np.tile(scaling.theta_of(origin.values), (2, 1))
            at_bounds[:, problem.table.index[cell]] = problem.objective.bounds
            lowest, highest = sorted(scaling.stated_values(at_bounds)[:, cell])
            step = abs(origin.values[cell])
        first_step, lowest = step / np.sqrt(problem.data.n_obs), min(lowest, origin.values[cell])
        return cls(origin, cell, unit, first_step, lowest, highest, problem, climb)

    def _fit_near(self, near: Array) -> Stop:
        """The optimum with the held cell as in `near`, and any free rotation as near as may be."""
        stated, data = self.problem.scaling.stated, self.problem.data
        is_plain = self.problem.can_rotate and type(self.problem.objective) is GaussianLikelihood
        is_quick = is_plain and data.is_complete and data.n_variables <= FULL_EIGENPROBLEM
        if is_quick and self.problem.priors is None and stated.cells.is_variance[self.cell]:
            stop = self._fit_uniquenesses(near)
        else:
            stop = self._fit_table(near)
        if self.problem.can_rotate:
            own, target = (stated.arrange(at).loadings[0] for at in (stop.values, near))
            rotation = procrustes(own / data.scale[:, None], target / data.scale[:, None])
            stop.values[stated.cells.op == LOADING] = (own @ rotation).ravel()
        return stop

    def _fit_uniquenesses(self, near: Array) -> Stop:
        """With the loadings profiled out, so that they are always on the highest branch."""
        scaling, variable = self.problem.scaling, self.problem.table.cells.row[self.cell]
        start = self.problem.point_at(scaling.theta_of(near)).uniquenesses
        (end,) = newton.minimize(self.problem, start[None], fixed=variable)
        return Stop(scaling.stated_values(end.theta), end.objective)

    def _fit_table(self, near: Array) -> Stop:
        """Far from the estimate another branch can be higher, so a fresh start competes."""
        stated, data = self.problem.scaling.stated, self.problem.data
        held = fix_parameter(stated, self.cell, near[self.cell])
        near = np.where(held.is_free, near, held.offset)
        scaling = Scaling.standardize(held, data.center, data.scale)
        scaling = scaling.with_free_markers(standardized_values(stated, self.origin.values))
        problem, starts = replace(self.problem, scaling=scaling, can_rotate=False), []
        with suppress(ValueError):  # raised if the fixed values leave no proper solution
            theta = problem.boundary.clip(scaling.theta_of(near))
            starts.append(with_positive_definite_blocks(problem.boundary, theta))
        with suppress(ValueError):
            starts.append(self._fresh_start(problem, near))
        if not starts:
            return Stop(near, IMPOSSIBLE)
        return _best_climb(problem, self.climb, near, starts)

    def _fresh_start(self, held: Problem, near: Array) -> Array:
        """The usual first start; if the loadings are all free, the best for these uniquenesses."""
        if not self.problem.can_rotate:
            return next(constrained.starts(held, np.random.default_rng(0)))
        scaling = self.problem.scaling
        theta = scaling.theta_of(near)
        point = starting_point(self.problem, self.problem.point_at(theta).uniquenesses)
        theta[: point.loadings.size] = point.loadings.ravel()
        return held.boundary.clip(held.scaling.theta_of(scaling.stated_values(theta)))


@dataclass(eq=False)
class FunctionPath(Path):
    """Along any smooth `function` of x. A stop's values are x, and then the function's.

    The `loss` is −ℓ, and a stop's objective is twice its rise above the `least`. `spread` has each
    coordinate's standard error if the others are known, and `lower` has their bounds.
    """

    rounding: ClassVar[float] = 1e-5

    loss: Smooth
    least: float
    function: Smooth
    spread: Array
    lower: Array

    @classmethod
    def through(
        cls, loss: Smooth, function: Smooth, x: Array, spread: Array, lower: Any = -np.inf
    ) -> "FunctionPath":
        """The path from the minimum x."""
        value, slope = function(x)
        origin, step = Stop(np.append(x, value), 0.0), float(np.linalg.norm(slope * spread))
        if not step > 0:
            raise ValueError("That term does not change with the free parameters.")
        bounds = np.broadcast_to(lower, x.shape)
        unit = max(abs(value), step)
        least = loss(x)[0]
        return cls(origin, -1, unit, step, -np.inf, np.inf, loss, least, function, spread, bounds)

    @property
    def is_level(self) -> bool:
        """Whether the origin lies on a ridge that moves the function."""
        beside = self.start + LEVEL_STEPS * self.first_step * np.array([-1, 1])
        inside = beside[(self.lowest < beside) & (beside < self.highest)]
        return any(abs(self.excess(at)) < self.rounding for at in inside)

    def _fit_near(self, near: Array) -> Stop:
        """From the origin's side: beyond, a transformed variance may be stuck at its bound."""
        from scipy.optimize import Bounds, minimize

        target = near[-1]
        inner = [
            stop.values
            for at, stop in self.known.items()
            if (at - self.start) * (target - at) > 0 and stop.objective < IMPOSSIBLE
        ]
        start = min([self.origin.values, *inner], key=lambda values: abs(values[-1] - target))[:-1]

        def excess(step: Array) -> tuple[float, Array]:
            with suppress(np.linalg.LinAlgError):
                value, gradient = self.loss(start + self.spread * step)
                if np.isfinite(value) and np.isfinite(gradient).all():
                    return value - self.least, gradient * self.spread
            return IMPOSSIBLE, np.zeros_like(step)

        def gap(step: Array) -> float:
            return (self.function(start + self.spread * step)[0] - target) / self.first_step

        def slope(step: Array) -> Array:
            return self.function(start + self.spread * step)[1] * self.spread / self.first_step

        with np.errstate(all="ignore"):
            end = minimize(
                excess,
                np.zeros_like(start),
                jac=True,
                method="SLSQP",
                bounds=Bounds((self.lower - start) / self.spread),
                constraints={"type": "eq", "fun": gap, "jac": slope},
                options={"ftol": SETTLED, "maxiter": MOST_ITERATIONS},
            )
        if not (abs(gap(end.x)) < HELD and end.fun < IMPOSSIBLE):
            return Stop(near, IMPOSSIBLE)
        values = np.append(start + self.spread * end.x, target)
        return Stop(values, 2 * end.fun)


def _best_climb(problem: Problem, climb: Climb, near: Array, starts: list[Array]) -> Stop:
    """The first start's end, unless another's is higher; with the open signs of `near`."""
    best, *others = (climb(problem, start, SCORE) for start in starts)
    for end in others:
        if end.objective < best.objective - HIGHER:
            best = end
    stated, values = problem.scaling.stated, problem.scaling.stated_values(best.theta)
    signed = OpenSigns.of(stated).align(stated.nearest_theta(values), near)
    return Stop(stated.values(signed), best.objective)


class Surface(NamedTuple):
    """On the standardised scale, each (uniquenesses, variances)."""

    uniqueness: Array
    communality: Array
    log_likelihood: Array


def _penalised_density(
    variable: int, group: int, target: Array, stiffness: Array, problem: Problem, theta: Array
) -> tuple[float, Array]:
    """ℓ less the penalty on the distance of ψ and v from their `target`, and its gradient."""
    value, gradient = problem.value_and_gradient(theta)
    table, k = problem.table, problem.n_factors
    reduction = Reduction.of(table.matrices(theta).take(group), table.correlated)
    # Columns after the first k are no part of the communality.
    row, psi = reduction.point.loadings[variable, :k], reduction.matrices.uniquenesses[variable]
    gaps = np.array([psi, psi + row @ row]) - target
    in_psi, in_variance = stiffness * gaps
    in_point = Point(*map(np.zeros_like, reduction.point))
    in_point.loadings[variable, :k] = 2 * in_variance * row
    in_point.uniquenesses[variable] = in_psi + in_variance
    in_group = reduction.pullback(in_point)
    unaffected = type(in_group)(*map(np.zeros_like, in_group))
    by_group = [in_group if g == group else unaffected for g in range(len(table.groups))]
    return value - stiffness @ gaps**2 / 2, gradient - table.pullback(by_group)


def likelihood_surface(
    problem: Problem,
    optimum: Array,
    variable: int,
    group: int,
    uniquenesses: Array,
    variances: Array,
) -> Surface:
    """The likelihood over one variable's uniqueness ψ and variance v, maximised over all the rest.

    A maximum of ℓ − ½ Σ stiffness × ((ψ, v) − target)² is also the maximum of ℓ among all points
    with its own ψ and v. So each penalised climb gives one exact point of the surface, near one
    pair of these increasing, evenly spaced values. The climbs go outward from θ at the `optimum`,
    each from the end of its neighbour.
    """
    shape = len(uniquenesses), len(variances)
    steps = np.array([np.diff(uniquenesses).mean(), np.diff(variances).mean()])
    stiffness = STIFFNESS * np.prod(shape) / steps**2
    tolerance = np.sqrt(2 * SHORTFALL / problem.data.n_obs) / 10
    psi, communality, _ = _describe(problem, optimum, variable, group)
    row, column = (
        np.abs(uniquenesses - psi).argmin(),
        np.abs(variances - psi - communality).argmin(),
    )
    outward = sorted(np.ndindex(shape), key=lambda at: abs(at[0] - row) + abs(at[1] - column))
    found, ends = np.empty((3, *shape)), {(row, column): optimum}
    with one_blas_thread(), progress.task("Profiling", "points", len(outward)) as task:
        for i, j in outward:
            inner = (i - np.sign(i - row), j) if j == column else (i, j - np.sign(j - column))
            target = np.array([uniquenesses[i], variances[j]])
            density = partial(_penalised_density, variable, group, target, stiffness)
            penalised = replace(problem, density=density)
            ends[i, j] = quasi_newton.climb(penalised, ends[inner], tolerance).theta
            found[:, i, j] = _describe(problem, ends[i, j], variable, group)
            task.advance()
    return Surface(*found)


def _describe(
    problem: Problem, theta: Array, variable: int, group: int
) -> tuple[float, float, float]:
    """The variable's uniqueness and communality, and ℓ."""
    matrices = problem.table.matrices(theta).take(group)
    communality = matrices.communalities()[variable]
    return matrices.uniquenesses[variable], communality, problem.value_and_gradient(theta)[0]
