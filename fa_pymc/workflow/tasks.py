"""Running independent tasks, here or on any `concurrent.futures.Executor`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

from fa_pymc import progress


def run_all(
    function: Callable[[Any], Any], items: Sequence[Any], executor: Executor | None, title: str
) -> list[Any]:
    results = []
    with progress.task(title, "tasks", total=len(items)) as task:
        for result in map(function, items) if executor is None else executor.map(function, items):
            results.append(result)
            task.advance()
    return results
