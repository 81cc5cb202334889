"""Changing the units of a table's variables, and the way in which its factors get theirs.

The syntax sets a factor's scale by its first loading. That is a poor way to compute: if the loading
is near zero, the others run to infinity and cannot change sign. So the work is done in a table of
the same model with standardised variables and, wherever the constraints allow it, factors of
variance 1. Results go back to the stated scale afterward.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.syntax import COVARIANCE, DEGREES_OF_FREEDOM, INTERCEPT, LOADING, SCALE
from fa_pymc.spec.table import FIXED, Cells, Coding, ParameterTable, Summands, TermPrior

ROUNDING = 1e-10  # relative to the terms of a sum, below which they have cancelled
LEAST_SCALE_SHARE = 1e-12  # of a variance: it stands for the zero share of an infinite one
TYPICAL_LOADING = 0.7  # on a factor's best indicator, this keeps the factor's variance near 1


def unit_of(cells: Cells, units: Array) -> Array:
    """What multiplies each cell (..., cells) if the variables are multiplied by `units`.

    `units` is (..., groups, p + k).
    """
    op, group, row, column = cells
    is_loading, is_covariance = op == LOADING, op == COVARIANCE
    of_row = np.where(op == DEGREES_OF_FREEDOM, 1.0, units[..., group, row])
    of_row = np.where(op == SCALE, 1 / of_row, of_row)
    of_column = units[..., group, np.where(is_loading | is_covariance, column, row)]
    return np.where(
        is_loading, of_row / of_column, np.where(is_covariance, of_row * of_column, of_row)
    )


def standard_deviations(table: ParameterTable, values: Array) -> Array:
    """The model-implied standard deviation (..., groups, p + k) of each variable and factor."""
    matrices = table.arrange(values)
    of_factors = np.linalg.diagonal(matrices.factor_covariance())
    variances = np.concatenate([matrices.variances(), of_factors], axis=-1)
    return np.sqrt(np.where(variances > 0, variances, 1.0))


def with_variances(table: ParameterTable, values: Array) -> Array:
    """The cells with variances in place of a t's scales, which are smaller by (ν − 2)/ν.

    Covariates have variances already. If ν ≤ 2 the others are infinite, and come out very large.
    """
    is_nu = table.cells.op == DEGREES_OF_FREEDOM
    if not is_nu.any():
        return values
    is_scale = (table.cells.op == COVARIANCE) & ~table.is_given
    return np.where(is_scale, values / scale_share(values[..., is_nu]), values)


def with_scales(table: ParameterTable, values: Array, nu: Array | None = None) -> Array:
    """The converse of `with_variances`: covariates' variances shrink to match a t's scales.

    Only then can the two be added. `nu` (..., 1) is needed if the table has no cell for it.
    """
    nu = values[..., table.cells.op == DEGREES_OF_FREEDOM] if nu is None else nu
    if not (table.covariates and nu.size):
        return values
    is_variance = (table.cells.op == COVARIANCE) & table.is_given
    return np.where(is_variance, values * scale_share(nu), values)


def spread_ratios(variances: Array, others: Array) -> Array:
    """The ratios of the standard deviations; 1 where the other variance is zero."""
    return np.sqrt(np.divide(variances, others, out=np.ones_like(variances), where=others > 0))


def scale_share(nu: Any, xp: Any = np) -> Any:
    """A t distribution's scale as a share of its variance."""
    return xp.maximum(1 - 2 / xp.maximum(nu, 2), LEAST_SCALE_SHARE)


