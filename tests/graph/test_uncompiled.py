"""The PyMC engine's way of running a graph, against PyTensor's own."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from fa_pymc.graph import uncompiled


@pytest.mark.parametrize("calls_before_simplifying", [0, 1])
def test_it_gives_pytensors_values_and_types(monkeypatch, calls_before_simplifying):
    monkeypatch.setattr(uncompiled, "CALLS_BEFORE_SIMPLIFYING", calls_before_simplifying)
    x, n = pt.dvector(), pt.bvector()
    total = pt.sum(pt.add(x, n, pt.gammaln(x)) * pt.mul(x, x[:, None], 3) * pt.log(n))
    outputs = [total, pt.grad(total, x), x > 1, pt.log(n)]
    at = np.array([0.5, 2.0]), np.array([3, 7], dtype="int8")
    expected = pytensor.function([x, n], outputs, mode="FAST_COMPILE")(*at)
    for ours, theirs in zip(uncompiled.numpy_function([x, n], outputs)(*at), expected):
        assert_allclose(ours, theirs, rtol=1e-14, strict=True)


def test_a_branch_that_is_not_taken_leaves_the_gradient_finite():
    x = pt.dvector()
    gradient = pt.grad(pt.switch(x > 0, pt.log(x), 2 * x).sum(), x)
    assert_allclose(uncompiled.numpy_function([x], [gradient])(np.array([0.0, 4]))[0], [2, 0.25])
