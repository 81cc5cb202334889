"""Verdicts on random designs, against exact ranks and an independent search from many starts."""

import numpy as np
import pandas as pd

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.designs import exact_nullities, has_second_solution, random_design

N_DESIGNS, N_STARTS = 300, 60
STATUSES = "global", "local", "ambiguous", "unidentified"


def judge(seed):
    """The design before any data; and then at one set of values, if no continuum is there."""
    design = random_design(seed)
    n_rotational, n_open = exact_nullities(design)
    found = fa.identify(design.model, **design.options)
    is_right = (found.n_rotational, found.n_structural) == (n_rotational, n_open)
    is_right &= (found.status == "unidentified") == (n_open > 0)
    record = {"kind": design.kind, "status": found.status, "right": is_right}
    if n_open:
        return record
    theta = design.draw(np.random.default_rng(seed))
    at_values = fa.identify(
        design.parameters(theta), design.model, observed=design.options["observed"]
    )
    has_second = has_second_solution(design, theta, N_STARTS, rotates=n_rotational > 0)
    return record | {
        "contradicted": has_second and "global" in (found.status, at_values.status),
        "second": has_second or at_values.status == "ambiguous",
        "missed": has_second and at_values.status != "ambiguous",
        "missed before data": has_second and found.status != "ambiguous",
    }


if __name__ == "__main__":
    records = pd.DataFrame(map(judge, range(N_DESIGNS)))
    header(
        "Kind",
        "Designs",
        " / ".join(STATUSES),
        "Exact rank",
        '"global" contradicted',
        "Has a second solution",
        "Missed at those values",
        "Missed before data",
    )
    for kind, own in [*records.groupby("kind", sort=False), ("all", records)]:
        statuses = " / ".join(str((own.status == status).sum()) for status in STATUSES)
        counts = own[["right", "contradicted", "second", "missed", "missed before data"]].sum()
        row(kind, len(own), statuses, *counts.astype(int))
