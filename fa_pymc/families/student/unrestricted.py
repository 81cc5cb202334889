"""The t models that a fit is tested against: with any scale matrix, or with a diagonal one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.data.tolerances import SINGULAR
from fa_pymc.families.student.likelihood import StudentTerms
from fa_pymc.gaussian.likelihood import evaluate, score_matrix
from fa_pymc.spec.point import Point

MOST_STEPS = 1000
LEVEL = 1e-10  # a step that gains less than this in ℓ per row is the last


class Unrestricted(NamedTuple):
    """On the standardised scale. ℓ is NaN if no maximum was reached."""

    log_likelihood: float
    means: Array  # (groups, p)
    scales: Array  # (groups, p, p)


def fit_unrestricted(stacks: Sequence[Stack], starts: Point, diagonal: bool) -> Unrestricted:
    """By EM from each group's point in `starts`, with the best ν at every step.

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
        terms = StudentTerms.at(stacks, points)
        before, height = height, float(terms.log_likelihoods.sum())
        if height - before < LEVEL * n_obs:
            return Unrestricted(height, means, scales)
        for group, (stack, point) in enumerate(zip(terms.weighted_stacks, points)):
            scale, weights = scales[group], terms.weights[group]
            means[group] += scale @ evaluate(stack, point)[1].mean / weights.sum()
            updated = scale + kept * (scale @ score_matrix(stack, point) @ scale)
            scales[group] = (updated + updated.T) / (2 * weights.mean())
        progress.tick()
    return Unrestricted(np.nan, means, scales)


def _as_point(mean: Array, scale: Array) -> Point:
    """Any Σ as p factors, with half of the least eigenvalue of its correlations left for ψ."""
    spread = np.sqrt(scale.diagonal())
    values, vectors = np.linalg.eigh(scale / np.outer(spread, spread))
    share = max(values[0] / 2, 0)
    loadings = spread[:, None] * vectors * np.sqrt(np.maximum(values - share, 0))
    return Point(loadings, share * spread**2, mean.copy())
