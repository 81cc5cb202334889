"""Cells as people type them, turned into numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array

MISSING = (
    *("", "NA", "N/A", "n/a", "n.a.", "NaN", "nan", "<NA>", "NULL", "null", "missing"),
    *("#N/A", "#NULL!", ".", "-", "--", "–", "—", "?"),
)
NONE = "none"  # missing among numbers, but among words it may be the lowest answer
_ALWAYS_MISSING = {word.lower() for word in MISSING}
TRUTH_VALUES = {"false": 0.0, "true": 1.0}
UNCALCULATED = "#UNCALCULATED!"  # stands for a workbook's formula that has no stored result

_PLAIN = re.compile(  # with Fortran's exponent too: 6.1D-01
    r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\d*\.\d+[dD][-+]\d+|[iI]nf(?:inity)?)"
)
_GROUPED = {  # 1,234.5 or 1.234,5, by decimal mark
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:[,\s'’]\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:[.\s'’]\d{3})+(?:,\d*)?"),
}
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234
_OTHER_MARK = {".": ",", ",": "."}
# Meant as a number, though not one that can be read safely: 12%, $5, (3), <0.1, 1,5 among 1.5,
# or a spreadsheet's error, such as #DIV/0!.
_NUMBER_LIKE = re.compile(
    r"[-+(<>~$€£\s]*\d[\d\s]*(?:[.,]\d+)?(?:[.,]\d{1,3})?[\s%$€£)*]*|#[A-Z/0]+[!?]"
)


def tidy(cell: Any) -> str:
    if not isinstance(cell, str):
        cell = "" if pd.isna(cell) is True else str(cell)
    return cell.strip().replace("−", "-")


def is_number(text: str) -> bool:
    """Under either decimal mark."""
    if _PLAIN.fullmatch(text.replace(",", ".")):
        return True
    return any(grouped.fullmatch(text) for grouped in _GROUPED.values())


def is_number_like(text: str) -> bool:
    return bool(_NUMBER_LIKE.fullmatch(text))


def is_missing(text: str) -> bool:
    return text.lower() in _ALWAYS_MISSING or text.lower() == NONE


def plain_number(text: str) -> float | None:
    """The number in an option, under either decimal mark; None for a word."""
    text = tidy(text).replace(",", ".")
    return float(text.lower().replace("d", "e")) if _PLAIN.fullmatch(text) else None


def find_decimal(cells: Iterable[Any], default: str) -> str:
    """The decimal mark that the text cells show; an error if it could be a thousands mark."""
    votes, doubtful = {".": 0, ",": 0}, {}
    for cell, repeats in Counter(cell for cell in cells if isinstance(cell, str)).items():
        text = tidy(cell)
        last = max(text.rfind("."), text.rfind(","))
        if last < 0 or not is_number(text):
            continue
        mark = text[last]
        if _EITHER_WAY.fullmatch(text):
            doubtful[mark] = text
        elif text.count(mark) == 1:
            votes[mark] += repeats
        else:
            votes[_OTHER_MARK[mark]] += repeats
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    if example := doubtful.get(_OTHER_MARK[default]):
        raise ValueError(
            f"{example} could have a decimal mark or a thousands separator. Say which with "
            "--decimal (decimal= in Python): '.' or ','."
        )
    return default


def to_numbers(
    column: pd.Series, decimal: str, answers: Mapping[str, float]
) -> tuple[Array, pd.Series]:
    """The column as floats, and those of its cells that are neither numbers nor missing.

    `answers` gives the numbers of answers in words, which are in lower case.
    """
    if column.dtype.kind in "iuf":
        return column.to_numpy(float, copy=True), column.iloc[:0].astype(object)
    index, distinct = pd.factorize(column.astype(object), use_na_sentinel=False)
    texts = [tidy(cell) for cell in distinct]
    values = [
        _number(text, decimal if isinstance(cell, str) else ".", answers)
        for cell, text in zip(distinct, texts)
    ]
    has_numbers = any(is_number(text) or text.lower() in TRUTH_VALUES for text in texts)
    if any(text.lower() in answers and not is_number(text) for text in texts):
        # Then a number, or "None", has a place on the scale only if the answers list it too.
        values = [np.nan if text.lower() in _ALWAYS_MISSING else None for text in texts]
        values = [answers.get(text.lower(), value) for text, value in zip(texts, values)]
    elif None in values and not has_numbers:
        values = [None if text.lower() == NONE else value for text, value in zip(texts, values)]
    is_word = np.array([value is None for value in values], dtype=bool)[index]
    words = pd.Series(np.array(texts, object)[index[is_word]], column.index[is_word], object)
    return np.array(values, dtype=float)[index], words


def has_ordered_words(column: pd.Series, answers: Mapping[str, float]) -> bool:
    """Whether the column has True and False, or any of the `answers`."""
    words = {tidy(cell).lower() for cell in column.unique()}
    return not words.isdisjoint([*TRUTH_VALUES, *answers])


def _number(text: str, decimal: str, answers: Mapping[str, float]) -> float | None:
    """NaN for a missing value, and None for a word."""
    digits, thousands = text, _OTHER_MARK[decimal]
    if _GROUPED[decimal].fullmatch(text):
        digits = re.sub(rf"[{thousands}\s'’]", "", text)
    if thousands not in digits and (number := plain_number(digits)) is not None:
        return number
    word = text.lower()
    if word in answers:
        return answers[word]
    return np.nan if is_missing(word) else TRUTH_VALUES.get(word)
