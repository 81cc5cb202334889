"""The draws of a user's model along its open directions, without their signs and rotations."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import permutations, product
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import DIFFERENCE_STEP
from fa_pymc.model.moments.point import GraphPoint
from fa_pymc.workflow.identification.projection import PRIOR_DRAWS, VARIANCE_WEIGHT, Projection
from fa_pymc.workflow.identification.result import Direction
from fa_pymc.workflow.posterior.layout import DRAWS

UNCHANGED = 1e-9  # a standardised moment that changes by less is the same
FEWEST_PRIOR_DRAWS = 200


def own_projection(point: GraphPoint, directions: Sequence[Direction], tree: Any) -> Projection:
    """The draws of a user's model along these `directions`, none of which is a rotation."""
    entries, variables = point.values, point.graph.variables
    units, rotated = pd.Series(point.units, point.labels), []
    lengths = _rotated_rows(point)
    for label, row in lengths.items():
        units[label] = np.linalg.norm(point.units[row]) / np.sqrt(len(row))
        rotated += row.tolist()

    def terms(entries: Array) -> Array:
        of_rows = [np.linalg.norm(entries[:, row], axis=1) for row in lengths.values()]
        return np.column_stack([entries, *of_rows])

    moves = np.reshape([direction.cells for direction in directions], (-1, len(entries)))
    ahead, behind = (terms(entries + side * DIFFERENCE_STEP * moves) for side in (1, -1))
    changes = pd.DataFrame((ahead - behind).T, units.index).div(units, axis=0)
    x = point.x_at(point.theta)
    is_bounded = (variables.entries_at(variables.within_bounds(-x)) != variables.entries_at(-x))[0]
    preference = pd.Series(VARIANCE_WEIGHT, units.index)
    preference.iloc[np.flatnonzero(~is_bounded)] = 1
    preference.iloc[rotated] = 0
    flips = cache(partial(sign_flips, point))

    def labelled(entries: Array, coords: dict[str, Any]) -> xr.DataArray:
        positive = _facing(point.values[None], np.abs(point.values) / point.units**2, flips())
        values = terms(_facing(entries, positive[0] / point.units**2, flips()))
        shape = *map(len, coords.values()), values.shape[1]
        return xr.DataArray(values.reshape(shape), coords | {"term": units.index}, (*DRAWS, "term"))

    def posterior() -> xr.DataArray:
        draws = tree.posterior.to_dataset().transpose(*DRAWS, ...)
        return labelled(variables.entries_of(draws), {dim: draws[dim].to_numpy() for dim in DRAWS})

    def prior() -> xr.DataArray | None:
        draws = _prior_entries(point)
        return None if draws is None else labelled(draws, {"chain": [0], "draw": range(len(draws))})

    is_exact = tuple(direction.kind == "structural" for direction in directions)
    return Projection(posterior, prior, changes, preference, is_exact)


def entry_draws(tree: Any, label: str) -> xr.DataArray:
    """The draws of one entry of any variable in a posterior, such as a Deterministic."""
    for name, draws in tree.posterior.data_vars.items():
        if label.startswith(name):
            dims = [dim for dim in draws.dims if dim not in DRAWS]
            for place in product(*(draws[dim].to_numpy() for dim in dims)):
                if label == (f"{name}[{', '.join(map(str, place))}]" if dims else name):
                    return draws.sel(dict(zip(dims, place))).transpose(*DRAWS)
    raise ValueError(f"The posterior has no {label!r}. Name one entry of a variable, as in 'g[0]'.")


def sign_flips(point: GraphPoint) -> list[Array]:
    """Masks of the entries that can change sign together without changing any moment.

    One coordinate is reversed, and then always another that restores some moment and leaves the
    fewest changed, until none is changed or none can be restored.
    """
    graph, variables = point.graph, point.graph.variables
    x = point.x_at(point.theta)[0]
    target, alone = graph.moments(x[None])[0], 1 - 2 * np.eye(len(x))
    can_flip = graph.is_used & (variables.within_bounds(-x[None])[0] == -x) & (x != 0)

    def changed(signs: Array) -> Array:
        with np.errstate(all="ignore"):
            return ~(np.abs(graph.moments(x * signs) - target) < UNCHANGED * point.scales)

    found, untried = [], can_flip.copy()
    while untried.any():
        signs = alone[untried.argmax()]
        is_changed = changed(signs[None])[0]
        untried &= signs > 0
        while is_changed.any() and (can_flip & (signs > 0)).any():
            trials = signs * alone[can_flip & (signs > 0)]
            after = changed(trials)
            if not (restores := (is_changed & ~after).any(axis=1)).any():
                break
            best = np.where(restores, after.sum(axis=1), np.inf).argmin()
            signs, is_changed = trials[best], after[best]
        if not is_changed.any():
            found.append(variables.entries_at((x * signs)[None])[0] * point.values < 0)
            untried &= signs > 0
    return _smallest(found, (point.values / point.units) ** 2)


def _smallest(flips: list[Array], weights: Array) -> list[Array]:
    """The same symmetries, by sets that weigh less: in the end, about one for each factor."""
    for i, j in [*permutations(range(len(flips)), 2)] * 2:
        if weights @ (flips[i] ^ flips[j]) < weights @ flips[i]:
            flips[i] = flips[i] ^ flips[j]
    return flips


def _facing(entries: Array, reference: Array, flips: list[Array]) -> Array:
    """Draws (s, entries), each reversed wherever it points away from the reference."""
    for flip in [*flips, *flips]:  # sets can share entries, such as a correlation
        is_away = entries[:, flip] @ reference[flip] < 0
        entries = np.where(np.outer(is_away, flip), -entries, entries)
    return entries


def _rotated_rows(point: GraphPoint) -> dict[str, Array]:
    """The entries of each row that rotations turn. Its length is all that they leave alone."""
    places, found = point.graph.variables.by_name(np.arange(len(point.labels))), {}
    for name, axis in point.rotated_axes.items():
        rows = np.moveaxis(places[name], axis, -1)
        for row in rows.reshape(-1, rows.shape[-1]):
            parts = [point.labels[i][len(name) + 1 : -1].split(", ") for i in row[:2]]
            shared = ", ".join(a if a == b else ":" for a, b in zip(*parts))
            found[f"length of {name}[{shared}]"] = row
    return found


def _prior_entries(point: GraphPoint) -> Array | None:
    """Draws from the prior; None if it is flat, or if a Potential may be part of it."""
    variables = point.graph.variables
    if variables.model.potentials:
        return None
    wanted = [variables.model[name] for name in variables.names]
    try:
        draws = pm.draw(wanted, PRIOR_DRAWS, random_seed=0, mode="FAST_COMPILE")
    except NotImplementedError:
        return None
    entries = variables.entries_of(dict(zip(variables.names, draws)))
    with np.errstate(all="ignore"):  # a transform, such as an order, may restrict the prior
        x = variables.x_of(entries)
        is_allowed = (variables.within_bounds(x) == x).all(axis=1)
    return entries[is_allowed] if is_allowed.sum() >= FEWEST_PRIOR_DRAWS else None
