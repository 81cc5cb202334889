"""Arrays as pandas tables, under the user's names for variables, factors and groups."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, Names


@dataclass(frozen=True)
class Labels:
    """Arrays have a leading axis of groups. Several groups are stacked, under their labels."""

    names: Names
    factors: Names
    groups: Names = (None,)

    @property
    def is_grouped(self) -> bool:
        return len(self.groups) > 1

    def latent(self, values: Array, axis: int = -1) -> Array:
        """Without the structural columns, which follow `factors` among a table's factors."""
        return values.take(np.arange(len(self.factors)), axis=axis)

    def index(self, rows: Names) -> pd.Index:
        if self.is_grouped:
            return pd.MultiIndex.from_product([self.groups, rows], names=["group", None])
        return pd.Index(list(rows))

    def frame(self, values: Array, rows: Names, columns: Names) -> pd.DataFrame:
        """From (groups, rows, columns)."""
        stacked = values.reshape(len(self.groups) * len(rows), len(columns))
        return pd.DataFrame(stacked, self.index(rows), list(columns), copy=True)

    def by_variable(self, values: Array, name: str | None = None) -> pd.Series:
        return pd.Series(values.ravel(), self.index(self.names), name=name, copy=True)

    def loadings(self, values: Array) -> pd.DataFrame:
        return self.frame(values, self.names, self.factors)

    def between_factors(self, values: Array) -> pd.DataFrame:
        return self.frame(values, self.factors, self.factors)

    def between_variables(self, values: Array) -> pd.DataFrame:
        return self.frame(values, self.names, self.names)
