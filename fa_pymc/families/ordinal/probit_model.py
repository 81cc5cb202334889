"""The ordered-probit factor model as plain PyMC."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import threshold_names
from fa_pymc.families.ordinal.correlations import FAR
from fa_pymc.families.ordinal.rows import CUT_SCALE, Rows
from fa_pymc.graph.likelihood import with_uncorrelated_factors
from fa_pymc.model.build import CELLS, coords_of, free_variables, structures_of
from fa_pymc.model.priors import StartedRV
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.solve import starts
from fa_pymc.spec.scales import fix_parameter
from fa_pymc.spec.syntax import INTERCEPT

START_SPREAD = 0.7  # of a typical item's residuals, for the first cuts


def ordinal_model(problem: Problem, rows: Rows, cuts: Array, as_matrix: bool) -> Any:
    """A `pm.Model` in which each row has `factors_std`, and each observed cell is one value.

    The answers of the items that have C categories are `y_C`, item by item and counted from 0.
    Standardised continuous cells are `y_continuous`. `cuts` are those of `Margins`, as a start.
    """
    start = problem.table.values(next(starts(problem, np.random.default_rng(0))))
    problem, is_ordinal = _without_ordinal_means(problem, rows.is_ordinal), rows.is_ordinal
    table, data = problem.table, problem.data
    coords = coords_of(table) | {
        "row": list(range(len(rows.values))),
        "ordinal": [table.names[j] for j in np.flatnonzero(is_ordinal)],
        "threshold": threshold_names(cuts.shape[1] - 2),
    }
    with pm.Model(coords=coords, model=None) as model:
        theta = free_variables(problem, table.nearest_theta(start), as_matrix).theta
        pm.Deterministic(CELLS, table.values(theta))
        (structure,) = structures_of(table, theta)
        loadings, noise = with_uncorrelated_factors(structure, table.correlated)
        size = table.n_factors + len(table.correlated)
        factors = pm.Normal("factors_std", shape=(len(rows.values), size))
        predictors, spread = structure.mean + factors @ loadings.T, pt.sqrt(noise)
        thresholds = _observe_items(rows, cuts, predictors, spread, pt.sqrt(structure.uniquenesses))
        row, column = np.nonzero(~np.isnan(rows.values) & ~is_ordinal)
        if len(row):
            observed = rows.values[row, column]
            pm.Normal("y_continuous", predictors[row, column], spread[column], observed=observed)

        unit = pt.where(is_ordinal, (pt.sum(loadings**2, axis=1) + noise) ** -0.5, data.scale)
        in_units = {
            "loadings": (structure.loadings * unit[:, None], ("indicator", "factor")),
            "factor_correlation": (structure.factor_correlation, ("factor", "factor_bis")),
            "uniquenesses": (structure.uniquenesses * unit**2, ("indicator",)),
            "mean": (data.center + structure.mean * unit, ("indicator",)),
            "thresholds": (
                (thresholds * unit[:, None])[np.flatnonzero(is_ordinal)]
                + np.where(cuts[is_ordinal, 1:-1] < FAR, 0, np.nan),
                ("ordinal", "threshold"),
            ),
        }
        for name, (value, dims) in in_units.items():
            pm.Deterministic(name, value, dims=dims)
    return model


def _observe_items(
    rows: Rows, start: Array, predictors: Tensor, spread: Tensor, residual_spread: Tensor
) -> Tensor:
    """Returns the thresholds (p, C − 1). Their priors are in units of `residual_spread`."""
    inner = start[:, 1:-1]
    n_cuts, thresholds = np.count_nonzero(inner < FAR, axis=1), pt.zeros(inner.shape)
    for size in np.unique(n_cuts[rows.is_ordinal]).tolist():
        items = np.flatnonzero(n_cuts == size)
        cuts = pm.modelcontext(None).register_rv(
            StartedRV.rv_op(
                pm.Normal.dist(0, CUT_SCALE, shape=(len(items), size)),
                inner[items, :size] / START_SPREAD,
            ),
            f"cuts_{size + 1}",
            default_transform=pm.distributions.transforms.ordered,
        )
        # The transform orders them for samplers only, so draws from the prior need the sort.
        own = pt.sort(cuts) * residual_spread[items, None]
        item, row = np.nonzero(~np.isnan(rows.values.T[items]))
        pm.OrderedProbit(
            f"y_{size + 1}",
            eta=predictors[row, items[item]] / spread[items[item]],
            cutpoints=(own / spread[items, None])[item],
            compute_p=False,
            observed=rows.values[row, items[item]].astype(int),
        )
        thresholds = thresholds[items, :size].set(own)
    return thresholds


def _without_ordinal_means(problem: Problem, is_ordinal: Array) -> Problem:
    """The thresholds take their place."""
    table = problem.table
    is_mean = (table.cells.op == INTERCEPT) & np.isin(table.cells.row, np.flatnonzero(is_ordinal))
    for cell in np.flatnonzero(is_mean).tolist():
        table = fix_parameter(table, cell, 0.0)
    return replace(problem, scaling=replace(problem.scaling, working=table))
