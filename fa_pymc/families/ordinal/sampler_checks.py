"""The Gibbs sampler, held to the ordered-probit posterior written out with NumPy and SciPy.

Most of its steps draw from a conditional distribution, and have no density to compare. So its
draws are tested. For any smooth family of maps Tₜ of the parameters and responses, with T₀ the
identity, the slope of log π(Tₜx) + log|Jacobian| at t = 0 has the mean zero if x is drawn from π
(Stein's identity). That holds as soon as each step is independent of its start, long
before the chains have crossed the posterior.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import sharing_cores
from fa_pymc.data.tolerances import DIFFERENCE_STEP
from fa_pymc.display import listing
from fa_pymc.families.ordinal.gibbs.chains import Augmented, Chains
from fa_pymc.families.ordinal.gibbs.model import response_of
from fa_pymc.families.ordinal.gibbs.prior import log_prior
from fa_pymc.families.reference import Check, Errors, worst
from fa_pymc.spec.syntax import INTERCEPT, LOADING

N_ROWS = 40  # of each group: so few that the priors matter
N_CHAINS, N_DISCARDED, N_KEPT, N_SWEEPS = 40, 150, 40, 2
# The chains are independent, so a mean over its standard error is about a t on 39 degrees of
# freedom. That exceeds this once in ten million.
MOST_STANDARD_ERRORS = 6.5


class _State(NamedTuple):
    """Every chain's state in the hidden units. Each group has its responses (chains, rows, p)."""

    theta: Array
    tau: Array
    responses: list[Array]


def check_draws(whole: Augmented, estimate: Array, rng: np.random.Generator) -> Errors:
    """Test the draws of whole sweeps for the user's model and priors, on a few of the rows."""
    rows = [replace(own, values=rng.permutation(own.values)[:N_ROWS]) for own in whole.rows]
    augmented, slopes = replace(whole, rows=rows), dict[str, Array]()
    with sharing_cores(N_CHAINS, cores=1, n_cells=0) as for_chains:
        chains = Chains.at(augmented, augmented.start(estimate), rng.spawn(N_CHAINS), for_chains)
        chains.tune(N_DISCARDED)
        for _ in range(N_KEPT):
            at = _next_state(chains)
            here, weight = _log_posterior(augmented, at), _boundary_weight(augmented, at.theta)
            for name, moved, log_volume in _small_moves(augmented, at):
                rise = _log_posterior(augmented, moved) + log_volume - here
                change = weight * rise + _boundary_weight(augmented, moved.theta) - weight
                slopes[name] = slopes.get(name, 0) + change / DIFFERENCE_STEP

    sizes = {name: worst([abs(own.mean()) / stats.sem(own)]) for name, own in slopes.items()}
    summary = (
        f"On up to {N_ROWS} observations of each group, the Gibbs sampler's draws are within "
        f"{max(sizes.values()):.1f} Monte Carlo standard errors of the posterior."
    )
    wrong = listing([name for name, size in sizes.items() if not size <= MOST_STANDARD_ERRORS])
    failure = f"the posterior contradicts the sampler's draws of the {wrong}" if wrong else ""
    return Errors(checks=(Check(summary, failure),))


def _next_state(chains: Chains) -> _State:
    model, n_groups = chains.target.responses, len(chains.target.rows)
    theta, tau, units = chains.target.hidden_state(chains.run(1, N_SWEEPS))
    units, means = units.reshape(N_CHAINS, n_groups, -1), model.table.matrices(theta).mean()
    p, q = means.shape[-1], theta.shape[-1]
    cells = np.array([state.responses for state in chains.states])
    working = np.array([state.outputs[q : q + n_groups * p] for state in chains.states])
    responses = []
    for g, own in enumerate(np.split(cells, p * chains.layout.starts[1:-1], axis=1)):
        centred = own.reshape(N_CHAINS, p, -1).mT - working[:, None, g * p : (g + 1) * p]
        responses.append(centred * units[:, g, None] + means[:, g, None])
    return _State(theta, tau, responses)


