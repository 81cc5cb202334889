"""The dims of a posterior's DataTree, and moving between its labelled arrays and plain ones."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data.arrays import Array, Names
from fa_pymc.display import listing
from fa_pymc.rotation.criteria import Rotation

DRAWS = ("chain", "draw")
MATRIX = ("indicator", "factor")


def merge_chains(values: Array) -> Array:
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def dataset(variables: dict[str, Any], **coords: Any) -> xr.Dataset:
    """A group in ArviZ's conventions; dimensions without labels are numbered."""
    sizes = {dim: n for dims, values in variables.values() for dim, n in zip(dims, values.shape)}
    labels = {
        dim: np.asarray(coords[dim]) if dim in coords else np.arange(sizes[dim]) for dim in sizes
    }
    attrs = {"sample_dims": list(DRAWS)} if "draw" in labels else {}
    return xr.Dataset(variables, labels, attrs)


def by_name(variable: xr.DataArray, dims: Sequence[str], labels: Mapping[str, Sequence]) -> Array:
    """The values with these `dims` in order, and each dim of `labels` in that order.

    However the user has transposed or sorted the tree, they come out the same. A dim that has
    been given new labels altogether is read by position.
    """
    if absent := [dim for dim in dims if dim not in variable.dims]:
        raise ValueError(
            f"The posterior's {variable.name} lacks its {listing(absent)} dim. Select with a "
            "list, which keeps the dim: chain=[0]."
        )
    values = variable.transpose(*dims).to_numpy()
    for axis, dim in enumerate(dims):
        if dim not in labels:
            continue
        order = variable.get_index(dim).get_indexer(labels[dim])
        if (order < 0).any() and variable.sizes[dim] != len(order):
            lacking = listing(label for label, i in zip(labels[dim], order) if i < 0)
            raise ValueError(
                f"The posterior's {variable.name} lacks the {dim} {lacking}. Pass the whole "
                "posterior, and select from the result."
            )
        if (order >= 0).all() and not np.array_equal(order, np.arange(variable.sizes[dim])):
            values = values.take(order, axis=axis)
    return values


def row_labels(index: pd.Index) -> Array:
    """The index where netCDF and ArviZ can take it, and positions otherwise."""
    is_plain = index.nlevels == 1 and index.is_unique and not index.hasnans
    if is_plain and index.inferred_type in ("integer", "string"):
        return np.array(index.tolist())
    return np.arange(len(index))


def group_labels(groups: Names) -> list[Any]:
    """The groups' labels as netCDF can hold them: all numbers, or else all strings."""
    are_numbers = all(type(label) in (int, float) for label in groups)
    return list(groups) if are_numbers else [str(label) for label in groups]


def rotation_to_json(rotation: Rotation | None) -> str:
    return json.dumps(rotation and asdict(rotation), default=lambda array: array.tolist())


def rotation_from_json(text: str) -> Rotation | None:
    if (options := json.loads(text)) is None:
        return None
    rotation = Rotation(**options)
    if rotation.target is None:
        return rotation
    return replace(rotation, target=np.array(rotation.target))


def check_draw_dims(draws: xr.DataTree) -> None:
    if not set(DRAWS) <= set(draws.dims):
        raise ValueError(
            "The posterior lacks its chain or draw dim. Select with a list: chain=[0]."
        )


def posterior_group(tree: Any) -> xr.Dataset:
    if not isinstance(tree, xr.DataTree) or "posterior" not in tree.children:
        raise ValueError("tree must be a DataTree with a posterior group, as pm.sample returns.")
    check_draw_dims(tree.posterior)
    return tree.posterior.to_dataset()


def draws_group(variables: dict[str, xr.DataArray]) -> xr.Dataset:
    """A group in ArviZ's conventions, from labelled draws."""
    return xr.Dataset(variables, attrs={"sample_dims": list(DRAWS)})
