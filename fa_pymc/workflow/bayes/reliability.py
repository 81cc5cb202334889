"""Omega and alpha, for every draw of a posterior."""

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data.arrays import Array, batches
from fa_pymc.spec.matrices import Matrices
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.fitting.reliability import Sums
from fa_pymc.workflow.labels import Labels
from fa_pymc.workflow.ordinal.posterior import OrdinalPosterior
from fa_pymc.workflow.ordinal.reliability import OrdinalSums

ORDINAL_DRAWS = 500  # each takes a bivariate normal integral for every pair of thresholds


def posterior_reliability(posterior: xr.DataTree, prob: float) -> pd.DataFrame:
    """Medians and equal-tailed intervals. The items, and which are reversed, are held fixed."""
    read = Posterior.read(posterior)
    if read.table is None:
        draws = listed = read.matrices.rescaled(read.scale, read.center, read.correlated)
    else:
        working, values = read.scaling.working, read.scaling.working.values(read.theta)
        draws, listed = (
            working.arrange(cells).rescaled(read.scale, read.center, read.correlated)
            for cells in (values, np.where(working.is_cross_loading, 0, values))
        )
    center = Matrices(*(part.mean(axis=0) for part in listed))
    sums = Sums.of(center, read.correlated, read.model.is_exploratory)
    size, cost = read.size, len(read.groups) * len(read.names) ** 2
    if read.coding is not None:
        cuts = OrdinalPosterior(read).cuts.mean(axis=0)
        sums = OrdinalSums.of_answers(sums, read.coding, cuts)
        draws = draws.take(read.spacing(ORDINAL_DRAWS))
        size, cost = len(draws.loadings), cost * cuts.shape[1] ** 2
    parts = [draws.take(some) for some in batches(size, cost)]
    omega = np.concatenate([sums.omega(part) for part in parts])
    alpha = np.concatenate([sums.implied_alpha(part) for part in parts])

    def summary(values: Array) -> list[Array]:
        return list(np.quantile(values, [0.5, (1 - prob) / 2, (1 + prob) / 2], axis=0))

    labels = Labels(read.names, read.model.factors, read.groups)
    return sums.table(labels, summary(omega), summary(alpha))
