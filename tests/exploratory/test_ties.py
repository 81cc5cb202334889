import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import HS, second_factor_on, standard

TWO_SOLUTIONS = [
    [-0.5, 0.7, -0.2],
    [0.3, -0.4, 0.6],
    [0.7, -0.2, 0.2],
    [-0.3, 0.6, -0.4],
    [-0.1, -0.2, 0.8],
    [-0.5, 0.2, 0.6],
]


def best_optima(covariance, k, seed=0):
    found = fa.fit(fa.Moments.from_covariance(covariance, 1000), k, random_seed=seed).search
    return [o.point for o in found.optima if o.objective < found.optima[0].objective + 1e-7]


@pytest.mark.parametrize("seed", range(3))
def test_two_exact_solutions_are_both_listed(seed):
    points = best_optima(standard(TWO_SOLUTIONS).covariance, 3, seed)
    assert_allclose(sorted(point.uniquenesses[2] for point in points), [0.43, 0.5517], atol=1e-4)


def test_mirror_images_are_both_listed():
    first, second = best_optima(0.4 ** np.abs(np.subtract.outer(range(4), range(4))), 1)
    assert_allclose(first.uniquenesses, second.uniquenesses[::-1], atol=1e-5)
    assert np.abs(first.uniquenesses - second.uniquenesses).max() > 0.05


@pytest.mark.parametrize(
    "covariance, k",
    [
        (second_factor_on(2).covariance, 2),
        (second_factor_on(4).covariance, 3),
        (HS.iloc[:, :4].cov(), 2),
        (HS.cov(), 3),
    ],
)
def test_a_ridge_or_a_single_optimum_is_listed_once(covariance, k):
    assert len(best_optima(covariance, k)) == 1
