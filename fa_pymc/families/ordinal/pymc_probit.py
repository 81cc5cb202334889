"""The ordered-probit factor model as plain PyMC, with the prior that `Responses` describes."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Items, threshold_names
from fa_pymc.families.ordinal.gibbs.model import Responses
from fa_pymc.families.ordinal.kernel_inputs import CUT_SCALE
from fa_pymc.families.ordinal.margins import Margins
from fa_pymc.families.ordinal.normal_integrals import FAR
from fa_pymc.graph.likelihood import Structure, with_uncorrelated_factors
from fa_pymc.model.build import CELLS, DIMS, coords_of, free_variables, structures_of
from fa_pymc.model.priors import StartedRV
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.solve import starts
from fa_pymc.spec.scales import unit_of
from fa_pymc.spec.syntax import INTERCEPT
from fa_pymc.spec.table import ParameterTable

START_SPREAD = 0.7  # of a typical item's residuals, for the first cuts


def ordinal_model(problem: Problem, responses: Responses, items: Items, as_matrix: bool) -> Any:
    """A `pm.Model` in which each row has `factors_std`, and each observed cell is one value.

    The answers of the items that have C categories are `y_C`, item by item and counted from 0.
    Standardised continuous cells are `y_continuous`. All are conditional on any covariates.
    """
    table, data, is_ordinal = responses.table, problem.data, items.coding.is_ordinal
    start = table.nearest_theta(
        problem.table.values(next(starts(problem, np.random.default_rng(0))))
    )
    problem = replace(problem, scaling=replace(problem.scaling, working=table))
    rows = np.where(is_ordinal, items.values, (items.values - data.center) / data.scale)
    groups = np.zeros(len(rows), dtype=int) if items.groups is None else items.groups
    coords = coords_of(table) | {
        "row": list(range(len(rows))),
        "threshold": threshold_names(items.coding.n_categories.max() - 1),
    }
    with pm.Model(coords=coords, model=None) as model:
        derived = responses.derived.positions, lambda theta: _derived(responses, theta)
        theta = free_variables(problem, start, as_matrix, derived).theta
        structures = structures_of(table, theta)
        stacked = {
            name: pt.stack(by_group)
            for name, by_group in zip(Structure._fields, zip(*structures))
            if name != "residual_correlation"
        }
        thresholds = _thresholds(responses, stacked, Margins.of(items).thresholds)
        means, spreads = _predictors(table, theta, rows, groups)
        rows[:, list(table.covariates)] = np.nan
        _observe(items, rows, groups, thresholds, means, spreads)

        cells = table.values(theta)
        if not responses.stated.restricts_means:  # an item's mean is 0 where the covariates are
            origins = is_ordinal * _effects(table, theta, 0, -data.center / data.scale)
            thresholds, stacked["mean"] = thresholds - origins[:, None], stacked["mean"] - origins
            own = np.flatnonzero(
                (table.cells.op == INTERCEPT) & (table.cells.row < len(data.scale))
            )
            cells = cells[own].inc(-origins[table.cells.row[own]])
        logs = _log_units(responses, theta, stacked["uniquenesses"])
        members = np.array([unit.members for unit in responses.units], dtype=float)
        members = members.reshape(-1, len(structures), table.n_variables + table.n_factors)
        pm.Deterministic(CELLS, cells * pt.exp(logs @ np.log2(unit_of(table.cells, 1 + members))))
        units = pt.exp(pt.tensordot(logs, members[..., : table.n_variables], 1))
        units = pt.where(is_ordinal, units, data.scale)
        is_used = np.arange(thresholds.type.shape[-1]) < items.coding.n_categories[:, None] - 1
        stacked["thresholds"] = thresholds * units[..., None] + np.where(is_used, 0, np.nan)
        stacked["loadings"] *= units[..., None]
        stacked["uniquenesses"] *= units**2
        stacked["mean"] = data.center + stacked["mean"] * units
        for name, value in stacked.items():
            dims = DIMS.get(name, ("indicator", "threshold"))
            if len(structures) == 1:
                pm.Deterministic(name, value[0], dims=dims)
            else:
                pm.Deterministic(name, value, dims=("group", *dims))
    return model


def _given_covariates(table: ParameterTable, theta: Tensor) -> list[Structure]:
    """Each group's model without what the covariates add."""
    return structures_of(replace(table, offset=np.where(table.is_given, 0, table.offset)), theta)


def _variances(table: ParameterTable, theta: Tensor) -> Tensor:
    """`Responses.variances` for a tensor."""
    return pt.concatenate(
        [
            pt.sum(own.loadings @ own.factor_correlation * own.loadings, axis=1) + own.uniquenesses
            for own in _given_covariates(table, theta)
        ]
    )


def _derived(responses: Responses, theta: Tensor) -> Tensor:
    """The residual variances that scale factors give, as in `Responses.with_derived`."""
    positions, own, others, ratios, constants = responses.derived
    variances = _variances(responses.table, theta)
    return theta[positions] + constants + ratios * variances[others] - variances[own]


