"""Each engine checked against the other, and PyTensor's gradients against the score equations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.core.gaussian.likelihood import log_density
from fa_pymc.core.solvers.solve import solve
from fa_pymc.data.moments import as_moments
from fa_pymc.model import engine as pymc_engine
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.fitting.fit import make_fit, rotation_for
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import Seed, as_rng, make_problem

GRADIENT_TOLERANCE = 1e-9
COVARIANCE_TOLERANCE = 1e-4
LIKELIHOOD_TOLERANCE = 1e-6  # per row


@dataclass(frozen=True, eq=False, repr=False)
class Verification(display.Printable):
    """How far apart the two engines and the two gradients are.

    Attributes
    ----------
    scipy, pymc : Fit
        Each engine's own answer, from its own starts.
    gradient_errors : DataFrame
        The largest error by parameter, at random points, at the optimum, and through PyMC's
        transformed logp. It is relative to the largest entry of the gradient or, where that
        vanishes, to the terms that cancel in it.
    """

    scipy: Fit
    pymc: Fit
    gradient_errors: pd.DataFrame

    @property
    def gradient_error(self) -> float:
        """The largest of `gradient_errors`."""
        return float(self.gradient_errors.to_numpy().max())

    @property
    def log_likelihood_gap(self) -> float:
        """The absolute difference between the engines."""
        return abs(self.scipy.log_likelihood - self.pymc.log_likelihood)

    @property
    def covariance_gap(self) -> float:
        """The largest difference in Σ, on the standardised scale."""
        a, b = self.scipy.point, self.pymc.point
        left, right = np.hstack([a.loadings, b.loadings]), np.hstack([a.loadings, -b.loadings])
        gaps = [np.abs(a.variances() - b.variances()).max()]
        gaps += [np.abs(right[:j] @ left[j]).max() for j in range(1, len(left))]
        return float(max(gaps))

    @property
    def uniqueness_gap(self) -> float:
        """The largest relative difference in ψ. No check: on a ridge, equal fits differ in ψ."""
        return float(np.abs(self.pymc.point.uniquenesses / self.scipy.point.uniquenesses - 1).max())

    @property
    def tied(self) -> bool:
        """Whether the engines found different optima of the same height, as symmetric data have."""
        heights = [log_density(fit.problem, fit.point)[0] for fit in (self.scipy, self.pymc)]
        apart = self.covariance_gap > 10 * COVARIANCE_TOLERANCE
        return bool(apart and np.ptp(heights) < 1e-11 * self.scipy.n_obs)

    @property
    def failures(self) -> list[str]:
        """The checks that failed."""
        errors = self.gradient_errors.max(axis=1, skipna=False)
        wrong = list(errors.index[~(errors <= GRADIENT_TOLERANCE)])
        level = self.log_likelihood_gap <= LIKELIHOOD_TOLERANCE * self.scipy.n_obs
        checks = {
            "the SciPy engine did not converge": self.scipy.converged,
            "the PyMC engine did not converge": self.pymc.converged,
            f"the gradients differ for {display.listing(wrong)}": not wrong,
            "the engines reached different log-likelihoods": level,
            "the engines reached different Σ": self.covariance_gap <= COVARIANCE_TOLERANCE
            or self.tied,
        }
        return [failure for failure, passed in checks.items() if not passed]

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.failures

    def __str__(self) -> str:
        verdict = "agree" if self.ok else f"DISAGREE: {display.listing(self.failures)}"
        verdict += ", on optima that tie: the data do not choose between their Σ" * self.tied
        gaps = (
            f"Gaps: log-likelihood {self.log_likelihood_gap:.1e}, Σ {self.covariance_gap:.1e}, "
            f"ψ {self.uniqueness_gap:.1e}. Relative errors of the symbolic gradient:"
        )
        table = self.gradient_errors.to_string(float_format="{:.1e}".format)
        return f"{display.paragraphs([f'PyMC and SciPy {verdict}.', gaps])}\n{table}"


def verify(
    data: Any,
    n_factors: int,
    priors: Priors | None = None,
    *,
    min_uniqueness: float = 1e-6,
    pattern: Any = None,
    random_seed: Seed = 0,
) -> Verification:
    """Fit with both engines, and check PyTensor's gradient against the analytic score.

    The arguments are those of `fit`. Neither engine sees the other's answer.
    """
    moments = as_moments(data)
    problem = make_problem(moments, n_factors, priors, min_uniqueness, pattern).for_mode()
    rotation, graph = rotation_for(problem, moments.names, "varimax"), pymc_engine.Graph.of(problem)
    first, second, third = as_rng(random_seed).spawn(3)
    scipy = make_fit(moments, problem, solve(problem, None, first), rotation)
    pymc = make_fit(moments, problem, pymc_engine.solve(graph, None, second), rotation, "pymc")
    return Verification(scipy, pymc, check_gradients(graph, scipy.point, third))


def check_gradients(
    graph: pymc_engine.Graph, optimum: Point, rng: np.random.Generator
) -> pd.DataFrame:
    problem = graph.problem
    n, p, k = problem.data.n_obs, problem.data.n_variables, problem.n_factors
    away = [
        Point(
            rng.normal(0, 0.6, (p, k)) * problem.free,
            rng.uniform(0.1, 1.5, p),
            rng.normal(0, 0.5, p),
        )
        for _ in range(3)
    ]

    def errors(point: Point, symbolic: Point, transformed: bool) -> list[float]:
        analytic, psi = log_density(problem, point)[1], point.uniquenesses
        analytic = analytic._replace(loadings=analytic.loadings * problem.free)
        if transformed:  # the chain rule for log ψ, and the Jacobian's 1
            symbolic = symbolic._replace(uniquenesses=(symbolic.uniquenesses - 1) / psi)
        # The terms of each score are of size n/√ψ or n/ψ, whatever is left of their sum.
        got, expected = (g.rescaled(np.sqrt(psi)) for g in (symbolic, analytic))
        return [
            np.abs(a - b).max(initial=0) / np.abs(b).max(initial=n) for a, b in zip(got, expected)
        ]

    through_transform = graph.transformed_gradient(away)
    columns = {
        "random points": [errors(x, graph.density(x)[1], False) for x in away],
        "optimum": [errors(optimum, graph.density(optimum)[1], False)],
        "transformed": [errors(x, g, True) for x, g in zip(away, through_transform)],
    }
    return pd.DataFrame(
        {name: np.max(rows, axis=0) for name, rows in columns.items()}, Point._fields
    )
