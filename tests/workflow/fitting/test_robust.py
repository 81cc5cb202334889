import json
import pickle
import tracemalloc
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fa_pymc as fa
from fa_pymc.families.normal import row_sums
from fa_pymc.inference.indices import scaled_difference
from fa_pymc.io.files import read_source
from fa_pymc.io.layout import ReadOptions
from tests.helpers import HS, dense_rows, numeric_jacobian, random_parameters, with_gaps

REFERENCE = Path(__file__).parents[2] / "reference"
LAVAAN = json.loads((REFERENCE / "robust.json").read_text())
TEXT = "visual =~ x1 + x2 + x3\n verbal =~ x4 + x5 + x6\n speed =~ x7 + x8 + x9"
SCALAR = fa.FactorModel(TEXT, group="school", equal=["loadings", "intercepts"])
ROW, COLUMN = np.arange(1, 302)[:, None], np.arange(1, 10)
SKEWED = np.exp(HS / 2)
GAPPY = SKEWED.mask((ROW * (COLUMN + 1) + COLUMN**2) % 11 == 0)
OTHERS = {
    "w": 0.25 + (ROW[:, 0] % 7) ** 2 / 8,
    "school": fa.datasets.holzinger_swineford(covariates=True)["school"],
}
MEASURES = {
    "chisq": "chi_square",
    "chisq.scaled": "chi_square_scaled",
    "chisq.scaling.factor": "scaling_factor",
    "cfi.scaled": "cfi_scaled",
    "tli.scaled": "tli_scaled",
    "rmsea.scaled": "rmsea_scaled",
    "rmsea.ci.lower.scaled": "rmsea_scaled_lower",
    "rmsea.ci.upper.scaled": "rmsea_scaled_upper",
}


def robust_figures(fit):
    return np.append(fit.table()["se"], [fit.indices.chi_square_scaled, fit.indices.cfi_scaled])


def assert_measures(fit, case):
    ours = [getattr(fit.indices, name) for name in MEASURES.values()]
    assert_allclose(ours, [case["measures"][name] for name in MEASURES], rtol=1e-3)
    assert_allclose(fit.log_likelihood, case["measures"]["logl"], atol=1e-3)


@pytest.mark.parametrize(
    "case, rows, model, weights",
    [
        ("plain", HS, TEXT, None),
        ("skewed", SKEWED, TEXT, None),
        ("gappy", GAPPY, TEXT, None),
        ("weighted", SKEWED, TEXT, "w"),
        ("weighted_gappy", GAPPY, TEXT, OTHERS["w"]),
        ("scalar", SKEWED, SCALAR, None),
        ("weighted_scalar", SKEWED, SCALAR, "w"),
        ("gappy_scalar", GAPPY, SCALAR, None),
    ],
)
def test_errors_and_scaled_tests_are_those_of_mlr(case, rows, model, weights):
    fit = fa.fit(rows.assign(**OTHERS), model, weights=weights)
    assert_measures(fit, LAVAAN[case])
    theirs = pd.DataFrame({"group": 1} | LAVAAN[case]["table"])
    ours = fit.table().assign(group=lambda table: pd.factorize(table["group"])[0] + 1)
    both = ours.merge(theirs, on=["lhs", "op", "rhs", "group"], validate="1:1")
    assert len(both) == len(ours)
    assert_allclose(both["estimate"], both["est"], rtol=1e-3, atol=1e-3)
    assert_allclose(both["se_x"], both["se_y"], rtol=2e-3)


def test_rotated_errors_are_those_of_mlr():
    fit, theirs = fa.fit(SKEWED, 3, rotation="oblimin"), pd.DataFrame(LAVAAN["oblimin"]["table"])
    assert_measures(fit, LAVAAN["oblimin"])
    loadings = theirs.query("op == '=~'")
    ours = np.argsort(np.abs(fit.loadings.to_numpy().ravel()))
    expected = loadings["se"].to_numpy()[np.argsort(np.abs(loadings["est"].to_numpy()))]
    # lavaan differentiates its whole rotation numerically, which leaves two or three digits.
    assert_allclose(fit.standard_errors().loadings.to_numpy().ravel()[ours], expected, rtol=1e-2)


