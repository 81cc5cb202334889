"""Bringing a fit that an earlier release saved into the present format, one format at a time."""

import json

import numpy as np
import xarray as xr
from scipy.linalg import block_diag
from scipy.special import ndtr

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.moments import Moments, has_unit_diagonal
from fa_pymc.data.standardized import Block
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.starts import Composites
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import LOADING
from fa_pymc.workflow.saved_fit import (
    SavedModel,
    as_arrays,
    as_dataset,
    lower_triangle,
    moments_from_dataset,
    moments_to_dataset,
    scaling_to_dataset,
)

INFINITE_THRESHOLD = 1e3  # what format 2 had before and after each variable's thresholds
ROOT_SUMS = (
    "score_covariance",
    "model_trace",
    "saturated_trace",
    "independence_trace",
    "n_rows_summed",
)


def migrated(tree: xr.DataTree, version: int) -> xr.DataTree:
    for step in (from_format_1, from_format_2)[version - 1 :]:
        tree = step(tree)
    return tree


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
