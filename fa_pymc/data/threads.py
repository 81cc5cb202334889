"""Sharing work among threads, with the linear algebra libraries held to one each."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache

import numpy as np
from threadpoolctl import ThreadpoolController

CELLS_FOR_THREADS = 5000  # below this many, handing over the work costs more than it saves
_LIMITING = threading.Lock()


def one_blas_thread() -> AbstractContextManager:
    """A context in which every BLAS has one thread. Several Python threads may enter it at once.

    A library that is at one thread already is left alone. Otherwise a fit that began during
    another, and ended after it, would restore that limit for good.
    """
    with _LIMITING:
        libraries = _loaded_libraries(len(sys.modules))
        threaded = [one["filepath"] for one in libraries.info() if one["num_threads"] != 1]
        return libraries.select(filepath=threaded).limit(limits=1)


@lru_cache(maxsize=1)
def _loaded_libraries(n_modules: int) -> ThreadpoolController:
    """Finding them takes as long as a small fit, and only an import brings a new one."""
    return ThreadpoolController()


@contextmanager
def sharing_cores(n_tasks: int, cores: int | None, n_cells: int) -> Iterator[Callable[..., list]]:
    """Gives a function that calls another for 0 … n_tasks − 1, in threads if that pays."""
    workers = min(cores or os.cpu_count() or 1, n_tasks) if n_cells > CELLS_FOR_THREADS else 1
    own, *others = (share.tolist() for share in np.array_split(np.arange(n_tasks), workers))

    def for_each(function: Callable[[int], object]) -> list:
        waiting = [pool.submit(list, map(function, share)) for share in others]
        found = [function(number) for number in own]
        return found + [result for future in waiting for result in future.result()]

    with one_blas_thread(), ThreadPoolExecutor(max(len(others), 1)) as pool:
        yield for_each
