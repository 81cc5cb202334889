"""The log-likelihood of the factor model: of each row, and of all rows from their moments.

A normal or Student-t density needs only rᵀΣ⁻¹r and log|Σ|, for Σ = ΛΛᵀ + Ψ. Integrating a missing
value out of either deletes its row and column from Σ.

With weights w = 1/ψ (0 for a missing value), the factors given a residual r have the precision
M = I + Λᵀ diag(w) Λ and the expectation z = M⁻¹Λᵀ(w r). Only that k × k matrix is factorised:

    log|Σ| = Σ log ψ + log|M|,        rᵀΣ⁻¹r = Σ w (r − Λz)² + zᵀz.

The second is a sum of squares, so it does not cancel when a uniqueness is tiny.

A group's model is Σ = ΛΦΛᵀ + Θ, where Φ = (I − B)⁻¹ Z (I − B)⁻ᵀ. It is first reduced to
uncorrelated factors. Only its layout is shared with `spec.matrices`, so `verify` can compare them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Constant, FunctionGraph, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.shape import Shape_i

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, find_patterns
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.graph.with_kernel import Kernel, with_kernel
from fa_pymc.sampling.density import as_rows
from fa_pymc.sampling.kernels.likelihood import Rows
from fa_pymc.spec.matrices import Matrices

LOG_TWO_PI = float(np.log(2 * np.pi))
FEW_CELLS = 2000  # of a stack: up to here, the sampler's kernel is not worth compiling

SMALL_TOTAL = Kernel("small_total", ("p", "pk", "p"), ("p", "p", "mp", "m", "m", "gp", "g"))
TOTAL = Kernel("total", SMALL_TOTAL.parameters, SMALL_TOTAL.data + ("",) * len(Rows._fields))
MAHALANOBIS = Kernel("mahalanobis", ("mp", "pk", "p"), ("gp", "m"), kept=("gp", "bc", "mc"))
TRACE_OF_INVERSE = Kernel("trace_of_inverse", ("kk",))
TIMES_CHOLESKY = Kernel("times_cholesky", ("pk", "kk"), kept=("kk",))


class Mahalanobis(NamedTuple):
    """For each row, rᵀΣ⁻¹r. For each pattern of observed values, log|Σ| over those values."""

    distance: Tensor
    log_det: Tensor


def row_log_likelihood(
    rows: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor
) -> Tensor:
    """Each row's normal log density, −½ (q log 2π + log|Σ| + rᵀΣ⁻¹r), for q observed values."""
    distance, log_det, n_observed = row_terms(rows, mean, loadings, uniquenesses)
    return -0.5 * (n_observed * LOG_TWO_PI + log_det + distance)


def student_row_log_likelihood(
    rows: Tensor, nu: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor
) -> Tensor:
    """Each row's Student-t log density with the scale matrix Σ, over its q observed values:

    log Γ((ν + q)/2) − log Γ(ν/2) − (q/2) log νπ − ½ log|Σ| − ((ν + q)/2) log(1 + rᵀΣ⁻¹r / ν).
    """
    distance, log_det, n_observed = row_terms(rows, mean, loadings, uniquenesses)
    power = (nu + n_observed) / 2
    constant = pt.gammaln(power) - pt.gammaln(nu / 2) - n_observed / 2 * pt.log(nu * np.pi)
    return constant - log_det / 2 - power * pt.log1p(distance / nu)


def log_likelihood_in_units(
    stack: Stack,
    center: Array,
    scale: Array,
    parameters: Sequence[Tensor],
    as_data: Callable[[Array], Tensor] = pt.constant,
) -> Tensor:
    """The normal ℓ of a standardised `stack`, for a mean, Λ and ψ in the data's units."""
    kernel, rows = (SMALL_TOTAL, ()) if stack.values.size <= FEW_CELLS else (TOTAL, as_rows(stack))
    data = [as_data(np.ascontiguousarray(part)) for part in (center, scale, *stack, *rows)]
    standardized = with_kernel(kernel, _standardized_total, *parameters, *data)
    return standardized - (stack.counts @ stack.observed) @ np.log(scale)


def _standardized_total(
    mean: Tensor, loadings: Tensor, uniquenesses: Tensor, *data: Tensor
) -> Tensor:
    center, scale, *stack = data[: len(SMALL_TOTAL.data)]
    standardized = (mean - center) / scale, loadings / scale[:, None], uniquenesses / scale**2
    return total_log_likelihood(stack, *standardized)


def total_log_likelihood(
    stack: Sequence[Tensor],
    mean: Tensor,
    loadings: Tensor,
    uniquenesses: Tensor,
) -> Tensor:
    """The normal ℓ from sufficient statistics, given as the five arrays of a `Stack`."""
    values, mean_weights, missingness, observed, counts = stack
    residuals = values - mean_weights[:, None] * mean
    if observed.type.shape[0] == 1:  # one pattern of observed values needs no batch of matrices
        terms = low_rank(residuals, loadings, uniquenesses, observed[0])
    else:
        terms = low_rank(residuals, loadings, uniquenesses, observed, missingness)
    n_values = pt.sum(counts @ observed)
    return -0.5 * (n_values * LOG_TWO_PI + pt.sum(counts * terms.log_det) + terms.distance.sum())


