"""Priors of the user's choice, against dense formulas and importance sampling from the prior."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, stats

import fa_pymc as fa

TESTS = fa.datasets.holzinger_swineford().iloc[:, :6]
TEXT = "verbal =~ x4 + x5 + x6\nvisual =~ x1 + x2 + x3"
SCALES = pd.DataFrame(np.kron(np.eye(2), np.ones((3, 1))) + 0.1, TESTS.columns, ["F1", "F2"])
QUIET = {"progressbar": False, "cores": 1}
DRAWS = ("chain", "draw")

pytestmark = pytest.mark.usefixtures("few_extras")


def dense_mode(scale, prior, lower, upper):
    """ΛΛᵀ and ψ at the best of a few climbs of the log posterior, written out in full."""
    correlations, n, rng = TESTS.corr().to_numpy(), len(TESTS), np.random.default_rng(0)

    def loss(x):
        loadings, psi = x[:12].reshape(6, 2), x[12:]
        sigma = loadings @ loadings.T + np.diag(psi)
        fit = np.linalg.slogdet(sigma)[1] + np.trace(np.linalg.solve(sigma, correlations))
        return fit / 2 + (np.sum((loadings / scale) ** 2) / 2 - prior.logpdf(psi).sum()) / n

    starts = [np.append(0.6 * SCALES + rng.normal(0, 0.1, (6, 2)), [0.5] * 6) for _ in range(2)]
    bounds, options = [(None, None)] * 12 + [(lower, upper)] * 6, {"ftol": 1e-15, "gtol": 1e-8}
    ends = [optimize.minimize(loss, x, bounds=bounds, options=options) for x in starts]
    best = min(ends, key=lambda end: end.fun).x
    return best[:12].reshape(6, 2), best[12:]


@pytest.mark.parametrize("engine", ["scipy", "pymc"])
def test_map_stops_at_both_ends_of_a_bounded_prior(engine):
    priors = fa.Priors(uniquenesses=pm.Uniform.dist(0.3, 0.7))
    fit = fa.fit(TESTS, 2, priors=priors, engine=engine)
    _, psi = dense_mode(1, stats.uniform(0.2, 0.6), 0.3, 0.7)
    assert (psi.min(), psi.max()) == (0.3, 0.7) and fit.converged and not fit.heywood
    assert (fit.uniquenesses / TESTS.var(ddof=0)).to_numpy() == pytest.approx(psi, abs=1e-4)


def test_a_scale_for_each_loading_orients_the_map_and_is_matched_by_name():
    shuffled = SCALES.iloc[[3, 0, 4, 5, 1, 2], ::-1]
    priors = fa.Priors(loading_scale=shuffled, uniquenesses=pm.InverseGamma.dist(3, 1))
    fit = fa.fit(TESTS, 2, priors=priors)
    loadings, _ = dense_mode(SCALES.to_numpy(), stats.invgamma(3), 0.01, 1)
    assert fit.loadings.div(TESTS.std(ddof=0), axis=0).to_numpy() == pytest.approx(
        loadings, abs=1e-4
    )
    assert "oriented by its priors" in fit.summary()
    with pytest.raises(ValueError, match="fixes its orientation"):
        fa.rotate(fit, "promax")
    with pytest.raises(ValueError, match="fixes the orientation"):
        fa.fit(TESTS, 2, priors=priors, rotation="promax")


def test_a_scale_for_each_variable_leaves_the_rotation_free():
    scales = pd.Series(np.arange(1, 7) / 10, TESTS.columns)
    fit = fa.rotate(fa.fit(TESTS, 2, priors=fa.Priors(loading_scale=scales[::-1])), "promax")
    _, psi = dense_mode(scales.to_numpy()[:, None], stats.gamma(2, scale=0.5), 0.01, 2)
    assert (fit.uniquenesses / TESTS.var(ddof=0)).to_numpy() == pytest.approx(psi, abs=1e-4)


@pytest.mark.parametrize("model", [2, TEXT])
def test_verify_passes_with_bounds_and_a_prior_for_each_variable(model):
    prior = pm.Uniform.dist(0.3, [0.5, 0.6, 0.7, 0.8, 0.9, 1])
    scale = SCALES.to_numpy() if model == TEXT else np.arange(1, 7) / 5
    found = fa.verify(TESTS, model, fa.Priors(loading_scale=scale, uniquenesses=prior))
    assert found.ok, found


@pytest.mark.parametrize("scale", [[[0.4], [0.7], [1]], [[1, 0.2], [0.6, 0.3], [0.2, 0.8]]])
def test_the_posterior_is_the_prior_weighted_by_the_likelihood(scale):
    rows, upper, rng = TESTS.iloc[:12, 3:], np.array([0.6, 0.9, 1.5]), np.random.default_rng(1)
    loadings, psi = rng.normal(0, scale, (300_000, 3, 2)), rng.uniform(0.2, upper, (300_000, 3))
    sigma = loadings @ loadings.mT + psi[..., None] * np.eye(3)
    # The mean's Normal(0, 10) integrates out, leaving n − 1 degrees of freedom and its own term.
    log_weights = (
        -5.5 * np.linalg.slogdet(sigma)[1] - np.linalg.slogdet(sigma + 1200 * np.eye(3))[1] / 2
    )
    log_weights -= 6 * np.einsum("sij,ij->s", np.linalg.inv(sigma), rows.corr())
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()

    priors = fa.Priors(loading_scale=scale, uniquenesses=pm.Uniform.dist(0.2, upper))
    tree = fa.sample(rows, 2, priors=priors, draws=1500, **QUIET)
    variances = rows.var(ddof=0).to_numpy()
    squares = (tree.posterior["loadings_raw"] ** 2).mean(DRAWS).to_numpy() / variances[:, None]
    assert squares == pytest.approx(np.tensordot(weights, loadings**2, 1), rel=0.12)
    sampled = tree.posterior["uniquenesses"].mean(DRAWS).to_numpy() / variances
    assert sampled == pytest.approx(weights @ psi, abs=0.02)
    assert not tree.sample_stats["diverging"].any()


def test_results_keep_their_priors_in_files(tmp_path):
    priors = fa.Priors(loading_scale=SCALES, uniquenesses=pm.LogNormal.dist(-np.arange(6) / 5, 1))
    fit, tree = (
        fa.fit(TESTS, 2, priors=priors),
        fa.sample(TESTS, 2, priors=priors, draws=300, **QUIET),
    )
    assert tree.posterior["loadings"].mean(DRAWS).to_numpy() == pytest.approx(
        fit.loadings, abs=0.05
    )
    fa.save(fit, tmp_path / "fit.nc")
    fa.save(tree, tmp_path / "tree.nc")
    loaded = fa.load(tmp_path / "fit.nc")
    assert loaded.priors == fit.priors and loaded.summary() == fit.summary()

    backward = fa.load(tmp_path / "tree.nc").isel(indicator=slice(None, None, -1))
    terms = fa.extend(backward, "log_prior").log_prior["uniquenesses"].sel(indicator=TESTS.columns)
    in_units = stats.lognorm(1, scale=np.exp(-np.arange(6) / 5) * TESTS.var(ddof=0))
    assert terms.to_numpy() == pytest.approx(in_units.logpdf(tree.posterior["uniquenesses"]))


@pytest.mark.parametrize("model", [2, TEXT])
def test_build_model_has_the_priors(model):
    scale = SCALES.set_axis(["visual", "verbal"], axis=1) * np.arange(1, 7)[:, None]
    priors = fa.Priors(loading_scale=scale, uniquenesses=pm.InverseGamma.dist(1.1, 0.05))
    built = fa.build_model(TESTS, model, priors)
    expected = scale.to_numpy() if model == 2 else 1.1 * np.array([4, 5, 6, 1, 2, 3])
    of_loadings = pm.logp(built["loadings_std"], np.ones(expected.shape)).eval(mode="FAST_COMPILE")
    assert of_loadings == pytest.approx(stats.norm(0, expected).logpdf(1))
    of_psi = pm.logp(built["uniquenesses_std"], np.full(6, 0.4)).eval(mode="FAST_COMPILE")
    assert of_psi == pytest.approx(stats.invgamma(1.1, scale=0.05).logpdf(0.4))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (lambda: {"loading_scale": SCALES - 0.1}, "positive"),
        (lambda: {"loading_scale": np.ones((6, 3))}, r"shape \(6,\) or \(6, 2\)"),
        (lambda: {"loading_scale": SCALES.drop("x2")}, "lacks x2"),
        (lambda: {"uniquenesses": pm.HalfNormal.dist([1, 2])}, "6 variables; got 2"),
        (lambda: {"uniquenesses": pm.HalfNormal.dist(1), "uniqueness_rate": 3}, "not both"),
    ],
)
def test_priors_that_do_not_suit_the_model_are_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fa.fit(TESTS, 2, priors=fa.Priors(**options()))
