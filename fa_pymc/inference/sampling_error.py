"""The sampling distribution of θ̂, and by the delta method that of any smooth function of it.

If θ̂ varies independently along some directions, with the spreads sᵢ, then f(θ̂) has the variance
Σᵢ (sᵢ f′ᵢ)², where f′ᵢ is its derivative along the i-th. Central differences give those.

With many groups, most directions move one group's own parameters, and most quantities depend on
one group's. One step then serves a direction of every group (Curtis, Powell and Reid, 1974).

A rotated solution's axes A solve the first-order conditions c(θ, A) = 0. When θ moves by dθ,
they follow by dA = −(∂c/∂A)⁻¹ (∂c/∂θ) dθ: the implicit function theorem. The conditions include
the standardisation and any Kaiser weights, which are estimated too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.tolerances import DIFFERENCE_STEP, SAME_ESTIMATE
from fa_pymc.optimize.blocks import SHARED, Matrix, as_dense, diagonalize, rescaled, submatrix
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.gradient_projection import complete, row_weights, slope
from fa_pymc.rotation.orientation import find_rotation
from fa_pymc.spec.point import Point

# Information per row, in natural units, that counts as none. The observed information is less
# exact than the expected, since on a ridge it is of the size of the score that is left.
FLAT_EXPECTED, FLAT_OBSERVED = 1e-9, 1e-6
UNMOVED = 1e-4  # a standardised quantity that a flat direction moves by less is identified
CONSTANT = 1e-9  # and one whose standardised error is less is fixed; the rest is rounding
CHUNK_VALUES = 2**16  # of the values that a function is given at a time
UNDECIDED = 1e-8  # a criterion this much flatter one way than another does not fix that angle
LEAST_CURVATURE = 1e-3  # what that is measured against, if the criterion is flat every way


@dataclass(frozen=True, eq=False)
class SamplingError:
    """Cov(θ̂) = Σᵢ sᵢ² dᵢdᵢᵀ over the `directions` d (m, q) and their `spreads` s (m,).

    Each direction has length 1 in natural units. A spread is infinite where the data say nothing.

    With many groups the directions are sparse, and have `owners` (m,) as in `optimize.blocks`. To
    keep them so, a sandwich leaves them correlated: `middle` (m, m) then replaces diag(s²).
    """

    directions: Matrix
    spreads: Array
    owners: Array
    middle: Matrix | None = None

    @classmethod
    def from_information(
        cls,
        information: Matrix,
        units: Array,
        held: Matrix,
        n_obs: int,
        is_expected: bool,
        owners: Array,
    ) -> "SamplingError":
        """The inverse of the `information`, among moves that leave the rows of `held` · θ alone."""
        scaled = rescaled(information / n_obs, units, units)
        values, vectors, owners = diagonalize(scaled, owners, rescaled(held, columns=units))
        is_known = values >= (FLAT_EXPECTED if is_expected else FLAT_OBSERVED)
        spreads = np.full(len(values), np.inf)
        spreads[is_known] = (n_obs * values[is_known]) ** -0.5
        return cls(rescaled(vectors.T, columns=units), spreads, owners)

    @property
    def variances(self) -> Array:
        """s², with 0 for the directions that are not identified."""
        return np.where(np.isfinite(self.spreads), self.spreads**2, 0)

    def sandwich(self, score_covariance: Matrix) -> "SamplingError":
        """A⁻¹BA⁻¹, where this is A⁻¹ and B is the covariance (q, q) of the estimating equations."""
        is_known, scaled = np.isfinite(self.spreads), rescaled(self.directions, self.variances)
        middle = scaled @ score_covariance @ scaled.T
        if not isinstance(self.directions, np.ndarray):
            return replace(self, middle=middle)
        variances, vectors = np.linalg.eigh(submatrix(middle, is_known))
        directions = np.vstack([vectors.T @ self.directions[is_known], self.directions[~is_known]])
        spreads = np.concatenate([np.sqrt(variances.clip(0)), self.spreads[~is_known]])
        return replace(self, directions=directions, spreads=spreads)

    def trace(self, matrix: Matrix) -> float:
        """tr(A⁻¹B), where this is A⁻¹, without the directions that are not identified."""
        return float(((self.directions @ matrix) * self.directions).sum(axis=1) @ self.variances)


@dataclass(frozen=True, eq=False)
class FiniteDifferences:
    """The reported values (m, cells) one small step `ahead` and `behind` along each direction.

    `rivals` (solutions, cells) has the values of all that fit equally well, if several do.
    """

    ahead: Array
    behind: Array
    spreads: Array
    rivals: Array | None = None

    @staticmethod
    def of(
        values_at: Callable[[Array], Array], theta: Array, error: SamplingError
    ) -> "FiniteDifferences":
        def either_way(moves: Matrix) -> tuple[Array, Array]:
            steps = DIFFERENCE_STEP * as_dense(moves)
            return values_at(theta + steps), values_at(theta - steps)

        if isinstance(error.directions, np.ndarray):
            return FiniteDifferences(*either_way(error.directions), error.spreads)
        groups = np.unique(error.owners[error.owners != SHARED])
        generic = np.random.default_rng(0).uniform(0.5, 1, len(error.owners))
        probes = (error.owners == groups[:, None]) * generic @ error.directions
        return _GroupedDifferences(
            *either_way(probes), error.spreads, error=error, either_way=either_way
        )

    def errors(self, function: Callable[[Array], Array], scale: Array | float = 1.0) -> Array:
        """The standard errors of `function`, which maps values (m, cells) to quantities (m, ...).

        An error is NaN if a direction of which the data say nothing moves its quantity, or if
        rivals disagree on it. `scale` has the quantities' units, by which that is judged.
        """

        def slopes(ahead: Array, behind: Array) -> Array:
            return (function(ahead) - function(behind)) / (2 * DIFFERENCE_STEP * scale)

        variances, drifts = self._squares(slopes)
        errors = np.where(variances < CONSTANT**2, 0, np.sqrt(variances.clip(0)))
        if self.rivals is not None:
            errors = np.where(disagree(function(self.rivals) / scale), np.nan, errors)
        return np.where(drifts > UNMOVED**2, np.nan, errors) * scale

    def _squares(self, slopes_between: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
        """The quantities' variances, and their sums of squared slopes along the flat directions."""
        variances, drifts = np.zeros(()), np.zeros(())
        for some in batches(len(self.spreads), self.ahead.shape[1], CHUNK_VALUES):
            slopes = slopes_between(self.ahead[some], self.behind[some])
            spreads, is_flat = self.spreads[some], np.isinf(self.spreads[some])
            variances = variances + np.tensordot(spreads[~is_flat] ** 2, slopes[~is_flat] ** 2, 1)
            drifts = drifts + np.sum(slopes[is_flat] ** 2, axis=0)
        return variances, drifts


