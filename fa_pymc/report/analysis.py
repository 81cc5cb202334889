"""The main job: fit twice, check, sample, identify, and say what was found."""

import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import plots
from fa_pymc.data import limits
from fa_pymc.display import count, listing
from fa_pymc.io.files import Source
from fa_pymc.report.document import Document, Section
from fa_pymc.report.fits import estimate_parts, fit_facts, source_facts, source_sentences
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.bayes.diagnose import diagnose
from fa_pymc.workflow.bayes.posterior import Posterior, standardized_draws
from fa_pymc.workflow.bayes.predictive_checks import predictive_checks
from fa_pymc.workflow.bayes.rotate import rotate
from fa_pymc.workflow.bayes.sample import check_sampling, sample
from fa_pymc.workflow.fitting import printing
from fa_pymc.workflow.fitting.evaluate import classify
from fa_pymc.workflow.fitting.fit import ConvergenceWarning
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.verify import verify
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.identification.result import Identification
from fa_pymc.workflow.verification.result import GRADIENT_TOLERANCE, Verification


def analyze(
    source: Source,
    n_factors: int,
    rotation: Any,
    min_uniqueness: float,
    seed: int,
    sampling: dict[str, Any],
    announce: Callable[[str], None],
) -> tuple[Document, Fit, xr.DataTree]:
    moments = source.moments
    limits.require(len(moments.names), limits.DENSE_VARIABLES, "variables to analyze", "Use fit.")
    check_sampling(len(moments.names), n_factors, **sampling)
    checked = {}
    for name, priors in [("ML", None), ("MAP", Priors())]:
        announce(f"Fitting {name} with SciPy and with PyMC, and checking the gradients")
        checked[name] = verify(
            source.data, n_factors, priors, min_uniqueness=min_uniqueness, random_seed=seed
        )
    fit = rotate(checked["ML"].scipy, rotation)
    announce(
        "Sampling the posterior (the first run on a machine also compiles, for about a minute)"
    )
    with warnings.catch_warnings():  # the verdict says it
        warnings.simplefilter("ignore", ConvergenceWarning)
        posterior = sample(
            source.data,
            n_factors,
            rotation=rotation,
            random_seed=seed,
            progressbar=False,
            **sampling,
        )
    announce("Studying identification and checking the posterior")
    kind, mixing, found = classify(fit), diagnose(posterior), identify(posterior)
    checks = None if source.rows is None else predictive_checks(posterior, random_seed=seed)
    wandering, estimates = _wandering(posterior), _posterior_estimates(posterior)

    failures = [
        f"{name}: {failure}" for name, check in checked.items() for failure in check.failures
    ]
    verdict = [
        f"CROSS-CHECK FAILED. {'; '.join(failures)}."
        if failures
        else "All cross-checks passed: PyMC and SciPy agree, and so do the gradients.",
        f"The maximum-likelihood fit is {'a ' * (kind.kind != 'not stationary')}{kind.kind}.",
        *fit.notes,
        *_identification_verdict(found),
        mixing.verdict,
        *(checks.concerns if checks else []),
        *source_sentences(source),
    ]
    figures: dict[str, dict[str, Callable[[], Any]]] = {"fit": {}, "found": {}, "draws": {}}
    if n_factors:
        figures["fit"] = {"Standardised maximum-likelihood loadings.": partial(plots.loadings, fit)}
        figures["found"] = {
            "Directions with no curvature cannot be estimated.": partial(plots.spectrum, found),
            "Draws for the variable whose uniqueness is least certain.": partial(
                plots.ridge, posterior
            ),
        }
        figures["draws"] = {
            "The draws cover every rotation, until they are aligned.": partial(
                plots.orbit, posterior
            ),
            "Aligned standardised loadings.": partial(plots.intervals, posterior),
        }
    directions = [found.table().set_index("kind")] if len(found.table()) else []
    sections = [
        Section("Verdict", [*verdict]),
        Section(
            "Standardised loadings, by maximum likelihood",
            [*estimate_parts(fit), printing.height(fit), *kind.sentences, *fit.indices.sentences],
            figures["fit"],
        ),
        _cross_checks(checked),
        Section("Identification", [*found.explanation, *directions], figures["found"]),
        Section(
            "Posterior",
            [
                "Raw loadings wander over the rotations, so they average zero with a wide spread, "
                "while Σ and ψ stay put. Standardised, with ArviZ's diagnostics:",
                wandering,
                "Aligned standardised loadings and uniquenesses: mean and 90% interval.",
                _with_intervals(estimates),
                *(checks.explanation if checks else []),
            ],
            figures["draws"],
        ),
    ]
    gaps = (
        "ok",
        "failures",
        "log_likelihood_gap",
        "covariance_gap",
        "uniqueness_gap",
        "gradient_error",
    )
    findings = "n_rotational", "n_structural", "unidentified", "weak", "n_supported", "overfactored"
    facts = {"ok": not failures, "verdict": verdict} | source_facts(source) | fit_facts(fit)
    facts |= {
        "kind": str(kind.kind),
        "checks": {
            name: {key: getattr(check, key) for key in gaps} for name, check in checked.items()
        },
        "identification": {key: getattr(found, key) for key in findings},
        "posterior": asdict(mixing) | {"diagnostics": wandering, "standardized": estimates},
    }
    title = f"Factor analysis with {count(n_factors, 'factor')}, {printing.orientation(fit)}"
    return Document(title, sections, facts, not failures), fit, posterior


