"""Loadings as a table for a spreadsheet, in which no variable's name can become a formula."""

import csv
from pathlib import Path

import pandas as pd

from fa_pymc.display import visible
from fa_pymc.io.writing import replacing
from fa_pymc.workflow.fitting.printing import standardized_table
from fa_pymc.workflow.fitting.result import Fit

SUFFIXES = (".csv", ".xlsx")


def export(fit: Fit, path: Path) -> None:
    table = standardized_table(fit).rename(index=visible).rename_axis("variable")
    with replacing(path) as scratch:
        if path.suffix.lower() == ".csv":
            # CSV has no types: a leading apostrophe is how spreadsheets are told "text".
            table = table.rename(
                index=lambda name: "'" * (name.lstrip()[:1] in tuple("=+-@")) + name
            )
            table.to_csv(scratch, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)
            return
        with pd.ExcelWriter(scratch, engine="openpyxl") as writer:
            table.to_excel(writer, sheet_name="loadings")
            for cell in writer.sheets["loadings"]["A"]:
                cell.data_type, cell.quotePrefix = "s", True
