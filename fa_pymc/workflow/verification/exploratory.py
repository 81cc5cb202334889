"""The cross-check of an exploratory model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import regroup, standardize
from fa_pymc.exploratory.solve import solve
from fa_pymc.gaussian.likelihood import log_density
from fa_pymc.gaussian.objective import exploratory_problem
from fa_pymc.model.engine import exploratory as pymc_engine
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling.density import exploratory_density
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import DEFAULT_PRIORS
from fa_pymc.spec.tabulated import bounded
from fa_pymc.workflow.fitting.fit import make_fit, rotation_for
from fa_pymc.workflow.observations import Observations
from fa_pymc.workflow.verification.comparison import Findings, Reference
from fa_pymc.workflow.verification.points import (
    check_factor_normal,
    dense_log_likelihood,
    on_vectors,
    point_reference,
    random_points,
)
from fa_pymc.workflow.verification.reported import check_reported, witnesses_of
from fa_pymc.workflow.verification.result import Verification
from fa_pymc.workflow.verification.sampler import (
    SamplerDensity,
    check_sampler,
    jacobian_by_differences,
)
from fa_pymc.workflow.verification.witness import Testimony, Witness

# The part of the data on which values are checked, if the whole is too much for a dense Σ.
PART_ROWS, PART_COLUMNS = 300, 200


def verify_exploratory(
    seen: Observations, model: FactorModel, problem: Problem, rng: np.random.Generator
) -> Verification:
    """`problem` has the priors as they were given; the modes hold a learned scale at 1."""
    for_scipy, for_pymc, for_points = rng.spawn(3)
    held, moments = problem.for_mode(), seen.moments
    rotation = rotation_for(model, moments.pooled.names, "varimax")
    graph = pymc_engine.Graph.of(held)
    scipy = make_fit(moments, model, held, solve(held, None, for_scipy), rotation)
    pymc = make_fit(
        moments, model, held, pymc_engine.solve(graph, None, for_pymc), rotation, "pymc"
    )

    [witness], data, optimum = witnesses_of(seen), problem.data, scipy.points.take(0)
    findings = _check_gradients(graph, _reference(held, witness), optimum, for_points)
    findings |= check_factor_normal(witness, data.center, data.scale, problem.n_factors, for_points)
    if witness.is_affordable:
        findings |= check_reported([scipy, pymc], [witness])
    else:
        problem, witness = _smaller(problem, witness)
        graph = pymc_engine.Graph.of(problem.for_mode())
    findings |= _check_values(graph, witness, for_points)
    findings |= check_sampler(_sampler_density(problem, witness, for_points), for_points)
    return Verification.of(scipy, pymc, findings)


def _reference(problem: Problem, witness: Witness) -> Reference:
    """For ℓ plus the log prior, on the standardised scale."""
    p, k = problem.data.n_variables, problem.n_factors
    layout = Point(np.empty((p, k)), np.empty(p), np.empty(p))
    dense = partial(_dense_log_density, problem, witness)
    return point_reference(
        layout, dense, lambda point: log_density(problem, point)[1], problem.data.n_obs
    )


def _dense_log_density(problem: Problem, witness: Witness, point: Point) -> Testimony:
    data, priors = problem.data, problem.priors
    in_units = dense_log_likelihood(witness, point.rescaled(data.scale, data.center))
    standardized = in_units.plus(-data.log_jacobian)
    if priors is None:
        return standardized
    return standardized.plus(
        priors.of_loadings.log_density(point.loadings.ravel())
        + priors.of_uniquenesses.log_density(point.uniquenesses)
        + priors.of_means.log_density(point.mean)
    )


def _random_points(problem: Problem, rng: np.random.Generator) -> list[Point]:
    points = random_points(problem.data.n_variables, problem.n_factors, rng)
    if problem.priors is None or problem.priors.uniquenesses is None:
        return points
    support = problem.priors.uniquenesses.support
    return [at._replace(uniquenesses=bounded(np.log(at.uniquenesses), *support)) for at in points]


def _check_gradients(
    graph: pymc_engine.Graph, reference: Reference, optimum: Point, rng: np.random.Generator
) -> Findings:
    away = [point.ravel() for point in _random_points(graph.problem, rng)]
    density = on_vectors(graph.density, optimum)
    transformed = on_vectors(graph.transformed_density(), optimum)
    return Findings(
        gradients={
            "random points": reference.gradient_errors(density, away),
            "optimum": reference.gradient_errors(density, [optimum.ravel()]),
            "transformed": reference.gradient_errors(transformed, away),
        }
    )


def _check_values(graph: pymc_engine.Graph, witness: Witness, rng: np.random.Generator) -> Findings:
    reference, points = _reference(graph.problem, witness), _random_points(graph.problem, rng)
    away = [point.ravel() for point in points]
    densities: dict[str, Callable[[Point], tuple[float, Point]]] = {
        "the SciPy engine": partial(log_density, graph.problem),
        "the PyMC engine": graph.density,
    }
    return Findings(
        values={
            name: reference.value_error(on_vectors(density, points[0]), away)
            for name, density in densities.items()
        }
    )


def _sampler_density(
    problem: Problem, witness: Witness, rng: np.random.Generator
) -> SamplerDensity:
    """What `sample` would give NUTS: with the default priors, if the fit had none."""
    problem = replace(problem, priors=problem.priors or DEFAULT_PRIORS)
    density = exploratory_density(problem, _random_points(problem, rng)[0])

    def parameters(z: Array) -> Array:
        points = density.points(z)
        return np.hstack([points.loadings.reshape(len(z), -1), points.uniquenesses, points.mean])

    def log_volume(z: Array) -> float:
        """The coordinates and the rotations, Λ → Λ(I + A) for a skew A, span all parameters."""
        moves, loadings = list(jacobian_by_differences(parameters, z)), density.points(z).loadings
        for a, b in combinations(range(problem.n_factors), 2):
            rotated = np.zeros_like(loadings)
            rotated[:, a], rotated[:, b] = loadings[:, b], -loadings[:, a]
            moves.append(np.pad(rotated.ravel(), (0, 2 * len(loadings))))
        return float(np.linalg.slogdet(moves).logabsdet)

    return SamplerDensity(
        size=density.size,
        log_density=density.compiled.log_density,
        log_jacobian=lambda z: density.evaluate(z).log_jacobian,
        witness=lambda z: _dense_log_density(problem, witness, density.points(z)),
        log_volume=log_volume,
    )


def _smaller(problem: Problem, witness: Witness) -> tuple[Problem, Witness]:
    """The same model for a part of the data, summarised by the code that summarised the whole."""
    part = witness.part(PART_ROWS, PART_COLUMNS)
    data = standardize(*regroup(part.blocks, part.rows))
    n_factors = min(problem.n_factors, data.n_variables)
    priors = problem.priors and problem.priors.for_first(data.n_variables, n_factors)
    return exploratory_problem(data, n_factors, problem.floor, priors), part
