"""Fits and posteriors as netCDF files. docs/files.md describes the format.

A fit that an earlier release saved is brought into the present format, one format at a time.
"""

import json
import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.linalg import block_diag
from scipy.special import ndtr

from fa_pymc import progress
from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.clusters import Clustering
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding
from fa_pymc.data.moments import Moments, Weighting, has_unit_diagonal
from fa_pymc.data.standardized import Block
from fa_pymc.data.weights import with_own_rows
from fa_pymc.families.choose import choose_family
from fa_pymc.families.family import Family
from fa_pymc.inference.estimate import Estimate
from fa_pymc.io.netcdf import read_tree, write_sealed
from fa_pymc.optimize.blocks import Matrix
from fa_pymc.optimize.problem import Objective, Problem
from fa_pymc.optimize.solve import Composites, pose_table
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.spec.scales import Linked, Scaling, standardized_term_priors
from fa_pymc.spec.syntax import LOADING
from fa_pymc.spec.table import ParameterTable, Summands
from fa_pymc.workflow.fitting.orientation import Rotated, orient
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.tables import keep_score_tests
from fa_pymc.workflow.posterior.layout import rotation_from_json, rotation_to_json

FORMAT = 3
UNSEALED_FORMAT = 1  # its files have no digest
MATRICES_OVER_THETA = {"score_covariance", "information"}  # among a fit's `row_sums`
INFINITE_THRESHOLD = 1e3  # what format 2 had before and after each variable's thresholds
ROOT_SUMS = (
    "score_covariance",
    "model_trace",
    "saturated_trace",
    "independence_trace",
    "n_rows_summed",
)


