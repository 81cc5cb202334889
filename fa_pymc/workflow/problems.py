"""From data and a model to the problem that a solver or the sampler takes."""

from typing import Any

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.screening.fittable import check_fittable
from fa_pymc.display import visible
from fa_pymc.optimize.problem import ConstrainedProblem
from fa_pymc.optimize.solution import Problem
from fa_pymc.optimize.starts import Composites
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.spec.scales import Scaling
from fa_pymc.workflow.inputs import as_floor, as_priors
from fa_pymc.workflow.ordinal.detection import refuse_ordinal


def as_model(model: Any, n_factors: Any = None, pattern: Any = None) -> FactorModel:
    """The model that a public function's `model`, or its shorthands, stand for."""
    if model is not None and n_factors is not None:
        raise ValueError("Give model or n_factors, not both: n_factors=3 is short for model=3.")
    given = model if n_factors is None else as_integer(n_factors, "n_factors", 0)
    if pattern is not None:
        described = FactorModel(pattern)
        if given is not None and FactorModel(described.n_factors) != as_model(given):
            raise ValueError(
                f"pattern must have shape (variables, {given!r}), to agree with the number of "
                f"factors; got shape {np.shape(pattern)}. It can also be the model by itself."
            )
        return described
    if given is None:
        raise ValueError("Give a model: a number of factors (n_factors), a text or a FactorModel.")
    return given if isinstance(given, FactorModel) else FactorModel(given)


def pose(
    data: GroupedMoments,
    model: FactorModel,
    priors: Priors | None = None,
    min_uniqueness: float = 1e-6,
) -> Problem | ConstrainedProblem:
    """A problem that can be solved, or a ValueError that says why not.

    This is where the route is chosen: if rotation leaves a model and its priors unchanged, it has
    solvers and coordinates of its own.
    """
    floor, priors = as_floor(min_uniqueness), as_priors(priors)
    if priors is not None and data.pooled.weighting is not None:
        raise ValueError(
            "Sampling weights are for maximum likelihood, since a weighted posterior is too "
            "narrow. Use fit(weights=) without priors."
        )
    model.require_normal("This use of the Gaussian likelihood")
    refuse_ordinal(data, "The Gaussian likelihood, which this needs,", "Use fit or sample")
    check_sizes(data, model)
    priors = priors and priors.matched(data.pooled.names, model.factors)
    if can_rotate(model, priors):
        model.pattern(data.pooled.names)  # one that fixes nothing must still match the columns
        return Problem(data.pooled.standardized, model.n_factors, floor=floor, priors=priors)
    return pose_constrained(data, model, priors, floor)


def pose_constrained(
    data: GroupedMoments, model: FactorModel, priors: Priors | None, floor: float
) -> ConstrainedProblem:
    """Without the checks of the data, for data that have passed them or are resampled."""
    frees_cross_loadings = priors is not None and priors.cross_loading_scale is not None
    table = model.table(data.pooled.names, data.labels, frees_cross_loadings)
    if table.restricts_means and not data.pooled.has_mean:
        raise ValueError(
            "The model restricts the intercepts, so it needs the means: pass mean= to "
            "Moments.from_covariance."
        )
    shared = data.pooled.standardized
    scaling = Scaling.standardize(table, shared.center, shared.scale)
    strengths = None
    if priors is None:
        strengths = Composites.of(table, data.stacks).values
    return ConstrainedProblem(
        data=shared,
        stacks=data.stacks,
        scaling=scaling.with_free_markers(strengths, by_means=bool(priors and priors.exchangeable)),
        floor=floor,
        priors=priors,
    )


def check_sizes(data: GroupedMoments, model: FactorModel) -> None:
    k, p = model.n_factors, len(data.pooled.names)
    if k > p and not model.is_text:
        raise ValueError(f"n_factors must be at most the number of variables, {p}; got {k}.")
    limits.require(k, limits.FACTORS, "factors", "Lower n_factors.")
    for label, moments in data.groups.items():
        try:
            check_fittable(moments)
            if moments.n_obs - 1 <= k < p:
                raise ValueError(
                    f"n_factors={k} would reproduce {moments.n_obs} rows exactly, which makes the "
                    f"likelihood unbounded. Use at most {moments.n_obs - 2}, or more rows."
                )
        except ValueError as error:
            if not data.is_grouped:
                raise
            raise ValueError(f"In group {visible(label)}: {error}") from None
