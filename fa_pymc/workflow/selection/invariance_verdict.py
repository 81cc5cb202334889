"""What the tests of invariance show, in words: for `invariance` and for the reports alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isclose
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd
from scipy.special import chdtrc

from fa_pymc.data.dropout import BIASED_MEANS, IF_BIASED, describe_dropout, selectively_missing
from fa_pymc.data.items import Items
from fa_pymc.display import listing, p_value, visible
from fa_pymc.inference.indices import ACCEPTABLE, REJECTED, Indices, bartlett_size
from fa_pymc.inference.row_scores import can_read_rows
from fa_pymc.spec.scales import Scaling, unit_of
from fa_pymc.spec.syntax import LOADING
from fa_pymc.workflow.fitting.printing import marker_notes
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.identification.study import unsupported_factors
from fa_pymc.workflow.selection.invariance_steps import Parameter, StepModel
from fa_pymc.workflow.selection.ranking import column_beside, describe_fit, fits_poorly

CFI_DROP = 0.01  # the customary limit on a step's fall in CFI (Cheung and Rensvold, 2002)
POOR_GROUP_CFI = 0.85  # below the limit for the whole model, since one group's CFI varies more
SAME_TEST = 1e-4  # two statistics this close, relatively, are one test under two names
CLEAR_SIGN = 3.0  # standard errors from 0, at which a loading's sign is beyond doubt


@dataclass(frozen=True)
class Release:
    """The score test for freeing one parameter in every group and occasion, as `partial` does.

    `mi` is by normal theory, unless items are ordinal. `p_value` is robust with the raw data,
    and is multiplied by the number of tests (Bonferroni).
    """

    term: str
    mi: float
    df: int
    chi_square: float
    p_value: float


def releases(
    step: StepModel, fit: Fit, among: list[Parameter], n_steps: int
) -> dict[Parameter, Release]:
    """A test for each of these parameters that `partial` could free, the largest `mi` first.

    A marker is tested like any other loading. The p-values allow for as many tests at each of
    `n_steps` steps.
    """
    table, shared = fit.family.tested_table(fit.stated), fit.problem.data
    scaling = Scaling.standardize(table, shared.center, shared.scale, for_score_tests=True)
    units, moves = unit_of(table.cells, scaling.units)[:, None], step.releases(table, among)
    hypotheses = [own / units for own in moves.values()]
    theta = scaling.theta_of(fit.values[: len(table.index)])
    tests = fit.family.joint_score_tests(fit.estimate, scaling, theta, hypotheses)
    if not fit.family.has_likelihood:  # its unscaled statistics are not comparable
        tests = [(robust, robust, df) for _, robust, df in tests]
    found = {
        one: Release(
            str(one), mi, df, robust, min(float(chdtrc(df, robust)) * len(tests) * n_steps, 1.0)
        )
        for one, (mi, robust, df) in zip(moves, tests)
        if df
    }
    return dict(sorted(found.items(), key=lambda pair: -pair[1].mi))


class Step(NamedTuple):
    """What a step newly holds equal: as `equal=` names it, and in words."""

    kind: str
    parameters: str


STEPS = {
    "thresholds": Step("thresholds", "thresholds"),
    "metric": Step("loadings", "loadings"),
    "scalar": Step("intercepts", "intercepts"),
    "strict": Step("residuals", "residual variances"),
}


def _level(step: str) -> str:
    return f"{step.removesuffix('s')} invariance"


@dataclass(frozen=True)
class InvarianceVerdict:
    """The conclusions, and the grounds for them.

    Attributes
    ----------
    criteria : str
        When a step fails.
    first_failing : dict
        The first step to fail, or None, by the difference tests and then by any fall in CFI.
    across : str
        What is compared: "groups", "occasions" or both.
    holding : tuple of str
        The steps at which invariance holds, wholly or in part.
    failing : str or None
        The first step to fail by either criterion; "configural" if that model does not fit, or
        has a factor that the data do not show.
    differing : tuple of Release
        That step's parameters whose tests are significant, the likeliest first.
    headline : str
        Empty if every step holds.
    untested : tuple of str
        The factors for which too few parameters are left equal to test anything.
    remedy : str
        What to do, if that is neither to free a parameter nor to change the model.
    doubt_on_means : str
        Why the latent means may be biased although scalar invariance holds, or empty.
    """

    criteria: str
    first_failing: dict[str, str | None]
    across: str
    sentences: tuple[str, ...] = ()
    holding: tuple[str, ...] = ()
    failing: str | None = None
    differing: tuple[Release, ...] = ()
    headline: str = ""
    untested: tuple[str, ...] = ()
    remedy: str = ""
    doubt_on_means: str = ""

    def advice(self, written: Callable[[str], str]) -> str:
        """What to do next. `written` gives the option that frees a term."""
        if self.failing is None or self.remedy:
            return self.remedy
        if self.failing == "configural":
            return f"Find a model that fits in all the {self.across} before comparing them."
        parameters = STEPS[self.failing].parameters
        if len(_differing_most(self.differing)) != 1:
            return f"Do not rely on comparisons of the {self.across} that need equal {parameters}."
        purpose = f"Before comparing the {self.across}"
        if self.failing == "strict" and "scalar" in self.holding:
            purpose = "For partial strict invariance"
        return (
            f"{purpose}, free the parameters that differ, one at a time: "
            f"first {written(self.differing[0].term)}."
        )


def has_scaled_tests(table: pd.DataFrame) -> bool:
    return bool(table["p_diff_scaled"].notna().any())


def lacking_scaled_tests(table: pd.DataFrame) -> list[str]:
    """The steps that have only an unscaled test."""
    return list(table.index[table["p_diff"].notna() & table["p_diff_scaled"].isna()])


def reversed_items(step: StepModel, configural: Fit) -> dict[str, str]:
    """The items whose loadings, against most of their factor's, change sign; and where they do."""
    signs: dict[str, dict[str, dict[str, bool]]] = {}  # by factor, place and item
    for row in step.estimates(configural.table()).to_dict("records"):
        is_clear = configural.converged and abs(row["estimate"]) > CLEAR_SIGN * row["se"]
        if is_clear and row["op"] == LOADING and row["first"] not in step.partial:
            place = [f"in group {visible(row['group'])}"] * (step.n_groups > 1)
            place += [f"at occasion {row['occasion'] + 1}"] * ("occasions" in step.across)
            of_factor = signs.setdefault(row["first"][0], {})
            of_factor.setdefault(" ".join(place), {})[row["item"]] = row["estimate"] > 0
    found: dict[str, list[str]] = {}
    for places in signs.values():
        (reference, first), *others = places.items()
        for where, own in others:
            changed = [item for item in own if item in first and own[item] != first[item]]
            kept = [item for item in own if item in first and own[item] == first[item]]
            for item in min(changed, kept, key=len):
                found.setdefault(item, [reference]).append(where)
    return {item: f"{listing(own[1:])} from how it runs {own[0]}" for item, own in found.items()}


