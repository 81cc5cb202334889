"""The parameter table: every cell of a model's matrices, as a function of one vector θ."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.point import Point
from fa_pymc.spec.syntax import (
    COVARIANCE,
    DEGREES_OF_FREEDOM,
    INTERCEPT,
    LOADING,
    NU,
    REGRESSION,
    THRESHOLD,
    describe,
)

FIXED = -1  # the `index` of a cell that has no parameter
SPARSE_ENTRIES = 20_000  # of a Jacobian; a smaller one is quicker to multiply as a dense matrix


class Cells(NamedTuple):
    """Places in the matrices, as parallel arrays.

    Variables are numbered with the p observed ones first, then the k factors. A loading is that
    of variable `row` on factor `column`. An intercept's or a scale factor's `column` is its `row`.
    A threshold's `column` is its number among those of variable `row`, counted from 0.
    """

    op: Array  # as the model's syntax writes it
    group: Array
    row: Array
    column: Array

    def take(self, index: Any) -> "Cells":
        return Cells(*(part[index] for part in self))

    def join(self, other: "Cells") -> "Cells":
        return Cells(*(np.concatenate(parts) for parts in zip(self, other)))

    @property
    def is_variance(self) -> Array:
        return (self.op == COVARIANCE) & (self.row == self.column)

    @property
    def is_covariance(self) -> Array:
        return (self.op == COVARIANCE) & (self.row != self.column)

    @property
    def is_structural(self) -> Array:
        """True for the cells that make μ and Σ. The others are the family's, such as thresholds."""
        return (self.op == LOADING) | (self.op == COVARIANCE) | (self.op == INTERCEPT)


class Coding(NamedTuple):
    """An equality, `weights @ values[cells] == total`, that only sets a factor's scale or origin.

    Effects coding is one. The table has the same model with the cells `held` fixed instead, and
    `Scaling.stated_values` moves the factor until the equality is true.
    """

    members: Array  # True (groups, p + k) for the factor, in the groups where it moves
    cells: Array
    weights: Array
    total: float
    held: Array
    sets_origin: bool

    def sum_at(self, values: Array) -> Array:
        return values[..., self.cells] @ self.weights


class Summands(NamedTuple):
    """Parallel arrays: cell `cell` gains `weight * θ[parameter]`."""

    cell: Array = np.arange(0)
    parameter: Array = np.arange(0)
    weight: Array = np.zeros(0)

    def take(self, index: Any) -> "Summands":
        return Summands(*(part[index] for part in self))


NO_SUMMANDS = Summands()


class TermPrior(NamedTuple):
    """`origin + unit ×` a cell has the prior `Priors.terms[key]`; with no key, it has no prior."""

    key: str | None
    is_symmetric: bool = True
    origin: float = 0.0
    unit: float = 1.0


