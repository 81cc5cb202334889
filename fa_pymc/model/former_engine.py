"""The engine under its former names, until the families call `family.pymc`."""

from importlib import import_module
from typing import Any


def _form(family: str, *arguments: Any) -> Any:
    module = import_module(f"fa_pymc.families.{family}.pymc_form")
    return getattr(module, f"{family.title()}PyMCForm")(*arguments)


def student_graph(problem: Any) -> Any:
    return _form("student").graph(problem)


def least_squares_graph(problem: Any) -> Any:
    return _form("ordinal", None).graph(problem)


class Graph:
    @staticmethod
    def of(problem: Any) -> Any:
        return _form("normal").graph(problem)


def solve(graph: Any, n_starts: Any, rng: Any) -> Any:
    return _form("normal").search(None, None, graph.problem, n_starts, rng)
