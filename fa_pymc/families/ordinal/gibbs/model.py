"""The table on which an ordinal model's prior is stated, and the way back to the user's table.

The data do not identify a latent response's unit, so a model fixes a scale factor or a residual
variance. The prior is that of the Gaussian model for responses in a *hidden* unit, with those
residual variances free, and the unit is divided out of each draw. Responses that equalities link
share one hidden unit. They have none if the model fixes anything else in their unit, such as a
loading. Any other fixed or equal scale factor then gives a residual variance, as what the factors
leave, and the prior is conditioned on that. Nor have they one if a term's own prior is stated in
their unit. A model with such priors gives none to the residual variances that are left, since it
would distort them.

A threshold is Normal(μ, CUT_SCALE × √ψ) for its response's mean μ and residual variance ψ, given
that it is in order. If responses share it, these are the mean of μ and the geometric mean of ψ.

A *response* is an item in a group, and has the number group × p + item.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Coding
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.display import listing
from fa_pymc.families.ordinal.thresholds_and_scales import (
    cuts_of,
    family_cells,
    scaled_cuts,
    shifted_cuts,
)
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.scales import Linked, Scaling, tie_cells, unit_of
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, SCALE, THRESHOLD
from fa_pymc.spec.table import FIXED, Cells, ParameterTable, TermPrior
from fa_pymc.spec.terms import with_family_cells


class Unit(NamedTuple):
    """Responses with one hidden unit. The first has this variance in the user's table."""

    members: Array  # True (groups, p + k)
    first: int
    variance: float
    is_residual: bool  # whether that is the residual variance, or the whole


class Derived(NamedTuple):
    """Residual variances that give `responses` the variance `constants + ratios × that of others`.

    These are parallel arrays. A response's variance is always that given the covariates.
    """

    positions: Array  # in θ
    responses: Array
    others: Array
    ratios: Array
    constants: Array


