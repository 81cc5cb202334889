import numpy as np
import pytest

import fa_pymc as fa
from tests.helpers import HS, QUIET, THREE


def test_misfit_that_is_spread_over_many_pairs_is_found():
    """The model has a chi-square of 85 on 24 df, though no one pair stands out."""
    posterior = fa.sample(HS, THREE, **QUIET)
    checks = fa.predictive_checks(posterior)
    assert not checks.residuals_ok
    adopted = fa.predictive_checks(fa.adopt(posterior, HS))
    assert adopted.too_narrow_at_most == pytest.approx(checks.too_narrow_at_most, rel=0.01)

    fitting, covariance = HS.copy(), fa.fit(HS, THREE).covariance
    fitting[:] = np.random.default_rng(0).multivariate_normal(np.zeros(9), covariance, len(HS))
    assert fa.predictive_checks(fa.sample(fitting, THREE, **QUIET)).residuals_ok


@pytest.mark.parametrize("is_doublet", [False, True])
def test_heavy_tails_are_not_taken_for_a_missing_factor(is_doublet):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400, 1)) + rng.normal(size=(400, 10))
    rows[:, :2] += 1.5 * is_doublet * rng.normal(size=(400, 1))
    rows /= np.sqrt(rng.chisquare(4, size=(400, 1)))
    checks = fa.predictive_checks(fa.laplace(rows, 1, draws=200))
    assert not checks.kurtosis_ok
    assert checks.residuals_ok != is_doublet
