"""The ordinal samplers, held to the ordered-probit posterior written out with `scipy.stats`.

Most of the Gibbs sampler's steps draw from a conditional distribution, and have no density to
compare. So its draws are tested. For any smooth family of maps Tₜ of the parameters, with T₀ the
identity, the slope of log π(Tₜx) + log|Jacobian| at t = 0 has the mean zero if x is drawn from π
(Stein's identity). That holds as soon as each step has forgotten its start, and does not wait for
the chains to cross the posterior.
"""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_fn
from scipy import stats
from scipy.special import ndtr

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import sharing_cores
from fa_pymc.data.tolerances import DIFFERENCE_STEP
from fa_pymc.display import listing
from fa_pymc.families.ordinal.correlations import FAR
from fa_pymc.families.ordinal.gibbs import tables
from fa_pymc.families.ordinal.gibbs.chains import Sampler
from fa_pymc.families.ordinal.gibbs.model import Draws, State, Structure
from fa_pymc.families.ordinal.kernels import item_likelihood
from fa_pymc.families.ordinal.probit_model import ordinal_model
from fa_pymc.families.ordinal.rows import CUT_SCALE, Rows
from fa_pymc.families.reference import N_POINTS, Check, Errors, worst
from fa_pymc.graph.likelihood import with_uncorrelated_factors
from fa_pymc.model.build import CELLS, structures_of
from fa_pymc.model.engine import UNCOMPILED
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.tabulated import bounded, log_jacobian, unbounded

# The draws are tested on simulated answers: so few that the priors matter, and in so few
# categories that none is empty.
N_SIMULATED, SHARE_MISSING = 40, 0.1
SIMULATED_CUTS = {0: [FAR, FAR], 2: [0.4, FAR], 3: [-0.6, 0.7]}  # by the number of categories
SIMULATED_SLOPE = 1.2  # a loading of 0.77; with weaker ones, faults in the factors' step hide
N_CHAINS, N_DISCARDED, N_KEPT = 40, 40, 40
# The chains are independent, so a mean over its standard error is about a t on 39 degrees of
# freedom. That exceeds this once in ten million.
MOST_STANDARD_ERRORS = 6.5


class _Parameters(NamedTuple):
    """With any leading axes. The cuts are in units of √ψ, and the loadings are not."""

    loadings: Array
    factor_correlation: Array
    uniquenesses: Array
    mean: Array
    cuts: Array
    factors: Array


def check_gibbs_densities(
    problem: Problem, structure: Structure, rows: Rows, cuts: Array, rng: np.random.Generator
) -> Errors:
    """The compiled likelihood of the user's answers, and the loadings' prior, at random points."""
    (p, k), table = structure.free.shape, problem.table
    answers = Rows(np.where(rows.is_ordinal, rows.values, np.nan), rows.is_ordinal)
    likelihood_errors, prior_errors = [], []
    for _ in range(N_POINTS):
        loadings = structure.free * rng.normal(0, 0.5, (p, k)) / np.sqrt(max(k, 1))
        factors = rng.standard_normal((len(rows.values), k))
        free = structure.free & rows.is_ordinal[:, None]
        found = item_likelihood(rows.answers_by_item, factors, loadings, cuts, free)[0].sum()
        expected = _log_likelihood(answers, factors @ loadings.T, np.ones(p), cuts)
        likelihood_errors.append(float(abs(found / expected - 1)))

        cells = tables.cell_values(table, Draws(loadings, np.eye(k), np.ones(p), np.zeros(p), cuts))
        by_kind = _log_priors(problem, cells)
        of_loadings = float(by_kind.get("loadings", 0) + by_kind.get("cross_loadings", 0))
        gap = float(structure.log_prior_of(loadings)) - of_loadings
        prior_errors.append(abs(gap) / (1 + abs(of_loadings)))
    return Errors(
        values={"the sampler": worst(likelihood_errors), "the sampler's prior": worst(prior_errors)}
    )


