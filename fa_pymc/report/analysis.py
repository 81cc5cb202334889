"""The report of `analyze`: fit twice, check, sample, identify, and say what was found."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, Names
from fa_pymc.display import Part, Table, count, figure, listing, p_value, percent
from fa_pymc.families.refusals import Feature
from fa_pymc.model.sampler.nuts import NUTS
from fa_pymc.plots.identification import ridge_candidates
from fa_pymc.report.cross_checks import CrossChecks
from fa_pymc.report.document import Document, Figure, Finding, Gravity, Section
from fa_pymc.report.fits import SAMPLING_PACKAGES, fit_document, reproduction
from fa_pymc.report.study import FIT, IDENTIFICATION, Announce, Request, Study
from fa_pymc.sampling.density import gradient_cost
from fa_pymc.spec.measurement import are_measured, are_residual_variances
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.bayes.diagnose import (
    Diagnostics,
    PredictiveChecks,
    diagnose,
    predictive_checks,
)
from fa_pymc.workflow.bayes.indices import fit_indices
from fa_pymc.workflow.bayes.rotate import rotate
from fa_pymc.workflow.bayes.sample import check_sampling, sample
from fa_pymc.workflow.draws.modes import draws_by_mode, mode_labels
from fa_pymc.workflow.draws.standardized import standardized_cells, with_standardized
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, rotation_for
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.tables import PROB
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.posterior.reader import Posterior
from fa_pymc.workflow.verification import verify

MOST_DIAGNOSED = 25  # variables, evenly spaced, that the table of diagnostics covers
CLEARLY_TOO_NARROW = 1.1  # at this ratio of widths, a 95% interval covers about 92%
TAILS = (1 - PROB) / 2, (1 + PROB) / 2
SUMMARIES = f"posterior means and {PROB:.0%} credible intervals"
DOMINANT = 0.95  # a mode of this weight leaves too little to the others to matter
MOST_MODES = 4  # that get tables of their own
# The short run along the rotations: its size, and the multiplications that it may cost.
SHORT_CHAINS, SHORT_TUNE, MOST_DRAWS, LEAST_DRAWS = 2, 100, 500, 50
SHORT_WORK = 1e10  # about five seconds
MOST_STEPS = 1023  # NUTS's limit for one draw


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
    run = partial(sample, request.source.data, model, rotation=criterion, random_seed=request.seed)
    with warnings.catch_warnings():  # the verdict says it, and the short run need not converge
        warnings.simplefilter("ignore", ConvergenceWarning)
        posterior, short_run = run(**sampling), None
        if draws := _draws_along_rotations(fit):
            short_run = run(
                explore_rotations=True, draws=draws, tune=SHORT_TUNE, chains=SHORT_CHAINS
            )

    announce("Studying identification and checking the posterior")
    has_rows = request.source.rows is not None
    predictive = predictive_checks(posterior, random_seed=request.seed) if has_rows else None
    study = Study(request, fit, known_identification=identify(posterior))
    drawn = PosteriorReport(posterior, short_run, predictive)
    return _document(study, checks, drawn), study, posterior


def _cross_check(request: Request, model: FactorModel, announce: Announce) -> CrossChecks:
    def checked(name: str, priors: Priors | None) -> Any:
        announce(f"Fitting {name} with SciPy and with PyMC, and checking the gradients")
        floor, seed = request.min_uniqueness, request.seed
        return verify(request.source.data, model, priors, min_uniqueness=floor, random_seed=seed)

    first = checked("the model", None)
    family = first.scipy.family
    by_estimator = {"ML" if family.has_likelihood else "WLSMV": first}
    if family.offers(Feature.MAP):
        by_estimator["MAP"] = checked("the posterior mode", Priors())
    return CrossChecks(by_estimator)


# The posterior: its diagnostics by kind of quantity, and its estimates


def _draws_along_rotations(fit: Fit) -> int:
    """The draws of a short run along the rotations; 0 if there are none, or it is too dear."""
    if not fit.model.is_exploratory or fit.n_factors < 2:
        return 0
    if not fit.family.offers(Feature.EXPLORE_ROTATIONS):
        return 0
    # The posterior is about 1/√n wide across the rotations, and that sets the length of a step.
    steps = min(2 * np.sqrt(fit.n_obs), MOST_STEPS)
    cost = steps * gradient_cost(fit.data.stacks[0].values.size, fit.n_factors)
    draws = min(int(SHORT_WORK / cost / SHORT_CHAINS) - SHORT_TUNE, MOST_DRAWS)
    return draws if draws >= LEAST_DRAWS else 0


@dataclass(frozen=True, eq=False)
class PosteriorReport:
    """The main run, and any short run along the rotations and predictive checks."""

    posterior: xr.DataTree
    short_run: xr.DataTree | None
    predictive: PredictiveChecks | None

    @cached_property
    def read(self) -> Posterior:
        return Posterior.read(self.posterior)

    @property
    def factors(self) -> Names:
        """The latent factors."""
        return self.read.shown.factors

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """Raw loadings appear only from chains that sampled them."""
        read, some, rows = self.read, _some(self.read), {}
        if self.short_run is not None:
            short = Posterior.read(self.short_run)
            rows["raw loadings"] = _diagnose(short, short.standardized("loadings_raw")[:, :, some])
            rows["Σ, in the short run"] = _diagnose(short, _covariances(short))
        if self.factors:
            rows["aligned loadings"] = _diagnose(read, read.standardized("loadings")[:, :, some])
        rows["Σ"] = _diagnose(read, _covariances(read))
        rows["ψ"] = _diagnose(read, read.standardized("uniquenesses")[:, :, some])
        return pd.DataFrame.from_dict(rows, orient="index")

    def estimates(self, draws: Array | slice) -> dict[str, pd.DataFrame]:
        """The mean, lower and upper ends of the standardised loadings and uniquenesses."""
        read, columns = self.read, (*self.factors, "uniqueness")
        parts = read.standardized("loadings"), read.standardized("uniquenesses")[..., None]
        values, names = np.concatenate(parts, axis=-1)[draws], read.names
        if read.table is not None:
            is_measured = are_measured(read.table)
            values, names = values[:, :, is_measured], tuple(compress(names, is_measured))
        return _summaries(values, read.shown.frame, names, columns)

    @cached_property
    def mixing(self) -> Diagnostics:
        return diagnose(self.posterior)

    @property
    def findings(self) -> list[Finding]:
        """The findings on separate modes, a prior in conflict, and the predictive checks."""
        checks, found = self.predictive, self._of_modes()
        if conflict := self.mixing.prior_conflict:
            headline = "A prior is in conflict with the data, and has moved the posterior."
            advice = "Report the estimates that use no priors, or sample again with wider priors."
            found.append(Finding(FIT, conflict, Gravity.NARROW_POSTERIOR, headline, advice))
        if checks is not None and not checks.residuals_ok and len(checks.worst_pairs):
            pair = listing(checks.worst_pairs[["first", "second"]].iloc[0])
            text = f"The posterior predictive check finds the largest residual between {pair}."
            found.append(Finding(FIT, text))
        if checks is not None and checks.too_narrow >= CLEARLY_TOO_NARROW:
            text = (
                "The data have heavy tails, so the credible intervals should be "
                f"{checks.too_narrow:.2f} times as wide. Robust standard errors allow for that."
            )
            headline = "The credible intervals are too narrow for these heavy-tailed data."
            advice = "Add --family student, or report the robust confidence intervals."
            found.append(Finding(FIT, text, Gravity.NARROW_POSTERIOR, headline, advice))
        return found

    def _of_modes(self) -> list[Finding]:
        weights = self.mixing.modes["weight"].dropna()
        if len(weights) < 2:
            return []
        text = (
            f"The posterior is split among {len(weights)} separate solutions, with probabilities "
            f"of {listing(map(percent, weights))}."
        )
        if weights.max() >= DOMINANT:
            return [Finding(IDENTIFICATION, text)]
        headline = "These data support several different solutions."
        advice = "Read the posterior's table for each solution: their average may resemble none."
        return [Finding(IDENTIFICATION, text, Gravity.SEVERAL_MODES, headline, advice)]

    @property
    def chains(self) -> Finding:
        mixing, (chains, draws) = self.mixing, self.read.shape
        if mixing.ok:
            run = f"{count(chains, 'chain')} of {count(draws, 'draw')}"
            return Finding("Chains", f"the {run} converged")
        headline = "The sampler failed a check, so do not rely on the credible intervals."
        advice = "Raise --draws and --tune." if chains > 1 else "Raise --chains."
        return Finding("Chains", mixing.verdict, Gravity.POOR_MIXING, headline, advice)

    def section(self) -> Section:
        modes = draws_by_mode(mode_labels(self.posterior))
        parts: list[Part] = [] if modes else [*self._tables(slice(None))]
        for number, draws in enumerate(modes[:MOST_MODES], start=1):
            share = percent(len(draws) / self.read.size)
            parts += [f"Solution {number}, with {share} of the draws:", *self._tables(draws)]
        parts += self.read.distribution.describe_own(self.read.own, TAILS)
        parts += self._fit_indices()
        if self.predictive is not None:
            parts += self.predictive.plain_explanation
        figures = []
        if self.factors:
            caption = f"Standardised loadings in the posterior{', all solutions' if modes else ''}."
            figures = [Figure(caption, lambda plots: plots.intervals(self.posterior, prob=PROB))]
        return Section("Posterior", parts, figures)

    def _fit_indices(self) -> list[Part]:
        """With the p-value only if it takes no replicates, which can be slow to fit."""
        try:
            indices = fit_indices(self.posterior, replicates=0)
        except ValueError:  # the section on the fit says what tests there are, and why not
            return []
        parts: list[Part] = []
        draws = indices.to_dataframe()[["rmsea", "cfi", "tli"]].rename(columns=str.upper)
        if (draws := draws.dropna(axis=1)).size:
            row = _summaries(draws.to_numpy()[:, None], pd.DataFrame, ["posterior"], draws.columns)
            table = _with_intervals("Bayesian fit indices", row)
            parts.append(replace(table, blank=None, interval_decimals=3))
        if not np.isnan(chance := indices.attrs["p_value"]):
            parts.append(
                f"The posterior predictive check of the chi-square gives {p_value(chance)}. A "
                "value near 0.5 indicates a good fit, and one below 0.05 a poor fit."
            )
        return parts

    def _tables(self, draws: Array | slice) -> list[Table]:
        tables = [_with_intervals("Standardised loadings and uniquenesses", self.estimates(draws))]
        if "factor_correlation" in self.posterior.posterior and len(self.factors) > 1:
            values = self.read.by_group("factor_correlation", "factor", "factor_bis")[draws]
            correlations = _summaries(values, self.read.shown.between_factors)
            tables.append(_with_intervals("Factor correlations", correlations))
        return [table for table in (*tables, *self._paths(draws)) if len(table.frame)]

    def _paths(self, draws: Array | slice) -> list[Table]:
        """The regressions, the defined parameters and the outcomes' R²."""
        table, model = self.read.table, self.read.model
        if table is None or not model.is_text:
            return []
        cells, stated = np.flatnonzero(table.is_regression), self.read.values[draws]
        names = [*map(table.describe, cells), *model.text.definitions]
        if not names:
            return []
        unit = standardized_cells(self.read)[1][draws]
        scales = np.stack([stated, unit], axis=1)
        values = np.concatenate([scales[..., cells], model.defined(table, scales)], axis=-1).mT
        summaries = _summaries(values, pd.DataFrame, names, ["estimate", "standardised"])
        paths = _with_intervals("Regressions and defined parameters", summaries)

        group, row = table.cells.group, table.cells.row
        is_outcome = are_residual_variances(table) & np.isin(row, row[cells])
        outcomes = [(*table.names, *table.factors)[j] for j in row[is_outcome & (group == 0)]]
        shares = 1 - scales[:, 1, is_outcome].reshape(len(stated), len(table.groups), len(outcomes))
        caption = "The proportion of each outcome's variance that is explained"
        summaries = _summaries(shares[..., None], self.read.shown.frame, outcomes, ["R²"])
        return [replace(paths, formats={"estimate": figure}), _with_intervals(caption, summaries)]

    def sheets(self) -> dict[str, Table]:
        """Every term that varies, with its convergence diagnostics, and apart for each mode."""
        read = self.read
        scales = {"standardised": with_standardized(read)["standardized"]}
        if read.model.is_text:
            scales = {"unstandardised": self.posterior.posterior["parameters"]} | scales
        rows = {scale: _summary(draws, slice(None)) for scale, draws in scales.items()}
        rows = {scale: rows[scale].join(_mixing(draws)) for scale, draws in scales.items()}
        caption = f"{SUMMARIES.capitalize()} (equal-tailed), with R-hat and effective sample sizes"
        sheets = {"posterior": Table(caption, pd.concat(rows, names=["scale"]))}
        modes = draws_by_mode(mode_labels(self.posterior))
        for number, own in enumerate(modes[:MOST_MODES], start=1):
            rows = {scale: _summary(draws, own) for scale, draws in scales.items()}
            caption = f"The posterior's solution {number} by itself: {SUMMARIES}"
            sheets[f"posterior, solution {number}"] = Table(
                caption, pd.concat(rows, names=["scale"])
            )
        return sheets

    def computation(self, cross_checks: list[Part]) -> Section:
        """The section that has the details of the cross-checks, and then those of the chains."""
        table = Table.unitless("Convergence diagnostics, standardised", self.diagnostics)
        key = "Σ is the implied covariance matrix, and ψ the uniquenesses."
        parts = [*cross_checks, self.mixing.verdict, *self._about_rotations, table, key]
        caption = "The short run's chains travel along the rotations, until they are aligned."
        orbit = Figure(caption, lambda plots: plots.orbit(self.short_run))
        figures = [] if self.short_run is None else [orbit]
        return Section("Checks of the computation", parts, figures)

    @property
    def _about_rotations(self) -> list[str]:
        if not self.read.model.is_exploratory or self.read.model.n_factors < 2:
            return []
        if self.posterior.posterior.attrs["sampler"] != NUTS:
            return ["Ordinal items have a Gibbs sampler, whose draws are aligned afterward."]
        main = "The main run does not sample the rotation, which leaves the posterior exact."
        if self.short_run is None:
            return [f"{main} These data are too large for a short run along the rotations."]
        chains, draws = Posterior.read(self.short_run).shape
        return [
            f"{main} In a short run ({count(chains, 'chain')} of {draws} draws), the "
            "rotation is sampled too. Its raw loadings are not identified, and need not converge. "
            "Its implied covariances, which no rotation changes, should."
        ]


