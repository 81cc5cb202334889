"""A streamed file's numbers, set aside on disk so that its text is parsed only once."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array

MOST_SHARE = 0.25  # of the free disk, and of the memory, in which temporary files may be kept


class Spool:
    """The chunks (m, p) that were appended, as often as they are asked for.

    They are in a temporary file that has no name, and so cannot outlast the process. If there is no
    room for them, they come from `read_again`.
    """

    def __init__(self, read_again: Callable[[], Iterator[Array]]) -> None:
        self._read_again = read_again
        self._places: list[tuple[int, Any]] = []  # each chunk's offset and shape
        self._file: IO[bytes] | None = None
        with suppress(OSError):
            free = shutil.disk_usage(tempfile.gettempdir()).free
            self._room = MOST_SHARE * min(free, limits.memory())
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._close = weakref.finalize(self, self._file.close)

    def append(self, values: Array) -> None:
        if self._file is None or not values.size:
            return
        with suppress(OSError):
            if (offset := self._file.tell()) + values.nbytes <= self._room:
                self._file.write(np.ascontiguousarray(values.T).data)
                self._file.flush()
                self._places.append((offset, values.shape))
                return
        self._file = None
        with suppress(OSError):
            self._close()

    def __iter__(self) -> Iterator[Array]:
        if self._file is None:
            yield from self._read_again()
            return
        for offset, shape in self._places:
            yield np.asarray(np.memmap(self._file, float, "r", offset, shape, order="F"))
