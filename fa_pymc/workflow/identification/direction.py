"""One direction that the data leave open, and what to do about it."""

from dataclasses import dataclass
from math import nan

from fa_pymc import display
from fa_pymc.data.arrays import Array, Names
from fa_pymc.display import listing


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Direction(display.Printable):
    """One way to move the parameters that changes the observable moments little or not at all.

    Attributes
    ----------
    kind : str
        "rotational", "structural", "singular" or "weak".
    variables : tuple
        The variables that it moves.
    loadings : array (p, k)
    uniquenesses : array (p,)
        The move, in the data's units and for factors of variance 1; in the group that moves most.
    parameters : tuple of str
        Under a text or a pattern, the parameters that it moves, as in "f =~ x1".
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
    parameters: tuple[str, ...] = ()
    cells: Array | None = None  # the move of every cell of the model's table
    defines_factor: bool = False  # whether `variables` have nearly all of some factor's loadings
    lacks_pairs: bool = False  # whether some variable is never observed with one of them
    spread_to_prior: float = nan
    spread_to_pinned: float = nan

    @property
    def is_exact(self) -> bool:
        """Whether Σ does not change at all."""
        return self.information == 0

    @property
    def advice(self) -> str:
        """What this direction means, and what to do about it."""
        who = listing(self.variables)
        if self.kind == "rotational":
            return (
                "Rotating the factors changes nothing; a rotation criterion picks one orientation."
            )
        if self.kind == "singular" and not self.is_exact:
            return f"A surplus factor, mostly on {who}, fits no more than noise would. Drop it."
        if self.kind == "singular":
            return "A surplus factor has no loadings, and could take over any uniqueness. Drop it."
        if self.parameters:
            return self._advice_on_parameters()
        if not self.uniquenesses.any():
            return (
                f"The loadings of {who} can move alone: observe more pairs, or fix more loadings."
            )
        return self._advice_on_uniquenesses(who)

    def _advice_on_parameters(self) -> str:
        which = listing(self.parameters, most=8)
        if self.kind == "weak":
            return f"These data barely determine {which}. Add indicators or rows, or fix one."
        if len(self.parameters) == 1:
            return f"{which} has no effect on anything observed. Fix it."
        return f"{which} can change together without any effect. Fix one, or add indicators."

    def _advice_on_uniquenesses(self, who: str) -> str:
        is_weak, size = self.kind == "weak", len(self.variables)
        verdict = "barely determined" if is_weak else "not determined"
        subject = f"uniqueness of {who} is" if size == 1 else f"uniquenesses of {who} are"
        alone = f"{who} almost alone" if is_weak else f"{who} alone"
        if self.lacks_pairs:
            return (
                f"The {subject} {verdict} by the pairs of variables that are observed together. "
                "Link the forms by more shared variables, or add indicators or observations."
            )
        if self.defines_factor and size == 1:
            return (
                f"{alone} defines a factor: its variance is determined, but the split between "
                f"loading and uniqueness is {verdict}. Add indicators or drop a factor."
            )
        if self.defines_factor and size == 2:
            return (
                f"{alone} define a factor: the product of their loadings is determined, but their "
                f"uniquenesses are {verdict}. Add an indicator or drop a factor."
            )
        remedy = "Add indicators or observations" if is_weak else "Add indicators or drop a factor"
        return f"The {subject} {verdict}: the loadings can make up for a change. {remedy}."

    def presentation(self) -> list[display.Part]:
        return [f"{self.kind.capitalize()} direction. {self.advice}"]
