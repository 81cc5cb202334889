"""Deciding which columns are ordinal."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, Names, as_rows
from fa_pymc.data.items import answer_scores
from fa_pymc.data.moments import Moments
from fa_pymc.display import listing

FEW_VALUES = 4  # with five or more, Gaussian estimates with robust errors are about as good
GLANCES = (12, 100)  # rows; most continuous tables show more values than that in the first of these
ORDERED = "ordered"  # the key, in a DataFrame's attrs, of the columns read from ordered words


def choose_ordinal(ordinal: Any, moments: Moments, table: Any) -> Array:
    """True (p,) for the ordinal columns, by a model's `ordinal` option.

    `table` has the variables of `moments`, or is None where only those were given.
    """
    names = moments.names
    if isinstance(ordinal, bool):
        return np.full(len(names), ordinal)
    if ordinal != "auto":
        wanted = {str(name).strip() for name in ordinal}
        return np.array([str(name).strip() in wanted for name in names])
    return _ordered_by_type(table, len(names)) | _in_short_battery(moments, table)


def check_listed(listed: Names, columns: Names) -> None:
    """A list may name columns that the model leaves out, but not ones that the data lack."""
    known = {str(name).strip(): name for name in columns}
    if unknown := [name for name in listed if str(name).strip() not in known]:
        raise ValueError(
            f"ordinal names {listing(unknown)}, which the data lack; their columns are "
            f"{listing(known)}."
        )


def has_ordered_columns(table: Any) -> bool:
    return isinstance(table, pd.DataFrame) and any(map(_is_ordered, set(table.dtypes.tolist())))


def with_ranks(table: Any, but: Sequence[Any] = ()) -> Any:
    """A DataFrame with its ordered Categoricals as numbers; any other table as it is.

    They become their own categories if those are rising numbers, and otherwise 1, 2, 3, ...
    """
    if not has_ordered_columns(table):
        return table
    ranked, spared = table.copy(deep=False), [name for name in but if np.ndim(name) == 0]
    for j, (name, column) in enumerate(table.items()):
        if _is_ordered(column.dtype) and name not in spared:
            scores = answer_scores(tuple(column.cat.categories))
            ranked.isetitem(j, np.append(scores, np.nan)[column.cat.codes])
    return ranked


def has_few_values(rows: Array) -> Array:
    """True (p,) for the columns with at most four values, of which one at least is repeated."""
    n_values, n_observed = _count_values(rows), np.count_nonzero(~np.isnan(rows), axis=0)
    return (n_values <= FEW_VALUES) & (n_observed > n_values)


def are_most(chosen: Array) -> bool:
    return 2 * int(np.count_nonzero(chosen)) > len(chosen)


def looks_ordinal(rows: pd.DataFrame) -> bool:
    """Whether "auto" would find ordinal columns, if these first rows of a file were all of it."""
    return bool(rows.attrs.get(ORDERED)) or are_most(has_few_values(rows.to_numpy()))


def _in_short_battery(moments: Moments, table: Any) -> Array:
    """The columns with few values, if most columns are such."""
    excerpt, none = moments.excerpt, np.zeros(len(moments.names), dtype=bool)
    if excerpt is not None:
        some = excerpt.rows if len(excerpt.rows) else moments.rows
        if not all(are_most(_count_values(some[:size]) <= FEW_VALUES) for size in GLANCES):
            return none
    if table is not None and not hasattr(table, "to_delayed"):
        few = has_few_values(as_rows(with_ranks(table))[0])
    elif excerpt is None:  # a matrix says nothing of the values behind it
        return none
    elif excerpt.tallies:
        few = np.array(
            [len(t.values) <= min(FEW_VALUES, t.n_observed - 1) for t in excerpt.tallies]
        )
    else:
        few = has_few_values(some)
    return few if are_most(few) else none


def _count_values(rows: Array) -> Array:
    ascending = np.sort(rows, axis=0)  # NaN comes last, and is greater than nothing
    return 1 + np.count_nonzero(ascending[1:] > ascending[:-1], axis=0)


def _ordered_by_type(table: Any, p: int) -> Array:
    """Booleans, ordered Categoricals, and what the reader found to be either."""
    found = np.zeros(p, dtype=bool)
    if not hasattr(table, "dtypes"):
        return found
    if marked := getattr(table, "attrs", {}).get(ORDERED):
        found |= table.columns.isin(marked)
    dtypes = table.dtypes.tolist()
    if all(dtype.kind in "iuf" for dtype in set(dtypes)):
        return found
    for j, dtype in enumerate(dtypes):
        found[j] |= _is_ordered(dtype) or dtype.kind == "b"
        if dtype == np.dtype(object) and isinstance(table, pd.DataFrame):  # as with missing cells
            found[j] |= pd.api.types.infer_dtype(table.iloc[:, j]) == "boolean"
    return found


def _is_ordered(dtype: Any) -> bool:
    return isinstance(dtype, pd.CategoricalDtype) and bool(dtype.ordered)
