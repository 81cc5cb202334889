"""Telling a table's variables from its text and its row numbers."""

import math
import re

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.io.cells import is_number_like

VARIABLE, TEXT, ROW_NUMBERS = "variable", "text", "row numbers"
BLANK = "blank"  # no name and no values, as after a trailing delimiter
LISTS, DATES = "lists", "dates"
EMPTY = "empty"  # a name, but no values in the whole file
DATE_OUT_OF_RANGE = "A date in {} lies outside the years 1 to 9999. Correct it."

_ALWAYS_IDENTIFIER = re.compile(r"(?i)id|.*[\s_.]id|unnamed: ?\d+|\.\.\.\d+|")
_IDENTIFIER_IF_UNIQUE = re.compile(
    r"(?i:index|row|row.?(names?|numbers?|no|id)|no\.?|nr\.?|#|case|obs|subject|participant|"
    r"respondent)|.*[a-z]I[dD]"
)
_PERHAPS_IDENTIFIER = re.compile(
    r"(?i)(case|resp|respondent|response|subj|subject|participant|person|record|student|user|"
    r"p|s|u|r)[\s_.]?(id|no|nr|num|number|code)|id[\s_.]?(no|nr|num|number|code)|lfdn|seqn|serial"
)
LONG_COUNT = 10  # so many rows that count up by one are no measurement


def role_of(name: str, values: Array, words: pd.Series | None) -> str:
    """From a column's first chunk: its numbers (n,), NaN elsewhere, and its cells in words."""
    if _may_be_row_numbers(name, values) and _is_row_numbers(name, values[~np.isnan(values)]):
        return ROW_NUMBERS
    if words is not None and is_text(values, words):
        return TEXT
    return VARIABLE if name or not np.isnan(values).all() else BLANK


def is_identifier_name(name: str) -> bool:
    patterns = _ALWAYS_IDENTIFIER, _IDENTIFIER_IF_UNIQUE, _PERHAPS_IDENTIFIER
    return any(pattern.fullmatch(name) for pattern in patterns)


def _may_be_row_numbers(name: str, values: Array) -> bool:
    """A quick test, which spares most columns of a wide table the full one."""
    if _ALWAYS_IDENTIFIER.fullmatch(name) or _IDENTIFIER_IF_UNIQUE.fullmatch(name):
        return True
    start = values[:3].tolist()
    return start in ([0, 1, 2], [1, 2, 3]) or any(map(math.isnan, start))


def _is_row_numbers(name: str, numbers: Array) -> bool:
    if len(numbers) < 3 or not np.isfinite(numbers).all() or (numbers % 1).any():
        return False
    if _ALWAYS_IDENTIFIER.fullmatch(name):  # stacked tables repeat their numbers
        return True
    if _IDENTIFIER_IF_UNIQUE.fullmatch(name):
        return len(np.unique(numbers)) == len(numbers)
    return len(numbers) >= LONG_COUNT and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()


def is_text(values: Array, words: pd.Series) -> bool:
    """Whether the distinct words outnumber the cells that are, or are meant as, numbers."""
    counts = words.value_counts()
    is_meant = np.array([is_number_like(word) for word in counts.index], dtype=bool)
    return bool(np.count_nonzero(~np.isnan(values)) + counts[is_meant].sum() < np.sum(~is_meant))
