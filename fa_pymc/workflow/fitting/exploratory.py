"""The fit of a model whose factors can be rotated."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.gaussian.curvature import information, natural_units
from fa_pymc.inference.delta_method import Neighbours
from fa_pymc.inference.rotated import rotated_neighbours
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.inference.scaled_test import Share, exploratory_trace
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.optimize.solution import Problem
from fa_pymc.rotation.orientation import factor_correlation, find_rotation
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.point import Point
from fa_pymc.spec.syntax import COVARIANCE
from fa_pymc.spec.table import Cells, ParameterTable
from fa_pymc.workflow.fitting.gaussian import GaussianFit

FEW_PARAMETERS = 1000  # up to these, inverting the information takes a fraction of a second


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExploratoryFit(GaussianFit):
    problem: Problem
    point: Point  # unrotated, on the standardised scale

    @cached_property
    def matrix(self) -> Array:
        """M (k, k), which takes the unrotated loadings to the rotated ones."""
        unit = self.point.unit_variance()
        return find_rotation(unit.loadings, unit.uniquenesses, self.rotation)

    @property
    def oriented(self) -> Point:
        """`point` in the orientation of `parameters`."""
        return Reduction.of(self.matrices.take(0), self.correlated).point

    @cached_property
    def matrices(self) -> Matrices:
        k = self.n_factors
        correlation = factor_correlation(self.matrix) if self.is_oblique else np.eye(k)
        np.fill_diagonal(correlation, 1)
        return Matrices(
            loadings=(self.point.loadings @ self.matrix)[None],
            higher_order=np.zeros((1, k, k)),
            disturbance_covariance=correlation[None],
            uniquenesses=self.point.uniquenesses[None],
            residual_covariance=np.zeros((1, 0, 0)),
            intercepts=self.point.mean[None],
            factor_intercepts=np.zeros((1, k)),
        )

    @property
    def points(self) -> Point:
        return self.point.as_batch()

    @property
    def correlated(self) -> Array:
        return np.arange(0)

    @property
    def is_oblique(self) -> bool:
        return self.rotation is not None and bool(self.rotation.oblique)

    @property
    def on_floor(self) -> Array:
        return np.pad(self.problem.on_floor(self.point), (0, self.n_factors))[None]

    @property
    def n_effective_parameters(self) -> int:
        p, k = self.point.loadings.shape
        return p * (k + 2) - k * (k - 1) // 2

    @cached_property
    def stated(self) -> ParameterTable:
        """Λ, ψ, μ and the factors' variances; then their correlations, if they are oblique."""
        table, (first, second) = self.model.table(self.names), self._correlated_factors
        size, p = len(first), len(self.names)
        cells = Cells(np.full(size, COVARIANCE), np.zeros(size, dtype=int), p + first, p + second)
        return replace(
            table,
            cells=table.cells.join(cells),
            index=np.append(table.index, table.n_parameters + np.arange(size)),
            offset=np.pad(table.offset, (0, size)),
            coefficient=np.append(table.coefficient, np.ones(size)),
            is_cross_loading=np.pad(table.is_cross_loading, (0, size)),
        )

    @property
    def values(self) -> Array:
        return self.values_at(self.point.as_batch(), self.matrix[None])[0]

    def values_at(self, points: Point, matrices: Array) -> Array:
        """The cells (s, cells) for unrotated `points` on the standardised scale, and their M."""
        data, size = self.problem.data, len(matrices)
        first, second = self._correlated_factors
        in_units = points.rescaled(data.scale, data.center)
        loadings = in_units.loadings @ matrices
        return np.hstack(
            [
                loadings.reshape(size, self.point.loadings.size),
                in_units.uniquenesses,
                in_units.mean,
                np.ones((size, self.n_factors)),
                factor_correlation(matrices)[:, first, second],
            ]
        )

    def inverse_information(self, expected: bool) -> SamplingError:
        data, size = self.problem.data, self.point.ravel().size
        held = self.point.loadings.size + np.flatnonzero(self.problem.on_floor(self.point))
        return SamplingError.from_information(
            information(data.stack, self.point, expected=expected),
            units=natural_units(self.point),
            held=1.0 * (held[:, None] == np.arange(size)),
            n_obs=data.n_obs,
            is_expected=expected,
        )

    def derivatives(self) -> list[tuple[CellDerivatives, Any]]:
        from scipy.sparse import eye_array

        table, theta = self.model.table(self.names), self.point.ravel()
        cells = table.cells.take(table.is_free)
        moves = CellDerivatives.at(table.matrices(theta).take(0), self.correlated, cells)
        return [(moves, eye_array(len(theta), format="csr"))]

    @property
    def has_closed_trace(self) -> bool:
        return self.problem.data.is_complete and self.point.ravel().size > FEW_PARAMETERS

    def closed_trace(self) -> Share:
        return exploratory_trace(self.problem.data, self.point, self.problem.on_floor(self.point))

    def neighbours_along(self, error: SamplingError) -> Neighbours:
        return rotated_neighbours(self.point, self.rotation, self.matrix, error, self.values_at)

    @property
    def _correlated_factors(self) -> tuple[Array, ...]:
        return np.triu_indices(self.n_factors if self.is_oblique else 0, 1)
