"""Choosing among models of ordinal items, which have no likelihood to compare."""

from dataclasses import replace

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Items
from fa_pymc.families.ordinal.correlations import Correlations
from fa_pymc.families.ordinal.inference import Mixture, fitted_directions, whitened_root
from fa_pymc.families.ordinal.refusals import check_width
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.inference.sampling_error import tangent_basis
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
    """Satorra's (2000) statistic for nested models, scaled and shifted as in lavaan's `anova`.

    The rise in (n − 1)F is a mixture of χ², along the moves that only the wider model can make.
    """
    of_wide, of_narrow = (
        fitted_directions(
            replace(fit.problem, scaling=fit.problem.scaling.structure),
            fit.theta[: fit.problem.n_structural],
        )
        for fit in (wide, narrow)
    )
    order = _statistics_order(np.array([narrow.names.index(name) for name in wide.names]))
    added = of_wide @ tangent_basis(of_narrow[order].T @ of_wide[: len(order)])
    mixture = Mixture.of(whitened_root(wide.problem.objective) @ added)
    rise = narrow.indices.chi_square - wide.indices.chi_square
    return mixture.correction(narrow.df - wide.df).apply(rise)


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


def _statistics_order(variables: Array) -> Array:
    """Where each statistic was, before the variables were put in this order."""
    p = len(variables)
    first, second = np.triu_indices(p)
    place = np.zeros((p, p), dtype=int)
    place[first, second] = place[second, first] = np.arange(len(first))
    return np.concatenate([place[variables[first], variables[second]], len(first) + variables])
