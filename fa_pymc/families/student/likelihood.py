"""The t log-likelihood of rows in groups, which share one ν.

Its gradient in μ and Σ is the Gaussian one, once each row's residual is multiplied by the root of
its weight. So the Gaussian code does the work, on such a weighted `Stack`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.blocks import find_patterns
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.families.student.tails import Distances, best_nu
from fa_pymc.gaussian.likelihood import condition, split_rows
from fa_pymc.spec.point import Point


def stack_of_rows(rows: Array, units: Standardized) -> Stack:
    """Rows (n, p) with NaN on the scale of `units`, each standing for itself."""
    observed, missingness, counts = find_patterns(~np.isnan(rows))
    values = np.nan_to_num((rows - units.center) / units.scale)
    return Stack(values, np.ones(len(rows)), missingness, 1.0 * observed, 1.0 * counts)


def weighted(stack: Stack, weights: Array) -> Stack:
    roots = np.sqrt(weights)
    return stack._replace(values=stack.values * roots[:, None], mean_weights=roots)


@dataclass(frozen=True, eq=False)
class StudentTerms:
    """Each group's rows at its own μ and Σ. `log_dets` are the sums over them of log|Σ|."""

    stacks: Sequence[Stack]
    distances: list[Distances]
    log_dets: list[float]
    nu: float

    @classmethod
    def at(
        cls,
        stacks: Sequence[Stack],
        points: Sequence[Point],
        nu: float | None = None,
        has_prior: bool = False,
    ) -> "StudentTerms":
        """By default at the ν that is best for these points."""
        distances, log_dets = [], []
        for stack, point in zip(stacks, points):
            parts = condition(point.loadings, point.uniquenesses, stack.observed)
            residuals = stack.residuals(point.mean)
            squared = split_rows(residuals, point.loadings, parts, stack.missingness)[2]
            distances.append(Distances(squared, stack.observed.sum(axis=1)[stack.missingness]))
            log_dets.append(float(stack.counts @ parts.log_det))
        if nu is None:
            nu = best_nu(Distances(*map(np.concatenate, zip(*distances))), has_prior)
        return cls(stacks, distances, log_dets, nu)

    @property
    def log_likelihoods(self) -> Array:
        """(groups,)."""
        of_rows = [own.log_density(self.nu).sum() for own in self.distances]
        return np.array(of_rows) - np.array(self.log_dets) / 2

    @cached_property
    def weights(self) -> list[Array]:
        return [own.weights(self.nu) for own in self.distances]

    @property
    def weighted_stacks(self) -> tuple[Stack, ...]:
        return tuple(map(weighted, self.stacks, self.weights))