def check_gibbs_draws(
    problem: Problem, structure: Structure, n_categories: Array, rng: np.random.Generator
) -> Errors:
    """Whole sweeps for the user's model and priors, against Stein's identity."""
    rows, state = _simulate(structure, n_categories, rng)
    slopes: dict[str, Array] = {}
    with sharing_cores(N_CHAINS, cores=1, n_cells=0) as for_chains:
        sampler = Sampler(rows, structure, state, for_chains, rng)
        for _ in range(N_DISCARDED):
            sampler.tune(sampler.sweep())
        for _ in range(N_KEPT):
            sampler.sweep()
            at = _Parameters(*(getattr(state, name) for name in _Parameters._fields))
            here = _log_posterior(problem, rows, at)
            for name, (moved, log_volume) in _small_moves(structure, rows, at).items():
                rise = _log_posterior(problem, rows, moved) + log_volume - here
                slopes[name] = slopes.get(name, 0) + rise / DIFFERENCE_STEP

    sizes = {name: worst([abs(own.mean()) / stats.sem(own)]) for name, own in slopes.items()}
    summary = (
        f"On simulated answers, the Gibbs sampler's draws are within {max(sizes.values()):.1f} "
        "standard errors of the posterior."
    )
    wrong = listing([name for name, size in sizes.items() if size > MOST_STANDARD_ERRORS])
    failure = f"the posterior contradicts the sampler's draws of the {wrong}" if wrong else ""
    return Errors(checks=(Check(summary, failure),))


def _simulate(
    structure: Structure, n_categories: Array, rng: np.random.Generator
) -> tuple[Rows, State]:
    """Rows from parameters that are typical of the priors, and chains that start at those."""
    (p, k), priors, is_ordinal = structure.free.shape, structure.priors, n_categories > 0
    uniquenesses = np.median(priors.of_uniquenesses.draw(rng, (100, p)), axis=0)
    spread, listed = np.sqrt(uniquenesses), structure.free & ~structure.is_cross
    slopes = SIMULATED_SLOPE / np.sqrt(listed.sum(axis=1, keepdims=True).clip(1))
    slopes = np.minimum(slopes, 2 * priors.of_loadings.scale / spread[:, None])
    slopes = slopes * listed * rng.choice([-1, 1], (p, k))
    cuts = np.array([[-FAR, *SIMULATED_CUTS[min(size, 3)], FAR] for size in n_categories.tolist()])

    factors = rng.standard_normal((max(N_SIMULATED, 4 * k), k))
    responses = factors @ slopes.T + rng.standard_normal((len(factors), p))
    answers = np.sum(responses[..., None] > cuts[:, 1:], axis=-1)
    values = np.where(is_ordinal, answers, responses * spread)
    values[rng.random(values.shape) < SHARE_MISSING] = np.nan
    start = slopes, cuts, uniquenesses, np.zeros(p), np.eye(k), factors
    return Rows(values, is_ordinal), State(*(np.stack([part] * N_CHAINS) for part in start))


