"""The result of `identify`, and its explanation."""

from dataclasses import dataclass
from math import nan
from typing import Any

import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, Names
from fa_pymc.display import count, listing


@dataclass(frozen=True, eq=False, repr=False)
class Direction(display.Printable):
    """One way to move the parameters that changes Σ little or not at all.

    Attributes
    ----------
    kind : str
        "rotational", "structural", "singular" or "weak".
    variables : tuple
        The variables that it moves.
    loadings : array (p, k)
    uniquenesses : array (p,)
        The move, in the data's units.
    information : float
        As a share of that about a uniqueness with everything else known. NaN for a factor
        that is surplus in the light of the data, though not empty.
    spread_to_prior, spread_to_pinned : float
        From a posterior: its standard deviation along this direction, over the prior's and over
        that of such a pinned-down uniqueness at this n.
    """

    kind: str
    variables: Names
    loadings: Array
    uniquenesses: Array
    information: float
    spread_to_prior: float = nan
    spread_to_pinned: float = nan

    @property
    def is_exact(self) -> bool:
        """Whether Σ does not change at all."""
        return self.information == 0

    @property
    def advice(self) -> str:
        """What this direction means, and what to do about it."""
        who, size = listing(self.variables), len(self.variables)
        nearly = " almost" * (self.kind == "weak")
        verdict = "barely determined" if nearly else "not determined"
        if self.kind == "rotational":
            return (
                "Rotating the factors changes nothing; a rotation criterion picks one orientation."
            )
        if self.kind == "singular" and not self.is_exact:
            return f"A surplus factor, mostly on {who}, fits no more than noise would. Drop it."
        if self.kind == "singular":
            return "A surplus factor has no loadings, and could take over any uniqueness. Drop it."
        if not self.uniquenesses.any():
            return (
                f"The loadings of {who} can move alone: observe more pairs, or fix more loadings."
            )
        if size == 1 and nearly:
            return (
                f"The uniqueness of {who} is barely determined: it almost alone defines a factor, "
                "or is seldom observed. Add indicators or rows, or drop a factor."
            )
        if size == 1:
            return (
                f"{who} alone defines a factor: its variance is determined, but the split "
                f"between loading and uniqueness is {verdict}. Add indicators or drop a factor."
            )
        if size == 2:
            return (
                f"{who}{nearly} alone define a factor: the product of their loadings is determined,"
                f" but their uniquenesses are {verdict}. Add an indicator or drop a factor."
            )
        return (
            f"The uniquenesses of {who} are {verdict}: the loadings can make up for a joint change "
            "in them. Add indicators or drop a factor."
        )

    def __str__(self) -> str:
        return display.paragraphs([f"{self.kind.capitalize()} direction. {self.advice}"])


@dataclass(frozen=True, eq=False, repr=False)
class Identification(display.Printable):
    """The directions that the data leave undetermined.

    Attributes
    ----------
    directions : tuple of Direction
        A basis of the rotational, structural and weak ones, and one for each surplus factor.
    n_singular : int
        The dimensions that empty factors add to the null space of the Jacobian of Σ.
    spectrum : Series (p,)
        The eigenvalues of the information about ψ once Λ is profiled out, rising, by kind.
    degrees_of_freedom : int
        At least zero is necessary for identification, and not sufficient.
    anderson_rubin : bool
        Their row-deletion condition, which is sufficient, and not necessary.
    n_supported : int
        How many factors the data or the draws support; for a bare point, the rank of Λ.
    """

    names: Names
    n_factors: int
    directions: tuple[Direction, ...]
    n_singular: int
    spectrum: pd.Series
    degrees_of_freedom: int
    anderson_rubin: bool
    n_supported: int
    has_pattern: bool
    n_obs: int | None

    @property
    def n_rotational(self) -> int:
        """Dimensions of rotation: k(k − 1)/2, less any that a pattern removes."""
        return len(self.of_kind("rotational"))

    @property
    def n_structural(self) -> int:
        """Dimensions beyond those in which Σ does not change."""
        return len(self.of_kind("structural"))

    @property
    def unidentified(self) -> list[Any]:
        """The variables whose uniquenesses Σ does not determine."""
        moving = [d for d in self.of_kind("structural") if d.uniquenesses.any()]
        moving += [d for d in self.of_kind("singular") if d.is_exact]
        moved = {name for d in moving for name in d.variables}
        return [name for name in self.names if name in moved]

    @property
    def weak(self) -> list[Any]:
        """The others, about whose uniquenesses these data say almost nothing."""
        moved = {name for d in self.of_kind("weak") for name in d.variables}
        moved -= set(self.unidentified)
        return [name for name in self.names if name in moved]

    @property
    def overfactored(self) -> bool:
        """Whether the model has more factors than are supported."""
        return self.n_supported < self.n_factors

    def of_kind(self, kind: str) -> list[Direction]:
        """The directions of one kind."""
        return [direction for direction in self.directions if direction.kind == kind]

    def table(self) -> pd.DataFrame:
        """One row for each direction that is not a rotation."""
        columns = ["kind", "variables", "information", "spread_to_prior", "spread_to_pinned"]
        rows = [
            (d.kind, listing(d.variables, 6), d.information, d.spread_to_prior, d.spread_to_pinned)
            for d in self.directions
            if d.kind != "rotational"
        ]
        return pd.DataFrame(rows, columns=columns).dropna(axis=1, how="all")

    @property
    def explanation(self) -> list[str]:
        """The findings as sentences."""
        turns = count(self.n_rotational, "rotational direction")
        lines = [f"The pattern leaves {turns}." if self.has_pattern else f"{turns}, as expected."]
        if self.overfactored:
            lines.append(
                f"Overfactored: only {self.n_supported} of {count(self.n_factors, 'factor')} "
                "can be told from a surplus one. Use fewer."
            )
        kinds = "structural", "singular", "weak"
        advice = list(dict.fromkeys(d.advice for kind in kinds for d in self.of_kind(kind)))
        if not advice:
            known = "" if self.n_obs is None else ", and these data pin each one down"
            advice = [f"Every uniqueness is identified{known}."]
        deletion = "holds" if self.anderson_rubin else "fails"
        return [
            *lines,
            *advice[:5],
            f"Degrees of freedom: {self.degrees_of_freedom} (at least 0 is necessary, not "
            f"sufficient). Anderson–Rubin row deletion {deletion}"
            " (sufficient, not necessary).",
        ]

    def __str__(self) -> str:
        table = self.table()
        text = display.paragraphs(self.explanation)
        return f"{text}\n{display.table(table, most=12)}" if len(table) else text
