"""Graphs that NumPy runs on a batch, against PyTensor's own values and numerical gradients."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from fa_pymc.model.moments.vectorize import batched, batched_pullback


def square(x):
    return x[:4].reshape((2, 2)) @ x[:4].reshape((2, 2)).T + pt.diag(pt.exp(x[4:]))


EXPRESSIONS = {
    "set": lambda x: x[[1, 3]].set(1) * pt.zeros(6)[2:4].set(x[0]).sum(),
    "repeated": lambda x: pt.ones(3)[[0, 0, 2, 1, 0, 2]].inc(x**2) * x[[5, 5, 1]],
    "joined": lambda x: pt.concatenate([[2], pt.stack([x[0], 1, x[2] * x[1]]), x[::-2]]),
    "padded": lambda x: pt.pad(x.reshape((2, 3)).T, [[1, 0], [0, 1]])[1:, :2].sum(axis=0),
    "elementwise": lambda x: pt.switch(x > 0, pt.sigmoid(x), pt.softplus(x)) + pt.tanh(x) / 3,
    "cholesky": lambda x: (
        pt.linalg.cholesky(square(x)) + pt.linalg.cholesky(square(x), lower=False)
    ),
    "solved": lambda x: pt.linalg.solve(square(x), x[:2]) + pt.linalg.inv(square(x))[0],
    "triangular": lambda x: pt.linalg.solve_triangular(pt.tril(square(x)), square(x), lower=True),
    "stacked": lambda x: pt.linalg.cholesky(pt.stack([square(x), square(2 * x)])) @ square(x),
    "diagonals": lambda x: pt.vectorize(pt.diag, "(n)->(n,n)")(x.reshape((2, 3)) ** 2),
    "reduced": lambda x: x * x.reshape((2, 3)).max(axis=0).sum() * (x > -1).all(),
    "without a rule": lambda x: pt.cumsum(x) * pt.special.softmax(x, axis=0) * x[pt.argmax(x)],
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_and_gradients(name):
    x, values = pt.tensor("x", shape=(6,)), np.random.default_rng(0).standard_normal((3, 6))
    output = EXPRESSIONS[name](x).ravel()
    function = batched(x, [output])
    with pytensor.config.change_flags(cxx=""):
        plain = pytensor.function([x], output, mode="FAST_COMPILE")
        expected = np.array([plain(one) for one in values])
    np.testing.assert_allclose(function(values)[0], expected, atol=1e-12)
    slopes = [function(values + h)[0] - function(values - h)[0] for h in 1e-6 * np.eye(6)]
    gradients = batched_pullback(x, output)(values, np.eye(expected.shape[1]))
    np.testing.assert_allclose(gradients, np.stack(slopes, axis=-1) / 2e-6, atol=1e-6)
