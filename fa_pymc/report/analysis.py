"""The main job: fit twice, check, sample, identify, and say what was found."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr

from fa_pymc import plots
from fa_pymc.data import limits
from fa_pymc.display import count, listing
from fa_pymc.io.files import Source
from fa_pymc.plots.draws import ridge_candidates
from fa_pymc.report.document import Document, Section
from fa_pymc.report.fits import estimate_parts, fit_facts, source_facts, source_sentences
from fa_pymc.report.posterior import PosteriorReport, short_run_along_rotations
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.bayes.diagnose import Diagnostics, diagnose
from fa_pymc.workflow.bayes.predictive_checks import PredictiveChecks, predictive_checks
from fa_pymc.workflow.bayes.rotate import rotate
from fa_pymc.workflow.bayes.sample import check_sampling, sample
from fa_pymc.workflow.fitting import printing
from fa_pymc.workflow.fitting.evaluate import Classification, classify
from fa_pymc.workflow.fitting.fit import ConvergenceWarning
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.verify import verify
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.identification.result import Identification
from fa_pymc.workflow.problems import as_model
from fa_pymc.workflow.verification.result import GRADIENT_TOLERANCE, Verification

CHECK_FACTS = (
    "ok",
    "failures",
    "log_likelihood_gap",
    "covariance_gap",
    "uniqueness_gap",
    "gradient_error",
)
FOUND_FACTS = "n_rotational", "n_structural", "unidentified", "weak", "n_supported", "overfactored"


@dataclass(frozen=True, eq=False)
class _Findings:
    fit: Fit
    checked: dict[str, Verification]
    kind: Classification
    identification: Identification
    mixing: Diagnostics
    checks: PredictiveChecks | None

    @property
    def failures(self) -> list[str]:
        return [
            f"{name}: {text}" for name, check in self.checked.items() for text in check.failures
        ]


def analyze(
    source: Source,
    model: Any,
    rotation: Any,
    min_uniqueness: float,
    seed: int,
    sampling: dict[str, Any],
    announce: Callable[[str], None],
) -> tuple[Document, Fit, xr.DataTree]:
    """The report, the maximum-likelihood fit and the posterior, for any model."""
    model, p = as_model(model), len(source.moments.names)
    data = source.data if model.group is None else source.table
    limits.require(p, limits.DENSE_VARIABLES, "variables to analyze", "Use fit.")
    check_sampling(p, model.n_factors, **sampling)
    checked = {}
    for name, priors in [("ML", None), ("MAP", Priors())]:
        announce(f"Fitting {name} with SciPy and with PyMC, and checking the gradients")
        checked[name] = verify(data, model, priors, min_uniqueness=min_uniqueness, random_seed=seed)
    fit = checked["ML"].scipy
    if model.is_exploratory:
        fit = rotate(fit, rotation)
    announce("Sampling the posterior")
    with warnings.catch_warnings():  # the verdict says it
        warnings.simplefilter("ignore", ConvergenceWarning)
        posterior = sample(
            data, model, rotation=fit.rotation, random_seed=seed, progressbar=False, **sampling
        )
    report = PosteriorReport(posterior, short_run_along_rotations(data, fit, seed))
    announce("Studying identification and checking the posterior")
    findings = _Findings(
        fit=fit,
        checked=checked,
        kind=classify(fit),
        identification=identify(posterior),
        mixing=diagnose(posterior),
        checks=None if source.rows is None else predictive_checks(posterior, random_seed=seed),
    )
    verdict = [*_verdict(findings), *source_sentences(source)]
    sections = [
        Section("Verdict", [*verdict]),
        _fit_section(findings),
        _cross_checks(checked),
        _identification_section(findings, posterior),
        report.section(findings.checks.explanation if findings.checks else []),
    ]
    facts = {"ok": not findings.failures, "verdict": verdict} | source_facts(source)
    facts |= _facts(findings, report)
    title = f"Factor analysis with {count(model.n_factors, 'factor')}, {printing.orientation(fit)}"
    return Document(title, sections, facts, not findings.failures), fit, posterior


def _verdict(findings: _Findings) -> list[str]:
    agreement = "All cross-checks passed: PyMC and SciPy agree, and so do the gradients."
    if findings.failures:
        agreement = f"CROSS-CHECK FAILED. {'; '.join(findings.failures)}."
    kind = findings.kind.kind
    return [
        agreement,
        f"The maximum-likelihood fit is {kind if kind == 'not stationary' else f'a {kind}'}.",
        *findings.fit.notes,
        *_identification_verdict(findings.identification, findings.fit.model.is_exploratory),
        findings.mixing.verdict,
        *(findings.checks.concerns if findings.checks else []),
    ]


def _identification_verdict(found: Identification, can_rotate: bool) -> list[str]:
    lines = []
    if found.overfactored:
        lines.append(f"Overfactored: the draws support {count(found.n_supported, 'factor')}.")
    if loose := listing(found.unidentified + found.weak):
        lines.append(f"The data do not pin down the uniquenesses of {loose}.")
    elif found.n_structural and can_rotate:
        lines.append("The data do not determine the loadings, even up to rotation.")
    elif found.n_structural:
        lines.append("The data do not determine all of the model's parameters.")
    if can_rotate or found.n_rotational:
        return lines or ["The model is identified, up to rotation."]
    return lines or ["The model is identified."]


def _fit_section(findings: _Findings) -> Section:
    fit, figures = findings.fit, {}
    if fit.n_factors:
        figures["Standardised maximum-likelihood loadings."] = partial(plots.loadings, fit)
    sentences = [printing.height(fit), *findings.kind.sentences, *fit.indices.sentences]
    title = "Standardised loadings, by maximum likelihood"
    return Section(title, [*estimate_parts(fit), *sentences], {**figures})


def _identification_section(findings: _Findings, posterior: xr.DataTree) -> Section:
    found, figures = findings.identification, {}
    if findings.fit.n_factors:
        figures["Directions with no curvature cannot be estimated."] = partial(
            plots.spectrum, found
        )
    if len(ridge_candidates(posterior)):
        caption = (
            "The likelihood and the draws, for the variable whose uniqueness is least certain."
        )
        figures[caption] = partial(plots.ridge, posterior)
    directions = [found.table().set_index("kind")] if len(found.table()) else []
    return Section("Identification", [*found.explanation, *directions], {**figures})


def _facts(findings: _Findings, report: PosteriorReport) -> dict[str, Any]:
    checks = {
        name: {key: getattr(check, key) for key in CHECK_FACTS}
        for name, check in findings.checked.items()
    }
    draws = {"diagnostics": report.diagnostics, "standardized": report.estimates}
    return fit_facts(findings.fit) | {
        "kind": str(findings.kind.kind),
        "checks": checks,
        "identification": {key: getattr(findings.identification, key) for key in FOUND_FACTS},
        "posterior": asdict(findings.mixing) | draws,
    }


def _cross_checks(checked: dict[str, Verification]) -> Section:
    def column(check: Verification) -> dict[str, str]:
        errors = check.gradient_errors.max(axis=1)
        return {
            "log-likelihood, SciPy": f"{check.scipy.log_likelihood:.4f}",
            "log-likelihood, PyMC": f"{check.pymc.log_likelihood:.4f}",
            "gap in log-likelihood": f"{check.log_likelihood_gap:.1e}",
            "gap in Σ (standardised)": f"{check.covariance_gap:.1e}",
            "gap in ψ (relative)": f"{check.uniqueness_gap:.1e}",
            **{f"gradient error, {name}": f"{error:.1e}" for name, error in errors.items()},
            "error against a dense density": f"{check.value_error:.1e}",
            "passed": "yes" if check.ok else "NO",
        }

    method = (
        "Each engine starts afresh. PyTensor's gradients must match the analytic score equations "
        f"within {GRADIENT_TOLERANCE:g}, at random points and at the optimum. Every likelihood "
        "must match a dense scipy.stats density on the data as read."
    )
    table = pd.DataFrame({name: column(check) for name, check in checked.items()})
    return Section("PyMC against SciPy, and the gradient check", [method, table])
