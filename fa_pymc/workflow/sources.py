"""Giving moments their rows, so that a fit can have robust errors and sampling weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, as_rows, batches
from fa_pymc.data.moments import Moments
from fa_pymc.data.row_sources import Chunk, DaskRows, KeptRows, StreamedRows, delayed_pieces
from fa_pymc.data.weights import as_weights, weigh
from fa_pymc.display import count
from fa_pymc.spec.model import no_such_column

FEWEST_EFFECTIVE = 10  # rows; the sandwich cannot see the error that a dominant row brings


def with_rows(moments: Moments, table: Any, weights: Array | None = None) -> Moments:
    """The `moments` of a table in memory, with a copy of its rows, and under any `weights`.

    Copying costs less than the moments did, and far less than robust errors, which therefore wait
    until they are asked for. A memory-mapped array may not fit in memory, and is not copied.
    """
    if weights is None and not moments.blocks:
        return with_own_rows(moments)
    values = as_rows(table)[0]
    if isinstance(table, np.memmap):
        moments = replace(moments, source=StreamedRows(partial(_slices, values, weights)))
    else:
        moments = replace(moments, source=KeptRows(Chunk(values.copy(order="K"), weights)))
    return moments if weights is None else _with_sampling_weights(moments)


def with_own_rows(moments: Moments) -> Moments:
    """For moments that have summarised nothing, as with wide data, and so hold every row."""
    return replace(moments, source=KeptRows(Chunk(moments.rows)))


def with_dask_rows(moments: Moments, table: Any, weights: Any = None) -> Moments:
    """`table` is the Dask collection behind `moments`, and `weights` one of its other columns."""
    columns = list(moments.names) if hasattr(table, "columns") else None
    as_chunk = partial(_as_chunk, columns, weights)
    moments = replace(moments, source=DaskRows(delayed_pieces(table), as_chunk))
    return moments if weights is None else _with_sampling_weights(moments)


def separate_weights(data: Any, weights: Any) -> tuple[Any, Array | None]:
    """A table in memory without any column of weights, and the weights of its rows."""
    if weights is None:
        return data, None
    if np.ndim(weights) == 0:
        return without_column(data, weights), as_weights(data[weights])
    if np.ndim(weights) != 1 or len(weights) != len(data):
        raise ValueError(
            f"weights must name a column, or hold one number for each of the "
            f"{count(len(data), 'row')}; got the shape {np.shape(weights)}."
        )
    is_labelled = isinstance(weights, pd.Series) and isinstance(data, pd.DataFrame)
    if is_labelled and not weights.index.equals(data.index):
        if not (weights.index.is_unique and data.index.isin(weights.index).all()):
            raise ValueError(
                "weights has another index than the data. Give it the same one, or pass "
                "weights.to_numpy() to match them by position."
            )
        weights = weights.loc[data.index]
    return data, as_weights(weights)


def without_column(table: Any, weights: Any) -> Any:
    """A pandas or Dask DataFrame without the column that `weights` names."""
    if np.ndim(weights) != 0:
        raise ValueError("For Dask tables and dicts of groups, weights must name a column.")
    if not hasattr(table, "columns"):
        raise ValueError("An array has no column names: give weights as an array of its own.")
    if weights not in table.columns:
        complaint = no_such_column(str(weights), [*map(str, table.columns)])
        raise ValueError(f"weights must name a column, but {complaint}")
    return table.drop(columns=weights)


def _with_sampling_weights(moments: Moments) -> Moments:
    weighted = weigh(moments)
    if weighted.effective_rows < min(FEWEST_EFFECTIVE, weighted.n_obs / 2):
        raise ValueError(
            f"A few rows have nearly all the weight: the {weighted.n_obs:,} rows are worth only "
            f"{weighted.effective_rows:.1f} of equal weight, too few for any estimate or error. "
            "Check the weights for a code or a slip, or trim the largest."
        )
    return weighted


def _slices(values: Array, weights: Array | None) -> Iterator[Chunk]:
    for rows in batches(*values.shape):
        yield Chunk(values[rows], None if weights is None else weights[rows])


def _as_chunk(columns: list[Any] | None, weights: Any, piece: Any) -> Chunk:
    if columns is None:
        return Chunk(as_rows(piece)[0])
    by_name = {str(name): name for name in piece.columns}
    values = as_rows(piece[[by_name[str(name)] for name in columns]])[0]
    return Chunk(values, None if weights is None else as_weights(piece[weights]))
