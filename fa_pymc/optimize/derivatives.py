"""How μ and Σ move with each cell of the matrices, and the information that follows.

Every cell c moves them in the same simple way:

    ∂Σ/∂c = w (a bᵀ + b aᵀ),    ∂μ/∂c = m a.

Here a is the total effect on x of the cell's row variable. For a covariance, b is that of its
column variable, w is 1 (½ for a variance) and m is 0. For a loading on factor f, b is Cov(x, f), w
is 1 and m is the mean of f. For an intercept, w is 0 and m is 1. Every a and b is a column of the
one matrix [I, ΛT, ΛΦ], so each second derivative is a product of entries of small matrices.

A modification index may also ask of a path from an observed variable, which no table has. Its b is
that variable's column of Σ, so Σ then joins the matrix. Such a cell has no `bending`.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.optimize.blocks import Axes, Matrix, chained, diagonalize, owners_of, sum_of_blocks
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import Cells, ParameterTable

CACHED_VALUES = 2**16  # products of gathered entries are fastest while they fit in the cache
# Matrix products over a grid of cells take as long as gathering this many entries: for each pair
# of the grid's cells, and once.
GRID_COST, GRID_OVERHEAD = 4, 50_000
MANY_VARIABLES = 20  # from here on, a product with I costs more than copying a matrix
LARGEST_GRID = 2**24  # pairs of cells, unless the result itself is larger


@dataclass(frozen=True, eq=False)
class CellDerivatives:
    """For some cells of one group: a and b as columns of `basis`, with w and m.

    The matrices may be a batch, if only `of_mean` and `of_covariance` are wanted.
    """

    cells: Cells
    effects: Array  # T
    factor_covariance: Array  # Φ
    mean: Array
    covariance: Array
    basis: Array  # (p, p + 2k), or with Σ (p, 2p + 2k)
    a: Array
    b: Array
    w: Array
    m: Array

    @classmethod
    def at(cls, matrices: Matrices, correlated: Array, cells: Cells) -> "CellDerivatives":
        loadings, effects = matrices.loadings, matrices.total_effects()
        factor_covariance, (p, k) = matrices.factor_covariance(), loadings.shape[-2:]
        is_loading, is_intercept = cells.op == LOADING, cells.op == INTERCEPT
        mean, covariance = matrices.mean(), matrices.covariance(correlated)
        means = np.concatenate([mean, matrices.factor_mean()], axis=-1)
        identity = np.broadcast_to(np.eye(p), covariance.shape)
        basis = [identity, loadings @ effects, loadings @ factor_covariance]
        if (is_from_column := is_loading & (cells.column < p)).any():
            basis.append(covariance)
        return cls(
            cells=cells,
            effects=effects,
            factor_covariance=factor_covariance,
            mean=mean,
            covariance=covariance,
            basis=np.concatenate(basis, axis=-1),
            a=cells.row,
            b=cells.column + k * is_loading + (p + k) * is_from_column,
            w=np.where(is_intercept, 0.0, np.where(cells.is_variance, 0.5, 1.0)),
            m=np.where(is_loading, means[..., cells.column], is_intercept),
        )

    def take(self, chosen: Array) -> "CellDerivatives":
        a, b, w, m = (part[chosen] for part in (self.a, self.b, self.w, self.m))
        return replace(self, cells=self.cells.take(chosen), a=a, b=b, w=w, m=m)

    def of_mean(self) -> Array:
        """∂μ/∂c (p, cells)."""
        return self.basis[..., self.a] * self.m[..., None, :]

    def of_covariance(self, first: Array, second: Array) -> Array:
        """∂Σ/∂c (entries, cells), for the entries Σ[first, second]."""
        a, b = self.basis[..., self.a], self.basis[..., self.b] * self.w
        return a[..., first, :] * b[..., second, :] + b[..., first, :] * a[..., second, :]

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
        in_basis = self.basis.T[a] @ (of_covariance @ self.basis)
        half = np.zeros((len(self.a), len(self.a)))
        # Two loadings meet in this term once, and it is added to its transpose below.
        by_column = np.hstack([effects, covariances / 2])
        column = cells.column + effects.shape[1] * (cells.op != COVARIANCE)
        half[loading] = 2 * self.w * by_column.take(column, 1) * in_basis.take(self.a, 1)
        of_factor = np.flatnonzero(cells.row >= p)
        terms = 2 * self.w[of_factor] * in_basis[:, self.b[of_factor]]
        terms += np.outer((of_mean @ self.basis)[a], self.m[of_factor])
        half[loading[:, None], of_factor] += effects[:, cells.row[of_factor]] * terms
        return half + half.T

    def between(self, matrices: Array, vectors: Array) -> Array:
        """Σ_g A_g ∂Σ/∂c v_g (p, cells), for symmetric A (g, p, p) and v (g, p)."""
        if len(vectors) == 1:  # which needs no array of p³ entries
            a, b = self.basis[:, self.a], self.basis[:, self.b]
            return self.w * (matrices[0] @ (a * (vectors @ b) + b * (vectors @ a)))
        products = self.basis.T @ np.tensordot(matrices, vectors @ self.basis, (0, 0))
        return self.w * (products[:, self.a, self.b] + products[:, self.b, self.a])

    def trace_form(self, first: Array, second: Array) -> Array:
        """½ Σ_g tr(A_g ∂Σ/∂c B_g ∂Σ/∂d) (cells, cells), for symmetric A and B (g, p, p).

        Each term is a product of an entry of A and one of B, in the basis. A few are gathered one
        by one. Many are summed by matrix products, for a whole grid of cells at once.
        """
        first, second = self.in_basis(first), self.in_basis(second)
        n_entries = len(self.a) ** 2
        if self._is_grid_quicker(len(first)):
            form = self._traces_on_grid(first, second)
        else:
            step = max(CACHED_VALUES // max(n_entries, 1), 1)
            form = self._gathered_traces(first[:step], second[:step])
            for at in range(step, len(first), step):
                form += self._gathered_traces(first[at : at + step], second[at : at + step])
        form *= np.outer(self.w, self.w / 2)
        return form

    def traces_with(
        self, others: "CellDerivatives", first: Array, second: Array
    ) -> tuple[Array, Array]:
        """`trace_form` of each cell with itself and with `others`, if B is a multiple of A."""
        first, second, a, b = self.in_basis(first), self.in_basis(second), self.a, self.b
        alone = np.sum(first[:, a, a] * second[:, b, b] + first[:, a, b] * second[:, a, b], axis=0)
        found = np.empty((len(a), len(others.a)))
        # These have an axis of patterns between the basis and the other cells.
        at_a = first.take(others.a, 2).swapaxes(0, 1) * others.w
        at_b = second.take(others.b, 2).swapaxes(0, 1)
        for row in np.unique(a):
            cells = np.flatnonzero(a == row)
            found[cells] = np.einsum("gc,dgc->dc", at_a[row], at_b[b[cells]])
            found[cells] += np.einsum("gc,dgc->dc", at_b[row], at_a[b[cells]])
        found *= self.w[:, None]
        return self.w**2 * alone, found

    def in_basis(self, matrices: Array) -> Array:
        """basisᵀ A basis, for symmetric A (g, p, p). Its first p columns, I, cost nothing."""
        p, size = self.basis.shape
        if p < MANY_VARIABLES:
            return self.basis.T @ matrices @ self.basis
        rest, result = self.basis[:, p:], np.empty((len(matrices), size, size))
        images = matrices @ rest
        result[:, :p, :p], result[:, :p, p:] = matrices, images
        result[:, p:, :p], result[:, p:, p:] = images.mT, rest.T @ images
        return result

    def _gathered_traces(self, first: Array, second: Array) -> Array:
        def summed(one: Array, columns: Array, other: Array, other_columns: Array) -> Array:
            return np.einsum("gcd,gcd->cd", one.take(columns, 2), other.take(other_columns, 2))

        a, b = self.a, self.b
        first_a, first_b, second_a, second_b = first[:, a], first[:, b], second[:, a], second[:, b]
        crossed = summed(first_a, b, second_b, a)
        traces = summed(first_a, a, second_b, b) + summed(first_b, b, second_a, a)
        return traces + crossed + crossed.T

    @property
    def _is_in_grid(self) -> Array:
        return (self.w != 0) & (self.a != self.b)

    def _is_grid_quicker(self, n_patterns: int) -> bool:
        n_entries = len(self.a) ** 2
        if n_patterns * n_entries < GRID_OVERHEAD:
            return False
        size = len(np.unique(self.a[self._is_in_grid])) * len(np.unique(self.b[self._is_in_grid]))
        is_affordable = size**2 <= max(n_entries, LARGEST_GRID)
        return is_affordable and n_patterns * n_entries > GRID_COST * size**2 + GRID_OVERHEAD

    def _traces_on_grid(self, first: Array, second: Array) -> Array:
        """The grid pairs every a that occurs with every b. The variances, where a is b, follow it.

        The subscripts are g for patterns, i and j for a's, k and l for b's, and v for variances.
        """
        is_in_grid = self._is_in_grid
        a, b = np.unique(self.a[is_in_grid]), np.unique(self.b[is_in_grid])
        size = len(a) * len(b)

        def part(matrices: Array, rows: Array, columns: Array) -> Array:
            entries = rows[:, None] * matrices.shape[-1] + columns
            return matrices.reshape(len(matrices), -1).take(entries, axis=1)

        summed = partial(np.einsum, optimize=True)
        among = np.zeros((len(a), len(b), len(a), len(b)))
        with_variances = np.zeros((len(a), len(b), first.shape[-1]))
        for one, other in [(first, second), (second, first)]:
            among += summed("gij,gkl->ikjl", part(one, a, a), part(other, b, b))
            among += summed("gil,gkj->ikjl", part(one, a, b), part(other, b, a))
            with_variances += 2 * (other.take(b, 2).transpose(1, 2, 0) @ one.swapaxes(0, 1)).T[a]
        mixed = with_variances.reshape(size, first.shape[-1])
        of_variances = 4 * np.einsum("guv,guv->uv", first, second)
        traces = np.block([[among.reshape(size, size), mixed], [mixed.T, of_variances]])
        in_grid = np.searchsorted(a, self.a) * len(b) + np.searchsorted(b, self.b)
        position = np.where(is_in_grid, in_grid, size + self.a)
        return traces[np.ix_(position, position)]


def derivatives_by_group(table: ParameterTable, theta: Array) -> list[tuple[CellDerivatives, Any]]:
    """For each group, how its free cells move μ and Σ, and their Jacobian in θ (cells, q)."""
    matrices = table.matrices(theta)
    return [
        (CellDerivatives.at(matrices.take(group), table.correlated, cells), jacobian)
        for group, (cells, jacobian) in enumerate(table.free_cells)
    ]


def mean_design(
    table: ParameterTable, theta: Array, parameters: Array
) -> tuple[list[Matrix], Axes]:
    """X: how these parameters move each group's μ (p, ·) by its intercepts. And the axes of XᵀX."""
    matrices, p, designs = table.matrices(theta), table.n_variables, []
    for effects, (cells, jacobian) in zip(
        matrices.loadings @ matrices.total_effects(), table.free_cells
    ):
        own = np.flatnonzero(cells.op == INTERCEPT)
        by_cell = np.hstack([np.eye(p), effects])[:, cells.row[own]]
        designs.append(chained(by_cell, jacobian[own][:, parameters]))
    products = sum_of_blocks([np.eye(p)] * len(designs), designs)
    return designs, diagonalize(products, owners_of(table)[parameters])
