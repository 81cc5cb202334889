"""`impute`: the missing cells of each row, given the cells that it has."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, as_frame, as_names, positions
from fa_pymc.data.tolerances import SAME_ESTIMATE
from fa_pymc.families.refusals import Feature
from fa_pymc.gaussian.rows import terms_at
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.rows import completed_rows
from fa_pymc.workflow.fitting.fitted_model import standardized_rows
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.rivals import model_point
from fa_pymc.workflow.inputs import Seed, as_rng


def impute(
    result: Any, rows: Any = None, *, draws: int | None = None, random_seed: Seed = 0
) -> Any:
    """Fill in each row's missing cells from its observed ones, which are kept as they are.

    Parameters
    ----------
    result : Fit, or DataTree from `sample`
    rows : DataFrame or array (n, p)
        Matched by column name. For a model in groups they need its group column, and a row with
        no group keeps its gaps. For a posterior, they default to the rows that were sampled.
    draws : int, optional
        For a posterior: draws per chain, evenly spaced. By default, one for each posterior draw.

    Returns
    -------
    DataFrame or DataArray
        From a fit, a copy of `rows`, other columns included, with conditional means in the gaps.
        Those vary less than the true values do. A gap stays, with a warning, where solutions that
        fit equally well disagree on it. From a posterior, completed tables with dims (chain, draw,
        row, indicator), which carry all the uncertainty: use them for multiple imputation.
    """
    if isinstance(result, Fit):
        if rows is None or draws is not None:
            raise ValueError(
                "From a fit, impute takes the rows to fill and no draws: impute(fit, rows). For "
                "draws, give a posterior from sample."
            )
        return _from_fit(result, as_frame(rows))
    return completed_rows(Posterior.read(result).thinned(draws), rows, as_rng(random_seed))


def _from_fit(fit: Fit, rows: Any) -> pd.DataFrame:
    fit.family.require(Feature.IMPUTE_FROM_FIT)
    values, _, membership = standardized_rows(fit, rows, "Imputation")
    means, shared = np.full(values.shape, np.nan), fit.data.pooled.standardized
    is_open, open_pairs = np.zeros(values.shape, dtype=bool), _open_covariances(fit)
    for group in np.intersect1d(fit.shown_groups, membership):
        own = membership == group
        means[own] = _conditional_means(values[own], fit.points.take(group))
        if open_pairs is not None:
            is_open[own] = _open_gaps(~np.isnan(values[own]), open_pairs[group])
    if is_open.any():
        names = display.listing(np.compress(is_open.any(axis=0), fit.names))
        warnings.warn(
            f"Gaps are left in {names}: solutions that fit equally well disagree on them (see "
            "identify). Impute from a posterior, whose draws cover all the solutions.",
            stacklevel=3,
        )
    means = np.where(is_open, np.nan, shared.center + shared.scale * means)

    is_frame = isinstance(rows, pd.DataFrame)
    filled = rows.copy() if is_frame else pd.DataFrame(np.array(rows), columns=list(fit.names))
    for j, column in enumerate(positions(as_names(filled.columns), fit.names, "rows")):
        if (gaps := np.isnan(values[:, j])).any():
            given = filled.iloc[:, column].to_numpy(dtype=float, na_value=np.nan)
            filled.isetitem(column, np.where(gaps, means[:, j], given))
    return filled


def _open_covariances(fit: Fit) -> Array | None:
    """True (groups, p, p) where equivalent solutions disagree on Σ; None if they cannot.

    They share the observable moments, so they can differ only in pairs that no row observes.
    """
    has_unpaired = any(group.standardized.n_unpaired for group in fit.data.groups.values())
    if not has_unpaired or not fit.rivals.equivalents.others:
        return None
    solutions = [model_point(fit), *fit.rivals.equivalents.others]
    covariances = [one.matrices.covariance(one.table.correlated) for one in solutions]
    return np.ptp(covariances, axis=0) > SAME_ESTIMATE


def _open_gaps(is_observed: Array, open_pairs: Array) -> Array:
    """A gap's regression needs its covariances with the observed cells, and those among them."""
    meets_observed = is_observed @ open_pairs
    among_observed = (meets_observed & is_observed).any(axis=1, keepdims=True)
    return ~is_observed & (meets_observed | among_observed)


def _conditional_means(rows: Array, point: Point) -> Array:
    """μ + Λ E(factors | row). A Student t row has the same as a normal one."""
    terms = terms_at(rows, point)
    return point.mean + np.matvec(terms.root, terms.location) @ point.loadings.T
