"""Reading a file of observations or a matrix, whole or as a stream."""

import csv
import logging
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.clusters import Clustering, as_codes
from fa_pymc.data.groups import select_variables
from fa_pymc.data.items import looks_misleading, looks_ordinal
from fa_pymc.data.missing_codes import check_rows
from fa_pymc.data.moments import Moments, as_moments
from fa_pymc.data.row_sources import Chunk, StreamedRows
from fa_pymc.display import listing, visible
from fa_pymc.io.columns import ColumnReader, Rows, as_written
from fa_pymc.io.formats import open_file
from fa_pymc.io.layout import Layout, OpenFile, ReadOptions, columns_option, locate
from fa_pymc.io.matrices import read_matrix
from fa_pymc.io.spool import Spool
from fa_pymc.io.survey import find_background

type Chooser = Callable[[list[str]], Sequence[str]]

ORDINAL_CELLS = 1e8  # their rows are needed, and are held several times over

CHUNK_CELLS = 2_000_000
COPIES = 2  # of the rows, while their chunks are joined


@dataclass(frozen=True, eq=False)
class Source:
    """A file's moments, its rows if they were kept, and the columns left out with the reasons.

    With the `rows`, and on the same index, come the columns that were to be `kept` beside them and
    the file's `ids`, or else the rows' numbers. `notes` say what was skipped.
    """

    moments: Moments
    rows: pd.DataFrame | None
    left_out: dict[str, str]
    kept: pd.DataFrame | None = None
    ids: pd.Series | None = None
    notes: list[str] = field(default_factory=list)
    ordinal: Any = "auto"  # for `FactorModel`

    @property
    def data(self) -> Any:
        """What `fit` is given: the rows with the kept columns after them, or else the moments."""
        if self.rows is None:
            return self.moments
        return self.rows if self.kept is None else self.rows.assign(**dict(self.kept.items()))

    @property
    def ranges(self) -> pd.DataFrame | None:
        """Each variable's least and greatest value; None for a matrix."""
        if self.rows is not None:
            return pd.DataFrame({"min": self.rows.min(), "max": self.rows.max()})
        if self.moments.excerpt is None or not self.moments.excerpt.tallies:
            return None
        ends = [tally.values[[0, -1]] for tally in self.moments.excerpt.tallies]
        return pd.DataFrame(ends, list(self.moments.names), ["min", "max"])


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    keep: Sequence[str] = (),
    n_obs: int | None = None,
    ddof: int = 0,
    encoding: str = "utf-8-sig",
    delimiter: str | None = None,
    decimal: str | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
    missing: Sequence[str | float] = (),
    real: Sequence[float] = (),
    answers: Sequence[str] = (),
) -> Any:
    """Read a text, Excel, Parquet, SPSS or Stata file as a DataFrame of numeric variables.

    Text, empty and row-number columns are left out, logged, and listed in `attrs["left_out"]`. A
    word in a numeric column is an error, and so is a likely missing-value code. The delimiter,
    decimal mark and header are found unless given.

    Parameters
    ----------
    columns, exclude : sequence of str
        The variables to use, or to leave out. "A1:O5" is a range, in the file's order.
    keep : sequence of str
        Columns of text or numbers to carry along after the variables, such as a group or weights.
        Labels stay as written, so 01, 1 and NA are three; SPSS and Stata give their value labels.
    n_obs, ddof : int
        With `n_obs` the file is a covariance or correlation matrix, square or triangular, and
        the result is `Moments`; see `Moments.from_covariance`. It may be laid out as for LISREL
        or Mplus, with means and standard deviations.
    header_row : int, optional
        The header's row, counting from 1; 0 if there is none.
    sheet : str, optional
        Needed if several sheets of a workbook hold numbers.
    missing : sequence of str or numbers
        More spellings of a missing value, such as -99; "A1:O5=9" applies to some columns only.
    real : sequence of numbers
        Values that look like missing-value codes, but are not.
    answers : sequence of str
        Responses in words, from the lowest to the highest. They become 1, 2, 3, ...
    """
    options = ReadOptions(
        columns=None if columns is None else _as_texts(columns),
        exclude=_as_texts(exclude),
        keep=_as_texts(keep),
        n_obs=n_obs,
        ddof=ddof,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        header_row=header_row,
        sheet=sheet,
        missing=_as_texts(missing),
        real=_as_texts(real),
        answers=_as_texts(answers),
    )
    result: Any
    if n_obs is not None:
        source = read_source(Path(path), options)
        result, notes = source.moments, source.notes
    else:
        with _counted(Path(path), options) as (layout, chunks):
            reader, parts, n_cells = ColumnReader(layout, options), [], 0
            for part in reader.parts(chunks):
                n_cells += part.variables.size
                _check_held(n_cells)
                parts.append(part)
            rows, kept = reader.joined(parts)
        check_rows(rows.to_numpy(), tuple(rows.columns), reader.real)
        result = rows.assign(**dict(kept.reset_index(drop=True).items()))
        notes = reader.notes(kept)
        result.attrs["left_out"] = reader.left_out
    for note in notes:
        logging.getLogger("fa_pymc").warning(note)
    return result


