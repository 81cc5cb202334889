"""The ladder of measurement invariance."""

import re
import warnings
from dataclasses import asdict, dataclass, fields, replace
from itertools import pairwise
from math import isnan
from typing import Any

import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Names
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.inference.indices import Indices
from fa_pymc.spec.constraints import Equality
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING, Term
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.terms import FREE, Text, equalities_of, text_table
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.problems import as_model
from fa_pymc.workflow.selection.invariance_verdict import (
    STEPS,
    InvarianceVerdict,
    has_scaled_tests,
    judge,
    lacking_scaled_tests,
)
from fa_pymc.workflow.selection.ranking import (
    Comparison,
    comparison_table,
    difference_test,
    fit_flags,
)

INDICES = ("chi_square", "df", "p_value", "cfi", "tli", "rmsea", "srmr", "aic", "bic")
SCALED_INDICES = ("chi_square_scaled", "p_value_scaled", "cfi_scaled", "rmsea_scaled")
# "{}" is where a scaled column has its suffix.
TESTS = ("chi_square{}", "df", "chi_square_diff{}", "df_diff", "p_diff{}")
OF_FIT = ("cfi{}", "cfi_diff{}", "rmsea{}", "srmr", "bic", "flags")


class InvarianceTable(Comparison):
    """It shows the columns that its verdict rests on, in two tables."""

    def presentation(self) -> list[display.Part]:
        suffixes = ["_scaled"] if has_scaled_tests(self) else []
        if not suffixes or lacking_scaled_tests(self):
            suffixes.append("")
        tables = []
        for suffix in suffixes:
            for caption, columns in [("Each step against the one above", TESTS), ("Fit", OF_FIT)]:
                names = [column.format(suffix) for column in columns]
                tables.append(comparison_table(caption, self, {name: name for name in names}))
        return [*tables, *self.attrs.get("verdict", [])]


@dataclass(frozen=True, eq=False)
class Ladder:
    """`table` has a row for each step, and `by_group` the configural model's fit in each group."""

    table: InvarianceTable
    by_group: pd.DataFrame
    verdict: InvarianceVerdict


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
    A label or `==` holds within each group, and not across them as it does in `fit`. `group` names
    the column, unless the model does. The other arguments are those of `fit`. Regressions of the
    factors or their indicators stay free in each group; any other observed outcome is refused.

    Returns
    -------
    DataFrame
        Rows `configural` (nothing equal), `metric` (loadings), `scalar` (and intercepts) and
        `strict` (and residual variances); the last two need the means. Beside the tests and
        indices of fit, `chi_square_diff`, `df_diff`, `p_diff`, `cfi_diff` and `rmsea_diff`
        compare each row with the one above. Columns that end in `_scaled` hold for data that are
        not Gaussian, and need the observations; where they exist, the verdict rests on them.

        Its `attrs` have the `verdict` in sentences; the steps that are `holding`; the one that is
        `failing`, or None; the tests of the parameters that are `differing` significantly at that
        step; and the configural model's fit `by_group`.
    """
    base = as_model(model)
    if group is None and base.group is None:
        raise ValueError("invariance needs group=, the name of the column that holds the groups.")
    base = replace(base, group=base.group if group is None else group)
    moments = observe(data, base, weights).moments
    return fit_ladder(moments, base, min_uniqueness, random_seed).table


def why_untestable(model: FactorModel) -> str:
    """Why the steps do not apply to this model; empty if they do."""
    if not model.is_text:
        return ""
    text = model.text
    for equality in equalities_of(text):
        if not any(equality.weights.keys() <= own for own in _labels_by_group(text)):
            return (
                f"invariance decides itself what is equal across the groups, but the == on line "
                f"{equality.line} joins labels of different groups. Drop it, or fit each step "
                "with equal=."
            )
    # The steps would take these columns' intercepts and variances for indicators'.
    outcomes = {term.lhs for term in text.regressions} - text.all_indicators - {*text.indicators}
    others = (outcomes | {*text.structural_columns}) - {*text.covariates}
    if not others:
        return ""
    return (
        "Invariance is tested for factors, their indicators and exogenous covariates, but the "
        f"model has more in {display.listing(sorted(others))}. Test its measurement part alone, or "
        "compare models with different equal=."
    )


def fit_ladder(moments: GroupedMoments, model: FactorModel, floor: float, seed: Seed) -> Ladder:
    """`invariance` for moments. The model's own `equal` is not used."""
    if refusal := why_untestable(model):
        raise ValueError(refusal)
    options = {field.name: getattr(model, field.name) for field in fields(model)}

    def fitted(data: GroupedMoments, **changes: Any) -> Fit:
        return fit_model(data, StepModel(**options | changes), floor=floor, rng=as_rng(seed))

    equal: tuple[str, ...] = ()
    fits = {"configural": fitted(moments, equal=equal)}
    for name, step in STEPS.items():
        equal += (step.kind,)
        if moments.pooled.has_mean or "intercepts" not in equal:
            fits[name] = fitted(moments, equal=equal)
    if failed := [step for step, fit in fits.items() if not fit.converged]:
        message = f"The {display.listing(failed)} fit did not converge: see flags."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    by_group = {
        label: fitted(GroupedMoments.single(own), group=None, equal=(), only_group=number).indices
        for number, (label, own) in enumerate(moments.groups.items())
    }

    table = _table_of_steps(fits)
    verdict = judge(table, fits, by_group)
    records = {label: _record(indices) for label, indices in by_group.items()}
    table.attrs = {
        "verdict": [
            f"By {display.visible(model.group)}: {moments.describe()}.",
            *_lines(verdict, model),
        ],
        "first_failing": list(verdict.first_failing.values()),
        "holding": list(verdict.holding),
        "failing": verdict.failing,
        "differing": [asdict(release) for release in verdict.differing],
        "by_group": records,
    }
    return Ladder(table, pd.DataFrame.from_dict(records, "index").rename_axis("group"), verdict)


