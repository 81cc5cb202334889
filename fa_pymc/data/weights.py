"""Sampling weights: moments in which each row counts in proportion to its weight."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.blocks import Block, find_patterns, pool
from fa_pymc.data.moments import Moments, Weighting
from fa_pymc.data.row_sources import Chunk, MappedRows
from fa_pymc.display import count


class _Totals(NamedTuple):
    """Over the rows that have values and a positive weight; `blocks` are by pattern."""

    blocks: dict[bytes, Block]
    n_rows: int
    n_missing: int
    sum_of_squares: float


def as_weights(weights: Any) -> Array:
    """A float copy (n,), or a ValueError."""
    try:
        values = pd.Series(weights).to_numpy(dtype=float, na_value=np.nan, copy=True)
    except (TypeError, ValueError):
        raise ValueError("weights must be numbers, one for each row.") from None
    if n_bad := int(np.sum(~np.isfinite(values) | (values < 0))):
        raise ValueError(
            f"weights must be finite and not negative, but {count(n_bad, 'row')} had a missing, "
            "infinite or negative one. Correct them, or give 0 to leave a row out."
        )
    return values


def weigh(moments: Moments) -> Moments:
    """The moments under the weights that their source holds, scaled to a mean of 1.

    A row with a weight of 0 is left out, and not counted.
    """
    assert moments.source is not None
    totals = moments.source.reduce(_totals, _combined)
    if totals.n_rows < 2:
        raise ValueError("weights must be positive for at least two rows that have values.")
    total = sum(block.count for block in totals.blocks.values())
    blocks = [
        replace(block, count=totals.n_rows * (block.count / total))
        for _, block in sorted(totals.blocks.items())
    ]
    scale = totals.n_rows / total
    return replace(
        moments,
        blocks=tuple(blocks),
        rows=np.empty((0, len(moments.names))),
        weighting=Weighting(totals.n_missing, totals.sum_of_squares * scale**2),
        source=MappedRows(moments.source, partial(_rescaled, scale)),
    )


def _rescaled(scale: float, chunk: Chunk) -> Chunk:
    assert chunk.weights is not None
    return chunk._replace(weights=scale * chunk.weights)


def _totals(chunk: Chunk) -> _Totals:
    assert chunk.weights is not None
    observed = ~np.isnan(chunk.values)
    used = np.flatnonzero((chunk.weights > 0) & observed.any(axis=1))
    patterns, index, counts = find_patterns(observed[used])
    limits.require(
        8e-6 * len(patterns) * observed.shape[1] ** 2,
        limits.WEIGHTED_MEGABYTES,
        "megabytes of weighted moments, which take a matrix for each pattern of missing cells",
        "Select fewer columns.",
    )
    members = np.split(used[np.argsort(index, kind="stable")], np.cumsum(counts)[:-1])
    blocks = {
        pattern.tobytes(): _block(pattern, chunk.values[np.ix_(rows, pattern)], chunk.weights[rows])
        for pattern, rows in zip(patterns, members)
    }
    return _Totals(
        blocks=blocks,
        n_rows=len(used),
        n_missing=int(np.sum(~observed[used])),
        sum_of_squares=float(np.sum(chunk.weights[used] ** 2)),
    )


def _block(observed: Array, rows: Array, weights: Array) -> Block:
    shares = weights / weights.sum()
    first = rows[0].astype(float)  # sums about it are exact for a constant column
    mean = first + shares @ (rows - first)
    scaled = (rows - mean) * np.sqrt(shares)[:, None]
    return Block(observed, float(weights.sum()), mean, scaled.T @ scaled)


def _combined(first: _Totals, second: _Totals) -> _Totals:
    blocks = dict(first.blocks)
    for key, block in second.blocks.items():
        blocks[key] = pool(blocks[key], block) if key in blocks else block
    return _Totals(
        blocks=blocks,
        n_rows=first.n_rows + second.n_rows,
        n_missing=first.n_missing + second.n_missing,
        sum_of_squares=first.sum_of_squares + second.sum_of_squares,
    )
