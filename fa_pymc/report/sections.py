"""The sections of a report that follow its verdict, and that need no sampling."""

import inspect
import platform
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.display import Part, Table, Verbatim, count, listing
from fa_pymc.identification.equivalents import Status
from fa_pymc.report.document import Figure, Section
from fa_pymc.report.study import MOST_VARIABLES, Request, Study
from fa_pymc.spec.syntax import describe
from fa_pymc.workflow.fitting import printing, tables
from fa_pymc.workflow.selection.ranking import comparison_table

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


def of_fit(study: Study) -> list[Section]:
    """The sections on a fit, in reading order."""
    fit = study.fit
    correlations = [tables.factor_correlations(fit, study.errors)] if fit.is_oblique else []
    return [
        data(study),
        _choice(study),
        _loadings(study),
        Section("Factor correlations", correlations if fit.n_factors > 1 else []),
        Section("Variance explained", [tables.variance_explained(fit)] if fit.n_factors else []),
        _reliability(study),
        _fit(study),
        _residuals(study),
        invariance(study),
        _parameters(study),
        _identification(study),
    ]


def data(study: Study) -> Section:
    """Each variable as it was read, so that a code or a reversed scale shows."""
    source, names = study.request.source, list(study.fit.names)
    summary = source.moments.standardized
    columns = {
        "mean": summary.center,
        "sd": np.sqrt(summary.variance),
        "missing": 1 - summary.counts / summary.n_obs,
    }
    frame = pd.DataFrame(columns, list(source.moments.names))
    formats = {"missing": display.percent}
    if (ranges := source.ranges) is not None:
        frame = ranges.join(frame)
        if (ranges % 1 == 0).all(axis=None):
            formats |= dict.fromkeys(ranges, display.whole)
    if not source.moments.has_mean:
        frame = frame[["sd"]]
    if 0 < len(study.fit.ordinal) < len(names):
        frame["treated as"] = np.where(frame.index.isin(study.fit.ordinal), "ordinal", "continuous")
    caption = f"The variables as read, {display.IN_UNITS}"
    table = Table(caption, frame.loc[names], formats=formats, most=MOST_VARIABLES)
    described = f"{study.request.name}: {study.fit.describe_data()}."
    return Section("Data", [described, *source.notes, table])


def _choice(study: Study) -> Section:
    model, factors = study.fit.model, count(study.fit.n_factors, "factor")
    parts: list[Part] = [f"The analysis was asked for {factors}."]
    if model.is_text:
        parts = [f"The model's text sets {factors}:", Verbatim(inspect.cleandoc(model.definition))]
        if model.unit_variance:
            parts.append("Each factor's variance is fixed at 1.")
        if model.group is not None:
            but = f", except for {listing(model.partial)}" if model.partial else ""
            unasked = "only what the labels tie" if printing.label_notes(study.fit) else "nothing"
            equal = listing(model.equal) or unasked
            parts.append(f"Held equal across the groups of {model.group}: {equal}{but}.")
    shown = parallel(study)
    return Section("The number of factors", [*parts, *shown.parts], shown.figures)


def parallel(study: Study) -> Section:
    analysis = study.parallel
    if analysis is None:
        return Section("Parallel analysis", [])
    caption = "Principal components of the data, against those of unrelated variables."
    figure = Figure(caption, lambda plots: plots.scree(analysis))
    return Section("Parallel analysis", analysis.presentation(), [figure])


def _loadings(study: Study) -> Section:
    fit, errors = study.fit, study.errors
    parts: list[Part] = [tables.sorted_loadings(fit, errors)]
    if errors is not None and errors.withheld:
        parts.append(" ".join(["Some intervals are not given.", *errors.withheld]))
    figures = []
    if fit.n_factors and (fit.model.is_exploratory or len(fit.names) > MOST_IN_DIAGRAM):
        figures = [Figure("Standardised loadings.", lambda plots: plots.loadings(fit))]
    elif fit.n_factors:
        figures = [_diagram(study, group) for group in fit.data.labels[:MOST_DIAGRAMS]]
    return Section("Loadings", parts, figures)