def judge(
    table: pd.DataFrame,
    steps: dict[str, StepModel],
    fits: dict[str, Fit],
    by_group: dict[Any, Indices],
    opposite: dict[str, str],
) -> InvarianceVerdict:
    """From the steps, their fits, the configural fit in each group, and the `reversed_items`."""
    configural, across = fits["configural"].indices, steps["configural"].across
    verdict = _apply_criteria(table, across, uses_cfi=fits["configural"].family.has_likelihood)
    if misfitting := _misfitting(fits["configural"], by_group, across):
        verdict = _without_configural_fit(verdict, misfitting, by_group)
    elif absent := _absent_factors(fits["configural"]):
        sentence = f"The data do not show {absent}, so no level of invariance is established."
        headline = f"The {across} cannot be compared: the data do not show {absent}."
        verdict = replace(verdict, sentences=(sentence,), failing="configural", headline=headline)
    elif "metric" not in fits:
        verdict = replace(
            verdict,
            sentences=("No level of invariance is established, and the later steps are left out.",),
            failing="configural",
            headline=f"The {across} cannot be compared: some item is reversed.",
            remedy=f"Check the coding of {listing(opposite)}: recode it, or leave it out.",
        )
    else:
        verdict = _step_by_step(verdict, table, steps, fits)
        caveats = _configural_caveats(configural, by_group, across)
        verdict = replace(verdict, sentences=(*verdict.sentences, *caveats))
        if "scalar" in verdict.holding:
            signs = marker_notes(fits["configural"])
            verdict = replace(verdict, sentences=(*verdict.sentences, *signs))
    turned = [f"{visible(item)} runs the opposite way {where}." for item, where in opposite.items()]
    verdict = replace(verdict, sentences=(*turned, *verdict.sentences))
    if any(moments.is_correlation for moments in fits["configural"].data.groups.values()):
        doubt = f"Correlations leave out the {across}' variances. A valid test needs covariances."
        verdict = replace(verdict, sentences=(doubt, *verdict.sentences))
    if flagged := listing(table.index[table["flags"] != ""]):
        doubt = f"The tests that involve {flagged} rest on an improper or unconverged fit."
        verdict = replace(verdict, sentences=(*verdict.sentences, doubt))
    return verdict


