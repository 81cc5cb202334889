"""One bootstrap replicate of an ordinal fit."""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Items
from fa_pymc.families.ordinal import solve
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.optimize.solve import SCREENING
from fa_pymc.workflow.fitting.exploratory import ExploratoryFit
from fa_pymc.workflow.fitting.replicates import aligned_values
from fa_pymc.workflow.ordinal.fit import pose_least_squares
from fa_pymc.workflow.ordinal.result import OrdinalFit


def ordinal_replicates(
    whole: OrdinalFit, items: Items, rngs: list[np.random.Generator]
) -> list[Array]:
    """The cells of `whole.stated` for each replicate that could be fitted."""
    found = [_refit(whole, sample, rng) for rng in rngs if (sample := items.resampled(rng))]
    return [values for values in found if values is not None]


def _refit(whole: OrdinalFit, items: Items, rng: np.random.Generator) -> Array | None:
    """From the estimates; by a whole search if they lie on the boundary, or beat other optima."""
    statistics = Statistics.of(items)
    if len(statistics.unconnected):
        return None
    problem = pose_least_squares(statistics, whole.model, whole.problem.floor)
    if whole.is_proper and (len(whole.optima) == 1 or whole.rivals.points):
        best = solve.climb(problem, whole.solution, SCREENING)
    else:
        best = solve.best_of(solve.solve(problem, whole.model.is_exploratory, None, rng))
    if not best.converged:
        return None
    if not isinstance(whole, ExploratoryFit):
        return problem.scaling.stated_values(best.theta)
    return aligned_values(whole, whole.point.unravel(best.theta), problem.data)
