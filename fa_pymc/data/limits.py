"""Sizes past which a job would exhaust an ordinary machine, and is refused before it starts."""

import os
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path

VARIABLES = 200_000
SQUARE = 20_000  # the lesser of rows and variables: a matrix of this side takes 3.2 GB
FACTORS = 100
DENSE_VARIABLES = 5_000  # for results that need a p × p eigendecomposition
ORDINAL_VARIABLES = 200  # their 20,000 correlations have a covariance matrix of 3 GB
DENSE_PARAMETERS = 8_000  # for results that need the whole information matrix
SCALED_TEST_PARAMETERS = 3_000  # every summary has that test, so it must not take minutes
SCALED_TEST_VARIABLES = 100  # with missing values: it inverts a matrix of side p²/2
CLUSTER_SCORES = 1e8  # clusters × the saturated model's parameters, which take 800 MB
WEIGHTED_BYTES = 2e9  # every step of a fit goes over all of them
DRAW_BYTES = 8e9

INVERSION_COPIES = 6  # a matrix, its scaled form, and four for its eigendecomposition
USABLE_SHARE = 0.8  # of the memory: Python, its libraries and the system need the rest
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require(size: float, limit: float, what: str, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"Too many {what}: {size:,.0f}, where the limit is {limit:,.0f}. {remedy}")


def check_variables(p: int) -> None:
    require(p, VARIABLES, "variables", "Select fewer columns, or check that rows are observations.")


def check_covariances(p: int, n_matrices: int) -> None:
    """Refuse p × p matrices that would not fit in memory. `n_matrices` counts copies too."""
    check_memory(n_matrices * p**2, f"the covariances of {p:,} variables", "Select fewer columns.")


def check_parameters(q: int, what: str, remedy: str) -> None:
    """Refuse to invert an information matrix of q parameters, if it is too large."""
    require(q, DENSE_PARAMETERS, what, remedy)
    check_memory(INVERSION_COPIES * q**2, f"{q:,} {what}", remedy)


def check_draws(n_values: float, remedy: str) -> None:
    check_memory(n_values, "draws", remedy, DRAW_BYTES)


def check_memory(n_values: float, what: str, remedy: str, most_bytes: float = inf) -> None:
    """Refuse to hold this many floats at once, if they pass `most_bytes` or this machine's room."""
    needed, available = 8 * n_values, USABLE_SHARE * memory()
    if needed <= min(available, most_bytes):
        return
    limit = f"{_size(available)} is available"
    if most_bytes < available:
        limit = f"the limit is {_size(most_bytes)}"
    raise ValueError(
        f"Not enough memory for {what}: {_size(needed)} is needed, and {limit}. {remedy}"
    )


def _size(n_bytes: float) -> str:
    megabytes = float(f"{n_bytes / 1e6:.3g}")
    return f"{n_bytes / 1e9:,.1f} GB" if megabytes >= 1000 else f"{megabytes:g} MB"


@cache
def memory() -> float:
    """The bytes that the machine, any container and `ulimit -v` allow; infinite if unknown."""
    found = [inf]
    with suppress(AttributeError, ImportError, OSError, ValueError):  # Windows has neither
        import resource

        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        found.append(resource.getrlimit(resource.RLIMIT_AS)[0])  # −1 if there is none
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # "max" if there is none
            found.append(int(Path(path).read_text()))
    return min(size for size in found if size > 0)