def standardized_values(table: ParameterTable, values: Array) -> Array:
    """The cells with every variance 1, and each covariance as the correlation of its own kind."""
    op, group, row, column = table.cells
    if table.covariates:  # a t's scales cannot be added to their variances
        values = with_variances(table, values)
    spreads = standard_deviations(table, values)
    own = np.zeros_like(spreads)  # of residuals and disturbances
    variance = table.cells.is_variance
    own[..., group[variance], row[variance]] = np.sqrt(np.abs(values[..., variance]))
    own = np.where(own > 0, own, 1.0)
    is_covariance = (op == COVARIANCE) & (row != column)
    units = np.where(is_covariance, unit_of(table.cells, own), unit_of(table.cells, spreads))
    return np.where(op == SCALE, 1.0, values / units)  # a scale factor leaves out any covariates


def bottom_up(table: ParameterTable) -> list[int]:
    """The factors' numbers (from p), each after the factors that are its indicators."""
    _, _, row, column = table.cells
    p = table.n_variables
    below: dict[int, set[int]] = {p + i: set() for i in range(table.n_factors)}
    for cell in np.flatnonzero(table.is_measurement & (row >= p)):
        below[int(column[cell])].add(int(row[cell]))
    return list(TopologicalSorter(below).static_order() if any(below.values()) else below)


@dataclass(frozen=True, eq=False)
class Linked:
    """Factors, in their groups, that equal loadings force to change scale or sign together.

    Multiplying them by d multiplies cell c by d ** powers[c].
    """

    members: Array  # True (groups, p + k)
    powers: Array  # (cells,)

    def keeps_equalities(self, table: ParameterTable, only_sign: bool = False) -> bool:
        powers = self.powers % 2 if only_sign else self.powers
        free = table.is_free
        if (powers[free & (table.offset != 0)] != 0).any():  # as in a == b + 1
            return False
        cells, firsts = _equal_cells(table)
        return bool((powers[cells] == powers[firsts]).all())

    def anchors(self, table: ParameterTable) -> Array:
        """The fixed cells that a change of their scale would change."""
        return np.flatnonzero(~table.is_free & (table.offset != 0) & (self.powers != 0))

    def rescale(self, values: Array, anchor: int, target: float) -> None:
        """Multiply these factors in `values` (..., cells), so that one cell has its `target`."""
        ratio, cells = values[..., [anchor]] / target, np.flatnonzero(self.powers)
        size = np.maximum(np.abs(ratio), LEAST_VARIANCE) ** (-1 / self.powers[anchor])
        values[..., cells] *= np.copysign(size, ratio) ** self.powers[cells]

    def can_change_sign(self, table: ParameterTable) -> bool:
        is_odd = self.powers[self.anchors(table)] % 2 == 1
        return self.keeps_equalities(table, only_sign=True) and not is_odd.any()

    def has_term_priors(self, table: ParameterTable) -> bool:
        """Whether a change of their scale would change a parameter that has a prior of its own."""
        return bool(self.powers[table.has_term_prior].any())

    def has_signed_priors(self, table: ParameterTable) -> bool:
        """Whether their reversal would change the sign of a term whose prior is asymmetric."""
        return any(self.powers[cell] % 2 for cell in table.cells_with_signed_priors)

    def own_loadings(self, table: ParameterTable) -> Array:
        """The cells of the loadings on these factors."""
        return np.flatnonzero(table.is_measurement & (self.powers == -1))


def _equal_cells(table: ParameterTable) -> tuple[Array, Array]:
    """Each free cell beside its parameter's first cell; a dependent one, once for each summand."""
    cells = np.append(np.flatnonzero(table.is_free), table.summands.cell)
    return cells, table.first_cells[np.append(table.index[table.is_free], table.summands.parameter)]