def with_selective_dropout(verdict: InvarianceVerdict, items: Items | None) -> InvarianceVerdict:
    if items is None or not (names := selectively_missing(items)):
        return verdict
    doubt = describe_dropout(names)
    verdict = replace(verdict, sentences=(*verdict.sentences, doubt))
    if "scalar" not in verdict.holding:
        return verdict
    remedy = IF_BIASED.format(model="the scalar model")
    return replace(verdict, doubt_on_means=doubt, headline=BIASED_MEANS, remedy=remedy)


def _apply_criteria(table: pd.DataFrame, across: str, uses_cfi: bool) -> InvarianceVerdict:
    """Under least squares, the limit on CFI misses real differences (Sass et al., 2014)."""
    kind = "scaled " if has_scaled_tests(table) else ""
    is_scaled = table["p_diff_scaled"].notna()
    p_values = table["p_diff_scaled"].where(is_scaled, table["p_diff"])
    column = column_beside("cfi_diff{}", "_scaled", table)
    cfi = "robust CFI" if kind and column.endswith("robust") else f"{kind}CFI"
    cfi_changes = table[column].where(is_scaled, table["cfi_diff"])
    failures = {f"the {kind}difference tests": p_values < REJECTED}
    criteria = f"A step fails if its {kind}difference test has p < {REJECTED:g}"
    if uses_cfi:
        failures[f"the fall in {cfi}"] = (cfi_changes < -CFI_DROP) & p_values.notna()
        criteria += f", or if {cfi} falls by over {CFI_DROP:g}."
    else:
        criteria += ". Changes in CFI are no guide for ordinal items."
    if kind and (lacking := lacking_scaled_tests(table)):
        criteria += f" There is no scaled test for {listing(lacking)}, so the unscaled one is used."
    first = {name: fails.idxmax() if fails.any() else None for name, fails in failures.items()}
    return InvarianceVerdict(criteria, first, across)


def _first_failure(verdict: InvarianceVerdict) -> str | None:
    return next((step for step in STEPS if step in verdict.first_failing.values()), None)


def _misfitting(configural: Fit, by_group: dict[Any, Indices], across: str) -> str:
    """Where the configural model clearly does not fit; empty if nowhere.

    The tests have Bartlett's correction, without which a small group often rejects a true model.
    """
    p, k = len(configural.names), len(configural.factors)
    corrections = {
        label: max(bartlett_size(moments.n_obs, p, k), 0) / moments.n_obs
        for label, moments in configural.data.groups.items()
    }
    poor = [
        label
        for label, own in by_group.items()
        if fits_poorly(own, POOR_GROUP_CFI, corrections[label])
    ]
    if poor:
        return f"in {'group' if len(poor) == 1 else 'groups'} {listing(poor)}"
    is_poor = fits_poorly(configural.indices, correction=fmean(corrections.values()))
    return f"the {across} taken together" if is_poor else ""


def _absent_factors(configural: Fit) -> str:
    """The factors that some group's data do not show. Any loadings fit those equally well."""
    if not configural.converged:
        return ""
    absent = unsupported_factors(configural)
    where = " in group {}" if configural.data.is_grouped else ""
    return listing(f"{factor}{where.format(group)}" for group, factor in absent)


def _without_configural_fit(
    verdict: InvarianceVerdict, where: str, by_group: dict[Any, Indices]
) -> InvarianceVerdict:
    sentences = [
        f"The configural model does not fit {where}, so no level of invariance is established.",
        *(f"In {visible(label)}: {describe_fit(own)}." for label, own in by_group.items()),
    ]
    if step := _first_failure(verdict):
        sentences.append(f"Equal {STEPS[step].parameters} make the fit worse still.")
    headline = f"The {verdict.across} cannot be compared: the model does not fit {where}."
    return replace(verdict, sentences=tuple(sentences), failing="configural", headline=headline)


