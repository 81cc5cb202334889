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
class Plan:
    """One way to run the chains. All sample the same posterior.

    `careful` and `whiten` choose the coordinates; see `Parameterization`. The next two are nutpie's
    options, and `thin` is the number of transitions to a kept draw.
    """

    careful: bool
    whiten: bool
    target_accept: float
    adaptation: str
    thin: int = 1

    def accepting(self, target_accept: float | None) -> "Plan":
        """The plan with this `target_accept`, if one is given."""
        return replace(self, target_accept=target_accept or self.target_accept)

    def attrs(self, n_runs: int = 1) -> dict[str, Any]:
        """What a tree records of a run by this plan."""
        options = ", ".join(f"{name}={value}" for name, value in vars(self).items())
        return {"sampler": NUTS, "sampler_plan": options, "sampler_runs": n_runs}


# nutpie's "diag" scales by the draws and the gradients, and "draw_diag" by the draws alone, which
# is safer where the curvature varies.
FAST = Plan(careful=False, whiten=True, target_accept=0.7, adaptation="diag")
CAREFUL = Plan(careful=True, whiten=True, target_accept=0.97, adaptation="draw_diag")
EXPLORING = Plan(careful=True, whiten=False, target_accept=0.9, adaptation="diag")
OF_PRIOR = Plan(careful=True, whiten=False, target_accept=0.9, adaptation="draw_diag", thin=4)


def sample_posterior(
    target: Target, settings: Settings, assess: Assess, rng: np.random.Generator
) -> Run:
    """Run chains from the target's peaks; again, more carefully, if they diverge or crawl."""
    plan = _first_plan(target).accepting(settings.target_accept)
    for n_runs in range(1, MOST_RUNS + 1):
        density = target.density(Parameterization(plan.careful, plan.whiten))
        theta, stats = run_chains(density, target.peaks, plan, settings, rng)
        run = Run(theta, stats, assess(theta, stats), plan.attrs(n_runs))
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
    plan = EXPLORING.accepting(settings.target_accept)
    theta, stats = run_chains(density, centers, plan, settings, rng)
    return Run(theta, stats, assess(theta, stats), plan.attrs())


def sample_prior(
    table: ParameterTable, priors: Priors, theta: Array, size: int, rng: np.random.Generator
) -> Array:
    """Draws (size, q) from a table's prior, by one thinned chain from a proper θ."""
    density = prior_density(table, priors, theta)
    settings = Settings(draws=size, tune=2 * LEAST_TUNING, chains=1, cores=1, progressbar=False)
    return run_chains(density, [theta], OF_PRIOR, settings, rng)[0][0]


def _first_plan(target: Target) -> Plan:
    if not target.is_regular:
        return CAREFUL
    return FAST.accepting(ACCEPTANCE_IF_MANY) if len(target.peaks[0]) >= MANY_VALUES else FAST


def _next_plan(mixing: Mixing, plan: Plan) -> Plan:
    """What to try after a run of `plan`; the same one if that will do, or if nothing would help."""
    wanted = min(WANTED_SHARE * mixing.n_draws, WANTED_ESS)
    if mixing.n_draws >= 4 * LEAST_ESS:  # with fewer draws, only a long thinning would reach it
        wanted = max(wanted, LEAST_ESS)
    shortfall = wanted / max(mixing.ess, 1)
    if not (mixing.divergences or shortfall > 1 or not mixing.agrees):
        return plan
    if not plan.careful:
        return CAREFUL.accepting(max(plan.target_accept, CAREFUL.target_accept))
    if mixing.divergences:
        accept = min(round(1 - (1 - plan.target_accept) / 4, 4), MOST_ACCEPTANCE)
        accept = max(accept, plan.target_accept, CAREFUL.target_accept)
        return replace(plan, whiten=False, target_accept=accept, thin=max(plan.thin, 2))
    if mixing.rhat > SEPARATE_MODES and plan.thin > 1:
        return plan  # no longer run will join them
    thin = min(plan.thin * int(np.ceil(max(1.5 * shortfall, 2))), MOST_THINNING)
    return replace(plan, thin=thin)


def _is_affordable(plan: Plan, last_plan: Plan, last: Run, density: Density) -> bool:
    """Whether a plan is within the limits, at twice the last run's gradients per transition."""
    n_gradients = 2 * last.stats["n_steps"].sum() * plan.thin / last_plan.thin
    n_stored = plan.thin * last.theta.size
    return bool(n_gradients * density.cost <= MOST_WORK and n_stored <= MOST_STORED)


def run_chains(
    density: Density, centers: list[Array], plan: Plan, settings: Settings, rng: np.random.Generator
) -> tuple[Array, dict[str, Array]]:
    """θ (chain, draw, q) and PyMC's sample statistics, from chains that start about the `centers`.

    The log-Jacobian is taken out of `lp`, which is then the same in any coordinates.
    """
    located, spread = [density.locate(theta) for theta in centers], 0.5 if plan.careful else 1.0

    def start(seed: int) -> Array:
        """Every coordinate of z starts at ±`spread` from a centre.

        nutpie takes its first scales from the gradient at the start, so a coordinate that began
        near its centre would be taken for a very wide one, and tuning would begin with tiny steps.
        """
        own = np.random.default_rng(seed)
        return located[own.integers(len(located))] + spread * own.choice([-1.0, 1.0], density.size)

    model = _as_nutpie_model(density.compiled, start)
    draws, statistics = _run_nutpie(model, plan, settings, int(rng.integers(2**62)))
    outputs = _outputs(draws, settings.draws, plan.thin)
    stats = _stats(statistics, settings.draws, plan.thin)
    return outputs[..., :-1], stats | {"lp": stats["lp"] - outputs[..., -1]}


def _run_nutpie(model: Any, plan: Plan, settings: Settings, seed: int) -> Any:
    """Arrow batches of the draws and their statistics. Ctrl-C discards every draw."""
    import nutpie

    tune = max(settings.tune, 1)  # nutpie needs one tuning step
    total = settings.chains * (tune + settings.draws * plan.thin)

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
            draws=settings.draws * plan.thin,
            tune=tune,
            chains=settings.chains,
            cores=settings.cores,
            seed=seed,
            progress_bar=False,  # its own bar shows nothing in a log
            progress_callback=count,
            save_warmup=False,
            target_accept=plan.target_accept,
            adaptation=plan.adaptation,
            blocking=False,  # when blocking, nutpie swallows Ctrl-C and returns unfinished chains
            return_raw_trace=True,
        )
        try:
            return _wait_for(sampler).get_arrow_trace()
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
