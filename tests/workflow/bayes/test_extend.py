"""The log prior of ordinal posteriors, and the log-likelihood where a uniqueness is zero."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fa_pymc as fa
from tests.helpers import HS, QUIET
from tests.workflow.ordinal.cases import TWO, latent_responses, two_factors

SHORT = {"draws": 60, "tune": 60, "chains": 2, **QUIET}
OWN_FACTOR = np.repeat(np.eye(2, dtype=bool), 3, axis=0)
pytestmark = pytest.mark.filterwarnings("ignore::fa_pymc.ConvergenceWarning")


def mixed_rows():
    """Items with two and three categories, and a continuous q6."""
    responses = latent_responses(150, 0.75 * OWN_FACTOR, 0, correlation=0.4)
    return two_factors(150, 0).assign(q2=responses["q2"] > 0.3, q6=50 + 10 * responses["q6"])


def dense_log_prior(values, scales, of_uniquenesses):
    """The density of five items' λ/√ψ and the last variable's λ, for given `scales` (p, k)."""
    log_psi, step = np.linspace(-25, 12, 400, retstep=True)
    psi, total = np.exp(log_psi)[:, None], 0.0
    for row, own in zip(values[:5], scales):
        given = stats.norm.logpdf(row[own > 0], 0, own[own > 0] / np.sqrt(psi)).sum(axis=1)
        total += special.logsumexp(given + of_uniquenesses.logpdf(psi[:, 0]) + log_psi, b=step)
    return total + stats.norm.logpdf(values[5][scales[5] > 0], 0, scales[5][scales[5] > 0]).sum()


@pytest.mark.parametrize("case", ["exploratory", "cross-loadings", "own prior"])
def test_an_ordinal_log_prior_matches_a_dense_formula(case):
    model, priors, of_uniquenesses = TWO, fa.Priors(), stats.gamma(2, scale=1 / 2)
    listed, cross = OWN_FACTOR, 0
    if case == "exploratory":
        model, listed = 2, np.ones((6, 2))
    elif case == "cross-loadings":
        priors, cross = fa.Priors(cross_loading_scale=0.1), 0.1 * ~OWN_FACTOR
    else:
        priors = fa.Priors(loading_scale=0.8, uniquenesses=pm.InverseGamma.dist(3, 2))
        of_uniquenesses = stats.invgamma(3, scale=2)
    tree = fa.sample(mixed_rows(), model, priors=priors, **SHORT)
    at, terms = (tree[group].isel(chain=1, draw=7) for group in ("posterior", "log_prior"))
    spreads, scale = np.sqrt(at["uniquenesses"].to_numpy()), tree.constant_data["scale"][5].item()
    values = at["loadings"].to_numpy() / np.append(spreads[:5], scale)[:, None]

    if case == "own prior":
        expected = dense_log_prior(values, 0.8 * listed, of_uniquenesses)
    else:
        logs, step = np.linspace(-6, 8, 60, retstep=True)  # of the shared variance
        given = [
            dense_log_prior(values, np.exp(log / 2) * listed + cross, of_uniquenesses)
            for log in logs
        ]
        weights = stats.invgamma(2, scale=0.5).logpdf(np.exp(logs)) + logs
        expected = special.logsumexp(given + weights, b=step)
    assert_allclose(terms["loadings"], expected, atol=1e-5)

    cuts = at["thresholds"].to_numpy() / spreads[:5, None]
    assert_allclose(terms["thresholds"], np.nansum(stats.norm(0, 5).logpdf(cuts)) + 4 * np.log(2))
    of_last = of_uniquenesses.logpdf((spreads[5] / scale) ** 2)
    assert_allclose(terms["uniquenesses"], of_last, atol=1e-6)


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
def test_power_scaling_flags_a_tight_prior_on_ordinal_loadings():
    def sensitivity(scale):
        options = SHORT | {"draws": 300, "priors": fa.Priors(loading_scale=scale)}
        tree = fa.sample(two_factors(300, 0), TWO, **options)
        return float(az.psense(tree, var_names=["communalities"])["communalities"].mean())

    assert sensitivity(0.1) > 2 * sensitivity(2.0)


def test_the_log_likelihood_is_accurate_where_a_uniqueness_is_zero():
    rows = HS[["x1", "x2", "x3", "x4"]]
    tree = fa.sample(rows, "f =~ x1 + x2 + x3\ng =~ x4\nx4 ~~ 0*x4", **SHORT)
    mean = tree.posterior["mean"][0, 5].to_numpy()
    dense = stats.multivariate_normal(mean, fa.covariance_draws(tree)[0, 5]).logpdf(rows)
    assert_allclose(tree.log_likelihood["y"][0, 5], dense, atol=1e-7)
