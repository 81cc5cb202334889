"""Writes format 2 files of texts that are now read otherwise. Run by the release of format 2."""

import json
from pathlib import Path

import fa_pymc as fa
from tests.helpers import HS, QUIET, SCHOOLS
from tests.workflow.test_storage import figures_of

TWO = "f =~ x1 + x2 + x3\ng =~ x4 + x5 + x6\n"
odd = fa.FactorModel(
    TWO + 'f =~ pi*x2 + c("f=~x2", 1)*x3; h =~ g; h ~~ 0.5*h; x1 ~~ x4; x2 ~~ x5; x5 ~~ 0*x2',
    group="school",
    equal=["residual.covariances"],
    partial=["x4 ~~ x1"],
)
waves = fa.FactorModel(
    "f =~ a*x1 + b*x2 + c*x3; g =~ a*x4 + b*x5 + c*x6; g ~~ g", unit_variance=True
)
results = {
    "fit": fa.fit(SCHOOLS, odd),
    "ordinal": fa.fit(HS.median() < HS, TWO + "x1 ~~ 0.8*x1"),
    "posterior": fa.sample(HS.iloc[::5], waves, draws=10, chains=2, **QUIET),
}
for group in ("prior", "prior_predictive", "posterior_predictive"):  # to keep the file small
    results["posterior"] = results["posterior"].drop_nodes(group, errors="ignore")
folder = Path(__file__).parent
for name, result in results.items():
    fa.save(result, folder / f"format_2_syntax_{name}.nc")
held = {name: figures_of(result).tolist() for name, result in results.items()}
(folder / "format_2_syntax.json").write_text(json.dumps(held))
