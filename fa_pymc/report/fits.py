"""The reports on one fit and on a comparison of fits, with their content for `--json`."""

import inspect
import platform
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.display import Part, Table, Verbatim, count, listing
from fa_pymc.identification.equivalents import Status
from fa_pymc.report.document import Document, Figure, Finding, Gravity, Section, Verdict
from fa_pymc.report.study import (
    ANALYSED,
    MOST_VARIABLES,
    Request,
    Study,
    data_analysed,
    dependence,
    judgements,
    verdict_on,
)
from fa_pymc.report.validity import MOST_CORRELATION
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.syntax import describe
from fa_pymc.workflow.fitting import printing, tables
from fa_pymc.workflow.fitting.latent_means import explained
from fa_pymc.workflow.fitting.reliability import sums_of
from fa_pymc.workflow.selection.invariance_verdict import STEPS
from fa_pymc.workflow.selection.ranking import column_beside, comparison_table

FITTING_PACKAGES = ("fa-pymc", "numpy", "scipy", "pandas")
SAMPLING_PACKAGES = (*FITTING_PACKAGES, "pymc", "pytensor", "nutpie", "arviz")
MOST_DIAGRAMS, MOST_IN_DIAGRAM = 4, 80  # groups, and variables
N_MODIFICATIONS = 5
TEST_HEADINGS = {  # "{}" is where a scaled column has its suffix
    "chi_square{}": "χ²",
    "df": "df",
    "p_value{}": "p",
    "rmsea{}": "RMSEA",
    "cfi{}": "CFI",
    "tli{}": "TLI",
    "nested_in": "nested in",
    "chi_square_diff{}": "Δχ²",
    "df_diff": "Δdf",
    "p_diff{}": "p of Δ",
    "cfi_diff{}": "ΔCFI",
}
OF_FIT = (
    *("n_factors", "converged", "log_likelihood", "discrepancy", "heywood", "notes"),
    *("loadings", "uniquenesses", "mean", "factor_correlation", "thresholds", "determinacy"),
)
OF_IDENTIFICATION = (
    *("status", "n_rotational", "n_structural", "unidentified", "weak"),
    *("n_supported", "overfactored"),
)

CRITERIA = {
    "Leave-one-out prediction (LOO), as a log density: higher is better": {
        "elpd_loo": "LOO",
        "elpd_diff": "difference",
        "dse": "SE of difference",
        "p_loo": "effective parameters",
        "bad_pareto_k": "high Pareto k",
    },
    "Marginal likelihood (evidence), in the data's units: higher is better": {
        "log_evidence": "log evidence",
        "evidence_error": "Monte Carlo error",
        "probability": "probability",
    },
    "Information criteria: lower is better": {
        "aic": "AIC",
        "bic": "BIC",
        "criterion": "scaled χ² − df log n",
        "n_parameters": "parameters",
        "flags": "flags",
    },
}


def fit_document(
    study: Study, more: Sequence[Finding] = (), checks: Sequence[Finding] = ()
) -> Document:
    """The report on one fit, whose verdict has any `more` findings and `checks` too."""
    fit, verdict = study.fit, verdict_on(study, more, checks)
    factors = count(fit.n_factors, "factor")
    title = f"Factor analysis of {study.request.name}: {factors}, {printing.orientation(fit)}"
    correlations = [tables.factor_correlations(fit, study.errors)] if fit.is_oblique else []
    sections = [
        _data(study),
        _choice(study),
        _loadings(study),
        _paths(study),
        Section("Factor correlations", correlations if fit.n_factors > 1 else []),
        Section("Variance explained", [tables.variance_explained(fit)] if fit.n_factors else []),
        _reliability(study),
        _discriminant_validity(study),
        _fit(study),
        _residuals(study),
        _invariance(study),
        _latent_means(study),
        _parameters(study),
        _identification(study),
        reproduction(study.request),
    ]
    facts = _facts_of_data(study, verdict) | _facts_of_fit(study)
    return Document(title, verdict, sections, facts, ok=fit.converged)


# The sections that follow the verdict


