"""A fit's tables: its parameters as lavaan lists them, and those that every report shows."""

from functools import partial

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.display import Table
from fa_pymc.inference.modification import candidates, naming
from fa_pymc.inference.row_scores import can_read_rows
from fa_pymc.spec.measurement import MAIN_LOADING, are_residual_variances
from fa_pymc.spec.scales import Scaling, coding_units, standardized_values, unit_of
from fa_pymc.spec.syntax import (
    COVARIANCE,
    DEFINITION,
    DEGREES_OF_FREEDOM,
    INTERCEPT,
    LOADING,
    REGRESSION,
    SCALE,
    THRESHOLD,
)
from fa_pymc.spec.table import Cells, ParameterTable
from fa_pymc.workflow.fitting.fitted_model import THRESHOLDS, FittedModel
from fa_pymc.workflow.fitting.standard_errors import (
    StandardErrors,
    cell_errors,
    defined_errors,
    wald_interval,
    wald_test,
)

PROB = 0.95
GROUP_LOADING = 0.2  # the customary cut for group factors, which load less than a general one
HELD_AT_ZERO = 1e-4  # far more than a fit leaves of a latent response's intercept
MOST_ROWS = 500
N_RESIDUALS = 5
TERM_COLUMNS = ["lhs", "op", "rhs", "group"]
ORDER = LOADING, REGRESSION, THRESHOLD, COVARIANCE, SCALE, INTERCEPT  # of the rows, as in lavaan
MODIFIABLE_VARIABLES = 500  # their pairs are already 125,000 candidates
SAVED_VARIABLES = 100  # over all groups: the indices of more would make saving slow


def estimates_table(fit: FittedModel, robust: bool, prob: float) -> pd.DataFrame:
    table = _with_scale_factors(fit.stated)
    added = 0, len(table.index) - len(fit.values)
    values = np.pad(fit.values, added, constant_values=1)
    errors = np.pad(cell_errors(fit, robust), added)
    numbers = np.array([values, errors, standardized_values(table, values)])
    op, group, row, _ = table.cells
    is_latent_mean = (op == INTERCEPT) & np.isin(row, row[op == THRESHOLD])
    is_latent_mean &= np.abs(values) < HELD_AT_ZERO  # and not at a remote covariate's mean
    numbers[:, is_latent_mean & (not table.restricts_means)] = 0.0
    cells = table.cells._replace(group=np.where(op == DEGREES_OF_FREEDOM, fit.group, group))
    is_listed = np.isin(cells.group, fit.shown_groups) & (
        (op != INTERCEPT) | fit.has_mean_structure
    )
    order = listing_order(table)
    order = order[is_listed[order]]
    terms, numbers = _term_rows(table, cells.take(order)), numbers[:, order]
    labels = [table.cell_labels[cell] for cell in order]
    if names := fit.model.definitions:
        written = {t.lhs: t.rhs for t in fit.model.text.label_terms if t.op == DEFINITION}
        terms += [(name, DEFINITION, written[name], 0) for name in names]
        labels += names
        # As in lavaan, a defined parameter is standardised by using the standardised labels.
        scales = np.array([fit.values, standardized_values(fit.stated, fit.values)])
        defined, unit = fit.model.defined(fit.stated, scales)
        numbers = np.hstack([numbers, [defined, defined_errors(fit, robust), unit]])

    (values, errors, unit), is_nu = numbers, np.array([t[1] == DEGREES_OF_FREEDOM for t in terms])
    lower, upper = wald_interval(values, errors, prob, fit.error_df)
    if len(nu := values[is_nu]):  # its interval is symmetric in log ν, and it cannot be zero
        ends = wald_interval(np.log(nu), errors[is_nu] / nu, prob, fit.error_df)
        with np.errstate(over="ignore"):
            lower[is_nu], upper[is_nu] = np.exp(ends)
    return pd.DataFrame(
        {name: list(column) for name, column in zip(TERM_COLUMNS, zip(*terms))}
        | {"estimate": values, "se": errors, "lower": lower, "upper": upper, "standardized": unit}
        | {"label": labels, **wald_test(values, errors * ~is_nu, fit.error_df)}
    )


def _with_scale_factors(table: ParameterTable) -> ParameterTable:
    """lavaan lists them for standard latent responses too, where they are all 1."""
    is_first = (table.cells.op == THRESHOLD) & (table.cells.column == 0)
    if table.restricts_means or not is_first.any():
        return table
    _, group, row, _ = table.cells.take(is_first)
    return table.with_free_cells(Cells(np.full(len(row), SCALE), group, row, row))


def listing_order(table: ParameterTable) -> Array:
    """The cells to list. In each group: loadings factor by factor, then the rest. ν is last."""
    op, group, _, column = table.cells
    kinds = np.where(table.is_regression, REGRESSION, op)
    rank = np.select([kinds == kind for kind in ORDER], range(len(ORDER)), len(ORDER))
    order = np.lexsort(
        (np.where(table.is_measurement, column, 0), rank, group, op == DEGREES_OF_FREEDOM)
    )
    return order[~table.is_implicit[order]]


