"""Judging a θ: is its score zero, and if so, is it a maximum, a ridge or a saddle?"""

import numpy as np

from fa_pymc.core.constrained.problem import ConstrainedProblem
from fa_pymc.core.gaussian.stationary import Kind, kind_of_stationary_point
from fa_pymc.core.inference.sampling_error import tangent_basis
from fa_pymc.core.problem import STATIONARY
from fa_pymc.data.arrays import Array


def examine(
    problem: ConstrainedProblem, theta: Array, rotations: Array
) -> tuple[Kind, float, float, Array]:
    """The kind of point, its largest scaled score, its least curvature, and that direction in θ.

    The moves that the boundary holds are left out, and so are the rows of `rotations` (r, q).
    """
    boundary, n = problem.boundary, problem.data.n_obs
    gradient, units = problem.log_density(theta)[1], problem.natural_units(theta)
    stationarity = problem.stationarity(theta, gradient)
    if not stationarity < STATIONARY:
        uphill = boundary.unresisted(theta, gradient, units) * units**2 / n
        return Kind.NOT_STATIONARY, stationarity, np.nan, uphill

    curvature = problem.curvature(theta) + boundary.edge_curvature(theta, gradient, units)
    normals = boundary.normals(theta)
    allowed = tangent_basis(np.vstack([normals * units, rotations / units]))
    if not allowed.size:  # nothing can move
        return kind_of_stationary_point(1, 0, bool(len(normals))), stationarity, 1.0, 0 * theta
    values, vectors = np.linalg.eigh(allowed.T @ (curvature * np.outer(units, units) / n) @ allowed)
    kind = kind_of_stationary_point(values[0], stationarity, on_boundary=bool(len(normals)))
    return kind, stationarity, float(values[0]), units * (allowed @ vectors[:, 0])