def _document(study: Study, checks: CrossChecks, drawn: PosteriorReport) -> Document:
    """The fit's own report, with the posterior and the checks before its last section."""
    of_fit = fit_document(study, drawn.findings, [*checks.findings, drawn.chains])
    *estimates, identification, _ = of_fit.sections
    if study.fit.family.has_likelihood and len(ridge_candidates(drawn.posterior)):
        caption = (
            "Posterior draws of the parameters that are not identified or, if all are, for the "
            "variable whose uniqueness is least certain. A small patch means that the data "
            "determine what is shown; a long ridge, that they do not."
        )
        ridge = Figure(caption, lambda plots: plots.ridge(drawn.posterior))
        identification = replace(identification, figures=[*identification.figures, ridge])
    body = [
        *estimates,
        identification,
        drawn.section(),
        drawn.computation(checks.details),
        reproduction(study.request, SAMPLING_PACKAGES),
    ]
    draws = {"diagnostics": drawn.diagnostics, "standardized": drawn.estimates(slice(None))}
    facts = {"ok": checks.ok} | of_fit.facts | checks.facts
    facts["posterior"] = asdict(drawn.mixing) | draws
    return replace(of_fit, sections=body, facts=facts, ok=checks.ok, sheets=drawn.sheets)


def _some(read: Posterior) -> slice:
    return slice(None, None, -(-len(read.names) // MOST_DIAGNOSED))


def _covariances(read: Posterior) -> Array:
    """The distinct entries of Σ among some variables, for each group."""
    entries = []
    for points in read.points:
        loadings = points.loadings[:, _some(read)]
        uniquenesses = points.uniquenesses[:, _some(read)]
        size = uniquenesses.shape[1]
        covariance = loadings @ loadings.mT + uniquenesses[..., None] * np.eye(size)
        entries.append(covariance[:, *np.tril_indices(size)])
    return np.hstack(entries)


def _diagnose(read: Posterior, draws: Array) -> dict[str, float]:
    """The diagnostics of the quantities in `draws` (s, ...) that the model does not fix."""
    values = read.by_chain(draws.reshape(read.size, -1))
    varies = np.ptp(values, axis=(0, 1)) > 0
    values = values[..., varies] if varies.any() else values
    axes = {"chain_axis": 0, "draw_axis": 1}
    return {
        "draws": read.size,
        "typical |mean|": np.abs(values.mean(axis=(0, 1))).mean(),
        "typical sd": values.std(axis=(0, 1)).mean(),
        "largest R-hat": az.rhat(values, **axes).max() if read.shape[0] > 1 else np.nan,
        "least ESS": int(np.nan_to_num(az.ess(values, **axes).min())),
    }


def _summary(variable: xr.DataArray, draws: Array | slice) -> pd.DataFrame:
    """A row for each term of a variable (chain, draw, term), from the chosen `draws`."""
    values = np.concatenate(variable.to_numpy())[draws]
    lower, median, upper = np.quantile(values, [TAILS[0], 0.5, TAILS[1]], axis=0)
    columns = {"mean": values.mean(axis=0), "sd": values.std(axis=0, ddof=1), "median": median}
    return pd.DataFrame(columns | {"lower": lower, "upper": upper}, _terms(variable))


def _mixing(variable: xr.DataArray) -> pd.DataFrame:
    values, axes = variable.to_numpy(), {"chain_axis": 0, "draw_axis": 1}
    columns = {
        "r_hat": az.rhat(values, **axes) if len(values) > 1 else np.nan,
        "ess_bulk": az.ess(values, **axes),
        "ess_tail": az.ess(values, method="tail", prob=az.rcParams["stats.ci_prob"], **axes),
    }
    return pd.DataFrame(columns, _terms(variable))


def _terms(variable: xr.DataArray) -> pd.Index:
    return variable.get_index(variable.dims[-1]).rename("parameter")


def _summaries(draws: Array, as_frame: Callable, *labels: Any) -> dict[str, pd.DataFrame]:
    """The means and the intervals' ends of draws (s, ...), each `as_frame` with these labels."""
    parts = draws.mean(axis=0), *np.quantile(draws, TAILS, axis=0)
    return {name: as_frame(part, *labels) for name, part in zip(("mean", "lower", "upper"), parts)}


def _with_intervals(caption: str, summaries: dict[str, pd.DataFrame]) -> Table:
    """The model's own zeros are left empty."""
    mean, lower, upper = summaries["mean"], summaries["lower"], summaries["upper"]
    is_absent = (lower == 0) & (upper == 0)
    caption += f": {SUMMARIES}"
    return Table.unitless(caption, mean, lower=lower, upper=upper, blank=is_absent, most=None)
