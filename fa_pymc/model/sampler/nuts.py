"""NUTS with no choices left to the user: a fast plan first, then more careful ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.model.sampler.chains import Settings, Steps, run_chains
from fa_pymc.model.sampler.mixing import SEPARATE_MODES, Mixing, assess_mixing
from fa_pymc.model.sampler.targets import ExploratoryTarget, Target
from fa_pymc.rotation.orientation import haar
from fa_pymc.sampling.table_density import prior_density
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.table import ParameterTable

MOST_RUNS = 5
LEAST_TUNING = 100  # with fewer tuning steps, poor mixing is no reason to run again
WANTED_SHARE, WANTED_ESS = 0.15, 600  # of the draws, or else in all: a margin over `Mixing.ok`
MOST_THINNING = 16
MOST_ACCEPTANCE = 0.999
# With many parameters the steps are short. Longer ones let the same seven go further, which gave
# up to a third more effective draws; with few parameters they gave fewer.
MANY_VALUES, ACCEPTANCE_IF_MANY = 100, 0.6
MOST_WORK = 4e11  # multiplications that a repeat run may cost: a minute or two
MOST_STORED = 1e8  # values that a thinned run may hold before thinning
N_ORIENTATIONS = 64  # of the mode, among which chains that explore the rotations start


@dataclass(frozen=True)
class Plan:
    """One way to run the chains. All sample the same posterior.

    `careful` and `whiten` choose the coordinates; see the targets' `density`.
    """

    careful: bool
    whiten: bool
    steps: Steps

    @property
    def start_spread(self) -> float:
        """Of the chains' starts about a mode, in units of z."""
        return 0.5 if self.careful else 1.0

    def accepting(self, target_accept: float | None) -> "Plan":
        """With the user's `target_accept`, if there is one."""
        if target_accept is None:
            return self
        return replace(self, steps=replace(self.steps, target_accept=target_accept))

    def __str__(self) -> str:
        options = {"careful": self.careful, "whiten": self.whiten} | vars(self.steps)
        return ", ".join(f"{name}={value}" for name, value in options.items())


# nutpie's "diag" scales by the draws and the gradients, and "draw_diag" by the draws alone, which
# is safer where the curvature varies.
FAST = Plan(careful=False, whiten=True, steps=Steps(target_accept=0.7, adaptation="diag"))
CAREFUL = Plan(careful=True, whiten=True, steps=Steps(target_accept=0.97, adaptation="draw_diag"))
EXPLORING = Plan(careful=True, whiten=False, steps=Steps(target_accept=0.9, adaptation="diag"))
OF_PRIOR = Plan(careful=True, whiten=False, steps=Steps(0.9, adaptation="draw_diag", thin=4))


@dataclass(frozen=True, eq=False)
class Run:
    """A target's draws (chain, draw, ...) on the standardised scale, with their statistics."""

    draws: Any
    stats: dict[str, Array]
    mixing: Mixing
    plan: Plan
    n_runs: int = 1


def sample_posterior(target: Target, settings: Settings, rng: np.random.Generator) -> Run:
    """Run chains from the target's modes; again, more carefully, if they diverge or crawl."""
    plan: Plan | None = _first_plan(target).accepting(settings.target_accept)
    n_runs = 0
    while plan is not None and n_runs < MOST_RUNS:
        density: Any = target.density(plan.careful, plan.whiten)
        centers = [density.locate(mode) for mode in target.modes]
        run = _run(target, density, centers, plan, settings, rng)
        n_runs += 1
        plan = _next_plan(run, target) if settings.tune >= LEAST_TUNING else None
    return replace(run, n_runs=n_runs)


