"""A constrained model, in one group or several, as plain PyMC."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.graph.matrices import Structure, structure_of, with_uncorrelated_factors
from fa_pymc.model.build.likelihood import (
    degrees_of_freedom,
    observe_moments,
    observe_rows,
    units_of,
)
from fa_pymc.model.build.parameters import FreeVariables, free_variables
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.solve import starts
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.table import ParameterTable

DIMS = {
    "mean": ("indicator",),
    "loadings": ("indicator", "factor"),
    "factor_correlation": ("factor", "factor_bis"),
    "uniquenesses": ("indicator",),
    "residual_correlation": ("correlated", "correlated_bis"),
}


def constrained_model(
    problem: Problem,
    rows: list[Array] | None = None,
    as_matrix: bool = False,
    is_student: bool = False,
) -> tuple[Any, FreeVariables]:
    """A `pm.Model` with `FactorNormal` on each group's `rows`, or else Potentials on the moments.

    Its free variables are the working table's θ. The fields of `Structure` are Deterministics, in
    the data's units and for factors of variance 1, with a leading dim if there are groups.
    """
    table = problem.table
    with pm.Model(coords=coords_of(table), model=None) as model:
        usual_start = next(starts(problem, np.random.default_rng(0)))
        free = free_variables(problem, usual_start, as_matrix)
        structures = _in_units(structures_of(table, free.theta), *units_of(problem.data))
        nu = degrees_of_freedom(problem.priors is not None) if is_student else None
        for group, structure in enumerate(_recorded(structures)):
            loadings, uniquenesses = with_uncorrelated_factors(structure, table.correlated)
            suffix = _suffix(table, group)
            if rows is None:
                stack = problem.stacks[group]
                observe_moments(stack, problem.data, structure.mean, loadings, uniquenesses, suffix)
            else:
                observe_rows(rows[group], structure.mean, loadings, uniquenesses, suffix, nu)
    return model, free


def coords_of(table: ParameterTable) -> dict[str, list[Any]]:
    factors = list(table.factors)
    coords = {"indicator": list(table.names), "factor": factors, "factor_bis": factors}
    if len(table.correlated):
        coords["correlated"] = coords["correlated_bis"] = [table.names[j] for j in table.correlated]
    if len(table.groups) > 1:
        coords["group"] = list(table.groups)
    return coords


def _suffix(table: ParameterTable, group: int) -> str:
    """Groups are numbered from 1, since a label may not be fit for a variable's name."""
    return f"_{group + 1}" if len(table.groups) > 1 else ""


def structures_of(table: ParameterTable, theta: Tensor) -> list[Structure]:
    matrices: Matrices = table.matrices(theta)
    is_used = table.arrange(table.is_free | (table.offset != 0)).higher_order.any(axis=0)
    depth, reached = 0, is_used
    while reached.any():
        depth, reached = depth + 1, reached @ is_used
    return [
        structure_of(matrices.take(group), table.correlated, depth)
        for group in range(len(table.groups))
    ]


def _in_units(structures: list[Structure], center: Tensor, scale: Tensor) -> list[Structure]:
    return [
        structure._replace(
            mean=center + scale * structure.mean,
            loadings=scale[:, None] * structure.loadings,
            uniquenesses=scale**2 * structure.uniquenesses,
        )
        for structure in structures
    ]


def _recorded(structures: list[Structure]) -> list[Structure]:
    """The same, read back from Deterministics, so that `pm.do` on one reaches the likelihood."""
    by_field: list[list[Tensor | None]] = []
    for name, by_group in zip(Structure._fields, zip(*structures)):
        if by_group[0] is None:
            by_field.append(list(by_group))
        elif len(by_group) == 1:
            by_field.append([pm.Deterministic(name, by_group[0], dims=DIMS[name])])
        else:
            stacked = pm.Deterministic(name, pt.stack(by_group), dims=("group", *DIMS[name]))
            by_field.append([stacked[group] for group in range(len(by_group))])
    return [Structure(*fields) for fields in zip(*by_field)]
