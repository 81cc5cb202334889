"""Default priors decide nothing: not by the order of the groups, nor by their width."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from tests.helpers import QUIET

SHORT = {"draws": 500, "chains": 2, **QUIET}
ITEMS = [f"y{j}" for j in range(1, 7)]
ONE = "f =~ y1 + y2 + y3 + y4 + y5 + y6"
TWO = "f =~ y1 + y2 + y3\nh =~ y4 + y5 + y6\n"
METRIC, SCALAR = ["loadings"], ["loadings", "intercepts"]

pytestmark = pytest.mark.usefixtures("few_extras")


def simulate(variances, means, n=150, bias=0.0, correlation=1.0, seed=0):
    """A factor for each half of the items. `bias` is added to y3 in the last group."""
    rng, parts = np.random.default_rng(seed), []
    for label, variance, mean in zip("abc", variances, means):
        covariance = variance * np.array([[1, correlation], [correlation, 1]])
        factors = rng.multivariate_normal([mean, mean], covariance, n)
        rows = 0.7 * (np.repeat(factors, 3, axis=1) + rng.standard_normal((n, 6)))
        parts.append(pd.DataFrame(rows, columns=ITEMS).assign(g=label))
    parts[-1]["y3"] += bias
    return pd.concat(parts, ignore_index=True)


def in_order(rows, labels):
    return pd.concat([rows[rows["g"] == label] for label in labels])


THREE_GROUPS = simulate([1, 9, 0.5], [0, 1.5, -0.5], n=60, bias=0.4, correlation=0.5)
MODELS = {
    "unit variance": fa.FactorModel(TWO, group="g", equal=SCALAR, unit_variance=True),
    "partial": fa.FactorModel(TWO, group="g", equal=SCALAR, partial=["f =~ y3", "y3 ~ 1"]),
    "fixed loadings": fa.FactorModel("f =~ 1*y1 + 1*y2 + 1*y3", group="g", equal=SCALAR),
    "shared covariance": fa.FactorModel(TWO, group="g", equal=[*METRIC, "lv.covariances"]),
    "second order": fa.FactorModel(
        TWO + "top =~ f + h\ntop ~ c(0, NA, NA)*1\nf ~ 0*1\nh ~ 0*1", group="g", equal=SCALAR
    ),
}


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=1)
@given(order=st.sampled_from(["bca", "cba", "cab"]))
def test_the_order_of_groups_does_not_move_the_mode(name, order):
    first, other = (
        fa.fit(in_order(THREE_GROUPS, labels), MODELS[name], priors=fa.Priors())
        for labels in ("abc", order)
    )
    assert other.log_likelihood == pytest.approx(first.log_likelihood, abs=1e-4)
    for label in "abc":
        for part in ("mean", "loadings", "uniquenesses"):
            found, expected = (getattr(fit.groups[label], part) for fit in (other, first))
            assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["fixed loadings", "shared covariance"])
def test_the_order_of_groups_does_not_move_the_evidence(name):
    rows = simulate([1, 9, 2], [0, 1.5, -0.5], bias=0.4, correlation=0.0)
    first, other = (
        fa.evidence(fa.sample(in_order(rows, labels), MODELS[name], **SHORT))
        for labels in ("abc", "bca")
    )
    error = np.hypot(first.error, other.error)
    assert error < 0.1
    assert other.log_evidence == pytest.approx(first.log_evidence, abs=3.5 * error)


def test_every_engine_has_the_same_prior():
    model = fa.FactorModel(TWO, group="g", equal=[*SCALAR, "lv.covariances"], partial=["y3 ~ 1"])
    assert fa.verify(
        simulate([1, 4], [0, 1], bias=0.4, correlation=0.2), model, priors=fa.Priors()
    ).ok


def test_a_large_ratio_of_variances_is_left_to_the_data():
    rows = simulate([1, 25], [0, 0], n=200)
    model = fa.FactorModel(ONE, group="g", equal=METRIC)
    fit, posterior = fa.fit(rows, model), fa.sample(rows, model, **SHORT)
    spreads = posterior.posterior["factor_sd"]
    ratio = (spreads.sel(group="b") / spreads.sel(group="a")) ** 2
    by_likelihood = (fit.groups["b"].loadings / fit.groups["a"].loadings).iloc[0, 0] ** 2
    assert float(ratio.median()) == pytest.approx(by_likelihood, rel=0.08)
    configural = fa.sample(rows, fa.FactorModel(ONE, group="g"), **SHORT)
    assert fa.evidence(posterior).log_evidence > fa.evidence(configural).log_evidence + 3


@pytest.mark.parametrize("bias, shift", [(0.0, 3.0), (0.45, 0.5)])
def test_the_evidence_tells_whether_intercepts_are_equal(bias, shift):
    rows = simulate([1, 1], [0, shift], n=300, bias=bias)
    metric, scalar = (
        fa.evidence(fa.sample(rows, fa.FactorModel(ONE, group="g", equal=equal), **SHORT))
        for equal in (METRIC, SCALAR)
    )
    for_scalar = scalar.log_evidence - metric.log_evidence
    assert for_scalar < -3 if bias else for_scalar > 3


def test_prior_draws_treat_every_pair_of_groups_alike():
    model = fa.FactorModel(TWO, group="g", equal=SCALAR)
    prior = fa.sample_prior(THREE_GROUPS, model, draws=1000).prior
    logs = 2 * np.log(prior["factor_sd"].sel(factor="f"))
    for one, other in ["ab", "ac", "bc"]:
        ratios = (logs.sel(group=one) - logs.sel(group=other)).to_numpy().ravel()
        assert ratios.std() == pytest.approx(1.5 * np.sqrt(2), rel=0.1)
    sizes = np.log(prior["communalities"].isel(indicator=0, chain=0))
    assert stats.ks_2samp(sizes.sel(group="a"), sizes.sel(group="b")).pvalue > 0.001


def test_a_posterior_of_format_2_keeps_the_priors_that_it_was_drawn_under():
    saved = fa.load(Path(__file__).parents[2] / "reference" / "format_2_posterior.nc")
    again = fa.extend(saved, "log_prior").log_prior
    assert set(again.data_vars) == set(saved.log_prior.data_vars)
    for name, term in saved.log_prior.data_vars.items():
        assert_allclose(again[name], term)
