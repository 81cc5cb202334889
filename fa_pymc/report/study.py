"""What a report says about one fit, each part computed once and without PyMC, and its verdict."""

import shlex
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri

from fa_pymc.data.autocorrelation import Autocorrelation, dependent_rows
from fa_pymc.data.dropout import BIASED_MEANS, IF_BIASED
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.display import Table, count, listing, p_value
from fa_pymc.identification.equivalents import Status
from fa_pymc.inference.few_clusters import too_few_clusters
from fa_pymc.inference.indices import ACCEPTABLE, GOOD, REJECTED
from fa_pymc.inference.row_scores import can_read_rows
from fa_pymc.io.files import Source
from fa_pymc.report import regressions, validity
from fa_pymc.report.document import Finding, Gravity, Verdict
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.syntax import describe
from fa_pymc.workflow.design import Design
from fa_pymc.workflow.fitting import printing, rivals, tables
from fa_pymc.workflow.fitting.fit import fit
from fa_pymc.workflow.fitting.latent_means import latent_means, means_table
from fa_pymc.workflow.fitting.reliability import reliability
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.standard_errors import StandardErrors
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.identification.result import Identification
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.selection.invariance import Ladder, fit_ladder
from fa_pymc.workflow.selection.invariance_steps import why_untestable
from fa_pymc.workflow.selection.occasions import Occasions
from fa_pymc.workflow.selection.parallel_analysis import ParallelAnalysis, parallel_analysis

type Announce = Callable[[str], None]  # names the step that a command has reached

# Past these sizes a part would take far longer than the fit, so the report says how to get it.
MOST_VARIABLES = 200
MOST_PARAMETERS = 1500
# An omitted path matters if its index per row, about its squared partial correlation, reaches this.
NOTABLE_PATH = 0.1**2
ANALYSED, FIT, IDENTIFICATION = "Analysed", "Fit", "Identification"
AMBIGUOUS = "The result is ambiguous: different solutions fit these data equally well."
IF_AMBIGUOUS = "Rely only on what the solutions share, or collect data that tell them apart."


@dataclass(frozen=True, eq=False)
class Request:
    """What a command was given. `name` is the file's, and `call` the command as it was typed."""

    name: str
    source: Source
    call: str
    seed: int
    min_uniqueness: float
    design: Design = field(default_factory=Design)
    waves: list[list[str]] | None = None

    def with_items_over_time(self, model: FactorModel) -> "Request":
        """With long scales listed as ordinal, if a comparison of the waves needs them to be."""
        if self.waves is None or self.source.ordinal != "auto":
            return self
        occasions = Occasions.of(self.waves, model.text).items(model.text)
        with warnings.catch_warnings(action="ignore"):  # the fit will give them
            items = observe(
                self.source.data, model, *self.design, occasions=occasions
            ).moments.items
        if items is None or not items.coding.reason:
            return self
        notes = [*self.source.notes, items.coding.describe()]
        return replace(self, source=replace(self.source, ordinal=items.coding.ordinal, notes=notes))

    def fitted(self, model: FactorModel, rotation: str | None = None) -> Fit:
        return fit(
            self.source.data,
            replace(model, ordinal=self.source.ordinal),
            **self.design.given,
            rotation=rotation,
            min_uniqueness=self.min_uniqueness,
            random_seed=self.seed,
        )