def linked_factors(table: ParameterTable, by_means: bool = False) -> list[Linked]:
    """Every factor of every group, in sets; lower orders first.

    `by_means` also links a factor's groups if its mean is fixed in some and free in others. It
    then has one scale for them all, even if its loadings are all fixed.
    """
    op, group, row, column = table.cells
    size = table.n_variables + table.n_factors
    label = np.arange(len(table.groups) * size).reshape(-1, size)
    cells, firsts = _equal_cells(table)
    for cell, first in zip(cells[cells != firsts], firsts[cells != firsts]):
        if table.is_measurement[cell] and table.is_measurement[first]:
            label[label == label[group[cell], column[cell]]] = label[group[first], column[first]]
    for factor in range(table.n_variables, size) if by_means else ():
        is_free = table.is_free[(op == INTERCEPT) & (row == factor)]
        if is_free.any() and not is_free.all():
            label[np.isin(label, label[:, factor])] = label[0, factor]
    # A cell scales with its row's variable, and perhaps with its column's or against it.
    has_column = (op == LOADING) | (op == COVARIANCE)
    of_row, of_column = label[group, row], label[group, np.where(has_column, column, row)]
    row_power = 1 - (op == DEGREES_OF_FREEDOM) - 2 * (op == SCALE)
    column_power = has_column - 2 * (op == LOADING)
    return [
        Linked(label == one, row_power * (of_row == one) + column_power * (of_column == one))
        for one in dict.fromkeys(label[:, bottom_up(table)].T.ravel().tolist())
    ]


def reversible_factors(table: ParameterTable) -> list[Linked]:
    """The sets of factors whose reversal changes neither the model nor its prior."""
    found = [one for one in linked_factors(table) if one.can_change_sign(table)]
    return [one for one in found if not one.has_signed_priors(table)]


def standardized_term_priors(
    table: ParameterTable, units: Array, origins: Array
) -> dict[tuple, TermPrior]:
    """A stated table's `term_priors`, for its working table with these `units` and `origins`."""
    unit = unit_of(table.cells, units)
    return {
        table.places[cell]: prior._replace(origin=float(origins[cell]), unit=float(unit[cell]))
        for cell, prior in table.term_priors_by_cell.items()
    }


