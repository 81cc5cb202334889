"""The ladder of measurement invariance."""

import warnings
from dataclasses import replace
from itertools import pairwise
from typing import Any

import pandas as pd

from fa_pymc import display
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.problems import as_model
from fa_pymc.workflow.selection.nesting import difference_test
from fa_pymc.workflow.selection.ranking import Comparison, comparison_table, fit_flags

LADDER = {
    "configural": (),
    "metric": ("loadings",),
    "scalar": ("loadings", "intercepts"),
    "strict": ("loadings", "intercepts", "residuals"),
}
REJECTED = 0.05  # the p-value of a step's difference test
CFI_DROP = 0.01  # the customary limit on a step's fall in CFI (Cheung and Rensvold, 2002)
INDICES = ("chi_square", "df", "p_value", "cfi", "tli", "rmsea", "srmr", "aic", "bic")
SCALED_INDICES = ("chi_square_scaled", "p_value_scaled", "cfi_scaled", "rmsea_scaled")
TESTS = ("chi_square", "df", "chi_square_diff", "df_diff", "p_diff", "p_diff_scaled")
OF_FIT = ("cfi", "cfi_diff", "rmsea", "srmr", "cfi_scaled", "rmsea_scaled", "bic", "flags")


class Ladder(Comparison):
    """It shows its main columns, in two tables."""

    def presentation(self) -> list[display.Part]:
        tables = [
            comparison_table(caption, self, {name: name for name in names})
            for caption, names in [("Each step against the one above", TESTS), ("Fit", OF_FIT)]
        ]
        return [*tables, *self.attrs.get("verdict", [])]


def invariance(
    data: Any,
    model: Any,
    group: Any = None,
    *,
    weights: Any = None,
    min_uniqueness: float = 1e-6,
    random_seed: Seed = 0,
) -> pd.DataFrame:
    """Fit a model in groups with more and more held equal, and test each step.

    `model` is a text or a `FactorModel`, whose `partial` frees single parameters at every step.
    `group` names the column, unless the model does. The other arguments are those of `fit`.

    Returns
    -------
    DataFrame
        Rows `configural` (nothing equal), `metric` (loadings), `scalar` (and intercepts) and
        `strict` (and residual variances); the last two need the means. Beside the tests and
        indices of fit, `chi_square_diff`, `df_diff`, `p_diff`, `cfi_diff` and `rmsea_diff`
        compare each row with the one above. Columns that end in `_scaled` hold for rows that are
        not Gaussian, and need the rows. `attrs["verdict"]` says where invariance fails, by those
        where there are any.
    """
    base = as_model(model)
    if group is None and base.group is None:
        raise ValueError("invariance needs group=, the name of the column that holds the groups.")
    base = replace(base, group=base.group if group is None else group, equal=())
    moments = observe(data, base, weights).moments
    fits = {
        step: fit_model(
            moments, replace(base, equal=equal), floor=min_uniqueness, rng=as_rng(random_seed)
        )
        for step, equal in LADDER.items()
        if moments.pooled.has_mean or "intercepts" not in equal
    }
    if failed := [step for step, fit in fits.items() if not fit.converged]:
        message = f"The {display.listing(failed)} fit did not converge: see flags."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return ladder_table(fits)


def ladder_table(fits: dict[str, Fit]) -> Comparison:
    records = {
        step: {name: getattr(fit.indices, name) for name in INDICES + SCALED_INDICES}
        for step, fit in fits.items()
    }
    for above, step in pairwise(fits):
        test = difference_test(narrow=fits[step], wide=fits[above])
        records[step] |= test.columns | {
            "cfi_diff": records[step]["cfi"] - records[above]["cfi"],
            "rmsea_diff": records[step]["rmsea"] - records[above]["rmsea"],
            "cfi_diff_scaled": records[step]["cfi_scaled"] - records[above]["cfi_scaled"],
        }
    table = Ladder(pd.DataFrame.from_dict(records, orient="index").rename_axis("step"))
    table["flags"] = [", ".join(fit_flags(fit)) for fit in fits.values()]
    failing = _first_failing(table)
    table.attrs["first_failing"] = list(failing.values())
    table.attrs["verdict"] = _verdict(table, failing, fits["configural"])
    return table


def _first_failing(table: pd.DataFrame) -> dict[str, str | None]:
    """The first step to fail, or None, by the difference tests and then by the fall in CFI."""
    kind, p_values, cfi_changes = "", table["p_diff"], table["cfi_diff"]
    if table["p_diff_scaled"][p_values.notna()].notna().all():
        kind, p_values, cfi_changes = "scaled ", table["p_diff_scaled"], table["cfi_diff_scaled"]
    criteria = {
        f"the {kind}difference tests (p < {REJECTED:g})": p_values < REJECTED,
        f"the fall in {kind}CFI (over {CFI_DROP:g})": cfi_changes < -CFI_DROP,
    }
    return {name: fails.idxmax() if fails.any() else None for name, fails in criteria.items()}


def _verdict(table: pd.DataFrame, failing: dict[str, str | None], configural: Fit) -> list[str]:
    model: FactorModel = configural.model
    lines = [f"By {display.visible(model.group)}: {configural.data.describe()}."]
    for criterion, step in failing.items():
        if step is not None:
            lines.append(f"By {criterion}, the first step to fail is {step}.")
        else:
            lines.append(f"By {criterion}, no step fails.")
    if any(failing.values()):
        lines.append(
            "modification_indices(equalities=True) on that step's fit shows which parameters "
            "differ, and partial= frees them."
        )
    if (flagged := table.index[table["flags"] != ""]).size:
        lines.append(f"Distrust the tests that involve {display.listing(flagged)}: see flags.")
    return lines
