"""Models before any data, and the planning of a study."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.designs import exact_nullities, has_second_solution, random_design
from tests.helpers import HS, THREE, standard

PAIRS = "f =~ a + b\ng =~ c + d\n"


@pytest.mark.parametrize("seed", range(18))
def test_random_designs_against_exact_ranks_and_many_starts(seed):
    design = random_design(seed)
    found, (n_rotational, n_open) = (
        fa.identify(design.model, **design.options),
        exact_nullities(design),
    )
    assert (found.n_rotational, found.n_structural) == (n_rotational, n_open)
    assert (found.status == "unidentified") == (n_open > 0)
    if found.status == "global":
        theta = design.draw(np.random.default_rng(seed))
        assert not has_second_solution(design, theta, 5, rotates=n_rotational > 0)


@pytest.mark.parametrize(
    "text, proof",
    [
        (THREE, "the three-indicator rule"),
        (THREE + "g =~ visual + verbal + speed", "the three-indicator rule"),
        (PAIRS, "the two-indicator rule"),
        ("f =~ a\ng =~ b + c + d", "the rule for single indicators of known error variance"),
    ],
)
def test_the_classical_rules_are_named(text, proof):
    found = fa.identify(fa.FactorModel(text))
    assert (found.status, found.proof, found.open_parameters) == ("global", proof, [])


def test_two_pairs_lean_on_their_correlation():
    assert "f ~~ g" in fa.identify(PAIRS).leans_on
    assert "f ~~ g or f ~~ h" in fa.identify(PAIRS + "h =~ x + y + z").leans_on
    metric = fa.FactorModel(PAIRS, group="school", equal=["loadings"])
    assert "f ~~ g in group 1 or f ~~ g in group 2" in fa.identify(metric).leans_on
    assert not fa.identify(THREE + "visual =~ x7\nspeed =~ x4").open_parameters
    loadings = pd.DataFrame(np.kron(np.eye(2), [[0.7], [0.6]]), list("abcd"))
    apart = fa.Parameters(loadings, np.full(4, 0.5))
    assert fa.identify(apart, PAIRS).status == "unidentified"


@pytest.mark.parametrize(
    "text, open_parameters, size",
    [
        ("f =~ NA*a + b + c", ["f =~ a", "f =~ b", "f =~ c", "f ~~ f"], 1),
        ("f =~ a + b", ["f =~ b", "a ~~ a", "b ~~ b", "f ~~ f"], 1),
        (
            PAIRS + "f ~~ 0*g",
            ["f =~ b", "g =~ d", *(f"{name} ~~ {name}" for name in "abcdfg")],
            2,
        ),
    ],
)
def test_each_closing_set_does_close_the_design(text, open_parameters, size):
    found = fa.identify(text)
    assert sorted(found.open_parameters) == sorted(open_parameters)
    assert len(found.closing_constraints) == 4**size
    for terms in found.closing_constraints:
        fixed = text.replace("NA*a", "0.5*a") if "f =~ a" in terms else text
        for lhs, op, rhs in map(str.split, terms):
            if op == "=~":
                fixed = fixed.replace(f"+ {rhs}", f"+ 0.5*{rhs}")
            else:
                fixed += f"\n{lhs} ~~ 0.5*{rhs}"
        assert fa.identify(fixed).status != "unidentified"


def test_planned_missing_designs():
    visual, verbal, speed = (list(HS.columns[j : j + 3]) for j in (0, 3, 6))
    chain = [visual + verbal, verbal + speed]
    assert fa.identify(THREE, observed=chain).open_parameters == ["visual ~~ speed"]
    assert fa.identify(THREE, observed=[*chain, visual + speed]).status == "global"
    with pytest.raises(ValueError, match="No form of observed has x7"):
        fa.identify(THREE, observed=chain[:1])
    with pytest.raises(ValueError, match="must be a list of forms"):
        fa.identify(THREE, observed=visual)


def test_exploratory_designs_and_groups():
    assert fa.identify(fa.FactorModel(3), variables=6).status == "ambiguous"
    assert fa.identify(fa.FactorModel(3), variables=7).status == "global"
    scalar = fa.FactorModel(THREE, group="school", equal=["loadings", "intercepts"])
    assert (fa.identify(scalar).status, fa.identify(scalar).degrees_of_freedom) == ("global", 60)
    assert "f ~ 1" in " ".join(fa.identify("f =~ a + b + c\nf ~ NA*1").open_parameters)


def test_expected_errors_are_lavaans_at_its_estimates():
    found = fa.identify(fa.fit(HS, THREE).parameters, THREE, n_obs=301)
    errors = found.expected_errors().set_index(["lhs", "op", "rhs"])
    terms = [("visual", "=~", "x2"), ("x1", "~~", "x1"), ("visual", "~~", "verbal")]
    assert_allclose(errors.se[terms], [0.100, 0.114, 0.074], atol=6e-4)
    n = found.rows_needed(0.05, "verbal ~~ visual")
    at = [found.expected_errors(m).set_index(["lhs", "op", "rhs"]) for m in (n - 1, n)]
    assert at[0].standardized_se[terms[2]] > 0.05 >= at[1].standardized_se[terms[2]]


def test_expected_errors_under_planned_missingness_match_a_large_sample():
    text, names = "f =~ a + b + c + d", list("abcd")
    loadings = pd.DataFrame([0.8, 0.7, 0.6, 0.5], names)
    truth, n = fa.Parameters(loadings, 1 - loadings[0] ** 2), 100_000
    rows = pd.DataFrame(truth.simulate(n), columns=names)
    rows.iloc[: n // 2, 0] = rows.iloc[n // 2 :, 3] = np.nan
    table = fa.fit(rows, text).table(robust=False).query("op != '~1'")
    found = fa.identify(truth, text, observed=[names[1:], names[:3]])
    assert_allclose(found.expected_errors(n).se, table.se, rtol=0.04)


def test_what_cannot_be_planned():
    assert fa.identify(standard([[0.7], [0.6]])).rows_needed(0.05) == np.inf
    with pytest.raises(ValueError, match="parameters is empty"):
        fa.identify(standard([[0.7]] * 4)).rows_needed(0.05, [])
    with pytest.raises(ValueError, match="a design has none"):
        fa.identify(THREE).expected_errors(100)
    with pytest.raises(ValueError, match="for normal data"):
        fa.identify(standard([[0.7]] * 4), fa.FactorModel(1, ordinal=True)).rows_needed(0.05)
    with pytest.raises(ValueError, match="cannot reproduce"):
        fa.identify(fa.fit(HS, 3).parameters, THREE)
