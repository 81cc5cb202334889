"""What the package needs is declared, and it leaves its libraries as it found them."""

import ast
import re
import sys
import threading
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from threadpoolctl import threadpool_info, threadpool_limits

from fa_pymc.data.threads import one_blas_thread

ROOT = Path(__file__).parents[1]


def imported_packages():
    found = set()
    for path in (ROOT / "fa_pymc").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                found.add(node.module)
    return {name.partition(".")[0] for name in found} - sys.stdlib_module_names - {"fa_pymc"}


def distribution(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def test_everything_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [own for name, own in project["optional-dependencies"].items() if name != "dev"]
    declared = {distribution(one) for own in [project["dependencies"], *extras] for one in own}
    providers = packages_distributions()
    undeclared = [
        name
        for name in imported_packages()
        if declared.isdisjoint(map(distribution, providers.get(name, [name])))
    ]
    assert undeclared == []


def test_overlapping_work_in_two_threads_restores_the_blas():
    has_begun, may_end = threading.Event(), threading.Event()

    def first():
        with one_blas_thread():
            has_begun.set()
            may_end.wait()

    def n_threads():
        return {one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"}

    def in_a_thread(function):
        (thread := threading.Thread(target=function)).start()
        return thread

    with threadpool_limits(None):  # restores the limits after the test
        in_a_thread(lambda: threadpool_limits(2)).join()
        before, thread = n_threads(), in_a_thread(first)
        has_begun.wait()
        with one_blas_thread():
            during = n_threads()
            may_end.set()
            thread.join()
        assert during <= {1}
        assert n_threads() == before
