"""The likelihood, the score and the kind of point, at parameters that the user gives."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display, progress
from fa_pymc.data.arrays import Array, Names, as_frame, positions
from fa_pymc.data.groups import GroupedMoments, select_variables
from fa_pymc.data.moments import Moments
from fa_pymc.families.choose import family_of
from fa_pymc.families.distribution import ParameterDraws
from fa_pymc.families.refusals import Feature
from fa_pymc.gaussian.likelihood import evaluate, profile_mean, score_matrix
from fa_pymc.inference.covariates import check_covariates
from fa_pymc.inference.estimate import rotations_left
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.stationary import Kind, examine
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point, factor_names
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.fitting.fitted_model import standardized_rows
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import as_floor, as_priors
from fa_pymc.workflow.observations import has_covariates, observe, only_variables
from fa_pymc.workflow.parameters import Parameters
from fa_pymc.workflow.problems import as_model

_MEANINGS = {
    Kind.MAXIMUM: "the score is zero, and the fit worsens in every direction but the rotations",
    Kind.BOUNDARY_MAXIMUM: "the fit could improve only by leaving the proper solutions",
    Kind.RIDGE: "the score is zero, but the fit is flat in a direction that is not a rotation",
    Kind.SADDLE: "the score is zero, but the fit improves along some direction",
    Kind.NOT_STATIONARY: "the score equations do not hold",
}


@dataclass(frozen=True, eq=False, repr=False)
class Score(display.Printable):
    """The gradient of ℓ, in the order of the data's columns.

    Attributes
    ----------
    loadings : array (p, k)
        nBΛ.
    uniquenesses : array (p,)
        (n/2) diag B.
    mean : array (p,)
        nΣ⁻¹(x̄ − μ).
    """

    loadings: Array
    uniquenesses: Array
    mean: Array
    _moments: Moments
    _point: Point

    @cached_property
    def residual(self) -> Array:
        """B = Σ⁻¹(S − Σ)Σ⁻¹, (p, p), with S taken about μ."""
        data = self._moments.standardized
        return score_matrix(data.stack, self._point) / np.outer(data.scale, data.scale)

    def presentation(self) -> list[display.Part]:
        factors = factor_names(self.loadings.shape[1])
        frame = pd.DataFrame(self.loadings, list(self._moments.names), factors)
        frame = frame.assign(uniqueness=self.uniquenesses, mean=self.mean)
        return [display.Table(f"Score, {display.IN_UNITS}", frame)]


@dataclass(frozen=True, eq=False, repr=False)
class Classification(display.Printable):
    """What kind of point this is, and the evidence.

    Attributes
    ----------
    kind : str enum
        "maximum", "boundary maximum", "ridge", "saddle" or "not stationary".
    stationarity : float
        The largest score per observation, in units of each variable's standard deviation given the
        others.
    curvature : float
        The least downward curvature in those units, rotations aside. NaN if not stationary.
    on_floor : tuple
        The variables whose uniquenesses are at their lower bound (Heywood cases).
    direction : tuple of arrays
        The change in (loadings, uniquenesses, mean), in the data's units, that has this
        curvature; at a point that is not stationary, one that improves the fit. In groups, it
        is the first group's.
    """

    kind: Kind
    stationarity: float
    curvature: float
    on_floor: Names
    direction: Point

    @property
    def sentences(self) -> list[str]:
        lines = [f"{self.kind.capitalize()}: {_MEANINGS[self.kind]}."]
        lines.append(f"The largest scaled score is {display.magnitude(self.stationarity)}.")
        if not np.isnan(self.curvature):
            lines[-1] += f" The smallest curvature is {display.figure(self.curvature)}."
        if self.on_floor:
            lines.append(f"At the lower bound (a Heywood case): {display.listing(self.on_floor)}.")
        return lines

    def presentation(self) -> list[display.Part]:
        return [*self.sentences]


@progress.shown("Taking the likelihood")
def log_likelihood(parameters: Any, data: Any, *, ordinal: Any = "auto") -> Any:
    """ℓ with its constant and missing values integrated out, for a fit, parameters or a posterior.

    For a `Fit` it is the sum over these observations, unweighted, under the fit's own family and
    estimates. Columns are matched by name. In groups, observations need the group column, and those
    with no group are left out. It is conditional on any covariates, and observations that lack one
    are left out with a warning. An ordinal fit is by least squares, and has no likelihood; its
    posterior has one.

    `Parameters` describe normal data, so ordinal columns are refused unless `ordinal=False`; see
    `FactorModel`. A mean of None is profiled. It is conditional on their `covariates`.

    For a posterior it is each observation's log density at each draw, under the posterior's own
    model: a DataArray (chain, draw, row), as for held-out data. They are matched by column name. In
    groups they need the group column, and one with none gets NaN.
    """
    if hasattr(parameters, "children"):  # a DataTree
        from fa_pymc.workflow.bayes.rows import pointwise_log_likelihood
        from fa_pymc.workflow.posterior.reader import Posterior

        return pointwise_log_likelihood(Posterior.read(parameters), data).rename("log_likelihood")
    if isinstance(parameters, Fit):
        return _log_likelihood_of_fit(parameters, data)
    return _log_likelihood_of_parameters(parameters, data, ordinal)


def _log_likelihood_of_parameters(parameters: Parameters, data: Any, ordinal: Any) -> float:
    covariates = getattr(parameters, "covariates", ())
    if covariates and isinstance(data := as_frame(data), pd.DataFrame):
        data = data[has_covariates(data, covariates)]
    moments, point = _prepare(parameters, data, ordinal)
    total = _log_likelihood_at(moments, point)
    if not covariates:
        return total
    order = positions(parameters.names, moments.names, "parameters")
    given = np.flatnonzero([parameters.names[j] in covariates for j in order])
    check_covariates(GroupedMoments.single(moments), tuple(given))
    return total - _log_likelihood_at(select_variables(moments, given), point.take(given))


def _log_likelihood_at(moments: Moments, point: Point) -> float:
    return evaluate(moments.standardized.stack, point)[0] + moments.standardized.log_jacobian


def _log_likelihood_of_fit(fit: Fit, data: Any) -> float:
    fit.family.require(Feature.LIKELIHOOD_OF_FIT)
    if isinstance(data, Mapping):
        if unknown := [label for label in data if label not in fit.groups]:
            raise ValueError(f"The fit has no group {display.listing(unknown)}.")
        return sum(_log_likelihood_of_fit(fit.groups[label], part) for label, part in data.items())
    covariates = list(fit.stated.covariates)
    if isinstance(data, Moments) or hasattr(data, "to_delayed") or not fit.moments.has_mean:
        fit.family.require(Feature.SUMMARIES)
        if fit.labels.is_grouped:
            raise ValueError(
                "For a fit in groups, give a dict from each group's label to its data."
            )
        in_units = replace(fit, is_standardized=False).parameters
        return _log_likelihood_of_parameters(in_units, only_variables(data, fit.names, None), False)

    values, _, membership = standardized_rows(fit, data, "The log-likelihood")
    kept = has_covariates(pd.DataFrame(values, columns=list(fit.names)), fit.model.covariates)
    values, membership = values[kept], membership[kept]
    distribution, scale, total = fit.family.distribution, fit.problem.data.scale, 0.0
    own = distribution.own_estimates(fit.estimate)

    def summed(rows: Array, estimates: ParameterDraws) -> float:
        density = distribution.log_density(rows, estimates)[0].sum()
        return density + distribution.log_jacobian(rows, scale).sum()

    for group in np.intersect1d(fit.shown_groups, membership):
        rows, point = values[membership == group], fit.points.take(group)
        of_family = distribution.own_in_group(own, group)
        estimates = ParameterDraws(point.as_batch(), of_family, covariates=fit.stated.covariates)
        total += summed(rows, estimates)
        if covariates:
            total -= summed(estimates.only_covariates(rows), estimates)
    return float(total)


@progress.shown("Taking the score")
def score(parameters: Parameters, data: Any, *, ordinal: Any = "auto") -> Score:
    """The analytic gradient of the Gaussian `log_likelihood`."""
    moments, point = _prepare(parameters, data, ordinal)
    if parameters.covariates:
        raise ValueError(
            "score is not offered for parameters with covariates. Use classify(fit) to check the "
            "score equations of a fit."
        )
    gradient = evaluate(moments.standardized.stack, point)[1].rescaled(
        1 / moments.standardized.scale
    )
    return Score(*gradient, moments, point)


@progress.shown("Classifying the point")
def classify(
    parameters: Parameters | Fit,
    data: Any = None,
    *,
    priors: Priors | None = None,
    min_uniqueness: float = 1e-6,
    pattern: Any = None,
    ordinal: Any = "auto",
) -> Classification:
    """Say whether a point is a maximum, from the score equations and the curvature.

    The options are those of `fit`. A `Fit` given alone brings its own data and options.
    """
    if isinstance(parameters, Fit) and data is None:
        return _classify(parameters.problem, parameters.theta, parameters.model)
    if isinstance(parameters, Parameters) and (parameters.is_restricted or parameters.covariates):
        raise ValueError(
            "These parameters have their model's means and covariances, but not its paths and "
            "restrictions, so they cannot show whether it is at a maximum. Use classify(fit), "
            "without data."
        )
    moments, point = _prepare(parameters, data, ordinal)
    model = as_model(point.loadings.shape[1], pattern=pattern)
    free, floor, priors = model.pattern(moments.names), as_floor(min_uniqueness), as_priors(priors)
    if point.loadings[~free].any():
        raise ValueError("The loadings that pattern fixes must be zero in parameters.")
    priors = priors and priors.matched(moments.names, model.factors)
    data = GroupedMoments.single(moments)
    problem = family_of(data, model).pose(data, model, priors, floor).for_mode()
    free = problem.table.free_loadings
    theta = np.concatenate([point.loadings[free], point.uniquenesses, point.mean])
    return _classify(problem, theta, model)


def _classify(problem: Problem, theta: Array, model: FactorModel) -> Classification:
    table = problem.table
    rotations = rotations_left(model, table, theta)
    if problem.priors is not None and not problem.priors.of_loadings.rotation_invariant:
        rotations = rotations[:0]
    kind, stationarity, curvature, move = examine(problem, theta, rotations)
    variables = (*table.names, *table.factors)
    on_floor = np.flatnonzero(problem.variances_on_floor(theta).any(axis=0))
    change = table.arrange(table.values(move) - table.offset).take(0)
    direction = Point(change.loadings, change.uniquenesses, change.intercepts)
    return Classification(
        kind=kind,
        stationarity=stationarity,
        curvature=curvature,
        on_floor=tuple(variables[j] for j in on_floor),
        direction=direction.rescaled(problem.data.scale),
    )


def _prepare(parameters: Any, data: Any, ordinal: Any) -> tuple[Moments, Point]:
    if isinstance(parameters, Fit):
        raise ValueError(
            "parameters must be a Parameters, such as fit.parameters; got a Fit. This is for the "
            "Gaussian likelihood, and a fit may have another family. Use classify(fit), without "
            "data, to check its optimum."
        )
    if not isinstance(parameters, Parameters):
        raise ValueError(
            f"parameters must be a Parameters, such as fit.parameters; got a "
            f"{type(parameters).__name__}."
        )
    model = FactorModel(0, ordinal=ordinal)
    seen = observe(data, model, gaussian_for=Feature.GAUSSIAN_LIKELIHOOD).moments
    family_of(seen, model).require(Feature.GAUSSIAN_LIKELIHOOD)
    moments = seen.pooled
    if len(parameters.names) != len(moments.names):
        raise ValueError(
            f"parameters has {len(parameters.names)} variables, but data has {len(moments.names)}."
        )
    standardized = moments.standardized
    point = parameters.point.take(positions(parameters.names, moments.names, "parameters"))
    point = point.standardize(standardized.center, standardized.scale)
    return moments, profile_mean(standardized, point) if parameters.mean is None else point