def r_squared(fit: FittedModel) -> pd.Series:
    """The share of the variance of each indicator and outcome that is not its own residual's."""
    table = fit.stated
    chosen = are_residual_variances(table) & np.isin(table.cells.group, fit.shown_groups)
    named = term_columns(table, table.cells.take(chosen)).rename(columns={"lhs": "variable"})
    named["r_squared"] = 1 - standardized_values(table, fit.values)[chosen]
    found = named.set_index(["group", "variable"] if fit.labels.is_grouped else "variable")
    return display.captioned(found["r_squared"], "R²", display.decimals)


def term_columns(table: ParameterTable, cells: Cells) -> pd.DataFrame:
    """`lhs`, `op`, `rhs` and `group`, which is 1 if there are no groups, as in lavaan."""
    return pd.DataFrame(_term_rows(table, cells), columns=TERM_COLUMNS)


def _term_rows(table: ParameterTable, cells: Cells) -> list[tuple]:
    labels = table.groups if len(table.groups) > 1 else (1,)
    return [(*term, labels[group]) for term, group in zip(table.terms(cells), cells.group)]


def modification_table(fit: FittedModel, equalities: bool, robust: bool = False) -> pd.DataFrame:
    """With `robust`, which needs the observations, `mi` is the generalised score test."""
    if fit.priors is not None or not fit.converged:
        raise ValueError("Modification indices need a maximum-likelihood fit that has converged.")
    limits.require(len(fit.names), MODIFIABLE_VARIABLES, "variables to pair", "Study a subset.")
    table, shared = fit.stated.structure, fit.data.pooled.standardized
    # The tests are made with the factors scaled as the model has them, which the changes depend on.
    scaling = Scaling.standardize(table, shared.center, shared.scale, for_score_tests=True)
    cells = candidates(fit.stated, equalities)
    theta = scaling.theta_of(fit.values[: len(table.index)])
    compute = partial(fit.family.score_tests, fit.estimate, scaling, theta, cells, robust)
    names = [f"{name}{'_with_equalities' * equalities}" for name in ("mi", "epc")]
    is_kept = _saves_score_tests(fit) and not robust
    tests, changes = fit.estimate.kept(names, compute) if is_kept else compute()
    frame = term_columns(naming(table, cells), cells).assign(
        mi=tests,
        epc=changes
        * unit_of(cells, scaling.units * coding_units(table, fit.values[: len(table.index)])),
    )
    frame = frame[np.isin(cells.group, fit.shown_groups)].dropna(subset="mi")
    if not fit.data.is_grouped:
        frame = frame.drop(columns="group")
    return frame.sort_values("mi", ascending=False, kind="stable", ignore_index=True)


def keep_score_tests(fit: FittedModel) -> None:
    """Compute the modification indices that a saved fit could not, for want of the observations."""
    if _saves_score_tests(fit) and fit.converged and can_read_rows(fit.data):
        for equalities in (False, True):
            modification_table(fit, equalities)


def _saves_score_tests(fit: FittedModel) -> bool:
    is_small = len(fit.names) * len(fit.data.groups) <= SAVED_VARIABLES
    is_robust = not fit.data.pooled.is_simple_sample and fit.family.has_likelihood
    return is_robust and is_small and not fit.problem.can_rotate


def of_measured(fit: FittedModel, by_variable: pd.DataFrame) -> pd.DataFrame:
    """The rows of the variables that belong in a table of loadings."""
    return by_variable[by_variable.index.isin(fit.measured, level=-1)]


def estimates(fit: FittedModel) -> Table:
    """The loadings and uniquenesses on the scale that the fit shows."""
    frame = of_measured(fit, fit.loadings.assign(uniqueness=fit.uniquenesses))
    number = display.decimals if fit.is_standardized else display.figure
    return Table(f"Loadings and uniquenesses, {fit.scale}", frame, number=number)


def loadings(fit: FittedModel) -> Table:
    """Standardised, in the variables' own order."""
    unit = fit.standardized()
    frame = unit.loadings.assign(communality=unit.communalities, uniqueness=unit.uniquenesses)
    return Table.unitless("Standardised loadings", of_measured(fit, frame), most=MOST_ROWS)


