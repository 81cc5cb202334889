"""Finding the table in a file: its delimiter, its header and its decimal mark."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from fa_pymc.io.cells import find_decimal, is_missing, is_number, tidy

type Grid = list[list[Any]]

BLANKS = r"\s+"  # the delimiter of columns aligned with spaces


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read_table`."""

    columns: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    n_obs: int | None = None
    ddof: int = 0
    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    missing: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ','; got {self.decimal!r}.")
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"delimiter must be one character; got {self.delimiter!r}.")


@dataclass(frozen=True)
class Layout:
    """`names` has "" for an unnamed column. Values begin after `skip` rows."""

    names: list[str]
    skip: int
    decimal: str


def split(lines: list[str], delimiter: str) -> Grid:
    if delimiter == BLANKS:
        return list(csv.reader(map(str.strip, lines), delimiter=" ", skipinitialspace=True))
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " "))


def kind_of_space(lines: list[str]) -> str:
    """One space, if that gives rows of one length where runs of spaces do not: cells are empty."""
    single, runs = ({len(row) for row in split(lines, d)[1:] if any(row)} for d in (" ", BLANKS))
    return " " if len(single) == 1 < len(runs) else BLANKS


def find_delimiter(lines: list[str]) -> str:
    """Of the usual delimiters in most lines, the one that leaves the most text as numbers."""
    filled = [line.strip("\r\n ") for line in lines if line.strip()]
    lines = [line[:2000] for line in filled[:60]]

    def coverage(delimiter: str) -> int:
        cells = (tidy(cell) for line in lines for cell in split([line], delimiter)[0])
        return sum(len(cell) for cell in cells if is_number(cell))

    candidates = [
        mark for mark in ",;\t| " if 2 * sum(mark in line for line in filled) >= len(filled)
    ]
    return max(candidates, key=coverage, default=";")


def find_layout(grid: Grid, options: ReadOptions, default_decimal: str = ".") -> Layout:
    """From the first rows of a sheet or a text file."""
    rows = [[tidy(cell) for cell in row] for row in grid]
    filled = [sum(map(bool, row)) for row in rows]
    if not any(filled):
        raise ValueError("The file is empty.")
    header = (
        _find_header(rows, filled, options) if options.header_row is None else options.header_row
    )
    if not 0 <= header <= len(rows):
        raise ValueError(f"header_row must be from 0 (no header) to {len(rows)}; got {header}.")
    body = [row for row in rows[header:] if any(row)]
    if not body:
        raise ValueError("The file has a header but no rows of values.")
    widths = Counter(map(len, body))
    width = max(widths) if options.n_obs else widths.most_common(1)[0][0]
    names = [tidy(name).lstrip("\ufeff") for name in rows[header - 1]] if header else []
    if not header:
        names = [f"V{j + 1}" for j in range(width)]
    elif width == len(names) + 1 and any(row[-1] for row in body if len(row) == width):
        labels = [row[0] for row in body]
        if width == 2 or len(set(labels)) < len(labels):
            raise ValueError(
                "The rows have one more field than the header. Name every column; or, if commas "
                "are decimal marks, pass --delimiter ';' (delimiter= in Python)."
            )
        names = ["", *names]  # as R's write.table leaves the row names
    names += [""] * (width - len(names))
    cells = chain.from_iterable(row[:200] for row in grid[header:])
    return Layout(names, header, options.decimal or find_decimal(cells, default_decimal))


def _find_header(rows: Grid, filled: list[int], options: ReadOptions) -> int:
    """The header's row number, from 1: the fullest row of words before the values start."""
    wide = [2 * count > max(filled) for count in filled]
    words = [sum(not (is_number(c) or is_missing(c)) for c in row[:200]) for row in rows]
    numbers = [sum(map(is_number, row[:200])) for row in rows]
    typical = Counter(w for w, n in zip(words, numbers) if n).most_common(1)
    if not typical:
        raise ValueError("The file has no numbers. Check --delimiter (delimiter= in Python).")

    def holds_values(i: int) -> bool:
        # A header with some numeric names still has more words than the rows below it.
        below_words = any(wide[j] and words[j] > words[i] for j in range(i))
        in_table = any(wide[: i + 1]) or options.n_obs
        return bool(numbers[i] and in_table and (words[i] <= typical[0][0] or below_words))

    first = next(filter(holds_values, range(len(rows))), None)
    if first is None:
        raise ValueError("Found no table. Give its --header-row (header_row= in Python).")
    above = [i for i in range(first) if wide[i]]
    if above:
        # Of equally full rows, one that an empty row sets apart is a title.
        return 1 + max(above, key=lambda i: (filled[i], filled[i + 1] > 0, -i))
    numbered = [cell for cell in rows[first] if cell]
    from_zero, from_one = (numbered == [str(j + a) for j in range(len(numbered))] for a in (0, 1))
    if options.n_obs and (from_zero or from_one) and sum(map(bool, filled[first:])) > len(numbered):
        return first + 1  # a matrix with numbered columns
    if from_zero and (len(numbered) > 3 or not rows[first][0]):  # as pandas writes an array
        return first + 1
    if first and filled[first - 1] == 1 and len(rows[first]) == 2:  # one column, split in two?
        return first
    if options.n_obs and first == 0:
        return 0
    raise ValueError(
        f"Row {first + 1} holds numbers, so it could be values or column names. Pass --header-row 0"
        f" if there is no header, or --header-row {first + 1} if it is one (header_row= in Python)."
    )
