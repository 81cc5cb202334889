import pickle
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize

import fa_pymc as fa
from fa_pymc.families.student.tails import MOST_NU, Distances
from tests.helpers import numeric_jacobian
from tests.workflow.student.cases import GAPS, GROUPED, MODELS, ROWS, TEXT, TRUTH, dense_t, student


@pytest.mark.parametrize("case", MODELS)
def test_log_likelihood_is_scipys(case):
    rows, model = MODELS[case]
    fit = fa.fit(rows, model)
    for label, view in (fit.groups or {None: fit}).items():
        own = rows if label is None else rows[rows["g"] == label].drop(columns="g")
        expected = dense_t(own, view.mean, view.covariance, view.nu).sum()
        assert_allclose(view.log_likelihood, expected, rtol=1e-10)
    assert fit.converged and 3 < fit.nu < 7
    assert fa.classify(fit).kind == fa.classify(fa.fit(rows, replace(model, family="normal"))).kind
    assert "Student t" in str(fit) and "by Student t theory" in " ".join(fit.summary().split())


def test_estimates_and_errors_are_those_of_a_dense_likelihood():
    rows = GAPS.iloc[:150, :3]
    fit = fa.fit(rows, student("f =~ a + b + c", unit_variance=True))

    def by_row(x):
        return dense_t(rows, x[6:9], np.outer(x[:3], x[:3]) + np.diag(x[3:6]), x[9])

    def scores(x):
        return numeric_jacobian(by_row, x, 1e-4)

    plain, robust = (fit.table(robust).query("se > 0") for robust in (False, True))
    x = plain["estimate"].to_numpy()
    assert_allclose(scores(x).sum(axis=1), 0, atol=1e-4)
    inverse = np.linalg.inv(-numeric_jacobian(lambda y: scores(y).sum(axis=1), x, 1e-3))
    assert_allclose(plain["se"], np.sqrt(inverse.diagonal()), rtol=1e-3)
    assert_allclose(robust["se"], np.linalg.norm(inverse @ scores(x), axis=1), rtol=1e-3)


def test_the_test_of_fit_is_against_the_saturated_t():
    rows, lower = GAPS.iloc[:150, :3], np.tril_indices(3)

    def loss(x):
        root = np.zeros((3, 3))
        root[lower] = x[3:9]
        return -dense_t(rows, x[:3], root @ root.T, np.exp(x[9])).sum()

    best = optimize.minimize(loss, np.r_[rows.median(), np.eye(3)[lower], 1.5]).fun
    fit = fa.fit(rows, student(0))
    assert_allclose(fit.indices.chi_square, 2 * (-best - fit.log_likelihood), atol=1e-4)
    assert fit.indices.cfi == pytest.approx(0, abs=1e-6)
    assert fit.indices.n_parameters == fa.fit(rows, 0).indices.n_parameters + 1
    assert_allclose(fa.fit(rows, student(1)).residuals, 0, atol=1e-4)


@pytest.mark.parametrize("size", [1e2, 1e6])
def test_outliers_do_not_move_the_estimates(size):
    spoilt = ROWS.copy()
    spoilt.iloc[:4] += size * np.random.default_rng(0).standard_normal((4, 6))
    fit = fa.fit(spoilt, student(TEXT))
    assert fit.converged and fit.is_proper
    clean = fa.fit(ROWS, student(TEXT))
    assert_allclose(fit.standardized().loadings, clean.standardized().loadings, atol=0.05)


def test_light_tails_give_the_normal_fit():
    rows = TRUTH.simulate(300)
    rows = rows[np.abs(rows - rows.mean(axis=0)).max(axis=1) < 2.2]
    fit, normal = fa.fit(rows, student(2)), fa.fit(rows, 2)
    assert fit.nu == MOST_NU and normal.nu == np.inf and "at its upper bound" in str(fit)
    assert_allclose(fit.loadings, normal.loadings, atol=1e-3)
    assert_allclose(fit.standard_errors().loadings, normal.standard_errors().loadings, rtol=0.01)
    assert np.isnan(fit.table()["se"].iloc[-1])


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.integers(0, 1000))
def test_units_and_order_change_nothing(seed):
    rng = np.random.default_rng(seed)
    units = 10 ** rng.uniform(-3, 3, 6)
    moved = (ROWS * units + 50 * units).sample(frac=1, random_state=seed)
    fit, other = fa.fit(ROWS, student(2)), fa.fit(moved, student(2))
    assert_allclose(other.nu, fit.nu, rtol=1e-6)
    assert_allclose(other.loadings, fit.loadings.mul(units, axis=0), rtol=1e-4)


