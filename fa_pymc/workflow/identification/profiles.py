"""`profile` and `walk`: the likelihood along a parameter, or along a direction from `identify`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import nan
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import expm
from scipy.special import chdtri

from fa_pymc import display, progress
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.tolerances import DIFFERENCE_STEP, SAME_ESTIMATE
from fa_pymc.families.choose import family_of
from fa_pymc.families.refusals import Feature, check_design
from fa_pymc.identification.directions import open_cells
from fa_pymc.identification.equivalents import Status, flat_directions, follow_ridge
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.identification.profile import IMPOSSIBLE, SCORE, CellPath, Climb, FunctionPath, Path
from fa_pymc.inference.covariates import covariate_log_likelihoods
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.scales import standard_deviations, unit_of
from fa_pymc.spec.syntax import DEGREES_OF_FREEDOM, LOADING, NU
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.rivals import model_point
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.identification.points import (
    as_parameters,
    cell_in_group,
    cells_of,
    exact_data,
    first_group,
    model_for,
    point_of,
    problem_for,
)
from fa_pymc.workflow.identification.projection import first_open
from fa_pymc.workflow.identification.result import Direction, change_of_cells
from fa_pymc.workflow.inputs import as_probability
from fa_pymc.workflow.parameters import Parameters

NOMINAL_N = 1000  # for `Parameters`, whose weak directions are walked as if at this N
WEAK_LEVEL = 0.05
RIDGE_STEP, RIDGE_STEPS = 0.025, 40  # a ridge that moves no uniqueness may have no end
ZERO_KEPT = 1e-9  # a loading that a rotation leaves smaller than this is still zero

MARGIN = 0.25  # of an interval's width: how far beyond its ends the curve is drawn


@dataclass(frozen=True, eq=False, repr=False)
class Walk(display.Printable):
    """Points along a path, and the log-likelihood at each.

    Attributes
    ----------
    coordinate : str
        What `positions` measures: an angle, a distance, or one parameter in the data's units.
    positions, log_likelihood : array (steps,)
    parameters : tuple of Parameters
        In groups, each is a dict by label; in a model of your own, a dict of its variables.
    """

    coordinate: str
    positions: Array
    log_likelihood: Array
    parameters: tuple[Any, ...]

    def presentation(self) -> list[display.Part]:
        frame = pd.DataFrame(
            {self.coordinate: self.positions, "log_likelihood": self.log_likelihood}
        )
        return [display.Table(f"Along the path, {display.IN_UNITS}", frame, most=12)]


@dataclass(frozen=True, eq=False)
class _Likelihood:
    """A likelihood without priors, and the point on it where paths begin.

    `values` are the point's cells, followed by the family's own.
    """

    model: FactorModel
    problem: Problem
    climb: Climb
    point: ModelPoint
    values: Array
    has_mean: bool
    of_covariates: float  # their own part of the log-likelihood, which is not reported

    @classmethod
    def of_fit(cls, fit: Fit) -> "_Likelihood":
        family = fit.family
        if not family.can_fit(fit.data):
            raise ValueError("This needs the raw data, which a saved fit lacks. Fit again.")
        point = model_point(fit.whole)
        values = np.append(point.values, fit.values[~fit.stated.cells.is_structural])
        objective = family.objective(fit.data, can_rotate=False)  # paths hold a cell fixed
        problem = replace(fit.problem, objective=objective, priors=None)
        of_covariates = float(fit.estimate.covariate_values.sum())
        return cls(
            fit.model, problem, family.climb, point, values, fit.moments.has_mean, of_covariates
        )

    def completed(self, structural: Array) -> Array:
        """These cells of the point's table, with the family's own as they are at the point."""
        return np.append(structural, self.values[len(structural) :])

    def value_of(self, term: Any, group: int, values: Array) -> Array:
        """A term or defined parameter (...,), at these cells (..., cells)."""
        table = self.problem.scaling.stated
        if term in self.model.definitions:
            return self.model.defined(table, values)[..., self.model.definitions.index(term)]
        return values[..., _free_cell(self.model, table, term, group)]

    def paths_along(self, term: Any, group: int = 0, may_be_open: bool = True) -> "_TermPaths":
        """A cell is fixed in the table. What cannot be is held by a constraint on θ."""
        table = self.problem.scaling.stated
        if term not in self.model.definitions:
            cell = _free_cell(self.model, table, term, group)
            if CellPath.can_hold(table, cell):
                is_open = may_be_open and cell < len(self.point.values)
                is_open = is_open and open_cells(self.point, flat_directions(self.point))[cell]
                path = CellPath.through(self.problem, self.climb, self.values, cell)
                along_cell = partial(self.through, _coordinate(table, cell))
                return _TermPaths([path], self.problem.data.n_obs, along_cell, is_open)
            term = table.describe(cell)
        problem, stated_values = self.problem, self.problem.scaling.stated_values
        theta = self.climb(problem, problem.scaling.theta_of(self.values), SCORE).theta
        steps = DIFFERENCE_STEP * np.eye(len(theta))

        def loss(theta: Array) -> tuple[float, Array]:
            if not problem.boundary.contains(theta):
                return np.inf, theta
            value, gradient = problem.value_and_gradient(theta)
            return -value, -gradient

        def function(theta: Array) -> tuple[float, Array]:
            values = stated_values(np.vstack([theta, theta + steps, theta - steps]))
            found = self.value_of(term, group, values)
            return found[0], np.subtract(*found[1:].reshape(2, -1)) / (2 * DIFFERENCE_STEP)

        def through(positions: Array, values: Array) -> Walk:
            return self.through(term, positions, stated_values(values[:, :-1]))

        spread = problem.natural_units(theta) / np.sqrt(problem.data.n_obs)
        held = FunctionPath.through(loss, function, theta, spread, problem.boundary.lower)
        return _TermPaths([held], 1, through, may_be_open and held.is_level)

    def through(self, coordinate: str, positions: Array, values: Array) -> Walk:
        """The walk through these cells (steps, cells)."""
        problem, size = self.problem, len(self.point.values)
        thetas = [problem.scaling.theta_of(self.completed(own)) for own in values]
        heights = np.array([problem.value_and_gradient(theta)[0] for theta in thetas])
        parameters = tuple(as_parameters(self.point, own[:size], self.has_mean) for own in values)
        heights = heights + problem.objective.log_jacobian - self.of_covariates
        return Walk(coordinate, positions, heights, parameters)


@dataclass(frozen=True, eq=False)
class _TermPaths:
    """The paths along one term, through each solution that has a value of its own.

    An objective is `n_obs` times too small for a likelihood-ratio statistic.
    """

    paths: list[Path]
    n_obs: float
    through: Callable[[Array, Array], Walk]  # from the positions, and the stops' values
    is_on_ridge: bool

    def along(self, positions: Array) -> Walk:
        """The walk through those of the positions that some proper solution has."""
        path = self.paths[0]
        positions = positions[[stop.objective < IMPOSSIBLE for stop in path.along(positions)]]
        return self.through(positions, np.array([stop.values for stop in path.along(positions)]))

    def walk(self, steps: int) -> Walk:
        """Across the ridge, or else the 95% interval."""
        path = self.paths[0]
        allowed = path.rounding if self.is_on_ridge else chdtri(1, WEAK_LEVEL) / self.n_obs
        lower, upper = path.finite(path.reach(allowed))
        return self.along(np.linspace(lower, upper, steps + 2)[1:-1])


@progress.shown("Following the direction")
def walk(
    result: Any, direction: Any = None, *, steps: int = 25, model: Any = None, pattern: Any = None
) -> Walk:
    """Follow one of `identify`'s directions, or a parameter, re-estimating all the others.

    A rotation is followed for a full turn, an exact ridge from end to end, and anything else across
    its 95% interval.

    Parameters
    ----------
    result : Fit, Parameters, pm.Model or Mode
        For `Parameters`, which may have a `model` or a `pattern`, the log-likelihood is that
        expected of one observation. For a `pm.Model` or a `Mode`, see `profile`.
    direction : one of `identify(result).directions`, or anything that `profile` takes
        By default, the first direction that is not a rotation.
    """
    steps = as_integer(steps, "steps", 2)
    if isinstance(result, Fit):
        result.family.require(Feature.WALK)
        direction = first_open(identify(result)) if direction is None else direction
        likelihood = _Likelihood.of_fit(result)
        if not isinstance(direction, Direction):
            return _paths_of_fit(result, likelihood, direction).walk(steps)
        return _walk(likelihood, direction, steps)
    if not isinstance(result, Parameters | dict):
        return _paths_of_own(result, direction).walk(steps)
    described = replace(model_for(result, model, pattern), ordinal=False, family="normal")
    direction = first_open(identify(result, described)) if direction is None else direction
    point = point_of(result, described)
    data = exact_data(point, NOMINAL_N)
    has_mean = first_group(result).mean is not None
    family = family_of(data, described)
    objective = family.objective(data, can_rotate=False)
    problem = replace(problem_for(data, described), objective=objective)
    of_covariates = float(covariate_log_likelihoods(data, point.table.covariates).sum())
    likelihood = _Likelihood(
        described, problem, family.climb, point, point.values, has_mean, of_covariates
    )
    if isinstance(direction, Direction):
        found = _walk(likelihood, direction, steps)
    else:
        found = likelihood.paths_along(direction).walk(steps)
    return replace(found, log_likelihood=found.log_likelihood / data.pooled.n_obs)


def _walk(likelihood: _Likelihood, direction: Direction, steps: int) -> Walk:
    point = likelihood.point
    change = change_of_cells(point, direction)
    if direction.kind == "rotational" and (orbit := _orbit(likelihood, direction, steps)):
        return orbit
    if direction.is_exact and direction.kind != "singular" and not direction.uniquenesses.any():
        return _along_ridge(likelihood, change, steps)
    term = point.scaling.stated.describe(_leading_cell(point, direction))
    of_term = likelihood.paths_along(term, may_be_open=False)
    return replace(of_term, is_on_ridge=direction.is_exact).walk(steps)


def _leading_cell(point: ModelPoint, direction: Direction) -> int:
    """The uniqueness that moves most; or, if none moves, the cell that does."""
    stated, change = point.scaling.stated, change_of_cells(point, direction)
    sizes = np.abs(change) / unit_of(stated.cells, standard_deviations(stated, point.values))
    is_uniqueness = stated.cells.is_variance & (stated.cells.row < stated.n_variables)
    if sizes[is_uniqueness].any():
        return int(np.where(is_uniqueness, sizes, 0).argmax())
    if direction.kind == "singular":  # an empty factor can take over any of its variables' ψ
        return int(cells_of(direction.variables[0], stated)[0])
    return int(sizes.argmax())


def _orbit(likelihood: _Likelihood, direction: Direction, steps: int) -> Walk | None:
    """Λ exp(aA), for the direction ΛA with A skew; None if that would fill in a pattern's zeros."""
    point = likelihood.point
    free, scale = point.table.free_loadings, point.scaling.units[0, : len(direction.loadings), None]
    loadings = point.matrices.loadings[0]
    generator = np.linalg.lstsq(loadings, direction.loadings / scale)[0]
    generator = (generator - generator.T) / np.linalg.norm(generator - generator.T, 2)
    angles = np.linspace(0, 2 * np.pi, steps)
    rotated = np.array([loadings @ expm(angle * generator) for angle in angles])
    if np.abs(rotated[:, ~free]).max(initial=0) > ZERO_KEPT:
        return None
    values = np.tile(point.values, (steps, 1))
    values[:, : free.sum()] = (rotated * scale)[:, free]
    return likelihood.through("angle", angles, values)


