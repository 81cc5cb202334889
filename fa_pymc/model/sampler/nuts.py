"""NUTS with no choices left to the user: fast coordinates first, then more careful ones."""

from dataclasses import dataclass, replace

import numpy as np

from fa_pymc.core.identification.directions import find_directions
from fa_pymc.core.problem import Problem
from fa_pymc.core.sampling.density import exploratory_density
from fa_pymc.data.arrays import Array
from fa_pymc.model.sampler.chains import Settings, Steps, run_chains
from fa_pymc.model.sampler.mixing import Mixing, assess_mixing
from fa_pymc.spec.point import Point

_WORK = 4e11  # multiplications that a repeat run may cost: a few minutes
_STORED = 1e8  # values that a thinned run may hold before thinning


@dataclass(frozen=True)
class Plan:
    """One way to run the chains. All sample the same posterior."""

    n_pinned: int
    whiten: bool
    target_accept: float
    adaptation: str
    thin: int = 1

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items())


@dataclass(frozen=True, eq=False)
class Run:
    """Standardised draws (chain, draw, ...) in the chart's orientation, with their statistics."""

    draws: Point
    stats: dict[str, Array]
    mixing: Mixing
    plan: Plan
    n_runs: int = 1


def sample_posterior(
    problem: Problem,
    modes: list[Point],
    settings: Settings,
    rng: np.random.Generator,
) -> Run:
    """Run chains from `modes`, best first; again, more carefully, if they diverge or crawl."""
    loadings, uniquenesses, _ = modes[0]
    strengths = np.linalg.svd(loadings / np.sqrt(uniquenesses)[:, None], compute_uv=False) ** 2
    # Pinning a weak factor puts a pole of the Jacobian inside the posterior's bulk.
    careful = Plan(int(np.sum(strengths > 1.5)), True, 0.97, "draw_diag")
    plan = Plan(len(strengths), True, 0.7, "diag") if _is_regular(problem, modes) else careful
    cost = (problem.data.stack.values.size + 2000) * (problem.n_factors + 8)
    for n_runs in range(1, 6):
        run = replace(run_plan(problem, modes, plan, settings, rng), n_runs=n_runs)
        mixing = run.mixing
        shortfall = min(0.15 * mixing.n_draws, 600) / max(mixing.ess, 1)
        if not (mixing.divergences or shortfall > 1 or not mixing.agrees) or settings.tune < 100:
            break
        if plan.adaptation == "diag":
            plan = careful
        elif mixing.divergences:
            accept = min(round(1 - (1 - plan.target_accept) / 4, 4), 0.999)
            plan = replace(plan, whiten=False, target_accept=accept, thin=max(plan.thin, 2))
        elif mixing.rhat > 1.3 and plan.thin > 1:
            break  # separate modes, which no longer run will join
        else:
            plan = replace(plan, thin=min(plan.thin * int(np.ceil(max(1.5 * shortfall, 2))), 16))
        growth = 2 * plan.thin / run.plan.thin
        too_long = growth * run.stats["n_steps"].sum() * cost > _WORK
        if plan == run.plan or too_long or plan.thin * run.draws.loadings.size > _STORED:
            break
    return run


def _is_regular(problem: Problem, modes: list[Point]) -> bool:
    """One mode, whose curvature shows no ridge and no surplus factor."""
    if len(modes) > 1 or problem.pattern is not None:
        return False
    if problem.data.n_variables > 1000:  # looking would cost more than trying the fast plan
        return True
    moves = find_directions(modes[0], problem.data.n_obs).moves
    return all(move.kind == "rotational" for move in moves)


def run_plan(
    problem: Problem, modes: list[Point], plan: Plan, settings: Settings, rng: np.random.Generator
) -> Run:
    density = exploratory_density(problem, modes[0], plan.n_pinned, plan.whiten)
    centers = [density.locate(mode) for mode in modes]

    def start(seed: int) -> Array:
        own = np.random.default_rng(seed)
        spread = 1.0 if plan.adaptation == "diag" else 0.5
        return centers[own.integers(len(centers))] + spread * own.standard_normal(density.size)

    steps = Steps(plan.target_accept, plan.adaptation, plan.thin)
    outputs, stats = run_chains(density.compiled, start, steps, settings, int(rng.integers(2**62)))
    draws = density.read(outputs)
    return Run(draws, stats, assess_mixing(draws, int(stats["diverging"].sum())), plan)
