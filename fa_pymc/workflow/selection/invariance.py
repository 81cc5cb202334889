"""The sequence of tests of measurement invariance."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from fa_pymc import display, progress
from fa_pymc.data.arrays import Names
from fa_pymc.data.distortion import could_cause_difference
from fa_pymc.data.groups import GroupedMoments, asked_variables
from fa_pymc.data.items import LONG_SCALE, are_half, has_few_values
from fa_pymc.data.missing_codes import Excerpt
from fa_pymc.inference.few_clusters import too_few_clusters
from fa_pymc.inference.indices import Indices
from fa_pymc.optimize.solve import FEW_STARTS
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.syntax import LOADING, THRESHOLD, plain_spelling
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, fit_model
from fa_pymc.workflow.fitting.latent_means import explained, latent_means, means_table
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.problems import as_model, check_sizes
from fa_pymc.workflow.selection.invariance_steps import StepModel, why_untestable
from fa_pymc.workflow.selection.invariance_verdict import (
    STEPS,
    InvarianceVerdict,
    has_scaled_tests,
    judge,
    lacking_scaled_tests,
    reversed_items,
    with_selective_dropout,
)
from fa_pymc.workflow.selection.occasions import Occasions
from fa_pymc.workflow.selection.ranking import (
    Comparison,
    DifferenceTest,
    column_beside,
    comparison_table,
    difference_test,
    fit_flags,
)

INDICES = ("chi_square", "df", "p_value", "cfi", "tli", "rmsea", "srmr", "aic", "bic")
SCALED_INDICES = ("chi_square_scaled", "p_value_scaled", "cfi_scaled", "rmsea_scaled")
ROBUST_INDICES = ("cfi_robust", "tli_robust", "rmsea_robust")
# "{}" is where a scaled column has its suffix.
TESTS = ("chi_square{}", "df", "chi_square_diff{}", "df_diff", "p_diff{}")
OF_FIT = ("cfi{}", "cfi_diff{}", "rmsea{}", "srmr", "bic", "flags")
SIMILAR_SRMR = 0.01  # a factor with the wrong sign or indicators in some group adds far more
CLEARLY_APART = 0.001  # p; a spread that is barely significant is still a poor divisor
MOST_CATEGORIES = 12  # a scale from 0 to 10, and the same from 1 to 11


class InvarianceTable(Comparison):
    """It shows the columns that its verdict rests on, in two tables."""

    def presentation(self) -> list[display.Part]:
        suffixes = ["_scaled"] if has_scaled_tests(self) else []
        if not suffixes or lacking_scaled_tests(self):
            suffixes.append("")
        tables = []
        for suffix in suffixes:
            for caption, columns in [("Each step against the one above", TESTS), ("Fit", OF_FIT)]:
                names = [column_beside(column, suffix, self) for column in columns]
                tables.append(comparison_table(caption, self, {name: name for name in names}))
        return [*tables, *self.attrs.get("verdict", []), *explained(self.means)]

    @property
    def means(self) -> display.Table | None:
        return means_table(pd.DataFrame(self.attrs.get("means", [])), "under scalar invariance")


@dataclass(frozen=True, eq=False)
class Ladder:
    """`table` has a row for each step, and `by_group` the configural model's fit in each group."""

    table: InvarianceTable
    by_group: pd.DataFrame
    verdict: InvarianceVerdict


