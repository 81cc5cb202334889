"""Fitting the t family, from starts that Gaussian searches on reweighted rows give."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.row_sources import Chunk, KeptRows
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.weights import weigh
from fa_pymc.families.normal.solvers.search import Search, tally
from fa_pymc.families.student.problem import StudentProblem
from fa_pymc.families.student.tails import LEAST_NU, Distances
from fa_pymc.optimize import solve as constrained
from fa_pymc.optimize.problem import ConstrainedSolution
from fa_pymc.optimize.solution import Problem, from_objective
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.workflow.fitting.fit import solve
from fa_pymc.workflow.problems import pose, pose_constrained
from fa_pymc.workflow.student.result import StudentFit, student_fit

ROUGH_NU = 4.0  # for the first weights
N_REWEIGHTINGS = 2  # quick fits that improve the weights before the search
N_FINALISTS = 6  # of the search's optima
START_FLOOR = 1e-4  # as a share of the weighted variance, which keeps a start off the real floor
# Outliers can swell a variance until the floor, a share of it, is above the real uniqueness. The
# floor is lowered so as to allow for no more swelling than this.
MOST_SWELLING = 100


def pose_student(
    data: GroupedMoments, model: FactorModel, priors: Priors | None = None, floor: float = 1e-6
) -> StudentProblem:
    """A problem that can be solved, or a ValueError that says why not."""
    if data.pooled.weighting is not None:
        model.require_normal("A fit with sampling weights")
    rows = []
    for moments in data.groups.values():
        if moments.source is None or moments.source.can_change:
            raise ValueError(
                "family='student' weighs each row anew at every step, so it needs the rows in "
                "memory: give a DataFrame or an array, or use family='normal'."
            )
        values = moments.source.first_chunk().values.astype(float, copy=False)
        rows.append(values[~np.isnan(values).all(axis=1)])
    normal = pose(data, replace(model, family="normal"), priors, floor)
    spreads = np.min([_robust_spreads(own, normal.data.scale) for own in rows], axis=0)
    floor = normal.floor * min(1, MOST_SWELLING * (spreads / normal.data.scale).min() ** 2)
    return StudentProblem.of(pose_constrained(data, model, normal.priors, floor), tuple(rows))


def fit_student(
    data: GroupedMoments,
    model: FactorModel,
    problem: StudentProblem,
    rotation: Rotation | None,
    n_starts: int | None,
    rng: np.random.Generator,
    engine: str,
) -> StudentFit:
    if engine == "scipy":
        climb = partial(constrained.climb, problem, tolerance=constrained.PRECISE)
        found = search(data, model, problem, climb, n_starts, rng)
    else:
        from fa_pymc.model.engine.student import Graph

        found = search(data, model, problem, Graph.of(problem).climb, n_starts, rng)
    best, log_jacobian = constrained.theta_of(found.optima[0]), problem.data.log_jacobian
    heights = [from_objective(optimum.objective, problem.data) for optimum in found.optima]
    terms = problem.terms(best)
    if terms.nu == LEAST_NU and problem.variances_on_floor(best).any():
        raise ValueError(
            "The Student t likelihood has no maximum for these rows: so many have the same values, "
            "such as all zeros, that it shrinks to a spike on them. Use family='normal', whose "
            "errors are robust; or ordinal=True, if the columns are answers on a scale."
        )
    shared: dict[str, Any] = {
        "data": data,
        "engine": engine,
        "log_likelihood": float(terms.log_likelihoods.sum() + log_jacobian),
        "stationarity": found.optima[0].stationarity,
        "n_starts": found.n_starts,
        "found": np.column_stack([np.add(heights, log_jacobian), found.counts]),
        "search": found,
    }
    return student_fit(model, problem, best, terms.nu, rotation=rotation, **shared)


def search(
    data: GroupedMoments,
    model: FactorModel,
    problem: StudentProblem,
    climb: Callable[[Array], ConstrainedSolution],
    n_starts: int | None,
    rng: np.random.Generator,
) -> Search:
    """The optima that `climb` reaches from those of the Gaussian search."""
    weights = [_rough_weights(rows, problem.data.scale) for rows in problem.rows]
    for _ in range(N_REWEIGHTINGS):
        starts, _ = _normal_optima(data, model, problem, weights, 1, rng)
        weights = problem.terms(starts[0]).weights
    starts, found = _normal_optima(data, model, problem, weights, n_starts, rng)
    with one_blas_thread():
        ends = constrained.climb_finalists(climb, starts, found.counts)
    return replace(tally(ends), n_starts=found.n_starts)


def _normal_optima(
    data: GroupedMoments,
    model: FactorModel,
    problem: StudentProblem,
    weights: list[Array],
    n_starts: int | None,
    rng: np.random.Generator,
) -> tuple[list[Array], Search]:
    """The Gaussian search on rows with these weights, and its best optima as the problem's θ."""
    groups = {
        label: weigh(replace(moments, source=KeptRows(Chunk(rows, own))))
        for (label, moments), rows, own in zip(data.groups.items(), problem.rows, weights)
    }
    weighted, shared = GroupedMoments(groups), problem.data
    units = weighted.pooled.standardized
    floor = max(START_FLOOR, min(2 * problem.floor * (shared.variance / units.variance).max(), 0.5))
    if can_rotate(model, problem.priors):
        found = solve(weighted, Problem(units, model.n_factors, floor), n_starts, rng)
        thetas = [
            one.point.rescaled(units.scale, units.center)
            .standardize(shared.center, shared.scale)
            .ravel()
            for one in found.optima[:N_FINALISTS]
        ]
    else:
        normal = pose_constrained(weighted, model, problem.priors, floor)
        found = solve(weighted, normal, n_starts, rng)
        thetas = [
            problem.scaling.theta_of(normal.scaling.stated_values(constrained.theta_of(one)))
            for one in found.optima[:N_FINALISTS]
        ]
    return [problem.boundary.clip(theta) for theta in thetas], found


def _robust_spreads(rows: Array, otherwise: Array) -> Array:
    """About each column's standard deviation, from its 10% and 90% quantiles if they differ."""
    lower, upper = np.nanquantile(rows, [0.1, 0.9], axis=0)
    return np.where(upper > lower, (upper - lower) / 2.56, otherwise)


def _rough_weights(rows: Array, scale: Array) -> Array:
    """As if the columns were uncorrelated."""
    scores = (rows - np.nanmedian(rows, axis=0)) / _robust_spreads(rows, scale)
    return Distances.of(np.nansum(scores**2, axis=1), rows).weights(ROUGH_NU)
