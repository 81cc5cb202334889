import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import fa_pymc as fa

TABLE = fa.datasets.holzinger_swineford(covariates=True)
TESTS = TABLE[[f"x{j}" for j in range(1, 7)]]
TEXT = "visual =~ x1 + x2 + x3\nverbal =~ x4 + x5 + x6\nx1 ~~ x4"
PRIORS = fa.Priors(loading_scale=0.5, uniquenesses=pm.InverseGamma.dist(3, 1))
CASES = {
    "oblique": (TESTS, 2, {"rotation": "oblimin"}),
    "pattern": (TESTS, np.tri(6, 2, dtype=bool), {}),
    "groups": (TABLE, fa.FactorModel(TEXT, group="school", equal=["loadings"]), {}),
    "student": (TESTS, fa.FactorModel(1, family="student"), {}),
}


@pytest.mark.filterwarnings("ignore::fa_pymc.ConvergenceWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_prior_has_the_posteriors_variables_and_the_stated_law(case):
    data, model, options = CASES[case]
    posterior = fa.sample(data, model, draws=10, tune=10, chains=1, progressbar=False, **options)
    prior = fa.sample_prior(data, model, priors=PRIORS, draws=400, **options).prior
    dims = {name: variable.dims for name, variable in posterior.posterior.data_vars.items()}
    for group in (prior, posterior.prior):
        assert {name: variable.dims for name, variable in group.data_vars.items()} == dims
    shares = prior["uniquenesses"].sel(indicator="x2").to_numpy().ravel() / TESTS["x2"].var(ddof=0)
    assert stats.kstest(shares, stats.invgamma(3).cdf).pvalue > 0.001


@pytest.mark.parametrize("model", [2, fa.FactorModel(TEXT, unit_variance=True)])
def test_draws_face_the_way_that_the_fit_does(model):
    prior, fitted = fa.sample_prior(TESTS, model, draws=200).prior, fa.fit(TESTS, model).loadings
    agreement = np.einsum(
        "cdja,ja->cda", prior["loadings"] / TESTS.var().to_numpy()[:, None], fitted
    )
    raw = np.einsum("cdja,ja->cda", prior["loadings_raw"], fitted)
    assert (agreement > 0).mean() > 0.9 and 0.35 < (raw > 0).mean() < 0.65


@pytest.mark.parametrize("model", [1, TEXT])
def test_ordinal_items_have_latent_responses_of_variance_one(model):
    answers = (TESTS.rank(pct=True) * 2.99).astype(int)
    tree = fa.sample_prior(answers, fa.FactorModel(model, ordinal=True), draws=50)
    assert (tree.prior["communalities"] + tree.prior["uniquenesses"]).to_numpy() == pytest.approx(1)
    assert (tree.prior["thresholds"].diff("threshold") > 0).all()
    assert set(np.unique(tree.prior_predictive["y"])) == {0, 1, 2}


def test_the_figure_states_what_the_prior_implies():
    # With λ² and ψ both Gamma(½, ½), the communality λ²/(λ² + ψ) is Beta(½, ½).
    priors = fa.Priors(loading_scale=1, uniquenesses=pm.ChiSquared.dist(1))
    figure = fa.plots.prior(fa.sample_prior(TESTS, 1, priors=priors))
    communality, _ = figure.viz["plot"].to_numpy()
    heights = np.array([bar.get_height() for bar in communality.patches])
    assert heights / 25 == pytest.approx(
        np.diff(stats.beta(0.5, 0.5).cdf(np.arange(26) / 25)), abs=0.015
    )
    assert communality.get_title() == "Prior: 90% from 0.01 to 0.99"
    plt.close("all")