def _data(study: Study) -> Section:
    """Each variable as it was read, so that a code or a reversed scale shows."""
    source, names = study.request.source, list(study.fit.names)
    summary = source.moments.standardized
    columns = {
        "mean": summary.center,
        "sd": np.sqrt(summary.variance),
        "missing": 1 - summary.counts / summary.n_obs,
    }
    frame = pd.DataFrame(columns, list(source.moments.names))
    formats: dict[Any, display.Format] = {"missing": display.percent}
    if (ranges := source.ranges) is not None:
        frame = ranges.join(frame)
        if (ranges % 1 == 0).all(axis=None):
            formats |= dict.fromkeys(ranges, display.whole)
    if not source.moments.has_mean:
        frame = frame[["sd"]]
    if (clustering := study.fit.moments.clustering) is not None:
        frame["intraclass correlation"] = pd.Series(clustering.intraclass, names)
        formats["intraclass correlation"] = display.decimals
    if 0 < len(study.fit.ordinal) < len(names):
        frame["treated as"] = np.where(frame.index.isin(study.fit.ordinal), "ordinal", "continuous")
    caption = f"Descriptive statistics, {display.IN_UNITS}"
    table = Table(caption, frame.loc[names], formats=formats, most=MOST_VARIABLES)
    described = f"{study.request.name}: {study.fit.describe_data()}."
    return Section("Data", [described, *source.notes, table])


def _choice(study: Study) -> Section:
    model, factors = study.fit.model, count(study.fit.n_factors, "factor")
    parts: list[Part] = [f"The number of factors was set to {study.fit.n_factors}."]
    if model.is_text:
        parts = [f"The model has {factors}:", Verbatim(inspect.cleandoc(model.definition))]
        if model.unit_variance:
            parts.append("Each factor's variance is fixed at 1.")
        if model.group is not None:
            but = f", except for {listing(model.partial)}" if model.partial else ""
            unasked = (
                "only the parameters that share a label"
                if printing.label_notes(study.fit)
                else "nothing"
            )
            equal = listing(model.equal) or unasked
            parts.append(f"Held equal across the groups of {model.group}: {equal}{but}.")
    shown = _parallel(study)
    return Section("The number of factors", [*parts, *shown.parts], shown.figures)


def _parallel(study: Study) -> Section:
    analysis = study.parallel
    if analysis is None:
        return Section("Parallel analysis", [])
    caption = "Eigenvalues of the data, against those of unrelated variables."
    figure = Figure(caption, lambda plots: plots.scree(analysis))
    return Section("Parallel analysis", analysis.presentation(), [figure])


def _loadings(study: Study) -> Section:
    fit, errors = study.fit, study.errors
    if not fit.measured:
        return Section("Loadings", [])
    is_general = np.zeros(fit.n_factors, dtype=bool)
    if study.reliability is not None:
        is_general = np.isin(np.arange(fit.n_factors), sums_of(fit).general)
    parts: list[Part] = [tables.sorted_loadings(fit, errors, is_general)]
    if errors is not None and errors.withheld:
        parts.append(" ".join(["Some intervals are not given.", *errors.withheld]))
    figures = []
    if fit.n_factors and (fit.model.is_exploratory or len(fit.names) > MOST_IN_DIAGRAM):
        figures = [Figure("Standardised loadings.", lambda plots: plots.loadings(fit))]
    elif fit.n_factors and not fit.has_paths:
        figures = _diagrams(study)
    return Section("Loadings", parts, figures)


def _paths(study: Study) -> Section:
    fit = study.fit
    figures = _diagrams(study) if fit.has_paths and len(fit.names) <= MOST_IN_DIAGRAM else []
    parts: list[Part] = [*tables.paths(fit)] if study.has_parameter_table else []
    return Section("Paths" if fit.has_paths else "Defined parameters", parts, figures)


def _diagrams(study: Study) -> list[Figure]:
    return [_diagram(study, group) for group in study.fit.data.labels[:MOST_DIAGRAMS]]


def _diagram(study: Study, group: Any) -> Figure:
    where = f" for group {group}" if study.fit.data.is_grouped else ""
    return Figure(
        f"Path diagram{where}, with standardised estimates. Dotted curves are correlations; "
        "between dependent variables they are residual correlations. Red paths are negative. The "
        "number beside a variable is its standardised residual variance.",
        lambda plots: plots.path_diagram(study.fit, group=group),
    )


