"""`identify` for the mode of a user's own PyMC model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.identification.equivalents import Status

if TYPE_CHECKING:
    from fa_pymc.model.modes.mode import Mode

SAME_HEIGHT = 1e-6  # modes whose log densities differ by less are tied


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModeIdentification(display.Printable):
    """What the log density of a user's model, priors and all, leaves open at its mode.

    Attributes
    ----------
    status : Status
        "unidentified" if the mode is flat, "ambiguous" if a different mode is as high, and
        otherwise "local". Sign flips and label swaps do not count. Nothing here is a proof.
    solutions : tuple of dict
        The points of the mode and of those different ones.
    directions : tuple of Series
        A basis of the flat directions: each entry's change, by `variable` and `coordinate`.
    """

    status: Status
    solutions: tuple[dict, ...]
    directions: tuple[pd.Series, ...]

    @property
    def open_parameters(self) -> list[str]:
        """The entries that some flat direction moves, as in "psi[x1]"."""
        return list(dict.fromkeys(name for moves in self.directions for name in _entries(moves)))

    def table(self) -> pd.DataFrame:
        """The directions side by side, with one row for each entry that moves."""
        return pd.DataFrame(dict(enumerate(self.directions, 1))).fillna(0)

    @property
    def explanation(self) -> list[str]:
        """The findings as sentences."""
        if self.status == Status.LOCAL:
            return [
                "Locally identified, priors included: no direction is flat, and no start met a "
                "different mode as high.",
                "A prior can hold what the data leave open. Flat priors judge the data alone.",
            ]
        if self.status == Status.AMBIGUOUS:
            return [f"Ambiguous: {len(self.solutions)} different modes are equally high."]
        flat = display.count(len(self.directions), "direction")
        return [
            f"Not identified: the log density is flat in {flat}.",
            *(f"One moves {display.listing(_entries(moves))}." for moves in self.directions),
        ]

    def presentation(self) -> list[display.Part]:
        return [*self.explanation]


def identify_mode(mode: "Mode") -> ModeIdentification:
    tied = [other for other in mode.others if mode.logp - other.logp < SAME_HEIGHT]
    status = Status.AMBIGUOUS if tied else Status.LOCAL
    changes = [mode.flat_changes[column] for column in mode.flat_changes]
    return ModeIdentification(
        status=Status.UNIDENTIFIED if mode.flat_directions else status,
        solutions=tuple(one.point for one in (mode, *tied)),
        directions=tuple(moves[np.abs(moves) > 0] for moves in changes),
    )


def _entries(moves: pd.Series) -> list[str]:
    return [name if label == "" else f"{name}[{label}]" for name, label in moves.index]