@dataclass(frozen=True, eq=False)
class Scaling:
    """A table in the user's terms, `stated`, beside the same model's `working` table.

    Both list the same cells. `units` (groups, p + k) and `origins` (cells,) undo the
    standardisation; `released` has the factors whose scale `working` sets in another way, each
    with the cell that sets it in `stated`. In place of a t distribution's ν, `working` has 1/ν, in
    which the likelihood stays curved as the tails get lighter. `centers` (k,) are subtracted from
    the structural columns' factors in `working`, if the free intercepts can make up for that.
    """

    stated: ParameterTable
    working: ParameterTable
    units: Array
    origins: Array
    released: tuple[tuple[Linked, int], ...] = ()
    is_growth: Array | bool = False  # (p + k,): True for the growth factors
    centers: Array | None = None

    @classmethod
    def standardize(
        cls,
        table: ParameterTable,
        center: Array,
        scale: Array,
        has_growth: bool = True,
        for_score_tests: bool = False,
    ) -> "Scaling":
        """The scaling for the variables `(x - center) / scale`, with the factors as stated.

        Without `has_growth`, no factor counts as a growth factor, as in files of format 2.
        `for_score_tests` keeps centring from moving equal intercepts, which would change the tests.
        """
        cells, is_growth = table.cells, _is_growth_factor(table) & has_growth
        units = np.tile(_variable_units(table, scale, is_growth), (len(table.groups), 1))
        origins = np.where(
            cells.op == INTERCEPT, np.pad(center, (0, table.n_factors))[cells.row], 0
        )
        unit, centers = unit_of(cells, units), _centers(table, center, not for_score_tests)
        if centers is not None:  # each such column is now its centre plus its factor
            origins[table.is_implicit] = 0
            is_mean = (cells.op == INTERCEPT) & table.is_given & ~table.is_free
            origins[is_mean] = centers[cells.row[is_mean] - table.n_variables]
        # Each parameter becomes the standardised value of its first cell.
        first = np.arange(len(unit))
        first[table.is_free] = table.first_cells[table.index[table.is_free]]
        offset = (table.values(origins[table.first_cells]) - origins) / unit
        offset = _with_reciprocal_nu(table, offset)
        cell, parameter, weight = table.summands
        working = replace(
            table,
            offset=offset,
            coefficient=table.coefficient * unit[first] / unit,
            summands=Summands(
                cell, parameter, weight * unit[table.first_cells[parameter]] / unit[cell]
            ),
            term_priors=standardized_term_priors(table, units, origins),
        )
        return cls(table, working, units, origins, is_growth=is_growth, centers=centers)

    @classmethod
    def of_free_loadings(cls, table: ParameterTable, center: Array, scale: Array) -> "Scaling":
        """What `standardize` gives for an exploratory model, whose table it leaves as it is."""
        cells, k = table.cells, table.n_factors
        origins = np.zeros(len(cells.op))
        origins[cells.op == INTERCEPT] = center
        working = replace(table, offset=_with_reciprocal_nu(table, table.offset))
        return cls(table, working, np.append(scale, np.ones(k))[None], origins)

    @cached_property
    def structure(self) -> "Scaling":
        """The same for the tables without the family's cells."""
        size = len(self.stated.structure.index)
        return replace(
            self,
            stated=self.stated.structure,
            working=self.working.structure,
            origins=self.origins[:size],
            released=tuple(
                (replace(linked, powers=linked.powers[:size]), anchor)
                for linked, anchor in self.released
            ),
        )

    def with_free_markers(
        self, strengths: Array | None = None, by_means: bool = False
    ) -> "Scaling":
        """The scaling with each factor's scale set by its variance, where the constraints allow.

        A factor that loads on another has only its disturbance's variance to fix, and that may
        be zero at the maximum likelihood. Given rough loadings as `strengths` (cells,), such a
        factor is scaled by its strongest indicator instead, and a growth factor keeps its scale:
        if its variance is zero, its mean is infinitely many standard deviations.

        So does a factor on whose scale a term's prior is stated.
        """
        table, released = self.working, []
        for linked in reversed(linked_factors(table, by_means)):
            anchors = linked.anchors(table)
            if len(set(linked.powers[anchors])) != 1 or not linked.keeps_equalities(table):
                continue
            if linked.members[:, table.n_variables + table.n_latent :].any():
                continue  # a structural column keeps its own scale
            if linked.has_term_priors(table):
                continue
            if strengths is not None and (linked.members & self.is_growth).any():
                continue
            is_dependent = ((table.cells.op == LOADING) & (linked.powers == 1)).any()
            freed = tie_cells(table, anchors)
            if is_dependent and strengths is not None:
                options = linked.own_loadings(table)
                options = options[np.argsort(-np.abs(strengths[options]), kind="stable")]
                value = TYPICAL_LOADING
            else:
                options, value = np.flatnonzero(table.cells.is_variance & (linked.powers == 2)), 1.0
            options = options[freed.is_free[options]]
            if len(options) and options[0] not in anchors and linked.powers[anchors[0]] in (-1, 2):
                table = fix_parameter(freed, options[0], value)
                released.append((linked, int(anchors[0])))
        return replace(self, working=table, released=tuple(reversed(released)))

    def stated_values(self, theta: Array) -> Array:
        """The cells (..., cells) on the stated scale and in the data's units."""
        values = self.working.values(theta) * unit_of(self.stated.cells, self.units) + self.origins
        for linked, anchor in self.released:
            linked.rescale(values, anchor, self.stated.offset[anchor])
        values = _with_reciprocal_nu(self.stated, values)
        values = np.where(self.stated.is_free, values, self.stated.offset)
        if self.centers is not None:
            values = values + self._shift_of_intercepts(values)
        return _recoded(self.stated, values, self.stated.codings)

    def theta_of(self, values: Array) -> Array:
        """The inverse of `stated_values`, for cells (cells,) or (s, cells)."""
        values = _recoded(self.stated, values, _codings_as_held(self.stated))
        if self.centers is not None:
            values = values - self._shift_of_intercepts(values)
        values = (values - self.origins) / unit_of(self.stated.cells, self.units)
        for linked, _ in self.released:
            anchor = linked.anchors(self.working)[0]
            linked.rescale(values, anchor, self.working.offset[anchor])
        return self.working.nearest_theta(_with_reciprocal_nu(self.stated, values))

    def centred_matrices(self, values: Array) -> Matrices:
        """The same μ and Σ, without the means that factors get from their predictors' centres."""
        matrices = self.stated.arrange(values)
        if self.centers is None:
            return matrices
        moves = _moves_of_origins(self.stated, matrices, self.centers)
        return matrices._replace(
            intercepts=matrices.intercepts + np.matvec(matrices.loadings, moves),
            factor_intercepts=matrices.factor_intercepts
            - moves
            + np.matvec(matrices.higher_order, moves),
        )

    def _shift_of_intercepts(self, values: Array) -> Array:
        """What each intercept (..., cells) gains by those moves δ: its own δ, less Bδ."""
        assert self.centers is not None
        table = self.stated
        moves = _moves_of_origins(table, table.arrange(values), self.centers)
        return np.where(table.is_free, _intercept_gains(table, values, moves), 0)

    @cached_property
    def open_signs(self) -> list[Linked]:
        """The factors whose signs the stated model does not identify."""
        return reversible_factors(self.stated)


