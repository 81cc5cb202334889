"""Matrices that are held by their groups' blocks give what the dense ones do."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space
from scipy.sparse import csr_array, issparse

import fa_pymc as fa
from fa_pymc.optimize import blocks
from fa_pymc.optimize.blocks import SHARED, diagonalize
from fa_pymc.optimize.stationary import Kind, examine
from fa_pymc.spec import table as tables

TWO = "f =~ x0 + x1 + x2\ng =~ x3 + x4 + x5"
ITEMS = [f"x{i}" for i in range(6)]


def bordered(rng):
    """An indefinite matrix, in which one group's block is singular by itself; and its owners."""
    owners = rng.permutation(np.repeat([SHARED, 0, 1, 2], [2, 3, 4, 2]))
    is_joined = (owners[:, None] == owners) | (np.minimum.outer(owners, owners) == SHARED)
    half = rng.standard_normal(is_joined.shape) * is_joined
    matrix = half + half.T
    matrix[np.ix_(owners == 2, owners == 2)] = 1
    return matrix, owners


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("n_held", [0, 3])
def test_the_axes_have_the_inverse_and_the_signs_of_the_eigenvalues(seed, n_held):
    matrix, owners = bordered(rng := np.random.default_rng(seed))
    held = [rng.standard_normal(11) * np.isin(owners, [SHARED, group]) for group in (0, 1, SHARED)]
    held = np.array(held)[:n_held]
    allowed = null_space(held) if n_held else np.eye(11)
    within = allowed.T @ matrix @ allowed
    values, vectors, of_axes = diagonalize(csr_array(matrix), owners, held)
    vectors = vectors.toarray()
    inverse = allowed @ np.linalg.inv(within) @ allowed.T
    assert_allclose(vectors / values @ vectors.T, inverse, atol=1e-8)
    assert_allclose(np.sign(values), np.sign(np.linalg.eigvalsh(within)))
    assert not vectors[(owners[:, None] != of_axes) & (of_axes != SHARED)].any()


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(0), 600
    factors = rng.standard_normal((n, 2)) + 0.6 * rng.standard_normal((n, 1))
    values = 0.7 * factors.repeat(3, axis=1) + 0.7 * rng.standard_t(8, (n, 6))
    values[:200, 1] += 0.6
    number = np.arange(n)
    return pd.DataFrame(values, columns=ITEMS).assign(
        group=number // 200, nested=number // 4, spanning=number % 50
    )


def both_ways(monkeypatch, compute):
    dense = compute()
    monkeypatch.setattr(blocks, "FEW_PARAMETERS", 0)
    monkeypatch.setattr(tables, "SPARSE_ENTRIES", 0)
    for found, expected in zip(compute(), dense):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("extra", "options", "cluster"),
    [
        ("x1 ~~ c(a, b, c)*x4\nacross := a - b * c\nwithin := a^2", {}, None),
        ("", {"equal": ["loadings", "intercepts"]}, "nested"),
        ("", {"equal": ["loadings"]}, "spanning"),
        ("", {"equal": ["loadings"], "family": "student"}, None),
        ("f ~ 1", {"equal": ["loadings"]}, None),  # which is not identified
    ],
)
def test_a_fit_by_blocks_is_the_dense_one(monkeypatch, rows, extra, options, cluster):
    def compute():
        model = fa.FactorModel(f"{TWO}\n{extra}", group="group", **options)
        fit = fa.fit(rows, model, cluster=cluster, n_starts=1)
        is_sparse = issparse(fit.estimate.inverse_expected.directions)
        assert is_sparse == (blocks.FEW_PARAMETERS == 0) or "family" in options
        tests = fit.modification_indices().sort_values(["group", "lhs", "op", "rhs"])
        found = fa.identify(fit)
        errors = fit.table()["se"], fit.table(robust=False)["se"]
        figures = [fit.log_likelihood, fit.indices.chi_square_scaled, len(found.directions)]
        return *errors, tests["mi"], found.spectrum, figures

    both_ways(monkeypatch, compute)


def test_one_groups_singular_factors_are_examined_by_blocks(monkeypatch, rows):
    chosen = rows["group"] == 1  # whose factors have free variances, so that its edge is curved
    noise = np.random.default_rng(1).standard_normal((chosen.sum(), 3))
    twins = rows.copy()
    twins.loc[chosen, ITEMS[3:]] = rows.loc[chosen, ITEMS[:3]].to_numpy() + noise

    def compute():
        fit = fa.fit(twins, fa.FactorModel(TWO, group="group", equal=["loadings"]), n_starts=1)
        problem, theta = fit.problem, fit.theta
        found, units = examine(problem, theta), problem.natural_units(theta)
        assert found.kind == Kind.BOUNDARY_MAXIMUM
        bend = problem.boundary.edge_curvature(theta, problem.log_density(theta)[1], units)
        assert issparse(bend) == (blocks.FEW_PARAMETERS == 0)
        errors = fit.table().query("op != '~~' or lhs == rhs")["se"]  # f ~~ g is on the edge
        assert errors.notna().all()
        return fit.log_likelihood, theta, errors

    both_ways(monkeypatch, compute)


@pytest.mark.parametrize("family", ["normal", "student"])
def test_a_factor_that_two_others_span_has_the_errors_of_its_exact_regression(rows, family):
    values, noise = rows[ITEMS].to_numpy(), np.random.default_rng(1).standard_normal((len(rows), 3))
    sums = values[:, :3] + values[:, 3:] + 2 * noise
    table, errors = rows[ITEMS].assign(y0=sums[:, 0], y1=sums[:, 1], y2=sums[:, 2]), []
    for extra in ("", "h ~ f + g\nh ~~ 0*h"):
        model = fa.FactorModel(f"{TWO}\nh =~ y0 + y1 + y2\n{extra}", family=family)
        errors.append(fa.fit(table, model, n_starts=1).table().query("op == '=~'")["se"].to_numpy())
    assert_allclose(*errors, rtol=1e-4)


def test_ordinal_invariance_by_blocks_is_the_dense_one(monkeypatch, rows):
    answers = rows.assign(**{item: np.digitize(rows[item], [-0.8, 0, 0.8]) for item in ITEMS})

    def compute():
        table = fa.invariance(answers, fa.FactorModel(TWO, ordinal=True), "group")
        assert table.attrs["differing"]
        return table.select_dtypes(float), [one["mi"] for one in table.attrs["differing"]]

    both_ways(monkeypatch, compute)


def test_a_saved_fit_keeps_a_sparse_sandwich(monkeypatch, rows, tmp_path):
    monkeypatch.setattr(blocks, "FEW_PARAMETERS", 0)
    fit = fa.fit(rows, fa.FactorModel(TWO, group="group", equal=["loadings"]))
    fa.save(fit, tmp_path / "fit.nc")
    loaded = fa.load(tmp_path / "fit.nc")
    assert issparse(loaded.estimate.row_sums["score_covariance"])
    assert_allclose(loaded.table()["se"], fit.table()["se"])
