"""The factor-model log-likelihood, factorising only k × k matrices.

With w = 1/ψ (0 for a missing cell), M = I + Λᵀ diag(w) Λ and z = M⁻¹Λᵀ(w r):

    log|Σ| = Σ log ψ + log|M|,        rᵀΣ⁻¹r = Σ w (r − Λz)² + zᵀz.

The second is a sum of squares, so it does not cancel when a uniqueness is tiny.
"""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable as Tensor

LOG_TWO_PI = float(np.log(2 * np.pi))


def row_log_likelihood(
    rows: Tensor,
    mean: Tensor,
    loadings: Tensor,
    uniquenesses: Tensor,
    observed: Tensor | None = None,
    missingness: Tensor | None = None,
) -> Tensor:
    """The log density of each row (...,). Leading axes of all arguments broadcast.

    `observed` is 0 for the cells to integrate out, where `rows` must still be finite. It has the
    shape of `rows`; or, with unbatched Λ and ψ, shape (g, p), indexed by `missingness`.
    """
    observed = pt.ones_like(uniquenesses) if observed is None else observed
    weights = observed / uniquenesses
    root, log_det = _factorize(loadings, weights)
    constant = log_det + pt.sum(observed * (pt.log(uniquenesses) + LOG_TWO_PI), axis=-1)
    if missingness is not None:
        weights, root, constant = weights[missingness], root[missingness], constant[missingness]
    if weights.ndim == 1 and loadings.ndim == 2:
        # Projecting rows and mean apart spares three n × p temporaries, which cost more than
        # the arithmetic. The rounding that it adds to z enters the result only when squared.
        pull = loadings * weights[:, None]
        factors = (rows @ pull - mean @ pull) @ root.T @ root
    else:
        factors = _expected_factors(rows - mean, loadings, weights, root)
    return -0.5 * (constant + _squares(rows - mean, loadings, weights, factors))


def total_log_likelihood(
    stack: Sequence[Tensor],
    mean: Tensor,
    loadings: Tensor,
    uniquenesses: Tensor,
    first_order: bool = False,
) -> Tensor:
    """ℓ from sufficient statistics, given as the five arrays of a `Stack`.

    `first_order` keeps the value and the gradient exact but not the second derivatives. It
    halves the graph: z minimises the sum of squares, so no gradient need pass through it, and
    d log|M| = tr(M⁻¹ dM).
    """
    values, mean_weights, missingness, observed, counts = stack
    weights = observed / uniquenesses
    residuals, row_weights = values - mean_weights[:, None] * mean, weights[missingness]
    if first_order:
        k = loadings.shape[1]
        outer = (loadings[:, :, None] * loadings[:, None, :]).reshape((-1, k * k))
        gram = (weights @ outer).reshape((-1, k, k))
        root, log_det = _fixed_root(gram)
        inverse = pt.sum(root[:, :, :, None] * root[:, :, None, :], axis=1)
        trace = pt.sum(inverse * gram, axis=(1, 2))
        log_det += trace - _fixed(trace)
        factors = _fixed(_times((residuals * row_weights) @ loadings, inverse[missingness]))
    else:
        root, log_det = _factorize(loadings, weights)
        factors = _expected_factors(residuals, loadings, row_weights, root[missingness])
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


def _factorize(loadings: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """R with M⁻¹ = RᵀR, and log|M|, with exact derivatives up to the third.

    A Cholesky factor only chooses a fixed basis in which M = I + E, with E no more than rounding
    error. Short series in E then carry the derivatives, which keeps the graph small, and restore
    the small eigenvalues that forming M rounds away when a uniqueness is tiny.
    """
    basis, log_det = _fixed_root(loadings.mT @ (loadings * weights[..., None]))
    turned, identity = loadings @ basis.mT, pt.eye(loadings.shape[-1])
    error = basis @ basis.mT + turned.mT @ (turned * weights[..., None]) - identity
    series = pt.sum(error * (identity - error / 2 + error @ error / 3), axis=(-2, -1))
    # An error of order E² in z is one of order E⁴ in the sum of squares, which z minimises.
    return basis - error @ basis / 2, log_det + series


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Each row (..., a) times its matrix (..., a, b): one product if they share the matrix."""
    return rows @ matrix if matrix.ndim == 2 else pt.sum(rows[..., None] * matrix, axis=-2)


def _expected_factors(residuals: Tensor, loadings: Tensor, weights: Tensor, root: Tensor) -> Tensor:
    return _times(_times(_times(residuals * weights, loadings), root.mT), root)


def _squares(residuals: Tensor, loadings: Tensor, weights: Tensor, factors: Tensor) -> Tensor:
    errors = residuals - _times(factors, loadings.mT)
    return pt.sum(weights * errors**2, axis=-1) + pt.sum(factors**2, axis=-1)