@progress.shown("Testing invariance")
def invariance(
    data: Any,
    model: Any,
    group: Any = None,
    waves: Any = None,
    *,
    weights: Any = None,
    cluster: Any = None,
    min_uniqueness: float = 1e-6,
    random_seed: Seed = 0,
) -> pd.DataFrame:
    """Fit a model with more and more held equal across groups or over time, and test each step.

    `model` is model syntax, or a `FactorModel` whose `partial` frees parameters at every step.
    A label or `==` holds within each group and occasion, and not across them as it does in `fit`.
    Regressions of the factors or their indicators stay free; any other observed outcome is refused.
    Arguments that are not described here are those of `fit`.

    Parameters
    ----------
    group : str, optional
        The column of groups, unless the model names it.
    waves : sequence, optional
        A factor's name, or a list of names, for each occasion. Their indicators correspond in
        order, and an item's residuals correlate over time. With `group` too, each step holds its
        parameters equal in all the groups and at all the occasions.

    Returns
    -------
    DataFrame
        Rows `configural` (nothing equal), `thresholds` (for ordinal items), `metric` (and
        loadings), `scalar` (and intercepts) and `strict` (and residual variances); the last two
        need the means. Beside the tests and indices of fit, `chi_square_diff`, `df_diff`,
        `p_diff`, `cfi_diff` and `rmsea_diff` compare each row with the one above. Columns that
        end in `_scaled` or `_robust` allow for non-normality, and need the observations; where
        they exist, the verdict rests on them.

        Its `attrs` have the `verdict` in sentences; the steps that are `holding`; the one that is
        `failing`, or None; the tests of the parameters that are `differing` significantly at that
        step; the configural model's fit `by_group`; the factors' `means`, if scalar invariance
        holds; and each step's `syntax`, which `fit` and `sample` take.
    """
    base = as_model(model)
    base = replace(base, group=base.group if group is None else group)
    if base.group is None and waves is None:
        raise ValueError(
            "invariance needs group=, the name of the column that holds the groups; or waves=, "
            "the factors at each occasion."
        )
    occasions = Occasions.of(waves, base.text).items(base.text) if base.is_text else []
    moments = observe(data, replace(base, equal=()), weights, cluster, occasions=occasions).moments
    return fit_ladder(moments, base, waves, min_uniqueness, random_seed).table


def fit_ladder(
    moments: GroupedMoments, model: FactorModel, waves: Any, floor: float, seed: Seed
) -> Ladder:
    """`invariance` for moments. The model's own `equal` is not used."""
    if refusal := why_untestable(model):
        raise ValueError(refusal)
    check_sizes(moments, model)

    step = StepModel.configural(moments, model, waves)
    steps, fits = {"configural": step}, dict[str, Fit]()
    fitted = partial(_fitted, floor=floor, seed=seed, earlier=fits)
    fits["configural"] = fitted(moments, step.model())
    opposite = reversed_items(step, fits["configural"])
    for name, (kind, _) in STEPS.items():
        if kind == "intercepts" and not step.has_mean:
            break
        if kind == "loadings" and opposite.keys() & step.ordinal:
            break  # equal loadings would need a negative scale factor
        step = replace(step, equal=(*step.equal, kind))
        if kind == "intercepts":
            step = replace(step, tied=_without_unit(step, fits["configural"]))
        if step.ordinal or kind != "thresholds":
            steps[name], fits[name] = step, fitted(moments, step.model())
    if failed := [name for name, fit in fits.items() if not fit.converged]:
        message = f"The {display.listing(failed)} fit did not converge: see flags."
        display.warn(message, ConvergenceWarning)
    by_group = {
        label: fitted(_alone(moments, number), steps["configural"].model(number)).indices
        for number, label in enumerate(moments.labels if moments.is_grouped else ())
    }

    table = _table_of_steps(fits)
    untested = table.index[(table["df_diff"] > 0) & table["p_diff"].isna()]
    if moments.pooled.clustering and len(untested) and not failed:
        reason = fits[untested[0]].indices.unavailable or f"the {untested[0]} step has none"
        raise ValueError(f"With clusters, invariance needs scaled tests, but {reason}.")
    verdict = with_selective_dropout(judge(table, steps, fits, by_group, opposite), moments.items)
    doubt = _skew_as_cause(moments, Occasions.of(waves, model.text).items(model.text), verdict)
    verdict = replace(verdict, sentences=(*verdict.sentences, *doubt))
    records = {label: _record(indices) for label, indices in by_group.items()}
    by = [display.visible(model.group)] * moments.is_grouped + ["occasion"] * (waves is not None)
    table.attrs = {
        "verdict": [
            f"By {' and '.join(by)}: {moments.describe()}.",
            *_shifted_coding(moments),
            *_not_compared(step, fits["configural"].categories),
            *_lines(verdict, model),
            *too_few_clusters(moments),
        ],
        "first_failing": list(verdict.first_failing.values()),
        "holding": list(verdict.holding),
        "failing": verdict.failing,
        "differing": [asdict(release) for release in verdict.differing],
        "by_group": records,
        "means": _means(fits["scalar"], model, waves, verdict)
        if "scalar" in verdict.holding
        else [],
        "syntax": {name: fit.model.definition for name, fit in fits.items()},
    }
    if moments.items is not None and moments.items.coding.reason:
        table.attrs["verdict"].insert(1, moments.items.coding.describe())
    return Ladder(table, pd.DataFrame.from_dict(records, "index").rename_axis("group"), verdict)


