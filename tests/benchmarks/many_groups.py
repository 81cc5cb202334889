"""Surveys of many groups, and modification indices of long questionnaires, on one thread.

    python -m tests.benchmarks.many_groups [FOLDER]

FOLDER holds another version of the package, to be timed on the same rows where that is affordable.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from tests.benchmarks.common import header, row

MOST_SECONDS = 12  # for the other version, on each job

# Each timing has its own process. A small fit comes first, so that imports are not counted.
PROGRAM = """
import contextlib, io, json, resource, signal, sys, time
import pandas as pd
import fa_pymc as fa
job, path, syntax, limit = sys.argv[1:]
rows, text = pd.read_csv(path), open(syntax).read()
fa.fit(fa.datasets.bfi().iloc[:200, :5], 1, n_starts=1).summary()
if job == "indices":
    grouped = rows["group"].nunique() > 1
    fit = fa.fit(rows, fa.FactorModel(text, group="group" if grouped else None), n_starts=1)
signal.setitimer(signal.ITIMER_PROF, float(limit))
began = time.process_time()
if job == "apart":
    for _, own in rows.groupby("group"):
        fa.fit(own, text).indices
elif job == "indices":
    fit.modification_indices()
elif job == "command":
    from fa_pymc.cli import main
    sys.argv = ["fa-pymc", "fit", path, "--model", syntax, "--group", "group"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        main()
else:
    str(fa.invariance(rows, fa.FactorModel(text, ordinal=job == "ordinal"), "group"))
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps([time.process_time() - began, megabytes]))
"""


def survey(n_groups, p, k, n=400):
    """Rows whose intercepts differ a little between the groups, and the true model's syntax."""
    rng, names, parts = np.random.default_rng(0), [f"x{i}" for i in range(p)], []
    loadings = np.eye(k).repeat(p // k, axis=0) * rng.uniform(0.5, 0.9, (p, 1))
    for group in range(n_groups):
        factors = 0.8 * rng.standard_normal((n, k)) + 0.6 * rng.standard_normal((n, 1))
        factors = factors * rng.uniform(0.8, 1.2) + rng.normal(0, 0.3, k)
        values = factors @ loadings.T + rng.normal(rng.normal(0, 0.1, p), 0.7, (n, p))
        parts.append(pd.DataFrame(values, columns=names).assign(group=f"g{group}"))
    lines = [f"f{j} =~ {' + '.join(own)}" for j, own in enumerate(np.split(np.array(names), k))]
    return pd.concat(parts), "\n".join(lines)


def measured(job, rows, text, folder=None):
    """CPU seconds and peak megabytes; None if the other version, in `folder`, was stopped."""
    with TemporaryDirectory() as scratch:
        rows.to_csv(data := Path(scratch, "rows.csv"), index=False, float_format="%.4f")
        (syntax := Path(scratch, "model.txt")).write_text(text)
        limit = MOST_SECONDS if folder else 0
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, job, data, syntax, str(limit)],
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": str(Path(folder or ".").resolve())},
            capture_output=True,
            text=True,
        )
    if folder and done.returncode < 0:
        return None
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def report(title, job, rows, text, folder=None):
    seconds, megabytes = measured(job, rows, text)
    n_groups, other, apart = rows["group"].nunique(), "", ""
    if folder:
        found = measured(job, rows, text, folder)
        other = f"{found[0] / seconds:.1f}×" if found else f"over {MOST_SECONDS / seconds:.1f}×"
    if job == "invariance":
        apart = f"{seconds / measured('apart', rows, text)[0]:.1f}×"
    figures = f"{seconds:.1f} s", f"{seconds / n_groups:.2f} s", f"{megabytes:.0f} MB"
    row(title, n_groups, rows.shape[1] - 1, *figures, apart, other)


def main(folder=None):
    header(
        *("Job", "Groups", "Items", "CPU time", "For each group", "Peak memory"),
        *("Over fitting each group once", "The other version's time over ours"),
    )
    for n_groups in (5, 20, 50):
        report("`invariance`", "invariance", *survey(n_groups, 20, 4), n_groups < 50 and folder)
    for n_groups in (5, 20):
        rows, text = survey(n_groups, 20, 4)
        rows.iloc[:, :-1] = np.digitize(rows.iloc[:, :-1], [-1, -0.3, 0.3, 1])
        report("`invariance`, five categories", "ordinal", rows, text)
    report("`fa-pymc fit --group`, with invariance", "command", *survey(40, 50, 5))
    report("Modification indices", "indices", *survey(1, 300, 10, n=2000))
    report("Modification indices", "indices", *survey(50, 100, 10, n=300))


if __name__ == "__main__":
    main(*sys.argv[1:])
