"""Judging a θ: is its score zero, and if so, is it a maximum, a ridge or a saddle?"""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.gaussian.stationary import (
    DIFFERENCE_STEP,
    FULL_HESSIAN,
    Kind,
    kind_of_stationary_point,
    least_curvature_from_gradients,
)
from fa_pymc.inference.sampling_error import tangent_basis
from fa_pymc.optimize.problem import STATIONARY, Problem


def examine(problem: Problem, theta: Array, rotations: Array) -> tuple[Kind, float, float, Array]:
    """The kind of point, its largest scaled score, its least curvature, and that direction in θ.

    The moves that the boundary holds are left out, and so are the rows of `rotations` (r, q).
    """
    boundary, n = problem.boundary, problem.data.n_obs
    gradient, units = problem.log_density(theta)[1], problem.natural_units(theta)
    stationarity = problem.stationarity(theta, gradient)
    if not stationarity < STATIONARY:
        uphill = boundary.unresisted(theta, gradient, units) * units**2 / n
        return Kind.NOT_STATIONARY, stationarity, np.nan, uphill

    normals = boundary.normals(theta)
    excluded = np.vstack([normals * units, rotations / units])
    if len(theta) <= FULL_HESSIAN or boundary.edges(theta):
        curvature = problem.curvature(theta) + boundary.edge_curvature(theta, gradient, units)
        least, move = _least_curvature(curvature * np.outer(units, units) / n, excluded)
    else:
        from scipy.linalg import orth

        def gradient_after(move: Array) -> Array:
            return problem.log_density(theta + units * move)[1] * units / n

        basis = orth(excluded.T / np.linalg.norm(excluded, axis=1))
        least, move = least_curvature_from_gradients(gradient_after, basis, DIFFERENCE_STEP)
    kind = kind_of_stationary_point(least, stationarity, on_boundary=bool(len(normals)))
    return kind, stationarity, least, units * move


def _least_curvature(curvature: Array, excluded: Array) -> tuple[float, Array]:
    """The least eigenpair among the moves at right angles to the rows of `excluded`."""
    allowed = tangent_basis(excluded)
    if not allowed.size:  # nothing can move
        return 1.0, np.zeros(len(curvature))
    values, vectors = np.linalg.eigh(allowed.T @ curvature @ allowed)
    return float(values[0]), allowed @ vectors[:, 0]
