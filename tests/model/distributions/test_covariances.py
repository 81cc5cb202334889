"""`factor_covariance=` and `residual_covariance=`, against SciPy's dense densities."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.pytensorf import rewrite_pregrad
from scipy import stats

import fa_pymc as fa
from tests.helpers import random_parameters, with_gaps

FAST = {"mode": "FAST_COMPILE"}
POINT = random_parameters(4, 2, 0)
LOADINGS, PSI, ROWS = POINT.loadings, POINT.uniquenesses, POINT.simulate(12)
PHI = np.array([[2.0, -0.6], [-0.6, 0.5]])
PAIRS = np.array([[0, 0.5, 0, 0], [0.5, 0, 0, -0.4], [0, 0, 0, 0], [0, -0.4, 0, 0]])
THETA = PAIRS * np.sqrt(np.outer(PSI, PSI))
MEANS = np.arange(48.0).reshape(12, 4) / 20


def block(nu, mean, loadings, psi, phi, theta, **options):
    options |= {"factor_covariance": phi, "residual_covariance": theta}
    if nu is None:
        return fa.FactorNormal.dist(mean, loadings, psi, **options)
    return fa.FactorStudentT.dist(nu, mean, loadings, psi, **options)


def dense(rows, nu, mean, loadings, psi, phi, theta):
    sigma = loadings @ phi @ loadings.T + np.diag(psi) + theta
    densities = []
    for residual in rows - mean:
        seen = ~np.isnan(residual)
        own = sigma[np.ix_(seen, seen)]
        law = stats.multivariate_t(shape=own, df=nu) if nu else stats.multivariate_normal(cov=own)
        densities.append(law.logpdf(residual[seen]))
    return np.array(densities)


def value_and_gradients(rows, nu, mean):
    """Of Λ, ψ, Φ and Θ, differentiated as PyMC's samplers do."""
    inputs = [pt.tensor(shape=x.shape) for x in (LOADINGS, PSI, PHI, THETA)]
    total = rewrite_pregrad(pm.logp(block(nu, mean, *inputs), rows).sum())
    return pm.compile(inputs, [total, *pt.grad(total, inputs)], **FAST)


@pytest.mark.parametrize(
    ("nu", "share", "mean"),
    [(None, 0, POINT.mean), (None, 0.2, POINT.mean), (4, 0.2, MEANS)],
    ids=["complete", "gaps", "student with row means"],
)
def test_density_and_gradient(nu, share, mean):
    rows, rng = with_gaps(ROWS, share), np.random.default_rng(0)
    function, at = value_and_gradients(rows, nu, mean), [LOADINGS, PSI, PHI, THETA]
    value, *gradients = function(*at)
    assert_allclose(value, dense(rows, nu, mean, *at).sum(), rtol=1e-10)
    moves = [rng.normal(size=x.shape) for x in at]
    moves[2], moves[3] = moves[2] + moves[2].T, (moves[3] + moves[3].T) * (1 - np.eye(4))
    for i, move in enumerate(moves):
        ahead, behind = (
            dense(rows, nu, mean, *at[:i], at[i] + step * move, *at[i + 1 :]).sum()
            for step in (1e-6, -1e-6)
        )
        assert_allclose(np.sum(gradients[i] * move), (ahead - behind) / 2e-6, rtol=1e-6)

    for singular in (np.ones((2, 2)), np.diag([0.0, 1.0])):
        value, *gradients = function(LOADINGS, PSI, singular, THETA)
        assert_allclose(value, dense(rows, nu, mean, LOADINGS, PSI, singular, THETA).sum())
        assert all(np.isfinite(gradient).all() for gradient in gradients)

    improper_phi = [np.array([[1, 1.01], [1.01, 1]]), -PHI, np.tril(PHI), np.nan * PHI]
    improper_theta = [2 * THETA, np.tril(THETA), THETA + 0.1 * np.eye(4)]
    for phi in improper_phi:
        assert function(LOADINGS, PSI, phi, THETA)[0] == -np.inf
    for theta in improper_theta:
        assert function(LOADINGS, PSI, PHI, theta)[0] == -np.inf
    assert function(LOADINGS, np.ones(4), PHI, 1 - np.eye(4))[0] == -np.inf
    with np.errstate(invalid="ignore"):
        assert function(LOADINGS, -PSI, PHI, THETA)[0] == -np.inf


@pytest.mark.parametrize("batched", ["factor_covariance", "residual_covariance"])
def test_each_row_can_have_its_own_matrix_and_only_an_improper_one_is_impossible(batched):
    sizes = np.r_[np.linspace(0.1, 1.2, 11), -3][:, None, None]
    phi = PHI * sizes if batched == "factor_covariance" else PHI
    theta = THETA * sizes if batched == "residual_covariance" else THETA
    rows = with_gaps(ROWS, 0.2)
    logp = pm.logp(block(None, MEANS, LOADINGS, PSI, phi, theta), rows).eval(**FAST)
    phis, thetas = np.broadcast_to(phi, (12, 2, 2)), np.broadcast_to(theta, (12, 4, 4))
    expected = [
        dense(rows[[i]], None, MEANS[i], LOADINGS, PSI, phis[i], thetas[i]) for i in range(11)
    ]
    assert_allclose(logp, np.r_[*expected, -np.inf])


@pytest.mark.parametrize(("nu", "inflation"), [(None, 1), (10, 10 / 8)])
def test_draws(nu, inflation):
    variable = block(nu, 1, LOADINGS, PSI, PHI, THETA, size=100_000)
    sigma = inflation * (LOADINGS @ PHI @ LOADINGS.T + np.diag(PSI) + THETA)
    sd = np.sqrt(sigma.diagonal())
    draws = pm.draw(variable, random_seed=0, **FAST)
    assert_allclose(np.cov((draws / sd).T), sigma / np.outer(sd, sd), atol=0.02)


def test_mistakes_are_named_when_the_model_is_built():
    with pm.Model(coords={"test": list("abcd"), "factor": ["f", "g"]}):
        loadings, root = pm.Normal("L", dims=("test", "factor")), pm.LKJCorr("root", n=2, eta=2)
        one = pt.zeros((4, 4))[0, 1].set(pm.Flat("c"))
        for phi, theta, message in [
            (np.eye(3), None, "factor_covariance must be a 2 × 2 matrix"),
            (np.eye(1), None, "factor_covariance must be a 2 × 2 matrix"),
            (np.ones(2), None, r"got the shape \(2,\)"),
            (root, None, "factor_covariance must be symmetric. For a Cholesky factor"),
            (None, np.zeros((4, 3)), "residual_covariance must be a 4 × 4 matrix"),
            (None, one, "residual_covariance must be symmetric"),
            (None, THETA + np.diag(PSI), "zero diagonal"),
            (None, one + one.T + pt.eye(4), "zero diagonal"),
        ]:
            with pytest.raises(ValueError, match=message):
                block(None, 0, loadings, 1, phi, theta)
        block(None, 0, loadings, 1, root @ root.T, one + one.T)
