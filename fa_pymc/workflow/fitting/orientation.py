"""Which of a model's equivalent copies a fit reports: its factors' rotation, or their signs.

An `Orientation` turns the solver's θ into the cells of the table that users see. It does the same
for any other solution, such as a bootstrap replicate, in the copy that is nearest to its own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import DIFFERENCE_STEP as STEP
from fa_pymc.inference.sampling_error import FiniteDifferences, SamplingError, rotated_differences
from fa_pymc.optimize.problem import Problem
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.orientation import align_draws, factor_correlation, find_rotation
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import standardized_values
from fa_pymc.spec.signs import cell_signs
from fa_pymc.spec.syntax import COVARIANCE
from fa_pymc.spec.table import Cells, ParameterTable


@dataclass(frozen=True, eq=False)
class Orientation(ABC):
    """`saved` is what a file says of the orientation. It stands, whatever we would choose now."""

    problem: Problem
    theta: Array
    saved: Array | None = None
    rotation: Rotation | None = None

    @property
    @abstractmethod
    def stated(self) -> ParameterTable:
        """The table that is reported, in the data's units."""

    @property
    @abstractmethod
    def values(self) -> Array:
        """The estimates of its cells."""

    @property
    @abstractmethod
    def matrices(self) -> Matrices:
        """The estimates (groups, ·) on the standardised scale, for factors of variance 1."""

    @property
    @abstractmethod
    def is_oblique(self) -> bool:
        """Whether the factors can correlate."""

    @abstractmethod
    def finite_differences(self, error: SamplingError) -> FiniteDifferences:
        """How `values` move along the directions of θ̂'s sampling error."""

    @abstractmethod
    def aligned(self, structural_values: Array) -> Array:
        """Other solutions (s, cells) as `values` are reported.

        They are given as the cells of the problem's own stated table that make μ and Σ. The
        family's cells keep their estimates.
        """

    def _with_family_cells(self, structural_values: Array) -> Array:
        own = self.values[structural_values.shape[1] :]
        return np.hstack([structural_values, np.tile(own, (len(structural_values), 1))])


