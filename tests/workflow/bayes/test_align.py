import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa

DRAWS = ("chain", "draw")
RNG = np.random.default_rng(0)
PATTERN = np.kron(np.eye(3), np.ones((3, 1)))
SIMPLE = PATTERN * [0.5, 0.7, 0.9]
PHI = np.array([[1, 0.5, 0.2], [0.5, 1, 0.3], [0.2, 0.3, 1]])
NOISE = 0.02 * RNG.normal(size=(2, 40, 9, 3))
SIGNS = RNG.choice([-1.0, 1.0], (2, 40, 1, 3)) * np.eye(3)
TURNS = stats.ortho_group.rvs(3, 80, RNG).reshape(2, 40, 3, 3)


def posterior(dims=None, **variables):
    dims = {"L": ["indicator", "factor"]} | (dims or {})
    return az.from_dict({"posterior": variables}, coords={"factor": list("abc")}, dims=dims)


@pytest.mark.parametrize("phi_dims", [None, ["factor", "factor_bis"], ["factor", "other"]])
def test_zeros_mean_signs_only_and_phi_turns_on_both_axes(phi_dims):
    loadings = (SIMPLE + NOISE) * PATTERN
    tree = posterior(phi_dims and {"Phi": phi_dims}, L=loadings @ SIGNS, Phi=SIGNS @ PHI @ SIGNS)
    aligned = fa.align(tree, "L", also=["Phi"]).posterior
    assert_allclose(aligned["L"], loadings)
    assert_allclose(aligned["Phi"], np.broadcast_to(PHI, (2, 40, 3, 3)))
    with pytest.raises(ValueError, match="zero in every draw"):
        fa.align(tree, "L", rotation="quartimax")


def test_a_marker_keeps_its_sign():
    loadings = -(SIMPLE + NOISE) * PATTERN
    loadings[..., 0, 0] = 0.1
    aligned = fa.align(posterior(L=loadings), "L").posterior["L"]
    assert_allclose(aligned, loadings * [1, -1, -1])


def test_three_outcomes_on_three_factors_turn_on_one_axis():
    weights = RNG.normal(size=(3, 3))
    tree = posterior({"B": ["outcome", "factor"]}, L=(SIMPLE + NOISE) @ TURNS, B=weights @ TURNS)
    aligned = fa.align(tree, "L", also="B").posterior
    assert_allclose(aligned["B"].mean(DRAWS), weights[:, ::-1], atol=0.02)


def test_signs_and_permutations_only():
    loadings = SIMPLE + 0.2 + NOISE
    orders = np.eye(3)[RNG.permuted(np.tile(np.arange(3), (2, 40, 1)), axis=-1)]
    tree = posterior(L=loadings @ SIGNS @ orders)
    aligned = fa.align(tree, "L", symmetry="permutations").posterior
    assert_allclose(aligned["L"], loadings[..., ::-1])


def test_an_oblique_rotation_keeps_every_product():
    loadings = (SIMPLE + NOISE) @ np.linalg.cholesky(PHI) @ TURNS
    scores, weights = RNG.normal(size=(5, 3)) @ TURNS, RNG.normal(size=(2, 3)) @ TURNS
    tree = posterior(L=loadings, f=scores, b=weights)
    oblique = fa.align(tree, "L", scores="f", coefficients="b", rotation="oblimin")
    names = ("L", "f", "b", "factor_correlation")
    pattern, f, b, phi = (oblique.posterior[name].to_numpy() for name in names)
    assert_allclose(pattern.mean(axis=(0, 1)), SIMPLE[:, ::-1], atol=0.02)
    assert_allclose(phi.mean(axis=(0, 1)), PHI[::-1, ::-1], atol=0.02)
    assert_allclose(pattern @ phi @ pattern.mT, loadings @ loadings.mT, atol=1e-10)
    assert_allclose(f @ pattern.mT, scores @ loadings.mT, atol=1e-10)
    assert_allclose(f @ b.mT, scores @ weights.mT, atol=1e-10)

    again = fa.align(oblique, "L", rotation="promax").posterior
    pattern, phi = again["L"].to_numpy(), again["factor_correlation"].to_numpy()
    assert_allclose(pattern @ phi @ pattern.mT, loadings @ loadings.mT, atol=1e-10)
    assert_allclose(np.linalg.diagonal(phi), 1)
    with pytest.raises(ValueError, match="scores= or coefficients="):
        fa.align(tree, "L", also="f", rotation="oblimin")


@pytest.mark.parametrize("share_factors", [True, False])
def test_groups(share_factors):
    first = (SIMPLE + NOISE) @ TURNS
    second = (1.2 * SIMPLE + NOISE[::-1]) @ (TURNS if share_factors else TURNS[::-1])
    dims = {"L": ["school", "test", "factor"], "common": ["test", "factor"]}
    tree = posterior(dims, L=np.stack([first, second], axis=2), common=SIMPLE @ TURNS)
    aligned = fa.align(tree, "L").posterior["L"]
    assert_allclose(aligned.mean(DRAWS), [SIMPLE[:, ::-1], 1.2 * SIMPLE[:, ::-1]], atol=0.02)
    assert aligned.std(DRAWS).max() < 0.03
    if share_factors:
        values = aligned.to_numpy()
        assert_allclose(values[:, :, 0] @ values[:, :, 1].mT, first @ second.mT, atol=1e-10)
        assert fa.align(tree, "L", also="common").posterior["common"].std(DRAWS).max() < 0.02
    else:
        with pytest.raises(ValueError, match="orientation of its own"):
            fa.align(tree, "L", also="common")


def test_loadings_stored_factors_first_ask_for_their_dim():
    tree = posterior({"L": ["a", "b"]}, L=(SIMPLE @ TURNS).mT)
    with pytest.raises(ValueError, match="factor_dim"):
        fa.align(tree, "L")
    assert fa.align(tree, "L", factor_dim="a").posterior["L"].std(DRAWS).max() < 1e-3
