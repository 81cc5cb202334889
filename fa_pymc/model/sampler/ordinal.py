"""Draws from the ordered-probit posterior: by the Gibbs sampler, or where it cannot go, by NUTS."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.gibbs import tables
from fa_pymc.families.ordinal.gibbs.chains import Sampler, sharing_cores, starting_state
from fa_pymc.families.ordinal.gibbs.model import Draws, Rows, Structure
from fa_pymc.families.ordinal.normal import FAR
from fa_pymc.model.sampler.chains import Settings, run_nutpie
from fa_pymc.model.sampler.mixing import Mixing, assess_mixing
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling.kernels.compiler import showing_compilation
from fa_pymc.spec.table import ParameterTable

MAX_SWEEPS = 16  # to a kept draw
TARGET_ACCEPT = 0.8  # for NUTS, as in PyMC
FEWEST_TO_JUDGE = 400  # draws in all; a shorter run was not meant to converge


@dataclass(frozen=True, eq=False)
class OrdinalRun:
    """The working table's `theta` and the `cuts`, by (chain, draw), for responses of variance 1."""

    theta: Array
    cuts: Array
    stats: dict[str, Array]
    mixing: Mixing
    sampler: str
    plan: str


def run_gibbs(
    table: ParameterTable,
    structure: Structure,
    rows: Rows,
    estimate: Draws,
    settings: Settings,
    rng: np.random.Generator,
) -> OrdinalRun:
    """Chains that have not mixed go on for as long again, and keep every other draw."""
    state = starting_state(estimate, rows, structure.free, settings.chains, rng)
    with sharing_cores(settings.chains, settings.cores, rows.values.size) as for_chains:
        with progress.task("Tuning", "sweeps", total=settings.tune) as task:
            sampler = Sampler(rows, structure, state, for_chains, rng)
            for _ in range(settings.tune):
                sampler.tune(sampler.sweep())
                task.advance()
        n_sweeps, kept = 1, _draws(sampler, settings.draws, n_sweeps=1)
        while True:
            run = _gibbs_run(table, kept, n_sweeps)
            if run.mixing.ok or run.mixing.n_draws < FEWEST_TO_JUDGE or n_sweeps == MAX_SWEEPS:
                return run
            n_sweeps, kept = 2 * n_sweeps, kept[::-2][::-1]
            kept += _draws(sampler, settings.draws - len(kept), n_sweeps)


def _draws(sampler: Sampler, length: int, n_sweeps: int) -> list[tuple[Draws, Array]]:
    """Each with the chains' mean chance of accepting an item's step."""
    found = []
    with progress.task("Sampling", "draws", total=length) as task:
        for _ in range(length):
            chances = np.mean([sampler.sweep() for _ in range(n_sweeps)], axis=0)
            found.append((sampler.draw, chances[:, sampler.rows.is_ordinal].mean(axis=1)))
            task.advance()
    return found


def _gibbs_run(table: ParameterTable, kept: list[tuple[Draws, Array]], n_sweeps: int) -> OrdinalRun:
    each_draw, acceptance = zip(*kept)
    draws = Draws(*(np.stack(part, axis=1) for part in zip(*each_draw)))
    return OrdinalRun(
        theta=_theta_of(table, tables.cell_values(table, draws)),
        cuts=draws.cuts,
        stats={"acceptance_rate": np.stack(acceptance, axis=1)},
        mixing=assess_mixing([draws.point], divergences=0),
        sampler="Gibbs",
        plan=f"sweeps to a draw: {n_sweeps}",
    )


def run_nuts(
    problem: Problem, rows: Rows, cuts: Array, settings: Settings, seed: int
) -> OrdinalRun:
    """On the PyMC model, with every row's factors as parameters: general, but many times slower."""
    import nutpie

    from fa_pymc.model.build.ordinal import CELLS, ordinal_model

    model = ordinal_model(problem, rows, cuts, as_matrix=False)
    # nutpie refuses a start at which any slope is exactly zero, as some are where all factors are.
    with showing_compilation("Compiling the model"):
        compiled = nutpie.compile_pymc_model(
            model, var_names=[CELLS, "thresholds"], jitter_rvs={model["factors_std"]}
        )
    settings = replace(settings, target_accept=settings.target_accept or TARGET_ACCEPT)
    tree = run_nutpie(compiled, settings, seed % 2**63)
    table, diverging = problem.table, tree.sample_stats["diverging"].to_numpy()
    theta, drawn = read_draws(table, rows.is_ordinal, cuts, tree.posterior)
    return OrdinalRun(
        theta=theta,
        cuts=drawn,
        stats={"diverging": diverging, "n_steps": tree.sample_stats["n_steps"].to_numpy()},
        mixing=assess_mixing([table.points(theta).take(np.s_[:, :, 0])], int(diverging.sum())),
        sampler="NUTS (nutpie)",
        plan="every row's factors are parameters",
    )


def read_draws(
    table: ParameterTable, is_ordinal: Array, cuts: Array, posterior: Any
) -> tuple[Array, Array]:
    """`theta` and `cuts` of an `OrdinalRun`, from the PyMC model's posterior group."""
    from fa_pymc.model.build.ordinal import CELLS

    cells = posterior[CELLS].transpose("chain", "draw", ...).to_numpy()
    thresholds = posterior["thresholds"].transpose("chain", "draw", "ordinal", "threshold")
    shapes = (cells.shape[2:], thresholds.shape[2:])
    if shapes != (table.index.shape, cuts[is_ordinal, 1:-1].shape):
        raise ValueError(
            "These draws have other parameters than this model. Give the data, model and priors "
            "that build_model had."
        )
    drawn = np.tile(cuts, (*cells.shape[:2], 1, 1))
    drawn[:, :, is_ordinal, 1:-1] = np.nan_to_num(thresholds, nan=FAR)
    return _theta_of(table, tables.with_unit_responses(table, cells, is_ordinal)), drawn


def _theta_of(table: ParameterTable, values: Array) -> Array:
    """For cells that keep the table's constraints."""
    first = table.first_cells
    return (values[..., first] - table.offset[first]) / table.coefficient[first]