def _along_ridge(likelihood: _Likelihood, change: Array, steps: int) -> Walk:
    """To either side of the point, for one standardised unit or until the ridge ends."""
    point = likelihood.point
    heading = point.scaling.theta_of(point.values + DIFFERENCE_STEP * change) - point.theta
    n_steps = max(RIDGE_STEPS, steps)
    size = RIDGE_STEP * RIDGE_STEPS / n_steps
    path = follow_ridge(point, heading, size, n_steps)
    chosen = np.linspace(min(path), max(path), steps).round().astype(int)
    thetas = np.array([path[number] for number in chosen])
    return likelihood.through("distance", size * chosen, point.values_at(thetas))


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Walk):
    """A `Walk` along one parameter, with its likelihood-ratio interval.

    Attributes
    ----------
    estimate : float
    interval : (float, float)
        NaN if solutions that fit equally well disagree on the parameter.
    ranges : tuple of (float, float)
        The values that the data do not rule out, around each such solution.
    prob : float
    reaches_floor : bool
        Whether the data fail to rule out a variance of zero.
    """

    estimate: float
    interval: tuple[float, float]
    ranges: tuple[tuple[float, float], ...]
    prob: float
    reaches_floor: bool

    def presentation(self) -> list[display.Part]:
        spans = [f"from {lower:.4g} to {upper:.4g}" for lower, upper in self.ranges]
        if self.reaches_floor:
            spans[0] = f"from its lower bound to {self.ranges[0][1]:.4g}"
        what = display.visible(self.coordinate)
        what = f"the {what}" if what.startswith("uniqueness of") else what
        subject = "The estimate of ν" if what == NU else f"In the data's units, {what}"
        sentence = (
            f"{subject} is {self.estimate:.4g}, with a {self.prob:.0%} profile interval {spans[0]}."
        )
        if np.isnan(self.interval[0]):
            sentence = (
                f"There is no single interval for {what}, because it differs between solutions "
                f"that fit equally well. At the {self.prob:.0%} level, the data allow values "
                f"{display.listing(spans)}."
            )
        return [sentence]


