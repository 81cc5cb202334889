"""Following a direction that the data do not pin down, and profiling a uniqueness."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import expm
from scipy.special import chdtri

from fa_pymc import display
from fa_pymc.core.gaussian.likelihood import evaluate, log_density
from fa_pymc.core.identification.profile import Path
from fa_pymc.core.problem import Problem
from fa_pymc.core.solvers.quasi_newton import climb
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.moments import Moments
from fa_pymc.spec.point import Point
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.identification.result import Direction
from fa_pymc.workflow.inputs import as_pattern, as_probability, position_of
from fa_pymc.workflow.parameters import Parameters, labelled_point


@dataclass(frozen=True, eq=False, repr=False)
class Walk(display.Printable):
    """Points along a path, and the log-likelihood at each.

    Attributes
    ----------
    coordinate : str
        What `positions` measures: an angle, or one variable's uniqueness in the data's units.
    positions, log_likelihood : array (steps,)
    parameters : tuple of Parameters
    """

    coordinate: str
    positions: Array
    log_likelihood: Array
    parameters: tuple[Parameters, ...]

    def __str__(self) -> str:
        frame = pd.DataFrame(
            {self.coordinate: self.positions, "log_likelihood": self.log_likelihood}
        )
        return display.table(frame, most=12)


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Walk):
    """A `Walk` along one uniqueness, with its likelihood-ratio interval.

    Attributes
    ----------
    estimate : float
    interval : (float, float)
    prob : float
    reaches_floor : bool
        Whether the data fail to rule out a uniqueness of zero.
    """

    estimate: float
    interval: tuple[float, float]
    prob: float
    reaches_floor: bool

    def __str__(self) -> str:
        lower = "the floor" if self.reaches_floor else f"{self.interval[0]:.4g}"
        return display.paragraphs(
            [
                f"In the data's units, the {display.visible(self.coordinate)} is "
                f"{self.estimate:.4g}, with"
                f" a {self.prob:.0%} profile interval from {lower} to {self.interval[1]:.4g}."
            ]
        )


def walk(
    result: Fit | Parameters, direction: Direction, *, steps: int = 25, pattern: Any = None
) -> Walk:
    """Follow one of `identify`'s directions, bending with the orbit or the ridge.

    A rotation is followed for a full turn, an exact ridge from end to end, and a weak one across
    its 95% interval. For `Parameters`, which may have a `pattern`, the log-likelihood is that
    expected of one row drawn from them.
    """
    steps = as_integer(steps, "steps", 2)
    moments, problem, point = _setting(result, pattern)
    if direction.kind == "rotational":
        # The direction is ΛA for a skew A, which generates the orbit.
        turn = np.linalg.lstsq(point.loadings, direction.loadings / problem.data.scale[:, None])[0]
        turn = (turn - turn.T) / np.linalg.norm(turn - turn.T, 2)
        coordinate, positions = "angle", np.linspace(0, 2 * np.pi, steps)
        points = [
            point._replace(loadings=point.loadings @ expm(a * turn) * problem.free)
            for a in positions
        ]
    else:
        if direction.kind == "structural" and not direction.uniquenesses.any():
            raise ValueError("direction moves no uniqueness, so there is no ridge in ψ to follow.")
        moved = np.abs(direction.uniquenesses) / problem.data.variance
        lead = int(moved.argmax()) if moved.any() else moments.names.index(direction.variables[0])
        path = _path(problem, point, lead)
        allowed = 1e-10 if direction.is_exact else chdtri(1, 0.05) / moments.n_obs
        values = np.linspace(*path.reach(allowed), steps + 2)[1:-1]
        coordinate, positions = _uniqueness(moments, lead, values)
        points = [solution.point for solution in path.along(values)]
    found = _walk(moments, coordinate, positions, points)
    per_row = found.log_likelihood / moments.n_obs
    return found if isinstance(result, Fit) else replace(found, log_likelihood=per_row)


def profile(fit: Fit, variable: Any, *, prob: float = 0.95, steps: int = 30) -> Profile:
    """The likelihood of one uniqueness with all else re-fitted, from the floor up."""
    if not isinstance(fit, Fit) or fit.priors is not None:
        raise ValueError("profile needs a maximum-likelihood Fit: call fit without priors.")
    moments, problem, point = _setting(fit, None)
    j, half = position_of(variable, fit.names), as_integer(steps, "steps", 6) // 2
    path = _path(problem, point, j)
    lower, upper = path.reach(chdtri(1, 1 - as_probability(prob)) / fit.n_obs)
    margin = (upper - lower) / 4
    near = np.linspace(max(lower - margin, problem.floor), upper + margin, steps - half - 1)
    values = np.unique([*np.linspace(problem.floor, upper + margin, half), *near, path.start])
    points = [solution.point for solution in path.along(values)]
    found = _walk(moments, *_uniqueness(moments, j, values), points)
    estimate, low, high = np.array([path.start, lower, upper]) * problem.data.variance[j]
    floored = lower <= problem.floor
    return Profile(
        **vars(found), estimate=estimate, interval=(low, high), prob=prob, reaches_floor=floored
    )


def _setting(result: Fit | Parameters, pattern: Any) -> tuple[Moments, Problem, Point]:
    if isinstance(result, Fit):
        moments, problem = result.moments, replace(result.problem, priors=None)
        return moments, problem, result.oriented
    if not isinstance(result, Parameters):
        raise ValueError(f"result must be a Fit or Parameters; got a {type(result).__name__}.")
    matrix = pd.DataFrame(result.covariance, columns=list(result.names))
    moments = Moments.from_covariance(matrix, 1000, mean=result.mean)
    data, k = moments.standardized, result.loadings.shape[1]
    problem = Problem(data, k, pattern=as_pattern(pattern, result.names, k))
    return moments, problem, result.point.standardize(data.center, data.scale)


def _path(problem: Problem, point: Point, variable: int) -> Path:
    # A MAP is not on the likelihood's ridge until it has climbed there.
    return Path(problem, climb(problem, partial(log_density, problem), point, 1e-8), variable)


def _uniqueness(moments: Moments, j: int, values: Array) -> tuple[str, Array]:
    return f"uniqueness of {moments.names[j]}", values * moments.standardized.variance[j]


def _walk(moments: Moments, coordinate: str, positions: Array, points: list[Point]) -> Walk:
    data = moments.standardized
    heights = np.array([evaluate(data.stack, point)[0] for point in points]) + data.log_jacobian
    raw = (point.rescaled(data.scale, data.center) for point in points)
    parameters = tuple(labelled_point(point, moments.names, moments.has_mean) for point in raw)
    return Walk(coordinate, positions, heights, parameters)
