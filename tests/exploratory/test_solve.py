import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fa_pymc as fa
from fa_pymc.exploratory import newton
from tests.helpers import BFI, BIFACTOR, HS, R, published, random_parameters, with_gaps

CASES = [
    (name, *case)
    for name, c in R["optima"].items()
    for case in zip(c["n_factors"], c["discrepancy"])
]


@pytest.mark.parametrize("name, k, best_in_r", CASES)
def test_the_default_fit_matches_the_best_of_200_factanal_starts(name, k, best_in_r):
    fit, lower = (fa.fit(published(name), k, min_uniqueness=floor) for floor in (0.005, 1e-6))
    assert_allclose(fit.discrepancy, best_in_r, atol=1e-6)
    assert lower.discrepancy <= fit.discrepancy + 1e-9
    assert fa.classify(lower).kind in ("maximum", "boundary maximum")


def test_rival_optima_are_listed():
    fit = fa.fit(fa.datasets.harman74(), 7, n_starts=30)
    assert len(fit.optima) > 5
    assert fit.optima["n_starts"].sum() == 30
    assert fit.optima["log_likelihood"].is_monotonic_decreasing
    assert "local optima" in str(fit)


@pytest.mark.parametrize("engine", ["scipy", "pymc"])
def test_holzinger_swineford_in_any_units_and_order(engine, hs_fit):
    scale = 10.0 ** np.linspace(-4, 5, 9)
    fit = fa.fit((HS * scale)[HS.columns[::-1]], 3, engine=engine)
    assert_allclose(fit.log_likelihood + 301 * np.log(scale).sum(), -3706.5405, atol=1e-4)
    assert_allclose(fit.discrepancy, 0.0760688857, atol=1e-8)
    assert_allclose(fit.loadings.loc[HS.columns] / scale[:, None], hs_fit.loadings, atol=1e-6)
    assert_allclose(fa.fit(HS + 1e8, 3, engine=engine).discrepancy, 0.0760688857, atol=1e-8)


@given(
    st.permutations(range(9)),
    st.lists(st.floats(-4, 5), min_size=9, max_size=9),
    st.sampled_from([None, fa.Priors()]),
    st.sampled_from([None, "varimax", "oblimin"]),
)
def test_units_and_order_change_nothing(order, powers, priors, rotation):
    scale, options = (
        10.0 ** np.array(powers),
        {"priors": priors, "rotation": rotation, "n_starts": 1},
    )
    fit = fa.fit(((HS + 5) * scale).iloc[:, list(order)], 3, **options).standardized()
    assert_allclose(
        fit.loadings.loc[HS.columns], fa.fit(HS, 3, **options).standardized().loadings, atol=1e-6
    )


def test_map_is_the_mode_of_a_dense_posterior():
    rows = HS.iloc[:40, :4].to_numpy()
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)

    def loss(x):
        covariance = np.outer(x[:4], x[:4]) + np.diag(x[4:])
        prior = (
            stats.norm(0, 0.5).logpdf(x[:4]).sum() + stats.gamma(3, scale=1 / 4).logpdf(x[4:]).sum()
        )
        return -stats.multivariate_normal(cov=covariance).logpdf(rows).sum() - prior

    best = optimize.minimize(loss, np.full(8, 0.5), bounds=[(0.01, None)] * 8, tol=1e-14).x
    fit = fa.fit(rows, 1, priors=fa.Priors(0.5, 3, 4))
    assert_allclose([*fit.loadings["F1"], *fit.uniquenesses], best, atol=1e-5)
    assert fa.classify(fit).kind == "maximum"


@pytest.mark.parametrize("engine", ["scipy", "pymc"])
def test_full_information_on_bfi(engine):
    fit = fa.fit(BFI, 5, engine=engine, n_starts=1)
    assert fit.n_obs == 2800
    assert_allclose(fit.log_likelihood, -112815.3001, atol=1e-4)


@pytest.mark.parametrize("engine", ["scipy", "pymc"])
def test_bifactor_matches_lavaan(engine):
    fit, lavaan = fa.fit(HS, 3, pattern=BIFACTOR, engine=engine), R["bifactor"]
    assert_allclose(fit.log_likelihood, lavaan["log_likelihood"], atol=1e-5)
    assert_allclose(fit.loadings, lavaan["loadings"], atol=1e-4)
    assert_allclose(fit.standard_errors(robust=False).loadings, lavaan["loadings_se"], rtol=1e-3)
    assert fit.df == lavaan["df"]
    assert fa.classify(fit.parameters, HS, pattern=BIFACTOR).kind == "maximum"
    assert fa.classify(fit.parameters, HS).kind == "not stationary"


