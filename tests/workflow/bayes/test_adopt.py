import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from tests.helpers import HS, SCHOOLS, THREE, dense_rows, with_gaps

DRAWS = ("chain", "draw")
SHAPE = (2, 30)
RNG = np.random.default_rng(0)
PATTERN = np.tile(np.eye(3), (3, 1))  # not in blocks, so that a text would reorder the variables
PHI = np.array([[1, 0.5, 0.2], [0.5, 1, 0.3], [0.2, 0.3, 1]])
SIGNS = RNG.choice([-1.0, 1.0], (*SHAPE, 1, 3)) * np.eye(3)
TURNS = stats.ortho_group.rvs(3, 60, RNG).reshape(*SHAPE, 3, 3)
UNITS = np.linspace(1, 3, 9)
LOADINGS = UNITS[:, None] * (0.8 * PATTERN + 0.02 * RNG.normal(size=(*SHAPE, 9, 3)))
PSI = UNITS**2 * (0.4 + 0.02 * RNG.normal(size=(*SHAPE, 9)))
MEAN = 5 + 0.02 * RNG.normal(size=(*SHAPE, 9))
NOISE = np.triu(0.02 * RNG.normal(size=(*SHAPE, 3, 3)), 1)
PHIS = PHI + NOISE + NOISE.mT


def simulated(correlation):
    truth = fa.Parameters(0.8 * PATTERN @ np.linalg.cholesky(correlation), np.full(9, 0.4))
    rows = 5 + UNITS * truth.point.simulate(300, np.random.default_rng(1))
    return pd.DataFrame(rows, index=np.arange(300)[::-1] + 10, columns=HS.columns)


ROWS, CORRELATED = simulated(np.eye(3)), simulated(PHI)


def own_tree(**variables):
    return az.from_dict({"posterior": variables})


def covariances(loadings, phi=None):
    common = loadings @ loadings.mT if phi is None else loadings @ phi @ loadings.mT
    return common + PSI[..., None] * np.eye(9)


def use_every_tool(adopted):
    assert fa.diagnose(adopted).rhat < 1.2
    assert fa.factor_scores(adopted).notnull().all()
    assert fa.predictive_checks(adopted, draws=20).kurtosis_ratio > 0
    assert len(fa.reliability(adopted))
    for plot in (fa.plots.loadings, fa.plots.intervals, fa.plots.orbit, fa.plots.ridge):
        plot(adopted)
    plt.close("all")
    assert not fa.identify(adopted).unidentified


def test_any_names_and_orders_of_dims(tmp_path):
    order = RNG.permutation(9)
    posterior = xr.Dataset(
        {
            "W": ((*DRAWS, "test", "k"), LOADINGS @ TURNS),
            "noise": ((*DRAWS, "test"), PSI),
            "mu": ((*DRAWS, "test"), MEAN),
        },
        {"test": HS.columns.tolist(), "chain": [3, 4], "draw": np.arange(30)},
    )
    tree = xr.DataTree.from_dict({"posterior": posterior.isel(test=order).transpose()})
    tree["log_prior"] = -(posterior[["W"]] ** 2) / 2
    table = ROWS.assign(note="not a number")
    adopted = fa.adopt(tree, table, loadings="W", uniquenesses="noise", mean="mu")
    assert_allclose(fa.covariance_draws(adopted), covariances(LOADINGS))
    assert_allclose(adopted.posterior["loadings"].mean(DRAWS), fa.fit(ROWS, 3).loadings, atol=0.4)
    assert adopted.posterior["loadings"].std(DRAWS).max() < 0.1
    expected = dense_rows(ROWS, MEAN[1, 2], covariances(LOADINGS)[1, 2])
    assert_allclose(adopted.log_likelihood["y"].sel(chain=4, draw=2), expected)
    use_every_tool(adopted)
    fa.save(fa.rotate(adopted, "oblimin"), tmp_path / "adopted.nc")
    assert_allclose(fa.covariance_draws(fa.load(tmp_path / "adopted.nc")), covariances(LOADINGS))
    with pytest.raises(ValueError, match="priors"):
        fa.extend(adopted, "log_prior")
    with pytest.warns(FutureWarning, match="DataTree.ds"):  # which ArviZ itself uses
        assert (az.psense(adopted, var_names="standardized")["standardized"] > 0).all()


@pytest.mark.parametrize("data", [CORRELATED, CORRELATED.to_numpy()])
def test_zeros_and_correlated_factors(data):
    loadings = LOADINGS * PATTERN
    tree = own_tree(L=loadings @ SIGNS, psi=PSI, Phi=SIGNS @ PHIS @ SIGNS)
    adopted = fa.adopt(tree, data, loadings="L", uniquenesses="psi", factor_correlation="Phi")
    assert_allclose(adopted.posterior["loadings"], loadings)
    assert_allclose(adopted.posterior["factor_correlation"], PHIS)
    assert_allclose(adopted.posterior["mean"][0, 0], CORRELATED.mean())
    use_every_tool(adopted)
    with pytest.raises(ValueError, match="zero loadings"):
        fa.rotate(adopted)