def test_scaled_difference_is_lavaans():
    rows = SKEWED.assign(**OTHERS)
    general = fa.fit(rows, fa.FactorModel(TEXT, group="school")).indices
    restricted = fa.fit(rows, SCALAR).indices
    assert_allclose(scaled_difference(restricted, general), LAVAAN["difference"], rtol=1e-3)
    assert np.isnan(scaled_difference(general, restricted))


def test_sandwich_is_the_dense_formula():
    rows = with_gaps(HS.iloc[:40, 3:6], 0.1)
    fit = fa.fit(rows, 1)

    def by_row(theta):
        return dense_rows(rows, theta[6:], np.outer(theta[:3], theta[:3]) + np.diag(theta[3:6]))

    theta = np.concatenate([fit.loadings["F1"], fit.uniquenesses, fit.mean])
    scores = numeric_jacobian(by_row, theta)
    hessian = numeric_jacobian(lambda at: numeric_jacobian(by_row, at, 1e-4).sum(1), theta, 1e-4)
    errors = fit.standard_errors()
    ours = np.concatenate([errors.loadings["F1"], errors.uniquenesses, errors.mean])
    assert_allclose(ours, np.linalg.norm(np.linalg.solve(hessian, scores), axis=1), rtol=1e-4)


def test_closed_form_for_many_parameters_agrees_with_the_matrices(monkeypatch):
    rows = random_parameters(12, 2, 0)
    rows = rows.simulate(4000, random_seed=1) - rows.mean
    rows = rows * np.sqrt(8 / np.random.default_rng(2).chisquare(8, (4000, 1)))
    dense = fa.fit(rows, 2).indices.scaling_factor
    monkeypatch.setattr(row_sums, "FEW_PARAMETERS", 0)
    assert dense > 1.2
    assert_allclose(fa.fit(rows, 2).indices.scaling_factor, dense, rtol=5e-3)


def test_moments_get_normal_theory_and_say_so():
    from_rows, from_moments = fa.fit(SKEWED, 3), fa.fit(fa.Moments.from_data(SKEWED), 3)
    normal = from_rows.standard_errors(robust=False)
    assert_allclose(from_moments.standard_errors().loadings, normal.loadings)
    assert "Huber–White" in str(from_rows.standard_errors())
    assert "normal theory" in normal.method
    assert "need the raw data" in from_moments.standard_errors().method
    assert np.isnan(from_moments.indices.chi_square_scaled)
    assert "No scaled test: it needs the raw data" in str(from_moments.indices)
    assert "normal theory" in fa.load(REFERENCE / "format_1_fit.nc").standard_errors().method
    narrow, wide = (fa.reliability(from_rows, robust=robust) for robust in (False, True))
    assert not np.allclose(narrow["omega_lower"], wide["omega_lower"], atol=2e-3)


@pytest.mark.parametrize("model, ddof", [(3, 0), (TEXT, 1)])
def test_a_correlation_matrix_has_the_errors_of_standardised_estimates(model, ddof, tmp_path):
    fit = fa.fit(fa.Moments.from_covariance(HS.corr(), 301, ddof=ddof), model)
    fa.save(fit, tmp_path / "fit.nc")
    expected = fa.fit(HS, model).standard_errors(robust=False).standardized()
    shrinkage = (301 - ddof) / 301
    for errors in (fit.standard_errors(), fa.load(tmp_path / "fit.nc").standard_errors()):
        assert "correlation matrix" in errors.method
        assert_allclose(errors.loadings, expected.loadings * np.sqrt(shrinkage), rtol=1e-4)
        assert_allclose(errors.uniquenesses, expected.uniquenesses * shrinkage, rtol=1e-4)
        assert_allclose(errors.standardized().loadings, expected.loadings, rtol=1e-4)


@pytest.mark.parametrize("as_frame", [False, True])
def test_changing_the_data_changes_nothing(as_frame):
    values, weights = SKEWED.to_numpy(copy=True), OTHERS["w"].copy()
    expected = robust_figures(fa.fit(values, 3, weights=weights))
    fit = fa.fit(pd.DataFrame(values, copy=False) if as_frame else values, 3, weights=weights)
    values[:100], weights[:] = 0, 1
    assert_allclose(robust_figures(fit), expected)