@pytest.mark.parametrize("case", ["exploratory", "groups"])
def test_saved_and_pickled_fits_keep_everything_but_the_rows(case, tmp_path):
    fit = fa.fit(*MODELS[case])
    fa.save(fit, tmp_path / "t.nc")
    for again in (fa.load(tmp_path / "t.nc"), pickle.loads(pickle.dumps(fit))):
        assert again.problem.objective.rows == () and again.summary() == fit.summary()
        assert_allclose(again.table()["se"], fit.table()["se"], rtol=1e-6)
        assert_allclose(again.factor_scores(MODELS[case][0]), fit.factor_scores(MODELS[case][0]))


def test_rotations_and_scores():
    fit = fa.rotate(fa.fit(ROWS, student(2)), "oblimin")
    assert (fit.standard_errors().loadings > 0).all(axis=None)
    gain = np.linalg.solve(fit.covariance, fit.loadings @ fit.factor_correlation)
    assert_allclose(fit.factor_scores(ROWS), (ROWS - fit.mean) @ gain, atol=1e-8)
    assert fa.identify(fit).status == "global"


def test_verify_with_missing_values():
    checked = fa.verify(GAPS.iloc[:100, :4], student(1))
    assert checked.ok, checked
    assert "nu" in checked.gradient_errors.index


def test_verify_catches_a_wrong_constant(monkeypatch):
    right = Distances.log_density
    monkeypatch.setattr(Distances, "log_density", lambda own, nu: right(own, nu) + 1e-6)
    assert "contradicts" in str(fa.verify(ROWS.iloc[:100, :3], student(0)).failures)


def test_comparisons():
    models = {"normal": TEXT, "t": student(TEXT), "wider": student(TEXT + "\na ~~ d")}
    table = fa.compare(ROWS, models=models, loo=False)
    assert table.index[table["recommended"]].tolist() == ["t"]
    assert table.loc[["t", "normal"], "nested_in"].tolist() == ["wider", ""]
    assert fa.compare(ROWS, [1, 2], family="student", loo=False).index[0] == 2
    ladder = fa.invariance(GROUPED, student(TEXT), "g")
    assert (ladder["p_diff"].iloc[1:] > 0.001).all()


def test_build_model_has_the_t_density():
    import pymc as pm

    model = fa.build_model(GAPS, student(TEXT))
    assert "nu" in [variable.name for variable in model.free_RVs]
    names = ["mean", "loadings", "factor_correlation", "uniquenesses", "nu"]
    outputs = [*model.replace_rvs_by_values([model[name] for name in names]), model.observedlogp]
    function = pm.compile(model.value_vars, outputs, mode="FAST_COMPILE", on_unused_input="ignore")
    mean, loadings, phi, psi, nu, logp = function(**model.initial_point())
    assert_allclose(logp, dense_t(GAPS, mean, loadings @ phi @ loadings.T + np.diag(psi), nu).sum())


@pytest.mark.parametrize(
    "call",
    [
        lambda: fa.fit(fa.Moments.from_data(ROWS), student(1)),
        lambda: fa.fit(da.from_array(ROWS.to_numpy()), student(1)),
        lambda: fa.build_model(fa.Moments.from_data(ROWS), student(1)),
        lambda: fa.fit(ROWS > 0, student(1)),
    ],
)
def test_what_is_not_offered_is_refused(call):
    with pytest.raises(ValueError, match="family='student'"):
        call()


def test_a_spike_of_identical_rows_is_refused():
    with pytest.raises(ValueError, match=r"no maximum.*family='normal'"):
        fa.fit(ROWS.mul(np.arange(len(ROWS)) % 3 > 0, axis=0), student(1))
