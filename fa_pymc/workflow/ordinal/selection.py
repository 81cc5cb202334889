"""Choosing among models of ordinal items, which have no likelihood to compare."""

from dataclasses import replace

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Items
from fa_pymc.families.ordinal.correlations import Correlations
from fa_pymc.families.ordinal.refusals import check_width
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.workflow.fitting.result import Fit


def comparison_columns(fit: Fit) -> dict[str, float]:
    indices = fit.indices
    return {
        "n_parameters": indices.n_parameters,
        "chi_square": indices.chi_square,
        "chi_square_scaled": indices.chi_square_scaled,
        "df": indices.df,
        "p_value": indices.p_value,
        "p_value_scaled": indices.p_value_scaled,
        "rmsea_scaled": indices.rmsea_scaled,
        "cfi_scaled": indices.cfi_scaled,
        "tli_scaled": indices.tli_scaled,
        "srmr": indices.srmr,
    }


def scaled_difference(narrow: Fit, wide: Fit) -> float:
    return wide.family.scaled_difference(
        narrow.estimate, wide.estimate, narrow.indices, wide.indices
    )


def with_items(fit: Fit, items: Items | None) -> Fit:
    """A fit with its rows again, if it lost them on the way back from another process."""
    if items is None or fit.problem.objective.statistics.influence:
        return fit
    objective = replace(fit.problem.objective, statistics=Statistics.of(items))
    problem = replace(fit.problem, objective=objective)
    return replace(fit, estimate=replace(fit.estimate, problem=problem))


def polychoric_spectra(items: Items, size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The eigenvalues (p,) for the items, and (size, p) for copies whose columns are shuffled."""
    check_width(len(items.coding.names))
    simulated = []
    with progress.task("Parallel analysis", "replicates", total=size) as task:
        for _ in range(size):
            simulated.append(_spectrum(items.shuffled(rng)))
            task.advance()
    return _spectrum(items), np.array(simulated)


def _spectrum(items: Items) -> Array:
    """The latent correlations' eigenvalues, largest first. An unknown correlation counts as 0."""
    return np.linalg.eigvalsh(np.nan_to_num(Correlations.of(items).matrix))[::-1]
