"""Saying that a value which looks like a missing-value code is real."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import as_frame, as_rows
from fa_pymc.data.moments import Moments
from fa_pymc.data.screening.excerpt import REAL_VALUES, declared_real


def declare_real(data: Any, values: float | Iterable[float]) -> Any:
    """The same data, marked so that `values` are not taken for missing-value codes.

    Parameters
    ----------
    data : DataFrame, array (n, p) or Moments
        It is left as it is. A table comes back as a DataFrame, with the mark in its `attrs`.
    values : number or sequence of numbers
    """
    try:
        real = frozenset(float(value) for value in np.ravel(np.array(values)))
    except (TypeError, ValueError):
        raise ValueError(f"values must be a list of numbers; got {values!r}.") from None
    if hasattr(data, "to_delayed"):
        data = Moments.from_data(data)
    if isinstance(data, Moments):
        if data.excerpt is None:
            return data
        return replace(data, excerpt=replace(data.excerpt, real=data.excerpt.real | real))
    table = as_frame(data)
    frame = table.copy() if isinstance(table, pd.DataFrame) else pd.DataFrame(as_rows(table)[0])
    frame.attrs[REAL_VALUES] = sorted(declared_real(frame) | real)
    return frame
