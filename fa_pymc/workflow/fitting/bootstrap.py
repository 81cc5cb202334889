"""The bootstrap. Every replicate has its own seed, so results do not depend on the workers."""

from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import summarize_rows
from fa_pymc.families.normal.solvers.quasi_newton import climb
from fa_pymc.families.normal.solvers.solve import SEARCH_SCORE, solve
from fa_pymc.gaussian.likelihood import log_density
from fa_pymc.inference.delta_method import CONSTANT
from fa_pymc.optimize import solve as constrained
from fa_pymc.optimize.solution import Problem, Solution
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.workflow.fitting.exploratory import ExploratoryFit
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.replicates import aligned_values
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.standard_errors import Estimates, StandardErrors, withhold
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.ordinal.bootstrap import ordinal_replicates
from fa_pymc.workflow.ordinal.result import OrdinalFit
from fa_pymc.workflow.problems import as_model, pose_constrained
from fa_pymc.workflow.tasks import run_all

TASK_SIZE = 20  # replicates per task, so that the rows are not sent again for each


def bootstrap(
    data: Any,
    model: Any = None,
    *,
    rotation: str | Rotation | None = "varimax",
    n_replicates: int = 500,
    min_uniqueness: float = 1e-6,
    random_seed: Seed = 0,
    executor: Executor | None = None,
    n_factors: int | None = None,
    pattern: Any = None,
) -> StandardErrors:
    """Standard errors and percentile intervals from resampled rows, which need not be Gaussian.

    Rows are resampled within their groups. Each replicate is fitted as `fit` would fit it,
    rotated, and given the order and signs of the fit to all rows.
    """
    model = as_model(model, n_factors, pattern)
    model.require_normal("bootstrap", "Use the robust errors of fit(...).standard_errors().")
    seen = observe(data, model)
    if seen.rows is None:
        raise ValueError("bootstrap resamples rows, so data must be a DataFrame or an array.")
    rngs = as_rng(random_seed).spawn(as_integer(n_replicates, "n_replicates", 2))
    # The replicates need only the estimates, so the fit that is sent to the workers has no rows.
    whole = fit_model(
        seen.moments.without_sources(), model, floor=min_uniqueness, rotation=rotation
    )
    if isinstance(whole, OrdinalFit) and seen.moments.items:
        replicate = partial(ordinal_replicates, whole, seen.moments.items)
    else:
        rows = [seen.rows.to_numpy()[seen.row_groups == group] for group in whole.shown_groups]
        replicate = partial(_replicates, whole, rows)
    tasks = [rngs[i : i + TASK_SIZE] for i in range(0, len(rngs), TASK_SIZE)]
    parts = run_all(replicate, tasks, executor, "Bootstrap")
    values = np.array([replicate for part in parts for replicate in part])
    if len(values) < max(n_replicates / 2, 2):
        raise ValueError(
            f"Only {len(values)} of {n_replicates} replicates could be fitted; use more rows."
        )

    estimates = Estimates.of(whole.stated, whole.values)
    replicates = _with_signs_of(estimates, Estimates.of(whole.stated, values))
    spreads = replicates.flatten().std(axis=0, ddof=1)
    spreads[spreads < CONSTANT * estimates.units().flatten()] = 0
    errors, reasons = withhold(whole, estimates.unflatten(spreads))
    if lost := n_replicates - len(values):
        reasons.append(
            f"{lost} replicates had a constant column or did not converge, and are left out."
        )
    return StandardErrors(
        labels=whole.labels,
        estimates=estimates,
        errors=errors,
        method=f"{len(values)} bootstrap replicates",
        withheld=tuple(reasons),
        replicates=replicates,
        units=whole.scale,
    )


def _replicates(whole: Fit, rows: list[Array], rngs: list[np.random.Generator]) -> list[Array]:
    """The cells of `whole.stated` for each replicate that could be fitted."""
    found = []
    for rng in rngs:
        groups = {
            label: summarize_rows(own[rng.integers(len(own), size=len(own))], whole.names)
            for label, own in zip(whole.data.labels, rows)
        }
        if all(moments.standardized.variance.all() for moments in groups.values()):
            if isinstance(whole, ExploratoryFit):
                found.append(_refit_exploratory(whole, GroupedMoments(groups), rng))
            else:
                found.append(_refit_constrained(whole, GroupedMoments(groups), rng))
    return [values for values in found if values is not None]


def _refit_exploratory(
    whole: ExploratoryFit, data: GroupedMoments, rng: np.random.Generator
) -> Array | None:
    own, shared = data.pooled.standardized, whole.problem.data
    problem = Problem(own, whole.n_factors, floor=whole.problem.floor)
    if whole.is_proper and whole.rivals.points:  # a search would end at any of them
        in_units = whole.points.take(0).rescaled(shared.scale, shared.center)
        start = in_units.standardize(own.center, own.scale)
        best = climb(problem, partial(log_density, problem), start, SEARCH_SCORE)
    else:
        best = solve(problem, None, rng).optima[0]
    return aligned_values(whole, best.point, own) if best.converged else None


def _refit_constrained(whole: Fit, data: GroupedMoments, rng: np.random.Generator) -> Array | None:
    """From the estimates; by a whole search if they lie on the boundary, or beat other optima."""
    problem = pose_constrained(data, whole.model, None, whole.problem.floor)
    best: Solution
    if whole.is_proper and (len(whole.optima) == 1 or whole.rivals.points):
        start = problem.scaling.theta_of(whole.values)
        best = constrained.climb(problem, start, constrained.SCREENING)
    else:
        best = constrained.solve(problem, None, rng, constrained.screening_stacks(data)).optima[0]
    return problem.scaling.stated_values(constrained.theta_of(best)) if best.converged else None


def _with_signs_of(estimates: Estimates, replicates: Estimates) -> Estimates:
    """A weak first indicator changes sign between replicates, and would reverse its factor."""
    agreement = np.sum(replicates.standardized_loadings * estimates.standardized_loadings, axis=-2)
    signs = np.where(agreement < 0, -1.0, 1.0)[..., None, :]
    return replicates._replace(
        loadings=replicates.loadings * signs,
        standardized_loadings=replicates.standardized_loadings * signs,
        factor_correlation=replicates.factor_correlation * signs * signs.mT,
    )
