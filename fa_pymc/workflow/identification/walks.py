"""Following a direction that the data do not pin down."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import expm
from scipy.special import chdtri

from fa_pymc import display
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.families.ordinal.refusals import not_offered
from fa_pymc.identification.matching import follow_ridge
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.identification.profile import IMPOSSIBLE, ParameterPath, Path, UniquenessPath
from fa_pymc.identification.table_directions import STEP
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.scales import standard_deviations, unit_of
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.rivals import model_point
from fa_pymc.workflow.identification import points
from fa_pymc.workflow.identification.direction import Direction
from fa_pymc.workflow.parameters import Parameters

NOMINAL_ROWS = 1000  # for `Parameters`, whose weak directions are walked as if from so many rows
ON_RIDGE = 1e-10  # the rise in the objective that rounding can leave along an exact ridge
WEAK_LEVEL = 0.05
RIDGE_STEP, RIDGE_STEPS = 0.025, 40  # a ridge that moves no uniqueness may have no end
ZERO_KEPT = 1e-9
WITHOUT_END = 3.0  # standardised units that stand for an end which a path does not have


@dataclass(frozen=True, eq=False, repr=False)
class Walk(display.Printable):
    """Points along a path, and the log-likelihood at each.

    Attributes
    ----------
    coordinate : str
        What `positions` measures: an angle, a distance, or one parameter in the data's units.
    positions, log_likelihood : array (steps,)
    parameters : tuple of Parameters
        In groups, each is a dict by label.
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
class Surface:
    """A Gaussian likelihood without priors, and the point on it where paths begin."""

    data: GroupedMoments
    problem: Problem
    point: ModelPoint
    has_mean: bool

    @classmethod
    def of_fit(cls, fit: Fit) -> "Surface":
        if fit.ordinal:
            remedy = "Use identify, standard_errors or bootstrap"
            raise not_offered("A profile or a walk", fit.ordinal, remedy)
        fit.model.require_normal("A profile or a walk", "Use identify or standard_errors.")
        problem = replace(fit.problem, priors=None)
        return cls(fit.data, problem, model_point(fit.whole), fit.moments.has_mean)

    def path(self, cell: int, values: Array | None = None) -> Path:
        """Along one cell; from the point, or from other `values` of the cells."""
        values = self.point.values if values is None else values
        if not self.problem.can_rotate:
            return ParameterPath.through(self.problem, values, cell)
        return UniquenessPath.through(self.problem, values, self.point.table.cells.row[cell])

    def unit(self, cell: int) -> float:
        """One standardised unit of a cell."""
        stated = self.point.scaling.stated
        return float(unit_of(stated.cells, standard_deviations(stated, self.point.values))[cell])

    def finite(self, cell: int, ends: tuple[float, float]) -> Array:
        """`ends`, with an infinite one brought to a few units from the point."""
        far = self.point.values[cell] + WITHOUT_END * self.unit(cell) * np.array([-1, 1])
        return np.where(np.isinf(ends), far, ends)

    def along(self, path: Path, positions: Array) -> Walk:
        """Positions that no proper solution has are left out."""
        stops, table = path.along(positions), self.point.scaling.stated
        is_possible = np.array([stop.objective < IMPOSSIBLE for stop in stops])
        row, coordinate = table.cells.row[path.cell], table.describe(path.cell)
        if table.cells.is_variance[path.cell] and row < table.n_variables:
            coordinate = f"uniqueness of {table.names[row]}"
            if len(table.groups) > 1:
                coordinate += f" in {table.groups[table.cells.group[path.cell]]}"
        values = np.array([stop.values for stop in stops])
        return self.through(coordinate, positions[is_possible], values[is_possible])

    def through(self, coordinate: str, positions: Array, values: Array) -> Walk:
        """The walk through these cells (steps, cells)."""
        stated = self.point.scaling.stated
        heights = np.array([points.log_likelihood_at(self.data, stated, own) for own in values])
        parameters = tuple(points.as_parameters(self.point, own, self.has_mean) for own in values)
        return Walk(coordinate, positions, heights, parameters)


