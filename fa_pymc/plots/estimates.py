"""Figures of loadings, of what a prior implies, and for choosing the number of factors."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.ticker import MaxNLocator

from fa_pymc.data.arrays import Array
from fa_pymc.plots.canvas import BLUE, COLORS, GREY, MARKERS, ORANGE, literal, literals, panels
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.standard_errors import wald_interval
from fa_pymc.workflow.inputs import as_probability
from fa_pymc.workflow.labels import Labels
from fa_pymc.workflow.posterior.reader import Posterior
from fa_pymc.workflow.selection.parallel_analysis import ParallelAnalysis

MOST_NUMBERED = 60, 15  # variables and factors up to which a heat map's cells show their values
MOST_IN_LARGE_TYPE = 25  # variables
MOST_COLUMNS = 5  # of panels

PRIOR_DRAWS, MOST_VARIABLES = 1000, 40  # evenly spaced ones stand for the rest
N_BINS = 25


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
    size = min(2.8 + 0.6 * k * columns, 14), _height_for(p) * -(-n_groups // columns)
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
    _label_variables(ax, labels.names)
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

    There is one panel per factor, and one colour per group. A loading with no standard error has
    no bar, and one that the model fixes at zero is left out.
    """
    tail = (1 - as_probability(prob)) / 2
    if isinstance(result, Fit):
        labels, unit = _checked(result.labels), result.standardized()
        middle = _by_group(unit.loadings, labels)
        errors = _by_group(unit.standard_errors().loadings, labels)
        lower, upper = wald_interval(middle, errors, prob, result.error_df)
    else:
        labels, draws = _standardized_draws(result)
        lower, middle, upper = np.quantile(draws, [tail, 0.5, 1 - tail], axis=0)
    middle = np.where(middle == 0, np.nan, middle)
    n_groups, p, k = middle.shape
    columns = min(k, MOST_COLUMNS)
    size = 1.5 + 2.1 * columns, _height_for(p) * -(-k // columns)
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
        _label_variables(panel, labels.names)
    if labels.is_grouped:
        axes[0].legend(loc="best", fontsize="small")
    return collection


def _label_variables(ax: Any, names: Any) -> None:
    """Variable names down the y axis, thinned if there are more than can be read."""
    step = -(-len(names) // 70)
    ax.set_yticks(range(0, len(names), step), literals(names[::step]))
    ax.tick_params(axis="y", labelsize=10 if len(names) <= 25 else 8, length=0)
    ax.set_ylim(len(names) - 0.5, -0.5)


def _height_for(p: int) -> float:
    return 1.4 + min(0.3 * p, 4.5 + 0.09 * p, 11)


def _standardized_draws(posterior: Any) -> tuple[Labels, Array]:
    """The labels, and the loadings (s, groups, p, k)."""
    read = Posterior.read(posterior)
    return _checked(read.shown), read.standardized("loadings")


def _by_group(table: Any, labels: Labels) -> Array:
    return table.to_numpy().reshape(len(labels.groups), len(labels.names), len(labels.factors))


def _checked(labels: Labels) -> Labels:
    if not labels.factors:
        raise ValueError("A model with no factors has no loadings to plot.")
    return labels


def prior(tree: xr.DataTree, *, ax: Any = None) -> PlotCollection:
    """The communalities and correlations that a prior implies, over all variables and groups.

    `tree` is from `sample_prior`, or is a posterior with a `prior` group, whose own values are
    then drawn on top. A third panel has the factors' correlations, if there are any.
    """
    implied = _implied(Posterior.read_prior(tree))
    learned = _implied(Posterior.read(tree)) if "posterior" in tree.children else None
    collection, axes = panels(ax, len(implied), (3.6 * len(implied), 3.3))
    for one, (name, (values, least)) in zip(axes, implied.items()):
        bins = np.linspace(least, 1, N_BINS + 1)
        one.hist(values, bins, density=True, color=BLUE, alpha=0.55, label="prior")
        if learned is not None:
            style = {"histtype": "step", "color": ORANGE, "linewidth": 2}
            one.hist(learned[name][0], bins, density=True, label="posterior", **style)
        low, high = np.quantile(values, [0.05, 0.95])
        one.set_title(f"Prior: 90% from {low:.2f} to {high:.2f}", fontsize=10)
        one.set(xlabel=name, xlim=(least, 1), yticks=[])
    axes[0].set_ylabel("Density")
    if learned is not None:
        axes[0].legend(frameon=False)
    return collection


def _implied(read: Posterior) -> dict[str, tuple[Array, float]]:
    """For each panel, its values and the least that they could be."""
    matrices = read.matrices.take(read.spacing(PRIOR_DRAWS)).standardized(read.correlated)
    found = {"Communality, as a share of variance": (matrices.communalities().ravel(), 0.0)}

    shown = np.arange(0, len(read.names), -(-len(read.names) // MOST_VARIABLES))
    points = [own.take(read.spacing(PRIOR_DRAWS)).unit_variance() for own in read.points]
    loadings = np.concatenate([own.loadings[:, shown] for own in points])
    if len(shown) > 1:
        found["Correlation of two variables"] = (_off_diagonal(loadings @ loadings.mT), -1.0)
    if (of_factors := _off_diagonal(matrices.disturbance_covariance)).any():
        found["Correlation of two factors"] = (of_factors, -1.0)
    return found


def _off_diagonal(matrices: Array) -> Array:
    return matrices[..., *np.triu_indices(matrices.shape[-1], 1)].ravel()


def comparison(table: pd.DataFrame, *, ax: Any = None) -> PlotCollection:
    """A table from `compare`: each model's distance from the best, by LOO or else by BIC."""
    is_by_name = table.index.name == "model"
    table = table.sort_values("n_parameters") if is_by_name else table.sort_index()
    places = np.arange(len(table)) if is_by_name else table.index.to_numpy()
    collection, (ax,) = panels(ax, 1, (6, 4))
    if "elpd_diff" in table:
        heights, errors = -table["elpd_diff"], 2 * table["dse"]
        label = "elpd difference, ± 2 SE"
    else:
        column, name = ("criterion", "criterion") if "criterion" in table else ("bic", "BIC")
        heights, errors, label = table[column].min() - table[column], None, f"best {name} − {name}"
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.errorbar(places, heights, errors, fmt="o" if is_by_name else "o-", color=BLUE, capsize=3)
    pick = table["recommended"].to_numpy()
    ring = {"markersize": 15, "markerfacecolor": "none", "markeredgewidth": 2, "color": ORANGE}
    ax.plot(places[pick], heights[pick], "o", label="recommended", **ring)
    ax.set(xlabel="" if is_by_name else "number of factors", ylabel=label, title="Higher is better")
    ax.set_xticks(places, literals(table.index))
    ax.margins(0.08)
    ax.legend(loc="lower right", borderpad=0.8)
    return collection


def scree(analysis: ParallelAnalysis, *, ax: Any = None) -> PlotCollection:
    """The eigenvalues of `parallel_analysis`, against those of unrelated variables."""
    collection, (ax,) = panels(ax, 1, (6, 4))
    table = analysis.table().head(max(20, analysis.criteria.max() + 5))
    for kind, style, color in [("component", "o-", BLUE), ("factor", "s-", ORANGE)]:
        if f"{kind} eigenvalue" in table and f"{kind} threshold" in table:
            ax.plot(table[f"{kind} eigenvalue"], style, color=color, label=f"{kind}s")
            label = f"{kind}s, simulated {100 * analysis.prob:g}% quantile"
            ax.plot(table[f"{kind} threshold"], "--", color=color, label=label)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="component or factor", ylabel="eigenvalue", title="Parallel analysis")
    ax.legend()
    return collection