def _configural_caveats(
    configural: Indices, by_group: dict[Any, Indices], across: str
) -> list[str]:
    if not configural.tests:
        return [f"The configural model's own fit cannot be tested: {configural.unavailable}."]

    def is_doubtful(indices: Indices, level: float) -> bool:
        is_rejected = bool(indices.tests) and indices.tests[0].p_value < level
        return is_rejected and not ACCEPTABLE.are_met_by(indices)

    doubtful = [
        f"{label} ({own.tests[0].describe_indices()})"
        for label, own in by_group.items()
        if is_doubtful(own, REJECTED / len(by_group))
    ]
    if doubtful or is_doubtful(configural, REJECTED):
        where = listing(doubtful) or f"the {across} taken together"
        return [f"Take this with caution: the configural fit is doubtful in {where}."]
    return []


def _step_by_step(
    verdict: InvarianceVerdict,
    table: pd.DataFrame,
    steps: dict[str, StepModel],
    fits: dict[str, Fit],
) -> InvarianceVerdict:
    """Up the steps as far as the first that fails. Each assumes the ones before it."""
    failing, headline = _first_failure(verdict), ""
    sentences: list[str] = []
    holding: list[str] = []
    untested: list[Any] = []  # factors, at this step or an earlier one
    skipped = ""  # the first step that could not be tested at all
    for above, step in zip(fits, list(fits)[1:]):
        model, (kind, parameters) = steps[step], STEPS[step]
        freed = [str(one) for one in model.freed]
        name = f"Partial {_level(step)}" if freed else _level(step).capitalize()
        with_freed = f", with {listing(freed, len(freed))} freed" if freed else ""
        if not (fits[above].converged and fits[step].converged):
            sentences.append(f"{name} cannot be tested, since a fit did not converge.")
            headline, failing = f"Invariance across the {verdict.across} could not be tested.", None
            break
        waiting = model.waiting(kind)
        why = "an item needs " + (
            "three equal thresholds for that, and so four categories"
            if step == "thresholds"
            else "two equal thresholds for that, and so three categories"
        )
        if model.tied and step == "scalar":
            sentences.append(
                f"The thresholds of {listing(sorted(model.tied))} are too alike to set their "
                "factor's unit, and free scale factors could then hide any bias. So the scalar "
                "step holds these items' residual variances equal too."
            )
        if table["df_diff"][step] <= 0 and model.tied and above in holding and step == "strict":
            sentences.append(f"{name} holds{with_freed}: the scalar step has tested it.")
            holding.append(step)
        elif table["df_diff"][step] <= 0 and waiting:
            sentences.append(
                f"{_level(step).capitalize()} cannot be tested by itself: {why}. The later steps "
                f"include equal {parameters}."
            )
        elif table["df_diff"][step] <= 0:
            sentences.append(f"{name} cannot be tested{with_freed}: its step has 0 df.")
            headline = f"{_level(step).capitalize()} could not be tested."
            skipped = skipped or step
        elif step != failing and skipped:
            sentences.append(
                f"Equal {parameters} are not rejected, but {name.lower()} is not "
                f"established, since it assumes {_level(skipped)}."
            )
        elif step != failing:
            newly = model.untested_factors(kind)
            untested += [factor for factor in newly if factor not in untested]
            but_for = f", except that it is not established for {listing(untested)}"
            sentences.append(f"{name} holds{with_freed}{but_for if untested else ''}.")
            if newly:
                sentences.append(
                    f"A test for {listing(newly)} needs at least two {parameters} that "
                    "are held equal."
                )
            if waiting:
                sentences.append(
                    f"That step does not test the {parameters} of {listing(waiting)}: {why}. "
                    "The later steps include them."
                )
            holding.append(step)
        else:
            failure, headline = _describe_failure(verdict, model, step, name, with_freed)
            differing, located = _locate_failure(step, steps, fits)
            verdict = replace(verdict, differing=differing)
            sentences += [*failure, located]
            if step == "strict" and _hides_a_threshold(model, differing, table):
                holding = [one for one in holding if one != "scalar"]
                sentences = [
                    one.replace("calar invariance holds", "calar invariance is not rejected")
                    for one in sentences
                ]
                sentences.append(
                    "That threshold alone explains the misfit, and a binary item's free scale "
                    "factor can hide it in the scalar step. Do not compare the factors' means yet."
                )
            elif step == "strict" and "scalar" in holding:
                sentences.append("The factors' means can still be compared.")
            break
    return replace(
        verdict,
        sentences=tuple(sentences),
        holding=tuple(holding),
        failing=failing,
        headline=headline,
        untested=tuple(untested),
    )


