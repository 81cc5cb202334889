"""The reports on one fit and on a comparison of fits, with their content for `--json`."""

import inspect
from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from fa_pymc.display import Part, Verbatim, count, listing
from fa_pymc.report import findings, sections
from fa_pymc.report.document import Document, Figure, Finding, Gravity, Section, Verdict
from fa_pymc.report.study import Study
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.fitting import printing
from fa_pymc.workflow.selection.ranking import comparison_table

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
        "elpd_diff": "behind the best",
        "dse": "its error",
        "p_loo": "effective parameters",
        "bad_pareto_k": "unreliable rows",
    },
    "Evidence, in the data's units: higher is better": {
        "log_evidence": "log evidence",
        "evidence_error": "its error",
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


def fit_document(study: Study) -> Document:
    verdict = findings.verdict(study)
    return Document(
        title(study),
        verdict,
        [*sections.of_fit(study), sections.reproduction(study.request)],
        facts_of_data(study, verdict) | facts_of_fit(study),
        ok=study.fit.converged,
    )


def title(study: Study) -> str:
    factors = count(study.fit.n_factors, "factor")
    return f"Factor analysis of {study.request.name}: {factors}, {printing.orientation(study.fit)}"


# The content for scripts


def facts_of_data(study: Study, verdict: Verdict) -> dict[str, Any]:
    """What every command gives."""
    moments = study.fit.moments
    return {
        "verdict": verdict.sentences,
        "n_obs": moments.n_obs,
        "variables": moments.names,
        "n_missing_cells": study.observed.pooled.n_missing,
        "left_out": study.request.source.left_out,
        "ordinal": study.fit.ordinal,
        "dependent_rows": study.dependence is not None,
        "parallel_analysis": study.parallel and study.parallel.n_factors,
        "invariance": study.invariance,
        "invariance_verdict": study.ladder and study.ladder.table.attrs,
        "call": study.request.call,
        "seed": study.request.seed,
    }


def facts_of_fit(study: Study) -> dict[str, Any]:
    fit, unit = study.fit, study.fit.standardized()
    found, errors = study.identification, study.errors
    return {key: getattr(fit, key) for key in OF_FIT} | {
        "rotation": fit.rotation and fit.rotation.method,
        "standardized_loadings": unit.loadings,
        "standardized_uniquenesses": unit.uniquenesses,
        "standardized_loading_errors": errors and errors.standardized().loadings,
        "error_method": errors and errors.method,
        "parameters": fit.table().to_dict("records") if study.has_parameter_table else None,
        "reliability": study.reliability and study.reliability.with_ends(),
        "indices": asdict(fit.indices),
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
    packages = sections.SAMPLING_PACKAGES if is_sampled else sections.FITTING_PACKAGES
    subject = "The number of factors in" if table.index.name != "model" else "Models of"
    return Document(
        f"{subject} {study.request.name}",
        verdict,
        [
            sections.data(study),
            _comparison(table),
            sections.parallel(study),
            _definitions(models),
            sections.invariance(study),
            sections.reproduction(study.request, packages),
        ],
        facts_of_data(study, verdict) | {"recommended": recommended, "table": table},
    )


def _verdict(study: Study, table: pd.DataFrame, recommended: object) -> Verdict:
    """The recommendation, with its model's own findings; a grave one takes over the headline."""
    compared = f"Compared {listing(table.sort_index().index)} factors."
    if table.index.name == "model":
        compared = f"Compared {count(len(table), 'model')}: {listing(table.index)}."
    analysed = Finding(findings.ANALYSED, f"{findings.data_analysed(study)} {compared}")
    if dependent := findings.dependence(study):
        none = Finding("Choice", "Every criterion assumes independent rows: none is recommended.")
        return Verdict.of([*dependent, analysed, none], [], none)

    choice = [line for line in table.attrs["verdict"] if line != study.fit.describe_variables()]
    if study.parallel is not None and not study.parallel.doubt:
        found = count(study.parallel.n_factors, "principal component")
        choice.append(f"Parallel analysis finds {found} above noise.")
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
    for finding in findings.judgements(study):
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
    parts += sections.tests_of_models(shown, "the model that each is nested in")
    figure = Figure("How far each is from the best.", lambda plots: plots.comparison(table))
    return Section("Comparison, best first", parts, [figure])


def _definitions(models: dict[Any, FactorModel]) -> Section:
    parts: list[Part] = []
    for name, model in models.items():
        if model.is_text:
            parts += [f"{name}:", Verbatim(inspect.cleandoc(model.definition))]
    return Section("The models", parts)
