"""The other solutions that fit as well as a fit does, and what to say of them."""

from dataclasses import dataclass, replace

import numpy as np

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import SAME_ESTIMATE
from fa_pymc.identification.equivalents import QUICK, Equivalents, Status, find_equivalents
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.identification.proofs import ANDERSON_RUBIN, prove_unique, row_deletion_holds
from fa_pymc.optimize.search import SAME_HEIGHT
from fa_pymc.spec.matrices import Reduction
from fa_pymc.spec.scales import standardized_values
from fa_pymc.spec.syntax import SCALE, THRESHOLD
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting.fitted_model import FittedModel


@dataclass(frozen=True, eq=False)
class Rivals:
    """Solutions with the fit's own observable moments, and optima that only tie with it.

    Attributes
    ----------
    points : tuple of ModelPoint
        All that are isolated, the fit's first; empty if it has no rival.
    values : array (points, cells) or None
        The same, as the fit would report them.
    """

    equivalents: Equivalents
    points: tuple[ModelPoint, ...] = ()
    values: Array | None = None


def model_point(fit: FittedModel) -> ModelPoint:
    """The whole fit; if it is exploratory, in the orientation of `fit.parameters`."""
    forms = fit.family.forms(fit.estimate)
    if not fit.model.is_exploratory:
        is_pattern = not (fit.model.is_text or fit.data.is_grouped)
        values = fit.values[fit.stated.cells.is_structural]
        return ModelPoint.of(_with_open_units(fit.stated), values, forms, is_pattern)
    shared, pattern = fit.data.pooled.standardized, fit.model.pattern(fit.names)
    point = Reduction.of(fit.matrices.take(0), fit.correlated).point
    point = point.rescaled(shared.scale, shared.center)
    return ModelPoint.of_loadings(point, pattern, fit.names, fit.model.factors, forms[0])


def _with_open_units(table: ParameterTable) -> ParameterTable:
    """The structural cells, as a model of responses whose variances could be observed.

    The theta parameterisation fixes a residual variance only to give an item its unit. So that is
    freed, by one parameter for all the items and groups to which equal thresholds carry the unit.
    """
    op, group, row, _ = table.cells
    structure, parameters = table.structure, dict[frozenset[int], int]()
    index, offset, coefficient = map(
        np.copy, (structure.index, structure.offset, structure.coefficient)
    )
    for scale in np.flatnonzero((op == SCALE) & table.is_free):
        is_own = (group == group[scale]) & (row == row[scale])
        (cell,), cuts = np.flatnonzero(is_own & table.cells.is_variance), is_own & (op == THRESHOLD)
        if not table.is_free[cell] and offset[cell] and not table.offset[cuts].any():
            number = parameters.setdefault(frozenset(table.index[cuts]), len(parameters))
            index[cell] = structure.n_parameters + number
            coefficient[cell], offset[cell] = offset[cell], 0
    if not parameters:
        return structure
    return replace(structure, index=index, offset=offset, coefficient=coefficient)


def rivals_of(fit: FittedModel) -> Rivals:
    """The whole fit's rivals, which are searched for once."""
    return fit.once("rivals", lambda: find_rivals(fit.whole))


def find_rivals(fit: FittedModel) -> Rivals:
    ties = () if fit.search is None else fit.search.optima[1 : count_tied(fit.found[:, 0], fit)]
    # The usual case is settled without any p × p matrix.
    is_usual = fit.model.is_exploratory and fit.family.has_every_pair(fit.estimate)
    if is_usual and not ties and row_deletion_holds(fit.points.loadings[0]):
        return Rivals(Equivalents(Status.GLOBAL, proof=ANDERSON_RUBIN))
    if len(fit.names) > limits.DENSE_VARIABLES or not fit.converged:
        return Rivals(Equivalents(Status.LOCAL))
    if fit.model.is_text and fit.priors is None and fit.stated.cells.is_structural.all():
        # The table in which the fit was computed is standardised already, and serves for a proof.
        forms, signs = fit.family.forms(fit.estimate), np.ones(len(fit.values))
        computed = ModelPoint(fit.problem.scaling, fit.estimate.theta, forms, False, signs)
        if not ties and (proof := prove_unique(computed)):
            return Rivals(Equivalents(Status.GLOBAL, proof=proof))
    point, scaling = model_point(fit), fit.problem.scaling
    tied = (scaling.stated_values(one.theta)[scaling.stated.cells.is_structural] for one in ties)
    leads = list(map(point.scaling.theta_of, tied))
    equivalents, points = find_equivalents(point, QUICK, leads), [point]
    if equivalents.status == Status.AMBIGUOUS:
        points += equivalents.others
    for theta in leads:
        if all(known.distance(theta) > SAME_ESTIMATE for known in points):
            points.append(point.at(point.aligned(theta)))
    if len(points) == 1:
        return Rivals(equivalents)
    values = fit.orientation.aligned(np.array([point.values for point in points]))
    return Rivals(equivalents, tuple(points), values)


