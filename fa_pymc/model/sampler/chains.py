"""Running nutpie's NUTS on a compiled density.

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
from fa_pymc.sampling.kernels.compiler import CompiledDensity

POLL_SECONDS = 0.2  # between looks at how far the chains have come


@dataclass(frozen=True)
class Settings:
    """What the user chose."""

    draws: int
    tune: int
    chains: int
    cores: int | None
    progressbar: bool
    target_accept: float | None = None


@dataclass(frozen=True)
class Steps:
    """How NUTS moves: nutpie's two options, and the number of transitions to a kept draw."""

    target_accept: float
    adaptation: str
    thin: int = 1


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
        progress.task("Sampling", "steps", total) as task,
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
        """(chain, draw, thin)"""
        columns = [batch.column(name).to_numpy()[-n_draws * thin :] for batch in chains]
        return np.reshape(columns, (len(chains), n_draws, thin))

    # ArviZ's BFMI takes successive values of `energy` to be one transition apart. After thinning
    # they are not, and it would always pass.
    energy = transitions("energy")
    energies = {"energy": energy[..., -1]}
    if thin > 1:
        last_change = energy[..., -1] - energy[..., -2]
        energies = {"thinned_energy": energy[..., -1], "energy_change": last_change}
    # A draw answers for every transition since the one before, so thinning hides nothing.
    return energies | {
        "diverging": transitions("diverging").any(axis=-1),
        "n_steps": transitions("n_steps").sum(axis=-1).astype(int),
        "tree_depth": transitions("depth").max(axis=-1).astype(int),
        "reached_max_treedepth": transitions("maxdepth_reached").any(axis=-1),
        "acceptance_rate": transitions("mean_tree_accept").mean(axis=-1),
        "step_size": transitions("step_size")[..., -1],
        "lp": transitions("logp")[..., -1],
    }
