"""The options for reading a file, declared once for every command that reads one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fa_pymc.cli.console import Announce
from fa_pymc.cli.grouping import with_options
from fa_pymc.display import visible
from fa_pymc.io.files import Source, read_source
from fa_pymc.io.options import ReadOptions
from fa_pymc.spec.model import FactorModel

LARGE_FILE_BYTES = 2e7  # reading one takes long enough to be announced


def _option(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Reading the file", show_default=False)


def _read_options(
    *,
    columns: Annotated[list[str] | None, _option("Use only these columns: a,b,c or A1:O5.")] = None,
    exclude: Annotated[list[str] | None, _option("Leave out these columns: a,b,c or a:c.")] = None,
    missing: Annotated[
        list[str] | None, _option("Codes for missing: -99,999; or for some columns, A1:O5=9.")
    ] = None,
    real: Annotated[
        list[str] | None, _option("Values that look like such codes but are real: 99,999.")
    ] = None,
    answers: Annotated[
        list[str] | None, _option("Answers in words, lowest first: Never,Sometimes,Often.")
    ] = None,
    ordinal: Annotated[
        list[str] | None,
        _option("Ordinal columns: all, none, or a,b,c. By default, items with up to four values."),
    ] = None,
    id_column: Annotated[
        str | None, _option("The column of ids for --scores, if its name does not say so.", "--id")
    ] = None,
    n_obs: Annotated[
        int | None, _option("The file is a covariance or correlation matrix of this many rows.")
    ] = None,
    ddof: Annotated[int, _option("1 if that matrix has divisor n - 1, as R's cov gives.")] = 0,
    encoding: Annotated[
        str, _option("The text encoding, if not UTF-8: cp1252, utf-16, ...")
    ] = ReadOptions.encoding,
    delimiter: Annotated[str | None, _option("The character between fields, or 'tab'.")] = None,
    decimal: Annotated[str | None, _option("The decimal mark: '.' or ','.")] = None,
    header_row: Annotated[
        int | None, _option("The header's row, from 1; 0 if there is none.")
    ] = None,
    sheet: Annotated[str | None, _option("The workbook's sheet.")] = None,
) -> ReadOptions:
    return ReadOptions(
        columns=columns or None,
        exclude=exclude or (),
        missing=missing or (),
        real=real or (),
        answers=answers or (),
        ordinal=ordinal or (),
        id_column=id_column,
        n_obs=n_obs,
        ddof=ddof,
        encoding=encoding,
        delimiter="\t" if delimiter in ("tab", r"\t") else delimiter,
        decimal=decimal,
        header_row=header_row,
        sheet=sheet,
    )


with_reading_options = with_options("reading", _read_options)


def read(
    file: Path,
    reading: ReadOptions,
    announce: Announce,
    keep_cells: float = 0,
    models: Iterable[FactorModel] = (),
) -> Source:
    """Any texts among the `models` pick the columns, so that no other column can stop the work."""
    if file.is_file() and file.stat().st_size > LARGE_FILE_BYTES:
        announce(f"Reading {visible(file.name)}")
    texts = [model for model in models if model.is_text]

    def named_by_texts(header: list[str]) -> list[str]:
        named = {name for model in texts for name in model.variables(tuple(header))}
        return [name for name in header if name in named]

    return read_source(file, reading, keep_cells, named_by_texts if texts else None)