def _identification_verdict(found: Identification) -> list[str]:
    lines = []
    if found.overfactored:
        lines.append(f"Overfactored: the draws support {count(found.n_supported, 'factor')}.")
    if loose := listing(found.unidentified + found.weak):
        lines.append(f"The data do not pin down the uniquenesses of {loose}.")
    elif found.n_structural:
        lines.append("The data do not determine the loadings, even up to rotation.")
    return lines or ["The model is identified, up to rotation."]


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


def _wandering(posterior: xr.DataTree) -> pd.DataFrame:
    """ArviZ's diagnostics by kind of quantity, over at most 25 evenly spaced variables."""
    read = Posterior.read(posterior)
    some = slice(None, None, -(-len(read.names) // 25))
    draws, loadings = (
        standardized_draws(posterior).isel(indicator=some),
        read.draws.loadings[:, some],
    )
    covariance = loadings @ loadings.mT + read.draws.uniquenesses[:, some, None] * np.eye(
        loadings.shape[1]
    )
    quantities = {
        "raw loadings": draws["loadings_raw"].to_numpy(),
        "aligned loadings": draws["loadings"].to_numpy(),
        "Σ": read.by_chain(covariance[:, *np.tril_indices(loadings.shape[1])]),
        "ψ": draws["uniquenesses"].to_numpy(),
    }
    axes = {"chain_axis": 0, "draw_axis": 1}
    rows = {
        name: {
            "typical |mean|": np.abs(values.mean(axis=(0, 1))).mean(),
            "typical sd": values.std(axis=(0, 1)).mean(),
            "largest R-hat": az.rhat(values, **axes).max() if read.shape[0] > 1 else np.nan,
            "least ESS": int(np.nan_to_num(az.ess(values, **axes).min())),
        }
        for name, values in quantities.items()
        if values.size
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def _posterior_estimates(posterior: xr.DataTree) -> dict[str, pd.DataFrame]:
    draws = standardized_draws(posterior)
    values = np.concatenate(
        [draws["loadings"], draws["uniquenesses"].to_numpy()[..., None]], axis=-1
    )
    lower, upper = np.quantile(values, [0.05, 0.95], axis=(0, 1))
    labels = draws["indicator"].to_numpy(), [*draws["factor"].to_numpy(), "uniqueness"]
    summaries = {"mean": values.mean(axis=(0, 1)), "lower": lower, "upper": upper}
    return {name: pd.DataFrame(part, *labels) for name, part in summaries.items()}


def _with_intervals(estimates: dict[str, pd.DataFrame]) -> pd.DataFrame:
    mean, lower, upper = (frame.map("{: z.2f}".format) for frame in estimates.values())
    return mean + " [" + lower + "," + upper + "]"
