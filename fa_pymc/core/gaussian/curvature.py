"""Second derivatives, and what they say about a stationary point."""

from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations

import numpy as np

from fa_pymc.core.gaussian.likelihood import condition, log_density, score_matrix, split_rows
from fa_pymc.core.problem import STATIONARY, Problem
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Stack
from fa_pymc.spec.point import Point

DENSE = 1500  # parameters up to which `examine` forms the Hessian


class Kind(StrEnum):
    """The kinds of point that `classify` tells apart."""

    MAXIMUM = "maximum"
    BOUNDARY_MAXIMUM = "boundary maximum"
    RIDGE = "ridge"
    SADDLE = "saddle"
    NOT_STATIONARY = "not stationary"


@dataclass(frozen=True, eq=False)
class Evidence:
    """`curvature` is the least eigenvalue of the scaled information, along `direction`."""

    kind: Kind
    stationarity: float
    curvature: float
    direction: Point
    on_floor: Array


def information(stack: Stack, point: Point, expected: bool = False) -> Array:
    """Minus the Hessian of ℓ, or its expectation, over `point.ravel()`."""
    values, mean_weights, missingness, observed, counts = stack
    loadings = point.loadings
    p, k = loadings.shape
    parts = condition(loadings, point.uniquenesses, observed)
    _, pulls, _ = split_rows(
        values - mean_weights[:, None] * point.mean, loadings, parts, missingness
    )
    members = np.split(
        np.argsort(missingness, kind="stable"), np.cumsum(np.bincount(missingness))[:-1]
    )

    def total(subscripts: str, a: Array, b: Array) -> Array:
        return np.einsum(subscripts, a, b, optimize=True)

    ll, lu, lm = (np.zeros((p, k, *tail)) for tail in [(p, k), (p,), (p,)])
    uu, um, mm = np.zeros((3, p, p))
    for some in batches(len(counts), p * p):
        # Per pattern, the covariance part is the bilinear form ½ tr(K dΣ V dΣ) with K = Σ⁻¹.
        K = parts.weights[some, :, None] * np.eye(p) - parts.basis[some] @ parts.basis[some].mT
        V = counts[some, None, None] * K
        mm += V.sum(axis=0)
        KL = K @ loadings
        if not expected:
            V = 2 * np.array([pulls[members[g]].T @ pulls[members[g]] for g in some]) - V
            pull = np.array([mean_weights[members[g]] @ pulls[members[g]] for g in some])
            lm += total("gil,ga->ial", K, pull @ loadings) + total("gla,gi->ial", KL, pull)
            um += total("gjl,gj->jl", K, pull)
        VL = V @ loadings
        for A, AL, BL in [(K, KL, VL), (V, VL, KL)]:
            ll += total("gij,gab->iajb", A, loadings.T @ BL) + total("gib,gja->iajb", AL, BL)
            lu += total("gij,gja->iaj", A, BL)
        uu += total("gij,gij->ij", K, V)
    ll, lu, lm = ll.reshape(p * k, p * k) / 2, lu.reshape(p * k, p) / 2, lm.reshape(p * k, p)
    if not expected:
        ll -= np.kron(counts.sum() * score_matrix(stack, point), np.eye(k))
    return np.block([[ll, lu, lm], [lu.T, uu / 2, um], [lm.T, um.T, mm]])


def curvature(problem: Problem, point: Point) -> Array:
    """Minus the Hessian of `log_density`."""
    matrix = information(problem.data.stack, point)
    if (priors := problem.priors) is None:
        return matrix
    p, k = point.loadings.shape
    blocks = [
        (priors.of_loadings, np.flatnonzero(problem.free)),
        (priors.of_uniquenesses, p * k + np.arange(p)),
        (priors.of_means, p * k + p + np.arange(p)),
    ]
    for prior, positions in blocks:
        matrix[np.ix_(positions, positions)] += prior.curvature(point.ravel()[positions])
    return matrix


def natural_units(point: Point) -> Array:
    """Steps (pk + 2p,) over which one row's log-likelihood bends by about 1."""
    spread = point.precisions() ** -0.5
    return Point(np.repeat(spread, point.loadings.shape[1]), np.sqrt(2) * spread**2, spread).ravel()


