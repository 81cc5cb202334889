"""A posterior with the peaks that are known, and sampling it when they are separate modes.

Rotations and changes of sign make many copies of each peak, all of the same mass. To integrate the
posterior, or to say how far a draw is from a peak, each draw is taken to the nearest copy.

NUTS seldom crosses between modes, so the share of chains in each says where they started and
nothing of its mass. Here the space is divided among the modes, each part is integrated by bridge
sampling, and the draws of the parts are interleaved in those proportions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.identification.directions import find_directions
from fa_pymc.model.sampler.mixing import Assess, Modes, Run, Settings
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.ties import group_alike
from fa_pymc.rotation.orientation import procrustes
from fa_pymc.sampling.bridge import LogDensities, LogIntegral, log_integral, standard_error
from fa_pymc.sampling.density import USUAL, Density, Parameterization
from fa_pymc.spec.signs import OpenSigns

ON_THE_WAY = np.linspace(0, 1, 9)  # where the dip between two peaks is sought
MOST_EXAMINED = 1000  # variables; with more, looking for ridges costs more than a first run
SAME_Z = 1e-3  # a z that comes back within this, and not with a factor reversed, is its own copy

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


class Integrand(NamedTuple):
    """A posterior's density and its `draws`, in the coordinates z in which it is integrated.

    `read` gives each z's θ, and whether z is in the one copy of the posterior that is integrated.
    """

    log_densities: LogDensities
    draws: Array
    read: Callable[[Array], tuple[Array, Array]]
    log_copies: float = 0.0


@dataclass(frozen=True, eq=False)
class Target:
    """A problem with priors, the θ of its `peaks`, best first, and its family's `density_at`."""

    problem: Problem
    peaks: list[Array]
    density_at: Callable[[Problem, Array, Parameterization], Density]

    def density(self, how: Parameterization = USUAL) -> Density:
        """The posterior in coordinates that are centred on the best peak."""
        return self.density_at(self.problem, self.peaks[0], how)

    @property
    def is_regular(self) -> bool:
        """Whether there is one peak, whose curvature shows no ridge and no surplus factor."""
        problem = self.problem
        if len(self.peaks) > 1:
            return False
        if not problem.can_rotate or problem.data.n_variables > MOST_EXAMINED:
            return True
        moves = find_directions(problem.point_at(self.peaks[0]), problem.data.n_obs).moves
        return all(move.kind == "rotational" for move in moves)

    def rotated(self, theta: Array, rotation: Array) -> Array:
        """The θ of a problem that can rotate, with Λ multiplied by `rotation`."""
        loadings = self.problem.point_at(theta).loadings @ rotation
        return np.append(loadings, theta[loadings.size :])

    def heights_between(self, first: Array, second: Array) -> list[float]:
        """The log density along the line from `first` to the nearest copy of `second`."""
        if self.problem.can_rotate:
            loadings = (self.problem.point_at(theta).loadings for theta in (second, first))
            end = self.rotated(second, procrustes(*loadings))
        else:
            end = self._signs.align_to(second, first)
        return self.heights([first + share * (end - first) for share in ON_THE_WAY])

    def heights(self, thetas: list[Array]) -> list[float]:
        held = self.problem.for_center()
        return [held.log_density(theta)[0] for theta in thetas]

    def locate(self, theta: Array) -> Array:
        """The z (s, size) of each draw's nearest copy: its standard errors from the best peak."""
        return self._usual.locate(self._signs.align_to(theta, self.peaks[0]))

    def rough_log_mass(self) -> float:
        """`log_mass`, as if the posterior were standard normal in z."""
        size = self._usual.size
        at_center = self._usual.compiled.log_density(np.zeros(size))[0]
        return float(at_center + size / 2 * np.log(2 * np.pi) + self._log_copies)

    def log_mass(
        self,
        theta: Array,
        rng: np.random.Generator,
        wanted_error: float,
        most_gradients: float,
        belongs: Callable[[Array], Array] | None = None,
    ) -> LogIntegral:
        """The log integral of likelihood × prior, from draws (s, q). LKJ's constant is left out.

        `belongs` is True for the θ in a part of the posterior, if the draws are of that part.
        """
        if (own := self.integrand(theta)) is None:
            return LogIntegral(0.0, 0.0)

        def is_inside(z: Array) -> Array:
            proposed, is_chosen_copy = own.read(z)
            return is_chosen_copy if belongs is None else is_chosen_copy & belongs(proposed)

        found = log_integral(
            own.log_densities, is_inside, own.draws, rng, wanted_error, most_gradients
        )
        return found._replace(value=found.value + own.log_copies)

    def integrand(self, theta: Array) -> Integrand | None:
        """What `log_mass` integrates; None if every mode has the same mass by symmetry."""
        density = self._usual

        def read(z: Array) -> tuple[Array, Array]:
            proposed = density.thetas(z)
            return proposed, np.abs(self.locate(proposed) - z).max(axis=1) < SAME_Z

        return Integrand(density.compiled.log_densities, self.locate(theta), read, self._log_copies)

    @cached_property
    def _usual(self) -> Density:
        return self.density()

    @cached_property
    def _signs(self) -> OpenSigns:
        """The changes of sign that the coordinates keep. Those without the rotation keep none."""
        table = self.problem.table
        return OpenSigns(table, []) if self.problem.can_rotate else OpenSigns.of(table)

    @property
    def _log_copies(self) -> float:
        return len(self._signs.reversals) * np.log(2)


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
        # Annealing may cost as much as a run. A Gibbs sampler has no gradient, and so gets none.
        n_gradients = np.mean([np.sum(run.stats.get("n_steps", 0)) for run in runs])
        modes = _weigh(parts, theta, labels, float(n_gradients), rng)
    return _combine(runs, labels, modes, settings, assess, rng)


