"""Finding the table in a file: the user's options, cells as people type them, and the header."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing, visible
from fa_pymc.io.survey import is_identifier_name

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

type Grid = list[list[Any]]

SAMPLE_COLUMNS = 200  # enough to tell a row of words from a row of numbers
MOST_WORDING_ROWS = 3  # Qualtrics writes two


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read_table`."""

    columns: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    keep: Sequence[str] = ()
    n_obs: int | None = None
    ddof: int = 0
    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    missing: Sequence[str] = ()
    real: Sequence[str] = ()
    answers: Sequence[str] = ()
    ordinal: Sequence[str] = ()  # for commands: "all", "none", "auto" or columns
    group: str | None = None  # for commands: the column of `keep` that is known to hold labels,
    weights: str | None = None  # and the one that is known to hold numbers
    cluster: str | None = None  # a column of `keep` that does not stop the file being streamed
    id_column: str | None = None  # by default, one that looks like it
    ids_as_text: bool = False  # so that 007 stays 007, which slows the reading of a large file

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ','; got {self.decimal!r}.")
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"delimiter must be one character; got {self.delimiter!r}.")
        if self.keep and self.n_obs is not None:
            raise ValueError(
                "A matrix has no observations, so no column can be kept. Give the raw data instead."
            )
        ranks = self.answer_values.values()  # a repeated answer leaves a gap among them
        if len(ranks) == 1 or max(ranks, default=0) != len(ranks):
            raise ValueError(
                "answers must list two responses or more, each once, from the lowest to the "
                "highest."
            )

    @property
    def answer_values(self) -> dict[str, float]:
        """Each answer in words, in lower case, and its number: 1, 2, 3, ..."""
        words = self.answers[0].split(",") if len(self.answers) == 1 else self.answers
        return {word.strip().lower(): float(rank) for rank, word in enumerate(words, start=1)}


def chosen(names: list[str], options: ReadOptions) -> list[int]:
    """The positions of the candidate variables, in the order asked for."""
    wanted = range(len(names)) if options.columns is None else locate(options.columns, names)
    unwanted = {*locate(options.exclude, names), *locate(options.keep, names)}
    if options.id_column is not None:
        unwanted.update(locate([options.id_column], names))
    return [j for j in wanted if j not in unwanted]


def label_positions(names: list[str], options: ReadOptions) -> list[int]:
    """The columns that are kept or may hold the ids, whose cells a reader must leave as written."""
    positions = [j for j in locate(options.keep, names) if names[j] != options.weights]
    if options.id_column is not None:
        positions += locate([options.id_column], names)
    elif options.ids_as_text:
        positions += [j for j, name in enumerate(names) if is_identifier_name(name)]
    return positions


def locate(entries: Iterable[str], names: list[str]) -> list[int]:
    """The positions of these columns. A column's own name is never taken for a list or a range."""
    places = defaultdict(list)
    for j, name in enumerate(names):
        places[name].append(j)
    positions, unknown = [], []
    for part in split_lists(entries, names):
        if part in places:
            positions += places[part]
        elif ends := _ends_of_range(part, places):
            positions += range(ends[0], ends[1] + 1)
        else:
            unknown.append(part)
    if unknown:
        raise ValueError(
            f"The file has no column {listing(unknown)}; it has {listing(filter(None, names))}."
        )
    return list(dict.fromkeys(positions))


def split_lists(entries: Iterable[str], names: list[str]) -> list[str]:
    known, parts = set(names), []
    for entry in entries:
        parts += [entry] if entry in known else [part.strip() for part in entry.split(",")]
    return parts


def _ends_of_range(text: str, places: dict[str, list[int]]) -> tuple[int, int] | None:
    for colon in (i for i, character in enumerate(text) if character == ":"):
        first, last = text[:colon].strip(), text[colon + 1 :].strip()
        if first and last and first in places and last in places:
            if places[first][0] > places[last][-1]:
                raise ValueError(
                    f"The range {visible(text)} runs backward. Write {visible(f'{last}:{first}')}."
                )
            return places[first][0], places[last][-1]
    return None


def columns_option(positions: Sequence[int], names: list[str]) -> str:
    """The --columns option that selects these columns, ready to paste into a shell."""
    parts = []
    for _, pairs in groupby(enumerate(positions), key=lambda pair: pair[1] - pair[0]):
        run = [names[j] for _, j in pairs]
        is_range = len(run) > 2 and "," not in run[0] + run[-1]
        parts += [f"{run[0]}:{run[-1]}"] if is_range else run
    entries = parts if any("," in part for part in parts) else [",".join(parts)]
    return " ".join(f"--columns {visible(shlex.quote(entry))}" for entry in entries)


