"""Fitting ordinal items, by diagonally weighted least squares."""

import logging
from dataclasses import fields, replace
from typing import Any

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Items
from fa_pymc.display import listing
from fa_pymc.families.normal.solvers.search import Search
from fa_pymc.families.ordinal.least_squares import LeastSquaresProblem
from fa_pymc.families.ordinal.solve import best_of, solve
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.optimize.solution import Problem
from fa_pymc.optimize.solve import theta_of
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.inputs import as_floor
from fa_pymc.workflow.ordinal.detection import AS_CONTINUOUS, not_offered
from fa_pymc.workflow.ordinal.result import OrdinalConstrainedFit, OrdinalExploratoryFit, OrdinalFit
from fa_pymc.workflow.problems import check_sizes, pose_constrained

MAX_VARIABLES = 200  # their 20,000 correlations have a covariance matrix of 3 GB

logger = logging.getLogger("fa_pymc")


def fit_ordinal(
    data: GroupedMoments,
    model: FactorModel,
    *,
    priors: Priors | None,
    floor: float,
    rotation: Rotation | None,
    n_starts: int | None,
    rng: np.random.Generator,
    engine: str,
) -> OrdinalFit:
    """`fit_model`, for data that have `items`."""
    items = check_ordinal(data, model)
    if priors is not None:
        raise not_offered("A MAP fit", items.coding.ordinal, "Use sample, or fit without priors")
    model = without_item_variances(model, items)
    problem = pose_least_squares(Statistics.of(items), model, as_floor(floor))
    if engine == "scipy":
        found = solve(problem, model.is_exploratory, n_starts, rng)
    else:
        from fa_pymc.model.engine import ordinal as pymc_engine

        found = pymc_engine.solve(problem, model.is_exploratory, n_starts, rng)
    return _fit_of_search(model, found, rotation, engine)


def check_ordinal(data: GroupedMoments, model: FactorModel) -> Items:
    """The items, or a ValueError that says why this model cannot be fitted to them."""
    items, names = data.items, data.pooled.names
    assert items is not None
    check_width(len(names))
    check_sizes(data, model)
    if model.table(names).restricts_means:
        raise not_offered("A text with intercepts", items.coding.ordinal, "Drop its ~ 1 terms")
    return items


def without_item_variances(model: FactorModel, items: Items) -> FactorModel:
    """A model that states ordinal items' variances lists those items, and so ignores the lines."""
    if not model.is_text:
        return model
    ordinal = tuple(items.coding.ordinal)
    ignored = replace(model, ordinal=False).text.ignored_variances(ordinal)
    if not ignored:
        return model
    logger.warning(
        "The stated variances of %s are ignored, as in lavaan: an ordinal item's residual "
        "variance is 1 minus what the factors explain. To keep them, treat the items as "
        "continuous, with %s.",
        listing([term.lhs for term in ignored], most=6),
        AS_CONTINUOUS,
    )
    return replace(model, ordinal=ordinal)


def check_width(p: int) -> None:
    remedy = f"Select fewer, or treat them as continuous, with {AS_CONTINUOUS}."
    limits.require(p, MAX_VARIABLES, "variables for an ordinal model", remedy)


def pose_least_squares(
    statistics: Statistics, model: FactorModel, floor: float
) -> LeastSquaresProblem:
    if len(alone := statistics.unconnected):
        raise ValueError(
            f"{listing(statistics.coding.names[j] for j in alone)}: too few rows observe them "
            "together with any other column to give a correlation. Drop them."
        )
    gaussian = pose_constrained(
        GroupedMoments.single(statistics.latent_moments), model, None, floor
    )
    shared = {field.name: getattr(gaussian, field.name) for field in fields(gaussian)}
    return LeastSquaresProblem(statistics=statistics, **shared)


def _fit_of_search(
    model: FactorModel, found: Search, rotation: Rotation | None, engine: str
) -> OrdinalFit:
    problem = best_of(found).problem
    discrepancies = [problem.discrepancy(theta_of(optimum)) for optimum in found.optima]
    return fit_at(
        theta_of(found.optima[0]),
        model,
        problem,
        rotation=rotation,
        engine=engine,
        stationarity=found.optima[0].stationarity,
        n_starts=found.n_starts,
        found=np.column_stack([discrepancies, found.counts]),
        search=found,
    )


def fit_at(
    theta: Array, model: FactorModel, problem: LeastSquaresProblem, **others: Any
) -> OrdinalFit:
    """The result at θ. `others` are the remaining fields of a `Fit`."""
    shared: dict[str, Any] = {
        "model": model,
        "data": GroupedMoments.single(problem.statistics.latent_moments),
        "least_squares": problem,
        "log_likelihood": np.nan,
    }
    if not model.is_exploratory:
        return OrdinalConstrainedFit(problem=problem, theta=theta, **shared, **others)
    matrices = problem.table.matrices(theta).take(0)
    return OrdinalExploratoryFit(
        problem=Problem(problem.data, model.n_factors, floor=problem.floor),
        point=Point(matrices.loadings, matrices.uniquenesses, matrices.intercepts),
        **shared,
        **others,
    )
