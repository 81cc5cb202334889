"""The result of `identify`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, Names
from fa_pymc.identification import design
from fa_pymc.identification.equivalents import THOROUGH, Equivalents, Status, can_take_rank
from fa_pymc.identification.matching import flat_directions
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.identification.table_directions import open_cells
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.rivals import differing_cells
from fa_pymc.workflow.identification import explanation, planning
from fa_pymc.workflow.identification.direction import Direction
from fa_pymc.workflow.identification.points import Solution, as_parameters

HEADINGS = {
    "spread_to_prior": "spread / the prior's",
    "spread_to_pinned": "spread / a firm estimate's",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Identification(display.Printable):
    """Whether the observable moments determine a model's parameters, and what they leave open.

    Attributes
    ----------
    directions : tuple of Direction
        A basis of the rotational, structural and weak ones, and one for each surplus factor.
    n_singular : int
        The dimensions that empty factors add to the null space of the Jacobian of Σ.
    spectrum : Series
        The eigenvalues of the information about ψ once all else is profiled out, rising, by kind.
    degrees_of_freedom : int
        At least zero is necessary for identification, and not sufficient.
    anderson_rubin : bool
        Whether their row-deletion condition proves ψ unique. It needs every pair observed.
    n_supported : int
        How many factors the data show, whatever the priors. For `Parameters`, how many have
        loadings.
    n_surplus : int
        How many they rule out. Of any factors between, there are too few rows to tell.
    unsupported, surplus : list
        Under a text or a pattern: the factors that are not shown, and those of them ruled out.
    """

    model: FactorModel
    point: ModelPoint
    equivalents: Equivalents
    directions: tuple[Direction, ...]
    n_singular: int
    spectrum: pd.Series
    degrees_of_freedom: int
    anderson_rubin: bool
    n_supported: int
    n_surplus: int
    n_obs: int | None
    efficiency: float  # the information in an observation, over an unweighted normal one's
    has_mean: bool
    has_normal_rows: bool
    unsupported: list[Any] = field(default_factory=list)
    surplus: list[Any] = field(default_factory=list)
    absent: list[tuple[Any, Any]] = field(default_factory=list)  # a factor, a group without it
    fit: Fit | None = None  # of the same data, without priors
    is_prior_in_conflict: bool = False  # so that the point is that fit's, and not the result's
    is_design: bool = False  # whether the point is only a generic one
    tied_optima: tuple[ModelPoint, ...] = ()  # as high as a fit, though with other moments

    @property
    def status(self) -> Status:
        """One of "global" (proved), "local" (no second solution found), "ambiguous" (several
        isolated ones) and "unidentified" (a continuum). Signs and rotations do not count."""
        return self.equivalents.status

    @property
    def proof(self) -> str | None:
        """What proves the status "global"."""
        return self.equivalents.proof

    @cached_property
    def solutions(self) -> tuple[Solution, ...]:
        """`Parameters` with the same observable moments, the given ones first.

        Of a continuum, these are a sample. In groups, each is a dict from label to `Parameters`.
        """
        return tuple(as_parameters(at, at.values, self.has_mean) for at in self.points)

    def differences(self) -> pd.DataFrame:
        """The parameters on which `solutions` disagree, with one column for each solution.

        In an exploratory model, loadings are listed only if the uniquenesses agree.
        """
        cells = np.flatnonzero(differing_cells(self.points))
        is_variance = self.point.table.cells.is_variance[cells]
        if self.point.is_exploratory and is_variance.any():  # these hold in any rotation
            cells = cells[is_variance]
        else:
            cells = np.concatenate([cells[is_variance], cells[~is_variance]])
        values = np.array([point.values[cells] for point in self.points]).T
        columns = [f"solution {i + 1}" for i in range(len(self.points))]
        return pd.DataFrame(values, self._terms(cells), columns)

    @cached_property
    def open_parameters(self) -> list[str]:
        """The parameters that the moments do not determine, as in "f =~ x1"."""
        is_open = differing_cells(self.points) if self.status == Status.AMBIGUOUS else None
        if self.status == Status.UNIDENTIFIED:
            is_open = open_cells(self.point, self._flat) | differing_cells(self.points)
        return [] if is_open is None else self._terms(np.flatnonzero(is_open))

    @cached_property
    def closing_constraints(self) -> list[tuple[str, ...]]:
        """Smallest sets of parameters whose fixing would leave no continuum; at most fifty.

        A value of zero may open another direction, so identify the new model again.
        """
        sets = design.closing_sets(self.point, self._flat)
        return [tuple(self._terms(cells)) for cells in sets]

    @cached_property
    def leans_on(self) -> list[str]:
        """The parameters that must not be zero, or the model is no longer identified.

        "f ~~ g or f ~~ h" means that one of them must not be.
        """
        if self.status == Status.UNIDENTIFIED:
            return []
        return [" or ".join(self._terms(cells)) for cells in design.leaned_on(self.point)]

    def expected_errors(self, n_obs: int | None = None) -> pd.DataFrame:
        """The standard errors to expect from normal rows, if these values are the true ones.

        The columns are `lhs`, `op`, `rhs`, `group`, `value`, `se`, `standardized` and
        `standardized_se`. An error is NaN for an open parameter.
        """
        return planning.expected_errors(self, self.n_obs if n_obs is None else n_obs)

    def rows_needed(self, se: float, parameters: Any = None) -> float:
        """The rows at which every standardised error is at most `se`; infinite if one is open.

        `parameters` restricts this to some terms, such as `["f ~~ g"]`.
        """
        return planning.rows_needed(self, se, parameters)

    @property
    def names(self) -> Names:
        return self.point.table.names

    @property
    def factors(self) -> Names:
        return self.point.table.factors

    @property
    def n_factors(self) -> int:
        return len(self.factors)

    @property
    def has_pattern(self) -> bool:
        """Whether the model is a text or a zero pattern."""
        return not self.point.is_exploratory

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
        """The variables whose uniquenesses Σ does not determine, even among nearby values."""
        moving = [d for d in self.of_kind("structural") if d.uniquenesses.any()]
        moving += [d for d in self.of_kind("singular") if d.is_exact]
        moved = {name for d in moving for name in d.variables}
        return [name for name in self.names if name in moved]

    @property
    def weak(self) -> list[Any]:
        """The others, about whose parameters these data say almost nothing."""
        moved = {name for d in self.of_kind("weak") for name in d.variables}
        moved -= set(self.unidentified)
        return [name for name in self.names if name in moved]

    @cached_property
    def imprecise(self) -> list[Any] | None:
        """The variables whose uniquenesses have a 95% interval that reaches zero, or spans half
        of their variance. None if there are no standard errors to judge by."""
        return planning.imprecise(self)

    @property
    def overfactored(self) -> bool:
        """Whether a factor is surplus."""
        return self.n_surplus > 0

    @property
    def too_few_rows(self) -> bool:
        """Whether some factor is neither shown nor ruled out."""
        return self.n_supported + self.n_surplus < self.n_factors

    def of_kind(self, kind: str) -> list[Direction]:
        """The directions of one kind."""
        return [direction for direction in self.directions if direction.kind == kind]

    def table(self) -> pd.DataFrame:
        """One row for each direction that is not a rotation."""
        columns = ["kind", "variables", "information", "spread_to_prior", "spread_to_pinned"]
        rows = [
            (d.kind, _moved(d), d.information, d.spread_to_prior, d.spread_to_pinned)
            for d in self.directions
            if d.kind != "rotational"
        ]
        return pd.DataFrame(rows, columns=columns).dropna(axis=1, how="all")

    @property
    def explanation(self) -> list[str]:
        """The findings as sentences."""
        return explanation.sentences(self)

    @property
    def points(self) -> list[ModelPoint]:
        return [self.point, *self.equivalents.others]

    @cached_property
    def _flat(self) -> Array:
        if self.status != Status.UNIDENTIFIED or not can_take_rank(self.point, THOROUGH):
            return np.empty((len(self.point.theta), 0))
        return flat_directions(self.point)

    def _terms(self, cells: Any) -> list[str]:
        return [self.point.scaling.stated.describe(cell) for cell in cells]

    def presentation(self) -> list[display.Part]:
        parts: list[display.Part] = [*self.explanation]
        if self.status == Status.AMBIGUOUS:
            scale = "at those values" if self.is_design else display.IN_UNITS
            caption = f"Where the solutions differ, {scale}"
            parts.append(display.Table(caption, self.differences().iloc[:, :6], most=16))
        if not self.is_design and len(table := self.table()):
            caption = "What is left open. Information runs from 0, for none, to 1"
            frame = table.set_index("kind").rename(columns=HEADINGS)
            parts.append(display.Table.unitless(caption, frame, most=12))
        return parts


def _moved(direction: Direction) -> str:
    return display.listing(direction.variables or direction.parameters, 6)
