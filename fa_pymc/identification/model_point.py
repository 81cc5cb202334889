"""A model at one value of its parameters, and the moments of it that can be observed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.tolerances import NEGATIVE_BY_ROUNDING
from fa_pymc.identification.moment_point import MomentPoint
from fa_pymc.optimize.boundary import Boundary
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.optimize.stationary import free_rotations
from fa_pymc.optimize.ties import with_signs_of
from fa_pymc.rotation.orientation import procrustes
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import Scaling, standardized_values
from fa_pymc.spec.syntax import LOADING
from fa_pymc.spec.table import ParameterTable, pattern_table


class Forms(NamedTuple):
    """Which variables are observed together: `counts[i]` is the N of the form `observed[i]`."""

    observed: Array  # (forms, p), 0.0 or 1.0
    counts: Array  # (forms,)

    @classmethod
    def complete(cls, p: int, n_obs: float = 1.0) -> "Forms":
        return cls(np.ones((1, p)), np.array([float(n_obs)]))

    @classmethod
    def covering(cls, paired: Array, n_obs: float) -> "Forms":
        """Some forms that observe just the `paired` (p, p) variables together, with equal rows."""
        forms, uncovered = [], paired.copy()
        while uncovered.any():
            form = np.isin(np.arange(len(paired)), np.argwhere(uncovered)[0])
            for j in range(len(paired)):
                form[j] = paired[j, form].all()
            forms.append(form)
            uncovered[np.ix_(form, form)] = False
        return cls(np.array(forms, dtype=float), np.full(len(forms), n_obs / len(forms)))

    def rows_per_pair(self) -> Array:
        """(p, p): how many rows observe both variables."""
        return self.observed.T * self.counts @ self.observed


@dataclass(frozen=True, eq=False)
class ModelPoint(MomentPoint):
    """θ of `scaling.working`, a table in which the variables have about unit variance.

    `forms` has each group's. `is_pattern` marks one group of uncorrelated factors of variance 1,
    with loadings that are free or zero. Only there is a rotation no change of the solution.
    """

    scaling: Scaling
    theta: Array
    forms: tuple[Forms, ...]
    is_pattern: bool
    signs: Array  # ±1 (cells,): the user's choice among the factors' open signs

    @classmethod
    def of(
        cls, stated: ParameterTable, values: Array, forms: tuple[Forms, ...], is_pattern: bool
    ) -> "ModelPoint":
        """The point at these values of a table, in the user's terms and units."""
        matrices = stated.arrange(values)
        center, scale = matrices.mean()[0], np.sqrt(matrices.variances().mean(axis=0))
        scaling = Scaling.standardize(stated, center, scale)
        if not is_pattern:
            scaling = scaling.with_free_markers(standardized_values(stated, values))
        theta = scaling.theta_of(values)
        signs = np.where(scaling.stated_values(theta) * values < 0, -1.0, 1.0)
        return cls(scaling, theta, forms, is_pattern, signs)

    @classmethod
    def of_loadings(
        cls, point: Point, pattern: Array, names: Names, factors: Names, forms: Forms
    ) -> "ModelPoint":
        """A point with uncorrelated factors, whose loadings are free where `pattern` is True."""
        values = [point.loadings[pattern], point.uniquenesses, point.mean, np.ones(len(factors))]
        table = pattern_table(pattern, names, factors)
        return cls.of(table, np.concatenate(values), (forms,), is_pattern=True)

    def at(self, theta: Array) -> "ModelPoint":
        return replace(self, theta=theta)

    @property
    def table(self) -> ParameterTable:
        return self.scaling.working

    def values_at(self, theta: Array) -> Array:
        return self.scaling.stated_values(theta) * self.signs

    @cached_property
    def matrices(self) -> Matrices:
        return self.table.matrices(self.theta)

    @property
    def is_exploratory(self) -> bool:
        return self.is_pattern and bool(self.table.free_loadings.all())

    @cached_property
    def paired(self) -> list[Array]:
        """For each group, True (p, p) where some row observes both variables."""
        return [forms.rows_per_pair() > 0 for forms in self.forms]

    @cached_property
    def n_moments(self) -> int:
        """How many means, variances and covariances can be observed."""
        return sum(int(paired.sum() + 3 * paired.trace()) // 2 for paired in self.paired)

    def moments(self, theta: Array) -> Array:
        """The observable covariances and means (..., moments) at θ (..., q), group by group."""
        matrices, parts = self.table.matrices(theta), []
        covariance, mean = matrices.covariance(self.table.correlated), matrices.mean()
        for group, (first, second, seen) in enumerate(self._observable):
            parts += [covariance[..., group, first, second], mean[..., group, seen]]
        return np.concatenate(parts, axis=-1)

    def jacobian(self, theta: Array) -> Array:
        """The Jacobian (s, moments, q) at a batch of θ (s, q). See `CellDerivatives`."""
        table, matrices, parts = self.table, self.table.matrices(theta), []
        for group, (cells, of_cells) in enumerate(table.free_cells):
            moves = CellDerivatives.at(matrices.take(np.s_[:, group]), table.correlated, cells)
            first, second, seen = self._observable[group]
            by_cell = np.hstack([moves.of_covariance(first, second), moves.of_mean()[:, seen]])
            # `of_cells` may be sparse, and then multiplies only a matrix.
            stacked = by_cell.reshape(len(theta) * by_cell.shape[1], -1) @ of_cells
            parts.append(stacked.reshape(*by_cell.shape[:2], theta.shape[1]))
        return np.concatenate(parts, axis=1)

    def is_admissible(self, theta: Array) -> bool:
        """Whether no variance is negative, nor any eigenvalue of a covariance matrix."""
        boundary = self._boundary
        return bool((theta >= boundary.lower).all()) and boundary.contains(theta)

    @cached_property
    def rotations(self) -> Array:
        """An orthonormal basis (q, r) of the rotations that a pattern's zeros allow."""
        return free_rotations(self.table, self.theta, self.is_pattern).T

    def aligned(self, theta: Array) -> Array:
        """θ with this point's signs and rotation, as far as the model allows."""
        values = self._aligned_values(theta)
        nearest = self.table.nearest_theta(values)
        is_allowed = np.allclose(
            self.table.values(nearest), values, rtol=0, atol=NEGATIVE_BY_ROUNDING
        )
        return nearest if is_allowed else theta

    def distance(self, theta: Array) -> float:
        """The largest difference from this point that signs and rotations do not explain."""
        if self.rotates:
            own, other = self.matrices.take(0), self.table.matrices(theta).take(0)
            rotated = other.loadings @ procrustes(other.loadings, own.loadings)
            gaps = np.append(rotated - own.loadings, other.uniquenesses - own.uniquenesses)
        else:
            gaps = self._aligned_values(theta) - self.table.values(self.theta)
        return float(np.abs(gaps).max())

    @property
    def rotates(self) -> bool:
        return self.is_exploratory or bool(self.rotations.size)

    def _aligned_values(self, theta: Array) -> Array:
        table, values = self.table, self.table.values(theta)
        if not self.is_exploratory:
            return with_signs_of(table, table.values(self.theta), values)
        loadings = table.matrices(theta).loadings[0]
        rotated = loadings @ procrustes(loadings, self.matrices.loadings[0])
        values[table.cells.op == LOADING] = rotated.ravel()
        return values

    @cached_property
    def _boundary(self) -> Boundary:
        return Boundary.of(self.table, floor=-NEGATIVE_BY_ROUNDING)

    @cached_property
    def _observable(self) -> list[tuple[Array, ...]]:
        """Each group's pairs, as two arrays, and its observed variables."""
        return [
            (*np.nonzero(np.tril(paired)), np.flatnonzero(paired.diagonal()))
            for paired in self.paired
        ]
