"""The reference values are semTools', lavaan's and psych's."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import BFI, BIFACTOR, HS, SCHOOLS, THREE

R = json.loads((Path(__file__).parents[2] / "reference" / "validity.json").read_text())
ANSWERS = BFI.iloc[:600, :10].dropna()
TWO = "A =~ A1 + A2 + A3 + A4 + A5\nC =~ C1 + C2 + C3 + C4 + C5"


def assert_as_in_r(found, name, atol=2e-5):
    for column, expected in R[name].items():
        assert_allclose(found[column], expected, atol=atol, err_msg=column)


def test_htmt_and_the_factor_correlations():
    found = fa.discriminant_validity(fa.fit(HS, THREE))
    r = found["correlation"]
    for end in ("correlation_lower", "correlation_upper"):  # lavaan's are symmetric in r, not in z
        found[end] = r + (np.arctanh(found[end]) - np.arctanh(r)) * (1 - r**2)
    assert_as_in_r(found, "plain", atol=1e-4)
    i, j = np.ogrid[1:302, 1:10]
    gappy = HS.mask((i * (j + 1) + j**2) % 11 == 0)
    assert_as_in_r(fa.discriminant_validity(fa.fit(gappy, THREE)), "gappy")
    weighted = fa.fit(HS, THREE, weights=0.25 + (i.ravel() % 7) ** 2 / 8)
    assert_as_in_r(fa.discriminant_validity(weighted), "weighted")
    with pytest.raises(ValueError, match="takes the result of fit"):
        fa.discriminant_validity(HS)


def test_each_group_has_its_own():
    fit = fa.fit(SCHOOLS, fa.FactorModel(THREE, group="school"))
    assert_as_in_r(fa.discriminant_validity(fit).loc["Pasteur"], "pasteur")
    assert_as_in_r(fa.item_statistics(fit).loc["Pasteur"].loc["verbal"], "pasteur_items")
    for function in (fa.discriminant_validity, fa.item_statistics):
        for label, view in fit.groups.items():
            pd.testing.assert_frame_equal(function(view), function(fit).loc[label])


@pytest.mark.parametrize("ordinal", [False, True])
def test_item_statistics_are_of_the_answers_and_htmt_of_the_latent_responses(ordinal):
    fit = fa.fit(ANSWERS, fa.FactorModel(TWO, ordinal=ordinal))
    items = fa.item_statistics(fit).loc["A"]
    assert_as_in_r(items, "items")
    assert items["reversed"].tolist() == [True, False, False, False, False]
    if ordinal:
        assert_as_in_r(fa.discriminant_validity(fit), "ordinal")
        assert_allclose(fa.reliability(fit)["ave"], R["ordinal_ave"], atol=1e-4)


def test_a_bifactor_model():
    fit = fa.fit(HS / HS.std(), BIFACTOR)
    found, expected = fa.reliability(fit), R["bifactor"]
    assert_allclose(found["ecv"], expected["ecv"], atol=1e-4)
    # psych divides by the sum's observed variance, and we by the model's.
    ratio = HS.corr().sum(axis=None) / fit.standardized().covariance.sum(axis=None)
    assert_allclose(ratio * (1 - expected["omega"]), 1 - found["omega"].iloc[0], atol=1e-4)
    hierarchical = ratio * expected["omega_hierarchical"]
    assert_allclose(found["omega_hierarchical"].iloc[0], hierarchical, atol=1e-4)
    assert fa.discriminant_validity(fit).empty


def test_a_second_order_factor_is_neither_general_nor_one_of_a_pair():
    fit = fa.fit(HS, THREE + "\ng =~ visual + verbal + speed")
    assert fa.reliability(fit)["ecv"].isna().all()
    assert_allclose(fa.discriminant_validity(fit)["htmt"], R["plain"]["htmt"], atol=1e-6)


def test_a_bifactor_rotation_recovers_the_true_coefficients():
    """Some items load more on their group factor, and still belong to the general one."""
    groups = np.kron(np.diag([0.6, 0.45, 0.3]), np.ones((4, 1)))
    loadings = np.c_[np.tile([0.5, 0.6, 0.7, 0.55], 3), groups]
    common = loadings @ loadings.T
    covariance = common + np.diag(1 - common.diagonal())
    fit = fa.fit(fa.Moments.from_covariance(covariance, 1000), 4, rotation="biquartimin")
    found = fa.reliability(fit)
    assert found["n_items"].tolist() == [12, 4, 4, 4]
    assert_allclose(found["ecv"], (loadings**2).sum(axis=0) / common.trace(), atol=0.005)
    expected = np.array([common.sum(), loadings[:, 0].sum() ** 2]) / covariance.sum()
    assert_allclose(found[["omega", "omega_hierarchical"]].iloc[0], expected, atol=0.005)
