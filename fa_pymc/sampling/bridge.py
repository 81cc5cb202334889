"""The integral of a density, from draws of it: bridge sampling, with annealing where needed.

A Gaussian is fitted to one half of the draws. The other half, and draws of the Gaussian, then
give the ratio of the two integrals (Meng and Wong, 1996), and the halves change places. Where the
two overlap too little, each draw is first carried toward the other density through a series of
densities between them (Neal, 2001). The same equation holds for the log ratios gathered on the
way (Bennett, 1976; Crooks, 2000).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fa_pymc import progress
from fa_pymc.data.arrays import Array

type LogDensities = Callable[[Array], tuple[Array, Array]]  # z (s, size) → values and gradients

# A full covariance needs this many draws per coordinate, and its eigenvectors must be affordable.
DRAWS_PER_COORDINATE, MOST_CORRELATED = 2, 1000
N_BATCHES = 20  # of consecutive draws, whose means are about independent
MOST_PATHS = 400  # that are annealed in each direction, for each half
STAGES = (8, 32, 128, 512)  # the numbers of densities on the way that are tried, in turn
N_LEAPFROGS = 4  # in the one Hamiltonian move at each stage
STEP_SIZES = (0.4, 0.25, 0.15, 0.08, 0.04, 0.02)  # the first turns a Gaussian by a right angle
LEAST_ACCEPTANCE, N_TRIAL_MOVES = 0.7, 100


class LogIntegral(NamedTuple):
    """The logarithm of an integral, and its Monte Carlo standard error."""

    value: float
    error: float


NO_ESTIMATE = LogIntegral(np.nan, np.inf)


class _State(NamedTuple):
    """Points u (s, size), with the log of density over Gaussian there, and its gradient."""

    u: Array
    log_ratio: Array
    gradient: Array


@dataclass(frozen=True, eq=False)
class _Gaussian:
    """z = mean + u root, for a standard normal u. `root` is a matrix, or a diagonal as a vector."""

    log_densities: LogDensities
    mean: Array
    root: Array

    @classmethod
    def fit(cls, log_densities: LogDensities, z: Array, gradients: Array) -> "_Gaussian":
        """The covariance C with C cov(gradients) C = cov(z).

        For a Gaussian density that is exact however the draws fell, which cov(z) alone is not.
        """
        n_draws, size = z.shape
        if size > min(n_draws / DRAWS_PER_COORDINATE, MOST_CORRELATED):
            return cls(log_densities, z.mean(axis=0), z.std(axis=0))
        spread = np.linalg.cholesky(np.atleast_2d(np.cov(z.T)))
        if not gradients.any():  # the density has none to give
            return cls(log_densities, z.mean(axis=0), spread.T)
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov((gradients @ spread).T)))
        return cls(log_densities, z.mean(axis=0), (spread @ vectors * values**-0.25).T)

    def to_z(self, u: Array) -> Array:
        return self.mean + (u * self.root if self.root.ndim == 1 else u @ self.root)

    def to_u(self, z: Array) -> Array:
        centred = z - self.mean
        return centred / self.root if self.root.ndim == 1 else centred @ np.linalg.inv(self.root)

    @cached_property
    def log_volume(self) -> float:
        is_diagonal = self.root.ndim == 1
        log_det = np.log(self.root).sum() if is_diagonal else np.linalg.slogdet(self.root)[1]
        return float(log_det + len(self.mean) / 2 * np.log(2 * np.pi))

    def at(self, u: Array) -> _State:
        progress.tick()
        return self.state(u, *self.log_densities(self.to_z(u)))

    def state(self, u: Array, values: Array, gradients: Array) -> _State:
        in_u = gradients * self.root if self.root.ndim == 1 else gradients @ self.root.T
        return _State(u, values + self.log_volume + np.vecdot(u, u) / 2, in_u + u)


def log_integral(
    log_densities: LogDensities,
    is_inside: Callable[[Array], Array],
    draws: Array,
    rng: np.random.Generator,
    wanted_error: float,
    most_gradients: float,
) -> LogIntegral:
    """The log integral of a density over a region, from its `draws` (s, size) there, in order.

    `is_inside` is True for each z (s, size) of the region. Annealing is added, and lengthened,
    until the error is as small as wanted or the next try would take over `most_gradients`.
    """
    values, gradients = log_densities(draws)
    if len(draws) < 2 * N_BATCHES or not np.isfinite(values).all():
        return NO_ESTIMATE
    first, second = np.array_split(np.arange(len(draws)), 2)
    halves = []
    for fitted, held_out in ((first, second), (second, first)):
        if not np.ptp(draws[fitted], axis=0).all():  # the chains never moved
            return NO_ESTIMATE
        gaussian = _Gaussian.fit(log_densities, draws[fitted], gradients[fitted])
        u = gaussian.to_u(draws[held_out])
        halves.append((gaussian, gaussian.state(u, values[held_out], gradients[held_out])))

    estimate = _mean([_bridge(*half, is_inside, 0, rng) for half in halves])
    for n_stages in STAGES:
        n_gradients = 4 * min(MOST_PATHS, len(first)) * n_stages * N_LEAPFROGS
        if estimate.error <= wanted_error or n_gradients > most_gradients:
            break
        annealed = _mean([_bridge(*half, is_inside, n_stages, rng) for half in halves])
        estimate = min(estimate, annealed, key=lambda one: one.error)
    return estimate


def standard_error(series: Array) -> Array:
    """The standard error of the mean of autocorrelated values (s, ...), by batch means."""
    batches = np.array_split(series, min(N_BATCHES, len(series)))
    means = np.array([batch.mean(axis=0) for batch in batches])
    between = means.std(axis=0, ddof=1) / np.sqrt(len(means))
    return np.maximum(between, series.std(axis=0) / np.sqrt(len(series)))


def _mean(halves: list[LogIntegral]) -> LogIntegral:
    """The mean of two estimates. Its error is raised if they differ by more than theirs allow."""
    first, second = halves
    if not np.isfinite(first.error + second.error):
        return NO_ESTIMATE
    error = max(np.hypot(first.error, second.error) / 2, abs(first.value - second.value) / 4)
    return LogIntegral((first.value + second.value) / 2, float(error))


def _bridge(
    gaussian: _Gaussian,
    draws: _State,
    is_inside: Callable[[Array], Array],
    n_stages: int,
    rng: np.random.Generator,
) -> LogIntegral:
    if n_stages:
        draws = _spaced(draws, MOST_PATHS)
    proposals = gaussian.at(rng.standard_normal(draws.u.shape))
    forward, backward = proposals.log_ratio.copy(), draws.log_ratio
    if n_stages:
        step = _step_size(gaussian, _spaced(draws, N_TRIAL_MOVES), rng)
        powers = np.linspace(0, 1, n_stages + 2)
        proposals, forward = _anneal(gaussian, proposals, powers, step, rng)
        _, backward = _anneal(gaussian, draws, powers[::-1], step, rng)
    # The paths may leave the region on the way: only where they end matters.
    possible = np.flatnonzero(np.isfinite(forward))
    forward[possible[~is_inside(gaussian.to_z(proposals.u[possible]))]] = -np.inf
    return _solve(forward, backward)


def _solve(forward: Array, backward: Array) -> LogIntegral:
    """The r at which expit(forward − r) and expit(r − backward) have the same mean."""
    from scipy.optimize import brentq

    possible = forward[np.isfinite(forward)]
    if not len(possible):
        return NO_ESTIMATE
    margin = np.log(len(forward)) + 1
    root = brentq(
        lambda r: expit(forward - r).mean() - expit(r - backward).mean(),
        min(possible.min(), backward.min()) - margin,
        max(possible.max(), backward.max()) + margin,
    )
    of_proposals, of_draws = expit(forward - root), expit(root - backward)
    if not (overlap := of_draws.mean()) > 0:
        return NO_ESTIMATE
    error = np.hypot(of_proposals.std() / np.sqrt(len(forward)), standard_error(of_draws))
    return LogIntegral(float(root), float(error / overlap))


def _anneal(
    gaussian: _Gaussian, state: _State, powers: Array, step: float, rng: np.random.Generator
) -> tuple[_State, Array]:
    """Carry points through Gaussian × ratio^power. Gives their ends, and mean log ratios."""
    total = state.log_ratio.copy()
    for power in powers[1:-1]:
        state, _ = _move(gaussian, state, power, step, rng)
        total += state.log_ratio
    return state, total / (len(powers) - 1)


def _move(
    gaussian: _Gaussian, start: _State, power: float, step: float, rng: np.random.Generator
) -> tuple[_State, Array]:
    """One Hamiltonian move of each point, and whether it was accepted.

    The Gaussian's part of the motion is a rotation of position and momentum, which is exact.
    """

    def energy(state: _State, momentum: Array) -> Array:
        squares = np.vecdot(state.u, state.u) + np.vecdot(momentum, momentum)
        return squares / 2 - power * state.log_ratio

    momentum, state = rng.standard_normal(start.u.shape), start
    before, cosine, sine = energy(start, momentum), np.cos(step), np.sin(step)
    with np.errstate(all="ignore"):  # a move that diverges is rejected
        for _ in range(N_LEAPFROGS):
            momentum = momentum + step / 2 * power * state.gradient
            u, momentum = cosine * state.u + sine * momentum, cosine * momentum - sine * state.u
            state = gaussian.at(u)
            momentum = momentum + step / 2 * power * state.gradient
        accepted = energy(state, momentum) - before < rng.exponential(size=len(before))
    return _State(*(np.where(accepted, new.T, old.T).T for new, old in zip(state, start))), accepted


def _step_size(gaussian: _Gaussian, draws: _State, rng: np.random.Generator) -> float:
    for step in STEP_SIZES:
        if _move(gaussian, draws, 1.0, step, rng)[1].mean() >= LEAST_ACCEPTANCE:
            break
    return step


def _spaced(state: _State, most: int) -> _State:
    size = len(state.u)
    chosen = np.linspace(0, size, min(most, size), endpoint=False).astype(int)
    return _State(*(part[chosen] for part in state))
