"""`identify` for a posterior: the study of a point that stands for its draws."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import DIFFERENCE_STEP
from fa_pymc.identification.equivalents import (
    QUICK,
    Status,
    can_take_rank,
    find_equivalents,
    nearest_to_moments,
)
from fa_pymc.identification.model_point import Forms, ModelPoint
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import ROUNDING, reversible_factors, standardized_values
from fa_pymc.spec.signs import cell_signs
from fa_pymc.spec.syntax import INTERCEPT
from fa_pymc.workflow.draws.standardized import with_standardized
from fa_pymc.workflow.draws.tree import has_prior_draws, prior_as_posterior
from fa_pymc.workflow.identification.points import cell_in_group, cells_of
from fa_pymc.workflow.identification.projection import (
    AS_STATED,
    PRIOR_DRAWS,
    VARIANCE_WEIGHT,
    Projection,
)
from fa_pymc.workflow.identification.result import Direction, Identification, change_of_cells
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
MOST_PAIRS = 200  # of the variables never observed together, whose correlations are considered
SECOND_CHOICE = 0.1  # such a term measures a direction only if it moves ten times as much
NO_DIRECT_DRAWS = (
    "there are no direct draws where the model, or a prior on a single term, fixes or links "
    "ordinal items' scales or thresholds"
)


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
    return _with_spreads(found, _projection(read, point, found))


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
    in_units, pattern = center.rescaled(read.scale, read.center), read.model.pattern(read.names)
    return ModelPoint.of_loadings(in_units, pattern, read.names, read.model.factors, forms[0])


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


def _projection(read: Posterior, point: ModelPoint, found: Identification) -> Projection:
    """The signs are those of `point`. The directions may be those of a fit without priors."""
    reversible = None
    if read.table is not None and read.table.term_priors:  # which a reversal might misstate
        reversible = [linked.members for linked in reversible_factors(read.scaling.working)]
    at, terms_at = found.point, partial(_terms, len(found.of_kind("singular")), reversible)
    terms = terms_at(point, point.values[None])
    directions = found.open_directions[: terms.shape[1]]
    changes = pd.DataFrame(0.0, terms.columns, range(len(directions)))
    for i, direction in enumerate(directions):
        nudges = np.outer([DIFFERENCE_STEP, -DIFFERENCE_STEP], change_of_cells(at, direction))
        changes[i] = terms_at(at, at.values + nudges).diff().iloc[1]
    sizes = terms.iloc[0].abs().where(terms.columns.str.endswith(AS_STATED), 1.0)
    return Projection(
        draw_posterior=partial(_draws_of_terms, read, partial(terms_at, point)),
        draw_prior=partial(_prior_of_terms, read, partial(terms_at, point)),
        changes=changes.fillna(0).div(sizes.where(sizes > 0, 1.0), axis=0),
        preference=_preference(point, directions).reindex(terms.columns, fill_value=1.0),
        is_exact=tuple(direction.is_exact for direction in directions),
        standardizes=True,
        why_no_prior="" if read.is_adopted or has_prior_draws(read) else NO_DIRECT_DRAWS,
    )


def _terms(
    n_surplus: int, reversible: list[Array] | None, point: ModelPoint, values: Array
) -> pd.DataFrame:
    """At cells (s, cells): the terms that no rotation changes, with the factors facing one way.

    They are standardised. A factor's scale may itself be open, so the free cells follow as stated.
    A surplus factor that can rotate wanders among the variables, so its own variance is a term.
    """
    table = point.scaling.stated
    unit, cells = standardized_values(table, values), np.flatnonzero(~table.is_implicit)
    if point.rotates:
        cells = np.flatnonzero(table.cells.is_variance & table.is_free)
        columns = dict(zip(map(table.describe, cells), unit.T[cells]))
        loadings = table.arrange(unit).loadings[:, 0]
        for i, j in np.argwhere(np.triu(~point.paired[0]))[:MOST_PAIRS]:
            label = f"correlation of {table.names[i]} and {table.names[j]}"
            columns[label] = np.vecdot(loadings[:, i], loadings[:, j])
        variances = np.linalg.eigvalsh(loadings.mT @ loadings)
        for i in range(n_surplus):
            columns[f"variance due to factor {table.n_factors - i}"] = variances[:, i]
        return pd.DataFrame(columns)
    signs = cell_signs(table, unit, standardized_values(table, point.values), reversible)
    free = np.flatnonzero(table.is_free & ~table.is_implicit)
    labels = [*map(table.describe, cells), *(table.describe(cell) + AS_STATED for cell in free)]
    both = np.hstack([(unit * signs)[:, cells], (values * signs)[:, free]])
    return pd.DataFrame(both, columns=labels)


def _preference(point: ModelPoint, directions: list[Direction]) -> pd.Series:
    """Loadings, paths and correlations come first: a variance can turn back along a ridge."""
    table = point.scaling.stated
    labels = pd.Index([*map(table.describe, range(len(table.index)))])
    is_variance, is_intercept = table.cells.is_variance, table.cells.op == INTERCEPT
    weights = np.select([is_variance, is_intercept], [VARIANCE_WEIGHT, SECOND_CHOICE**2], 1.0)
    is_named = labels.isin([term for direction in directions for term in direction.parameters])
    standardized = pd.Series(weights * np.where(is_named, 1, SECOND_CHOICE), labels)
    as_stated = pd.Series(SECOND_CHOICE ** np.where(is_variance, 3, 4), labels + AS_STATED)
    return pd.concat([standardized[~table.is_implicit], as_stated[~table.is_implicit]])


def _draws_of_terms(read: Posterior, terms_at: Callable) -> xr.DataArray:
    terms = terms_at(_values(read, np.arange(read.size)))
    return read.labelled(terms.to_numpy(), "term", term=list(terms))


def _prior_of_terms(read: Posterior, terms_at: Callable) -> xr.DataArray | None:
    if read.is_adopted or not has_prior_draws(read):
        return None
    draws = np.arange(PRIOR_DRAWS // read.shape[0])
    return _draws_of_terms(prior_as_posterior(read, draws, np.random.default_rng(0)), terms_at)


def _with_spreads(found: Identification, projection: Projection) -> Identification:
    """Each open direction gets its term, and the posterior's spread in that."""
    assert found.n_obs is not None  # a posterior always has its data's size
    table, measured = found.point.scaling.stated, {}
    variances = [*map(table.describe, np.flatnonzero(table.cells.is_variance))]
    for direction, term in zip(found.open_directions, projection.leads):
        draws = projection.posterior.sel(term=term)
        # The standard deviation in one row: of a variance, or of a correlation near zero.
        pinned = np.sqrt(2) * float(draws.mean()) if term in variances else 1.0
        pinned = np.nan if term.endswith(AS_STATED) else pinned / np.sqrt(found.n_obs)
        measured[direction] = replace(
            direction,
            spread_to_prior=projection.comparison["spread_to_prior"][term],
            spread_to_pinned=float(draws.std()) / pinned,
        )
    directions = tuple(measured.get(direction, direction) for direction in found.directions)
    return replace(found, directions=directions, projection=projection)


def term_draws(
    read: Posterior, found: Identification, term: str, group: int
) -> tuple[str, xr.DataArray]:
    """The name and draws of a term or label: standardised, unless it then does not vary."""
    known, table = found.projected.posterior, found.point.scaling.stated
    names = [term]
    if term not in known["term"]:
        # Rotated loadings, thresholds and defined parameters are no cells that directions move.
        others = with_standardized(read)["standardized"]
        if term in others["term"]:
            return term, others.sel(term=term)
        names = [table.describe(cell_in_group(table, cells_of(term, table), group))]
    for name in (names[0], names[0] + AS_STATED):
        if name in known["term"] and known.sel(term=name).std() > ROUNDING:
            return name, known.sel(term=name)
    raise ValueError(f"{term} does not vary among the draws, so there is no ridge to plot.")
