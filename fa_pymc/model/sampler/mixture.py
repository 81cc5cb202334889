"""Sampling a posterior that has separate modes: a run from each, combined by their masses.

NUTS seldom crosses between modes, so the share of chains in each says where they started and
nothing of its mass. Here the space is divided among the modes, each part is integrated by bridge
sampling, and the draws of the parts are interleaved in those proportions. Where the masses are
known by symmetry, only that last step, `combine`, is needed.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import logsumexp, softmax

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.model.sampler.chains import Settings
from fa_pymc.model.sampler.mixing import Assess, Modes, Run
from fa_pymc.model.sampler.targets import Target
from fa_pymc.sampling.bridge import LogIntegral, standard_error

BARRIER = 1.5  # a dip in the log density that NUTS crosses freely, and that so separates no modes
NEGLIGIBLE = 8  # in rough log mass below the best: such a mode is due about one draw in 3,000
# A peak with less than this share of one run's draws, its own run's among them, holds no chain:
# it is on the slope of another mode.
LEAST_HELD = 0.05
LEAST_ENTERED = 0.015  # of each chain's draws, for a peak that is not expected to hold many
WANTED_ERROR = 0.02  # of each log mass, which leaves a weight an error of 0.007 at most
COUNTING_ERROR = 0.01  # of a share of the draws: a third of what a weight may be out by
# These compare successive draws, which here are not successive transitions.
OF_ONE_CHAIN = ("energy", "thinned_energy", "energy_change")


def sample_modes(
    sampler: Callable[[Target, Settings, Assess, np.random.Generator], Run],
    target: Target,
    settings: Settings,
    assess: Assess,
    rng: np.random.Generator,
) -> Run:
    """The `sampler`'s run if there is one mode. Otherwise a run in which each has its weight."""
    parts = separate(target)
    if len(parts) == 1:
        return sampler(parts[0], settings, assess, rng)
    runs, is_covered = [], np.zeros(len(parts), dtype=bool)
    with progress.task("Separate modes", "sampled", total=len(parts)) as task:
        for i, part in enumerate(parts):
            if not is_covered[i]:
                runs.append(sampler(part, settings, assess, rng))
                is_crossed = _crossed_freely(parts, runs[-1], settings.chains)
                if is_crossed.all():
                    return runs[-1]
                is_covered |= is_crossed
            task.advance()
    theta = pooled([run.theta for run in runs])
    with one_blas_thread(), progress.task("Weighing the modes"):
        labels = _nearest(parts, theta)
        counts = np.bincount(labels, minlength=len(parts))
        is_held = counts >= LEAST_HELD * settings.chains * settings.draws
        if is_held.sum() == 1:
            by_run = labels.reshape(len(runs), -1)
            return runs[int(np.argmax(np.sum(by_run == is_held.argmax(), axis=1)))]
        if not is_held.all():
            parts = [part for part, held in zip(parts, is_held) if held]
            labels = _nearest(parts, theta)
        n_gradients = np.mean([run.stats["n_steps"].sum() for run in runs])
        modes = _weigh(parts, theta, labels, float(n_gradients), rng)
    run = combine(runs, labels, modes, settings, assess, rng)
    n_runs = sum(run.attrs["sampler_runs"] for run in runs)
    return replace(run, attrs=run.attrs | {"sampler_runs": n_runs})


def combine(
    runs: list[Run],
    labels: Array,
    modes: Modes,
    settings: Settings,
    assess: Assess,
    rng: np.random.Generator,
) -> Run:
    """One run in which each mode has its weight. `labels` has the mode of each `pooled` draw."""
    order = np.argsort(-modes.weights, kind="stable")
    modes = replace(modes, weights=modes.weights[order], errors=modes.errors[order])
    labels = np.argsort(order)[labels]
    names = [name for name in runs[0].stats if name not in OF_ONE_CHAIN]
    stats = {name: pooled([run.stats[name] for run in runs]) for name in names}
    diverging = stats.get("diverging", np.zeros(len(labels), dtype=bool))
    chosen, answers = _interleave(labels, modes.weights, diverging, settings, rng)
    stats = {name: values[chosen] for name, values in (stats | {"mode": labels}).items()}
    if "diverging" in stats:
        stats["diverging"] = answers
    theta = pooled([run.theta for run in runs])[chosen]
    return Run(theta, stats, assess(theta, stats), runs[0].attrs, modes)


