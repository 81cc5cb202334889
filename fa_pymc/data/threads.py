"""Holding the linear algebra libraries to one thread for a while."""

import threading
from contextlib import AbstractContextManager

from threadpoolctl import ThreadpoolController

_LIMITING = threading.Lock()


def one_blas_thread() -> AbstractContextManager:
    """A context in which every BLAS has one thread. Several Python threads may enter it at once.

    A library that is at one thread already is left alone. Otherwise a fit that began during
    another, and ended after it, would restore that limit for good.
    """
    with _LIMITING:
        libraries = ThreadpoolController()
        threaded = [one["filepath"] for one in libraries.info() if one["num_threads"] != 1]
        return libraries.select(filepath=threaded).limit(limits=1)
