"""NUTS with no choices left to the user: a fast plan first, then more careful ones.

nutpie's public routes need a PyMC model, or call back into Python and hold the GIL. This fills in
its record of a compiled model instead, which is why nutpie is pinned to a minor version.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.model.sampler.mixing import LEAST_ESS, SEPARATE_MODES, Assess, Mixing, Run, Settings
from fa_pymc.model.sampler.modes import Target
from fa_pymc.rotation.orientation import haar
from fa_pymc.sampling.density import Density, Parameterization, prior_density
from fa_pymc.sampling.kernels.compiler import CompiledDensity
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.table import ParameterTable

NUTS = "NUTS (nutpie)"  # as a tree records its sampler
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

POLL_SECONDS = 0.2  # between looks at how far the chains have come


@dataclass(frozen=True)
class Steps:
    """How NUTS moves: nutpie's two options, and the number of transitions to a kept draw."""

    target_accept: float
    adaptation: str
    thin: int = 1


@dataclass(frozen=True)
class Plan:
    """One way to run the chains. All sample the same posterior.

    `careful` and `whiten` choose the coordinates; see `Parameterization`.
    """

    careful: bool
    whiten: bool
    steps: Steps

    @property
    def start_spread(self) -> float:
        """The distance of the chains' starts from a mode, in each coordinate of z."""
        return 0.5 if self.careful else 1.0

    def accepting(self, target_accept: float | None) -> "Plan":
        """The plan with this `target_accept`, if one is given."""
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


def sample_posterior(
    target: Target, settings: Settings, assess: Assess, rng: np.random.Generator
) -> Run:
    """Run chains from the target's peaks; again, more carefully, if they diverge or crawl."""
    plan = _first_plan(target).accepting(settings.target_accept)
    for n_runs in range(1, MOST_RUNS + 1):
        density = target.density(Parameterization(plan.careful, plan.whiten))
        run = _run(density, target.peaks, plan, settings, assess, rng, n_runs)
        proposed = _next_plan(run.mixing, plan) if settings.tune >= LEAST_TUNING else plan
        if proposed == plan or not _is_affordable(proposed, plan, run, density):
            break
        plan = proposed
    return run


def explore_rotations(
    target: Target, settings: Settings, assess: Assess, rng: np.random.Generator
) -> Run:
    """One run with all of Λ free. Each chain starts from an orientation of its own."""
    density = target.density(Parameterization(keeps_rotation=True))
    centers = [
        target.rotated(peak, rotation)
        for peak in target.peaks
        for rotation in haar(rng, (N_ORIENTATIONS,), target.problem.n_factors)
    ]
    return _run(
        density, centers, EXPLORING.accepting(settings.target_accept), settings, assess, rng
    )


def sample_prior(
    table: ParameterTable, priors: Priors, theta: Array, size: int, rng: np.random.Generator
) -> Array:
    """Draws (size, q) from a table's prior, by one thinned chain from a proper θ."""
    density = prior_density(table, priors, theta)
    settings = Settings(draws=size, tune=2 * LEAST_TUNING, chains=1, cores=1, progressbar=False)
    start = _starts([density.locate(theta)], OF_PRIOR.start_spread)
    outputs, _ = run_chains(density.compiled, start, OF_PRIOR.steps, settings, _seed(rng))
    return outputs[0, :, :-1]


def _run(
    density: Density,
    centers: list[Array],
    plan: Plan,
    settings: Settings,
    assess: Assess,
    rng: np.random.Generator,
    n_runs: int = 1,
) -> Run:
    start = _starts([density.locate(theta) for theta in centers], plan.start_spread)
    outputs, stats = run_chains(density.compiled, start, plan.steps, settings, _seed(rng))
    theta = outputs[..., :-1]
    attrs = {"sampler": NUTS, "sampler_plan": str(plan), "sampler_runs": n_runs}
    return Run(theta, stats, assess(theta, stats), attrs)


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
    return FAST.accepting(ACCEPTANCE_IF_MANY) if len(target.peaks[0]) >= MANY_VALUES else FAST


def _next_plan(mixing: Mixing, plan: Plan) -> Plan:
    """What to try after a run of `plan`; the same one if that will do, or if nothing would help."""
    steps = plan.steps
    wanted = min(WANTED_SHARE * mixing.n_draws, WANTED_ESS)
    if mixing.n_draws >= 4 * LEAST_ESS:  # with fewer draws, only a long thinning would reach it
        wanted = max(wanted, LEAST_ESS)
    shortfall = wanted / max(mixing.ess, 1)
    if not (mixing.divergences or shortfall > 1 or not mixing.agrees):
        return plan
    if not plan.careful:
        return CAREFUL.accepting(max(steps.target_accept, CAREFUL.steps.target_accept))
    if mixing.divergences:
        accept = min(round(1 - (1 - steps.target_accept) / 4, 4), MOST_ACCEPTANCE)
        accept = max(accept, steps.target_accept, CAREFUL.steps.target_accept)
        shorter = replace(steps, target_accept=accept, thin=max(steps.thin, 2))
        return replace(plan, whiten=False, steps=shorter)
    if mixing.rhat > SEPARATE_MODES and steps.thin > 1:
        return plan  # no longer run will join them
    thin = min(steps.thin * int(np.ceil(max(1.5 * shortfall, 2))), MOST_THINNING)
    return replace(plan, steps=replace(steps, thin=thin))


