"""Longitudinal, twin, growth and barely restricted models, whose starts are easily bad."""

from itertools import count

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fa_pymc as fa
from fa_pymc.exploratory import newton as profile
from fa_pymc.optimize import newton
from tests.benchmarks.confirmatory import clustered_case, design_case
from tests.helpers import HS, THREE
from tests.workflow.ordinal.cases import TWO, two_factors


@pytest.mark.parametrize("seed", range(2))
def test_twin_models_reach_the_dense_maximum(seed):
    rows, model = design_case("twin", seed)

    def deviance(parameters):
        (a, c, e), total = parameters[:3] ** 2, 0
        for kind, share in [("identical", 1), ("fraternal", 0.5)]:
            covariance = share * a + c + ((1 - share) * a + e) * np.eye(2)
            pairs = rows.loc[rows["kind"] == kind, ["y1", "y2"]].to_numpy() - parameters[3]
            total -= stats.multivariate_normal(cov=covariance).logpdf(pairs).sum()
        return total

    best = optimize.minimize(deviance, [*[rows["y1"].std() / 2] * 3, rows["y1"].mean()])
    assert_allclose(fa.fit(rows, model).log_likelihood, -best.fun, atol=1e-4)


def test_a_twin_model_is_verified_and_sampled():
    rows, model = design_case("twin", 0)
    assert fa.verify(rows, model).failures == []
    tree = fa.sample(rows, model, chains=2, draws=500, progressbar=False)
    table = fa.fit(rows, model).table().query("lhs == 'E1' and op == '=~'").iloc[0]
    draws = tree.posterior["parameters"].sel(parameter=f"E1 =~ y1 in {table['group']}")
    assert_allclose(draws.mean(), table["estimate"], atol=table["se"])
    assert_allclose(draws.std(), table["se"], rtol=0.3)


def test_a_first_group_of_small_variance_cuts_no_climb_short():
    rng, spreads = np.random.default_rng(0), np.repeat([0.4, 3], 200)[:, None]
    rows = pd.DataFrame(spreads * rng.normal(size=(400, 1)) + rng.normal(size=(400, 4)))
    rows = rows.add_prefix("x").assign(g=spreads)
    fit = fa.fit(rows, fa.FactorModel("f =~ x0 + x1 + x2 + x3", group="g", equal=["loadings"]))
    assert list(fit.optima["n_starts"]) == [fit.n_starts]


@pytest.mark.parametrize("seed", range(3))
def test_every_start_of_a_longitudinal_model_ends_at_the_maximum(seed):
    fit = fa.fit(*design_case("longitudinal", seed), n_starts=8)
    assert list(fit.optima["n_starts"]) == [8]


def test_a_slope_without_variance_has_the_random_intercept_models_fit():
    # These rows vary less along the slope than their residuals alone would make them.
    rng, times = np.random.default_rng(0), np.arange(5) - 2
    noise = rng.normal(size=(300, 5))
    noise -= 0.3 * np.outer(noise @ times / (times @ times), times)
    rows = pd.DataFrame(rng.normal(size=(300, 1)) + 2 * times + noise).add_prefix("y")
    text = """
        i =~ 1*y0 + 1*y1 + 1*y2 + 1*y3 + 1*y4
        s =~ -2*y0 + -1*y1 + 0*y2 + 1*y3 + 2*y4
        y0 + y1 + y2 + y3 + y4 ~ 0*1
        i + s ~ 1
        i ~~ 0*s
    """

    def deviance(parameters):
        covariance = parameters[2] ** 2 + np.diag(np.exp(parameters[3:]))
        mean = parameters[0] + parameters[1] * times
        return -stats.multivariate_normal(mean, covariance).logpdf(rows.to_numpy()).sum()

    fit, best = fa.fit(rows, text), optimize.minimize(deviance, [0, 2, 1, 0, 0, 0, 0, 0])
    assert fit.converged
    assert_allclose(fit.log_likelihood, -best.fun, atol=0.01)


