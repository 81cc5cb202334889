import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import BFI, BIFACTOR, HS, SCHOOLS, THREE, standard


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
    assert_allclose(fa.reliability(general)["omega"]["F1"], hierarchical)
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
