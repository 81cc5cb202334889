"""The `factor_covariance` Φ and `residual_covariance` Θ of a user's factor block.

Σ = ΛΦΛᵀ + diag(ψ) + Θ is rewritten for uncorrelated factors and residuals, so the densities and
random draws need no other form. Where Φ or diag(ψ) + Θ is no covariance matrix, the rewritten
uniquenesses are NaN, and the log density is −∞.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rvs_in_graph
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.graph.likelihood import residuals_as_factors, times_cholesky
from fa_pymc.model.user_model import initial_point

# Relative to the variances: products of matrices in single precision are no more exact.
MATRIX_ROUNDING = 1e-5
VANISHING = np.float64(1e-100)  # stands in for a factor variance of zero, in any units


def absorb_factor_covariance(
    loadings: Tensor, uniquenesses: Tensor, given: Any
) -> tuple[Tensor, Tensor]:
    """Λ chol(Φ) and ψ. Φ may be singular, as when a variance is 0 or a correlation is 1."""
    covariance, _ = _as_matrix(given, "factor_covariance", loadings.shape[-1], "column")
    variances = pt.diagonal(covariance, axis1=-2, axis2=-1)
    ridge = pt.eye(covariance.shape[-1]) * (LEAST_VARIANCE * variances + VANISHING)[..., None]
    loadings = times_cholesky(loadings, (covariance + covariance.mT) / 2 + ridge)
    is_proper = _is_symmetric(covariance, variances) & pt.isfinite(loadings).all(axis=(-2, -1))
    return loadings, pt.switch(is_proper[..., None], uniquenesses, np.nan)


def absorb_residual_covariance(
    loadings: Tensor, uniquenesses: Tensor, given: Any
) -> tuple[Tensor, Tensor]:
    """Λ with p more columns, which carry Θ, and what they leave of ψ."""
    covariance, example = _as_matrix(given, "residual_covariance", loadings.shape[-2], "row")
    if example is not None:
        on_diagonal = np.abs(np.linalg.diagonal(example)).max(initial=0)
        if on_diagonal > MATRIX_ROUNDING * np.abs(example).max(initial=0) + LEAST_VARIANCE:
            raise ValueError(
                "residual_covariance must have a zero diagonal, since the residual variances are "
                "the uniquenesses. For a whole covariance matrix R, give uniquenesses=pt.diag(R) "
                "and residual_covariance=R - pt.diag(pt.diag(R))."
            )
    sd = pt.sqrt(uniquenesses)
    scaled = covariance / (sd[..., None] * sd[..., None, :])
    diagonal, identity = pt.diagonal(scaled, axis1=-2, axis2=-1), pt.eye(covariance.shape[-1])
    is_proper = _is_symmetric(scaled, 1 + diagonal) & (abs(diagonal) <= MATRIX_ROUNDING).all(-1)
    columns, left = residuals_as_factors(uniquenesses, identity + (scaled + scaled.mT) / 2)
    parts = [pt.atleast_Nd(x, n=max(loadings.ndim, columns.ndim)) for x in (loadings, columns)]
    loadings = pt.concat_with_broadcast(parts, axis=-1)
    return loadings, pt.switch(is_proper[..., None], left, np.nan)


def _is_symmetric(matrix: Any, scales: Any) -> Any:
    """Whether each matrix (..., m, m) is symmetric, for rows of about these sizes (..., m)."""
    allowed = MATRIX_ROUNDING * (abs(scales)[..., None] + abs(scales)[..., None, :])
    return (abs(matrix - matrix.mT) <= allowed).all(axis=(-2, -1))


def _as_matrix(given: Any, name: str, size: Tensor, axis: str) -> tuple[Tensor, Array | None]:
    """A symmetric matrix with `size` rows, and one of its values if that can be had."""
    matrix = pt.as_tensor(given).astype("float64")
    example, n_rows = _examples(matrix, size)
    if n_rows is None:
        [n_rows] = _examples(size)
    shape = matrix.type.shape if example is None else example.shape
    lengths = {*shape[-2:], None if n_rows is None else int(n_rows)} - {None}
    if matrix.ndim < 2 or len(lengths) > 1:
        wanted = "square" if n_rows is None else f"{n_rows} × {n_rows}"
        raise ValueError(
            f"{name} must be a {wanted} matrix, with a row for each {axis} of loadings; got the "
            f"shape {shape}."
        )
    if example is None or not np.isfinite(example).all():
        return matrix, None
    if not _is_symmetric(example, np.abs(example).max(axis=-1, initial=0)).all():
        raise ValueError(
            f"{name} must be symmetric. For a Cholesky factor L, such as pm.LKJCorr's, give "
            "L @ L.T. For covariances set in one triangle T, give T + T.T."
        )
    return matrix, example


def _examples(*tensors: Tensor) -> list[Any]:
    """The tensors' values at a jittered start of the model, which show shapes and fixed zeros.

    They are None if they depend on inputs or random variables that are not the model's.
    """
    model, point, outputs = pm.Model.get_context(error_if_none=False), {}, list(tensors)
    if model is not None and rvs_in_graph(outputs):
        outputs = model.replace_rvs_by_values(outputs)
        start = initial_point(model, 0, jitter_rvs=set(model.free_RVs))
        point = {value: start[value.name] for value in model.value_vars}
    if rvs_in_graph(outputs) or not set(explicit_graph_inputs(outputs)) <= set(point):
        return [None] * len(tensors)
    function = pytensor.function(list(point), outputs, "FAST_COMPILE", on_unused_input="ignore")
    with np.errstate(all="ignore"):
        return function(*point.values())
