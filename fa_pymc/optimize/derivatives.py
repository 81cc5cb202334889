"""How μ and Σ move with each cell of the matrices, and the information that follows.

Every cell c moves them in the same simple way:

    ∂Σ/∂c = w (a bᵀ + b aᵀ),    ∂μ/∂c = m a.

Here a is the total effect on x of the cell's row variable. For a covariance, b is that of its
column variable, w is 1 (½ for a variance) and m is 0. For a loading on factor f, b is Cov(x, f), w
is 1 and m is the mean of f. For an intercept, w is 0 and m is 1. Every a and b is a column of the
one matrix [I, ΛT, ΛΦ], so each second derivative is a product of entries of small matrices.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import Cells, ParameterTable


@dataclass(frozen=True, eq=False)
class CellDerivatives:
    """For some cells of one group: a and b as columns of `basis`, with w and m."""

    cells: Cells
    effects: Array  # T
    factor_covariance: Array  # Φ
    mean: Array
    covariance: Array
    basis: Array  # (p, p + 2k)
    a: Array
    b: Array
    w: Array
    m: Array

    @classmethod
    def at(cls, matrices: Matrices, correlated: Array, cells: Cells) -> "CellDerivatives":
        loadings, effects = matrices.loadings, matrices.total_effects()
        factor_covariance, (p, k) = matrices.factor_covariance(), loadings.shape
        is_loading, is_intercept = cells.op == LOADING, cells.op == INTERCEPT
        means = np.concatenate([np.zeros(p), matrices.factor_mean()])
        return cls(
            cells=cells,
            effects=effects,
            factor_covariance=factor_covariance,
            mean=matrices.mean(),
            covariance=matrices.covariance(correlated),
            basis=np.hstack([np.eye(p), loadings @ effects, loadings @ factor_covariance]),
            a=cells.row,
            b=np.where(is_loading, cells.column + k, cells.column),
            w=np.where(is_intercept, 0.0, np.where(cells.is_variance, 0.5, 1.0)),
            m=np.where(is_loading, means[cells.column], is_intercept),
        )

    def of_mean(self) -> Array:
        """∂μ/∂c (p, cells)."""
        return self.basis[:, self.a] * self.m

    def of_covariance(self, first: Array, second: Array) -> Array:
        """∂Σ/∂c (entries, cells), for the entries Σ[first, second]."""
        a, b = self.basis[:, self.a], self.basis[:, self.b]
        return self.w * (a[first] * b[second] + b[first] * a[second])

    def gradient(self, of_covariance: Array, of_mean: Array) -> Array:
        """The gradient (cells,) of a function whose gradients in Σ and μ are these."""
        in_basis = self.basis.T @ of_covariance @ self.basis
        return 2 * self.w * in_basis[self.a, self.b] + self.m * (of_mean @ self.basis)[self.a]

    def bending(self, of_covariance: Array, of_mean: Array) -> Array:
        """The part of that function's Hessian (cells, cells) that comes from ∂²Σ and ∂²μ.

        Both are linear in covariances and intercepts, so each term involves a loading. It acts
        on the other cell through T, if that cell's variable is a factor at or above its own.
        """
        cells, p = self.cells, len(self.basis)
        loading = np.flatnonzero(cells.op == LOADING)
        a, factor = self.a[loading], cells.column[loading] - p
        observed = np.zeros((len(self.effects), p))
        effects = np.hstack([observed, self.effects])[factor]
        covariances = np.hstack([observed, self.factor_covariance])[factor]
        through_row = effects[:, cells.row]
        # Two loadings meet in this term once, and it is added to its transpose below.
        through_column = np.where(
            cells.op == COVARIANCE, effects[:, cells.column], covariances[:, cells.column] / 2
        )
        in_basis = (self.basis.T @ of_covariance @ self.basis)[a]
        terms = through_row * in_basis[:, self.b] + through_column * in_basis[:, self.a]
        half = np.zeros((len(self.a), len(self.a)))
        half[loading] = 2 * self.w * terms
        half[loading] += (of_mean @ self.basis)[a, None] * through_row * self.m
        return half + half.T

    def trace_form(self, first: Array, second: Array) -> Array:
        """½ Σ_g tr(A_g ∂Σ/∂c B_g ∂Σ/∂d) (cells, cells), for symmetric A and B (g, p, p)."""
        first, second = (self.basis.T @ part @ self.basis for part in (first, second))
        first_a, first_b = first[:, self.a], first[:, self.b]
        second_a, second_b = second[:, self.a], second[:, self.b]
        crossed = (first_a[..., self.b] * second_b[..., self.a]).sum(axis=0)
        straight = first_a[..., self.a] * second_b[..., self.b]
        straight += first_b[..., self.b] * second_a[..., self.a]
        return np.outer(self.w, self.w / 2) * (straight.sum(axis=0) + crossed + crossed.T)


def derivatives_by_group(table: ParameterTable, theta: Array) -> list[tuple[CellDerivatives, Any]]:
    """For each group, how its free cells move μ and Σ, and their Jacobian in θ (cells, q)."""
    matrices = table.matrices(theta)
    return [
        (CellDerivatives.at(matrices.take(group), table.correlated, cells), jacobian)
        for group, (cells, jacobian) in enumerate(table.free_cells)
    ]