@progress.shown("Profiling the likelihood")
def profile(fit: Any, variable: Any = None, *, prob: float = 0.95, steps: int = 30) -> Profile:
    """The profile likelihood of one parameter: the others are re-estimated at each of its values.

    Like `standard_errors(robust=False)`, its interval takes the model's family to be the true one.

    Parameters
    ----------
    fit : Fit, pm.Model or Mode
        A fit must be by maximum likelihood. In groups, the parameter is the first group's, or that
        of the view `fit.groups[label]`. As in `identify`, a model of your own is judged by its
        likelihood alone, and a mode from `find_map` by its log density, priors and all.
    variable : name or str, optional
        A variable stands for its uniqueness. A confirmatory model also takes a label, a defined
        parameter or any free one, such as "f =~ x2", "g ~ f", "f ~~ g" or "x1 ~ 1", unstandardised.
        A t model also takes "nu". Your own model takes an entry of a free variable or of a
        Deterministic, such as "g[0]". By default, it is one that is weakly or not identified.
    """
    prob, steps = as_probability(prob), as_integer(steps, "steps", 6)
    if not isinstance(fit, Fit):
        of_term = _paths_of_own(fit, variable)
    elif fit.priors is not None:
        raise ValueError("profile needs a maximum-likelihood Fit: call fit without priors.")
    else:
        fit.family.require(Feature.PROFILE)
        check_design(Feature.PROFILE, fit.data.pooled.weighting, fit.data.pooled.clustering)
        likelihood = _Likelihood.of_fit(fit)
        if variable is None:
            found = identify(fit)
            variable = found.point.scaling.stated.describe(
                _leading_cell(found.point, first_open(found))
            )
        of_term = _paths_of_fit(fit, likelihood, variable)
    paths = of_term.paths
    reaches = [path.reach(chdtri(1, 1 - prob) / of_term.n_obs) for path in paths]
    positions = _positions(paths, reaches, steps)
    for position, *stops in zip(positions, *(path.along(positions) for path in paths)):
        paths[0].known[position] = min(stops, key=lambda stop: stop.objective)  # the highest
    return Profile(
        **vars(of_term.along(positions)),
        estimate=paths[0].start,
        interval=(nan, nan) if len(paths) > 1 or of_term.is_on_ridge else reaches[0],
        ranges=_merged(reaches),
        prob=prob,
        reaches_floor=bool(-np.inf < min(reaches)[0] <= paths[0].lowest),
    )


