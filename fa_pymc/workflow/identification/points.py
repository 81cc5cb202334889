"""Between the user's `Parameters`, designs and terms, and the point that is studied."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, Names, as_names
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments
from fa_pymc.data.standardized import Block
from fa_pymc.data.tolerances import LOWEST_FLOOR, PERFECT_FIT
from fa_pymc.families.choose import family_of
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.identification.equivalents import Status
from fa_pymc.identification.model_point import Forms, ModelPoint
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import COVARIANCE, describe, parse
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.rivals import model_point
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.parameters import Parameters
from fa_pymc.workflow.problems import as_model

type ByGroup = Parameters | dict[Any, Parameters]

MANY_ROWS = 10**6  # where only the shape of the likelihood matters


def as_parameters(point: ModelPoint, values: Array, has_mean: bool) -> ByGroup:
    """Cells of the point's table, in the form of `Fit.parameters`."""
    stated, scale = point.scaling.stated, point.scaling.units[0, : point.table.n_variables]
    correlated = stated.correlated
    unit = stated.arrange(values).with_unit_factors().rescaled(1 / scale, 0.0, correlated)
    points = Reduction.of(_positive_semidefinite(unit), correlated).point.rescaled(scale)
    columns = [*stated.factors, *(f"residual {stated.names[j]}" for j in correlated)]
    by_group = {
        label: Parameters(
            pd.DataFrame(points.loadings[group], list(stated.names), columns),
            points.uniquenesses[group],
            points.mean[group] if has_mean else None,
        )
        for group, label in enumerate(stated.groups)
    }
    return by_group[None] if stated.groups == (None,) else by_group


def _positive_semidefinite(matrices: Matrices) -> Matrices:
    """The matrices, with any negative eigenvalue that rounding has left in Φ raised to zero."""
    correlation = matrices.disturbance_covariance
    shortfall = -np.linalg.eigvalsh(correlation).min(initial=0)
    lifted = correlation + shortfall * np.eye(correlation.shape[-1])
    return matrices._replace(disturbance_covariance=lifted)


def model_for(given: ByGroup, model: Any, pattern: Any) -> FactorModel:
    """The model to judge: by default, the exploratory one with the parameters' own factors."""
    first = first_group(given)
    if pattern is not None and model is not None:
        raise ValueError("Give model or pattern, not both: a pattern is a model.")
    if pattern is None and model is None:
        model = np.ones(first.loadings.shape, dtype=bool)
    described = as_model(model, pattern=pattern)
    if described.is_text or described.group is not None:
        return described
    unnamed = not isinstance(pattern if model is None else model, pd.DataFrame | FactorModel)
    if unnamed and isinstance(described.definition, pd.DataFrame):
        mask = described.definition.to_numpy()
    else:
        mask = described.pattern(first.names)
    if mask.shape != first.loadings.shape:
        raise ValueError(
            f"pattern must have shape {first.loadings.shape}, as the loadings do; got shape "
            f"{mask.shape}."
        )
    factors = first.factors if unnamed else described.factors
    return replace(described, definition=pd.DataFrame(mask, list(first.names), list(factors)))


def first_group(given: ByGroup) -> Parameters:
    return given if isinstance(given, Parameters) else next(iter(given.values()))


def point_of(given: ByGroup, model: FactorModel) -> ModelPoint:
    """The model's point with these parameters' μ and Σ, and every pair observed."""
    if model.is_text or model.group is not None:
        return _reproduce(given, model)
    if not isinstance(given, Parameters):
        raise ValueError("Parameters by group need a model with group=.")
    pattern = model.pattern(given.names)
    if given.loadings[~pattern].any():
        raise ValueError("The loadings that pattern fixes must be zero in the parameters.")
    forms = Forms.complete(len(given.names))
    return ModelPoint.of_loadings(given.point, pattern, given.names, model.factors, forms)


def _reproduce(given: ByGroup, model: FactorModel) -> ModelPoint:
    """Fit the model to the parameters' own moments. Of several solutions, take the nearest."""

    def moments(one: Parameters) -> Moments:
        matrix = pd.DataFrame(one.covariance, columns=list(one.names))
        return Moments.from_covariance(matrix, MANY_ROWS, mean=one.point.mean)

    if isinstance(given, Parameters):
        data: Any = moments(given)
    else:
        data = {label: moments(one) for label, one in given.items()}
    model = replace(model, ordinal=False, family="normal")  # each has the same μ and Σ
    exact = observe(data, model).moments
    fit = fit_model(exact, model, n_starts=1)
    if not fit.discrepancy < PERFECT_FIT:
        fit = fit_model(exact, model)
    if not fit.discrepancy < PERFECT_FIT:
        raise ValueError(
            f"The model cannot reproduce these parameters' moments (discrepancy "
            f"{fit.discrepancy:.2g}). For factors with correlations Φ, give the loadings times "
            "Φ's Cholesky factor."
        )
    if fit.rivals.equivalents.status != Status.AMBIGUOUS:
        return model_point(fit)
    first = first_group(given)
    order = [first.names.index(name) for name in fit.names]

    def gap(point: ModelPoint) -> float:
        own = first_group(as_parameters(point, point.values, has_mean=False))
        ratios = own.uniquenesses / first.uniquenesses[order]
        columns = min(own.loadings.shape[1], first.loadings.shape[1])
        changes = np.abs(own.loadings[:, :columns]) - np.abs(first.loadings[order, :columns])
        return float(np.abs(ratios - 1).sum() + np.abs(changes).sum())

    return min(fit.rivals.points, key=gap)


