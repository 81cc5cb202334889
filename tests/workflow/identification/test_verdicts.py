"""Each verdict on simulated data: where it should speak, and where it should not."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import BOUNDARY, HS, QUIET, THREE, standard

pytestmark = [
    pytest.mark.filterwarnings("ignore::fa_pymc.ConvergenceWarning"),
    pytest.mark.usefixtures("few_extras"),
]

NAMES = [f"y{j}" for j in range(1, 9)]
TWO = "f =~ y1 + y2 + y3 + y4\ng =~ y5 + y6 + y7 + y8\n"
SHORT = {"draws": 100, "tune": 150, "chains": 1, **QUIET}
PINNED = "interval that excludes zero"


def said(found):
    return " ".join(found.explanation)


def two_factors(second, n=400, seed=0, correlation=0.35):
    root = np.linalg.cholesky([[1, correlation], [correlation, 1]])
    loadings = np.kron(np.diag([0.7, second]), np.ones((4, 1))) @ root
    return pd.DataFrame(standard(loadings).simulate(n, seed), columns=NAMES)


def with_heavy_tails(rows):
    return rows / np.sqrt(np.random.default_rng(1).chisquare(5, (len(rows), 1)) / 5)


KINDS = {
    "normal": (lambda rows: rows, {}),
    "gaps": (lambda rows: rows.mask(np.random.default_rng(1).random(rows.shape) < 0.05), {}),
    "ordinal": (lambda rows: 1 * (rows > -0.5) + (rows > 0.5), {}),
    "student": (with_heavy_tails, {"family": "student"}),
    "groups": (lambda rows: rows.assign(site=rows.index % 2), {"group": "site"}),
    "metric": (
        lambda rows: rows.assign(site=rows.index % 2),
        {"group": "site", "equal": ["loadings"]},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_does_not_show_a_factor_of_noise(kind):
    observe, options = KINDS[kind]
    model = fa.FactorModel(TWO, **options)
    empty, real = (
        fa.identify(fa.fit(observe(two_factors(size)), model, n_starts=2)) for size in (0, 0.6)
    )
    assert (empty.n_supported, empty.unsupported, empty.overfactored) == (1, ["g"], True)
    assert "do not support g" in str(empty) and PINNED not in said(empty)
    assert (real.n_supported, real.unsupported, real.too_few_rows) == (2, [], False)
    assert "do not support" not in str(real)


@pytest.mark.parametrize("kind", ["normal", "ordinal", "student", "groups"])
def test_nor_does_a_posterior(kind, monkeypatch):
    monkeypatch.setattr("fa_pymc.workflow.identification.posteriors.PRIOR_DRAWS", 400)
    monkeypatch.setattr("fa_pymc.model.sampler.nuts.MOST_RUNS", 1)  # more would take half a minute
    observe, options = KINDS[kind]
    found = fa.identify(fa.sample(observe(two_factors(0)), fa.FactorModel(TWO, **options), **SHORT))
    assert (found.n_supported, found.unsupported) == (1, ["g"])
    assert PINNED not in said(found) and not found.is_prior_in_conflict
    if kind == "ordinal":  # which was detected, and not declared
        with pytest.raises(ValueError, match="for normal data"):
            found.rows_needed(0.05)


def test_a_group_that_lacks_a_factor_is_named():
    groups = {"a": two_factors(0.7), "b": two_factors(0, seed=1)}
    for order in groups, dict(reversed(groups.items())):
        found = fa.identify(fa.fit(order, fa.FactorModel(TWO, group="site"), n_starts=2))
        assert found.n_supported == 2 and "do not support g in group b:" in said(found)


def test_a_group_with_few_complete_rows_still_shows_its_factors():
    rows = two_factors(0.7, n=150)
    gaps = rows.mask(np.arange(8) % 4 == np.arange(150)[:, None] % 4)
    gaps[:9] = rows[:9]  # the only complete ones
    model = fa.FactorModel(TWO, group="site")
    found = fa.identify(fa.fit({"a": gaps, "b": two_factors(0.7, seed=1)}, model, n_starts=1))
    assert "do not support" not in str(found)


@pytest.mark.parametrize("sizes", [(60, 300), (300, 60), (100, 5000)])
def test_invariant_groups_have_no_weak_direction_in_either_order(sizes):
    groups = {i: two_factors(0.7, n, seed=i) + i / 2 for i, n in enumerate(sizes)}
    model = fa.FactorModel(TWO, group="site", equal=["loadings", "intercepts"])
    assert fa.identify(fa.fit(groups, model, n_starts=1)).directions == ()


def test_heavy_tails_neither_invent_a_factor_nor_hide_one():
    for seed in range(8):
        scales = np.sqrt(np.random.default_rng(100 + seed).chisquare(4, (400, 1)) / 4)
        for correlation, n_factors in (1 - 1e-9, 1), (0.35, 2):
            rows = two_factors(0.7, seed=seed, correlation=correlation) / scales
            assert fa.identify(fa.fit(rows, 2, n_starts=2)).n_supported == n_factors


def test_a_factor_that_another_could_replace_is_not_shown():
    stray = pd.DataFrame(standard([[0.7]] * 5 + [[0]] * 3).simulate(400, 0), columns=NAMES)
    found = fa.identify(fa.fit(stray, TWO, n_starts=2))
    assert found.unsupported == ["g"] and "fit about as well on f" in said(found)
    for correlation, n_factors in (1 - 1e-9, 1), (0.8, 2):
        rows = two_factors(0.7, correlation=correlation)
        assert fa.identify(fa.fit(rows, TWO, n_starts=1)).n_supported == n_factors


def test_a_small_sample_does_not_rule_out_what_it_misses():
    found = fa.identify(fa.fit(two_factors(0, n=50), TWO, n_starts=2))
    assert (found.unsupported, found.overfactored, found.too_few_rows) == (["g"], False, True)


@pytest.mark.parametrize("correlation, unsupported", [(0, ["top"]), (0.4, [])])
def test_a_second_order_factor_needs_correlated_factors(correlation, unsupported):
    rows = two_factors(0.7, correlation=correlation)
    found = fa.identify(fa.fit(rows, TWO + "top =~ 1*f + 1*g", n_starts=2))
    assert found.unsupported == unsupported


@pytest.mark.parametrize("shared, unsupported", [(0, ["C1", "C2"]), (0.35, [])])
def test_the_factors_of_twins_are_judged_in_pairs(shared, unsupported):
    lines = [f"{f}{i} =~ c({f.lower()}, {f.lower()})*y{i}" for f in "ACE" for i in (1, 2)]
    lines += ["y1 ~~ 0*y1", "y2 ~~ 0*y2", "A1 ~~ c(1, 0.5)*A2", "C1 ~~ 1*C2", "E1 ~~ 0*E2"]
    lines += [f"{f}{i} ~~ 0*{g}{j}" for f, g in ("AC", "AE", "CE") for i in "12" for j in "12"]
    pairs = {
        kind: fa.Moments.from_covariance(pd.DataFrame([[1, r], [r, 1]], columns=NAMES[:2]), 2000)
        for kind, r in [("identical", 0.4 + shared), ("fraternal", 0.2 + shared)]
    }
    model = fa.FactorModel("\n".join(lines), group="kind", unit_variance=True)
    for priors in None, fa.Priors():
        found = fa.identify(fa.fit(pairs, model, priors=priors, n_starts=2))
        assert found.unsupported == unsupported


def test_factor_means_far_from_zero_are_no_ridge():
    text = TWO + "y1 + y5 ~ 0*1\nf + g ~ NA*1"
    assert fa.identify(fa.fit(two_factors(0.7) + 10, text)).of_kind("weak") == []


def test_only_a_precise_uniqueness_is_pinned_down():
    assert PINNED in said(fa.identify(fa.fit(HS, THREE)))
    on_bound = fa.identify(fa.fit(fa.Moments.from_covariance(BOUNDARY, 500), 1))
    assert on_bound.imprecise == [0] and PINNED not in said(on_bound)
    truth = standard([[0.9], [0.5], [0.4]])
    few, many = (fa.fit(fa.Moments.from_covariance(truth.covariance, n), 1) for n in (300, 30_000))
    assert few.table().query("lhs == 0 and op == '~~'").lower.item() < 0
    assert fa.identify(few).imprecise == fa.identify(truth, n_obs=300).imprecise == [0]
    assert PINNED not in said(fa.identify(few)) and PINNED in said(fa.identify(many))


def traits_and_methods(of_traits, of_methods, seed):
    traits, methods = np.kron(np.eye(3), np.ones((3, 1))), np.kron(np.ones((3, 1)), np.eye(3))
    names, lines = np.array([f"x{j}" for j in range(9)]), []
    for letter, pattern in ("T", traits), ("M", methods):
        lines += [f"{letter}{i} =~ " + " + ".join(names[pattern[:, i] > 0]) for i in range(3)]
    lines += [f"T{i} ~~ 0*M{j}" for i in range(3) for j in range(3)]
    root = np.linalg.cholesky(0.35 + 0.65 * np.eye(3))
    loadings = np.hstack([(traits.T * of_traits).T @ root, (methods.T * of_methods).T @ root])
    rows = pd.DataFrame(standard(loadings).simulate(5000, seed), columns=names)
    return fa.identify(fa.fit(rows, "\n".join(lines), n_starts=2))


def test_the_ridge_of_traits_and_methods_is_flagged():
    for seed in 3, 20:  # among thirty, those that are furthest from it
        found = traits_and_methods(0.7, 0.4, seed)
        assert found.of_kind("weak") or found.status == "unidentified"
    unequal = np.array([[8, 3, 7, 3, 8, 5, 7, 6, 3], [3, 7, 4, 7, 3, 6, 4, 5, 8]]) / 10
    found = traits_and_methods(*unequal, seed=0)
    assert (found.of_kind("weak"), found.n_supported) == ([], 6)


def test_equivalent_solutions_have_the_posteriors_moments():
    posterior = fa.sample(two_factors(0.7, n=1000), TWO + "top =~ f + g", **SHORT)
    found = fa.identify(posterior)
    assert found.status == "unidentified"
    mean = fa.covariance_draws(posterior).mean(["chain", "draw"])
    for solution in found.solutions:
        assert_allclose(solution.covariance, mean, atol=0.005)


def test_sampling_weights_count_for_their_effective_size():
    for seed in range(6):
        weights = np.random.default_rng(100 + seed).lognormal(0, 1.1, 1500)
        one = standard([[0.7]] * 8).simulate(1500, seed)
        assert fa.identify(fa.fit(one, 2, weights=weights, n_starts=2)).n_supported == 1
    empty, real = (two_factors(size, 1500) for size in (0, 0.7))
    assert fa.identify(fa.fit(empty, TWO, weights=weights, n_starts=2)).n_supported == 1
    found = fa.identify(fa.fit(real, TWO, weights=weights))
    assert found.n_supported == 2
    design_effect = np.mean(weights**2) / weights.mean() ** 2
    plain = fa.identify(found.solutions[0], TWO).rows_needed(0.02)
    assert_allclose(found.rows_needed(0.02), design_effect * plain, rtol=0.01)


@pytest.mark.parametrize("model", [2, TWO])
def test_a_tight_prior_hides_no_factor(model):
    rows, priors = two_factors(0.7, n=200), fa.Priors(loading_scale=0.03)
    for result in (
        fa.sample(rows, model, priors=priors, **SHORT),
        fa.fit(rows, model, priors=priors),
    ):
        found = fa.identify(result)
        assert (found.n_supported, found.overfactored, found.weak) == (2, False, [])
        assert "Widen the priors" in said(found) and "drop" not in str(found).lower()


@pytest.mark.parametrize("size, n", [(2, 400), (3, 60)])
def test_unlinked_forms_are_not_told_that_two_variables_define_a_factor(size, n):
    for seed in range(3):
        rows = standard([[0.6]] * 2 * size).simulate(n, seed)
        rows[: n // 2, :size] = rows[n // 2 :, size:] = np.nan
        text = said(fa.identify(fa.fit(rows, 1, n_starts=2)))
        assert "Link the forms" in text and "One factor loads" not in text


@pytest.mark.filterwarnings("ignore")
def test_the_weak_directions_of_a_tiny_group_share_one_sentence():
    rows = HS.assign(school=np.where(np.arange(len(HS)) < 12, "tiny", "large"))
    found = fa.identify(fa.fit(rows, fa.FactorModel(THREE, group="school"), n_starts=1))
    weak = found.of_kind("weak")
    assert len({direction.advice for direction in weak}) > 1
    (sentence,) = [line for line in found.explanation if "little information" in line]
    assert weak[0].parameters[0] in sentence and "in large" not in sentence
    assert "Increase N" in sentence


@pytest.mark.parametrize("n_obs", [100, 1000])
def test_a_larger_sample_is_advised_only_if_this_one_is_small(n_obs):
    root = np.linalg.cholesky([[1, 0.02], [0.02, 1]])  # two indicators need a correlated factor
    loadings = pd.DataFrame(np.kron(np.eye(2), [[0.7], [0.7]]) @ root, NAMES[:4])
    truth = fa.Parameters(loadings, [0.51] * 4)
    text = said(fa.identify(truth, "f =~ y1 + y2; g =~ y3 + y4", n_obs=n_obs))
    assert "little information" in text
    assert ("Increase N" in text) == (n_obs == 100)
