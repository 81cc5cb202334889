"""The factors' means across groups or occasions, with their differences and effect sizes."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.spec.scales import standard_deviations, with_variances
from fa_pymc.spec.syntax import DEGREES_OF_FREEDOM, INTERCEPT
from fa_pymc.workflow.fitting.fitted_model import FittedModel
from fa_pymc.workflow.fitting.standard_errors import (
    cell_errors,
    delta_method,
    wald_interval,
    wald_test,
    why_no_errors,
)
from fa_pymc.workflow.fitting.tables import PROB

MEANING = (
    "Each mean is tested against that of the first group or occasion. Cohen's d is their "
    "difference over the factor's pooled standard deviation. For a factor that has predictors, or "
    "loads on another factor, the table gives its intercept."
)


def latent_means(
    fit: FittedModel, prob: float = PROB, series: Iterable[tuple] | None = None
) -> pd.DataFrame:
    """A row for each factor and group, but for factors whose means are all fixed.

    Each of `series` names one factor at every occasion. By default each factor stands alone.
    """
    table, found = fit.stated, []
    op, group, row, _ = table.cells
    for names in [(name,) for name in fit.factors] if series is None else series:
        rows = [len(fit.names) + table.factors.index(name) for name in names]
        cells = np.concatenate([np.flatnonzero((op == INTERCEPT) & (row == j)) for j in rows])
        if len(cells) > 1 and table.is_estimated[cells].any():
            found.append(_compared(fit, cells, prob)[np.isin(group[cells], fit.shown_groups)])
    return pd.concat(found, ignore_index=True) if found else pd.DataFrame()


def _compared(fit: FittedModel, cells: Array, prob: float) -> pd.DataFrame:
    """The means in `cells`, each against the first."""
    table = fit.stated
    _, group, row, _ = table.cells.take(cells)
    sizes = np.array([own.n_obs for own in fit.data.groups.values()])[group]

    def spreads(values: Array) -> Array:
        """The factor's standard deviations, which a t distribution lacks if ν ≤ 2."""
        nu = values[..., table.cells.op == DEGREES_OF_FREEDOM]
        found = standard_deviations(table, with_variances(table, values))[..., group, row]
        return np.where((nu > 2).all(axis=-1, keepdims=True), found, np.nan)

    def differences(values: Array) -> Array:
        return values[..., cells] - values[..., cells[:1]]

    def effect_sizes(values: Array) -> Array:
        pooled = np.average(spreads(values) ** 2, axis=-1, weights=sizes, keepdims=True)
        return differences(values) / np.sqrt(pooled)

    means, errors = fit.values[cells], cell_errors(fit, robust=True)[cells]
    of_differences = of_effects = np.full(len(cells), np.nan)
    if not why_no_errors(fit):
        delta = delta_method(fit, robust=True)
        of_differences = delta.errors(
            differences, standard_deviations(table, fit.values)[group, row]
        )
        of_effects = delta.errors(effect_sizes)
    is_tested = (of_differences > 0) & ~np.isnan(errors + errors[0])
    test = wald_test(differences(fit.values), of_differences * is_tested, fit.error_df)
    d = np.where(cells == cells[0], np.nan, effect_sizes(fit.values))
    lower, upper = wald_interval(means, errors, prob, fit.error_df)
    d_lower, d_upper = wald_interval(d, np.where(is_tested, of_effects, np.nan), prob, fit.error_df)
    return pd.DataFrame(
        {
            "factor": [table.factors[j - len(fit.names)] for j in row],
            "group": [fit.data.labels[g] if fit.data.is_grouped else None for g in group],
            **{"estimate": means, "se": errors, "lower": lower, "upper": upper},
            **test,
            **{"d": d, "d_lower": d_lower, "d_upper": d_upper},
        }
    )


def means_table(means: pd.DataFrame, model: str = "in this model") -> display.Table | None:
    """How `latent_means` is shown, if it has any rows. `model` says where they come from."""
    if means.empty:
        return None
    rows = means.set_index(["factor", "group"] if means["group"].notna().any() else "factor")
    frame = rows[["estimate", "se", "z", "p_value", "d"]].set_axis(
        ["mean", "se", "z", "p", "d"], axis=1
    )
    ends = rows.rename(columns={"lower": "mean_lower", "upper": "mean_upper"})
    is_first = rows["d"].isna() & rows["z"].isna()
    return display.Table(
        f"Latent means {model}, unstandardised, with effect sizes and {PROB:.0%} intervals",
        frame,
        formats={"z": display.decimals, "p": display.p_cell, "d": display.decimals},
        blank=pd.DataFrame({"se": rows["se"] == 0} | dict.fromkeys(["z", "p", "d"], is_first)),
        most=None,
    ).with_intervals(ends)


def explained(table: display.Table | None) -> list[display.Part]:
    return [] if table is None else [table, MEANING]