def _record(indices: Indices) -> dict[str, float]:
    return {name: getattr(indices, name) for name in INDICES + SCALED_INDICES}


def _table_of_steps(fits: dict[str, Fit]) -> InvarianceTable:
    records = {step: _record(fit.indices) for step, fit in fits.items()}

    def cfi(step: str, column: str) -> float:
        """A model with 0 df reports no CFI, but it fits perfectly."""
        return records[step][column] if records[step]["df"] > 0 else 1.0

    for above, step in pairwise(fits):
        test = difference_test(narrow=fits[step], wide=fits[above])
        records[step] |= test.columns | {
            "cfi_diff": records[step]["cfi"] - cfi(above, "cfi"),
            "rmsea_diff": records[step]["rmsea"] - records[above]["rmsea"],
            "cfi_diff_scaled": records[step]["cfi_scaled"] - cfi(above, "cfi_scaled"),
        }
    table = InvarianceTable(pd.DataFrame.from_dict(records, orient="index").rename_axis("step"))
    table["flags"] = [", ".join(fit_flags(fit)) for fit in fits.values()]
    return table


def _lines(verdict: InvarianceVerdict, model: FactorModel) -> list[str]:
    lines = [verdict.criteria]
    if verdict.failing in STEPS:
        for criterion, step in verdict.first_failing.items():
            if step is not None:
                lines.append(f"By {criterion}, the first step to fail is {step}.")
    lines += verdict.sentences
    if advice := verdict.advice(lambda term: f"partial={[*model.partial, term]}"):
        lines += re.split("(?<=:) (?=first partial=)", advice)  # so that wrapping spares the code
    return lines


# What a model means at one step. In `fit`, as in lavaan, a label or a fixed value holds in all the
# groups at once, which would tie them before any step asked for it. Here only `equal` does so.


@dataclass(frozen=True, eq=False, repr=False)
class StepModel(FactorModel):
    """A model whose labels hold within each group, and across groups only as `equal` says.

    With `only_group`, it is the model of the group with that number, to be fitted by itself.
    """

    only_group: int | None = None

    def table(
        self, names: Names, groups: Names = (None,), cross_loadings: bool = False
    ) -> ParameterTable:
        if not self.is_text:
            return super().table(names, groups, cross_loadings)
        if self.only_group is not None:
            text, equalities = _of_one_group(self.text, self.only_group)
            return text_table(text, names, groups, cross_loadings, equalities)
        first, equalities = _of_one_group(self.text, 0)
        alone = text_table(replace(first, equal=()), names, (None,), False, equalities)
        codings = [{alone.cell_labels[cell] for cell in one.cells} for one in alone.codings]
        text, equalities = _with_labels_within_groups(self.text, len(groups), codings)
        text = _with_origin_and_unit_from_first_group(text, len(groups))
        return text_table(text, names, groups, cross_loadings, equalities)


