"""Comparisons and invariance given covariates, against lavaan's `sem` and `lavTestLRT`."""

import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa

DATA = fa.datasets.holzinger_swineford(covariates=True)
TWO = "f =~ x1 + x2 + x3\ng =~ x4 + x5 + x6\n"
MEDIATED = TWO + "f ~ ageyr\ng ~ f\n"


def test_nested_regressions_are_lavaans():
    models = {"mediated": MEDIATED, "direct": MEDIATED + "g ~ ageyr"}
    row = fa.compare(DATA, models=models, loo=False).loc["mediated"]
    assert (row.nested_in, row.df, row.df_diff) == ("direct", 13, 1)
    found = [row.aic, row.bic, row.chi_square_diff, row.chi_square_diff_scaled]
    assert_allclose(found, [5066.87499, 5118.77453, 14.11108, 15.82708], atol=1e-3)


@pytest.mark.parametrize("other", [TWO, MEDIATED + "ageyr ~~ ageyr"])
def test_models_must_have_the_same_covariates(other):
    with pytest.raises(ValueError, match=r"same covariates.* differ in ageyr"):
        fa.compare(DATA, models={"one": MEDIATED, "other": other}, loo=False)


def test_invariance_given_a_covariate_is_lavaans():
    table = fa.invariance(DATA, TWO + "f + g ~ ageyr", "school")
    assert list(table.df) == [24, 28, 32, 38]
    assert_allclose(table.chi_square, [31.42234, 41.93762, 67.01352, 78.57499], atol=1e-3)
    assert_allclose(table.aic, [5033.22026, 5035.73554, 5052.81144, 5052.37292], atol=1e-3)
    assert "ageyr" not in " ".join(table.attrs["verdict"])


def test_invariance_refuses_an_observed_outcome():
    with pytest.raises(ValueError, match="has more in x9"):
        fa.invariance(DATA, TWO + "x9 ~ f", "school")
