"""Recognising a covariance matrix, and checking one that a user gives."""

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.display import listing

# All are on the scale of correlations.
PRINTED_ASYMMETRY = 0.011  # two decimals, rounded one way above the diagonal and the other below
COMPUTED_ASYMMETRY = 1e-6  # what single precision leaves
LOWEST_EIGENVALUE = -1e-8  # what rounding makes of a zero eigenvalue


def refuse_matrix(values: Array) -> None:
    """Raise a ValueError if these "rows" are a symmetric matrix, or one triangle of it."""
    n, p = values.shape
    if n != p or p < 2 or not (values.diagonal() > 0).all():
        return
    values = values.astype(float, copy=False)
    scale = np.sqrt(np.outer(values.diagonal(), values.diagonal()))
    with np.errstate(invalid="ignore"):
        mirrored = np.abs(values - values.T) <= PRINTED_ASYMMETRY * scale
    one_triangle = np.isnan(values) != np.isnan(values.T)
    if (mirrored | one_triangle).all():
        raise ValueError(
            "data is square and symmetric, so it is a covariance or correlation matrix, not rows."
            " Use Moments.from_covariance(S, n_obs), or --n-obs on the command line."
        )


def has_unit_diagonal(matrix: Array) -> bool:
    """Whether it is a correlation matrix, to the precision with which one is computed."""
    return bool(np.abs(matrix.diagonal() - 1).max() < COMPUTED_ASYMMETRY)


def checked_covariance(matrix: Array, names: Names) -> Array:
    """The matrix, made exactly symmetric; or a ValueError that says why it is no covariance."""
    if matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(
            f"S must be square; got shape {matrix.shape}. For rows, use Moments.from_data."
        )
    not_finite = ~np.isfinite(matrix).all(axis=0)
    if not_finite.any():
        raise ValueError(
            f"S has missing or infinite entries for {listing(np.array(names)[not_finite])}. "
            "Fill them in, or give the rows instead."
        )
    scale = np.sqrt(np.where(matrix.diagonal() == 0, 1, np.abs(matrix.diagonal())))
    scaled = matrix / np.outer(scale, scale)
    symmetric = (matrix + matrix.T) / 2
    asymmetry = np.abs(scaled - scaled.T)
    if asymmetry.max() > COMPUTED_ASYMMETRY:
        i, j = np.unravel_index(asymmetry.argmax(), matrix.shape)
        raise ValueError(
            f"S is not symmetric: {listing([names[i], names[j]])} have {matrix[i, j]:g} "
            f"and {matrix[j, i]:g} (smallest eigenvalue of its symmetric part: "
            f"{np.linalg.eigvalsh(symmetric)[0]:.4g}). Correct the entries."
        )
    if np.linalg.eigvalsh(scaled)[0] < LOWEST_EIGENVALUE:
        raise ValueError(
            f"S is not positive definite: its smallest eigenvalue is "
            f"{np.linalg.eigvalsh(symmetric)[0]:.4g}. Check it for typing errors; if it comes "
            "from pairwise deletion, give the rows with their missing cells instead."
        )
    return symmetric
