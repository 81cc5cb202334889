"""A fit as a DataTree, and back. docs/files.md describes the layout."""

import json
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.core.problem import Problem
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.data.arrays import Names
from fa_pymc.data.blocks import Block
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.bayes.layout import MATRIX, rotation_to_json
from fa_pymc.workflow.fitting.constrained import ConstrainedFit
from fa_pymc.workflow.fitting.exploratory import ExploratoryFit
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.problems import pose_constrained


def fit_to_tree(fit: Fit) -> xr.DataTree:
    """A group's view is saved with the whole fit that it is a view of."""
    whole = fit.whole
    settings = {
        "names": fit.names,
        "groups": fit.data.labels,
        "n_ungrouped": fit.data.n_ungrouped,
        "view": None if fit.view_of is None else fit.group,
        "priors": fit.priors and asdict(fit.priors),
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
    attrs = {
        "settings": json.dumps(settings),
        "model": fit.model.to_json(),
        "rotation": rotation_to_json(fit.rotation),
    }
    groups = {f"group_{g}": _moments_to_dataset(m) for g, m in enumerate(fit.data.groups.values())}
    return xr.DataTree.from_dict({"/": xr.Dataset(variables, attrs=attrs), **groups})


def fit_from_tree(tree: xr.DataTree) -> Fit:
    settings, model = json.loads(tree.attrs["settings"]), FactorModel.from_json(tree.attrs["model"])
    arrays = {name: variable.to_numpy() for name, variable in tree.data_vars.items()}
    groups = {
        label: _moments_from_dataset(tree[f"group_{g}"], tuple(settings["names"]))
        for g, label in enumerate(settings["groups"])
    }
    data = GroupedMoments(groups, settings["n_ungrouped"])
    priors = settings["priors"] and Priors(**settings["priors"])
    shared: dict[str, Any] = {
        "model": model,
        "data": data,
        "log_likelihood": float(arrays["figures"][0]),
        "stationarity": float(arrays["figures"][1]),
        "found": arrays["optima"],
        "engine": settings["engine"],
        "n_starts": settings["n_starts"],
        "is_standardized": settings["is_standardized"],
    }
    # The saved orientation stands, even if a later release would choose it differently.
    fit: Fit
    if model.is_exploratory:
        fit = ExploratoryFit(
            problem=Problem(data.pooled.standardized, model.n_factors, settings["floor"], priors),
            point=Point(arrays["loadings"], arrays["uniquenesses"], arrays["mean"]),
            rotation=_rotation_from_json(tree.attrs["rotation"]),
            **shared,
        )
        vars(fit)["matrix"] = arrays["rotation_matrix"]
    else:
        problem = pose_constrained(data, model, priors, settings["floor"])
        theta = np.maximum(problem.scaling.theta_of(arrays["estimates"]), problem.boundary.lower)
        fit = ConstrainedFit(problem=problem, theta=theta, **shared)
        vars(fit)["values"] = arrays["estimates"]
    return fit if settings["view"] is None else fit.groups[data.labels[settings["view"]]]


def from_format_1(old: xr.DataTree) -> xr.DataTree:
    """Format 1 had one group, with its moments at the root, and a mask in place of a model."""
    settings, free = json.loads(old.attrs["settings"]), old["free"].to_numpy()
    moments = old.to_dataset()[["rows", "block_observed", "block_count", "block_moments"]]
    moments.attrs = {"n_empty_rows": settings["n_empty_rows"], "has_mean": settings["has_mean"]}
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


def _rotation_from_json(text: str) -> Rotation | None:
    if (options := json.loads(text)) is None:
        return None
    rotation = Rotation(**options)
    if rotation.target is None:
        return rotation
    return replace(rotation, target=np.array(rotation.target))


def _moments_to_dataset(moments: Moments) -> xr.Dataset:
    blocks, p = moments.blocks, len(moments.names)
    observed = np.array([block.observed for block in blocks], dtype=bool).reshape(-1, p)
    summaries = [np.append(block.mean, block.covariance) for block in blocks]
    variables = {
        "rows": (("row", "indicator"), moments.rows),
        "block_observed": (("block", "indicator"), observed),
        "block_count": ("block", np.array([block.count for block in blocks], dtype=np.int64)),
        "block_moments": ("value", np.concatenate([[], *summaries])),
    }
    attrs = {"n_empty_rows": moments.n_empty_rows, "has_mean": int(moments.has_mean)}
    return xr.Dataset(variables, attrs=attrs)


def _moments_from_dataset(saved: Any, names: Names) -> Moments:
    blocks, rest = [], saved["block_moments"].to_numpy()
    for observed, count in zip(saved["block_observed"].to_numpy(), saved["block_count"].to_numpy()):
        q = observed.sum()
        mean, covariance, rest = np.split(rest, [q, q + q * q])
        blocks.append(Block(observed, int(count), mean, covariance.reshape(q, q)))
    return Moments(
        names=names,
        blocks=tuple(blocks),
        rows=saved["rows"].to_numpy(),
        n_empty_rows=int(saved.attrs["n_empty_rows"]),
        has_mean=bool(saved.attrs["has_mean"]),
    )
