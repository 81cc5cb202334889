"""CPU time and peak resident memory of whole processes, on a CSV file of ten columns.

    python -m tests.benchmarks.streaming [FOLDER [THOUSANDS_OF_ROWS ...]]

FOLDER holds another version of the package, whose command then takes the place of Dask.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from tests.benchmarks.common import header, row, simulated

REPORT = (
    "import atexit, sys, time\n"
    "peak = lambda: [line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line][0]\n"
    "atexit.register(lambda: print(time.process_time(), peak()))\n"
)
COMMAND = "from fa_pymc.cli import main; sys.argv[1:] = 'fit', sys.argv[1], '-k', '2'; main()"
DASK = (
    "import dask.dataframe as dd, fa_pymc as fa\n"
    "fa.fit(dd.read_csv(sys.argv[1], blocksize='16MB'), 2)"
)
PANDAS = "import pandas as pd; pd.read_csv(sys.argv[1])"


def measure(script, package, path):
    command = [sys.executable, "-c", REPORT + script, path]
    environment = os.environ | {"PYTHONPATH": str(package), "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=package, env=environment, check=True, capture_output=True)
    seconds, peak = map(float, done.stdout.split()[-2:])
    return f"{seconds:.1f} s, {peak / 1e3:,.0f} MB"


here = Path(__file__).parents[2]
jobs = {"`fa-pymc fit`": (COMMAND, here)}
if len(sys.argv) > 1:
    jobs["other"] = COMMAND, Path(sys.argv[1]).resolve()
else:
    jobs["`fit` on a Dask DataFrame"] = DASK, here
jobs["`pandas.read_csv` alone"] = PANDAS, here

frame = pd.DataFrame(simulated(1000, 10, 2)).add_prefix("x").round(3)
frame.iloc[::50, 3] = float("nan")
names, body = frame.to_csv(index=False).split("\n", 1)
header("Rows", *jobs)
with TemporaryDirectory() as folder:
    for thousands in map(int, sys.argv[2:] or (1, 1000, 10_000)):
        (path := Path(folder, "rows.csv")).write_text(f"{names}\n{body * thousands}")
        row(f"{1000 * thousands:,}", *(measure(*job, path) for job in jobs.values()))
