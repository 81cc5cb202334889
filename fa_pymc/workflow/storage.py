"""Fits and posteriors as netCDF files. docs/files.md describes the format."""

import os
from typing import Any

import xarray as xr

from fa_pymc.io.netcdf import read_tree, write_sealed
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.migrations import migrated
from fa_pymc.workflow.saved_fit import fit_from_tree, fit_to_tree

FORMAT = 3
UNSEALED_FORMAT = 1  # its files have no digest


def save(result: Fit | xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write a fit or a posterior as netCDF. The file is replaced whole or not at all.

    It holds the data as the result does: a posterior's rows, or a fit's moments, which include
    the rows themselves where they are too few to summarise.
    """
    if isinstance(result, Fit):
        tree, kind = fit_to_tree(result), "fit"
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
        if kind == "posterior":
            return tree
        return fit_from_tree(migrated(tree, found))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: a part of the fit is missing or wrong.") from error
