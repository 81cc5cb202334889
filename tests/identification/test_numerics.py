"""The numerical parts of `identify` and `profile`, each against a dense calculation."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime, minimize
from scipy.stats import multivariate_normal

import fa_pymc as fa
from fa_pymc.identification.directions import ProfiledOut
from fa_pymc.identification.equivalents import flat_directions, follow_ridge
from fa_pymc.identification.profile import likelihood_surface
from fa_pymc.identification.proofs import row_deletion_holds
from fa_pymc.identification.support import _test_of_independence
from tests.helpers import HS, THREE, standard, with_gaps


def test_the_jacobian_of_the_moments_against_differences():
    model = fa.FactorModel(THREE + "x7 ~~ x8", group="site", equal=["loadings", "intercepts"])
    point = fa.identify(model).point
    differences = approx_fprime(point.theta, point.moments)
    assert_allclose(point.jacobian(point.theta[None])[0], differences, atol=1e-6)


def test_a_ridge_keeps_the_moments():
    point = fa.identify("f =~ a + b").point
    (direction,) = flat_directions(point).T
    end = follow_ridge(point, direction, 0.02, 5)[5]
    assert point.distance(end) > 0.03
    assert_allclose(point.moments(end), point.moments(point.theta), atol=1e-7)


def test_profiling_out_inverts_a_block_of_the_inverse():
    root = np.random.default_rng(0).standard_normal((9, 6))
    found = ProfiledOut.of(root.T @ root, np.arange(2), np.arange(2, 6))
    assert_allclose(np.linalg.inv(found.information), np.linalg.inv(root.T @ root)[:2, :2])


def test_row_deletion_needs_three_indicators_for_each_factor():
    loadings = np.kron(np.eye(2), [[0.5], [0.6], [0.7]])
    assert row_deletion_holds(loadings) and not row_deletion_holds(loadings[1:])


def test_independence_is_tested_on_each_pairs_own_observations():
    rows = pd.DataFrame(with_gaps(HS, 0.3)).iloc[:, :4].dropna(how="all")
    pairs, seen = np.triu_indices(4, 1), 1 * rows.notna().to_numpy()
    expected = -((seen.T @ seen)[pairs] - 2.5) @ np.log(1 - rows.corr().to_numpy()[pairs] ** 2)
    (stack,) = fa.fit(rows, 1).problem.stacks
    assert_allclose(_test_of_independence(stack, np.arange(4)), (expected, 6))


def test_the_surface_against_a_dense_optimiser():
    rows = standard([[0.8], [0.7], [0.6], [0.7]]).simulate(200, 0)
    fit, grid = fa.fit(rows, 1), np.array([-0.1, 0.1])
    surface = likelihood_surface(fit.problem, fit.theta, 0, 0, 0.35 + grid, 1 + grid)
    psi, communality, height = np.array(surface)[:, 1, 0]
    scores = (rows - fit.problem.data.center) / fit.problem.data.scale

    def loss(free):
        loadings = np.append(np.sqrt(communality), free[:3])
        covariance = np.outer(loadings, loadings) + np.diag(np.append(psi, np.exp(free[3:])))
        return -multivariate_normal.logpdf(scores, cov=covariance).sum()

    assert_allclose(height, -minimize(loss, np.full(6, 0.3)).fun, atol=0.01)
