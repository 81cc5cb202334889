"""The statistics that a model implies for one group, with their first and second derivatives.

They are uᵢuⱼΣᵢⱼ, uⱼ(μⱼ − mⱼ) and uⱼ(τ − μⱼ). For an ordinal item, u is its scale factor and m is 0.
For a continuous variable, they turn the scale that the groups share into this group's own. So each
statistic is u[a] u[b] y, for an unscaled y, where the last entry of u is a 1 that stands for none.
With covariates, μ and Σ are conditional on them, and Σ holds the slopes too.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Standardized
from fa_pymc.families.ordinal.conditional import ConditionalDerivatives
from fa_pymc.families.ordinal.observed import Sample
from fa_pymc.families.ordinal.thresholds_and_scales import scales_of
from fa_pymc.optimize.blocks import Matrix
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.syntax import SCALE, THRESHOLD
from fa_pymc.spec.table import Cells, ParameterTable

DENSE_ENTRIES = 2**20  # of a Jacobian: up to these, products are quicker with a dense one


@dataclass(frozen=True, eq=False)
class Implied:
    """One group's implied statistics at some θ.

    `cells` are the group's free ones, the family's last, and `in_theta` their Jacobian in θ.
    `thresholds` (p, C) are the model's. A table without any takes them as observed.
    """

    sample: Sample
    table: ParameterTable
    matrices: Matrices
    units: Array  # u (p + 1,)
    origins: Array  # m (p,)
    thresholds: Array
    cells: Cells
    in_theta: Any

    @classmethod
    def by_group(
        cls, samples: tuple[Sample, ...], shared: Standardized, table: ParameterTable, theta: Array
    ) -> list["Implied"]:
        values, (op, group, row, number) = table.values(theta), table.cells
        matrices, scales, found = table.arrange(values), scales_of(table, values), []
        for g, (sample, free) in enumerate(zip(samples, table.all_free_cells)):
            units, origins = own_scale(sample, shared)
            thresholds, own = sample.by_threshold(sample.observed), (op == THRESHOLD) & (group == g)
            thresholds[row[own], number[own]] = values[own]
            units = np.append(units * scales[g], 1)
            parts = table, matrices.take(g), units, origins, thresholds
            found.append(cls(sample, *parts, *free))
        return found

    def moves(self, cells: Cells) -> ConditionalDerivatives | CellDerivatives:
        """How the structural ones among these cells move μ and Σ."""
        structural = cells.take(cells.is_structural)
        return ConditionalDerivatives.at(self.table, self.matrices, self.origins, structural)

    @cached_property
    def residuals(self) -> Array:
        """The observed minus the implied statistics."""
        return self.sample.observed - self._factors * self._unscaled

    @property
    def drift(self) -> Array:
        """How far the slopes' misfit moves each mean (p,) from the origin to the data's centre."""
        (first, second, *_), margins = self.sample.layout, self.sample.statistics.margins
        origin, misfit = np.zeros(len(margins.center)), np.zeros((len(self.origins),) * 2)
        origin[margins.covariates] = margins.origin
        misfit[first, second] = misfit[second, first] = self.sample.layout.split(self.residuals)[0]
        return misfit @ self.sample.among_all(origin, 0) / self.units[:-1]

    def jacobian(self, cells: Cells) -> Array:
        """The derivatives (statistics, cells) of the implied statistics, for any cells."""
        found = self._unscaled_jacobian(cells)
        found *= self._factors[:, None]
        found[:, cells.op == SCALE] = self._unscaled[:, None] * self._factor_jacobian(cells)
        return found

    @cached_property
    def free_jacobian(self) -> Matrix:
        """The `jacobian` for the free cells. A statistic involves few, so a large one is sparse."""
        runs = batches(len(self.cells.op), len(self._factors), DENSE_ENTRIES)
        if len(runs) == 1:
            return self.jacobian(self.cells)
        from scipy.sparse import csr_array, hstack

        return hstack([csr_array(self.jacobian(self.cells.take(some))) for some in runs], "csr")

    def gradient(self, slopes: Array) -> Array:
        """`slopes` @ `jacobian` for the free cells, without making that matrix."""
        (a, b), (op, _, row, column) = self._scaled_by, self.cells
        *of_moments, of_thresholds = self._pulled_back(slopes)
        found, weighted, size = np.zeros(len(op)), slopes * self._unscaled, len(self.units)
        found[self.cells.is_structural] = self._moves.gradient(*of_moments)
        found[op == THRESHOLD] = of_thresholds[row[op == THRESHOLD], column[op == THRESHOLD]]
        of_units = np.bincount(a, weighted * self.units[b], size)
        of_units += np.bincount(b, weighted * self.units[a], size)
        found[op == SCALE] = of_units[row[op == SCALE]]
        return found

    def bending(self, slopes: Array) -> Array:
        """The Hessian (cells, cells) of `slopes` @ the implied statistics, for the free cells."""
        cells, size = self.cells, np.count_nonzero(self.cells.is_structural)
        found, is_scale = np.zeros((len(cells.op), len(cells.op))), cells.op == SCALE
        if is_scale.any():
            is_a, is_b = (one[:, None] == cells.row[is_scale] for one in self._scaled_by)
            half = (self._factor_jacobian(cells).T * slopes) @ self._unscaled_jacobian(cells)
            half[:, is_scale] = (is_a.T * (slopes * self._unscaled)) @ is_b
            found[is_scale] = half
            found = found + found.T
        found[:size, :size] = self._moves.bending(*self._pulled_back(slopes)[:2])
        return found

    @cached_property
    def _moves(self) -> ConditionalDerivatives | CellDerivatives:
        return self.moves(self.cells)

    @cached_property
    def _scaled_by(self) -> tuple[Array, Array]:
        """The indices a and b of the two units that multiply each statistic."""
        first, second, variables, cut, _ = self.sample.layout
        a = np.concatenate([first, variables, cut])
        return a, np.append(second, np.full(len(a) - len(second), len(self.origins)))

    @cached_property
    def _factors(self) -> Array:
        a, b = self._scaled_by
        return self.units[a] * self.units[b]

    @cached_property
    def _unscaled(self) -> Array:
        (first, second, variables, cut, number), mean = self.sample.layout, self._moves.mean
        covariances, means = self._moves.covariance[first, second], mean - self.origins
        return np.concatenate(
            [covariances, means[variables], self.thresholds[cut, number] - mean[cut]]
        )

    def _unscaled_jacobian(self, cells: Cells) -> Array:
        first, second, variables, cut, number = self.sample.layout
        moves, found = self.moves(cells), np.zeros((len(self._factors), len(cells.op)))
        of_covariances, of_means, of_thresholds = self.sample.layout.split(found)
        is_structural, is_threshold = cells.is_structural, cells.op == THRESHOLD
        of_mean = moves.of_mean()
        of_covariances[:, is_structural] = moves.of_covariance(first, second)
        of_means[:, is_structural] = of_mean[variables]
        of_thresholds[:, is_structural] = -of_mean[cut]
        of_thresholds += (
            is_threshold & (cut[:, None] == cells.row) & (number[:, None] == cells.column)
        )
        return found

    def _factor_jacobian(self, cells: Cells) -> Array:
        """The derivatives (statistics, ·) of u[a] u[b] in the scale factors among these cells."""
        (a, b), scaled = (one[:, None] for one in self._scaled_by), cells.row[cells.op == SCALE]
        return (a == scaled) * self.units[b] + (b == scaled) * self.units[a]

    def _pulled_back(self, slopes: Array) -> tuple[Array, Array, Array]:
        """The gradients in Σ, μ and `thresholds`. A pair's slope is shared by its two entries."""
        (first, second, variables, *_), p = self.sample.layout, len(self.origins)
        of_covariances, of_means, _ = self.sample.layout.split(slopes * self._factors)
        half, of_thresholds = np.zeros((p, p)), self.sample.by_threshold(slopes * self._factors)
        half[first, second] = of_covariances / 2
        of_mean = np.bincount(variables, of_means, p) - of_thresholds.sum(axis=1)
        return half + half.T, of_mean, of_thresholds


def own_scale(sample: Sample, shared: Standardized) -> tuple[Array, Array]:
    """u and m (p,) without any scale factors. A slope has its covariate's unit as a divisor."""
    margins = sample.statistics.margins
    center, scale = sample.among_all(margins.intercepts, 0), sample.among_all(margins.scale, 1)
    powers = 1 - 2 * sample.among_all(margins.is_covariate, 0)
    return (shared.scale / scale) ** powers, (center - shared.center) / shared.scale
