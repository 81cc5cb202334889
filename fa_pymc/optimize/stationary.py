"""Judging a θ: is its score zero, and if so, is it a maximum, a ridge or a saddle?"""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import FLAT_CURVATURE, HESSIAN_STEP, STATIONARY
from fa_pymc.optimize.blocks import diagonalize, least_eigenpairs, rescaled
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.freedom import rotation_directions
from fa_pymc.spec.table import ParameterTable

FULL_HESSIAN = 1500  # parameters in a block, up to which the Hessian is formed and not its products
FLAT_PER_SCORE = 10  # just off a ridge, the curvature along it is of the size of the score


class Kind(StrEnum):
    """The kinds of point that `classify` tells apart."""

    MAXIMUM = "maximum"
    BOUNDARY_MAXIMUM = "boundary maximum"
    RIDGE = "ridge"
    SADDLE = "saddle"
    NOT_STATIONARY = "not stationary"


class Examination(NamedTuple):
    """The kind of a point, its largest scaled score, and its least curvature in natural units.

    `direction` is the change in θ that has this curvature. At a point that is not stationary it
    leads uphill, and the curvature is NaN.
    """

    kind: Kind
    stationarity: float
    curvature: float
    direction: Array


def examine(problem: Problem, theta: Array, rotations: Array | None = None) -> Examination:
    """Judge θ by its score, and by its curvature along the moves that the boundary allows.

    The rows of `rotations` (r, q) are left out too. By default they are all the rotations of a
    problem that can rotate, and none for any other.
    """
    from scipy.linalg import orth

    boundary, n = problem.boundary, problem.data.n_obs
    gradient, units = problem.log_density(theta)[1], problem.natural_units(theta)
    stationarity = problem.stationarity(theta, gradient)
    if not stationarity < STATIONARY:
        uphill = boundary.projected_gradient(theta, gradient, units) * units**2 / n
        return Examination(Kind.NOT_STATIONARY, stationarity, np.nan, uphill)

    # A bound that the score does not press on holds nothing: a ridge may just end there.
    is_loose = boundary.on_bound(theta) & (np.abs(gradient) * units / n <= STATIONARY)
    normals = boundary.normals(theta)
    if rotations is None:
        rotations = free_rotations(problem.table, theta, problem.can_rotate)
    held = normals[normals[:, ~is_loose].any(axis=1)]
    excluded = np.vstack([held * units, rotations / units])

    if problem.largest_block <= FULL_HESSIAN or boundary.edges(theta):
        curvature = problem.curvature(theta) + boundary.edge_curvature(theta, gradient, units)
        axes = diagonalize(rescaled(curvature / n, units, units), problem.owners, excluded)
        least = float(axes.values[0]) if len(axes.values) else 1.0
        move = axes.vectors @ (np.arange(len(axes.values)) == 0)
    else:
        excluded = orth(excluded.T / np.linalg.norm(excluded, axis=1))

        def gradient_after(move: Array) -> Array:
            return problem.log_density(theta + units * move)[1] * units / n

        # From the floor, a longer step would make a variance negative.
        step = min(HESSIAN_STEP, problem.floor / 2) if is_loose.any() else HESSIAN_STEP
        least, move = _least_curvature_from_gradients(gradient_after, excluded, step)
    flat = FLAT_CURVATURE + FLAT_PER_SCORE * stationarity
    if least < flat:
        kind = Kind.SADDLE if least < -flat else Kind.RIDGE
    else:
        kind = Kind.BOUNDARY_MAXIMUM if len(normals) else Kind.MAXIMUM
    return Examination(kind, stationarity, least, units * move)


def free_rotations(table: ParameterTable, theta: Array, is_pattern: bool) -> Array:
    """An orthonormal basis (r, q) of the rotations that a pattern's zeros, if any, allow.

    A pattern has one group of uncorrelated factors of variance 1. No other table rotates.
    """
    if not is_pattern:
        return np.empty((0, len(theta)))
    free = table.free_loadings
    basis = rotation_directions(table.matrices(theta).loadings[0], free)[free.ravel()]
    return np.pad(basis.T, [(0, 0), (0, len(theta) - len(basis))])


def _least_curvature_from_gradients(
    gradient_after: Callable[[Array], Array], excluded: Array, step: float
) -> tuple[float, Array]:
    """The least eigenpair, by Lanczos iteration on differences of the gradient after a move (q,).

    The orthonormal moves `excluded` (q, r) get a curvature of 1, which puts them out of the way.
    """

    def excluded_part(move: Array) -> Array:
        return excluded @ (excluded.T @ move)

    def times_curvature(move: Array) -> Array:
        rest = step * (move - excluded_part(move))
        product = (gradient_after(-rest) - gradient_after(rest)) / (2 * step)
        task.advance()
        return product - excluded_part(product) + excluded_part(move)

    with progress.task("Checking the Hessian", "iterations") as task:
        values, vectors = least_eigenpairs(times_curvature, len(excluded), 1, FLAT_CURVATURE)
    return float(values[0]), vectors[:, 0]