@pytest.mark.parametrize(
    "rows, model, weights",
    [
        (SKEWED, 3, None),
        (GAPPY.assign(**OTHERS), SCALAR, "w"),
        (SKEWED * np.repeat([-1, 1, -1], 3), np.repeat(np.eye(3, dtype=bool), 3, axis=0), None),
        (SKEWED.assign(x1=-SKEWED["x1"]), fa.FactorModel(TEXT, unit_variance=True), None),
        (random_parameters(30, 1, 0).simulate(25), 1, None),
    ],
)
def test_saved_and_pickled_fits_keep_their_errors(rows, model, weights, tmp_path):
    fa.save(fa.fit(rows, model, weights=weights), tmp_path / "fit.nc")
    pickled = pickle.dumps(fa.fit(rows, model, weights=weights))
    fit = fa.fit(rows, model, weights=weights)
    for kept in (fa.load(tmp_path / "fit.nc"), pickle.loads(pickled)):
        assert_allclose(robust_figures(kept), robust_figures(fit), rtol=1e-6)
        assert kept.data.describe() == fit.data.describe()
        if isinstance(model, int):
            turned = [robust_figures(fa.rotate(each, "promax")) for each in (kept, fit)]
            assert_allclose(*turned, rtol=1e-6)


def test_what_is_saved_does_not_grow_with_the_rows(tmp_path):
    sizes = []
    for n in (2_000, 20_000):
        fit = fa.fit(random_parameters(6, 1, 0).simulate(n), 1)
        fa.save(fit, tmp_path / "fit.nc")
        sizes.append([(tmp_path / "fit.nc").stat().st_size, len(pickle.dumps(fit))])
    assert_allclose(*sizes, rtol=0.01)


@pytest.mark.parametrize("model, weights", [(3, None), (TEXT, "w")])
def test_dask_gives_the_same_and_needs_its_files_no_longer(model, weights, tmp_path):
    rows = GAPPY if weights is None else GAPPY.assign(**OTHERS)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    fit = fa.fit(dd.read_csv(tmp_path / "rows.csv", blocksize=12_000), model, weights=weights)
    (tmp_path / "rows.csv").unlink()
    expected = robust_figures(fa.fit(rows, model, weights=weights))
    assert_allclose(robust_figures(fit), expected, rtol=1e-5)


def test_rows_that_differ_between_readings_are_refused():
    rng = np.random.default_rng(0)
    rows = da.from_array(HS.to_numpy(), chunks=100).map_blocks(lambda x: x + rng.random(x.shape))
    with pytest.raises(ValueError, match="changed between two readings"):
        fa.fit(rows, 1)


def test_a_mapped_file_is_not_copied(tmp_path):
    np.save(tmp_path / "rows.npy", random_parameters(4, 1, 0).simulate(300_000))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    tracemalloc.start()
    fit = fa.fit(rows, 1)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < rows.nbytes / 5
    assert_allclose(fit.indices.scaling_factor, 1, atol=0.01)


@settings(max_examples=3, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), unit=st.floats(1e-3, 1e3))
def test_whole_weights_give_the_estimates_of_repeated_rows(seed, unit):
    times = np.random.default_rng(seed).integers(0, 4, 301)
    weighted = fa.fit(GAPPY, TEXT, weights=unit * times)
    repeated = fa.fit(GAPPY.loc[GAPPY.index.repeat(times)], TEXT)
    assert_allclose(weighted.covariance, repeated.covariance, rtol=1e-5)
    assert weighted.n_obs == np.count_nonzero(times)
    assert weighted.moments.n_missing == GAPPY[times > 0].isna().sum(axis=None)


def test_weights_follow_their_index_and_are_no_variable():
    weights = pd.Series(OTHERS["w"], HS.index)
    by_name = fa.fit(HS.assign(w=weights), 3, weights="w")
    assert by_name.names == tuple(HS.columns)
    assert "sampling weights" in str(by_name)
    assert_array_equal(fa.fit(HS, 3, weights=weights[::-1]).loadings, by_name.loadings)


