"""Ordinal items, whose responses are ordered categories: their coding, and how they are found."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data import limits
from fa_pymc.data.arrays import (
    Array,
    Names,
    as_dataframe,
    as_names,
    as_rows,
    check_finite,
    positions,
)
from fa_pymc.data.distortion import harm_of_scoring
from fa_pymc.data.moments import Moments
from fa_pymc.display import listing, visible

MAX_CATEGORIES = 25  # a column with more is a measurement, and its tables would be mostly empty

FEW_VALUES = 4  # with five or more, Gaussian estimates are about as good, unless there is skew
LONG_SCALE = 11  # the values of the longest usual rating scale, from 0 to 10
GLANCES = (12, 100)  # rows; most continuous tables show more values than a scale in the first
ORDERED = "ordered"  # the key, in a DataFrame's attrs, of the columns read from ordered words


@dataclass(frozen=True)
class Coding:
    """Each variable's `categories`, lowest first. A continuous variable has none.

    If "auto" took long scales as ordinal, `reason` says why.
    """

    names: Names
    categories: tuple[Names, ...]
    reason: str = field(default="", compare=False)

    @cached_property
    def n_categories(self) -> Array:
        return np.array([len(own) for own in self.categories])

    @property
    def is_ordinal(self) -> Array:
        return self.n_categories > 0

    @property
    def ordinal(self) -> list[Any]:
        return [name for name, own in zip(self.names, self.categories) if own]

    @property
    def continuous(self) -> list[Any]:
        return [name for name, own in zip(self.names, self.categories) if not own]

    @property
    def scores(self) -> list[Array]:
        """Each variable's `answer_scores`."""
        return [answer_scores(own) for own in self.categories]

    def encode(self, rows: Any) -> tuple[Array, pd.Index]:
        """New rows (n, p) as `Items.values` has them, and their index. Matched by name."""
        frame = as_dataframe(rows)
        frame = frame.iloc[:, positions(as_names(frame.columns), self.names, "rows")]
        values = np.zeros(frame.shape)
        values[:, ~self.is_ordinal] = as_rows(frame.iloc[:, ~self.is_ordinal])[0]
        check_finite(values, self.names)
        for j in np.flatnonzero(self.is_ordinal).tolist():
            values[:, j] = self._numbers_of(frame.iloc[:, j], j)
        return values, frame.index

    def scored(self, values: Array) -> Array:
        """Rows (n, p) with each category number replaced by its score."""
        scored = values.copy()
        for column, scores in zip(scored.T, self.scores):
            if len(scores):
                column[:] = np.interp(column, np.arange(len(scores)), scores)
        return scored

    def unscored(self, scored: Array) -> Array:
        """The inverse of `scored`."""
        values = scored.copy()
        for column, scores in zip(values.T, self.scores):
            if len(scores):
                column[:] = np.interp(column, scores, np.arange(len(scores))).round()
        return values

    def in_order(self, names: Names) -> "Coding":
        """The coding of these variables. Labels that are all new are taken by position."""
        of_name = dict(zip(self.names, self.categories))
        if of_name.keys().isdisjoint(names):
            return replace(self, names=names)
        return Coding(names, tuple(of_name[name] for name in names), self.reason)

    def describe(self) -> str:
        """Which variables are treated how, and any `reason`."""
        how = "Every variable is treated as ordinal."
        if self.continuous:
            how = f"Ordinal: {listing(self.ordinal)}. Continuous: {listing(self.continuous)}."
        if self.reason:
            return f"{how} Treating the items as continuous would mislead: {self.reason}."
        return how

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Coding":
        saved = json.loads(text)
        categories = tuple(map(tuple, saved["categories"]))
        return cls(tuple(saved["names"]), categories, saved.get("reason", ""))

    def _numbers_of(self, column: pd.Series, j: int) -> Array:
        index, distinct = pd.factorize(column)
        number = {label: i for i, label in enumerate(self.categories[j])}
        if unknown := [label for label in map(_as_label, distinct) if label not in number]:
            raise ValueError(
                f"{visible(self.names[j])} has the responses {listing(unknown)}, but the model has "
                f"only the categories {listing(self.categories[j])}. Recode them, or set them to "
                "NaN."
            )
        return np.array([*(number[_as_label(label)] for label in distinct), np.nan])[index]


