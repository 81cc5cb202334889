"""The part of a user's data that a model is about: its columns, in its groups."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data import arrays
from fa_pymc.data.arrays import Array, Names, as_dataframe, as_names, as_rows, positions
from fa_pymc.data.groups import GroupedMoments, select_variables
from fa_pymc.data.items import has_ordered_columns, with_ranks
from fa_pymc.data.missing_codes import REAL_VALUES, check_labels, declared_real
from fa_pymc.data.moments import Moments, as_moments, refuse_matrix, summarize_rows
from fa_pymc.data.weights import with_rows
from fa_pymc.display import count, listing, visible
from fa_pymc.families.choose import find_items
from fa_pymc.spec.model import FactorModel, no_such_column
from fa_pymc.spec.syntax import plain_spelling
from fa_pymc.workflow.design import Design

MAX_GROUPS = 200  # more labels than this are likelier to be a measurement than a grouping


@dataclass(frozen=True, eq=False)
class Observations:
    """`table` holds the model's columns, and is None if only moments were given.

    `membership` has the number of each of its rows' group, and `design` their weights and clusters.
    The table may share memory with the user's, so a result keeps `moments`, or a copy of `rows`.
    """

    moments: GroupedMoments
    table: Any = None
    membership: Array | None = None
    design: Design = field(default_factory=Design)

    @cached_property
    def rows(self) -> pd.DataFrame | None:
        """The rows that have values and a group, as floats."""
        if self.table is None:
            return None
        return self._all_rows[self.has_values]

    @cached_property
    def row_groups(self) -> Array:
        """The number of the group of each of `rows`."""
        if self.membership is None:
            return np.zeros(self.moments.pooled.n_obs, dtype=int)
        return self.membership[self.has_values]

    @cached_property
    def _all_rows(self) -> pd.DataFrame:
        values, names = as_rows(self.table)
        index = self.table.index if isinstance(self.table, pd.DataFrame) else None
        return pd.DataFrame(values, index, list(names)).astype(float)

    @cached_property
    def has_values(self) -> Array:
        """True for the rows of `table` that are among `rows`."""
        return self._all_rows.notna().any(axis=1).to_numpy()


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
    frame = as_dataframe(data).copy()
    frame.attrs[REAL_VALUES] = sorted(declared_real(frame) | real)
    return frame


def observe(
    data: Any,
    model: FactorModel,
    weights: Any = None,
    cluster: Any = None,
    *,
    occasions: Sequence[Names] = (),
    gaussian_for: str = "",
) -> Observations:
    """The model's observations in a table, in `Moments`, or in a dict of either by group.

    `weights` and `cluster` are those of `fit`. They go into the moments, and not into `rows`.

    The others guide `ordinal="auto"` on long scales. `occasions` has the corresponding items of
    each wave. `gaussian_for` names what the call asks for, if only continuous items have it.
    """
    data, design = arrays.as_frame(data), Design(weights, cluster)
    design.check(model, tuple(getattr(data, "columns", ())))
    ranked = partial(with_ranks, but=[model.group, *design.columns])
    if isinstance(data, Mapping) and _share_an_order(list(data.values())):
        seen = _as_numbers({label: ranked(part) for label, part in data.items()}, model, design)
        data = next(iter(data.values()))
    else:
        seen = _as_numbers(ranked(data), model, design)
    items = find_items(
        data,
        seen.moments.pooled,
        seen.table,
        model,
        *seen.design,
        seen.membership,
        occasions,
        gaussian_for,
    )
    return seen if items is None else replace(seen, moments=replace(seen.moments, items=items))


def _share_an_order(parts: list[Any]) -> bool:
    """Whether all the groups have ordered Categoricals, which must then be the same."""
    if not (parts and all(map(has_ordered_columns, parts))):
        return False
    for name in parts[0].columns:
        dtypes = {part[name].dtype for part in parts if name in part}
        if len(dtypes) > 1 and any(getattr(dtype, "ordered", False) for dtype in dtypes):
            raise ValueError(f"{visible(name)} needs the same ordered categories in every group.")
    return True


def _as_numbers(data: Any, model: FactorModel, design: Design) -> Observations:
    if isinstance(data, Mapping):
        return _from_parts(data, model, design)
    if isinstance(data, Moments) or hasattr(data, "to_delayed"):
        if model.group is not None:
            raise ValueError(
                f"Moments and Dask tables cannot be split by {visible(model.group)}. Give a dict "
                "from each group's label to its data."
            )
        (moments,) = _summarized([data], model, design)
        return Observations(GroupedMoments.single(moments))
    data, design = design.variables(data, model), design.of_rows(data)
    if not model.is_text and model.group is None:
        return _as_one_group(data, design)
    frame = as_dataframe(data)
    table = _model_columns(frame, model)
    if frame.index.equals(frame.columns):  # a covariance matrix, which `table` no longer shows
        refuse_matrix(as_rows(table.loc[table.columns])[0])
    if model.group is None:
        return _with_covariates(table, None, design, model)
    column = group_column(frame, model)
    check_labels(column.dropna().tolist(), model.group, declared_real(frame))
    return _with_covariates(table, column, design, model)


def _as_one_group(table: Any, design: Design) -> Observations:
    moments = with_rows(as_moments(table), table, *design)
    return Observations(GroupedMoments.single(moments), table, design=design)


def _with_covariates(
    table: pd.DataFrame, column: pd.Series | None, design: Design, model: FactorModel
) -> Observations:
    """The observations that have every covariate, in the groups of any `column` of labels."""
    kept = has_covariates(table, model.covariates)
    if n_left_out := int(np.sum(~kept)):
        if column is not None:
            _check_groups_remain(column, kept)
            column = column[kept]
        table, design = table[kept], design.take(kept)
    seen = _as_one_group(table, design) if column is None else _split(table, column, design)
    return replace(seen, moments=replace(seen.moments, n_without_covariates=n_left_out))


def _check_groups_remain(column: pd.Series, kept: Array) -> None:
    remaining = set(column[kept])
    if lost := [label for label in column.dropna().unique() if label not in remaining]:
        raise ValueError(
            f"No observation has every covariate where {visible(column.name)} is {listing(lost)}. "
            "Drop those observations, or take the missing covariate out of the model."
        )


def has_covariates(table: pd.DataFrame, covariates: Names) -> Array:
    """True for the rows that have every covariate. Any others are left out, with a warning."""
    if not covariates:
        return np.ones(len(table), dtype=bool)
    spellings = {plain_spelling(name) for name in covariates}
    given = table[[name for name in table.columns if plain_spelling(name) in spellings]]
    for name, column in given.items():
        present = column.dropna().infer_objects()
        if pd.api.types.infer_dtype(present).startswith(("date", "time", "period")):
            raise ValueError(
                f"The covariate {visible(name)} holds dates or times. Turn it into a number, such "
                "as the days since the study began, and regress on that."
            )
        if len(present) and not pd.api.types.is_numeric_dtype(present):
            raise ValueError(
                f"The covariate {visible(name)} holds text or categories. Code it as dummies, "
                f"with pd.get_dummies(data, columns=[{name!r}], drop_first=True), and regress on "
                "those."
            )
    is_missing = given.isna().to_numpy()
    if n_left_out := int(is_missing.any(axis=1).sum()):
        lacking = list(given.columns[is_missing.any(axis=0)])
        # Regressing each on all before it leaves every covariance among the predictors free.
        order = [*given.columns.drop(lacking), *lacking]
        lines = [
            f"{name} ~ {' + '.join(map(str, order[:i]))}" if i else f"{name} ~~ {name}"
            for i, name in enumerate(order)
            if name in lacking
        ]
        display.warn(
            f"Left out {count(n_left_out, 'observation')} with no value of {listing(lacking)}, "
            "since the model is conditional on its covariates. To keep them, add "
            f"{'; '.join(lines)}.",
        )
    return ~is_missing.any(axis=1)


def only_variables(data: Any, names: Names | None, group: Any) -> Any:
    """The data with only these variables, and any group's column; all of them for None."""
    if names is None:
        return data
    if isinstance(data, Mapping):
        return {label: only_variables(part, names, None) for label, part in data.items()}
    if isinstance(data, Moments):
        return select_variables(data, positions(data.names, names, "data"))
    frame = data if hasattr(data, "to_delayed") else as_dataframe(data)
    return frame[list(names) if group is None else [*names, group]]


