"""The log-likelihood of the factor model: of each row, and of all rows from their moments."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.graph import mahalanobis
from fa_pymc.graph.rows import row_terms

LOG_TWO_PI = float(np.log(2 * np.pi))


def row_log_likelihood(
    rows: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor
) -> Tensor:
    """Each row's normal log density, −½ (q log 2π + log|Σ| + rᵀΣ⁻¹r), over its q observed cells."""
    distance, log_det, n_observed = row_terms(rows, mean, loadings, uniquenesses)
    return -0.5 * (n_observed * LOG_TWO_PI + log_det + distance)


def student_row_log_likelihood(
    rows: Tensor, nu: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor
) -> Tensor:
    """Each row's Student-t log density with the scale matrix Σ, over its q observed cells:

    log Γ((ν + q)/2) − log Γ(ν/2) − (q/2) log νπ − ½ log|Σ| − ((ν + q)/2) log(1 + rᵀΣ⁻¹r / ν).
    """
    distance, log_det, n_observed = row_terms(rows, mean, loadings, uniquenesses)
    power = (nu + n_observed) / 2
    constant = pt.gammaln(power) - pt.gammaln(nu / 2) - n_observed / 2 * pt.log(nu * np.pi)
    return constant - log_det / 2 - power * pt.log1p(distance / nu)


def total_log_likelihood(
    stack: Sequence[Tensor],
    mean: Tensor,
    loadings: Tensor,
    uniquenesses: Tensor,
) -> Tensor:
    """The normal ℓ from sufficient statistics, given as the five arrays of a `Stack`."""
    values, mean_weights, missingness, observed, counts = stack
    residuals = values - mean_weights[:, None] * mean
    if observed.type.shape[0] == 1:  # one pattern of observed cells needs no batch of matrices
        terms = mahalanobis.low_rank(residuals, loadings, uniquenesses, observed[0])
    else:
        terms = mahalanobis.low_rank(residuals, loadings, uniquenesses, observed, missingness)
    return _total(terms, counts, n_cells=pt.sum(counts @ observed))


def dense_total_log_likelihood(
    stack: Sequence[Tensor], mean: Tensor, loadings: Tensor, uniquenesses: Tensor
) -> Tensor:
    """`total_log_likelihood` for complete rows of few variables, by factorising Σ itself."""
    values, mean_weights, _, observed, counts = stack
    terms = mahalanobis.dense(values - mean_weights[:, None] * mean, loadings, uniquenesses)
    return _total(terms, counts, n_cells=pt.sum(counts @ observed))


def _total(terms: mahalanobis.Mahalanobis, counts: Tensor, n_cells: Tensor) -> Tensor:
    return -0.5 * (n_cells * LOG_TWO_PI + pt.sum(counts * terms.log_det) + terms.distance.sum())