class RowTerms(NamedTuple):
    """Over each row's observed values: rᵀΣ⁻¹r, log|Σ|, and how many they are."""

    distance: Tensor
    log_det: Tensor
    n_observed: Tensor


class IncompleteRows(NamedTuple):
    """The positions (m,) of rows, their patterns of observed values (g, p), and whose is which."""

    positions: Tensor
    observed: Tensor
    missingness: Tensor


def row_terms(rows: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor) -> RowTerms:
    """The terms for `rows` (..., p). Leading axes of all arguments broadcast.

    Constant rows are searched for NaN now, and any others each time that the graph is run.
    """
    if isinstance(rows, Constant) and not np.isnan(rows.data).any():
        return _complete_terms(rows - mean, loadings, uniquenesses)

    is_missing = pt.isnan(rows)
    residuals = pt.switch(is_missing, 0.0, rows) - mean
    is_table = rows.ndim == residuals.ndim == 2 and not rows.type.broadcastable[0]
    if not (is_table and _has_one_covariance(loadings, uniquenesses)):
        observed = 1.0 - is_missing.astype("float64")
        terms = low_rank(residuals, loadings, uniquenesses, observed)
        return RowTerms(terms.distance, terms.log_det, n_observed=observed.sum(axis=-1))

    # Complete rows share one factorisation. Only the others pay for their own.
    positions, observed, missingness = _incomplete_rows(rows)
    inputs = residuals[positions], loadings, uniquenesses, observed, missingness
    terms = Mahalanobis(*with_kernel(MAHALANOBIS, low_rank, *inputs))
    if_complete = _complete_terms(residuals, loadings, uniquenesses)

    def by_row(for_complete: Tensor, for_incomplete: Tensor) -> Tensor:
        return pt.full(rows.shape[:1], for_complete)[positions].set(for_incomplete)

    return RowTerms(
        distance=by_row(if_complete.distance, terms.distance),
        log_det=by_row(if_complete.log_det, terms.log_det[missingness]),
        n_observed=by_row(if_complete.n_observed, observed.sum(axis=-1)[missingness]),
    )


def _has_one_covariance(loadings: Tensor, uniquenesses: Tensor) -> bool:
    return loadings.ndim == 2 and uniquenesses.ndim == 1


def _complete_terms(residuals: Tensor, loadings: Tensor, uniquenesses: Tensor) -> RowTerms:
    n_observed = residuals.shape[-1].astype("float64")
    if residuals.ndim != 2 or not _has_one_covariance(loadings, uniquenesses):
        return RowTerms(*low_rank(residuals, loadings, uniquenesses), n_observed)

    def of_one_pattern(*inputs: Tensor) -> Mahalanobis:
        distance, log_det = low_rank(*inputs[:3])
        return Mahalanobis(distance, log_det[None])

    pattern = pt.ones((1, loadings.shape[0]), "float64"), pt.zeros(residuals.shape[:1], "int64")
    inputs = residuals, loadings, uniquenesses, *pattern
    distance, log_det = with_kernel(MAHALANOBIS, of_one_pattern, *inputs)
    return RowTerms(distance, log_det[0], n_observed)


def _incomplete_rows(rows: Tensor) -> IncompleteRows:
    if isinstance(rows, Constant):
        is_observed = ~np.isnan(rows.data)
        positions = np.flatnonzero(~is_observed.all(axis=1))
        patterns, missingness, _ = find_patterns(is_observed[positions])
        observed = patterns.astype(float, order="C")
        return IncompleteRows(*map(pt.constant, (positions, observed, missingness.astype(int))))
    # The first row is always taken: PyTensor cannot factorise an empty batch of matrices.
    positions = _AtLeastTheseRows()(pt.isnan(rows).any(axis=1)[:1].set(np.True_))
    observed = 1.0 - pt.isnan(rows[positions]).astype("float64")
    return IncompleteRows(positions, observed, pt.arange(positions.shape[0]))  # each has its own


class _AtLeastTheseRows(Nonzero):
    """The positions at which a vector is true, for a use in which more would only cost time."""


@node_rewriter([_AtLeastTheseRows])
def _take_every_row(fgraph: FunctionGraph, node: Apply) -> list[Tensor]:
    """JAX cannot compile an array whose length depends on the values of the data."""
    return [pt.arange(Shape_i(0)(node.inputs[0]), dtype="int64")]


# This comes after constant folding, which spares the complete rows of data that are frozen.
optdb.register("take_every_row", in2out(_take_every_row), "jax", position=100)