def _is_affordable(plan: Plan, last_plan: Plan, last: Run, density: Density) -> bool:
    """Whether a plan is within the limits, at twice the last run's gradients per transition."""
    n_gradients = 2 * last.stats["n_steps"].sum() * plan.steps.thin / last_plan.steps.thin
    n_stored = plan.steps.thin * last.theta.size
    return bool(n_gradients * density.cost <= MOST_WORK and n_stored <= MOST_STORED)


def run_chains(
    density: CompiledDensity,
    start: Callable[[int], Array],
    steps: Steps,
    settings: Settings,
    seed: int,
) -> tuple[Array, dict[str, Array]]:
    """The density's outputs (chain, draw, ·) and PyMC's sample statistics (chain, draw).

    `start` takes a chain's seed and gives its first z. The last output must be the log-Jacobian:
    it is taken out of `lp`, which is then the same in any coordinates.
    """
    trace = run_nutpie(
        _as_nutpie_model(density, start),
        replace(settings, draws=settings.draws * steps.thin, target_accept=steps.target_accept),
        seed,
        adaptation=steps.adaptation,
        return_raw_trace=True,
    )
    draws, statistics = trace.get_arrow_trace()
    outputs = _outputs(draws, settings.draws, steps.thin)
    stats = _stats(statistics, settings.draws, steps.thin)
    stats["lp"] = stats["lp"] - outputs[..., -1]
    return outputs, stats


def run_nutpie(model: Any, settings: Settings, seed: int, **options: Any) -> Any:
    """`nutpie.sample` for a compiled model, with our progress line. Ctrl-C discards every draw."""
    import nutpie

    tune = max(settings.tune, 1)  # nutpie needs one tuning step
    total = settings.chains * (tune + settings.draws)

    def count(chains: list[Any]) -> None:
        task.done = sum(chain.finished_draws for chain in chains)

    # The chains already fill the cores, and a fixed thread count keeps the draws reproducible.
    with (
        one_blas_thread(),
        progress.silenced(when=not settings.progressbar),
        progress.task("Sampling", "iterations", total) as task,
    ):
        sampler = nutpie.sample(
            model,
            draws=settings.draws,
            tune=tune,
            chains=settings.chains,
            cores=settings.cores,
            seed=seed,
            progress_bar=False,  # its own bar shows nothing in a log
            progress_callback=count,
            save_warmup=False,
            target_accept=settings.target_accept,
            blocking=False,  # when blocking, nutpie swallows Ctrl-C and returns unfinished chains
            **options,
        )
        try:
            return _wait_for(sampler)
        except KeyboardInterrupt:
            sampler.cancel()
            raise


def _wait_for(sampler: Any) -> Any:
    while True:
        try:
            return sampler.wait(timeout=POLL_SECONDS)
        except TimeoutError:
            progress.tick()


def _as_nutpie_model(density: CompiledDensity, start: Callable[[int], Array]) -> Any:
    from nutpie.compile_pymc import CompiledPyMCModel

    shape = (density.n_outputs,)
    return CompiledPyMCModel(
        dims={},
        compiled_logp_func=density.density,
        compiled_expand_func=density.parameters,
        initial_point_func=start,
        shared_data={},
        shared_var_keys={},
        user_data=density.record,
        n_expanded=density.n_outputs,
        shape_info=(["outputs"], [slice(0, density.n_outputs)], [shape]),
        logp_func=density,  # never called: it keeps the density's inputs alive
        expand_func=None,
        _n_dim=density.size,
        _shapes={"outputs": shape},
        _coords={},
    )


def _outputs(chains: list[Any], n_draws: int, thin: int) -> Array:
    """The kept draws, from one Arrow batch per chain that begins with the tuning steps."""
    import pyarrow

    kept = []
    for batch in chains:
        values = pyarrow.array(batch.column("outputs")).flatten().to_numpy()
        kept.append(values.reshape(batch.num_rows, -1)[-n_draws * thin :][thin - 1 :: thin])
    return np.stack(kept)


def _stats(chains: list[Any], n_draws: int, thin: int) -> dict[str, Array]:
    def transitions(name: str) -> Array:
        """One statistic of every transition after tuning (chain, draw, thin)."""
        columns = [batch.column(name).to_numpy()[-n_draws * thin :] for batch in chains]
        return np.reshape(columns, (len(chains), n_draws, thin))

    # ArviZ's BFMI takes successive values of `energy` to be one transition apart. After thinning
    # they are not, and it would always pass.
    energy = transitions("energy")
    energies = {"energy": energy[..., -1]}
    if thin > 1:
        last_change = energy[..., -1] - energy[..., -2]
        energies = {"thinned_energy": energy[..., -1], "energy_change": last_change}
    # A draw's statistics cover every transition since the one before, so thinning hides nothing.
    return energies | {
        "diverging": transitions("diverging").any(axis=-1),
        "n_steps": transitions("n_steps").sum(axis=-1).astype(int),
        "tree_depth": transitions("depth").max(axis=-1).astype(int),
        "reached_max_treedepth": transitions("maxdepth_reached").any(axis=-1),
        "acceptance_rate": transitions("mean_tree_accept").mean(axis=-1),
        "step_size": transitions("step_size")[..., -1],
        "lp": transitions("logp")[..., -1],
    }
