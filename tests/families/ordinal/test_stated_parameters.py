"""Fixed and equal thresholds, and scale factors. The numbers are lavaan 0.7-2's for `ANSWERS`."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.workflow.selection.ranking import refit_to_implied
from tests.helpers import QUIET

_rng = np.random.default_rng(3)
_factors = _rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], 400)
_responses = 0.7 * _factors.repeat(3, axis=1) + 0.7 * _rng.standard_normal((400, 6))
ANSWERS = pd.DataFrame(np.digitize(_responses, [-0.5, 0.6]), columns=[*"abcdeg"])
PLAIN = "f =~ a + 1*b + c; h =~ d + e + g"
THRESHOLDS = PLAIN + "; a | k*t1 + t2; b | k*t1; d | -0.5*t1"
SCALES = PLAIN + "; a | k*t1 + t2; b | k*t1; b ~*~ b; e ~*~ 0.8*e"
LAVAAN = {
    THRESHOLDS: {
        "indices": [8.73871, 12.62437, 11, 0.99742, 0.03227],
        "rows": {("b", "|", "t1"): [-0.46414, 0.05230], ("h", "=~", "e"): [0.86845, 0.09317]},
        "largest_mi": 4.14325,
        "scores": [-0.023224, -1.032325],
    },
    SCALES: {
        "indices": [5.76847, 8.87979, 9, 1.0, 0.03010],
        "rows": {
            ("b", "~*~", "b"): [0.90100, 0.07186],
            ("b", "|", "t2"): [0.81092, 0.10708],
            ("h", "=~", "e"): [1.08539, 0.11627],
        },
        "largest_mi": 4.11805,
        "scores": [-0.029425, -1.056258],
    },
}


@pytest.mark.parametrize("model", LAVAAN, ids=["thresholds", "scales"])
def test_the_fit_is_lavaans(model, tmp_path):
    fit, expected = fa.fit(ANSWERS, model), LAVAAN[model]
    names = ["chi_square", "chi_square_scaled", "df", "cfi_scaled", "srmr"]
    assert_allclose([getattr(fit.indices, name) for name in names], expected["indices"], atol=1e-4)
    table = fit.table().set_index(["lhs", "op", "rhs"])
    for term, numbers in expected["rows"].items():
        assert_allclose(table.loc[term, ["estimate", "se"]].astype(float), numbers, atol=1e-4)
    as_in_lavaan = fit.modification_indices()["mi"] * (399 / 400) ** 2  # it has n − 1 in the score
    assert_allclose(as_in_lavaan.max(), expected["largest_mi"], atol=1e-3)
    spreads = np.sqrt(table.loc[[("f", "~~", "f"), ("h", "~~", "h")], "estimate"].to_numpy())
    assert_allclose(fit.factor_scores(ANSWERS).iloc[0] * spreads, expected["scores"], atol=1e-4)
    fa.save(fit, tmp_path / "fit.nc")
    assert fa.load(tmp_path / "fit.nc").table().equals(fit.table())


def test_the_difference_test_is_lavaans_in_any_order_of_variables():
    reordered = "h =~ d + e + g; f =~ a + 1*b + c"
    narrow, wide = fa.fit(ANSWERS, THRESHOLDS), fa.fit(ANSWERS, reordered)
    pair = narrow.estimate, wide.estimate
    statistic, df, _ = wide.family.difference_test(*pair, narrow.indices, wide.indices)
    assert (statistic, df) == (pytest.approx(2.4438, abs=1e-3), 2)
    assert refit_to_implied(narrow, wide) is not None
    assert refit_to_implied(narrow, fa.fit(ANSWERS, reordered + "; g | 0*t1")) is None


def test_the_information_is_the_derivative_of_the_gradient():
    fit = fa.fit(ANSWERS, SCALES + "; c ~*~ s*c; g ~*~ s*g; g | 0.5*t2")
    problem, theta = fit.problem, fit.theta + np.linspace(0, 0.1, len(fit.theta))
    steps = 1e-6 * np.eye(len(theta))
    behind, ahead = ([problem.value_and_gradient(at) for at in theta + s] for s in (-steps, steps))
    slopes = [np.subtract(*pair) / 2e-6 for pair in zip(next(zip(*ahead)), next(zip(*behind)))]
    curvature = [(low[1] - high[1]) / 2e-6 for low, high in zip(behind, ahead)]
    assert_allclose(problem.value_and_gradient(theta)[1], slopes, atol=1e-5)
    assert_allclose(problem.information(theta), curvature, atol=1e-4)


def test_a_stated_threshold_makes_its_variable_ordinal():
    rows = pd.DataFrame(_responses, columns=ANSWERS.columns).assign(a=ANSWERS["a"])
    assert fa.fit(rows, PLAIN).ordinal == []
    assert fa.fit(rows, PLAIN + "; a | t1").ordinal == ["a"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a | t3", r"there is no a \| t3.*t2"),
        ("f | t1", "not refer to an observed variable"),
        ("a ~*~ b", "two variables"),
        ("a ~*~ 0*a", "positive"),
        ("a | k*t1; f =~ k*c", "shares a label"),
        ("a | 2*t1", "out of order"),
        ("e ~*~ e", r"does not identify e ~\*~ e"),
        ("e | 0*t1; e ~*~ e", "fixed at a value other than 0"),
        ("e | 0.8*t1; e ~*~ e", "would have to be negative"),
        ("d | k*t1; e | k*t2; e ~*~ e", "would have to be negative"),
    ],
)
def test_mistakes_are_refused(line, message):
    with pytest.raises(ValueError, match=message):
        fa.fit(ANSWERS, f"{PLAIN}; {line}")


def test_the_terms_are_never_ignored():
    with pytest.raises(ValueError, match="needs an ordinal variable"):
        fa.fit(ANSWERS, fa.FactorModel(THRESHOLDS, ordinal=False))
    text = "f =~ a + b + c; a | 0*t1"
    with warnings.catch_warnings(action="ignore", category=fa.ConvergenceWarning):
        posterior = fa.sample(ANSWERS, text, draws=50, chains=2, **QUIET).posterior
    built = fa.build_model(ANSWERS, text)["thresholds"]
    for drawn in (posterior["thresholds"].to_numpy()[0], pm.draw(built, 5, random_seed=0)):
        assert_allclose(drawn[:, 0, 0], 0, atol=1e-10)
        assert drawn[:, 1, 0].std() > 0.01
