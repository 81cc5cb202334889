"""Each row's terms, with many patterns of missing values, against the dense formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fa_pymc.gaussian.rows import row_terms
from fa_pymc.spec.point import Point


@pytest.mark.parametrize("k, least", [(0, 0.3), (3, 0.3), (3, 1e-6)])
def test_densities_and_factors_given_a_row(k, least):
    rng = np.random.default_rng(0)
    points = Point(rng.normal(size=(2, 8, k)), rng.uniform(0.3, 1, (2, 8)), rng.normal(size=(2, 8)))
    points.uniquenesses[1, 0] = least
    rows = np.where(rng.random((60, 8)) < 0.3, np.nan, rng.normal(size=(60, 8)))
    (terms,) = row_terms(rows, points)
    for s, i in np.ndindex(2, 60):
        seen = ~np.isnan(rows[i])
        loadings, uniquenesses, mean = (part[seen] for part in points.take(s))
        covariance, root = loadings @ loadings.T + np.diag(uniquenesses), terms.root[s, i]
        expected = stats.multivariate_normal.logpdf(rows[i, seen], mean, covariance)
        assert_allclose(terms.log_density[s, i], expected)
        gain = np.linalg.solve(covariance, loadings).T
        assert_allclose(root @ terms.location[s, i], gain @ (rows[i, seen] - mean), atol=1e-7)
        assert_allclose(root @ root.T, np.eye(k) - gain @ loadings, atol=1e-9)