def _reliability(study: Study) -> Section:
    if study.reliability is None:
        return Section("Reliability", [])
    meaning = (
        "Omega is the share of the sum's variance that is due to all the factors, and omega "
        "hierarchical, where it differs, the share due to this one. AVE is the mean squared "
        "standardised loading. Determinacy is the correlation between a factor and its scores, "
        "for an observation with no missing values"
    )
    if study.fit.ordinal:
        meaning += "; it is for the latent responses, and so an upper limit"
    parts: list[Part] = [study.reliability, f"{meaning}."]
    if "ecv" in study.reliability.frame:
        parts.append(
            "ECV, the explained common variance, is each factor's share of the common variance of "
            "the general factor's items. The general factor's omega is omega total."
        )
    if study.items is not None:
        parts += [study.items, "The corrected correlation is with the sum of the other items."]
    return Section("Reliability", parts)


def _discriminant_validity(study: Study) -> Section:
    meaning = (
        "HTMT is the mean correlation between two factors' items, relative to that among each "
        "factor's own. HTMT2 takes geometric means, which allow for unequal loadings. A ratio or a "
        f"correlation above {MOST_CORRELATION} suggests that the two factors are one. The "
        "Fornell–Larcker criterion asks that each factor's AVE exceed their shared variance."
    )
    if study.request.waves is not None:
        meaning += " None of this applies to one factor at two occasions, which may well be stable."
    return Section("Discriminant validity", [] if study.pairs is None else [study.pairs, meaning])


def _fit(study: Study) -> Section:
    fit = study.fit
    in_verdict = printing.solution_notes(fit) if study.identification is not None else []
    in_verdict += (
        printing.marker_notes(fit) + printing.label_notes(fit) + printing.dropout_notes(fit)
    )
    notes = [note for note in fit.notes if note not in in_verdict]
    indices = fit.indices.at_level(tables.PROB)
    return Section("Fit", [*indices.presentation(), fit.describe_objective(), *notes])


def _residuals(study: Study) -> Section:
    parts = [] if study.residuals is None else [study.residuals]
    if study.modifications is not None:
        best = study.modifications.head(N_MODIFICATIONS)
        terms = pd.Index(map(describe, best["lhs"], best["op"], best["rhs"]), name="parameter")
        best = best.set_index(["group", terms] if "group" in best else terms)
        names = {"mi": "modification index", "epc": "expected change"}
        caption = "The largest modification indices, with unstandardised expected changes"
        parts.append(Table(caption, best[list(names)].rename(columns=names)))
    return Section("Residuals and modification indices", parts)


def _invariance(study: Study) -> Section:
    ladder = study.ladder
    if ladder is None:
        return Section("Invariance", [])
    steps = (STEPS[step].parameters for step in ladder.table.index[1:])
    meaning = (
        "The configural model has no equality constraints. The later steps add, in turn, equal "
        f"{listing(steps)}."
    )
    verdict = ladder.verdict
    parts: list[Part] = [f"{meaning} {verdict.criteria}"]
    parts += _tests_of_models(ladder.table, "the step above")
    by_group = _tests_of_models(ladder.by_group)[:1]
    parts += [replace(one, caption=f"{one.caption}; each group by itself") for one in by_group]
    if verdict.differing:
        gains = {release.term: release.mi for release in verdict.differing[:N_MODIFICATIONS]}
        frame = pd.Series(gains).rename_axis("parameter").to_frame("modification index")
        caption = (
            f"The parameters that differ significantly at the {verdict.failing} step (unscaled)"
        )
        parts += [Table(caption, frame)]
        if len(frame) > 1:
            parts += ["One parameter that differs can make others seem to: free one at a time."]
    return Section(f"Invariance across the {verdict.across}", parts)


def _latent_means(study: Study) -> Section:
    parts, ladder = explained(study.latent_means), study.ladder
    if ladder is not None and "scalar" not in ladder.verdict.holding:
        doubt = "Scalar invariance is not established, so the latent means cannot be compared."
        parts.insert(0, f"{doubt} These estimates assume it." if parts else doubt)
    elif parts and ladder is not None and (names := listing(ladder.verdict.untested)):
        parts.insert(0, f"Scalar invariance is not established for {names}.")
    if ladder is not None and ladder.verdict.doubt_on_means:
        parts.insert(0, ladder.verdict.doubt_on_means)
    elif parts:
        parts[:0] = printing.dropout_notes(study.fit)
    return Section("Latent means", parts)


