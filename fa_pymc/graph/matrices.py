"""One group's matrices, as the uncorrelated factors that the likelihoods take.

The model is Σ = ΛΦΛᵀ + Θ, where Φ = (I − B)⁻¹ Z (I − B)⁻ᵀ; see `spec.matrices`. Only the layout
is shared with that module: PyTensor differentiates these steps, and `verify` compares the two.
"""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.spec.matrices import Matrices


class Structure(NamedTuple):
    """A group's model for factors of variance 1. `residual_correlation` is (r, r), or None."""

    mean: Tensor
    loadings: Tensor
    factor_correlation: Tensor
    uniquenesses: Tensor
    residual_correlation: Tensor | None


def structure_of(matrices: Matrices, correlated: Array, depth: int) -> Structure:
    """`depth` is the longest chain of factors that load on factors: 1 for a second order.

    B has no cycles, so (I − B)⁻¹ = I + B + … + B^depth.
    """
    identity = pt.eye(matrices.higher_order.shape[-1])
    covariance = matrices.disturbance_covariance + LEAST_VARIANCE * identity
    factor_mean = matrices.factor_intercepts
    if depth:
        effects = identity
        for _ in range(depth):
            effects = identity + matrices.higher_order @ effects
        covariance, factor_mean = effects @ covariance @ effects.T, effects @ factor_mean
    factor_sd = pt.sqrt(pt.diagonal(covariance))

    uniquenesses = pt.maximum(matrices.uniquenesses, LEAST_VARIANCE)
    residual_correlation = None
    if len(correlated):
        sd = pt.sqrt(uniquenesses[correlated])
        residual_correlation = np.eye(len(correlated)) + matrices.residual_covariance / pt.outer(
            sd, sd
        )
    return Structure(
        mean=matrices.intercepts + matrices.loadings @ factor_mean,
        loadings=matrices.loadings * factor_sd,
        factor_correlation=covariance / pt.outer(factor_sd, factor_sd),
        uniquenesses=uniquenesses,
        residual_correlation=residual_correlation,
    )


def with_uncorrelated_factors(structure: Structure, correlated: Array) -> tuple[Tensor, Tensor]:
    """Loadings (p, k + r) and uniquenesses with the same Σ. NaN if Φ or Θ is not positive definite.

    The first k columns are Λ chol(Φ). The others carry the residuals' correlations R, as
    R = sI + LLᵀ. Any share s below R's least eigenvalue will do, and 1 / tr R⁻¹ is below it.
    """
    loadings = structure.loadings @ pt.linalg.cholesky(structure.factor_correlation)
    uniquenesses, correlation = structure.uniquenesses, structure.residual_correlation
    if correlation is None:
        return loadings, uniquenesses
    share = 0.5 / pt.trace(pt.linalg.inv(correlation))
    variances = uniquenesses[correlated]
    root = pt.linalg.cholesky(correlation - share * np.eye(len(correlated)))
    columns = pt.zeros((loadings.shape[0], len(correlated)))
    columns = columns[correlated].set(pt.sqrt(variances)[:, None] * root)
    return pt.concatenate([loadings, columns], axis=1), uniquenesses[correlated].set(
        share * variances
    )
