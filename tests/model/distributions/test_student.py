import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from pymc.logprob.utils import ParameterValueError
from scipy import stats

import fa_pymc as fa
from tests.helpers import numeric_jacobian, random_parameters, with_gaps

FAST = {"mode": "FAST_COMPILE"}
POINT = random_parameters(4, 2, 0)
ARGUMENTS = POINT.mean, POINT.loadings, POINT.uniquenesses


def dense_student(rows, nus, point):
    return np.array(
        [
            stats.multivariate_t(point.mean[seen], point.covariance[np.ix_(seen, seen)], nu).logpdf(
                row[seen]
            )
            for row, nu, seen in zip(rows, np.broadcast_to(nus, len(rows)), ~np.isnan(rows))
        ]
    )


@pytest.mark.parametrize(
    "p, share, nu", [(4, 0, 4.4), (4, 0.3, np.linspace(0.5, 30, 12)), (25, 0.02, 3)]
)
def test_logp_against_scipy(p, share, nu):
    point = random_parameters(p, 2, 0)
    rows = with_gaps(point.simulate(12), share)
    variable = fa.FactorStudentT.dist(nu, point.mean, point.loadings, point.uniquenesses)
    assert_allclose(pm.logp(variable, rows).eval(**FAST), dense_student(rows, nu, point))


def test_in_a_model_with_missing_cells_and_an_empty_row():
    rows = with_gaps(POINT.simulate(12), 0.3)
    with pm.Model() as model:
        nu = pm.Flat("nu")
        fa.FactorStudentT("y", nu, *ARGUMENTS, observed=np.vstack([rows, np.full(4, np.nan)]))
    assert model.free_RVs == [nu]
    assert_allclose(model.compile_logp(**FAST)({"nu": 5}), dense_student(rows, 5, POINT).sum())
    slope = numeric_jacobian(lambda x: dense_student(rows, x, POINT).sum(), [5.0])
    assert_allclose(model.compile_dlogp(**FAST)({"nu": 5}), slope, 1e-6)


def test_draws_have_the_distances_of_a_multivariate_t():
    draws = pm.draw(fa.FactorStudentT.dist(5, *ARGUMENTS, size=20_000), random_seed=1, **FAST)
    residuals = draws - POINT.mean
    distances = np.vecdot(residuals @ np.linalg.inv(POINT.covariance), residuals)
    assert stats.kstest(distances / 4, stats.f(4, 5).cdf).pvalue > 0.01
    assert pm.draw(fa.FactorStudentT.dist(5, *ARGUMENTS), **FAST).shape == (4,)


def test_bad_parameters():
    with pytest.raises(ParameterValueError):
        pm.logp(fa.FactorStudentT.dist(-1.5, *ARGUMENTS), POINT.mean).eval(**FAST)
    with pm.Model(), pytest.raises(ValueError, match="observed has 3 columns"):
        fa.FactorStudentT("y", 4, *ARGUMENTS, observed=np.ones((5, 3)))