def _fitted(
    data: GroupedMoments, model: FactorModel, floor: float, seed: Seed, earlier: dict[str, Fit]
) -> Fit:
    """From one start, if the configural model had one clear optimum and this fits about as well.

    A rival optimum could then gain little. Factors that correlate perfectly are no sign of one.
    Otherwise the search is that of `fit`.
    """
    search = partial(fit_model, data, model, floor=floor)
    configural = earlier.get("configural")
    if configural and _has_one_optimum(configural):
        fit = search(n_starts=1, rng=as_rng(seed))
        if _has_one_optimum(fit) and fit.indices.srmr < configural.indices.srmr + SIMILAR_SRMR:
            return fit
    return search(rng=as_rng(seed))


def _has_one_optimum(fit: Fit) -> bool:
    is_of_factors = all(set(names) <= set(fit.factors) for names in fit.singular)
    is_unanimous = bool(fit.singular) and fit.found[0, 1] == fit.n_starts
    is_clear = fit.n_starts <= FEW_STARTS or is_unanimous
    return bool(is_clear and is_of_factors and fit.converged and not fit.heywood)


def _without_unit(scalar: StepModel, configural: Fit) -> frozenset[str]:
    """The items of the factors whose unit the scalar model leaves open in some group or occasion.

    Binary items carry a unit over only by how far their difficulties, threshold over loading, lie
    apart. If those are alike in one place, extreme scale factors fit any thresholds in the others.
    """
    if not scalar.binary_factors or not configural.converged:
        return frozenset()
    rows, found = scalar.estimates(configural.table()), set[str]()
    rows = rows[rows["first"].map(scalar.held.__contains__)]
    for factor, items in scalar.binary_factors.items():
        loadings = rows[(rows["op"] == LOADING) & (rows["first"].str[0] == factor)]
        pairs = rows[(rows["op"] == THRESHOLD) & (rows["se"] > 0)].merge(
            loadings, on=["group", "occasion", "item"]
        )
        for _, own in pairs.groupby(["group", "occasion"], dropna=False, sort=False):
            cut, cut_se, loading, se = (
                own[["estimate_x", "se_x", "estimate_y", "se_y"]].to_numpy().T
            )
            common = np.sum(cut * loading / cut_se**2) / np.sum((loading / cut_se) ** 2)
            spread = np.sum((cut - common * loading) ** 2 / (cut_se**2 + (common * se) ** 2))
            if chdtrc(len(own) - 1, spread) > CLEARLY_APART:
                found.update(items)
    return frozenset(found)


def _alone(data: GroupedMoments, group: int) -> GroupedMoments:
    """One group's data, without the columns that it was not asked."""
    moments, is_asked = data.groups[data.labels[group]], data.is_asked[group]
    asked, items = asked_variables(moments), data.items and data.items.of_group(group)
    if items is not None and not is_asked.all():
        coding = items.coding.in_order(asked.names)
        items = replace(items, coding=coding, values=items.values[:, is_asked])
    return GroupedMoments({None: asked}, items=items)


def _shifted_coding(data: GroupedMoments) -> list[str]:
    """A sentence if one group lacks every item's lowest category, and another its highest."""
    if data.items is not None:
        is_ordinal = data.items.coding.is_ordinal
        groups = [np.where(is_ordinal, own.values, np.nan) for own in data.items.by_group]
        groups = [np.where(own >= 0, own, np.nan) for own in groups]
    else:
        sources = [own.source for own in data.groups.values() if own.source]
        groups = [Excerpt.of(source.first_chunk().values).rows for source in sources]
    if sum(len(rows) > 0 for rows in groups) < max(len(data.groups), 2):
        return []
    frames = [pd.DataFrame(rows) for rows in groups]
    is_item = pd.concat(frames).nunique().between(3, MOST_CATEGORIES) & data.is_asked.all(axis=0)
    if is_item.sum() < 3:
        return []
    lowest = np.array([frame.min()[is_item] for frame in frames])
    highest = np.array([frame.max()[is_item] for frame in frames])
    high = list(compress(data.labels, (lowest > lowest.min(axis=0)).all(axis=1)))
    low = list(compress(data.labels, (highest < highest.max(axis=0)).all(axis=1)))
    if not (high and low) or high == low:
        return []
    return [
        f"The coding probably differs between the groups: no item has its lowest response in "
        f"{display.listing(high)}, and none its highest in {display.listing(low)}. Check the "
        "coding first, since such a shift looks like a difference in the factors' means."
    ]