def _tests_of_models(comparison: pd.DataFrame, against: str = "") -> list[Table]:
    """The scaled tests and the normal-theory ones, where they exist. Δ is `against` a model."""
    found: list[Table] = []
    for suffix, kind in {
        "_scaled": "by the scaled (robust) chi-square",
        "": "unscaled",
    }.items():
        if not suffix and comparison.get("bic", pd.Series()).isna().all():
            continue  # ordinal items have only the scaled test
        if not suffix and found and comparison["p_value"].equals(comparison["p_value_scaled"]):
            continue  # and so have clusters
        if comparison.get(f"chi_square{suffix}", pd.Series()).notna().any():
            headings = {
                column_beside(name, suffix, comparison): heading
                for name, heading in TEST_HEADINGS.items()
            }
            if "cfi_robust" in headings:
                kind += ", with robust indices"
            table = comparison_table(f"Fit, {kind}", comparison, headings)
            if "Δχ²" in table.frame:
                table = replace(table, caption=f"{table.caption}; Δ is against {against}")
            found.append(table)
    return found


def _parameters(study: Study) -> Section:
    parts = [tables.parameters(study.fit)] if study.has_parameter_table else []
    if study.fit.ordinal:
        parts.append(tables.thresholds(study.fit))
    return Section("All parameters" if not study.fit.model.is_exploratory else "Thresholds", parts)


def _identification(study: Study) -> Section:
    found = study.identification
    if found is None:
        return Section("Identification", [])
    figures = []
    if found.unidentified or found.weak:
        caption = "How well each combination of uniquenesses is identified; at 0, not at all."
        figures.append(Figure(caption, lambda plots: plots.spectrum(found)))
    # Of its tables, only that of the rival solutions is for a general reader.
    parts = found.presentation() if found.status == Status.AMBIGUOUS else found.explanation
    return Section("Identification", parts, figures)


def reproduction(request: Request, packages: tuple[str, ...] = FITTING_PACKAGES) -> Section:
    versions = [f"{name} {version(name)}" for name in packages]
    used = ", ".join([*versions, f"Python {platform.python_version()}"])
    return Section("To reproduce this", [Verbatim(request.call), f"Seed {request.seed}; {used}."])


# The content for scripts


def _facts_of_data(study: Study, verdict: Verdict) -> dict[str, Any]:
    """What every command gives."""
    moments = study.fit.moments
    return {
        "verdict": verdict.sentences,
        "n_obs": moments.n_obs,
        "variables": moments.names,
        "n_missing_cells": study.observed.pooled.n_missing,
        "left_out": study.request.source.left_out,
        "ordinal": study.fit.ordinal,
        "n_clusters": moments.clustering and moments.clustering.n_clusters,
        "intraclass_correlations": moments.clustering and study.fit.intraclass_correlations,
        "dependent_rows": study.dependence is not None,
        "parallel_analysis": study.parallel and study.parallel.n_factors,
        "n_factors_by_criterion": study.parallel and study.parallel.criteria.to_dict(),
        "invariance": study.ladder and study.ladder.table,
        "invariance_verdict": study.ladder and study.ladder.table.attrs,
        "latent_means": study.latent_means and _records(study.latent_means),
        "call": study.request.call,
        "seed": study.request.seed,
    }


def _records(table: Table) -> list[dict]:
    return table.with_ends().reset_index().to_dict("records")


def _facts_of_fit(study: Study) -> dict[str, Any]:
    fit, unit = study.fit, study.fit.standardized()
    found, errors = study.identification, study.errors
    return {key: getattr(fit, key) for key in OF_FIT} | {
        "rotation": fit.rotation and fit.rotation.method,
        "standardized_loadings": unit.loadings,
        "standardized_uniquenesses": unit.uniquenesses,
        "standardized_loading_errors": errors and errors.standardized().loadings,
        "error_method": errors and errors.method,
        "parameters": fit.table().to_dict("records") if study.has_parameter_table else None,
        **({"r_squared": fit.r_squared} if fit.has_paths else {}),
        "reliability": study.reliability and study.reliability.with_ends(),
        "item_statistics": study.items and study.items.frame,
        "discriminant_validity": study.pairs and study.pairs.with_ends(),
        "indices": fit.indices.to_dict(),
        "optima": fit.optima.to_dict("records"),
        "identification": found and {key: getattr(found, key) for key in OF_IDENTIFICATION},
    }


