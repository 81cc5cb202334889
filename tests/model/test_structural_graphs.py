"""Regressions in PyMC: the engine, `verify` and `build_model`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from fa_pymc.data.standardized import Block
from fa_pymc.families.reference import RawData
from tests.helpers import HS

DATA = HS.assign(year=2000 + HS["x9"])
MIMIC = "f =~ x1 + x2 + x3\nf ~ year"
MEDIATION = "x4 ~ x1 + x7\nx1 ~ x7"
FEEDBACK = "x4 ~ x1 + x5\nx1 ~ x4 + x3"


@pytest.mark.parametrize("text", [MEDIATION, FEEDBACK])
def test_verify_passes_on_regressions(text):
    assert fa.verify(DATA, text).failures == []


@pytest.mark.parametrize("text", [MIMIC, FEEDBACK])
def test_the_built_model_has_the_dense_density(text):
    built = fa.build_model(DATA, text, priors=None)
    rng = np.random.default_rng(0)
    point = {name: x + rng.uniform(0, 0.2, x.shape) for name, x in built.initial_point().items()}
    wanted = [built[name] for name in ("mean", "loadings", "factor_correlation", "uniquenesses")]
    outputs = [*built.replace_rvs_by_values(wanted), built.observedlogp]
    evaluate = built.compile_fn(outputs, inputs=built.value_vars, mode="FAST_COMPILE")
    mean, loadings, correlation, uniquenesses, logp = evaluate(point)
    rows = DATA[list(built.coords["indicator"])]
    dense = stats.multivariate_normal(
        mean, loadings @ correlation @ loadings.T + np.diag(uniquenesses)
    )
    assert_allclose(logp, dense.logpdf(rows).sum(), rtol=1e-6)
    assert_allclose(mean[-1], rows.iloc[:, -1].mean())


def test_columns_of_moments_have_the_likelihood_of_their_rows():
    rows, columns = HS.to_numpy()[:, :4], [3, 2]
    seen = rows[:, [0, 2, 3]]
    block = Block(
        np.array([True, False, True, True]), len(rows), seen.mean(0), np.cov(seen.T, ddof=0)
    )
    raw = RawData.of(rows[:0], (block,)).of_columns(columns)
    expected = stats.norm.logpdf(rows[:, columns]).sum()
    assert_allclose(raw.log_likelihood(np.zeros(2), np.eye(2)).value, expected)
