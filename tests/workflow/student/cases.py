"""Rows from a two-factor t with ν = 4.5, and their density by SciPy."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

import fa_pymc as fa
from tests.helpers import with_gaps

student = partial(fa.FactorModel, family="student")
TEXT = "f =~ a + b + c\nh =~ d + e + i"
_LOADINGS = np.kron([[1, 0], [0.4, 0.9]], [[0.8], [0.7], [0.6]])
TRUTH = fa.Parameters(_LOADINGS, np.linspace(0.35, 0.6, 6), np.arange(6.0))
ROWS = pd.DataFrame(
    stats.multivariate_t(TRUTH.mean, TRUTH.covariance, df=4.5, seed=1).rvs(300), columns=[*"abcdei"]
)
GAPS = pd.DataFrame(with_gaps(ROWS, 0.08), columns=ROWS.columns)
GROUPED = ROWS.assign(g=np.arange(len(ROWS)) % 2)
MODELS = {
    "exploratory": (GAPS, student(2)),
    "text": (GAPS, student(TEXT + "\nb ~~ e")),
    "groups": (GROUPED, student(TEXT, group="g", equal=["loadings", "intercepts"])),
}


def dense_t(rows, mean, scale, nu):
    """Each row's log density over its observed cells."""
    rows, mean, scale = (np.asarray(part, dtype=float) for part in (rows, mean, scale))
    observed, densities = ~np.isnan(rows), np.zeros(len(rows))
    for seen in np.unique(observed[observed.any(axis=1)], axis=0):
        marginal = stats.multivariate_t(mean[seen], scale[np.ix_(seen, seen)], df=float(nu))
        alike = (observed == seen).all(axis=1)
        densities[alike] = marginal.logpdf(rows[np.ix_(alike, seen)])
    return densities
