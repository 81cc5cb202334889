"""The PyMC engine's way of running a graph, against PyTensor's own."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from fa_pymc.graph import uncompiled


@pytest.fixture(autouse=True, params=[0, 300], ids=["simplified", "as written"])
def calls_before_simplifying(monkeypatch, request):
    monkeypatch.setattr(uncompiled, "CALLS_BEFORE_SIMPLIFYING", request.param)


def test_it_gives_pytensors_values_and_types():
    x, n = pt.dvector(), pt.bvector()
    total = pt.sum(pt.add(x, n, pt.gammaln(x)) * pt.mul(x, x[:, None], 3) * pt.log(n))
    outputs = [total, pt.grad(total, x), x > 1, pt.log(n)]
    at = np.array([0.5, 2.0]), np.array([3, 7], dtype="int8")
    expected = pytensor.function([x, n], outputs, mode="FAST_COMPILE")(*at)
    for ours, theirs in zip(uncompiled.numpy_function([x, n], outputs)(*at), expected):
        assert_allclose(ours, theirs, rtol=1e-14, strict=True)


def test_shared_values_are_read_anew_and_results_are_the_callers_own():
    x, weights = pt.dvector(), pytensor.shared(np.ones(2))
    function = uncompiled.numpy_function([x], [x @ (2 * weights), pt.ones(2)])
    function([1, 2])[1][:] = 0
    weights.set_value(np.array([3.0, 5]))
    total, ones = function([1, 2])
    assert (total, ones.tolist()) == (26, [1, 1])


def test_loops_branches_and_pymcs_checks_of_parameters():
    x = pt.dvector()
    sums = pytensor.scan(lambda a, total: total + a, [x], [pt.zeros(())], return_updates=False)
    outputs = [sums, pytensor.ifelse(x[0] > 0, x, -x), pm.logp(pm.Normal.dist(0, x[0]), 0)]
    function = uncompiled.numpy_function([x], outputs)
    assert_allclose(np.hstack(function([1, 2])), [1, 3, 1, 2, -np.log(2 * np.pi) / 2])
    assert_allclose(np.hstack(function([-1, 2])), [-1, 1, 1, -2, -np.inf])


def test_a_branch_that_is_not_taken_leaves_the_gradient_finite():
    x = pt.dvector()
    gradient = pt.grad(pt.switch(x > 0, pt.log(x), 2 * x).sum(), x)
    assert_allclose(uncompiled.numpy_function([x], [gradient])(np.array([0.0, 4]))[0], [2, 0.25])
