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
    missingness: Tensor | slice | None = None,
) -> Mahalanobis:
    """At a cost linear in p. Leading axes of all arguments broadcast.

    `observed` is 0 for the cells to leave out, where `residuals` must still be finite. It has a
    row for each residual; or, under one Σ, a row for each pattern (g, p), and `missingness` then
    gives each residual's pattern.
    """
    if observed is None:
        observed = pt.ones_like(uniquenesses)
    weights = observed / uniquenesses
    basis, in_basis, covariance, log_det_precision = _whiten_factors(loadings, weights)
    log_det = log_det_precision + pt.sum(observed * pt.log(uniquenesses), axis=-1)
    if missingness is not None:
        weights, basis = weights[missingness], basis[missingness]
        in_basis, covariance = in_basis[missingness], covariance[missingness]

    if in_basis.ndim == 2:  # all rows share the regression of the factors on the residuals
        factors = residuals @ ((in_basis * weights[:, None]) @ covariance)
    else:
        factors = _times(_times(residuals * weights, in_basis), covariance)
    errors = residuals - _times(factors, in_basis.mT)
    distance = pt.sum(weights * errors**2, axis=-1) + pt.sum(_times(factors, basis) ** 2, axis=-1)
    return Mahalanobis(distance, log_det)


class _Whitened(NamedTuple):
    """The factors f = Bᵀu in a basis B where u, given a row, has a covariance of almost I."""

    basis: Tensor
    loadings: Tensor  # ΛBᵀ
    covariance: Tensor  # (BMBᵀ)⁻¹
    log_det_precision: Tensor  # log|M|


def _whiten_factors(loadings: Tensor, weights: Tensor) -> _Whitened:
    """With exact derivatives up to the third.

    A Cholesky factor only chooses B, which is held constant. Then BMBᵀ = I + E, with E no more
    than rounding error, and short series in E carry the derivatives:

        log|I + E| = tr(E − E²/2 + E³/3 − E⁴/4),        (I + E)⁻¹ = (I − E)(I + E²).

    That keeps the graph small, and restores the small eigenvalues that forming M rounds away
    when a uniqueness is tiny. Working in this basis throughout keeps the gradient accurate too.
    """
    identity = pt.eye(loadings.shape[-1])
    precision = identity + held_constant(loadings.mT @ (loadings * weights[..., None]))
    lower = pt.linalg.cholesky(precision)
    basis = pt.linalg.solve_triangular(lower, identity, lower=True, b_ndim=2)
    log_det = 2 * pt.log(pt.diagonal(lower, axis1=-2, axis2=-1)).sum(axis=-1)

    in_basis = loadings @ basis.mT
    error = basis @ basis.mT + in_basis.mT @ (in_basis * weights[..., None]) - identity
    squared = error @ error
    series = pt.sum(error * (identity - error / 2 + squared / 3) - squared**2 / 4, axis=(-2, -1))
    inverse = (identity - error) @ (identity + squared)
    return _Whitened(basis, in_basis, inverse, log_det + series)


def held_constant(x: Tensor) -> Tensor:
    """`x` without its gradient. PyMC strips a bare `disconnected_grad` before differentiating."""
    inner = x.type()
    return OpFromGraph([inner], [disconnected_grad(inner)], inline=True)(x)


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Each row (..., a) times its matrix (..., a, b): one product if they share the matrix."""
    if matrix.ndim == 2:
        return rows @ matrix
    return pt.sum(rows[..., None] * matrix, axis=-2)