def _paths_of_fit(fit: Fit, likelihood: _Likelihood, variable: Any) -> _TermPaths:
    """A term's paths: through the fit, and through each tied solution where its value differs."""
    is_open = fit.rivals.equivalents.status == Status.UNIDENTIFIED
    of_term = likelihood.paths_along(variable, fit.group, is_open)
    paths = list(of_term.paths)
    for rival in fit.rivals.points[1:]:
        values = likelihood.completed(rival.values)
        value = likelihood.value_of(variable, fit.group, values)
        if min(abs(value - path.start) for path in paths) > SAME_ESTIMATE * paths[0].unit:
            other = replace(likelihood, values=values)
            paths += other.paths_along(variable, fit.group, may_be_open=False).paths
    return replace(of_term, paths=paths)


def _paths_of_own(result: Any, variable: Any) -> _TermPaths:
    if not hasattr(result, "flat_directions") and not hasattr(result, "free_RVs"):
        raise ValueError(
            "This needs a Fit, a PyMC model or a mode from find_map; got a "
            f"{type(result).__name__}. walk also takes Parameters."
        )
    from fa_pymc.workflow.identification.own_paths import own_path  # loads PyMC

    label, own, variables_at = own_path(result, variable)

    def through(positions: Array, values: Array) -> Walk:
        heights = np.array([-own.least - stop.objective / 2 for stop in own.along(positions)])
        return Walk(label, positions, heights, tuple(variables_at(one[:-1]) for one in values))

    return _TermPaths([own], 1, through, own.is_level)


