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
