"""The matrices of a factor model, and their reduction to the `Point` that likelihoods take.

    x = ν + Λf + e,    f = α + Bf + ζ,    Cov(e) = Θ,    Cov(ζ) = Z.

With T = (I − B)⁻¹, the factors have mean Tα and covariance Φ = T Z Tᵀ, so that

    μ = ν + ΛTα,    Σ = ΛΦΛᵀ + Θ.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.spec.point import Point


class Matrices(NamedTuple):
    """One group's matrices, or a gradient in the same layout. Leading axes are batch axes.

    Θ is kept as its diagonal, and its off-diagonal part among the r variables that have any.
    """

    loadings: Any  # Λ (p, k)
    higher_order: Any  # B (k, k): the loadings of factors (rows) on factors (columns)
    disturbance_covariance: Any  # Z (k, k): Φ itself, if no factor loads on another
    uniquenesses: Any  # diag Θ (p,)
    residual_covariance: Any  # (r, r), with a zero diagonal
    intercepts: Any  # ν (p,)
    factor_intercepts: Any  # α (k,)

    def take(self, index: Any) -> "Matrices":
        """Part of a batch, such as one group."""
        return Matrices(*(part[index] for part in self))

    def total_effects(self) -> Array:
        """T = (I − B)⁻¹."""
        identity = np.eye(self.higher_order.shape[-1])
        if not np.count_nonzero(self.higher_order):
            return identity + self.higher_order
        return np.linalg.inv(identity - self.higher_order)

    def factor_covariance(self) -> Array:
        effects = self.total_effects()
        return effects @ self.disturbance_covariance @ effects.mT

    def factor_mean(self) -> Array:
        return np.matvec(self.total_effects(), self.factor_intercepts)

    def mean(self) -> Array:
        return self.intercepts + np.matvec(self.loadings, self.factor_mean())

    def communalities(self) -> Array:
        """diag ΛΦΛᵀ."""
        return np.vecdot(self.loadings @ self.factor_covariance(), self.loadings)

    def variances(self) -> Array:
        """diag Σ."""
        return self.communalities() + self.uniquenesses

    def with_unit_factors(self) -> "Matrices":
        """The same μ and Σ from factors of variance 1, with Φ in place of any higher order."""
        covariance = self.factor_covariance()
        spread = np.sqrt(np.linalg.diagonal(covariance))
        divisor = np.where(spread > 0, spread, 1.0)  # a variance can be fixed at zero
        correlation = covariance / (divisor[..., :, None] * divisor[..., None, :])
        correlation[..., *np.diag_indices(spread.shape[-1])] = 1
        return self._replace(
            loadings=self.loadings * spread[..., None, :],
            higher_order=np.zeros_like(self.higher_order),
            disturbance_covariance=correlation,
            intercepts=self.intercepts
            + np.matvec(self.loadings, np.where(spread > 0, 0, self.factor_mean())),
            factor_intercepts=np.where(spread > 0, self.factor_mean() / divisor, 0),
        )

    def rescaled(self, scale: Array, shift: Array | float, correlated: Array) -> "Matrices":
        """The same model for the variables `scale * x + shift`."""
        of_correlated = scale[..., correlated, None]
        return self._replace(
            loadings=self.loadings * scale[..., None],
            uniquenesses=self.uniquenesses * scale**2,
            residual_covariance=self.residual_covariance * of_correlated * of_correlated.mT,
            intercepts=self.intercepts * scale + shift,
        )

    def standardized(self, correlated: Array) -> "Matrices":
        """On the correlation scale of the model's own Σ, with every mean zero."""
        scaled = self.rescaled(self.variances() ** -0.5, 0.0, correlated)
        return scaled._replace(
            intercepts=np.zeros_like(self.intercepts),
            factor_intercepts=np.zeros_like(self.factor_intercepts),
        )

    def covariance(self, correlated: Array) -> Array:
        """Σ (p, p). `correlated` (r,) lists the variables of `residual_covariance`."""
        *batch, p, _ = self.loadings.shape
        limits.check_covariances(p, math.prod(batch))
        matrix = self.loadings @ self.factor_covariance() @ self.loadings.mT
        np.einsum("...ii->...i", matrix)[...] += self.uniquenesses
        matrix[..., correlated[:, None], correlated] += self.residual_covariance
        return matrix


