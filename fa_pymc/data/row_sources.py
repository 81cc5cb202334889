"""Ways to go over a table's rows again, a chunk at a time, for what its moments cannot tell.

A source's `reduce` combines a function of every chunk, in the order of the rows. `then` gives the
source after a change to each chunk, such as a choice of columns, and `first_chunk` the rows at the
top without reading the rest. It `can_change` if someone else keeps the rows, and could alter them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array

type Change = Callable[[Any], Chunk]
type RowSource = KeptRows | StreamedRows | DaskRows


class Chunk(NamedTuple):
    """Rows (m, p) in the data's units, with NaN; any sampling weights and clusters' codes (m,)."""

    values: Array
    weights: Array | None = None
    clusters: Array | None = None

    def take(self, rows: Array | slice) -> "Chunk":
        return Chunk(self.values[rows], *(None if own is None else own[rows] for own in self[1:]))

    def slices(self, size: int) -> Iterator["Chunk"]:
        """Consecutive views of about `size` rows."""
        size = max(size, 1)
        return (self.take(slice(at, at + size)) for at in range(0, len(self.values), size))

    @classmethod
    def joined(cls, chunks: Iterable["Chunk"]) -> "Chunk":
        values, *others = zip(*chunks)
        of_rows = (None if own[0] is None else np.concatenate(own) for own in others)
        return cls(np.vstack(values, dtype=float), *of_rows)


@dataclass(frozen=True, eq=False)
class KeptRows:
    """Rows in an array that nobody else can write to."""

    rows: Chunk
    can_change = False

    def then(self, change: Change) -> "KeptRows":
        return KeptRows(change(self.rows))

    def reduce[T](self, function: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        return function(self.rows)

    def first_chunk(self) -> Chunk:
        return self.rows


@dataclass(frozen=True, eq=False)
class StreamedRows:
    """Rows that `read` yields afresh each time, as from a file."""

    read: Callable[[], Iterable[Chunk]]
    can_change = True

    def then(self, change: Change) -> "StreamedRows":
        return StreamedRows(partial(self._changed, change))

    def _changed(self, change: Change) -> Iterable[Chunk]:
        return map(change, self.read())

    def reduce[T](self, function: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        def counted(chunk: Chunk) -> T:
            task.advance(len(chunk.values))
            return function(chunk)

        with progress.task("Reading the data again", "rows") as task:
            return reduce(combine, map(counted, self.read()))

    def first_chunk(self) -> Chunk:
        return next(iter(self.read()))


@dataclass(frozen=True, eq=False)
class DaskRows:
    """The delayed `pieces` of a Dask collection. They are tables until a change makes chunks."""

    pieces: tuple[Any, ...]
    can_change = True

    @classmethod
    def of(cls, table: Any) -> "DaskRows":
        """A Dask array or DataFrame, in runs of whole rows."""
        if table.ndim != 2:
            raise ValueError(
                f"data must be 2-D (observations × variables); got {table.ndim} dimensions."
            )
        whole_rows = table.rechunk({1: -1}) if hasattr(table, "rechunk") else table
        return cls(tuple(np.ravel(whole_rows.to_delayed())))

    def then(self, change: Callable[[Any], Any]) -> "DaskRows":
        import dask

        return DaskRows(tuple(map(dask.delayed(change), self.pieces)))

    def reduce[T](self, function: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        """Results are combined in pairs, so that few are in memory at a time."""
        import dask

        parts, of_pair = list(self.then(function).pieces), dask.delayed(combine)
        while len(parts) > 1:
            pairs = [of_pair(first, second) for first, second in zip(parts[::2], parts[1::2])]
            parts = pairs + parts[2 * len(pairs) :]
        return parts[0].compute()

    def first_chunk(self) -> Chunk:
        return self.pieces[0].compute()
