"""`identify` for a posterior: the study of a point that stands for its draws."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.identification.equivalents import (
    QUICK,
    Status,
    can_take_rank,
    find_equivalents,
    nearest_to_moments,
)
from fa_pymc.identification.model_point import Forms, ModelPoint
from fa_pymc.spec.point import Point
from fa_pymc.workflow.identification.result import Direction, Identification
from fa_pymc.workflow.identification.study import (
    by_the_data_alone,
    check_size,
    data_like,
    fit_without_priors,
    study,
    support_in,
    with_support,
)
from fa_pymc.workflow.posterior.layout import DRAWS
from fa_pymc.workflow.posterior.reader import Posterior

MOST_DRAWS = 1000


def identify_posterior(tree: Any) -> Identification:
    read = Posterior.read(tree)
    check_size(len(read.names))
    forms = _forms(read)
    draws = _around_one_solution(read, _of_heaviest_mode(read), forms)
    point = _center(read, draws, forms)
    has_mean = bool(tree.posterior.attrs.get("has_mean", True))
    model, family, data = read.fitted_model, read.family, read.data
    if data is None or not family.can_fit(data):
        found = study(model, point, read.n_obs, has_mean)
        found = with_support(found, support_in(data_like(point), point))
    else:
        fit = fit_without_priors(data, model)
        found = study(
            model, point, read.n_obs, has_mean, efficiency=family.efficiency(fit.estimate)
        )
        found = replace(by_the_data_alone(found, fit), has_mean=has_mean)
    if len(read.groups) > 1:
        return found
    directions = tuple(_with_spread(read, found.point, direction) for direction in found.directions)
    return replace(found, directions=directions)


def _of_heaviest_mode(read: Posterior) -> Array:
    """The positions of some of its draws, evenly spaced."""
    draws = np.arange(read.size)
    if "mode" in read.tree.children.get("sample_stats", ()):
        modes = read.tree.sample_stats["mode"].transpose(*DRAWS).to_numpy().ravel()
        draws = draws[modes == np.bincount(modes).argmax()]
    return draws[:: math.ceil(len(draws) / MOST_DRAWS)]


def _forms(read: Posterior) -> tuple[Forms, ...]:
    """Each group's, from the rows; without them, from the record of their patterns, if any."""
    if read.rows is not None:
        observed, counts, groups = ~np.isnan(read.rows), np.ones(len(read.rows)), read.row_groups
    elif "form_observed" in (constants := read.tree.constant_data):
        in_order = constants["form_observed"].sel(indicator=list(read.names))
        observed = in_order.transpose("form", "indicator").to_numpy() > 0
        counts, groups = constants["form_size"].to_numpy(), constants["form_group"].to_numpy()
    else:
        share = read.n_obs / len(read.groups)
        return (Forms.complete(len(read.names), share),) * len(read.groups)
    found = []
    for group in range(len(read.groups)):
        distinct, which = np.unique(observed[groups == group], axis=0, return_inverse=True)
        found.append(Forms(distinct.astype(float), np.bincount(which, counts[groups == group])))
    return tuple(found)


def _around_one_solution(read: Posterior, draws: Array, forms: tuple[Forms, ...]) -> Array:
    """The draws nearest to the commonest of several solutions: a mean of all would be none."""
    one = _center(read, draws[:1], forms)
    found = find_equivalents(one, QUICK)
    if found.status != Status.AMBIGUOUS:
        return draws
    solutions = [one, *found.others]
    thetas = [one.scaling.theta_of(values) for values in _values(read, draws)]
    nearest = np.argmin([[at.distance(theta) for at in solutions] for theta in thetas], axis=1)
    return draws[nearest == np.bincount(nearest).argmax()]


def _values(read: Posterior, draws: Array) -> Array:
    """The cells (draws, cells) of the model's table, in the data's units."""
    if read.table is not None:
        return read.values[draws]
    points = read.draws.take(draws).rescaled(read.scale, read.center)
    loadings = points.loadings
    if not read.model.is_exploratory:  # these have their signs settled
        loadings = read.variable("loadings", "indicator", "factor")[draws]
    variances = np.ones((len(draws), read.model.n_factors))
    free = read.model.pattern(read.names)
    return np.hstack([loadings[:, free], points.uniquenesses, points.mean, variances])


def _center(read: Posterior, draws: Array, forms: tuple[Forms, ...]) -> ModelPoint:
    """A point with the draws' mean moments; if exploratory, the leading part of their mean ΛΛᵀ."""
    if read.table is not None or not read.model.is_exploratory:
        return _with_mean_moments(read, draws, forms)
    own, k = read.draws.take(draws), read.model.n_factors
    side_by_side, uniquenesses = np.hstack(list(own.loadings)), own.uniquenesses.mean(axis=0)
    common = side_by_side @ side_by_side.T / len(draws)
    spread = np.sqrt(uniquenesses)
    eigenvalues, vectors = np.linalg.eigh(common / np.outer(spread, spread))
    loadings = (spread[:, None] * vectors * np.sqrt(eigenvalues.clip(0)))[:, ::-1][:, :k]
    center = Point(loadings, uniquenesses, own.mean.mean(axis=0))
    return ModelPoint.of_loadings(
        point=center.rescaled(read.scale, read.center),
        pattern=read.model.pattern(read.names),
        names=read.names,
        factors=read.model.factors,
        forms=forms[0],
    )


def _with_mean_moments(read: Posterior, draws: Array, forms: tuple[Forms, ...]) -> ModelPoint:
    """The mean of the parameters lies off a curved ridge, and so is only where to start."""
    values = _values(read, draws)
    if read.table is None:
        table, mean = read.model.table(read.names), values.mean(axis=0)
    else:
        table, mean = read.table, read.scaling.stated_values(read.theta[draws].mean(axis=0))
    point = ModelPoint.of(table, mean, forms, is_pattern=read.table is None)
    if not can_take_rank(point, QUICK):
        return point
    target = point.moments(point.scaling.theta_of(values)).mean(axis=0)
    return point.at(nearest_to_moments(point, target))


def _with_spread(read: Posterior, point: ModelPoint, direction: Direction) -> Direction:
    """With the posterior's spread in the combination of uniquenesses that it changes."""
    if not direction.uniquenesses.any():
        return direction
    variance = point.scaling.units[0, : len(read.names)] ** 2
    precisions = point.table.points(point.theta).take(0).precisions() / variance * read.scale**2
    in_pinned_units = direction.uniquenesses / read.scale**2 * precisions
    weights = in_pinned_units / np.linalg.norm(in_pinned_units) * precisions
    spread = float(np.std(read.matrices.uniquenesses[:, 0] @ weights))
    prior_sd = np.nan if read.is_adopted else read.priors.of_uniquenesses.standard_deviation
    of_prior = np.linalg.norm(prior_sd * weights)
    of_pinned = np.sqrt(2 / read.n_obs)
    return replace(
        direction, spread_to_prior=spread / float(of_prior), spread_to_pinned=spread / of_pinned
    )