def _moves_of_origins(table: ParameterTable, matrices: Matrices, centers: Array) -> Array:
    """What each factor's mean (..., groups, k) gains once the columns are not centred.

    A factor moves with its predictors, unless its own intercept takes that up. If it has one in
    the later groups alone, it moves there as in the first, so that equal intercepts stay equal.
    """
    has_own = has_own_intercept(table)[:, table.n_variables :]
    effects = np.linalg.inv(np.eye(table.n_factors) - ~has_own[..., None] * matrices.higher_order)
    in_first = np.matvec(effects[..., :1, :, :], centers)
    return np.matvec(effects, centers + (has_own & ~has_own[0]) * in_first)


def _intercept_gains(table: ParameterTable, values: Array, moves: Array) -> Array:
    """What each cell (..., cells) gains if the factors' means gain `moves`, and μ stays."""
    (op, group, row, _), matrices = table.cells, table.arrange(values)
    of_factors = moves - np.matvec(matrices.higher_order, moves)
    gains = np.concatenate([-np.matvec(matrices.loadings, moves), of_factors], axis=-1)
    return np.where(op == INTERCEPT, gains[..., group, row], 0)


def coding_units(table: ParameterTable, values: Array) -> Array:
    """What the table's codings have multiplied each factor by (groups, p + k), at these cells."""
    units = np.ones((len(table.groups), table.n_variables + table.n_factors))
    for coding in table.codings:
        if not coding.sets_origin:
            cell = coding.held[0]
            units[coding.members] = (
                table.offset[cell] * unit_of(table.cells, units)[cell] / values[cell]
            )
    return units


def _recoded(table: ParameterTable, values: Array, codings: Sequence[Coding]) -> Array:
    """The cells (..., cells) with the same μ and Σ at which these equalities hold."""
    for coding in codings:
        if not coding.sets_origin:
            ratio = coding.sum_at(values)[..., None, None] / coding.total
            values = values * unit_of(table.cells, np.where(coding.members, ratio, 1.0))
    if not (origins := [coding for coding in codings if coding.sets_origin]):
        return values
    gains, slopes = origin_slopes(table, values, origins)
    gaps = np.stack([coding.total - coding.sum_at(values) for coding in origins], axis=-1)
    return values + np.vecmat(np.linalg.solve(slopes, gaps[..., None])[..., 0], gains)


