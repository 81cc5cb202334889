"""Loadings and their uncertainty, on the standardised scale."""

from typing import Any

import numpy as np
from arviz_plots import PlotCollection
from scipy.special import ndtri

from fa_pymc.data.arrays import Array
from fa_pymc.plots.canvas import COLORS, GREY, MARKERS, height_for, label_variables, literal, panels
from fa_pymc.workflow.bayes.layout import MATRIX
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import as_probability
from fa_pymc.workflow.labels import Labels

MOST_NUMBERED = 60, 15  # variables and factors up to which a heat map's cells show their values
MOST_IN_LARGE_TYPE = 25  # variables
MOST_COLUMNS = 5  # of panels


def loadings(result: Any, *, ax: Any = None) -> PlotCollection:
    """A heat map of the standardised loadings of a fit, or of a posterior's means.

    There is one panel for each group.
    """
    if isinstance(result, Fit):
        labels = _checked(result.labels)
        values = _by_group(result.standardized().loadings, labels)
    else:
        labels, draws = _standardized_draws(result)
        values = draws.mean(axis=0)
    n_groups, p, k = values.shape
    columns = min(n_groups, MOST_COLUMNS)
    size = min(2.8 + 0.6 * k * columns, 14), height_for(p) * -(-n_groups // columns)
    collection, axes = panels(ax, n_groups, size, columns, sharey=True)
    limit = max(np.abs(values).max(), 1)
    for panel, own, group in zip(axes, values, labels.groups):
        image = _heat_map(panel, own, labels, limit)
        if labels.is_grouped:
            panel.set_title(literal(group))
    panel.figure.colorbar(image, ax=axes, label="standardised loading", aspect=max(p, 20))
    return collection


def _heat_map(ax: Any, values: Array, labels: Labels, limit: float) -> Any:
    p, k = values.shape
    image = ax.imshow(
        values, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="none"
    )
    if p <= MOST_NUMBERED[0] and k <= MOST_NUMBERED[1]:
        size = 9 if p <= MOST_IN_LARGE_TYPE else 7
        for (i, j), value in np.ndenumerate(values):
            color = "white" if abs(value) > 0.6 * limit else "black"
            if value != 0:  # which only the model's own zeros are
                ax.text(j, i, f"{value:z.2f}", ha="center", va="center", color=color, fontsize=size)
    label_variables(ax, labels.names)
    names = [literal(factor) for factor in labels.factors]
    are_long = max(map(len, names)) > 6
    ax.set_xticks(
        range(k), names, rotation=40 if are_long else 0, ha="right" if are_long else "center"
    )
    ax.set_xlabel("factor")
    ax.grid(False)
    return image


def intervals(result: Any, *, prob: float = 0.9, ax: Any = None) -> PlotCollection:
    """Standardised loadings with equal-tailed posterior intervals, or a fit's Wald intervals.

    There is one panel per factor, and one colour per group. A loading whose error is withheld has
    no bar, and one that the model fixes at zero is left out.
    """
    tail = (1 - as_probability(prob)) / 2
    if isinstance(result, Fit):
        labels, unit = _checked(result.labels), result.standardized()
        middle = _by_group(unit.loadings, labels)
        reach = -ndtri(tail) * _by_group(unit.standard_errors().loadings, labels)
        lower, upper = middle - reach, middle + reach
    else:
        labels, draws = _standardized_draws(result)
        lower, middle, upper = np.quantile(draws, [tail, 0.5, 1 - tail], axis=0)
    middle = np.where(middle == 0, np.nan, middle)
    n_groups, p, k = middle.shape
    columns = min(k, MOST_COLUMNS)
    size = 1.5 + 2.1 * columns, height_for(p) * -(-k // columns)
    collection, axes = panels(ax, k, size, columns, sharex=True, sharey=True)
    for j, (panel, factor) in enumerate(zip(axes, labels.factors)):
        panel.axvline(0, color=GREY, linewidth=0.8)
        for g, group in enumerate(labels.groups):
            heights = np.arange(p) + 0.6 * (g - (n_groups - 1) / 2) / n_groups
            color, marker = COLORS[g % len(COLORS)], MARKERS[g % len(MARKERS)]
            panel.hlines(heights, lower[g, :, j], upper[g, :, j], color=color)
            dots = 4 if p <= MOST_IN_LARGE_TYPE else 2.5
            panel.plot(middle[g, :, j], heights, marker, color=color, ms=dots, label=literal(group))
        panel.grid(axis="y", color="0.92")
        panel.set(title=literal(factor), xlabel=f"loading, {prob:.0%} interval", axisbelow=True)
        label_variables(panel, labels.names)
    if labels.is_grouped:
        axes[0].legend(loc="best", fontsize="small")
    return collection


def _standardized_draws(posterior: Any) -> tuple[Labels, Array]:
    """The labels, and the loadings (s, groups, p, k)."""
    read = Posterior.read(posterior)
    labels = _checked(Labels(read.names, read.model.factors, read.groups))
    variances = read.by_group("communalities", "indicator") + read.by_group(
        "uniquenesses", "indicator"
    )
    return labels, read.by_group("loadings", *MATRIX) / np.sqrt(variances)[..., None]


def _by_group(table: Any, labels: Labels) -> Array:
    return table.to_numpy().reshape(len(labels.groups), len(labels.names), len(labels.factors))


def _checked(labels: Labels) -> Labels:
    if not labels.factors:
        raise ValueError("A model with no factors has no loadings to plot.")
    return labels
