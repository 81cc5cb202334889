"""Loadings as a table for a spreadsheet, in which no variable's name can become a formula."""

import csv
import io
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from fa_pymc.display import visible
from fa_pymc.io.writing import replacing
from fa_pymc.workflow.fitting.printing import standardized_table
from fa_pymc.workflow.fitting.result import Fit

SUFFIXES = (".csv", ".xlsx")
SHEET = "loadings"
FORMULA_STARTS = ("=", "+", "-", "@")


def export(fit: Fit, path: Path) -> None:
    table = standardized_table(fit).rename(index=visible, columns=visible).rename_axis("variable")
    content = _as_csv(table) if path.suffix.lower() == ".csv" else _as_workbook(table)
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def is_export(path: Path) -> bool:
    """Whether the file holds a table that `export` wrote, and nothing else."""
    try:
        rows = _csv_rows(path) if path.suffix.lower() == ".csv" else _workbook_rows(path)
    except Exception:  # whatever cannot be read is not ours
        return False
    if len(rows) < 2:
        return False
    header, *body = rows
    has_header = (header[0], *header[-2:]) == ("variable", "communality", "uniqueness")
    return has_header and all(_is_row_of_numbers(row, len(header)) for row in body)


def _as_csv(table: pd.DataFrame) -> bytes:
    table = table.rename(index=_as_text, columns=_as_text)
    return str(table.to_csv(quoting=csv.QUOTE_NONNUMERIC)).encode("utf-8-sig")


def _as_text(name: str) -> str:
    """CSV has no types: a leading apostrophe is how spreadsheets are told "text"."""
    return f"'{name}" if name.lstrip().startswith(FORMULA_STARTS) else name


def _as_workbook(table: pd.DataFrame) -> bytes:
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer, engine="openpyxl") as writer:
        table.to_excel(writer, sheet_name=SHEET)
        sheet = writer.sheets[SHEET]
        for cell in (*sheet["A"], *sheet[1]):
            cell.data_type, cell.quotePrefix = "s", True
    return buffer.getvalue()


def _csv_rows(path: Path) -> list[Sequence[Any]]:
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.reader(stream, quoting=csv.QUOTE_NONNUMERIC))


def _workbook_rows(path: Path) -> list[Sequence[Any]]:
    """No rows, if someone has added a sheet or saved it from a spreadsheet program."""
    import openpyxl

    with path.open("rb") as stream, closing(openpyxl.load_workbook(stream, read_only=True)) as book:
        if book.sheetnames != [SHEET] or book.properties.lastModifiedBy:
            return []
        return list(book[SHEET].values)


def _is_row_of_numbers(row: Sequence[Any], width: int) -> bool:
    return len(row) == width and all(isinstance(cell, int | float) for cell in row[1:])
