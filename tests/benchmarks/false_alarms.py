"""How often the screens stop R's bundled tables and simulated ones, and find planted codes."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from fa_pymc.data.fittable import find_totals
from fa_pymc.data.missing_codes import check_rows
from fa_pymc.data.moments import summarize_rows
from fa_pymc.io.survey import find_background
from tests.benchmarks.common import header, row

N_TABLES = 100


def has_code(values):
    try:
        check_rows(values, tuple(range(values.shape[1])), ())
    except ValueError:
        return True
    return False


def has_total(values):
    values = values[:, np.nanstd(values, axis=0) > 0]
    return bool(find_totals(summarize_rows(values).standardized, values[:1000]))


def bundled_tables():
    with TemporaryDirectory() as folder:
        script = Path(__file__).with_name("bundled_tables.R")
        subprocess.run(["Rscript", script, folder], check=True, capture_output=True)
        tables = {path.stem: pd.read_csv(path) for path in sorted(Path(folder).iterdir())}
    numeric = {name: table.select_dtypes("number").astype(float) for name, table in tables.items()}
    return {name: table for name, table in numeric.items() if len(table) > table.shape[1] > 1}


def normal(rng, n):
    return 0.7 * rng.normal(size=(n, 1)) + 0.7 * rng.normal(size=(n, 12))


def five_point(rng, n, shift=0):
    return (1.1 * normal(rng, n) + 3 + shift).round().clip(1, 5)


def with_code(code):
    def draw(rng, n):
        values = five_point(rng, n)
        values[rng.integers(n), 0] = code
        return values

    return draw


KINDS = {
    "normal": normal,
    "rounded normal": lambda rng, n: (2 * normal(rng, n)).round(),
    "test scores": lambda rng, n: (15 * normal(rng, n) + 80).round(),
    "five-point": five_point,
    "skewed five-point": lambda rng, n: five_point(rng, n, -2.5),
    "binary": lambda rng, n: 1.0 * (normal(rng, n) > 1),
    "rare counts": lambda rng, n: 1.0 * rng.poisson(np.exp(normal(rng, n) - 1.5)),
    "skewed counts": lambda rng, n: 1.0 * rng.poisson(np.exp(1.3 * normal(rng, n))),
    "zero-inflated counts": lambda rng, n: 1.0 * (normal(rng, n) > 0.5) * rng.poisson(4, (n, 12)),
    "zero-inflated amounts": lambda rng, n: (normal(rng, n) > 0) * np.exp(normal(rng, n) + 3),
    **{f"five-point with a single {code}": with_code(code) for code in (-99, -1, 9)},
}

tables = bundled_tables()
header("Screen", f"Stopped, of R's {len(tables)} tables")
for screen, stops in {
    "codes": lambda table: has_code(table.to_numpy()),
    "totals": lambda table: has_total(table.to_numpy()),
    "background (commands only)": find_background,
}.items():
    row(screen, ", ".join(name for name, table in tables.items() if stops(table)) or "none")

sizes = 30, 300, 3000
header(f"Stopped, of {N_TABLES} tables of 12 columns", *(f"n = {n:,}" for n in sizes))
rng = np.random.default_rng(0)
for kind, draw in KINDS.items():
    samples = [[draw(rng, n) for _ in range(N_TABLES)] for n in sizes]
    row(kind, *(sum(has_code(x) or has_total(x) for x in sample) for sample in samples))
