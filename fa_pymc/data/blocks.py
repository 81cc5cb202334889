"""Rows grouped by their pattern of missing cells, and summed where that saves space."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array


@dataclass(frozen=True, eq=False)
class Block:
    """`count` rows that observe the same q columns: their mean (q,) and covariance (q, q)."""

    observed: Array
    count: int
    mean: Array
    covariance: Array


def summarize(rows: Array, observed: Array) -> Block:
    """Moments of complete rows in one pass. Not finite if any cell is not."""
    n, p = rows.shape
    # A typical value of each column, taken from the data so that constants cancel exactly.
    probe = np.sort(rows[:: max(n // 15, 1)].astype(float), axis=0)
    shift = probe[len(probe) // 2]
    # Narrow tables go through a cache-sized buffer; wide ones need long products to be fast.
    step = min(max(2**16 // p, 4 * p), max(n // 2, 2**16 // p), n)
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
    packed = np.ascontiguousarray(np.packbits(observed, axis=1))
    keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, first, index, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    return observed[first], index, counts


def regroup(blocks: Iterable[Block], rows: Array) -> tuple[tuple[Block, ...], Array]:
    """One block for each pattern with more rows than columns, and the rows left over."""
    patterns, index, counts = find_patterns(~np.isnan(rows))
    blocks = list(blocks)
    known = {block.observed.tobytes() for block in blocks}
    summed = counts > patterns.sum(axis=1)
    if known:
        summed |= np.array([pattern.tobytes() in known for pattern in patterns], dtype=bool)
    order, ends = np.argsort(index, kind="stable"), np.cumsum(counts)
    for g in np.flatnonzero(summed):
        members = order[ends[g] - counts[g] : ends[g]]
        blocks.append(summarize(rows[np.ix_(members, patterns[g])], patterns[g]))
    pooled: dict[bytes, Block] = {}
    for block in blocks:
        key = block.observed.tobytes()
        pooled[key] = pool(pooled[key], block) if key in pooled else block
    return tuple(pooled[key] for key in sorted(pooled)), rows[~summed[index]]
