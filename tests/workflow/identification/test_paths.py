"""The identification of models with regressions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2

import fa_pymc as fa
from tests.designs import exact_nullities, has_second_solution, random_structural_design

DATA = fa.datasets.holzinger_swineford(covariates=True)
TWO = "f =~ x1 + x2 + x3\ng =~ x4 + x5 + x6\n"
LOOP = TWO + "f ~ g\ng ~ f\n"


@pytest.mark.parametrize("seed", [*range(12), 42])
def test_random_paths_against_exact_ranks_and_many_starts(seed):
    design = random_structural_design(seed)
    found, (_, n_open) = fa.identify(design.model), exact_nullities(design)
    assert (found.n_structural, found.status == "unidentified") == (n_open, n_open > 0)
    if found.status == "global":
        theta = design.draw(np.random.default_rng(seed))
        assert not has_second_solution(design, theta, 5, rotates=False)


@pytest.mark.parametrize(
    "text, proof, factors",
    [
        (TWO + "f ~ ageyr + x9\ng ~ f", "the three-indicator rule, then the recursive rule", "fg"),
        ("x4 ~ x1 + ageyr\nx5 ~ x4 + x1", "the recursive rule", ""),
        ("x4 ~ x1\nx5 ~ x4\nx4 ~~ x5", "the rank condition for instruments", ""),
    ],
)
def test_proofs_and_counts_before_and_after_fitting(text, proof, factors):
    fit = fa.fit(DATA, text)
    for found in (fa.identify(text), fa.identify(fit)):
        assert (found.status, found.proof, found.degrees_of_freedom) == ("global", proof, fit.df)
        assert (found.factors, found.n_supported) == (tuple(factors), len(factors))
        assert not (found.too_few_rows or found.overfactored)
        assert not {*(found.imprecise or ())} & {*fit.model.structural_columns}


def test_a_loop_needs_instruments():
    found = fa.identify(LOOP)
    assert found.open_parameters == ["f ~ g", "g ~ f", "f ~~ f", "g ~~ g"]
    assert found.closing_constraints[0] == ("f ~ g",)
    assert "instrument" in " ".join(found.explanation)
    assert fa.identify(LOOP + "f + g ~ a + b").status == "unidentified"
    closed = fa.identify(LOOP + "f ~ a\ng ~ b\nf ~~ g")
    assert (closed.status, closed.leans_on) == ("global", ["f ~ a", "g ~ b"])


def test_fixed_paths_alone_set_no_scale():
    text = "f =~ NA*a + b + c\ng =~ NA*d + e + h\ng ~ 1*f"
    assert fa.identify(text).status == "unidentified"


def test_forms_need_the_covariates():
    with pytest.raises(ValueError, match="needs the covariates"):
        fa.identify("f =~ a + b + c\nf ~ x", observed=[["a", "b", "c"], ["a", "x"]])


def test_the_profile_of_a_slope_is_that_of_least_squares():
    x, y, n = DATA.x1, DATA.x4, len(DATA)
    slope, intercept = np.polyfit(x, y, 1)
    squares = np.sum((y - intercept - slope * x) ** 2)
    margin = np.sqrt(np.expm1(chi2.ppf(0.95, 1) / n) * squares / np.sum((x - x.mean()) ** 2))
    found = fa.profile(fa.fit(DATA, "x4 ~ x1"), "x4 ~ x1", steps=6)
    assert_allclose(found.interval, [slope - margin, slope + margin], atol=1e-5)
    assert_allclose(found.log_likelihood.max(), -n / 2 * (np.log(2 * np.pi * squares / n) + 1))


def test_a_walk_around_a_loop_keeps_the_likelihood():
    fit = fa.fit(DATA, LOOP + "f + g ~ ageyr", n_starts=1)
    (direction,) = fa.identify(fit).of_kind("structural")
    assert_allclose(fa.walk(fit, direction, steps=3).log_likelihood, fit.log_likelihood)


@pytest.mark.parametrize("paths", ["f + g ~ z", "f ~ z\ng ~ f", "g ~ z\nf ~ g"])
def test_two_halves_of_one_factor_are_found_to_be_one(paths):
    rng = np.random.default_rng(1)
    z = rng.normal(size=(400, 1))
    items = 0.4 * z + rng.normal(size=(400, 1)) + 0.7 * rng.normal(size=(400, 7))
    rows = pd.DataFrame(np.hstack([z, items]), columns=["z", *(f"x{j}" for j in range(7))])
    text = f"f =~ x0 + x1 + x2 + x3\ng =~ x4 + x5 + x6\n{paths}"
    found = fa.identify(fa.fit(rows, text, n_starts=1))
    assert (found.merged, found.n_supported) == ([("g", "f")], 1)