def test_a_triangular_pattern_costs_nothing(hs_fit):
    fit = fa.fit(HS, 3, pattern=np.tri(9, 3))
    assert_allclose(fit.covariance, hs_fit.covariance, atol=1e-6)
    assert fit.df == 12


@pytest.mark.parametrize(
    "n, p, true_k, k", [(400, 60, 3, 3), (400, 60, 2, 4), (40, 100, 3, 3), (500, 160, 2, 3)]
)
def test_large_solvers_agree_with_newton(n, p, true_k, k):
    fit = fa.fit(random_parameters(p, true_k, 0).simulate(n), k)
    polished = newton.minimize(fit.problem, fit.points.take(0).uniquenesses[None])[0]
    assert fit.converged
    assert_allclose(fit.points.take(0).uniquenesses, polished.point.uniquenesses, rtol=1e-4)
    assert_allclose(fit.log_likelihood, fa.log_likelihood(fit.parameters, fit.moments), rtol=1e-10)
    assert fit.n_starts == 1 or true_k < k


@pytest.mark.parametrize("priors, share", [(None, 0), (fa.Priors(), 0), (None, 0.01)])
def test_wide_data_never_become_a_square_matrix(priors, share):
    rows = with_gaps(random_parameters(3000, 2, 0).simulate(30), share)
    tracemalloc.start()
    fit = fa.fit(rows, 2, priors=priors)
    text, peak = str(fit), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000**2
    assert fit.converged
    assert np.isnan([fit.discrepancy, fit.indices.chi_square]).all()
    assert "singular" in text


@pytest.mark.parametrize("options", [{}, {"engine": "pymc"}])
def test_no_factors_is_the_independence_model(options):
    fit = fa.fit(HS, 0, **options)
    assert_allclose(fit.log_likelihood, stats.norm(HS.mean(), HS.std(ddof=0)).logpdf(HS).sum())
    assert_allclose(
        fit.standard_errors(robust=False).uniquenesses, HS.var(ddof=0) * np.sqrt(2 / 301)
    )
    assert fit.loadings.shape == (9, 0)
    assert "0 factors" in fit.summary()


@pytest.mark.parametrize("p, k", [(1, 1), (2, 1), (4, 2), (9, 9)])
def test_too_few_degrees_of_freedom(p, k):
    fit = fa.fit(HS.iloc[:, :p], k)
    assert fit.converged
    assert fit.discrepancy < 1e-10
    assert "Too few degrees of freedom" in str(fit)
    assert "Too few degrees of freedom" in fit.summary()


def test_an_uncorrelated_first_variable_changes_nothing(hs_fit):
    S = np.pad(HS.cov(ddof=0), [(1, 0), (1, 0)])
    S[0, 0] = 4
    fit = fa.fit(fa.Moments.from_covariance(S, 301), 3)
    assert_allclose(fit.discrepancy, hs_fit.discrepancy)
    assert_allclose(fit.loadings.iloc[0], 0, atol=1e-7)
    noisy = HS.assign(noise=np.random.default_rng(0).normal(size=301))
    first, last = fa.fit(noisy[["noise", *HS]], 3), fa.fit(noisy, 3)
    assert_allclose(first.loadings.loc[noisy.columns], last.loadings, atol=1e-6)


def test_failure_to_converge_is_said_everywhere(monkeypatch):
    solve = newton.minimize
    monkeypatch.setattr(newton, "minimize", lambda *args: solve(*args, max_iterations=1))
    with pytest.warns(fa.ConvergenceWarning):
        fit = fa.fit(HS, 3, n_starts=2)
    assert not fit.converged
    assert all("NOT CONVERGED" in text for text in (str(fit), fit.summary(), fit._repr_html_()))
    assert fit.standard_errors().uniquenesses.isna().all()


def test_the_same_call_gives_the_same_answer_and_leaves_global_state_alone():
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first, second = (fa.fit(HS, 5) for _ in range(2))
    assert first.loadings.equals(second.loadings)
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002
