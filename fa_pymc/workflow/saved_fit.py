"""A fit as a DataTree, and back. docs/files.md describes the layout."""

import json
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.blocks import Block
from fa_pymc.data.covariance import has_unit_diagonal
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments, Weighting
from fa_pymc.optimize.solution import Problem
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.workflow.bayes.layout import MATRIX, rotation_from_json, rotation_to_json
from fa_pymc.workflow.fitting.constrained import ConstrainedFit
from fa_pymc.workflow.fitting.exploratory import ExploratoryFit
from fa_pymc.workflow.fitting.gaussian import GaussianFit
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.second_pass import Sum
from fa_pymc.workflow.ordinal.result import OrdinalFit
from fa_pymc.workflow.ordinal.saved import ORDINAL_GROUP, ordinal_dataset, ordinal_fit_from_tree
from fa_pymc.workflow.problems import pose_constrained
from fa_pymc.workflow.sources import with_own_rows
from fa_pymc.workflow.student.result import StudentFit
from fa_pymc.workflow.student.saved import STUDENT_GROUP, as_student_fit, student_dataset


def fit_to_tree(fit: Fit) -> xr.DataTree:
    """A group's view is saved with the whole fit that it is a view of."""
    if isinstance(fit, GaussianFit):
        fit = fit.without_rows()
    whole = fit.whole
    settings = {
        "names": fit.names,
        "groups": fit.data.labels,
        "n_ungrouped": fit.data.n_ungrouped,
        "view": None if fit.view_of is None else fit.group,
        "priors": fit.priors and fit.priors.to_dict(),
        "floor": fit.problem.floor,
        "engine": fit.engine,
        "n_starts": fit.n_starts,
        "is_standardized": fit.is_standardized,
    }
    variables: dict[str, Any] = {
        "figures": ("figure", [whole.log_likelihood, fit.stationarity]),
        "optima": (("optimum", "field"), fit.found),
    }
    if isinstance(fit, ExploratoryFit):
        variables["loadings"] = (MATRIX, fit.point.loadings)
        variables["uniquenesses"] = ("indicator", fit.point.uniquenesses)
        variables["mean"] = ("indicator", fit.point.mean)
        variables["rotation_matrix"] = (("factor", "factor_bis"), fit.matrix)
    else:
        variables["estimates"] = ("cell", fit.values)
    if isinstance(fit, GaussianFit):
        variables |= _row_sums_to_variables(fit)
    attrs = {
        "settings": json.dumps(settings),
        "model": fit.model.to_json(),
        "rotation": rotation_to_json(fit.rotation),
    }
    groups = {f"group_{g}": _moments_to_dataset(m) for g, m in enumerate(fit.data.groups.values())}
    if isinstance(fit, OrdinalFit):
        groups = {ORDINAL_GROUP: ordinal_dataset(fit)}
    if isinstance(fit, StudentFit):
        groups[STUDENT_GROUP] = student_dataset(fit)
    return xr.DataTree.from_dict({"/": xr.Dataset(variables, attrs=attrs), **groups})


def fit_from_tree(tree: xr.DataTree) -> Fit:
    settings, model = json.loads(tree.attrs["settings"]), FactorModel.from_json(tree.attrs["model"])
    if ORDINAL_GROUP in tree.children:
        return ordinal_fit_from_tree(tree, model, rotation_from_json(tree.attrs["rotation"]))
    arrays = {name: variable.to_numpy() for name, variable in tree.data_vars.items()}
    groups = {
        label: _moments_from_dataset(tree[f"group_{g}"], tuple(settings["names"]))
        for g, label in enumerate(settings["groups"])
    }
    data = GroupedMoments(groups, settings["n_ungrouped"])
    priors = settings["priors"] and Priors.from_dict(settings["priors"])
    shared: dict[str, Any] = {
        "model": model,
        "data": data,
        "log_likelihood": float(arrays["figures"][0]),
        "stationarity": float(arrays["figures"][1]),
        "found": arrays["optima"],
        "engine": settings["engine"],
        "n_starts": settings["n_starts"],
        "is_standardized": settings["is_standardized"],
        "row_sums": _row_sums_from_arrays(arrays),
    }
    # The saved orientation stands, even if a later release would choose it differently.
    fit: Fit
    if can_rotate(model, priors):
        fit = ExploratoryFit(
            problem=Problem(data.pooled.standardized, model.n_factors, settings["floor"], priors),
            point=Point(arrays["loadings"], arrays["uniquenesses"], arrays["mean"]),
            rotation=rotation_from_json(tree.attrs["rotation"]),
            **shared,
        )
        vars(fit)["matrix"] = arrays["rotation_matrix"]
    else:
        problem = pose_constrained(data, model, priors, settings["floor"])
        theta = problem.boundary.clip(problem.scaling.theta_of(arrays["estimates"]))
        fit = ConstrainedFit(problem=problem, theta=theta, **shared)
        vars(fit)["values"] = arrays["estimates"]
    if model.is_student:
        fit = as_student_fit(fit, tree[STUDENT_GROUP])
    return fit if settings["view"] is None else fit.groups[data.labels[settings["view"]]]