def origin_slopes(
    table: ParameterTable, values: Array, codings: Sequence[Coding]
) -> tuple[Array, Array]:
    """What the cells (..., n, cells) and the n sums (..., n, n) gain as each origin moves."""
    moves = [1.0 * coding.members[:, table.n_variables :] for coding in codings]
    gains = np.stack([_intercept_gains(table, values, move) for move in moves], axis=-2)
    return gains, np.stack([coding.sum_at(gains) for coding in codings], axis=-2)


def _codings_as_held(table: ParameterTable) -> list[Coding]:
    """The equalities that undo the table's codings."""
    return [
        one._replace(cells=one.held[:1], weights=np.ones(1), total=table.offset[one.held[0]])
        for one in table.codings
    ]


def _with_reciprocal_nu(table: ParameterTable, values: Array) -> Array:
    """The cells (..., cells) with 1/ν for ν, or the reverse. The zero offset of a free ν stays."""
    is_nu = table.cells.op == DEGREES_OF_FREEDOM
    if not is_nu.any():
        return values
    return np.divide(1, values, out=values.copy(), where=is_nu & (values != 0))


def has_own_intercept(table: ParameterTable) -> Array:
    """True (groups, p + k) where an intercept is free and equals no other, or is a covariate's."""
    op, group, row, _ = table.cells
    is_own = table.is_free & ~table.is_tied
    chosen = (op == INTERCEPT) & (is_own | table.is_given | table.is_implicit)
    found = np.zeros((len(table.groups), table.n_variables + table.n_factors), dtype=bool)
    found[group[chosen], row[chosen]] = True
    return found


def _centers(table: ParameterTable, center: Array, moves_equal_intercepts: bool) -> Array | None:
    """The factors' `Scaling.centers`; None if there are none, or centring would change the model.

    A covariate such as the year has a mean of many standard deviations. Uncentred, its slope and
    the intercepts would be almost collinear, and the intercepts' prior would bear on the slope.
    But an intercept's own prior is stated for columns that are not centred.
    """
    if not table.structural_columns or table.has_term_prior[table.cells.op == INTERCEPT].any():
        return None
    has_own, (op, group, row, _) = has_own_intercept(table), table.cells
    if not has_own[:, table.n_variables + table.n_latent :].all():
        return None
    # Whether the intercepts can make up for centring shows at generic values.
    rng = np.random.default_rng(0)
    values = table.values(rng.uniform(0.5, 1, table.n_parameters))
    shifts = np.append(np.zeros(table.n_latent), rng.uniform(1, 2, len(table.structural_columns)))
    try:
        moves = _moves_of_origins(table, table.arrange(values), shifts)
    except np.linalg.LinAlgError:
        raise ValueError("A feedback loop's fixed paths make I − B singular. Free one.") from None
    gains = _intercept_gains(table, values, moves)
    allowed = table.values(gains[table.first_cells]) - table.offset if moves_equal_intercepts else 0
    is_restricted = (op == INTERCEPT) & ~has_own[group, row]
    if (np.abs(gains - allowed)[is_restricted] > ROUNDING * np.abs(gains).max()).any():
        return None
    return np.append(np.zeros(table.n_latent), center[list(table.structural_columns)])


def _is_growth_factor(table: ParameterTable) -> Array:
    """True (p + k,) for the factors with a free mean and several fixed loadings that are not 0."""
    op, group, row, column = table.cells
    size = table.n_variables + table.n_factors
    has_free_mean = np.isin(np.arange(size), row[(op == INTERCEPT) & table.is_free])
    is_fixed_loading = table.is_measurement & (group == 0) & ~table.is_free & (table.offset != 0)
    return has_free_mean & (np.bincount(column[is_fixed_loading], minlength=size) > 1)


