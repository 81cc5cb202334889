"""The result of `find_map`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.model.modes.local_minimum import Landscape, Minimum, Quadratic, hessian_by_differences


class Origin(NamedTuple):
    """A mode's `FlatModel`, its compiled loss, and the minimum of that loss."""

    flat: Any
    landscape: Landscape
    minimum: Minimum


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Mode(display.Printable):
    """A point where the gradient vanishes and no direction leads up.

    Attributes
    ----------
    point : dict
        Free and deterministic variables by name; `mode["x"]` is `mode.point["x"]`.
    logp : float
        Without transform Jacobians, as in `pm.find_MAP`.
    n_starts : int
        How many starts ended here or at one of its `ties`; on a flat mode, at this height.
    flat_directions : tuple of dict
        A basis of the directions without curvature. Each maps the free variables that it moves
        to their change, on the unconstrained scale.
    flat_changes : DataFrame
        The same directions, one to a column, as changes in the free variables on their own
        scales. It has a row for each entry that moves, by `variable` and `coordinate` label.
    at_bound : tuple of str
        The variables with an entry at a bound of its prior.
    ties : tuple of Mode
        Copies of this mode with signs flipped or labels swapped. They fit every observation alike.
    others : tuple of Mode
        The rival modes met, best first.
    failures : dict
        Why starts ended at no mode, and how many did.
    dims, coords : dict
        The dims of each variable of `point` that has them, and the labels of each dim.
    """

    point: dict[str, Array]
    logp: float
    n_starts: int
    flat_directions: tuple[dict[str, Array], ...]
    flat_changes: pd.DataFrame
    at_bound: tuple[str, ...]
    failures: dict[str, int]
    dims: dict[str, tuple]
    coords: dict[str, tuple]
    origin: Origin
    ties: tuple["Mode", ...] = ()
    others: tuple["Mode", ...] = ()

    @property
    def flat_variables(self) -> list[str]:
        """The free variables that some flat direction moves."""
        return list(dict.fromkeys(name for moved in self.flat_directions for name in moved))

    @property
    def compiled(self) -> Origin:
        if self.origin is None:
            raise ValueError("A pickled mode has lost its model: call find_map again.")
        return self.origin

    def curvatures(self) -> Array:
        """The eigenvalues of the Hessian scaled to a unit diagonal, rising; 0 where it is flat."""
        _, landscape, minimum = self.compiled
        hessian = hessian_by_differences(landscape.loss, minimum.x, minimum.spread)
        values = np.sort(np.abs(Quadratic.of(np.zeros(len(hessian)), hessian).curvatures))
        return np.where(np.arange(len(values)) < len(self.flat_directions), 0, values)

    def __getitem__(self, name: str) -> Array:
        return self.point[name]

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the results, and not the compiled model."""
        return vars(self) | {"origin": None}

    def presentation(self) -> list[display.Part]:
        modes = [
            (mode.logp, mode.n_starts, len(mode.flat_directions)) for mode in (self, *self.others)
        ]
        lines = [f"{display.count(n, 'start')} failed: {why}." for why, n in self.failures.items()]
        if self.ties:
            lines.append(
                f"The best mode was met in {len(self.ties) + 1} forms, which differ only in signs "
                "or the order of labels."
            )
        if self.flat_directions:
            lines.append(f"The best mode is flat along {display.listing(self.flat_entries)}.")
        if self.at_bound:
            lines.append(f"At a bound: {display.listing(self.at_bound)}.")
        frame = pd.DataFrame(modes, columns=["logp", "starts", "flat directions"])
        return [display.Table("Modes, best first", frame), *lines]

    @property
    def flat_entries(self) -> list[str]:
        """A variable's name if most of it moves; otherwise the entries that do, as `psi[x1]`."""
        entries = []
        for name in self.flat_variables:
            moving = [label for variable, label in self.flat_changes.index if variable == name]
            if 0 < len(moving) <= self.point[name].size / 2:
                entries += [f"{name}[{label}]" for label in moving]
            else:
                entries.append(name)
        return entries
