"""A fit's factor scores, for rows matched by name and group."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.data.screening.codes import check_against_fit
from fa_pymc.data.screening.excerpt import declared_real
from fa_pymc.display import captioned
from fa_pymc.gaussian.scores import bartlett_scores, regression_scores
from fa_pymc.spec.matrices import Reduction
from fa_pymc.workflow.inputs import rows_for
from fa_pymc.workflow.observations import group_numbers

if TYPE_CHECKING:
    from fa_pymc.workflow.fitting.result import Fit

METHODS = {"regression": regression_scores, "bartlett": bartlett_scores}


def factor_scores(fit: "Fit", rows: Any, method: str) -> pd.DataFrame:
    if method not in METHODS:
        raise ValueError(f"method must be 'regression' or 'bartlett'; got {method!r}.")
    values, index, membership = standardized_rows(fit, rows, "Scoring")
    scores = np.full((len(values), fit.n_factors), np.nan)
    for group in np.intersect1d(fit.shown_groups, membership):
        own = METHODS[method](values[membership == group], fit.matrices.take(group), fit.correlated)
        scores[membership == group] = own * _spread_beside_first(fit, group)
    return pd.DataFrame(scores, index, list(fit.model.factors))


def standardized_rows(fit: "Fit", rows: Any, purpose: str) -> tuple[Array, Any, Array]:
    """New rows (n, p) on the fit's scale, their index, and each one's group; −1 if it has none."""
    if not fit.moments.has_mean:
        raise ValueError(f"{purpose} needs the means: pass mean= to Moments.from_covariance.")
    values, index = rows_for(rows, fit.names)
    shared, membership = fit.data.pooled.standardized, np.full(len(values), fit.group)
    if fit.labels.is_grouped:
        membership = group_numbers(rows, fit.model, fit.data.labels)
    standardized = (values - shared.center) / shared.scale
    check_against_fit(values, standardized, fit.names, declared_real(rows))
    return standardized, index, membership


def determinacy(fit: "Fit") -> pd.Series:
    """√diag(ΦΛᵀΣ⁻¹ΛΦ), from the factors' variance given a row, which needs no inverse of Σ."""
    k, by_group = fit.n_factors, []
    for group in fit.shown_groups:
        reduction = Reduction.of(fit.matrices.take(group), fit.correlated)
        whitened = reduction.point.loadings / np.sqrt(reduction.point.uniquenesses)[:, None]
        given_row = np.linalg.inv(np.eye(whitened.shape[1]) + whitened.T @ whitened)[:k, :k]
        root = reduction.effects @ reduction.disturbance_root
        by_group.append(np.sqrt(np.maximum(1 - np.vecdot(root @ given_row, root), 0)))
    values = pd.Series(np.ravel(by_group), fit.labels.index(fit.model.factors), name="determinacy")
    return captioned(values, "Each factor's correlation with its scores")


def _spread_beside_first(fit: "Fit", group: int) -> Array | float:
    """Each factor's standard deviation in this group, over that in the first."""
    if group == 0:
        return 1.0
    variances = np.linalg.diagonal(fit.stated.arrange(fit.values).factor_covariance())
    return np.sqrt(variances[group] / variances[0])