def _variable_units(table: ParameterTable, scale: Array, is_growth_factor: Array) -> Array:
    """A rough standard deviation (p + k,) for each variable, from the values that are fixed."""
    op, _, row, column = table.cells
    units = np.concatenate([scale, np.ones(table.n_factors)])
    fixed = (~table.is_free | table.is_dependent) & (table.offset != 0)  # as in a + b + c == 3
    for factor in bottom_up(table):
        variances = np.flatnonzero(
            fixed & (op == COVARIANCE) & (row == factor) & (column == factor)
        )
        markers = np.flatnonzero(fixed & table.is_measurement & (column == factor))
        markers = markers[np.argsort(table.is_free[markers], kind="stable")]
        if factor >= table.n_variables + table.n_latent:  # a structural column's factor
            units[factor] = units[row[markers[0]]]
        elif len(markers):
            # The first of a growth factor's loadings may be a hundredth of its last.
            largest = np.argmax(np.abs(table.offset[markers]))
            marker = markers[largest if is_growth_factor[factor] else 0]
            units[factor] = TYPICAL_LOADING * units[row[marker]] / abs(table.offset[marker])
        elif len(variances):
            units[factor] = np.sqrt(abs(table.offset[variances[0]]))
    return units


def tie_cells(table: ParameterTable, cells: Array) -> ParameterTable:
    """The table with these fixed cells free, but still in the same ratios to each other."""
    index, offset, coefficient = table.index.copy(), table.offset.copy(), table.coefficient.copy()
    index[cells], offset[cells] = table.n_parameters, 0
    coefficient[cells] = table.offset[cells] / table.offset[cells[0]]
    return replace(table, index=index, offset=offset, coefficient=coefficient)


def fix_parameter(table: ParameterTable, cell: int, value: float) -> ParameterTable:
    """The table with this cell held at `value`, and so any that share its parameter."""
    if not len(table.summands.cell):  # the usual case, in which its cells depend on nothing else
        is_fixed, held = table.index == table.index[cell], value - table.offset[cell]
        return replace(
            table,
            index=np.where(is_fixed, FIXED, table.index),
            offset=table.offset + is_fixed * (table.coefficient / table.coefficient[cell] * held),
            coefficient=np.where(is_fixed, 0.0, table.coefficient),
        ).renumbered()
    is_own = 1.0 * (np.arange(len(table.index)) == cell)
    return with_equality(table, table.sum_by_parameter(is_own), value - table.offset[cell])


def with_equality(table: ParameterTable, weights: Array, total: float) -> ParameterTable:
    """The table in which `weights @ θ == total`. The others then give one of the parameters."""
    # The last one goes; but variances stay if they can, since a parameter's bound is the simplest.
    used = np.flatnonzero(weights)
    variances = set(table.index[table.cells.is_variance].tolist())
    gone = max(used, key=lambda one: (one not in variances, one))
    cells = np.flatnonzero((table.index == gone) | table.is_dependent)
    parameters = np.union1d(used, table.summands.parameter)
    before = table.slopes(parameters)[:, cells].T
    shares = before[:, parameters == gone] / weights[gone]
    slopes = before - shares * weights[parameters]
    slopes[np.abs(slopes) <= ROUNDING * np.abs(before)] = 0

    index, offset, coefficient = table.index.copy(), table.offset.copy(), table.coefficient.copy()
    offset[cells] += shares[:, 0] * total
    n_summands, largest = np.count_nonzero(slopes, axis=1), np.abs(slopes).argmax(axis=1)
    index[cells] = np.where(n_summands, parameters[largest], FIXED)
    # Bounds and priors take a variance or covariance for a positive multiple of its parameter.
    is_multiple = (offset[cells] == 0) & (slopes.sum(axis=1) > 0)
    has_covariance = np.isin(index[cells], index[table.cells.op == COVARIANCE])
    is_dependent = (n_summands > 1) | (has_covariance & ~is_multiple)
    coefficient[cells] = np.where(is_dependent, 0, slopes.sum(axis=1))
    rows, columns = np.nonzero(slopes * is_dependent[:, None])
    summands = Summands(cells[rows], parameters[columns], slopes[rows, columns])
    return replace(
        table, index=index, offset=offset, coefficient=coefficient, summands=summands
    ).renumbered()
