"""The directions in which Σ does not move, or moves too little for the data to tell.

Nothing here forms the Jacobian of Σ. Once the loadings have absorbed what they can of a change in
ψ, what is left has a p × p information matrix, whose null space is the structural directions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from fa_pymc.core.gaussian.curvature import information, natural_units
from fa_pymc.core.rotation.freedom import rotation_directions
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.spec.point import Point

NULL = 1e-10  # information, as a share of a pinned-down uniqueness's, that counts as none
EMPTY_FACTOR = 1e-7  # ΛᵀΨ⁻¹Λ below this in some direction makes Λ rank-deficient
LEVEL = 0.001  # of the tests for weak directions and for a factor's support
FEW_ROWS = 4  # information worth fewer rows than this is weak, whatever its source
MOVED = 0.2  # a weak direction names the variables that move by this share of the most


class Move(NamedTuple):
    """A direction on the standardised scale. `information` is 1 for a pinned-down uniqueness."""

    kind: str
    loadings: Array
    uniquenesses: Array
    variables: Array
    information: float = 0.0


@dataclass(frozen=True, eq=False)
class Directions:
    moves: tuple[Move, ...]
    n_singular: int
    rank: int
    spectrum: Array  # (p,), rising: the information about ψ with Λ profiled out
    kinds: Array  # (p,): what each of those eigenvalues is


class _Reduction(NamedTuple):
    matrix: Array  # (p, p): information about ψ in units of 1 / diag Σ⁻¹
    follow: Callable[[Array], Array]  # the change in Λ that best offsets a change in ψ
    wobble: Array  # (k, k): n times the sampling covariance of Λ outside its own span
    idle: Array  # (pk, m): moves of Λ alone that leave Σ as it is, rotations excepted


def find_directions(
    point: Point, n_obs: int | None, pattern: Array | None = None, stack: Stack | None = None
) -> Directions:
    """Rotational, singular, structural and (given `n_obs`) weak directions at a point.

    `stack` matters only for its patterns of missing cells.
    """
    loadings, psi = point.loadings, point.uniquenesses
    p, k = loadings.shape
    free = np.ones((p, k), dtype=bool) if pattern is None else pattern
    precisions, everyone, still = point.precisions(), np.arange(p), np.zeros(p)
    basis, sizes, turn = np.linalg.svd(loadings / np.sqrt(psi)[:, None], full_matrices=False)
    rank = int(np.sum(sizes**2 > EMPTY_FACTOR))
    basis, sizes, empty, turn = basis[:, :rank], sizes[:rank], turn[rank:], turn[:rank]
    outside = (np.eye(p) - basis @ basis.T) / np.sqrt(np.outer(psi, psi))
    rotations = rotation_directions(loadings @ turn.T @ turn, free)

    if pattern is None and stack is None:
        dual = basis / np.sqrt(psi)[:, None] / sizes @ turn  # dualᵀΛ = I
        reduction = _Reduction(
            outside**2 / np.outer(precisions, precisions),
            lambda d: loadings @ (dual.T * d @ dual) / 2 - d[:, None] * dual,
            (p - rank) * turn.T * (1 + sizes**-2) @ turn,
            np.empty((p * k, 0)),
        )
        n_singular = (k - rank) * (p - rank)
    else:
        reduction = _reduce_densely(point, free, stack, rotations, outside)
        n_singular = reduction.idle.shape[1] if rank < k else 0

    def moving(change: Array) -> Array:
        return np.flatnonzero(np.abs(change).max(axis=1) > 1e-6 * np.abs(change).max())

    moves = [
        Move("rotational", m, still, moving(m))
        for m in rotations.T.reshape(rotations.shape[1], p, k)
    ]
    for column in empty:
        # Any variable's uniqueness can pass to an empty factor, though only at second order.
        takers = np.flatnonzero(free[:, np.abs(column) > 1e-6].all(axis=1))
        moves.append(Move("singular", np.outer(np.isin(everyone, takers), column), still, takers))
    if rank == k:
        idle = reduction.idle.T.reshape(reduction.idle.shape[1], p, k)
        moves += [Move("structural", m, still, moving(m)) for m in idle]

    spectrum, vectors = np.linalg.eigh(reduction.matrix)
    null, weak = spectrum < NULL, np.zeros(p, dtype=bool)
    if n_obs is not None and rank < p:
        # On an exact ridge, sampling error in Λ alone gives this much information, times χ²/df.
        for i in np.flatnonzero(~null & (spectrum < 0.5)):
            change = reduction.follow(vectors[:, i] / precisions)
            noise = 2 * np.sum(change.T @ outside @ change * reduction.wobble) / n_obs
            expected = noise * chdtri(p - rank, LEVEL) / (p - rank)
            weak[i] = spectrum[i] < max(expected, FEW_ROWS / n_obs)
    # A null vector is as inexact as the root of the eigenvalue that rounding has left it.
    inexact = 30 * np.sqrt(np.abs(spectrum[null]).max(initial=1e-16))
    for kind, chosen, cut in [("structural", null, inexact), ("weak", weak, MOVED)]:
        for vector in _simplest_basis(vectors[:, chosen]).T:
            change, size = vector / precisions, np.abs(vector)
            variables = np.flatnonzero(size > cut * size.max())
            known = float(vector @ reduction.matrix @ vector) if kind == "weak" else 0.0
            moves.append(Move(kind, reduction.follow(change), change, variables, known))
    kinds = np.select([null, weak], ["structural", "weak"], "identified")
    return Directions(tuple(moves), n_singular, rank, np.where(null, 0, spectrum), kinds)


def _reduce_densely(
    point: Point, free: Array, stack: Stack | None, rotations: Array, outside: Array
) -> _Reduction:
    """The Schur complement, for zero patterns and missing cells, which have no closed form."""
    p, k = free.shape
    one = np.ones(1)
    stack = stack or Stack(np.zeros((1, p)), one, np.zeros(1, dtype=int), np.ones((1, p)), one)
    units = natural_units(point)
    matrix = information(stack, point, expected=True) * np.outer(units, units) / stack.counts.sum()
    chosen, psi = np.flatnonzero(free), slice(p * k, p * k + p)
    values, vectors = np.linalg.eigh(matrix[np.ix_(chosen, chosen)])
    flat = values < NULL
    basis = np.zeros((p * k, len(chosen)))
    basis[chosen] = vectors * units[chosen, None]
    root = basis[:, ~flat] / np.sqrt(values[~flat])
    coupling = (vectors[:, ~flat] / np.sqrt(values[~flat])).T @ matrix[chosen, psi]
    idle = np.linalg.qr(basis[:, flat])[0]
    idle, sizes, _ = np.linalg.svd(idle - rotations @ (rotations.T @ idle), full_matrices=False)
    roots = root.reshape(p, k, root.shape[1])
    return _Reduction(
        matrix[psi, psi] - coupling.T @ coupling,
        lambda d: -(root @ (coupling @ (d / units[psi]))).reshape(p, k),
        np.einsum("iam,ij,jbm->ab", roots, outside, roots, optimize=True),
        idle[:, sizes > 0.5],
    )


def _simplest_basis(vectors: Array) -> Array:
    """Unit vectors with the same span, each of which leaves the others' lead variables alone."""
    from scipy.linalg import qr

    if not vectors.size:
        return vectors
    leads = np.sort(qr(vectors.T, pivoting=True, mode="r")[1][: vectors.shape[1]])
    simple = vectors @ np.linalg.inv(vectors[leads])
    return simple / np.linalg.norm(simple, axis=0)


def row_deletion_holds(loadings: Array) -> bool:
    """Anderson and Rubin's condition: without any one row, Λ has two disjoint rank-k blocks.

    Two such blocks exist exactly when [Λ, DΛ] has rank 2k for a generic diagonal D, and every row
    can be spared when none has leverage 1.
    """
    p, k = loadings.shape
    if k == 0 or p <= 2 * k:
        return k == 0
    weights = np.random.default_rng(0).permutation(
        np.linspace(-1, 1, p) + np.sqrt(np.arange(p)) % 1 / p
    )
    basis, sizes, _ = np.linalg.svd(np.hstack([loadings, weights[:, None] * loadings]), False)
    return bool(sizes[-1] > 1e-7 and np.vecdot(basis, basis).max() < 1 - 1e-11)


def gain_needed(p: int, m: int) -> float:
    """The rise in 2ℓ that shows an m-th factor.

    A surplus factor takes the largest noise eigenvalue, which is worth up to twice its df
    parameters and not once, so the χ² quantile alone would raise false alarms.
    """
    df = p - m + 1
    return float(chdtri(df, LEVEL)) + df