@dataclass(frozen=True, eq=False)
class Responses:
    """`table` has the prior, `stated` is the user's working table, and `thresholds` has τ."""

    coding: Coding
    stated: ParameterTable
    table: ParameterTable
    thresholds: ParameterTable
    units: list[Unit]
    derived: Derived

    @classmethod
    def of(cls, stated: ParameterTable, model: FactorModel, coding: Coding) -> "Responses":
        whole = _whole_table(stated, model, coding)
        units, derived = [], []
        for linked in _linked_responses(whole, coding):
            anchors = linked.anchors(whole)
            scales = np.flatnonzero((whole.cells.op == SCALE) & (linked.powers != 0))
            is_residual = bool(whole.cells.is_variance[anchors].all())
            has_unit = len(anchors) > 0 and (is_residual or np.isin(anchors, scales).all())
            has_unit &= coding.is_ordinal[linked.members[:, : len(coding.names)].any(axis=0)].all()
            has_unit &= not linked.has_term_priors(whole)
            reference = None
            if has_unit and linked.keeps_equalities(whole):
                variance = whole.offset[anchors[0]] ** (1 if is_residual else -2)
                first = int(response_of(whole)[anchors[0]])
                units.append(Unit(linked.members, first, float(variance), is_residual))
                reference = anchors[0]
                whole = tie_cells(whole, anchors).renumbered() if is_residual else whole
            derived += _given_by_scales(whole, scales, reference)
        columns = np.reshape(derived, (-1, 5)).T
        found = Derived(*columns[:3].astype(int), *columns[3:])
        for cell in stated.term_priors_by_cell:
            if cell in found.positions or not whole.is_free[cell]:
                raise ValueError(
                    f"{whole.describe(cell)} takes no prior of its own. An ordinal item's "
                    "intercept is 0 unless the model frees it, and its residual variance follows "
                    "from the other parameters. Give priors to its loadings."
                )
        if stated.term_priors:
            left = {whole.places[cell]: TermPrior(None) for cell in found.positions}
            whole = replace(whole, term_priors={**whole.term_priors, **left})
        return cls(
            coding=coding,
            stated=stated,
            table=whole.structure,
            thresholds=whole.take(whole.cells.op == THRESHOLD),
            units=units,
            derived=found._replace(positions=whole.index[found.positions]),
        )

    @cached_property
    def variance_cells(self) -> Array:
        """The cell of each response's residual variance."""
        return _variance_cells(self.table)

    @cached_property
    def is_free(self) -> Array:
        """True (q,) for the parameters that are not derived."""
        return ~np.isin(np.arange(self.table.n_parameters), self.derived.positions)

    @cached_property
    def powers(self) -> Array:
        """(q, units): the power of each unit in each parameter."""
        cells = self.table.cells.take(self.table.first_cells)
        powers = [np.log2(unit_of(cells, np.where(one.members, 2.0, 1.0))) for one in self.units]
        return np.reshape(powers, (len(self.units), self.table.n_parameters)).T.round()

    @cached_property
    def threshold_sets(self) -> list[Array]:
        """The ordinal responses, in the sets that equal thresholds link."""
        labels, own = _components(self.thresholds), np.unique(response_of(self.thresholds))
        return [own[labels[own] == label] for label in np.unique(labels[own])]

    @cached_property
    def threshold_positions(self) -> Array:
        """The place in τ of each cut (groups, p, C + 1), or FIXED."""
        _, group, row, number = self.thresholds.cells
        positions = np.full(self.cuts(np.zeros(self.thresholds.n_parameters)).shape, FIXED)
        positions[group, row, number + 1] = self.thresholds.index
        return positions

    @cached_property
    def threshold_shares(self) -> Array:
        """(τ, responses): the weight of each response in the prior of each threshold."""
        table = self.thresholds
        shares = np.zeros((table.n_parameters, len(self.variance_cells)))
        np.add.at(shares, (table.index[table.is_free], response_of(table)[table.is_free]), 1)
        return shares / shares.sum(axis=1, keepdims=True)

    @cached_property
    def sorted_thresholds(self) -> list[Array]:
        """Places in τ (·, C − 1) for each C, of the responses that share all thresholds or none.

        Under the prior those are sorted draws from one distribution.
        """
        places = self.threshold_positions[..., 1:-1].reshape(len(self.variance_cells), -1)
        sizes = np.tile(self.coding.n_categories - 1, len(self.table.groups)).tolist()
        distinct = dict.fromkeys(tuple(own[:n].tolist()) for own, n in zip(places, sizes) if n > 0)
        uses = Counter(place for own in distinct for place in own)
        kept = [own for own in distinct if FIXED not in own and all(uses[i] == 1 for i in own)]
        return [np.array(list(own)) for _, own in groupby(sorted(kept, key=len), len)]

    def cuts(self, tau: Array) -> Array:
        """The cuts (..., groups, p, C + 1) that the free thresholds τ give."""
        return cuts_of(self.thresholds, self.thresholds.values(tau), self.coding)

    def thresholds_in(self, cuts: Array) -> Array:
        """The cells (..., ·) of `thresholds`, from the cuts (..., groups, p, C + 1)."""
        _, group, row, number = self.thresholds.cells
        return cuts[..., group, row, number + 1]

    def tau_at(self, theta: Array, multipliers: Array, centred: Array) -> Array:
        """τ at what `rescaled` gives, from the thresholds (s, ·) less their earlier means."""
        own = response_of(self.thresholds)
        means = self.table.matrices(theta).mean().reshape(len(theta), -1)
        return self.thresholds.nearest_theta(means[:, own] + multipliers[:, own] * centred)

    def threshold_prior(self, theta: Array) -> tuple[Array, Array]:
        """The μ and √ψ (s, τ) of each threshold's prior, over the responses that share it."""
        shares, means = self.threshold_shares.T, self.table.matrices(theta).mean()
        variances = self.table.values(theta)[:, self.variance_cells].clip(LEAST_VARIANCE)
        return means.reshape(len(theta), -1) @ shares, np.exp(np.log(variances) @ shares / 2)

    def variances(self, theta: Array) -> Array:
        """The responses' variances (..., groups × p), given the covariates."""
        table = self.table
        matrices = table.arrange(np.where(table.is_given, 0, table.values(theta)))
        return matrices.variances().reshape(*theta.shape[:-1], -1)

    def with_derived(self, theta: Array) -> Array:
        """θ (..., q) with the residual variances that the others give. They may be negative."""
        (positions, own, others, ratios, constants), theta = self.derived, theta.copy()
        variances = self.variances(theta)
        theta[..., positions] += constants + ratios * variances[..., others] - variances[..., own]
        return theta

    def rescaled(self, theta: Array, multipliers: Array) -> tuple[Array, Array]:
        """θ with its units multiplied (..., units), and each response's multiplier (..., ·)."""
        logs, p = np.log(multipliers), len(self.coding.names)
        shape = len(self.units), len(self.variance_cells)
        members = np.reshape([unit.members[:, :p] for unit in self.units], shape)
        return theta * np.exp(logs @ self.powers.T), np.exp(logs @ members)

    def as_stated(self, theta: Array, centred_cuts: Array) -> tuple[Array, Array]:
        """The θ of `stated` and its cuts, from θ and the cuts less their responses' means."""
        values, variances = self.table.values(theta), self.variances(theta)
        units = np.ones((*centred_cuts.shape[:-2], len(_columns(self.table))))
        for members, first, variance, is_residual in self.units:
            own = values[..., self.variance_cells[first]] if is_residual else variances[..., first]
            units[..., members] = np.sqrt(variance / own)[..., None]
        theta = self.stated.nearest_theta(values * unit_of(self.table.cells, units))
        cuts = scaled_cuts(centred_cuts, units[..., : len(self.coding.names), None])
        return theta, shifted_cuts(cuts, self.stated.matrices(theta).mean())

    def from_zero_covariates(
        self, scaling: Scaling, theta: Array, cuts: Array
    ) -> tuple[Array, Array]:
        """What `as_stated` gives, with intercepts of 0 where the covariates are 0, not centred."""
        table = self.stated
        if scaling.centers is None or table.restricts_means:
            return theta, cuts
        is_held = (table.cells.op == INTERCEPT) & np.isin(
            table.cells.row, self.thresholds.cells.row
        )
        moves = scaling.stated_values(theta) * is_held
        theta = table.nearest_theta(table.values(theta) - moves)
        return theta, shifted_cuts(cuts, -table.arrange(moves).intercepts)


