"""Each observation's density at many points, and its factor scores, from the values it has."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Stack, find_patterns
from fa_pymc.data.tolerances import SINGULAR
from fa_pymc.gaussian.likelihood import MANY_PATTERNS, MOST_SIGNAL, condition
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.point import Point

SMALL_UNIQUENESS = 1e-4  # above it, an expanded square keeps twelve digits

# A row fails to measure a factor if its score's error variance is this many times a complete
# row's, and also large beside the factor's own variance of 1: less so if it skipped every
# variable whose main loading is on that factor.
LOST_PRECISION = 4
LARGE_ERROR, LARGE_ERROR_IF_SKIPPED = 10, 1


class RowTerms(NamedTuple):
    """The terms of n rows at c points. Given its row, the factors are root @ N(location, I)."""

    positions: Array  # (c,): which of the points these are
    log_density: Array  # (c, n)
    distance: Array  # (c, n): rᵀΣ⁻¹r
    location: Array  # (c, n, k)
    root: Array  # (c, n, k, k), or (c, 1, k, k) if all rows observe the same variables


def row_terms(rows: Array, points: Point, offsets: Array | None = None) -> Iterator[RowTerms]:
    """The terms of `rows` (n, p) with NaN, for a chunk of the batch `points` at a time.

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
    powers, (s, p, k) = np.vstack([columns**2, columns]), points.loadings.shape
    constant = observed.sum(axis=1) * np.log(2 * np.pi)
    for some in batches(s, (k + 1) * max(len(rows), observed.size, k * len(missingness)), 2**18):
        loadings, uniquenesses, mean = points.take(some)
        roots, log_dets = _roots(loadings, uniquenesses, observed)
        weights, mean, root = 1 / uniquenesses, mean - center, roots[:, missingness]
        distance = np.hstack([weights, -2 * weights * mean]) @ powers
        distance += ((weights * mean**2) @ observed.T)[:, missingness]
        pull = loadings.mT * weights[:, None]
        if len(observed) == 1:  # one root serves every row, so it can be applied first
            pull = root[:, 0].mT @ pull
        location = (pull.reshape(len(some) * k, p) @ columns).reshape(len(some), k, len(rows))
        location -= ((pull * mean[:, None]) @ observed.T)[..., missingness]
        if len(observed) > 1:
            location = np.vecmat(location.mT, root).mT
        distance -= np.einsum("ckn,ckn->cn", location, location)
        for i in np.flatnonzero(uniquenesses.min(axis=1) < SMALL_UNIQUENESS).tolist():
            factors = np.matvec(root[i], location[i].T)
            errors = np.nan_to_num(rows - center - mean[i] - factors @ loadings[i].T)
            distance[i] = errors**2 @ weights[i] + np.vecdot(factors, factors)
        density = -0.5 * ((constant + log_dets)[:, missingness] + distance)
        yield RowTerms(some, density, distance, location.mT, root)


def _roots(loadings: Array, uniquenesses: Array, observed: Array) -> tuple[Array, Array]:
    """The `root` (c, g, k, k) and `log_det` (c, g) of `condition`, for c points and g patterns.

    With many patterns, elimination takes every [M, I] to [Lᵀ, L⁻¹] at once, for M = LLᵀ.
    """
    (c, p, k), weighted = loadings.shape, loadings / uniquenesses[..., None]
    if len(observed) < MANY_PATTERNS or np.vecdot(weighted, loadings).max() > MOST_SIGNAL:
        parts = condition(loadings[:, None], uniquenesses[:, None], observed)
        return parts.root, parts.log_det
    products = np.einsum("cja,cjb->abcj", weighted, loadings).reshape(-1, p)
    both, own = np.zeros((k, 2 * k, c, len(observed))), np.arange(k)
    both[:, :k] = (products @ observed.T).reshape(both[:, :k].shape)
    both[own, own] += 1
    both[own, k + own] = 1
    log_dets = np.log(uniquenesses) @ observed.T
    for a in range(k):
        log_dets += np.log(both[a, a])
        row = both[a, a : k + a + 1]  # the rest of it is zero
        row /= np.sqrt(both[a, a])
        both[a + 1 :, a : k + a + 1] -= row[1 : k - a, None] * row
    return np.ascontiguousarray(both[:, k:].transpose(2, 3, 1, 0)), log_dets


def terms_at(rows: Array, point: Point) -> RowTerms:
    """`row_terms` for one point, without the leading axis."""
    return RowTerms(*(part[0] for part in next(row_terms(rows, point.as_batch()))))


def stack_of_rows(rows: Array) -> Stack:
    """The stack in which each of the `rows` (n, p) with NaN stands for itself."""
    observed, missingness, counts = find_patterns(~np.isnan(rows))
    return Stack(np.nan_to_num(rows), np.ones(len(rows)), missingness, 1.0 * observed, 1.0 * counts)


def stack_of_moments(mean: Array, root: Array, n_obs: float) -> Stack:
    """Complete observations with exactly this mean, and the covariance matrix rootᵀ root."""
    rows = np.sqrt(n_obs) * np.vstack([mean, root])
    mean_weights, missingness = np.zeros(len(rows)), np.zeros(len(rows), dtype=int)
    mean_weights[0] = np.sqrt(n_obs)
    return Stack(rows, mean_weights, missingness, np.ones((1, len(mean))), np.array([1.0 * n_obs]))


