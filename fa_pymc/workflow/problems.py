"""From data and a model to the problem that a solver or the sampler takes."""

from typing import Any

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import as_integer
from fa_pymc.data.fittable import check_fittable
from fa_pymc.data.groups import GroupedMoments, asked_variables
from fa_pymc.display import visible
from fa_pymc.families.choose import family_of
from fa_pymc.families.refusals import Feature, check_design
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.inputs import as_floor, as_priors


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
        raise ValueError(
            "Give a model: a number of factors (n_factors), model syntax or a FactorModel."
        )
    return given if isinstance(given, FactorModel) else FactorModel(given)


def pose(
    data: GroupedMoments,
    model: FactorModel,
    priors: Priors | None = None,
    min_uniqueness: float = 1e-6,
) -> Problem:
    """A problem that can be solved, or a ValueError that says why not."""
    floor, priors = as_floor(min_uniqueness), as_priors(priors)
    check_model(data, model, priors)
    priors = priors and priors.matched(data.pooled.names, model.factors)
    return family_of(data, model).pose(data, model, priors, floor)


def check_model(data: GroupedMoments, model: FactorModel, priors: Priors | None = None) -> None:
    """Refuse a model that cannot be estimated from these data, before any work is done."""
    if priors is not None:
        check_design(Feature.MAP, data.pooled.weighting, data.pooled.clustering)
    check_sizes(data, model)
    family_of(data, model).check(data, model, priors)
    family_of(data, model).check_terms(model, priors)


def check_sizes(data: GroupedMoments, model: FactorModel) -> None:
    k, p = model.n_factors, len(data.pooled.names)
    if k > p and not model.is_text:
        raise ValueError(f"n_factors must be at most the number of variables, {p}; got {k}.")
    limits.require(k, limits.FACTORS, "factors", "Lower n_factors.")
    is_asked_somewhere = data.is_asked.any(axis=0).all()
    for label, moments in data.groups.items():
        try:
            check_fittable(asked_variables(moments) if is_asked_somewhere else moments)
            if moments.n_obs - 1 <= k < p:
                raise ValueError(
                    f"n_factors={k} would reproduce {moments.n_obs} observations exactly, which "
                    f"makes the likelihood unbounded. Use at most {moments.n_obs - 2}, or more "
                    "observations."
                )
        except ValueError as error:
            if not data.is_grouped:
                raise
            raise ValueError(f"In group {visible(label)}: {error}") from None