def _hides_a_threshold(
    strict: StepModel, differing: tuple[Release, ...], table: pd.DataFrame
) -> bool:
    """Whether freeing one binary item's threshold would leave no significant misfit here."""
    binary = {item for items in strict.binary_factors.values() for item in items}
    terms = [str(one) for one in strict.distinct if one.kind == "thresholds" and one.item in binary]
    if not differing or differing[0].term not in terms:
        return False
    rest = max(table["chi_square_diff_scaled"]["strict"] - differing[0].chi_square, 0)
    return bool(chdtrc(max(table["df_diff"]["strict"] - differing[0].df, 1), rest) > REJECTED)


def _describe_failure(
    verdict: InvarianceVerdict, model: StepModel, step: str, name: str, with_freed: str
) -> tuple[list[str], str]:
    """The sentences and the headline. They are less sure if the two criteria disagree."""
    by_test, by_cfi = (*verdict.first_failing.values(), step)[:2]
    parameters, across = _in_words(model.tested()), verdict.across
    if by_test == by_cfi:
        return (
            [f"{name} fails{with_freed}: some {parameters} differ between the {across}."],
            f"The variables do not measure alike in all the {across}: some {parameters} differ.",
        )
    which, later, other = "its difference test but not by CFI", by_cfi, "CFI"
    if step == by_cfi:
        which, later, other = "CFI alone", by_test, "its difference test"
    sentences = [f"{name} fails by {which}{with_freed}: some {parameters} may differ."]
    if later:
        sentences.append(
            f"{later.capitalize()} invariance fails by {other}: some {STEPS[later].parameters} "
            "may differ too."
        )
    headline = f"The variables may not measure alike in all the {across}: {parameters} may differ."
    return sentences, headline


def _in_words(parameters: list[Parameter]) -> str:
    kinds = {one.kind for one in parameters}
    *others, last = [step.parameters for step in STEPS.values() if step.kind in kinds] or [
        "parameters"
    ]
    return f"{', '.join(others)} or {last}" if others else last


def _locate_failure(
    step: str, steps: dict[str, StepModel], fits: dict[str, Fit]
) -> tuple[tuple[Release, ...], str]:
    """The parameters that differ significantly, and a sentence on them.

    While an ordinal item's origin and unit are free, its thresholds and its loading have nearly or
    exactly the same test. So this step finds the item, and the last step, which holds everything
    equal, tells its parameters apart.
    """
    model, fit, last = steps[step], fits[step], list(fits)[-1]
    tested, n_steps = model.tested(), len(fits) - 1
    tests = releases(model, fit, tested, n_steps)
    most = _differing_most(tuple(tests.values()))
    items = {one.item for one, test in tests.items() if test.term in most}
    if len(items) == 1 and items <= model.ordinal and fits[last].converged:
        own = [one for one in model.distinct if one.item in items]
        first, likeliest = next(
            iter(releases(steps[last], fits[last], own, n_steps * len(model.ordinal)).items())
        )
        tests = {first: likeliest} | {one: test for one, test in tests.items() if one not in own}
        tested = [*tested, first] if likeliest.p_value < REJECTED else tested
    differing = tuple(release for release in tests.values() if release.p_value < REJECTED)
    among = f"Of the {_in_words(tested)},"
    if not differing:
        return (), f"{among} no single one differs significantly, allowing for the number tested."
    best, terms = differing[0], _differing_most(differing)
    test = f"score test {best.chi_square:.1f} on {best.df} df, adjusted {p_value(best.p_value)}"
    if can_read_rows(fit.data):
        test = f"robust {test}"
    if len(terms) > 1:
        return differing, f"The data cannot tell which of {listing(terms)} differs ({test})."
    return differing, f"{among} {visible(best.term)} differs most ({test})."


def _differing_most(differing: tuple[Release, ...]) -> list[str]:
    """There are several if freeing any of them gives the same model, as with two indicators."""
    alike = (one for one in differing if isclose(one.mi, differing[0].mi, rel_tol=SAME_TEST))
    return sorted(one.term for one in alike)
