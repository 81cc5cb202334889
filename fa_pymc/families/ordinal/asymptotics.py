"""The sampling distributions of least squares: of its score, its test of fit and its score tests.

The weights W are only the diagonal of the right ones. With Γ the statistics' covariance, the score
has the covariance n²ΔᵀWΓWΔ. Under the model, nF is a weighted sum of χ²₁ variables, whose weights
are the eigenvalues of nUΓ, where U = W − WΔ(ΔᵀWΔ)⁻¹ΔᵀW. Each group has its own block of W and Γ,
and its own rows of Δ. Statistics are *whitened* when they are multiplied by √(nW).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import nan, sqrt
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.families.ordinal.implied import Implied
from fa_pymc.families.ordinal.least_squares import LeastSquares, is_held
from fa_pymc.inference.indices import Correction
from fa_pymc.inference.modification import REDUNDANT
from fa_pymc.inference.sampling_error import FLAT_EXPECTED, tangent_basis
from fa_pymc.spec.table import Cells, ParameterTable


class Mixture(NamedTuple):
    """A weighted sum of χ²₁ variables, by the sums of its weights and of their squares."""

    total: float
    squares: float

    @classmethod
    def of(cls, covariance: Array) -> "Mixture":
        """The weights are the eigenvalues of this matrix."""
        return cls(float(np.trace(covariance)), float(np.vdot(covariance, covariance)))

    @classmethod
    def of_roots(cls, roots: Sequence[Array]) -> "Mixture":
        """The same for a matrix that has a block RᵀR for each root R."""
        parts = [cls.of(R @ R.T if len(R) <= R.shape[1] else R.T @ R) for R in roots]
        return cls(*np.sum(parts, axis=0).tolist())

    def scaling_factor(self, df: int) -> float:
        return sqrt(self.squares / df) if df > 0 and self.squares > 0 else nan

    def correction(self, df: int) -> Correction:
        """The scale and shift to the mean and variance of χ² (Asparouhov and Muthén, 2010)."""
        factor = self.scaling_factor(df)
        return Correction(factor, shift=df - self.total / factor)


@dataclass(frozen=True, eq=False)
class Linearized:
    """A model about its estimate θ. Each list has an entry for each group."""

    objective: LeastSquares
    table: ParameterTable
    theta: Array

    def row_sums(self) -> tuple[Array, list[Mixture]]:
        """The score's covariance, and the mixtures of the model's test and the baseline's."""
        sizes = self.objective.sizes / [one.statistics.n_obs for one in self.objective.samples]
        scores = [size * moves for size, moves in zip(sizes, self._whitened)]
        whole, fitted = Mixture.of_roots(self._roots), self._along(self.basis)
        explained = Mixture.of(self._covariance(fitted))
        crossed = sum(np.sum((R.T @ (R @ F)) ** 2) for R, F in self._with_roots(fitted))
        model = Mixture(
            whole.total - explained.total, whole.squares - 2 * crossed + explained.squares
        )
        are_pairs = [sample.is_pair for sample in self.objective.samples]
        baseline = Mixture.of_roots([R[:, own] for R, own in self._with_roots(are_pairs)])
        return self._covariance(scores), [model, baseline]

    def difference_from(self, narrow: "Linearized") -> Mixture:
        """The distribution of the rise in nF, along the moves that only this model can make.

        The two models' moves are taken at different points, so those of the narrow one are not
        quite among these. As in lavaan, the nearest by unweighted least squares stand for them.
        """
        own, others = [], []
        for group, (moves, of_narrow) in enumerate(zip(self._jacobians, narrow._jacobians)):
            sample, other = self.objective.samples[group], narrow.objective.samples[group]
            order, is_real = sample.places_in(other), sample.weights > 0
            own.append(moves[is_real] @ self.basis)
            others.append(of_narrow[order[is_real]] @ narrow.basis)
        nearest = np.linalg.solve(_product(own, own), _product(own, others))
        return Mixture.of(self._covariance(self._along(self.basis @ tangent_basis(nearest.T))))

    def score_tests(self, cells: Cells) -> tuple[Array, Array]:
        """The expected fall in nF on freeing each cell, and its change; NaN if it adds nothing."""
        scores, left = np.zeros((2, len(cells.op)))
        slopes = _product(self._residuals, self._whitened)
        for group, one in enumerate(self._implied):
            here, held = np.flatnonzero(cells.group == group), self._are_held[group]
            for some in batches(len(here), len(held)) if len(here) else ():
                moves = one.jacobian(cells.take(here[some]))
                added = moves * self._weights[group][:, None]
                shared, own = self._whitened[group].T @ added, np.sum(added**2, axis=0)
                steps = self._adjusted(self._restoring[group] @ moves[held], shared)
                unexplained = own + np.sum(steps * (2 * shared + self._information @ steps), axis=0)
                size = own + self.objective.sizes[group] * np.sum(moves[held] ** 2, axis=0)
                scores[here[some]] = self._residuals[group] @ added + slopes @ steps
                left[here[some]] = np.where(unexplained > REDUNDANT * size, unexplained, np.nan)
        return scores**2 / left, scores / left

    def joint_score_tests(self, hypotheses: list[Array]) -> list[tuple[float, float, int]]:
        """As `inference.modification.joint_score_tests`. Only the robust statistic is a χ²."""
        cells, tests = self.table.cells, []
        are_own = [cells.group == group for group in range(len(self._implied))]
        of_cells = [one.jacobian(cells.take(own)) for one, own in zip(self._implied, are_own)]
        for hypothesis in hypotheses:
            hypothesis = np.pad(hypothesis, [(0, len(cells.op) - len(hypothesis)), (0, 0)])
            hypothesis = hypothesis / np.linalg.norm(hypothesis, axis=0)
            moves = [of @ hypothesis[own] for of, own in zip(of_cells, are_own)]
            added = [one * weights[:, None] for one, weights in zip(moves, self._weights)]
            broken = np.vstack([one[held] for one, held in zip(moves, self._are_held)])
            steps = self._adjusted(
                np.hstack(self._restoring) @ broken, _product(self._whitened, added)
            )
            left = [one + taken for one, taken in zip(added, self._along(steps))]
            sizes, vectors = np.linalg.eigh(_product(left, left))
            is_new = sizes > REDUNDANT * self.objective.data.n_obs
            left = [one @ vectors[:, is_new] / np.sqrt(sizes[is_new]) for one in left]
            gain = _product(self._residuals, left)
            robust = gain @ np.linalg.pinv(self._covariance(left)) @ gain
            tests.append((float(gain @ gain), float(robust), int(is_new.sum())))
        return tests

    @cached_property
    def basis(self) -> Array:
        """Moves (q, ·) of θ that keep the constraints, with orthonormal whitened effects."""
        allowed = tangent_basis(self._normals)
        values, vectors = np.linalg.eigh(allowed.T @ self._information @ allowed)
        is_known = values > FLAT_EXPECTED * self.objective.data.n_obs
        return allowed @ vectors[:, is_known] / np.sqrt(values[is_known])

    def _along(self, steps: Array) -> list[Array]:
        """The whitened effects of these moves (q, ·) of θ."""
        return [moves @ steps for moves in self._whitened]

    def _adjusted(self, restoring: Array, shared: Array) -> Array:
        """The moves of θ that best undo some new moves, whose products with Δ are `shared`.

        The `restoring` ones undo what those do to the constraints.
        """
        return restoring - self.basis @ (self.basis.T @ (shared + self._information @ restoring))

    def _covariance(self, directions: Sequence[Array]) -> Array:
        """Of the whitened statistics' products with these directions (statistics, ·)."""
        parts = [root @ own for root, own in self._with_roots(directions)]
        return _product(parts, parts)

    def _with_roots(self, by_statistic: Sequence[Array]) -> list[tuple[Array, Array]]:
        """Each independent block of statistics' root, with its rows of the groups' arrays."""
        if len(self._roots) < len(by_statistic):
            by_statistic = [np.concatenate(by_statistic)]
        return list(zip(self._roots, by_statistic))

    @cached_property
    def _roots(self) -> list[Array]:
        """A root of the covariance of each independent block of the whitened statistics.

        Groups may share clusters, and so are then one block, whose root has a row for each cluster.
        """
        roots, has_clusters = [], False
        for sample, weights in zip(self.objective.samples, self._weights):
            if (influence := sample.statistics.influence) is None:
                raise ValueError(
                    "This needs the rows, which a saved fit does not keep. Fit them again."
                )
            roots.append(influence.root * weights)
            has_clusters = influence.clusters is not None
        if not has_clusters:
            return roots
        n_clusters = max(map(len, roots))
        return [np.hstack([np.pad(R, [(0, n_clusters - len(R)), (0, 0)]) for R in roots])]

    @cached_property
    def _implied(self) -> list[Implied]:
        return self.objective.implied(self.table, self.theta)

    @cached_property
    def _weights(self) -> list[Array]:
        return [np.sqrt(one.statistics.n_obs * one.weights) for one in self.objective.samples]

    @cached_property
    def _residuals(self) -> list[Array]:
        return [one.residuals * weights for one, weights in zip(self._implied, self._weights)]

    @cached_property
    def _jacobians(self) -> list[Array]:
        return [one.jacobian(one.cells) @ one.in_theta for one in self._implied]

    @cached_property
    def _whitened(self) -> list[Array]:
        return [moves * weights[:, None] for moves, weights in zip(self._jacobians, self._weights)]

    @cached_property
    def _information(self) -> Array:
        return _product(self._whitened, self._whitened)

    @cached_property
    def _are_held(self) -> list[Array]:
        return [is_held(sample, self.table) for sample in self.objective.samples]

    @cached_property
    def _normals(self) -> Array:
        return np.vstack([moves[held] for moves, held in zip(self._jacobians, self._are_held)])

    @cached_property
    def _restoring(self) -> list[Array]:
        """The moves (q, constraints) of θ that undo a unit change in each constraint."""
        ends = np.cumsum([held.sum() for held in self._are_held])
        return np.split(-np.linalg.pinv(self._normals), ends[:-1], axis=1)


def _product(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """AᵀB, for matrices that are given as blocks of rows."""
    return np.asarray(sum(a.T @ b for a, b in zip(first, second)))
