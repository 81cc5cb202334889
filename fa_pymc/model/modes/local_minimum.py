"""Minimising any smooth loss until its gradient and Hessian confirm a local minimum.

The work goes in rounds. Each runs L-BFGS-B, takes the Hessian where that stops, and then either
accepts the point, gives up with a reason, or prepares a better-scaled round.

PyMC maps a bounded variable to the whole line, by a log or a logit. A bound is then at infinity,
and the loss levels off toward it whichever way it truly slopes there. So a far coordinate may be
at a true optimum on the bound, stalled on its way back, or running into a pole of the density.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import DIFFERENCE_STEP
from fa_pymc.display import listing

type Loss = Callable[[Array], tuple[float, Array]]

REAL_GAIN = 1e-8  # a loss that falls by less has only been rounded differently
NO_SCALE = 1e-200  # a second derivative below this says nothing of a coordinate's scale
# Curvatures are eigenvalues of the Hessian scaled to a unit diagonal, so 1 is typical.
FLAT = 1e-6  # the error of a Hessian by differences: less is none
LEAST_CURVATURE = 1e-5  # steps are never longer than if the curvature were this
NEWTON_CURVATURE = 1e-4  # a Newton step is taken only along axes at least this curved
CLEARLY_CURVED = 1e-3
MOST_ROUNDS = 20
FIRST_ROUND = 100  # iterations; each later round has three times as many
EARLY_ROUNDS = 2  # these may end far from anywhere, so they get a stricter test and a retry
# Newton's decrement: above the first, a point is not yet worth examining. It must end below the
# second or, after the early rounds, below the third, which rounding allows in any model.
NEARLY_THERE, CONVERGED, CONVERGED_ENOUGH = 1e-3, 1e-10, 1e-6
SADDLE_EXITS = (1, -1, 0.1, -0.1, 0.01, -0.01)  # in unit steps down the most negative curvature
SAME_PLACE = 0.1  # in spreads
MOVES = 1e-3  # a coordinate takes part in a unit direction if its entry is larger
SAME_LOSS = 1e-6  # losses that differ by less are equal
CLEARLY_WORSE = 1e-3
# Distances from zero on the transformed scale, where a variable is about exp(−distance) from its
# bound.
FAR, NEAR_BOUND, AT_BOUND = 3, 6, 12
RETURN_TO = (15, 10, 6, 3, 0)  # where a stalled coordinate is tried
# A density like s^(−a) at s = 0 falls by the steady a per unit of log s, with no curvature.
POLE_SLOPE, POLE_CURVATURE = 0.01, 0.1  # the least a, and the most curvature per unit of a


@dataclass(frozen=True, eq=False)
class Quadratic:
    """The loss about a point, in coordinates divided by `spread` and along its principal `axes`.

    A coordinate's spread is its standard deviation if the loss is minus a log density and the
    other coordinates are held.
    """

    spread: Array
    axes: Array
    curvatures: Array  # rising
    slopes: Array

    @classmethod
    def of(cls, gradient: Array, hessian: Array) -> "Quadratic":
        diagonal = np.abs(hessian.diagonal())
        spread = np.where(diagonal > NO_SCALE, diagonal, 1.0) ** -0.5
        curvatures, axes = np.linalg.eigh(hessian * np.outer(spread, spread))
        return cls(spread, axes, curvatures, slopes=(gradient * spread) @ axes)

    @cached_property
    def unit_steps(self) -> Array:
        """A step along each axis (columns), all of which bend the loss equally."""
        return self.spread[:, None] * self.axes / np.sqrt(self._floored)

    @property
    def is_flat(self) -> Array:
        """True for each flat axis. Beside a bent ridge, its curvature is as large as the slope."""
        beside = np.linalg.norm(self.slopes[np.abs(self.curvatures) > CLEARLY_CURVED])
        return np.abs(self.curvatures) < FLAT + beside

    @property
    def is_saddle(self) -> bool:
        return bool(self.curvatures[0] < 0 and not self.is_flat[0])

    @property
    def decrement(self) -> float:
        """Newton's decrement, squared: twice the gain that a Newton step promises."""
        return float(np.sum(self.slopes**2 / self._floored))

    @property
    def newton_step(self) -> Array:
        lengths = self.slopes / np.sqrt(self._floored)
        return -self.unit_steps @ np.where(self.curvatures > NEWTON_CURVATURE, lengths, 0)

    @property
    def _floored(self) -> Array:
        return np.maximum(np.abs(self.curvatures), LEAST_CURVATURE)


