"""Posteriors with separate modes, against masses known by symmetry or by importance sampling."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

import fa_pymc as fa
from fa_pymc import progress
from tests.helpers import QUIET, TWO_ROOTS, standard

NAMES = [f"q{j}" for j in range(1, 9)]
TEXT = "f =~ " + " + ".join(NAMES)
SHORT = {"draws": 500, "tune": 300, **QUIET}


def two_blocks(second):
    truth = standard(np.kron(np.diag([0.8, second]), np.ones((4, 1))))
    return fa.Moments.from_covariance(pd.DataFrame(truth.covariance, columns=NAMES), 400)


def unlinked(n_forms, each=4, n=300):
    rows = standard(np.full((n_forms * each, 1), 0.7)).simulate(n_forms * n)
    is_asked = np.kron(np.eye(n_forms), np.ones((n, each))) > 0
    return pd.DataFrame(np.where(is_asked, rows, np.nan)).rename(columns=lambda j: f"q{j + 1}")


def share_of_first_block(tree):
    uniquenesses = tree.posterior["uniquenesses"].to_numpy()
    return np.mean(uniquenesses[..., 0] < uniquenesses[..., 4])


def shares_of_signs(tree, each=4):
    """Of each way that the other forms can face against the first."""
    signs = np.sign(tree.posterior["loadings"].to_numpy()[..., ::each, 0]).reshape(
        -1, tree.posterior.sizes["indicator"] // each
    )
    return np.unique(signs * signs[:, :1], axis=0, return_counts=True)[1] / len(signs)


@pytest.fixture(scope="module")
def even():
    return fa.sample(two_blocks(0.8), 1, **SHORT)


@pytest.mark.parametrize("model, seed", [(1, 0), (1, 5), (TEXT, 5)])
def test_a_minor_mode_gets_its_small_share(model, seed, few_extras):
    tree = fa.sample(two_blocks(0.7978), model, random_seed=seed, **SHORT)
    found = fa.diagnose(tree)
    assert_allclose(found.modes.weight, [0.993, 0.007], atol=0.002)
    assert_allclose(share_of_first_block(tree), 0.993, atol=0.003)
    assert "2 separate modes" in found.verdict


def test_modes_of_equal_height_are_weighed_by_their_width():
    """The two exact solutions, against importance sampling of a dense density."""
    n, covariance, rng = 5_000_000, TWO_ROOTS.covariance, np.random.default_rng(0)
    priors = fa.Priors(loading_scale=1.0)
    tree = fa.sample(fa.Moments.from_covariance(covariance, n), 3, priors=priors, **SHORT)
    loadings = tree.posterior["loadings"].to_numpy().reshape(-1, 6, 3)
    psi = tree.posterior["uniquenesses"].to_numpy().reshape(-1, 6)
    is_first, lower = psi[:, 2] < 0.49, np.tril_indices(6, m=3)
    order = [0, 4, 2, 1, 3, 5]  # with rows on top that tell the factors apart
    triangles = np.linalg.qr(loadings[:, order].mT, mode="r").mT
    triangles *= np.sign(np.linalg.diagonal(triangles))[:, None]
    draws = np.column_stack([triangles[:, *lower], psi[:, order]])

    def log_density(x):
        triangle = np.zeros((len(x), 6, 3))
        triangle[:, *lower], unique = x[:, :-6], x[:, -6:]
        sigma = triangle @ triangle.mT + unique[..., None] * np.eye(6)
        misfit = np.linalg.trace(np.linalg.solve(sigma, covariance[np.ix_(order, order)]))
        likelihood = -n / 2 * (np.linalg.slogdet(sigma)[1] + misfit)
        rotations = np.log(np.abs(np.linalg.diagonal(triangle))) @ [2, 1, 0]
        of_psi = priors.of_uniquenesses.log_density(unique)
        return likelihood + rotations + of_psi + stats.norm.logpdf(x[:, :-6]).sum(axis=1)

    masses = []
    for own in (draws[is_first], draws[~is_first]):
        proposal = stats.multivariate_t(own.mean(axis=0), np.cov(own.T), df=10, seed=rng)
        x = proposal.rvs(100_000)
        masses.append(logsumexp(log_density(x) - proposal.logpdf(x)))
    assert_allclose(is_first.mean(), softmax(masses)[0], atol=0.03)


@pytest.mark.parametrize(
    "n_forms, model, is_ordinal", [(2, TEXT, False), (3, 1, False), (2, TEXT, True), (2, 1, True)]
)
def test_unlinked_forms_face_each_way_equally(n_forms, model, is_ordinal, few_extras):
    rows, n_modes = unlinked(n_forms), 2 ** (n_forms - 1)
    tree = fa.sample(rows.round().clip(-1, 1) if is_ordinal else rows, model, **SHORT)
    assert ("thresholds" in tree.posterior) == is_ordinal
    assert_allclose(shares_of_signs(tree), np.full(n_modes, 1 / n_modes), atol=0.03)
    assert_allclose(fa.diagnose(tree).modes.weight, 1 / n_modes, atol=0.03)


def test_every_reflection_of_many_forms_is_known():
    fit = fa.fit(unlinked(5, each=3), 1, n_starts=1)
    assert len(fit.optima) == len(fa.identify(fit).solutions) == 16


def test_an_ordinal_posterior_weighs_its_modes():
    """Two blocks fit equally well. A row that is added then weighs in by its predictive chance."""
    block = standard(np.full((4, 1), 0.8)).simulate(200) > 0
    other = np.random.default_rng(0).permutation(block)
    answers = np.block([[block, other], [other, block]]).astype(int)
    tree = fa.sample(np.vstack([answers, [1, 1, 1, 1, 1, 1, 1, 0]]), 1, **SHORT)
    uniquenesses = tree.posterior["uniquenesses"].to_numpy()
    in_first = uniquenesses[..., 0] < uniquenesses[..., 4]
    assert tree.attrs["n_modes"] == 2 and fa.diagnose(tree).ok
    # Weighted by one over the added row's likelihood, the draws are those of the even posterior.
    weights = np.exp(-tree.log_likelihood["y"].to_numpy()[..., -1])
    assert np.average(in_first, weights=weights) == pytest.approx(0.5, abs=0.04)
    assert in_first.mean() > 0.65


def test_draws_that_leave_out_a_mode_never_pass(even):
    assert fa.diagnose(even).ok
    assert_allclose(share_of_first_block(even), 0.5, atol=0.03)
    one_mode = even.copy(deep=True)
    for chain, labels in enumerate(even.sample_stats["mode"].to_numpy()):
        kept = np.flatnonzero(labels == 0)[:200]
        for group in ("posterior", "sample_stats"):
            for values in one_mode[group].data_vars.values():
                values.data[chain, :200] = values.data[chain, kept]
    found = fa.diagnose(one_mode.isel(draw=slice(200), missing_dims="ignore"))
    assert found.rhat < 1.05
    assert not found.ok
    assert "misstate the posterior" in found.verdict


def test_a_stuck_chain_is_seen_within_its_mode(even):
    stuck = even.copy(deep=True)
    stuck.posterior["uniquenesses"].data[0, :, 0] += 0.05
    assert fa.diagnose(stuck).rhat > 1.05


def test_the_weights_are_saved(even, tmp_path):
    fa.save(even, tmp_path / "posterior.nc")
    loaded = fa.diagnose(fa.load(tmp_path / "posterior.nc"))
    pd.testing.assert_frame_equal(loaded.modes, fa.diagnose(even).modes)


def test_laplace_says_that_it_covers_one_mode():
    with pytest.warns(fa.ConvergenceWarning, match="one of 2 separate modes"):
        fa.laplace(two_blocks(0.8), 1, draws=100)


@pytest.mark.filterwarnings("ignore::fa_pymc.ConvergenceWarning")
def test_modes_that_the_chains_often_cross_get_their_shares_too():
    truth = standard(np.kron(np.eye(2), np.full((4, 1), 0.45)))
    tree = fa.sample(fa.Moments.from_covariance(truth.covariance, 100), 1, **QUIET)
    assert_allclose(share_of_first_block(tree), 0.5, atol=0.03)


def test_short_runs_from_many_modes_share_one_line_of_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0)
    monkeypatch.setattr("fa_pymc.model.sampler.nuts.POLL_SECONDS", 0.001)
    fa.sample(two_blocks(0.8), 1, **(SHORT | {"progressbar": True}))
    shown = capsys.readouterr().err
    assert "Separate modes: 1 of 2 sampled; Sampling" in shown
    assert "Weighing the modes" in shown


@pytest.mark.parametrize("seed", range(8))
def test_a_factor_that_leaves_indicators_out_has_its_rival_found(seed):
    assert len(fa.fit(two_blocks(0.7978), TEXT, random_seed=seed).optima) == 2


def test_peaks_that_chains_cross_freely_take_one_run(few_extras):
    tree = fa.sample(np.random.default_rng(3).normal(size=(200, 8)), 2, **QUIET)
    assert tree.attrs["n_modes"] == 1
