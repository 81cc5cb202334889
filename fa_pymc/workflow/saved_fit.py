"""A fit as a DataTree, and back. docs/files.md describes the layout."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding
from fa_pymc.data.moments import Moments, Weighting
from fa_pymc.data.standardized import Block
from fa_pymc.data.weights import with_own_rows
from fa_pymc.families.choose import choose_family
from fa_pymc.families.family import Family
from fa_pymc.inference.estimate import Estimate
from fa_pymc.optimize.problem import Objective, Problem, pose_table
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.spec.scales import Linked, Scaling
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.bayes.layout import rotation_from_json, rotation_to_json
from fa_pymc.workflow.fitting.orientation import Rotated, orient
from fa_pymc.workflow.fitting.result import Fit

MATRICES_OVER_THETA = {"score_covariance", "information"}  # among a fit's `row_sums`


def fit_to_tree(fit: Fit) -> xr.DataTree:
    """A group's view is saved with the whole fit that it is a view of."""
    fit = fit.without_rows()
    estimate, orientation = fit.estimate, fit.orientation
    settings = {
        "names": fit.names,
        "groups": fit.data.labels,
        "n_ungrouped": fit.data.n_ungrouped,
        "view": fit.group if fit.is_view else None,
        "priors": fit.priors and fit.priors.to_dict(),
        "floor": fit.problem.floor,
        "engine": fit.engine,
        "n_starts": fit.n_starts,
        "is_standardized": fit.is_standardized,
    }
    attrs = {
        "settings": json.dumps(settings),
        "model": fit.model.to_json(),
        "rotation": rotation_to_json(fit.rotation),
    }
    if fit.family.coding is not None:
        attrs["coding"] = fit.family.coding.to_json()
    variables: dict[str, Any] = {
        "figures": ("figure", [estimate.value, estimate.stationarity]),
        "optima": (("optimum", "field"), fit.found),
    }
    groups = {f"group_{g}": moments_to_dataset(m) for g, m in enumerate(fit.data.groups.values())}
    variables["theta"] = ("parameter", estimate.theta)
    if isinstance(orientation, Rotated):
        variables["rotation_matrix"] = (("factor", "factor_bis"), orientation.matrix)
    else:
        variables["estimates"] = ("cell", orientation.values)
        groups["scaling"] = scaling_to_dataset(fit.problem.scaling)
    sums = estimate.row_sums
    triangles = {name: lower_triangle(sums[name]) for name in MATRICES_OVER_THETA & sums.keys()}
    groups["row_sums"] = as_dataset(sums | triangles)
    groups["family"] = as_dataset(fit.family.saved(estimate))
    return xr.DataTree.from_dict({"/": xr.Dataset(variables, attrs=attrs), **groups})


class SavedModel(NamedTuple):
    """What a file says of a fit's model and data."""

    model: FactorModel
    priors: Priors | None
    data: GroupedMoments
    family: Family
    objective: Objective
    table: ParameterTable

    @classmethod
    def read(cls, tree: xr.DataTree) -> "SavedModel":
        settings = json.loads(tree.attrs["settings"])
        model = FactorModel.from_json(tree.attrs["model"])
        priors = settings["priors"] and Priors.from_dict(settings["priors"])
        groups = {
            label: moments_from_dataset(tree[f"group_{g}"], tuple(settings["names"]))
            for g, label in enumerate(settings["groups"])
        }
        data = GroupedMoments(groups, settings["n_ungrouped"])
        coding = Coding.from_json(tree.attrs["coding"]) if "coding" in tree.attrs else None
        family = choose_family(model, coding)
        objective = family.restored(data, as_arrays(tree["family"]), can_rotate(model, priors))
        table = family.table(data, model, priors, objective)
        return cls(model, priors, data, family, objective, table)


def fit_from_tree(tree: xr.DataTree) -> Fit:
    model, priors, data, family, objective, table = SavedModel.read(tree)
    settings, rotates = json.loads(tree.attrs["settings"]), can_rotate(model, priors)
    if rotates:
        problem = pose_table(objective, table, settings["floor"], priors, rotates)
    else:
        scaling = _scaling_from_arrays(table, as_arrays(tree["scaling"]))
        problem = Problem(objective, scaling, settings["floor"], priors)

    arrays = as_arrays(tree)
    saved = arrays["rotation_matrix" if rotates else "estimates"]
    theta = arrays["theta"]
    value, stationarity = arrays["figures"].tolist()
    row_sums = _unpacked_row_sums(as_arrays(tree["row_sums"]))
    return Fit(
        family=family,
        estimate=Estimate(model, data, problem, theta, value, stationarity, row_sums),
        orientation=orient(problem, theta, rotation_from_json(tree.attrs["rotation"]), saved),
        engine=settings["engine"],
        n_starts=settings["n_starts"],
        found=arrays["optima"],
        is_standardized=settings["is_standardized"],
        is_view=settings["view"] is not None,
        group=settings["view"] or 0,
    )


def as_dataset(arrays: dict[str, Array]) -> xr.Dataset:
    """A group of arrays that share no dims."""
    return xr.Dataset(
        {
            str(name): ([f"{name}_{axis}" for axis in range(np.ndim(values))], values)
            for name, values in arrays.items()
        }
    )


def as_arrays(group: Any) -> dict[str, Array]:
    return {str(name): variable.to_numpy() for name, variable in group.data_vars.items()}


def lower_triangle(matrix: Array) -> Array:
    return matrix[np.tri(len(matrix), dtype=bool)]


def scaling_to_dataset(scaling: Scaling) -> xr.Dataset:
    """The working table gives θ its meaning, so a file keeps it, whatever we would choose now."""
    working, released = scaling.working, scaling.released
    return as_dataset(
        {
            "index": working.index,
            "offset": working.offset,
            "coefficient": working.coefficient,
            "units": scaling.units,
            "origins": scaling.origins,
            "members": np.array([linked.members for linked, _ in released], dtype=bool),
            "powers": np.array([linked.powers for linked, _ in released], dtype=int),
            "anchors": np.array([anchor for _, anchor in released], dtype=int),
        }
    )


def _scaling_from_arrays(stated: ParameterTable, saved: dict[str, Array]) -> Scaling:
    working = replace(
        stated, index=saved["index"], offset=saved["offset"], coefficient=saved["coefficient"]
    )
    linked = map(Linked, saved["members"], saved["powers"])
    released = tuple(zip(linked, saved["anchors"].tolist()))
    return Scaling(stated, working, saved["units"], saved["origins"], released)


def _unpacked_row_sums(sums: dict[str, Array]) -> dict[str, Array]:
    for name in MATRICES_OVER_THETA & sums.keys():
        is_lower = np.tri(int(np.sqrt(2 * len(sums[name]))), dtype=bool)
        matrix = np.zeros(is_lower.shape)
        matrix[is_lower] = matrix.T[is_lower] = sums[name]
        sums[name] = matrix
    return sums


def moments_to_dataset(moments: Moments) -> xr.Dataset:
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


def moments_from_dataset(saved: Any, names: Names) -> Moments:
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
