"""Results for a spreadsheet, in which no name or id can become a formula or a number."""

import csv
import io
import re
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd

from fa_pymc import progress
from fa_pymc.display import Table, visible
from fa_pymc.io.writing import CHECKSUM_COMMENT, make_room_for_checksum, write_with_checksum
from fa_pymc.report.document import Document, Verdict
from fa_pymc.report.study import Study
from fa_pymc.workflow.fitting import printing, tables

SUFFIXES = (".csv", ".xlsx")
LOADINGS, CORRELATIONS, SCORES, ABOUT = "loadings", "factor correlations", "scores", "about"
FORMULA_STARTS = ("=", "+", "-", "@")
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")  # which a spreadsheet holds as it is written
MOST_SHEET_ROWS = 1_048_576
COLUMN_WIDTHS = 12, 60  # in characters


@progress.shown("Exporting")
def export(study: Study, kind: str, path: Path, document: Document) -> None:
    """Write one `kind` of table. A workbook of the loadings has the others, and the verdict."""
    fit = study.fit
    if kind == CORRELATIONS and not (fit.is_oblique or path.exists()):  # an old file would mislead
        return
    if kind == SCORES and fit.has_paths and not fit.n_factors:
        raise ValueError("a path model has no factors to score. Leave out --scores.")
    if kind == SCORES:
        table = _scores(study)
    elif kind == CORRELATIONS:
        table = _by(tables.factor_correlations(fit), "factor")
    elif fit.measured:
        table = _by(tables.loadings(fit), "variable")
    else:  # a path model has no loadings
        table = _by(tables.parameters(fit), "parameter")
    if path.suffix.lower() == ".csv":
        content = _as_csv(table.frame)
    elif len(table.frame) >= MOST_SHEET_ROWS:
        raise ValueError("a sheet cannot hold so many rows. Name a .csv file.")
    else:
        sheets = {kind: table} if kind == SCORES else _sheets(study) | document.sheets()
        content = _as_workbook(sheets, study, document.verdict)
    write_with_checksum(path, content, kind)


def _scores(study: Study) -> Table:
    source = study.request.source
    assert source.ids is not None
    ids = ["" if pd.isna(label) else str(label) for label in source.ids]
    are_integers = all(map(PLAIN_INTEGER.fullmatch, ids))
    index = pd.Index(map(int, ids) if are_integers else ids, name=source.ids.name)
    scores = study.fit.factor_scores(source.data).set_axis(index)
    return Table("Regression scores, for factors of variance 1", scores)


def _sheets(study: Study) -> dict[str, Table]:
    fit, errors, ladder = study.fit, study.errors, study.ladder
    indices = {"log_likelihood": fit.log_likelihood} | fit.indices.at_level(tables.PROB).to_dict()
    numbers = {name: value for name, value in indices.items() if not isinstance(value, str | bool)}
    statistics = pd.Series(numbers, name="value").dropna().to_frame()
    of_fit = f"Tests and indices of fit, with {tables.PROB:.0%} intervals for the RMSEA"
    unit_errors = None if errors is None else errors.standardized().loading_table()
    sheets = {
        LOADINGS: _by(tables.loadings(fit), "variable"),
        "errors": unit_errors and _by(unit_errors, "variable"),
        CORRELATIONS: _by(tables.factor_correlations(fit), "factor"),
        "fit": _by(Table(of_fit, statistics), "statistic"),
        "reliability": study.reliability and _by(study.reliability, "factor"),
        "items": study.items,
        "discriminant validity": study.pairs,
        "variance explained": _by(tables.variance_explained(fit), "factor"),
        "parameters": tables.parameters(fit) if study.has_parameter_table else None,
        "R squared": Table("R²", fit.r_squared.to_frame()) if fit.has_paths else None,
        "thresholds": _by(tables.thresholds(fit), "variable") if fit.ordinal else None,
        "invariance": None if ladder is None else Table("Invariance, step by step", ladder.table),
        "latent means": study.latent_means,
    }
    if fit.model.is_exploratory and study.parallel is not None:
        criteria, sheets["eigenvalues"] = study.parallel.tables()
        sheets["number of factors"] = Table(study.parallel.conclusion, criteria.frame)
    if not fit.measured:
        sheets = {name: sheets[name] for name in ("parameters", "R squared", "fit", "invariance")}
    return {name: table for name, table in sheets.items() if table is not None}


def _by(table: Table, label: str) -> Table:
    """The table with its column of labels named, after that of any groups."""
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
    make_room_for_checksum(rows)
    for row in rows:
        writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in row])
    return stream.getvalue().encode("utf-8-sig")


def _as_text(name: Any) -> str:
    """CSV has no types: a leading apostrophe is how spreadsheets are told "text"."""
    text = visible(name)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


def _as_workbook(sheets: dict[str, Table], study: Study, verdict: Verdict) -> bytes:
    """The last sheet says what each of the others holds, on what scale, and the verdict."""
    import openpyxl

    about = [["sheet", "holds"], *([name, table.caption] for name, table in sheets.items())]
    about += [["analysis", printing.heading(study.fit)], ["command", study.request.call]]
    about += [["verdict", verdict.headline], *map(list, verdict.lines.items())]
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, table in sheets.items():
        _fill(book.create_sheet(name), _rows(table.with_ends()))
    _fill(book.create_sheet(ABOUT), about)
    book.save(buffer)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = CHECKSUM_COMMENT.encode()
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
