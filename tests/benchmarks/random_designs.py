"""Verdicts on random designs, against exact ranks and an independent search from many starts."""

import numpy as np
import pandas as pd

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.designs import exact_nullities, has_second_solution, random_design

N_DESIGNS, N_STARTS = 300, 60
N_VALUES = 12  # for an ambiguous design, since a second solution is seldom admissible
STATUSES = "global", "local", "ambiguous", "unidentified"


def judge(seed):
    """The design before any data; and then at random values, if it has no continuum."""
    design, rng = random_design(seed), np.random.default_rng(seed)
    n_rotational, n_open = exact_nullities(design)
    found = fa.identify(design.model, **design.options)
    is_right = (found.n_rotational, found.n_structural) == (n_rotational, n_open)
    is_right &= (found.status == "unidentified") == (n_open > 0)
    counts = dict.fromkeys(["points", "second", "contradicted", "missed"], 0)
    n_points = N_VALUES if found.status == "ambiguous" else 1
    for _ in range(0 if n_open else n_points):
        theta, forms = design.draw(rng), design.options["observed"]
        status = fa.identify(design.parameters(theta), design.model, observed=forms).status
        counts["points"] += 1
        if has_second_solution(design, theta, N_STARTS, rotates=n_rotational > 0):
            counts["second"] += 1
            counts["contradicted"] += "global" in (found.status, status)
            counts["missed"] += not found.status == status == "ambiguous"
    return {"kind": design.kind, "status": found.status, "right": is_right} | counts


if __name__ == "__main__":
    records = pd.DataFrame(map(judge, range(N_DESIGNS)))
    titles = "Points searched", "With a second solution", '"global" contradicted', "Missed"
    header("Kind", " / ".join(STATUSES), "Agree with the exact rank", *titles)
    for kind, own in [*records.groupby("kind", sort=False), ("all", records)]:
        statuses = " / ".join(str((own.status == status).sum()) for status in STATUSES)
        counts = own[["points", "second", "contradicted", "missed"]].sum()
        row(kind, statuses, f"{own.right.sum()} of {len(own)}", *counts)
