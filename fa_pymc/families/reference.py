"""What `verify` holds an implementation to: dense formulas, and finite differences of them.

Both engines read the data through one `Stack`, so they would agree on a faulty one. The dense
formulas use `scipy.stats` and the whole of Σ, on the data as the user gave them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, stats

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Block
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.point import Point
from fa_pymc.spec.syntax import COVARIANCE, DEGREES_OF_FREEDOM, INTERCEPT, LOADING, SCALE, THRESHOLD

type ValueAndGradient = Callable[[Array], tuple[float, Array]]
type RowDensity = Callable[[Array, Array, Array], Array]  # of rows, given μ and Σ's Cholesky factor

N_POINTS = 3  # at which each formula is tried
MOST_OPERATIONS = 2e10  # of the factorisations in one evaluation: about a second
# Dense arithmetic loses as many digits as Σ is ill-conditioned, or as the means exceed the spread.
# Up to this ratio the loss is within the tolerance for values; beyond it, it is allowed for.
HARMLESS_RATIO = 1e6
FIVE_POINT_STEP = 1e-3  # in standard deviations; the error is of its fourth power
KINDS = {
    LOADING: "loadings",
    COVARIANCE: "covariances",
    INTERCEPT: "mean",
    DEGREES_OF_FREEDOM: "nu",
    THRESHOLD: "thresholds",
    SCALE: "scale factors",
}


class Check(NamedTuple):
    """A check that has a verdict of its own: a sentence on it, and a clause if it has failed."""

    summary: str
    failure: str = ""


@dataclass(frozen=True)
class Errors:
    """Relative errors by what was checked, which become the tables of a `Verification`."""

    values: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, pd.Series] = field(default_factory=dict)
    differences: dict[str, float] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()

    def __or__(self, other: "Errors") -> "Errors":
        return Errors(
            values=self.values | other.values,
            gradients=self.gradients | other.gradients,
            differences=self.differences | other.differences,
            checks=self.checks + other.checks,
        )


class ReferenceValue(NamedTuple):
    """A value, and the size against which a difference from it is to be judged."""

    value: float
    size: float

    @classmethod
    def total(cls, parts: "list[ReferenceValue]") -> "ReferenceValue":
        return cls(sum(part.value for part in parts), sum(part.size for part in parts))

    def error_of(self, value: float) -> float:
        return abs(value - self.value) / self.size

    def plus(self, constant: float | Array) -> "ReferenceValue":
        return ReferenceValue(self.value + float(constant), self.size)


def normal_log_density(rows: Array, mean: Array, lower: Array) -> Array:
    return stats.multivariate_normal(mean, stats.Covariance.from_cholesky(lower)).logpdf(rows)


@dataclass(frozen=True, eq=False)
class RawData:
    """A group's rows (n, p) with NaN and their weights, and blocks given only by their moments."""

    rows: Array
    weights: Array
    blocks: tuple[Block, ...] = ()

    @classmethod
    def of(cls, rows: Array, blocks: tuple[Block, ...] = ()) -> "RawData":
        return cls(rows, np.ones(len(rows)), blocks)

    @property
    def counts(self) -> Array:
        """The number of values in each column."""
        in_blocks = sum(block.count * block.observed for block in self.blocks)
        return self.weights @ ~np.isnan(self.rows) + in_blocks

    @property
    def is_affordable(self) -> bool:
        patterns = [observed for observed, _ in self._rows_by_pattern]
        patterns += [block.observed for block in self.blocks]
        return sum(float(observed.sum()) ** 3 / 3 for observed in patterns) <= MOST_OPERATIONS

    def part(self, n_rows: int, n_columns: int) -> "RawData":
        """At most so many evenly spaced rows, and the first columns."""
        spacing = max(-(-len(self.rows) // n_rows), 1)
        rows, blocks = self.rows[::spacing, :n_columns], []
        for block in self.blocks:
            observed = block.observed[:n_columns]
            if q := int(observed.sum()):
                blocks.append(
                    Block(observed, block.count, block.mean[:q], block.covariance[:q, :q])
                )
        has_values = ~np.isnan(rows).all(axis=1)
        return RawData(rows[has_values], self.weights[::spacing][has_values], tuple(blocks))

    def of_columns(self, columns: list[int]) -> "RawData":
        """The data of these columns, which have no missing values."""
        blocks = []
        for block in self.blocks:
            at = np.cumsum(block.observed)[columns] - 1
            moments = block.mean[at], block.covariance[np.ix_(at, at)]
            blocks.append(Block(block.observed[columns], block.count, *moments))
        return RawData(self.rows[:, columns], self.weights, tuple(blocks))

    def log_likelihood(
        self,
        mean: Array,
        covariance: Array,
        log_density: RowDensity = normal_log_density,
        covariates: tuple[int, ...] = (),
    ) -> ReferenceValue:
        """ℓ in the data's units. Blocks and covariates are normal; `log_density` is given those."""
        value = size = 0.0
        for observed, n_rows, part, lower in self._parts(mean, covariance, log_density, covariates):
            spread = np.sqrt(covariance.diagonal()[observed])
            ratio = max(
                np.max(spread / lower.diagonal()) ** 2, np.max(abs(mean[observed]) / spread)
            )
            value += part
            size += max(abs(part), n_rows * len(lower)) * max(1, ratio / HARMLESS_RATIO)
        return ReferenceValue(value, size)

    def _parts(
        self, mean: Array, covariance: Array, log_density: RowDensity, covariates: tuple[int, ...]
    ) -> Iterator[tuple[Array, float, float, Array]]:
        """Each pattern's columns, its number of rows, their ℓ and its Σ's Cholesky factor."""
        q = len(covariates)
        for is_observed, positions in self._rows_by_pattern:
            observed = np.array(
                [*covariates, *np.setdiff1d(np.flatnonzero(is_observed), covariates)], dtype=int
            )
            lower, total = np.linalg.cholesky(covariance[np.ix_(observed, observed)]), 0.0
            for some in batches(len(positions), len(mean)):
                rows, weights = self.rows[positions[some]], self.weights[positions[some]]
                x, y = np.hsplit(rows[:, observed] - mean[observed], [q])
                if x.size:
                    total += np.sum(weights * normal_log_density(x, np.zeros(q), lower[:q, :q]))
                    y = y - x @ np.linalg.solve(lower[:q, :q].T, lower[q:, :q].T)
                if y.size:
                    total += np.sum(weights * log_density(y, np.zeros(y.shape[1]), lower[q:, q:]))
            yield observed, len(positions), total, lower
        for block in self.blocks:
            # Rows with mean x̄ and covariance S have ℓ = n [log N(x̄; μ, Σ) − ½ tr(Σ⁻¹S)].
            lower = np.linalg.cholesky(covariance[np.ix_(block.observed, block.observed)])
            trace = np.trace(linalg.cho_solve((lower, True), block.covariance))
            at_mean = float(np.sum(normal_log_density(block.mean, mean[block.observed], lower)))
            yield block.observed, block.count, block.count * (at_mean - trace / 2), lower

    @cached_property
    def _rows_by_pattern(self) -> list[tuple[Array, Array]]:
        """The observed columns of each pattern, and the positions of its rows."""
        is_observed = ~np.isnan(self.rows)
        is_complete = is_observed.all(axis=1)
        positions: dict[bytes, list[int]] = {}
        for i in np.flatnonzero(~is_complete).tolist():
            positions.setdefault(is_observed[i].tobytes(), []).append(i)
        groups = [np.flatnonzero(is_complete), *map(np.array, positions.values())]
        return [(is_observed[group[0]], group) for group in groups if len(group)]


@dataclass(frozen=True, eq=False)
class AnalyticScore:
    """The gradient that was derived by hand, to which PyTensor's are held.

    Attributes
    ----------
    kinds : array
        What each parameter is, such as "loadings". Errors are reported by kind.
    units : callable
        For each parameter, the unit in which the terms of its score are of size `n_obs`.
    """

    score: Callable[[Array], Array]
    kinds: Array
    units: Callable[[Array], Array]
    n_obs: int

    @classmethod
    def of(cls, problem: Problem) -> "AnalyticScore":
        first = problem.table.cells.take(problem.table.first_cells)
        kinds = np.array([KINDS[op] for op in first.op.tolist()], dtype=object)
        kinds[first.is_variance & (first.row < problem.table.n_variables)] = "uniquenesses"

        def units(theta: Array) -> Array:
            natural = problem.natural_units(theta)
            if not problem.can_rotate:
                return natural
            return np.append(point_units(problem.point_at(theta)), natural[problem.n_structural :])

        return cls(lambda theta: problem.log_density(theta)[1], kinds, units, problem.data.n_obs)

    def errors_of(self, density: ValueAndGradient, points: Sequence[Array]) -> pd.Series:
        """The largest difference from the score, by kind of parameter.

        It is relative to the largest entry of that kind or, where those vanish, to the terms that
        cancel in them.
        """
        errors: dict[str, list[float]] = {kind: [] for kind in self.kinds.tolist()}
        for point in points:
            units = self.units(point)
            got, expected = density(point)[1] * units, self.score(point) * units
            for kind, found in errors.items():
                chosen = self.kinds == kind
                size = np.abs(expected[chosen]).max(initial=self.n_obs)
                found.append(np.abs(got - expected)[chosen].max() / size)
        return pd.Series({kind: worst(found) for kind, found in errors.items()})


def point_units(point: Point) -> Array:
    """The units in which a point's scores, whose terms are like n/√ψ and n/ψ, are of size n."""
    return point.unravel(np.ones(point.ravel().size)).rescaled(np.sqrt(point.uniquenesses)).ravel()


def random_point(p: int, k: int, rng: np.random.Generator) -> Point:
    """A point far from any optimum, where a gradient that is wrong has no reason to vanish."""
    return Point(rng.normal(0, 0.6, (p, k)), rng.uniform(0.1, 1.5, p), rng.normal(0, 0.5, p))


def five_point[T: (float, Array)](at_step: Callable[[float], T]) -> T:
    """A function's derivative at 0, by central differences."""
    near = at_step(FIVE_POINT_STEP) - at_step(-FIVE_POINT_STEP)
    far = at_step(2 * FIVE_POINT_STEP) - at_step(-2 * FIVE_POINT_STEP)
    return (8 * near - far) / (12 * FIVE_POINT_STEP)


def worst(errors: Sequence[float]) -> float:
    """The largest error, counting NaN as infinite."""
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))
