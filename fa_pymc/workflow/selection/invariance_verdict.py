"""What the tests of invariance show, in words: for `invariance` and for the reports alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isclose
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from fa_pymc.display import listing, p_value, visible
from fa_pymc.inference.indices import ACCEPTABLE, REJECTED, Indices
from fa_pymc.inference.row_scores import can_read_rows
from fa_pymc.spec.scales import Scaling, unit_of
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.identification.study import unsupported_factors
from fa_pymc.workflow.selection.ranking import describe_fit, fits_poorly

CFI_DROP = 0.01  # the customary limit on a step's fall in CFI (Cheung and Rensvold, 2002)
POOR_GROUP_CFI = 0.85  # below the limit for the whole model, since one group's CFI varies more
SAME_TEST = 1e-4  # two statistics this close, relatively, are one test under two names


@dataclass(frozen=True)
class Release:
    """The score test for freeing one parameter in every group, as `partial=[term]` does.

    `mi` is by normal theory. `p_value` is robust if the rows are at hand, and is multiplied by the
    number of tests (Bonferroni).
    """

    term: str
    mi: float
    df: int
    chi_square: float
    p_value: float


def already_freed(table: ParameterTable, op: str) -> list[str]:
    """The loadings, intercepts or residual variances that are not held equal in all the groups."""
    return [
        term
        for term, cells in _cells_by_term(table, op).items()
        if len({(table.index[cell], table.offset[cell]) for cell in cells}) > 1
    ]


def untested_factors(table: ParameterTable, op: str) -> list[Any]:
    """The factors with only one loading, or intercept, left equal once the others are freed.

    That one only carries the factor's unit, or origin, to the other groups.
    """
    if op == COVARIANCE:
        return []
    _, _, row, column = table.cells
    freed, by_term = already_freed(table, op), _cells_by_term(table, op)
    firsts = np.array([cells[0] for cells in by_term.values()], dtype=int)
    is_equal = np.array([term not in freed for term in by_term], dtype=bool)
    is_loading = table.is_measurement & table.is_nonzero
    found = []
    for number, factor in enumerate(table.factors[: table.n_latent], table.n_variables):
        is_own = np.isin(row[firsts], row[is_loading & (column == number)])
        if op == LOADING:
            is_own &= column[firsts] == number
        if (is_own & ~is_equal).any() and np.count_nonzero(is_own & is_equal) < 2:
            found.append(factor)
    return found


def releases(fit: Fit, op: str, n_steps: int) -> list[Release]:
    """A test for each parameter of this kind that is held equal, the largest `mi` first.

    Each is taken from the model that `partial` would give, so a marker is tested like any other
    loading. The p-values allow for as many tests at each of `n_steps` steps.
    """
    table, shared = fit.stated.structure, fit.data.pooled.standardized
    scaling = Scaling.standardize(table, shared.center, shared.scale)
    units = unit_of(table.cells, scaling.units)
    directions, tested = {}, set[int]()
    for term, cells in _cells_by_term(table, op).items():
        wider = replace(fit.model, partial=(*fit.model.partial, term))
        freed = wider.table(fit.names, table.groups).structure
        if table.covariates:
            freed = freed.given(*fit.data.moments_of(table.covariates))
        if freed.n_parameters > table.n_parameters and cells[-1] not in tested:
            parameters = np.flatnonzero(abs(freed.jacobian(np.array(cells))).sum(axis=0))
            fills = freed.slopes(parameters).T
            directions[term] = fills / units[:, None]
            tested.update(np.flatnonzero(fills.any(axis=1)))  # with any that share its label

    theta = scaling.theta_of(fit.values[: len(table.index)])
    tests = fit.family.joint_score_tests(fit.estimate, scaling, theta, list(directions.values()))
    found = [
        Release(term, mi, df, robust, min(float(chdtrc(df, robust)) * len(tests) * n_steps, 1.0))
        for term, (mi, robust, df) in zip(directions, tests)
        if df
    ]
    return sorted(found, key=lambda release: -release.mi)


def _cells_by_term(table: ParameterTable, op: str) -> dict[str, list[int]]:
    """The cells of each loading, intercept or residual variance, under a name that parses."""
    is_chosen = (table.cells.op == op) & ~table.is_regression & ~table.is_implicit
    if op != LOADING:
        is_chosen &= table.cells.row < table.n_variables
    if op == COVARIANCE:
        is_chosen &= table.cells.is_variance
    found: dict[str, list[int]] = {}
    for cell, (lhs, _, rhs) in zip(
        np.flatnonzero(is_chosen), table.terms(table.cells.take(is_chosen))
    ):
        right = "~ 1" if op == INTERCEPT else f"{op} {_quoted(rhs)}"
        found.setdefault(f"{_quoted(lhs)} {right}", []).append(int(cell))
    return found


def _quoted(name: object) -> str:
    text = str(name).strip()
    if all(character.isalnum() or character in "._ " for character in text):
        return text
    return f'"{text}"' if "`" in text else f"`{text}`"


class Step(NamedTuple):
    """What a step newly holds equal: as `equal=` names it, as an operator, and in words."""

    kind: str
    op: str
    parameters: str


STEPS = {
    "metric": Step("loadings", LOADING, "loadings"),
    "scalar": Step("intercepts", INTERCEPT, "intercepts"),
    "strict": Step("residuals", COVARIANCE, "residual variances"),
}


@dataclass(frozen=True)
class InvarianceVerdict:
    """The conclusions, and the grounds for them.

    Attributes
    ----------
    criteria : str
        When a step fails.
    first_failing : dict
        The first step to fail, or None, by the difference tests and then by the fall in CFI.
    holding : tuple of str
        The steps at which invariance holds, wholly or in part.
    failing : str or None
        The first step to fail by either criterion; "configural" if that model does not fit, or
        has a factor that the data do not show.
    differing : tuple of Release
        That step's parameters whose tests are significant, the largest `mi` first.
    headline : str
        Empty if every step holds.
    """

    criteria: str
    first_failing: dict[str, str | None]
    sentences: tuple[str, ...] = ()
    holding: tuple[str, ...] = ()
    failing: str | None = None
    differing: tuple[Release, ...] = ()
    headline: str = ""

    def advice(self, written: Callable[[str], str]) -> str:
        """What to do next. `written` gives the option that frees a term."""
        if self.failing is None:
            return ""
        if self.failing == "configural":
            return "Find a model that fits in each group before comparing the groups."
        parameters = STEPS[self.failing].parameters
        if len(_differing_most(self.differing)) != 1:
            return f"Do not rely on comparisons of the groups that need equal {parameters}."
        purpose = "Before comparing the groups"
        if self.failing == "strict":
            purpose = "For partial strict invariance"
        return (
            f"{purpose}, free the {parameters} that differ, one at a time: "
            f"first {written(self.differing[0].term)}."
        )


def has_scaled_tests(table: pd.DataFrame) -> bool:
    return bool(table["p_diff_scaled"].notna().any())


def lacking_scaled_tests(table: pd.DataFrame) -> list[str]:
    """The steps that have only an unscaled test."""
    return list(table.index[table["p_diff"].notna() & table["p_diff_scaled"].isna()])


def judge(
    table: pd.DataFrame, fits: dict[str, Fit], by_group: dict[Any, Indices]
) -> InvarianceVerdict:
    """From the table of the steps, their fits, and the configural model's fit in each group."""
    verdict = _apply_criteria(table)
    configural = fits["configural"].indices
    if misfitting := _misfitting(configural, by_group):
        verdict = _without_configural_fit(verdict, misfitting, by_group)
    elif absent := _absent_factors(fits["configural"]):
        sentence = f"The data do not show {absent}, so no level of invariance is established."
        headline = f"The groups cannot be compared: the data do not show {absent}."
        verdict = replace(verdict, sentences=(sentence,), failing="configural", headline=headline)
    else:
        verdict = _step_by_step(verdict, table, fits)
        caveats = _configural_caveats(configural, by_group)
        verdict = replace(verdict, sentences=(*verdict.sentences, *caveats))
    if any(moments.is_correlation for moments in fits["configural"].data.groups.values()):
        doubt = "Correlations have lost the groups' spreads: a valid test needs covariances."
        verdict = replace(verdict, sentences=(doubt, *verdict.sentences))
    if flagged := listing(table.index[table["flags"] != ""]):
        doubt = f"The tests that involve {flagged} rest on an improper or unconverged fit."
        verdict = replace(verdict, sentences=(*verdict.sentences, doubt))
    return verdict


