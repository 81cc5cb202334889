"""SPSS and Stata files: the numbers behind the labels, with the declared missing values as NaN."""

from pathlib import Path

import pyreadstat

from fa_pymc.display import visible
from fa_pymc.io.layout import Cells, Layout
from fa_pymc.io.options import ReadOptions


def open_statistical(path: Path, options: ReadOptions) -> Cells:
    is_stata = path.suffix.lower() == ".dta"
    read = pyreadstat.read_dta if is_stata else pyreadstat.read_sav
    # These files state their encoding, so only one that the user names is passed on.
    encoding = None if options.encoding == ReadOptions.encoding else options.encoding
    try:
        frame, _ = read(str(path), encoding=encoding, user_missing=False)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        program = "Stata" if is_stata else "SPSS"
        raise ValueError(
            f"Cannot read {visible(path)} as a file of {program}: {error}. Save it again."
        ) from None
    layout = Layout([str(name) for name in frame.columns], decimal=options.decimal or ".")
    frame.columns = range(frame.shape[1])
    return Cells(layout, iter([frame]))
