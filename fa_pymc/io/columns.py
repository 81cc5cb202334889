"""Choosing a table's variables, and accounting for every column that is left out."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import as_names
from fa_pymc.display import listing, visible
from fa_pymc.io.cells import NUMBER_LIKE, to_numbers
from fa_pymc.io.layout import Layout, ReadOptions

_IDENTIFIER = re.compile(
    r"(?i:index|row|row.?(names?|numbers?|no|id)|no\.?|nr\.?|#|case|obs|subject|participant|"
    r"respondent)|.*[a-z]I[dD]"
)
_ALWAYS_IDENTIFIER = re.compile(r"(?i)id|.*[\s_.]id|unnamed: ?\d+|\.\.\.\d+|")
_SUMMARY = re.compile(r"(?i)(grand )?totals?:?|sum|mean|average")


def chosen(names: list[str], options: ReadOptions) -> list[int]:
    """The positions that `columns` and `exclude` select, in the order asked for."""

    def expand(entries: Iterable[str]) -> list[str]:
        """A list written "a,b,c", unless that is itself a column's name."""
        return [part.strip() for e in entries for part in ([e] if e in names else e.split(","))]

    columns, exclude = expand(options.columns or ()), expand(options.exclude)
    if unknown := [name for name in columns + exclude if name not in names]:
        raise ValueError(
            f"The file has no column {listing(unknown)}; it has {listing(filter(None, names))}."
        )
    order = list(range(len(names)))
    if options.columns is not None:
        order = [j for name in columns for j in order if names[j] == name]
    return [j for j in order if names[j] not in exclude]


def numeric_chunks(
    chunks: Iterable[pd.DataFrame], layout: Layout, options: ReadOptions, left_out: dict[str, str]
) -> Iterator[pd.DataFrame]:
    """The variables of each chunk as floats, without its empty rows. Fills in `left_out`.

    Chunks have numbered columns, and an index that counts rows from the first below the header.
    The first chunk settles each column's role; a later one that contradicts it is an error.
    """
    roles: dict[int, str] = {}
    positions = chosen(layout.names, options)
    for chunk in chunks:
        variables = {}
        for j in positions:
            name = layout.names[j] or f"column {j + 1}"
            numbers, words = to_numbers(chunk[j], layout.decimal, options.missing)
            role = roles[j] = roles.get(j) or _role(layout.names[j], numbers, words, options)
            _check(name, role, numbers, words, layout)
            if role == "variable":
                variables[j] = name, numbers
            elif role != "blank":
                left_out[name] = role
        if not variables:
            raise ValueError(
                "The file has no numeric columns to analyse. Check --delimiter and --columns."
            )
        names, values = zip(*variables.values())
        frame = pd.DataFrame(np.array(values).T, columns=list(as_names(names)))
        yield frame.dropna(how="all")


def _role(name: str, numbers: pd.Series, words: pd.Series, options: ReadOptions) -> str:
    values = numbers.dropna()
    if options.columns is not None:
        return "variable"
    whole = len(values) >= 3 and (values % 1 == 0).all()
    if whole and _ALWAYS_IDENTIFIER.fullmatch(name):  # stacked tables repeat their numbers
        return "row numbers"
    if whole and values.is_unique:
        counting = len(values) >= 10 and values.iloc[0] in (0, 1) and (values.diff()[1:] == 1).all()
        if counting or _IDENTIFIER.fullmatch(name):
            return "row numbers"
    if _is_text(numbers, words):
        return "text"
    return "variable" if name or len(values) else "blank"


def _is_text(numbers: pd.Series, words: pd.Series) -> bool:
    meant = words.str.strip().str.fullmatch(NUMBER_LIKE)
    return bool(numbers.count() + meant.sum() < words[~meant].nunique())


def _check(name: str, role: str, numbers: pd.Series, words: pd.Series, layout: Layout) -> None:
    def place(row: int) -> str:
        line = f" (line {row + 1 + layout.skip} of the file)" * bool(layout.skip)
        return f"Column {visible(name)}, row {row + 1}{line}"

    if role == "variable" and len(words):
        raise ValueError(
            f"{place(words.index[0])}: {words.iloc[0]!r} is not a number. Correct it, declare it "
            "with --missing, or leave the column out with --exclude; if the table was misread, "
            "see --decimal and --header-row."
        )
    if role in ("text", "blank") and numbers.count() > max(len(words), 10 * (role == "text")):
        raise ValueError(
            f"{place(numbers.first_valid_index())}: numbers follow where there were none. "
            "Choose with --columns or --exclude."
        )
    last = words.tail(3)
    last = last[last.index >= numbers.index.max() - 4]
    for row, word in last.items():
        if _SUMMARY.fullmatch(word.strip()) and (words == word).sum() == 1:
            raise ValueError(
                f"{place(row)}: {word!r} marks a summary, not an observation. Delete that row."
            )
