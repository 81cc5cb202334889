"""Posteriors in ArviZ's summaries, plots and power scaling."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fa_pymc as fa
from fa_pymc.io.netcdf import write_sealed
from tests.helpers import HS, QUIET
from tests.workflow.ordinal.cases import TWO, latent_responses, two_factors

THREE = "visual =~ x1 + x2 + x3; verbal =~ x4 + x5 + x6; speed =~ x7 + x8 + x9"
SHORT = {"draws": 150, "tune": 150, "chains": 2, **QUIET}
pytestmark = pytest.mark.filterwarnings(
    "error", "ignore::fa_pymc.ConvergenceWarning", "ignore:DataTree.ds is deprecated"
)
FOUR = (-0.7, 0, 0.7)  # with fewer categories, the rootogram warns of its own arrays' shapes


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def posterior():
    return fa.sample(HS, THREE, **SHORT)


@pytest.fixture(scope="module")
def mixed():
    """Items with two and four categories and gaps, and a continuous q3."""
    rows = two_factors(150, 0, FOUR).astype(float)
    rows = rows.assign(q2=1.0 * (rows["q2"] > 1), q3=rows["q3"] + np.sin(np.arange(150)))
    rows.loc[::7, "q1"] = np.nan
    return rows, fa.sample(rows, TWO, **SHORT)


def test_the_manuals_calls_raise_no_warning(posterior):
    summary = az.summary(posterior, var_names="standardized")
    assert len(summary) == 9 + 9 + 3 and summary.notna().all(axis=None)
    az.summary(fa.fit_indices(posterior))
    az.psense_summary(posterior, var_names="standardized")
    az.plot_trace_dist(posterior, var_names="standardized", coords={"term": ["visual ~~ verbal"]})


def test_a_weak_marker_does_not_turn_the_standardised_draws():
    rows = latent_responses(200, np.array([[0.05, 0.8, 0.8, 0.8]]).T, 4)
    rows["y"] = rows["q2"] + rows["q3"] + np.cos(np.arange(200))
    tree = fa.sample(rows, "f =~ q1 + q2 + q3 + q4; y ~ f", **SHORT)
    assert 0.03 < (tree.posterior["parameters"].sel(parameter="f =~ q2") < 0).mean() < 0.5
    draws = tree.posterior["standardized"]
    assert draws.sel(term=["f =~ q2", "y ~ f"]).min() > 0.5 > 0 > draws.sel(term="f =~ q1").min()


@pytest.mark.parametrize("has_gaps", [False, True])
def test_moments_have_the_likelihood_of_their_rows_but_no_loo(has_gaps):
    rows = HS.assign(x2=HS["x2"].mask(has_gaps & (HS.index % 9 == 0)))
    model = THREE.replace(" + x9", "") + "; speed ~ x9"
    tree = fa.sample(fa.Moments.from_data(rows), model, **SHORT)
    total = tree.log_likelihood["sample_covariance"] + tree.log_likelihood["sample_mean"]
    assert_allclose(total, fa.log_likelihood(tree, rows).sum("row"))
    assert (az.psense_summary(tree, var_names="r_squared")["likelihood"] > 0.02).all()
    with pytest.raises(TypeError, match="several log likelihood"):
        az.loo(tree)


def test_an_ordinal_log_prior_in_groups_is_that_of_the_hidden_units():
    """A tight prior holds each hidden ψ near 1, so the hidden loadings are the λ/√ψ."""
    rows = two_factors(200, 0).iloc[:, :3].assign(half=np.arange(200) % 2)
    model = fa.FactorModel("f =~ q1 + q2 + q3", group="half", equal=["thresholds"])
    priors = fa.Priors(loading_scale=0.5, uniquenesses=pm.Gamma.dist(1e4, 1e4))
    tree = fa.sample(rows, model, priors=priors, **SHORT)
    draws, terms = tree.posterior.to_dataset(), tree.log_prior
    spreads = np.sqrt(draws["uniquenesses"])
    unit = np.exp(np.log(spreads).mean("group"))
    cuts = (draws["thresholds"] - draws["mean"]).mean("group") / unit
    assert_allclose(terms["thresholds"], stats.norm(0, 5).logpdf(cuts).sum(axis=(2, 3)))
    expected = stats.norm(0, 0.5).logpdf(draws["loadings"] / spreads).sum(axis=(2, 3, 4))
    assert np.std(terms["loadings"] - expected) < 0.1 * np.std(expected)
    with pytest.raises(ValueError, match="Sample again"):
        fa.extend(tree.drop_nodes("sample_stats"), "log_prior")


def test_thresholds_align_with_the_other_variables(mixed):
    draws = mixed[1].posterior
    ratios = draws["thresholds"] / draws["loadings"].sel(factor="f")
    assert ratios.dims == ("chain", "draw", "indicator", "threshold")
    assert_array_equal(draws["thresholds"][0, 0].count("threshold"), [3, 1, 0, 3, 3, 3])


def test_the_thresholds_of_format_2_are_moved_to_their_indicators(mixed, tmp_path):
    old = mixed[1].copy()
    for name in ("posterior", "prior"):
        group = old[name].to_dataset()
        items = group["thresholds"].drop_sel(indicator="q3").rename(indicator="ordinal")
        old[name] = group.assign(thresholds=items)
    old.attrs = old.attrs | {"fa_pymc_format": 2, "fa_pymc_kind": "posterior"}
    write_sealed(old, tmp_path / "old.nc")
    loaded = fa.load(tmp_path / "old.nc")
    for name in ("posterior", "prior"):
        assert loaded[name].to_dataset().equals(mixed[1][name].to_dataset())


def test_answers_suit_the_discrete_plots(mixed, posterior):
    rows, tree = mixed
    answers = fa.answers(tree)
    assert list(answers.observed_data) == ["q1", "q2", "q4", "q5", "q6"]
    assert_array_equal(answers.observed_data["q1"], rows["q1"].dropna() - 1)
    replicates = tree.posterior_predictive["y"].sel(indicator="q1").dropna("row")
    assert_array_equal(answers.posterior_predictive["q1"], replicates - 1)
    az.plot_ppc_rootogram(answers, var_names=["q1", "q4"])
    az.plot_ppc_pava(answers, var_names="q1", data_type="ordinal")
    az.plot_ppc_pava(answers, var_names="q2")
    with pytest.raises(ValueError, match="no ordinal items"):
        fa.answers(posterior)


def test_complete_answers_are_integers():
    tree = fa.sample(two_factors(100, 0, FOUR), TWO, **SHORT)
    az.plot_ppc_rootogram(tree, coords={"indicator": "q1"})
    assert tree.prior_predictive["y"].dtype == tree.observed_data["y"].dtype == int


def test_a_path_diagram_has_the_posterior_means(posterior, hs_posterior):
    _, ax = plt.subplots()
    fa.plots.path_diagram(posterior, ax=ax)
    means = posterior.posterior["standardized"].mean(["chain", "draw"]).to_numpy()
    numbers = [text.get_text() for text in ax.texts if text.get_text()[0].isdigit()]
    assert sorted(numbers) == sorted(f"{mean:.2f}" for mean in means)
    with pytest.raises(ValueError, match="of a confirmatory model"):
        fa.plots.path_diagram(hs_posterior)