@dataclass(frozen=True, eq=False)
class Items:
    """`values` (n, p) has each ordinal response's category, counted from 0, and NaN where missing.

    Every category is used by some row, though not always in each group, and every row has some
    value. Any sampling `weights` (n,) are positive, on the user's own scale, any `clusters` (n,)
    are codes that all groups share, and any `groups` (n,) has the number of each row's group.
    `covariates` names the columns that the model takes as given.
    """

    coding: Coding
    values: Array
    weights: Array | None = None
    clusters: Array | None = None
    groups: Array | None = None
    covariates: Names = ()

    @classmethod
    def of(
        cls,
        frame: pd.DataFrame,
        is_ordinal: Array,
        weights: Array | None = None,
        clusters: Array | None = None,
        groups: Array | None = None,
    ) -> "Items":
        """The items of a table whose columns are numbers, booleans or ordered Categoricals."""
        counts = frame.notna().any(axis=1).to_numpy() & (True if weights is None else weights > 0)
        frame = frame[counts]
        weights, clusters, groups = _of_rows(counts, weights, clusters, groups)
        categories = [
            _categories_of(name, column) if chosen else ()
            for (name, column), chosen in zip(frame.items(), is_ordinal)
        ]
        coding = Coding(as_names(frame.columns), tuple(categories))
        return cls(coding, coding.encode(frame)[0], weights, clusters, groups)

    @property
    def by_group(self) -> tuple["Items", ...]:
        """Each group's rows, with the same coding."""
        return (self,) if self.groups is None else self._groups

    def of_group(self, group: int) -> "Items":
        return self.by_group[group]

    @cached_property
    def _groups(self) -> tuple["Items", ...]:
        assert self.groups is not None
        found = []
        for group in range(self.groups.max() + 1):
            rows = self.groups == group
            weights, clusters = _of_rows(rows, self.weights, self.clusters)
            found.append(
                replace(
                    self, values=self.values[rows], weights=weights, clusters=clusters, groups=None
                )
            )
        return tuple(found)

    @property
    def relative_weights(self) -> Array:
        """The sampling weights (n,) scaled to a mean of 1, or ones."""
        if self.weights is None:
            return np.ones(len(self.values))
        return self.weights / self.weights.mean()

    def answer_covariance(self) -> Array:
        """The covariance (p, p) of the item scores, each pair over the rows that have both."""
        scored = self.coding.scored(self.values)
        observed, weights = (~np.isnan(scored)).astype(float), self.relative_weights
        mean = weights @ np.nan_to_num(scored) / (weights @ observed)
        centred, totals = np.nan_to_num(scored - mean), observed.T * weights @ observed
        return centred.T * weights @ centred / np.where(totals > 0, totals, 1)

    def take(self, rows: Array) -> "Items":
        """These rows, coded without the categories that they lack."""
        frame = pd.DataFrame(self.values[rows], columns=self.coding.names)
        of_rows = _of_rows(rows, self.weights, self.clusters, self.groups)
        taken = Items.of(frame, self.coding.is_ordinal, *of_rows)
        return replace(taken, covariates=self.covariates)

    def shuffled(self, rng: np.random.Generator) -> "Items":
        """The items with each column in a random order of its own, and the same values missing."""
        values = self.values.copy()
        for column in values.T:
            is_observed = ~np.isnan(column)
            column[is_observed] = rng.permutation(column[is_observed])
        return replace(self, values=values)


def _of_rows(rows: Array, *columns: Array | None) -> list[Array | None]:
    return [None if column is None else column[rows] for column in columns]


def answer_scores(categories: Names) -> Array:
    """Each category's score: itself if they are rising numbers, and otherwise its rank."""
    if all(map(pd.api.types.is_number, categories)) and list(categories) == sorted(categories):
        return np.array(categories, dtype=float)
    return np.arange(1.0, len(categories) + 1)


def threshold_names(count: int) -> list[str]:
    return [f"t{number + 1}" for number in range(count)]


def _categories_of(name: Any, column: pd.Series) -> Names:
    used = column.dropna().drop_duplicates().sort_values()
    if len(used) > MAX_CATEGORIES:
        raise ValueError(
            f"{visible(name)} has {len(used):,} distinct values, too many for an ordinal item (at "
            f"most {MAX_CATEGORIES}). List the ordinal columns: FactorModel(..., ordinal=[...])."
        )
    return tuple(map(_as_label, used))


def _as_label(answer: Any) -> Any:
    """A plain number, boolean or text, which JSON can hold."""
    if isinstance(answer, bool | np.bool_):
        return bool(answer)
    if pd.api.types.is_number(answer):
        return int(answer) if float(answer).is_integer() else float(answer)
    return str(answer)


# Deciding which columns are ordinal


def choose_ordinal(ordinal: Any, moments: Moments, table: Any, covariates: Names = ()) -> Array:
    """True (p,) for the ordinal columns, by a model's `ordinal` option.

    `table` has the variables of `moments`, or is None where only those were given. `covariates`
    are never ordinal, whatever their values, since no model is assumed for them.
    """
    names = moments.names
    modelled = np.array([name not in covariates for name in names], dtype=bool)
    if isinstance(ordinal, bool):
        return modelled & ordinal
    if ordinal != "auto":
        wanted = {str(name).strip() for name in ordinal}
        return modelled & np.array([str(name).strip() in wanted for name in names])
    return modelled & (
        _ordered_by_type(table, len(names)) | in_battery(moments, table, modelled, FEW_VALUES)
    )


