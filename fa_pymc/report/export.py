"""Results for a spreadsheet, in which no name or id can become a formula or a number."""

import csv
import io
import re
import zipfile
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd

from fa_pymc.display import Table, visible
from fa_pymc.io.writing import (
    BLANK_CHECKSUM,
    CHECKSUM_LABEL,
    DECIMALS_BEFORE_CHECKSUM,
    replacing,
    with_checksum,
)
from fa_pymc.report.study import Study
from fa_pymc.workflow.fitting import printing, tables

SUFFIXES = (".csv", ".xlsx")
LOADINGS, CORRELATIONS, SCORES, ABOUT = "loadings", "factor correlations", "scores", "about"
FORMULA_STARTS = ("=", "+", "-", "@")
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")  # which a spreadsheet holds as it is written
MOST_SHEET_ROWS = 1_048_576
COLUMN_WIDTHS = 12, 60  # in characters
LEAST_WITH_CHECKSUM = 1e-3  # a smaller number may have significant digits where the checksum goes


def export(study: Study, path: Path) -> None:
    """A workbook has every table, and a CSV file has the loadings."""
    if _is_csv(path):
        _write(_as_csv(_by(tables.loadings(study.fit), "variable").frame), path, LOADINGS)
    else:
        _write(_as_workbook(_sheets(study), study), path, LOADINGS)


def export_correlations(study: Study, path: Path) -> None:
    """Φ as CSV, if the factors correlate, or if an old file would mislead."""
    if study.fit.is_oblique or path.exists():
        frame = _by(tables.factor_correlations(study.fit), "factor").frame
        _write(_as_csv(frame), path, CORRELATIONS)


def correlations_path(path: Path) -> Path:
    return path.with_stem(f"{path.stem}_factor_correlations")


def export_scores(study: Study, path: Path) -> None:
    scores = study.scores()
    ids = ["" if pd.isna(label) else str(label) for label in scores.index]
    are_integers = all(map(PLAIN_INTEGER.fullmatch, ids))
    scores.index = pd.Index(map(int, ids) if are_integers else ids, name=scores.index.name)
    if _is_csv(path):
        _write(_as_csv(scores), path, SCORES)
    elif len(scores) >= MOST_SHEET_ROWS:
        raise ValueError("a sheet cannot hold so many rows. Name a .csv file.")
    else:
        table = Table("Regression scores, for factors of variance 1", scores)
        _write(_as_workbook({SCORES: table}, study), path, SCORES)


def _sheets(study: Study) -> dict[str, Table]:
    fit, errors = study.fit, study.errors
    indices = {"log_likelihood": fit.log_likelihood} | asdict(fit.indices)
    numbers = {name: value for name, value in indices.items() if not isinstance(value, str)}
    statistics = pd.Series(numbers, name="value").dropna().to_frame()
    has_parameters = errors is not None and not fit.model.is_exploratory
    ladder = study.invariance
    unit_errors = None if errors is None else errors.standardized().loading_table()
    sheets = {
        LOADINGS: _by(tables.loadings(fit), "variable"),
        "errors": unit_errors and _by(unit_errors, "variable"),
        CORRELATIONS: _by(tables.factor_correlations(fit), "factor"),
        "fit": _by(Table("Tests and indices of fit", statistics), "statistic"),
        "reliability": study.reliability and _by(study.reliability, "factor"),
        "variance explained": _by(tables.variance_explained(fit), "factor"),
        "parameters": tables.parameters(fit) if has_parameters else None,
        "thresholds": _by(tables.thresholds(fit), "variable") if fit.ordinal else None,
        "invariance": None if ladder is None else Table("Invariance, step by step", ladder),
    }
    return {name: table for name, table in sheets.items() if table is not None}


def _by(table: Table, label: str) -> Table:
    """With the column of labels named, after that of any groups."""
    names = [*table.frame.index.names[:-1], label]
    return Table(table.caption, table.with_ends().rename_axis(names))


def _rows(frame: pd.DataFrame) -> list[list[Any]]:
    """The header, and each row with its labels in front. A missing value is None."""
    flat = frame.reset_index(allow_duplicates=True).astype(object)
    cells = flat.where(flat.notna(), None).to_numpy().tolist()
    return [list(map(str, flat.columns)), *cells]


def _as_csv(frame: pd.DataFrame) -> bytes:
    stream = io.StringIO()
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    rows = _rows(frame)
    _make_room_for_checksum(rows)
    for row in rows:
        writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in row])
    return stream.getvalue().encode("utf-8-sig")


def _make_room_for_checksum(rows: list[list[Any]]) -> None:
    """Give the last number more decimals than a float has, which leaves its value as it is."""
    for row in reversed(rows):
        for j, cell in reversed(list(enumerate(row))):
            if isinstance(cell, float) and LEAST_WITH_CHECKSUM <= abs(cell) < float("inf"):
                row[j] = Decimal(f"{cell:.{DECIMALS_BEFORE_CHECKSUM}f}{BLANK_CHECKSUM}")
                return


def _as_text(name: Any) -> str:
    """CSV has no types: a leading apostrophe is how spreadsheets are told "text"."""
    text = visible(name)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


def _as_workbook(sheets: dict[str, Table], study: Study) -> bytes:
    """The last sheet says what each of the others holds, and on what scale."""
    import openpyxl

    about = [["sheet", "holds"], *([name, table.caption] for name, table in sheets.items())]
    about += [["analysis", printing.heading(study.fit)], ["command", study.request.call]]
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, table in sheets.items():
        _fill(book.create_sheet(name), _rows(table.with_ends()))
    _fill(book.create_sheet(ABOUT), about)
    book.save(buffer)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = f"{CHECKSUM_LABEL}{BLANK_CHECKSUM}".encode()
    return buffer.getvalue()


def _fill(sheet: Any, rows: list[list[Any]]) -> None:
    from openpyxl.styles import Font

    for i, row in enumerate(rows, start=1):
        for j, value in enumerate(row, start=1):
            cell = sheet.cell(i, j, visible(value) if isinstance(value, str) else value)
            if isinstance(value, str):
                cell.data_type, cell.quotePrefix = "s", True
    for heading, column in zip(sheet[1], zip(*rows)):
        heading.font = Font(bold=True)
        longest = max(len(value) + 2 for value in column if isinstance(value, str))
        least, most = COLUMN_WIDTHS
        sheet.column_dimensions[heading.column_letter].width = min(max(longest, least), most)
    sheet.freeze_panes = "A2"


def _write(content: bytes, path: Path, kind: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(with_checksum(content, kind))


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"