def separate(target: Target) -> list[Target]:
    """A target for each mode that matters, with the peaks that no barrier divides."""
    modes: list[list[Array]] = []
    for peak in target.peaks:
        for peaks in modes:
            heights = target.heights_between(peaks[0], peak)
            if min(heights) > min(heights[0], heights[-1]) - BARRIER:
                peaks.append(peak)
                break
        else:
            modes.append([peak])
    parts = [replace(target, peaks=peaks) for peaks in modes]
    if len(parts) == 1:
        return parts
    with one_blas_thread():
        masses = [part.rough_log_mass() for part in parts]
    return [part for part, mass in zip(parts, masses) if mass >= max(masses) - NEGLIGIBLE]


def _crossed_freely(parts: list[Target], run: Run, n_chains: int) -> Array:
    """True for the modes that every chain enters, so often that counting gives their shares."""
    labels = _nearest(parts, pooled([run.theta]))
    is_in = labels[:, None] == np.arange(len(parts))
    # A few draws may be only the tail of another mode, with a barrier still beyond them.
    expected = softmax([part.rough_log_mass() for part in parts])
    enough = np.clip(expected / 3, LEAST_ENTERED, LEAST_HELD)
    is_entered = is_in.reshape(n_chains, -1, len(parts)).mean(axis=1).min(axis=0) >= enough
    return is_entered & (standard_error(1.0 * is_in) <= COUNTING_ERROR)


def _nearest(parts: list[Target], theta: Array) -> Array:
    """For each draw, the number of the part whose peak is the fewest standard errors away."""
    distances = []
    for part in parts:
        distances.append(np.linalg.norm(part.locate(theta), axis=-1))
        progress.tick()
    return np.argmin(distances, axis=0)


def pooled(by_run: list[Array]) -> Array:
    """Every chain of every run end to end, for arrays (chain, draw, ...)."""
    return np.concatenate([chain for run in by_run for chain in run])


def _weigh(
    parts: list[Target],
    theta: Array,
    labels: Array,
    most_gradients: float,
    rng: np.random.Generator,
) -> Modes:
    """By the modes' masses; or, if chains cross so often that it is more precise, by counting."""

    def belongs(mode: int, proposed: Array) -> Array:
        return _nearest(parts, proposed) == mode

    masses = []
    for mode, part in enumerate(parts):
        own = theta[labels == mode]
        masses.append(part.log_mass(own, rng, WANTED_ERROR, most_gradients, partial(belongs, mode)))
    values, errors = np.transpose(masses)
    weights = softmax(values)
    total = LogIntegral(float(logsumexp(values)), float(np.linalg.norm(weights * errors)))
    # ∂wᵢ/∂ log massⱼ = wᵢ (δᵢⱼ − wⱼ)
    slopes = np.diag(weights) - np.outer(weights, weights)
    by_mass = Modes(weights, np.linalg.norm(slopes * errors, axis=1), total)

    is_in = 1.0 * (labels[:, None] == np.arange(len(parts)))
    by_count = Modes(is_in.mean(axis=0), standard_error(is_in), total)
    return by_mass if by_mass.errors.max() < by_count.errors.max() else by_count


def _interleave(
    labels: Array, weights: Array, diverging: Array, settings: Settings, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Which pooled draws to keep (chain, draw), and whether each answers for a divergence.

    Every chain has the modes in the same proportions, at random places. Within a mode the draws
    are evenly spaced and keep their order, so R-hat and ESS there mean what they usually do.
    """
    counts = np.diff(np.round(np.cumsum(weights) * settings.draws), prepend=0).astype(int)
    in_order = np.repeat(np.arange(len(weights)), counts)
    places = rng.permuted(np.tile(in_order, (settings.chains, 1)), axis=1)
    chosen, answers = np.empty(places.shape, dtype=int), np.empty(places.shape, dtype=bool)
    for mode in np.flatnonzero(counts):
        own = np.flatnonzero(labels == mode)
        size = settings.chains * counts[mode]
        spaced = np.arange(size) * len(own) // size
        chosen[places == mode] = own[spaced]
        answers[places == mode] = np.logical_or.reduceat(diverging[own], spaced)
    return chosen, answers