def read_source(
    path: Path, options: ReadOptions, keep_cells: float = 0, choose: Chooser | None = None
) -> Source:
    """Stream a file into moments, for a command; it stops on background columns too.

    The rows are kept if they fit in one chunk or in `keep_cells`, or if columns are ordinal or
    are to be kept. Of a column of clusters alone, only the codes are kept. Unless the options name
    the columns, `choose` may pick them from the header.
    """
    with _counted(path, options) as (layout, chunks):
        ordinal = _ordinal_option(options.ordinal, layout)
        if options.n_obs is not None:
            matrix, notes = read_matrix(pd.concat(chunks), layout, options)
            return Source(matrix, None, {}, notes=notes, ordinal=ordinal)
        if choose is not None and options.columns is None:
            options = replace(options, columns=choose(layout.names))
        reader = ColumnReader(layout, options)
        stream = reader.parts(chunks)
        parts, following = [next(stream)], list(islice(stream, 1))
        if options.columns is None:
            _check_background(parts[0].variables, reader, is_whole_file=not following)
        is_ordinal = looks_ordinal(parts[0].variables) if ordinal == "auto" else bool(ordinal)
        if ordinal == "auto" and looks_misleading(parts[0].variables):
            keep_cells = max(keep_cells, ORDINAL_CELLS)  # a larger file is streamed as numbers
        can_stream = set(options.keep) <= {options.cluster}
        for part in chain(following, stream):
            parts.append(part)
            n_rows, n_columns = sum(len(part.variables) for part in parts), part.variables.shape[1]
            if is_ordinal:
                remedy = "Take a subsample, or stream the whole file with --ordinal none."
                limits.require(n_rows * n_columns, ORDINAL_CELLS, "ordinal responses", remedy)
            # Moments would hold the rows of a wide table anyway.
            elif n_rows * n_columns > keep_cells and n_rows > n_columns and can_stream:
                spool = Spool(partial(_read_again, path.absolute(), options))
                moments, filled, codes = _summarized(chain(parts, stream), reader, spool)
                again = StreamedRows(partial(_chunks, spool, filled, codes))
                clustering = None if codes is None else Clustering.of(again, moments.standardized)
                moments = replace(moments, source=again, clustering=clustering)
                return Source(moments, None, reader.left_out, notes=reader.notes(), ordinal=ordinal)
            _check_held(n_rows * n_columns)
    rows, kept = reader.joined(parts)
    ids = pd.Series(kept.index)
    # Without ids the rows count from 1, below any wording, the empty ones too.
    ids = (ids + 1).rename("row") if reader.id_position is None else ids.map(as_written)
    moments, kept = Moments.from_data(rows), kept.reset_index(drop=True)
    return Source(moments, rows, reader.left_out, kept, ids, reader.notes(kept), ordinal)


def _check_held(n_cells: int) -> None:
    remedy = (
        "Select fewer columns or rows. fa-pymc fit streams a file of any length, unless it needs "
        "the raw data for groups, weights or scores."
    )
    limits.check_memory(COPIES * n_cells, "the file's rows so far", remedy)


