"""What makes a solution proper: variances, and eigenvalues of covariances, at or above a floor."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.optimize.blocks import Matrix, sum_of_blocks
from fa_pymc.spec.syntax import COVARIANCE
from fa_pymc.spec.table import ParameterTable

TOUCHING = 1e-5  # an eigenvalue this near the floor is on it; a barrier stops it short of the floor
FLOOR_MARGIN = 1e-3  # relative: a uniqueness this near the floor lies on it, but for rounding
BOUND_MARGIN = 1e-6  # relative: a mode stays this far inside its prior's support
RETURN_SHARE = 0.05  # of the support's width: a start above it is put this far inside


@dataclass(frozen=True, eq=False)
class CovarianceBlock:
    """Factors, or residuals, of one group that covariances join to each other and to no others.

    Its matrix has `cells[i]` at `[rows[i], columns[i]]` and at the mirror image.
    """

    group: int
    variables: Array
    cells: Array
    rows: Array
    columns: Array

    def matrix(self, values: Array) -> Array:
        """The block's matrix (..., b, b), from all the table's cell values (..., cells)."""
        size = len(self.variables)
        matrix = np.zeros((*values.shape[:-1], size, size))
        matrix[..., self.rows, self.columns] = values[..., self.cells]
        matrix[..., self.columns, self.rows] = values[..., self.cells]
        return matrix

    def pullback(self, table: ParameterTable, gradient: Array) -> Array:
        """The gradient in θ (q,) of a function with this symmetric gradient in the matrix."""
        return self.by_cell(gradient) @ table.jacobian(self.cells)

    def by_cell(self, gradient: Array) -> Array:
        return self._appearances * gradient[self.rows, self.columns]

    def trace_form(self, first: Array, second: Array) -> Array:
        """tr(A ∂M B ∂M) over its cells: with both M⁻¹, the curvature of log|M|."""
        i, j = self.rows[:, None], self.columns[:, None]
        by_cell = first[i, i.T] * second[j, j.T] + first[j, j.T] * second[i, i.T]
        by_cell += first[i, j.T] * second[j, i.T] + first[j, i.T] * second[i, j.T]
        return by_cell * np.outer(self._appearances, self._appearances) / 4

    @property
    def _appearances(self) -> Array:
        return np.where(self.rows == self.columns, 1.0, 2.0)


def covariance_blocks(table: ParameterTable) -> list[CovarianceBlock]:
    """The blocks of two variables or more that have a parameter.

    No bound on a parameter keeps a dependent variance positive, so it is a block even by itself.
    """
    op, group, row, column = table.cells
    is_covariance = (op == COVARIANCE) & (table.is_nonzero | (row == column))
    blocks = []
    for g in range(len(table.groups)):
        label = np.arange(table.n_variables + table.n_factors)
        joining = np.flatnonzero(is_covariance & (group == g) & (row != column))
        for cell in joining:
            label[label == label[row[cell]]] = label[column[cell]]
        dependent = np.flatnonzero(is_covariance & (group == g) & table.is_dependent)
        for shared in np.union1d(label[row[joining]], label[row[dependent]]):
            variables = np.flatnonzero(label == shared)
            cells = np.flatnonzero(is_covariance & (group == g) & (label[row] == shared))
            if table.is_free[cells].any():
                rows, columns = np.searchsorted(variables, [row[cells], column[cells]])
                blocks.append(CovarianceBlock(g, variables, cells, rows, columns))
    return blocks


@dataclass(frozen=True, eq=False)
class Edge:
    """Where a block is singular: `null` (b, m) spans the combinations that have no variance."""

    block: CovarianceBlock
    null: Array

    @property
    def variables(self) -> Array:
        """The variables that those combinations involve."""
        shares = np.linalg.norm(self.null, axis=1)
        return self.block.variables[shares > 0.05 * shares.max()]


@dataclass(frozen=True, eq=False)
class Boundary:
    """The edge of the proper solutions of a table."""

    table: ParameterTable
    floor: float
    lower: Array  # (q,): the bound that the floor puts on each parameter that is a variance
    blocks: list[CovarianceBlock]
    upper: Array  # (q,): only a prior or a family sets one

    @classmethod
    def of(
        cls,
        table: ParameterTable,
        floor: float,
        support: tuple[Array, Array] | None = None,
        family_bounds: tuple[float, float] = (-np.inf, np.inf),
    ) -> "Boundary":
        """The boundary that also keeps the parameters inside any `support` (q,) of their priors."""
        cells = np.flatnonzero(table.cells.is_variance & table.is_free & ~table.is_dependent)
        lower, upper = np.full(table.n_parameters, -np.inf), np.full(table.n_parameters, np.inf)
        bounds = (floor - table.offset[cells]) / table.coefficient[cells]
        np.maximum.at(lower, table.index[cells], bounds)
        if support is not None:
            # A bound of 0 gets its margin from the floor, or else from the standardised scale.
            at_zero = np.where(np.isfinite(lower), 0, BOUND_MARGIN)
            least = _moved(support[0], BOUND_MARGIN) + at_zero * (support[0] == 0)
            upper = _moved(support[1], -BOUND_MARGIN) - at_zero * (support[1] == 0)
            if np.any(lower >= upper):
                raise ValueError(f"The prior allows no uniqueness above min_uniqueness, {floor:g}.")
            lower = np.maximum(least, lower)
        of_family = slice(table.structure.n_parameters, None)
        lower[of_family], upper[of_family] = family_bounds
        return cls(table, floor, lower, covariance_blocks(table), upper)

    def clip(self, theta: Array) -> Array:
        return theta.clip(self.lower, self.upper)

    def brought_inside(self, theta: Array) -> Array:
        """θ with each value put within its bounds; well within, where a prior may be steep."""
        widths = self.upper - self.lower
        step = RETURN_SHARE * np.where(np.isinf(widths), 1, widths)
        has_wall = self.table.has_term_prior[self.table.first_cells]  # at a lower bound too
        raised = np.where(theta < self.lower, self.lower + has_wall * step.clip(0, 1), theta)
        return np.where(theta > self.upper, self.upper - step, raised)

    def slack(self, theta: Array) -> list[Array]:
        """Each block less the floor, which must be positive definite."""
        values = self.table.values(theta) if self.blocks else theta
        return [b.matrix(values) - self.floor * np.eye(len(b.variables)) for b in self.blocks]

    def contains(self, theta: Array) -> bool:
        return all(np.linalg.eigvalsh(matrix)[0] > 0 for matrix in self.slack(theta))

    def barrier(self, theta: Array) -> tuple[float, Array]:
        """The sum of log|slack| over the blocks, which is −∞ at the edge; and its gradient.

        It is averaged over the groups, or it would outweigh each one's share of the rows.
        """
        n_groups = len(self.table.groups)
        value, by_cell = 0.0, np.zeros(len(self.table.index))
        for block, matrix in zip(self.blocks, self.slack(theta)):
            value += np.linalg.slogdet(matrix)[1]
            by_cell[block.cells] = block.by_cell(np.linalg.inv(matrix))
        return value / n_groups, self.table.sum_by_parameter(by_cell) / n_groups

    def barrier_curvature(self, theta: Array) -> Matrix:
        inverses = [np.linalg.inv(matrix) for matrix in self.slack(theta)]
        forms = {b: b.trace_form(m, m) for b, m in zip(self.blocks, inverses)}
        return self._in_theta(forms) / len(self.table.groups)

    def _in_theta(self, forms: dict[CovarianceBlock, Array]) -> Matrix:
        """The sum (q, q) of some matrices over blocks' cells; 0 if there are none."""
        jacobians = [self._jacobians[block] for block in forms]
        return sum_of_blocks(forms.values(), jacobians, len(self.table.groups)) if forms else 0

    @cached_property
    def _jacobians(self) -> dict[CovarianceBlock, Matrix]:
        return {block: self.table.jacobian(block.cells) for block in self.blocks}

    def on_floor(self, theta: Array) -> Array:
        """True (q,) for the variances that lie on the floor, and whatever is on a lower bound."""
        has_term_prior = self.table.has_term_prior[self.table.first_cells]
        return theta <= _moved(self.lower, np.where(has_term_prior, BOUND_MARGIN, FLOOR_MARGIN))

    def on_bound(self, theta: Array) -> Array:
        return self.on_floor(theta) | self._on_upper_bound(theta)

    def _on_upper_bound(self, theta: Array) -> Array:
        return theta >= _moved(self.upper, -BOUND_MARGIN)

    def edges(self, theta: Array) -> list[Edge]:
        found = []
        for block, matrix in zip(self.blocks, self.slack(theta)):
            values, vectors = np.linalg.eigh(matrix)
            if values[0] < TOUCHING:
                found.append(Edge(block, vectors[:, values < TOUCHING]))
        return found

    def normals(self, theta: Array) -> Array:
        """The gradients (m, q) of whatever the boundary holds in place at θ."""
        held = np.flatnonzero(self.on_bound(theta))
        normals = list(1.0 * (held[:, None] == np.arange(len(theta))))
        for edge in self.edges(theta):
            normals += [edge.block.pullback(self.table, pair) for pair in _pairs(edge.null)]
        return np.reshape(normals, (len(normals), len(theta)))

    def multipliers(self, theta: Array, gradient: Array, units: Array) -> list[tuple[Edge, Array]]:
        """Each edge's Lagrange multiplier (b, b): the matrix that best cancels `gradient`.

        The constraints are inequalities, so each multiplier is positive semi-definite.
        """
        edges = self.edges(theta)
        if not edges:
            return []
        pairs = [(edge, pair) for edge in edges for pair in _pairs(edge.null)]
        normals = np.array([edge.block.pullback(self.table, pair) for edge, pair in pairs])
        weights = np.where(self.on_bound(theta), 0, units)
        sizes = np.linalg.lstsq((normals * weights).T, -gradient * weights)[0]
        found = []
        for edge in edges:
            total = sum(size * pair for size, (own, pair) in zip(sizes, pairs) if own is edge)
            values, vectors = np.linalg.eigh(total)
            found.append((edge, vectors * values.clip(0) @ vectors.T))
        return found

    def edge_curvature(self, theta: Array, gradient: Array, units: Array) -> Matrix:
        """What the bend of the edges adds to the curvature (q, q) of a function held on them.

        It is 2 tr(P ∂M M⁺ ∂M), for the multiplier P and the pseudo-inverse M⁺ of each block.
        """
        forms, values = {}, self.table.values(theta)
        for edge, multiplier in self.multipliers(theta, gradient, units):
            projection = edge.null @ edge.null.T
            inverse = np.linalg.inv(edge.block.matrix(values) + projection) - projection
            forms[edge.block] = 2 * edge.block.trace_form(multiplier, inverse)
        return self._in_theta(forms)

    def projected_gradient(self, theta: Array, gradient: Array, units: Array) -> Array:
        """An uphill `gradient`, without the part that the active constraints cancel."""
        for edge, multiplier in self.multipliers(theta, gradient, units):
            gradient = gradient + edge.block.pullback(self.table, multiplier)
        is_held = np.where(gradient < 0, self.on_floor(theta), self._on_upper_bound(theta))
        return np.where(is_held, 0, gradient)


def _moved(bounds: Array, share: Array | float) -> Array:
    """The bounds, raised by this share of their size."""
    return bounds * (1 + share * np.sign(bounds))


def _pairs(vectors: Array) -> list[Array]:
    """A basis of the symmetric matrices whose columns lie in the span of `vectors`."""
    pairs = combinations_with_replacement(vectors.T, 2)
    return [(np.outer(u, v) + np.outer(v, u)) / 2 for u, v in pairs]
