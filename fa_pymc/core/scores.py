"""Factor scores at one point."""

import numpy as np

from fa_pymc.core.likelihood import row_terms
from fa_pymc.core.point import Point
from fa_pymc.data.arrays import Array


def factor_scores(rows: Array, point: Point, bartlett: bool) -> Array:
    """E[factors | row] (n, k), or Bartlett's scores, which undo its shrinkage."""
    _, _, factors, root = next(row_terms(rows, point.as_batch()))
    if not bartlett:
        return factors[0]
    # With posterior covariance C, the expectation is (I − C) times the least-squares estimate.
    gains, axes = np.linalg.eigh(np.eye(factors.shape[-1]) - root[0] @ root[0].mT)
    gains = np.where(gains > 1e-10, gains, np.nan)
    return np.matvec(axes, np.vecmat(factors[0], axes) / gains)