def _apply_criteria(table: pd.DataFrame) -> InvarianceVerdict:
    kind = "scaled " if has_scaled_tests(table) else ""
    is_scaled = table["p_diff_scaled"].notna()
    p_values = table["p_diff_scaled"].where(is_scaled, table["p_diff"])
    cfi_changes = table["cfi_diff_scaled"].where(is_scaled, table["cfi_diff"])
    failures = {
        f"the {kind}difference tests": p_values < REJECTED,
        f"the fall in {kind}CFI": (cfi_changes < -CFI_DROP) & p_values.notna(),
    }
    criteria = (
        f"A step fails if its {kind}difference test has p < {REJECTED:g}, or if {kind}CFI falls "
        f"by over {CFI_DROP:g}."
    )
    if kind and (lacking := lacking_scaled_tests(table)):
        criteria += f" There is no scaled test for {listing(lacking)}, so the unscaled one is used."
    first = {name: fails.idxmax() if fails.any() else None for name, fails in failures.items()}
    return InvarianceVerdict(criteria, first)


def _first_failure(verdict: InvarianceVerdict) -> str | None:
    return next((step for step in STEPS if step in verdict.first_failing.values()), None)


def _misfitting(configural: Indices, by_group: dict[Any, Indices]) -> str:
    """Where the configural model clearly does not fit; empty if nowhere."""
    if poor := [label for label, own in by_group.items() if fits_poorly(own, POOR_GROUP_CFI)]:
        return f"in {'group' if len(poor) == 1 else 'groups'} {listing(poor)}"
    return "the groups taken together" if fits_poorly(configural) else ""


