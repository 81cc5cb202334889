"""The t models that a fit is tested against: with any scale matrix, or with a diagonal one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.data.tolerances import SINGULAR
from fa_pymc.families.student.likelihood import StudentLikelihood, StudentTerms
from fa_pymc.gaussian.likelihood import evaluate, score_matrix
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.point import Point
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT
from fa_pymc.spec.table import Cells

MOST_STEPS = 1000
LEVEL = 1e-10  # a step that gains less than this in ℓ per row is the last


class Unrestricted(NamedTuple):
    """On the standardised scale. ℓ is NaN if no maximum was reached."""

    log_likelihood: float
    means: Array  # (groups, p)
    scales: Array  # (groups, p, p)


def fit_unrestricted(
    stacks: Sequence[Stack], starts: Point, diagonal: bool, nu: float | None
) -> Unrestricted:
    """The maximum by EM from each group's point in `starts`; without `nu`, at the best ν.

    Dividing Σ by the mean weight, which is 1 at the maximum, makes it several times faster (Kent,
    Tyler and Vardi, 1994).
    """
    means, p = starts.mean.copy(), starts.mean.shape[1]
    kept = np.eye(p) if diagonal else np.ones((p, p))
    scales = kept * (
        starts.loadings @ starts.loadings.mT + starts.uniquenesses[:, None] * np.eye(p)
    )
    n_obs, height = sum(len(stack.values) for stack in stacks), -np.inf
    for _ in range(MOST_STEPS):
        points = [_as_point(mean, scale) for mean, scale in zip(means, scales)]
        if min((point.uniquenesses / point.variances()).min() for point in points) < SINGULAR:
            break
        terms = StudentTerms.at(stacks, points, nu)
        before, height = height, float(terms.log_likelihoods.sum())
        if height - before < LEVEL * n_obs:
            return Unrestricted(height, means, scales)
        for group, (stack, point) in enumerate(zip(terms.weighted_stacks, points)):
            scale, weights = scales[group], stack.mean_weights**2
            means[group] += scale @ evaluate(stack, point)[1].mean / weights.sum()
            updated = scale + kept * (scale @ score_matrix(stack, point) @ scale)
            scales[group] = (updated + updated.T) / (2 * weights.sum() / stack.counts.sum())
        progress.tick()
    return Unrestricted(np.nan, means, scales)


def unrestricted_trace(
    objective: StudentLikelihood,
    terms: StudentTerms,
    found: Unrestricted,
    diagonal: bool,
    has_nu: bool,
) -> float:
    """tr(A⁻¹B), for the observed information A and the score's covariance B, where `terms` are."""
    p, parts = found.means.shape[1], []
    for group, (mean, scale) in enumerate(zip(found.means, found.scales)):
        observed = terms.stacks[group].observed
        is_free = np.eye(p) if diagonal else np.triu(observed.T @ observed)
        moves = _moments_as_cells(mean, scale, *np.nonzero(is_free))
        information = objective.cell_information(terms, group, moves)
        parts.append((information, objective.cell_score_covariance(terms.nu, group, moves)))

    def with_shared_nu(blocks: Sequence[Array]) -> Array:
        of_cells = block_diag(*(block[:-1, :-1] for block in blocks))
        if not has_nu:
            return of_cells
        border = np.concatenate([block[-1, :-1] for block in blocks])
        return np.block([[of_cells, border[:, None]], [border, sum(b[-1, -1] for b in blocks)]])

    information, covariance = map(with_shared_nu, zip(*parts))
    return float(np.trace(np.linalg.solve(information, covariance)))


def terms_at(stacks: Sequence[Stack], found: Unrestricted, nu: float | None) -> StudentTerms:
    return StudentTerms.at(stacks, list(map(_as_point, found.means, found.scales)), nu)


def _moments_as_cells(mean: Array, scale: Array, first: Array, second: Array) -> CellDerivatives:
    """The derivatives of a model without factors, whose cells are Σ[first, second] and μ."""
    p = len(mean)
    row, column = np.append(first, np.arange(p)), np.append(second, np.arange(p))
    op = np.repeat([COVARIANCE, INTERCEPT], [len(first), p])
    matrices = Matrices(
        loadings=np.empty((p, 0)),
        higher_order=np.empty((0, 0)),
        disturbance_covariance=np.empty((0, 0)),
        uniquenesses=scale.diagonal(),
        residual_covariance=scale - np.diag(scale.diagonal()),
        intercepts=mean,
        factor_intercepts=np.empty(0),
    )
    return CellDerivatives.at(matrices, np.arange(p), Cells(op, np.zeros_like(row), row, column))


def _as_point(mean: Array, scale: Array) -> Point:
    """Any Σ as p factors, with half of the least eigenvalue of its correlations left for ψ."""
    spread = np.sqrt(scale.diagonal())
    values, vectors = np.linalg.eigh(scale / np.outer(spread, spread))
    share = max(values[0] / 2, 0)
    loadings = spread[:, None] * vectors * np.sqrt(np.maximum(values - share, 0))
    return Point(loadings, share * spread**2, mean.copy())
