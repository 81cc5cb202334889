"""Judging a point: is its score zero, and if so, is it a maximum, a ridge or a saddle?"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.gaussian.curvature import curvature, natural_units
from fa_pymc.gaussian.likelihood import log_density
from fa_pymc.optimize.boundary import FLOOR_MARGIN, brought_inside, mode_bounds, presses_on_bound
from fa_pymc.optimize.problem import STATIONARY, Problem
from fa_pymc.rotation.freedom import rotation_directions
from fa_pymc.spec.point import Point

FULL_HESSIAN = 1500  # parameters up to which the Hessian is formed; beyond, only its products
FLAT = 1e-7  # a curvature per row, in natural units, that counts as zero at an exact optimum
FLAT_PER_SCORE = 10  # just off a ridge, the curvature along it is of the size of the score
DIFFERENCE_STEP = 1e-4  # in natural units, for central differences of the gradient
LANCZOS_VECTORS = 40  # twice ARPACK's default, since the least curvatures lie close together


def uniqueness_bounds(problem: Problem) -> tuple[Array, Array]:
    """The floor of the uniquenesses, and any bounds that their prior sets."""
    support = (0.0, np.inf) if problem.priors is None else problem.priors.of_uniquenesses.support
    return mode_bounds(support, problem.floor)


def within_bounds(problem: Problem, point: Point) -> Point:
    uniquenesses = brought_inside(point.uniquenesses, *uniqueness_bounds(problem))
    return point._replace(uniquenesses=uniquenesses)


def is_on_floor(problem: Problem, point: Point) -> Array:
    return point.uniquenesses <= problem.floor * (1 + FLOOR_MARGIN)


def largest_score(problem: Problem, point: Point, gradient: Point) -> float:
    """The largest score per row, in units of each variable's spread given the others.

    Uniquenesses that press on a bound count as zero.
    """
    n, precision = problem.data.n_obs, point.precisions()
    bounds = uniqueness_bounds(problem)
    pressing = presses_on_bound(point.uniquenesses, gradient.uniquenesses, *bounds)
    scaled = Point(
        gradient.loadings / (n * np.sqrt(precision))[:, None],
        np.where(pressing, 0, 2 * gradient.uniquenesses / (n * precision)),
        gradient.mean / (n * np.sqrt(precision)),
    )
    return float(np.abs(scaled.ravel()).max())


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


@dataclass(frozen=True, eq=False)
class _Moves:
    """The m parameters that can move from `point`, measured in their natural units."""

    point: Point
    movable: Array  # (pk + 2p,), True for those m
    units: Array  # (m,)
    rotations: Array  # (m, r): an orthonormal basis of the moves that only rotate Λ

    @classmethod
    def at(cls, point: Point, held: Array) -> "_Moves":
        """`held` (p,) marks the uniquenesses that a bound holds."""
        p, k = point.loadings.shape
        movable = np.concatenate([np.full(p * k, True), ~held, np.full(p, True)])
        units = natural_units(point)
        scaled_loadings = point.loadings / point.unravel(units).loadings
        rotations = rotation_directions(scaled_loadings)
        rotations = np.pad(rotations, [(0, 2 * p), (0, 0)])  # they leave ψ and μ alone
        return cls(point, movable, units[movable], rotations[movable])

    def as_change(self, move: Array) -> Array:
        """The change in `point.ravel()` that a move (m,) stands for."""
        change = np.zeros(len(self.movable))
        change[self.movable] = self.units * move
        return change

    def rotational_part(self, moves: Array) -> Array:
        return self.rotations @ (self.rotations.T @ moves)


def examine(problem: Problem, point: Point) -> Evidence:
    """Judge a point by its score and its curvature, with the rotations projected out."""
    gradient = log_density(problem, point)[1]
    stationarity = largest_score(problem, point, gradient)
    on_floor = is_on_floor(problem, point)
    if not stationarity < STATIONARY:
        return Evidence(Kind.NOT_STATIONARY, stationarity, np.nan, gradient, on_floor)

    scaled_score = 2 * gradient.uniquenesses / (problem.data.n_obs * point.precisions())
    held = presses_on_bound(point.uniquenesses, scaled_score, *uniqueness_bounds(problem))
    held &= np.abs(scaled_score) > STATIONARY
    moves = _Moves.at(point, held)
    if len(moves.units) <= FULL_HESSIAN:
        least, move = _least_curvature(problem, moves)
    else:
        step = DIFFERENCE_STEP
        if (on_floor & ~held).any():  # a longer step would make a uniqueness negative
            step = min(step, problem.floor / 2)
        gradient_after = partial(_gradient_after, problem, moves)
        least, move = least_curvature_from_gradients(gradient_after, moves.rotations, step)

    kind = kind_of_stationary_point(least, stationarity, on_boundary=bool((on_floor | held).any()))
    return Evidence(kind, stationarity, least, point.unravel(moves.as_change(move)), on_floor)


def kind_of_stationary_point(
    least_curvature: float, stationarity: float, on_boundary: bool
) -> Kind:
    flat = FLAT + FLAT_PER_SCORE * stationarity
    if least_curvature < -flat:
        return Kind.SADDLE
    if least_curvature < flat:
        return Kind.RIDGE
    return Kind.BOUNDARY_MAXIMUM if on_boundary else Kind.MAXIMUM


def _least_curvature(problem: Problem, moves: _Moves) -> tuple[float, Array]:
    """The least eigenpair of (I − R) H (I − R) + R, with R the projection on the rotations.

    H is the curvature per row. Giving the rotations a curvature of 1 puts them out of the way.
    """
    matrix = curvature(problem, moves.point)[np.ix_(moves.movable, moves.movable)]
    matrix *= np.outer(moves.units, moves.units) / problem.data.n_obs
    matrix -= moves.rotational_part(matrix)
    matrix -= moves.rotational_part(matrix.T).T
    matrix += moves.rotations @ moves.rotations.T
    values, vectors = np.linalg.eigh(matrix)
    return float(values[0]), vectors[:, 0]


def least_curvature_from_gradients(
    gradient_after: Callable[[Array], Array], excluded: Array, step: float
) -> tuple[float, Array]:
    """The least eigenpair of minus a Hessian, by Lanczos iteration on differences of the gradient.

    `gradient_after` takes a move (m,). The moves in the orthonormal columns of `excluded` (m, r)
    are given a curvature of 1, which puts them out of the way.
    """
    from scipy.sparse.linalg import LinearOperator, eigsh

    def excluded_part(move: Array) -> Array:
        return excluded @ (excluded.T @ move)

    def shifted_product(move: Array) -> Array:
        """Shifted by I, so that a relative tolerance means something at a zero eigenvalue."""
        rest = step * (move - excluded_part(move))
        product = (gradient_after(-rest) - gradient_after(rest)) / (2 * step)
        task.advance()
        return product - excluded_part(product) + excluded_part(move) + move

    size = len(excluded)
    with progress.task("Checking the curvature", "steps") as task:
        values, vectors = eigsh(
            LinearOperator((size, size), shifted_product, dtype=float),
            k=1,
            which="SA",
            v0=np.random.default_rng(0).standard_normal(size),
            tol=FLAT,
            ncv=LANCZOS_VECTORS,
        )
    return float(values[0] - 1), vectors[:, 0]


def _gradient_after(problem: Problem, moves: _Moves, move: Array) -> Array:
    """Per row, in natural units."""
    moved = moves.point.unravel(moves.point.ravel() + moves.as_change(move))
    gradient = log_density(problem, moved)[1].ravel()
    return moves.units * gradient[moves.movable] / problem.data.n_obs