def as_forms(observed: Any, names: Names) -> Forms:
    """A planned-missing design, with each form's share of the sample as its count."""
    if observed is None:
        return Forms.complete(len(names))
    if isinstance(observed, Mapping):
        observed = list(observed.values())
    if isinstance(observed, pd.DataFrame):
        columns = np.array(as_names(observed.columns), dtype=object)
        observed = [columns[row] for row in _as_mask(observed.to_numpy(), len(columns))]
    if not np.iterable(observed) or not all(map(pd.api.types.is_list_like, observed)):
        raise ValueError("observed must be a list of forms, such as [['a', 'b'], ['b', 'c']].")
    if all(np.asarray(form).dtype == bool for form in observed):
        mask = _as_mask(np.array(observed), len(names))
    else:
        if unknown := [name for form in observed for name in form if name not in names]:
            raise ValueError(
                f"A form of observed has {unknown[0]!r}, which is none of the model's variables: "
                f"{display.listing(names)}."
            )
        mask = np.array([[name in list(form) for name in names] for form in observed])
    if never := [name for name, seen in zip(names, mask.any(axis=0)) if not seen]:
        raise ValueError(f"No form of observed has {display.listing(never)}. Add each to one.")
    forms, counts = np.unique(mask[mask.any(axis=1)], axis=0, return_counts=True)
    return Forms(forms.astype(float), counts / counts.sum())


def _as_mask(values: Array, p: int) -> Array:
    if values.ndim != 2 or values.shape[1] != p or not np.isin(values, (0, 1)).all():
        raise ValueError(
            "observed must list each form's variables, or be a boolean table with one row for "
            f"each form and {p} columns; got shape {values.shape}."
        )
    return values.astype(bool)


def exact_data(point: ModelPoint, n_obs: int, reliability: Array | None = None) -> GroupedMoments:
    """About `n_obs` observations, shared among the point's forms, with exactly its μ and Σ.

    With a `reliability` (p,), each variable keeps its variance, and the rest of it is residual.
    """
    stated = point.scaling.stated
    matrices, total = stated.arrange(point.values), sum(own.counts.sum() for own in point.forms)
    means, covariances = matrices.mean(), matrices.covariance(stated.correlated)
    if reliability is not None:
        kept = np.sqrt(np.outer(reliability, reliability))
        covariances = covariances * np.where(np.eye(len(kept), dtype=bool), 1, kept)
    groups = {}
    for label, forms, mean, covariance in zip(stated.groups, point.forms, means, covariances):
        blocks = tuple(
            Block(seen, round(n_obs * count / total), mean[seen], covariance[np.ix_(seen, seen)])
            for seen, count in zip(forms.observed > 0, forms.counts)
        )
        groups[label] = Moments(stated.names, blocks, np.empty((0, stated.n_variables)))
    return GroupedMoments(groups)


def log_likelihood_at(data: GroupedMoments, stated: ParameterTable, values: Array) -> float:
    """The normal log-likelihood at these values of a table, all in the data's units."""
    shared = data.pooled.standardized
    scaling = Scaling.standardize(stated, shared.center, shared.scale)
    by_group = scaling.working.points(scaling.theta_of(values))
    heights = [evaluate(stack, by_group.take(group))[0] for group, stack in enumerate(data.stacks)]
    return sum(heights) + shared.log_jacobian


def problem_for(data: GroupedMoments, model: FactorModel) -> Problem:
    """The fitting problem for `exact_data`, which need none of the checks of real data."""
    return family_of(data, model).pose(data, model, floor=LOWEST_FLOOR)


def cells_of(term: Any, table: ParameterTable) -> Array:
    """A term's cell in each group, or in the one that it names. A variable stands for its ψ."""
    if term and term in table.cell_labels and term not in table.names:
        labelled = np.flatnonzero(np.array(table.cell_labels) == term)
        return labelled[np.unique(table.cells.group[labelled], return_index=True)[1]]
    if term in table.names:
        row = table.names.index(term)
        if row in table.structural_columns:
            (row,) = table.factors_of((row,))
        return np.flatnonzero(table.cells.is_variance & (table.cells.row == row))
    if not isinstance(term, str) or "~" not in term:
        raise ValueError(
            f"variable must be one of {display.listing(table.names)}, a label, or a term such as "
            f"'f =~ x2'; got {term!r}."
        )
    cells = np.flatnonzero(~table.is_implicit).tolist()
    if described := [cell for cell in cells if table.describe(cell) == term]:
        return np.array(described)
    wanted, *more = parse(term)
    spellings = {describe(wanted.lhs, wanted.op, wanted.rhs)}
    if wanted.op == COVARIANCE:
        spellings.add(describe(wanted.rhs, wanted.op, wanted.lhs))
    found = np.flatnonzero([describe(*own) in spellings for own in table.terms(table.cells)])
    found = found[~table.is_implicit[found]]
    if more or not len(found):
        raise ValueError(f"{term!r} is not one parameter of the model; table() lists them.")
    return found


def cell_in_group(table: ParameterTable, cells: Array, group: int) -> int:
    """Of a term's `cells`, that of this group; or the first, if the term belongs to another."""
    return int(cells[np.argmax(table.cells.group[cells] == group)])
