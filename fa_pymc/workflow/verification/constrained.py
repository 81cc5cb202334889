"""The cross-check of a constrained model.

Another objective on θ needs only its graph and its witness: see how `verify_constrained` uses
`fit_with_both_engines`, `theta_reference`, `check_gradients` and `check_values`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import on_scale_of
from fa_pymc.data.standardized import regroup, standardize
from fa_pymc.families.choose import family_of
from fa_pymc.gaussian.objective import with_stacks
from fa_pymc.model.engine import constrained as pymc_engine
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.solve import starts
from fa_pymc.sampling.density import constrained_density
from fa_pymc.sampling.table_coordinates import LEAST_VARIANCE
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import DEFAULT_PRIORS
from fa_pymc.spec.syntax import COVARIANCE, DEGREES_OF_FREEDOM, INTERCEPT, LOADING
from fa_pymc.workflow.fitting.fit import make_fit, rotation_for
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.observations import Observations
from fa_pymc.workflow.problems import pose_constrained
from fa_pymc.workflow.verification.comparison import Findings, Reference
from fa_pymc.workflow.verification.points import N_RANDOM_POINTS, check_factor_normal
from fa_pymc.workflow.verification.reported import check_reported, witnesses_of
from fa_pymc.workflow.verification.result import Verification
from fa_pymc.workflow.verification.sampler import (
    SamplerDensity,
    check_sampler,
    jacobian_by_differences,
)
from fa_pymc.workflow.verification.witness import Testimony, Witness

JITTER = 0.3  # of the random points, in natural units: starts have the best means already
PART_ROWS = 10  # of each group, if its patterns of missing cells are too many for a dense Σ


def verify_constrained(
    seen: Observations, model: FactorModel, problem: Problem, rng: np.random.Generator
) -> Verification:
    """`problem` has the priors as they were given; the modes hold a learned scale at 1."""
    graph, witnesses, data = (
        pymc_engine.Graph.of(problem.for_mode()),
        witnesses_of(seen),
        problem.data,
    )
    scipy, pymc = fit_with_both_engines(seen, model, graph.problem, rng)
    findings = check_gradients(graph, _reference(graph.problem, witnesses), scipy.theta, rng)
    findings |= check_factor_normal(witnesses[0], data.center, data.scale, model.n_factors, rng)
    if all(witness.is_affordable for witness in witnesses):
        findings |= check_reported([scipy, pymc], witnesses)
    else:
        problem, witnesses = _smaller(problem, witnesses)
        graph = pymc_engine.Graph.of(problem.for_mode())
    findings |= check_values(graph, _reference(graph.problem, witnesses), rng)
    # A posterior's working table can differ from a maximum-likelihood fit's.
    bayesian = pose_constrained(
        seen.moments, model, problem.priors or DEFAULT_PRIORS, problem.floor
    )
    sampled = _sampler_density(with_stacks(bayesian, problem.stacks), witnesses, rng)
    findings |= check_sampler(sampled, rng)
    return Verification.of(scipy, pymc, findings)


def fit_with_both_engines(
    seen: Observations, model: FactorModel, problem: Problem, rng: np.random.Generator
) -> tuple[Fit, Fit]:
    """SciPy's fit and PyMC's, each from its own starts."""
    data, family, (for_scipy, for_pymc) = seen.moments, family_of(seen.moments, model), rng.spawn(2)
    rotation = rotation_for(model, data.pooled.names, "varimax", problem.priors)
    by_scipy = family.search(data, model, problem, None, for_scipy)
    by_pymc = family.search_with_pymc(data, model, problem, None, for_pymc)
    return (
        make_fit(data, model, problem, by_scipy, rotation),
        make_fit(data, model, problem, by_pymc, rotation, "pymc"),
    )


def theta_reference(problem: Problem, witness: Callable[[Array], Testimony]) -> Reference:
    """The witness's value of `problem.log_density`, with the problem's own analytic gradient."""
    table = problem.table
    first = table.cells.take(table.first_cells)
    is_uniqueness = first.is_variance & (first.row < table.n_variables)
    kinds = np.select(
        [first.op == LOADING, is_uniqueness, first.op == INTERCEPT, first.op == DEGREES_OF_FREEDOM],
        ["loadings", "uniquenesses", "mean", "nu"],
        default="covariances",
    )
    return Reference(
        witness=witness,
        score=lambda theta: problem.log_density(theta)[1],
        kinds=kinds,
        units=problem.natural_units,
        n_obs=problem.data.n_obs,
    )


def check_gradients(
    graph: pymc_engine.Graph, reference: Reference, optimum: Array, rng: np.random.Generator
) -> Findings:
    away = random_thetas(graph.problem, rng)
    return Findings(
        gradients={
            "random points": reference.gradient_errors(graph.density, away),
            "optimum": reference.gradient_errors(graph.density, [optimum]),
        }
    )


def check_values(
    graph: pymc_engine.Graph, reference: Reference, rng: np.random.Generator
) -> Findings:
    away = random_thetas(graph.problem, rng)
    return Findings(
        values={
            "the SciPy engine": reference.value_error(graph.problem.log_density, away),
            "the PyMC engine": reference.value_error(graph.density, away),
        }
    )


def random_thetas(problem: Problem, rng: np.random.Generator) -> list[Array]:
    """Proper points away from any optimum: starts, moved at random by as much as is safe."""
    boundary, found = problem.boundary, []
    for start in islice(starts(problem, rng), N_RANDOM_POINTS):
        move = JITTER * problem.natural_units(start) * rng.standard_normal(len(start))
        move[np.isfinite(boundary.lower)] = np.abs(move[np.isfinite(boundary.lower)])
        move = np.minimum(move, (boundary.upper - start) / 2)
        while move.any() and not boundary.contains(start + 2 * move):
            move /= 2
        found.append(start + move)
    return found


def _reference(problem: Problem, witnesses: list[Witness]) -> Reference:
    return theta_reference(problem, partial(_dense_log_density, problem, witnesses))


def _dense_log_density(problem: Problem, witnesses: list[Witness], theta: Array) -> Testimony:
    """ℓ plus the log prior on the standardised scale, from μ = ν + Λα and Σ = ΛΦΛᵀ + Θ."""
    table, center, scale = problem.table, problem.data.center, problem.data.scale
    matrices, parts = table.matrices(theta), []
    for group, witness in enumerate(witnesses):
        own = matrices.take(group)
        covariance = own.covariance(table.correlated) * np.outer(scale, scale)
        in_units = witness.log_likelihood(center + scale * own.mean(), covariance)
        parts.append(in_units.plus(witness.counts @ np.log(scale)))
    total = Testimony.total(parts)
    return total if problem.prior is None else total.plus(problem.prior.log_density(theta)[0])


def _sampler_density(
    problem: Problem, witnesses: list[Witness], rng: np.random.Generator
) -> SamplerDensity:
    """What `sample` would give NUTS."""
    table, density = problem.table, constrained_density(problem, next(starts(problem, rng)))
    # The sampler computes a variance that is fixed at zero as a small one, so the witness does too.
    is_fixed_variance = table.cells.is_variance & ~table.is_free
    offset = np.where(is_fixed_variance, table.offset.clip(LEAST_VARIANCE), table.offset)
    as_sampled = replace(
        problem, scaling=replace(problem.scaling, working=replace(table, offset=offset))
    )

    first = table.cells.take(table.first_cells)
    covariances = np.flatnonzero((first.op == COVARIANCE) & ~first.is_variance)
    prior = problem.prior
    assert prior is not None

    def as_in_prior(z: Array) -> Array:
        """u, with each covariance as a correlation, since the prior is a density of those."""
        theta = density.thetas(z)
        u = prior.exchangeable.from_theta(theta).copy()
        u[:, covariances] /= prior.correlation_units(as_sampled.table.values(theta), covariances)
        return u

    return SamplerDensity(
        size=density.size,
        log_density=density.compiled.log_density,
        log_jacobian=lambda z: density.evaluate(z).log_jacobian,
        witness=lambda z: _dense_log_density(as_sampled, witnesses, density.thetas(z)),
        log_volume=lambda z: np.linalg.slogdet(jacobian_by_differences(as_in_prior, z))[1],
    )


def _smaller(problem: Problem, witnesses: list[Witness]) -> tuple[Problem, list[Witness]]:
    """The same model for a part of the rows, summarised by the code that summarised them all."""
    parts = [witness.part(PART_ROWS, problem.data.n_variables) for witness in witnesses]
    owns = [standardize(*regroup(part.blocks, part.rows)) for part in parts]
    stacks = tuple(on_scale_of(problem.data, own, own.stack) for own in owns)
    return with_stacks(problem, stacks), parts
