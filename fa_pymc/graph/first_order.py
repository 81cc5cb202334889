"""The total log-likelihood with an exact gradient but no second derivatives, for the sampler."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable as Tensor

LOG_TWO_PI = float(np.log(2 * np.pi))


def first_order_log_likelihood(
    stack: Sequence[Tensor],
    mean: Tensor,
    loadings: Tensor,
    uniquenesses: Tensor,
) -> Tensor:
    """ℓ from sufficient statistics, given as the five arrays of a `Stack`.

    `first_order` keeps the value and the gradient exact but not the second derivatives. It
    halves the graph: z minimises the sum of squares, so no gradient need pass through it, and
    d log|M| = tr(M⁻¹ dM).
    """
    values, mean_weights, missingness, observed, counts = stack
    weights = observed / uniquenesses
    residuals, row_weights = values - mean_weights[:, None] * mean, weights[missingness]
    k = loadings.shape[1]
    outer = (loadings[:, :, None] * loadings[:, None, :]).reshape((-1, k * k))
    gram = (weights @ outer).reshape((-1, k, k))
    root, log_det = _fixed_root(gram)
    inverse = pt.sum(root[:, :, :, None] * root[:, :, None, :], axis=1)
    trace = pt.sum(inverse * gram, axis=(1, 2))
    log_det += trace - _fixed(trace)
    factors = _fixed(_times((residuals * row_weights) @ loadings, inverse[missingness]))
    squares = _squares(residuals, loadings, row_weights, factors)
    cells = pt.sum((counts @ observed) * (pt.log(uniquenesses) + LOG_TWO_PI))
    return -0.5 * (cells + pt.sum(counts * log_det) + squares.sum())


def _fixed(x: Tensor) -> Tensor:
    """`x` without its gradient. PyMC strips a bare `disconnected_grad` before differentiating."""
    inner = x.type()
    return OpFromGraph([inner], [disconnected_grad(inner)], inline=True)(x)


def _fixed_root(gram: Tensor) -> tuple[Tensor, Tensor]:
    """R with (I + gram)⁻¹ = RᵀR, and log|I + gram|, as constants that carry no gradient."""
    identity = pt.eye(gram.shape[-1])
    lower = pt.linalg.cholesky(_fixed(gram) + identity)
    root = pt.linalg.solve_triangular(lower, identity, lower=True, b_ndim=2)
    log_det = 2 * pt.log(pt.diagonal(lower, axis1=-2, axis2=-1)).sum(axis=-1)
    return root, log_det


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Each row (..., a) times its matrix (..., a, b): one product if they share the matrix."""
    return rows @ matrix if matrix.ndim == 2 else pt.sum(rows[..., None] * matrix, axis=-2)


def _squares(residuals: Tensor, loadings: Tensor, weights: Tensor, factors: Tensor) -> Tensor:
    errors = residuals - _times(factors, loadings.mT)
    return pt.sum(weights * errors**2, axis=-1) + pt.sum(factors**2, axis=-1)
