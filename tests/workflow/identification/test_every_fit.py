"""`identify`, `profile` and `walk` on each kind of model, fit and posterior."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import multivariate_t

import fa_pymc as fa
from tests.helpers import BIFACTOR, HS, QUIET, SCHOOLS, THREE, standard, with_gaps

OPEN = "visual =~ x1 + x2 + x3\npair =~ x4 + x5\nvisual ~~ 0*pair"
GAPS = pd.DataFrame(with_gaps(HS, 0.03), columns=HS.columns)
MATRIX = fa.Moments.from_covariance(HS.cov(), 301)
PATTERN = pd.DataFrame(np.repeat(np.eye(3), 3, 0), HS.columns, ["visual", "verbal", "speed"])
METRIC = {"group": "school", "equal": ["loadings"]}
ANSWERS = (HS.median() < HS).astype(int)


@pytest.mark.parametrize(
    "data, model, options",
    [
        (HS, THREE + "x7 ~~ x8", {}),
        (HS, THREE, {"priors": fa.Priors()}),
        (GAPS, THREE, {}),
        (MATRIX, PATTERN, {}),
        (SCHOOLS, fa.FactorModel(THREE, **METRIC), {}),
        (ANSWERS, THREE, {}),
        (HS, fa.FactorModel(THREE, family="student"), {}),
    ],
)
def test_sound_fits_are_proved_under_the_users_names(data, model, options):
    fit = fa.fit(data, model, **options)
    found = fa.identify(fit)
    assert (found.status, found.overfactored, found.too_few_rows) == ("global", False, False)
    assert found.degrees_of_freedom == fit.df
    for label, view in fit.groups.items() or [(None, fit)]:
        own = found.solutions[0][label] if fit.groups else found.solutions[0]
        assert own.factors[:3] == ("visual", "verbal", "speed")
        assert_allclose(own.covariance, view.covariance, atol=1e-6)


@pytest.mark.parametrize(
    "data, model", [(HS, OPEN), (GAPS, OPEN), (SCHOOLS, fa.FactorModel(OPEN, group="school"))]
)
def test_a_ridge_is_named_and_can_be_walked(data, model):
    fit = fa.fit(data, model, n_starts=1)
    found = fa.identify(fit)
    assert (found.status, found.unidentified) == ("unidentified", ["x4", "x5"])
    assert "on a ridge" in fit.summary()
    assert found.open_parameters[0].startswith("pair =~ x5")
    assert fit.table().query("lhs == 'x4' and op == '~~'").se.isna().all()
    path = fa.walk(fit, found.of_kind("structural")[0], steps=3)
    assert_allclose(path.log_likelihood, fit.log_likelihood, atol=1e-4)
    assert np.ptp(path.positions) > 0.1


def test_no_profile_interval_stands_on_a_ridge():
    assert np.isnan(fa.profile(fa.fit(HS, OPEN, n_starts=1), "x4", steps=6).interval).all()


@pytest.mark.parametrize(
    "data, options, term, fixed",
    [
        (HS, {}, "f =~ x2", "f =~ x1 + {}*x2 + x3 + x9"),
        (SCHOOLS, METRIC, "x3", "f =~ x1 + x2 + x3 + x9\nx3 ~~ c({}, NA)*x3"),
    ],
)
def test_the_ends_of_a_profile_interval_are_rejected_at_its_level(data, options, term, fixed):
    fit = fa.fit(data, fa.FactorModel("f =~ x1 + x2 + x3 + x9", **options))
    for end in fa.profile(fit, term, steps=6).interval:
        held = fa.fit(data, fa.FactorModel(fixed.format(end), **options))
        assert_allclose(2 * (fit.log_likelihood - held.log_likelihood), 3.8415, atol=1e-3)


@pytest.mark.parametrize("data, model", [(ANSWERS, 2), (HS, fa.FactorModel(2, family="student"))])
def test_other_families_are_identified(data, model):
    fit = fa.fit(data, model)
    found = fa.identify(fit)
    assert (found.status, found.too_few_rows, found.overfactored) == ("global", False, False)
    assert not any("Ambiguous" in note for note in fit.notes)


def test_a_least_squares_fit_is_not_profiled():
    fit = fa.fit(ANSWERS, 2)
    with pytest.raises(ValueError, match=r"not offered.*Use identify"):
        fa.profile(fit, "x1")
    with pytest.raises(ValueError, match=r"not offered.*Use identify"):
        fa.walk(fit, fa.identify(fit).directions[0])


def heavy_tailed(loadings):
    rows = standard(loadings).simulate(200, 0)
    rows /= np.sqrt(np.random.default_rng(1).chisquare(4, (200, 1)) / 4)
    return pd.DataFrame(3 * rows + 1, columns=HS.columns[: len(loadings)])


@pytest.mark.parametrize(
    "model, term, position", [(1, "nu", 12), (1, "x2", 5), ("f =~ x1 + x2 + x3 + x4", "nu", 12)]
)
def test_a_t_profile_against_a_dense_likelihood(model, term, position):
    rows = heavy_tailed([[0.8], [0.7], [0.6], [0.7]])
    fit = fa.fit(rows, fa.FactorModel(model, family="student"))
    found = fa.profile(fit, term, steps=6)
    assert_allclose(found.log_likelihood.max(), fit.log_likelihood, atol=1e-6)

    def loss(free, held):  # of Λ, log ψ, μ and log ν
        x = np.insert(free, position, np.log(held))
        scale = np.outer(x[:4], x[:4]) + np.diag(np.exp(x[4:8]))
        return -multivariate_t.logpdf(rows.to_numpy(), x[8:12], scale, np.exp(x[12])).sum()

    for end in found.interval:
        lowest = minimize(loss, np.full(12, 1.5), args=(end,), method="L-BFGS-B").fun
        assert_allclose(2 * (fit.log_likelihood + lowest), 3.8415, atol=1e-3)


def test_normal_rows_give_nu_no_upper_limit():
    rows = np.random.default_rng(0).uniform(size=(200, 4)) + np.linspace(0, 1, 200)[:, None]
    lower, upper = fa.profile(fa.fit(rows, fa.FactorModel(1, family="student")), "nu").interval
    assert 10 < lower < 1000 and upper == np.inf


def test_a_t_fit_can_be_walked_along_a_ridge_and_a_rotation():
    rows = heavy_tailed(np.kron(0.7 * np.eye(2), np.ones((3, 1))))
    for model, kind in (OPEN, "structural"), (2, "rotational"):
        fit = fa.fit(rows, fa.FactorModel(model, family="student"), n_starts=1)
        path = fa.walk(fit, fa.identify(fit).of_kind(kind)[0], steps=3)
        assert_allclose(path.log_likelihood, fit.log_likelihood, atol=1e-4)
        assert np.ptp(path.positions) > 0.1


@pytest.mark.filterwarnings("ignore::fa_pymc.ConvergenceWarning")
@pytest.mark.parametrize(
    "model, status",
    [(OPEN, "unidentified"), (fa.FactorModel(THREE, **METRIC), "global"), (BIFACTOR, "global")],
)
def test_posteriors(model, status):
    data = HS if model is BIFACTOR else SCHOOLS
    found = fa.identify(fa.sample(data, model, draws=100, tune=150, chains=2, **QUIET))
    assert (found.status, found.overfactored) == (status, False)


@pytest.mark.parametrize("name", ["format_1_fit.nc", "format_1_posterior.nc"])
def test_files_of_format_1(name):
    assert fa.identify(fa.load(Path(__file__).parents[2] / "reference" / name)).status == "global"


def test_the_figure_of_a_continuum_follows_the_ridge():
    fit = fa.fit(HS, OPEN, n_starts=1)
    ax = fa.plots.solutions(fit).viz["plot"].item()
    assert "continuum" in ax.get_title()
    assert ax.get_xlabel().endswith(("x4", "x5"))
    first, second = ax.lines[0].get_data()
    assert np.ptp(first) > 0.3
    assert_allclose((1 - first) * (1 - second), HS.x4.corr(HS.x5) ** 2, atol=1e-5)