def _combine(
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
    chosen, diverged = _interleave(labels, modes.weights, diverging, settings, rng)
    stats = {name: values[chosen] for name, values in (stats | {"mode": labels}).items()}
    if "diverging" in stats:
        stats["diverging"] = diverged
    theta = pooled([run.theta for run in runs])[chosen]
    attrs = runs[0].attrs | {"sampler_runs": sum(run.attrs["sampler_runs"] for run in runs)}
    return Run(theta, stats, assess(theta, stats), attrs, modes)


def separate(target: Target) -> list[Target]:
    """A target for each mode that matters, with the peaks that no barrier divides."""

    def is_joined(first: Array, second: Array) -> bool:
        heights = target.heights_between(first, second)
        return min(heights) > min(heights[0], heights[-1]) - BARRIER

    parts = [replace(target, peaks=peaks) for peaks in group_alike(target.peaks, is_joined)]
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
    """The modes' weights: from their masses, or from counts of draws if that is more precise."""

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
    """Which pooled draws to keep (chain, draw), and whether each counts as divergent.

    A kept draw does if it, or any that is dropped before the next, diverged.
    Every chain has the modes in the same proportions, at random places. Within a mode the draws
    are evenly spaced and keep their order, so R-hat and ESS there mean what they usually do.
    """
    counts = np.diff(np.round(np.cumsum(weights) * settings.draws), prepend=0).astype(int)
    in_order = np.repeat(np.arange(len(weights)), counts)
    places = rng.permuted(np.tile(in_order, (settings.chains, 1)), axis=1)
    chosen, diverged = np.empty(places.shape, dtype=int), np.empty(places.shape, dtype=bool)
    for mode in np.flatnonzero(counts):
        own = np.flatnonzero(labels == mode)
        size = settings.chains * counts[mode]
        spaced = np.arange(size) * len(own) // size
        chosen[places == mode] = own[spaced]
        diverged[places == mode] = np.logical_or.reduceat(diverging[own], spaced)
    return chosen, diverged
