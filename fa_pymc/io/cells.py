"""Cells as people type them, turned into numbers."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

MISSING = (
    *("", "NA", "N/A", "n/a", "n.a.", "NaN", "nan", "<NA>", "NULL", "null", "None", "missing"),
    *("#N/A", "#NULL!", ".", "-", "--", "–", "—", "?"),
)
_MISSING_IN_ANY_CASE = {word.lower() for word in MISSING}
_PLAIN = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[iI]nf(?:inity)?)"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{mark}\s'’]\d{{3}})+(?:[{decimal}]\d*)?"
# Meant as a number, though not one that can be read safely: 12%, $5, (3), <0.1, 1,5 among 1.5.
NUMBER_LIKE = r"[-+(<>~$€£\s]*\d[\d\s]*(?:[.,]\d+)?(?:[.,]\d{1,3})?[\s%$€£)*]*"


def tidy(cell: Any) -> str:
    return "" if pd.isna(cell) else str(cell).strip().replace("−", "-")


def is_number(text: str) -> bool:
    """Under either decimal mark."""
    grouped = _GROUPED.format(mark=".,", decimal=".,")
    return bool(re.fullmatch(_PLAIN, text.replace(",", ".")) or re.fullmatch(grouped, text))


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING_IN_ANY_CASE


def find_decimal(cells: Iterable[Any], default: str) -> str:
    """The decimal mark that the text cells show; an error if it could be a thousands mark."""
    votes, doubtful = {".": 0, ",": 0}, {}
    for text in (tidy(cell) for cell in cells if isinstance(cell, str)):
        marks = re.findall("[.,]", text)
        if marks and is_number(text):
            if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", text):
                doubtful[marks[-1]] = text
            else:
                votes[marks[-1] if marks.count(marks[-1]) == 1 else _other(marks[-1])] += 1
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    if example := doubtful.get(_other(default)):
        raise ValueError(
            f"{example} could have a decimal mark or a thousands separator. Say which with "
            "--decimal (decimal= in Python): '.' or ','."
        )
    return default


def to_numbers(
    column: pd.Series, decimal: str, missing: Iterable[str]
) -> tuple[pd.Series, pd.Series]:
    """The column as floats, and those of its cells that are neither numbers nor missing."""
    codes = [
        float(word.replace(",", "."))
        for word in missing
        if re.fullmatch(_PLAIN, word.replace(",", "."))
    ]
    if column.dtype.kind in "iuf":
        numbers, words = column.astype(float), column.iloc[:0].astype(str)
    else:
        grouped = re.compile(_GROUPED.format(mark=_other(decimal), decimal=decimal))
        absent = _MISSING_IN_ANY_CASE | {word.lower() for word in missing}

        def read(cell: Any) -> float | None:
            text = tidy(cell)
            if isinstance(cell, str):
                if grouped.fullmatch(text):
                    text = re.sub(rf"[{_other(decimal)}\s'’]", "", text)
                text = text.translate({ord(decimal): ".", ord(_other(decimal)): ","})
            if re.fullmatch(_PLAIN, text):
                return float(text)
            return np.nan if tidy(cell).lower() in absent else None

        positions, distinct = pd.factorize(column.astype(object), use_na_sentinel=False)
        values = [read(cell) for cell in distinct]
        numbers = pd.Series(np.array(values, dtype=float)[positions], column.index)
        words = column[np.array([value is None for value in values], dtype=bool)[positions]].astype(
            str
        )
    return numbers.mask(numbers.isin(codes)) if codes else numbers, words


def _other(mark: str) -> str:
    return "," if mark == "." else "."
