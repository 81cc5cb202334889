"""Rows grouped by their pattern of missing cells, and summed where that saves space."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array

PROBE_ROWS = 15  # enough that their median is no outlier
CACHED_VALUES = 2**16  # half a megabyte, which stays in the processor's cache
ROWS_PER_COLUMN = 4  # in one product, so that adding up the p × p results costs little beside it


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
    """Moments of complete rows in one pass. Not finite if any cell is not."""
    n, p = rows.shape
    # A typical value of each column, taken from the data so that constants cancel exactly.
    probe = np.sort(rows[:: max(n // PROBE_ROWS, 1)].astype(float), axis=0)
    shift = probe[len(probe) // 2]
    step = _rows_per_chunk(n, p)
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


def _rows_per_chunk(n: int, p: int) -> int:
    """As many as the cache holds; for wide tables more, but never a copy of the whole."""
    cached = CACHED_VALUES // p
    for_speed = min(ROWS_PER_COLUMN * p, n // 2)
    return min(max(cached, for_speed), n)


def pool(first: Block, second: Block) -> Block:
    """The moments of two blocks together, from differences so that large means cost nothing."""
    count = first.count + second.count
    share, gap = second.count / count, second.mean - first.mean
    covariance = (1 - share) * (first.covariance + share * np.outer(gap, gap))
    covariance += share * second.covariance
    return Block(first.observed, count, first.mean + share * gap, covariance)


def find_patterns(observed: Array) -> tuple[Array, Array, Array]:
    """Distinct rows (g, p) of a boolean table, each row's index (n,) and the counts (g,)."""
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
    order, ends = np.argsort(pattern_of_row, kind="stable"), np.cumsum(counts)
    for g in np.flatnonzero(is_summed):
        members = order[ends[g] - counts[g] : ends[g]]
        blocks.append(summarize(rows[np.ix_(members, patterns[g])], patterns[g]))
    return _pool_alike(blocks), rows[~is_summed[pattern_of_row]]


def _pool_alike(blocks: list[Block]) -> tuple[Block, ...]:
    """One block for each pattern, in an order that does not depend on how the rows arrived."""
    pooled: dict[bytes, Block] = {}
    for block in blocks:
        key = block.observed.tobytes()
        pooled[key] = pool(pooled[key], block) if key in pooled else block
    return tuple(pooled[key] for key in sorted(pooled))
