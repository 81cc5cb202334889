"""The observable moments of a user's model as a function of x, and PyTensor's Jacobian of them."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.tolerances import NEGATIVE_BY_ROUNDING
from fa_pymc.model.moments.likelihood import Likelihood
from fa_pymc.model.moments.variables import Variables
from fa_pymc.model.moments.vectorize import batched, batched_pullback

SIZES = (0.35, 0.9)  # of generic values
SHRINKAGE, MOST_TRIES = 0.85, 40  # loadings and covariances shrink until the model is proper
NUDGE = 1e-3  # the relative change in a coordinate that shows what it affects
ROUNDING = 1e-11  # a relative change below this is none
INDEPENDENT = 1e-9  # a pattern over the rows that adds less than this to the others is none
FAINTEST = 1e-3  # one that adds less, as year² does to year, is magnified to this size
BATCH_VALUES = 4_000_000  # the most in one array of a batch


class Part(NamedTuple):
    """The means, the covariances or the log ν (..., e) of an observed variable.

    Entry e belongs to the columns `first[e]` and `second[e]`, and has their units to this `power`.
    """

    values: Tensor
    block: int
    first: Array
    second: Array
    power: float

    @property
    def is_degrees_of_freedom(self) -> bool:
        """Only log ν has no units."""
        return self.power == 0

    @property
    def is_covariance(self) -> bool:
        """Only covariances have squared units."""
        return self.power == 2


class Reduction(NamedTuple):
    """What can be observed of a part: some of its entries, or weighted sums of them over rows."""

    kept: Array
    weights: Array | None = None  # (sums, rows)
    is_seen: Array | None = None  # (rows, kept)


class MomentGraph:
    """`is_used` marks the coordinates of x that affect the distribution of the observed variables.

    Moments that differ by row enter as a few weighted sums, which keep all that the rows tell.
    """

    def __init__(self, likelihood: Likelihood, variables: Variables) -> None:
        self.likelihood, self.variables = likelihood, variables
        parts, matrices = [], []
        for block, observed in enumerate(likelihood.observed):
            columns = np.arange(observed.is_seen.shape[-1])
            first, second = np.tril_indices(len(columns))
            flat = observed.covariance.reshape((*observed.covariance.shape[:-2], len(columns) ** 2))
            parts += [
                Part(observed.mean + np.zeros(len(columns)), block, columns, columns, 1),
                Part(flat[..., first * len(columns) + second], block, first, second, 2),
            ]
            if observed.nu is not None:
                parts.append(
                    Part(pt.log(observed.nu)[..., None], block, columns[:1], columns[:1], 0)
                )
            matrices += [observed.covariance, observed.uniquenesses]
        outputs = variables.in_x([*(part.values for part in parts), *matrices])
        self._parts = [part._replace(values=values) for part, values in zip(parts, outputs)]
        self._everything = batched(variables.x, outputs)

        start = self.generic(np.random.default_rng(0), 0.0, np.ones(variables.x.type.shape))
        if start is None:
            raise ValueError(
                "identify found no values at which this model's covariance matrices are positive "
                "definite and its means are finite. Check that the model allows such values."
            )
        self.start = start
        self.centers = variables.centers([part.values for part in parts], np.outer([1, 2], start))
        self.is_used, self._reductions = self._explore(start)
        self._reduced = list(map(self._reduce, self._parts, self._reductions))
        self._moments = batched(variables.x, [pt.concatenate(self._reduced)])
        self.n_moments = len(self.scales(start))

    def moments(self, x: Array) -> Array:
        """The observable moments (s, moments) at a batch of x."""
        return self._moments(x)[0]

    def jacobian(self, x: Array) -> Array:
        """The Jacobian (s, moments, coordinates). Many of its rows are taken at once."""
        jacobian = np.empty((len(x), self.n_moments, x.shape[1]))
        for rows, width, pullback in self._pullbacks:
            for some in batches(len(rows), len(x) * width, BATCH_VALUES):
                seeds = np.equal.outer(some, np.arange(len(rows))).astype(float)
                jacobian[:, rows[some]] = pullback(x, seeds)
        return jacobian

    @property
    def jacobian_values(self) -> int:
        """About how many numbers each step of the graph handles, for one Jacobian."""
        return sum(len(rows) * width for rows, width, _ in self._pullbacks)

    def scales(self, x: Array) -> Array:
        """The unit of each moment at x: the product of its columns' standard deviations."""
        found = []
        for units, (kept, weights, _) in zip(self._units(self._at(x)[1]), self._reductions):
            found.append(np.tile(units[kept], 1 if weights is None else len(weights)))
        return np.concatenate(found)

    def standardized(self, x: Array) -> Array:
        """All the moments, whether they can be observed or not."""
        parts, matrices = self._at(x)
        return np.concatenate([np.ravel(p / u) for p, u in zip(parts, self._units(matrices))])

    def is_admissible(self, x: Array) -> bool:
        """Whether every variable is within its bounds, and every distribution is proper."""
        parts, matrices = self._at(x)
        if not all(np.isfinite(values).all() for values in [*parts, *matrices]):
            return False
        for covariance, uniquenesses in zip(matrices[::2], matrices[1::2]):
            variances = np.linalg.diagonal(covariance)
            if (variances <= 0).any() or (uniquenesses < -NEGATIVE_BY_ROUNDING * variances).any():
                return False
            correlation = covariance / np.sqrt(variances[..., None] * variances[..., None, :])
            if np.linalg.eigvalsh(correlation).min() <= 0:
                return False
        return bool((self.variables.within_bounds(x[None]) == x).all())

    def generic(
        self, rng: np.random.Generator, reversed_share: float, sizes: Array
    ) -> Array | None:
        """An admissible x of about these `sizes` and in no special relation, if one is found."""
        is_positive = self.variables.within_bounds(-sizes[None])[0] > 0
        for tries in range(MOST_TRIES):
            x = self.anywhere(
                rng, reversed_share, sizes * np.where(is_positive, 1, SHRINKAGE**tries)
            )
            if self.is_admissible(x):
                return x
            # A variance with an unbounded prior cannot be told from a covariance, so all vary.
            x = self.anywhere(rng, reversed_share, sizes * rng.lognormal(0, 1, len(sizes)))
            if tries > MOST_TRIES / 4 and self.is_admissible(x):
                return x
        return None

    def anywhere(self, rng: np.random.Generator, reversed_share: float, sizes: Array) -> Array:
        signs = np.where(rng.random(len(sizes)) < reversed_share, -1, 1)
        return self.variables.within_bounds(
            (signs * sizes * rng.uniform(*SIZES, len(sizes)))[None]
        )[0]

    def _at(self, x: Array) -> tuple[list[Array], list[Array]]:
        outputs = [output[0] for output in self._everything(x[None])]
        return outputs[: len(self._parts)], outputs[len(self._parts) :]

    def _units(self, matrices: list[Array]) -> Iterator[Array]:
        for part in self._parts:
            variances = np.linalg.diagonal(matrices[2 * part.block])
            sd = np.sqrt(variances.reshape(-1, variances.shape[-1]).mean(axis=0))
            yield (sd[part.first] * sd[part.second]) ** (part.power / 2)

    def _explore(self, x: Array) -> tuple[Array, list[Reduction]]:
        """Change each coordinate in turn, and see which moments of which rows follow."""
        parts, matrices = self._at(x)
        is_used = np.zeros(len(x), dtype=bool)
        spans: list[list[Array]] = [[] for _ in parts]
        seen = [self._seen(part, values) for part, values in zip(self._parts, parts)]
        width = sum(values.size for values in [*parts, *matrices])
        for some in batches(len(x), width, BATCH_VALUES):
            moved = self._everything(x * (1 + NUDGE * np.equal.outer(some, np.arange(len(x)))))
            for before, after, is_seen, span in zip(parts, moved, seen, spans):
                changes = np.nan_to_num(after - before, nan=1.0)
                changes[np.abs(changes) <= ROUNDING * np.abs(before)] = 0
                is_used[some] |= changes.reshape(len(some), -1).any(axis=1)
                if is_seen.ndim > 1:
                    span[:] = [_span_of_rows(span, changes, is_seen)]
        reductions = []
        for is_seen, span in zip(seen, spans):
            by_row = is_seen.reshape(-1, is_seen.shape[-1])
            kept = np.flatnonzero(by_row.any(axis=0))
            if span:
                patterns = span[0][:, : max(int(is_used.sum()), 1)].T
                sizes = np.linalg.norm(patterns, axis=1, keepdims=True)
                weights = patterns / sizes * np.maximum(FAINTEST / sizes, 1) / np.sqrt(len(by_row))
                reductions.append(Reduction(kept, weights, by_row[:, kept]))
            else:
                reductions.append(Reduction(kept))
        return is_used, reductions

    def _seen(self, part: Part, values: Array) -> Array:
        """Which entries are observed: (e,) if the rows share them, and otherwise by row."""
        is_seen = self.likelihood.observed[part.block].is_seen
        if part.is_degrees_of_freedom:
            is_seen = is_seen.any(axis=-1, keepdims=True)
        if values.size == len(part.first):
            rows = is_seen.reshape(-1, is_seen.shape[-1]).astype(float)
            return (rows.T @ rows > 0)[part.first, part.second]
        both = is_seen[..., part.first] & is_seen[..., part.second]
        return np.broadcast_to(both, np.broadcast_shapes(both.shape, values.shape))

    def _reduce(self, part: Part, reduction: Reduction) -> Tensor:
        kept, weights, is_seen = reduction
        if weights is None:
            return part.values.ravel()[kept]
        rows = self.likelihood.observed[part.block].is_seen.shape[:-1]
        by_row = (part.values + np.zeros((*rows, 1))).reshape((-1, len(part.first)))
        return (weights @ (by_row[:, kept] * is_seen)).ravel()

    @cached_property
    def _pullbacks(self) -> list[tuple[Array, int, Callable[[Array, Array], Array]]]:
        """Some moments' positions, the size of their graph's arrays, and their gradients.

        Those that differ by row are taken apart, since each of their gradients costs far more.
        """
        counts = [
            len(r.kept) * (1 if r.weights is None else len(r.weights)) for r in self._reductions
        ]
        owners, found = np.repeat(np.arange(len(counts)), counts), []
        for is_by_row in (False, True):
            own = [
                i for i, r in enumerate(self._reductions) if (r.weights is not None) == is_by_row
            ]
            if len(rows := np.flatnonzero(np.isin(owners, own))):
                width = sum(_width(self._parts[i], self._reductions[i]) for i in own)
                moments = pt.concatenate([self._reduced[i] for i in own])
                found.append((rows, width, batched_pullback(self.variables.x, moments)))
        return found


def _width(part: Part, reduction: Reduction) -> int:
    """About how many numbers a step handles, for one gradient. Rows' own matrices need the most."""
    if reduction.is_seen is None:
        return 2 * len(reduction.kept)
    return 2 * reduction.is_seen.size * (int(part.first.max()) + 1 if part.is_covariance else 1)


def _span_of_rows(known: list[Array], changes: Array, is_seen: Array) -> Array:
    """Orthogonal patterns (rows, ·) that span the `known` ones and the `changes` (s, ..., e).

    Each is as long as its singular value, which says how much it adds to the others.
    """
    columns = np.moveaxis(changes, 0, -1) * is_seen[..., None]
    columns = columns.reshape(-1, columns.shape[-2] * columns.shape[-1])
    lengths = np.linalg.norm(columns, axis=0)
    columns = np.hstack([*known, columns[:, lengths > 0] / lengths[lengths > 0]])
    basis, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return (basis * sizes)[:, sizes > INDEPENDENT]
