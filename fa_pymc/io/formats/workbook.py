"""Excel workbooks. pandas would read their error cells and uncalculated formulas as missing."""

import datetime
import numbers
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pandas as pd
from openpyxl.utils import get_column_letter

from fa_pymc.display import listing, visible
from fa_pymc.io.layout import UNCALCULATED, OpenFile, find_layout
from fa_pymc.io.options import ReadOptions
from fa_pymc.io.survey import DATES

type Sheet = dict[tuple[int, int], Any]  # the filled cells, by row and column from 0

SAMPLE_ROWS = 300
FEW_NUMBERS = 3  # a sheet of notes may have a date or a version
XLSXWRITER = 124519  # the calculation id of a library that stores 0 for every formula


def open_workbook(path: Path, options: ReadOptions) -> OpenFile:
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
    return OpenFile(layout, iter([pd.DataFrame(body, dtype=object)]))


def _are_dates(cells: Any) -> bool:
    """Whether there are dates and no numbers. Among numbers, a date is a slip, as for 1.5."""
    has_dates = any(isinstance(cell, datetime.date) for cell in cells)
    return has_dates and not any(isinstance(cell, numbers.Real) for cell in cells)


def _read_sheets(path: Path, wanted: str | None) -> dict[str, Sheet]:
    """Every sheet; but if one is wanted, the others are left empty."""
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