@dataclass(frozen=True, eq=False)
class Reduction:
    """Matrices as a `Point` with the same μ and Σ, whose k + r factors are uncorrelated.

    Its first k columns are ΛTC, where Z = CCᵀ. The other r carry the residual covariances: among
    their variables Θ = D + LLᵀ, with D a share of Θ's diagonal small enough for L to exist.
    """

    matrices: Matrices
    correlated: Array
    point: Point
    effects: Array  # T
    disturbance_root: Array  # C
    residual_root: Array  # L

    @classmethod
    def of(cls, matrices: Matrices, correlated: Array) -> "Reduction":
        """Raises `LinAlgError` unless Z and Θ are covariance matrices. Takes batches.

        A variance that is fixed at zero counts as LEAST_VARIANCE, since likelihoods divide by it.
        """
        effects = matrices.total_effects()
        padding = LEAST_VARIANCE * np.eye(effects.shape[-1])
        disturbance_root = np.linalg.cholesky(matrices.disturbance_covariance + padding)
        loadings = matrices.loadings @ (effects @ disturbance_root)
        uniquenesses = np.maximum(matrices.uniquenesses, LEAST_VARIANCE)
        residual_root = matrices.residual_covariance
        if len(correlated):
            variances = uniquenesses[..., correlated]
            kept, residual_root = _split_residuals(variances, matrices.residual_covariance)
            uniquenesses[..., correlated] = kept
            extra = np.zeros((*uniquenesses.shape, len(correlated)))
            extra[..., correlated, :] = residual_root
            loadings = np.concatenate([loadings, extra], axis=-1)
        factor_mean = np.matvec(effects, matrices.factor_intercepts)
        mean = matrices.intercepts + np.matvec(matrices.loadings, factor_mean)
        point = Point(loadings, uniquenesses, mean)
        return cls(matrices, correlated, point, effects, disturbance_root, residual_root)

    def pullback(self, gradient: Point) -> Matrices:
        """The gradient, with respect to the matrices, of a function of μ and Σ alone.

        If G is its gradient in Σ, that in the point's loadings is 2G[ΛTC, L]. So GΛT and the
        block of G for the correlated residuals follow on dividing by C and by L.
        """
        matrices, k = self.matrices, len(self.effects)
        of_common, of_residual = gradient.loadings[:, :k], gradient.loadings[self.correlated, k:]
        total_loadings = matrices.loadings @ self.effects
        of_loadings = of_common @ (self.effects @ self.disturbance_root).T
        of_loadings += np.outer(gradient.mean, self.effects @ matrices.factor_intercepts)
        of_disturbances = np.linalg.solve(self.disturbance_root.T, of_common.T @ total_loadings)
        if len(self.correlated):
            of_residual = np.linalg.solve(self.residual_root.T, of_residual.T)
        return Matrices(
            loadings=of_loadings,
            higher_order=total_loadings.T @ of_loadings,
            disturbance_covariance=of_disturbances / 2,
            uniquenesses=gradient.uniquenesses,
            residual_covariance=of_residual / 2,
            intercepts=gradient.mean,
            factor_intercepts=gradient.mean @ total_loadings,
        )


def _split_residuals(variances: Array, covariance: Array) -> tuple[Array, Array]:
    """diag D and L. The share is half the least eigenvalue of the residuals' correlations."""
    identity, spread = np.eye(variances.shape[-1]), np.sqrt(variances)[..., None]
    correlation = identity + covariance / (spread * spread.mT)
    share = np.linalg.eigvalsh(correlation)[..., :1] / 2
    root = spread * np.linalg.cholesky(correlation - share[..., None] * identity)
    return share * variances, root
