"""Giving moments their rows, so that a fit can have robust errors, weights and clusters."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_rows, members_of
from fa_pymc.data.clusters import Clustering
from fa_pymc.data.moments import Moments, Weighting
from fa_pymc.data.row_sources import Chunk, DaskRows, KeptRows, RowSource, StreamedRows
from fa_pymc.data.standardized import Block, find_patterns, pool_alike
from fa_pymc.display import count

MAPPED_VALUES = 2**20  # of a memory-mapped array, at a time
FEWEST_EFFECTIVE = 10  # observations; robust standard errors miss a dominant one's variance


def with_rows(moments: Moments, table: Any, weights: Any = None, clusters: Any = None) -> Moments:
    """The `moments` of a table, with a way back to its rows, under any `weights` and `clusters`.

    A table in memory is copied. That costs less than the moments did, and far less than robust
    errors, which therefore wait until they are asked for. A memory-mapped array may not fit in
    memory, and is not copied. For a Dask collection, the weights and the clusters' codes are given
    by the names of their columns.
    """
    source: RowSource
    if hasattr(table, "to_delayed"):
        columns = list(moments.names) if hasattr(table, "columns") else None
        source = DaskRows.of(table).then(partial(_as_chunk, columns, weights, clusters))
    elif weights is None and clusters is None and not moments.blocks:
        return with_own_rows(moments)
    elif isinstance(table, np.memmap):
        whole = Chunk(as_rows(table)[0], weights, clusters)
        source = StreamedRows(partial(whole.slices, MAPPED_VALUES // whole.values.shape[1]))
    else:
        source = KeptRows(Chunk(as_rows(table)[0].copy(order="K"), weights, clusters))
    moments = replace(moments, source=source)
    if weights is not None:
        moments = weigh(moments)
        if moments.unweighted_rows < min(FEWEST_EFFECTIVE, moments.n_obs / 2):
            raise ValueError(
                f"A few of the {moments.n_obs:,} observations have nearly all the weight. The "
                f"effective sample size is only {moments.unweighted_rows:.1f}, which is too small "
                "for estimates or standard errors. Check the weights for a missing-value code or a "
                "typing error, or trim the largest."
            )
    if clusters is None:
        return moments
    return replace(moments, clustering=Clustering.of(source, moments.standardized))


def with_own_rows(moments: Moments) -> Moments:
    """Moments that summarise nothing, as with wide data, with their own rows as the source."""
    return replace(moments, source=KeptRows(Chunk(moments.rows)))


def _as_chunk(columns: list[Any] | None, weights: Any, clusters: Any, piece: Any) -> Chunk:
    if columns is None:
        return Chunk(as_rows(piece)[0])
    by_name = {str(name): name for name in piece.columns}
    return Chunk(
        as_rows(piece[[by_name[str(name)] for name in columns]])[0],
        None if weights is None else as_weights(piece[weights]),
        None if clusters is None else piece[clusters].to_numpy(dtype=int),
    )


# Sampling weights: each row counts in proportion to its weight


class _Totals(NamedTuple):
    """Sums over the rows that have values and a positive weight; `blocks` are by pattern."""

    blocks: tuple[Block, ...]
    n_rows: int
    n_missing: int
    sum_of_squares: float

    def merge(self, other: "_Totals") -> "_Totals":
        sums = map(operator.add, self[1:], other[1:])
        return _Totals(pool_alike(self.blocks + other.blocks), *sums)


def as_weights(weights: Any) -> Array:
    """The weights as a copy in floats (n,), or a ValueError."""
    try:
        values = pd.Series(weights).to_numpy(dtype=float, na_value=np.nan, copy=True)
    except (TypeError, ValueError):
        raise ValueError("weights must be numbers, one for each observation.") from None
    if n_bad := int(np.sum(~np.isfinite(values) | (values < 0))):
        raise ValueError(
            f"weights must be finite and not negative, but {count(n_bad, 'observation')} had a "
            "missing, infinite or negative one. Correct them, or give 0 to leave an observation "
            "out."
        )
    return values


def weigh(moments: Moments) -> Moments:
    """The moments under the weights that their source holds, scaled to a mean of 1.

    A row with a weight of 0 is left out, and not counted.
    """
    assert moments.source is not None
    totals = moments.source.reduce(_totals, _Totals.merge)
    if totals.n_rows < 2:
        raise ValueError("weights must be positive for at least two observations that have values.")
    total = sum(block.count for block in totals.blocks)
    blocks = [replace(one, count=totals.n_rows * (one.count / total)) for one in totals.blocks]
    scale = totals.n_rows / total
    return replace(
        moments,
        blocks=tuple(blocks),
        rows=np.empty((0, len(moments.names))),
        weighting=Weighting(totals.n_missing, totals.sum_of_squares * scale**2),
        source=moments.source.then(partial(_rescaled, scale)),
    )


def _rescaled(scale: float, chunk: Chunk) -> Chunk:
    assert chunk.weights is not None
    return chunk._replace(weights=scale * chunk.weights)


def _totals(chunk: Chunk) -> _Totals:
    assert chunk.weights is not None
    observed = ~np.isnan(chunk.values)
    used = np.flatnonzero((chunk.weights > 0) & observed.any(axis=1))
    patterns, index, _ = find_patterns(observed[used])
    limits.check_memory(
        len(patterns) * observed.shape[1] ** 2,
        "weighted moments, which take a matrix for each pattern of missing values",
        "Select fewer columns.",
        limits.WEIGHTED_BYTES,
    )
    members = [used[positions] for positions in members_of(index)]
    blocks = pool_alike(
        _block(pattern, chunk.values[np.ix_(rows, pattern)], chunk.weights[rows])
        for pattern, rows in zip(patterns, members)
    )
    n_missing = int(np.sum(~observed[used]))
    return _Totals(blocks, len(used), n_missing, float(np.sum(chunk.weights[used] ** 2)))


def _block(observed: Array, rows: Array, weights: Array) -> Block:
    shares = weights / weights.sum()
    first = rows[0].astype(float)  # sums about it are exact for a constant column
    mean = first + shares @ (rows - first)
    scaled = (rows - mean) * np.sqrt(shares)[:, None]
    return Block(observed, float(weights.sum()), mean, scaled.T @ scaled)
