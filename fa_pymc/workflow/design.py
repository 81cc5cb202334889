"""A sample's design: the `weights` and `cluster` arguments, matched to the rows of the data."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.clusters import as_codes
from fa_pymc.data.weights import as_weights
from fa_pymc.display import count, visible
from fa_pymc.spec.model import FactorModel, no_such_column


class Design(NamedTuple):
    """Each is None, a column's name, or a value for each row."""

    weights: Any = None
    cluster: Any = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @property
    def columns(self) -> list[Any]:
        return [value for value in self.given.values() if np.ndim(value) == 0]

    def take(self, rows: Array) -> "Design":
        return Design(**{name: values[rows] for name, values in self.given.items()})

    def check(self, model: FactorModel, columns: Names) -> None:
        """Refuse a column that is to be both the clusters and a part of the model."""
        if self.cluster is None or np.ndim(self.cluster) != 0:
            return
        if self.cluster == model.group:
            raise ValueError(
                f"{visible(self.cluster)} cannot be both the group and the cluster, since each "
                "group needs many clusters. Drop one of the two."
            )
        if model.is_text and self.cluster in columns and self.cluster in model.variables(columns):
            raise ValueError(
                f"{visible(self.cluster)} cannot be both the cluster and a variable of the model."
            )

    def of_rows(self, table: Any, is_coded: bool = False) -> "Design":
        """The weights and the clusters' codes (n,) of a table in memory, which may be coded."""
        read: dict[str, Any] = {
            "weights": as_weights,
            "cluster": np.array if is_coded else as_codes,
        }
        given = self.given.items()
        return Design(**{name: read[name](_for_rows(table, name, own)) for name, own in given})

    def variables(self, table: Any, model: FactorModel) -> Any:
        """The table without the design's columns, even if the clusters were given by value."""
        for name, value in self.given.items():
            if np.ndim(value) == 0:
                _check_column(table, name, value)
        dropped = self.columns
        if np.ndim(self.cluster) == 1 and isinstance(table, pd.DataFrame) and not model.is_text:
            labels = np.asarray(_for_rows(table, "cluster", self.cluster))
            dropped += [
                name for name, own in table.items() if pd.Index(own).equals(pd.Index(labels))
            ]
        return table.drop(columns=dropped) if dropped else table

    def with_shared_codes(self, tables: Sequence[Any]) -> list[Any]:
        """Pandas or Dask tables, whose column of clusters has codes that they all share."""
        for name, value in self.given.items():
            if np.ndim(value) != 0:
                raise ValueError(f"For Dask tables and dicts of groups, {name} must name a column.")
            for table in tables:
                _check_column(table, name, value)
        if self.cluster is None:
            return list(tables)
        distinct = [table[self.cluster].dropna().drop_duplicates() for table in tables]
        in_memory = [own.compute() if hasattr(own, "compute") else own for own in distinct]
        coded = partial(_coded, self.cluster, [label for own in in_memory for label in own])
        return [
            table.map_partitions(coded) if hasattr(table, "to_delayed") else coded(table)
            for table in tables
        ]


def _coded(name: Any, labels: list[Any], table: pd.DataFrame) -> pd.DataFrame:
    table = table.copy(deep=False)
    table[name] = as_codes(table[name], labels)
    return table


def _check_column(table: Any, argument: str, name: Any) -> None:
    if not hasattr(table, "columns"):
        raise ValueError(f"An array has no column names: give {argument} as an array of its own.")
    if name not in table.columns:
        complaint = no_such_column(str(name), [*map(str, table.columns)])
        raise ValueError(f"{argument} must name a column, but {complaint}")


def _for_rows(table: Any, argument: str, given: Any) -> Any:
    """The column that is named, or the values in the order of the table's rows."""
    if np.ndim(given) == 0:
        _check_column(table, argument, given)
        return table[given]
    if np.ndim(given) != 1 or len(given) != len(table):
        raise ValueError(
            f"{argument} must name a column, or hold one value for each of the "
            f"{count(len(table), 'observation')}; got the shape {np.shape(given)}."
        )
    is_labelled = isinstance(given, pd.Series) and isinstance(table, pd.DataFrame)
    if is_labelled and not given.index.equals(table.index):
        if not (given.index.is_unique and table.index.isin(given.index).all()):
            raise ValueError(
                f"{argument} has another index than the data. Give it the same one, or pass "
                f"{argument}.to_numpy() to match them by position."
            )
        return given.loc[table.index]
    return given
