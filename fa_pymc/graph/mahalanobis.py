"""rᵀΣ⁻¹r and log|Σ| for Σ = ΛΛᵀ + Ψ: all that a normal or Student-t density needs.

With weights w = 1/ψ (0 for a missing cell), the factors given a residual r have the precision
M = I + Λᵀ diag(w) Λ and the expectation z = M⁻¹Λᵀ(w r). Only that k × k matrix is factorised:

    log|Σ| = Σ log ψ + log|M|,        rᵀΣ⁻¹r = Σ w (r − Λz)² + zᵀz.

The second is a sum of squares, so it does not cancel when a uniqueness is tiny.
"""

from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable as Tensor


class Mahalanobis(NamedTuple):
    """For each row, rᵀΣ⁻¹r. For each pattern of observed cells, log|Σ| over those cells."""

    distance: Tensor
    log_det: Tensor


def dense(residuals: Tensor, loadings: Tensor, uniquenesses: Tensor) -> Mahalanobis:
    """For complete rows (..., p) under one Σ, by its Cholesky factor: quicker for small p."""
    identity = pt.eye(loadings.shape[0])
    lower = pt.linalg.cholesky(loadings @ loadings.T + identity * uniquenesses)
    whitening = pt.linalg.solve_triangular(lower, identity, lower=True)
    distance = pt.sum((residuals @ whitening.T) ** 2, axis=-1)
    return Mahalanobis(distance, log_det=2 * pt.log(pt.diagonal(lower)).sum())


def low_rank(
    residuals: Tensor,
    loadings: Tensor,
    uniquenesses: Tensor,
    observed: Tensor | None = None,
    missingness: Tensor | None = None,
) -> Mahalanobis:
    """At a cost linear in p. Leading axes of all arguments broadcast.

    `observed` is 0 for the cells to leave out, where `residuals` must still be finite. It has a
    row for each residual; or, under one Σ, a row for each pattern (g, p), and `missingness` then
    gives each residual's pattern.
    """
    if observed is None:
        observed = pt.ones_like(uniquenesses)
    weights = observed / uniquenesses
    root, log_det_precision = _factor_covariance_root(loadings, weights)
    log_det = log_det_precision + pt.sum(observed * pt.log(uniquenesses), axis=-1)
    if missingness is not None:
        weights, root = weights[missingness], root[missingness]

    if weights.ndim == 1 and loadings.ndim == 2:
        # All rows share the regression of the factors on the residuals.
        factors = residuals @ ((loadings * weights[:, None]) @ root.T @ root)
    else:
        factors = _times(_times(_times(residuals * weights, loadings), root.mT), root)
    errors = residuals - _times(factors, loadings.mT)
    distance = pt.sum(weights * errors**2, axis=-1) + pt.sum(factors**2, axis=-1)
    return Mahalanobis(distance, log_det)


def _factor_covariance_root(loadings: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """R with M⁻¹ = RᵀR, and log|M|, with exact derivatives up to the third.

    A Cholesky factor only chooses a basis B, held constant, in which BMBᵀ = I + E with E no more
    than rounding error. Short series in E then carry the derivatives:

        log|I + E| = tr(E − E²/2 + E³/3),        R = (I − E/2) B.

    That keeps the graph small, and restores the small eigenvalues that forming M rounds away
    when a uniqueness is tiny. R's error, of order E², is one of order E⁴ in the sum of squares,
    which z minimises.
    """
    identity = pt.eye(loadings.shape[-1])
    precision = identity + held_constant(loadings.mT @ (loadings * weights[..., None]))
    lower = pt.linalg.cholesky(precision)
    basis = pt.linalg.solve_triangular(lower, identity, lower=True, b_ndim=2)
    log_det = 2 * pt.log(pt.diagonal(lower, axis1=-2, axis2=-1)).sum(axis=-1)

    in_basis = loadings @ basis.mT
    error = basis @ basis.mT + in_basis.mT @ (in_basis * weights[..., None]) - identity
    series = pt.sum(error * (identity - error / 2 + error @ error / 3), axis=(-2, -1))
    return basis - error @ basis / 2, log_det + series


def held_constant(x: Tensor) -> Tensor:
    """`x` without its gradient. PyMC strips a bare `disconnected_grad` before differentiating."""
    inner = x.type()
    return OpFromGraph([inner], [disconnected_grad(inner)], inline=True)(x)


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Each row (..., a) times its matrix (..., a, b): one product if they share the matrix."""
    if matrix.ndim == 2:
        return rows @ matrix
    return pt.sum(rows[..., None] * matrix, axis=-2)