@dataclass(frozen=True, eq=False)
class Study:
    request: Request
    fit: Fit
    known_identification: Identification | None = None

    @property
    def is_small(self) -> bool:
        return len(self.fit.names) <= MOST_VARIABLES

    @cached_property
    def observed(self) -> GroupedMoments:
        """The moments with their rows, which the fit may have let go or turned into others."""
        with warnings.catch_warnings(action="ignore"):  # the fit has given them
            return observe(self.request.source.data, self.fit.model, *self.request.design).moments

    @cached_property
    def dependence(self) -> Autocorrelation | None:
        return dependent_rows(self.fit.data if self.request.source.rows is None else self.observed)

    @cached_property
    def errors(self) -> StandardErrors | None:
        if self.fit.n_effective_parameters > MOST_PARAMETERS:
            return None
        return self.fit.standard_errors()

    @cached_property
    def identification(self) -> Identification | None:
        if self.known_identification is None and self.is_small:
            return identify(self.fit)
        return self.known_identification

    @cached_property
    def parallel(self) -> ParallelAnalysis | None:
        """None if covariates would count as indicators, or a stable trait's occasions as one."""
        if not self.is_small or self.fit.has_paths or self.request.waves is not None:
            return None
        source, design = self.request.source, self.request.design
        return parallel_analysis(
            self.fit.moments if source.rows is None else source.rows[list(self.fit.names)],
            **{name: source.data[column].to_numpy() for name, column in design.given.items()},
            ordinal=self.fit.ordinal,
            random_seed=self.request.seed,
        )

    @cached_property
    def ladder(self) -> Ladder | None:
        """The tests of invariance, for a fit in groups or over time."""
        request, model = self.request, self.fit.model
        if request.waves is None and (not self.fit.data.is_grouped or why_untestable(model)):
            return None
        return fit_ladder(self.observed, model, request.waves, request.min_uniqueness, request.seed)

    @cached_property
    def latent_means(self) -> Table | None:
        """The fit's own, if it estimates any; or else those of the scalar step, if that holds."""
        own = means_table(latent_means(self.fit)) if self.has_parameter_table else None
        if self.ladder is None or (own and self.request.waves is None):
            return own
        return self.ladder.table.means or own

    @property
    def has_parameter_table(self) -> bool:
        return self.errors is not None and not self.fit.model.is_exploratory

    @cached_property
    def reliability(self) -> Table | None:
        if self.errors is None or not self.fit.n_factors:
            return None
        return tables.reliability(reliability(self.fit), self.fit.determinacy)

    @cached_property
    def items(self) -> Table | None:
        return validity.items_table(self.fit) if self.reliability and self.is_small else None

    @cached_property
    def pairs(self) -> Table | None:
        """The pairs of factors, for their discriminant validity."""
        if self.items is None or not self.fit.is_oblique:
            return None
        return validity.pairs_table(self.fit)

    @cached_property
    def indistinct(self) -> dict[tuple[Any, Any], pd.Series]:
        return validity.indistinct_factors(self.fit, self.pairs, self.request.waves)

    @cached_property
    def weak_items(self) -> list[Finding]:
        return [] if self.items is None else validity.weak_items(self.fit)

    @property
    def lacks_observations(self) -> bool:
        """Whether an inconclusive result is due to the sample's size, and not to its variables."""
        return not (self.weak_items or validity.is_large_sample(self.fit))

    @cached_property
    def residuals(self) -> Table | None:
        if not self.is_small or len(self.fit.names) < 2:
            return None
        if self.fit.family.why_unsaturated(self.fit.estimate):
            return None
        table = tables.largest_residuals(self.fit)
        return table if len(table.frame) else None

    @cached_property
    def modifications(self) -> pd.DataFrame | None:
        """The modification indices, if the model is confirmatory and can be tested."""
        is_testable = self.fit.converged and self.fit.df > 0
        if not (is_testable and self.is_small and self.has_parameter_table):
            return None
        found = self.fit.modification_indices()
        return found if len(found) else None


# What a study found, in words for a reader who did not run it


def verdict_on(study: Study, more: Sequence[Finding], checks: Sequence[Finding]) -> Verdict:
    """What was analysed and how, whether the model fits, and whether it is identified."""
    errors = "It has too many parameters for standard errors here."
    if study.errors is not None:
        errors = f"Standard errors are from {study.errors.method}."
    analysed = Finding(ANALYSED, f"{data_analysed(study)} {printing.method(study.fit)}. {errors}")
    advice = "Report the standardised loadings with their intervals, the fit and the reliability."
    if study.fit.stated.regressions:
        advice = "Report the regressions with their intervals, any loadings, and the fit."
    if study.ladder is not None and study.ladder.table.means is not None:
        advice += " Report the tests of invariance and the latent means too."
    if study.fit.model.is_exploratory and study.fit.n_factors:
        advice = (
            "Name each factor from its marked loadings, and then confirm that structure on new "
            "data with --model."
        )
    if_well = Finding("", "", headline="The model fits well, and it is identified.", advice=advice)
    found = [*dependence(study), analysed, *judgements(study), *more]
    return Verdict.of(found, [*checks], if_well)