def _labels_by_group(text: Text, n_groups: int = 1) -> list[set[str]]:
    n_groups = max(n_groups, *(len(term.labels) for term in text.terms))
    labelled = [term.labels for term in text.terms if term.labels]
    return [{labels[group % len(labels)] for labels in labelled} for group in range(n_groups)]


def _of_one_group(text: Text, group: int) -> tuple[Text, list[Equality]]:
    def own[T](entries: tuple[T, ...]) -> tuple[T, ...]:
        return (entries[group],) if len(entries) > 1 else entries

    terms = [replace(term, values=own(term.values), labels=own(term.labels)) for term in text.terms]
    labels = _labels_by_group(text, group + 1)[group]
    equalities = [one for one in equalities_of(text) if one.weights.keys() <= labels]
    return replace(text, terms=tuple(terms)), equalities


def _with_labels_within_groups(
    text: Text, n_groups: int, codings: list[set[str]]
) -> tuple[Text, list[Equality]]:
    """Each group gets its own copy of a label, unless `equal` holds its parameters equal.

    Parameters that share a label are one parameter, so `partial` frees them all by naming one.
    So it does with those that `==` joins, unless they are the labels of one of the `codings`.
    Once any of those is held equal, the coding of the first group sets the scale or origin of all.
    """
    named = [term for term in text.terms if text.is_partial(term)]
    freed = {label for term in named for label in term.labels if label}
    stated = equalities_of(text)
    joined = [{*one.weights} for one in stated if {*one.weights} not in codings]
    while joining := [labels for labels in joined if labels & freed and labels - freed]:
        freed = freed.union(*joining)
    held = {
        label
        for term in text.terms
        if text.kind(term) in text.equal
        for label in term.labels
        if label not in freed
    }

    def in_group(label: str, group: int) -> str:
        return f"{label} in group {group}" if label and label not in held else label

    terms = []
    for term in text.terms:
        labels = term.labels * n_groups if len(term.labels) == 1 else term.labels
        terms.append(replace(term, labels=tuple(map(in_group, labels, range(len(labels))))))
    equalities = [
        one._replace(weights={in_group(label, group): w for label, w in one.weights.items()})
        for group, labels in enumerate(_labels_by_group(text, n_groups))
        for one in stated
        if one.weights.keys() <= labels
        and not (group and {*one.weights} in codings and held & one.weights.keys())
    ]
    also_partial = [term for term in text.terms if freed.intersection(term.labels)]
    return replace(text, terms=tuple(terms), partial=(*text.partial, *also_partial)), equalities


def _with_origin_and_unit_from_first_group(text: Text, n_groups: int) -> Text:
    """A value that only sets a factor's unit or origin is freed in the later groups, if it can be.

    Equal loadings carry the unit to those groups, and equal intercepts the origin. Otherwise
    `f ~~ 1*f` would make the metric step a test of equal factor variances as well.
    """
    terms = []
    for term in text.terms:
        values = term.values
        if not values and text.unit_variance and term.op == COVARIANCE:
            values = (1.0,)  # as it is if this is a factor's variance, the only kind carried over
        fixed = replace(term, values=values)
        if len(values) == 1 and _is_fixed(fixed) and _is_carried_over(fixed, text):
            terms.append(replace(term, values=(*values, *[FREE] * (n_groups - 1))))
        else:
            terms.append(term)
    return replace(text, terms=tuple(terms))


def _is_carried_over(term: Term, text: Text) -> bool:
    indicators = text.indicators.get(term.lhs)
    if indicators is None:
        return False
    if term.op == INTERCEPT:
        intercepts = [one for one in text.terms if one.op == INTERCEPT and one.lhs in indicators]
        is_measured = any(name not in text.indicators for name in indicators)
        return "intercepts" in text.equal and is_measured and not any(map(_is_fixed, intercepts))
    if "loadings" not in text.equal:
        return False
    loadings = [one for one in text.terms if (one.lhs, one.op) == (term.lhs, LOADING)]
    markers = [one for one in loadings if _is_fixed(one) and any(one.values)]
    if not (loadings[0].values or text.unit_variance):
        markers.append(loadings[0])
    if term.op == LOADING:
        return markers == [term] and text.is_partial(term)
    return term.op == COVARIANCE and term.lhs == term.rhs and any(term.values) and not markers


def _is_fixed(term: Term) -> bool:
    return any(not isnan(value) for value in term.values)
