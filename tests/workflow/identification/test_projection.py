"""The posterior beside the prior along open directions, and paths along any term."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.stats import spearmanr

import fa_pymc as fa
from fa_pymc.workflow.identification.projection import leading_rows
from tests.helpers import HS, QUIET, SCHOOLS

SHORT = {"draws": 500, "tune": 300, "chains": 2, "cores": 1, **QUIET}
PAIR = "f =~ NA*x4 + a*x5; f ~~ 1*f"
SECOND_ORDER = "f =~ x1 + a*x2 + x3; h =~ x4 + x5 + x6; g =~ f + c*h; g ~~ v*g"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def pair():
    return fa.sample(HS, PAIR, **SHORT)


def axes_of(collection):
    return list(collection.viz["plot"].values.ravel())


def test_the_data_set_the_ends_of_a_ridge(pair):
    """Two standardised loadings have the product r, so each lies between r and 1."""
    found, r = fa.identify(pair), HS["x4"].corr(HS["x5"])
    places, [row] = found.project(), found.prior_and_posterior().itertuples()
    assert places.dims == ("chain", "draw", "direction")
    assert_allclose(places[..., 0], pair.posterior["standardized"].sel(term=row.Index))
    assert r - 0.05 < row.posterior_lower < r + 0.06 < 0.9 < row.posterior_upper < 1
    assert row.prior_lower < 0.1 and row.overlap < 0.3
    assert found.directions[0].spread_to_prior == row.spread_to_prior < 0.3
    assert "where the ridge lies and ends" in " ".join(str(found).split())
    assert list(az.summary(places).index) == [f"place[{row.Index}]"]


def test_what_the_data_never_see_keeps_its_prior():
    """The residuals' correlation of two variables never observed together stays uniform."""
    rows = HS[["x4", "x5", "x6", "x1"]].copy()
    rows.iloc[::2, 0] = rows.iloc[1::2, 1] = np.nan
    found = fa.identify(fa.sample(rows, "f =~ x6 + x4 + x5 + x1; x4 ~~ x5", **SHORT))
    row = found.prior_and_posterior().loc["x4 ~~ x5"]
    assert_allclose(row.iloc[:6], [-0.9, 0, 0.9] * 2, atol=0.1)
    assert row["overlap"] > 0.85 and 0.9 < row["spread_to_prior"] < 1.1
    assert "Along x4 ~~ x5, the posterior is nearly the prior" in str(found)
    assert_allclose(found.project("prior").sel(direction="x4 ~~ x5").std(), 3**-0.5, atol=0.03)


def test_a_factor_is_not_reversed_against_a_prior_on_its_mean():
    priors = fa.Priors(terms={"f ~ 1": pm.Normal.dist(2, 0.5)})
    tree = fa.sample(HS, "f =~ x4 + x5 + x6; f ~ NA*1", priors=priors, **SHORT)
    found = fa.identify(tree)
    stated = found.projected.prior.sel(term="f ~ 1 (unstandardised)")
    assert_allclose([stated.mean(), stated.std()], [2, 0.5], atol=0.03)
    assert found.prior_and_posterior().loc["f ~ 1", "prior_lower"] > 1


def test_signs_do_not_move_a_draw(pair):
    flipped = pair.copy(deep=True)
    loadings = flipped.posterior["parameter"].str.contains("=~").to_numpy()
    flipped.posterior["parameters"].to_numpy()[1, :, loadings] *= -1
    assert_allclose(fa.identify(flipped).project(), fa.identify(pair).project())


def test_each_group_has_its_own_direction():
    posterior = fa.sample(SCHOOLS, fa.FactorModel("f =~ x4 + x5", group="school"), **SHORT)
    found = fa.identify(posterior)
    groups = {term.split(" in ")[1] for term in found.project()["direction"].values}
    assert groups == set(SCHOOLS["school"])
    assert (found.table()["spread_to_prior"] < 0.5).all()
    assert len(axes_of(fa.plots.directions(found))) == 2
    [ax] = axes_of(fa.plots.ridge(posterior, "f =~ x5", group="Pasteur"))
    assert "in Pasteur" in ax.get_xlabel() and "in Pasteur" in ax.get_ylabel()


def test_rotations_are_no_open_directions(hs_posterior, hs_fit):
    found = fa.identify(hs_posterior)
    assert found.project().shape == (*hs_posterior.posterior["mean"].shape[:2], 0)
    assert found.prior_and_posterior().empty
    with pytest.raises(ValueError, match="No direction is unidentified"):
        fa.plots.directions(found)
    with pytest.raises(ValueError, match="No direction is unidentified"):
        fa.profile(hs_fit)
    with pytest.raises(ValueError, match="needs draws"):
        fa.identify(hs_fit).project()


def test_two_directions_get_terms_that_tell_them_apart():
    changes = np.array([[1, 1], [0.9, 0.9], [0, 0.3]])  # the second row only repeats the first
    assert list(leading_rows(changes)) == [0, 2]


@pytest.mark.filterwarnings("ignore:The chains did not mix well")  # the run is short
def test_the_default_ridge_is_one_that_is_open():
    posterior = fa.sample(HS, SECOND_ORDER, **SHORT | {"draws": 150, "tune": 150, "chains": 1})
    [default], [labelled] = (axes_of(fa.plots.ridge(posterior, term)) for term in (None, "c"))
    assert default.get_xlabel() == labelled.get_xlabel() == "g =~ h (standardised)"
    assert default.get_title() == "Draws along a poorly identified direction"
    prior, draws = (points.get_offsets() for points in default.collections)
    assert abs(spearmanr(draws).statistic) > 0.7 > abs(spearmanr(prior).statistic)
    assert axes_of(fa.plots.ridge(posterior, "a"))[0].get_title() == "Draws of two terms"
    with pytest.raises(ValueError, match="not one parameter"):
        fa.plots.ridge(posterior, "g =~ x1")


def test_an_identified_function_of_open_parameters_has_an_interval():
    """c v is the covariance of the two factors, which is a parameter of the first-order model."""
    fit = fa.fit(HS, SECOND_ORDER + "; covariance := c*v")
    plain = fa.profile(fa.fit(HS, "f =~ x1 + x2 + x3; h =~ x4 + x5 + x6"), "f ~~ h", steps=6)
    assert_allclose(fa.profile(fit, "covariance", steps=6).interval, plain.interval, atol=1e-4)


def test_a_walk_along_a_label_spans_its_ridge():
    """The loading of x5 runs from where x4 has no uniqueness to where x5 has none."""
    fit, (s, t) = fa.fit(HS, PAIR), HS[["x4", "x5"]].cov(ddof=0).to_numpy()
    path = fa.walk(fit, "a", steps=3)
    ends = s[1] / np.sqrt(s[0]), np.sqrt(t[1])
    assert_allclose(path.positions, np.linspace(*ends, 5)[1:-1], atol=0.01)
    assert_allclose(path.log_likelihood, fit.log_likelihood)
    assert_allclose(fa.walk(fit, steps=3).log_likelihood, fit.log_likelihood)
    assert np.isnan(fa.profile(fit, steps=6).interval).all()