def _absent_factors(configural: Fit) -> str:
    """The factors that some group's data do not show. Any loadings fit those equally well."""
    if not configural.converged:
        return ""
    absent = unsupported_factors(configural)
    return listing(f"{factor} in group {group}" for group, factor in absent)


def _without_configural_fit(
    verdict: InvarianceVerdict, where: str, by_group: dict[Any, Indices]
) -> InvarianceVerdict:
    sentences = [
        f"The configural model does not fit {where}, so no level of invariance is established.",
        *(f"In {visible(label)}: {describe_fit(own)}." for label, own in by_group.items()),
    ]
    if step := _first_failure(verdict):
        sentences.append(f"Equal {STEPS[step].parameters} make the fit worse still.")
    headline = f"The groups cannot be compared: the model does not fit {where}."
    return replace(verdict, sentences=tuple(sentences), failing="configural", headline=headline)


def _configural_caveats(configural: Indices, by_group: dict[Any, Indices]) -> list[str]:
    if not configural.tests:
        return [f"The configural model's own fit cannot be tested: {configural.unavailable}."]

    def is_doubtful(indices: Indices, level: float) -> bool:
        is_rejected = bool(indices.tests) and indices.tests[0].p_value < level
        return is_rejected and not ACCEPTABLE.are_met_by(indices)

    doubtful = [
        f"{label} (CFI {own.tests[0].cfi:.3f}, RMSEA {own.tests[0].rmsea:.3f})"
        for label, own in by_group.items()
        if is_doubtful(own, REJECTED / len(by_group))
    ]
    if doubtful or is_doubtful(configural, REJECTED):
        where = listing(doubtful) or "the groups taken together"
        return [f"Take this with caution: the configural fit is doubtful in {where}."]
    return []


