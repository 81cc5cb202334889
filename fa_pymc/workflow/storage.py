"""Fits and posteriors as netCDF files. docs/files.md describes the format."""

import json
import os
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.core.problem import Problem
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.data.blocks import Block
from fa_pymc.data.moments import Moments
from fa_pymc.io.netcdf import read_tree, write_sealed
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.bayes.posterior import MATRIX, rotation_to_json
from fa_pymc.workflow.fitting.result import Fit

FORMAT = 2
UNSEALED_FORMAT = 1  # its files have no digest


def save(result: Fit | xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write a fit or a posterior as netCDF. The file is replaced whole or not at all.

    It holds the data as the result does: a posterior's rows, or a fit's moments, which include
    the rows themselves where they are too few to summarise.
    """
    if isinstance(result, Fit):
        tree, kind = _fit_to_tree(result), "fit"
    elif isinstance(result, xr.DataTree):
        tree, kind = result.copy(), "posterior"
    else:
        raise ValueError(f"save takes a Fit or a DataTree; got a {type(result).__name__}.")
    tree.attrs = tree.attrs | {"fa_pymc_format": FORMAT, "fa_pymc_kind": kind}
    write_sealed(tree, path)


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
        return tree if kind == "posterior" else _fit_from_tree(tree)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: a part of the fit is missing or wrong.") from error


def _fit_to_tree(fit: Fit) -> xr.DataTree:
    moments, blocks, p = fit.moments, fit.moments.blocks, len(fit.names)
    settings = {
        "names": fit.names,
        "priors": fit.priors and asdict(fit.priors),
        "floor": fit.problem.floor,
        "n_empty_rows": moments.n_empty_rows,
        "has_mean": moments.has_mean,
    } | {key: getattr(fit, key) for key in ("engine", "n_starts", "is_standardized")}
    variables = {
        "loadings": (MATRIX, fit.point.loadings),
        "uniquenesses": ("indicator", fit.point.uniquenesses),
        "mean": ("indicator", fit.point.mean),
        "free": (MATRIX, fit.problem.free),
        "rotation_matrix": (("factor", "factor_bis"), fit.matrix),
        "figures": ("figure", [fit.log_likelihood, fit.stationarity]),
        "optima": (("optimum", "field"), fit.found),
        "rows": (("row", "indicator"), moments.rows),
        "block_observed": (
            ("block", "indicator"),
            np.array([b.observed for b in blocks], bool).reshape(-1, p),
        ),
        "block_count": ("block", np.array([b.count for b in blocks], dtype=np.int64)),
        "block_moments": (
            "value",
            np.concatenate([[], *(np.append(b.mean, b.covariance) for b in blocks)]),
        ),
    }
    attrs = {"settings": json.dumps(settings), "rotation": rotation_to_json(fit.rotation)}
    return xr.DataTree(xr.Dataset(variables, attrs=attrs))


def _fit_from_tree(tree: xr.DataTree) -> Fit:
    settings, options = json.loads(tree.attrs["settings"]), json.loads(tree.attrs["rotation"])
    arrays = {name: variable.to_numpy() for name, variable in tree.data_vars.items()}
    blocks, rest = [], arrays["block_moments"]
    for observed, count in zip(arrays["block_observed"], arrays["block_count"]):
        q = observed.sum()
        mean, covariance, rest = np.split(rest, [q, q + q * q])
        blocks.append(Block(observed, int(count), mean, covariance.reshape(q, q)))
    moments = Moments(
        tuple(settings["names"]),
        tuple(blocks),
        arrays["rows"],
        settings["n_empty_rows"],
        settings["has_mean"],
    )
    free, priors = arrays["free"], settings["priors"] and Priors(**settings["priors"])
    problem = Problem(
        moments.standardized, free.shape[1], settings["floor"], priors, None if free.all() else free
    )
    rotation = options and Rotation(**options)
    if rotation and rotation.target is not None:
        rotation = replace(rotation, target=np.array(rotation.target))
    fit = Fit(
        moments,
        problem,
        Point(*(arrays[name] for name in Point._fields)),
        rotation,
        log_likelihood=float(arrays["figures"][0]),
        stationarity=float(arrays["figures"][1]),
        found=arrays["optima"],
        **{key: settings[key] for key in ("engine", "n_starts", "is_standardized")},
    )
    # The saved orientation stands, even if a later release would search for it differently.
    vars(fit)["matrix"] = arrays["rotation_matrix"]
    return fit