def judgements(study: Study) -> list[Finding]:
    paths = [
        *_omitted_path(study),
        *regressions.unstable_loops(study.fit),
        *regressions.dominant_values(study.fit, study.request.source.rows),
    ]
    scales = [*study.weak_items, *validity.of_indistinct(study.fit, study.indistinct)]
    if study.items and study.identification and not study.identification.overfactored:
        scales += validity.lost_group_factor(study.fit)
    of_model = [*_solution(study), _fit(study), *paths, *_identification(study)]
    signs = [Finding("Markers", text) for text in printing.marker_notes(study.fit)]
    return [*of_model, *signs, *scales, *_groups(study), *_dropout(study)]


def _dropout(study: Study) -> list[Finding]:
    """Any tests of invariance have reported it already."""
    notes = printing.dropout_notes(study.fit) if study.ladder is None else []
    advice = IF_BIASED.format(model="this model")
    return [Finding("Means", text, Gravity.NOT_INVARIANT, BIASED_MEANS, advice) for text in notes]


def _remedy(study: Study) -> str:
    """What to do about a result that the data leave inconclusive."""
    if study.lacks_observations:
        return "Collect more data."
    if study.weak_items:
        return validity.BETTER_ITEMS
    if not study.fit.n_factors:
        return "Rely on the chi-square test: with weakly related variables the CFI says little."
    return "Look for stronger indicators, since the sample is already large."


def dependence(study: Study) -> list[Finding]:
    if study.dependence is None:
        headline = "There are too few clusters for reliable standard errors and tests."
        advice = "Take intervals and p-values as optimistic, or sample more clusters."
        warned = too_few_clusters(study.fit.data)
        return [Finding("Clusters", text, Gravity.WEAK, headline, advice) for text in warned]
    headline = "The observations are not independent, so none of these results can be relied on."
    advice = "Run this again on first differences, or on one observation per case."
    return [Finding("Rows", study.dependence, Gravity.DEPENDENT_ROWS, headline, advice)]


def data_analysed(study: Study) -> str:
    fit = study.fit
    sentences = [f"{fit.describe_data()}."]
    if fit.model.group is not None:
        sentences.append(f"The groups are the values of {fit.model.group}.")
    if (clustering := fit.moments.clustering) is None:
        sentences.append("The observations were taken as independent; for clusters, see --cluster.")
    elif np.isfinite(rho := clustering.intraclass).any():
        sentences.append(
            f"The intraclass correlations are from {np.nanmin(rho):.2f} to {np.nanmax(rho):.2f}."
        )
    return " ".join([*sentences, fit.describe_variables()])


def _solution(study: Study) -> list[Finding]:
    fit, found = study.fit, []
    has_spare = fit.model.is_exploratory and fit.n_factors > 1
    fewer = "Try fewer factors" if has_spare else "Try a simpler model"
    if not fit.converged:
        text = "NOT CONVERGED: the optimiser stopped before it reached the best fit."
        headline = "The fit did not converge, so these numbers are not estimates."
        advice = f"{fewer}, or a higher --min-uniqueness."
        found.append(Finding("Convergence", text, Gravity.FAILED_CHECK, headline, advice))
    if names := listing(fit.heywood):
        text = f"The residual variance of {names} is at its lower bound (a Heywood case)."
        headline = f"The solution is improper: the residual variance of {names} is zero."
        advice = f"{fewer}, and check {names} for a near-duplicate or a factor with few variables."
        found.append(
            Finding(FIT, f"The solution is improper. {text}", Gravity.IMPROPER, headline, advice)
        )
    for names in map(listing, fit.singular):
        text = f"The solution is on a boundary: {names} are perfectly correlated."
        headline = f"The solution is improper: the data do not tell {names} apart."
        found.append(Finding(FIT, text, Gravity.IMPROPER, headline, f"Merge {names}, or drop one."))
    return found