def _small_moves(
    structure: Structure, rows: Rows, at: _Parameters
) -> dict[str, tuple[_Parameters, Array]]:
    """For each kind of parameter that the model has: a small stretch, and its log Jacobian."""
    step, stretch = DIFFERENCE_STEP, np.exp(DIFFERENCE_STEP)
    is_cut, identity = np.abs(at.cuts[0]) < FAR, np.eye(at.factors.shape[-1])
    n_correlations = sum(len(block) * (len(block) - 1) // 2 for block in structure.blocks or [])
    correlation = identity + stretch * (at.factor_correlation - identity)
    stretched = {
        "loadings": (at._replace(loadings=stretch * at.loadings), structure.free.sum()),
        "thresholds": (at._replace(cuts=at.cuts * stretch**is_cut), is_cut.sum()),
        "means": (at._replace(mean=stretch * at.mean), np.sum(~rows.is_ordinal)),
        "factors": (at._replace(factors=stretch * at.factors), at.factors[0].size),
        "correlations": (at._replace(factor_correlation=correlation), n_correlations),
    }
    moves = {name: (moved, size * step) for name, (moved, size) in stretched.items() if size}

    # The loadings move with √ψ, so that an ordinal item's likelihood stays as it is.
    support = structure.priors.of_uniquenesses.support
    t = unbounded(at.uniquenesses, *support)
    uniquenesses = bounded(t + step, *support)
    ratios = np.sqrt(uniquenesses / at.uniquenesses)
    log_volume = np.sum(log_jacobian(t + step, *support) - log_jacobian(t, *support), axis=-1)
    log_volume += np.log(ratios) @ structure.free.sum(axis=1)
    moved = at._replace(uniquenesses=uniquenesses, loadings=at.loadings * ratios[..., None])
    return moves | {"uniquenesses": (moved, log_volume)}


def check_pymc_model(problem: Problem, rows: Rows, cuts: Array, rng: np.random.Generator) -> Errors:
    """The logp of `ordinal_model` at random points, up to its constant.

    A learned scale of the loadings is held, since the table's prior integrates it out.
    """
    problem, table = problem.for_mode(), problem.table
    model = ordinal_model(problem, rows, cuts, as_matrix=False)
    outputs = model.replace_rvs_by_values([model[name] for name in (CELLS, "thresholds")])
    outputs.append(model.logp(jacobian=False))
    function = model.compile_fn(outputs, inputs=model.value_vars, mode=UNCOMPILED)
    start = make_initial_point_fn(model=model, return_transformed=True)(0)

    constants, sizes, covariance_errors = [], [], []
    for _ in range(N_POINTS):
        point = {name: at + rng.normal(0, 0.1, at.shape) for name, at in start.items()}
        cells, thresholds, logp = function(point)
        theta, factors = table.nearest_theta(cells), point["factors_std"]
        matrices = table.matrices(theta).take(0)
        covariance = matrices.covariance(table.correlated)
        # Any uncorrelated factors that give Σ will do, so the model's own are taken and checked.
        (structure,) = structures_of(table, pt.as_tensor(theta))
        reduced = with_uncorrelated_factors(structure, table.correlated)
        loadings, noise = (part.eval(mode=UNCOMPILED) for part in reduced)
        covariance_errors.append(np.abs(loadings @ loadings.T + np.diag(noise) - covariance).max())

        ends, ordinal = np.where(cuts < 0, -np.inf, np.inf), rows.is_ordinal
        inner = thresholds * np.sqrt(covariance.diagonal()[ordinal, None])
        ends[ordinal, 1:-1] = np.where(np.isnan(inner), np.inf, inner)
        predictors, spread = matrices.mean() + factors @ loadings.T, np.sqrt(noise)
        expected = _log_likelihood(rows, predictors, spread, ends / spread[:, None])
        expected += problem.log_prior(theta)[0] + stats.norm.logpdf(factors).sum()
        expected += _log_prior_of_cuts(ends / np.sqrt(matrices.uniquenesses)[:, None])
        constants.append(logp - expected)
        sizes.append(abs(expected))
    return Errors(
        values={"the sampler": worst([np.ptp(constants) / max(sizes), *covariance_errors])}
    )


def _log_posterior(problem: Problem, rows: Rows, at: _Parameters) -> Array:
    """The joint log density of the rows, the factors and the parameters, up to a constant."""
    assert problem.prior is not None
    cells = tables.cell_values(problem.table, Draws(*at[:-1]))
    total = sum(_log_priors(problem, cells).values()) + _log_prior_of_cuts(at.cuts)
    total += problem.prior.correlations.log_density(at.factor_correlation)
    solved = at.factors @ np.linalg.inv(at.factor_correlation)
    total -= np.sum(solved * at.factors, axis=(-2, -1)) / 2
    total -= len(rows.values) * np.linalg.slogdet(at.factor_correlation).logabsdet / 2
    predictors = at.mean[..., None, :] + at.factors @ at.loadings.mT
    return total + _log_likelihood(rows, predictors, np.sqrt(at.uniquenesses), at.cuts)


def _log_priors(problem: Problem, cells: Array) -> dict[str, Array]:
    """Each part of the table's prior, for cells (..., cells) that each have a parameter or none."""
    assert problem.prior is not None
    theta = cells[..., problem.table.first_cells]
    return {
        name: prior.log_density(theta[..., positions])
        for name, (prior, positions) in problem.prior.parts.items()
    }


def _log_prior_of_cuts(cuts: Array) -> Array:
    densities = stats.norm.logpdf(cuts, scale=CUT_SCALE)
    return np.sum(densities, where=np.abs(cuts) < FAR, axis=(-2, -1))


def _log_likelihood(rows: Rows, predictors: Array, spread: Array, cuts: Array) -> Array:
    """The rows' ℓ given their predictors (..., n, p), for `cuts` in units of `spread` (..., p)."""
    is_observed = ~np.isnan(rows.values)
    i, j = np.nonzero(is_observed & ~rows.is_ordinal)
    of_values = stats.norm.logpdf(rows.values[i, j], predictors[..., i, j], spread[..., j])
    i, j = np.nonzero(is_observed & rows.is_ordinal)
    answers, center = rows.values[i, j].astype(int), predictors[..., i, j] / spread[..., j]
    lower, upper = cuts[..., j, answers] - center, cuts[..., j, answers + 1] - center
    # An interval above zero is reflected, to keep its digits.
    sign = np.where(lower > 0, -1, 1)
    probabilities = sign * (ndtr(sign * upper) - ndtr(sign * lower))
    return of_values.sum(axis=-1) + np.log(probabilities).sum(axis=-1)