def _diagram(study: Study, group: Any) -> Figure:
    where = f" for group {group}" if study.fit.data.is_grouped else ""
    return Figure(
        f"Path diagram{where}, with standardised estimates. Curves are correlations, and the "
        "number beside a variable is the share of its variance that is its own.",
        lambda plots: plots.path_diagram(study.fit, group=group),
    )


def _reliability(study: Study) -> Section:
    if study.reliability is None:
        return Section("Reliability", [])
    meaning = (
        "Omega is the share of the sum's variance that is due to all the factors, and omega "
        "hierarchical, where it differs, the share due to this one. AVE is the mean squared "
        "standardised loading. Determinacy is the correlation between a factor and its scores, "
        "for a row with no missing cell"
    )
    if study.fit.ordinal:
        meaning += "; it is for the responses behind the answers, and so an upper limit"
    return Section("Reliability", [study.reliability, f"{meaning}."])


def _fit(study: Study) -> Section:
    fit = study.fit
    in_verdict = printing.solution_notes(fit) if study.identification is not None else []
    in_verdict += printing.label_notes(fit)
    notes = [note for note in fit.notes if note not in in_verdict]
    return Section("Fit", [*fit.indices.presentation(), fit.describe_objective(), *notes])


def _residuals(study: Study) -> Section:
    parts = [] if study.residuals is None else [study.residuals]
    if study.modifications is not None:
        best = study.modifications.head(N_MODIFICATIONS)
        terms = pd.Index(map(describe, best["lhs"], best["op"], best["rhs"]), name="parameter")
        best = best.set_index(["group", terms] if "group" in best else terms)
        names = {"mi": "fall in chi-square", "epc": "expected change"}
        caption = "The largest modification indices, with changes on the model text's own scale"
        parts.append(Table(caption, best[list(names)].rename(columns=names)))
    return Section("What the model misses", parts)


def invariance(study: Study) -> Section:
    ladder = study.ladder
    if ladder is None:
        return Section("Invariance across the groups", [])
    meaning = (
        "Configural holds nothing equal. Metric holds the loadings equal, scalar the intercepts "
        "too, and strict the residual variances too."
    )
    verdict = ladder.verdict
    parts: list[Part] = [f"{meaning} {verdict.criteria}"]
    parts += tests_of_models(ladder.table, "the step above")
    by_group = tests_of_models(ladder.by_group)[:1]
    parts += [replace(one, caption=f"{one.caption}; each group by itself") for one in by_group]
    if verdict.differing:
        gains = {release.term: release.mi for release in verdict.differing[:N_MODIFICATIONS]}
        frame = pd.Series(gains).rename_axis("parameter").to_frame("fall in chi-square if freed")
        caption = f"What differs significantly at the {verdict.failing} step (unscaled)"
        parts += [Table(caption, frame)]
        if len(frame) > 1:
            parts += ["One parameter that differs can make others seem to: free one at a time."]
    return Section("Invariance across the groups", parts)


def tests_of_models(comparison: pd.DataFrame, against: str = "") -> list[Table]:
    """The scaled tests and the normal-theory ones, where they exist. Δ is `against` a model."""
    found = []
    for suffix, kind in {
        "_scaled": "scaled for rows that are not Gaussian",
        "": "unscaled",
    }.items():
        if not suffix and "log_likelihood" not in comparison and "criterion" in comparison:
            continue  # ordinal items have only the scaled test
        if comparison.get(f"chi_square{suffix}", pd.Series()).notna().any():
            headings = {name.format(suffix): heading for name, heading in TEST_HEADINGS.items()}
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
        caption = "How firmly the data fix each combination of uniquenesses; at 0, not at all."
        figures.append(Figure(caption, lambda plots: plots.spectrum(found)))
    # Of its tables, only that of the rival solutions is for a general reader.
    parts = found.presentation() if found.status == Status.AMBIGUOUS else found.explanation
    return Section("Identification", parts, figures)


def reproduction(request: Request, packages: tuple[str, ...] = FITTING_PACKAGES) -> Section:
    versions = [f"{name} {version(name)}" for name in packages]
    used = ", ".join([*versions, f"Python {platform.python_version()}"])
    return Section("To reproduce this", [Verbatim(request.call), f"Seed {request.seed}; {used}."])
