"""Row by row, for many points at once: densities and factor scores."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import find_patterns
from fa_pymc.gaussian.likelihood import condition
from fa_pymc.spec.point import Point

SMALL_UNIQUENESS = 1e-4  # above it, an expanded square keeps twelve digits


class RowTerms(NamedTuple):
    """For c points and n rows. Given its row, the factors are root @ N(location, I)."""

    positions: Array  # (c,): which of the points these are
    log_density: Array  # (c, n)
    distance: Array  # (c, n): rᵀΣ⁻¹r
    location: Array  # (c, n, k)
    root: Array  # (c, n, k, k), or (c, 1, k, k) if all rows observe the same cells


def row_terms(rows: Array, points: Point, offsets: Array | None = None) -> Iterator[RowTerms]:
    """For `rows` (n, p) with NaN, a chunk of the batch `points` at a time.

    `offsets` (s, n, p) are added to each point's mean, if it differs by row.
    The square is expanded so that a whole chunk is a few matrix products. That loses digits in
    proportion to 1/ψ, so where ψ is small the distance is taken again as a sum of squares.
    """
    if offsets is not None:
        for i, offset in enumerate(offsets):
            only = np.array([i])
            yield next(row_terms(rows - offset, points.take(only)))._replace(positions=only)
        return
    observed, missingness, _ = find_patterns(~np.isnan(rows))
    missingness = missingness[:1] if len(observed) == 1 else missingness
    center = points.mean.mean(axis=0)
    columns = np.nan_to_num(rows - center).T
    squares, (s, p, k) = columns**2, points.loadings.shape
    constant = observed.sum(axis=1) * np.log(2 * np.pi)
    for some in batches(s, (k + 1) * max(len(rows), observed.size, k * len(missingness)), 2**18):
        loadings, uniquenesses, mean = points.take(some)
        parts = condition(loadings[:, None], uniquenesses[:, None], observed)
        weights, mean, root = 1 / uniquenesses, mean - center, parts.root[:, missingness]
        distance = weights @ squares - 2 * (weights * mean) @ columns
        distance += ((weights * mean**2) @ observed.T)[:, missingness]
        pull = loadings.mT * weights[:, None]
        drawn = (pull.reshape(len(some) * k, p) @ columns).reshape(len(some), k, len(rows))
        drawn -= ((pull * mean[:, None]) @ observed.T)[..., missingness]
        location = root[:, 0].mT @ drawn if len(observed) == 1 else np.vecmat(drawn.mT, root).mT
        distance -= np.einsum("ckn,ckn->cn", location, location)
        for i in np.flatnonzero(uniquenesses.min(axis=1) < SMALL_UNIQUENESS).tolist():
            factors = np.matvec(root[i], location[i].T)
            errors = np.nan_to_num(rows - center - mean[i] - factors @ loadings[i].T)
            distance[i] = errors**2 @ weights[i] + np.vecdot(factors, factors)
        density = -0.5 * ((constant + parts.log_det)[:, missingness] + distance)
        yield RowTerms(some, density, distance, location.mT, root)


def terms_at(rows: Array, point: Point) -> RowTerms:
    """`row_terms` for one point, without the leading axis."""
    return RowTerms(*(part[0] for part in next(row_terms(rows, point.as_batch()))))
