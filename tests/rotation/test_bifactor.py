import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.rotation.criteria import BIFACTOR
from fa_pymc.rotation.orientation import match
from tests.helpers import HS, permutation_to, standard

R = json.loads((Path(__file__).parents[1] / "reference/exploratory.json").read_text())
FIT = fa.fit(HS, 3)


@pytest.mark.parametrize("name", BIFACTOR)
def test_loadings_match_lavaan(name):
    ours, expected = fa.rotate(FIT, name, oblique=False).loadings, R["lavaan"][name]
    order = permutation_to(ours, expected)
    assert order[0, 0] == 1
    assert_allclose(ours @ order, expected, atol=1e-4)


@pytest.mark.parametrize(("name", "oblique"), [("bigeomin", True), ("biquartimin", False)])
def test_errors_are_those_of_refitting_a_perturbed_covariance(name, oblique):
    """The delta method through the whole estimator, with the Wishart covariance of S."""
    sigma, rotation = FIT.covariance.to_numpy(), fa.Rotation(name, oblique=oblique)
    root, step = np.linalg.cholesky(sigma), 1e-5

    def refit(S):
        return fa.fit(fa.Moments.from_covariance(S, 301), 3, rotation=rotation, n_starts=1)

    fit, variances = refit(sigma), 0
    for i, j in zip(*np.triu_indices(9)):
        change = np.outer(root[:, i], root[:, j])
        change = (change + change.T) / np.sqrt(301 * (1 + (i == j)))
        variances += ((refit(sigma + step * change).loadings - fit.loadings) / step) ** 2
    assert_allclose(fit.standard_errors().loadings, np.sqrt(variances), rtol=0.01)
    assert (fit.factor_correlation.iloc[0, 1:] == 0).all()
    assert_allclose(fit.parameters.covariance, refit(sigma).covariance, atol=1e-9)


@pytest.mark.parametrize("kind", ["oblique", "orthogonal"])
@pytest.mark.parametrize("name", BIFACTOR)
def test_loadings_match_gparotation(name, kind):
    rotation = fa.Rotation(name, oblique=kind == "oblique")
    ours = fa.fit(fa.datasets.harman74(), 4, rotation=rotation).standardized().loadings
    expected = R["gpa"][name][kind]["loadings"]
    assert_allclose(ours @ permutation_to(ours, expected), expected, atol=1e-3)


def test_a_weak_general_factor_stays_first():
    groups = np.kron(np.eye(3), np.ones((5, 1))) * [0.8, 0.7, 0.6]
    truth = np.column_stack([np.tile([0.1, 0.2, 0.3, 0.4, 0.5], 3), groups])
    data = fa.Moments.from_covariance(standard(truth).covariance, 500)
    fit = fa.fit(data, 4, rotation=fa.Rotation("bi-quartimin", oblique=False))
    assert fit.rotation.has_general_factor
    assert_allclose(fit.loadings, truth, atol=1e-4)
    swapped = truth[None][..., [1, 0, 2, 3]]
    assert match(swapped, truth)[0, 0, 0] == 0
    assert match(swapped, truth, fit.rotation)[0, 0, 0] == 1


def test_replicates_and_files_keep_the_general_factor(tmp_path):
    fit = fa.rotate(FIT, "bi-geomin")
    errors = fa.bootstrap(HS, 3, rotation="bi-geomin", n_replicates=40, random_seed=0)
    assert (errors.factor_correlation.iloc[0] == 0).all()
    assert 0.6 < np.median(errors.loadings / fit.standard_errors().loadings) < 1.6
    fa.save(fit, tmp_path / "fit.nc")
    loaded = fa.load(tmp_path / "fit.nc")
    assert loaded.rotation.method == "bigeomin"
    assert_allclose(loaded.loadings, fit.loadings)


def test_two_factors_are_too_few():
    with pytest.raises(ValueError, match="at least 3 factors"):
        fa.fit(HS, 2, rotation="biquartimin")


def test_draws_keep_the_general_factor(hs_posterior):
    draws = fa.rotate(hs_posterior, "bigeomin").posterior
    assert_allclose(draws.factor_correlation[..., 0, 1:], 0, atol=1e-10)
    middle = draws.loadings.median(["chain", "draw"])
    assert_allclose(middle, fa.rotate(FIT, "bigeomin").loadings, atol=0.15)
