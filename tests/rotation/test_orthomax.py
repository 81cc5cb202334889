import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, hadamard

import fa_pymc as fa
from fa_pymc.rotation import orthomax
from fa_pymc.rotation.orientation import find_rotation
from tests.helpers import BFI


def varimax_criterion(loadings):
    return np.var(loadings**2 / np.sum(loadings**2, axis=1, keepdims=True), axis=0).sum()


@given(
    st.sampled_from(["varimax", "quartimax", "equamax", "promax"]),
    st.integers(2, 5),
    st.sampled_from([0.05, 1.0]),
    st.integers(0, 99),
)
def test_the_moments_give_what_the_loadings_give(name, k, noise, seed):
    rng = np.random.default_rng(seed)
    loadings = np.tile(0.7 * np.eye(k), (4, 1)) + rng.normal(0, noise, (4 * k, k))
    arguments = loadings, np.ones(4 * k), fa.Rotation(name)
    quick = find_rotation(*arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(orthomax, "MOST_FACTORS", 0)
        assert_allclose(quick, find_rotation(*arguments), atol=1e-6)


def test_a_questionnaire_needs_no_search():
    loadings = fa.fit(BFI.dropna(), 5, rotation=None).standardized().loadings.to_numpy()
    scaled = loadings / np.linalg.norm(loadings, axis=1, keepdims=True)
    assert orthomax.plain_structure(scaled, orthomax.Orthomax.of(scaled, 1 / 25)) is not None


def test_a_sharp_maximum_with_a_better_rival_is_not_trusted():
    rival = block_diag(hadamard(4) / 2, np.eye(2))
    loadings = np.vstack([np.tile(np.eye(6), (4, 1)), np.tile(rival, (5, 1))])
    criterion = orthomax.Orthomax.of(loadings, 1 / 54)
    assert criterion.refine(np.eye(6), orthomax.PLAIN_CURVATURE) is not None
    assert orthomax.plain_structure(loadings, criterion) is None
    found = loadings @ find_rotation(loadings, np.linspace(0.2, 1, 54), fa.Rotation("varimax"))
    assert_allclose(varimax_criterion(found), varimax_criterion(loadings @ rival.T))
