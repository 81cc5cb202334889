"""`read_table` against pandas on the same file, and what the screen for codes adds to `fit`."""

import logging
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import fa_pymc as fa
from fa_pymc.data.missing_codes import check_rows
from tests.benchmarks.common import header, row, simulated, timed

logging.disable()


def refused(path):
    try:
        fa.read_table(path)
    except ValueError:
        return
    raise AssertionError(f"{path} was read")


with TemporaryDirectory() as folder:
    path = Path(folder, "rows.csv")
    header("Rows × columns", "`read_table`", "`pandas.read_csv`", "ratio")
    for n, p in [(200_000, 20), (2000, 1000), (200, 5000), (30, 20_000), (200, 20_000)]:
        pd.DataFrame(simulated(n, p, 2)).add_prefix("x").round(3).to_csv(path, index=False)
        ours, theirs = (timed(partial(read, path), 2)[0] for read in (fa.read_table, pd.read_csv))
        row(f"{n:,} × {p:,}", f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.1f}")

    survey = pd.DataFrame(simulated(200_000, 20, 2)).add_prefix("x").round(3)
    survey = survey.assign(group=survey.index % 3, school=survey.index % 900)
    survey.to_csv(path, index_label="id")
    ours = timed(partial(fa.read_table, path, keep=["group", "school"]), 2)[0]
    theirs = timed(partial(pd.read_csv, path), 2)[0]
    row("200,000 × 20, two kept", f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.1f}")

    header("File", "Time")
    path.write_text(",".join(f"x{j}" for j in range(250_000)) + f"\n{'1,' * 249_999}1" * 30)
    row("250,000 columns, refused", f"{timed(partial(refused, path), 2)[0]:.2f} s")
    with pd.ExcelWriter(book := Path(folder, "corner.xlsx")) as writer:
        fa.datasets.holzinger_swineford().head(40).to_excel(writer, index=False)
        writer.book.active["XFD1000"] = " "
    row("A workbook with a space in XFD1000", f"{timed(partial(fa.read_table, book), 2)[0]:.2f} s")

header("200,000 × 50 array", "`fit`", "of which the check for missing-value codes")
continuous = simulated(200_000, 50, 3)
for name, rows in [("continuous", continuous), ("five-point", (continuous + 3).round().clip(1, 5))]:
    whole = timed(partial(fa.fit, rows, 3), 5)[0]
    screen = timed(partial(check_rows, rows, tuple(range(50)), ()), 5)[0]
    row(name, f"{1000 * whole:.0f} ms", f"{1000 * screen:.0f} ms")