def _is_finite(value: float, array: Array) -> bool:
    return bool(np.isfinite(value) and np.isfinite(array).all())


def _lowest_below(loss: Loss, value: float, candidates: list[Array]) -> Array | None:
    """The candidate with the lowest loss, if that is really below `value`."""
    lowest, best = value - REAL_GAIN, None
    for candidate in candidates:
        if (found := loss(candidate)[0]) < lowest:
            lowest, best = found, candidate
    return best


def _minimize(loss: Loss, x: Array, steps: Array | None, iterations: int) -> tuple[Array, int]:
    """L-BFGS-B from x, in multiples of the columns of `steps`; and the iterations that it took."""
    at_start = loss(x)[0]
    higher_than_start = at_start + abs(at_start) + 1

    def moved(step: Array) -> Array:
        return x + (step if steps is None else steps @ step)

    def loss_after(step: Array) -> tuple[float, Array]:
        value, gradient = loss(moved(step))
        if not _is_finite(
            value, gradient
        ):  # L-BFGS-B backs off from a high value, but not from NaN
            return higher_than_start, np.zeros_like(x)
        return value, gradient if steps is None else gradient @ steps

    options = {"maxiter": iterations, "ftol": 0, "gtol": 1e-8, "maxcor": 20, "maxls": 50}
    options["maxfun"] = 3 * iterations  # toward a pole, every line search takes all its steps
    result = minimize(loss_after, np.zeros_like(x), jac=True, method="L-BFGS-B", options=options)
    return moved(result.x), result.nit


def hessian_by_differences(loss: Loss, x: Array, spread: Array | None) -> Array:
    """Central differences of the gradient, so that nothing more is compiled.

    Steps follow each coordinate's size and, once that is known, a thousandth of its spread.
    """
    lengths = DIFFERENCE_STEP * np.maximum(np.abs(x), 0.1)
    if spread is not None:
        lengths = np.clip(spread / 1000, DIFFERENCE_STEP * lengths, 10 * lengths)
    rows = np.array([loss(x + step)[1] - loss(x - step)[1] for step in np.diag(lengths)])
    rows /= 2 * lengths[:, None]
    return (rows + rows.T) / 2


class NoMinimum(Exception):
    """Its message says why a start led to no minimum, in terms of the density."""


@dataclass(frozen=True, eq=False)
class Minimization:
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
    problem: Minimization, x: Array, max_iterations: int, known: list[Minimum]
) -> Minimum:
    """The minimum reached from `x`, which may be a `known` one. Raises `NoMinimum`."""
    loss, iterations_left = problem.loss, max_iterations
    unit_steps = spread = None
    for round_number in range(MOST_ROUNDS):
        is_early = round_number < EARLY_ROUNDS
        if not _is_finite(*loss(x)):
            raise NoMinimum("the log density or its gradient is not finite")
        if iterations_left <= 0:
            raise NoMinimum("the iteration limit was reached (raise max_iterations)")
        iterations = min(iterations_left, FIRST_ROUND * 3**round_number)
        x, used = _minimize(loss, x, unit_steps, iterations)
        iterations_left -= max(used, 1)
        value, gradient = loss(x)
        for minimum in known:
            if minimum.includes(x, value):
                return minimum

        hessian = hessian_by_differences(loss, x, spread)
        _require_no_pole(problem, x, value, gradient, hessian, is_early)
        inward = _points_off_bounds(x, hessian, problem.is_bounded)
        if (lower := _lowest_below(loss, value, inward)) is not None:
            x, unit_steps = lower, None
            continue

        outward = _direction_to_infinity(loss, x, value, hessian, problem.is_bounded)
        at_infinity = np.abs(outward) > MOVES
        quadratic = Quadratic.of(gradient, _with_bounds_held(hessian, outward, at_infinity))
        unit_steps, spread = quadratic.unit_steps, quadratic.spread
        if quadratic.decrement > NEARLY_THERE:
            continue
        if (lower := _exit_from_saddle(loss, x, value, quadratic)) is not None:
            x = lower
        elif quadratic.decrement < (CONVERGED if is_early else CONVERGED_ENOUGH):
            _require_bounds(problem, at_infinity)
            flat_axes = quadratic.axes[:, quadratic.is_flat]
            return Minimum(x, value, spread, flat_axes, at_bound=at_infinity)
        elif loss(x + quadratic.newton_step)[0] < value + SAME_LOSS:
            # Rounding in the loss stops a line search before the gradient is as small as it can be.
            x = x + quadratic.newton_step
    raise NoMinimum("the gradient never reached zero (the density may be unbounded, or not smooth)")