# From cells to numbers


def tidy(cell: Any) -> str:
    if not isinstance(cell, str):
        cell = "" if pd.isna(cell) is True else str(cell)
    return cell.strip().replace("−", "-")


def is_number(text: str) -> bool:
    """Whether the text is a number, under either decimal mark."""
    if _PLAIN.fullmatch(text.replace(",", ".")):
        return True
    return any(grouped.fullmatch(text) for grouped in _GROUPED.values())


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
    """A cell's number: NaN for a missing value, and None for a word."""
    if decimal == "." and text.isascii() and text.replace(".", "", 1).isdigit():  # the usual case
        return float(text)
    digits, thousands = text, _OTHER_MARK[decimal]
    if _GROUPED[decimal].fullmatch(text):
        digits = re.sub(rf"[{thousands}\s'’]", "", text)
    if thousands not in digits and (number := plain_number(digits)) is not None:
        return number
    word = text.lower()
    if word in answers:
        return answers[word]
    return np.nan if is_missing(word) else TRUTH_VALUES.get(word)


# The table's header and decimal mark


@dataclass(frozen=True)
class Layout:
    """`names` has "" for an unnamed column. Values begin after `skip` rows.

    The last `n_wording_rows` of those come after the header. `letters` are a sheet's own names for
    the columns, and `unusable` says why some, by position, cannot be variables. `non_answers` has,
    by position, the values whose labels in the file say "Don't know" or the like, and
    `value_labels` has all such labels. `ordered` are the columns that the file declares ordinal.

    A file `has_types` if it stores text and numbers differently. It `has_bare_na` if it quotes its
    text but never NA, as R writes a missing value.
    """

    names: list[str]
    skip: int = 0
    decimal: str = "."
    has_decimal_commas: bool = False
    n_wording_rows: int = 0
    letters: list[str] | None = None
    unusable: Mapping[int, str] = field(default_factory=dict)
    non_answers: Mapping[int, Mapping[float, str]] = field(default_factory=dict)
    value_labels: Mapping[int, Mapping[Any, str]] = field(default_factory=dict)
    ordered: Collection[int] = ()
    has_types: bool = False
    has_bare_na: bool = False

    def label(self, position: int) -> str:
        return self.names[position] or f"column {position + 1}"


# An open file. Its chunks number their columns, and their rows from the first with values.
type OpenFile = tuple[Layout, Iterator[pd.DataFrame]]


class _Row(NamedTuple):
    """A row's cells as text, and how many are filled; of its first, how many are of each kind."""

    cells: list[str]
    n_filled: int
    n_values: int
    n_words: int


def find_layout(grid: Grid, options: ReadOptions, default_decimal: str = ".") -> Layout:
    """The layout that the first rows of a sheet or a text file show."""
    rows = _classified(grid, options)
    if not any(row.n_filled for row in rows):
        raise ValueError("The file is empty.")
    header = _find_header(rows, options) if options.header_row is None else options.header_row
    if not 0 <= header <= len(rows):
        raise ValueError(f"header_row must be from 0 (no header) to {len(rows)}; got {header}.")
    n_wording_rows = _count_wording_rows(rows[header:]) if header else 0
    skip = header + n_wording_rows
    body = [row.cells for row in rows[skip:] if row.n_filled]
    if not body:
        raise ValueError("The file has a header but no rows of values.")
    sample = [cell for row in grid[skip:] for cell in row[:SAMPLE_COLUMNS] if isinstance(cell, str)]
    decimal = options.decimal or find_decimal(sample, default_decimal)
    return Layout(
        names=_names(rows[header - 1].cells if header else None, body, options),
        skip=skip,
        decimal=decimal,
        has_decimal_commas=decimal == "," and any("," in c and is_number(tidy(c)) for c in sample),
        n_wording_rows=n_wording_rows,
    )


def _classified(grid: Grid, options: ReadOptions) -> list[_Row]:
    worded_values = {*TRUTH_VALUES, *options.answer_values}

    @cache
    def kind(text: str) -> str:
        if is_number(text) or text.lower() in worded_values:
            return "value"
        return "missing" if is_missing(text) else "word"

    rows = []
    for row in grid:
        cells = list(map(tidy, row))
        kinds = Counter(map(kind, cells[:SAMPLE_COLUMNS]))
        rows.append(_Row(cells, len(cells) - cells.count(""), kinds["value"], kinds["word"]))
    return rows