def explore_rotations(
    target: ExploratoryTarget, settings: Settings, rng: np.random.Generator
) -> Run:
    """One run with all of Λ free. Each chain starts from an orientation of its own."""
    density = target.rotating_density()
    centers = [
        density.locate(mode._replace(loadings=mode.loadings @ rotation))
        for mode in target.modes
        for rotation in haar(rng, (N_ORIENTATIONS,), target.problem.n_factors)
    ]
    return _run(
        target, density, centers, EXPLORING.accepting(settings.target_accept), settings, rng
    )


def sample_prior(
    table: ParameterTable, priors: Priors, theta: Array, size: int, rng: np.random.Generator
) -> Array:
    """Draws (size, q) from a table's prior, by one thinned chain from a proper θ."""
    density = prior_density(table, priors, theta)
    settings = Settings(draws=size, tune=2 * LEAST_TUNING, chains=1, cores=1, progressbar=False)
    start = _starts([density.locate(theta)], OF_PRIOR.start_spread)
    outputs, _ = run_chains(density.compiled, start, OF_PRIOR.steps, settings, _seed(rng))
    return density.read(outputs[0])


def _run(
    target: Any,
    density: Any,
    centers: list[Array],
    plan: Plan,
    settings: Settings,
    rng: np.random.Generator,
) -> Run:
    start = _starts(centers, plan.start_spread)
    outputs, stats = run_chains(density.compiled, start, plan.steps, settings, _seed(rng))
    draws = density.read(outputs)
    mixing = assess_mixing(target.by_group(draws), int(stats["diverging"].sum()))
    return Run(draws, stats, mixing, plan)


def _starts(centers: list[Array], spread: float) -> Callable[[int], Array]:
    """Every coordinate starts at ±`spread` from a centre.

    nutpie takes its first scales from the gradient at the start, so a coordinate that began near
    its centre would be taken for a very wide one, and tuning would begin with tiny steps.
    """

    def start(seed: int) -> Array:
        rng = np.random.default_rng(seed)
        center = centers[rng.integers(len(centers))]
        return center + spread * rng.choice([-1.0, 1.0], len(center))

    return start


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))


def _first_plan(target: Target) -> Plan:
    if not target.is_regular:
        return CAREFUL
    return FAST.accepting(ACCEPTANCE_IF_MANY) if target.n_values >= MANY_VALUES else FAST


def _next_plan(run: Run, target: Target) -> Plan | None:
    """What to try after this run; None if it will do, or if nothing affordable would help."""
    mixing, plan, steps = run.mixing, run.plan, run.plan.steps
    shortfall = min(WANTED_SHARE * mixing.n_draws, WANTED_ESS) / max(mixing.ess, 1)
    if not (mixing.divergences or shortfall > 1 or not mixing.agrees):
        return None
    if not plan.careful:
        proposed = CAREFUL.accepting(max(steps.target_accept, CAREFUL.steps.target_accept))
    elif mixing.divergences:
        accept = min(round(1 - (1 - steps.target_accept) / 4, 4), MOST_ACCEPTANCE)
        accept = max(accept, steps.target_accept, CAREFUL.steps.target_accept)
        shorter = replace(steps, target_accept=accept, thin=max(steps.thin, 2))
        proposed = replace(plan, whiten=False, steps=shorter)
    elif mixing.rhat > SEPARATE_MODES and steps.thin > 1:
        return None  # no longer run will join them
    else:
        thin = min(steps.thin * int(np.ceil(max(1.5 * shortfall, 2))), MOST_THINNING)
        proposed = replace(plan, steps=replace(steps, thin=thin))
    return proposed if proposed != plan and _is_affordable(proposed, run, target) else None


def _is_affordable(plan: Plan, last: Run, target: Target) -> bool:
    """Allowing twice as many gradients for each transition as the last run took."""
    n_gradients = 2 * last.stats["n_steps"].sum() * plan.steps.thin / last.plan.steps.thin
    n_stored = plan.steps.thin * last.mixing.n_draws * target.n_values
    return bool(n_gradients * target.gradient_cost <= MOST_WORK and n_stored <= MOST_STORED)