def group_column(frame: pd.DataFrame, model: FactorModel) -> pd.Series:
    """Each row's label, missing where it is blank."""
    if model.group not in frame.columns:
        complaint = no_such_column(str(model.group), [*map(str, frame.columns)])
        raise ValueError(f"group must name a column, but {complaint}")
    return frame[model.group].astype(object).map(_as_label, na_action="ignore").astype(object)


def group_numbers(rows: Any, model: FactorModel, labels: Names) -> Array:
    """The number among `labels` of each new row's group; −1 for a row that has none."""
    column = group_column(as_dataframe(rows), model)
    # The label 1 is text in a file that also has 01, and a number in one that has not.
    numbers = {str(label): number for number, label in enumerate(labels)}
    numbers |= {label: number for number, label in enumerate(labels)}
    column = column.map(lambda label: label if label in numbers else str(label), na_action="ignore")
    if unknown := [label for label in column.dropna().unique() if label not in numbers]:
        raise ValueError(f"The model has no group {listing(unknown)}; it has {listing(labels)}.")
    return np.array([numbers.get(label, -1) for label in column], dtype=int)


def _as_label(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return int(value)  # whole numbers become floats in any column that has a missing value
    if isinstance(value, int | float | np.number | np.bool_):
        return np.asarray(value).item()
    return str(value)


def _model_columns(frame: Any, model: FactorModel) -> Any:
    """The model's columns of a pandas or Dask DataFrame. The others are never read."""
    columns = tuple(frame.columns)
    wanted = model.variables(columns)
    if model.group in wanted:
        if plain_spelling(model.group) in map(plain_spelling, model.covariates):
            raise ValueError(
                f"{visible(model.group)} cannot be both the group and a covariate, since it does "
                "not vary within a group. Drop group=, or its regressions."
            )
        raise ValueError(
            f"{visible(model.group)} cannot be both the group and a variable of the model."
        )
    as_names(name for name in columns if name in wanted)  # refuses duplicates
    return frame if tuple(wanted) == columns else frame[list(wanted)]


def _summarized(parts: list[Any], model: FactorModel, design: Design) -> list[Moments]:
    """The model's columns of each of some Moments, Dask tables or tables in memory."""
    if design.given and any(isinstance(part, Moments) for part in parts):
        subject = "weights belong" if design.cluster is None else "clusters belong"
        raise ValueError(
            f"{subject} to single observations, and Moments have none. Give the raw data."
        )
    found = []
    for part in design.with_shared_codes(parts):
        moments = part
        if not isinstance(part, Moments):
            table = design.variables(part, model)
            if hasattr(table, "columns"):
                table = _model_columns(table, model)
            moments = Moments.from_data(table)
            if hasattr(part, "to_delayed"):
                moments = with_rows(moments, part, *design)
            else:
                moments = with_rows(moments, table, *design.of_rows(part, is_coded=True))
        columns = pd.Index(moments.names).get_indexer(pd.Index(model.variables(moments.names)))
        found.append(as_moments(select_variables(moments, columns)))
    return found


def _split(table: pd.DataFrame, column: pd.Series, design: Design) -> Observations:
    has_group = column.notna().to_numpy()
    if n_ungrouped := int(np.sum(~has_group)):
        display.warn(
            f"Left out {count(n_ungrouped, 'observation')} with no value of "
            f"{visible(column.name)}.",
        )
    table, design = table[has_group], design.take(has_group)
    membership = pd.factorize(column[has_group])[0]
    labels = [_as_label(label) for label in column[has_group].drop_duplicates()]
    if not 2 <= len(labels) <= MAX_GROUPS:
        raise ValueError(
            f"{visible(column.name)} has {count(len(labels), 'distinct value')}; group needs from "
            f"2 to {MAX_GROUPS}."
        )
    names, values = as_moments(table).names, as_rows(table)[0]  # screened once, as a whole
    groups = {}
    for number, label in enumerate(labels):
        own = values[membership == number]
        own_design = design.take(membership == number)
        try:
            groups[label] = with_rows(summarize_rows(own, names), own, *own_design)
        except ValueError as error:
            raise ValueError(f"In group {visible(label)}: {error}") from None
    return Observations(GroupedMoments(groups, n_ungrouped), table, membership, design)


def _from_parts(parts: Mapping[Any, Any], model: FactorModel, design: Design) -> Observations:
    if model.group is None or len(parts) < 2:
        raise ValueError(
            "A dict of data is for a FactorModel with group=, and needs two groups or more. For "
            "one table, pass a DataFrame."
        )
    if all(isinstance(part, pd.DataFrame) for part in parts.values()):
        tables = design.with_shared_codes(list(parts.values()))
        table = pd.concat([_model_columns(design.variables(one, model), model) for one in tables])
        labels = [label for label, part in parts.items() for _ in range(len(part))]
        design = design.of_rows(pd.concat([one[design.columns] for one in tables]), is_coded=True)
        column = pd.Series(labels, table.index, name=str(model.group))
        return _with_covariates(table, column, design, model)
    groups = dict(zip(map(_as_label, parts), _summarized(list(parts.values()), model, design)))
    names: Names = next(iter(groups.values())).names
    if differing := [label for label, part in groups.items() if part.names != names]:
        raise ValueError(f"Groups need the same columns in order; {listing(differing)} differ.")
    return Observations(GroupedMoments(groups))
