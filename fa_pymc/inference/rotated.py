"""How a rotated solution moves when the unrotated one does.

The factor axes A solve the rotation's first-order conditions c(θ, A) = 0. When θ moves by dθ,
they follow by dA = −(∂c/∂A)⁻¹ (∂c/∂θ) dθ: the implicit function theorem. The conditions include
the standardisation and any Kaiser weights, which are estimated too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.tolerances import DIFFERENCE_STEP
from fa_pymc.inference.sampling_error import CHUNK_VALUES, Neighbours, SamplingError
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.gradient_projection import complete, row_weights, slope
from fa_pymc.rotation.orientation import find_rotation
from fa_pymc.spec.point import Point

UNDECIDED = 1e-8  # a criterion this much flatter one way than another does not fix that angle
LEAST_CURVATURE = 1e-3  # what that is measured against, if the criterion is flat every way


@dataclass(frozen=True, eq=False)
class _Rotated:
    """A point with its factor axes, either of which can be moved a little."""

    point: Point
    rotation: Rotation | None
    axes: Array

    @property
    def is_oblique(self) -> bool:
        return self.rotation is not None and self.rotation.searches_oblique

    @property
    def angles(self) -> tuple[Array, ...]:
        """The pairs of factors that have an angle: ordered if each axis can move alone."""
        k = len(self.axes)
        return np.nonzero(~np.eye(k, dtype=bool) if self.is_oblique else np.tri(k, k, -1))

    def moved(self, changes: Array, angles: Array) -> tuple[Point, Array]:
        """The points and axes after small `changes` (s, q) in θ, and `angles` (s, ·)."""
        step = np.zeros((len(changes), *self.axes.shape))
        first, second = self.angles
        step[:, first, second] = angles
        if not self.is_oblique:
            step = step - step.mT
        axes = self.axes + self.axes @ step
        points = self.point.unravel(self.point.ravel() + changes)
        return points, axes / np.linalg.norm(axes, axis=-2, keepdims=True)

    def conditions(self, changes: Array, angles: Array) -> Array:
        """c (s, ·), one for each angle. Without a criterion, ΛᵀΨ⁻¹Λ is to be diagonal."""
        points, axes = self.moved(changes, angles)
        if self.rotation is None or len(self.axes) < 2:
            rotated = points.loadings @ axes
            matrices = (rotated.mT / points.uniquenesses[:, None, :]) @ rotated
        else:
            loadings = points.unit_variance().loadings
            weights = row_weights(loadings, self.rotation)
            matrices = axes.mT @ slope(loadings / weights, weights, axes, self.rotation)[1]
        first, second = self.angles
        return matrices[:, first, second]

    def solutions(self, changes: Array, angles: Array) -> tuple[Point, Array]:
        """The points, and the matrices M that rotate their loadings."""
        points, axes = self.moved(changes, angles)
        if self.rotation is None or len(self.axes) < 2:
            return points, axes
        return points, complete(points.unit_variance().loadings, axes, self.rotation)


def rotated_neighbours(
    point: Point,
    rotation: Rotation | None,
    matrix: Array,
    error: SamplingError,
    values_at: Callable[[Point, Array], Array],
) -> Neighbours:
    """`matrix` is the rotation's M at `point`, and `values_at` reports batches of both."""
    rotated = _Rotated(point, rotation, _axes(point, rotation, matrix))
    n_angles, (n_directions, size) = len(rotated.angles[0]), error.directions.shape
    by_angle = _slopes(rotated.conditions, np.zeros((n_angles, size)), np.eye(n_angles))
    by_change = _slopes(rotated.conditions, error.directions, np.zeros((n_directions, n_angles)))

    left, sizes, right = np.linalg.svd(by_angle)
    decided = sizes > UNDECIDED * sizes.max(initial=LEAST_CURVATURE)
    following = -by_change @ (right[decided].T / sizes[decided] @ left[:, decided].T)
    # An angle that the criterion leaves undecided is one more direction with nothing known.
    n_undecided = int(np.sum(~decided))
    changes = np.vstack([error.directions, np.zeros((n_undecided, size))])
    angles = np.vstack([following, left[:, ~decided].T])
    return Neighbours(
        ahead=_in_chunks(
            lambda *move: values_at(*rotated.solutions(*move)), changes, angles, DIFFERENCE_STEP
        ),
        behind=_in_chunks(
            lambda *move: values_at(*rotated.solutions(*move)), changes, angles, -DIFFERENCE_STEP
        ),
        spreads=np.concatenate([error.spreads, np.full(n_undecided, np.inf)]),
    )


def _axes(point: Point, rotation: Rotation | None, matrix: Array) -> Array:
    """The axes at which the criterion is stationary: for promax, those of its varimax step."""
    if rotation is None or rotation.method != "promax" or len(matrix) < 2:
        return np.linalg.inv(matrix).T
    unit = point.unit_variance()
    varimax = find_rotation(
        unit.loadings, unit.uniquenesses, Rotation("varimax", rotation.normalize)
    )
    reordering = np.linalg.solve(complete(unit.loadings, varimax, rotation), matrix).round()
    return varimax @ reordering


def _slopes(function: Callable[[Array, Array], Array], changes: Array, angles: Array) -> Array:
    if not angles.shape[1]:
        return angles
    ahead, behind = (
        _in_chunks(function, changes, angles, step) for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
    )
    return (ahead - behind) / (2 * DIFFERENCE_STEP)


def _in_chunks(
    function: Callable[[Array, Array], Array], changes: Array, angles: Array, step: float
) -> Array:
    chunks = batches(len(changes), changes.shape[1], CHUNK_VALUES)
    return np.vstack([function(step * changes[some], step * angles[some]) for some in chunks])