def _step_by_step(
    verdict: InvarianceVerdict, table: pd.DataFrame, fits: dict[str, Fit]
) -> InvarianceVerdict:
    """Up the steps as far as the first that fails. Each assumes the ones before it."""
    failing, headline = _first_failure(verdict), ""
    sentences: list[str] = []
    holding: list[str] = []
    freed: list[str] = []
    untested: list[Any] = []  # factors, at this step or an earlier one
    skipped = ""  # the first step that could not be tested at all
    for above, step in zip(fits, list(fits)[1:]):
        freed += already_freed(fits[step].stated, STEPS[step].op)
        name = f"Partial {step} invariance" if freed else f"{step.capitalize()} invariance"
        with_freed = f", with {listing(freed, len(freed))} freed" if freed else ""
        if not (fits[above].converged and fits[step].converged):
            sentences.append(f"{name} cannot be tested, since a fit did not converge.")
            headline, failing = "Invariance across the groups could not be tested.", None
            break
        if table["df_diff"][step] <= 0:
            sentences.append(f"{name} cannot be tested{with_freed}: its step has 0 df.")
            headline = f"{step.capitalize()} invariance could not be tested."
            skipped = skipped or step
        elif step != failing and skipped:
            sentences.append(
                f"Equal {STEPS[step].parameters} are not rejected, but {name.lower()} is not "
                f"established, since it assumes {skipped} invariance."
            )
        elif step != failing:
            newly = untested_factors(fits[step].stated, STEPS[step].op) if freed else []
            untested += [factor for factor in newly if factor not in untested]
            but_for = f", except that it is not established for {listing(untested)}"
            sentences.append(f"{name} holds{with_freed}{but_for if untested else ''}.")
            if newly:
                sentences.append(
                    f"A test for {listing(newly)} needs at least two {STEPS[step].parameters} that "
                    "are held equal."
                )
            holding.append(step)
        else:
            failure, headline = _describe_failure(verdict, step, name, with_freed)
            differing, located = _locate_failure(fits[step], step, n_steps=len(fits) - 1)
            verdict = replace(verdict, differing=differing)
            sentences += [*failure, located]
            if step == "strict" and "scalar" in holding:
                sentences.append("The factors' means can still be compared.")
            break
    return replace(
        verdict,
        sentences=tuple(sentences),
        holding=tuple(holding),
        failing=failing,
        headline=headline,
    )


def _describe_failure(
    verdict: InvarianceVerdict, step: str, name: str, with_freed: str
) -> tuple[list[str], str]:
    """The sentences and the headline. They are less sure if the two criteria disagree."""
    (by_test, by_cfi), parameters = verdict.first_failing.values(), STEPS[step].parameters
    if by_test == by_cfi:
        return (
            [f"{name} fails{with_freed}: some {parameters} differ between the groups."],
            f"The variables do not measure alike in every group: some {parameters} differ.",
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
    headline = f"The variables may not measure alike in every group: {parameters} may differ."
    return sentences, headline


def _locate_failure(fit: Fit, step: str, n_steps: int) -> tuple[tuple[Release, ...], str]:
    """The parameters that differ significantly, and a sentence on them."""
    tests = releases(fit, STEPS[step].op, n_steps)
    differing = tuple(release for release in tests if release.p_value < REJECTED)
    among = f"Of the {STEPS[step].parameters},"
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
    largest = max((one.mi for one in differing), default=0.0)
    return sorted(one.term for one in differing if isclose(one.mi, largest, rel_tol=SAME_TEST))
