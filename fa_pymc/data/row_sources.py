"""Ways to go over a table's rows again, for what its moments cannot tell."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array

type Change = Callable[[Any], Chunk]


class Chunk(NamedTuple):
    """Consecutive rows (m, p) in the data's units, with NaN, and any sampling weights (m,)."""

    values: Array
    weights: Array | None = None


@dataclass(frozen=True, eq=False)
class RowSource(ABC):
    """Rows that come a chunk at a time, after any `changes`, such as a choice of columns."""

    changes: tuple[Change, ...] = field(default=(), kw_only=True)
    can_change: ClassVar[bool] = True  # whether someone else keeps the rows, and could alter them

    def then(self, change: Change) -> Self:
        return replace(self, changes=(*self.changes, change))

    def reduce[T](self, function: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        """`function` of every chunk, combined in the order of the rows."""
        return self._reduce(partial(_in_turn, (*self.changes, function)), combine)

    def first_chunk(self) -> Chunk:
        """The rows at the top, without reading the rest."""
        return _in_turn(self.changes, self._first())

    @abstractmethod
    def _reduce[T](self, function: Callable[[Any], T], combine: Callable[[T, T], T]) -> T: ...

    @abstractmethod
    def _first(self) -> Any: ...


def _in_turn(functions: Iterable[Callable[[Any], Any]], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


@dataclass(frozen=True, eq=False)
class KeptRows(RowSource):
    """Rows in an array that nobody else can write to."""

    rows: Chunk
    can_change: ClassVar[bool] = False

    def _reduce[T](self, function: Callable[[Any], T], combine: Callable[[T, T], T]) -> T:
        return function(self.rows)

    def _first(self) -> Chunk:
        return self.rows


@dataclass(frozen=True, eq=False)
class StreamedRows(RowSource):
    """Rows that `read` yields afresh each time, as from a file."""

    read: Callable[[], Iterable[Chunk]]

    def _reduce[T](self, function: Callable[[Any], T], combine: Callable[[T, T], T]) -> T:
        def counted(chunk: Chunk) -> T:
            task.advance(len(chunk.values))
            return function(chunk)

        with progress.task("Going over the rows again", "rows") as task:
            return reduce(combine, map(counted, self.read()))

    def _first(self) -> Chunk:
        return next(iter(self.read()))


@dataclass(frozen=True, eq=False)
class DaskRows(RowSource):
    """The delayed `pieces` of a Dask collection. The first of the `changes` makes each a chunk."""

    pieces: tuple[Any, ...]

    @classmethod
    def of(cls, table: Any) -> Self:
        """A Dask array or DataFrame, in runs of whole rows."""
        if table.ndim != 2:
            raise ValueError(f"data must be 2-D (rows × variables); got {table.ndim} dimensions.")
        whole_rows = table.rechunk({1: -1}) if hasattr(table, "rechunk") else table
        return cls(tuple(np.ravel(whole_rows.to_delayed())))

    def _reduce[T](self, function: Callable[[Any], T], combine: Callable[[T, T], T]) -> T:
        """Neighbours are combined in pairs, so that few results are in memory at a time."""
        import dask

        of_piece, of_pair = dask.delayed(function), dask.delayed(combine)
        parts = [of_piece(piece) for piece in self.pieces]
        while len(parts) > 1:
            pairs = [of_pair(first, second) for first, second in zip(parts[::2], parts[1::2])]
            parts = pairs + parts[2 * len(pairs) :]
        return parts[0].compute()

    def _first(self) -> Any:
        return self.pieces[0].compute()
