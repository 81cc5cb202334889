"""Delimited text."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from fa_pymc.data import limits
from fa_pymc.io.layout import MISSING, Grid, Layout, OpenFile, find_layout, is_number, tidy
from fa_pymc.io.options import ReadOptions, label_positions

BLANKS = r"\s+"  # the delimiter of columns aligned with spaces or tabs
SAMPLE_LINES = 300
SAMPLE_CHARACTERS = 100_000  # of a wide file fewer lines are sampled,
FEWEST_SAMPLE_LINES = 12  # but enough to get past a title and the header
_FORTRAN_FORMAT = re.compile(r"(?i)\s*(\*|\(\d*[DEFG]\d+\.\d+\))\s*")
_TOUCHING_MINUS = re.compile(r"(?<![\w.])(\d*\.\d+(?:[DE][-+]\d\d)?)(?=-\d*\.\d)")  # 0.5-0.3


def open_text(path: Path, options: ReadOptions, chunk_cells: int) -> OpenFile:
    lines = _first_lines(path, options)
    if lines and re.fullmatch(r'"?sep=."?\s*', lines[0]):  # Excel's hint
        lines[0] = "\n"
    if options.n_obs is not None:
        lines = _in_free_format(lines)
    delimiter = options.delimiter or _find_delimiter(lines)
    if delimiter in " \t":
        delimiter = _kind_of_blank(lines, delimiter)
    if options.columns is None and not options.exclude and lines:
        limits.check_variables(len(_split(lines[:1], delimiter)[0]))  # before the slower steps
    has_semicolons = delimiter == ";" and any(";" in line for line in lines)
    grid = _split(lines, delimiter)
    layout = find_layout(grid, options, "," if has_semicolons else ".")
    if options.n_obs is not None:
        padded = [row + [""] * (len(layout.names) - len(row)) for row in grid[layout.skip :]]
        return OpenFile(layout, iter([pd.DataFrame(padded, dtype=object)]))
    if options.keep and all(f'"{name}"' in lines[0] for name in layout.names if name):
        with _open(path, options) as stream:
            layout = replace(layout, has_bare_na=not any('"NA"' in line for line in stream))
    return OpenFile(layout, _chunks(path, options, delimiter, layout, chunk_cells))


def _in_free_format(lines: list[str]) -> list[str]:
    """A matrix without LISREL's line for its format, and with a space between any two numbers."""
    has_decimal_points = any("." in line for line in lines[1:])  # or the format would imply them
    if has_decimal_points and _FORTRAN_FORMAT.fullmatch(lines[0]):
        lines = ["\n", *lines[1:]]
    return [_TOUCHING_MINUS.sub(r"\1 ", line) for line in lines]


def _open(path: Path, options: ReadOptions) -> TextIO:
    """Python turns every kind of line end into one, which pandas does not do reliably."""
    try:
        return path.open(encoding=options.encoding)
    except LookupError:
        raise ValueError(f"Unknown encoding {options.encoding!r}. Try utf-8 or cp1252.") from None


def _first_lines(path: Path, options: ReadOptions) -> list[str]:
    with _open(path, options) as stream:
        if options.n_obs is not None:  # a triangle shows its width only in its last row
            return list(stream)
        lines = list(islice(stream, FEWEST_SAMPLE_LINES + (options.header_row or 0)))
        n_wanted = max(SAMPLE_LINES - len(lines), 0)
        if (room := SAMPLE_CHARACTERS - sum(map(len, lines))) > 0:
            lines += stream.readlines(room)[:n_wanted]
        return lines


def _reader(lines: Any, delimiter: str) -> Iterator[list[str]]:
    if delimiter == BLANKS:
        spaced = (line.replace("\t", " ").strip() for line in lines)
        return csv.reader(spaced, delimiter=" ", skipinitialspace=True)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")


def _split(lines: list[str], delimiter: str) -> Grid:
    return list(_reader(lines, delimiter))


def _find_delimiter(lines: list[str]) -> str:
    """Of the usual delimiters in most lines, the one that leaves the most text as numbers.

    Of equals, one that gives rows of one length.
    """
    filled = [line.strip("\n ") for line in lines if line.strip()]
    candidates = [
        mark for mark in ",;\t| " if 2 * sum(mark in line for line in filled) >= len(filled)
    ]
    if len(candidates) == 1:
        return candidates[0]
    beginnings = [line[:2000] for line in filled[:60]]

    def merit(delimiter: str) -> tuple[int, bool]:
        rows = [_split([line], delimiter)[0] for line in beginnings]
        numbers = [text for row in rows for text in map(tidy, row) if is_number(text)]
        is_regular = len(set(map(len, rows))) == 1
        is_mostly_words = 2 * len(numbers) <= sum(map(len, rows))
        if delimiter == " " and is_mostly_words and not is_regular:
            return 0, False  # the spaces are inside answers, such as "3 or more"
        return sum(map(len, numbers)), is_regular

    return max(candidates, key=merit, default=";")


