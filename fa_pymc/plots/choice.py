"""Figures for choosing the number of factors."""

from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from matplotlib.ticker import MaxNLocator

from fa_pymc.plots.canvas import BLUE, GREY, ORANGE, panels
from fa_pymc.workflow.selection.parallel_analysis import ParallelAnalysis


def comparison(table: pd.DataFrame, *, ax: Any = None) -> PlotCollection:
    """A table from `compare`: each k's distance from the best, by LOO if it is there, else BIC."""
    table = table.sort_index()
    collection, (ax,) = panels(ax, 1, (6, 4))
    if "elpd_diff" in table:
        heights, errors, label = (
            -table["elpd_diff"],
            2 * table["dse"],
            "LOO from the best, ± 2 errors",
        )
    elif "criterion" in table:  # which ordinal items have in its place
        heights = table["criterion"].min() - table["criterion"]
        errors, label = None, "best criterion − criterion"
    else:
        heights, errors, label = table["bic"].min() - table["bic"], None, "best BIC − BIC"
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.errorbar(table.index, heights, errors, fmt="o-", color=BLUE, capsize=3)
    pick = heights[table["recommended"]]
    ring = {"markersize": 15, "markerfacecolor": "none", "markeredgewidth": 2, "color": ORANGE}
    ax.plot(pick.index, pick, "o", label="recommended", **ring)
    ax.set(xlabel="number of factors", ylabel=label, xticks=table.index, title="Higher is better")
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
    ax.set(xlabel="rank", ylabel="eigenvalue of the correlation matrix", ylim=(0, None))
    ax.set_title(f"Parallel analysis: {analysis.n_factors} above noise")
    ax.legend()
    return collection
