"""The result of `identify`: its findings, in numbers and in words."""

import math
import numbers
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import nan
from operator import attrgetter
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, Names, as_integer
from fa_pymc.display import count, listing
from fa_pymc.identification.design import closing_sets, needed_nonzero
from fa_pymc.identification.directions import open_cells
from fa_pymc.identification.equivalents import (
    THOROUGH,
    Equivalents,
    Status,
    can_take_rank,
    flat_directions,
)
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.identification.support import MODEST_LOADING
from fa_pymc.optimize.problem import Solution
from fa_pymc.optimize.search import Search
from fa_pymc.rotation.criteria import Rotation, as_rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.scales import standardized_values
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT
from fa_pymc.workflow.fitting.fit import make_fit
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.rivals import describe_difference, differing_cells
from fa_pymc.workflow.fitting.standard_errors import delta_errors, delta_method
from fa_pymc.workflow.fitting.tables import term_columns
from fa_pymc.workflow.identification.points import (
    MANY_ROWS,
    ByGroup,
    as_parameters,
    cells_of,
    exact_data,
    problem_for,
)
from fa_pymc.workflow.identification.projection import Draws, Projection

Z_95 = NormalDist().inv_cdf(0.975)
WIDE = 0.5  # an interval for a standardised uniqueness that covers half of its possible range
MOST_PARAMETERS = 1000  # beyond this, standard errors cost far more than the rest of `identify`

LARGE_SAMPLE = 500  # in each group: "very good" for factor analysis (Comrey and Lee, 1992)

