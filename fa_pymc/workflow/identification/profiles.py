"""The profile likelihood of one parameter."""

from dataclasses import dataclass
from math import nan
from typing import Any

import numpy as np
from scipy.special import chdtri

from fa_pymc import display
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.identification.equivalents import DIFFERENT, Status
from fa_pymc.identification.matching import flat_directions
from fa_pymc.identification.profile import Path
from fa_pymc.identification.table_directions import open_cells
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.identification.points import cells_of
from fa_pymc.workflow.identification.walks import Surface, Walk
from fa_pymc.workflow.inputs import as_probability

MARGIN = 0.25  # of an interval's width: how far beyond its ends the curve is drawn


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
            spans[0] = f"from the floor to {self.ranges[0][1]:.4g}"
        what = display.visible(self.coordinate)
        what = f"the {what}" if what.startswith("uniqueness of") else what
        sentence = (
            f"In the data's units, {what} is {self.estimate:.4g}, with a {self.prob:.0%} profile "
            f"interval {spans[0]}."
        )
        if np.isnan(self.interval[0]):
            sentence = (
                f"No interval stands for {what}: solutions that fit equally well disagree on it. "
                f"At {self.prob:.0%}, the data allow values {display.listing(spans)}."
            )
        return [sentence]


def profile(fit: Fit, variable: Any, *, prob: float = 0.95, steps: int = 30) -> Profile:
    """The likelihood of one parameter, with all else fitted again at each of its values.

    Its interval assumes Gaussian rows, as `standard_errors(robust=False)` does.

    Parameters
    ----------
    fit : Fit
        By maximum likelihood. In groups, the parameter is the first group's, or that of the view
        `fit.groups[label]`.
    variable : name or str
        A variable, for its uniqueness. Under a text or a pattern, also any free parameter, such
        as "f =~ x2", "f ~~ g" or "x1 ~ 1", on the text's scale.
    """
    if not isinstance(fit, Fit) or fit.priors is not None:
        raise ValueError("profile needs a maximum-likelihood Fit: call fit without priors.")
    if fit.data.pooled.weighting is not None:
        raise ValueError(
            "A profile interval is not offered with sampling weights, under which it would be too "
            "narrow. Use standard_errors or table, which allow for them."
        )
    surface, steps = Surface.of_fit(fit), as_integer(steps, "steps", 6)
    cell = _free_cell(fit, surface, variable)
    allowed = chdtri(1, 1 - as_probability(prob)) / fit.whole.n_obs
    paths = [surface.path(cell, values) for values in _solutions(fit, surface, cell)]
    reaches = [path.reach(allowed) for path in paths]
    positions = _positions(surface, paths, reaches, steps)
    found = _highest(surface, paths, positions)
    is_open = len(paths) > 1 or _is_on_ridge(fit, surface, cell)
    return Profile(
        coordinate=found.coordinate,
        positions=found.positions,
        log_likelihood=found.log_likelihood,
        parameters=found.parameters,
        estimate=paths[0].start,
        interval=(nan, nan) if is_open else reaches[0],
        ranges=_merged(reaches),
        prob=prob,
        reaches_floor=bool(-np.inf < min(reaches)[0] <= paths[0].lowest),
    )


def _free_cell(fit: Fit, surface: Surface, variable: Any) -> int:
    table = surface.point.scaling.stated
    cells = cells_of(variable, table)
    cell = int(cells[fit.group if len(cells) > 1 else 0])
    if not table.is_free[cell]:
        raise ValueError(f"{table.describe(cell)} is fixed by the model, so it has no profile.")
    if fit.model.is_exploratory and not table.cells.is_variance[cell]:
        raise ValueError(
            "In an exploratory model only uniquenesses have profiles: loadings change with the "
            "rotation. State the model as a text, or use standard_errors."
        )
    return cell


def _solutions(fit: Fit, surface: Surface, cell: int) -> list[Array]:
    """The fit's cells, and those of each rival that has another value of this one."""
    found = [surface.point.values]
    for rival in fit.rivals.points[1:]:
        gaps = [abs(rival.values[cell] - known[cell]) for known in found]
        if min(gaps) > DIFFERENT * surface.unit(cell):
            found.append(rival.values)
    return found


def _is_on_ridge(fit: Fit, surface: Surface, cell: int) -> bool:
    if fit.rivals.equivalents.status != Status.UNIDENTIFIED:
        return False
    return bool(open_cells(surface.point, flat_directions(surface.point))[cell])


def _positions(
    surface: Surface, paths: list[Path], reaches: list[tuple[float, float]], steps: int
) -> Array:
    """Half of them near the solutions; half over the whole range, from the floor if it has one."""
    lowest, near = paths[0].lowest, []
    for path, ends in zip(paths, reaches):
        lower, upper = surface.finite(path.cell, ends)
        margin = MARGIN * (upper - lower)
        size = max((steps - steps // 2) // len(paths) - 1, 2)
        near += [path.start, *np.linspace(max(lower - margin, lowest), upper + margin, size)]
    first = lowest if np.isfinite(lowest) else min(near)
    return np.unique([*np.linspace(first, max(near), steps // 2), *near])


def _highest(surface: Surface, paths: list[Path], positions: Array) -> Walk:
    """At each position, the best that any of the paths reaches."""
    for stops in zip(positions, *(path.along(positions) for path in paths)):
        position, *options = stops
        paths[0].known[position] = min(options, key=lambda stop: stop.objective)
    return surface.along(paths[0], positions)


def _merged(intervals: list[tuple[float, float]]) -> tuple[tuple[float, float], ...]:
    merged: list[tuple[float, float]] = []
    for lower, upper in sorted(intervals):
        if merged and lower <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(upper, merged[-1][1])
        else:
            merged.append((lower, upper))
    return tuple(merged)
