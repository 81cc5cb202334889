"""The result of `fit`. Whatever costs time is computed when it is first asked for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments
from fa_pymc.families.normal.solvers.search import Search
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.inference.delta_method import Neighbours
from fa_pymc.inference.modification import score_tests
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.optimize.solution import STATIONARY
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.table import Cells, ParameterTable
from fa_pymc.workflow.fitting import (
    indices,
    parameter_table,
    printing,
    scores,
    standard_errors,
    tables,
)
from fa_pymc.workflow.fitting.rivals import Rivals, find_rivals, with_unmet_rivals
from fa_pymc.workflow.labels import Labels
from fa_pymc.workflow.parameters import Parameters


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(display.Printable, ABC):
    """A fitted model, in the data's units and for factors of variance 1: Σ = ΛΦΛᵀ + Θ.

    Θ is Ψ, with any residual covariances. In groups, each table has one block of rows per group.

    Attributes
    ----------
    model : FactorModel
    rotation : Rotation or None
    engine : str
    log_likelihood : float
        With its constant and without any prior. `standardized` leaves it unchanged.
    stationarity : float
        The largest scaled score; see `classify`.
    n_starts : int
    """

    model: FactorModel
    data: GroupedMoments
    problem: Any  # each kind of fit has its own
    engine: str
    log_likelihood: float
    stationarity: float
    n_starts: int
    found: Array  # one row per optimum: its log density, and the starts that led there
    search: Search | None = None  # those optima themselves, which are not saved
    rotation: Rotation | None = None
    is_standardized: bool = False
    view_of: "Fit | None" = None  # for one group's view: the fit of all the groups
    group: int = 0  # and the number of that group

    @property
    def loadings(self) -> pd.DataFrame:
        """Λ (p, k); with correlated factors, the pattern coefficients."""
        return self._on_its_scale(self.labels.loadings(self.shown.loadings), "Loadings")

    @property
    def uniquenesses(self) -> pd.Series:
        """ψ (p,)."""
        values = self.labels.by_variable(self.shown.uniquenesses, "uniqueness")
        return self._on_its_scale(values, "Uniquenesses")

    @property
    def communalities(self) -> pd.Series:
        """diag ΛΦΛᵀ (p,): the variance that the factors account for."""
        values = self.labels.by_variable(self.shown.communalities(), "communality")
        return self._on_its_scale(values, "Communalities")

    @property
    def mean(self) -> pd.Series:
        """μ (p,); zero for a covariance matrix given without means."""
        return self._on_its_scale(self.labels.by_variable(self.shown.mean(), "mean"), "Means")

    @property
    def factor_correlation(self) -> pd.DataFrame:
        """Φ (k, k)."""
        values = self.labels.between_factors(self.shown.disturbance_covariance)
        return display.captioned(values, "Factor correlations", display.decimals)

    @property
    def covariance(self) -> pd.DataFrame:
        """Σ (p, p)."""
        values = self.labels.between_variables(self.shown.covariance(self.correlated))
        return self._on_its_scale(values, "Fitted covariances")

    @property
    def nu(self) -> float:
        """ν, the degrees of freedom of Student t rows, whose Σ is a scale matrix; else infinite."""
        return np.inf

    @property
    def ordinal(self) -> list[Any]:
        """The variables treated as ordinal. Their estimates are for responses of variance 1."""
        return []

    @property
    def one_sided(self) -> list[Any]:
        """The `ordinal` variables that too few rows answer differently to estimate a loading."""
        return []

    @property
    def thresholds(self) -> pd.DataFrame:
        """Where each `ordinal` variable's response is cut into its answers: t1, t2, …"""
        return pd.DataFrame(dtype=float)

    @property
    def parameters(self) -> Parameters:
        """The same μ and Σ with Φ = I: these loadings times Φ's Cholesky factor.

        Each variable that has a residual covariance adds a column to carry it. They describe
        Gaussian rows: thresholds and ν are not among them.
        """
        if self.labels.is_grouped:
            raise ValueError("Each group has its own parameters: use fit.groups[label].parameters.")
        point = Reduction.of(self.matrices.take(self.group), self.correlated).point
        shared = self.data.pooled.standardized
        if self.is_standardized:
            point = point.unit_variance()
        else:
            point = point.rescaled(shared.scale, shared.center)
        columns = [*self.model.factors, *(f"residual {self.names[j]}" for j in self.correlated)]
        loadings = pd.DataFrame(point.loadings, list(self.names), columns)
        return Parameters(
            loadings, point.uniquenesses, point.mean if self.moments.has_mean else None
        )

    @cached_property
    def groups(self) -> dict[Any, Self]:
        """Each group's view, by label, with its own rows, estimates and log-likelihood.

        A view's `indices`, `df` and `optima` are still those of the whole model.
        """
        if not self.labels.is_grouped:
            return {}
        views, log_scale = {}, np.log(self.data.pooled.standardized.scale)
        for group, (label, stack) in enumerate(zip(self.data.labels, self.data.stacks)):
            own = evaluate(stack, self.points.take(group))[0]
            own -= stack.counts @ stack.observed @ log_scale
            views[label] = replace(self, view_of=self, group=group, log_likelihood=float(own))
        return views

    @property
    def converged(self) -> bool:
        """Whether the score equations hold."""
        return bool(self.stationarity < STATIONARY)

    @property
    def heywood(self) -> list[Any]:
        """The variables whose uniquenesses lie on the floor, then factors whose variances do."""
        variables = (*self.names, *self.model.factors)
        return [variables[j] for j in np.flatnonzero(self.on_floor[self.shown_groups].any(axis=0))]

    @property
    def singular(self) -> list[Names]:
        """Sets of factors, or of residuals, whose covariance matrix is at the edge of singular."""
        return []

    @property
    def is_proper(self) -> bool:
        """Whether the solution is off every boundary: nothing is in `heywood` or `singular`."""
        return not (self.heywood or self.singular)

    @property
    def optima(self) -> pd.DataFrame:
        """The distinct optima met, best first, and how many starts led to each.

        Different solutions of equal height have a row each, even if no start led there.
        """
        found = with_unmet_rivals(self)
        height = "log_likelihood" if self.priors is None else "log_posterior"
        return pd.DataFrame({height: found[:, 0], "n_starts": found[:, 1].astype(int)})

    @property
    def discrepancy(self) -> float:
        """D, the distance from the saturated bound. NaN if there is none: `notes` says why."""
        return indices.discrepancy(self.data, self.whole.log_likelihood)

    @cached_property
    def indices(self) -> "indices.Indices":
        """Tests and indices of fit."""
        return indices.fit_indices(self.whole)

    @property
    def residuals(self) -> pd.DataFrame:
        """Observed minus fitted covariances (p, p), over the observed standard deviations."""
        by_group = np.array([indices.residuals(self, g)[0] for g in self.shown_groups])
        return tables.captioned_residuals(self.labels.between_variables(by_group))

    @property
    def variance_explained(self) -> pd.DataFrame:
        """Each factor's share of the standardised variance, diag(ΦΛᵀΛ), as R's psych gives it."""
        unit = self.matrices.take(self.shown_groups).standardized(self.correlated)
        amount = np.vecdot(unit.disturbance_covariance, unit.loadings.mT @ unit.loadings)
        share = amount / len(self.names)
        values = np.stack([amount, share, share.cumsum(axis=-1)], axis=-1)
        columns = "variance", "proportion", "cumulative"
        frame = self.labels.frame(values, self.model.factors, columns)
        return display.captioned(frame, "Variance explained, standardised", display.decimals)

    @property
    def determinacy(self) -> pd.Series:
        """Each factor's correlation with its regression scores, for a row with no missing cell."""
        return scores.determinacy(self)

    @property
    def notes(self) -> list[str]:
        """What a reader must know about this fit, gravest first."""
        return printing.notes(self)

    def standardized(self) -> Self:
        """The same fit on the correlation scale of its own Σ. `table` keeps the text's scale."""
        other = replace(self, is_standardized=True)
        # What does not depend on the scale shown need not be computed again.
        known = {"matrix", "matrices", "indices", "rivals", "_neighbours"} & vars(self).keys()
        vars(other).update({name: vars(self)[name] for name in known})
        return other

    def standard_errors(self, robust: bool = True) -> "standard_errors.StandardErrors":
        """Standard errors that hold for rows that are not Gaussian, as with lavaan's MLR.

        `robust=False` gives the normal-theory ones, which are also all that a matrix or `Moments`
        allow. The result's `method` says which they are.
        """
        return standard_errors.from_information(self, robust)

    def table(self, robust: bool = True, prob: float = 0.95) -> pd.DataFrame:
        """One row per parameter, on the text's own scale, as in lavaan's `parameterEstimates`.

        The columns are `lhs`, `op`, `rhs`, `group`, `estimate`, `se`, `lower`, `upper` and
        `standardized`, which is lavaan's `std.all`. A fixed parameter has an error of 0, and an
        error that is withheld is NaN: `standard_errors` says why. Intercepts (`~1`) are listed
        with missing cells, in groups, or if the text has any.
        """
        return tables.captioned_parameters(parameter_table.estimates_table(self, robust, prob))

    def modification_indices(self, equalities: bool = False) -> pd.DataFrame:
        """What freeing each fixed parameter would gain, largest first.

        `mi` is the expected fall in chi-square, and `epc` the expected change in the parameter,
        on the text's scale. `equalities=True` adds what releasing each parameter from its equality
        would gain, which shows where invariance fails.
        """
        frame = parameter_table.modification_table(self, equalities)
        return display.captioned(frame, "Modification indices, with epc on the model's own scale")

    def factor_scores(self, rows: Any, method: str = "regression") -> pd.DataFrame:
        """Scores (n, k) for rows in the data's units, by "regression" or "bartlett".

        Columns are matched by name, the index is kept, and missing cells are integrated out. A
        Bartlett score is NaN for a factor that the row's cells do not measure. In groups, rows
        need the group's column, and scores are in the units of the first group's factors.
        """
        return scores.factor_scores(self, rows, method)

    def summary(self) -> str:
        """Standardised loadings, variance explained and fit: text, or in a notebook HTML."""
        return printing.summary(self)

    @property
    def moments(self) -> Moments:
        """The data: all the groups together, or in a group's view that group's."""
        if self.view_of is None:
            return self.data.pooled
        return self.data.groups[self.data.labels[self.group]]

    @property
    def names(self) -> Names:
        return self.moments.names

    @property
    def n_obs(self) -> int:
        return self.moments.n_obs

    @property
    def n_factors(self) -> int:
        return self.model.n_factors

    @property
    def priors(self) -> Priors | None:
        return self.problem.priors

    @cached_property
    def df(self) -> int:
        """The means, variances and covariances observed, less the parameters but for rotations."""
        return indices.count_moments(self.data) - self.n_effective_parameters

    @property
    def whole(self) -> "Fit":
        return self if self.view_of is None else self.view_of

    @property
    def shown_groups(self) -> list[int]:
        return list(range(len(self.data.groups))) if self.view_of is None else [self.group]

    @property
    def labels(self) -> Labels:
        groups = tuple(self.data.labels[group] for group in self.shown_groups)
        return Labels(self.names, self.model.factors, groups)

    @cached_property
    def shown(self) -> Matrices:
        """`matrices` for the groups, and on the scale, that this result shows."""
        matrices, shared = self.matrices.take(self.shown_groups), self.data.pooled.standardized
        if self.is_standardized:
            return matrices.standardized(self.correlated)
        return matrices.rescaled(shared.scale, shared.center, self.correlated)

    @property
    def scale(self) -> str:
        """That of `loadings` and the tables like it, in words."""
        if self.is_standardized:
            return display.STANDARDISED
        if self.ordinal:
            return f"standardised for ordinal variables, and otherwise {display.IN_UNITS}"
        return display.IN_UNITS

    @property
    def estimator(self) -> str:
        return "Maximum likelihood" if self.priors is None else "MAP"

    def describe_data(self) -> str:
        return (self.data if self.view_of is None else self.moments).describe()

    def describe_variables(self) -> str:
        return "Every variable is treated as continuous."

    def describe_objective(self) -> str:
        return printing.height(self)

    def observed_moments(self, group: int) -> tuple[Array, Array]:
        """A group's mean and covariance on the shared scale, from which `residuals` are taken."""
        moments, shared = self.data.groups[self.data.labels[group]], self.data.pooled.standardized
        covariance = moments.covariance / np.outer(shared.scale, shared.scale)
        return (moments.mean - shared.center) / shared.scale, covariance

    def score_tests(self, scaling: Scaling, cells: Cells) -> tuple[Array, Array]:
        """The statistic for freeing each cell, and its expected change in the working table."""
        return score_tests(scaling.working, scaling.theta_of(self.values), self.data.stacks, cells)

    # What each kind of fit supplies. All of it is for every group, on their shared scale.

    @property
    @abstractmethod
    def matrices(self) -> Matrices:
        """The estimates (groups, ·) as they are oriented for the user, with unit factors."""

    @property
    @abstractmethod
    def points(self) -> Point:
        """Each group's `Point` (groups, ·), in any orientation."""

    @property
    @abstractmethod
    def correlated(self) -> Array:
        """The variables that have residual covariances."""

    @property
    @abstractmethod
    def is_oblique(self) -> bool:
        """Whether the factors can correlate."""

    @property
    @abstractmethod
    def on_floor(self) -> Array:
        """True (groups, p + k) for the variances that lie on the floor."""

    @property
    @abstractmethod
    def n_effective_parameters(self) -> int:
        """With the intercepts, and without the rotations."""

    @property
    @abstractmethod
    def stated(self) -> ParameterTable:
        """The table that is reported, in the data's units."""

    @property
    @abstractmethod
    def values(self) -> Array:
        """The estimates of its cells."""

    @abstractmethod
    def sampling_error(self, robust: bool) -> SamplingError:
        """The sampling distribution of the parameters that the solver had."""

    def error_method(self, robust: bool) -> str:
        """Where that comes from, to follow "Standard errors from"."""
        return f"the {'expected' if self.problem.data.is_complete else 'observed'} information"

    @abstractmethod
    def neighbours_along(self, error: SamplingError) -> Neighbours:
        """How `values` move along its directions."""

    @cached_property
    def rivals(self) -> Rivals:
        """The other solutions that fit as well as this one, by a quick search."""
        return find_rivals(self) if self.view_of is None else self.view_of.rivals

    def neighbours(self, robust: bool) -> Neighbours:
        """`values` a small step to each side of θ̂, which give any function of them its error."""
        if robust not in self._neighbours:
            found = self.neighbours_along(self.sampling_error(robust))
            self._neighbours[robust] = replace(found, rivals=self.rivals.values)
        return self._neighbours[robust]

    @cached_property
    def _neighbours(self) -> dict[bool, Neighbours]:
        return {}

    def presentation(self) -> list[display.Part]:
        return printing.brief(self)

    def _on_its_scale[T: (pd.DataFrame, pd.Series)](self, values: T, what: str) -> T:
        return display.captioned(values, f"{what}, {self.scale}")