@dataclass(frozen=True, eq=False)
class Rotated(Orientation):
    """An exploratory model's factors under a rotation. `saved` is its `matrix`."""

    @property
    def point(self) -> Point:
        """The unrotated estimates, on the standardised scale."""
        return self.problem.point_at(self.theta)

    @cached_property
    def matrix(self) -> Array:
        """M (k, k), which takes the unrotated loadings to the rotated ones."""
        if self.saved is not None:
            return self.saved
        unit = self.point.unit_variance()
        return find_rotation(unit.loadings, unit.uniquenesses, self.rotation)

    @property
    def is_oblique(self) -> bool:
        return self.rotation is not None and bool(self.rotation.oblique)

    @cached_property
    def stated(self) -> ParameterTable:
        """The problem's table, with the factors' correlations if they are oblique."""
        table, (first, second) = self.problem.scaling.stated, self._correlated_factors
        size, p = len(first), table.n_variables
        if not size:
            return table
        cells = Cells(np.full(size, COVARIANCE), np.zeros(size, dtype=int), p + first, p + second)
        return table.structure.with_free_cells(cells).joined(table.take(~table.cells.is_structural))

    @cached_property
    def values(self) -> Array:
        structural = self._structural_values(self.point.as_batch(), self.matrix[None])[0]
        return np.append(structural, self._family_values(self.theta))

    @cached_property
    def matrices(self) -> Matrices:
        point, k = self.point, self.problem.n_factors
        correlation, (first, second) = np.eye(k), self._correlated_factors
        estimates = factor_correlation(self.matrix)[first, second]
        correlation[first, second] = correlation[second, first] = estimates
        return Matrices(
            loadings=(point.loadings @ self.matrix)[None],
            higher_order=np.zeros((1, k, k)),
            disturbance_covariance=correlation[None],
            uniquenesses=point.uniquenesses[None],
            residual_covariance=np.zeros((1, 0, 0)),
            intercepts=point.mean[None],
            factor_intercepts=np.zeros((1, k)),
        )

    def finite_differences(self, error: SamplingError) -> FiniteDifferences:
        of_point = replace(error, directions=error.directions[:, : self.problem.n_structural])
        found = rotated_differences(
            self.point, self.rotation, self.matrix, of_point, self._structural_values
        )
        # The directions after those of `error` only turn the factors.
        steps = np.pad(
            STEP * error.directions, [(0, len(found.spreads) - len(error.spreads)), (0, 0)]
        )
        return replace(
            found,
            ahead=np.hstack([found.ahead, self._family_values(self.theta + steps)]),
            behind=np.hstack([found.behind, self._family_values(self.theta - steps)]),
        )

    def aligned(self, structural_values: Array) -> Array:
        data = self.problem.data
        points = self.problem.point_at(structural_values).standardize(data.center, data.scale)
        unit, own = points.unit_variance(), self.matrices.take(0).standardized(np.arange(0))
        matrices = align_draws(
            unit.loadings,
            unit.uniquenesses,
            self.rotation,
            own.loadings,
            own.disturbance_covariance,
        )
        return self._with_family_cells(self._structural_values(points, matrices))

    def _structural_values(self, points: Point, matrices: Array) -> Array:
        """The cells (s, ·) for unrotated `points` on the standardised scale, and their M."""
        data, size = self.problem.data, len(matrices)
        first, second = self._correlated_factors
        in_units = points.rescaled(data.scale, data.center)
        return np.hstack(
            [
                (in_units.loadings @ matrices).reshape(size, self.point.loadings.size),
                in_units.uniquenesses,
                in_units.mean,
                np.ones((size, self.problem.n_factors)),
                factor_correlation(matrices)[:, first, second],
            ]
        )

    def _family_values(self, theta: Array) -> Array:
        scaling = self.problem.scaling
        if scaling.stated is scaling.stated.structure:
            return np.empty((*theta.shape[:-1], 0))
        return scaling.stated_values(theta)[..., ~scaling.stated.cells.is_structural]

    @property
    def _correlated_factors(self) -> tuple[Array, ...]:
        first, second = np.triu_indices(self.problem.n_factors if self.is_oblique else 0, 1)
        if self.rotation is not None and self.rotation.has_general_factor:
            return first[first > 0], second[first > 0]
        return first, second


@dataclass(frozen=True, eq=False)
class Signed(Orientation):
    """Any other model's factors, with a positive sum of loadings wherever their sign is open.

    `saved` is its `values`.
    """

    @property
    def stated(self) -> ParameterTable:
        return self.problem.scaling.stated

    @cached_property
    def values(self) -> Array:
        return self._values_at(self.theta) if self.saved is None else self.saved

    @cached_property
    def matrices(self) -> Matrices:
        shared, correlated = self.problem.data, self.stated.correlated
        in_units = self.problem.scaling.centred_matrices(self.values).with_unit_factors()
        return in_units.rescaled(1 / shared.scale, -shared.center / shared.scale, correlated)

    @property
    def is_oblique(self) -> bool:
        table = self.stated
        _, _, row, column = table.cells
        joins_factors = (row >= table.n_variables) & (row != column)
        return bool((joins_factors & table.is_nonzero).any())

    def finite_differences(self, error: SamplingError) -> FiniteDifferences:
        return FiniteDifferences.of(self._values_at, self.theta, error)

    def aligned(self, structural_values: Array) -> Array:
        return self._with_family_cells(structural_values)

    def _values_at(self, theta: Array) -> Array:
        """The cells (..., cells) at a θ near the estimate, with the same choice of signs."""
        return self.problem.scaling.stated_values(theta) * self._signs

    @cached_property
    def _signs(self) -> Array | float:
        """±1 (cells,), to give a positive sum of loadings to each factor whose sign is open."""
        scaling = self.problem.scaling
        if not (reversible := [linked.members for linked in scaling.open_signs]):
            return 1.0
        unit = standardized_values(self.stated, scaling.stated_values(self.theta))
        return cell_signs(self.stated, unit, reversible=reversible)


def orient(
    problem: Problem, theta: Array, rotation: Rotation | None, saved: Array | None = None
) -> Orientation:
    return (Rotated if problem.can_rotate else Signed)(problem, theta, saved, rotation)