def log_likelihood_parts(stack: Stack, points: Point) -> Array:
    """The log-likelihood (2, s) at many points: the part that μ does not enter, and the rest."""
    s, p, k = points.loadings.shape
    missingness = stack.missingness[:1] if len(stack.counts) == 1 else stack.missingness
    has_mean, found = stack.mean_weights != 0, np.empty((2, s))
    constant = (stack.counts @ stack.observed).sum() * np.log(2 * np.pi)
    for some in batches(s, stack.values.size + (p + k) * k * len(missingness), 2**18):
        loadings, uniquenesses, mean = points.take(some)
        parts = condition(loadings[:, None], uniquenesses[:, None], stack.observed)
        residuals = stack.values - stack.mean_weights[:, None] * mean[:, None]
        regressions = parts.basis @ parts.root.mT
        if len(missingness) == 1:
            factors = residuals @ regressions[:, 0]
        else:
            factors = np.vecmat(residuals, regressions[:, missingness])
        errors = residuals - factors @ loadings.mT
        distances = np.vecdot(errors**2, parts.weights[:, missingness])
        distances += np.vecdot(factors, factors)
        of_scatter = constant + parts.log_det @ stack.counts + distances @ ~has_mean
        found[:, some] = -of_scatter / 2, -distances @ has_mean / 2
    return found


# Factor scores, for one set of estimates.


def regression_scores(rows: Array, matrices: Matrices, correlated: Array) -> Array:
    """E[factors | row] (n, k)."""
    reduction, k = Reduction.of(matrices, correlated), matrices.loadings.shape[1]
    terms = terms_at(rows, reduction.point)
    uncorrelated = np.matvec(terms.root, terms.location)[:, :k]
    root = reduction.effects @ reduction.disturbance_root
    return matrices.factor_mean() + uncorrelated @ root.T


def bartlett_scores(rows: Array, matrices: Matrices, correlated: Array) -> Array:
    """(ΛᵀΘ⁻¹Λ)⁻¹ΛᵀΘ⁻¹(x − μ) (n, k), for factors of variance 1.

    A factor that a row does not measure is NaN there, and counts as residual for the others.
    """
    loadings, (p, k) = matrices.loadings, matrices.loadings.shape
    point = Reduction.of(matrices, correlated).point

    def weighted_loadings(observed: Array) -> Array:
        """Θ⁻¹Λ (g, p, k). The point's columns after the first k carry Θ's covariances."""
        parts = condition(point.loadings[:, k:], point.uniquenesses, observed)
        return parts.weights[..., None] * loadings - parts.basis @ (parts.basis.mT @ loadings)

    if k == 0:
        return np.empty((len(rows), 0))
    complete_errors = _inverse(loadings.T @ weighted_loadings(np.ones((1, p))))[1][0]
    is_main = np.abs(loadings) == np.abs(loadings).max(axis=1, keepdims=True)
    scores = np.empty((len(rows), k))
    for some in batches(len(rows), p * (k + len(correlated))):
        observed, missingness, _ = find_patterns(~np.isnan(rows[some]))
        weighted = weighted_loadings(observed)
        large = np.where(observed @ is_main, LARGE_ERROR, LARGE_ERROR_IF_SKIPPED)
        limits = np.maximum(large, LOST_PRECISION * complete_errors)
        inverse, unmeasured = _inverse_for_measured(loadings.T @ weighted, limits)
        totals = np.vecmat(np.nan_to_num(rows[some] - point.mean), weighted[missingness])
        estimates = np.matvec(inverse[missingness], totals)
        scores[some] = np.where(unmeasured[missingness], np.nan, estimates)
    return matrices.factor_mean() + scores


def _inverse_for_measured(information: Array, limits: Array) -> tuple[Array, Array]:
    """The inverse (g, k, k) once each unmeasured factor has its prior; and those factors (g, k).

    They are given up one at a time, the least informed first, as that can rescue the rest.
    """
    k, own = limits.shape[1], np.linalg.diagonal(information)
    unmeasured = np.isinf(_inverse(information)[1])
    while True:
        inverse, errors = _inverse(information + unmeasured[..., None] * np.eye(k))
        failing = (errors > limits) & ~unmeasured
        if not failing.any():
            return inverse, unmeasured
        unmeasured |= failing & (own == np.where(failing, own, np.inf).min(axis=1, keepdims=True))


def _inverse(information: Array) -> tuple[Array, Array]:
    """A generalised inverse (g, k, k), and its diagonal: infinite for what is not estimable."""
    spread = np.sqrt(np.maximum(np.linalg.diagonal(information), SINGULAR))[..., None]
    values, vectors = np.linalg.eigh(information / (spread * spread.mT))
    is_null = (values < SINGULAR)[:, None, :]
    inverse = vectors / np.where(is_null, np.inf, values[:, None, :]) @ vectors.mT
    inverse /= spread * spread.mT
    is_lost = np.sum(vectors**2 * is_null, axis=-1) > SINGULAR
    return inverse, np.where(is_lost, np.inf, np.linalg.diagonal(inverse))


SCORE_METHODS = {"regression": regression_scores, "bartlett": bartlett_scores}


def determinacy(matrices: Matrices, correlated: Array) -> Array:
    """√diag(ΦΛᵀΣ⁻¹ΛΦ), from the factors' variance given a row, which needs no inverse of Σ."""
    reduction, k = Reduction.of(matrices, correlated), matrices.loadings.shape[1]
    whitened = reduction.point.loadings / np.sqrt(reduction.point.uniquenesses)[:, None]
    given_row = np.linalg.inv(np.eye(whitened.shape[1]) + whitened.T @ whitened)[:k, :k]
    root = reduction.effects @ reduction.disturbance_root
    return np.sqrt(np.maximum(1 - np.vecdot(root @ given_row, root), 0))