MOST_ADVICE = 5
MOST_SETS = 4
INSTRUMENT = "an instrument (a cause of the predictor with no direct effect on the outcome)"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Direction(display.Printable):
    """A change in the parameters that alters the implied moments little or not at all.

    Attributes
    ----------
    kind : str
        "rotational", "structural", "singular" or "weak".
    variables : tuple
        The variables whose parameters change.
    loadings : array (p, k)
    uniquenesses : array (p,)
        The change, in the data's units and for factors of variance 1. In several groups, it is
        that of the group whose parameters change most.
    parameters : tuple of str
        In a confirmatory model, the parameters that change, as in "f =~ x1".
    information : float
        The Fisher information, as a share of that about a uniqueness when all other parameters
        are known. It is NaN for a factor that the data rule out, but whose loadings are not zero.
    spread_to_prior, spread_to_pinned : float
        For a posterior, these describe the parameter that measures this direction in `project`.
        The first is the width of its 90% interval over the prior's. The second is its standard
        deviation over the one that it would have if all other parameters were known.
    """

    kind: str
    variables: Names
    loadings: Array = field(default_factory=partial(np.empty, 0))
    uniquenesses: Array = field(default_factory=partial(np.empty, 0))
    information: float = 0.0
    parameters: tuple[str, ...] = ()
    cells: Array | None = None  # the change in every parameter, free or fixed
    defines_factor: bool = False  # whether `variables` have nearly all of some factor's loadings
    moves_paths: bool = False  # whether it moves regressions, and no loading
    lacks_pairs: bool = False  # whether some variable is never observed with one of them
    is_large_sample: bool = False  # so that a larger N is not the remedy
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
            return "Every rotation of the factors fits equally well. A criterion selects one."
        if self.kind == "singular" and not self.is_exact:
            return (
                f"A surplus factor loads mainly on {who}. Its improvement in fit is within "
                "sampling error. Drop it."
            )
        if self.kind == "singular":
            return "A surplus factor has zero loadings, so no uniqueness is identified. Drop it."
        if self.parameters:
            return self._advice_on_parameters()
        if not self.uniquenesses.any():
            return (
                f"The loadings of {who} can change without changing the fit. Observe more pairs "
                "of variables together, or fix more loadings."
            )
        return self._advice_on_uniquenesses(who)

    def _advice_on_parameters(self) -> str:
        which = listing(self.parameters)
        remedy = INSTRUMENT if self.moves_paths else "indicators"
        if self.kind == "weak":
            options = "Add constraints" if self.is_large_sample else "Increase N, add constraints"
            return (
                f"These data hold little information about {which} (empirical "
                f"underidentification). {options}, or add {remedy}."
            )
        if len(self.parameters) == 1:
            return f"The parameter {which} does not affect the implied moments. Fix its value."
        return (
            f"The parameters {which} can change together without changing the fit. Fix one, or "
            f"add {remedy}."
        )

    def _advice_on_uniquenesses(self, who: str) -> str:
        is_weak, size = self.kind == "weak", len(self.variables)
        verdict = "only weakly identified" if is_weak else "not identified"
        subject = f"uniqueness of {who} is" if size == 1 else f"uniquenesses of {who} are"
        loads = "loads mainly on" if is_weak else "loads only on"
        if self.lacks_pairs:
            return (
                f"The {subject} {verdict} by the pairs of variables that are observed together. "
                "Link the forms by more shared variables, or add indicators or observations."
            )
        if self.defines_factor and size == 1:
            return (
                f"One factor {loads} {who}. The split of that variable's variance into "
                f"communality and uniqueness is {verdict}. Add indicators or drop a factor."
            )
        if self.defines_factor and size == 2:
            return (
                f"One factor {loads} {who}. The product of their loadings is identified, but "
                f"their uniquenesses are {verdict}. Add an indicator or drop a factor."
            )
        remedy = "Add indicators or drop a factor"
        if is_weak:
            remedy = "Add indicators" if self.is_large_sample else "Add indicators or observations"
        return f"The {subject} {verdict}, because the loadings can offset a change. {remedy}."

    def presentation(self) -> list[display.Part]:
        return [f"{self.kind.capitalize()} direction. {self.advice}"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RankAnalysis[P](display.Printable):
    """The flat directions and equivalent solutions at a point, of our models and a user's alike."""

    point: P
    equivalents: Equivalents
    directions: tuple[Direction, ...]
    is_design: bool = False  # whether the point is only a generic one
    projection: Projection | None = None  # of the draws, if the point is a posterior's

    def of_kind(self, kind: str) -> list[Direction]:
        """The directions of one kind, such as "structural" or "weak"."""
        return [direction for direction in self.directions if direction.kind == kind]

    @property
    def n_rotational(self) -> int:
        """The dimensions of rotation: k(k − 1)/2, less any that a pattern removes."""
        return len(self.of_kind("rotational"))

    @property
    def n_structural(self) -> int:
        """The number of directions, other than rotations, in which the moments do not change."""
        return len(self.of_kind("structural"))

    @property
    def open_directions(self) -> list[Direction]:
        """The directions that are not rotations."""
        return [direction for direction in self.directions if direction.kind != "rotational"]

    @property
    def points(self) -> list[P]:
        return [self.point, *self.equivalents.others]

    def project(self, group: str = "posterior") -> Draws:
        """Each draw's position along each direction that is weakly or not identified.

        The result is a DataArray (chain, draw, direction). A direction is labelled by the parameter
        that measures it, and the position is that parameter's value. In this package's own models
        the value is standardised. Rotations and signs do not count. With `group="prior"`, the draws
        are the prior's.
        """
        return self.projected.places(group)

    def prior_and_posterior(self) -> pd.DataFrame:
        """The prior's and the posterior's median and 90% interval along each of those directions.

        `overlap` is the area which the two densities share: 1 if the data have added nothing.
        """
        if reason := self.projected.why_no_prior:
            display.warn(f"The prior's columns and the overlap are NaN: {reason}.")
        return self.projected.comparison.copy()

    @property
    def projected(self) -> Projection:
        if self.projection is None:
            raise ValueError(
                "This needs draws: use identify(posterior), or identify(tree, pm_model) for a "
                "model of your own."
            )
        return self.projection

    @property
    def _verdict(self) -> str:
        """The sentences that state a model's status, and the grounds for it."""
        found = self.equivalents
        apart = "apart from signs and rotation" if self.n_rotational else "apart from signs"
        where = " at generic parameter values" if self.is_design else ""
        if found.status == Status.GLOBAL:
            proof = f"This follows from {found.proof}."
            return f"The model is globally identified{where}, {apart}. {proof}"
        if found.status == Status.UNIDENTIFIED:
            return (
                f"The model is not identified{where}: infinitely many solutions imply the same "
                "means and covariances."
            )
        if found.status == Status.AMBIGUOUS:
            where = " at some parameter values, such as those below" if self.is_design else ""
            return (
                f"The model is ambiguous{where}: {len(self.points)} separate solutions were found "
                "that imply the same means and covariances. A larger N cannot distinguish them."
            )
        search = "The model is too large to search for distant solutions."
        if found.n_starts:
            search = f"A search from {count(found.n_starts, 'start')} found no second solution."
        return (
            f"The model is locally identified{where}, {apart}. None of the rules that were "
            f"checked proves global identification. {search}"
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Identification(RankAnalysis[ModelPoint]):
    """Whether a model is identified, and which of its parameters are not.

    Attributes
    ----------
    directions : tuple of Direction
        A basis of the rotational, structural and weak directions, and one for each surplus factor.
    n_singular : int
        The dimensions that empty factors add to the null space of the Jacobian of Σ.
    spectrum : Series
        The eigenvalues of the information about ψ once all else is profiled out, rising, by kind.
    degrees_of_freedom : int
        A value of zero or more is necessary for identification, and not sufficient.
    anderson_rubin : bool
        Whether their row-deletion condition proves ψ unique. It needs every pair observed.
    n_supported : int
        How many factors the data support, whatever the priors. For `Parameters`, it is how many
        have loadings.
    n_surplus : int
        How many factors the data rule out. They are inconclusive about any that remain.
    unsupported, surplus : list
        In a confirmatory model: the factors that the data do not support, and those among them
        that the data rule out.
    """

    model: FactorModel
    n_singular: int
    spectrum: pd.Series
    degrees_of_freedom: int
    anderson_rubin: bool
    n_supported: int
    n_surplus: int
    n_obs: int | None
    efficiency: float  # the information in an observation, over an unweighted normal one's
    has_mean: bool
    is_large_sample: bool = False  # so that what is inconclusive is due to the indicators
    unsupported: list[Any] = field(default_factory=list)
    surplus: list[Any] = field(default_factory=list)
    absent: list[tuple[Any, Any]] = field(default_factory=list)  # a factor, a group without it
    merged: list[tuple[Any, Any]] = field(default_factory=list)  # a factor, one that replaces it
    fit: Fit | None = None  # of the same data, without priors
    is_refit: bool = False  # then robust standard errors are not used: the raw data may be gone
    is_prior_in_conflict: bool = False  # so that the point is that fit's, and not the result's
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
    def solutions(self) -> tuple[ByGroup, ...]:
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
        """The parameters that are not identified, as in "f =~ x1"."""
        is_open = differing_cells(self.points) if self.status == Status.AMBIGUOUS else None
        if self.status == Status.UNIDENTIFIED:
            is_open = open_cells(self.point, self._flat) | differing_cells(self.points)
        return [] if is_open is None else self._terms(np.flatnonzero(is_open))

    @cached_property
    def closing_constraints(self) -> list[tuple[str, ...]]:
        """Smallest sets of parameters whose fixing would leave no continuum; at most fifty.

        Fixing one at zero may leave another parameter unidentified, so check the new model too.
        """
        sets = closing_sets(self.point, self._flat)
        return [tuple(self._terms(cells)) for cells in sets]

    @cached_property
    def leans_on(self) -> list[str]:
        """The parameters that must not be zero, or the model is no longer identified.

        "f ~~ g or f ~~ h" means that at least one of the two must differ from zero.
        """
        if self.status == Status.UNIDENTIFIED:
            return []
        return [" or ".join(self._terms(cells)) for cells in needed_nonzero(self.point)]

    def expected_errors(self, n_obs: int | None = None) -> pd.DataFrame:
        """The standard errors to expect from normal data, if these values are the true ones.

        The columns are `lhs`, `op`, `rhs`, `group`, `value`, `se`, `standardized` and
        `standardized_se`. Both standard errors are NaN for a parameter that is not identified.
        """
        n_obs = self.n_obs if n_obs is None else n_obs
        if n_obs is None:
            raise ValueError("Expected standard errors need a sample size: pass n_obs.")
        fit = _fit_to_exact_moments(self)
        table, values = fit.stated, fit.values
        root = np.sqrt(as_integer(n_obs, "n_obs", 2) * self.efficiency / fit.n_obs)
        errors, standardized = np.array(delta_errors(fit, robust=False)) / root
        frame = term_columns(table, table.cells).assign(
            value=values,
            se=errors,
            standardized=standardized_values(table, values),
            standardized_se=standardized,
        )
        return frame[_is_of_interest(fit, standardized)].reset_index(drop=True)

    def rows_needed(self, se: float, parameters: Any = None) -> float:
        """The N at which every standardised estimate has a standard error of at most `se`.

        It is infinite if a parameter is not identified. `parameters` restricts this to some terms,
        such as `["f ~~ g"]`, or to labels and defined parameters, such as an indirect effect.
        """
        if not isinstance(se, numbers.Real) or not 0 < se < math.inf:
            raise ValueError(f"se must be a positive standard error, such as 0.05; got {se!r}.")
        fit = _fit_to_exact_moments(self)
        table, (_, errors) = fit.stated, delta_errors(fit, robust=False)
        if parameters is None:
            chosen = errors[_is_of_interest(fit, errors)]
        else:
            terms = [parameters] if isinstance(parameters, str) else list(parameters)
            if not terms:
                raise ValueError("parameters is empty. Name some, as in 'f =~ x2', or omit it.")
            labels = np.array(table.cell_labels)
            named = {label: errors[labels == label] for label in table.labels.values() if label}
            of_defined = delta_method(fit, robust=False).errors(
                lambda values: fit.model.defined(table, standardized_values(table, values))
            )
            named |= dict(zip(fit.model.definitions, of_defined[:, None]))
            chosen = np.concatenate(
                [named[one] if one in named else errors[cells_of(one, table)] for one in terms]
            )
        if np.isnan(chosen).any():
            return math.inf
        return math.ceil(fit.n_obs * (chosen.max() / se) ** 2 / self.efficiency)  # se falls as 1/√n

    @property
    def names(self) -> Names:
        return self.point.table.names

    @property
    def factors(self) -> Names:
        return self.point.table.factors[: self.point.table.n_latent]

    @property
    def n_factors(self) -> int:
        return len(self.factors)

    @property
    def has_pattern(self) -> bool:
        """Whether the model is confirmatory: given by model syntax or by a zero pattern."""
        return not self.point.is_exploratory

    @property
    def has_normal_rows(self) -> bool:
        """Whether the model is that of normal data, for which standard errors can be predicted."""
        stated = replace(self.model, ordinal=self.model.ordinal or "auto")
        return (stated.family, stated.ordinal) == ("normal", "auto")

    @property
    def unidentified(self) -> list[Any]:
        """The variables whose uniquenesses Σ does not determine, even among nearby values."""
        moving = [d for d in self.of_kind("structural") if d.uniquenesses.any()]
        moving += [d for d in self.of_kind("singular") if d.is_exact]
        moved = {name for d in moving for name in d.variables}
        return [name for name in self.names if name in moved]

    @property
    def weak(self) -> list[Any]:
        """The other variables, whose parameters are only weakly identified in these data."""
        moved = {name for d in self.of_kind("weak") for name in d.variables}
        moved -= set(self.unidentified)
        return [name for name in self.names if name in moved]

    @cached_property
    def imprecise(self) -> list[Any] | None:
        """The variables whose uniquenesses have a 95% interval that reaches zero, or spans half
        of their variance. None if there are no standard errors to judge by."""
        if self.n_obs is None or self.point.scaling.stated.n_parameters > MOST_PARAMETERS:
            return None
        if self.fit is not None:
            fit, scale = self.fit, 1.0
        elif self.has_normal_rows:
            fit, scale = _fit_to_exact_moments(self), np.sqrt(MANY_ROWS / self.n_obs)
        else:
            return None
        reported = fit.standard_errors(robust=not self.is_refit)
        margins = Z_95 * scale * reported.errors.uniquenesses
        widths = 2 * Z_95 * scale * reported.errors.standardized_uniquenesses
        is_precise = (margins <= reported.estimates.uniquenesses) & (widths < WIDE)  # NaN is not
        doubted = np.setdiff1d(
            np.flatnonzero(~is_precise.all(axis=0)), fit.stated.structural_columns
        )
        return [fit.names[j] for j in doubted]

    @property
    def overfactored(self) -> bool:
        """Whether a factor is surplus."""
        return self.n_surplus > 0

    @property
    def too_few_rows(self) -> bool:
        """Whether some factor is neither supported nor ruled out."""
        return self.n_supported + self.n_surplus < self.n_factors

    def table(self) -> pd.DataFrame:
        """One row for each direction that is not a rotation."""
        sizes = ["information", "spread_to_prior", "spread_to_pinned"]
        rows = [
            (d.kind, listing(d.variables or d.parameters, 6), *attrgetter(*sizes)(d))
            for d in self.open_directions
        ]
        return pd.DataFrame(rows, columns=["kind", "variables", *sizes]).dropna(axis=1, how="all")

    @property
    def explanation(self) -> list[str]:
        """The findings as sentences."""
        lines = [self._verdict]
        if self.status == Status.GLOBAL and self.unsupported:
            lines = [f"The model is identified by {self.proof}, but only if every factor exists."]
        elif self.status == Status.AMBIGUOUS:
            lines[0] += f" {describe_difference(*self.points[:2])}"
        if self.tied_optima:
            others = count(len(self.tied_optima), "other solution")
            lines.append(
                f"In this sample, though, {others} with different moments fit equally well. "
                + describe_difference(self.point, self.tied_optima[0])
            )
        if self.n_rotational and self.has_pattern:
            lines.append(
                "The zero loadings do not determine the rotation. Fix at least "
                f"{count(self.n_rotational, 'more loading')}."
            )
        elif self.n_rotational:
            lines.append("As in any exploratory model, every rotation fits equally well.")
        lines += _support(self)
        if self.absent:
            where = listing(f"{factor} in group {group}" for factor, group in self.absent)
            lines.append(
                f"The data do not support {where}: there, the correlations among the indicators "
                "are within sampling error of zero."
            )
        if self.is_prior_in_conflict:
            lines.append(
                "The priors conflict with the data, so these findings are for the fit without "
                "priors. Widen the priors."
            )
        lines += _design(self) if self.is_design and self.has_pattern else _advice(self)
        lines += [] if self.fit is None else self.fit.data.describe_unasked()
        df = self.degrees_of_freedom
        necessary = "A value of 0 or more is necessary for identification, but not sufficient."
        return [*lines, f"The model has df = {df}. {necessary}"]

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
            caption = "Directions that are weakly or not identified; information runs from 0 to 1"
            frame = table.set_index("kind").filter(["variables", "information"])
            parts.append(display.Table.unitless(caption, frame, most=12))
        return parts + ([] if self.projection is None else self.projection.presentation())


def change_of_cells(point: ModelPoint, direction: Direction) -> Array:
    """The change in every parameter of the point's table, free or fixed."""
    change = direction.cells
    if change is None:  # an exploratory model's cells are Λ, ψ, μ and the factors' variances
        change = np.append(direction.loadings, direction.uniquenesses)
        change = np.pad(change, (0, sum(direction.loadings.shape)))
    if len(change) != len(point.table.index):
        raise ValueError("direction belongs to another model: take it from identify on this one.")
    return change


def _fit_to_exact_moments(found: Identification) -> Fit:
    """The fit that a sample with exactly the point's moments would give.

    An exploratory one is rotated toward the point's own loadings.
    """
    if found.is_design:
        raise ValueError(
            "Standard errors depend on the parameter values, and a design has none. Use "
            "identify(parameters, model=model, n_obs=n)."
        )
    if not found.has_normal_rows:
        raise ValueError(
            "Expected standard errors are for normal data, and are too small for other data. "
            "Simulate such data and fit them, or use standard_errors on the fit of a pilot study."
        )
    point = found.point
    data = exact_data(point, MANY_ROWS)
    problem, rotation = problem_for(data, found.model), None
    if not problem.can_rotate:
        solution: Solution = problem.assess(problem.scaling.theta_of(point.values))
    else:
        unit = point.table.points(point.theta).take(0)
        solution = Solution.at(unit._replace(mean=0 * unit.mean), objective=0.0, stationarity=0.0)
        rotation = as_rotation(Rotation("target", oblique=False, target=unit.loadings))
    return make_fit(data, found.model, problem, Search((solution,), (1,), 1), rotation)


def _is_of_interest(fit: Fit, standardized_errors: Array) -> Array:
    """The cells that vary on either scale; but intercepts only if the model restricts them."""
    table = fit.stated
    varies = (table.is_free | (standardized_errors != 0)) & ~table.is_implicit & ~table.is_given
    return varies if table.restricts_means else varies & (table.cells.op != INTERCEPT)


def _support(found: Identification) -> list[str]:
    shown = f"{found.n_supported} of {count(found.n_factors, 'factor')}"
    cause = "The indicators are too weak" if found.is_large_sample else "N is too small"
    if found.overfactored and not found.unsupported:
        return [f"The model is overfactored: the data support only {shown}. Use fewer factors."]
    if not found.unsupported:
        doubt = f"{cause} to confirm or rule out the rest. That is no reason to drop a factor."
        return [f"The data support {shown}. {doubt}"] if found.too_few_rows else []
    lines = [
        f"The data do not support {listing(found.unsupported)}: the improvement in fit is within "
        f"sampling error. They support {shown}."
    ]
    lines += [
        f"The indicators of {factor} fit about as well on {other}, so the two may be one factor."
        for factor, other in found.merged
    ]
    if empty := [factor for factor in found.surplus if factor not in dict(found.merged)]:
        lines.append(
            f"The model is overfactored: standardised loadings of {MODEST_LOADING} on "
            f"{listing(empty)} would have been detected. Use fewer factors, or better indicators."
        )
    if undecided := [factor for factor in found.unsupported if factor not in found.surplus]:
        lines.append(f"{cause} to rule out {listing(undecided)}, however.")
    return lines


def _advice(found: Identification) -> list[str]:
    if found.point.table.is_cross_loading.any():
        return [
            "These findings are for the likelihood alone. The solution is determined by the prior "
            "on the cross-loadings."
        ]
    directions = [*found.of_kind("structural"), *found.of_kind("singular"), *_pooled_weak(found)]
    advice = list(dict.fromkeys(direction.advice for direction in directions))
    if advice or found.status != Status.GLOBAL:
        return advice[:MOST_ADVICE]
    if found.unsupported or found.absent:  # the proof needs loadings that are not zero
        return ["Do not interpret the estimates for a factor that the data do not support."]
    identified = "Every residual variance is identified."
    if found.too_few_rows or found.tied_optima or found.imprecise is None:
        return [identified]
    if found.imprecise:
        return [
            f"{identified} The estimate is imprecise for {listing(found.imprecise)}: its 95% "
            "interval reaches zero, or spans at least half of the variable's variance."
        ]
    return [
        f"{identified} Each has a 95% interval that excludes zero and spans less than half of the "
        "variable's variance."
    ]


def _pooled_weak(found: Identification) -> list[Direction]:
    """The weak directions, with those that call for the same advice joined for one sentence.

    A very small group has many, which differ only in the parameters that they name.
    """
    alike: dict[Any, list[Direction]] = {}
    for one in found.of_kind("weak"):
        case = one.moves_paths, one.lacks_pairs, bool(one.parameters or one.uniquenesses.any())
        alike.setdefault(one if one.defines_factor else case, []).append(one)
    return [
        replace(
            same[0],
            variables=tuple(dict.fromkeys(name for one in same for name in one.variables)),
            parameters=tuple(dict.fromkeys(term for one in same for term in one.parameters)),
        )
        for same in alike.values()
    ]


def _design(found: Identification) -> list[str]:
    """The constraints that would identify a design, or the conditions under which it is."""
    lines = []
    if found.status == Status.UNIDENTIFIED:
        lines.append(f"Not identified: {listing(found.open_parameters, most=24)}.")
    if sets := found.closing_constraints:
        choices = "; or ".join(listing(terms) for terms in sets[:MOST_SETS])
        more = "; or one of several other sets" if len(sets) > MOST_SETS else ""
        needed = count(len(sets[0]), "more constraint")
        of_paths = [direction.moves_paths for direction in found.of_kind("structural")]
        remedy = "instruments" if of_paths and all(of_paths) else "indicators"
        lines.append(f"The model needs {needed}, or more {remedy}. Fix {choices}{more}.")
        if any(of_paths):
            lines.append(f"A regression can be identified by {INSTRUMENT}.")
    covariances = [term for term in found.leans_on if f" {COVARIANCE} " in term]
    if covariances:
        lines.append(
            "The model is identified only if these covariances are not zero: "
            f"{'; '.join(covariances)}. If they are near zero, the estimates will be unstable."
        )
    if loadings := [term for term in found.leans_on if term not in covariances]:
        lines.append(
            f"Identification requires these loadings to differ from zero: {listing(loadings)}."
        )
    return lines
