"""Rows summed by their pattern of missing values, and put on the scale where all work is done.

On that scale each column has a mean of 0 and a variance of 1.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, batches, members_of, order_of

PROBE_ROWS = 15  # enough that their median is no outlier
CACHED_VALUES = 2**16  # half a megabyte, which stays in the processor's cache
ROWS_TO_HASH = 1000  # from here on, hashing finds the patterns sooner than sorting does
ROWS_PER_COLUMN = 4  # in one product, so that adding up the p × p results costs little beside it


# Blocks of rows that share a pattern


@dataclass(frozen=True, eq=False)
class Block:
    """`count` rows that observe the same q columns: their mean (q,) and covariance (q, q).

    With sampling weights, `count` is the sum of theirs.
    """

    observed: Array
    count: float
    mean: Array
    covariance: Array


def summarize(rows: Array, observed: Array) -> Block:
    """Moments of complete rows in one pass. Not finite if any value is not."""
    n, p = rows.shape
    # A typical value of each column, taken from the data so that constants cancel exactly.
    probe = np.sort(rows[:: max(n // PROBE_ROWS, 1)].astype(float), axis=0)
    shift = probe[len(probe) // 2]
    # As many rows as the cache holds; for wide tables more, but never a copy of the whole.
    step = min(max(CACHED_VALUES // p, min(ROWS_PER_COLUMN * p, n // 2)), n)
    buffer = np.empty((step, p), order="F" if rows.flags.f_contiguous else "C")
    ones, total, scatter = np.ones(step), np.zeros(p), np.zeros((p, p))
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, n, step):
            chunk = rows[start : start + step]
            centred = np.subtract(chunk, shift, out=buffer[: len(chunk)])
            total += ones[: len(chunk)] @ centred
            scatter += centred.T @ centred
        offset = total / n
        scatter /= n
        scatter -= np.outer(offset, offset)
        return Block(observed, n, shift + offset, scatter)


def pool(first: Block, second: Block) -> Block:
    """The moments of two blocks together, from differences so that large means cost nothing."""
    count = first.count + second.count
    share, gap = second.count / count, second.mean - first.mean
    covariance = (1 - share) * (first.covariance + share * np.outer(gap, gap))
    covariance += share * second.covariance
    return Block(first.observed, count, first.mean + share * gap, covariance)


def find_patterns(observed: Array) -> tuple[Array, Array, Array]:
    """Distinct rows (g, p) of a boolean table, each row's index (n,) and the counts (g,)."""
    n, p = observed.shape
    if n and observed.all():
        return observed[:1].copy(), np.zeros(n, dtype=int), np.array([n])
    if n > ROWS_TO_HASH and p <= np.finfo(float).nmant:  # each row is then a binary number
        keys = np.einsum("ij,j->i", observed, 2.0 ** np.arange(p)[::-1])
        index, distinct = pd.factorize(keys.astype(np.int64), sort=True)
        example = np.empty(len(distinct), dtype=int)
        example[index] = np.arange(n)
        return observed[example], index, np.bincount(index)
    # Packing each row into one opaque key is many times faster than `np.unique(axis=0)`.
    packed = np.ascontiguousarray(np.packbits(observed, axis=1))
    keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, first, index, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    return observed[first], index, counts


def regroup(blocks: Iterable[Block], rows: Array) -> tuple[tuple[Block, ...], Array]:
    """One block for each pattern with more rows than columns, and the rows left over."""
    patterns, pattern_of_row, counts = find_patterns(~np.isnan(rows))
    blocks = list(blocks)
    is_summed = counts > patterns.sum(axis=1)
    if known := {block.observed.tobytes() for block in blocks}:
        is_summed |= np.array([pattern.tobytes() in known for pattern in patterns], dtype=bool)
    order, ends = order_of(pattern_of_row), np.cumsum(counts)
    for g in np.flatnonzero(is_summed):
        members = order[ends[g] - counts[g] : ends[g]]
        # Gathering is several times quicker along the axis that is contiguous.
        own = rows.T.take(members, axis=1).T if rows.flags.f_contiguous else rows[members]
        blocks.append(summarize(own if patterns[g].all() else own[:, patterns[g]], patterns[g]))
    return pool_alike(blocks), rows[~is_summed[pattern_of_row]]


