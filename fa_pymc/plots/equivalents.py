"""A picture of solutions that have the same observable moments, with the posterior's draws."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import SAME_ESTIMATE
from fa_pymc.identification.equivalents import Status, flat_directions, follow_ridge
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.plots.canvas import COLORS, GREY, MARKERS, literal, literals, panels
from fa_pymc.spec.matrices import Matrices
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.identification.result import Identification

MOST_DRAWS = 2000
MOST_PAIRS = 200  # of the variables never observed together, whose correlations are considered
RIDGE_STEP, RIDGE_STEPS = 0.025, 80


def solutions(result: Any, *, ax: Any = None) -> PlotCollection:
    """The equivalent solutions, on the two standardised quantities where they differ most.

    `result` is a posterior, whose draws are shown and counted by their nearest solution; or an
    `Identification`, or anything else that `identify` takes. Of a continuum, one line is drawn.
    """
    found = result if isinstance(result, Identification) else identify(result)
    is_continuum = found.status == Status.UNIDENTIFIED
    points = _ridge(found.point) if is_continuum else found.points
    stated = found.point.scaling.stated
    matrices = stated.arrange(np.array([point.values for point in points])).with_unit_factors()
    marks = _quantities(found.point, matrices)
    draws = marks[:0]
    if isinstance(result, xr.DataTree):
        read = Posterior.read(result)
        draws = _quantities(found.point, read.matrices.take(read.spacing(MOST_DRAWS)))
    x, y = _most_different(marks, draws)

    collection, (ax,) = panels(ax, 1, (6.5, 4.8))
    if is_continuum:
        if len(draws):
            ax.scatter(draws[x], draws[y], s=6, color=GREY, alpha=0.4, linewidths=0, label="draws")
        ax.plot(marks[x], marks[y], color=COLORS[0], linewidth=2, label="equivalent solutions")
        ax.set_title("A continuum of solutions with the same observable moments")
    else:
        _isolated(ax, marks[[x, y]].to_numpy(), draws[[x, y]].to_numpy())
        many = f"{len(points)} solutions with the same observable moments"
        ax.set_title(many if len(points) > 1 else "No second solution was found")
    ax.set(xlabel=x, ylabel=y)
    ax.legend(loc="best")
    return collection


def _isolated(ax: Any, marks: Array, draws: Array) -> None:
    nearest = np.linalg.norm(draws[:, None] - marks, axis=-1).argmin(axis=1)
    for i, mark in enumerate(marks):
        color, label = COLORS[i % len(COLORS)], f"solution {i + 1}"
        if len(draws):
            ax.scatter(*draws[nearest == i].T, s=6, color=color, alpha=0.4, linewidths=0)
            label += f", nearest here to {np.mean(nearest == i):.0%} of draws"
        style = {"marker": MARKERS[i % len(MARKERS)], "edgecolors": "black", "zorder": 3}
        ax.scatter(*mark, s=90, color=color, label=label, **style)
    ax.margins(0.1)


def _ridge(point: ModelPoint) -> list[ModelPoint]:
    """To either side of the point, along the first flat direction that leads anywhere."""
    for direction in flat_directions(point).T:
        path = follow_ridge(point, direction, RIDGE_STEP, RIDGE_STEPS)
        if len(path) > 1:
            return [point.at(theta) for theta in path.values()]
    return [point]


def _quantities(point: ModelPoint, matrices: Matrices) -> pd.DataFrame:
    """Of a batch (s, groups, ·) with unit factors: what no choice of signs or rotation changes."""
    table, columns = point.table, {}
    names, factors = literals(table.names), literals(table.factors)
    unit = matrices.standardized(table.correlated)
    for g, group in enumerate(table.groups):
        own, where = unit.take(np.s_[:, g]), "" if group is None else f" in {literal(group)}"
        common = own.loadings @ own.disturbance_covariance
        for j, name in enumerate(names):
            columns[f"standardised uniqueness of {name}{where}"] = own.uniquenesses[:, j]
        for i, j in np.argwhere(np.triu(~point.paired[g]))[:MOST_PAIRS]:
            pair = f"{names[i]} and {names[j]}{where}"
            columns[f"unobserved correlation of {pair}"] = np.vecdot(
                common[:, i], own.loadings[:, j]
            )
        if not point.rotates:
            for j, f in np.argwhere(own.loadings.any(axis=0)):
                label = f"size of the loading of {names[j]} on {factors[f]}{where}"
                columns[label] = np.abs(own.loadings[:, j, f])
            for f, h in np.argwhere(np.triu(own.disturbance_covariance.any(axis=0), 1)):
                label = f"size of the correlation of {factors[f]} and {factors[h]}"
                columns[label + where] = np.abs(own.disturbance_covariance[:, f, h])
    return pd.DataFrame(columns)


def _most_different(marks: pd.DataFrame, draws: pd.DataFrame) -> list[str]:
    """Among the solutions; and for want of any that differ there, among the draws."""
    if marks.shape[1] < 2:
        raise ValueError("A model of one variable has too few quantities to plot.")
    gaps = marks.max() - marks.min()
    order = pd.DataFrame({"gap": gaps.where(gaps > SAME_ESTIMATE, 0), "spread": draws.std()})
    return list(order.sort_values(["gap", "spread"], ascending=False).index[:2])
