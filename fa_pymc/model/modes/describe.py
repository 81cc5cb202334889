"""From the minima that the starts reached to `Mode`s, in the model's own variables."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.model.modes.bounds import SAME_LOSS
from fa_pymc.model.modes.flat_model import FlatModel
from fa_pymc.model.modes.local_minimum import MOVES, SAME_PLACE, Minimum
from fa_pymc.model.modes.mode import Mode

AGREE = 1e-3  # two converged ends of one mode agree this well, in log densities or relatively
SAME_CORRELATION = 0.1  # of common parts: far above a climb's error, and far below a change of sign
NUDGE = 1e-4  # in spreads: the step by which a transform is differentiated


def describe_modes(flat: FlatModel, reached: Counter[Minimum], failures: dict[str, int]) -> Mode:
    """The best mode, with its ties and its rivals. `reached` counts the starts of each minimum."""
    families: list[list[Minimum]] = []
    for minimum in sorted(reached, key=lambda minimum: minimum.loss):
        for family in families:
            if _is_relabelled(flat, family[0], minimum):
                family.append(minimum)
                break
        else:
            families.append([minimum])

    modes = []
    for family in families:
        first, *ties = (_describe(flat, one, reached[one], failures) for one in family)
        n_starts = sum(reached[one] for one in family)
        modes.append(replace(first, ties=tuple(ties), n_starts=n_starts))
    return replace(modes[0], others=tuple(modes[1:]))


def _is_relabelled(flat: FlatModel, first: Minimum, second: Minimum) -> bool:
    """Whether two minima are as high, and differ only by flipped signs and swapped labels.

    Then each variable holds the same numbers up to sign and order: on its own scale, or on its
    transformed one, where a share w that becomes 1 − w changes sign. Every observation is also
    fitted alike, which tells a relabelling from a mirror image of symmetric data. And a factor
    block keeps its ΛΛᵀ, which it does not if one of two unlinked forms changes sign by itself.
    """
    if not abs(first.loss - second.loss) < SAME_LOSS:
        return False
    spreads = flat.split(first.spread)
    transformed = [flat.split(minimum.x) for minimum in (first, second)]
    own = [flat.free_values(minimum.x) for minimum in (first, second)]
    for name, spread in spreads.items():
        transformed_gap = _gap_in_sizes(transformed[0][name], transformed[1][name])
        if transformed_gap <= SAME_PLACE * spread.min(initial=np.inf):
            continue
        if _gap_in_sizes(own[0][name], own[1][name]) > AGREE * np.abs(own[0][name]).max():
            return False
    if not all(map(_same_covariance, flat.block_loadings(first.x), flat.block_loadings(second.x))):
        return False
    pointwise = [flat.pointwise_log_likelihood(minimum.x) for minimum in (first, second)]
    return bool(np.allclose(pointwise[0], pointwise[1], rtol=AGREE, atol=AGREE))


def _same_covariance(first: Array, second: Array) -> bool:
    """Whether two Λ have the same ΛΛᵀ, each entry relative to its variables' common spreads."""
    spread = np.linalg.norm(first, axis=-1, keepdims=True)
    spread += AGREE * spread.max(initial=0) + np.finfo(float).eps
    gaps = np.abs(first @ first.mT - second @ second.mT)
    return bool((gaps <= SAME_CORRELATION * spread * spread.mT).all())


def _gap_in_sizes(first: Array, second: Array) -> float:
    """The largest difference between two arrays, once signs and order are set aside."""
    gaps = np.sort(np.abs(first), axis=None) - np.sort(np.abs(second), axis=None)
    return float(np.abs(gaps).max(initial=0))


def _describe(flat: FlatModel, minimum: Minimum, n_starts: int, failures: dict[str, int]) -> Mode:
    point, model = flat.all_values(minimum.x), flat.model
    at_bound = flat.split(minimum.at_bound.astype(float))
    return Mode(
        point=point,
        logp=-minimum.loss,
        n_starts=n_starts,
        flat_directions=tuple(_direction(flat, minimum, axis) for axis in minimum.flat_axes.T),
        flat_changes=_flat_changes(flat, minimum),
        at_bound=tuple(name for name, is_held in at_bound.items() if is_held.any()),
        failures=failures,
        dims={
            name: tuple(dims) for name, dims in model.named_vars_to_dims.items() if name in point
        },
        coords={dim: labels for dim, labels in model.coords.items() if labels is not None},
    )


def _direction(flat: FlatModel, minimum: Minimum, axis: Array) -> dict[str, Array]:
    """The change along a flat axis, in each free variable that takes part in it."""
    changes = flat.split(minimum.spread * axis)
    shares = flat.split(np.abs(axis))
    return {name: changes[name] for name in changes if shares[name].max(initial=0) > MOVES}


def _flat_changes(flat: FlatModel, minimum: Minimum) -> pd.DataFrame:
    """The flat axes, carried through the transforms to the free variables' own entries."""
    names = ["variable", "coordinate"]
    if not minimum.flat_axes.size:
        return pd.DataFrame(index=pd.MultiIndex.from_tuples([], names=names))

    def entries(x: Array) -> Array:
        return np.concatenate([values.ravel() for values in flat.free_values(x).values()])

    nudges = np.diag(NUDGE * minimum.spread)
    differences = [entries(minimum.x + nudge) - entries(minimum.x - nudge) for nudge in nudges]
    jacobian = np.transpose(differences) / (2 * NUDGE)
    changes = jacobian @ minimum.flat_axes
    moves = np.linalg.norm(changes, axis=1) > MOVES * np.linalg.norm(jacobian, axis=1)
    labels = [
        (name, label)
        for name, values in flat.free_values(minimum.x).items()
        for label in flat.entry_labels(name, values.shape)
    ]
    return pd.DataFrame(changes, pd.MultiIndex.from_tuples(labels, names=names))[moves]