def _skew_as_cause(
    data: GroupedMoments, occasions: Sequence[Names], verdict: InvarianceVerdict
) -> list[str]:
    """A sentence if a step may fail only because rating scales were treated as continuous."""
    sources = [own.source for own in data.groups.values() if own.source]
    if data.items is not None or not sources or verdict.failing not in ("metric", "strict"):
        return []
    spellings, step = [*map(plain_spelling, data.pooled.names)], STEPS[verdict.failing]
    columns = occasions or [data.pooled.names]
    places = [[spellings.index(plain_spelling(name)) for name in own] for own in columns]
    parts = [one.first_chunk().values[:, at] for one in sources for at in places]
    is_item = has_few_values(np.vstack(parts), LONG_SCALE)
    parts = [part[:, is_item] for part in parts]
    if not (are_half(is_item) and could_cause_difference(parts, step.kind)):
        return []
    return [
        f"The items are skewed and the means of the {verdict.across} differ, which by itself "
        f"can make {step.parameters} seem to differ. To rule that out, treat the items as ordinal."
    ]


def _not_compared(step: StepModel, categories: dict[Any, list[Any]]) -> list[str]:
    """Sentences on the items and the categories that are missing somewhere."""
    lines = []
    compared = {one.term.lhs for own in step.compared.values() for one in own}
    unasked = [name for name, asked in step.asked.items() if not asked.all()]
    if alone := [name for name in unasked if step.asked[name].sum() < 2 and name not in compared]:
        lines.append(
            f"Only one group was asked {display.listing(alone)}, so that is never compared. "
            "The results below apply to the other items only."
        )
    if unasked := [name for name in unasked if name not in alone]:
        lines.append(
            f"Only the groups that were asked {display.listing(unasked)} are compared on that."
        )
    matched = Counter(one.term.lhs for one in step.parameters if one.kind == "thresholds")
    items = [name for name, own in categories.items() if matched[str(name).strip()] < len(own) - 1]
    if items:
        lines.append(
            f"Some category of {display.listing(items)} is not observed in all the {step.across}, "
            "so the thresholds beside it stay free."
        )
    return lines


def _means(
    fit: Fit, model: FactorModel, waves: Any, verdict: InvarianceVerdict
) -> list[dict[str, Any]]:
    """A factor is compared over all its occasions, if scalar invariance was tested for it."""
    repeated = Occasions.of(waves, model.text).series if waves is not None else ()
    series = dict.fromkeys(
        next((names for names in repeated if factor in names), (factor,)) for factor in fit.factors
    )
    tested = [names for names in series if not set(names) & set(verdict.untested)]
    return latent_means(fit, series=tested).to_dict("records")


def _record(indices: Indices) -> dict[str, float]:
    return {name: getattr(indices, name) for name in INDICES + SCALED_INDICES + ROBUST_INDICES}


def _table_of_steps(fits: dict[str, Fit]) -> InvarianceTable:
    records = {step: _record(fit.indices) for step, fit in fits.items()}

    def cfi(step: str, column: str) -> float:
        """A model with 0 df reports no CFI, but it fits perfectly."""
        return records[step][column] if records[step]["df"] > 0 else 1.0

    for above, step in pairwise(fits):
        test = DifferenceTest(np.nan, fits[step].df - fits[above].df)
        if test.df > 0:
            test = difference_test(narrow=fits[step], wide=fits[above])
        if not fits[step].family.has_likelihood:  # then the only test is the scaled one
            test = replace(test, chi_square_scaled=test.chi_square)
        records[step] |= test.columns | {
            "cfi_diff": records[step]["cfi"] - cfi(above, "cfi"),
            "rmsea_diff": records[step]["rmsea"] - records[above]["rmsea"],
            "cfi_diff_scaled": records[step]["cfi_scaled"] - cfi(above, "cfi_scaled"),
            "cfi_diff_robust": records[step]["cfi_robust"] - cfi(above, "cfi_robust"),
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