# A comparison of numbers of factors, or of models


def comparison_document(
    study: Study, table: pd.DataFrame, models: dict[Any, FactorModel]
) -> Document:
    """`study` is of the recommended model, or of the first if none is."""
    recommended = next(iter(table.index[table["recommended"]]), None)
    verdict = _verdict(study, table, recommended)
    is_sampled = "elpd_loo" in table or "log_evidence" in table
    packages = SAMPLING_PACKAGES if is_sampled else FITTING_PACKAGES
    subject = "The number of factors in" if table.index.name != "model" else "Models of"
    return Document(
        f"{subject} {study.request.name}",
        verdict,
        [
            _data(study),
            _comparison(table),
            _parallel(study),
            _definitions(models),
            _invariance(study),
            _latent_means(study),
            reproduction(study.request, packages),
        ],
        _facts_of_data(study, verdict) | {"recommended": recommended, "table": table},
    )


def _verdict(study: Study, table: pd.DataFrame, recommended: object) -> Verdict:
    """The recommendation, with its model's own findings; a grave one takes over the headline."""
    compared = f"Compared {listing(table.sort_index().index)} factors."
    if table.index.name == "model":
        compared = f"Compared {count(len(table), 'model')}: {listing(table.index)}."
    analysed = Finding(ANALYSED, f"{data_analysed(study)} {compared}")
    if dependent := dependence(study):
        none = Finding(
            "Choice", "Every criterion assumes independent observations, so none applies."
        )
        return Verdict.of([*dependent, analysed, none], [], none)

    choice = [line for line in table.attrs["verdict"] if line != study.fit.describe_variables()]
    if study.parallel is not None and not study.parallel.doubt:
        choice.append(study.parallel.conclusion)
    if recommended is None:
        headline = "No number of factors is recommended: the largest tried passes no test of fit."
        advice = "Compare more factors, and see which solutions make sense."
        none = Finding("Choice", " ".join(choice), Gravity.POOR_FIT, headline, advice)
        return Verdict.of([analysed, none], [], none)
    name, option = count(study.fit.n_factors, "factor"), f"-k {study.fit.n_factors}"
    if table.index.name == "model" and study.fit.model.is_text:
        name, option = str(recommended), "that --model"
    headline = f"Recommended: {name}."
    advice = f"Run fa-pymc fit or analyze with {option}, and see whether its factors make sense."
    judged = []
    for finding in judgements(study):
        # A lone fit's advice on misfit is to compare, which has just been done.
        is_misfit = finding.gravity in (Gravity.POOR_FIT, Gravity.ROUGH_FIT)
        following = advice if is_misfit and study.fit.model.is_exploratory else finding.advice
        judged.append(replace(finding, headline=f"{headline} {finding.headline}", advice=following))
    if "poor mixing" in table.loc[recommended, "flags"]:
        text = "Its chains did not mix well, so its LOO is rough."
        doubt = Finding("Chains", text, Gravity.POOR_MIXING, f"{headline} {text}", "Raise --draws.")
        judged.append(doubt)
    if_well = Finding(
        "", "", headline=f"{headline} It fits well, and is identified.", advice=advice
    )
    return Verdict.of([analysed, Finding("Choice", " ".join(choice)), *judged], [], if_well)


def _comparison(table: pd.DataFrame) -> Section:
    shown = table.rename_axis("model" if table.index.name == "model" else "factors")
    criteria = [comparison_table(caption, shown, columns) for caption, columns in CRITERIA.items()]
    parts = [one for one in criteria if one.frame.shape[1]]
    parts += _tests_of_models(shown, "the model that each is nested in")
    figure = Figure(
        "Each model's difference from the best one.", lambda plots: plots.comparison(table)
    )
    return Section("Comparison, best first", parts, [figure])


def _definitions(models: dict[Any, FactorModel]) -> Section:
    parts: list[Part] = []
    for name, model in models.items():
        if model.is_text:
            parts += [f"{name}:", Verbatim(inspect.cleandoc(model.definition))]
    return Section("The models", parts)