def sorted_loadings(fit: FittedModel, errors: StandardErrors | None, is_general: Array) -> Table:
    """Factor by factor, largest first. The model's own zeros are left empty.

    A variable goes with a factor that `is_general` (k,) only if it has no group factor.
    """
    frame, factors = loadings(fit).frame, list(fit.factors)
    sizes = np.abs(frame[factors].to_numpy())
    least = GROUP_LOADING if is_general.any() else MAIN_LOADING
    ranks = np.where(is_general, sizes.clip(max=least if fit.model.is_exploratory else 0), sizes)
    is_largest = ranks == ranks.max(axis=1, keepdims=True, initial=0)
    is_main = (is_largest | is_general) & (sizes >= least)
    rows = _by_main_factor(ranks, len(fit.measured))
    marked = pd.DataFrame(is_main, frame.index, factors).iloc[rows]
    lower = upper = None
    caption = "Standardised loadings, sorted"
    if errors is not None:
        ends = wald_interval(
            frame[factors], of_measured(fit, errors.standardized().loadings), PROB, errors.df
        )
        lower, upper = (end.iloc[rows] for end in ends)
        caption += f", with {PROB:.0%} intervals"
    is_absent = (frame[factors] == 0).iloc[rows] & (not fit.model.is_exploratory)
    marks = "main loading is marked, if it reaches"
    if is_general.any():
        marks = "general loading and main group loading are marked, if they reach"
    return Table.unitless(
        f"{caption}. Each variable's {marks} {least}.",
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
    lower, upper = correlation_intervals(fit, errors, PROB)
    caption = f"Factor correlations, with {PROB:.0%} intervals"
    return Table.unitless(caption, frame, lower=lower, upper=upper)


def correlation_intervals(
    fit: FittedModel, errors: StandardErrors, prob: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The factor correlations' intervals: symmetric in Fisher's z, and so within ±1."""
    inside = fit.factor_correlation.where(fit.factor_correlation.abs() < 1)
    lower, upper = wald_interval(
        np.arctanh(inside), errors.factor_correlation / (1 - inside**2), prob, errors.df
    )
    return np.tanh(lower), np.tanh(upper)


def variance_explained(fit: FittedModel) -> Table:
    return Table.unitless("Variance explained, standardised", fit.variance_explained)


def thresholds(fit: FittedModel) -> Table:
    return Table.unitless(THRESHOLDS, fit.thresholds, blank=fit.thresholds.isna(), most=MOST_ROWS)


def reliability(coefficients: pd.DataFrame, determinacy: pd.Series) -> Table:
    """`coefficients` are the result of `reliability`."""
    names = ["omega", "omega_hierarchical", "alpha", "ave"]
    if np.allclose(coefficients["omega"], coefficients["omega_hierarchical"], equal_nan=True):
        names.remove("omega_hierarchical")
    if coefficients["ecv"].notna().any():
        names.append("ecv")
    frame = coefficients[names].assign(determinacy=determinacy, items=coefficients["n_items"])
    if (coefficients["reversed"] != "").any():
        frame["reversed"] = coefficients["reversed"]
    return Table.unitless(
        f"Reliability of the sum of each factor's items, from 0 to 1, with {PROB:.0%} intervals",
        frame,
        blank=coefficients[names].isna(),
        headings={"omega_hierarchical": "omega hierarchical", "ave": "AVE", "ecv": "ECV"},
    ).with_intervals(coefficients)


def parameters(fit: FittedModel) -> Table:
    """`Fit.table`, with each parameter written as in the model syntax."""
    return _as_terms(fit, estimates_table(fit, robust=True, prob=PROB), "Estimates")


def paths(fit: FittedModel) -> list[Table]:
    """The regressions, the outcomes' R² and the defined parameters, if the model has any."""
    if not (fit.has_paths or fit.model.definitions):
        return []
    listed = estimates_table(fit, robust=True, prob=PROB)
    op, lhs, rhs = listed["op"], listed["lhs"], listed["rhs"]
    columns = [name for name in fit.names if name not in fit.measured]
    of_columns = (lhs.isin(columns) | rhs.isin(columns)) & (lhs != rhs) & (listed["se"] != 0)
    kinds = {
        "Regressions": op == REGRESSION,
        "Covariances": (op == COVARIANCE) & of_columns,
        "Defined parameters": op == DEFINITION,
    }
    found = [_as_terms(fit, listed[rows], kind) for kind, rows in kinds.items() if rows.any()]
    shares = r_squared(fit)
    shares = shares[shares.index.isin(lhs[op == REGRESSION], level=-1)]
    caption = "The proportion of each outcome's variance that is explained"
    if fit.stated.has_feedback:
        caption += ". Inside a feedback loop R² is no such proportion, and can be negative"
    return [*found, Table.unitless(caption, shares.to_frame("R²"))] if len(shares) else found


def _as_terms(fit: FittedModel, listed: pd.DataFrame, kind: str) -> Table:
    """Some rows of `estimates_table`. A defined parameter belongs to no group."""
    listed = listed.assign(
        group=listed["group"].astype(object).mask(listed["op"] == DEFINITION, "")
    )
    terms = listed["lhs"].astype(str) + " " + listed["op"] + " " + listed["rhs"].astype(str)
    index = [terms.str.strip().rename("parameter")]
    listed = listed.set_index(["group", *index] if fit.labels.is_grouped else index)
    listed = listed.rename(columns={"standardized": "standardised", "p_value": "p"})
    return Table(
        f"{kind}, unstandardised with {PROB:.0%} intervals and Wald tests; and standardised",
        listed[["estimate", "se", "z", "p", "standardised"]],
        formats={"z": display.decimals, "p": display.p_cell, "standardised": display.decimals},
        lower=listed["lower"].to_frame("estimate"),
        upper=listed["upper"].to_frame("estimate"),
        blank=pd.DataFrame(dict.fromkeys(["se", "z", "p"], listed["se"] == 0)),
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
