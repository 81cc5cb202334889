"""Which columns are taken as ordinal, and that nothing treats them as Gaussian in silence."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.sklearn import FactorAnalysis
from tests.helpers import BFI, HS
from tests.workflow.ordinal.cases import two_factors

ROWS = two_factors(150, 0)
WORDS = ["never", "sometimes", "often"]


def test_auto_takes_types_and_short_batteries():
    assert fa.fit(ROWS, 1).ordinal == list(ROWS)
    assert fa.fit(ROWS.assign(q1=HS["x1"]), 1).ordinal == list(ROWS)[1:]
    assert fa.fit(BFI.iloc[:300, :5], 1).ordinal == []
    assert fa.fit(HS.assign(x1=1 * (HS["x1"] > 5)), 1).ordinal == []
    typed = fa.fit(HS.assign(x1=HS["x1"] > 5, x2=pd.qcut(HS["x2"], 6)), 1)
    assert typed.ordinal == ["x1", "x2"]
    assert "Ordinal: x1 and x2. Continuous: x3" in str(typed)


def test_the_option_overrides_it():
    assert fa.fit(ROWS, fa.FactorModel(1, ordinal=["q2"])).ordinal == ["q2"]
    assert "as continuous" in str(fa.fit(ROWS, fa.FactorModel(1, ordinal=False)))
    with pytest.raises(ValueError, match="ordinal names q9"):
        fa.fit(ROWS, fa.FactorModel(1, ordinal=["q9"]))
    with pytest.raises(ValueError, match="too many for an ordinal item"):
        fa.fit(HS, fa.FactorModel(1, ordinal=True))


def test_words_keep_their_order():
    worded = ROWS.apply(lambda x: pd.Categorical.from_codes(x - 1, WORDS, ordered=True))
    fit, of_numbers = fa.fit(worded, 1), fa.fit(ROWS, 1)
    assert fit.categories["q1"] == WORDS
    assert_allclose(fit.thresholds, of_numbers.thresholds)
    assert_allclose(fit.factor_scores(worded), of_numbers.factor_scores(ROWS))
    with pytest.raises(ValueError, match="has only the categories"):
        of_numbers.factor_scores(ROWS + 1)


def test_the_estimator_stays_gaussian():
    assert FactorAnalysis(1).fit(ROWS).fit_.ordinal == []


@pytest.mark.parametrize(
    "call",
    [
        lambda: fa.laplace(ROWS, 1),
        lambda: fa.compare_methods(ROWS, 1),
        lambda: fa.fit(ROWS, 1, priors=fa.Priors()),
        lambda: fa.fit(ROWS, fa.FactorModel(1, family="student")),
        lambda: fa.fit(fa.Moments.from_data(ROWS), 1),
        lambda: fa.log_likelihood(fa.fit(ROWS, 1).parameters, ROWS),
        lambda: fa.score(fa.fit(ROWS, 1).parameters, ROWS),
        lambda: fa.profile(fa.fit(ROWS, 1), "q1"),
        lambda: fa.fit(ROWS, 1).factor_scores(ROWS, "bartlett"),
        lambda: fa.sample(ROWS, 2, explore_rotations=True),
    ],
)
def test_what_is_not_offered_is_refused(call):
    with pytest.raises(ValueError, match=r"not offered for ordinal.*ordinal=False"):
        call()


def test_thousands_of_items_are_refused():
    rows = np.random.default_rng(0).integers(2, size=(80, 1000))
    with pytest.raises(ValueError, match="ordinal=False"):
        fa.fit(rows, 1)
