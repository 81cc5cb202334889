"""PyTensor's other settings: single precision, and the rewrites for JAX."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.mode import JAX, Mode
from pytensor.tensor.basic import Nonzero

import fa_pymc as fa
from tests.helpers import HS, dense_rows, with_gaps

ROWS, FAST = HS.iloc[:60, 3:7], {"mode": "FAST_COMPILE"}


def own_mode():
    with pm.Model():
        loadings, psi = fa.Loadings("L", ROWS, 1), pm.Gamma("psi", 2, 2, shape=4)
        fa.FactorNormal("y", pm.Normal("mu", 4, 3, shape=4), loadings, psi, observed=ROWS)
        return fa.find_map(n_starts=1, compile_kwargs=FAST)["psi"]


def with_own_prior():
    priors = fa.Priors(uniquenesses=pm.InverseGamma.dist(2, 0.5))
    return fa.fit(ROWS, 1, priors=priors).uniquenesses


@pytest.mark.parametrize("uniquenesses", [own_mode, with_own_prior])
def test_single_precision_gives_the_same_optimum(uniquenesses):
    with pytensor.config.change_flags(floatX="float32"):
        single = uniquenesses()
    assert_allclose(single, uniquenesses(), rtol=1e-4)


def test_the_pymc_engine_keeps_double_precision_and_restores_the_setting():
    with pytensor.config.change_flags(floatX="float32"):
        fit = fa.fit(ROWS, 1, engine="pymc", n_starts=1)
        assert pytensor.config.floatX == "float32"
    assert_allclose(fit.uniquenesses, fa.fit(ROWS, 1).uniquenesses, rtol=1e-6)


def test_the_graph_for_jax_has_no_shape_that_depends_on_the_values():
    loadings, gaps = np.linspace(0.5, 1, 4)[:, None], with_gaps(ROWS, 0.1)
    with pm.Model() as model:
        fa.FactorNormal("y", 3, loadings, 0.5, observed=pm.Data("rows", ROWS))
        pm.set_data({"rows": gaps})
    function = pytensor.function([], model.logp(sum=False), mode=Mode("py", JAX.provided_optimizer))
    assert not any(isinstance(node.op, Nonzero) for node in function.maker.fgraph.apply_nodes)
    expected = dense_rows(gaps, np.full(4, 3), loadings @ loadings.T + 0.5 * np.eye(4))
    assert_allclose(function()[0], expected)
