"""Finding the ordinal columns of a user's data, and refusing what is not offered for them."""

from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, as_rows
from fa_pymc.data.items import Items
from fa_pymc.data.moments import Moments
from fa_pymc.data.screening.ordinal import choose_ordinal
from fa_pymc.display import listing
from fa_pymc.spec.model import FactorModel

AS_CONTINUOUS = "FactorModel(..., ordinal=False), or --ordinal none on the command line"


def find_items(moments: Moments, table: Any, model: FactorModel) -> Items | None:
    """The rows of `table` if the model takes some of its columns as ordinal, and otherwise None.

    `table` has the variables of `moments`. It is None, or in Dask, if no rows are in memory.
    """
    is_ordinal = choose_ordinal(model.ordinal, moments, table)
    if not is_ordinal.any():
        return None
    columns = [moments.names[j] for j in np.flatnonzero(is_ordinal)]
    if model.group is not None:
        raise not_offered("A model in groups", columns, "Fit each group by itself")
    if model.family != "normal":
        raise not_offered(f"family={model.family!r}", columns, "Leave family at its default")
    if table is None or hasattr(table, "to_delayed"):
        raise not_offered(
            "An analysis of moments, a matrix or a Dask table", columns, "Give the rows in memory"
        )
    return _items(table, is_ordinal)


def not_offered(what: str, ordinal: list[Any], remedy: str, option: str = "") -> ValueError:
    """The refusal, which always says how to treat the columns as continuous."""
    return ValueError(
        f"{what} is not offered for ordinal columns, which {listing(ordinal, most=6)} "
        f"{'is' if len(ordinal) == 1 else 'are'} taken to be. {remedy}; or treat them as "
        f"continuous, with {option or AS_CONTINUOUS}."
    )


def _items(table: Any, is_ordinal: Array) -> Items:
    if not isinstance(table, pd.DataFrame):
        table = pd.DataFrame(as_rows(table)[0])
    return Items.of(table, is_ordinal)
