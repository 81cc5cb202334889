"""Standard errors of rotated estimates, by the delta method under the rotation's constraints."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fa_pymc.core.gaussian.curvature import information, natural_units
from fa_pymc.core.problem import Problem
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.core.rotation.gradient_projection import complete, row_weights, slope
from fa_pymc.core.rotation.orientation import factor_correlation, find_rotation
from fa_pymc.data.arrays import Array, batches
from fa_pymc.spec.point import Point

FLAT = 1e-9  # scaled information that counts as none
USELESS = 0.5  # a standardised error above this gives an interval wider than the possible range


class Estimates(NamedTuple):
    """Everything that gets a standard error, or those errors. May have a leading batch axis."""

    loadings: Array
    uniquenesses: Array
    mean: Array
    factor_correlation: Array
    standardized_loadings: Array
    standardized_uniquenesses: Array

    @classmethod
    def of(cls, point: Point, matrix: Array) -> "Estimates":
        rotated, variances = point.loadings @ matrix, point.variances()
        return cls(
            *(rotated, point.uniquenesses, point.mean, factor_correlation(matrix)),
            *(rotated / np.sqrt(variances)[..., None], point.uniquenesses / variances),
        )


def standard_errors(
    problem: Problem, point: Point, rotation: Rotation | None, matrix: Array
) -> Estimates:
    """Errors on the problem's scale, NaN where the information says nothing.

    `matrix` (k, k) is the rotation's M at `point`. The information is the expected one
    for complete rows and the observed one with missing cells. Uniquenesses on the floor are held.
    """
    p, k = point.loadings.shape
    data = problem.data
    moving = Point(problem.free, ~problem.on_floor(point), np.ones(p, dtype=bool)).ravel()
    units = natural_units(point)[moving]
    axes = _axes(point, rotation, matrix)
    fisher = information(data.stack, point, expected=data.is_complete)[np.ix_(moving, moving)]
    values, vectors = np.linalg.eigh(fisher * np.outer(units, units) / data.n_obs)
    flat = values < (FLAT if data.is_complete else 1e-6)
    # Each row is one independent standard deviation; or a flat direction, which must move nothing.
    moves = np.zeros((len(values), len(moving)))
    moves[:, moving] = vectors.T * units

    oblique = rotation is not None and rotation.searches_oblique
    loose = np.nonzero(~np.eye(k, dtype=bool) if oblique else np.tri(k, k, -1, dtype=bool))
    n_turns = 0 if problem.pattern is not None else len(loose[0])

    def observe(shifts: Array, turns: Array) -> Array:
        """The rotation's first-order conditions, then the estimates, flattened (s, ·)."""
        moved = point.unravel(point.ravel() + shifts)
        step = np.zeros((len(shifts), k, k))
        step[:, loose[0][:n_turns], loose[1][:n_turns]] = turns
        here = axes @ (np.eye(k) + (step if oblique else step - step.mT))
        here /= np.linalg.norm(here, axis=-2, keepdims=True)
        if rotation is None or k < 2:
            rotated = moved.loadings @ here
            conditions, result = (rotated.mT / moved.uniquenesses[:, None, :]) @ rotated, here
        else:
            standard = moved.unit_variance().loadings
            weights = row_weights(standard, rotation)
            conditions = here.mT @ slope(standard / weights, weights, here, rotation)[1]
            result = complete(standard, here, rotation)
        parts = [conditions[:, *loose][:, :n_turns], *Estimates.of(moved, result)]
        return np.hstack([part.reshape(len(shifts), part[0].size) for part in parts])

    by_move = _derivatives(lambda m: observe(m, np.zeros((len(m), n_turns))), moves)
    effects = by_move[:, n_turns:]
    if n_turns:
        by_turn = _derivatives(
            lambda t: observe(np.zeros((len(t), len(moving))), t), np.eye(n_turns)
        )
        # Where the criterion leaves a turn undecided, that turn is one more flat direction.
        left, sizes, right = np.linalg.svd(by_turn[:, :n_turns])
        decided = sizes > 1e-8 * max(sizes[0], 1e-3)
        inverse = right[decided].T / sizes[decided] @ left[:, decided].T
        effects = effects - by_move[:, :n_turns] @ inverse @ by_turn[:, n_turns:]
        effects = np.vstack([effects, left[:, ~decided].T @ by_turn[:, n_turns:]])
    flat = np.concatenate([flat, np.ones(len(effects) - len(flat), dtype=bool)])
    errors = np.sqrt(1 / (data.n_obs * values[~flat[: len(values)]]) @ effects[~flat] ** 2)
    errors[np.linalg.norm(effects[flat], axis=0) > 1e-4] = np.nan

    shapes = [part.shape for part in Estimates.of(point, axes)]
    pieces = np.split(errors, np.cumsum([int(np.prod(shape)) for shape in shapes])[:-1])
    return Estimates(*(piece.reshape(shape) for piece, shape in zip(pieces, shapes)))


def _axes(point: Point, rotation: Rotation | None, matrix: Array) -> Array:
    """The factor axes at which the rotation's criterion is stationary."""
    if rotation is None or rotation.method != "promax" or len(matrix) < 2:
        return np.linalg.inv(matrix).T
    unit = point.unit_variance()
    varimax = find_rotation(*unit[:2], Rotation("varimax", rotation.normalize))
    return varimax @ np.linalg.solve(complete(unit.loadings, varimax, rotation), matrix).round()


def _derivatives(function: Callable[[Array], Array], directions: Array) -> Array:
    """Central differences of a batched function at zero, one row per direction."""
    step = 1e-6
    runs = [
        step * directions[some] for some in batches(len(directions), directions.shape[1], 2**18)
    ]
    return np.vstack([function(run) - function(-run) for run in runs]) / (2 * step)