@dataclass(frozen=True, eq=False, kw_only=True)
class _GroupedDifferences(FiniteDifferences):
    """`ahead` and `behind` have one generic move of each group, which shows what depends on it."""

    error: SamplingError
    either_way: Callable[[Matrix], tuple[Array, Array]]

    def _squares(self, slopes_between: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
        from scipy.sparse import csr_array

        probed, owners = slopes_between(self.ahead, self.behind), self.error.owners
        shape = probed.shape[1:]
        is_moved = np.nan_to_num(probed).reshape(len(probed), math.prod(shape)) != 0
        members = [np.flatnonzero(owners == group) for group in np.unique(owners[owners != SHARED])]

        # Groups share their steps if no quantity depends on two of them. The rest step alone.
        together, is_alone = [], np.ones(len(owners), dtype=bool)
        is_taken, step = np.zeros(is_moved.shape[1], dtype=bool), np.zeros(len(owners), dtype=int)
        for group in np.argsort(is_moved.sum(axis=1), kind="stable"):
            if not (is_taken & is_moved[group]).any():
                own = members[group]
                together.append((own, is_moved[group]))
                is_taken |= is_moved[group]
                is_alone[own], step[own] = False, range(len(own))
        alone = np.flatnonzero(is_alone)
        step[alone] = step.max() + 1 + np.arange(len(alone))
        moves = csr_array((np.ones(len(step)), (step, range(len(step))))) @ self.error.directions
        slopes = np.vstack(
            [
                slopes_between(*self.either_way(moves[some])).reshape(len(some), len(is_taken))
                for some in batches(moves.shape[0], self.ahead.shape[1], 4 * CHUNK_VALUES)
            ]
        )

        variances, drifts = np.zeros((2, len(is_taken)))
        for own, quantities in [*together, (np.arange(0), ~is_taken)]:
            used = np.append(own, alone)
            along = slopes[np.ix_(step[used], quantities)]
            if self.error.middle is None:
                weighted = self.error.variances[used, None] * along
            else:
                weighted = as_dense(submatrix(self.error.middle, used)) @ along
            variances[quantities] = np.sum(along * weighted, axis=0)
            drifts[quantities] = np.sum(along[np.isinf(self.spreads[used])] ** 2, axis=0)
        is_undefined = np.isnan(probed).any(axis=0)
        return np.where(is_undefined, np.nan, variances.reshape(shape)), drifts.reshape(shape)


def disagree(standardized: Array) -> Array:
    """True for the quantities (solutions, ...) that are not the same in all solutions."""
    return np.ptp(standardized, axis=0) > SAME_ESTIMATE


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


def rotated_differences(
    point: Point,
    rotation: Rotation | None,
    matrix: Array,
    error: SamplingError,
    values_at: Callable[[Point, Array], Array],
) -> FiniteDifferences:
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
    ahead, behind = _either_way(lambda *move: values_at(*rotated.solutions(*move)), changes, angles)
    return FiniteDifferences(ahead, behind, np.append(error.spreads, np.full(n_undecided, np.inf)))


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
    ahead, behind = _either_way(function, changes, angles)
    return (ahead - behind) / (2 * DIFFERENCE_STEP)


def _either_way(
    function: Callable[[Array, Array], Array], changes: Array, angles: Array
) -> list[Array]:
    """The function a small step ahead along each move, and a small step behind."""
    chunks = list(batches(len(changes), changes.shape[1], CHUNK_VALUES))
    return [
        np.vstack([function(step * changes[some], step * angles[some]) for some in chunks])
        for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
    ]