def _log_units(responses: Responses, theta: Tensor, uniquenesses: Tensor) -> Tensor:
    """The logarithm of what takes each hidden unit to the model's own."""
    units = responses.units
    both = pt.stack([_variances(responses.table, theta), uniquenesses.ravel()])
    kinds, firsts = np.array([(one.is_residual, one.first) for one in units], int).reshape(-1, 2).T
    return pt.log(np.array([unit.variance for unit in units]) / both[kinds, firsts]) / 2


def _thresholds(responses: Responses, stacked: dict[str, Tensor], observed: Array) -> Tensor:
    """(groups, p, C − 1), from free variables that are about μ and in units of √ψ.

    Those of responses that share all their thresholds or none are `cuts_C`, which are sorted. Any
    others are `other_cuts`, which a Potential keeps in order.
    """
    table, positions = responses.thresholds, responses.threshold_positions[..., 1:-1]
    is_cut = np.abs(responses.cuts(np.zeros(table.n_parameters))[..., 1:-1]) < FAR
    shares = responses.threshold_shares
    first = table.cells.take(table.first_cells)
    start = observed[first.row, first.column] / START_SPREAD

    z, is_sorted = pt.zeros(table.n_parameters), np.zeros(table.n_parameters, dtype=bool)
    for where in responses.sorted_thresholds:
        name, ordered = f"cuts_{where.shape[1] + 1}", pm.distributions.transforms.ordered
        # The transform orders them for samplers only, so draws from the prior need the sort.
        z = z[where].set(pt.sort(_cuts(name, start[where], ordered)))
        is_sorted[where] = True
    if len(others := np.flatnonzero(~is_sorted)):
        z = z[others].set(_cuts("other_cuts", start[others], None))

    spreads = pt.exp(shares @ pt.log(stacked["uniquenesses"].ravel()) / 2)
    values = table.values(shares @ stacked["mean"].ravel() + spreads * z)
    _, group, row, number = table.cells
    thresholds = pt.zeros(positions.shape)[group, row, number].set(values)
    if len(others):
        gaps = (thresholds[..., 1:] - thresholds[..., :-1])[np.nonzero(is_cut[..., 1:])]
        pm.Potential("ordered_thresholds", pt.switch(pt.all(gaps > 0), 0.0, -np.inf))
    return pt.specify_shape(thresholds, positions.shape)


def _cuts(name: str, start: Array, transform: Any) -> Tensor:
    prior = StartedRV.rv_op(pm.Normal.dist(0, CUT_SCALE, shape=start.shape), start)
    return pm.modelcontext(None).register_rv(prior, name, default_transform=transform)


def _predictors(
    table: ParameterTable, theta: Tensor, rows: Array, groups: Array
) -> tuple[Tensor, Tensor]:
    """Each response's mean (n, p) given its row's factors, and the spread (groups, p) about it."""
    given = table.factors_of(table.covariates) - table.n_variables
    drawn = np.setdiff1d(np.arange(table.n_factors + len(table.correlated)), given)
    factors = pm.Normal("factors_std", shape=(len(rows), len(drawn)))
    predictors, spreads = pt.zeros(rows.shape), []
    for group, structure in enumerate(_given_covariates(table, theta)):
        loadings, noise = with_uncorrelated_factors(structure, table.correlated)
        own = np.flatnonzero(groups == group)
        means = structure.mean + factors[own] @ loadings[:, drawn].T
        means += _effects(table, theta, group, rows[own])
        predictors = predictors[own].set(means)
        spreads.append(pt.sqrt(noise))
    return predictors, pt.stack(spreads)


def _effects(table: ParameterTable, theta: Tensor, group: int, rows: Array) -> Tensor:
    """What the covariates in these standardised rows (..., p) add to each variable's mean."""
    matrices, columns = table.matrices(theta).take(group), list(table.covariates)
    if not columns:
        return pt.zeros(())
    effects = pt.linalg.inv(np.eye(table.n_factors) - matrices.higher_order)
    slopes = matrices.loadings @ effects[:, table.factors_of(table.covariates) - table.n_variables]
    return (rows[..., columns] - matrices.intercepts[columns]) @ slopes.T


def _observe(
    items: Items, rows: Array, groups: Array, thresholds: Tensor, means: Tensor, spreads: Tensor
) -> None:
    n_categories = items.coding.n_categories
    for size in np.unique(n_categories).tolist():
        item, row = np.nonzero(~np.isnan(rows.T) & (n_categories == size)[:, None])
        mean, spread, observed = means[row, item], spreads[groups[row], item], rows[row, item]
        if size:
            pm.OrderedProbit(
                f"y_{size}",
                eta=mean / spread,
                cutpoints=thresholds[groups[row], item, : size - 1] / spread[:, None],
                compute_p=False,
                observed=observed.astype(int),
            )
        elif len(row):
            pm.Normal("y_continuous", mean, spread, observed=observed)