def rotation_directions(loadings: Array, free: Array) -> Array:
    """An orthonormal basis (pk, r) of the moves ΛA, A skew, that keep fixed loadings at zero."""
    p, k = loadings.shape
    moves = np.zeros((k * (k - 1) // 2, p, k))
    for move, (a, b) in zip(moves, combinations(range(k), 2)):
        move[:, a], move[:, b] = loadings[:, b], -loadings[:, a]
    basis, sizes, _ = np.linalg.svd(moves.reshape(len(moves), p * k).T, full_matrices=False)
    basis = basis[:, sizes > 1e-6]
    broken = basis[~free.ravel()]
    if broken.size:
        sizes, combos = np.linalg.eigh(broken.T @ broken)
        basis = basis @ combos[:, sizes < 1e-10]
    return basis


def degrees_of_freedom(free: Array) -> int:
    """The distinct entries of Σ, less the parameters, plus the rotations that `free` allows."""
    p, k = free.shape
    n_rotations = k * (k - 1) // 2
    if not free.all():
        generic = np.random.default_rng(0).standard_normal((p, k)) * free
        n_rotations = rotation_directions(generic, free).shape[1]
    return p * (p - 1) // 2 - int(free.sum()) + n_rotations


def examine(problem: Problem, point: Point) -> Evidence:
    """Judge a point by its score and its curvature, with the rotations projected out."""
    n, p = problem.data.n_obs, problem.data.n_variables
    gradient = log_density(problem, point)[1]
    stationarity = problem.stationarity(point, gradient)
    on_floor = problem.on_floor(point)
    if not stationarity < STATIONARY:
        return Evidence(Kind.NOT_STATIONARY, stationarity, np.nan, gradient, on_floor)

    pressing = on_floor & (-2 * gradient.uniquenesses > STATIONARY * n * point.precisions())
    moving = Point(problem.free, ~pressing, np.ones(p, dtype=bool)).ravel()
    units = natural_units(point)
    rotations = rotation_directions(point.loadings / point.unravel(units).loadings, problem.free)
    rotations = np.pad(rotations, [(0, 2 * p), (0, 0)])[moving]
    units = units[moving]

    def embed(vector: Array) -> Array:
        full = np.zeros(len(moving))
        full[moving] = units * vector
        return full

    if len(units) <= DENSE:
        matrix = curvature(problem, point)[np.ix_(moving, moving)] * np.outer(units, units) / n
        matrix -= rotations @ (rotations.T @ matrix)
        matrix -= (matrix @ rotations - rotations) @ rotations.T
        values, vectors = np.linalg.eigh(matrix)
    else:
        from scipy.sparse.linalg import LinearOperator, eigsh

        def product(vector: Array) -> Array:
            along = rotations @ (rotations.T @ vector)
            step = min(1e-4, problem.floor / 2) if (on_floor & ~pressing).any() else 1e-4
            ahead, behind = (
                log_density(problem, point.unravel(point.ravel() + embed(h * (vector - along))))[1]
                for h in (step, -step)
            )
            bend = units * (behind.ravel() - ahead.ravel())[moving] / (2 * step * n)
            return bend - rotations @ (rotations.T @ bend) + along + vector

        # Shifted by 1, so that the relative tolerance means something at a zero eigenvalue.
        start = np.random.default_rng(0).standard_normal(len(units))
        operator = LinearOperator((len(units),) * 2, product, dtype=float)
        values, vectors = eigsh(operator, 1, which="SA", v0=start, tol=1e-7, ncv=40)
        values = values - 1

    flat = 1e-7 + 10 * stationarity
    if values[0] < -flat:
        kind = Kind.SADDLE
    elif values[0] < flat:
        kind = Kind.RIDGE
    else:
        kind = Kind.BOUNDARY_MAXIMUM if on_floor.any() else Kind.MAXIMUM
    direction = point.unravel(embed(vectors[:, 0]))
    return Evidence(kind, stationarity, float(values[0]), direction, on_floor)
