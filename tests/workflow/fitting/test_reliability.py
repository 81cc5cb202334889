import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import BFI, BIFACTOR, HS, QUIET, SCHOOLS, THREE, standard


def cronbach(rows):
    return rows.shape[1] / (rows.shape[1] - 1) * (1 - rows.var().sum() / rows.sum(axis=1).var())


def test_omega_and_alpha_by_their_formulas_with_a_reversed_item():
    rows = BFI.iloc[:, :5].dropna()
    fit = fa.fit(rows, "A =~ A1 + A2 + A3 + A4 + A5\nA2 ~~ A3")
    found, table = fa.reliability(fit).loc["A"], fit.table().set_index(["lhs", "rhs"])["estimate"]
    true = fit.loadings["A"].abs().sum() ** 2
    assert_allclose(found["omega"], true / (true + fit.uniquenesses.sum() + 2 * table["A2", "A3"]))
    assert_allclose(found["alpha"], cronbach(rows.assign(A1=7 - rows["A1"])))
    assert found["reversed"] == "A1"


def test_a_negative_loading_on_a_group_factor_reverses_no_item():
    loadings = np.c_[[0.6] * 7 + [-0.6], [0.5, 0.5, 0.4, -0.25, 0, 0, 0, 0]]
    rows = pd.DataFrame(standard(loadings).simulate(2000), columns=list("abcdefgh"))
    text = "all =~ a + b + c + d + e + f + g + h\nsome =~ a + b + c + d\nall ~~ 0*some"
    fit = fa.fit(rows, text)
    found = fa.reliability(fit)
    assert fit.loadings.loc["d", "some"] < 0
    assert found["reversed"].tolist() == ["h", ""]
    assert_allclose(found.loc["some", "alpha"], cronbach(rows[list("abcd")]))


def test_every_kind_of_model_has_it():
    assert_allclose(fa.reliability(fa.fit(HS, THREE))["omega"], [0.6253, 0.8852, 0.6878], atol=1e-4)
    explored = fa.reliability(fa.fit(HS, 3, rotation="oblimin"))
    assert_allclose(sorted(explored["alpha"]), [0.6261, 0.6885, 0.8827], atol=1e-4)
    general = fa.fit(HS, BIFACTOR)
    hierarchical = general.loadings["F1"].sum() ** 2 / general.covariance.sum(axis=None)
    assert_allclose(fa.reliability(general)["omega_hierarchical"]["F1"], hierarchical)
    grouped = fa.reliability(fa.fit(SCHOOLS, fa.FactorModel(THREE, group="school")))
    alone = fa.reliability(fa.fit(SCHOOLS.query("school == 'Pasteur'"), THREE))
    pd.testing.assert_frame_equal(grouped.loc["Pasteur"], alone, atol=5e-3)


def test_the_intervals_cover():
    truth = standard([[0.8], [0.7], [-0.6], [0.5]])
    omega = 2.6**2 / (2.6**2 + truth.uniquenesses.sum())
    alpha = 4 / 3 * (1 - 4 / (2.6**2 + truth.uniquenesses.sum()))

    def covers(rows):
        found = fa.reliability(fa.fit(rows, 1, n_starts=1), prob=0.8).iloc[0]
        return (
            found.omega_lower < omega < found.omega_upper,
            found.alpha_lower < alpha < found.alpha_upper,
        )

    coverage = fa.simulation_study(truth, 300, covers, n_replicates=200).mean()
    assert_allclose(coverage, 0.8, atol=3 * np.sqrt(0.16 / 200))


def test_the_bootstrap_of_a_text_in_groups_agrees_with_theory():
    truth = standard(np.kron(np.eye(2), [[0.05], [0.7], [0.7], [0.7]]))
    rows = pd.DataFrame(truth.simulate(1200)).assign(half=np.arange(1200) % 2)
    model = fa.FactorModel("a =~ 0 + 1 + 2 + 3\nb =~ 4 + 5 + 6 + 7", group="half", equal="loadings")
    resampled = fa.bootstrap(rows, model, n_replicates=120).intervals()
    theory = fa.fit(rows, model).standard_errors(robust=False).intervals()
    assert resampled.index.equals(theory.index)
    assert (resampled["se"] / theory["se"]).median() == pytest.approx(1, abs=0.06)
    assert_allclose(resampled["se"], theory["se"], rtol=0.3)