def with_unmet_rivals(fit: FittedModel) -> Array:
    """`fit.found`, with a row for each rival that no start led to."""
    n_met = count_tied(fit.found[:, 0], fit)
    n_unmet = len(rivals_of(fit).points) - n_met
    if fit.priors is not None or n_unmet <= 0:  # priors give equivalent solutions other heights
        return fit.found
    return np.insert(fit.found, n_met, np.tile([fit.found[0, 0], 0], (n_unmet, 1)), axis=0)


def notes(fit: FittedModel) -> list[str]:
    """Whether the fit is on a ridge, or one of several solutions."""
    leans_on_priors = fit.priors is not None and fit.priors.cross_loading_scale is not None
    if leans_on_priors or not fit.converged:
        return []
    rivals = rivals_of(fit)
    if rivals.equivalents.status == Status.UNIDENTIFIED:
        return [
            "Not identified: the fit is on a ridge, along which other estimates fit exactly as "
            "well."
        ]
    if rivals.points:
        return [
            f"Ambiguous: {len(rivals.points)} different solutions fit equally well, and this is "
            f"only one of them. {describe_difference(*rivals.points[:2])}"
        ]
    if (n_tied := count_tied(fit.found[:, 0], fit)) > 1:  # a saved fit keeps only their heights
        return [f"Ambiguous: {n_tied} different optima are equally high, and this is only one."]
    return []


def describe_difference(point: ModelPoint, other: ModelPoint) -> str:
    """One sentence on where two solutions disagree."""
    table = point.table
    own, others = (at.matrices.covariance(table.correlated) for at in (point, other))
    unobserved = (np.abs(own - others) > SAME_ESTIMATE) & ~np.array(point.paired)
    if unobserved.any():
        group, i, j = np.argwhere(unobserved)[0]
        near, far = np.flatnonzero(unobserved[group, j]), np.flatnonzero(unobserved[group, i])
        first, second = (display.listing(table.names[v] for v in side) for side in (near, far))
        if np.allclose(own[group][np.ix_(near, far)], -others[group][np.ix_(near, far)], atol=1e-6):
            return (
                f"The sign of {second} against {first} is not identified, because they are never "
                "observed together."
            )
        return f"They disagree on how {second} covary with {first}, which is never observed."
    gaps = np.abs(point.matrices.uniquenesses - other.matrices.uniquenesses).max(axis=0)
    if (gaps > SAME_ESTIMATE).any():
        names = display.listing(table.names[v] for v in np.flatnonzero(gaps > SAME_ESTIMATE))
        return f"They disagree on the uniquenesses of {names}."
    stated = point.scaling.stated
    cells = np.flatnonzero(differing_cells([point, other])).tolist()
    return f"They disagree on {display.listing(map(stated.describe, cells), most=6)}."


def differing_cells(points: list[ModelPoint]) -> Array:
    """True for the free cells, in the user's terms, on which these solutions disagree."""
    stated = points[0].scaling.stated
    standardized = standardized_values(stated, np.array([point.values for point in points]))
    return (np.ptp(standardized, axis=0) > SAME_ESTIMATE) & stated.is_free


def count_tied(heights: Array, fit: FittedModel) -> int:
    """How many of these log densities equal the first."""
    return int(np.sum(2 * (heights[0] - heights) <= SAME_HEIGHT * fit.data.pooled.n_obs))
