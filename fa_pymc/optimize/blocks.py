"""Matrices over the parameters of many groups, at a cost in proportion to the groups.

A parameter is one group's own, or shared. The information joins no two groups' own parameters, so
it is block-diagonal but for a border of the shared ones. A large matrix of that form is held as a
SciPy sparse array, and any other as a NumPy array. Every function here takes either.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, members_of
from fa_pymc.spec.syntax import DEGREES_OF_FREEDOM
from fa_pymc.spec.table import ParameterTable

type Matrix = Any  # dense or sparse

SHARED = -1  # in place of a group's number
FEW_PARAMETERS = 200  # up to these, a dense matrix is quicker whatever its form
MOST_MULTIPLE = 100  # of a block's axis that an elimination may subtract, or it would lose digits
CANCELLED = 1e-12  # relative to a matrix's largest entry, what is less is rounding
SPARE_LANCZOS_VECTORS = 40  # twice ARPACK's default, since the least eigenvalues lie close together


def owners_of(table: ParameterTable) -> Array:
    """For each parameter, the group whose own it is; or SHARED."""
    cells = np.append(np.flatnonzero(table.is_free), table.summands.cell)
    parameters = np.append(table.index[table.is_free], table.summands.parameter)
    owners = table.cells.group[table.first_cells]
    is_shared = table.cells.group[cells] != owners[parameters]
    owners[parameters[is_shared | (table.cells.op[cells] == DEGREES_OF_FREEDOM)]] = SHARED
    return owners


def largest_block(owners: Array) -> int:
    """The most parameters that are inverted together: the shared ones, and one group's own."""
    n_shared, *n_own = np.bincount(owners - SHARED, minlength=2)
    return int(n_shared + max(n_own))


def as_dense(matrix: Matrix) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def submatrix(matrix: Matrix, chosen: Array) -> Matrix:
    """The submatrix of these rows and the same columns."""
    if isinstance(matrix, np.ndarray):
        return matrix[np.ix_(chosen, chosen)]
    return matrix.tocsr()[chosen][:, chosen]


def used_columns(matrix: Matrix) -> tuple[Array, Array]:
    """The numbers of the columns in which a matrix has entries, and those columns as an array."""
    if isinstance(matrix, np.ndarray):
        return np.arange(matrix.shape[1]), matrix
    matrix = matrix.tocsr()
    columns, places = np.unique(matrix.indices, return_inverse=True)
    found = np.zeros((matrix.shape[0], len(columns)))
    found[np.repeat(np.arange(len(found)), np.diff(matrix.indptr)), places] = matrix.data
    return columns, found


def assembled(parts: Sequence[tuple[Array, Array, Array]], shape: tuple[int, int]) -> Matrix:
    """The sparse sum of some blocks, each given after the numbers of its rows and its columns."""
    from scipy.sparse import coo_array

    rows = np.concatenate([np.repeat(i.astype(np.int32), len(j)) for i, j, _ in parts])
    columns = np.concatenate([np.tile(j.astype(np.int32), len(i)) for i, j, _ in parts])
    values = np.concatenate([block.ravel() for *_, block in parts])
    return coo_array((values, (rows, columns)), shape).tocsr()


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """The matrices one above the other; sparse if any of them is."""
    if all(isinstance(matrix, np.ndarray) for matrix in matrices):
        return np.vstack(matrices)
    from scipy.sparse import csr_array, vstack

    return vstack([*map(csr_array, matrices)], "csr")


def chained(first: Array, second: Matrix) -> Matrix:
    """`first @ second`, which is sparse if `second` is."""
    if isinstance(second, np.ndarray):
        return first @ second
    columns, used = used_columns(second)
    rows = np.arange(len(first))
    return assembled([(rows, columns, first @ used)], (len(first), second.shape[1]))


def sum_of_blocks(
    blocks: Iterable[Array], jacobians: Sequence[Matrix], n_groups: int | None = None
) -> Matrix:
    """Σ JᵀHJ (q, q), over blocks H (m, m) and their Jacobians J (m, q).

    By default each group has one block.
    """
    size, parts = jacobians[0].shape[1], []
    if (n_groups or len(jacobians)) == 1 or size <= FEW_PARAMETERS:
        return sum(jacobian.T @ block @ jacobian for block, jacobian in zip(blocks, jacobians))
    from scipy.sparse import csr_array

    for block, jacobian in zip(blocks, jacobians):
        columns, used = used_columns(
            csr_array(jacobian) if isinstance(jacobian, np.ndarray) else jacobian
        )
        parts.append((columns, columns, used.T @ block @ used))
    return assembled(parts, (size, size))


def tangent_basis(normals: Array) -> Array:
    """An orthonormal basis (q, ·) of the vectors at right angles to the rows of `normals`."""
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    _, sizes, vectors = np.linalg.svd(normals / np.maximum(lengths, np.finfo(float).tiny))
    return vectors[np.sum(sizes > np.sqrt(np.finfo(float).eps)) :].T


class Axes(NamedTuple):
    """`vectors` V (q, m) of length 1 that make a symmetric H diagonal: VᵀHV has the `values`.

    Those rise. They have the signs of H's eigenvalues, and V diag(1/values) Vᵀ is its inverse.
    Of a dense matrix they are the eigenvalues. A vector with a group among the `owners` (m,) moves
    only that group's own parameters.
    """

    values: Array
    vectors: Matrix
    owners: Array

    def take(self, chosen: Array) -> "Axes":
        return Axes(self.values[chosen], self.vectors[:, chosen], self.owners[chosen])

    def inverse_root(self, least: float) -> "Axes":
        """The axes whose values are over `least`, scaled so that VVᵀ inverts H along them."""
        values, vectors, owners = self.take(self.values > least)
        return Axes(np.ones(len(values)), rescaled(vectors, columns=values**-0.5), owners)


