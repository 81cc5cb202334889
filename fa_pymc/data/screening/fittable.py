"""Refusing data that no factor model can be fitted to, by naming the columns at fault."""

import warnings

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.moments import Moments
from fa_pymc.data.screening.dependence import find_copies, find_dependent
from fa_pymc.data.screening.totals import Total, find_totals, suspect_totals
from fa_pymc.display import count, listing, visible

CALLER = 4  # the stack level of the user's call, above `pose` and a public function


def check_fittable(moments: Moments) -> None:
    """Raise a ValueError for empty, constant, copied or dependent columns."""
    _check_rows(moments)
    _check_variances(moments)
    _check_independence(moments)
    if moments.excerpt is None and (totals := suspect_totals(moments.standardized)):
        warnings.warn(
            f"Columns are almost linearly dependent: {_describe(totals, moments.names)}, or nearly."
            " If a column is derived from others, drop it: it distorts the factors.",
            stacklevel=CALLER,
        )
    if moments.n_empty_rows:
        warnings.warn(
            f"Left out {count(moments.n_empty_rows, 'row')} with every value missing.",
            stacklevel=CALLER,
        )


def _check_rows(moments: Moments) -> None:
    if moments.n_obs < 2:
        raise ValueError(f"data has {count(moments.n_obs, 'row')} with values; give at least 2.")
    if moments.n_obs == 2 and len(moments.names) > 1:
        raise ValueError("data has 2 rows, so all its columns correlate perfectly; give more rows.")


def _check_variances(moments: Moments) -> None:
    data = moments.standardized
    # A spread within a few roundings of the mean is what arithmetic leaves of a constant.
    constant = np.sqrt(data.variance) <= 4 * np.finfo(float).eps * np.abs(data.center)
    for faulty, fault in [
        (data.counts == 0, "Empty columns, with every value missing: {}. Drop them."),
        (~np.isfinite(data.variance), "Values too large to square in {}. Rescale them."),
        (constant, "Constant columns, with no variance to explain: {}. Drop them."),
    ]:
        if faulty.any():
            raise ValueError(fault.format(_named(np.flatnonzero(faulty), moments.names)))


def _check_independence(moments: Moments) -> None:
    data, names = moments.standardized, moments.names
    if (pair := find_copies(data)) is not None:
        raise ValueError(
            f"Columns {_named(pair, names)} are copies or multiples of each other, which makes the "
            "likelihood unbounded. Drop one of them."
        )
    dependent = find_dependent(data)
    totals = [] if moments.excerpt is None else find_totals(data, moments.excerpt.rows)
    if dependent is None and not totals:
        return
    fault = "Columns are linearly dependent up to rounding"
    if dependent is not None:
        fault = f"Columns {_named(dependent, names)} are linearly dependent"
    remedy = "Drop the derived column, such as a total of the others."
    if totals:
        derived = listing((names[total.column] for total in totals), most=len(totals))
        remedy = f"Drop {derived} (--exclude on the command line): {_describe(totals, names)}."
    raise ValueError(f"{fault}, so their errors cannot be independent. {remedy}")


def _describe(totals: list[Total], names: Names, most: int = 5) -> str:
    return "; ".join(
        f"{visible(names[total.column])} is the {total.kind} of {_named(total.items, names)}"
        + (", some reversed" if (total.signs < 0).any() else "")
        for total in totals[:most]
    )


def _named(columns: Array, names: Names) -> str:
    return listing(names[j] for j in columns)