def _small_moves(augmented: Augmented, at: _State) -> Iterator[tuple[str, _State, Array | float]]:
    """For each kind of unknown that the model has: a small change, and its log Jacobian."""
    model, step = augmented.responses, DIFFERENCE_STEP
    cells, (lower, upper) = model.table.cells.take(model.table.first_cells), augmented.prior.support
    kinds = {
        "loadings": cells.op == LOADING,
        "variances": cells.is_variance & (lower == 0) & np.isinf(upper),
        "covariances": cells.is_covariance,
        "means": cells.op == INTERCEPT,
    }
    for name, chosen in kinds.items():
        if (chosen := chosen & model.is_free).any():
            theta = model.with_derived(at.theta * np.exp(step * chosen))
            yield name, at._replace(theta=theta), step * chosen.sum()

    # A change of the hidden units leaves the likelihood as it is, and so shows the prior best.
    if model.units:
        hidden = at.theta[:, augmented.units.positions] * np.exp(2 * step)
        theta, units, log_volume = augmented.in_hidden_units(at.theta, hidden)
        of_tau = units[:, response_of(model.thresholds)[model.thresholds.first_cells]]
        log_volume += np.log(of_tau).sum(axis=1)
        of_rows = np.split(units[:, None], len(at.responses), axis=-1)
        log_volume += sum(
            y.shape[1] * np.log(own).sum((1, 2)) for y, own in zip(at.responses, of_rows)
        )
        responses = [y * own for y, own in zip(at.responses, of_rows)]
        if kinds["variances"][augmented.units.positions].all():
            yield "hidden units", _State(theta, at.tau * of_tau, responses), log_volume

    # x + t sin x keeps each response between its thresholds, if those move too.
    moves = augmented.inputs.origin_of >= 0
    if moves.any():
        of_tau = moves[response_of(model.thresholds)[model.thresholds.first_cells]]
        of_rows = np.split(moves, len(at.responses))
        log_volume = np.cos(at.tau) @ of_tau
        log_volume += sum(np.cos(y).sum(axis=1) @ own for y, own in zip(at.responses, of_rows))
        responses = [y + step * own * np.sin(y) for y, own in zip(at.responses, of_rows)]
        tau = at.tau + step * of_tau * np.sin(at.tau)
        yield "thresholds", _State(at.theta, tau, responses), step * log_volume

    # This move of the responses alone vanishes at the ends of their categories.
    responses, log_volume = [], np.zeros(len(at.theta))
    for g, (y, rows) in enumerate(zip(at.responses, augmented.rows)):
        answers, cuts = rows.answers.clip(0), model.cuts(at.tau)[:, g]
        ends = [cuts[:, np.arange(y.shape[-1]), answers + side] for side in (0, 1)]
        above, below = np.tanh(y - ends[0]), np.tanh(ends[1] - y)
        size = above * below * (rows.answers >= 0)
        slope = ((1 - above**2) * below - above * (1 - below**2)) * (rows.answers >= 0)
        responses.append(y + step * y * size)
        log_volume += np.sum(size + y * slope, axis=(1, 2))
    yield "latent responses", at._replace(responses=responses), step * log_volume


def _boundary_weight(augmented: Augmented, theta: Array) -> Array:
    """A weight for the moves that vanishes where a correlation matrix is singular, and they end."""
    weight, values = np.ones(len(theta)), augmented.responses.table.values(theta)
    for block in augmented.prior.blocks:
        matrix = block.matrix(values)
        weight *= np.linalg.det(matrix) / np.linalg.diagonal(matrix).prod(axis=-1)
    return weight


def _log_posterior(augmented: Augmented, at: _State) -> Array:
    """The joint log density of the responses and the parameters, up to a constant."""
    table = augmented.responses.table
    total = log_prior(augmented.responses, augmented.prior, at.theta, at.tau)
    for g, responses in enumerate(at.responses):
        matrices = table.matrices(at.theta).take(np.s_[:, g])
        root = np.linalg.cholesky(matrices.covariance(table.correlated))
        white = np.linalg.solve(root, (responses - matrices.mean()[:, None]).mT)
        total -= np.sum(white**2, axis=(1, 2)) / 2
        total -= responses.shape[1] * np.log(np.linalg.diagonal(root)).sum(axis=1)
    return total
