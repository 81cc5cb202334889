"""Verdicts through the graph of `build_model`, against the design's and against exact ranks."""

import sys
import time

import pandas as pd

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.designs import exact_nullities, random_design

N_DESIGNS = 30  # the first of those in `random_designs`; an argument gives another number


def judge(seed):
    design = random_design(seed)
    model, start = fa.build_model(design.rows(), design.model), time.process_time()
    found = fa.identify(model)
    seconds = time.process_time() - start
    n_rotational, n_open = exact_nullities(design)
    is_right = (found.n_rotational, found.n_structural) == (n_rotational, n_open)
    is_right &= (found.status == "unidentified") == (n_open > 0)
    status = fa.identify(design.model, **design.options).status
    is_same = found.status == ("local" if status == "global" else status)  # a graph has no proofs
    if not (is_right and is_same):
        print(f"Design {seed} is {status}, and its model {found.status}.", file=sys.stderr)
    return {"kind": design.kind, "right": is_right, "same": is_same, "seconds": seconds}


if __name__ == "__main__":
    records = pd.DataFrame(map(judge, range(int(sys.argv[1]) if sys.argv[1:] else N_DESIGNS)))
    header("Kind", "Agree with the exact rank", "With the design", "CPU seconds, median / most")
    for kind, own in [*records.groupby("kind", sort=False), ("all", records)]:
        agree = (f"{own[name].sum()} of {len(own)}" for name in ("right", "same"))
        row(kind, *agree, f"{own.seconds.median():.1f} / {own.seconds.max():.1f}")
