"""The record of a fitted model, with all that can be read straight from its estimates.

Standard errors, tables, notes and rival solutions are functions of this record. `Fit` is the record
with those functions as its methods.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from math import log, nan, sqrt
from typing import Any, Self

import numpy as np
import pandas as pd

from fa_pymc import display, progress
from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import threshold_names
from fa_pymc.data.moments import Moments
from fa_pymc.families.family import Family
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import (
    Indices,
    Misfit,
    with_robust_indices,
    with_scaled_tests,
    with_tests,
)
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.search import Search
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.measurement import Estimates, are_measured
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import with_scales
from fa_pymc.spec.syntax import THRESHOLD
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting.orientation import Orientation, orient
from fa_pymc.workflow.labels import Labels
from fa_pymc.workflow.observations import group_numbers

THRESHOLDS = "Thresholds between the categories, on the scale of the latent responses"
INTRACLASS = "Intraclass correlations: the share of each variance that lies between clusters"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedModel:
    """A family's estimate of a model, in one orientation."""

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
        return len(self.factors)

    @property
    def factors(self) -> Names:
        """The latent factors, without the columns that the model represents among them."""
        return self.model.latent_factors

    @cached_property
    def measured(self) -> Names:
        """The variables, but for predictors and outcomes that are no factor's indicators."""
        return tuple(compress(self.names, are_measured(self.stated)))

    @property
    def has_paths(self) -> bool:
        """Whether the model has a regression, or a column that covaries with a factor."""
        return bool(self.problem.table.regressions or self.problem.table.structural_columns)

    @property
    def priors(self) -> Priors | None:
        return self.problem.priors

    @property
    def df(self) -> int:
        """The means, variances and covariances observed, less the parameters but for rotations."""
        return self.family.df(self.estimate)

    @property
    def log_likelihood(self) -> float:
        """ℓ, given any covariates, with its constant and no prior. NaN for least squares."""
        return self.objective_value if self.family.has_likelihood else np.nan

    @property
    def stationarity(self) -> float:
        """The largest scaled score; see `classify`."""
        return self.estimate.stationarity

    @property
    def converged(self) -> bool:
        """Whether the score equations hold."""
        return self.estimate.converged

    @property
    def loadings(self) -> pd.DataFrame:
        """Λ (p, k); with correlated factors, the pattern coefficients."""
        return self._on_its_scale(self.labels.loadings(self.measurement.loadings), "Loadings")

    @property
    def uniquenesses(self) -> pd.Series:
        """ψ (p,)."""
        values = self.labels.by_variable(self.measurement.uniquenesses, "uniqueness")
        return self._on_its_scale(values, "Uniquenesses")

    @property
    def communalities(self) -> pd.Series:
        """diag ΛΦΛᵀ (p,): the variance that the factors, and any predictors, account for."""
        explained, columns = self.shown.communalities(), list(self.stated.structural_columns)
        explained[:, columns] -= self.measurement.uniquenesses[:, columns]
        values = self.labels.by_variable(explained, "communality")
        return self._on_its_scale(values, "Communalities")

    @property
    def mean(self) -> pd.Series:
        """μ (p,); zero for a covariance matrix given without means."""
        return self._on_its_scale(self.labels.by_variable(self.shown.mean(), "mean"), "Means")

    @property
    def factor_correlation(self) -> pd.DataFrame:
        """Φ (k, k)."""
        values = self.labels.between_factors(self.measurement.factor_correlation)
        return display.captioned(values, "Factor correlations", display.decimals)

    @property
    def covariance(self) -> pd.DataFrame:
        """Σ (p, p)."""
        values = self.labels.between_variables(self.shown.covariance(self.correlated))
        return self._on_its_scale(values, "Fitted covariances")

    @property
    def ordinal(self) -> list[Any]:
        """The variables treated as ordinal. Their estimates are for their latent responses."""
        return list(self.family.categories)

    @property
    def one_sided(self) -> list[Any]:
        """The `ordinal` variables whose responses vary too little to estimate a loading."""
        return self.family.unestimable(self.estimate)

    @property
    def thresholds(self) -> pd.DataFrame:
        """Where each `ordinal` variable's response is cut into categories: t1, t2, …"""
        is_threshold = self.stated.cells.op == THRESHOLD
        if not is_threshold.any():
            return pd.DataFrame(dtype=float)
        _, group, row, number = self.stated.cells.take(is_threshold)
        found = np.full((len(self.data.groups), len(self.names), number.max() + 1), np.nan)
        found[group, row, number] = self.values[is_threshold]
        shown = found[self.shown_groups][:, np.unique(row)]
        frame = self.labels.frame(
            shown, tuple(self.ordinal), tuple(threshold_names(found.shape[-1]))
        )
        return display.captioned(frame, THRESHOLDS, display.decimals)

    @property
    def intraclass_correlations(self) -> pd.Series:
        """The share (p,) of each variable's variance that lies between clusters, in each group.

        It is ICC(1) from a one-way analysis of variance, unweighted, of the responses as scored.
        """
        shown = [self.data.groups[label].clustering for label in self.labels.groups]
        if not (found := [own.intraclass for own in shown if own is not None]):
            raise ValueError("Intraclass correlations need clusters: pass cluster= to fit.")
        values = self.labels.by_variable(np.array(found), "icc")
        return display.captioned(values, INTRACLASS, display.decimals)

    @property
    def heywood(self) -> list[Any]:
        """The variables, and then the factors, whose residual variances are at the lower bound."""
        variables = (*self.names, *self.model.factors)
        return [variables[j] for j in np.flatnonzero(self.on_floor[self.shown_groups].any(axis=0))]

    @property
    def singular(self) -> list[Names]:
        """Sets of factors, or of residuals, whose covariance matrix is singular."""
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
    def discrepancy(self) -> float:
        """D, the distance from the saturated model. NaN if there is none: `notes` says why."""
        return _discrepancy(self.family, self.estimate)

    @property
    def indices(self) -> Indices:
        """Tests and indices of fit."""
        return self.once("indices", lambda: _fit_indices(self.family, self.estimate))

    @property
    def residuals(self) -> pd.DataFrame:
        """Observed minus fitted covariances (p, p), over the observed standard deviations."""
        by_group = np.array(
            [_residuals(self.family, self.estimate, g)[0] for g in self.shown_groups]
        )
        frame = self.labels.between_variables(by_group)
        return display.captioned(frame, "Observed minus fitted, as correlations", display.decimals)

    @property
    def variance_explained(self) -> pd.DataFrame:
        """Each factor's share of the standardised variance, diag(ΦΛᵀΛ), as R's psych gives it."""
        loadings = self.measurement.standardized_loadings
        amount = np.vecdot(self.measurement.factor_correlation, loadings.mT @ loadings)
        share = amount / max(len(self.measured), 1)
        values = np.stack([amount, share, share.cumsum(axis=-1)], axis=-1)
        columns = "variance", "proportion", "cumulative"
        frame = self.labels.frame(values, self.factors, columns)
        return display.captioned(frame, "Variance explained, standardised", display.decimals)

    @cached_property
    def groups(self) -> dict[Any, Self]:
        """Each group's view, by label, with its own data, estimates and log-likelihood.

        A view's `indices`, `df` and `optima` are still those of the whole model.
        """
        if not self.labels.is_grouped:
            return {}
        labels = enumerate(self.data.labels)
        return {label: replace(self, is_view=True, group=group) for group, label in labels}

    def standardized(self) -> Self:
        """The same fit on the correlation scale of its own Σ. `table` keeps the model's scale."""
        return replace(self, is_standardized=True)

    # What this result shows: all the groups or one, on its own scale.

    @property
    def whole(self) -> Self:
        return replace(self, is_view=False, group=0) if self.is_view else self

    @property
    def shown_groups(self) -> list[int]:
        return [self.group] if self.is_view else list(range(len(self.data.groups)))

    @property
    def labels(self) -> Labels:
        groups = tuple(self.data.labels[group] for group in self.shown_groups)
        return Labels(self.names, self.factors, groups)

    @cached_property
    def shown(self) -> Matrices:
        """`on_one_scale` for the groups, and on the scale, that this result shows."""
        matrices, shared = self.on_one_scale.take(self.shown_groups), self.data.pooled.standardized
        if self.is_standardized:
            return matrices.standardized(self.correlated)
        return matrices.rescaled(shared.scale, shared.center, self.correlated)

    @cached_property
    def measurement(self) -> Estimates:
        """The measurement part, for the groups and on the scale that this result shows."""
        estimates = Estimates.of(self.stated, self.values).take(self.shown_groups)
        return estimates.standardized() if self.is_standardized else estimates

    @property
    def scale(self) -> str:
        """That of `loadings` and the tables like it, in words."""
        if self.is_standardized:
            return display.STANDARDISED
        return self.family.describe_scale(self.stated)

    @property
    def objective_value(self) -> float:
        """The objective in the data's units; in a group's view, that group's part."""
        of_covariates = float(self.estimate.covariate_values[self.shown_groups].sum())
        if self.is_view:
            return float(self.family.values_by_group(self.estimate)[self.group]) - of_covariates
        return self.estimate.value - of_covariates

    def describe_data(self) -> str:
        return self.family.describe_data(self.estimate, self.group if self.is_view else None)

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
    def error_df(self) -> float:
        """Intervals and p-values take Student's t on these df: infinite, or the clusters less 1."""
        clustering = self.data.pooled.clustering
        return np.inf if clustering is None else clustering.n_clusters - 1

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

    @cached_property
    def on_one_scale(self) -> Matrices:
        """`matrices`, as `with_scales` has them. Whatever is reported comes from these."""
        if not self.problem.table.covariates:
            return self.matrices
        return replace(self.orientation, saved=with_scales(self.stated, self.values)).matrices

    @property
    def is_oblique(self) -> bool:
        return self.orientation.is_oblique and (self.n_factors > 1 or not self.has_paths)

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

    def once[T](self, key: Any, compute: Callable[[], T]) -> T:
        """The result of `compute`, which is called only the first time for this `key`."""
        if key not in self.computed:
            self.computed[key] = compute()
        return self.computed[key]

    def _on_its_scale[T: (pd.DataFrame, pd.Series)](self, values: T, what: str) -> T:
        return display.captioned(values, f"{what}, {self.scale}")


