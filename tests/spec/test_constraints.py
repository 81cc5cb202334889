"""Linear equalities. The figures are those of lavaan's `cfa()`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import HS, SCHOOLS

MARKED = "f =~ x1 + a*x2 + b*x3\ng =~ x4 + x5 + x6\n"
UNSCALED = "f =~ NA*x1 + a*x1 + b*x2 + c*x3\ng =~ x4 + x5 + x6\n"
INTERCEPTS = "x1 ~ i*1\nx2 ~ j*1\nx3 ~ k*1\n"
CODED = UNSCALED + "a + b + c == 3\n" + INTERCEPTS + "f ~ m*1\ni + j + k == 0\n"


def labelled(fit, labels):
    return fit.table(robust=False).set_index("label").loc[list(labels), ["estimate", "se"]]


def test_one_label_as_a_linear_function_of_another():
    fit = fa.fit(HS, MARKED + "a == 2*b - 1")
    assert fit.df == 9
    assert_allclose(labelled(fit, "ab"), [[0.5782, 0.1081], [0.7891, 0.0541]], atol=1e-4)


def test_effects_coding_of_loadings_and_intercepts(tmp_path):
    fit = fa.fit(HS, CODED)
    assert fit.df == 8
    estimates = [1.3234, 0.7397, 0.9369, -0.9199, 2.8150, -1.8951, 4.4247]
    errors = [0.1121, 0.0932, 0.0947, 0.4978, 0.4153, 0.4212, 0.0499]
    assert_allclose(labelled(fit, "abcijkm").T, [estimates, errors], atol=1e-4)
    assert_allclose(fit.log_likelihood, fa.fit(HS, MARKED).log_likelihood)
    fa.save(fit, tmp_path / "fit.nc")
    assert_allclose(labelled(fa.load(tmp_path / "fit.nc"), "abcijkm"), labelled(fit, "abcijkm"))


def test_expected_changes_are_on_the_coded_scale():
    found = fa.fit(HS, UNSCALED + "a + b + c == 3").modification_indices()
    marked = fa.fit(HS, MARKED).modification_indices()
    on_f = [frame.query("lhs == 'f' and rhs == 'x5'")["epc"].item() for frame in (found, marked)]
    assert on_f[0] == pytest.approx(1.3234 * on_f[1], rel=1e-3)


def test_every_draw_meets_the_coding():
    posterior = fa.sample(HS, CODED, random_seed=0).posterior
    draws = posterior["parameters"].isel(chain=0).to_pandas()
    assert_allclose(draws[["f =~ x1", "f =~ x2", "f =~ x3"]].sum(axis=1), 3)
    assert_allclose(draws[["x1 ~ 1", "x2 ~ 1", "x3 ~ 1"]].sum(axis=1), 0, atol=1e-10)
    assert abs(draws["f ~ 1"].mean() - np.mean(HS[["x1", "x2", "x3"]].to_numpy())) < 0.05


@pytest.mark.parametrize(
    "text, message",
    [
        (MARKED + "a == 1\na == 2", "Line 4.*contradicts"),
        ("f =~ a*x1 + x2 + x3\na == 2", "contradicts.*NA"),
        (MARKED + "a == 1/0", "not finite"),
        (MARKED + "x1 ~~ v*x1\nv == -1", "negative"),
        (MARKED + "x1 ~~ v*x1\nx2 ~~ w*x2\nv + w == 1", "positive multiple"),
        (MARKED + "x1 | s*t1\nx2 | t*t1\ns == t", "thresholds"),
        (UNSCALED + "a + b == c", "only as effects coding"),
        (UNSCALED + "f ~~ 1*f\na + b + c == 3", "only as effects coding"),
        (UNSCALED + "a + b + c == 3\na + 2*b + 3*c == 5", "Line 4.*only as effects coding"),
        (MARKED + INTERCEPTS + "i + j + k == 0", "only as effects coding"),
    ],
)
def test_other_equalities_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        fa.fit(HS, text)


def test_what_cannot_follow_a_coding_says_so():
    with pytest.raises(ValueError, match="effects coding"):
        fa.profile(fa.fit(HS, CODED), "f =~ x2")
    with pytest.raises(ValueError, match="takes no =="):
        fa.invariance(SCHOOLS, CODED, group="school")
