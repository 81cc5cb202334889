"""Observed rows on their way from the user to a density, with missing cells kept as NaN.

Left to itself, PyMC imputes the NaN in an array, and passes a masked array on without its mask.
"""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable, ancestors, graph_inputs, graph_replace
from pytensor.tensor import TensorType
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array, as_rows


def as_observed(observed: Any, name: str) -> Tensor | None:
    """`observed=` as a tensor, which PyMC passes through without imputing anything."""
    if observed is None:
        return None
    if isinstance(observed, Variable):
        _keep_masks(observed)
        return observed
    if isinstance(observed, pd.DataFrame):
        observed = as_rows(observed)[0]
    return pt.constant(_with_nan(observed), name)


def as_value(value: Tensor) -> Tensor:
    """The rows that a log density is asked about, as floats: a constant if they cannot change."""
    _refuse_imputation(value)
    _keep_masks(value)
    sources = list(graph_inputs([value]))
    masked = {
        source: pt.constant(_with_nan(source.data))
        for source in sources
        if isinstance(source, Constant) and np.ma.isMaskedArray(source.data)
    }
    if value in masked:
        return masked[value]
    if masked:
        value = graph_replace(value, masked, strict=False)
    if isinstance(value, Constant):
        return pt.constant(_with_nan(value.data))
    if all(isinstance(source, Constant) for source in sources):
        return pt.constant(_with_nan(value.eval(mode="FAST_COMPILE")))
    return value.astype("float64")


def _with_nan(values: Any) -> Array:
    """A copy as floats, with NaN in the masked cells."""
    return np.ma.filled(np.ma.array(values, dtype=float, copy=True), np.nan)


class _MaskAsNan(TensorType):
    """Makes the storage of a `pm.Data` hold NaN in the masked cells of whatever it is given."""

    def filter(self, data: Any, *arguments: Any, **options: Any) -> Array:
        if np.ma.is_masked(data):
            if np.dtype(self.dtype).kind != "f":
                raise ValueError(
                    "A pm.Data of integers cannot hold missing cells. Create it from floats."
                )
            data = _with_nan(data).astype(self.dtype)
        return super().filter(np.ma.getdata(data), *arguments, **options)


def _keep_masks(value: Tensor) -> None:
    """Have `pm.set_data` store missing cells as NaN, now and later, in the data behind `value`.

    `pm.set_data` makes a masked array of any table with missing cells. Compiled code would read
    the numbers beneath the mask.
    """
    for source in graph_inputs([value]):
        if isinstance(source, SharedVariable) and isinstance(source.type, TensorType):
            storage = source.container
            if not isinstance(storage.type, _MaskAsNan):
                storage.type = _MaskAsNan(source.type.dtype, source.type.shape)
                storage.value = storage.value


def _refuse_imputation(value: Tensor) -> None:
    """PyMC names the parameters that it adds for the missing cells of y `y_unobserved`."""
    for variable in ancestors([value]):
        if variable.name and variable.name.endswith("_unobserved"):
            raise ValueError(
                f"PyMC is imputing the missing cells of {variable.name.removesuffix('_unobserved')}"
                ", with a parameter for each, which biases the uniquenesses. To have them "
                "integrated out, pass observed=pytensor.tensor.constant(rows), with NaN in the "
                "missing cells of the NumPy array rows."
            )