def test_markers_equalities_and_factor_variances_are_kept():
    loadings, variances = LOADINGS * PATTERN, RNG.uniform(0.6, 0.7, (*SHAPE, 3, 1))
    loadings[..., :3, :] = np.eye(3)
    loadings[..., 6, 0] = loadings[..., 3, 0]
    phi = PHIS * np.sqrt(variances * variances.mT)
    tree = own_tree(loadings=loadings, uniquenesses=PSI, factor_correlation=phi)
    adopted = fa.adopt(tree, CORRELATED)
    assert_allclose(fa.covariance_draws(adopted), covariances(loadings, phi))
    parameters = adopted.posterior["parameters"]
    assert parameters.sizes["parameter"] == 5 + 9 + 6 + 9
    assert_allclose(parameters.sel(parameter="F2 ~~ F2"), variances[..., 1, 0])


def test_a_pattern_of_uncorrelated_factors():
    adopted = fa.adopt(own_tree(loadings=LOADINGS * PATTERN @ SIGNS, uniquenesses=PSI), ROWS)
    assert_allclose(adopted.posterior["loadings"], LOADINGS * PATTERN)


def test_factors_without_zeros_are_kept_if_they_correlate_or_on_request():
    tree = own_tree(loadings=LOADINGS @ SIGNS, uniquenesses=PSI, Phi=SIGNS @ PHIS @ SIGNS)
    adopted = fa.adopt(tree, CORRELATED, factor_correlation="Phi")
    assert_allclose(adopted.posterior["loadings"], LOADINGS)
    assert_allclose(fa.covariance_draws(adopted), covariances(LOADINGS, PHIS))
    assert_allclose(fa.covariance_draws(fa.rotate(adopted)), covariances(LOADINGS, PHIS))
    sparse = fa.adopt(tree, ROWS, symmetry="permutations").posterior["loadings"]
    assert_allclose(np.sort(sparse), np.sort(LOADINGS))


@pytest.mark.filterwarnings("ignore:Left out 1 observation")
def test_a_mean_that_differs_by_row():
    shift = np.outer(RNG.exponential(size=300) ** 2, [4, 4, 0, 0, 0, 0, 0, 0, -4])
    means = MEAN[..., None, :] + shift * RNG.normal(1, 0.002, (*SHAPE, 1, 1))
    rows = (ROWS + shift).mask(np.isnan(with_gaps(ROWS, 0.03)))
    rows.iloc[5] = np.nan
    tree = own_tree(loadings=LOADINGS, uniquenesses=PSI, mu=means.mT)
    adopted, kept = fa.adopt(tree, rows, mean="mu"), np.arange(300) != 5

    expected = dense_rows(rows[kept], means[1, 2, kept], covariances(LOADINGS)[1, 2])
    assert_allclose(adopted.log_likelihood["y"][1, 2], expected)
    replicates = adopted.posterior_predictive["y"].mean(DRAWS)
    assert np.abs((replicates - 5 - shift[kept]) / UNITS).max() < 0.7
    assert not fa.predictive_checks(adopted).concerns
    with pytest.raises(ValueError, match="any mean"):
        fa.adopt(tree, rows)

    plain = fa.adopt(tree, rows - shift, mean=MEAN.mean(axis=(0, 1)))
    scores, without = (fa.factor_scores(x).mean(DRAWS) for x in (adopted, plain))
    assert np.abs(scores - without).max() < 0.5
    some = fa.factor_scores(adopted, rows.iloc[[9, 7]]).mean(DRAWS)
    assert np.abs(some - without).max() < 0.5
    with pytest.raises(ValueError, match="differs between observations"):
        fa.factor_scores(adopted, rows.iloc[:3] + 1)
    use_every_tool(adopted)


def test_the_draws_of_build_model_in_groups():
    model = fa.FactorModel(THREE + "x1 ~~ x9", group="school", equal=["loadings", "intercepts"])
    built = fa.build_model(SCHOOLS, model)
    names = [variable.name for variable in built.deterministics]
    outputs = built.replace_rvs_by_values(built.deterministics)
    values = built.compile_fn(
        outputs, inputs=built.value_vars, mode="FAST_COMPILE", on_unused_input="ignore"
    )
    start, logp = built.initial_point(), built.compile_logp(built.observed_RVs, mode="FAST_COMPILE")
    points = [{k: x + 0.05 * RNG.normal(size=x.shape) for k, x in start.items()} for _ in range(4)]
    draws = {name: np.array([x]) for name, x in zip(names, zip(*map(values, points)))}
    coords, dims = pm.backends.arviz.coords_and_dims_for_inferencedata(built)
    tree = az.from_dict({"posterior": draws}, coords=coords, dims=dims)

    adopted = fa.adopt(tree, SCHOOLS, model=model)
    assert_allclose(adopted.log_likelihood["y"].sum("row")[0], [logp(x) for x in points])
    with pytest.raises(ValueError, match="as you gave to build_model"):
        fa.adopt(tree, SCHOOLS.assign(x1=2 * SCHOOLS["x1"]), model=model)
    with pytest.raises(ValueError, match="model="):
        fa.adopt(tree, SCHOOLS)


