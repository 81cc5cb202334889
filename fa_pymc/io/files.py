"""Reading CSV, TSV, Excel and Parquet files, whole or as a stream."""

import csv
import logging
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from fa_pymc.data.moments import Moments
from fa_pymc.display import listing, visible
from fa_pymc.io.cells import MISSING
from fa_pymc.io.columns import numeric_chunks
from fa_pymc.io.layout import (
    BLANKS,
    Layout,
    ReadOptions,
    find_delimiter,
    find_layout,
    kind_of_space,
    split,
)
from fa_pymc.io.matrices import read_matrix

CHUNK_CELLS = 2_000_000
SAMPLE_LINES = 300


@dataclass(frozen=True, eq=False)
class Source:
    """A file's moments, its rows if they were kept, and the columns left out with the reasons."""

    moments: Moments
    rows: pd.DataFrame | None
    left_out: dict[str, str]

    @property
    def data(self) -> Any:
        return self.moments if self.rows is None else self.rows


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    n_obs: int | None = None,
    ddof: int = 0,
    encoding: str = "utf-8-sig",
    delimiter: str | None = None,
    decimal: str | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
    missing: Sequence[str] = (),
) -> Any:
    """Read a text, Excel (.xlsx) or Parquet file as a DataFrame of numeric variables.

    Text and row-number columns are left out, logged, and listed in `attrs["left_out"]`. A word in
    a numeric column is an error. The delimiter, decimal mark and header are found unless given.

    Parameters
    ----------
    columns, exclude : sequence of str
        The variables to use, or to leave out.
    n_obs, ddof : int
        With `n_obs` the file is a covariance or correlation matrix, square or triangular, and
        the result is `Moments`; see `Moments.from_covariance`.
    header_row : int, optional
        The header's row, counting from 1; 0 if there is none.
    sheet : str, optional
        Needed if several sheets of a workbook hold numbers.
    missing : sequence of str
        More spellings of a missing value, such as "-99".
    """

    def words(value: Any) -> list[str]:
        return [value] if isinstance(value, str) else [str(word) for word in value]

    selection = columns if columns is None else words(columns), words(exclude)
    options = ReadOptions(
        *selection, n_obs, ddof, encoding, delimiter, decimal, header_row, sheet, words(missing)
    )
    if n_obs is not None:
        return read_source(Path(path), options).moments
    left_out: dict[str, str] = {}
    with _opened(Path(path), options) as (layout, chunks):
        frame = pd.concat(numeric_chunks(chunks, layout, options, left_out), ignore_index=True)
    if left_out:
        logging.getLogger("fa_pymc").warning(describe_left_out(left_out))
    frame.attrs["left_out"] = left_out
    return frame


def read_source(path: Path, options: ReadOptions, keep_cells: float = 0) -> Source:
    """Stream a file into moments. Its rows are kept if they fit in one chunk or in `keep_cells`."""
    left_out: dict[str, str] = {}
    with _opened(path, options) as (layout, chunks):
        if options.n_obs is not None:
            return Source(read_matrix(pd.concat(chunks), layout, options), None, left_out)
        frames, kept = numeric_chunks(chunks, layout, options, left_out), []
        for frame in frames:
            kept.append(frame)
            if len(kept) > 1 and sum(part.size for part in kept) > keep_cells:
                return Source(Moments.from_chunks(chain(kept, frames)), None, left_out)
    rows = pd.concat(kept, ignore_index=True)
    return Source(Moments.from_data(rows), rows, left_out)


def describe_left_out(left_out: dict[str, str]) -> str:
    return f"Left out: {listing((f'{name} ({why})' for name, why in left_out.items()), 50)}."


@contextmanager
def _opened(path: Path, options: ReadOptions) -> Iterator[tuple[Layout, Iterator[pd.DataFrame]]]:
    """The layout, and chunks of cells with numbered columns."""
    name, suffix = visible(path), path.suffix.lower()
    if not path.is_file():
        raise ValueError(f"There is no file {name}. Check the path.")
    if suffix in (".xls", ".ods", ".sav", ".dta", ".rds", ".gz", ".zip"):
        raise ValueError(f"Cannot read {suffix} files. Save {name} as .csv, .xlsx or .parquet.")
    readers = {".xlsx": _workbook, ".xlsm": _workbook, ".parquet": _parquet, ".pq": _parquet}
    try:
        yield readers.get(suffix, _text)(path, options)
    except UnicodeError:
        raise ValueError(
            f"{name} is not {options.encoding.removesuffix('-sig')} text. Name its encoding with "
            "--encoding (encoding= in Python): Excel on Windows writes cp1252 or utf-16."
        ) from None
    except (pd.errors.ParserError, csv.Error, zipfile.BadZipFile) as error:
        cause = " ".join(str(error).split())
        raise ValueError(
            f"Cannot read {name}: {cause}. Correct the file, or see --delimiter."
        ) from None


