import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import orthogonal_procrustes

import fa_pymc as fa
from fa_pymc.rotation.criteria import BIFACTOR, DEFAULTS
from tests.helpers import BFI, HS, R, permutation_to, random_parameters, standard

NAMES = [name for name in DEFAULTS if name not in ("target", *BIFACTOR)]
OPTIONS = {
    "crawford_ferguson": fa.Rotation("crawford_ferguson", kappa=0.2),
    "oblimin_gamma": fa.Rotation("oblimin", gamma=-0.5),
    "geomin_kaiser": fa.Rotation("geomin", normalize=True, epsilon=0.01),
}
FITS = {"hs": fa.fit(HS, 3), "bfi": fa.fit(BFI.dropna(), 5)}


@pytest.mark.parametrize("name", R["rotations"]["hs"])
@pytest.mark.parametrize("data", FITS)
def test_rotations_match_r(data, name):
    fit, expected = (
        fa.rotate(FITS[data], OPTIONS.get(name, name)).standardized(),
        R["rotations"][data][name],
    )
    order = permutation_to(fit.loadings, expected["loadings"])
    assert_allclose(fit.loadings @ order, expected["loadings"], atol=1e-3)
    assert_allclose(order.T @ fit.factor_correlation.to_numpy() @ order, expected["phi"], atol=1e-3)


@given(st.sampled_from([None, *NAMES]), st.integers(1, 4), st.integers(0, 50))
def test_no_rotation_changes_the_model(name, k, seed):
    rows = random_parameters(10, k, seed).simulate(200, seed)
    base = fa.fit(rows, k, rotation=None, n_starts=1)
    fit = fa.rotate(base, name)
    loadings, phi = fit.loadings.to_numpy(), fit.factor_correlation.to_numpy()
    assert_allclose(
        loadings @ phi @ loadings.T + np.diag(fit.uniquenesses), base.covariance, atol=1e-9
    )
    assert_allclose(fit.parameters.covariance, base.covariance, atol=1e-9)
    assert_allclose(fit.communalities, np.diag(loadings @ phi @ loadings.T))
    assert fit.indices == base.indices
    assert fit.heywood == base.heywood
    assert (fit.standardized().loadings.sum() > 0).all()
    assert fit.variance_explained["variance"].is_monotonic_decreasing
    assert_allclose(
        fit.variance_explained["variance"].sum(), fit.standardized().communalities.sum()
    )
    common = base.factor_scores(rows).to_numpy() @ base.loadings.to_numpy().T
    assert_allclose(fit.factor_scores(rows).to_numpy() @ loadings.T, common, atol=1e-8)


def test_unrotated_is_canonical():
    fit = fa.fit(HS, 3, rotation=None, priors=fa.Priors())
    gram = (fit.loadings.T / fit.uniquenesses @ fit.loadings).to_numpy()
    assert_allclose(gram, np.diag(gram.diagonal()), atol=1e-10)


def population(loadings, phi):
    common = loadings @ phi @ loadings.T
    return fa.Moments.from_covariance(common + np.diag(1 - common.diagonal()), 500)


def test_an_oblique_loading_above_one_is_no_heywood_case():
    loadings = np.array([[1.1, -0.3], *[[0.7, 0]] * 4, *[[0, 0.7]] * 4])
    phi = np.array([[1, 0.7], [0.7, 1]])
    target = np.where(loadings == 0, 0, np.nan)
    fit = fa.fit(population(loadings, phi), 2, rotation=fa.Rotation("target", target=target))
    assert_allclose(fit.loadings, loadings, atol=1e-6)
    assert_allclose(fit.factor_correlation, phi, atol=1e-6)
    assert not fit.heywood


@pytest.mark.parametrize("name", NAMES)
def test_zero_communality_and_an_empty_factor(name):
    loadings = np.vstack([np.kron(np.eye(2), [[0.8], [0.7], [0.6], [0.5]]), [0, 0]])
    data = fa.Moments.from_covariance(standard(loadings).covariance, 500)
    assert_allclose(fa.fit(data, 2, rotation=name).loadings.iloc[8], 0, atol=1e-7)
    assert np.isfinite(fa.fit(data, 3, rotation=name).loadings).all(axis=None)


def test_a_full_orthogonal_target_is_procrustes_matched_by_name():
    target = pd.DataFrame(np.kron(np.eye(3), np.ones((3, 1))) * [0.7, -0.7, 0.7], HS.columns)
    start = FITS["hs"].standardized().loadings.to_numpy()
    fit = fa.rotate(FITS["hs"], "target", target=target.iloc[::-1], oblique=False)
    assert_allclose(
        fit.standardized().loadings, start @ orthogonal_procrustes(start, target)[0], atol=1e-7
    )
