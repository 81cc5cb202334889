"""A fit's factor scores, for rows matched by name and group."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.display import captioned
from fa_pymc.gaussian.scores import SCORE_METHODS
from fa_pymc.workflow.observations import group_numbers

if TYPE_CHECKING:
    from fa_pymc.workflow.fitting.result import Fit


def factor_scores(fit: "Fit", rows: Any, method: str) -> pd.DataFrame:
    if method not in SCORE_METHODS:
        raise ValueError(f"method must be 'regression' or 'bartlett'; got {method!r}.")
    values, index, membership = standardized_rows(fit, rows, "Scoring")
    scores = np.full((len(values), fit.n_factors), np.nan)
    for group in np.intersect1d(fit.shown_groups, membership):
        own = fit.family.factor_scores(
            fit.estimate, fit.matrices.take(group), values[membership == group], method
        )
        scores[membership == group] = own * _spread_beside_first(fit, group)
    return pd.DataFrame(scores, index, list(fit.model.factors))


def standardized_rows(fit: "Fit", rows: Any, purpose: str) -> tuple[Array, Any, Array]:
    """New rows (n, p) on the fit's scale, their index, and each one's group; −1 if it has none."""
    if not fit.moments.has_mean:
        raise ValueError(f"{purpose} needs the means: pass mean= to Moments.from_covariance.")
    standardized, index = fit.family.standardized_rows(fit.estimate, rows)
    membership = np.full(len(standardized), fit.group)
    if fit.labels.is_grouped:
        membership = group_numbers(rows, fit.model, fit.data.labels)
    return standardized, index, membership


def determinacy(fit: "Fit") -> pd.Series:
    by_group = [
        fit.family.determinacy(fit.estimate, fit.matrices.take(g)) for g in fit.shown_groups
    ]
    values = pd.Series(np.ravel(by_group), fit.labels.index(fit.model.factors), name="determinacy")
    return captioned(values, "Each factor's correlation with its scores")


def _spread_beside_first(fit: "Fit", group: int) -> Array | float:
    """Each factor's standard deviation in this group, over that in the first."""
    if group == 0:
        return 1.0
    variances = np.linalg.diagonal(fit.stated.arrange(fit.values).factor_covariance())
    return np.sqrt(variances[group] / variances[0])