@pytest.mark.parametrize(
    "data, options, message",
    [
        (HS, {"weights": "x10"}, "no column 'x10'"),
        (HS.to_numpy(), {"weights": "w"}, "no column names"),
        (HS, {"weights": np.ones(300)}, "301 observations"),
        (HS, {"weights": np.append(np.ones(300), -1)}, "not negative"),
        (HS, {"weights": np.append(np.ones(300), np.nan)}, "1 observation had"),
        (HS, {"weights": np.zeros(301)}, "at least two observations"),
        (HS, {"weights": ["a"] * 301}, "must be numbers"),
        (HS, {"weights": pd.Series(1.0, range(1000, 1301))}, "another index"),
        (fa.Moments.from_data(HS), {"weights": np.ones(301)}, "Give the raw data"),
        (HS, {"weights": np.ones(301), "priors": fa.Priors()}, "without priors"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        fa.fit(data, 1, **options)


def test_comparisons_of_models_use_the_scaled_difference():
    rows, free = SKEWED.assign(**OTHERS), fa.FactorModel(TEXT, group="school")
    table = fa.compare(rows, models={"free": free, "scalar": SCALAR}, loo=False)
    assert_allclose(table.loc["scalar", "chi_square_diff_scaled"], LAVAAN["difference"], rtol=1e-3)
    ladder, expected = fa.invariance(rows, free), LAVAAN["scalar"]["measures"]["chisq.scaled"]
    assert_allclose(ladder.loc["scalar", "chi_square_scaled"], expected, rtol=1e-3)
    assert "scaled difference tests" in ladder.attrs["verdict"][2]


def test_a_streamed_file_has_robust_errors_and_is_needed_no_longer(tmp_path, monkeypatch):
    monkeypatch.setattr("fa_pymc.io.files.CHUNK_CELLS", 500)
    rows = SKEWED.mask(np.eye(*SKEWED.shape, dtype=bool))
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    source = read_source(path, ReadOptions())
    fit, expected = fa.fit(source.data, TEXT), fa.fit(rows, TEXT)
    path.unlink()
    assert source.rows is None and "Huber–White" in fit.standard_errors().method
    assert_allclose(fit.table()["se"], expected.table()["se"], rtol=1e-5)
    assert_allclose(fit.indices.chi_square_scaled, expected.indices.chi_square_scaled, rtol=1e-5)


def test_comparisons_take_weights():
    rows = SKEWED.assign(**OTHERS)
    table = fa.compare(rows, models={"text": TEXT, "one": 1}, weights="w", loo=False)
    expected = fa.fit(rows, TEXT, weights="w").indices.chi_square_scaled
    assert_allclose(table.loc["text", "chi_square_scaled"], expected)
    ladder = fa.invariance(rows, TEXT, "school", weights="w")
    assert_allclose(ladder.loc["scalar", "aic"], fa.fit(rows, SCALAR, weights="w").indices.aic)
    with pytest.raises(ValueError, match="loo=False"):
        fa.compare(SKEWED, [1], weights=rows["w"])


def test_skewed_rows_are_not_taken_for_more_factors():
    one, two = (
        fa.Parameters(0.7 * np.repeat(np.eye(k), 10 // k, axis=0), np.full(10, 0.5)) for k in (1, 2)
    )
    n_misled = 0
    for seed in range(6):
        table = fa.compare(np.exp(one.simulate(500, seed)), [1, 2], loo=False)
        assert table["recommended"][1]
        n_misled += table["bic"].idxmin() == 2
    assert n_misled >= 2
    assert fa.compare(np.exp(two.simulate(500)), [1, 2, 3], loo=False)["recommended"][2]
    assert "criterion" not in fa.compare(one.simulate(500), [1, 2], loo=False)


def test_a_weighted_fit_has_no_profile_interval():
    with pytest.raises(ValueError, match="standard_errors"):
        fa.profile(fa.fit(HS, 3, weights=np.linspace(1, 5, 301)), "x1")


def test_one_row_with_all_the_weight_is_refused():
    with pytest.raises(ValueError, match=r"size is only 1\.0"):
        fa.fit(HS, 3, weights=np.r_[1e6, np.ones(300)])


def test_parallel_analysis_allows_for_weights_and_sees_series():
    rng = np.random.default_rng(0)
    noise, weights = rng.standard_normal((600, 10)), rng.exponential(size=600) ** 2
    weighted, plain = fa.parallel_analysis(noise, weights=weights), fa.parallel_analysis(noise)
    covariance = np.cov(noise.T, aweights=weights)
    spreads = np.sqrt(np.diag(covariance))
    expected = np.linalg.eigvalsh(covariance / np.outer(spreads, spreads))
    assert_allclose(weighted.eigenvalues, expected[::-1])
    assert weighted.n_factors == 0 and weighted.eigenvalues[0] > plain.thresholds[0]
    assert not plain.doubt
    assert str(fa.parallel_analysis(noise.cumsum(axis=0))).startswith(
        "The observations are not independent"
    )