@progress.shown("Saving")
def save(result: Fit | xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write a fit or a posterior as netCDF. The file is replaced whole or not at all.

    It holds the data as the result does: a posterior's raw data, or a fit's moments, which include
    the observations themselves where they are too few to summarise.
    """
    if isinstance(result, Fit):
        tree, kind = fit_to_tree(result), "fit"
    elif isinstance(result, xr.DataTree):
        tree, kind = result.copy(), "posterior"
    else:
        raise ValueError(f"save takes a Fit or a DataTree; got a {type(result).__name__}.")
    tree.attrs = tree.attrs | {"fa_pymc_format": FORMAT, "fa_pymc_kind": kind}
    write_sealed(tree, path)


@progress.shown("Loading")
def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, whole, into memory. Nothing in the file is executed."""
    tree, is_sealed = read_tree(path)
    found, kind = tree.attrs.pop("fa_pymc_format", None), tree.attrs.pop("fa_pymc_kind", None)
    if found is None:
        raise ValueError(f"{path} was not written by fa_pymc.save; open it with xarray.")
    if found not in range(1, FORMAT + 1):
        raise ValueError(
            f"{path} has format version {found}, and this release reads up to {FORMAT}. "
            "Upgrade fa_pymc."
        )
    if found != UNSEALED_FORMAT and not is_sealed:
        raise ValueError(f"{path} is damaged: its digest is missing. Use another copy.")
    try:
        if kind == "posterior":
            return tree.map_over_datasets(_with_thresholds_by_indicator)
        for migrate in (from_format_1, from_format_2)[found - 1 :]:
            tree = migrate(tree)
        return fit_from_tree(tree)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: a part of the fit is missing or wrong.") from error


def _with_thresholds_by_indicator(group: xr.Dataset) -> xr.Dataset:
    """Format 2 had a dim `ordinal` for the thresholds' items."""
    if "ordinal" not in group.dims or "thresholds" not in group:
        return group
    thresholds = group["thresholds"].rename(ordinal="indicator")
    return group.drop_dims("ordinal").assign(thresholds=thresholds.reindex_like(group))


def fit_to_tree(fit: Fit) -> xr.DataTree:
    """A group's view is saved with the whole fit that it is a view of."""
    keep_score_tests(fit)
    fit = fit.without_rows()
    estimate, orientation = fit.estimate, fit.orientation
    settings = {
        "names": fit.names,
        "groups": fit.data.labels,
        "n_ungrouped": fit.data.n_ungrouped,
        "n_without_covariates": fit.data.n_without_covariates,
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
        **fit.family.attrs,
    }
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
        data = GroupedMoments(
            groups,
            settings["n_ungrouped"],
            n_without_covariates=settings.get("n_without_covariates", 0),
        )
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
    row_sums = as_arrays(tree["row_sums"])
    for name in MATRICES_OVER_THETA & row_sums.keys():
        row_sums[name] = from_lower_triangle(row_sums[name], len(theta))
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


def lower_triangle(matrix: Matrix) -> Array:
    """The lower triangle's entries in order; if sparse, their rows, columns and values (3, ·)."""
    if isinstance(matrix, np.ndarray):
        return matrix[np.tri(len(matrix), dtype=bool)]
    entries = matrix.tocoo()
    return np.array([entries.row, entries.col, entries.data])[:, entries.row >= entries.col]


def scaling_to_dataset(scaling: Scaling) -> xr.Dataset:
    """The working table gives θ its meaning, so a file keeps it, whatever we would choose now."""
    working, released = scaling.working, scaling.released
    return as_dataset(
        {
            "index": working.index,
            "offset": working.offset,
            "coefficient": working.coefficient,
            **({"summands": np.array(working.summands)} if working.is_dependent.any() else {}),
            "units": scaling.units,
            "origins": scaling.origins,
            **({} if scaling.centers is None else {"centers": scaling.centers}),
            "members": np.array([linked.members for linked, _ in released], dtype=bool),
            "powers": np.array([linked.powers for linked, _ in released], dtype=int),
            "anchors": np.array([anchor for _, anchor in released], dtype=int),
        }
    )


def _scaling_from_arrays(stated: ParameterTable, saved: dict[str, Array]) -> Scaling:
    working = replace(
        stated, index=saved["index"], offset=saved["offset"], coefficient=saved["coefficient"]
    )
    cell, parameter, weight = saved.get("summands", Summands())
    working = replace(working, summands=Summands(cell.astype(int), parameter.astype(int), weight))
    term_priors = standardized_term_priors(stated, saved["units"], saved["origins"])
    working = replace(working, term_priors=term_priors)
    linked = map(Linked, saved["members"], saved["powers"])
    released = tuple(zip(linked, saved["anchors"].tolist()))
    return Scaling(
        stated, working, saved["units"], saved["origins"], released, centers=saved.get("centers")
    )


def from_lower_triangle(entries: Array, size: int) -> Matrix:
    if entries.ndim == 2:
        from scipy.sparse import coo_array, tril

        lower = coo_array((entries[2], tuple(entries[:2].astype(int))), (size, size))
        return (lower + tril(lower, -1).T).tocsr()
    is_lower = np.tri(int(np.sqrt(2 * len(entries))), dtype=bool)
    matrix = np.zeros(is_lower.shape)
    matrix[is_lower] = matrix.T[is_lower] = entries
    return matrix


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
    if moments.clustering is not None:
        variables["cluster_sizes"] = ("cluster", moments.clustering.sizes)
        variables["intraclass"] = ("indicator", moments.clustering.intraclass)
    attrs = {
        "n_empty_rows": moments.n_empty_rows,
        "has_mean": int(moments.has_mean),
        "is_correlation": int(moments.is_correlation),
        "has_all_rows": int(moments.source is not None),
    }
    return xr.Dataset(variables, attrs=attrs)


def moments_from_dataset(saved: Any, names: Names) -> Moments:
    weighting = clustering = None
    if "cluster_sizes" in saved:
        clustering = Clustering(saved["cluster_sizes"].to_numpy(), saved["intraclass"].to_numpy())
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
        clustering=clustering,
    )
    return with_own_rows(moments) if saved.attrs["has_all_rows"] else moments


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
        data = moments_from_dataset(moments, tuple(settings["names"])).standardized
        point = Point(*(old[name].to_numpy() for name in Point._fields))
        point = point.rescaled(data.scale, data.center)
        loadings = point.loadings @ old["rotation_matrix"].to_numpy()
        estimates = [loadings[free], point.uniquenesses, point.mean, np.ones(free.shape[1])]
        root = root.drop_vars(Point._fields)
        root["estimates"] = ("cell", np.concatenate(estimates))
    settings |= {"groups": [None], "n_ungrouped": 0, "view": None}
    root.attrs = old.attrs | {"settings": json.dumps(settings), "model": model.to_json()}
    return xr.DataTree.from_dict({"/": root, "group_0": moments})


def _was_correlation(matrix: xr.Dataset) -> bool:
    """Format 1 did not say. A matrix with ones on its diagonal was kept times (n − ddof)/n."""
    p, n = matrix.sizes["indicator"], matrix["block_count"].item()
    covariance = matrix["block_moments"].to_numpy()[p:].reshape(p, p)
    return any(has_unit_diagonal(covariance * n / (n - ddof)) for ddof in (0, 1))


