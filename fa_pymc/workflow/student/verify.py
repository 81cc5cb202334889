"""The cross-check of the t family."""

from functools import partial

import numpy as np
from scipy import stats

from fa_pymc.data.arrays import Array
from fa_pymc.families.student.likelihood import StudentLikelihood, nu_at
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.observations import Observations
from fa_pymc.workflow.verification.comparison import Findings, worst
from fa_pymc.workflow.verification.constrained import (
    fit_with_both_engines,
    random_thetas,
    theta_reference,
)
from fa_pymc.workflow.verification.reported import witnesses_of
from fa_pymc.workflow.verification.result import Verification
from fa_pymc.workflow.verification.witness import Testimony, Witness

TRIED_NU = (2.0, 30.0)  # the range of ν at the random points


def verify_student(
    seen: Observations,
    model: FactorModel,
    problem: Problem[StudentLikelihood],
    rng: np.random.Generator,
) -> Verification:
    """`problem` is that of the modes."""
    scipy, pymc = fit_with_both_engines(seen, model, problem, rng)
    graph, witnesses = scipy.family.graph(problem), witnesses_of(seen)
    reference = theta_reference(problem, partial(_dense_log_density, problem, witnesses))
    away = [
        np.append(theta[:-1], np.exp(-rng.uniform(*np.log(TRIED_NU))))
        for theta in random_thetas(problem, rng)
    ]
    findings = Findings(
        values={
            "the reported fits": worst([_reported_error(fit, witnesses) for fit in (scipy, pymc)]),
            "the SciPy engine": reference.value_error(problem.log_density, away),
            "the PyMC engine": reference.value_error(graph.density, away),
        },
        gradients={
            "random points": reference.gradient_errors(graph.density, away),
            "optimum": reference.gradient_errors(graph.density, [scipy.theta]),
        },
    )
    return Verification.of(scipy, pymc, findings)


def _dense_log_density(problem: Problem, witnesses: list[Witness], theta: Array) -> Testimony:
    table, center, scale = problem.table, problem.data.center, problem.data.scale
    nu, parts = nu_at(table, theta), []
    for group, witness in enumerate(witnesses):
        own = table.matrices(theta).take(group)
        matrix = own.covariance(table.correlated) * np.outer(scale, scale)
        in_units = _dense(witness, center + scale * own.mean(), matrix, nu)
        parts.append(in_units.plus(witness.counts @ np.log(scale)))
    total = Testimony.total(parts)
    if problem.prior is None:
        return total
    return total.plus(problem.log_prior(theta)[0])


def _reported_error(fit: Fit, witnesses: list[Witness]) -> float:
    parts = [
        _dense(witness, view.mean.to_numpy(), view.covariance.to_numpy(), view.nu)
        for view, witness in zip(list(fit.groups.values()) or [fit], witnesses)
    ]
    return Testimony.total(parts).error_of(fit.log_likelihood)


def _dense(witness: Witness, mean: Array, matrix: Array, nu: float) -> Testimony:
    """ℓ by `scipy.stats.multivariate_t`, which is given unit scales since it judges Σ's rank."""
    spread, value = np.sqrt(matrix.diagonal()), 0.0
    rows, correlations = (witness.rows - mean) / spread, matrix / np.outer(spread, spread)
    for observed, positions in witness.rows_by_pattern:
        marginal = stats.multivariate_t(shape=correlations[np.ix_(observed, observed)], df=nu)
        value += np.sum(marginal.logpdf(rows[np.ix_(positions, observed)]))
    value -= witness.counts @ np.log(spread)
    return Testimony(value, max(abs(value), witness.counts.sum()))
