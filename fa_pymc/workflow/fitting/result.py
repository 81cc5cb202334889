"""The result of `fit`. Whatever costs time is computed when it is first asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments
from fa_pymc.exploratory.search import Search
from fa_pymc.families.family import Family
from fa_pymc.inference.delta_method import Neighbours
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import Indices
from fa_pymc.optimize.problem import Problem
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.syntax import DEGREES_OF_FREEDOM
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting import (
    indices,
    parameter_table,
    printing,
    scores,
    standard_errors,
    tables,
)
from fa_pymc.workflow.fitting.orientation import Orientation, orient
from fa_pymc.workflow.fitting.rivals import Rivals, find_rivals, with_unmet_rivals
from fa_pymc.workflow.labels import Labels
from fa_pymc.workflow.parameters import Parameters


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(display.Printable):
    """A fitted model, in the data's units and for factors of variance 1: Σ = ΛΦΛᵀ + Θ.

    Θ is Ψ, with any residual covariances. In groups, each table has one block of rows per group.

    Attributes
    ----------
    engine : str
    n_starts : int
    """

    family: Family
    estimate: Estimate
    orientation: Orientation
    engine: str
    n_starts: int
    found: Array  # one row per optimum: its log density, and the starts that led there
    search: Search | None = None  # those optima themselves, which are not saved
    is_standardized: bool = False
    is_view: bool = False  # whether this is one group's view of the fit to all groups
    group: int = 0  # and the number of that group
    # What has been computed so far. Views and standardised copies share it.
    computed: dict[Any, Any] = field(default_factory=dict)

    @property
    def model(self) -> FactorModel:
        return self.estimate.model

    @property
    def rotation(self) -> Rotation | None:
        return self.orientation.rotation

    @property
    def log_likelihood(self) -> float:
        """ℓ with its constant and without any prior. NaN for least squares, which has none."""
        return self.objective_value if self.family.has_likelihood else np.nan

    @property
    def stationarity(self) -> float:
        """The largest scaled score; see `classify`."""
        return self.estimate.stationarity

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
        is_nu = self.stated.cells.op == DEGREES_OF_FREEDOM
        return float(self.values[is_nu][0]) if is_nu.any() else np.inf

    @property
    def ordinal(self) -> list[Any]:
        """The variables treated as ordinal. Their estimates are for responses of variance 1."""
        return list(self.family.categories)

    @property
    def categories(self) -> dict[Any, list[Any]]:
        """Each ordinal variable's answers, lowest first: t1 lies between the first two."""
        return self.family.categories

    @property
    def correlations(self) -> pd.DataFrame:
        """The correlations (p, p) that were fitted: polychoric or polyserial for ordinal items."""
        by_group = []
        for group in self.shown_groups:
            covariance = self.family.observed_moments(self.estimate, group)[1]
            spreads = np.sqrt(covariance.diagonal())
            by_group.append(covariance / np.outer(spreads, spreads))
        return self.labels.between_variables(np.array(by_group))

    @property
    def one_sided(self) -> list[Any]:
        """The `ordinal` variables that too few rows answer differently to estimate a loading."""
        return self.family.unestimable(self.estimate)

    @property
    def thresholds(self) -> pd.DataFrame:
        """Where each `ordinal` variable's response is cut into its answers: t1, t2, …"""
        return parameter_table.thresholds(self)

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
        labels = enumerate(self.data.labels)
        return {label: replace(self, is_view=True, group=group) for group, label in labels}

    @property
    def converged(self) -> bool:
        """Whether the score equations hold."""
        return self.estimate.converged

    @property
    def heywood(self) -> list[Any]:
        """The variables whose uniquenesses lie on the floor, then factors whose variances do."""
        variables = (*self.names, *self.model.factors)
        return [variables[j] for j in np.flatnonzero(self.on_floor[self.shown_groups].any(axis=0))]

    @property
    def singular(self) -> list[Names]:
        """Sets of factors, or of residuals, whose covariance matrix is at the edge of singular."""
        variables = (*self.names, *self.model.factors)
        sets = [
            tuple(variables[j] for j in edge.variables)
            for edge in self.problem.boundary.edges(self.theta)
            if len(edge.variables) > 1 and edge.block.group in self.shown_groups
        ]
        return list(dict.fromkeys(sets))

    @property
    def is_proper(self) -> bool:
        """Whether the solution is off every boundary: nothing is in `heywood` or `singular`."""
        return not (self.heywood or self.singular)

    @property
    def optima(self) -> pd.DataFrame:
        """The distinct optima met, best first, and how many starts led to each.

        Different solutions of equal height have a row each, even if no start led there.
        """
        heights, counts = with_unmet_rivals(self).T
        name = "log_likelihood" if self.priors is None else "log_posterior"
        if not self.family.has_likelihood:
            name, heights = "discrepancy", -2 * heights / self.estimate.n_obs
        return pd.DataFrame({name: heights, "n_starts": counts.astype(int)})

    @property
    def discrepancy(self) -> float:
        """D, the distance from the saturated bound. NaN if there is none: `notes` says why."""
        return indices.discrepancy(self.family, self.estimate)

    @property
    def indices(self) -> Indices:
        """Tests and indices of fit."""
        return self._once("indices", lambda: indices.fit_indices(self.family, self.estimate))

    @property
    def residuals(self) -> pd.DataFrame:
        """Observed minus fitted covariances (p, p), over the observed standard deviations."""
        by_group = np.array(
            [indices.residuals(self.family, self.estimate, g)[0] for g in self.shown_groups]
        )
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
        return replace(self, is_standardized=True)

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
        if not self.is_view:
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

    @property
    def df(self) -> int:
        """The means, variances and covariances observed, less the parameters but for rotations."""
        return self.family.df(self.estimate)

    @property
    def whole(self) -> "Fit":
        return replace(self, is_view=False, group=0) if self.is_view else self

    @property
    def shown_groups(self) -> list[int]:
        return [self.group] if self.is_view else list(range(len(self.data.groups)))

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
    def objective_value(self) -> float:
        """The objective in the data's units; in a group's view, that group's part."""
        if self.is_view:
            return float(self.family.values_by_group(self.estimate)[self.group])
        return self.estimate.value

    def describe_data(self) -> str:
        return self.moments.describe() if self.is_view else self.family.describe_data(self.estimate)

    def describe_variables(self) -> str:
        return self.family.describe_variables()

    def describe_objective(self) -> str:
        return self.family.describe_objective(self.estimate, self.objective_value, self.discrepancy)

    # The rest is for every group, on their shared scale.

    @property
    def data(self) -> GroupedMoments:
        return self.estimate.data

    @property
    def problem(self) -> Problem:
        return self.estimate.problem

    @property
    def theta(self) -> Array:
        return self.estimate.theta

    @property
    def points(self) -> Point:
        return self.estimate.points

    @property
    def on_floor(self) -> Array:
        return self.estimate.on_floor

    @property
    def n_effective_parameters(self) -> int:
        return self.estimate.n_effective_parameters

    @property
    def has_mean_structure(self) -> bool:
        return self.family.has_mean_structure(self.estimate)

    @property
    def correlated(self) -> Array:
        """The variables that have residual covariances."""
        return self.problem.table.correlated

    @property
    def stated(self) -> ParameterTable:
        return self.orientation.stated

    @property
    def values(self) -> Array:
        return self.orientation.values

    @property
    def matrices(self) -> Matrices:
        return self.orientation.matrices

    @property
    def is_oblique(self) -> bool:
        return self.orientation.is_oblique

    @property
    def rivals(self) -> Rivals:
        """The other solutions that fit as well as this one, by a quick search."""
        return self._once("rivals", lambda: find_rivals(self.whole))

    def neighbours(self, robust: bool) -> Neighbours:
        """`values` a small step to each side of θ̂, which give any function of them its error."""

        def compute() -> Neighbours:
            found = self.orientation.neighbours(self.family.sampling_error(self.estimate, robust))
            return replace(found, rivals=self.rivals.values)

        return self._once(("neighbours", robust), compute)

    def rotated(self, rotation: Rotation | None) -> Self:
        """The same fit of an exploratory model, under another rotation."""
        return replace(self, orientation=orient(self.problem, self.theta, rotation), computed={})

    def without_rows(self) -> Self:
        """The same fit, having computed all that it will need of the rows, and let them go."""
        estimate = self.family.without_rows(self.estimate)
        orientation = replace(self.orientation, problem=estimate.problem)
        return replace(self, estimate=estimate, orientation=orientation)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle, like a saved file, holds no more rows than the moments do."""
        return vars(self.without_rows())

    def _once[T](self, key: Any, compute: Callable[[], T]) -> T:
        if key not in self.computed:
            self.computed[key] = compute()
        return self.computed[key]

    def presentation(self) -> list[display.Part]:
        return printing.brief(self)

    def _on_its_scale[T: (pd.DataFrame, pd.Series)](self, values: T, what: str) -> T:
        return display.captioned(values, f"{what}, {self.scale}")
