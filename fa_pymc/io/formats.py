"""Opening each kind of file, as its layout and its cells in chunks.

The library for a kind is imported only when it is needed.
"""

import csv
import datetime
import numbers
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import batched, islice
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from fa_pymc.data import limits
from fa_pymc.display import listing, visible
from fa_pymc.io.layout import (
    MISSING,
    UNCALCULATED,
    Layout,
    OpenFile,
    ReadOptions,
    find_layout,
    is_number,
    label_positions,
    tidy,
)
from fa_pymc.io.survey import DATE_OUT_OF_RANGE, DATES, LISTS, ROW_NUMBERS

UNREADABLE = (".xls", ".xlsb", ".ods", ".rds", ".rdata", ".sas7bdat", ".xpt", ".por", ".gz", ".zip")
ZIP_SIGNATURE = b"PK\x03\x04"


def open_file(path: Path, options: ReadOptions, chunk_cells: int) -> OpenFile:
    suffix = path.suffix.lower()
    if not (path.is_file() or path.is_dir()):
        raise ValueError(f"There is no file {visible(path)}. Check the path.")
    if path.is_dir() or suffix in (".parquet", ".pq"):
        return _open_parquet(path, options, chunk_cells)
    if suffix in UNREADABLE:
        raise ValueError(
            f"Cannot read {suffix} files. Save {visible(path)} as .csv, .xlsx or .parquet."
        )
    if suffix in (".sav", ".zsav", ".dta"):
        return _open_statistical(path, options)
    with path.open("rb") as stream:
        is_zip = stream.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
    if is_zip or suffix in (".xlsx", ".xlsm"):
        return _open_workbook(path, options)
    return _open_text(path, options, chunk_cells)


# Delimited text

BLANKS = r"\s+"  # the delimiter of columns aligned with spaces or tabs
PIECE_ROWS = 20_000  # pandas parses fastest while its buffers stay in the processor's cache
SAMPLE_LINES = 300
SAMPLE_CHARACTERS = 100_000  # of a wide file fewer lines are sampled,
FEWEST_SAMPLE_LINES = 12  # but enough to get past a title and the header
_FORTRAN_FORMAT = re.compile(r"(?i)\s*(\*|\(\d*[DEFG]\d+\.\d+\))\s*")
_TOUCHING_MINUS = re.compile(r"(?<![\w.])(\d*\.\d+(?:[DE][-+]\d\d)?)(?=-\d*\.\d)")  # 0.5-0.3


def _open_text(path: Path, options: ReadOptions, chunk_cells: int) -> OpenFile:
    lines = _first_lines(path, options)
    if lines and re.fullmatch(r'"?sep=."?\s*', lines[0]):  # Excel's hint
        lines[0] = "\n"
    if options.n_obs is not None:
        lines = _in_free_format(lines)
    delimiter = options.delimiter or _find_delimiter(lines)
    if delimiter in " \t":
        delimiter = _kind_of_blank(lines, delimiter)
    if options.columns is None and not options.exclude and lines:
        limits.check_variables(len(next(_reader(lines[:1], delimiter))))  # before the slower steps
    has_semicolons = delimiter == ";" and any(";" in line for line in lines)
    grid = list(_reader(lines, delimiter))
    layout = find_layout(grid, options, "," if has_semicolons else ".")
    if options.n_obs is not None:
        padded = [row + [""] * (len(layout.names) - len(row)) for row in grid[layout.skip :]]
        return layout, iter([pd.DataFrame(padded, dtype=object)])
    if options.keep and all(f'"{name}"' in lines[0] for name in layout.names if name):
        with _text_stream(path, options) as stream:
            layout = replace(layout, has_bare_na=not any('"NA"' in line for line in stream))
    return layout, _text_chunks(path, options, delimiter, layout, chunk_cells)


def _in_free_format(lines: list[str]) -> list[str]:
    """A matrix without LISREL's line for its format, and with a space between any two numbers."""
    has_decimal_points = any("." in line for line in lines[1:])  # or the format would imply them
    if has_decimal_points and _FORTRAN_FORMAT.fullmatch(lines[0]):
        lines = ["\n", *lines[1:]]
    return [_TOUCHING_MINUS.sub(r"\1 ", line) for line in lines]


def _text_stream(path: Path, options: ReadOptions) -> TextIO:
    """Python turns every kind of line end into one, which pandas does not do reliably."""
    try:
        return path.open(encoding=options.encoding)
    except LookupError:
        raise ValueError(f"Unknown encoding {options.encoding!r}. Try utf-8 or cp1252.") from None