def _kind_of_blank(lines: list[str], delimiter: str) -> str:
    """One space or tab between fields, so that cells can be empty; or else any run of blanks."""
    by_single, by_runs = (
        [len(row) for row in _split(lines, mark) if any(row)] for mark in (delimiter, BLANKS)
    )
    if delimiter == " ":
        has_empty_cells = len(set(by_single[1:])) == 1 < len(set(by_runs[1:]))
        return " " if has_empty_cells and not any("\t" in line for line in lines) else BLANKS
    has_spaces_for_tabs = len(set(by_runs)) == 1 and min(by_single) < by_runs[0]
    return BLANKS if has_spaces_for_tabs else "\t"


def _chunks(
    path: Path, options: ReadOptions, delimiter: str, layout: Layout, chunk_cells: int
) -> Iterator[pd.DataFrame]:
    width = len(layout.names)
    spellings = [word for word in MISSING if word.lower() not in options.answer_values]
    as_written = label_positions(layout.names, options)
    if options.ids_as_text:
        as_written.append(0)  # 001, 002, ... are ids under any name
    na_values = {j: [""] if j in as_written else spellings for j in range(width + 1)}
    # Between aligned columns an empty cell leaves no trace, except that its row comes up short.
    if is_aligned := delimiter == BLANKS:
        na_values[width - 1] = [word for word in na_values[width - 1] if word]
    with _open(path, options) as stream:
        for _ in islice(_reader(stream, delimiter), layout.skip):
            pass
        chunks = pd.read_csv(
            stream,
            sep=delimiter,
            decimal=layout.decimal,
            header=None,
            names=range(width + 1),  # one spare, or pandas may drop a surplus field in silence
            na_values=na_values if is_aligned or as_written else spellings,
            keep_default_na=False,
            skipinitialspace=delimiter != " ",
            skip_blank_lines=False,
            low_memory=False,
            dtype=dict.fromkeys(as_written, object),
            chunksize=max(chunk_cells // width, 100),
        )
        first_line = layout.skip + 1
        for chunk in _with_true_line_numbers(chunks, layout.skip):
            _check_quotes(chunk, delimiter, first_line)
            _check_lengths(chunk, is_aligned, first_line)
            first_line += len(chunk)
            yield chunk


def _with_true_line_numbers(chunks: Any, n_skipped: int) -> Iterator[pd.DataFrame]:
    """pandas counts lines from where it began to read, and rows from 0."""
    try:
        yield from chunks
    except pd.errors.ParserError as error:
        if found := re.search(r"fields in line (\d+)", str(error)):
            raise csv.Error(f"line {int(found[1]) + n_skipped} has too many fields") from None
        if found := re.search(r"inside string starting at row (\d+)", str(error)):
            line = int(found[1]) + n_skipped + 1
            raise csv.Error(f"line {line} opens a quotation mark that is never closed") from None
        raise


def _check_quotes(chunk: pd.DataFrame, delimiter: str, first_line: int) -> None:
    """A quoted cell may run over several lines, but not hold a whole row's fields and numbers."""
    width = chunk.shape[1] - 1
    separator = delimiter if delimiter == BLANKS else re.escape(delimiter)
    for position, dtype in enumerate(chunk.dtypes):
        if dtype.kind != "O":
            continue
        for i, cell in enumerate(chunk[position].tolist()):
            if not isinstance(cell, str) or "\n" not in cell:
                continue
            fields = re.split(f"\n|{separator}", cell)
            if len(fields) > width and any(is_number(field.strip()) for field in fields):
                raise csv.Error(
                    f"line {first_line + i} opens a quotation mark that takes in the rows below it"
                )


def _check_lengths(chunk: pd.DataFrame, is_aligned: bool, first_line: int) -> None:
    width = chunk.shape[1] - 1
    is_long = chunk[width].notna().to_numpy()
    if is_long.any() or not isinstance(chunk.index, pd.RangeIndex):
        line = first_line + is_long.argmax()
        raise csv.Error(f"line {line} has more than the header's {width} fields")
    if is_aligned:
        is_short = (chunk[width - 1] == "") & chunk.iloc[:, : width - 1].notna().any(axis=1)
        if is_short.any():
            line = first_line + is_short.to_numpy().argmax()
            raise csv.Error(f"line {line} has too few fields: write NA for a missing value")
