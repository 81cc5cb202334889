"""Loadings and their uncertainty, on the standardised scale."""

from typing import Any

import numpy as np
from arviz_plots import PlotCollection

from fa_pymc.plots.canvas import BLUE, GREY, height_for, label_variables, panels
from fa_pymc.spec.point import factor_names
from fa_pymc.workflow.bayes.posterior import standardized_draws
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import as_probability


def loadings(result: Any, *, ax: Any = None) -> PlotCollection:
    """A heat map of the standardised loadings of a fit, or of a posterior's means."""
    if isinstance(result, Fit):
        values, names = result.standardized().loadings.to_numpy(), result.names
    else:
        draws = standardized_draws(result)["loadings"]
        values, names = draws.mean(("chain", "draw")).to_numpy(), draws["indicator"].to_numpy()
    p, k = _shape(values)
    collection, (ax,) = panels(ax, 1, (min(2.8 + 0.6 * k, 14), height_for(p)))
    limit = max(np.abs(values).max(), 1)
    image = ax.imshow(
        values, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="none"
    )
    if p <= 60 and k <= 15:
        for (i, j), value in np.ndenumerate(values):
            color = "white" if abs(value) > 0.6 * limit else "black"
            size = 9 if p <= 25 else 7
            ax.text(j, i, f"{value:z.2f}", ha="center", va="center", color=color, fontsize=size)
    label_variables(ax, names)
    ax.set_xticks(range(k), factor_names(k))
    ax.set_xlabel("factor")
    ax.grid(False)
    ax.figure.colorbar(image, ax=ax, label="standardised loading", aspect=max(p, 20))
    return collection


def intervals(result: Any, *, prob: float = 0.9, ax: Any = None) -> PlotCollection:
    """Standardised loadings with equal-tailed posterior intervals, or a fit's Wald intervals.

    There is one panel per factor. A loading whose error is withheld has no bar.
    """
    tail = (1 - as_probability(prob)) / 2
    if isinstance(result, Fit):
        from scipy.special import ndtri

        unit, names = result.standardized(), result.names
        middle, reach = (
            unit.loadings.to_numpy(),
            -ndtri(tail) * unit.standard_errors().loadings.to_numpy(),
        )
        lower, upper = middle - reach, middle + reach
    else:
        draws = standardized_draws(result)["loadings"]
        lower, middle, upper = np.quantile(draws.to_numpy(), [tail, 0.5, 1 - tail], axis=(0, 1))
        names = draws["indicator"].to_numpy()
    p, k = _shape(middle)
    columns = min(k, 5)
    size = 1.5 + 2.1 * columns, height_for(p) * -(-k // columns)
    collection, axes = panels(ax, k, size, columns, sharex=True, sharey=True)
    for j, (panel, factor) in enumerate(zip(axes, factor_names(k))):
        panel.axvline(0, color=GREY, linewidth=0.8)
        panel.hlines(range(p), lower[:, j], upper[:, j], color=BLUE)
        panel.plot(middle[:, j], range(p), "o", color=BLUE, markersize=4 if p <= 25 else 2.5)
        panel.grid(axis="y", color="0.92")
        panel.set(title=factor, xlabel=f"loading, {prob:.0%} interval", axisbelow=True)
        label_variables(panel, names)
    return collection


def _shape(values: Any) -> tuple[int, int]:
    if not values.size:
        raise ValueError("A model with no factors has no loadings to plot.")
    return values.shape
