"""Results for a spreadsheet, in which no name or id can become a formula or a number."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from fa_pymc.display import Table, visible
from fa_pymc.io.writing import replacing
from fa_pymc.report.study import Study
from fa_pymc.workflow.fitting import printing, tables

SUFFIXES = (".csv", ".xlsx")
LOADINGS, SCORES, ABOUT = "loadings", "scores", "about"
FORMULA_STARTS = ("=", "+", "-", "@")
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")  # which a spreadsheet holds as it is written
MOST_SHEET_ROWS = 1_048_576
COLUMN_WIDTHS = 12, 60  # in characters


def export(study: Study, path: Path) -> None:
    """A workbook has every table. A CSV file has the loadings, and any Φ goes in one beside it."""
    if not _is_csv(path):
        _write(_as_workbook(_sheets(study), study), path)
        return
    _write(_as_csv(_by(tables.loadings(study.fit), "variable").frame), path)
    if study.fit.is_oblique or correlations_path(path).exists():  # an old one would mislead
        frame = _by(tables.factor_correlations(study.fit), "factor").frame
        _write(_as_csv(frame), correlations_path(path))


def correlations_path(path: Path) -> Path:
    return path.with_stem(f"{path.stem}_factor_correlations")


def export_scores(study: Study, path: Path) -> None:
    scores = study.scores()
    ids = ["" if pd.isna(label) else str(label) for label in scores.index]
    are_integers = all(map(PLAIN_INTEGER.fullmatch, ids))
    scores.index = pd.Index(map(int, ids) if are_integers else ids, name=scores.index.name)
    if _is_csv(path):
        _write(_as_csv(scores), path)
    elif len(scores) >= MOST_SHEET_ROWS:
        raise ValueError("a sheet cannot hold so many rows. Name a .csv file.")
    else:
        table = Table("Regression scores, for factors of variance 1", scores)
        _write(_as_workbook({SCORES: table}, study), path)


def is_export(path: Path) -> bool:
    """Whether the file holds what `export` wrote, and nothing else."""
    header = _header(path, LOADINGS)
    return "variable" in header[:2] and header[-2:] == ("communality", "uniqueness")


def is_correlations(path: Path) -> bool:
    return "factor" in _header(path, "")[:2]


def is_scores(path: Path, factors: Sequence[Any]) -> bool:
    """Whether `export_scores` wrote it, for these factors or for numbered ones."""
    names = _header(path, SCORES)[1:]
    own = {*map(visible, factors), *map(_as_text, factors)}
    return bool(names) and all(name in own or re.fullmatch(r"F\d+", name) for name in names)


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
        "factor correlations": _by(tables.factor_correlations(fit), "factor"),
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
    for row in _rows(frame):
        writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in row])
    return stream.getvalue().encode("utf-8-sig")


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


def _write(content: bytes, path: Path) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _header(path: Path, sheet: str) -> tuple[str, ...]:
    """That of a table of labels and numbers in this module's own style; else empty."""
    try:
        header, *body = _csv_rows(path) if _is_csv(path) else _workbook_rows(path, sheet)
    except Exception:  # whatever cannot be read is not ours
        return ()
    n_labels = 2 if header[:1] in (["group"], ("group",)) else 1
    numbers = [cell for row in body for cell in row[n_labels:] if cell not in ("", None)]
    is_regular = all(len(row) == len(header) for row in body)
    is_ours = is_regular and all(isinstance(cell, int | float) for cell in numbers)
    return tuple(map(str, header)) if is_ours else ()


def _csv_rows(path: Path) -> list[Sequence[Any]]:
    """No rows unless it begins as ours do, with a byte-order mark and a quoted heading."""
    with path.open(encoding="utf-8", newline="") as stream:
        if stream.read(1) != "\ufeff":
            return []
        return list(csv.reader(stream, quoting=csv.QUOTE_NONNUMERIC))


def _workbook_rows(path: Path, sheet: str) -> list[Sequence[Any]]:
    """No rows, if someone has added a sheet or saved it from a spreadsheet program."""
    import openpyxl

    with path.open("rb") as stream, closing(openpyxl.load_workbook(stream, read_only=True)) as book:
        names = book.sheetnames
        listed = [row[0] for row in book[ABOUT].values] if ABOUT in names else [LOADINGS]
        if not set(names) <= {*listed, ABOUT} or book.properties.lastModifiedBy:
            return []
        return list(book[sheet].values)