def test_omega_is_all_that_is_common_and_omega_hierarchical_the_factors_part():
    """The figures are semTools' and psych's."""
    crossed = fa.reliability(fa.fit(HS, THREE + "\nvisual =~ x9"))
    assert_allclose(crossed["omega_hierarchical"], [0.602986, 0.885243, 0.618963], atol=1e-5)
    assert (crossed["omega"] > crossed["omega_hierarchical"] + 0.05).tolist() == [1, 0, 1]
    second = fa.reliability(fa.fit(HS, THREE + "\ng =~ visual + verbal + speed")).loc["g"]
    assert second["omega"] == pytest.approx(0.845335, abs=1e-5)
    assert second["omega_hierarchical"] == pytest.approx(0.554, abs=5e-4)


def test_omega_after_an_oblique_rotation_is_the_reliability_of_the_sum():
    fit = fa.fit(BFI, 5, rotation="oblimin")
    loadings = fit.standardized().loadings
    extraversion = loadings.loc["E2"].abs().idxmax()
    found, own = fa.reliability(fit).loc[extraversion], loadings[extraversion]
    keys = np.sign(own[(loadings.abs().idxmax(axis=1) == extraversion) & (own.abs() > 0.3)])
    variance = keys @ fit.covariance.loc[keys.index, keys.index] @ keys
    assert found["omega"] == pytest.approx(1 - fit.uniquenesses[keys.index].sum() / variance)
    assert found["omega_hierarchical"] < 0.6 < found["alpha"] < found["omega"]


@pytest.mark.parametrize("family", ["normal", "student"])
def test_ave_is_the_mean_squared_standardised_loading(family):
    fit = fa.fit(HS, fa.FactorModel(THREE + "\ng =~ visual + verbal + speed", family=family))
    loadings = fit.table().query("op == '=~'")
    expected = (loadings["standardized"] ** 2).groupby(loadings["lhs"], sort=False).mean()
    assert_allclose(fa.reliability(fit)["ave"], expected)


def test_intervals_stay_within_zero_and_one():
    loadings = np.array([[0.95, -0.2]] * 3 + [[0, 0.25]] * 3)
    rows = standard(loadings).simulate(60)
    posterior = fa.sample(rows, 2, rotation="oblimin", draws=500, chains=2, **QUIET)
    weak = fa.fit(rows, "weak =~ 1*3 + 1*4 + 1*5")
    for result in (posterior, weak, fa.fit(rows, 2, rotation="oblimin")):
        values = fa.reliability(result, prob=0.999).filter(regex="omega|ave").stack().dropna()
        assert len(values) and values.between(0, 1).all()


@pytest.mark.parametrize(
    ("other", "is_growth"),
    [
        ("s =~ 0*a + 1*b + 2*c + 3*d", True),
        ("s =~ 1*b + 2*c + 3*d", True),
        ("s =~ 0*a + b + c + 1*d", True),
        ("s =~ 1*b + c + d\ns ~ 1\ni ~ 1\na ~ 0*1\nb ~ 0*1\nc ~ 0*1\nd ~ 0*1", True),
        ("", False),
        ("s =~ 1*c + 1*d\ni ~~ 0*s", False),
    ],
)
def test_growth_factors_have_no_reliability_but_equal_loadings_do(other, is_growth):
    truth = fa.Parameters(np.c_[np.ones(4), np.arange(4) / 2], np.full(4, 0.5))
    rows = pd.DataFrame(truth.simulate(300), columns=list("abcd"))
    found = fa.reliability(fa.fit(rows, f"i =~ 1*a + 1*b + 1*c + 1*d\n{other}"))
    assert (found[["omega", "omega_hierarchical", "ave"]].isna() == is_growth).all(axis=None)