def low_rank(
    residuals: Tensor,
    loadings: Tensor,
    uniquenesses: Tensor,
    observed: Tensor | None = None,
    missingness: Tensor | None = None,
) -> Mahalanobis:
    """The terms, at a cost linear in p. Leading axes of all arguments broadcast.

    `observed` is 0 for the values to leave out, where `residuals` must still be finite. It has a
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
    """The whitened basis of the factors, with exact derivatives up to the third.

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


class Structure(NamedTuple):
    """A group's model for factors of variance 1. `residual_correlation` is (r, r), or None."""

    mean: Tensor
    loadings: Tensor
    factor_correlation: Tensor
    uniquenesses: Tensor
    residual_correlation: Tensor | None


def structure_of(
    matrices: Matrices, correlated: Array, has_paths: bool, variances: Array | None = None
) -> Structure:
    """A group's matrices, rewritten for factors of variance 1.

    `has_paths` is whether any factor loads or is regressed on another. They may form loops.
    `variances` are the diagonal of Z if that is fixed, which keeps it out of the gradient.
    """
    identity = pt.eye(matrices.higher_order.shape[-1])
    covariance = matrices.disturbance_covariance + LEAST_VARIANCE * identity
    factor_mean = matrices.factor_intercepts
    if has_paths:
        effects = pt.linalg.inv(identity - matrices.higher_order)
        covariance, factor_mean = effects @ covariance @ effects.T, effects @ factor_mean
    if has_paths or variances is None:
        factor_sd = pt.sqrt(pt.diagonal(covariance))
    else:
        factor_sd = pt.constant(np.sqrt(variances + LEAST_VARIANCE))

    uniquenesses = pt.maximum(matrices.uniquenesses, LEAST_VARIANCE)
    residual_correlation = None
    if len(correlated):
        sd = pt.sqrt(uniquenesses[correlated])
        off_diagonal = matrices.residual_covariance / pt.outer(sd, sd)
        residual_correlation = np.eye(len(correlated)) + off_diagonal
    return Structure(
        mean=matrices.intercepts + matrices.loadings @ factor_mean,
        loadings=matrices.loadings * factor_sd,
        factor_correlation=covariance / pt.outer(factor_sd, factor_sd),
        uniquenesses=uniquenesses,
        residual_correlation=residual_correlation,
    )


def with_uncorrelated_factors(structure: Structure, correlated: Array) -> tuple[Tensor, Tensor]:
    """Loadings (p, k + r) and uniquenesses with the same Σ. NaN if Φ or Θ is not positive definite.

    The first k columns are Λ chol(Φ). The others carry the residuals' correlations.
    """
    loadings = times_cholesky(structure.loadings, structure.factor_correlation)
    uniquenesses, correlation = structure.uniquenesses, structure.residual_correlation
    if correlation is None:
        return loadings, uniquenesses
    root, left = residuals_as_factors(uniquenesses[correlated], correlation)
    columns = pt.zeros((loadings.shape[0], len(correlated)))[correlated].set(root)
    return pt.concatenate([loadings, columns], axis=1), uniquenesses[correlated].set(left)


def times_cholesky(matrix: Tensor, covariance: Tensor) -> Tensor:
    """`matrix` times the lower Cholesky factor of `covariance`, or NaN if there is none."""

    def product(matrix: Tensor, covariance: Tensor) -> Tensor:
        return matrix @ pt.linalg.cholesky(covariance)

    if matrix.ndim == covariance.ndim == 2:
        return with_kernel(TIMES_CHOLESKY, product, matrix, covariance)
    return product(matrix, covariance)


def cholesky(covariance: Tensor) -> Tensor:
    """The lower Cholesky factor, in a form that Numba compiles sooner than PyTensor's own."""
    return times_cholesky(pt.eye(covariance.shape[-1]), covariance)


def residuals_as_factors(variances: Tensor, correlation: Tensor) -> tuple[Tensor, Tensor]:
    """Loadings (..., r, r) and uniquenesses that give residuals these variances and correlations.

    They follow from R = sI + LLᵀ. Any share s below R's least eigenvalue will do, and 1 / tr R⁻¹
    is below it. Both are NaN if R is not positive definite.
    """
    identity = pt.eye(correlation.shape[-1])
    if correlation.ndim == 2:
        share = 0.5 / with_kernel(TRACE_OF_INVERSE, _trace_of_inverse, correlation)
    else:
        share = 0.5 / _trace_of_inverse(correlation)
    root = cholesky(correlation - share[..., None, None] * identity)
    return pt.sqrt(variances)[..., None] * root, share[..., None] * variances


def _trace_of_inverse(covariance: Tensor) -> Tensor:
    lower, identity = pt.linalg.cholesky(covariance), pt.eye(covariance.shape[-1])
    whitening = pt.linalg.solve_triangular(lower, identity, lower=True, b_ndim=2)
    return pt.sum(whitening**2, axis=(-2, -1))
