"""The columns that are kept beside the variables: groups, weights and ids.

Whether one holds numbers or labels depends on all its cells, so it is settled after the last chunk.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.display import listing, visible
from fa_pymc.io.cells import is_missing, is_number, to_numbers
from fa_pymc.io.layout import Layout
from fa_pymc.io.missing import MissingCode
from fa_pymc.io.options import ReadOptions

NEVER_LABELS = ("", ".", "#N/A", "#NULL!", "<NA>")  # only programs write these, for a missing value
# A leading zero, or more digits than a float holds.
_CODE = re.compile(r"[-+]?(0\d.*|\d{16,})")
_SHORTEST_FORM = re.compile(r"-?(0|[1-9]\d*)([.,](0|\d*[1-9]))?")  # 2, 2.0 and 2.5, but not 2.50


def as_written(cell: Any) -> str:
    """A cell's text. A whole number that the file stores as a float has no decimal point."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if pd.isna(cell) is True else str(cell).strip()


def kept_column(
    cells: pd.Series,
    position: int,
    layout: Layout,
    options: ReadOptions,
    codes: Sequence[MissingCode],
) -> pd.Series:
    """The column as numbers if that loses nothing, and otherwise as the labels written."""
    name = layout.names[position]
    numbers, words = to_numbers(cells, layout.decimal, answers={})
    was_number = ~np.isnan(numbers)
    for code in codes:
        code.blank_numbers(numbers[:, None], np.array([position]))
    if name == options.weights and words.empty:
        return pd.Series(numbers, cells.index)

    texts = cells.astype(object).map(as_written).astype("str")
    texts = texts.mask(texts.isin([*NEVER_LABELS, "NA"] if layout.has_bare_na else NEVER_LABELS))
    is_group, value_labels = name == options.group, layout.value_labels.get(position, {})
    is_labelled = _uses_value_labels(cells, value_labels, is_group)
    if is_labelled:
        texts = cells.map(_told_apart(value_labels, cells)).astype("str").fillna(texts)
    for code in codes:
        texts = code.without_words(texts, position).reindex(cells.index)
    texts = texts.mask(was_number & np.isnan(numbers)).astype("str")

    values = pd.Series(numbers, cells.index).where(texts.notna())
    if is_labelled or texts[words.index].notna().any():
        return texts
    return texts if _are_codes(cells[values.notna()], values, layout, is_group) else values


def describe_doubtful_labels(kept: pd.DataFrame) -> list[str]:
    """A note for each column of labels in which one, such as NA, may have meant a missing value."""
    notes = []
    for name, column in kept.select_dtypes(exclude="number").items():
        if doubtful := [label for label in column.dropna().unique() if is_missing(label)]:
            notes.append(
                f"Column {visible(name)} keeps {listing(map(repr, doubtful))} among its labels. "
                "To read a label as a missing value, name it with --missing (missing= in Python)."
            )
    return notes


def _are_codes(cells: pd.Series, values: pd.Series, layout: Layout, is_group: bool) -> bool:
    """Whether the cells say more than their `values`, as 01 does, or 1.10 beside 1.1."""
    distinct = cells.unique()
    texts = set(map(as_written, distinct))
    if layout.has_types and any(isinstance(cell, str) and is_number(cell) for cell in distinct):
        return True
    if is_group and not all(map(_SHORTEST_FORM.fullmatch, texts)):
        return True
    return len(texts) > values.nunique() or any(map(_CODE.fullmatch, texts))


def _uses_value_labels(cells: pd.Series, value_labels: Mapping[Any, str], is_group: bool) -> bool:
    """A group shows any that it has. An age with a label for 99 alone is still a number."""
    distinct = cells.dropna().drop_duplicates()
    n_labelled = distinct.isin(list(value_labels)).sum()
    return n_labelled > 0 and (is_group or 2 * n_labelled >= len(distinct))


def _told_apart(value_labels: Mapping[Any, str], cells: pd.Series) -> dict[Any, str]:
    """The labels in use. One that two codes share is followed by the code, so no groups merge."""
    used = {
        code: value_labels.get(code, "").strip() or as_written(code)
        for code in cells.dropna().unique()
    }
    uses = Counter(used.values())
    return {
        code: label if uses[label] == 1 else f"{label} ({as_written(code)})"
        for code, label in used.items()
        if code in value_labels
    }