def _coordinate(table: ParameterTable, cell: int) -> str:
    """A cell's name on an axis."""
    _, group, row, _ = table.cells.take(cell)
    if not (table.cells.is_variance[cell] and row < table.n_variables):
        return table.describe(cell)
    where = f" in {table.groups[group]}" if len(table.groups) > 1 else ""
    return f"uniqueness of {table.names[row]}{where}"


def _free_cell(model: FactorModel, table: ParameterTable, variable: Any, group: int) -> int:
    cells = np.flatnonzero(table.cells.op == DEGREES_OF_FREEDOM)
    if variable != NU or NU in table.names or not len(cells):
        cells = cells_of(variable, table)
    cell = cell_in_group(table, cells, group)
    if not table.is_free[cell] and not any(cell in one.held for one in table.codings):
        raise ValueError(f"{table.describe(cell)} is fixed by the model, so it has no profile.")
    if model.is_exploratory and table.cells.op[cell] == LOADING:
        raise ValueError(
            "In an exploratory model loadings have no profiles, since they change with the "
            "rotation. Give the model in lavaan syntax, or use standard_errors."
        )
    return cell


def _positions(paths: list[Path], reaches: list[tuple[float, float]], steps: int) -> Array:
    """A grid: half near the solutions, and half over the whole range, from any lower bound."""
    lowest, near = paths[0].lowest, []
    for path, ends in zip(paths, reaches):
        lower, upper = path.finite(ends)
        margin = MARGIN * (upper - lower)
        size = max((steps - steps // 2) // len(paths) - 3, 2)
        near += [end for end in ends if np.isfinite(end)]
        lower, upper = max(lower - margin, lowest), min(upper + margin, path.highest)
        near += [path.start, *np.linspace(lower, upper, size)]
    first = lowest if np.isfinite(lowest) else min(near)
    return np.unique([*np.linspace(first, max(near), steps // 2), *near])


def _merged(intervals: list[tuple[float, float]]) -> tuple[tuple[float, float], ...]:
    merged: list[tuple[float, float]] = []
    for lower, upper in sorted(intervals):
        if merged and lower <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(upper, merged[-1][1])
        else:
            merged.append((lower, upper))
    return tuple(merged)
