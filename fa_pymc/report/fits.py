"""Reports that need no PyMC: one fit, or a comparison of numbers of factors."""

from dataclasses import asdict
from typing import Any

import pandas as pd

from fa_pymc.io.files import Source, describe_left_out
from fa_pymc.report.document import Document, Section
from fa_pymc.workflow.fitting import printing
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.selection.parallel_analysis import ParallelAnalysis


def source_sentences(source: Source) -> list[str]:
    left_out = [describe_left_out(source.left_out)] if source.left_out else []
    return [f"Data: {source.moments.describe()}.", *source.notes, *left_out]


def source_facts(source: Source) -> dict[str, Any]:
    moments = source.moments
    return {
        "n_obs": moments.n_obs,
        "variables": moments.names,
        "n_missing_cells": moments.n_missing,
        "left_out": source.left_out,
    }


def estimate_parts(fit: Fit) -> list[str | pd.DataFrame]:
    parts: list[str | pd.DataFrame] = [printing.standardized_table(fit)]
    if fit.is_oblique:
        parts += ["Factor correlations:", fit.factor_correlation]
    if fit.ordinal:
        parts += ["Thresholds:", fit.thresholds]
    return parts


def fit_facts(fit: Fit) -> dict[str, Any]:
    unit = fit.standardized()
    keys = "n_factors", "converged", "log_likelihood", "discrepancy", "heywood", "notes"
    tables = "loadings", "uniquenesses", "mean", "factor_correlation", "ordinal", "thresholds"
    return {key: getattr(fit, key) for key in keys + tables} | {
        "rotation": fit.rotation and fit.rotation.method,
        "standardized_loadings": unit.loadings,
        "standardized_uniquenesses": unit.uniquenesses,
        "indices": asdict(fit.indices),
        "optima": fit.optima.to_dict("records"),
    }


def fit_document(source: Source, fit: Fit) -> Document:
    explained = ["Variance explained:", fit.variance_explained.T] if fit.n_factors else []
    sections = [
        Section("Data", [*source_sentences(source), fit.describe_variables()]),
        Section("Standardised loadings", [*estimate_parts(fit), *explained]),
        Section("Fit", [*fit.notes, fit.describe_objective(), *fit.indices.sentences]),
    ]
    facts = source_facts(source) | fit_facts(fit)
    return Document(printing.method(fit), sections, facts, fit.converged)


def comparison_document(
    source: Source, table: pd.DataFrame, parallel: ParallelAnalysis
) -> Document:
    best = table.index[table["recommended"]][0]
    verdict = [
        *table.attrs["verdict"],
        f"Parallel analysis suggests {parallel.n_factors}.",
        *source_sentences(source),
    ]
    shown = table.rename_axis("k")
    sections = [Section("Verdict", [*verdict])]
    if "elpd_loo" in table:
        columns = ["elpd_loo", "elpd_diff", "dse", "p_loo", "bad_pareto_k"]
        sections.append(Section("Leave-one-out, best first", [shown[columns]]))
    if table.attrs["ordinal"]:
        columns = ["criterion", "chi_square_scaled", "df", "p_value", "rmsea_scaled", "flags"]
        sections.append(Section("Weighted least squares", [shown[columns]]))
    else:
        columns = ["aic", "bic", "chi_square", "df", "p_value", "rmsea", "cfi", "tli", "flags"]
        sections.append(Section("Maximum likelihood", [shown[columns]]))
    facts = {"recommended": best, "parallel_analysis": parallel.n_factors, "table": table}
    facts["ordinal"] = table.attrs["ordinal"]
    return Document("The number of factors", sections, source_facts(source) | facts)