def pool_alike(blocks: Iterable[Block]) -> tuple[Block, ...]:
    """One block for each pattern, in an order that does not depend on how the rows arrived."""
    pooled: dict[bytes, Block] = {}
    for block in blocks:
        key = block.observed.tobytes()
        pooled[key] = pool(pooled[key], block) if key in pooled else block
    return tuple(pooled[key] for key in sorted(pooled))


# The standardised data


class Stack(NamedTuple):
    """A few stand-in rows with the same likelihood as the data.

    Row i has the residual `values[i] - mean_weights[i] * mean` in the columns
    `observed[missingness[i]]`. A block becomes its mean (with mean weight √count) and a square
    root of its scatter (0); any other row stands for itself (1). The log-determinant of each
    set of observed columns is weighted by `counts`.
    """

    values: Array  # (m, p), 0 where missing
    mean_weights: Array  # (m,)
    missingness: Array  # (m,)
    observed: Array  # (g, p), 0.0 or 1.0
    counts: Array  # (g,)

    def residuals(self, mean: Array) -> Array:
        """Each stand-in row's residual (m, p) about μ. Ignore it where a value is missing."""
        residuals = self.mean_weights[:, None] * -mean
        residuals += self.values
        return residuals

    def rows_by_pattern(self) -> list[Array]:
        """For each of the g patterns, the positions of the stand-in rows that have it."""
        return members_of(self.missingness)


@dataclass(frozen=True, eq=False)
class Standardized:
    """Blocks and rows after subtracting `center` and dividing by `scale`.

    Each column is standardised by its own `counts` observed values.
    """

    n_obs: int
    counts: Array
    center: Array
    variance: Array
    scale: Array
    blocks: tuple[Block, ...]
    rows: Array

    @property
    def n_variables(self) -> int:
        return len(self.scale)

    @cached_property
    def is_complete(self) -> bool:
        return bool((self.counts == self.n_obs).all())

    @property
    def divisors(self) -> Array:
        """The `counts`, with 1 for a column that this group was not asked."""
        return np.where(self.counts > 0, self.counts, 1)

    @property
    def log_jacobian(self) -> float:
        """What a log-likelihood on this scale gains on returning to the data's units."""
        return -float(self.counts @ np.log(self.scale))

    @cached_property
    def stack(self) -> Stack:
        """The blocks' stand-in rows first, and then the rows that were kept."""
        of_blocks = [_stand_in_rows(block) for block in self.blocks]
        mean_weights = [np.zeros(len(rows)) for rows in of_blocks]
        for weights, block in zip(mean_weights, self.blocks):
            weights[0] = np.sqrt(block.count)
        missingness = [np.full(len(rows), g) for g, rows in enumerate(of_blocks)]
        seen = ~np.isnan(self.rows)
        patterns, pattern_of_row, counts = find_patterns(seen)
        observed = np.vstack([*(block.observed for block in self.blocks), patterns])
        return Stack(
            values=np.vstack([*of_blocks, np.where(seen, self.rows, 0)]),
            mean_weights=np.concatenate([*mean_weights, np.ones(len(self.rows))]),
            missingness=np.concatenate([*missingness, pattern_of_row + len(self.blocks)]),
            observed=observed.astype(float),
            counts=np.concatenate([[block.count for block in self.blocks], counts], dtype=float),
        )

    def unpaired(self, columns: Array | slice = slice(None)) -> Array:
        """True (·, p) for the pairs that no row observes together: nothing is known of them."""
        return self.stack.observed[:, columns].T @ self.stack.observed == 0

    @cached_property
    def n_unpaired(self) -> int:
        p = self.n_variables
        if self.is_complete or self.stack.observed.all(axis=1).any():
            return 0
        n_entries = sum(int(self.unpaired(some).sum()) for some in batches(p, p))
        return (n_entries - int(np.sum(self.counts == 0))) // 2

    @cached_property
    def fewest_paired_rows(self) -> int:
        """The number of rows that observe both of the pair least often observed together."""
        if self.is_complete:
            return self.n_obs
        observed = self.stack.observed
        return int(((observed.T * self.stack.counts) @ observed).min())

    def multiply(self, vectors: Array) -> Array:
        """R @ vectors (p, m), without forming R if the data are wide.

        R is the correlation matrix. With missing values it is that of the mean-filled rows,
        which is biased and serves only to start solvers.
        """
        if self.is_complete and self.blocks:
            return (vectors.T @ self.blocks[0].covariance).T
        rows = self.rows if self.is_complete else self.stack.values
        weight = 1 / np.sqrt(self.divisors)[:, None]
        # Written with the vectors as rows, the products are faster and come out stored by column.
        return weight * (((weight * vectors).T @ rows.T) @ rows).T

    def dense(self) -> Array:
        """R of `multiply`, as a (p, p) matrix."""
        if self.is_complete and self.blocks:
            return self.blocks[0].covariance
        return self._products_of_rows

    @cached_property
    def _products_of_rows(self) -> Array:
        limits.check_covariances(self.n_variables, 3)
        rows = self.stack.values / np.sqrt(self.divisors)
        return rows.T @ rows + np.diag(self.counts == 0)

    @cached_property
    def pivots(self) -> Array:
        """Each column's variance in R given the columns before it (p,); zeros if R is singular."""
        if len(self.rows) > self.n_variables or self.blocks:
            try:
                return np.linalg.cholesky(self.dense()).diagonal() ** 2
            except np.linalg.LinAlgError:
                pass
        return np.zeros(self.n_variables)