def rescaled(matrix: Matrix, rows: Array | None = None, columns: Array | None = None) -> Matrix:
    """The matrix with each row, and each column, multiplied by its own number."""
    if isinstance(matrix, np.ndarray):
        matrix = matrix if rows is None else matrix * rows[:, None]
        return matrix if columns is None else matrix * columns
    matrix = matrix.tocsr(copy=True)
    if rows is not None:
        matrix.data *= np.repeat(rows, np.diff(matrix.indptr))
    if columns is not None:
        matrix.data *= columns[matrix.indices]
    return matrix


def diagonalize(matrix: Matrix, owners: Array, held: Matrix | None = None) -> Axes:
    """The axes of a symmetric matrix, among the moves at right angles to the rows of `held`.

    Each of those rows may involve the own parameters of one group only.
    """
    is_dense = isinstance(matrix, np.ndarray)
    if held is not None and held.shape[0]:
        if is_dense:
            allowed = tangent_basis(as_dense(held))
        else:
            _, allowed, owners = _allowed_moves(held, owners)
        found = diagonalize(allowed.T @ matrix @ allowed, owners)
        return found._replace(vectors=allowed @ found.vectors)
    if is_dense:
        return Axes(*np.linalg.eigh(matrix), np.full(len(matrix), SHARED))
    return _by_elimination(matrix.tocsr(), owners)


def least_eigenpairs(
    product: Callable[[Array], Array], size: int, number: int, tolerance: float = 0.0
) -> tuple[Array, Array]:
    """By Lanczos iteration, for a symmetric matrix that is known only by its `product`.

    It is shifted by I, so that a relative tolerance means something at a zero eigenvalue.
    """
    from scipy.sparse.linalg import LinearOperator, eigsh

    shifted = LinearOperator((size, size), lambda move: product(move) + move, dtype=float)
    start = np.random.default_rng(0).standard_normal(size)
    width = min(2 * number + SPARE_LANCZOS_VECTORS, size)
    values, vectors = eigsh(shifted, number, which="SA", v0=start, ncv=width, tol=tolerance)
    return values - 1, vectors


def _allowed_moves(normals: Matrix, owners: Array) -> Axes:
    from scipy.sparse import csr_array

    normals = csr_array(normals)
    lengths = np.sqrt((normals**2).sum(axis=1)).clip(np.finfo(float).tiny)
    normals = rescaled(normals, rows=1 / lengths)
    axes = diagonalize(normals.T @ normals, owners)
    return axes.take(axes.values < CANCELLED)


def _by_elimination(matrix: Matrix, owners: Array) -> Axes:
    """The eigenvectors of each group's block, and then those of the Schur complement.

    Along the latter, the groups' own parameters follow the shared ones as far as is best. An
    eigenvector that is too flat to follow them accurately is counted among the shared ones.
    """
    size, shared = len(owners), np.flatnonzero(owners == SHARED)
    border, rounding = matrix[:, shared].toarray(), CANCELLED * np.abs(matrix.data).max(initial=0)
    following = 1.0 * (np.arange(size)[:, None] == shared)
    found, postponed = [], []
    for group, own, block in _own_blocks(matrix, owners):
        values, vectors = np.linalg.eigh(block)
        coupling = vectors.T @ border[own]
        strengths = np.linalg.norm(coupling, axis=1)
        is_kept = strengths <= np.maximum(MOST_MULTIPLE * np.abs(values), rounding)
        follows = is_kept & (strengths > rounding)
        following[own] = -vectors[:, follows] / values[follows] @ coupling[follows]
        postponed.append(np.zeros((size, np.sum(~is_kept))))
        postponed[-1][own] = vectors[:, ~is_kept]
        found.append((group, own, values[is_kept], vectors[:, is_kept]))
        progress.tick()
    rest = np.linalg.qr(np.hstack([following, *postponed]))[0]
    values, vectors = np.linalg.eigh(rest.T @ (matrix @ rest))
    found.append((SHARED, np.arange(size), values, rest @ vectors))

    groups, rows, by_group, blocks = zip(*found)
    counts, values = [*map(len, by_group)], np.concatenate(by_group)
    order = np.argsort(values, kind="stable")
    columns = np.split(np.argsort(order), np.cumsum(counts)[:-1])
    vectors = assembled([*zip(rows, columns, blocks)], (size, size))
    return Axes(values[order], vectors, np.repeat(groups, counts)[order])


def _own_blocks(matrix: Matrix, owners: Array) -> list[tuple[int, Array, Array]]:
    """Each group's number, with its own parameters and their block."""
    members, place = members_of(owners - SHARED), np.zeros(len(owners), dtype=int)
    for own in members:
        place[own] = np.arange(len(own))
    entries, width = matrix.tocoo(), max(map(len, members[1:]), default=0)
    is_own = (owners[entries.row] != SHARED) & (owners[entries.col] != SHARED)
    rows, columns = entries.row[is_own], entries.col[is_own]
    blocks = np.zeros((len(members) - 1, width, width))
    blocks[owners[rows], place[rows], place[columns]] = entries.data[is_own]
    return [(g, own, blocks[g, : len(own), : len(own)]) for g, own in enumerate(members[1:])]
