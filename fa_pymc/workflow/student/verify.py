"""The cross-check of the t family, over θ and log ν."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import stats

from fa_pymc.data.arrays import Array
from fa_pymc.families.student.problem import StudentProblem
from fa_pymc.families.student.tails import NU_PRIOR
from fa_pymc.model.engine.student import Graph
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.fitting.fit import rotation_for
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.observations import Observations
from fa_pymc.workflow.student.fit import fit_student
from fa_pymc.workflow.verification.comparison import Findings, worst
from fa_pymc.workflow.verification.constrained import random_thetas, theta_reference
from fa_pymc.workflow.verification.reported import witnesses_of
from fa_pymc.workflow.verification.result import Verification
from fa_pymc.workflow.verification.witness import Testimony, Witness

TRIED_NU = (2.0, 30.0)  # the range of ν at the random points


def verify_student(
    seen: Observations, model: FactorModel, problem: StudentProblem, rng: np.random.Generator
) -> Verification:
    """`problem` is that of the modes."""
    rotation = rotation_for(model, seen.moments.pooled.names, "varimax", problem.priors)
    scipy, pymc = (
        fit_student(seen.moments, model, problem, rotation, None, own, engine)
        for own, engine in zip(rng.spawn(2), ("scipy", "pymc"))
    )
    graph, witnesses = Graph.of(problem), witnesses_of(seen)
    of_theta = theta_reference(problem, partial(_dense_log_density, problem, witnesses))
    reference = replace(
        of_theta,
        score=lambda vector: _log_density(problem, vector)[1],
        kinds=np.append(of_theta.kinds, "nu"),
        units=lambda vector: np.append(problem.natural_units(vector[:-1]), 1),
    )
    away = [np.append(x, rng.uniform(*np.log(TRIED_NU))) for x in random_thetas(problem, rng)]
    optimum = np.append(scipy.solution, np.log(scipy.nu))
    findings = Findings(
        values={
            "the reported fits": worst([_reported_error(fit, witnesses) for fit in (scipy, pymc)]),
            "the SciPy engine": reference.value_error(partial(_log_density, problem), away),
            "the PyMC engine": reference.value_error(graph.density, away),
        },
        gradients={
            "random points": reference.gradient_errors(graph.density, away),
            "optimum": reference.gradient_errors(graph.density, [optimum]),
        },
    )
    return Verification.of(scipy, pymc, findings)


def _log_density(problem: StudentProblem, vector: Array) -> tuple[float, Array]:
    """The SciPy engine's, with ν given and not at its best."""
    theta, nu = vector[:-1], np.exp(vector[-1:])
    terms = problem.terms(theta, nu.item())
    value, slope = problem.height(terms), sum(own.slopes(terms.nu).sum() for own in terms.distances)
    if problem.prior is not None:
        value += problem.prior.log_density(theta)[0]
        slope += nu @ NU_PRIOR.gradient(nu)
    return value, np.append(problem.reweighted(terms).log_density(theta)[1], slope)


def _dense_log_density(
    problem: StudentProblem, witnesses: list[Witness], vector: Array
) -> Testimony:
    table, center, scale = problem.table, problem.data.center, problem.data.scale
    theta, nu, parts = vector[:-1], np.exp(vector[-1:]), []
    for group, witness in enumerate(witnesses):
        own = table.matrices(theta).take(group)
        matrix = own.covariance(table.correlated) * np.outer(scale, scale)
        in_units = _dense(witness, center + scale * own.mean(), matrix, nu.item())
        parts.append(in_units.plus(witness.counts @ np.log(scale)))
    total = Testimony.total(parts)
    if problem.prior is None:
        return total
    return total.plus(problem.prior.log_density(theta)[0] + NU_PRIOR.log_density(nu))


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
