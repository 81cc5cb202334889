"""Time and peak resident memory of whole processes, on a CSV file of ten columns."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from tests.benchmarks.common import header, row, simulated, timed

PEAK = (
    "import atexit, sys\n"
    "peak = lambda: [line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line][0]\n"
    "atexit.register(lambda: print(peak()))\n"
)
JOBS = {
    "`fa-pymc fit`": "from fa_pymc.cli import main\n"
    "sys.argv[1:] = 'fit', sys.argv[1], '-k', '2'; main()",
    "`fit` on a Dask DataFrame": "import dask.dataframe as dd, fa_pymc as fa\n"
    "fa.fit(dd.read_csv(sys.argv[1], blocksize='16MB'), 2)",
    "`pandas.read_csv` alone": "import pandas as pd; pd.read_csv(sys.argv[1])",
}


def measure(script, path):
    command = [sys.executable, "-c", PEAK + script, path]
    seconds, done = timed(
        partial(subprocess.run, command, check=True, capture_output=True, text=True), 2
    )
    return f"{seconds:.1f} s, {int(done.stdout.split()[-1]) / 1e3:,.0f} MB"


frame = pd.DataFrame(simulated(1000, 10, 2)).add_prefix("x").round(3)
frame.iloc[::50, 3] = float("nan")
names, body = frame.to_csv(index=False).split("\n", 1)
header("Rows", *JOBS)
with TemporaryDirectory() as folder:
    for thousands in (1, 1000, 3000, 10_000):
        (path := Path(folder, "rows.csv")).write_text(f"{names}\n{body * thousands}")
        row(f"{1000 * thousands:,}", *(measure(script, path) for script in JOBS.values()))
