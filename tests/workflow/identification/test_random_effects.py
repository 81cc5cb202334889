"""The advice on a direction that runs through random effects."""

import numpy as np
import pymc as pm
import pytest

import fa_pymc as fa


@pytest.mark.parametrize("is_random", [True, False])
def test_only_effects_with_a_free_spread_are_called_random(is_random):
    y = np.random.default_rng(0).normal(size=(30, 3))
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd") if is_random else 1, shape=(3, 1))
        mean = pm.Normal("mu", shape=3) + u[np.arange(30) % 3]
        loadings, psi = pm.Normal("l", shape=(3, 1)), pm.Gamma("psi", 2, 2, shape=3)
        fa.FactorNormal("y", mean, loadings, psi, observed=y)
    text = " ".join(fa.identify(model).explanation)
    assert ("random effects" in text) == is_random
    assert ("Fix one" in text) != is_random
