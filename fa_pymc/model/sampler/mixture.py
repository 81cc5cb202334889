"""Sampling a posterior that has separate modes: a run from each, combined by their masses.

NUTS seldom crosses between modes, so the share of chains in each says where they started and
nothing of its mass. Here the space is divided among the modes, each part is integrated by bridge
sampling, and the draws of the parts are interleaved in those proportions.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.model.sampler.chains import Settings
from fa_pymc.model.sampler.mixing import Modes, assess_mixing
from fa_pymc.model.sampler.nuts import Run
from fa_pymc.sampling.bridge import Estimate, standard_error
from fa_pymc.sampling.charts import Chart, nearest_chart, take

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
    sampler: Callable[[Any, Settings, np.random.Generator], Run],
    target: Any,
    settings: Settings,
    rng: np.random.Generator,
) -> tuple[Run, Modes | None]:
    """The `sampler`'s run if there is one mode. Otherwise a run in which each has its weight."""
    parts = separate(target)
    if len(parts) == 1:
        return sampler(parts[0], settings, rng), None
    with one_blas_thread():
        charts = [part.chart() for part in parts]
    runs, is_covered = [], np.zeros(len(parts), dtype=bool)
    with progress.task("Separate modes", "sampled", total=len(parts)) as task:
        for i, part in enumerate(parts):
            if not is_covered[i]:
                runs.append(sampler(part, settings, rng))
                is_crossed = _crossed_freely(charts, runs[-1], settings.chains)
                if is_crossed.all():
                    return runs[-1], None
                is_covered |= is_crossed
            task.advance()
    draws = pooled([run.draws for run in runs])
    names = [name for name in runs[0].stats if name not in OF_ONE_CHAIN]
    stats = {name: pooled([run.stats[name] for run in runs]) for name in names}
    with one_blas_thread(), progress.task("Weighing the modes"):
        labels = nearest_chart(charts, draws)
        counts = np.bincount(labels, minlength=len(charts))
        is_held = counts >= LEAST_HELD * settings.chains * settings.draws
        if is_held.sum() == 1:
            by_run = labels.reshape(len(runs), -1)
            return runs[int(np.argmax(np.sum(by_run == is_held.argmax(), axis=1)))], None
        if not is_held.all():
            charts = [chart for chart, held in zip(charts, is_held) if held]
            labels = nearest_chart(charts, draws)
        modes = _weigh(charts, draws, labels, stats["n_steps"].sum() / len(runs), rng)

    order = np.argsort(-modes.weights, kind="stable")
    modes = replace(modes, weights=modes.weights[order], errors=modes.errors[order])
    labels = np.argsort(order)[labels]
    chosen, diverging = interleave(labels, modes.weights, stats["diverging"], settings, rng)
    stats = {name: values[chosen] for name, values in stats.items()}
    stats |= {"diverging": diverging, "mode": labels[chosen]}
    draws = take(draws, chosen)
    mixing = assess_mixing(target.by_group(draws), int(diverging.sum()), stats["mode"])
    return Run(draws, stats, mixing, runs[0].plan, sum(run.n_runs for run in runs)), modes


def separate(target: Any) -> list[Any]:
    """A target for each mode that matters, with the peaks that no barrier divides."""
    modes: list[list[Any]] = []
    for peak in target.modes:
        for peaks in modes:
            heights = target.heights_between(peaks[0], peak)
            if min(heights) > min(heights[0], heights[-1]) - BARRIER:
                peaks.append(peak)
                break
        else:
            modes.append([peak])
    parts = [target.with_modes(peaks) for peaks in modes]
    if len(parts) == 1:
        return parts
    with one_blas_thread():
        masses = [part.chart().rough_log_mass() for part in parts]
    return [part for part, mass in zip(parts, masses) if mass >= max(masses) - NEGLIGIBLE]


def _crossed_freely(charts: list[Chart], run: Run, n_chains: int) -> Array:
    """True for the modes that every chain enters, so often that counting gives their shares."""
    labels = nearest_chart(charts, pooled([run.draws]))
    is_in = labels[:, None] == np.arange(len(charts))
    # A few draws may be only the tail of another mode, with a barrier still beyond them.
    expected = softmax([chart.rough_log_mass() for chart in charts])
    enough = np.clip(expected / 3, LEAST_ENTERED, LEAST_HELD)
    is_entered = is_in.reshape(n_chains, -1, len(charts)).mean(axis=1).min(axis=0) >= enough
    return is_entered & (standard_error(1.0 * is_in) <= COUNTING_ERROR)


def pooled(by_run: list[Any]) -> Any:
    """Every chain of every run end to end, for arrays (chain, draw, ...) or records of them."""
    if isinstance(by_run[0], tuple):
        return type(by_run[0])(*(pooled(list(part)) for part in zip(*by_run)))
    return np.concatenate([chain for run in by_run for chain in run])


def _weigh(
    charts: list[Chart], draws: Any, labels: Array, most_gradients: float, rng: np.random.Generator
) -> Modes:
    """By the modes' masses; or, if chains cross so often that it is more precise, by counting."""

    def belongs(mode: int, proposed: Any) -> Array:
        return nearest_chart(charts, proposed) == mode

    masses = []
    for mode, chart in enumerate(charts):
        own = take(draws, labels == mode)
        masses.append(
            chart.log_mass(own, rng, WANTED_ERROR, most_gradients, partial(belongs, mode))
        )
    values, errors = np.transpose(masses)
    weights = softmax(values)
    total = Estimate(float(logsumexp(values)), float(np.linalg.norm(weights * errors)))
    # ∂wᵢ/∂ log massⱼ = wᵢ (δᵢⱼ − wⱼ)
    slopes = np.diag(weights) - np.outer(weights, weights)
    by_mass = Modes(weights, np.linalg.norm(slopes * errors, axis=1), total)

    is_in = 1.0 * (labels[:, None] == np.arange(len(charts)))
    by_count = Modes(is_in.mean(axis=0), standard_error(is_in), total)
    return by_mass if by_mass.errors.max() < by_count.errors.max() else by_count


def interleave(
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
