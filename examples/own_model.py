"""A factor block in a model of your own: covariates in its mean, and an outcome on its factors.

Eight of Holzinger and Swineford's tests measure three factors, given age and school. The ninth is
regressed on the factors. Given the tests, a child's factors are Gaussian: they integrate out.
"""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import fa_pymc as fa

table = fa.datasets.holzinger_swineford(covariates=True)
scores = table.loc[:, "x1":].apply(lambda column: (column - column.mean()) / column.std())
tests, outcome = scores.drop(columns="x9"), scores["x9"].to_numpy()
age = table["ageyr"] + table["agemo"] / 12
covariates = np.column_stack(
    [np.ones(len(table)), age - age.mean(), (table["school"] == "Pasteur") - 0.5]
)

coords = {
    "indicator": tests.columns,
    "factor": ["F1", "F2", "F3"],
    "covariate": ["1", "age", "school"],
}
with pm.Model(coords=coords) as model:
    effects = pm.Normal("effects", 0, 1, dims=("covariate", "indicator"))
    L = pm.Normal("L", 0, 0.7, dims=("indicator", "factor"))
    psi = pm.Gamma("psi", 2, 2, dims="indicator")
    mean = covariates @ effects
    fa.FactorNormal("tests", mean, L, psi, observed=tests)

    direct = pm.Normal("direct", 0, 1, dims="covariate")
    beta = pm.Normal("beta", 0, 0.7, dims="factor")
    noise = pm.Gamma("noise", 2, 2)
    weighted = L / psi[:, None]
    gain = pt.linalg.solve(
        pt.eye(3) + L.T @ weighted, beta, assume_a="pos"
    )  # Cov(factors | tests) β
    expected = covariates @ direct + (tests.to_numpy() - mean) @ (weighted @ gain)
    pm.Normal("outcome", expected, pt.sqrt(noise + beta @ gain), observed=outcome)

    print(fa.find_map(n_starts=3, compile_kwargs={"mode": "FAST_COMPILE"}), end="\n\n")
    tree = pm.sample(
        target_accept=0.9,
        chains=4,
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )

aligned = fa.align(tree, loadings="L", also=["beta"])
for title, draws in [("As sampled", tree), ("Aligned", aligned)]:
    print(
        title,
        az.summary(draws, var_names="beta", round_to=3)[["mean", "sd", "ess_bulk", "r_hat"]],
        sep="\n",
    )
assert az.rhat(aligned, var_names="beta")["beta"].max() < 1.01