def _names(header: list[str] | None, body: list[list[str]], options: ReadOptions) -> list[str]:
    widths = Counter(map(len, body))
    width = max(widths) if options.n_obs else widths.most_common(1)[0][0]
    if header is None:
        return [f"V{j + 1}" for j in range(width)]
    names = [name.lstrip("\ufeff") for name in header]
    if width == len(names) + 1 and any(row[-1] for row in body if len(row) == width):
        labels = [row[0] for row in body]
        if not options.n_obs and (width == 2 or len(set(labels)) < len(labels)):
            raise ValueError(
                "The rows have one more field than the header. Name every column; or, if commas "
                "are decimal marks, pass --delimiter ';' (delimiter= in Python)."
            )
        names = ["", *names]  # as R's write.table leaves the row names
    return names + [""] * (width - len(names))


def _count_wording_rows(rows: list[_Row]) -> int:
    """How many of the rows below the header hold the questions' wording, and not answers.

    Unlike a row of answers in words, such a row has text in most columns that no later row repeats.
    """
    for i, row in enumerate(rows[: MOST_WORDING_ROWS + 1]):
        later = {cell for other in rows[i + 1 :] for cell in other.cells[:SAMPLE_COLUMNS]}
        cells = row.cells[:SAMPLE_COLUMNS]
        own = [cell for cell in cells if cell not in later and re.search(r"[^\W\d]", cell)]
        if row.n_values or len(set(own)) < 2 or 2 * len(own) <= len(cells):
            return i
    return 0


def _find_header(rows: list[_Row], options: ReadOptions) -> int:
    """The header's row number, from 1: the fullest row of words before the values start."""
    most_filled = max(row.n_filled for row in rows)
    wide = [i for i, row in enumerate(rows) if 2 * row.n_filled > most_filled]
    if not any(row.n_values for row in rows[wide[0] :]):  # the answers may all be in words
        return wide[0] + 1
    first = _first_row_of_values(rows, wide, is_matrix=options.n_obs is not None)
    if above := [i for i in wide if i < first]:
        # Of equally full rows, one that an empty row sets apart is a title.
        return 1 + max(above, key=lambda i: (rows[i].n_filled, rows[i + 1].n_filled > 0, -i))
    return _header_of_numbers(rows, first, is_matrix=options.n_obs is not None)


def _first_row_of_values(rows: list[_Row], wide: list[int], is_matrix: bool) -> int:
    usual_words = Counter(row.n_words for row in rows if row.n_values).most_common(1)[0][0]
    for i, row in enumerate(rows):
        is_in_table = i >= wide[0] or is_matrix  # a triangle's first rows are narrow
        # A header with some numeric names still has more words than the rows below it.
        is_below_words = any(rows[j].n_words > row.n_words for j in wide if j < i)
        if row.n_values and is_in_table and (row.n_words <= usual_words or is_below_words):
            return i
    raise ValueError("Found no table. Give its --header-row (header_row= in Python).")


def _header_of_numbers(rows: list[_Row], first: int, is_matrix: bool) -> int:
    """The header's row number, or 0 for none, where no row of words comes before the values."""
    cells = rows[first].cells
    numbers = [cell for cell in cells if cell]
    counts_from_zero = numbers == [str(j) for j in range(len(numbers))]
    counts_from_one = numbers == [str(j + 1) for j in range(len(numbers))]
    has_spare_row = sum(row.n_filled > 0 for row in rows[first:]) > len(numbers)
    if is_matrix and (counts_from_zero or counts_from_one) and has_spare_row:
        return first + 1
    if counts_from_zero and (len(numbers) > 3 or not cells[0]):  # as pandas writes an array
        return first + 1
    if first and rows[first - 1].n_filled == 1 and len(cells) == 2:  # one column, split in two?
        return first
    if is_matrix and not any(row.n_filled for row in rows[:first]):
        return 0
    raise ValueError(
        f"Row {first + 1} holds numbers, so it could be values or column names. Pass --header-row 0"
        f" if there is no header, or --header-row {first + 1} if it is one (header_row= in Python)."
        " For a covariance or correlation matrix, give its N with --n-obs."
    )