def _stand_in_rows(block: Block) -> Array:
    """√count times the block's mean, and times the rows of a square root of its covariance."""
    values, vectors = np.linalg.eigh(block.covariance)
    spanned = values > np.finfo(float).eps * values[-1]  # a few weighted rows span few directions
    root = (vectors[:, spanned] * np.sqrt(values[spanned])).T
    rows = np.zeros((1 + len(root), len(block.observed)))
    rows[:, block.observed] = np.sqrt(block.count) * np.vstack([block.mean, root])
    return rows


def standardize(blocks: tuple[Block, ...], rows: Array) -> Standardized:
    """Centre and scale each column by its observed values, in the blocks and the rows together."""
    n_obs = len(rows) + round(sum(block.count for block in blocks))
    if n_obs == 0:
        raise ValueError("data has no observations with values; give at least two.")
    is_missing = np.isnan(rows)
    missing = np.nonzero(is_missing if is_missing.any() else is_missing[:0])  # `any` is faster
    counts: Array = len(rows) - np.bincount(missing[1], minlength=rows.shape[1])
    for block in blocks:
        counts = counts + block.count * block.observed
    divisor = np.where(counts > 0, counts, 1)

    # Centring twice, first on one of the column's own values, is stable and exact for constants.
    shift = _some_value(blocks, rows)
    blocks = tuple(_shifted(block, shift) for block in blocks)
    centred = rows - shift
    centred[missing] = 0
    sums = np.ones(len(rows)) @ centred
    for block in blocks:
        sums[block.observed] += block.count * block.mean
    offset = sums / divisor
    blocks = tuple(_shifted(block, offset) for block in blocks)
    centred -= offset
    centred[missing] = 0

    squares = np.einsum("ij,ij->j", centred, centred)
    for block in blocks:
        squares[block.observed] += block.count * (block.covariance.diagonal() + block.mean**2)
    variance = np.maximum(squares / divisor, 0)
    scale = np.where((variance > 0) & np.isfinite(variance), np.sqrt(variance), 1.0)
    centred *= 1 / scale
    centred[missing] = np.nan
    return Standardized(
        n_obs=n_obs,
        counts=counts,
        center=shift + offset,
        variance=variance,
        scale=scale,
        blocks=tuple(_divided(block, scale) for block in blocks),
        rows=centred,
    )


def _some_value(blocks: tuple[Block, ...], rows: Array) -> Array:
    """For each column, an observed value or a block's mean; 0 if there is neither."""
    if len(rows) == 0:
        values = np.zeros(rows.shape[1])
    elif np.isnan(rows[0]).any():
        values = np.nan_to_num(np.fmax.reduce(rows))
    else:
        values = rows[0].copy()
    for block in blocks:
        values[block.observed] = block.mean
    return values


def _shifted(block: Block, shift: Array) -> Block:
    return Block(block.observed, block.count, block.mean - shift[block.observed], block.covariance)


def _divided(block: Block, scale: Array) -> Block:
    inverse = 1 / scale[block.observed]
    covariance = block.covariance * inverse
    covariance *= inverse[:, None]
    return Block(block.observed, block.count, block.mean * inverse, covariance)
