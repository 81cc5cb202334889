"""The main job: fit twice, check, sample, identify, and say what was found."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import xarray as xr

from fa_pymc.data import limits
from fa_pymc.plots.draws import ridge_candidates
from fa_pymc.report import facts, findings, sections
from fa_pymc.report.cross_checks import CrossChecks
from fa_pymc.report.document import Document, Figure, Section
from fa_pymc.report.fits import title
from fa_pymc.report.posterior import PosteriorReport, short_run_along_rotations
from fa_pymc.report.study import Request, Study
from fa_pymc.report.verdict import Verdict
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.bayes.predictive_checks import predictive_checks
from fa_pymc.workflow.bayes.rotate import rotate
from fa_pymc.workflow.bayes.sample import check_sampling, sample
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, rotation_for
from fa_pymc.workflow.fitting.verify import verify
from fa_pymc.workflow.identification.identify import identify

type Announce = Callable[[str], None]


def analyze(
    request: Request,
    model: FactorModel,
    rotation: str | None,
    sampling: dict[str, Any],
    announce: Announce,
) -> tuple[Document, Study, xr.DataTree]:
    """The report, the study of the fit, and the posterior."""
    names = request.source.moments.names
    limits.require(len(names), limits.DENSE_VARIABLES, "variables to analyze", "Use fit.")
    check_sampling(len(names), model.n_factors, **sampling)
    criterion = rotation_for(model, names, rotation)
    checks = _cross_check(request, model, announce)
    fit = rotate(checks.fit, criterion) if model.is_exploratory else checks.fit

    announce("Sampling the posterior")
    data, seed = request.data, request.seed
    with warnings.catch_warnings():  # the verdict says it
        warnings.simplefilter("ignore", ConvergenceWarning)
        posterior = sample(
            data, model, rotation=criterion, random_seed=seed, progressbar=False, **sampling
        )
    short_run = short_run_along_rotations(data, fit, seed)

    announce("Studying identification and checking the posterior")
    has_rows = request.source.rows is not None
    predictive = predictive_checks(posterior, random_seed=seed) if has_rows else None
    study = Study(request, fit, known_identification=identify(posterior))
    drawn = PosteriorReport(posterior, short_run, predictive)
    return _document(study, checks, drawn), study, posterior


def _cross_check(request: Request, model: FactorModel, announce: Announce) -> CrossChecks:
    def checked(name: str, priors: Priors | None) -> Any:
        announce(f"Fitting {name} with SciPy and with PyMC, and checking the gradients")
        floor, seed = request.min_uniqueness, request.seed
        return verify(request.data, model, priors, min_uniqueness=floor, random_seed=seed)

    first = checked("the model", None)
    if first.scipy.ordinal:  # a least-squares fit, which has no MAP
        return CrossChecks({"WLSMV": first})
    return CrossChecks({"ML": first, "MAP": checked("the posterior mode", Priors())})


def _document(study: Study, checks: CrossChecks, drawn: PosteriorReport) -> Document:
    verdict = Verdict.of(
        [*findings.findings(study), *drawn.findings],
        [*checks.findings, drawn.chains],
        findings.if_well(study),
    )
    *estimates, identification = sections.of_fit(study)
    body = [
        *estimates,
        _with_ridge(identification, study, drawn.posterior),
        drawn.section(),
        Section("Checks of the computation", [*checks.details, *drawn.details], drawn.figures),
        sections.reproduction(study.request, sections.SAMPLING_PACKAGES),
    ]
    draws = {"diagnostics": drawn.diagnostics, "standardized": drawn.estimates}
    content = {"ok": checks.ok} | facts.of_data(study, verdict) | facts.of_fit(study)
    content |= checks.facts | {"posterior": asdict(drawn.mixing) | draws}
    return Document(title(study), verdict, body, content, checks.ok)


def _with_ridge(section: Section, study: Study, posterior: xr.DataTree) -> Section:
    if study.fit.ordinal or not len(ridge_candidates(posterior)):
        return section
    caption = (
        "The likelihood and the posterior's draws, for the variable whose uniqueness is least "
        "certain. A small patch means that the data determine it; a long ridge, that they do not."
    )
    ridge = Figure(caption, lambda plots: plots.ridge(posterior))
    return replace(section, figures=[*section.figures, ridge])