def test_one_anchor_for_each_factor_gives_the_exploratory_fit():
    # The anchors' loadings nearly lie in a plane, so the factors correlate almost perfectly.
    rng = np.random.default_rng(2)
    loadings = rng.uniform(-0.7, 0.7, (9, 3))
    loadings[2] = 0.6 * loadings[0] + 0.6 * loadings[1]
    values = fa.Parameters(loadings, np.full(9, 0.4)).simulate(400, rng)
    rows = pd.DataFrame(np.asarray(values)).add_prefix("x")
    text = "\n".join(f"f{j} =~ x{j} + x3 + x4 + x5 + x6 + x7 + x8" for j in range(3))
    fit = fa.fit(rows, text)
    assert fit.converged
    assert_allclose(fit.log_likelihood, fa.fit(rows, 3).log_likelihood, atol=1e-4)


@pytest.mark.parametrize(
    "rows, model",
    [
        (HS, fa.FactorModel(THREE)),
        (HS, fa.FactorModel(THREE, family="student")),
        (two_factors(300, 0), fa.FactorModel(TWO, ordinal=True)),
        (two_factors(300, 0), fa.FactorModel(2, ordinal=True)),
    ],
)
def test_a_start_that_breaks_down_changes_nothing(rows, model, monkeypatch):
    expected, climb, calls = fa.fit(rows, model), newton.climb, count()

    def failing_at_first(*arguments):
        if next(calls) == 0:
            raise np.linalg.LinAlgError("Singular matrix")
        return climb(*arguments)

    monkeypatch.setattr(newton, "climb", failing_at_first)
    assert_allclose(fa.fit(rows, model).uniquenesses, expected.uniquenesses, atol=1e-4)
    assert next(calls) > 1


def test_a_search_whose_starts_all_break_down_says_so(monkeypatch):
    monkeypatch.setattr(newton, "climb", lambda *_: np.linalg.inv(np.zeros((2, 2))))
    with pytest.raises(ValueError, match="singular from every start"):
        fa.fit(HS, THREE)


def test_an_exploratory_search_survives_starts_that_break_down(monkeypatch):
    expected, solve, batches = fa.fit(HS, 3), profile.minimize, count()

    def failing_for_the_usual_start_and_a_batch(problem, starts):
        if next(batches) in (0, 2, 3):
            raise np.linalg.LinAlgError("Singular matrix")
        return solve(problem, starts)

    monkeypatch.setattr(profile, "minimize", failing_for_the_usual_start_and_a_batch)
    fit = fa.fit(HS, 3, n_starts=12)
    assert fit.optima["n_starts"].sum() == 12
    assert_allclose(fit.uniquenesses, expected.uniquenesses, atol=1e-6)


@pytest.mark.parametrize("ratio", [18, 1 / 18, 100])
def test_every_start_converges_however_the_groups_variances_differ(ratio):
    rng = np.random.default_rng(0)
    factor = rng.normal(size=400) * np.repeat([1, np.sqrt(ratio)], 200)
    rows = pd.DataFrame(factor[:, None] + rng.normal(size=(400, 4)), columns=[*"abcd"])
    model = fa.FactorModel("f =~ a + b + c + d", group="g", equal=["loadings"])
    fit = fa.fit(rows.assign(g=np.repeat([0, 1], 200)), model, n_starts=3)
    assert fit.optima["n_starts"].tolist() == [3]


@pytest.mark.parametrize("seed", [64, 192, 289])
def test_a_clear_factor_that_misses_a_cluster_gets_more_starts(seed):
    case = clustered_case(seed)
    first, default, thorough = (fa.fit(*case, n_starts=n).log_likelihood for n in (1, None, 8))
    assert first < default - 1
    assert default == pytest.approx(thorough)


def test_a_clear_solution_that_fits_closely_needs_one_start():
    fit = fa.fit(HS, THREE)
    assert fit.n_starts == 1
    assert fit.log_likelihood == pytest.approx(fa.fit(HS, THREE, n_starts=8).log_likelihood)
