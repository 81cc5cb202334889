"""The third witness: `scipy.stats` with a dense Σ, on the data as the user gave them.

Both engines read the data through one `Stack`, so they would agree on a faulty one. The witness
never sees it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, stats

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Block

MOST_OPERATIONS = 2e10  # of the factorisations in one evaluation: about a second
# Dense arithmetic loses as many digits as Σ is ill-conditioned, or as the means dwarf the spread.
# Up to this ratio the loss is within the tolerance for values; beyond it, it is allowed for.
HARMLESS_RATIO = 1e6


class Testimony(NamedTuple):
    """A value, and the size against which a difference from it is to be judged."""

    value: float
    size: float

    @classmethod
    def total(cls, parts: "list[Testimony]") -> "Testimony":
        return cls(sum(part.value for part in parts), sum(part.size for part in parts))

    def error_of(self, value: float) -> float:
        return abs(value - self.value) / self.size

    def plus(self, constant: float | Array) -> "Testimony":
        return Testimony(self.value + float(constant), self.size)


@dataclass(frozen=True, eq=False)
class Witness:
    """Rows (n, p) with NaN in the missing cells, and blocks given as means and covariances."""

    rows: Array
    blocks: tuple[Block, ...] = ()

    @property
    def counts(self) -> Array:
        """The number of values in each column."""
        in_blocks = sum(block.count * block.observed for block in self.blocks)
        return np.sum(~np.isnan(self.rows), axis=0) + in_blocks

    @property
    def is_affordable(self) -> bool:
        patterns = [observed for observed, _ in self.rows_by_pattern]
        patterns += [block.observed for block in self.blocks]
        return sum(float(observed.sum()) ** 3 / 3 for observed in patterns) <= MOST_OPERATIONS

    def part(self, n_rows: int, n_columns: int) -> "Witness":
        """At most so many evenly spaced rows, and the first columns."""
        rows = self.rows[:: max(-(-len(self.rows) // n_rows), 1), :n_columns]
        blocks = []
        for block in self.blocks:
            observed = block.observed[:n_columns]
            if q := int(observed.sum()):
                blocks.append(
                    Block(observed, block.count, block.mean[:q], block.covariance[:q, :q])
                )
        return Witness(rows[~np.isnan(rows).all(axis=1)], tuple(blocks))

    def log_likelihood(self, mean: Array, covariance: Array) -> Testimony:
        """ℓ under N(mean, covariance), in the data's units."""
        value = size = 0.0
        for observed, n_rows, part, lower in self._parts(mean, covariance):
            spread = np.sqrt(covariance.diagonal()[observed])
            ratio = max(
                np.max(spread / lower.diagonal()) ** 2, np.max(abs(mean[observed]) / spread)
            )
            value += part
            size += max(abs(part), n_rows * observed.sum()) * max(1, ratio / HARMLESS_RATIO)
        return Testimony(value, size)

    def _parts(self, mean: Array, covariance: Array) -> Iterator[tuple[Array, float, float, Array]]:
        """Each pattern's columns, its number of rows, their ℓ and its Σ's Cholesky factor."""

        def marginal(observed: Array) -> tuple[stats.rv_continuous, Array]:
            lower = np.linalg.cholesky(covariance[np.ix_(observed, observed)])
            factorised = stats.Covariance.from_cholesky(lower)
            return stats.multivariate_normal(mean[observed], factorised), lower

        for observed, positions in self.rows_by_pattern:
            normal, lower = marginal(observed)
            total = 0.0
            for some in batches(len(positions), len(mean)):
                total += np.sum(normal.logpdf(self.rows[np.ix_(positions[some], observed)]))
            yield observed, len(positions), total, lower
        for block in self.blocks:
            # Rows with mean x̄ and covariance S have ℓ = n [log N(x̄; μ, Σ) − ½ tr(Σ⁻¹S)].
            normal, lower = marginal(block.observed)
            trace = np.trace(linalg.cho_solve((lower, True), block.covariance))
            per_row = float(np.sum(normal.logpdf(block.mean))) - trace / 2
            yield block.observed, block.count, block.count * per_row, lower

    @cached_property
    def rows_by_pattern(self) -> list[tuple[Array, Array]]:
        """The observed columns of each pattern, and the positions of its rows."""
        is_observed = ~np.isnan(self.rows)
        is_complete = is_observed.all(axis=1)
        positions: dict[bytes, list[int]] = {}
        for i in np.flatnonzero(~is_complete).tolist():
            positions.setdefault(is_observed[i].tobytes(), []).append(i)
        groups = [np.flatnonzero(is_complete), *map(np.array, positions.values())]
        return [(is_observed[group[0]], group) for group in groups if len(group)]