@pytest.mark.parametrize(
    "data, options, message",
    [
        (ROWS, {"loadings": "W"}, "has no 'W'"),
        (ROWS.iloc[:, :8], {}, "No dim of loadings matches"),
        (ROWS / ROWS.std(), {}, "as the model observed them"),
        (ROWS, {"mean": np.zeros((200, 9))}, "300 observations"),
        (ROWS, {"factor_correlation": np.linalg.cholesky(PHI)}, "Cholesky"),
        (fa.Moments.from_data(ROWS), {"mean": np.zeros((300, 9))}, "needs the raw data"),
    ],
)
def test_bad_input(data, options, message):
    groups = {
        "posterior": {"loadings": LOADINGS, "uniquenesses": PSI},
        "observed_data": {"y": ROWS.to_numpy()},
    }
    with pytest.raises(ValueError, match=message):
        fa.adopt(az.from_dict(groups), data, **options)


@pytest.mark.parametrize(
    "changed, message",
    [
        ({"uniquenesses": np.sqrt(PSI / UNITS**2)}, "standard deviations"),
        ({"uniquenesses": UNITS**2 / PSI}, "precisions"),
        ({"loadings": 9 * LOADINGS, "uniquenesses": 30 * PSI}, "unlike the data's"),
        ({"loadings": LOADINGS / 30, "uniquenesses": PSI / 900}, "unlike the data's"),
        ({"loadings": np.sort(LOADINGS / UNITS[:, None], axis=-2)}, "unlike the data's"),
    ],
)
@pytest.mark.parametrize("nu", [None, 30])
def test_a_covariance_unlike_that_of_the_data_is_refused(changed, message, nu):
    draws = {"loadings": LOADINGS / UNITS[:, None], "uniquenesses": PSI / UNITS**2}
    with pytest.raises(ValueError, match=message):
        fa.adopt(own_tree(**draws | changed), ROWS / UNITS, nu=nu)


@pytest.mark.parametrize("cuts", [[0], [-1.5, -0.5, 0.5, 1.5]])
@pytest.mark.parametrize("has_unit_variance", [False, True])
def test_a_probit_model_is_refused(cuts, has_unit_variance):
    answers = pd.DataFrame(np.digitize((ROWS - 5) / UNITS, cuts), columns=ROWS.columns)
    loadings = LOADINGS / UNITS[:, None]
    psi = 1 - (loadings**2).sum(axis=-1) if has_unit_variance else np.ones_like(PSI)
    groups = {"posterior": {"loadings": loadings, "uniquenesses": psi}}
    with pytest.raises(ValueError, match="probit"):
        fa.adopt(az.from_dict(groups | {"observed_data": {"y": answers.to_numpy()}}), answers + 1)


def test_a_normal_model_of_categories_may_fix_its_uniquenesses():
    answers = ((ROWS - 5) / UNITS).round().to_numpy()
    groups = {"posterior": {"loadings": LOADINGS / UNITS[:, None]}, "observed_data": {"y": answers}}
    assert "log_likelihood" in fa.adopt(az.from_dict(groups), answers, uniquenesses=1).children


@pytest.mark.filterwarnings("ignore:The chains did not mix")
@pytest.mark.parametrize("rows, k", [(ROWS, 1), (ROWS[:12], 3), ((ROWS > 5).astype(int), 1)])
def test_a_misfit_or_a_small_sample_is_no_reason_to_refuse(rows, k):
    tree = fa.sample(rows, fa.FactorModel(k, ordinal=False), draws=60, tune=100, progressbar=False)
    assert_allclose(fa.covariance_draws(fa.adopt(tree, rows)), fa.covariance_draws(tree))


def test_one_uniqueness_for_variables_of_unlike_scales_is_only_a_misfit():
    """The maximum-likelihood point of probabilistic PCA is known in closed form."""
    rows = ROWS * np.geomspace(1, 100, 9)
    values, vectors = np.linalg.eigh(rows.cov(ddof=0))
    psi, rng = values[:-1].mean(), np.random.default_rng(0)
    loadings = vectors[:, -1:] * np.sqrt(values[-1] - psi) * rng.normal(1, 0.02, (*SHAPE, 9, 1))
    tree = own_tree(loadings=loadings, uniquenesses=psi * rng.normal(1, 0.02, SHAPE))
    assert "log_likelihood" in fa.adopt(tree, rows).children
