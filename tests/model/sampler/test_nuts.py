"""The sampler is exact: its density against an independent one, and its draws against others."""

import arviz as az
import numpy as np
import nutpie
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from fa_pymc.gaussian.objective import exploratory_problem
from fa_pymc.sampling import density
from fa_pymc.sampling.coordinates import choose_coordinates
from fa_pymc.sampling.density import constrained_density, exploratory_density
from fa_pymc.sampling.kernels import compiler
from tests.helpers import (
    BIFACTOR,
    BOUNDARY,
    HS,
    QUIET,
    invariants,
    numeric_jacobian,
    random_parameters,
    second_factor_on,
    standard,
    with_gaps,
)

AXES = {"chain_axis": 0, "draw_axis": 1}

pytestmark = pytest.mark.usefixtures("few_extras")


def invariants_of(tree, name="loadings_raw"):
    return invariants(tree.posterior[name], tree.posterior["uniquenesses"])


@pytest.mark.parametrize(
    "n_pinned, whiten, share, priors",
    [(3, True, 0, fa.Priors()), (1, False, 0.1, fa.Priors(0.5, 3, 1)), (0, True, 0, fa.Priors())],
)
def test_the_charts_density_is_the_posterior_times_the_volume(n_pinned, whiten, share, priors):
    """The volume is measured, not derived: that of the chart together with the rotations."""
    fit = fa.fit(with_gaps(HS[:70], share), 3, priors=priors, n_starts=1)
    problem = exploratory_problem(fit.problem.data, 3, priors=priors)
    posterior = exploratory_density(
        problem, choose_coordinates(problem, fit.points.take(0), n_pinned, whiten)
    )
    gaps = []
    for z in np.random.default_rng(0).normal(size=(4, posterior.size)):
        point = problem.point_at(posterior.thetas(z))
        tangents = list(numeric_jacobian(posterior.thetas, z))
        for a, b in zip(*np.triu_indices(n_pinned, 1, 3)):
            turn = np.zeros((3, 3))
            turn[a, b], turn[b, a] = 1, -1
            tangents.append(np.pad((point.loadings @ turn).ravel(), (0, 18)))
        volume = np.log(np.linalg.svd(tangents, compute_uv=False)).sum()
        value, gradient = posterior.compiled.log_density(z)
        gaps.append(value - problem.log_density(point.ravel())[0] - volume)
        numeric = numeric_jacobian(lambda v: posterior.evaluate(v).value, z)
        assert_allclose(gradient, numeric, atol=1e-5)
        back = problem.point_at(posterior.thetas(posterior.locate(point.ravel())))
        assert_allclose(back.variances(), point.variances())
    assert np.ptp(gaps) < 1e-6


def test_a_patterns_density_is_the_posterior_times_the_volume():
    fit = fa.fit(HS[:70], BIFACTOR, priors=fa.Priors(1.0), n_starts=1)
    posterior, gaps = constrained_density(fit.problem, fit.theta), []
    for z in np.random.default_rng(0).normal(size=(4, posterior.size)):
        volume = np.linalg.slogdet(numeric_jacobian(posterior.thetas, z))[1]
        value, gradient = posterior.compiled.log_density(z)
        gaps.append(value - fit.problem.log_density(posterior.thetas(z))[0] - volume)
        numeric = numeric_jacobian(lambda v: posterior.evaluate(v).value, z)
        assert_allclose(gradient, numeric, atol=1e-5)
    assert np.ptp(gaps) < 1e-6


def test_agreement_with_the_plain_model_and_disagreement_without_the_jacobian(monkeypatch):
    rows = HS.iloc[:60, :7]
    compiled = nutpie.compile_pymc_model(fa.build_model(rows, 3))
    options = {"chains": 4, "seed": 1, "target_accept": 0.9, "progress_bar": False}
    plain = invariants_of(nutpie.sample(compiled, draws=2500, tune=500, **options), "loadings")

    def largest_z():
        ours = invariants_of(fa.sample(rows, 3, draws=2500, **QUIET))
        error = np.hypot(az.mcse(ours, **AXES), az.mcse(plain, **AXES))
        return np.abs((ours.mean(axis=(0, 1)) - plain.mean(axis=(0, 1))) / error).max()

    assert largest_z() < 4
    monkeypatch.setattr(
        density, "choose_coordinates", lambda *a: choose_coordinates(*a)._replace(n_pinned=0)
    )
    assert largest_z() > 6


def test_one_variable_against_quadrature():
    rows = standard([[0.6]]).simulate(200) * 3
    group = fa.sample(rows, 1, priors=fa.Priors(loading_scale=1), **QUIET).posterior
    lam, psi = (group[name].to_numpy().ravel() for name in ("loadings_raw", "uniquenesses"))
    assert 0.45 < np.mean(lam > 0) < 0.55
    x, y = np.meshgrid(np.linspace(-1.5, 1.5, 1200), np.linspace(1e-4, 1.8, 1200))
    v = x**2 + y
    log = -199 / 2 * np.log(v) - 100 / v - np.log(100 + v / 200) / 2 + np.log(y) - 2 * y - x**2 / 2
    weights = np.exp(log - log.max())
    assert_allclose(np.mean(lam**2 + psi) / rows.var(), np.average(v, weights=weights), 0.01)
    assert np.std(lam**2 + psi) < 0.12 * rows.var() < np.std(psi)
    cdf = weights.sum(axis=1).cumsum()
    assert (
        stats.kstest(psi / rows.var(), lambda q: np.interp(q, y[:, 0], cdf / cdf[-1])).statistic
        < 0.05
    )


HARD = {
    "ridge": (second_factor_on(2).simulate(800), 2),
    "two surplus factors": (HS, 5),
    "heywood": (np.random.default_rng(0).multivariate_normal(np.zeros(3), BOUNDARY, 300), 1),
    "one variable": (HS[["x1"]], 1),
    "two variables": (HS[["x4", "x5"]], 1),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_posteriors_mix_by_default(case):
    tree = fa.sample(*HARD[case], **QUIET)
    assert tree.posterior["uniquenesses"].shape[:2] == (4, 1000)
    assert not tree.sample_stats["diverging"].any()
    assert az.ess(invariants_of(tree), **AXES).min() >= 400


def test_calibration_with_more_variables_than_rows():
    rng = np.random.default_rng(0)
    truth = fa.Parameters(rng.normal(0, 0.4, (300, 2)), rng.uniform(0.4, 1, 300))
    tree = fa.sample(truth.simulate(100), 2, draws=300, tune=200, chains=2, **QUIET)
    lower, upper = (
        tree.posterior["communalities"].quantile([0.05, 0.95], ("chain", "draw")).to_numpy()
    )
    common = np.sum(truth.loadings**2, axis=1)
    assert np.mean((lower < common) & (common < upper)) >= 0.8


def test_one_compilation_serves_every_size(hs_posterior):
    known = compiler.c_function.cache_info().misses
    fa.sample(with_gaps(random_parameters(6, 1, 0).simulate(90), 0.1), 1, draws=300, **QUIET)
    assert compiler.c_function.cache_info().misses == known
