"""Drawing the factors, and moving them together with the parameters.

A shift or a stretch of every row's factors, undone in the parameters, leaves the likelihood as it
is. Plain Gibbs steps crawl along those directions, so they get moves of their own: parameter
expansion (Liu and Wu, 1999).
"""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.correlations import FAR
from fa_pymc.families.ordinal.gibbs.items import ForChains, accept
from fa_pymc.families.ordinal.gibbs.model import State, Structure
from fa_pymc.families.ordinal.kernels import redraw_factors
from fa_pymc.families.ordinal.rows import CUT_SCALE, Rows
from fa_pymc.spec.priors import MEAN_SCALE


def draw_factors(
    state: State,
    rows: Rows,
    persistence: float,
    for_chains: ForChains,
    rngs: list[np.random.Generator],
) -> None:
    """Each chain has a generator of its own, so that threads do not change the draws."""
    observed, missingness = rows.patterns
    information = (state.slopes.mT[:, None] * observed[:, None, :]) @ state.slopes[:, None]
    covariance = np.linalg.inv(information + np.linalg.inv(state.factor_correlation)[:, None])
    roots = np.linalg.cholesky(covariance)

    def redraw(c: int) -> None:
        redraw_factors(
            answers=rows.answers,
            residuals=rows.residuals(state.mean[c], np.sqrt(state.uniquenesses[c])),
            loadings=state.slopes[c],
            cuts=state.cuts[c],
            roots=roots[c],
            missingness=missingness,
            persistence=persistence,
            factors=state.factors[c],
            rng=rngs[c],
        )

    for_chains(redraw)


def shift_factors(state: State, rows: Rows, rng: np.random.Generator) -> None:
    """f + b, cuts + aᵀb and μ − λᵀb. All three priors are normal, so b is too."""
    is_cut, n = np.abs(state.cuts) < FAR, state.factors.shape[1]
    precision = np.linalg.inv(state.factor_correlation)
    continuous = state.loadings * ~rows.is_ordinal[:, None]
    information = n * precision + continuous.mT @ continuous / MEAN_SCALE**2
    information += (state.slopes.mT * is_cut.sum(axis=-1)[:, None]) @ state.slopes / CUT_SCALE**2
    gradient = np.vecmat(state.mean, continuous) / MEAN_SCALE**2
    gradient -= np.matvec(precision, np.ones(n) @ state.factors)
    gradient -= np.vecmat(np.sum(state.cuts * is_cut, axis=-1), state.slopes) / CUT_SCALE**2

    covariance = np.linalg.inv(information)
    noise = np.matvec(np.linalg.cholesky(covariance), rng.standard_normal(gradient.shape))
    shift = np.matvec(covariance, gradient) + noise
    state.factors += shift[:, None, :]
    state.cuts += np.matvec(state.slopes, shift)[..., None] * is_cut
    state.mean -= np.matvec(continuous, shift)


def stretch_factors(state: State, structure: Structure, rng: np.random.Generator) -> None:
    """Propose a covariance V for the factors from their likelihood, and take it out of them."""
    n, k = state.factors.shape[1:]
    if n <= k:
        return
    if structure.blocks is None:
        _stretch_exploratory(state, structure, rng)
        return
    for block in structure.blocks:
        _stretch_block(state, structure, block, rng)


def _stretch_exploratory(state: State, structure: Structure, rng: np.random.Generator) -> None:
    """L⁻¹f and ΛL, for V = LLᵀ. The weight of the proposal is prior(ΛL) |L|ᵖ."""
    (chains, p, k), loadings = state.slopes.shape, state.loadings
    root = np.linalg.cholesky(_propose_covariance(state.factors, rng))
    log_ratio = structure.log_prior_of(loadings @ root) - structure.log_prior_of(loadings)
    log_ratio += p * np.log(np.linalg.diagonal(root)).sum(axis=-1)
    root = np.where(accept(log_ratio, rng).reshape(chains, 1, 1), root, np.eye(k))
    state.slopes, state.factors = state.slopes @ root, state.factors @ np.linalg.inv(root).mT


def _stretch_block(
    state: State, structure: Structure, block: Array, rng: np.random.Generator
) -> None:
    """D⁻¹f, ΛD and Φ, for V = DΦD with D diagonal. This is also how Φ is drawn.

    For b factors with m loadings each, the weight is prior(ΛD) ∏dᵐ |Φ|^(η − 1 + (b + 1)/2).
    """
    covariance = _propose_covariance(state.factors[..., block], rng)
    spreads = np.ones(state.factor_correlation.shape[:2])
    spreads[:, block] = np.sqrt(np.linalg.diagonal(covariance))
    correlation = state.factor_correlation.copy()
    correlation[:, block[:, None], block] = covariance
    correlation /= spreads[:, None] * spreads[..., None]

    loadings, power = state.loadings, structure.priors.lkj_eta - 1 + (len(block) + 1) / 2
    log_ratio = structure.log_prior_of(loadings * spreads[:, None]) - structure.log_prior_of(
        loadings
    )
    log_ratio += np.log(spreads) @ structure.free.sum(axis=0)
    log_ratio += power * np.linalg.slogdet(correlation)[1]
    log_ratio -= power * np.linalg.slogdet(state.factor_correlation)[1]
    is_accepted = accept(log_ratio, rng)
    spreads[~is_accepted] = 1
    state.factor_correlation[is_accepted] = correlation[is_accepted]
    state.slopes *= spreads[:, None]
    state.factors /= spreads[:, None]


def _propose_covariance(factors: Array, rng: np.random.Generator) -> Array:
    """InverseWishart(n, FᵀF) for each chain, by Bartlett's decomposition."""
    chains, n, k = factors.shape
    bartlett = np.tril(rng.standard_normal((chains, k, k)), -1)
    bartlett[:, *np.diag_indices(k)] = np.sqrt(rng.chisquare(n - np.arange(k), (chains, k)))
    root = np.linalg.cholesky(factors.mT @ factors) @ np.linalg.inv(bartlett).mT
    return root @ root.mT