def _text(path: Path, options: ReadOptions) -> tuple[Layout, Iterator[pd.DataFrame]]:
    try:
        with path.open(encoding=options.encoding, newline="") as stream:
            lines = list(islice(stream, SAMPLE_LINES))
    except LookupError:
        raise ValueError(f"Unknown encoding {options.encoding!r}. Try utf-8 or cp1252.") from None
    if lines and re.fullmatch(r'"?sep=."?\s*', lines[0]):  # Excel's hint
        lines[0] = "\n"
    delimiter = options.delimiter or find_delimiter(lines)
    delimiter = kind_of_space(lines) if delimiter == " " else delimiter
    semicolons = delimiter == ";" and any(";" in line for line in lines)
    layout = find_layout(split(lines, delimiter), options, "," if semicolons else ".")
    width, words = len(layout.names), [*MISSING, *options.missing]
    absent = dict.fromkeys(range(width + 1), words)
    # Between aligned columns an empty cell leaves no trace, except that its row comes up short.
    aligned = delimiter == BLANKS and options.n_obs is None
    if aligned:
        absent[width - 1] = [word for word in words if word]

    def chunks() -> Iterator[pd.DataFrame]:
        with pd.read_csv(
            path,
            sep=delimiter,
            encoding=options.encoding,
            decimal=layout.decimal,
            skiprows=layout.skip,
            header=None,
            names=range(width + 1),  # one spare, or pandas may drop a surplus field in silence
            na_values=absent,
            keep_default_na=False,
            skipinitialspace=delimiter != " ",
            skip_blank_lines=False,
            low_memory=False,
            chunksize=max(CHUNK_CELLS // width, 100),
        ) as reader:
            start = 0
            for chunk in reader:
                spare = chunk[width].notna().to_numpy()
                if spare.any() or not isinstance(chunk.index, pd.RangeIndex):
                    line = layout.skip + start + spare.argmax() + 1
                    raise csv.Error(f"line {line} has more than the header's {width} fields")
                if aligned and (short := _cut_short(chunk, width)).any():
                    line = layout.skip + short.idxmax() + 1
                    raise csv.Error(f"line {line} has too few fields: write NA for a missing value")
                start += len(chunk)
                yield chunk

    return layout, chunks()


def _cut_short(chunk: pd.DataFrame, width: int) -> pd.Series:
    return (chunk[width - 1] == "") & chunk.iloc[:, : width - 1].notna().any(axis=1)


def _workbook(path: Path, options: ReadOptions) -> tuple[Layout, Iterator[pd.DataFrame]]:
    sheets = pd.read_excel(
        path, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
    )
    name = options.sheet
    if name is None:
        tables = [
            key
            for key, cells in sheets.items()
            if cells.map(pd.api.types.is_number).sum().sum() > 3
        ]
        if len(tables) > 1:
            raise ValueError(
                f"Sheets {listing(tables)} all hold numbers. Choose with --sheet (sheet=)."
            )
        name = [*tables, *sheets][0]
    if name not in sheets:
        raise ValueError(f"The workbook has no sheet {name!r}; it has {listing(sheets)}.")
    layout = find_layout(sheets[name].head(SAMPLE_LINES).to_numpy().tolist(), options)
    return layout, iter([sheets[name].iloc[layout.skip :].reset_index(drop=True)])


def _parquet(path: Path, options: ReadOptions) -> tuple[Layout, Iterator[pd.DataFrame]]:
    from pyarrow import parquet

    names = [str(name) for name in parquet.read_schema(path).empty_table().to_pandas().columns]

    def chunks() -> Iterator[pd.DataFrame]:
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            start = 0
            for batch in file.iter_batches(max(CHUNK_CELLS // max(len(names), 1), 100)):
                chunk = batch.to_pandas().set_axis(range(len(names)), axis=1)
                yield chunk.set_axis(range(start, start := start + len(chunk)))
            if not start:
                raise ValueError("The file has no rows of values.")

    return Layout(names, 0, options.decimal or "."), chunks()
