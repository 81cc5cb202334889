"""Results that are pandas' own tables, and yet show their caption and all their columns."""

import weakref
from typing import Any

import pandas as pd

from fa_pymc.display.markup import as_html
from fa_pymc.display.numbers import figure
from fa_pymc.display.tables import Format, Table
from fa_pymc.display.text import WIDTH

MOST_COLUMNS = 40  # pandas abridges a wider table
FIT_TO_TERMINAL = 0  # pandas' default `max_cols` there, which drops the middle columns


def captioned[T: (pd.DataFrame, pd.Series)](values: T, caption: str, number: Format = figure) -> T:
    """`values`, which a notebook now shows under `caption`, and `print` with every column.

    They stay of pandas' own type, and whatever is computed from them shows in pandas' way.
    """
    # A strong reference would be a cycle, which delays freeing a large table. The shallow copy
    # stands in when a temporary is already gone, as in `fit.loadings._repr_html_()`.
    reference, as_given = weakref.ref(values), values.copy(deep=False)

    def current() -> Any:
        shown = reference()
        return as_given if shown is None else shown

    def to_html() -> str:
        shown = current()
        frame = shown.to_frame(shown.name or "") if isinstance(shown, pd.Series) else shown
        if frame.shape[1] > MOST_COLUMNS:
            return as_html([caption]) + (frame._repr_html_() or "")
        most = pd.get_option("display.max_rows")
        return as_html([Table(caption, frame, number=number, most=most)])

    def to_string(*arguments: Any, **options: Any) -> Any:
        """pandas' `repr` calls this, with its display options."""
        frame = current()
        if options.get("max_cols") == FIT_TO_TERMINAL and frame.shape[1] <= MOST_COLUMNS:
            options |= {"max_cols": None, "line_width": max(options.get("line_width") or 0, WIDTH)}
        return pd.DataFrame.to_string(frame, *arguments, **options)

    object.__setattr__(values, "_repr_html_", to_html)
    if isinstance(values, pd.DataFrame):
        object.__setattr__(values, "to_string", to_string)
    return values
