"""`evidence` beside importance sampling on dense formulas, and what it costs."""

import time

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.dense_evidence import CASES, log_evidence

header("Model", "`evidence`", "dense formulas", "share of `sample`'s CPU time")
for name, (data, model, dense, groups) in CASES.items():
    fa.evidence(fa.sample(data, model, progressbar=False))  # compiles
    start = time.process_time()
    posterior = fa.sample(data, model, progressbar=False)
    sampled = time.process_time()
    found = fa.evidence(posterior)
    share = (time.process_time() - sampled) / (sampled - start)
    value, error = log_evidence(dense, groups, 60_000)
    ours = f"{found.log_evidence:.2f} ± {found.error:.2f}"
    row(name, ours, f"{value:.2f} ± {error:.2f}", f"{share:.0%}")
