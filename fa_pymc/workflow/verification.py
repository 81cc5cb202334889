"""`verify`: each engine checked against the other, and every objective against a dense formula."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display, progress
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.families.choose import family_of
from fa_pymc.families.pymc_form import Case, PyMCForm
from fa_pymc.families.reference import AnalyticScore, Check, Errors, RawData, worst
from fa_pymc.families.refusals import Feature
from fa_pymc.graph.precision import double_precision
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.bayes.build_model import pose_posterior, rows_by_group
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.problems import as_model

# Two formulas for one number differ by rounding alone, which stays far below these.
GRADIENT_TOLERANCE = 1e-9
VALUE_TOLERANCE = 1e-9
DIFFERENCE_TOLERANCE = 1e-6  # against finite differences, which lose half the digits
# Two optimisers stop at different points near one optimum.
COVARIANCE_TOLERANCE = 1e-4
LIKELIHOOD_TOLERANCE = 1e-6  # per observation
# Optima tie if they are this clearly apart in Σ, and yet of one height per row up to rounding.
CLEARLY_APART, SAME_HEIGHT = 10 * COVARIANCE_TOLERANCE, 1e-11


@double_precision()
@progress.shown("Verifying")
def verify(
    data: Any,
    model: Any = None,
    priors: Priors | None = None,
    *,
    min_uniqueness: float = 1e-6,
    random_seed: Seed = 0,
    n_factors: int | None = None,
    pattern: Any = None,
) -> "Verification":
    """Fit with both engines, and check every likelihood, its gradient and the sampler.

    The arguments are those of `fit`. Neither engine sees the other's answer. Values are compared
    with a dense `scipy.stats` density of the raw data, so give those if you have them. Given
    `Moments`, it can check only what is done with those.
    """
    model = as_model(model, n_factors, pattern)
    seen = observe(data, model, gaussian_for=Feature.MAP if priors else "")
    for_scipy, for_pymc, rng = as_rng(random_seed).spawn(3)
    model = family_of(seen.moments, model).as_fitted(model)
    fit_by = partial(fit_model, seen.moments, model, priors=priors, floor=min_uniqueness)
    scipy, pymc = fit_by(rng=for_scipy, engine="scipy"), fit_by(rng=for_pymc, engine="pymc")

    form = scipy.family.pymc
    case = Case(seen.moments, model, form.raw_data(seen.moments, rows_by_group(seen)))
    errors = _check_objective(form, scipy, case.raw, rng)
    errors |= form.check_fits(case, [scipy, pymc], rng)
    errors |= _check_sampler(form, case, priors or DEFAULT_PRIORS, rng)
    return Verification(
        scipy=scipy,
        pymc=pymc,
        gradient_errors=pd.concat(errors.gradients, axis=1, sort=False),
        value_errors=pd.Series(errors.values, dtype=float),
        sampler_errors=pd.Series(errors.differences, dtype=float),
        checks=errors.checks,
    )


def _check_objective(
    form: PyMCForm, fit: Fit, raw: list[RawData], rng: np.random.Generator
) -> Errors:
    """PyTensor's gradient against the analytic score, and both values against the reference."""
    problem = form.problem_to_check(fit.problem, rng)
    graph, score = form.graph(problem), AnalyticScore.of(problem)
    gradients = {
        "random points": score.errors_of(graph.density, form.random_thetas(problem, rng)),
        "optimum": score.errors_of(graph.density, [fit.theta]),
    }
    part, raw = form.affordable_part(problem, raw)
    if part is not problem:
        graph = form.graph(part)
    expected = [(at, form.reference_value(part, raw, at)) for at in form.random_thetas(part, rng)]
    densities = {"the SciPy engine": part.log_density, "the PyMC engine": graph.density}
    values = {
        name: worst([reference.error_of(density(theta)[0]) for theta, reference in expected])
        for name, density in densities.items()
    }
    return Errors(values=values, gradients=gradients)


def _check_sampler(form: PyMCForm, case: Case, priors: Priors, rng: np.random.Generator) -> Errors:
    """The checks of what `sample` would run. A sampler that breaks down has failed them."""
    try:
        problem = pose_posterior(case.data, case.model, priors)
    except ValueError as refusal:
        return Errors(checks=(Check(f"There is no sampler to check. {refusal}"),))
    try:
        return form.check_sampler(case, problem, rng)
    except Exception as error:
        failed = Check(
            f"The sampler raised {error!r}.", f"the sampler raised {type(error).__name__}"
        )
        return Errors(checks=(failed,))