def check_listed(listed: Names, columns: Names) -> None:
    """A list may name columns that the model leaves out, but not ones that the data lack."""
    known = {str(name).strip(): name for name in columns}
    if unknown := [name for name in listed if str(name).strip() not in known]:
        raise ValueError(
            f"ordinal names {listing(unknown)}, which the data lack; their columns are "
            f"{listing(known)}."
        )


def has_ordered_columns(table: Any) -> bool:
    return isinstance(table, pd.DataFrame) and any(map(_is_ordered, set(table.dtypes.tolist())))


def with_ranks(table: Any, but: Sequence[Any] = ()) -> Any:
    """A DataFrame with its ordered Categoricals as numbers; any other table as it is.

    They become their own categories if those are rising numbers, and otherwise 1, 2, 3, ...
    """
    if not has_ordered_columns(table):
        return table
    ranked, spared = table.copy(deep=False), [name for name in but if np.ndim(name) == 0]
    for j, (name, column) in enumerate(table.items()):
        if _is_ordered(column.dtype) and name not in spared:
            scores = answer_scores(tuple(column.cat.categories))
            ranked.isetitem(j, np.append(scores, np.nan)[column.cat.codes])
    return ranked


def without_ranks(table: pd.DataFrame, original: pd.DataFrame) -> pd.DataFrame:
    """Some rows and columns of `with_ranks(original)`, with its ordered Categoricals again."""
    table, dtypes = table.copy(deep=False), dict(original.dtypes.items())
    for name in table.columns:
        if _is_ordered(dtype := dtypes[name]):
            codes = pd.Index(answer_scores(tuple(dtype.categories))).get_indexer(table[name])
            table[name] = pd.Categorical.from_codes(codes, dtype=dtype)
    return table


def has_few_values(rows: Array, most: int = FEW_VALUES) -> Array:
    """True (p,) for the columns with at `most` so many values, of which one is repeated."""
    n_values, n_observed = _count_values(rows), np.count_nonzero(~np.isnan(rows), axis=0)
    return (n_values <= most) & (n_observed > n_values)


def are_half(chosen: Array) -> bool:
    return 2 * int(np.count_nonzero(chosen)) >= len(chosen)


def looks_ordinal(rows: pd.DataFrame) -> bool:
    """Whether these first rows of a file have ordered columns, or mostly short scales."""
    return bool(rows.attrs.get(ORDERED)) or are_half(has_few_values(rows.to_numpy()))


def looks_misleading(rows: pd.DataFrame) -> bool:
    """Whether these first rows of a file have long scales that "auto" would take as ordinal."""
    is_item = has_few_values(rows.to_numpy(), LONG_SCALE)
    if not are_half(is_item) or len(is_item) > limits.ORDINAL_VARIABLES:
        return False
    return bool(harm_of_scoring(rows.to_numpy()[:, is_item], is_item[is_item]))


def in_battery(moments: Moments, table: Any, counted: Array, most: int) -> Array:
    """The columns with at `most` so many values, if at least half of those `counted` are such."""
    excerpt, none = moments.excerpt, np.zeros(len(moments.names), dtype=bool)
    if excerpt is not None:
        some = excerpt.rows if len(excerpt.rows) else moments.rows
        if not all(are_half(_count_values(some[:size])[counted] <= most) for size in GLANCES):
            return none
    if table is not None and not hasattr(table, "to_delayed"):
        few = has_few_values(as_rows(with_ranks(table))[0], most)
    elif excerpt is None:  # a matrix says nothing of the values behind it
        return none
    elif excerpt.tallies:
        few = np.array([len(t.values) <= min(most, t.n_observed - 1) for t in excerpt.tallies])
    else:
        few = has_few_values(some, most)
    return few & counted if are_half(few[counted]) else none


def _count_values(rows: Array) -> Array:
    ascending = np.sort(rows, axis=0)  # NaN comes last, and is greater than nothing
    return 1 + np.count_nonzero(ascending[1:] > ascending[:-1], axis=0)


def _ordered_by_type(table: Any, p: int) -> Array:
    """Booleans, ordered Categoricals, and what the reader found to be either."""
    found = np.zeros(p, dtype=bool)
    if not hasattr(table, "dtypes"):
        return found
    if marked := getattr(table, "attrs", {}).get(ORDERED):
        found |= table.columns.isin(marked)
    dtypes = table.dtypes.tolist()
    if all(dtype.kind in "iuf" for dtype in set(dtypes)):
        return found
    for j, dtype in enumerate(dtypes):
        found[j] |= _is_ordered(dtype) or dtype.kind == "b"
        if dtype == np.dtype(object) and isinstance(table, pd.DataFrame):  # if some are missing
            found[j] |= pd.api.types.infer_dtype(table.iloc[:, j]) == "boolean"
    return found


def _is_ordered(dtype: Any) -> bool:
    return isinstance(dtype, pd.CategoricalDtype) and bool(dtype.ordered)