def _ordinal_option(given: Sequence[str], layout: Layout) -> Any:
    words = {(): "auto", ("auto",): "auto", ("all",): True, ("none",): False}
    if (key := tuple(word.lower() for word in given)) in words:
        return words[key]
    return [layout.label(j) for j in locate(given, layout.names)]


def _as_texts(value: Any) -> list[str]:
    return list(map(str, [value] if isinstance(value, str | numbers.Real) else value))


def _summarized(
    parts: Iterator[Rows], reader: ColumnReader, spool: Spool
) -> tuple[Moments, Array, Array | None]:
    """The moments; their columns' positions; and each row's code if the file has clusters."""
    kept = []

    def spooled() -> Iterator[pd.DataFrame]:
        for part in parts:
            yield part.variables
            spool.append(part.variables.to_numpy(dtype=float))
            if reader.options.keep:
                kept.append(part.kept.reset_index(drop=True))

    moments = Moments.from_chunks(spooled())
    reader.missing.warn_of_unmatched()
    filled = np.flatnonzero(~pd.Index(moments.names).isin(reader.empty))
    codes = as_codes(reader.kept_columns(pd.concat(kept)).iloc[:, 0]) if kept else None
    return as_moments(select_variables(moments, filled)), filled, codes


def _read_again(path: Path, options: ReadOptions) -> Iterator[Array]:
    with opened(path, options) as (layout, chunks):
        for part in ColumnReader(layout, options).parts(chunks):
            yield part.variables.to_numpy(dtype=float)


def _chunks(spool: Spool, columns: Array, codes: Array | None) -> Iterator[Chunk]:
    """The file's rows once more, for what the moments cannot tell, such as robust errors."""
    for values in spool:
        own = None
        if codes is not None:
            own, codes = np.split(codes, [len(values)])
        yield Chunk(values if len(columns) == values.shape[1] else values[:, columns], None, own)


def _check_background(first_rows: pd.DataFrame, reader: ColumnReader, is_whole_file: bool) -> None:
    background = find_background(first_rows.dropna(axis=1, how="all"))
    if not background:
        return
    # In a long file, a numbered item may have its first value further down.
    empty = [name for name in reader.empty if is_whole_file or not name[-1].isdigit()]
    layout, variables = reader.layout, set(first_rows.columns) - {*background, *empty}
    items = [j for j in reader.positions if layout.label(j) in variables]
    message = (
        f"Beside the items, these columns look like background variables, ids or totals, and "
        f"would distort the factors: {listing(background, 30)}. To analyse the items, add "
        f"{columns_option(items, layout.names)} (to keep other columns, name them there too)."
    )
    try:  # so that one run tells of both faults
        values = first_rows[[layout.label(j) for j in items]]
        check_rows(values.to_numpy(), tuple(values.columns), reader.real)
    except ValueError as codes:
        message = f"{message} {codes}"
    raise ValueError(message)


@contextmanager
def _counted(path: Path, options: ReadOptions) -> Iterator[OpenFile]:
    """`opened`, with the rows counted on the progress line."""

    def counted(chunks: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        for chunk in chunks:
            task.advance(len(chunk))
            yield chunk

    with progress.task("Reading", "rows") as task, opened(path, options) as (layout, chunks):
        yield layout, counted(chunks)


@contextmanager
def opened(path: Path, options: ReadOptions) -> Iterator[OpenFile]:
    """The file's cells. Faults that are met while its chunks are read become ValueErrors too."""
    name = visible(path)
    try:
        yield open_file(path, options, CHUNK_CELLS)
    except UnicodeError:
        raise ValueError(
            f"{name} is not {options.encoding.removesuffix('-sig')} text. Name its encoding with "
            "--encoding (encoding= in Python): Excel on Windows writes cp1252 or utf-16."
        ) from None
    except (pd.errors.ParserError, csv.Error) as error:
        cause = " ".join(str(error).split())
        raise ValueError(
            f"Cannot read {name}: {cause}. Correct the file, or see --delimiter."
        ) from None