def _first_lines(path: Path, options: ReadOptions) -> list[str]:
    with _text_stream(path, options) as stream:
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
        rows = [next(_reader([line], delimiter)) for line in beginnings]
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
        [len(row) for row in _reader(lines, mark) if any(row)] for mark in (delimiter, BLANKS)
    )
    if delimiter == " ":
        has_empty_cells = len(set(by_single[1:])) == 1 < len(set(by_runs[1:]))
        return " " if has_empty_cells and not any("\t" in line for line in lines) else BLANKS
    has_spaces_for_tabs = len(set(by_runs)) == 1 and min(by_single) < by_runs[0]
    return BLANKS if has_spaces_for_tabs else "\t"


def _text_chunks(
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
    with path.open("rb") as raw:  # pandas is a third slower if it has to look out for spaces
        has_spaces = any(b" " in block for block in iter(lambda: raw.read(2**18), b""))
    with _text_stream(path, options) as stream:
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
            skipinitialspace=has_spaces and delimiter != " ",
            skip_blank_lines=False,
            low_memory=False,
            dtype=dict.fromkeys(as_written, object),
            iterator=True,
        )
        first_line, size = layout.skip + 1, max(chunk_cells // width, 100)

        def checked(n_rows: int) -> Iterator[pd.DataFrame]:
            nonlocal first_line
            chunks.chunksize = n_rows
            for chunk in _with_true_line_numbers(chunks, layout.skip):
                _check_quotes(chunk, delimiter, first_line)
                _check_lengths(chunk, is_aligned, first_line)
                first_line += len(chunk)
                yield chunk

        # The first chunk settles each column's role, so its types are judged from all its rows.
        yield from islice(checked(size), 1)
        n_pieces = max(size // PIECE_ROWS, 1)
        if first_line <= layout.skip + size:
            return
        for pieces in batched(checked(size // n_pieces), n_pieces):
            yield pd.concat(pieces)


def _with_true_line_numbers(chunks: Any, n_skipped: int) -> Iterator[pd.DataFrame]:
    """pandas counts lines from where it began to read, and rows from 0."""
    try:
        for chunk in chunks:  # noqa: UP028 (`yield from` would close them)
            yield chunk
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


# A Parquet file, or a folder of them

MISSING_KEY = "__HIVE_DEFAULT_PARTITION__"


def _open_parquet(path: Path, options: ReadOptions, chunk_cells: int) -> OpenFile:
    from pyarrow import dataset

    try:
        parts = list(dataset.dataset(path, format="parquet").get_fragments())
        schemas = [part.physical_schema for part in parts]
    except pa.ArrowException as error:
        raise ValueError(
            f"{visible(path)} is damaged, or is not a Parquet file or a folder of them only."
        ) from error
    if not parts:
        raise ValueError(f"{visible(path)} is a folder with no Parquet files. Name a file.")
    metadata = schemas[0].pandas_metadata or {}
    index = metadata.get("index_columns", [])
    types = {field.name: field.type for schema in schemas for field in schema}
    stored = [name for name in types if not name.startswith("__index_level_")]
    keys = list(_folder_names(path, parts[0]))
    names = stored + [key for key in keys if key not in types]
    unusable = {}
    for j, name in enumerate(names):
        if name not in types:
            unusable[j] = "folder names"
        elif name in index:
            unusable[j] = ROW_NUMBERS
        elif pa.types.is_nested(types[name]):
            unusable[j] = LISTS
        elif pa.types.is_temporal(types[name]):
            unusable[j] = DATES
    # Arrow keeps the order of words in their type. That numbers are ordered, only pandas records.
    ordered = {name for name in stored if getattr(types[name], "ordered", False)}
    for column in metadata.get("columns", []):
        if (column.get("metadata") or {}).get("ordered"):
            ordered.add(column["name"])
    layout = Layout(
        names,
        decimal=options.decimal or ".",
        unusable=unusable,
        ordered={j for j, name in enumerate(names) if name in ordered},
        has_types=True,
    )
    labels = {names[j] for j in label_positions(names, options)}
    if options.ids_as_text:
        labels.update(name for name in stored if name in index)
    # One date that Python cannot hold would stop the reading, so only those in use are converted.
    unread = {
        name
        for name, kind in types.items()
        if pa.types.is_nested(kind) or (pa.types.is_temporal(kind) and name not in labels)
    }
    n_rows = max(chunk_cells // max(len(names), 1), 100)
    return layout, _parquet_chunks(path, parts, names, labels - unread, unread, n_rows)


def _parquet_chunks(
    path: Path, parts: list[Any], names: list[str], labels: set[str], unread: set[str], n_rows: int
) -> Iterator[pd.DataFrame]:
    start = 0
    for part in parts:
        keys = _folder_names(path, part)
        for batch in _batches(part.path, n_rows):
            present = set(batch.schema.names)
            plain = batch.drop_columns(list(present & (labels | unread)))
            as_stored = {name: _as_stored(batch, name) for name in present & labels}
            chunk = plain.to_pandas(ignore_metadata=True).assign(**as_stored | keys)
            chunk = chunk.reindex(columns=names)
            chunk.index, chunk.columns = range(start, start + len(chunk)), range(len(names))
            start += len(chunk)
            yield chunk
    if not start:
        raise ValueError("The file has no rows of values.")


def _folder_names(path: Path, part: Any) -> dict[str, Any]:
    """The values in folder names such as wave=2. Arrow would read 01 and 1 as the same number."""
    values: dict[str, Any] = {}
    for folder in Path(part.path).relative_to(path).parent.parts:
        name, is_key, text = map(unquote, folder.partition("="))
        if is_key and re.fullmatch(r"0|-?[1-9]\d*", text):
            values[name] = int(text)
        elif is_key:
            values[name] = None if text == MISSING_KEY else text
    return values


def _as_stored(batch: pa.RecordBatch, name: str) -> pd.Series:
    """A column as Python's objects, since a long id would lose digits as a float."""
    try:
        return pd.Series(batch[name].to_pylist(), dtype=object)
    except OverflowError:
        raise ValueError(DATE_OUT_OF_RANGE.format(visible(name))) from None


def _batches(path: str, n_rows: int) -> Iterator[pa.RecordBatch]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            yield from file.iter_batches(n_rows)
    except (OSError, pa.ArrowInvalid) as error:
        raise ValueError(f"{visible(path)} is damaged; use another copy.") from error


# Excel workbooks. pandas would read their error cells and uncalculated formulas as missing.

type Sheet = dict[tuple[int, int], Any]  # the filled cells, by row and column from 0

SAMPLE_ROWS = 300
FEW_NUMBERS = 3  # a sheet of notes may have a date or a version
XLSXWRITER = 124519  # the calculation id of a library that stores 0 for every formula


def _open_workbook(path: Path, options: ReadOptions) -> OpenFile:
    from openpyxl.utils import get_column_letter

    try:
        sheets = _read_sheets(path, options.sheet)
    except MemoryError:
        raise
    except Exception as error:  # openpyxl reports a bad archive through many exception types
        raise ValueError(
            f"{visible(path)} is damaged or is not an Excel workbook. Save it again as .xlsx."
        ) from error
    sheet = sheets[_choose_sheet(sheets, options.sheet)]
    if not sheet:
        raise ValueError("The file is empty.")
    # A stray cell may lie thousands of columns away, so only the filled columns are laid out.
    rows, columns = np.array(list(sheet)).T
    used, positions = np.unique(columns, return_inverse=True)
    grid = np.full((rows.max() + 1, len(used)), "", dtype=object)
    grid[rows, positions] = list(sheet.values())
    layout = find_layout(grid[:SAMPLE_ROWS].tolist(), options)
    body = grid[layout.skip :]
    layout = replace(
        layout,
        letters=[get_column_letter(int(j) + 1) for j in used],
        unusable={j: DATES for j, column in enumerate(body.T) if _are_dates(column)},
        has_types=True,
    )
    return layout, iter([pd.DataFrame(body, dtype=object)])


def _are_dates(cells: Any) -> bool:
    """Whether there are dates and no numbers. Among numbers, a date is a slip, as for 1.5."""
    has_dates = any(isinstance(cell, datetime.date) for cell in cells)
    return has_dates and not any(isinstance(cell, numbers.Real) for cell in cells)


def _read_sheets(path: Path, wanted: str | None) -> dict[str, Sheet]:
    """Every sheet; but if one is wanted, the others are left empty."""
    import openpyxl

    with (
        path.open("rb") as stream,
        closing(openpyxl.load_workbook(stream, read_only=True)) as formulas,
        closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as results,
    ):
        may_store_zeros = getattr(formulas.calculation, "calcId", None) == XLSXWRITER
        sheets: dict[str, Sheet] = {sheet.title: {} for sheet in formulas.worksheets}
        for title in sheets:
            if wanted in (None, title):
                sheets[title] = _read_sheet(formulas[title], results[title], may_store_zeros)
        return sheets


def _read_sheet(formulas: Any, results: Any, may_store_zeros: bool) -> Sheet:
    cells = _cells(formulas)
    sheet = {place: cell.value for place, cell in cells.items()}
    if calculated := [place for place, cell in cells.items() if cell.data_type == "f"]:
        stored = _cells(results)
        are_stand_ins = may_store_zeros and all(stored[place].value == 0 for place in calculated)
        for place in calculated:
            cell = stored[place]
            is_empty_text = cell.data_type == "str"  # the result of =IF(..., "", ...)
            has_no_result = are_stand_ins or (cell.value is None and not is_empty_text)
            sheet[place] = UNCALCULATED if has_no_result else cell.value
    return {place: cell for place, cell in sheet.items() if cell is not None and str(cell).strip()}


def _cells(worksheet: Any) -> dict[tuple[int, int], Any]:
    worksheet.reset_dimensions()  # or every row is padded to the width that the file claims
    return {
        (cell.row - 1, cell.column - 1): cell
        for row in worksheet.iter_rows()
        for cell in row
        if hasattr(cell, "row")  # padding has no place
    }


def _choose_sheet(sheets: dict[str, Sheet], wanted: str | None) -> str:
    if wanted is not None:
        if wanted not in sheets:
            raise ValueError(f"The workbook has no sheet {wanted!r}; it has {listing(sheets)}.")
        return wanted
    tables = [
        title
        for title, sheet in sheets.items()
        if sum(isinstance(cell, numbers.Real) for cell in sheet.values()) > FEW_NUMBERS
    ]
    if len(tables) > 1:
        raise ValueError(
            f"Sheets {listing(tables)} all hold numbers. Choose with --sheet (sheet=)."
        )
    return tables[0] if tables else max(sheets, key=lambda title: len(sheets[title]))


# SPSS and Stata files: the numbers behind the labels, with the declared missing values as NaN

# A label that is only such phrases, perhaps after its number: "8. Don't know / refused".
_NO_ANSWER = re.compile(
    r"(?i)[\W\d]*(("
    r"(i )?(do not|don.?t) know|dk|can.?t (choose|say)|refus(ed|al)|prefer not to (say|answer)|"
    r"no (answer|response)|not (answered|asked|applicable)|does not apply|inapplicable|n/?a|"
    r"missing|skipped|wei(ß|ss) nicht|keine angabe|verweigert|ne sait pas|no sabe|no contesta"
    r")\W*)+"
)
# The display formats of dates and times: SPSS's, and then Stata's.
_DATE_FORMAT = re.compile(r"[AEJS]?DATE|[DM]?TIME|YMDHMS|QYR|MOYR|WKYR|%-?(t[cCdwmqh]|d)")


def _open_statistical(path: Path, options: ReadOptions) -> OpenFile:
    # One date that Python cannot hold would stop the reading, so only those in use are converted.
    frame, metadata = _read_statistical(path, options, disable_datetime_conversion=True)
    names, formats = list(frame.columns), metadata.original_variable_types
    dates = [j for j, name in enumerate(names) if _DATE_FORMAT.match(formats[name] or "")]
    if kept_dates := [names[j] for j in label_positions(names, options) if j in dates]:
        frame[kept_dates] = _read_statistical(path, options, usecols=kept_dates)[0][kept_dates]
    labels = {j: metadata.variable_value_labels.get(name, {}) for j, name in enumerate(names)}
    layout = Layout(
        names,
        decimal=options.decimal or ".",
        unusable=dict.fromkeys(dates, DATES),
        non_answers={j: _non_answers(own) for j, own in labels.items()},
        value_labels=labels,
        has_types=True,
    )
    frame.columns = range(frame.shape[1])
    return layout, iter([frame])


def _read_statistical(path: Path, options: ReadOptions, **keywords: Any) -> tuple[Any, Any]:
    import pyreadstat

    is_stata = path.suffix.lower() == ".dta"
    read = pyreadstat.read_dta if is_stata else pyreadstat.read_sav
    # These files state their encoding, so only one that the user names is passed on.
    encoding = None if options.encoding == ReadOptions.encoding else options.encoding
    try:
        return read(str(path), encoding=encoding, user_missing=False, **keywords)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        program = "Stata" if is_stata else "SPSS"
        raise ValueError(
            f"Cannot read {visible(path)} as a file of {program}: {error}. Save it again."
        ) from None
    except OverflowError:
        raise ValueError(DATE_OUT_OF_RANGE.format(listing(keywords["usecols"]))) from None


def _non_answers(labels: Mapping[Any, str]) -> dict[float, str]:
    return {
        float(value): label
        for value, label in labels.items()
        if not isinstance(value, str) and _NO_ANSWER.fullmatch(label)
    }
