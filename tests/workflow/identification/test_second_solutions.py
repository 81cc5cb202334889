"""Points at which the Jacobian has full rank, and other solutions lie elsewhere."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import HS, QUIET, THREE, TWO_ROOTS, standard

ROOTS = [[0.22, 0.39, 0.43, 0.39, 0.31, 0.35], [0.2650, 0.3519, 0.5517, 0.3340, 0.3434, 0.2991]]
LINKED = standard(
    np.array([[7, 2], [2, 7], [6, -4], [5, 5], [7, -1], [6, 3], [1, 8], [7, 3], [3, -6]]) / 10
)


def by_first(rows):
    return sorted(map(list, rows))


def in_two_forms(parameters, n_first, n_shared, n=2000):
    rows = parameters.simulate(n)
    rows[: n // 2, n_first:] = rows[n // 2 :, : n_first - n_shared] = np.nan
    return rows


@pytest.fixture(scope="module")
def two_root_fit():
    return fa.fit(fa.Moments.from_covariance(TWO_ROOTS.covariance, 500_000), 3)


@given(seed=st.integers(0, 10_000))
def test_both_roots_are_found_in_any_order_rotation_and_units(seed):
    rng = np.random.default_rng(seed)
    order, units = rng.permutation(6), 10 ** rng.uniform(-2, 2, 6)
    loadings = TWO_ROOTS.loadings[order] @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    given = fa.Parameters(loadings * units[:, None], TWO_ROOTS.uniquenesses[order] * units**2)
    found = fa.identify(given)
    assert found.status == "ambiguous"
    roots = [one.uniquenesses / units**2 for one in found.solutions]
    assert_allclose(roots, np.array(ROOTS)[:, order], atol=1e-4)
    assert_allclose(found.solutions[0].loadings, given.loadings, rtol=1e-9)
    assert_allclose(found.solutions[1].covariance, given.covariance, rtol=1e-6)


def test_wilson_and_worcester():
    """The resolution of six tests into three general factors, PNAS 25 (1939), 73–77."""
    matrix = np.zeros((6, 6))
    above = [56, 16, 48, 24, 64, 20, 66, 51, 86, 18, 7, 23, 30, 72, 41]
    matrix[np.triu_indices(6, 1)] = np.array(above) / 100
    matrix += matrix.T + np.eye(6)
    found = fa.identify(fa.fit(fa.Moments.from_covariance(matrix, 1000), 3))
    assert found.status == "ambiguous"
    assert_allclose(
        by_first(1 - one.uniquenesses for one in found.solutions),
        [[0.4256, 0.9023, 0.0635, 0.5469, 0.3867, 0.998], [0.64, 0.85, 0.06, 0.56, 0.5, 0.93]],
        atol=1e-4,
    )


def test_a_fit_lists_its_tie_and_withholds_what_is_disputed(two_root_fit):
    heights = two_root_fit.optima.log_likelihood
    assert np.sum(heights[0] - heights < 1e-3) == 2
    assert "Ambiguous: 2 different solutions" in two_root_fit.summary()
    assert "excludes zero" not in " ".join(fa.identify(two_root_fit).explanation)
    errors = two_root_fit.standard_errors()
    assert errors.uniquenesses.isna().all()
    assert errors.mean.notna().all()
    assert len(errors.withheld) == 1


def test_a_profile_has_a_range_around_each_root_and_no_interval(two_root_fit):
    found = fa.profile(two_root_fit, 2, steps=6)
    assert np.isnan(found.interval).all()
    (a, b), (c, d) = found.ranges
    assert a < 0.43 < b < c < 0.5517 < d


def test_one_start_or_a_saved_fit_still_knows_of_the_other_root(two_root_fit, tmp_path):
    fa.save(two_root_fit, tmp_path / "fit.nc")
    single = fa.fit(two_root_fit.moments, 3, n_starts=1)
    assert single.optima.n_starts.tolist() == [1, 0]
    for fit in (single, fa.load(tmp_path / "fit.nc")):
        roots = by_first(one.uniquenesses for one in fa.identify(fit).solutions)
        assert_allclose(roots, ROOTS, atol=1e-4)
        assert fit.table().query("op == '~~' and lhs == 2").se.isna().all()


def test_a_posterior_is_ambiguous_and_is_drawn_over_its_solutions(two_root_fit):
    posterior = fa.sample(two_root_fit.moments, 3, draws=300, **QUIET)
    found = fa.identify(posterior)
    assert found.status == "ambiguous"
    assert_allclose(by_first(one.uniquenesses for one in found.solutions), ROOTS, atol=0.02)
    ax = fa.plots.solutions(posterior).viz["plot"].item()
    assert ax.get_xlabel() == "standardised uniqueness of 2"
    marks = [dots.get_offsets()[0, 0] for dots in ax.collections[1::2]]
    assert_allclose(sorted(marks), [0.43, 0.5517], atol=0.02)


@pytest.mark.parametrize("p", [9, 100])
def test_zeros_on_a_diagonal_leave_a_second_matrix_of_loadings(p):
    pattern = 1 - np.eye(p, 3)
    given = standard(np.random.default_rng(1).uniform(0.2, 0.55, (p, 3)) * pattern)
    found = fa.identify(given, pattern=pattern)
    assert (found.status, found.anderson_rubin) == ("ambiguous", True)
    other = found.solutions[1]
    assert_allclose(other.covariance, given.covariance, atol=1e-8)
    assert_allclose(other.uniquenesses, given.uniquenesses, atol=1e-8)
    assert np.abs(np.abs(other.loadings) - given.loadings).max() > 0.01
    assert not other.loadings[pattern == 0].any()


@pytest.mark.parametrize("n_shared, status", [(0, "unidentified"), (1, "ambiguous")])
def test_forms_that_share_too_few_variables(n_shared, status):
    fit = fa.fit(in_two_forms(LINKED, 5, n_shared), 2)
    found = fa.identify(fit)
    assert (found.status, found.anderson_rubin) == (status, False)
    first, second = (one.covariance for one in found.solutions[:2])
    assert_allclose(first[:5, :5], second[:5, :5], atol=1e-6)
    assert_allclose(first[5:, 5:], second[5:, 5:], atol=1e-6)
    assert np.abs(first - second).max() > 0.01
    assert fit.standard_errors().loadings.iloc[5:].isna().all(axis=None)


def test_forms_that_share_enough_variables_are_proved():
    found = fa.identify(fa.fit(in_two_forms(LINKED, 6, 2), 2))
    assert found.status == "global"
    assert "observed together" in found.proof


@pytest.mark.parametrize("model", [1, "f =~ q1 + q2 + q3 + q4 + q5 + q6"])
def test_the_sign_between_unlinked_forms_is_open(model):
    rows = in_two_forms(standard(np.full((6, 1), 0.7)), 3, 0, n=600)
    rows = pd.DataFrame(rows, columns=[f"q{j}" for j in range(1, 7)])
    fit = fa.fit(rows, model)
    assert "The sign of q4, q5 and q6 against q1, q2 and q3 is not identified" in " ".join(
        fit.notes
    )
    for errors in (fit.standard_errors(), fa.bootstrap(rows, model, n_replicates=3)):
        assert errors.loadings.iloc[:, 0].isna().tolist() == [False] * 3 + [True] * 3
        assert errors.uniquenesses.notna().all()

    answers = (rows > 0).astype(float).where(rows.notna())
    ordinal = fa.fit(answers, model)
    assert fa.identify(ordinal).status == "ambiguous"
    assert ordinal.standard_errors().loadings.iloc[:, 0].isna().sum() == 3


def test_a_bifactor_model_of_deficient_rank_is_not_overfactored():
    general = np.linspace(0.4, 0.7, 9)[:, None]
    loadings = general * np.column_stack([np.ones(9), np.repeat(np.diag([0.5, 0.7, 0.9]), 3, 0)])
    assert np.linalg.matrix_rank(loadings) == 3
    given, pattern = standard(loadings), loadings != 0
    fit = fa.fit(fa.Moments.from_covariance(given.covariance, 5000), 4, pattern=pattern)
    for found in (fa.identify(given, pattern=pattern), fa.identify(fit)):
        assert (found.status, found.overfactored, found.n_singular) == ("local", False, 0)
        assert "Drop" not in str(found)


def test_optima_that_tie_only_in_this_sample_are_no_equivalents():
    matrix = 0.4 ** np.abs(np.subtract.outer(range(4), range(4)))
    fit = fa.fit(fa.Moments.from_covariance(matrix, 1000), 1)
    found = fa.identify(fit)
    assert (found.status, len(found.solutions)) == ("global", 1)
    assert "1 other solution with different moments" in " ".join(found.explanation)
    assert fit.standard_errors().uniquenesses.isna().all()


def test_too_few_rows_are_not_a_surplus_factor():
    sound = standard(np.kron(np.eye(3), np.full((3, 1), 0.7)))
    found = [fa.identify(fa.fit(sound.simulate(60, seed), 3)) for seed in range(6)]
    assert not any(one.overfactored for one in found)
    assert any(one.too_few_rows and "N is too small" in str(one) for one in found)


def test_a_sound_fit_is_proved_without_a_search(hs_fit):
    fits = {"Anderson–Rubin": hs_fit, "three-indicator": fa.fit(HS, THREE)}
    for proof, fit in fits.items():
        found = fa.identify(fit)
        assert (found.status, found.equivalents.n_starts) == ("global", 0)
        assert proof in found.proof
        assert_allclose(found.solutions[0].covariance, fit.covariance)
