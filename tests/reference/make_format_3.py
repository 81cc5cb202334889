"""Writes the format 3 files, and what they hold. Once they are released, never run it again."""

import json
from pathlib import Path

import numpy as np

import fa_pymc as fa
from tests.helpers import HS, QUIET, SCHOOLS, THREE
from tests.workflow.test_storage import figures_of

WEIGHTS = 1 + np.arange(301) % 3
scalar = fa.FactorModel(THREE + "\nx1 ~~ x9", group="school", equal=["loadings", "intercepts"])
heavy_tailed = fa.FactorModel(THREE + "\nnu == 6", family="student")
results = {
    "exploratory": fa.fit(HS.mask(np.eye(301, 9, dtype=bool)), 3, priors=fa.Priors()),
    "groups": fa.fit(SCHOOLS, scalar, weights=WEIGHTS),
    "ordinal": fa.fit(HS.median() < HS, THREE + "\nx1 | a*t1\nx2 | a*t1"),
    "student": fa.fit(HS, heavy_tailed, weights=WEIGHTS),
    "posterior": fa.sample(SCHOOLS.iloc[::5], scalar, draws=10, chains=2, **QUIET),
}
for group in ("prior", "prior_predictive", "posterior_predictive"):  # to keep the file small
    results["posterior"] = results["posterior"].drop_nodes(group, errors="ignore")
folder = Path(__file__).parent
for name, result in results.items():
    fa.save(result, folder / f"format_3_{name}.nc")
held = {name: figures_of(result).tolist() for name, result in results.items()}
(folder / "format_3.json").write_text(json.dumps(held))
