"""CPU time and peak memory, on a large posterior and on wrong numbers of factors.

    python -m tests.benchmarks.hard_posteriors [FOLDER]

FOLDER holds another version of the package, to be run on the same rows.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.common import header, row

# A small run comes first, so that neither imports nor compiling are counted in the time.
PROGRAM = """
import json, resource, time, warnings
import numpy as np
import fa_pymc as fa
warnings.simplefilter("ignore")
fa.sample(fa.datasets.holzinger_swineford(), 3, draws=200, progressbar=False)
rng = np.random.default_rng(1)
noise = rng.normal(size=(200, 8))
large = fa.Parameters(rng.normal(0, 0.6, (300, 5)), rng.uniform(0.3, 1.5, 300)).simulate(1000)
three = fa.Parameters(0.7 * np.kron(np.eye(3), np.ones((4, 1))), np.full(12, 0.51)).simulate(400)
began = time.process_time()
{call}
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps([time.process_time() - began, peak]))
"""
CALLS = {
    "`sample`, 1,000 × 300, k = 5": "fa.sample(large, 5, progressbar=False)",
    "`compare`, k = 1 to 3, on 400 × 12 with three factors": "fa.compare(three, [1, 2, 3])",
    "`sample`, k = 2, on 200 × 8 of noise": "fa.sample(noise, 2, progressbar=False)",
}


def measure(folder, call):
    environment = os.environ | {"PYTHONPATH": str(folder), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", PROGRAM.format(call=call)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return json.loads(done.stdout)


other = Path(sys.argv[1]).resolve() if sys.argv[1:] else None
header("Call", "CPU time, memory", *(["other", "ratio of times"] if other else []))
for name, call in CALLS.items():
    seconds, memory = measure(Path(__file__).parents[2], call)
    cells = [name, f"{seconds:.1f} s, {memory:,.0f} MB"]
    if other:
        theirs, memory = measure(other, call)
        cells += [f"{theirs:.1f} s, {memory:,.0f} MB", f"{theirs / seconds:.1f}×"]
    row(*cells)
