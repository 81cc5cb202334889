"""A fit's tables: the one set that the terminal, the notebook, the page and the workbook show."""

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.display import Table
from fa_pymc.workflow.fitting.fitted_model import THRESHOLDS, FittedModel
from fa_pymc.workflow.fitting.parameter_table import estimates_table
from fa_pymc.workflow.fitting.standard_errors import StandardErrors, wald_interval

PROB = 0.95
MAIN_LOADING = 0.3  # standardised: the customary least size of a loading that is interpreted
MOST_ROWS = 500
N_RESIDUALS = 5


def estimates(fit: FittedModel) -> Table:
    """The loadings and uniquenesses on the scale that the fit shows."""
    frame = fit.loadings.assign(uniqueness=fit.uniquenesses)
    number = display.decimals if fit.is_standardized else display.figure
    return Table(f"Loadings and uniquenesses, {fit.scale}", frame, number=number)


def loadings(fit: FittedModel) -> Table:
    """Standardised, in the variables' own order."""
    unit = fit.standardized()
    frame = unit.loadings.assign(communality=unit.communalities, uniqueness=unit.uniquenesses)
    return Table.unitless("Standardised loadings", frame, most=MOST_ROWS)


def sorted_loadings(fit: FittedModel, errors: StandardErrors | None) -> Table:
    """Factor by factor, largest first. The model's own zeros are left empty."""
    frame, factors = loadings(fit).frame, list(fit.model.factors)
    sizes = np.abs(frame[factors].to_numpy())
    is_main = (sizes == sizes.max(axis=1, keepdims=True, initial=0)) & (sizes >= MAIN_LOADING)
    rows = _by_main_factor(sizes, len(fit.names))
    marked = pd.DataFrame(is_main, frame.index, factors).iloc[rows]
    lower = upper = None
    caption = "Standardised loadings, sorted"
    if errors is not None:
        ends = wald_interval(frame[factors], errors.standardized().loadings, PROB)
        lower, upper = (end.iloc[rows] for end in ends)
        caption += f", with {PROB:.0%} intervals"
    is_absent = (frame[factors] == 0).iloc[rows] & (not fit.model.is_exploratory)
    return Table.unitless(
        f"{caption}. Each variable's main loading is marked, if it reaches {MAIN_LOADING}.",
        frame.iloc[rows].drop(columns=is_absent.columns[is_absent.all()]),
        lower=lower,
        upper=upper,
        marked=marked,
        blank=is_absent,
        most=None,
    )


def _by_main_factor(sizes: Array, p: int) -> Array:
    """An order for the rows of `sizes` (groups × p, k) that is the same in every group."""
    if not sizes.size:
        return np.arange(len(sizes))
    typical = sizes.reshape(len(sizes) // p, p, -1).mean(axis=0)
    order = np.lexsort((-typical.max(axis=1), typical.argmax(axis=1)))
    return np.add.outer(np.arange(0, len(sizes), p), order).ravel()


def factor_correlations(fit: FittedModel, errors: StandardErrors | None = None) -> Table:
    frame = fit.factor_correlation
    if errors is None:
        return Table.unitless("Factor correlations", frame)
    # Symmetric in Fisher's z, which keeps the interval within ±1.
    inside = frame.where(frame.abs() < 1)
    ends = wald_interval(np.arctanh(inside), errors.factor_correlation / (1 - inside**2), PROB)
    caption = f"Factor correlations, with {PROB:.0%} intervals"
    return Table.unitless(caption, frame, lower=np.tanh(ends[0]), upper=np.tanh(ends[1]))


def variance_explained(fit: FittedModel) -> Table:
    return Table.unitless("Variance explained, standardised", fit.variance_explained)


def thresholds(fit: FittedModel) -> Table:
    return Table.unitless(THRESHOLDS, fit.thresholds, blank=fit.thresholds.isna(), most=MOST_ROWS)


def reliability(coefficients: pd.DataFrame, determinacy: pd.Series) -> Table:
    """`coefficients` are the result of `reliability`."""
    names = ["omega", "omega_hierarchical", "alpha", "ave"]
    if np.allclose(coefficients["omega"], coefficients["omega_hierarchical"], equal_nan=True):
        names.remove("omega_hierarchical")
    lower, upper = (
        coefficients[[f"{name}_{end}" for name in names]].set_axis(names, axis=1)
        for end in ("lower", "upper")
    )
    frame = coefficients[names].assign(determinacy=determinacy, items=coefficients["n_items"])
    if (coefficients["reversed"] != "").any():
        frame["reversed"] = coefficients["reversed"]
    return Table.unitless(
        f"Reliability of the sum of each factor's items, from 0 to 1, with {PROB:.0%} intervals",
        frame,
        lower=lower,
        upper=upper,
        blank=coefficients[names].isna(),
    )


def parameters(fit: FittedModel) -> Table:
    """`Fit.table`, with each parameter written as in the model's text."""
    listed = estimates_table(fit, robust=True, prob=PROB)
    terms = listed["lhs"].astype(str) + " " + listed["op"] + " " + listed["rhs"].astype(str)
    index = [terms.str.strip().rename("parameter")]
    listed = listed.set_index(["group", *index] if fit.labels.is_grouped else index)
    return Table(
        f"Estimates on the model text's own scale, with {PROB:.0%} intervals; and standardised",
        listed[["estimate", "se", "standardized"]].rename(columns={"standardized": "standardised"}),
        formats={"standardised": display.decimals},
        lower=listed["lower"].to_frame("estimate"),
        upper=listed["upper"].to_frame("estimate"),
        blank=(listed["se"] == 0).to_frame("se"),
        most=MOST_ROWS,
    )


def largest_residuals(fit: FittedModel) -> Table:
    """The pairs of variables whose correlations the model misses by most."""
    p, names = len(fit.names), np.array(fit.names, dtype=object)
    first, second = np.triu_indices(p, 1)
    residuals = fit.residuals.to_numpy().reshape(-1, p, p)[:, first, second]
    largest = np.argsort(-np.abs(residuals), axis=None, kind="stable")[:N_RESIDUALS]
    group, pair = np.unravel_index(largest, residuals.shape)
    labels = {"between": names[first[pair]], "and": names[second[pair]]}
    if fit.labels.is_grouped:
        labels = {"group": np.array(fit.labels.groups, dtype=object)[group]} | labels
    frame = pd.DataFrame(labels).assign(residual=residuals[group, pair]).dropna(subset="residual")
    caption = "The largest residuals: observed minus fitted, as correlations"
    return Table.unitless(caption, frame.set_index(list(labels)))