def standardized_rows(fit: FittedModel, rows: Any, purpose: str) -> tuple[Array, Any, Array]:
    """New rows (n, p) on the fit's scale, their index, and each one's group; −1 if it has none."""
    if not fit.moments.has_mean:
        raise ValueError(f"{purpose} needs the means: pass mean= to Moments.from_covariance.")
    standardized, index = fit.family.standardized_rows(fit.estimate, rows)
    membership = np.full(len(standardized), fit.group)
    if fit.labels.is_grouped:
        membership = group_numbers(rows, fit.model, fit.data.labels)
    return standardized, index, membership


# Tests and indices, from the family's saturated model and independence model.


def _discrepancy(family: Family, estimate: Estimate) -> float:
    """The distance from the saturated model, as −2/n times the objective; NaN if there is none."""
    if family.why_unsaturated(estimate):
        return nan
    return max(2 * (family.saturated_value(estimate) - estimate.value) / estimate.n_obs, 0.0)


def _residuals(family: Family, estimate: Estimate, group: int) -> tuple[Array, Array]:
    """A group's observed minus fitted covariances and means, over the observed spreads."""
    (mean, observed), point = family.observed_moments(estimate, group), estimate.points.take(group)
    fitted, spread = family.fitted_covariance(estimate, group), np.sqrt(observed.diagonal())
    return (observed - fitted) / np.outer(spread, spread), (mean - point.mean) / spread


