"""Laying draws out as a DataTree: those of a posterior, and those of its prior."""

import json
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fa_pymc.data.arrays import Array
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.optimize.problem import Problem
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.orientation import (
    align_draws,
    consensus,
    factor_correlation,
    find_rotation,
    haar,
    match,
    procrustes,
    within_pattern,
)
from fa_pymc.spec.measurement import residual_variances
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import DEFAULT_PRIORS, can_rotate
from fa_pymc.spec.scales import standardized_values
from fa_pymc.spec.signs import OpenSigns, signs
from fa_pymc.spec.syntax import LOADING
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.draws.modes import draws_by_mode, mode_labels
from fa_pymc.workflow.draws.standardized import is_cheap_to_standardize, with_standardized
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.observations import Observations
from fa_pymc.workflow.posterior.layout import (
    DRAWS,
    MATRIX,
    dataset,
    group_labels,
    rotation_from_json,
    rotation_to_json,
    row_labels,
)
from fa_pymc.workflow.posterior.reader import Posterior, checksum
from fa_pymc.workflow.posterior.table_variables import (
    parameter_labels,
    residual_pairs,
    table_variables,
)

# What `attrs["raw_loadings"]` says of the variable `loadings_raw`.
AS_SAMPLED, ROTATED_AT_RANDOM = "as sampled", "rotated at random after sampling"
MOST_IN_COVARIANCE = 1000  # variables up to which a tree keeps the sample covariance: 8 MB


class _Contents(NamedTuple):
    """What differs between the kinds of model. Arrays are given as (dims, values)."""

    variables: dict[str, Any]
    constants: dict[str, Any]
    coords: dict[str, Any]
    attrs: dict[str, Any]


def posterior_tree(
    seen: Observations,
    reference: Fit,
    problem: Problem,
    theta: Array,
    stats: dict[str, Array],
    attrs: dict[str, Any],
    rng: np.random.Generator | None = None,
    align: bool = True,
    own: dict[str, Array] | None = None,
) -> xr.DataTree:
    """Label draws of the problem's θ (chain, draw, q), oriented as the `reference` fit is.

    Parameters
    ----------
    rng : Generator, optional
        If given, the draws lack the rotation, and each gets a random one for `loadings_raw`.
    align : bool
        False leaves out the rotated `loadings`, which are slow to find.
    own : dict, optional
        The draws of the family's own variables, if they are not to be read from θ.
    """
    own = reference.family.sampler.own_variables(problem, theta) if own is None else own
    theta = theta[..., : problem.n_structural]
    problem = replace(problem, scaling=problem.scaling.structure)
    # Uncorrelated factors in one group, with zeros and no other constraint, are all in Λ, ψ and μ.
    is_point = problem.can_rotate or not (
        reference.model.is_text
        or problem.table.groups != (None,)
        or problem.table.is_cross_loading.any()
        or problem.table.term_priors
    )
    if is_point:
        contents = _point_contents(reference, problem, theta, rng)
    else:
        contents = _table_contents(reference, problem, theta, own, stats.get("mode"))
    if problem.priors is not None and problem.priors.terms:
        contents.attrs["term_priors"] = "".join(problem.priors.describe_terms())
    groups = group_labels(seen.moments.labels) if seen.moments.is_grouped else []
    own_dims = reference.family.distribution.own_dims(groups)
    for name, values in own.items():
        contents.variables[name] = (*DRAWS, *own_dims[name]), values
        contents.coords.update(own_dims[name])
    tree = _assemble(seen, reference, problem, contents, stats, attrs)
    if is_point and align:
        aligned, group = aligned_variables(Posterior.read(tree), reference.rotation), tree.posterior
        tree["posterior"] = xr.Dataset(aligned | dict(group.data_vars), attrs=group.attrs)
    return tree


def aligned_variables(posterior: Posterior, rotation: Rotation | None) -> dict[str, xr.DataArray]:
    """`loadings`, and for an oblique rotation `factor_correlation`, oriented as the fit is.

    The fit may say nothing of the order and signs in another mode. So the centre of each mode is
    oriented as the fit is, and the mode's draws as that centre.
    """
    raw, reference = posterior.variable("loadings_raw", *MATRIX), posterior.reference
    uniquenesses = posterior.variable("uniquenesses", "indicator")
    variances = np.vecdot(raw, raw) + uniquenesses
    unit = raw / np.sqrt(variances)[..., None]
    modes = draws_by_mode(mode_labels(posterior.tree))
    if posterior.can_rotate:
        matrices = _rotations(unit, uniquenesses / variances, rotation, reference, modes)
    else:
        target = reference.loadings * signs(reference.loadings)
        pattern = posterior.recorded_priors.scales_within(posterior.pattern)
        matrices = _pattern_rotations(unit, pattern, target)
        for own in modes:
            alike = unit[own] @ _pattern_rotations(unit[own], pattern, unit[own[0]])
            center = alike.mean(axis=0, keepdims=True)
            center = center @ _pattern_rotations(center, pattern, target)
            matrices[own] = _pattern_rotations(unit[own], pattern, center[0])
    variables = {"loadings": posterior.labelled(np.matmul(raw, matrices, out=unit), *MATRIX)}
    if rotation is not None and rotation.oblique:
        correlations = factor_correlation(matrices)
        variables["factor_correlation"] = posterior.labelled(correlations, "factor", "factor_bis")
    return variables