@dataclass(frozen=True, eq=False, repr=False)
class Verification(display.Printable):
    """How far apart the two engines are, and each likelihood from an independent one.

    Attributes
    ----------
    scipy, pymc : Fit
        Each engine's own answer, from its own starts. `shared` says what they have in common.
    gradient_errors : DataFrame
        PyTensor's gradients against the analytic score: the largest error by kind of parameter.
        The columns are for the PyMC engine (at random points, at the optimum and, for a number of
        factors, through PyMC's transformed logp) and for `FactorNormal`. An error is relative to
        the largest entry of the gradient or, where that vanishes, to the terms that cancel in it.
    value_errors : Series
        Each likelihood's largest relative difference from a dense `scipy.stats` density on the
        data as given. For least squares, the reference is its sum written out term by term.
    sampler_errors : Series
        The gradient and the Jacobian of the density that `sample` uses, against finite differences.
    checks : tuple
        Any others, each with a `summary`, and a `failure` that is empty on passing. They are
        of the polychoric correlations and of the Gibbs sampler's draws.
    """

    scipy: Fit
    pymc: Fit
    gradient_errors: pd.DataFrame
    value_errors: pd.Series
    sampler_errors: pd.Series
    checks: tuple[Check, ...]

    @property
    def shared(self) -> str:
        """What the two engines have in common, and so cannot check in each other."""
        return self.scipy.family.pymc.shared_by_engines

    @property
    def objective_name(self) -> str:
        return self.scipy.problem.objective.name

    @property
    def gradient_error(self) -> float:
        """The largest of `gradient_errors`."""
        return float(self.gradient_errors.max(axis=None))

    @property
    def value_error(self) -> float:
        """The largest of `value_errors`."""
        return float(self.value_errors.max())

    @property
    def log_likelihood_gap(self) -> float:
        """The absolute difference between the engines; for least squares, in −nF/2."""
        return abs(self.scipy.estimate.value - self.pymc.estimate.value)

    @property
    def covariance_gap(self) -> float:
        """The largest difference in Σ, on the standardised scale."""
        first, second = self.scipy.points, self.pymc.points
        groups = range(len(first.mean))
        return float(np.max([_covariance_gap(first.take(g), second.take(g)) for g in groups]))

    @property
    def uniqueness_gap(self) -> float:
        """The largest relative difference in ψ. It is not checked, as ψ may not be identified."""
        first, second = self.scipy.matrices.uniquenesses, self.pymc.matrices.uniquenesses
        return float(np.max(np.abs(second - first) / np.maximum(first, LEAST_VARIANCE)))

    @property
    def tied(self) -> bool:
        """Whether the engines found different optima that fit equally well."""
        heights = [fit.optima.iloc[0, 0] for fit in (self.scipy, self.pymc)]
        is_level = np.ptp(heights) < SAME_HEIGHT * self.scipy.n_obs
        return bool(is_level and self.covariance_gap > CLEARLY_APART)

    @property
    def failures(self) -> list[str]:
        """The checks that failed."""
        return self.formula_failures + self.engine_failures

    @property
    def formula_failures(self) -> list[str]:
        """The failed checks of the values, the gradients and the sampler."""
        failures = []
        if wrong := _beyond(self.gradient_errors.max(axis=1), GRADIENT_TOLERANCE):
            failures.append(f"the gradients differ for {wrong}")
        if wrong := _beyond(self.value_errors, VALUE_TOLERANCE):
            failures.append(f"the {self.scipy.family.pymc.reference_name} contradicts {wrong}")
        # The gradient of a wrong value is wrong too, and is no second fault.
        has_right_value = self.value_errors.get("the sampler", 0) <= VALUE_TOLERANCE
        if has_right_value and (wrong := _beyond(self.sampler_errors, DIFFERENCE_TOLERANCE)):
            failures.append(f"finite differences contradict the sampler's {wrong}")
        return failures + [check.failure for check in self.checks if check.failure]

    @property
    def engine_failures(self) -> list[str]:
        """The failed checks of the two searches."""
        failures = []
        if not self.scipy.converged:
            failures.append("the SciPy engine did not converge")
        if not self.pymc.converged:
            failures.append("the PyMC engine did not converge")
        if not self.log_likelihood_gap <= LIKELIHOOD_TOLERANCE * self.scipy.n_obs:
            failures.append(f"the engines reached different {self.objective_name}s")
        if not (self.covariance_gap <= COVARIANCE_TOLERANCE or self.tied):
            failures.append("the engines reached different Σ")
        return failures

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.failures

    def presentation(self) -> list[display.Part]:
        verdict = "agree" if self.ok else f"DISAGREE: {'; '.join(self.failures)}"
        if self.tied:
            verdict += ", on optima that tie: their Σ differ, but fit the data equally well"
        sentences = [
            f"PyMC and SciPy {verdict}.",
            f"Differences between the engines: {self.objective_name} "
            f"{display.magnitude(self.log_likelihood_gap)}, Σ "
            f"{display.magnitude(self.covariance_gap)}, ψ "
            f"{display.magnitude(self.uniqueness_gap)}.",
            f"Relative errors against a {self.scipy.family.pymc.reference_name}: "
            f"{_listed(self.value_errors)}.",
        ]
        if len(self.sampler_errors):
            sentences.append(
                "Relative errors of the sampler against finite differences: "
                f"{_listed(self.sampler_errors)}."
            )
        sentences += [*(check.summary for check in self.checks), self.shared]
        caption = "Relative errors of the symbolic gradients"
        return [*sentences, display.Table(caption, self.gradient_errors, number=display.magnitude)]


def _beyond(errors: pd.Series, tolerance: float) -> str:
    """The names of the errors that are not within the tolerance."""
    return display.listing(errors.index[~(errors <= tolerance)])


def _listed(errors: pd.Series) -> str:
    return ", ".join(f"{name} {display.magnitude(error)}" for name, error in errors.items())


def _covariance_gap(first: Point, second: Point) -> float:
    """The largest entry of |Σ₁ − Σ₂|, a row at a time so that no p × p matrix is held."""
    gap = np.abs(first.variances() - second.variances()).max()
    for j in range(1, len(first.loadings)):
        row = first.loadings[:j] @ first.loadings[j] - second.loadings[:j] @ second.loadings[j]
        gap = np.maximum(gap, np.abs(row).max())
    return float(gap)
