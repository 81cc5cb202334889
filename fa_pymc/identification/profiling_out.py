"""The information about some parameters that is left once the others are free to offset them."""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array

NULL = 1e-10  # information, as a share of a pinned-down uniqueness's, that counts as none


@dataclass(frozen=True, eq=False)
class ProfiledOut:
    """For the blocks [[A, C], [Cᵀ, B]] of an information matrix, the Schur complement A − CB⁺Cᵀ."""

    information: Array  # (a, a)
    spectrum_of_others: Array  # B's eigenvalues, rising
    axes_of_others: Array
    inverse_root: Array  # R, with RRᵀ = B⁺
    coupling: Array  # RᵀCᵀ

    @classmethod
    def of(cls, matrix: Array, kept: Array, others: Array) -> "ProfiledOut":
        values, vectors = np.linalg.eigh(matrix[np.ix_(others, others)])
        root = vectors[:, values >= NULL] / np.sqrt(values[values >= NULL])
        coupling = root.T @ matrix[np.ix_(others, kept)]
        return cls(
            information=matrix[np.ix_(kept, kept)] - coupling.T @ coupling,
            spectrum_of_others=values,
            axes_of_others=vectors,
            inverse_root=root,
            coupling=coupling,
        )

    @property
    def flat(self) -> Array:
        """The moves of the others alone (b, ·) about which there is no information."""
        return self.axes_of_others[:, self.spectrum_of_others < NULL]

    def offsetting(self, change: Array) -> Array:
        """−B⁺Cᵀ `change`: the move of the others that best offsets it."""
        return -self.inverse_root @ (self.coupling @ change)


def without(vectors: Array, removed: Array) -> Array:
    """An orthonormal basis of what `vectors` span beyond the orthonormal vectors `removed`."""
    basis = np.linalg.qr(vectors)[0]
    rest, sizes, _ = np.linalg.svd(basis - removed @ (removed.T @ basis), full_matrices=False)
    return rest[:, sizes > 0.5]  # each size is 0 or 1, but for rounding


def simplest_basis(vectors: Array) -> Array:
    """Unit vectors with the same span, each of which leaves the others' lead entries alone."""
    from scipy.linalg import qr

    if not vectors.size:
        return vectors
    leads = np.sort(qr(vectors.T, pivoting=True, mode="r")[1][: vectors.shape[1]])
    simple = vectors @ np.linalg.inv(vectors[leads])
    return simple / np.linalg.norm(simple, axis=0)
