"""NUTS with no choices left to the user: fast coordinates first, then more careful ones."""

import threading
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import nutpie
from threadpoolctl import threadpool_limits

from fa_pymc.core.identification.directions import find_directions
from fa_pymc.core.problem import Problem
from fa_pymc.core.sampling.coordinates import Chart, locate, make_chart, points_at
from fa_pymc.data.arrays import Array
from fa_pymc.model.sampler import density
from fa_pymc.model.sampler.mixing import Mixing, assess_mixing
from fa_pymc.model.sampler.native import nutpie_model
from fa_pymc.spec.point import Point

_COMPILER = threading.Lock()  # PyTensor's compiler is not safe to share between threads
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


@dataclass(frozen=True)
class Settings:
    draws: int
    tune: int
    chains: int
    cores: int | None
    progressbar: bool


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
    chart = make_chart(problem, modes[0], plan.n_pinned, plan.whiten)
    trace = _run_chains(
        problem, chart, [locate(chart, mode) for mode in modes], plan, settings, rng
    )
    draws = points_at(chart, trace.posterior["z"].to_numpy()[:, plan.thin - 1 :: plan.thin])

    def kept(name: str) -> Array:
        return trace.sample_stats[name].to_numpy().reshape(settings.chains, -1, plan.thin)

    # A draw answers for every transition since the one before, so thinning hides nothing.
    stats = {
        "diverging": kept("diverging").any(axis=-1),
        "n_steps": kept("n_steps").sum(axis=-1).astype(int),
        "tree_depth": kept("depth").max(axis=-1).astype(int),
        "reached_max_treedepth": kept("maxdepth_reached").any(axis=-1),
        "acceptance_rate": kept("mean_tree_accept").mean(axis=-1),
        "step_size": kept("step_size")[..., -1],
        "energy": kept("energy")[..., -1],
        "lp": kept("logp")[..., -1],
    }
    return Run(draws, stats, assess_mixing(draws, int(stats["diverging"].sum())), plan)


def _run_chains(
    problem: Problem,
    chart: Chart,
    centers: list[Array],
    plan: Plan,
    settings: Settings,
    rng: np.random.Generator,
) -> Any:
    def start(seed: int) -> Array:
        own = np.random.default_rng(seed)
        spread = 1.0 if plan.adaptation == "diag" else 0.5
        return centers[own.integers(len(centers))] + spread * own.standard_normal(chart.size)

    with _COMPILER:
        model = nutpie_model(
            density.compiled(), density.arguments(problem, chart), chart.size, start
        )
    # The chains already fill the cores, and a fixed thread count keeps the draws reproducible.
    with threadpool_limits(1):
        sampler = nutpie.sample(
            model,
            draws=settings.draws * plan.thin,
            tune=settings.tune,
            chains=settings.chains,
            cores=settings.cores,
            seed=int(rng.integers(2**62)),
            progress_bar=settings.progressbar,
            save_warmup=False,
            adaptation=plan.adaptation,
            target_accept=plan.target_accept,
            blocking=False,  # when blocking, nutpie swallows Ctrl-C and returns unfinished chains
        )
        try:
            return sampler.wait()
        except KeyboardInterrupt:
            sampler.cancel()
            raise
