"""Ways to go over a table's rows again, for what its moments cannot tell.

Each source applies a function to one chunk of rows at a time, and combines the results.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array


class Chunk(NamedTuple):
    """Consecutive rows (m, p) in the data's units, with NaN, and any sampling weights (m,)."""

    values: Array
    weights: Array | None = None


class RowSource(ABC):
    @abstractmethod
    def reduce[T](self, function: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        """`function` of every chunk, combined in the order of the rows."""

    @abstractmethod
    def first_chunk(self) -> Chunk:
        """The rows at the top, without reading the rest."""

    @property
    def can_change(self) -> bool:
        """Whether the rows are in someone else's keeping, and could be altered or removed."""
        return True


@dataclass(frozen=True, eq=False)
class KeptRows(RowSource):
    """Rows in an array that nobody else can write to."""

    rows: Chunk

    def reduce[T](self, function: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        return function(self.rows)

    def first_chunk(self) -> Chunk:
        return self.rows

    @property
    def can_change(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class StreamedRows(RowSource):
    """Rows that `read` yields afresh each time, as from a file."""

    read: Callable[[], Iterable[Chunk]]

    def reduce[T](self, function: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        def counted(chunk: Chunk) -> T:
            task.advance(len(chunk.values))
            return function(chunk)

        with progress.task("Going over the rows again", "rows") as task:
            return reduce(combine, map(counted, self.read()))

    def first_chunk(self) -> Chunk:
        return next(iter(self.read()))


@dataclass(frozen=True, eq=False)
class DaskRows(RowSource):
    """The delayed `pieces` of a Dask collection, each of which `as_chunk` converts."""

    pieces: tuple[Any, ...]
    as_chunk: Callable[[Any], Chunk]

    def reduce[T](self, function: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        as_chunk = self.as_chunk
        return reduce_delayed(self.pieces, lambda piece: function(as_chunk(piece)), combine)

    def first_chunk(self) -> Chunk:
        return self.as_chunk(self.pieces[0].compute())


@dataclass(frozen=True, eq=False)
class MappedRows(RowSource):
    """Another source's chunks after a `change`, such as a choice of columns."""

    source: RowSource
    change: Callable[[Chunk], Chunk]

    def reduce[T](self, function: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        change = self.change
        return self.source.reduce(lambda chunk: function(change(chunk)), combine)

    def first_chunk(self) -> Chunk:
        return self.change(self.source.first_chunk())

    @property
    def can_change(self) -> bool:
        return self.source.can_change


def with_columns(source: RowSource, columns: Array) -> RowSource:
    return MappedRows(source, partial(_select, columns))


def _select(columns: Array, chunk: Chunk) -> Chunk:
    return chunk._replace(values=chunk.values[:, columns])


def delayed_pieces(table: Any) -> tuple[Any, ...]:
    """A Dask array or DataFrame, as delayed runs of whole rows."""
    if table.ndim != 2:
        raise ValueError(f"data must be 2-D (rows × variables); got {table.ndim} dimensions.")
    whole_rows = table.rechunk({1: -1}) if hasattr(table, "rechunk") else table
    return tuple(np.ravel(whole_rows.to_delayed()))


def reduce_delayed[T](
    pieces: tuple[Any, ...], function: Callable[[Any], T], combine: Callable[[T, T], T]
) -> T:
    """Neighbours are combined in pairs, so that few results are in memory at a time."""
    import dask

    of_piece, of_pair = dask.delayed(function), dask.delayed(combine)
    parts = [of_piece(piece) for piece in pieces]
    while len(parts) > 1:
        pairs = [of_pair(first, second) for first, second in zip(parts[::2], parts[1::2])]
        parts = pairs + parts[2 * len(pairs) :]
    return parts[0].compute()