def _whole_table(stated: ParameterTable, model: FactorModel, coding: Coding) -> ParameterTable:
    """The table with its thresholds and every scale factor, and with the zero intercepts fixed."""
    text = model.as_text(stated.names, coding.n_categories)
    whole = with_family_cells(stated, family_cells(stated, coding), text)
    if stated.restricts_means:
        return whole
    items = np.flatnonzero(coding.is_ordinal)
    whole = whole.with_free_cells(Cells(np.full(len(items), SCALE), 0 * items, items, items))
    is_scale = whole.cells.op == SCALE
    is_held = is_scale | (whole.cells.op == INTERCEPT) & np.isin(whole.cells.row, items)
    return replace(
        whole,
        index=np.where(is_held, FIXED, whole.index),
        offset=np.where(is_held, 1.0 * is_scale, whole.offset),
        coefficient=np.where(is_held, 0.0, whole.coefficient),
    ).renumbered()


def _columns(table: ParameterTable) -> Array:
    """The column that each variable or factor (p + k,) is; −1 for a latent factor."""
    return np.array([*range(table.n_variables), *[-1] * table.n_latent, *table.structural_columns])


def response_of(table: ParameterTable, variables: Array | None = None) -> Array:
    """The response of each cell's row, or of these `variables`; negative for a latent factor."""
    column = _columns(table)[table.cells.row if variables is None else variables]
    return np.where(column < 0, -1, table.cells.group * table.n_variables + column)


def _variance_cells(table: ParameterTable) -> Array:
    cells = np.flatnonzero(table.cells.is_variance & ~table.is_implicit)
    responses = response_of(table)[cells]
    return cells[responses >= 0][np.argsort(responses[responses >= 0])]


def _components(table: ParameterTable) -> Array:
    """A label for each response, which is the same for those that share a parameter."""
    cells = np.flatnonzero(table.is_free)
    pairs = np.array([cells, table.first_cells[table.index[cells]]])
    partners = np.where(table.cells.op == COVARIANCE, table.cells.column, table.cells.row)
    edges = np.hstack([response_of(table)[pairs], response_of(table, partners)[pairs]])
    edges, size = edges[:, (edges >= 0).all(axis=0)], len(table.groups) * table.n_variables
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(size, size))
    return connected_components(graph, directed=False)[1]


def _linked_responses(whole: ParameterTable, coding: Coding) -> list[Linked]:
    """The sets that must change their unit together, and that have an ordinal item."""
    labels, columns = _components(whole).reshape(-1, whole.n_variables), _columns(whole)
    found = []
    for label in np.unique(labels[:, coding.is_ordinal]):
        members = (labels[:, columns] == label) & (columns >= 0)
        powers = np.log2(unit_of(whole.cells, np.where(members, 2.0, 1.0))).round().astype(int)
        found.append(Linked(members, powers))
    return found


def _given_by_scales(whole: ParameterTable, scales: Array, reference: int | None) -> list[tuple]:
    """Rows of `Derived`, with cells for positions. The `reference` cell sets a hidden unit."""
    responses, variance_cells, found = response_of(whole), _variance_cells(whole), []
    for cell in scales:
        own, scale = responses[cell], whole.offset[cell]
        variance = variance_cells[own]
        other = whole.first_cells[whole.index[cell]] if whole.is_free[cell] else reference
        is_zero = not whole.is_nonzero[variance]
        is_taken = not whole.is_free[variance] or whole.is_tied[variance]
        if is_zero or (
            other != cell and (is_taken or whole.cells.row[variance] >= whole.n_variables)
        ):
            raise ValueError(
                f"There is no posterior with {listing(map(whole.describe, (cell, variance)))} as "
                "the model states them. A residual variance must be above 0. The scale factor must "
                "be free if the item predicts other variables, or if its residual variance is "
                "fixed or constrained equal. To free it, pass parameterization='theta'."
            )
        if other is None:
            found.append((variance, own, own, 0, scale**-2))
        elif other != cell:
            ratio = 1 if whole.is_free[cell] else (whole.offset[other] / scale) ** 2
            found.append((variance, own, responses[other], ratio, 0))
    return found
