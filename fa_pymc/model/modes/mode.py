"""The result of `find_map`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.model.modes.local_minimum import (
    Minimization,
    Minimum,
    Quadratic,
    hessian_by_differences,
)


class Origin(NamedTuple):
    """A mode's `FlatModel`, its compiled loss, and the minimum of that loss."""

    flat: Any
    problem: Minimization
    minimum: Minimum


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Mode(display.Printable):
    """A local maximum of a PyMC model's log density, as `find_map` returns it.

    Attributes
    ----------
    point : dict
        Free and deterministic variables by name; `mode["x"]` is `mode.point["x"]`.
    logp : float
        The log density, without the transforms' Jacobians, as in `pm.find_MAP`.
    n_starts : int
        The number of starts that ended here or at one of its `ties`. For a flat mode, it is the
        number that ended at this log density.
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
        The other local modes that were found, best first.
    failures : dict
        Each reason why a start reached no mode, with the number of such starts.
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
            raise ValueError("A pickled mode does not hold its model. Call find_map again.")
        return self.origin

    def curvatures(self) -> Array:
        """The eigenvalues of the Hessian scaled to a unit diagonal, rising; 0 where it is flat."""
        _, problem, minimum = self.compiled
        hessian = hessian_by_differences(problem.loss, minimum.x, minimum.spread)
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
                f"The best mode was found in {len(self.ties) + 1} equivalent forms, which differ "
                "only in signs or in the order of labels."
            )
        if self.flat_directions:
            lines.append(f"The best mode is flat along {display.listing(self.flat_entries)}.")
        if self.at_bound:
            lines.append(f"The best mode is at a bound of {display.listing(self.at_bound)}.")
        frame = pd.DataFrame(modes, columns=["logp", "starts", "flat directions"])
        return [display.Table("Modes, best first", frame), *lines]

    @property
    def flat_entries(self) -> list[str]:
        """The entries that some flat direction moves, such as `psi[x1]`.

        A variable in which most entries move is given by its name alone.
        """
        entries = []
        for name in self.flat_variables:
            moving = [label for variable, label in self.flat_changes.index if variable == name]
            if 0 < len(moving) <= self.point[name].size / 2:
                entries += [f"{name}[{label}]" for label in moving]
            else:
                entries.append(name)
        return entries
