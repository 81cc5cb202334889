"""Missing cells, however and whenever they reach a density."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.exceptions import ImputationWarning

import fa_pymc as fa
from tests.helpers import dense_rows, numeric_jacobian, random_parameters, with_gaps

FAST = {"mode": "FAST_COMPILE"}
POINT = random_parameters(4, 2, 0)
ARGUMENTS = POINT.mean, POINT.loadings, POINT.uniquenesses
ROWS = POINT.simulate(12)
GAPPY = with_gaps(ROWS, 0.25)
MASKED = np.ma.array(np.nan_to_num(GAPPY, nan=-99), mask=np.isnan(GAPPY))
EXPECTED = dense_rows(GAPPY, POINT.mean, POINT.covariance)


def test_cells_that_go_missing_after_compiling():
    with pm.Model() as model:
        psi = pm.Flat("psi", shape=4)
        fa.FactorNormal("y", POINT.mean, POINT.loadings, psi, observed=pm.Data("rows", ROWS))
    at = {"psi": POINT.uniquenesses}
    logp, gradient = model.compile_logp(**FAST), model.compile_dlogp(**FAST)

    def dense(psi):
        return dense_rows(GAPPY, POINT.mean, POINT.loadings @ POINT.loadings.T + np.diag(psi)).sum()

    for rows in (GAPPY, MASKED, pd.DataFrame(GAPPY)):
        pm.set_data({"rows": rows}, model)
        assert_allclose(logp(at), EXPECTED.sum())
        assert_allclose(gradient(at), numeric_jacobian(dense, POINT.uniquenesses), 1e-6)
    copy = model.copy()
    pm.set_data({"rows": MASKED[:5]}, copy)
    assert_allclose(copy.compile_logp(**FAST)(at), EXPECTED[:5].sum())


def test_a_symbolic_value():
    variable = fa.FactorNormal.dist(*ARGUMENTS)
    table, row = pt.dmatrix(), pt.dvector()
    assert_allclose(pm.logp(variable, table).eval({table: GAPPY}, **FAST), EXPECTED)
    worst = np.isnan(GAPPY).sum(axis=1).argmax()
    assert_allclose(pm.logp(variable, row).eval({row: GAPPY[worst]}, **FAST), EXPECTED[worst])


def test_a_masked_array_as_observed():
    with pm.Model() as direct:
        fa.FactorNormal("y", *ARGUMENTS, observed=MASKED)
    with pm.Model() as unobserved:
        fa.FactorNormal("y", *ARGUMENTS, shape=(12, 4))
    for model in (direct, pm.observe(unobserved, {"y": MASKED})):
        assert_allclose(model.compile_logp(**FAST)({}), EXPECTED.sum())


def test_data_of_integers_refuses_a_mask():
    with pm.Model():
        fa.FactorNormal("y", *ARGUMENTS, observed=pm.Data("rows", ROWS.astype(int)))
        with pytest.raises(ValueError, match="Create it from floats"):
            pm.set_data({"rows": MASKED.astype(int)})


@pytest.mark.parametrize("batched", [False, True])
def test_a_mixture_integrates_missing_cells_out_or_says_how_to(batched):
    means = np.array([POINT.mean, POINT.mean + 1])

    def mixture(observed):
        if batched:
            components = fa.FactorNormal.dist(means, *ARGUMENTS[1:])
        else:
            components = [fa.FactorNormal.dist(mean, *ARGUMENTS[1:]) for mean in means]
        with pm.Model() as model:
            pm.Mixture("y", [0.3, 0.7], components, observed=observed)
        return model

    other = dense_rows(GAPPY, means[1], POINT.covariance)
    expected = np.logaddexp(np.log(0.3) + EXPECTED, np.log(0.7) + other).sum()
    assert_allclose(mixture(pt.constant(GAPPY)).compile_logp(**FAST)({}), expected)
    with pytest.warns(ImputationWarning), pytest.raises(ValueError, match="imputing the missing"):
        mixture(GAPPY).logp()
