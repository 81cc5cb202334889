"""Which cells of a table the keys of `Priors.terms` name."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing, visible
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.scales import unit_of
from fa_pymc.spec.syntax import (
    COVARIANCE,
    INTERCEPT,
    NU,
    SCALE,
    THRESHOLD,
    describe,
    plain_spelling,
)
from fa_pymc.spec.table import ParameterTable, TermPrior
from fa_pymc.spec.tabulated import Rescaled


def with_term_priors(
    table: ParameterTable, model: FactorModel, terms: Mapping[str, Rescaled]
) -> ParameterTable:
    """The table, in the data's units, with the cells marked that have a prior of their own.

    ν is left to its family.
    """
    if not (keys := [key for key in terms if key != NU]):
        return table
    if model.is_exploratory:
        raise ValueError(
            f"An exploratory model takes no prior on {listing(keys)}: its factors can be rotated, "
            "so its priors are on whole matrices. Write the model in lavaan's syntax, or use "
            "loading_scale and uniquenesses, which can differ by variable."
        )
    rows, marked, given_by = _cells_by_name(table), {}, dict[int, str]()
    for key in keys:
        cells = np.array(rows.get(_plain(key), []), dtype=int)
        _check_row(table, model, key, cells)
        cells = cells[table.is_free[cells]]
        for cell in cells[np.unique(table.index[cells], return_index=True)[1]]:
            if (other := given_by.setdefault(table.index[cell], key)) != key:
                raise ValueError(
                    f"{table.describe(cell)} is given two priors, as {other!r} and as {key!r}. "
                    "Parameters that are equal share one prior, so drop one of the two."
                )
            _check_support(table, cell, terms[key])
            marked[table.places[cell]] = TermPrior(key, terms[key].is_symmetric)
    return replace(table, term_priors=marked)


def _plain(name: str) -> str:
    return re.sub(r"[\s`]", "", plain_spelling(name))


def _cells_by_name(table: ParameterTable) -> dict[str, list[int]]:
    """The cells under each name: a label, a term, or a term followed by its group."""
    found = defaultdict(list)
    for cell, (lhs, op, rhs) in enumerate(table.terms(table.cells)):
        names = {describe(lhs, op, rhs)}
        if op == COVARIANCE:
            names.add(describe(rhs, op, lhs))
        if len(table.groups) > 1:
            names |= {f"{name} in {table.groups[table.cells.group[cell]]}" for name in names}
        if table.cell_labels[cell]:
            names.add(table.cell_labels[cell])
        for name in () if table.is_implicit[cell] else names:
            found[_plain(name)].append(cell)
    return found


def _check_row(table: ParameterTable, model: FactorModel, key: str, cells: Array) -> None:
    if not len(cells):
        if model.is_text and key in model.text.definitions:
            raise ValueError(
                f"{visible(key)} is defined with :=, so its prior follows from those of the "
                "parameters in its formula. Give priors to those."
            )
        of_items = [label for term in model.family_terms for label in term.labels]
        if THRESHOLD in key or SCALE in key or key in of_items:
            raise ValueError(
                f"{visible(key)} takes no prior of its own: the sampler draws an item's "
                "thresholds together and in order, and its scale factor follows from its variance."
            )
        free = dict.fromkeys(map(table.describe, np.flatnonzero(table.is_free)))
        raise ValueError(
            f"terms names {key!r}, which is not a parameter or label of the model. Its free "
            f"parameters are {listing(free, most=30)}."
        )
    if _is_recoded(table)[cells].any():
        raise ValueError(
            f"{visible(key)} takes no prior of its own, since it depends on a factor's scale or "
            "origin, which an == constraint sets (effects coding). Use a marker indicator or "
            "unit_variance instead."
        )
    if not table.is_free[cells].any():
        raise ValueError(
            f"{visible(key)} is fixed at {table.offset[cells[0]]:g}, so it takes no prior. Drop "
            "it from terms, or free it with NA* in the model."
        )


def _is_recoded(table: ParameterTable) -> Array:
    """True for the cells that a `Coding` moves."""
    found = np.zeros(len(table.index), dtype=bool)
    for coding in table.codings:
        if coding.sets_origin:
            found |= table.cells.op == INTERCEPT
        else:
            found |= unit_of(table.cells, np.where(coding.members, 2.0, 1.0)) != 1
    return found


def _check_support(table: ParameterTable, cell: int, prior: Rescaled) -> None:
    (lower, upper), name = prior.support, table.describe(cell)
    if table.cells.is_variance[cell] and lower < 0:
        raise ValueError(
            f"{name} is a variance, so its prior must be positive, and {prior} is not. Use one "
            "such as pm.Gamma, or pm.Truncated.dist(…, lower=0)."
        )
    largest = table.largest_covariances[cell]
    if lower >= largest or upper <= -largest:
        raise ValueError(
            f"{name} must lie between {-largest:g} and {largest:g}, as its variances are fixed, "
            f"and {prior} allows no such value."
        )