def from_format_2(old: xr.DataTree) -> xr.DataTree:
    """Format 2 kept ν and the thresholds apart from the table, and had a layout for each family."""
    arrays, attrs = as_arrays(old), dict(old.attrs)
    groups = {name: child.to_dataset() for name, child in old.children.items()}
    sums = {name: arrays.pop(name) for name in ROOT_SUMS if name in arrays}
    of_family: dict[str, Array] = {}
    stated = working = np.empty(0)  # the family's parameters, as the two tables have them
    if "student" in groups:
        sums = as_arrays(groups.pop("student"))
        stated = sums.pop("nu").reshape(1)
        working = 1 / stated
        _to_reciprocal_nu(sums, stated.item())
    if "ordinal" in groups:
        saved = groups.pop("ordinal")
        of_family = as_arrays(saved) | {"stiffness": np.array(saved.attrs["stiffness"])}
        attrs["coding"], n_obs = saved.attrs["coding"], int(saved.attrs["n_obs"])
        names = tuple(json.loads(attrs["settings"])["names"])
        groups["group_0"] = _latent_moments(of_family, names, n_obs)
        stated, sums = _thresholds_with_sums(of_family)
        working = stated
        arrays["theta"] = np.append(of_family.pop("theta"), working)
        arrays["optima"] = arrays["optima"] * [-n_obs / 2, 1]  # they were F
        arrays["figures"] = np.array([arrays["optima"][0, 0], arrays["figures"][1]])
    groups |= {"row_sums": as_dataset(sums), "family": as_dataset(of_family)}

    if "loadings" in arrays:
        point = Point(*(arrays.pop(name) for name in Point._fields))
        arrays["theta"] = np.append(point.ravel(), working)
    else:
        arrays["estimates"] = np.append(arrays["estimates"], stated)
        problem = _problem_of_format_2(
            xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})
        )
        theta = problem.boundary.clip(problem.scaling.theta_of(arrays["estimates"]))
        arrays.setdefault("theta", theta)
        groups["scaling"] = scaling_to_dataset(problem.scaling)
    return xr.DataTree.from_dict({"/": as_dataset(arrays).assign_attrs(attrs), **groups})


def _problem_of_format_2(tree: xr.DataTree) -> Problem:
    """Format 2 did not keep the working table that its sums belong to. This is how it chose it."""
    saved = SavedModel.read(tree)
    objective, table, priors = saved.objective, saved.table, saved.priors
    has_higher_order = ((table.cells.op == LOADING) & (table.cells.row >= table.n_variables)).any()
    strengths = None
    if priors is None and has_higher_order:
        strengths = Composites.of(table, objective.stacks).values
    scaling = Scaling.standardize(
        table, objective.data.center, objective.data.scale, has_growth=False
    )
    floor = json.loads(tree.attrs["settings"])["floor"]
    return Problem(objective, scaling.with_free_markers(strengths), floor, priors)


def _to_reciprocal_nu(sums: dict[str, Array], nu: float) -> None:
    """The matrices were over θ and log ν, and are now over θ and 1/ν."""
    for name in ("information", "score_covariance"):
        if (matrix := sums.pop(f"joint_{name}", None)) is not None:
            slopes = np.append(np.ones(len(matrix) - 1), -nu)
            sums[name] = lower_triangle(matrix * np.outer(slopes, slopes))


def _latent_moments(of_family: dict[str, Array], names: Names, n_obs: int) -> xr.Dataset:
    scale = of_family["scale"]
    covariance = np.nan_to_num(of_family["correlations"]) * np.outer(scale, scale)
    block = Block(np.ones(len(names), dtype=bool), n_obs, of_family["center"], covariance)
    return moments_to_dataset(Moments(names, (block,), np.empty((0, len(names)))))


def _thresholds_with_sums(of_family: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    """The thresholds' covariances with other estimates were not kept, and no result uses them."""
    variable, number = np.nonzero(np.abs(of_family["cuts"]) < INFINITE_THRESHOLD)
    thresholds = of_family["cuts"][variable, number]
    densities, below = np.exp(-(thresholds**2) / 2) / np.sqrt(2 * np.pi), ndtr(thresholds)
    information = of_family["counts"][variable] * densities**2 / (below * (1 - below))
    score_covariance = block_diag(of_family.pop("score_covariance"), np.diag(information))
    return thresholds, {
        "score_covariance": lower_triangle(score_covariance),
        "mixtures": of_family.pop("mixtures"),
    }