def _rotations(
    unit: Array, uniquenesses: Array, rotation: Rotation | None, fitted: Point, modes: list[Array]
) -> Array:
    """M (s, k, k) for an exploratory model's draws on the correlation scale."""
    matrix = find_rotation(fitted.loadings, fitted.uniquenesses, rotation)
    target = fitted.loadings @ matrix
    if not modes:
        return align_draws(unit, uniquenesses, rotation, target, factor_correlation(matrix))
    matrices = np.empty((len(unit), *matrix.shape))
    for own in modes:
        center = consensus(unit[own])
        matrix = find_rotation(center, uniquenesses[own].mean(axis=0), rotation)
        matrix = matrix @ match((center @ matrix)[None], target, rotation)[0]
        matrices[own] = align_draws(
            unit[own], uniquenesses[own], rotation, center @ matrix, factor_correlation(matrix)
        )
    return matrices


def _pattern_rotations(unit: Array, pattern: Array, target: Array) -> Array:
    """M (s, k, k) that keeps the zeros of `pattern`, and brings each draw nearest to `target`."""
    return within_pattern(
        pattern, len(unit), lambda alike: procrustes(unit[:, :, alike], target[:, alike])
    )


def _table_contents(
    reference: Fit, problem: Problem, theta: Array, own: dict[str, Array], modes: Array | None
) -> _Contents:
    """The table's variables, with each factor whose sign is open facing as it does in the fit."""
    stated, data = problem.scaling.stated, problem.data
    standard = reference.stated.arrange(standardized_values(reference.stated, reference.values))
    on_factors = np.concatenate([standard.loadings, standard.higher_order], axis=1)
    op, group, row, column = problem.table.cells
    fitted, is_loading = np.zeros(len(op)), op == LOADING
    factor = column[is_loading] - problem.table.n_variables
    fitted[is_loading] = on_factors[group[is_loading], row[is_loading], factor]

    open_signs = OpenSigns.of(problem.table)
    settled = open_signs.align(theta, fitted)
    # The fit may lie in another mode, at right angles. So only a mode's mean is compared with it.
    if modes is None and problem.table.term_priors:  # the fit knows nothing of these either
        modes = np.zeros(theta.shape[:2], dtype=int)
    for draws in draws_by_mode(modes):
        places = np.unravel_index(draws, theta.shape[:2])
        center = open_signs.align(open_signs.mean(theta[places]), fitted)
        settled[places] = open_signs.align_to(theta[places], center)
    attrs = {"groups": json.dumps(stated.groups), "raw_loadings": AS_SAMPLED}
    if not (is_asked := reference.data.is_asked).all():
        attrs["is_asked"] = json.dumps(is_asked.tolist())
    if stated.covariates:
        moments = reference.data.moments_of(stated.covariates)
        attrs["covariate_moments"] = json.dumps([part.tolist() for part in moments])
    labels = parameter_labels(stated) + list(reference.model.definitions)
    return _Contents(
        variables=table_variables(
            reference.model, problem.scaling, data.center, data.scale, settled, own, theta
        ),
        constants={},
        coords={"parameter": labels, "pair": residual_pairs(stated).labels},
        attrs=attrs,
    )


def _point_contents(
    reference: Fit, problem: Problem, theta: Array, rng: np.random.Generator | None
) -> _Contents:
    """All but the aligned loadings. The fit is kept, so that `rotate` needs no data."""
    center, scale = problem.data.center, problem.data.scale
    pattern, fitted = reference.model.pattern(reference.names), reference.points.take(0)
    constants: dict[str, Any] = {
        "ml_loadings": (MATRIX, fitted.unit_variance().loadings),
        "ml_uniquenesses": (("indicator",), fitted.unit_variance().uniquenesses),
    }
    if problem.can_rotate:
        draws = problem.point_at(theta)
    else:
        draws = problem.table.points(theta).take(np.s_[:, :, 0])
    if not can_rotate(reference.model, problem.priors):
        constants["pattern"] = (MATRIX, pattern)
    scales = (problem.priors or DEFAULT_PRIORS).scales_within(pattern)
    if rng is not None:  # each draw gets a uniform one of the rotations that keep the prior
        chains, length, _, k = draws.loadings.shape
        size = chains * length
        rotations = within_pattern(scales, size, lambda alike: haar(rng, (size,), len(alike)))
        draws = draws._replace(loadings=draws.loadings @ rotations.reshape(chains, length, k, k))
    variables = _point_variables(draws.rescaled(scale, center))
    attrs = {"raw_loadings": AS_SAMPLED if rng is None else ROTATED_AT_RANDOM}
    return _Contents(variables, constants, coords={}, attrs=attrs)


