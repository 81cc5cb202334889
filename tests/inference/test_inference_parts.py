"""The sandwich, the delta method and the tests of fit, against their textbook formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from fa_pymc.data.row_sources import Chunk
from fa_pymc.inference.indices import ChiSquareTest, Indices, scaled_difference
from fa_pymc.inference.row_scores import score_products
from fa_pymc.inference.sampling_error import FiniteDifferences, SamplingError
from fa_pymc.optimize.derivatives import derivatives_by_group

rng = np.random.default_rng(0)
A, B = (root @ root.T for root in rng.standard_normal((2, 4, 9)))
ONE_GROUP = np.zeros(4, dtype=int)
UNITS, NONE_HELD = np.array([1, 10, 0.1, 2]), np.empty((0, 4))


def covariance(error):
    return error.directions.T * error.spreads**2 @ error.directions


def test_the_inverse_and_the_sandwich():
    error, inverse = (
        SamplingError.from_information(A, UNITS, NONE_HELD, 50, True, ONE_GROUP),
        np.linalg.inv(A),
    )
    assert_allclose(covariance(error), inverse)
    assert_allclose(covariance(error.sandwich(B)), inverse @ B @ inverse, rtol=1e-6)
    assert_allclose(error.trace(B), np.trace(inverse @ B))


def test_a_held_parameter_is_conditioned_on():
    error = SamplingError.from_information(A, UNITS, np.eye(4)[3:], 50, True, ONE_GROUP)
    assert_allclose(covariance(error), np.pad(np.linalg.inv(A[:3, :3]), (0, 1)), atol=1e-12)


def test_the_delta_method_withholds_only_what_a_flat_direction_moves():
    error = SamplingError.from_information(
        np.pad(A[:3, :3], (0, 1)), UNITS, NONE_HELD, 50, True, ONE_GROUP
    )
    steps = FiniteDifferences.of(lambda theta: theta, np.array([2.0, 3, 1, 1]), error)
    errors = steps.errors(lambda values: values[:, :1] * values[:, 1::2])
    gradient = np.array([3.0, 2, 0])
    assert_allclose(errors, [np.sqrt(gradient @ np.linalg.solve(A[:3, :3], gradient)), np.nan])


def test_score_products_are_those_of_weighted_rows_with_missing_values():
    rows = fa.Parameters(np.full((4, 1), 0.7), np.full(4, 0.5)).simulate(40, random_seed=0)
    rows, weights = np.array(rows), np.linspace(0.5, 2, 40)
    rows[::3, 1] = np.nan
    fit = fa.fit(rows, 1)
    table, units = fit.problem.table, fit.problem.data

    def log_densities(theta):
        point = table.points(theta).take(0).rescaled(units.scale, units.center)
        sigma = point.loadings @ point.loadings.T + np.diag(point.uniquenesses)
        return np.array(
            [
                stats.multivariate_normal.logpdf(row[own], point.mean[own], sigma[np.ix_(own, own)])
                for row, own in zip(rows, ~np.isnan(rows))
            ]
        )

    steps = 1e-6 * np.eye(len(fit.theta))
    scores = [
        weights * (log_densities(fit.theta + h) - log_densities(fit.theta - h)) for h in steps
    ]
    ((moves, _),) = derivatives_by_group(table, fit.theta)
    expected = np.inner(scores, scores) / 2e-6**2
    assert_allclose(score_products(Chunk(rows, weights), units, moves), expected, atol=1e-4)


@pytest.mark.parametrize("percentile", [0.05, 0.95])
def test_rmsea_bounds_put_the_statistic_at_their_percentile(percentile):
    noncentrality = 300 * 24 * ChiSquareTest(85.0, 24, 300).rmsea_bound(percentile) ** 2
    assert_allclose(stats.ncx2.cdf(85.0, 24, noncentrality), percentile, rtol=1e-6)


def test_the_scaled_difference_of_satorra_and_bentler():
    narrow = Indices(df=10, n_parameters=5, chi_square=40.0, scaling_factor=1.4)
    wide = Indices(df=8, n_parameters=7, chi_square=22.0, scaling_factor=1.25)
    assert_allclose(scaled_difference(narrow, wide), 18 / ((14 - 10) / 2))
    assert np.isnan(scaled_difference(wide, narrow))