def _fit(study: Study) -> Finding:
    indices = study.fit.indices
    if not indices.tests:
        text = f"It cannot be tested: {indices.unavailable}."
        return Finding(FIT, text, Gravity.UNTESTED, "The model's fit cannot be tested.")

    test = indices.tests[0]
    is_rejected = test.p_value < REJECTED
    figures = f"{test.describe_indices()}, SRMR {indices.srmr:.3f}"
    exact = (
        f"The chi-square test {'rejects' if is_rejected else 'does not reject'} an exact fit "
        f"({test.name}: {test.chi_square:.1f} on {indices.df} df, {p_value(test.p_value)})."
    )
    if indices.robust_unavailable:
        exact += (
            f" There are no robust indices, because {indices.robust_unavailable}. The scaled "
            "indices can make a model look better than it is."
        )
    if GOOD.are_met_by(indices):
        return Finding(FIT, f"It fits well, by the conventional cutoffs: {figures}. {exact}")
    scaled = indices.scaled_test("scaled")
    if not is_rejected and test.kind == "robust" and GOOD.are_met_by(indices, scaled):
        # Robust indices of binary items miss the limits in up to half of a true model's samples.
        text = (
            f"The data show no misfit. {exact} The robust indices miss the usual limits, but by "
            f"no more than chance allows: {figures}."
        )
        return Finding(FIT, text)
    if not is_rejected:
        text = f"Its fit is uncertain: {figures}, where a good fit has {GOOD}. {exact}"
        headline = "These data are too few or too weakly related to say whether the model fits."
        if not study.lacks_observations:
            headline = "The variables are too weakly related to say whether the model fits."
        return Finding(FIT, text, Gravity.UNTESTED, headline, _remedy(study))
    if ACCEPTABLE.are_met_by(indices):
        text = f"It fits approximately: {figures}, where a good fit has {GOOD}. {exact}"
        headline = "The model is identified, and fits only approximately."
        return Finding(FIT, text, Gravity.ROUGH_FIT, headline, _to_fit_better(study))
    text = f"It fits poorly: {figures}, where an acceptable fit has {ACCEPTABLE}. {exact}"
    headline = "The model does not fit these data well."
    return Finding(FIT, text, Gravity.POOR_FIT, headline, _to_fit_better(study))


def _omitted_path(study: Study) -> list[Finding]:
    """The structural part by itself, since many well-fitting indicators can hide its misfit."""
    if study.modifications is None or not study.fit.stated.regressions:
        return []
    omitted = _significant(study, regressions.structural(study.fit, study.modifications))
    if _holds_equal_what_differs(study) or omitted.empty:
        return []
    if omitted["mi"].iloc[0] < NOTABLE_PATH * study.fit.n_obs:
        return []
    best = regressions.best_addition(study.fit, omitted)
    text = (
        "Tested by themselves, the paths are rejected: the data show a relation that they leave "
        f"out, such as {describe(best['lhs'], best['op'], best['rhs'])}."
    )
    headline = "The model leaves out a path that the data call for, which can bias the others."
    advice = "" if _fit(study).gravity == Gravity.POOR_FIT else _to_add(best)
    return [Finding(regressions.PATHS, text, Gravity.POOR_FIT, headline, advice)]


def _significant(study: Study, modifications: pd.DataFrame) -> pd.DataFrame:
    """The indices that are significant, given their number and the test's scaling.

    With heavy tails a few observations can make one index large, which one scaling factor for
    them all cannot allow for. So each must pass its own robust score test too.
    """
    fit, least = study.fit, chdtri(1, REJECTED / max(len(modifications), 1))
    if not fit.moments.is_simple_sample:  # the indices are then robust already
        return modifications[modifications["mi"] > least]
    scaling = np.fmax(fit.indices.scaling_factor, 1.0)  # NaN without the observations
    found = modifications[modifications["mi"] > least * scaling]
    if found.empty or not (fit.family.has_likelihood and can_read_rows(fit.data)):
        return found
    robust = fit.once("robust score tests", lambda: tables.modification_table(fit, False, True))
    return found.merge(robust[robust["mi"] > least].drop(columns=["mi", "epc"]))