def _point_variables(draws: Point) -> dict[str, Any]:
    vector = (*DRAWS, "indicator")
    return {
        "uniquenesses": (vector, draws.uniquenesses),
        "communalities": (vector, np.vecdot(draws.loadings, draws.loadings)),
        "mean": (vector, draws.mean),
        "loadings_raw": ((*DRAWS, *MATRIX), draws.loadings),
    }


def _assemble(
    seen: Observations,
    reference: Fit,
    problem: Problem,
    contents: _Contents,
    stats: dict[str, Array],
    attrs: dict[str, Any],
) -> xr.DataTree:
    sampler = reference.family.sampler
    attrs = attrs | _description(reference, problem) | contents.attrs | reference.family.attrs
    factors, labels = list(reference.model.latent_factors), group_labels(seen.moments.labels)
    coords: dict[str, Any] = {
        "indicator": list(reference.names),
        "factor": factors,
        "factor_bis": factors,
    }
    coords |= {"group": labels} | contents.coords
    constants = contents.constants | {
        "center": (("indicator",), problem.data.center.copy()),
        "scale": (("indicator",), problem.data.scale.copy()),
    }
    groups = {
        "/": xr.Dataset(attrs=attrs),
        "posterior": dataset(contents.variables, **coords).assign_attrs(attrs),
        "sample_stats": dataset({name: (DRAWS, value) for name, value in stats.items()}),
    }
    if seen.rows is None:
        constants |= _sample_moments(seen) | _missing_patterns(seen)
        coords["indicator_bis"] = coords["indicator"]
    else:
        coords["row"] = row_labels(seen.rows.index)
        observed = {"y": (("row", "indicator"), sampler.observed(seen.moments, seen.rows))}
        groups["observed_data"] = dataset(observed, **coords)
        if seen.moments.is_grouped:
            constants["row_group"] = (("row",), np.array(labels)[seen.row_groups])
    return xr.DataTree.from_dict(groups | {"constant_data": dataset(constants, **coords)})


def _missing_patterns(seen: Observations) -> dict[str, Any]:
    """In place of rows, for `identify`; only if some pair of variables is never observed."""
    if not any(part.standardized.n_unpaired for part in seen.moments.groups.values()):
        return {}
    stacks = seen.moments.stacks
    groups = np.repeat(np.arange(len(stacks)), [len(stack.counts) for stack in stacks])
    return {
        "form_observed": (("form", "indicator"), np.vstack([stack.observed for stack in stacks])),
        "form_size": (("form",), np.concatenate([stack.counts for stack in stacks])),
        "form_group": (("form",), groups),
    }


def _sample_moments(seen: Observations) -> dict[str, Any]:
    """In place of rows, for the likelihood in `plots.ridge`; only if they are all of the data."""
    pooled = seen.moments.pooled
    if not pooled.standardized.is_complete or len(pooled.names) > MOST_IN_COVARIANCE:
        return {}
    parts = seen.moments.groups.values()
    by_group = {
        "sample_size": ((), np.array([part.n_obs for part in parts])),
        "sample_mean": (("indicator",), np.array([part.mean for part in parts])),
        "sample_covariance": (
            ("indicator", "indicator_bis"),
            np.array([part.covariance for part in parts]),
        ),
    }
    if seen.moments.is_grouped:
        return {name: (("group", *dims), x) for name, (dims, x) in by_group.items()}
    return {name: (dims, x[0]) for name, (dims, x) in by_group.items()}


def _description(reference: Fit, problem: Problem) -> dict[str, Any]:
    assert problem.priors is not None
    return _versions() | {
        "model": reference.model.to_json(),
        "indicators": json.dumps(reference.names),
        "priors": json.dumps(problem.priors.to_dict()),
        "rotation": rotation_to_json(reference.rotation),
        "data": reference.family.describe_data(reference.estimate),
        "variables": reference.family.describe_variables(),
        "data_checksum": checksum(reference.data),
        "n_obs": problem.data.n_obs,
        "has_mean": int(reference.data.pooled.has_mean),
        "has_mean_structure": int(reference.has_mean_structure),
    }


@cache
def _versions() -> dict[str, str]:
    packages = "fa_pymc", "pymc", "pytensor", "nutpie", "numba", "arviz"
    return {f"{name}_version": version(name) for name in packages}


