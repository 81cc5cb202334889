"""Loadings that vary by school around shared ones: between equal loadings and separate fits.

Rotating the shared loadings and every school's departure together changes nothing, so the shared
ones can be `Loadings`, and one rotation for each draw aligns them all.
"""

import pymc as pm

import fa_pymc as fa

table = fa.datasets.holzinger_swineford(covariates=True)
tests = table.loc[:, "x1":"x6"]
by_school = {school: tests[table["school"] == school] for school in table["school"].unique()}

coords = {"school": list(by_school), "test": tests.columns, "factor": ["F1", "F2"]}
with pm.Model(coords=coords):
    shared = fa.Loadings("shared", tests, 2, dims=("test", "factor"))
    spread = pm.HalfNormal("spread", 0.1)
    departure = pm.Normal("departure", dims=("school", "test", "factor"))
    L = pm.Deterministic("L", shared + spread * departure, dims=("school", "test", "factor"))
    psi = pm.Gamma("psi", 2, 2, dims=("school", "test"))
    mean = pm.Normal("mean", 4, 3, dims=("school", "test"))
    for g, (school, rows) in enumerate(by_school.items()):
        fa.FactorNormal(school, mean[g], L[g], psi[g], observed=rows)
    tree = pm.sample(
        500, tune=500, random_seed=0, progressbar=False, compute_convergence_checks=False
    )

aligned = fa.align(tree, "L", also=["shared", "departure"], per_group=False).posterior
print(aligned["L"].mean(("chain", "draw")).to_series().unstack(["school", "factor"]).round(2))
print(f"Schools differ by {float(aligned['spread'].mean()):.2f} in a typical loading.")

pasteur = fa.adopt(
    tree.sel(school="Pasteur"), by_school["Pasteur"], loadings="L", uniquenesses="psi"
)
print(fa.diagnose(pasteur))
assert aligned["shared"].std(("chain", "draw")).max() < 0.25