def _holds_equal_what_differs(study: Study) -> bool:
    """Whether the fit is as restricted as a step of invariance that fails."""
    ladder = study.ladder
    if ladder is None or ladder.verdict.failing in (None, "configural"):
        return False
    return bool(study.fit.df >= ladder.table["df"][ladder.verdict.failing])


def _to_add(best: pd.Series) -> str:
    term = describe(best["lhs"], best["op"], best["rhs"])
    where = f" in group {best['group']}" if "group" in best else ""
    return (
        f"The addition that would help most is {term}{where} (modification index "
        f"{best['mi']:.0f}). Make it only if it makes sense in theory."
    )


def _to_fit_better(study: Study) -> str:
    if _holds_equal_what_differs(study):
        return ""  # the advice on the groups mends that, where an addition would only hide it
    if study.modifications is not None and len(found := _significant(study, study.modifications)):
        if not study.fit.stated.regressions:
            return _to_add(found.iloc[0])
        return _to_add(regressions.best_addition(study.fit, found))
    k = study.fit.n_factors
    advice = f"Compare numbers of factors with fa-pymc compare -k {max(k - 1, 0)}-{k + 2}."
    if not study.fit.model.is_exploratory:
        advice = "Reconsider which variables belong to which factor."
    if study.fit.stated.regressions:
        advice = "Reconsider which paths the model leaves out."
    if study.residuals is None:
        return advice
    pair = listing(study.residuals.frame.index[0][-2:])
    return f"{advice} The largest residual correlation is between {pair}."


def _identification(study: Study) -> list[Finding]:
    found = study.identification
    if found is None:
        text = f"It was not examined, since there are over {MOST_VARIABLES} variables."
        headline = "The model is too large for its identification to be examined here."
        advice = "Run fa-pymc analyze, which examines it."
        return [Finding(IDENTIFICATION, text, Gravity.UNEXAMINED, headline, advice)]
    if found.open_parameters and (names := listing(regressions.collinear_covariates(study.fit))):
        text = f"The covariates {names} are almost perfectly collinear."
        headline = f"The data cannot tell the effects of {names} apart."
        advice = f"Drop one of {names}; or, if one is a power or a product, centre its parts first."
        return [Finding(IDENTIFICATION, text, Gravity.UNIDENTIFIED, headline, advice)]
    return [_status(found, bool(study.fit.measured)), *_ties(study, found), *_support(study, found)]


def _ties(study: Study, found: Identification) -> list[Finding]:
    """A model that is identified can still have several best fits to one sample."""
    points = study.fit.rivals.points
    if not points or found.status not in (Status.GLOBAL, Status.LOCAL):
        return []
    text = (
        f"In this sample, though, {len(points)} different solutions fit equally well. "
        + rivals.describe_difference(*points[:2])
    )
    return [Finding(IDENTIFICATION, text, Gravity.UNIDENTIFIED, AMBIGUOUS, IF_AMBIGUOUS)]


def _status(found: Identification, has_loadings: bool) -> Finding:
    open_choice = "rotation" if found.n_rotational else "the factors' signs"
    apart = f", apart from {open_choice}" if has_loadings else ""
    if found.status == Status.GLOBAL:
        text = f"It is identified: no other solution is equivalent{apart}."
        if found.unsupported:
            text = "It is identified only if every factor is real."
        return Finding(IDENTIFICATION, text)
    if found.status == Status.LOCAL:
        distant = "distant ones were not searched"
        if found.equivalents.n_starts:
            distant = "a search found no distant one"
        text = f"It is identified locally: no nearby solution is equivalent, and {distant}."
        return Finding(IDENTIFICATION, text)
    if found.status == Status.AMBIGUOUS:
        text = (
            f"It is ambiguous: {len(found.points)} different solutions fit equally well, and a "
            f"larger sample would not help. {rivals.describe_difference(*found.points[:2])}"
        )
        return Finding(IDENTIFICATION, text, Gravity.UNIDENTIFIED, AMBIGUOUS, IF_AMBIGUOUS)

    text = "It is not identified: infinitely many solutions fit equally well."
    if variables := listing(found.unidentified):
        text += f" They differ in the communalities of {variables}."
    elif terms := listing(found.open_parameters, 6):
        text += f" They differ in {terms}."
    advice = "Use fewer factors, or add variables: each factor needs at least three of its own."
    if any(direction.lacks_pairs for direction in found.of_kind("structural")):
        advice = "Link the forms: observe more of the variables together."
    if found.has_pattern and found.closing_constraints:
        advice = f"Add indicators, or fix the value of {listing(found.closing_constraints[0])}."
    headline = "The model is not identified: other estimates fit these data just as well."
    return Finding(IDENTIFICATION, text, Gravity.UNIDENTIFIED, headline, advice)


