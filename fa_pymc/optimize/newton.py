"""Damped Newton steps in the θ of any table, from one start to a proper maximum.

`exploratory/newton.py` is the fast path for free loadings, which it profiles out.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import FLAT_CURVATURE, STATIONARY
from fa_pymc.optimize.blocks import Matrix, diagonalize, rescaled, submatrix
from fa_pymc.optimize.boundary import Boundary
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.spec.syntax import LOADING
from fa_pymc.spec.table import ParameterTable

FEW_STEPS, MAX_STEPS = 20, 150
# A climb ends once its loadings have grown this many times over: it is on a ridge that leads to
# infinity. A factor's variance or mean may grow as far, if the first group's variance is small.
MOST_GROWTH = 10
# A step keeps the last one's curvature, which is most of its cost, if it will be this short in
# natural units and the slope has just fallen so many times over.
SHORT_STEP, QUICK_FALL = 0.01, 10
MAX_BLOCKED = 3  # steps that the edge cuts short before a barrier takes over
# The barrier's weight per row falls through these. The last is how far ℓ per row may end from
# the edge's maximum; below it, rounding in the eigenvalues would drown the barrier's gradient.
BARRIER_WEIGHTS = np.geomspace(1e-3, 1e-10, 6)
MOST_HALVINGS = 10  # of a step under the barrier
SHARE_OF_WAY = 0.8  # to the edge, at most, in one such step; nearer to it, steps can only creep
HEIGHT_ROUNDING = 1e-13  # in the log density per row


class _Outcome(Enum):
    """Why a climb ended."""

    STATIONARY = auto()  # or no step is any higher
    BLOCKED = auto()  # by the edge where a covariance matrix turns singular
    UNFINISHED = auto()  # it ran out of steps, or off toward infinity


class _Position(NamedTuple):
    theta: Array
    height: float  # per row, as is the gradient
    gradient: Array


@dataclass(frozen=True, eq=False)
class BarrierProblem:
    """The log density per row, plus `weight` times the barrier at the edge."""

    problem: Problem
    weight: float

    def at(self, theta: Array) -> _Position:
        value, gradient = self.problem.log_density(theta)
        n = self.problem.data.n_obs
        if not self.weight:
            return _Position(theta, value / n, gradient / n)
        barrier, of_barrier = self.problem.boundary.barrier(theta)
        return _Position(
            theta, value / n + self.weight * barrier, gradient / n + self.weight * of_barrier
        )

    def curvature(self, theta: Array) -> Matrix:
        curvature = self.problem.curvature(theta) / self.problem.data.n_obs
        if not self.weight:
            return curvature
        return curvature + self.weight * self.problem.boundary.barrier_curvature(theta)

    def moving(self, position: _Position) -> Array:
        """False for the variances that press on a bound."""
        theta, boundary = position.theta, self.problem.boundary
        return np.where(position.gradient > 0, theta < boundary.upper, theta > boundary.lower)

    def slope(self, position: _Position, units: Array) -> float:
        return float(np.abs(position.gradient * units)[self.moving(position)].max(initial=0))


def climb(problem: Problem, start: Array, tolerance: float, is_brief: bool = False) -> Solution:
    """The maximum that a proper `start` leads to, with its scaled score under `tolerance`.

    Variances stop at the floor. If the climb runs into the edge where a covariance matrix turns
    singular, it goes on under a barrier, which is then lowered step by step. A brief climb
    gives up once any of these stages has taken FEW_STEPS.
    """
    limit = MOST_GROWTH * _sizes(problem.table, start)
    n_steps = FEW_STEPS if is_brief else MAX_STEPS
    theta, outcome = _ascend(BarrierProblem(problem, 0.0), start, tolerance, limit, n_steps)
    if outcome != _Outcome.BLOCKED:
        return problem.assess(theta)
    for weight in BARRIER_WEIGHTS:
        theta, outcome = _ascend(
            BarrierProblem(problem, weight), theta, max(weight, tolerance), limit, n_steps
        )
        if outcome == _Outcome.UNFINISHED:  # a lower barrier would only be harder to follow
            return problem.assess(theta)
    if not problem.boundary.edges(theta):
        theta, _ = _ascend(BarrierProblem(problem, 0.0), theta, tolerance, limit)
    return problem.assess(theta)


def _sizes(table: ParameterTable, theta: Array) -> Array:
    """The largest loading and the largest gain of a feedback loop, each taken as at least 1.

    The gain is infinite if I − B is singular.
    """
    gains = np.ones(1)
    if table.has_feedback:
        gains = np.linalg.diagonal(table.matrices(theta).total_effects())
    loadings = theta[table.cells.op[table.first_cells] == LOADING]
    return np.array([np.abs(part).max(initial=1) for part in (loadings, gains)])


def _ascend(
    function: BarrierProblem,
    start: Array,
    tolerance: float,
    limit: Array,
    n_steps: int = MAX_STEPS,
) -> tuple[Array, _Outcome]:
    """The end of the climb, and why it ended. It stops once its `_sizes` are beyond `limit`."""
    boundary, here = function.problem.boundary, function.at(start)
    damping, least_curvature, n_blocked, slope = 0.5, -np.inf, 0, np.inf
    units, moving = function.problem.natural_units(start), function.moving(here)
    for number in range(n_steps):
        before, slope = slope, function.slope(here, units)
        is_closing_in = slope < min(SHORT_STEP * least_curvature, before / QUICK_FALL)
        keeps_curvature = is_closing_in and np.array_equal(moving, function.moving(here))
        if number and not keeps_curvature:
            units, moving = function.problem.natural_units(here.theta), function.moving(here)
            slope = function.slope(here, units)
        if not moving.any() or (slope < tolerance and least_curvature > -FLAT_CURVATURE):
            return here.theta, _Outcome.STATIONARY
        if not keeps_curvature:
            if (_sizes(function.problem.table, here.theta) > limit).any():
                break
            scaled = rescaled(function.curvature(here.theta), units, units)
            owners = function.problem.owners[moving]
            curvatures, axes, _ = diagonalize(submatrix(scaled, moving), owners)
            least_curvature = curvatures[0]
        is_saddle = slope < STATIONARY and least_curvature < -FLAT_CURVATURE - 10 * slope
        if slope < tolerance and not is_saddle:
            return here.theta, _Outcome.STATIONARY

        slopes = (here.gradient * units)[moving] @ axes
        is_blocked = False
        while damping < 1e6:
            # Damping in proportion to the slope also keeps flat directions from running away.
            lengths = slopes / (np.abs(curvatures) + damping * slope + HEIGHT_ROUNDING)
            if is_saddle:
                lengths[0] = np.copysign(0.1 / max(damping, 0.5), slopes[0])
            theta = here.theta.copy()
            theta[moving] += units[moving] * (axes @ lengths)
            theta = boundary.clip(theta)
            if function.weight:
                theta = _short_of_edge(boundary, here.theta, theta)
            if not boundary.contains(theta):
                is_blocked = True
            elif _is_progress(function, here, trial := function.at(theta), units):
                here, damping = trial, max(damping / 5, 0.02)
                break
            damping *= 6
        else:
            return here.theta, _Outcome.BLOCKED if is_blocked else _Outcome.STATIONARY
        if is_saddle:
            least_curvature = -np.inf
        n_blocked = n_blocked + 1 if is_blocked else 0
        if n_blocked >= MAX_BLOCKED and not function.weight:
            return here.theta, _Outcome.BLOCKED
    return here.theta, _Outcome.UNFINISHED


def _short_of_edge(boundary: Boundary, start: Array, end: Array) -> Array:
    """`end`, drawn back toward `start` until it is well short of the edge.

    Newton's step overshoots whenever the barrier has just been lowered. Damping would have to
    outweigh the barrier's great curvature, and would stop every other move too.
    """
    for _ in range(MOST_HALVINGS):
        if boundary.contains(start + (end - start) / SHARE_OF_WAY):
            break
        end = (start + end) / 2
    return end


def _is_progress(function: BarrierProblem, here: _Position, trial: _Position, units: Array) -> bool:
    """Whether the trial is higher; or, where rounding hides the gain, has less slope."""
    gain, rounding = trial.height - here.height, HEIGHT_ROUNDING * max(abs(here.height), 1)
    if abs(gain) < rounding:
        return function.slope(trial, units) < function.slope(here, units)
    return gain > 0
