"""The result of `verify`, and the tolerances that it judges by."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.spec.point import Point
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.verification.comparison import Findings

# Two formulas for one number differ by rounding alone, which stays far below these.
GRADIENT_TOLERANCE = 1e-9
VALUE_TOLERANCE = 1e-9
DIFFERENCE_TOLERANCE = 1e-6  # against finite differences, which lose half the digits
# Two optimisers stop at different points near one optimum.
COVARIANCE_TOLERANCE = 1e-4
LIKELIHOOD_TOLERANCE = 1e-6  # per row
# Optima tie if they are this clearly apart in Σ, and yet of one height per row up to rounding.
CLEARLY_APART, SAME_HEIGHT = 10 * COVARIANCE_TOLERANCE, 1e-11


@dataclass(frozen=True, eq=False, repr=False)
class Verification(display.Printable):
    """How far apart the two engines are, and each likelihood from an independent one.

    Attributes
    ----------
    scipy, pymc : Fit
        Each engine's own answer, from its own starts.
    gradient_errors : DataFrame
        PyTensor's gradients against the analytic score: the largest error by kind of parameter.
        The columns are for the PyMC engine (at random points, at the optimum and, for a number of
        factors, through PyMC's transformed logp) and for `FactorNormal`. An error is relative to
        the largest entry of the gradient or, where that vanishes, to the terms that cancel in it.
    value_errors : Series
        Each likelihood's largest relative difference from a dense `scipy.stats` density on the
        data as given.
    sampler_errors : Series
        The gradient and the Jacobian of the density that `sample` uses, against finite differences.
    """

    scipy: Fit
    pymc: Fit
    gradient_errors: pd.DataFrame
    value_errors: pd.Series
    sampler_errors: pd.Series

    @classmethod
    def of(cls, scipy: Fit, pymc: Fit, findings: Findings) -> "Verification":
        return cls(
            scipy=scipy,
            pymc=pymc,
            gradient_errors=pd.concat(findings.gradients, axis=1, sort=False),
            value_errors=pd.Series(findings.values, dtype=float),
            sampler_errors=pd.Series(findings.derivatives, dtype=float),
        )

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
        """The absolute difference between the engines."""
        return abs(self.scipy.log_likelihood - self.pymc.log_likelihood)

    @property
    def covariance_gap(self) -> float:
        """The largest difference in Σ, on the standardised scale."""
        first, second = self.scipy.points, self.pymc.points
        groups = range(len(first.mean))
        return float(np.max([_covariance_gap(first.take(g), second.take(g)) for g in groups]))

    @property
    def uniqueness_gap(self) -> float:
        """The largest relative difference in ψ. No check: on a ridge, equal fits differ in ψ."""
        first, second = self.scipy.matrices.uniquenesses, self.pymc.matrices.uniquenesses
        return float(np.max(np.abs(second - first) / np.maximum(first, LEAST_VARIANCE)))

    @property
    def tied(self) -> bool:
        """Whether the engines found different optima of the same height, as symmetric data have."""
        heights = [fit.optima.iloc[0, 0] for fit in (self.scipy, self.pymc)]
        is_level = np.ptp(heights) < SAME_HEIGHT * self.scipy.n_obs
        return bool(is_level and self.covariance_gap > CLEARLY_APART)

    @property
    def failures(self) -> list[str]:
        """The checks that failed."""
        return self.formula_failures + self.engine_failures

    @property
    def formula_failures(self) -> list[str]:
        """Those of the values and the gradients."""
        failures = []
        if wrong := _beyond(self.gradient_errors.max(axis=1), GRADIENT_TOLERANCE):
            failures.append(f"the gradients differ for {wrong}")
        if wrong := _beyond(self.value_errors, VALUE_TOLERANCE):
            failures.append(f"the dense density contradicts {wrong}")
        # The gradient of a wrong value is wrong too, and is no second fault.
        has_right_value = self.value_errors.get("the sampler", 0) <= VALUE_TOLERANCE
        if has_right_value and (wrong := _beyond(self.sampler_errors, DIFFERENCE_TOLERANCE)):
            failures.append(f"finite differences contradict the sampler's {wrong}")
        return failures

    @property
    def engine_failures(self) -> list[str]:
        """Those of the two searches."""
        failures = []
        if not self.scipy.converged:
            failures.append("the SciPy engine did not converge")
        if not self.pymc.converged:
            failures.append("the PyMC engine did not converge")
        if not self.log_likelihood_gap <= LIKELIHOOD_TOLERANCE * self.scipy.n_obs:
            failures.append("the engines reached different log-likelihoods")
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
            verdict += ", on optima that tie: the data do not choose between their Σ"
        sentences = [
            f"PyMC and SciPy {verdict}.",
            f"Gaps: log-likelihood {display.magnitude(self.log_likelihood_gap)}, "
            f"Σ {display.magnitude(self.covariance_gap)}, "
            f"ψ {display.magnitude(self.uniqueness_gap)}.",
            f"Relative errors against a dense density: {_listed(self.value_errors)}.",
        ]
        if len(self.sampler_errors):
            sentences.append(f"The sampler against differences: {_listed(self.sampler_errors)}.")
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