def _support(study: Study, found: Identification) -> list[Finding]:
    shown, troubles = f"{found.n_supported} of the {count(found.n_factors, 'factor')}", []
    lacking = "more data or better indicators" if study.lacks_observations else "better indicators"
    if names := listing(found.unsupported):
        merged = dict(found.merged)
        texts = [f"The data do not tell {listing(pair)} apart." for pair in merged.items()]
        if empty := listing(name for name in found.unsupported if name not in merged):
            texts.append(f"The data do not show {empty}: the gain in fit could be due to chance.")
        text = " ".join(texts)
        headline = f"The data show only {shown}: they do not show {names}."
        gravity = Gravity.WEAK
        advice = f"Do not interpret {names} without {lacking}."
        if found.surplus:
            gravity = Gravity.SURPLUS_FACTOR
            advice = f"Drop {listing(found.surplus)} from the model, or find better indicators."
        if not empty:
            headline = f"The data show only {shown}: they do not tell all of them apart."
            advice = f"Merge {listing(found.merged[0])}, or tell them apart with {lacking}."
        if all(any(name in pair for pair in study.indistinct) for name in found.unsupported):
            gravity, advice = Gravity.NONE, ""  # the finding on discriminant validity says why
        troubles.append(Finding(IDENTIFICATION, text, gravity, headline, advice))
    elif found.overfactored:
        text = f"Overfactored: the data support only {shown}."
        headline = f"The model has too many factors: the data support {found.n_supported}."
        advice = f"Run this again with -k {found.n_supported}."
        if found.has_pattern:
            advice = "Merge or drop the weakest factor."
        elif validity.has_bifactor_rotation(study.fit) and found.n_supported > 1:
            # A general factor above k correlated ones adds no dimension to their k.
            advice = validity.bifactor_advice(found.n_supported)
        troubles.append(Finding(IDENTIFICATION, text, Gravity.SURPLUS_FACTOR, headline, advice))
    elif found.too_few_rows:
        cause = "The sample is too small" if study.lacks_observations else "The items are too weak"
        text = f"The data support {shown}. {cause} to confirm or rule out more."
        headline = f"{cause} to establish every factor."
        troubles.append(Finding(IDENTIFICATION, text, Gravity.WEAK, headline, _remedy(study)))
    if names := listing(found.weak):
        text = f"These data say almost nothing about the communalities of {names}."
        headline = f"The estimates for {names} are barely determined by these data."
        advice = f"Do not interpret the loadings of {names} without {lacking}."
        troubles.append(Finding(IDENTIFICATION, text, Gravity.WEAK, headline, advice))
    return troubles


def _groups(study: Study) -> list[Finding]:
    if study.ladder is None:
        return []
    verdict = study.ladder.verdict
    signs = printing.marker_notes(study.fit)  # which have a line of their own
    sentences = [one for one in verdict.sentences if one not in signs]
    text = " ".join([*sentences, *printing.label_notes(study.fit)])
    topic = verdict.across.capitalize()
    is_only_strict = verdict.failing == "strict" and "scalar" in verdict.holding
    if verdict.doubt_on_means:
        return [Finding(topic, text, Gravity.NOT_INVARIANT, verdict.headline, verdict.remedy)]
    if is_only_strict and "residuals" not in study.fit.model.equal:
        return [Finding(topic, text)]  # no comparison of the factors needs that step
    if not verdict.headline:
        return [Finding(topic, text)]
    gravity = Gravity.UNTESTED if verdict.failing is None else Gravity.NOT_INVARIANT
    advice = verdict.advice(lambda term: f"--partial {shlex.quote(term)}")
    return [Finding(topic, text, gravity, verdict.headline, advice)]
