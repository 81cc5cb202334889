"""Figures for choosing the number of factors."""

from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from matplotlib.ticker import MaxNLocator

from fa_pymc.display import count
from fa_pymc.plots.canvas import BLUE, GREY, ORANGE, literals, panels
from fa_pymc.workflow.selection.parallel_analysis import ParallelAnalysis


def comparison(table: pd.DataFrame, *, ax: Any = None) -> PlotCollection:
    """A table from `compare`: each model's distance from the best, by LOO or else by BIC."""
    is_by_name = table.index.name == "model"
    table = table.sort_values("n_parameters") if is_by_name else table.sort_index()
    places = np.arange(len(table)) if is_by_name else table.index.to_numpy()
    collection, (ax,) = panels(ax, 1, (6, 4))
    if "elpd_diff" in table:
        heights, errors, label = (
            -table["elpd_diff"],
            2 * table["dse"],
            "LOO from the best, ± 2 errors",
        )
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
    """The eigenvalues of `parallel_analysis`, against those of noise."""
    collection, (ax,) = panels(ax, 1, (6, 4))
    shown = slice(max(20, analysis.n_factors + 5))
    ranks = np.arange(len(analysis.eigenvalues))[shown] + 1
    ax.plot(ranks, analysis.eigenvalues[shown], "o-", color=BLUE, label="data")
    ax.plot(ranks, analysis.thresholds[shown], "--", color=ORANGE, label="noise")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(
        xlabel="principal component", ylabel="eigenvalue of the correlation matrix", ylim=(0, None)
    )
    ax.set_title(f"Parallel analysis: {count(analysis.n_factors, 'component')} above noise")
    ax.legend()
    return collection
