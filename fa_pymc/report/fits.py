"""The report on one fit, which needs no PyMC."""

from fa_pymc.display import count
from fa_pymc.report import facts, findings, sections
from fa_pymc.report.document import Document
from fa_pymc.report.study import Study
from fa_pymc.report.verdict import Verdict
from fa_pymc.workflow.fitting import printing


def fit_document(study: Study) -> Document:
    verdict = Verdict.of(findings.findings(study), [], findings.if_well(study))
    return Document(
        title(study),
        verdict,
        [*sections.of_fit(study), sections.reproduction(study.request)],
        facts.of_data(study, verdict) | facts.of_fit(study),
        ok=study.fit.converged,
    )


def title(study: Study) -> str:
    factors = count(study.fit.n_factors, "factor")
    return f"Factor analysis of {study.request.name}: {factors}, {printing.orientation(study.fit)}"