def _require_no_pole(
    problem: Minimization, x: Array, value: float, gradient: Array, hessian: Array, is_early: bool
) -> None:
    """Raise if the density is unbounded here, unless an early round may only have overshot."""
    can_go_on = _is_finite(value, hessian)
    is_at_pole = _at_pole(x, gradient, hessian, problem.is_bounded)
    if is_at_pole.any() and not (is_early and can_go_on):
        raise NoMinimum(f"the density is unbounded at a bound of {problem.variables(is_at_pole)}")
    if not can_go_on:
        involved = problem.is_bounded & (np.abs(x) > AT_BOUND)
        if not involved.any():
            involved = ~np.isfinite(hessian.diagonal())
        raise NoMinimum(
            f"the gradient is not finite near the last values of {problem.variables(involved)}"
        )


def _require_bounds(problem: Minimization, at_infinity: Array) -> None:
    """Raise if a coordinate has gone to infinity, unless its variable has a bound there."""
    if (runaway := at_infinity & ~problem.is_bounded).any():
        raise NoMinimum(
            f"the density keeps rising as {problem.variables(runaway)} goes to infinity "
            "(it needs a prior)"
        )


def _exit_from_saddle(loss: Loss, x: Array, value: float, quadratic: Quadratic) -> Array | None:
    if not quadratic.is_saddle:
        return None
    downhill = quadratic.unit_steps[:, 0]
    return _lowest_below(loss, value, [x + length * downhill for length in SADDLE_EXITS])


def _at_pole(x: Array, gradient: Array, hessian: Array, is_bounded: Array) -> Array:
    """True for the coordinates along which the loss keeps falling toward a bound."""
    fall = -gradient * np.sign(x)
    is_levelling = hessian.diagonal() > POLE_CURVATURE * fall
    return is_bounded & (np.abs(x) > AT_BOUND) & (fall > POLE_SLOPE) & ~is_levelling


def _points_off_bounds(x: Array, hessian: Array, is_bounded: Array) -> list[Array]:
    """Points to try in case a coordinate has stalled: each has one brought back from its bound."""
    has_stalled = is_bounded & (np.abs(x) > NEAR_BOUND) & _is_level(hessian)
    candidates = []
    for i in np.flatnonzero(has_stalled):
        for distance in RETURN_TO:
            candidates.append(x.copy())
            candidates[-1][i] = np.sign(x[i]) * distance
    return candidates


def _direction_to_infinity(
    loss: Loss, x: Array, value: float, hessian: Array, is_bounded: Array
) -> Array:
    """The unit direction in which x has run out onto a plateau, or zero if it has not.

    Bounded coordinates are the likely ones, so they are asked first.
    """
    for among in (is_bounded, np.abs(x) > FAR):
        curvatures, axes = np.linalg.eigh(hessian[np.ix_(among, among)])
        level_axes, outward = axes[:, np.abs(curvatures) < FLAT], np.zeros_like(x)
        outward[among] = level_axes @ (x[among] @ level_axes)
        if np.linalg.norm(outward) <= FAR:
            continue
        is_level_beyond = loss(x + outward)[0] < value + SAME_LOSS
        if is_level_beyond and loss(x - outward)[0] > value + SAME_LOSS + CLEARLY_WORSE:
            return outward / np.linalg.norm(outward)
    return np.zeros_like(x)


def _with_bounds_held(hessian: Array, outward: Array, is_held: Array) -> Array:
    """The Hessian with curvature added where a bound holds x, since that is no flat direction."""
    return (
        hessian + np.outer(outward, outward) + np.diag(np.where(is_held & _is_level(hessian), 1, 0))
    )


def _is_level(hessian: Array) -> Array:
    return np.abs(hessian.diagonal()) < CLEARLY_CURVED
