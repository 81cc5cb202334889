"""What a prior says of the quantities that users have opinions on."""

from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from fa_pymc.data.arrays import Array
from fa_pymc.plots.canvas import BLUE, ORANGE, panels
from fa_pymc.workflow.bayes.posterior import Posterior

MOST_DRAWS, MOST_VARIABLES = 1000, 40  # evenly spaced ones stand for the rest
N_BINS = 25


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
    matrices = read.matrices.take(read.spacing(MOST_DRAWS)).standardized(read.correlated)
    found = {"Communality, as a share of variance": (matrices.communalities().ravel(), 0.0)}

    shown = np.arange(0, len(read.names), -(-len(read.names) // MOST_VARIABLES))
    points = [own.take(read.spacing(MOST_DRAWS)).unit_variance() for own in read.points]
    loadings = np.concatenate([own.loadings[:, shown] for own in points])
    if len(shown) > 1:
        found["Correlation of two variables"] = (_off_diagonal(loadings @ loadings.mT), -1.0)
    if (of_factors := _off_diagonal(matrices.disturbance_covariance)).any():
        found["Correlation of two factors"] = (of_factors, -1.0)
    return found


def _off_diagonal(matrices: Array) -> Array:
    return matrices[..., *np.triu_indices(matrices.shape[-1], 1)].ravel()
