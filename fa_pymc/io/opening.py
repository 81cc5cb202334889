"""Choosing the reader for a file. Each is imported only when it is needed."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from fa_pymc.display import visible
from fa_pymc.io.layout import Cells
from fa_pymc.io.options import ReadOptions

CHUNK_CELLS = 2_000_000
UNREADABLE = (".xls", ".xlsb", ".ods", ".rds", ".rdata", ".sas7bdat", ".xpt", ".por", ".gz", ".zip")
ZIP_SIGNATURE = b"PK\x03\x04"


@contextmanager
def opened(path: Path, options: ReadOptions) -> Iterator[Cells]:
    """The file's cells. Faults that are met while its chunks are read become ValueErrors too."""
    name = visible(path)
    try:
        yield _open(path, options)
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


def _open(path: Path, options: ReadOptions) -> Cells:
    suffix = path.suffix.lower()
    if not (path.is_file() or path.is_dir()):
        raise ValueError(f"There is no file {visible(path)}. Check the path.")
    if path.is_dir() or suffix in (".parquet", ".pq"):
        from fa_pymc.io.formats.parquet import open_parquet

        return open_parquet(path, options, CHUNK_CELLS)
    if suffix in UNREADABLE:
        raise ValueError(
            f"Cannot read {suffix} files. Save {visible(path)} as .csv, .xlsx or .parquet."
        )
    if suffix in (".sav", ".zsav", ".dta"):
        from fa_pymc.io.formats.statistical import open_statistical

        return open_statistical(path, options)
    with path.open("rb") as stream:
        is_zip = stream.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
    if is_zip or suffix in (".xlsx", ".xlsm"):
        from fa_pymc.io.formats.workbook import open_workbook

        return open_workbook(path, options)
    from fa_pymc.io.formats.text import open_text

    return open_text(path, options, CHUNK_CELLS)