@progress.shown("Testing the fit")
def _fit_indices(family: Family, estimate: Estimate) -> Indices:
    """With clusters the unscaled statistic has no χ² distribution, so only a scaled test counts."""
    found = _indices_with_tests(family, estimate)
    if estimate.data.pooled.clustering is None:
        return found
    return replace(
        found,
        only_scaled_for=found.only_scaled_for or "clusters",
        p_value=found.p_value_scaled,
        unavailable=found.unavailable or found.scaling_unavailable,
    )


def _indices_with_tests(family: Family, estimate: Estimate) -> Indices:
    found, size = _information_criteria(family, estimate), family.test_size(estimate)
    if reason := family.why_unsaturated(estimate):
        return replace(found, unavailable=reason)
    found = replace(found, srmr=_srmr(family, estimate))
    if estimate.problem.priors is not None:
        found = replace(found, unavailable="it needs the maximum-likelihood fit, not a MAP")
        return family.with_own_indices(estimate, found)
    found = replace(found, chi_square=size * _discrepancy(family, estimate))
    found = family.with_own_indices(estimate, found)
    if found.df <= 0:
        return replace(found, unavailable="the model leaves no degrees of freedom")

    shortfall = family.saturated_value(estimate) - family.independence_value(estimate)
    baseline, baseline_df = 2 * shortfall * size / estimate.n_obs, family.count_pairs(estimate)
    n_per_group = size / len(estimate.data.groups)
    found = with_tests(found, baseline, baseline_df, n_per_group)
    corrections = family.corrections(estimate)
    if isinstance(corrections, str):
        return replace(found, scaling_unavailable=corrections)
    of_model, of_baseline = corrections
    if not (of_model.factor > 0 and of_baseline.factor > 0):
        return replace(found, scaling_unavailable="its scaling factor is not positive")
    found = with_scaled_tests(
        found, of_model, of_baseline.apply(baseline), baseline_df, n_per_group
    )
    expected = of_model.factor * found.df, of_baseline.factor * baseline_df
    tested = Misfit(found.df, found.chi_square, expected[0], baseline, expected[1])
    misfit = family.misfit(estimate, tested)
    return with_robust_indices(
        found, misfit, baseline_df, estimate.n_obs / len(estimate.data.groups)
    )


def _information_criteria(family: Family, estimate: Estimate) -> Indices:
    df = family.df(estimate)
    n_parameters = family.count_statistics(estimate) - max(df, 0)
    if not family.has_mean_structure(estimate):
        n_parameters -= estimate.points.mean.size - len(estimate.problem.table.covariates)
    found = Indices(df=df, n_parameters=n_parameters, theory=family.theory)
    if not family.has_likelihood:
        return replace(found, only_scaled_for="least squares")
    if estimate.problem.priors is not None:
        return found
    deviance = -2 * (estimate.value - float(estimate.covariate_values.sum()))
    return replace(
        found, aic=deviance + 2 * n_parameters, bic=deviance + log(estimate.n_obs) * n_parameters
    )


def _srmr(family: Family, estimate: Estimate) -> float:
    """The mean of the groups' SRMRs, weighted by their sizes."""
    total = 0.0
    for group, moments in enumerate(estimate.data.groups.values()):
        of_covariances, of_means = _residuals(family, estimate, group)
        terms = of_covariances[np.tril_indices(len(of_means))]
        if family.has_mean_structure(estimate):
            terms = np.concatenate([terms, of_means])
        total += moments.n_obs * sqrt(np.nanmean(terms**2))
    return total / estimate.n_obs