@dataclass(frozen=True, eq=False)
class ParameterTable:
    """Cell c has the value `offset[c] + coefficient[c] * θ[index[c]]`; unlisted cells are zero.

    A fixed cell has the index FIXED and the coefficient 0, and an equality is a repeated index.
    In the data's units a free cell is just θ[index], unless a constraint such as a == 2*b + 1
    says otherwise. Offsets and coefficients also keep equalities true in those units
    while the work is done on the standardised scale.

    An equality such as a + b == c makes a cell *dependent*: it is its offset plus its `summands`.
    It is free, with the coefficient 0 and the index of one of their parameters. Every parameter
    also fills a cell that is not dependent.

    Attributes
    ----------
    groups : tuple
        The groups' labels; `(None,)` for one group.
    is_cross_loading : array
        Marks loadings that the model leaves out, and that a narrow prior frees.
    restricts_means : bool
        Whether the model says anything of the means. If not, its intercepts are all free.
    regressions : set
        The (row, column) of the loadings that the model writes as regressions.
    structural_columns : tuple
        The observed variables that the last factors represent, one each. Such a variable is its
        factor, with a loading of 1 and no residual, and the factor has its parameters.
    covariates : tuple
        Those of them that are exogenous, and taken as given.
    labels : dict
        The labels that the model gives to cells, by (op, group, row, column).
    codings : tuple
        The equalities that set factors' scales, lower orders first, and then their origins.
    term_priors : dict
        For each parameter that has a prior of its own, a `TermPrior` under one of its `places`.
    """

    names: Names
    factors: Names
    groups: Names
    cells: Cells
    index: Array
    offset: Array
    coefficient: Array
    is_cross_loading: Array
    restricts_means: bool = False
    regressions: frozenset[tuple[int, int]] = frozenset()
    structural_columns: tuple[int, ...] = ()
    covariates: tuple[int, ...] = ()
    labels: Mapping[tuple, str] = field(default_factory=dict)
    codings: tuple[Coding, ...] = ()
    summands: Summands = NO_SUMMANDS
    term_priors: Mapping[tuple, TermPrior] = field(default_factory=dict)

    @property
    def n_variables(self) -> int:
        return len(self.names)

    @property
    def n_factors(self) -> int:
        return len(self.factors)

    @property
    def n_latent(self) -> int:
        """The number of factors that represent no column. They come first."""
        return len(self.factors) - len(self.structural_columns)

    @property
    def is_nonzero(self) -> Array:
        """True for the cells that are free, or fixed at anything but zero."""
        return self.is_free | (self.offset != 0)

    @cached_property
    def is_regression(self) -> Array:
        op, _, row, column = self.cells
        found = np.zeros(len(op), dtype=bool)
        for outcome, predictor in self.regressions:
            found |= (op == LOADING) & (row == outcome) & (column == predictor)
        return found

    @cached_property
    def is_measurement(self) -> Array:
        """True for the loadings that are no regressions."""
        return (self.cells.op == LOADING) & ~self.is_regression

    @cached_property
    def is_implicit(self) -> Array:
        """True for the fixed cells that make a structural column equal to its factor."""
        return np.isin(self.cells.row, self.structural_columns) & self.cells.is_structural

    @cached_property
    def is_given(self) -> Array:
        """True for the covariates' means, variances and covariances."""
        return np.isin(self.cells.row, self.factors_of(self.covariates))

    @cached_property
    def cell_labels(self) -> list[str]:
        """Each cell's label, which is empty if it has none."""
        return [self.labels.get(place, "") for place in self.places]

    @cached_property
    def places(self) -> list[tuple]:
        """Each cell's (op, group, row, column)."""
        return list(zip(*(part.tolist() for part in self.cells)))

    @cached_property
    def term_priors_by_cell(self) -> dict[int, TermPrior]:
        places = enumerate(self.places if self.term_priors else ())
        return {cell: self.term_priors[at] for cell, at in places if at in self.term_priors}

    @property
    def cells_with_signed_priors(self) -> list[int]:
        """The cells whose own prior is not symmetric about zero."""
        return [cell for cell, prior in self.term_priors_by_cell.items() if not prior.is_symmetric]

    @cached_property
    def has_term_prior(self) -> Array:
        """True for the cells whose parameter has a prior of its own."""
        has_prior = np.zeros(self.n_parameters + 1, dtype=bool)
        has_prior[self.index[list(self.term_priors_by_cell)]] = True
        return self.is_free & has_prior[self.index]

    @cached_property
    def largest_covariances(self) -> Array:
        """The most that each covariance can be in size, if its variances are fixed; else ∞."""
        (op, group, row, column), is_variance = self.cells, self.cells.is_variance
        spreads = np.full((len(self.groups), self.n_variables + self.n_factors), np.inf)
        fixed = is_variance & ~self.is_free & (self.offset > 0)
        spreads[group[fixed], row[fixed]] = np.sqrt(self.offset[fixed])
        found, cells = np.full(len(op), np.inf), self.cells.is_covariance
        found[cells] = spreads[group[cells], row[cells]] * spreads[group[cells], column[cells]]
        return found

    def factors_of(self, columns: tuple[int, ...]) -> Array:
        """The numbers (from p) of the factors that represent these structural columns."""
        first = self.n_variables + self.n_latent
        return np.array([first + self.structural_columns.index(j) for j in columns], dtype=int)

    def given(self, means: Array, covariances: Array) -> "ParameterTable":
        """The table with the covariates' means (groups, q) and covariances (groups, q, q) fixed."""
        place = np.zeros(self.n_variables + self.n_factors, dtype=int)
        place[self.factors_of(self.covariates)] = range(len(self.covariates))
        op, group, row, column = self.cells.take(self.is_given)
        offset = self.offset.copy()
        offset[self.is_given] = np.where(
            op == INTERCEPT, means[group, place[row]], covariances[group, place[row], place[column]]
        )
        index = np.where(self.is_given, FIXED, self.index)
        coefficient = np.where(self.is_given, 0.0, self.coefficient)
        return replace(self, index=index, offset=offset, coefficient=coefficient).renumbered()

    @cached_property
    def n_parameters(self) -> int:
        return int(self.index.max(initial=FIXED)) + 1

    @cached_property
    def is_free(self) -> Array:
        return self.index != FIXED

    @cached_property
    def is_dependent(self) -> Array:
        return self.is_free & (self.coefficient == 0)

    @cached_property
    def is_in_sum(self) -> Array:
        """True for the dependent cells, and for those on whose parameters they depend."""
        return np.isin(self.index, self.summands.parameter)

    @cached_property
    def is_tied(self) -> Array:
        """True for the free cells that have no parameter to themselves."""
        is_repeated = np.bincount(self.index + 1)[self.index + 1] > 1
        return (self.is_free & is_repeated) | self.is_in_sum

    @cached_property
    def is_estimated(self) -> Array:
        """True for the free cells, and for those that are fixed only in place of a `Coding`."""
        found = self.is_free.copy()
        for coding in self.codings:
            found[coding.held] = True
        return found

    @cached_property
    def first_cells(self) -> Array:
        """For each parameter, the first cell that it fills by itself."""
        free = np.flatnonzero(self.is_free & ~self.is_dependent)
        return free[np.unique(self.index[free], return_index=True)[1]]

    @cached_property
    def reported_cells(self) -> Array:
        """The cells that give all the others: `first_cells`, and then one for each `Coding`."""
        return np.array([*self.first_cells, *(one.held[0] for one in self.codings)], dtype=int)

    def values_from_reported(self, reported: Array) -> Array:
        """Every cell's value (..., cells) on the stated scale, from those of `reported_cells`."""
        values = self.values(reported[..., : self.n_parameters])
        for position, coding in enumerate(self.codings, start=self.n_parameters):
            own, held = reported[..., [position]], self.offset[coding.held]
            values[..., coding.held] = held + own if coding.sets_origin else held * own
        return values

    @cached_property
    def correlated(self) -> Array:
        """The observed variables that have a residual covariance with another, in any group."""
        op, _, row, column = self.cells
        chosen = (op == COVARIANCE) & (row != column) & (row < self.n_variables)
        chosen &= self.is_nonzero
        return np.union1d(row[chosen], column[chosen])

    @cached_property
    def has_feedback(self) -> bool:
        """Whether, in any group, paths lead from a factor back to itself."""
        if not self.regressions:
            return False
        paths = self.arrange(self.is_nonzero).higher_order
        return bool(np.linalg.matrix_power(paths, self.n_factors).any())

    @cached_property
    def free_loadings(self) -> Array:
        """True (p, k) where the first group's Λ has a parameter."""
        return self.arrange(self.is_free).loadings[0]

    @cached_property
    def free_cells(self) -> list[tuple[Cells, Any]]:
        """Each group's free structural cells, with their Jacobian in θ (cells, q)."""
        return self._by_group(self.is_free & self.cells.is_structural)

    @cached_property
    def all_free_cells(self) -> list[tuple[Cells, Any]]:
        """`free_cells` with the family's cells too, which follow the others."""
        return self._by_group(self.is_free)

    def _by_group(self, is_chosen: Array) -> list[tuple[Cells, Any]]:
        found = []
        for group in range(len(self.groups)):
            own = np.flatnonzero(is_chosen & (self.cells.group == group))
            found.append((self.cells.take(own), self.jacobian(own)))
        return found

    def jacobian(self, cells: Array) -> Any:
        """The derivatives (cells, q) of these cells in θ, as a sparse matrix if there are many."""
        rows, own = np.nonzero(np.asarray(cells)[:, None] == self.summands.cell)
        rows = np.append(np.arange(len(cells)), rows)
        columns = np.append(self.index[cells], self.summands.parameter[own])
        weights = np.append(self.coefficient[cells], self.summands.weight[own])
        used, shape = weights != 0, (len(cells), self.n_parameters)
        if len(cells) * self.n_parameters <= SPARSE_ENTRIES:
            jacobian = np.zeros(shape)
            jacobian[rows[used], columns[used]] = weights[used]
            return jacobian
        from scipy.sparse import csr_array

        return csr_array((weights[used], (rows[used], columns[used])), shape)

    def slopes(self, parameters: Array) -> Array:
        """The derivatives (n, cells) of every cell in n of the parameters."""
        steps = 1.0 * (parameters[:, None] == np.arange(self.n_parameters))
        return replace(self, offset=np.zeros(len(self.index))).values(steps)

    @cached_property
    def structure(self) -> "ParameterTable":
        """The table without the family's cells. Those come last, and so do their parameters."""
        is_structural = self.cells.is_structural
        return self if is_structural.all() else self.take(is_structural)

    def take(self, chosen: Array) -> "ParameterTable":
        """The table of the cells where `chosen` is True."""
        summands = self.summands.take(chosen[self.summands.cell])
        return replace(
            self,
            cells=self.cells.take(chosen),
            index=self.index[chosen],
            offset=self.offset[chosen],
            coefficient=self.coefficient[chosen],
            is_cross_loading=self.is_cross_loading[chosen],
            summands=summands._replace(cell=np.cumsum(chosen)[summands.cell] - 1),
        ).renumbered()

    def joined(self, other: "ParameterTable") -> "ParameterTable":
        """The table with another's cells after its own. They share no parameter."""
        index = np.where(other.is_free, other.index + self.n_parameters, FIXED)
        return replace(
            self,
            cells=self.cells.join(other.cells),
            index=np.append(self.index, index),
            offset=np.append(self.offset, other.offset),
            coefficient=np.append(self.coefficient, other.coefficient),
            is_cross_loading=np.append(self.is_cross_loading, other.is_cross_loading),
        )

    def with_free_cells(self, cells: Cells) -> "ParameterTable":
        """The table with these cells after its own, each with a parameter to itself."""
        return self.with_cells(cells, np.arange(len(cells.op)), np.zeros(len(cells.op)))

    def with_cells(self, cells: Cells, index: Array, offset: Array) -> "ParameterTable":
        """The table with these cells after its own. `index` numbers their parameters from 0."""
        added = replace(
            self,
            cells=cells,
            index=index,
            offset=offset,
            coefficient=np.where(index == FIXED, 0.0, 1.0),
            is_cross_loading=np.zeros(len(index), dtype=bool),
        )
        return self.joined(added)

    def terms(self, cells: Cells) -> list[tuple[Any, str, Any]]:
        """Each cell's lhs, op and rhs, as the syntax writes them."""
        variables = (*self.names, *self.factors)
        terms = []
        for op, row, column in zip(cells.op.tolist(), cells.row, cells.column):
            if op == LOADING and (row, column) in self.regressions:
                terms.append((variables[row], REGRESSION, variables[column]))
            elif op == LOADING:
                terms.append((variables[column], op, variables[row]))
            elif op == THRESHOLD:
                terms.append((variables[row], op, f"t{column + 1}"))
            elif op == DEGREES_OF_FREEDOM:
                terms.append((NU, op, ""))
            else:
                terms.append((variables[row], op, "" if op == INTERCEPT else variables[column]))
        return terms

    def describe(self, cell: int | np.integer) -> str:
        """`f =~ x1`, with its group if there are several."""
        text = describe(*self.terms(self.cells.take([cell]))[0])
        if len(self.groups) == 1:
            return text
        return f"{text} in {self.groups[self.cells.group[cell]]}"

    def values(self, theta: Any) -> Any:
        """Every cell's value (..., cells) at θ (..., q), an array or a tensor."""
        if not self.n_parameters:
            return self.offset + theta.sum(axis=-1, keepdims=True)
        values = self.offset + self.coefficient * theta[..., np.maximum(self.index, 0)]
        if len(self.summands.cell):
            values = values + theta[..., self.summands.parameter] @ self._summand_weights
        return values

    def nearest_theta(self, values: Array) -> Array:
        """The θ whose cells are nearest to `values`, by least squares."""
        totals = self.sum_by_parameter((values - self.offset).T).T
        squares = self.sum_by_parameter(self.coefficient)
        theta, shared = totals / squares, np.unique(self.summands.parameter)
        if len(shared):
            slopes = self.slopes(shared)
            theta[..., shared] = totals[..., shared] @ np.linalg.inv(slopes @ slopes.T)
        return theta

    def sum_by_parameter(self, by_cell: Array) -> Array:
        """Jᵀ `by_cell` (q, ...), where J is the Jacobian of `values`."""
        free = self.is_free
        totals = np.zeros((self.n_parameters, *by_cell.shape[1:]))
        np.add.at(totals, self.index[free], (by_cell[free].T * self.coefficient[free]).T)
        cell, parameter, weight = self.summands
        if len(cell):
            np.add.at(totals, parameter, (by_cell[cell].T * weight).T)
        return totals

    def arrange(self, values: Any) -> Matrices:
        """Cell values (..., cells) as matrices (..., groups, ·). For arrays and tensors alike."""
        return Matrices(*[values[..., cell] * is_listed for cell, is_listed in self._layout])

    def matrices(self, theta: Any) -> Matrices:
        """The matrices at θ (..., q), with an axis of groups after θ's leading axes."""
        return self.arrange(self.values(theta))

    def points(self, theta: Array) -> Point:
        """Each group's `Point`, with the same leading axes as `matrices`."""
        return Reduction.of(self.matrices(theta), self.correlated).point

    def pullback(self, gradients: list[Matrices]) -> Array:
        """The gradient in θ, from that in each group's matrices."""
        entries = np.concatenate([part.ravel() for parts in zip(*gradients) for part in parts])
        listed, cells = self._listed_entries
        return self.sum_by_parameter(np.bincount(cells, entries[listed], len(self.index)))

    def renumbered(self) -> "ParameterTable":
        """The table with its parameters numbered from 0 in the same order, the family's last."""
        index = self.index + np.where(self.cells.is_structural, 0, self.n_parameters)
        kept, index[self.is_free] = np.unique(index[self.is_free], return_inverse=True)
        summands = self.summands._replace(parameter=kept.searchsorted(self.summands.parameter))
        return replace(self, index=np.where(self.is_free, index, FIXED), summands=summands)

    @cached_property
    def _summand_weights(self) -> Array:
        """(summands, cells): each one's weight, at its cell."""
        cell, _, weight = self.summands
        return weight[:, None] * (cell[:, None] == np.arange(len(self.index)))

    @cached_property
    def _layout(self) -> list[tuple[Array, Array]]:
        """For each matrix, the cell of every entry, and whether it has one at all."""
        return [(np.maximum(cell, 0), cell >= 0) for cell in self.cell_numbers]

    @cached_property
    def _listed_entries(self) -> tuple[Array, Array]:
        cells = np.concatenate([part.ravel() for part in self.cell_numbers])
        return np.flatnonzero(cells >= 0), cells[cells >= 0]

    @cached_property
    def cell_numbers(self) -> Matrices:
        """For each entry of each group's matrices, the number of its cell, or −1."""
        p, k, r = self.n_variables, self.n_factors, len(self.correlated)
        op, group, row, column = self.structure.cells
        observed, variance = row < p, self.structure.cells.is_variance
        place = np.full(p + k, -1)  # among the correlated residuals
        place[self.correlated] = np.arange(r)

        def lay_out(chosen: Array, shape: tuple[int, ...], *positions: Array) -> Array:
            entries = np.full((len(self.groups), *shape), -1)
            entries[group[chosen], *(at[chosen] for at in positions)] = np.flatnonzero(chosen)
            return entries

        loading, covariance, intercept = op == LOADING, op == COVARIANCE, op == INTERCEPT
        between_factors = lay_out(covariance & ~observed, (k, k), row - p, column - p)
        residual = covariance & ~variance & (place[row] >= 0) & (place[column] >= 0)
        between_residuals = lay_out(residual, (r, r), place[row], place[column])
        return Matrices(
            loadings=lay_out(loading & observed, (p, k), row, column - p),
            higher_order=lay_out(loading & ~observed, (k, k), row - p, column - p),
            disturbance_covariance=np.maximum(between_factors, between_factors.mT),
            uniquenesses=lay_out(variance & observed, (p,), row),
            residual_covariance=np.maximum(between_residuals, between_residuals.mT),
            intercepts=lay_out(intercept & observed, (p,), row),
            factor_intercepts=lay_out(intercept & ~observed, (k,), row - p),
        )


def pattern_table(
    pattern: Array, names: Names, factors: Names, cross_loadings: bool = False
) -> ParameterTable:
    """θ is Λ's free entries row by row, then ψ, then μ. `pattern` (p, k) is True where free."""
    p, k = pattern.shape
    rows, columns = np.nonzero(pattern | cross_loadings)
    variables = np.concatenate([np.arange(p), np.arange(p), p + np.arange(k)])
    n_parameters = len(rows) + 2 * p
    cells = Cells(
        op=np.repeat([LOADING, COVARIANCE, INTERCEPT, COVARIANCE], [len(rows), p, p, k]),
        group=np.zeros(n_parameters + k, dtype=int),
        row=np.concatenate([rows, variables]),
        column=np.concatenate([p + columns, variables]),
    )
    return ParameterTable(
        names=names,
        factors=factors,
        groups=(None,),
        cells=cells,
        index=np.concatenate([np.arange(n_parameters), np.full(k, FIXED)]),
        offset=np.repeat([0.0, 1.0], [n_parameters, k]),
        coefficient=np.repeat([1.0, 0.0], [n_parameters, k]),
        is_cross_loading=np.pad(~pattern[rows, columns], (0, 2 * p + k)),
    )