def from_format_1(old: xr.DataTree) -> xr.DataTree:
    """Format 1 had one group, with its moments at the root, and a mask in place of a model."""
    settings, free = json.loads(old.attrs["settings"]), old["free"].to_numpy()
    moments = old.to_dataset()[["rows", "block_observed", "block_count", "block_moments"]]
    moments.attrs = {
        "n_empty_rows": settings["n_empty_rows"],
        "has_mean": settings["has_mean"],
        "is_correlation": not settings["has_mean"] and _was_correlation(moments),
        "has_all_rows": False,
    }
    root = old.to_dataset().drop_vars([*moments.data_vars, "free"])
    model = FactorModel(free.shape[1] if free.all() else free)
    if not model.is_exploratory:
        data = _moments_from_dataset(moments, tuple(settings["names"])).standardized
        point = Point(*(old[name].to_numpy() for name in Point._fields))
        point = point.rescaled(data.scale, data.center)
        loadings = point.loadings @ old["rotation_matrix"].to_numpy()
        estimates = [loadings[free], point.uniquenesses, point.mean, np.ones(free.shape[1])]
        root["estimates"] = ("cell", np.concatenate(estimates))
    settings |= {"groups": [None], "n_ungrouped": 0, "view": None}
    root.attrs = old.attrs | {"settings": json.dumps(settings), "model": model.to_json()}
    return xr.DataTree.from_dict({"/": root, "group_0": moments})


def _was_correlation(matrix: xr.Dataset) -> bool:
    """Format 1 did not say. A matrix with ones on its diagonal was kept times (n − ddof)/n."""
    p, n = matrix.sizes["indicator"], matrix["block_count"].item()
    covariance = matrix["block_moments"].to_numpy()[p:].reshape(p, p)
    return any(has_unit_diagonal(covariance * n / (n - ddof)) for ddof in (0, 1))


def _row_sums_to_variables(fit: GaussianFit) -> dict[str, Any]:
    """The scores' covariance is kept as its lower triangle, for the θ that loading will give."""
    variables: dict[str, Any] = {str(name): ((), total) for name, total in fit.row_sums.items()}
    if (covariance := fit.row_sums.get(Sum.SCORES)) is not None:
        if isinstance(fit, ConstrainedFit):
            loaded = fit.problem.scaling.theta_of(fit.values)
            signs = np.where(np.isclose(loaded, fit.theta), 1, np.sign(loaded * fit.theta))
            covariance = covariance * np.outer(signs, signs)
        variables[str(Sum.SCORES)] = ("pair", covariance[np.tri(len(covariance), dtype=bool)])
    return variables


def _row_sums_from_arrays(arrays: dict[Any, Array]) -> dict[Sum, Array]:
    sums = {name: arrays[name] for name in Sum if name in arrays}
    if Sum.SCORES in sums:
        lower = np.tri(int(np.sqrt(2 * len(sums[Sum.SCORES]))), dtype=bool)
        covariance = np.zeros(lower.shape)
        covariance[lower] = covariance.T[lower] = sums[Sum.SCORES]
        sums[Sum.SCORES] = covariance
    return sums


def _moments_to_dataset(moments: Moments) -> xr.Dataset:
    blocks, p = moments.blocks, len(moments.names)
    observed = np.array([block.observed for block in blocks], dtype=bool).reshape(-1, p)
    summaries = [np.append(block.mean, block.covariance) for block in blocks]
    variables = {
        "rows": (("row", "indicator"), moments.rows),
        "block_observed": (("block", "indicator"), observed),
        "block_count": ("block", np.array([block.count for block in blocks], dtype=float)),
        "block_moments": ("value", np.concatenate([[], *summaries])),
    }
    if moments.weighting is not None:
        variables["weighting"] = ("total", np.array(moments.weighting, dtype=float))
    attrs = {
        "n_empty_rows": moments.n_empty_rows,
        "has_mean": int(moments.has_mean),
        "is_correlation": int(moments.is_correlation),
        "has_all_rows": int(moments.source is not None),
    }
    return xr.Dataset(variables, attrs=attrs)


def _moments_from_dataset(saved: Any, names: Names) -> Moments:
    weighting = None
    if "weighting" in saved:
        n_missing, sum_of_squares = saved["weighting"].to_numpy()
        weighting = Weighting(int(n_missing), float(sum_of_squares))
    blocks, rest = [], saved["block_moments"].to_numpy()
    for observed, count in zip(saved["block_observed"].to_numpy(), saved["block_count"].to_numpy()):
        q = observed.sum()
        mean, covariance, rest = np.split(rest, [q, q + q * q])
        count = int(count) if weighting is None else float(count)
        blocks.append(Block(observed, count, mean, covariance.reshape(q, q)))
    moments = Moments(
        names=names,
        blocks=tuple(blocks),
        rows=saved["rows"].to_numpy(),
        n_empty_rows=int(saved.attrs["n_empty_rows"]),
        has_mean=bool(saved.attrs["has_mean"]),
        is_correlation=bool(saved.attrs["is_correlation"]),
        weighting=weighting,
    )
    return with_own_rows(moments) if saved.attrs["has_all_rows"] else moments
