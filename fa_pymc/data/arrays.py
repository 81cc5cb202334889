"""What users pass, as numeric arrays with labels."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fa_pymc.display import listing

type Array = NDArray[Any]
type Names = tuple[Any, ...]


def as_names(labels: Iterable[Any]) -> Names:
    """Column labels as all text or all numbers, which xarray and netCDF can both hold."""
    index = pd.Index(labels, tupleize_cols=False)
    names = index.tolist() if index.dtype.kind in "iuf" else [*map(str, index.tolist())]
    if len(set(names)) < len(names):
        index = pd.Index(names)
        repeated = listing(index[index.duplicated()].unique())
        raise ValueError(f"Duplicate column names: {repeated}. Give each column its own name.")
    return tuple(names)


def is_named(names: Names) -> bool:
    """Whether these are real labels, not just the positions 0, 1, 2, ..."""
    return names != tuple(range(len(names)))


def positions(have: Names, want: Names, what: str) -> Array:
    """Where each wanted variable is: by name if both sides have names, else by position."""
    if not (is_named(want) and (is_named(have) or set(have) == set(want))):
        if len(have) != len(want):
            raise ValueError(f"{what} must have {len(want)} variables; got {len(have)}.")
        return np.argsort(have) if set(have) == set(want) else np.arange(len(want))
    found = pd.Index(have).get_indexer(pd.Index(want))
    if (found < 0).any():
        absent = listing(name for name, i in zip(want, found) if i < 0)
        raise ValueError(f"{what} lacks {absent}. Give those variables, under the same names.")
    return found


def as_frame(data: Any) -> Any:
    """A Polars, Arrow, xarray or structured NumPy table as a DataFrame; anything else as it is."""
    if isinstance(data, pd.DataFrame):  # first, since its columns pass for attributes
        return data
    if hasattr(data, "data_vars"):  # an xarray Dataset
        if len(data.sizes) == 1:
            return data.to_pandas()[list(data.data_vars)]
        if len(data.data_vars) != 1:
            raise ValueError(
                "A Dataset must have one dimension, or one variable. Select the table from it."
            )
        (data,) = data.data_vars.values()
    if hasattr(data, "to_pandas") and len(data.shape) == 2:
        return data.to_pandas()
    if isinstance(data, np.ndarray) and data.dtype.names and data.ndim == 1:
        return pd.DataFrame(data)
    return data


def as_dataframe(data: Any) -> pd.DataFrame:
    """Any table or array as a DataFrame, with the columns that are not numbers kept."""
    data = as_frame(data)
    return data if isinstance(data, pd.DataFrame) else pd.DataFrame(as_rows(data)[0])


def as_rows(data: Any) -> tuple[Array, Names]:
    """A real (n, p) array with NaN for missing values, and its labels. May share memory."""
    data = as_frame(data)
    if isinstance(data, pd.DataFrame):
        return _frame_values(data), as_names(data.columns)
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(float), np.nan)
    values = np.asarray(data)
    if values.ndim != 2:
        received = f"shape {values.shape}" if values.ndim else f"a {type(data).__name__}"
        raise ValueError(
            "data must be a DataFrame, a 2-D array (observations × variables) or Moments; got "
            f"{received}. Read a file with read_table; give one variable the shape (n, 1)."
        )
    if values.dtype.kind not in "biuf":
        values = _frame_values(pd.DataFrame(values))
    return values, tuple(range(values.shape[1]))


def _frame_values(frame: pd.DataFrame) -> Array:
    dtypes = set(frame.dtypes)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return frame.to_numpy(dtype=None if len(dtypes) == 1 else float)
    real = {"integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty"}
    others = [
        name
        for name, column in frame.items()
        if column.dtype.kind not in "biuf" and pd.api.types.infer_dtype(column.dropna()) not in real
    ]
    if others:
        raise ValueError(f"Columns that are not numeric: {listing(others)}. Drop or convert them.")
    return frame.astype("Float64").to_numpy(dtype=float, na_value=np.nan)


def check_finite(values: Array, names: Names) -> None:
    """Refuse rows (n, p) with an infinite value. NaN is a missing one."""
    if (infinite := np.isinf(values).any(axis=0)).any():
        named = listing(names[j] for j in np.flatnonzero(infinite))
        raise ValueError(
            f"Infinite values in {named}. Correct them, or set them to NaN to treat them as "
            "missing."
        )


def as_integer(value: Any, name: str, least: int) -> int:
    """`value` as an int of at least `least`, or a ValueError that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return int(value)


def frozen(values: Any) -> Array:
    """A read-only float copy."""
    array = np.array(values, dtype=float)
    array.flags.writeable = False
    return array


def batches(n_items: int, values_each: int, budget: int = 2**20) -> list[Array]:
    """The positions 0 … n_items − 1, in runs that hold about `budget` values."""
    step = max(budget // max(values_each, 1), 1)
    return np.split(np.arange(n_items), range(step, n_items, step))


def order_of(index: Array) -> Array:
    """The positions that sort the numbers 0, 1, 2, ... in `index` (n,), ties in their order."""
    return np.argsort(index.astype(np.min_scalar_type(index.max(initial=0))), kind="stable")


def members_of(index: Array) -> list[Array]:
    """For each of the numbers 0, 1, 2, ... in `index` (n,), the positions that have it."""
    return np.split(order_of(index), np.cumsum(np.bincount(index))[:-1])