def has_prior_draws(read: Posterior) -> bool:
    return read.table is None or read.distribution.has_prior_draws(read.scaling, read.model)


def prior_as_posterior(read: Posterior, draws: Array, rng: np.random.Generator) -> Posterior:
    """Draws from the prior, under these labels in each chain, in place of the posterior's."""
    shape = read.shape[0], len(draws)
    if not has_prior_draws(read):
        raise ValueError(
            "This model has no prior_predictive, because of how it links or fixes its ordinal "
            "items' scales or thresholds. To see what the priors do, use az.psense."
        )
    if read.table is None:
        variables = _prior_points(read, shape, rng)
        uniquenesses = variables["uniquenesses"][1]
        own = read.distribution.draw_own_prior(uniquenesses, read.model, read.priors, rng)
    else:
        variables, own = _prior_table(read, shape, rng)
    labels = dict(read.labels)
    for name, dims in read.own_dims.items():
        variables[name] = (*DRAWS, *dims), own[name]
        labels |= dims
    chains = read.tree.posterior["chain"].to_numpy()
    group = dataset(variables, chain=chains, draw=draws, **labels)
    if read.table is None:
        group = xr.Dataset(aligned_variables(read.with_draws(group), _rotation(read)) | dict(group))
    return read.with_draws(group)


def prior_group(prior: Posterior) -> xr.Dataset:
    """Without the description of the model, which the tree has already."""
    draws = prior.tree.posterior.to_dataset()
    if is_cheap_to_standardize(prior):
        draws = with_standardized(prior)
    return draws.drop_attrs().assign_attrs(sample_dims=list(DRAWS))


def _prior_points(
    read: Posterior, shape: tuple[int, int], rng: np.random.Generator
) -> dict[str, Any]:
    free, priors = read.pattern, read.priors
    loadings = np.zeros((*shape, *free.shape))
    of_free = priors.of_loadings.take(np.flatnonzero(free))
    loadings[..., free] = of_free.draw(rng, (*shape, int(free.sum())))
    is_latent = read.distribution.is_latent(len(read.names))
    points = Point(
        loadings=loadings,
        uniquenesses=priors.of_uniquenesses.draw(rng, (*shape, len(free))),
        mean=priors.of_means.draw(rng, (*shape, len(free))) * ~is_latent,
    )
    points = points.rescaled(np.where(is_latent, points.variances() ** -0.5, 1))
    return _point_variables(points.rescaled(read.scale, read.center))


def _prior_table(
    read: Posterior, shape: tuple[int, int], rng: np.random.Generator
) -> tuple[dict[str, Any], dict[str, Array]]:
    table, draw = read.scaling.working, partial(_draw_theta, read, shape[0] * shape[1], rng)
    theta, own = read.distribution.draw_table_prior(read.scaling, read.model, draw, rng)
    own = {name: values.reshape(*shape, *values.shape[1:]) for name, values in own.items()}
    theta = theta.reshape(*shape, -1)
    settled = OpenSigns.of(table).align_to(theta, read.theta.mean(axis=0))
    center, scale = read.center, read.scale
    if not own:  # any groups then share them
        uniquenesses = residual_variances(table, table.matrices(theta))[:, :, 0] * scale**2
        own = read.distribution.draw_own_prior(uniquenesses, read.model, read.priors, rng)
    return table_variables(read.model, read.scaling, center, scale, settled, own, theta), own


def _rotation(read: Posterior) -> Rotation | None:
    """The posterior's. Its target is recorded in the data's order, which the tree may have lost."""
    rotation = rotation_from_json(read.tree.posterior.attrs["rotation"])
    if rotation is None or rotation.target is None:
        return rotation
    return replace(rotation, target=rotation.target[[*map(read.data_names.index, read.names)]])


def _draw_theta(
    read: Posterior, size: int, rng: np.random.Generator, table: ParameterTable
) -> Array:
    """LKJ, given what the model fixes or ties, has no direct draws, so a chain supplies those."""
    from fa_pymc.model.sampler.nuts import sample_prior

    prior = TablePrior.of(table, read.priors)
    u, is_ratio = prior.draw(rng, size), prior.exchangeable.contrasts_of("log variances")
    # A variance can share its label, and so its prior, with a parameter of another kind.
    variances = table.index[table.is_free & table.cells.is_variance]
    u[:, variances] = np.where(is_ratio[variances], u[:, variances], np.abs(u[:, variances]))
    if prior.blocks:
        cells = np.concatenate([block.cells for block in prior.blocks])
        where = np.union1d(table.index[cells[table.is_free[cells]]], np.flatnonzero(is_ratio))
        start = table.nearest_theta(read.scaling.working.values(read.theta[0]))
        chain = sample_prior(table, read.priors, start, size, rng)
        u[:, where] = prior.exchangeable.from_theta(chain)[:, where]
    return prior.exchangeable.to_theta(u)
