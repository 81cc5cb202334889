"""What the data cannot tell, from a point, a fit or a posterior."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.core.identification.directions import (
    MOVED,
    Move,
    find_directions,
    gain_needed,
    row_deletion_holds,
)
from fa_pymc.core.problem import Problem
from fa_pymc.core.rotation.freedom import degrees_of_freedom
from fa_pymc.core.rotation.orientation import canonical
from fa_pymc.core.solvers.solve import solve
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, Names, as_integer
from fa_pymc.data.moments import Moments
from fa_pymc.data.standardized import Stack
from fa_pymc.spec.point import Point
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.identification.result import Direction, Identification
from fa_pymc.workflow.inputs import as_pattern
from fa_pymc.workflow.parameters import Parameters


def identify(result: Any, *, pattern: Any = None, n_obs: int | None = None) -> Identification:
    """Find and name the directions that the data leave undetermined.

    The answer does not depend on units or on the rotation.

    Parameters
    ----------
    result : Parameters, Fit or DataTree from `sample`
    pattern : boolean array (p, k), optional
        For `Parameters`: False where a loading is fixed at zero. Results bring their own.
    n_obs : int, optional
        For `Parameters`: the sample size at which to look for weak directions.
    """
    if isinstance(result, Parameters):
        mask = as_pattern(pattern, result.names, result.loadings.shape[1])
        if mask is not None and result.loadings[~mask].any():
            raise ValueError("The loadings that pattern fixes must be zero in the parameters.")
        n = None if n_obs is None else as_integer(n_obs, "n_obs", 2)
        return _at_point(result.point, result.names, n, mask)
    if pattern is not None or n_obs is not None:
        raise ValueError("pattern and n_obs go with Parameters; a fit or posterior has its own.")
    return _of_fit(result) if isinstance(result, Fit) else _of_posterior(result)


def _at_point(
    point: Point, names: Names, n_obs: int | None, pattern: Array | None, stack: Stack | None = None
) -> Identification:
    p, k = point.loadings.shape
    limits.require(p, limits.DENSE_VARIABLES, "variables for identify", "Study a subset.")
    if pattern is not None:
        limits.require(p * (k + 2), limits.DENSE_PARAMETERS, "parameters", "Study a subset.")
    unit, spread = point.unit_variance(), np.sqrt(point.variances())
    found = find_directions(unit, n_obs, pattern, stack)

    def labelled(move: Move) -> Direction:
        change = Point(move.loadings, move.uniquenesses, 0 * spread).rescaled(spread)
        variables = tuple(names[j] for j in move.variables)
        return Direction(
            move.kind, variables, change.loadings, change.uniquenesses, move.information
        )

    spectrum = pd.Series(found.spectrum, found.kinds)
    df = degrees_of_freedom(np.ones((p, k), dtype=bool) if pattern is None else pattern)
    if stack is not None:
        df -= int(np.sum(stack.observed.T @ stack.observed == 0)) // 2
    return Identification(
        *(names, k, tuple(map(labelled, found.moves)), found.n_singular, spectrum),
        *(df, row_deletion_holds(unit.loadings), found.rank, pattern is not None, n_obs),
    )


def _if_uneven(stack: Stack, k: int) -> Stack | None:
    """The missing-cell patterns, if some pair is seen so seldom that they change the answer."""
    p = stack.observed.shape[1]
    if p > limits.DENSE_VARIABLES or p * (k + 2) > limits.DENSE_PARAMETERS:
        return None
    together = stack.observed.T * stack.counts @ stack.observed
    return stack if together.min() < stack.counts.sum() / 4 else None


def _of_fit(fit: Fit) -> Identification:
    data, pattern = fit.problem.data, None
    if not fit.model.is_exploratory:
        pattern = fit.stated.free_loadings
    stack = None if data.is_complete else _if_uneven(data.stack, fit.n_factors)
    point = fit.oriented.rescaled(data.scale)
    found = _at_point(point, fit.names, fit.n_obs, pattern, stack)
    if pattern is not None:
        return found
    return _with_surplus(found, point, _supported(replace(fit.problem, priors=None)))


def _of_posterior(tree: Any) -> Identification:
    from fa_pymc.workflow.bayes.posterior import Posterior

    read = Posterior.read(tree)
    draws, n, (_, p, k) = read.draws, read.n_obs, read.draws.loadings.shape
    limits.require(p, limits.DENSE_VARIABLES, "variables for identify", "Study a subset.")
    stacked = np.hstack(list(read.spaced(1000).loadings))
    common = stacked @ stacked.T * (k / max(stacked.shape[1], 1))
    psi = draws.uniquenesses.mean(axis=0)
    supported = k
    if read.pattern is None:
        mean = Moments.from_covariance(common + np.diag(psi), n).standardized
        supported = _supported(Problem(mean, k))
        # The point that stands for the draws keeps the leading part of their mean ΛΛᵀ.
        values, vectors = np.linalg.eigh(common / np.sqrt(np.outer(psi, psi)))
        loadings = np.sqrt(psi)[:, None] * (vectors * np.sqrt(values.clip(0)))[:, : -k - 1 : -1]
    else:
        loadings = (
            tree.posterior["loadings"].mean(("chain", "draw")).to_numpy() / read.scale[:, None]
        )
    center = Point(loadings, psi, np.zeros(p))
    point = center.rescaled(read.scale)
    stack = None
    if read.rows is not None and np.isnan(read.rows).any():
        stack = _if_uneven(Moments.from_chunks([read.rows]).standardized.stack, k)
    found = _with_surplus(_at_point(point, read.names, n, read.pattern, stack), point, supported)

    precisions = center.precisions()
    prior_sd = read.priors.of_uniquenesses.standard_deviation

    def with_spread(direction: Direction) -> Direction:
        if direction.kind == "rotational":
            return direction
        # The combination of uniquenesses that this direction changes, in pinned-down units.
        vector = direction.uniquenesses / read.scale**2 * precisions
        if not vector.any():
            return direction
        weights = vector / np.linalg.norm(vector) * precisions
        sd = float(np.std(draws.uniquenesses @ weights))
        of_prior = sd / float(prior_sd * np.linalg.norm(weights))
        return replace(direction, spread_to_prior=of_prior, spread_to_pinned=sd / np.sqrt(2 / n))

    return replace(found, directions=tuple(map(with_spread, found.directions)))


def _with_surplus(found: Identification, point: Point, supported: int) -> Identification:
    """Add, for each factor that only fits noise, the direction that hands its variance to ψ."""
    surplus = []
    for axis in canonical(point.loadings, point.uniquenesses).T[supported : found.n_supported]:
        column = point.loadings @ axis
        shares = column**2 / point.variances()
        names = tuple(found.names[j] for j in np.flatnonzero(shares > MOVED * shares.max()))
        surplus.append(Direction("singular", names, -np.outer(column, axis), 2 * column**2, np.nan))
    directions = (*found.directions, *surplus)
    return replace(found, directions=directions, n_supported=min(supported, found.n_supported))


def _supported(problem: Problem) -> int:
    """The largest m whose m-th factor improves the fit by more than noise could."""

    def best(m: int) -> float:
        found = solve(
            replace(problem, n_factors=m), None if p <= 30 else 2, np.random.default_rng(0)
        )
        return found.optima[0].objective

    p, upper = problem.data.n_variables, None
    for m in range(problem.n_factors, 0, -1):
        upper, lower = best(m) if upper is None else upper, best(m - 1)
        if problem.data.n_obs * (lower - upper) > gain_needed(p, m):
            return m
        upper = lower
    return 0