def walk(
    result: Any, direction: Direction, *, steps: int = 25, model: Any = None, pattern: Any = None
) -> Walk:
    """Follow one of `identify`'s directions from a fit or `Parameters`, bending with it.

    A rotation is followed for a full turn, an exact ridge from end to end, and a weak one across
    its 95% interval. For `Parameters`, which may have a `model` or a `pattern`, the
    log-likelihood is that expected of one row drawn from them.
    """
    steps = as_integer(steps, "steps", 2)
    if isinstance(result, Fit):
        return _walk(Surface.of_fit(result), direction, steps)
    if not isinstance(result, Parameters | dict):
        raise ValueError(f"result must be a Fit or Parameters; got a {type(result).__name__}.")
    described = replace(points.model_for(result, model, pattern), ordinal=False, family="normal")
    point = points.point_of(result, described)
    data = points.exact_data(point, NOMINAL_ROWS)
    has_mean = points.first_group(result).mean is not None
    surface = Surface(data, points.problem_for(data, described), point, has_mean)
    found = _walk(surface, direction, steps)
    return replace(found, log_likelihood=found.log_likelihood / data.pooled.n_obs)


def _walk(surface: Surface, direction: Direction, steps: int) -> Walk:
    point = surface.point
    change = _change_of_cells(point, direction)
    if direction.kind == "rotational" and (orbit := _orbit(surface, direction, steps)):
        return orbit
    if direction.is_exact and direction.kind != "singular" and not direction.uniquenesses.any():
        return _along_ridge(surface, change, steps)
    path = surface.path(_leading_cell(point, direction, change))
    n_obs = surface.data.pooled.n_obs
    ends = path.reach(ON_RIDGE if direction.is_exact else chdtri(1, WEAK_LEVEL) / n_obs)
    lower, upper = surface.finite(path.cell, ends)
    return surface.along(path, np.linspace(lower, upper, steps + 2)[1:-1])


def _change_of_cells(point: ModelPoint, direction: Direction) -> Array:
    change = direction.cells
    if change is None:  # an exploratory model's cells are Λ, ψ, μ and the factors' variances
        change = np.append(direction.loadings, direction.uniquenesses)
        change = np.pad(change, (0, sum(direction.loadings.shape)))
    if len(change) != len(point.table.index):
        raise ValueError("direction belongs to another model: take it from identify on this one.")
    return change


def _leading_cell(point: ModelPoint, direction: Direction, change: Array) -> int:
    """The uniqueness that moves most; or, if none moves, the cell that does."""
    stated = point.scaling.stated
    sizes = np.abs(change) / unit_of(stated.cells, standard_deviations(stated, point.values))
    is_uniqueness = stated.cells.is_variance & (stated.cells.row < stated.n_variables)
    if sizes[is_uniqueness].any():
        return int(np.where(is_uniqueness, sizes, 0).argmax())
    if direction.kind == "singular":  # an empty factor can take over any of its variables' ψ
        return int(points.cells_of(direction.variables[0], stated)[0])
    return int(sizes.argmax())


def _orbit(surface: Surface, direction: Direction, steps: int) -> Walk | None:
    """Λ exp(aA), for the direction ΛA with A skew; None if that would fill in a pattern's zeros."""
    point = surface.point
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
    return surface.through("angle", angles, values)


def _along_ridge(surface: Surface, change: Array, steps: int) -> Walk:
    """To either side of the point, for one standardised unit or until the ridge ends."""
    point = surface.point
    heading = point.scaling.theta_of(point.values + STEP * change) - point.theta
    n_steps = max(RIDGE_STEPS, steps)
    size = RIDGE_STEP * RIDGE_STEPS / n_steps
    behind, ahead = (follow_ridge(point, side * heading, size, n_steps) for side in (-1, 1))
    path = np.array([*reversed(behind), point.theta, *ahead])
    chosen = np.linspace(0, len(path) - 1, steps).round().astype(int)
    distances = size * (chosen - len(behind))
    return surface.through("distance", distances, point.values_at(path[chosen]))
