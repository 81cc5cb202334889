"""Finding the ordinal columns of a user's data, and refusing what is not offered for them."""

from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, as_rows
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Items
from fa_pymc.data.moments import Moments
from fa_pymc.data.screening.ordinal import check_listed, choose_ordinal, has_ordered_columns
from fa_pymc.families.ordinal.refusals import not_offered
from fa_pymc.spec.model import FactorModel


def find_items(data: Any, moments: Moments, table: Any, model: FactorModel) -> Items | None:
    """The model's rows if it takes some of their columns as ordinal, and otherwise None.

    `data` are as the user gave them. `moments` and any `table` have the model's variables.
    """
    if isinstance(model.ordinal, tuple):
        check_listed(
            model.ordinal, (*getattr(data, "columns", getattr(data, "names", ())), *moments.names)
        )
    if hasattr(data, "columns") and (table is None or has_ordered_columns(data)):
        by_name = {str(name): name for name in data.columns}
        table = data[[by_name[str(name)] for name in moments.names]]  # with their own types
    is_ordinal = choose_ordinal(model.ordinal, moments, table)
    if not is_ordinal.any():
        return None
    columns = [moments.names[j] for j in np.flatnonzero(is_ordinal)]
    if model.group is not None:
        raise not_offered("A model in groups", columns, "Fit each group by itself")
    if model.family != "normal":
        raise not_offered(f"family={model.family!r}", columns, "Leave family at its default")
    if moments.weighting is not None:
        raise not_offered("A fit with sampling weights", columns, "Leave out the weights")
    if table is None or hasattr(table, "to_delayed"):
        raise not_offered(
            "An analysis of moments, a matrix or a Dask table", columns, "Give the rows in memory"
        )
    return _items(table, is_ordinal)


def refuse_ordinal(data: GroupedMoments, what: str, remedy: str, option: str = "") -> None:
    """For whatever needs the Gaussian likelihood."""
    if data.items is not None:
        raise not_offered(what, data.items.coding.ordinal, remedy, option)


def _items(table: Any, is_ordinal: Array) -> Items:
    if not isinstance(table, pd.DataFrame):
        table = pd.DataFrame(as_rows(table)[0])
    return Items.of(table, is_ordinal)
