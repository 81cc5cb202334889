"""Minimising any smooth loss until its gradient and curvature vouch for the point.

The work goes in rounds. Each runs L-BFGS-B, takes the Hessian where that stops, and then either
accepts the point, gives up with a reason, or prepares a better-scaled round.
"""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing
from fa_pymc.model.modes import bounds
from fa_pymc.model.modes.bounds import SAME_LOSS
from fa_pymc.model.modes.steps import (
    Loss,
    Quadratic,
    hessian_by_differences,
    is_finite,
    lowest_below,
    quasi_newton,
)

MOST_ROUNDS = 20
FIRST_ROUND = 100  # iterations; each later round has three times as many
EARLY_ROUNDS = 2  # these may end far from anywhere, so they are held to more and blamed for less
# Newton's decrement: above the first, a point is not yet worth examining. It must end below the
# second or, after the early rounds, below the third, which rounding allows in any model.
NEARLY_THERE, CONVERGED, CONVERGED_ENOUGH = 1e-3, 1e-10, 1e-6
SADDLE_EXITS = (1, -1, 0.1, -0.1, 0.01, -0.01)  # in unit steps down the most negative curvature
SAME_PLACE = 0.1  # in spreads
MOVES = 1e-3  # a coordinate takes part in a unit direction if its entry is larger


class NoMinimum(Exception):
    """Its message says why a start led to no minimum, in terms of the density."""


@dataclass(frozen=True, eq=False)
class Landscape:
    """A loss, with each coordinate's variable, and whether its infinities stand for bounds."""

    loss: Loss
    names: Array
    is_bounded: Array

    def variables(self, chosen: Array) -> str:
        return listing(dict.fromkeys(self.names[chosen]))


@dataclass(frozen=True, eq=False)
class Minimum:
    """`flat_axes` (d, m) is an orthonormal basis of the flat directions, in units of `spread`."""

    x: Array
    loss: float
    spread: Array
    flat_axes: Array
    at_bound: Array

    def includes(self, x: Array, loss: float) -> bool:
        """Whether another end point is this one: as high, and as near unless this one is flat."""
        if not abs(loss - self.loss) < SAME_LOSS:
            return False
        is_near = (np.abs(x - self.x) < SAME_PLACE * self.spread) | self.at_bound
        return bool(self.flat_axes.size or is_near.all())


def find_minimum(
    landscape: Landscape, x: Array, max_iterations: int, known: list[Minimum]
) -> Minimum:
    """The minimum reached from `x`, which may be a `known` one. Raises `NoMinimum`."""
    loss, iterations_left = landscape.loss, max_iterations
    unit_steps = spread = None
    for round_number in range(MOST_ROUNDS):
        is_early = round_number < EARLY_ROUNDS
        _require_a_way_on(loss, x, iterations_left)
        iterations = min(iterations_left, FIRST_ROUND * 3**round_number)
        x, used = quasi_newton(loss, x, unit_steps, iterations)
        iterations_left -= max(used, 1)
        value, gradient = loss(x)
        for minimum in known:
            if minimum.includes(x, value):
                return minimum

        hessian = hessian_by_differences(loss, x, spread)
        _require_no_pole(landscape, x, value, gradient, hessian, is_early)
        inward = bounds.returns_from_bounds(x, hessian, landscape.is_bounded)
        if (lower := lowest_below(loss, value, inward)) is not None:
            x, unit_steps = lower, None
            continue

        outward = bounds.way_to_infinity(loss, x, value, hessian, landscape.is_bounded)
        at_infinity = np.abs(outward) > MOVES
        quadratic = Quadratic.of(gradient, bounds.held_in_place(hessian, outward, at_infinity))
        unit_steps, spread = quadratic.unit_steps, quadratic.spread
        if quadratic.decrement > NEARLY_THERE:
            continue
        if (lower := _exit_from_saddle(loss, x, value, quadratic)) is not None:
            x = lower
        elif quadratic.decrement < (CONVERGED if is_early else CONVERGED_ENOUGH):
            _require_bounds(landscape, at_infinity)
            flat_axes = quadratic.axes[:, quadratic.is_flat]
            return Minimum(x, value, spread, flat_axes, at_bound=at_infinity)
        elif loss(x + quadratic.newton_step)[0] < value + SAME_LOSS:
            # Rounding in the loss stops a line search before the gradient is as small as it can be.
            x = x + quadratic.newton_step
    raise NoMinimum("the gradient never vanished (the density may be unbounded, or not smooth)")


def _require_a_way_on(loss: Loss, x: Array, iterations_left: int) -> None:
    if not is_finite(*loss(x)):
        raise NoMinimum("the log density or its gradient is not finite")
    if iterations_left <= 0:
        raise NoMinimum("the iteration budget ran out (raise max_iterations)")


def _require_no_pole(
    landscape: Landscape, x: Array, value: float, gradient: Array, hessian: Array, is_early: bool
) -> None:
    """An early round may merely have overshot toward a bound, so it gets another chance."""
    can_go_on = is_finite(value, hessian)
    at_pole = bounds.at_pole(x, gradient, hessian, landscape.is_bounded)
    if at_pole.any() and not (is_early and can_go_on):
        raise NoMinimum(f"the density is unbounded at a bound of {landscape.variables(at_pole)}")
    if not can_go_on:
        culprits = landscape.is_bounded & (np.abs(x) > bounds.AT_BOUND)
        if not culprits.any():
            culprits = ~np.isfinite(hessian.diagonal())
        raise NoMinimum(
            f"the gradient is not finite beside the {landscape.variables(culprits)} reached"
        )


def _require_bounds(landscape: Landscape, at_infinity: Array) -> None:
    """Infinity is a place only for a coordinate whose variable has a bound there."""
    if (runaway := at_infinity & ~landscape.is_bounded).any():
        raise NoMinimum(
            f"the density only rises as {landscape.variables(runaway)} goes to infinity "
            "(it needs a prior)"
        )


def _exit_from_saddle(loss: Loss, x: Array, value: float, quadratic: Quadratic) -> Array | None:
    if not quadratic.is_saddle:
        return None
    downhill = quadratic.unit_steps[:, 0]
    return lowest_below(loss, value, [x + length * downhill for length in SADDLE_EXITS])
