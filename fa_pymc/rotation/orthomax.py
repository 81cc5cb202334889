"""Varimax and its orthogonal relatives, from the fourth moments of the loadings.

They maximise ∑ₐ [∑ⱼ (λⱼ·tₐ)⁴ − κ (∑ⱼ (λⱼ·tₐ)²)²] over orthonormal axes tₐ. With wⱼ = vec(λⱼλⱼᵀ)
and vₐ = vec(tₐtₐᵀ), that is ∑ₐ vₐᵀCvₐ for C = ∑wⱼwⱼᵀ − κ (∑wⱼ)(∑wⱼ)ᵀ. Once C (k², k²) is formed,
nothing depends on the number of variables.
"""

from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import NEGLIGIBLE_LOADING
from fa_pymc.rotation.gradient_projection import cayley, lengths

MOST_FACTORS = 12  # beyond, the k⁴ moments cost more than the loadings themselves
CLASSICAL_ITERATIONS, CLASSICAL_GAIN = 15, 0.002  # enough to come within reach of Newton's method
NEWTON_ITERATIONS = 8  # from near a maximum, three or four are usual
LARGEST_ANGLE = 0.4  # radians: a longer Newton step would leave the maximum that it set out for
LAST_ANGLE = 1e-5  # convergence is quadratic, so a step this short leaves an error of 1e-10

OFF_AXIS = 0.5  # the squared cosine of 45°
PLAIN_RIVAL = 0.5  # of the weakest axis's term. Variables only lie near the direction of a rival.
# Curvatures, relative to `Orthomax.size`. A perfect simple structure has 2.
PLAIN_CURVATURE = 0.25  # in simulations, maxima that were not the best stayed under 0.15
FLAT = 1e-6  # along a flatter direction, Newton's step is mostly rounding


@dataclass(frozen=True, eq=False)
class Orthomax:
    """The criterion for one matrix of loadings."""

    n_factors: int
    size: float  # ∑ⱼ ‖λⱼ‖⁴ / k
    moments: Array  # C, averaged over the orders of its four indices: the same polynomial

    @classmethod
    def of(cls, loadings: Array, kappa: float) -> "Orthomax":
        p, k = loadings.shape
        columns = np.ascontiguousarray(loadings.T)
        products = (columns[:, None] * columns).reshape(k * k, p)
        totals = products.sum(axis=1)
        moments = products @ products.T - kappa * totals[:, None] * totals
        tensor = moments.reshape(k, k, k, k)
        symmetric = (tensor + tensor.swapaxes(1, 2) + tensor.swapaxes(1, 3)) / 3
        size = float(np.square(np.vecdot(loadings, loadings)).sum()) / k
        return cls(k, size, symmetric.reshape(k * k, k * k))

    def _contracted(self, axes: Array) -> Array:
        """The moments contracted twice with each axis: matrices Aₐ (..., k, k, k)."""
        k = self.n_factors
        squares = axes.mT[..., :, None] * axes.mT[..., None, :]
        return (squares.reshape(-1, k * k) @ self.moments).reshape(squares.shape)

    def terms(self, axes: Array) -> Array:
        """What each of any number of unit vectors, the columns of `axes`, would add as an axis."""
        return np.vecdot(np.matvec(self._contracted(axes), axes.T), axes.T)

    def slope(self, axes: Array) -> tuple[Array, Array]:
        """As `gradient_projection.slope`: minus a quarter of the criterion, and its gradient."""
        cubics = np.matvec(self._contracted(axes), axes.mT)  # rows Aₐtₐ
        crossed = cubics @ axes
        return -np.linalg.trace(crossed) / 4, axes @ (crossed - crossed.mT) / 2

    def _derivatives(self, axes: Array) -> tuple[Array, Array]:
        """The gradient (m,) and minus the Hessian (m, m), in the angles of the m pairs of axes.

        Rotating the axes T by exp(S), S skew with columns sₐ, changes a quarter of the criterion
        by tr(NS) + ½ ∑ₐ sₐᵀ(3Bₐ − N)sₐ, where Bₐ = TᵀAₐT and row a of N is row a of Bₐ.
        """
        k = len(axes)
        planes = _planes(k)
        forms = axes.T @ self._contracted(axes) @ axes  # Bₐ
        crossed = np.einsum("aab->ab", forms)  # N
        bending = ((crossed + crossed.T) / 2 - 3 * forms) @ planes
        stacked = planes.reshape(k * k, -1)
        return crossed.ravel() @ stacked, stacked.T @ bending.reshape(k * k, -1)

    def refine(self, axes: Array, least_curvature: float) -> Array | None:
        """The maximum near `axes` (k, k), by Newton's method.

        None if there is none near, or if it curves less than `least_curvature` in some direction.
        """
        for _ in range(NEWTON_ITERATIONS):
            gradient, curvature = self._derivatives(axes)
            try:
                angles = np.linalg.solve(curvature, gradient)
            except np.linalg.LinAlgError:
                return None
            largest = np.abs(angles).max()
            if largest > LARGEST_ANGLE:
                return None
            axes = axes @ cayley((_planes(len(axes)) @ angles).T)
            if largest < LAST_ANGLE:
                is_sharp = np.linalg.eigvalsh(curvature)[0] > least_curvature * self.size
                return axes if is_sharp else None
        return None

    def approach(self) -> Array:
        """Axes near a maximum, by the classical iteration from the identity.

        Each step takes the orthogonal matrix nearest to the criterion's gradient.
        """
        axes, previous = np.eye(self.n_factors), 0.0
        for _ in range(CLASSICAL_ITERATIONS):
            gradient = np.matvec(self._contracted(axes), axes.T).T
            left, singular_values, right = np.linalg.svd(gradient)
            axes, total = left @ right, singular_values.sum()
            if total < (1 + CLASSICAL_GAIN) * previous:
                break
            previous = total
        return axes


def plain_structure(loadings: Array, criterion: Orthomax) -> Array | None:
    """The best axes without a search, if they give a plain simple structure; otherwise None.

    A better maximum needs a flat criterion, or a direction well off these axes that would make as
    good an axis as the weakest of them. Such a direction would lie along some variables.
    """
    axes = criterion.refine(criterion.approach(), PLAIN_CURVATURE)
    if axes is None:
        return None
    directions = loadings / np.maximum(lengths(loadings, 1), NEGLIGIBLE_LOADING)[:, None]
    off_axes = directions[((directions @ axes) ** 2).max(axis=1) < OFF_AXIS]
    rival = criterion.terms(off_axes.T).max(initial=0)
    return axes if rival < PLAIN_RIVAL * criterion.terms(axes).min() else None


@cache
def _planes(k: int) -> Array:
    """(k, k, m): for each of the m pairs of axes, the transpose of its unit skew matrix."""
    planes = np.zeros((k, k, k * (k - 1) // 2))
    for pair, (a, b) in enumerate(combinations(range(k), 2)):
        planes[a, b, pair], planes[b, a, pair] = 1, -1
    return planes
