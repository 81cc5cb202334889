"""The prior over a table's parameters: which prior each one gets.

It is stated on a form of the parameters that singles out no group.
A table measures a factor from the first group: there its mean is 0 and its variance 1. A prior on
θ would therefore depend on which group comes first. Three changes of variables, each from a vector
(..., q) to another, lead from θ to a vector u on which the order of the groups has no bearing.

1. **Scale.** Factors that equal loadings link are rescaled, so that their variances have the
   geometric mean 1. Each free variance among them is replaced by its log ratio to the fixed one.
2. **Origin.** Each intercept becomes the variable's mean where the factors are at their average
   over the groups.
3. **Contrasts.** What has one value for each group becomes its average, unless the table fixes
   that, and Helmert's contrasts. These are orthonormal, so another order of the groups only
   rotates them, and independent normal priors on them stay as they are.

A parameter that has a prior of its own takes part in none of these, and its factors keep their
scale. Covariances pass through unchanged too, since their prior is on correlations. Vectors are
arrays, or tensors if `library` is `pytensor.tensor`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import helmert

from fa_pymc.data.arrays import Array
from fa_pymc.optimize.boundary import CovarianceBlock, covariance_blocks
from fa_pymc.spec.priors import (
    FACTOR_MEAN_SPREAD,
    INTERCEPT_SPREAD,
    LKJ,
    LOG_VARIANCE_SPREAD,
    Normal,
    Prior,
    Priors,
)
from fa_pymc.spec.scales import Linked, linked_factors
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.tabulated import Rescaled, Tabulated

UNUSED = -1  # in place of a position, in a product of fewer entries than the longest
COMPLEX_STEP = 1e-30  # f(x + ih) has the imaginary part h f′(x), with no rounding from a difference

type Term = tuple[int, float, tuple[int, ...]]  # a target, a coefficient, and what it multiplies


class Rescaling(NamedTuple):
    """Takes the log of each of `variances`, and multiplies x by exp(`powers` · those logs)."""

    variances: Array  # (r,): positions
    powers: Array  # (q, r): 0 in the rows of the variances themselves

    def apply(self, x: Any, library: Any) -> Any:
        logs = library.log(x[..., self.variances])
        rescaled = x * library.exp(logs @ self.powers.T)
        return _incremented(rescaled, self.variances, logs - x[..., self.variances])

    def undo(self, x: Any, library: Any) -> Any:
        logs = x[..., self.variances]
        rescaled = x / library.exp(logs @ self.powers.T)
        return _incremented(rescaled, self.variances, library.exp(logs) - logs)

    def pullback(self, x: Array, gradient: Array) -> Array:
        variances = x[..., self.variances]
        pulled = gradient * np.exp(np.log(variances) @ self.powers.T)
        in_logs = gradient[..., self.variances] + (pulled * x) @ self.powers
        pulled[..., self.variances] = in_logs / variances
        return pulled


class Polynomial(NamedTuple):
    """Adds to each `x[targets[t]]` the product of `coefficients[t]` and the `x[positions[t]]`."""

    targets: Array  # (terms,)
    coefficients: Array  # (terms,)
    positions: Array  # (terms, degree)

    @classmethod
    def of(cls, terms: list[Term]) -> "Polynomial":
        degree = max((len(own) for _, _, own in terms), default=1)
        positions = np.full((len(terms), degree), UNUSED)
        for row, (_, _, own) in zip(positions, terms):
            row[: len(own)] = own
        targets = np.array([target for target, _, _ in terms], dtype=int)
        return cls(targets, np.array([value for _, value, _ in terms], dtype=float), positions)

    def apply(self, x: Any) -> Any:
        return _incremented(x, self.targets, self._products(x, self.positions))

    def pullback(self, x: Array, gradient: Array) -> Array:
        pulled = gradient
        for column, own in enumerate(self.positions.T):
            others = self._products(x, np.delete(self.positions, column, axis=1))
            pulled = _incremented(
                pulled, own, gradient[..., self.targets] * others * (own != UNUSED)
            )
        return pulled

    def _products(self, x: Any, positions: Array) -> Any:
        products = self.coefficients
        for own in positions.T:
            products = products * (x[..., own] * (own != UNUSED) + (own == UNUSED))
        return products


class Compared(NamedTuple):
    """The parameters that hold one quantity in different groups, and its value where it is fixed.

    Without a fixed value, the first position takes the average. The others take contrasts.
    """

    kind: str
    positions: Array
    fixed: float | None

    @property
    def contrasts(self) -> Array:
        return self.positions[1:] if self.fixed is None else self.positions

    def as_linear(self) -> tuple[Array, Array]:
        """A and b, such that u = A x + b at its positions."""
        size = len(self.positions)
        if self.fixed is None:
            return np.vstack([np.full(size, 1 / size), -helmert(size)]), np.zeros(size)
        contrasts = -helmert(size + 1)
        return contrasts[:, 1:], contrasts[:, 0] * self.fixed


@dataclass(frozen=True, eq=False)
class Exchangeable:
    """The map from θ to u. Its log-Jacobian is `log_determinant` + Σ `jacobian_powers` × log θ."""

    compared: list[Compared]
    scale: Rescaling
    origin: Polynomial
    contrasts: Polynomial
    inverse_contrasts: Polynomial
    log_determinant: float

    @classmethod
    def of(cls, table: ParameterTable, compares_groups: bool = True) -> "Exchangeable":
        """Unless it `compares_groups`, or if the table has nothing to compare, u is θ."""
        sets = linked_factors(table) if compares_groups else []
        scale, compared = _scale(table, sets)
        if compares_groups:
            compared += _compared_intercepts(table, sets)
        forward, backward, log_determinant = list[Term](), list[Term](), 0.0
        for one in compared:
            matrix, constant = one.as_linear()
            inverse = np.linalg.inv(matrix)
            forward += _linear_terms(one.positions, matrix, constant)
            backward += _linear_terms(one.positions, inverse, -inverse @ constant)
            log_determinant += float(np.linalg.slogdet(matrix)[1])
        return cls(
            compared=compared,
            scale=scale,
            origin=Polynomial.of(_origin_terms(table, compared)),
            contrasts=Polynomial.of(forward),
            inverse_contrasts=Polynomial.of(backward),
            log_determinant=log_determinant,
        )

    @property
    def jacobian_powers(self) -> Array:
        powers = np.zeros(len(self.scale.powers))
        powers[self.scale.variances] = self.scale.powers.sum(axis=0) - 1
        return powers

    def contrasts_of(self, kind: str) -> Array:
        """True (q,) at the contrasts of this kind."""
        chosen = np.zeros(len(self.scale.powers), dtype=bool)
        for one in self.compared:
            chosen[one.contrasts] = one.kind == kind
        return chosen

    def from_theta(self, theta: Any, library: Any = np) -> Any:
        if not self.compared:
            return theta
        return self.contrasts.apply(self.origin.apply(self.scale.apply(theta, library)))

    def to_theta(self, u: Any, library: Any = np) -> Any:
        if not self.compared:
            return u
        # The origin's terms have none of their own targets in them, so their negatives undo them.
        back = self.origin._replace(coefficients=-self.origin.coefficients)
        return self.scale.undo(back.apply(self.inverse_contrasts.apply(u)), library)

    def pullback(self, theta: Array, gradient: Array) -> Array:
        """The gradient in θ, from that in u."""
        if not self.compared:
            return gradient
        rescaled = self.scale.apply(theta, np)
        gradient = self.contrasts.pullback(self.origin.apply(rescaled), gradient)
        return self.scale.pullback(theta, self.origin.pullback(rescaled, gradient))

    def pull_back_curvature(self, theta: Array, gradient: Array, curvature: Array) -> Array:
        """Minus the Hessian in θ, from the gradient and minus the Hessian in u."""
        if not self.compared:
            return curvature
        stepped = theta + 1j * COMPLEX_STEP * np.eye(len(theta))
        gradients = gradient - 1j * self.from_theta(stepped).imag @ curvature
        return -self.pullback(stepped, gradients).imag / COMPLEX_STEP


def _incremented(x: Any, positions: Array, amounts: Any) -> Any:
    """A copy of x with `amounts` added at `positions`, which may repeat."""
    if not len(positions):
        return x
    if not isinstance(x, np.ndarray):
        return x[positions].inc(amounts)
    total = x.copy()
    np.add.at(total.T, positions, np.broadcast_to(amounts, (*x.shape[:-1], len(positions))).T)
    return total


def _scale(table: ParameterTable, sets: list[Linked]) -> tuple[Rescaling, list[Compared]]:
    """For the sets of factors whose scale is set by nothing but a variance of 1."""
    first = table.cells.take(table.first_cells)
    is_variance = _fills_only(table, table.cells.is_variance)
    variances, columns, compared = list[int](), list[Array](), []
    for linked in sets:
        anchors, powers = linked.anchors(table), linked.powers[table.first_cells]
        own = np.flatnonzero(is_variance & (powers == 2))
        is_unit = table.cells.is_variance[anchors] & np.isclose(table.offset[anchors], 1)
        can_move = linked.keeps_equalities(table) and not linked.has_term_priors(table)
        if len(own) and len(anchors) and is_unit.all() and can_move:
            # The factors are divided by the root of the geometric mean of 1 and these variances.
            column = np.where(first.op == COVARIANCE, 0, -powers / (2 * (len(own) + 1)))
            variances += own.tolist()
            columns += [column] * len(own)
            compared.append(Compared("log variances", own, fixed=0.0))
    by_variance = np.reshape(columns, (len(variances), table.n_parameters))
    return Rescaling(np.array(variances, dtype=int), by_variance.T), compared


def _compared_intercepts(table: ParameterTable, sets: list[Linked]) -> list[Compared]:
    """A factor's means can be compared only over groups in which it is linked, and so the same."""
    op, group, row, _ = table.cells
    set_of = np.zeros((len(table.groups), table.n_variables + table.n_factors), dtype=int)
    for number, linked in enumerate(sets):
        set_of[linked.members] = number
    free, fixed = defaultdict(list), defaultdict(set)
    for position in np.flatnonzero(_fills_only(table, op == INTERCEPT)):
        cell = table.first_cells[position]
        free[row[cell], set_of[group[cell], row[cell]]].append(position)
    for cell in np.flatnonzero((op == INTERCEPT) & ~table.is_free):
        fixed[row[cell], set_of[group[cell], row[cell]]].add(table.offset[cell])
    return [
        Compared(
            kind="intercepts" if key[0] < table.n_variables else "factor means",
            positions=np.array(positions),
            fixed=float(np.mean(list(fixed[key]))) if key in fixed else None,
        )
        for key, positions in free.items()
        if len(positions) > 1 or key in fixed
    ]


def _origin_terms(table: ParameterTable, compared: list[Compared]) -> list[Term]:
    """ν + ΛTᾱ, where ᾱ averages the means of each factor that has its origin in some group."""
    op, group, row, _ = table.cells
    averaged = {
        row[table.first_cells[one.positions[0]]]: one.positions
        for one in compared
        if one.kind == "factor means" and one.fixed is not None
    }
    if not averaged:
        return []
    terms: list[Term] = []
    is_intercept = _fills_only(table, (op == INTERCEPT) & (row < table.n_variables))
    for target in np.flatnonzero(is_intercept):
        cell = table.first_cells[target]
        for factor, coefficient, loadings in _paths(table, group[cell], row[cell]):
            means = averaged.get(factor, ())
            share = coefficient / (len(means) + 1)
            terms += [(int(target), share, (*loadings, mean)) for mean in means]
    return terms


def _paths(table: ParameterTable, in_group: int, variable: int, *passed: int) -> Iterator[Term]:
    """Each chain of loadings up from a variable: the factor at its end, and their product.

    A chain does not return to a factor that it has `passed`.
    """
    op, group, row, column = table.cells
    is_step = (op == LOADING) & (group == in_group) & (row == variable) & ~np.isin(column, passed)
    for cell in np.flatnonzero(is_step):
        value, own = table.offset[cell], tuple[int, ...]()
        if table.is_free[cell]:
            value, own = table.coefficient[cell], (table.index[cell],)
        yield column[cell], value, own
        for factor, higher, others in _paths(table, in_group, column[cell], variable, *passed):
            yield factor, value * higher, (*own, *others)


def _linear_terms(positions: Array, matrix: Array, constant: Array) -> list[Term]:
    change = matrix - np.eye(len(positions))
    terms: list[Term] = [(at, value, ()) for at, value in zip(positions, constant) if value]
    return terms + [(positions[i], change[i, j], (positions[j],)) for i, j in np.argwhere(change)]


def _fills_only(table: ParameterTable, cells: Array) -> Array:
    """True (q,) for the parameters with default priors that fill no cells but those marked."""
    return ~np.isin(np.arange(table.n_parameters), table.index[~cells | table.has_term_prior])


@dataclass(frozen=True, eq=False)
class TablePrior:
    """The prior as data, from which the solvers, the sampler and the PyMC model all take it.

    As in PyMC, its density is that of the quantities on which it is stated: u, and correlations.
    The Jacobian from θ to those is left to the sampler.

    Attributes
    ----------
    exchangeable : Exchangeable
        The map from θ to u, which singles out no group.
    parts : dict
        For all but the correlations: a name, a prior, and the positions in u that have it. A
        term's own prior is a `Rescaled`, under the name of that term. On a covariance it is a
        density of the covariance itself, which then has no correlation among the quantities.
    correlations : LKJ
        The prior on the correlations of each of `blocks`.
    correlation_shares : array (cells,)
        A covariance that several cells share has one correlation: the geometric mean of theirs,
        with these weights.
    """

    table: ParameterTable
    exchangeable: Exchangeable
    parts: dict[str, tuple[Prior, Array]]
    correlations: LKJ
    blocks: list[CovarianceBlock]
    correlation_shares: Array

    @classmethod
    def of(cls, table: ParameterTable, priors: Priors) -> "TablePrior":
        first = table.cells.take(table.first_cells)
        observed, is_loading = (
            first.row < table.n_variables,
            table.is_measurement[table.first_cells],
        )
        is_cross = table.is_cross_loading[table.first_cells]
        exchangeable = Exchangeable.of(table, priors.exchangeable)
        of_intercepts, of_factor_means, of_variances = map(
            exchangeable.contrasts_of, ["intercepts", "factor means", "log variances"]
        )
        is_variance = first.is_variance & ~of_variances
        is_mean = (first.op == INTERCEPT) & ~of_intercepts & ~of_factor_means
        # An intercept that is fixed, or equal to another, can force the free ones far from zero.
        widening = 1 + np.abs(table.offset[table.cells.op == INTERCEPT]).max()
        assigned: dict[str, tuple[Prior, Array]] = {
            "loadings": (priors.of_loadings, is_loading & observed & ~is_cross),
            "cross_loadings": (priors.of_cross_loadings, is_cross),
            "higher_order": (priors.of_higher_order, is_loading & ~observed),
            "regressions": (priors.of_regressions, table.is_regression[table.first_cells]),
            "uniquenesses": (priors.of_uniquenesses, is_variance & observed),
            "factor_variances": (priors.of_factor_variances, is_variance & ~observed),
            "mean": (Normal(priors.of_means.scale * widening), is_mean),
            "intercept_differences": (Normal(INTERCEPT_SPREAD * widening), of_intercepts),
            "factor_mean_differences": (Normal(FACTOR_MEAN_SPREAD * widening), of_factor_means),
            "factor_variance_ratios": (Normal(LOG_VARIANCE_SPREAD), of_variances),
        }
        # Where a prior differs by variable or by loading, a parameter takes its first cell's.
        in_loadings = first.row * table.n_factors + first.column - table.n_variables
        entry = np.where(is_loading, in_loadings, first.row)
        has_default = ~table.has_term_prior[table.first_cells]
        parts = {
            name: (prior.take(entry[chosen]), np.flatnonzero(chosen))
            for name, (prior, of_kind) in assigned.items()
            if (chosen := of_kind & has_default).any()
        }
        for cell, term in table.term_priors_by_cell.items():
            if term.key is not None:
                shift, multiplier = as_stated(table, cell)
                prior = priors.terms[term.key].moved(-shift / multiplier, 1 / multiplier)
                parts[table.describe(cell)] = prior, table.index[[cell]]
        return cls(
            table=table,
            exchangeable=exchangeable,
            parts=parts,
            correlations=priors.of_correlations,
            blocks=covariance_blocks(table),
            correlation_shares=_correlation_shares(table, priors.exchangeable),
        )

    @property
    def support(self) -> tuple[Array, Array]:
        """The ends (q,) of each parameter's prior."""
        table = self.table
        lower, upper = np.full(table.n_parameters, -np.inf), np.full(table.n_parameters, np.inf)
        lower[table.index[table.is_free & table.cells.is_variance]] = 0
        for prior, positions in self.parts.values():
            if isinstance(prior, Tabulated | Rescaled):
                lower[positions] = np.maximum(prior.support[0], lower[positions])
                upper[positions] = prior.support[1]
        return lower, upper

    @property
    def terms(self) -> dict[int, Rescaled]:
        """The `parts` that are terms' own priors, by their positions."""
        parts = self.parts.values()
        return {int(where[0]): part for part, where in parts if isinstance(part, Rescaled)}

    def log_terms(self, theta: Array) -> dict[str, Array]:
        """The log density (s,) of each of `parts`, and of the correlations, at θ (s, q)."""
        u, values = self.exchangeable.from_theta(theta), self.table.values(theta)
        terms = {
            as_variable_name(name): part.log_density(u[:, where])
            for name, (part, where) in self.parts.items()
        }
        if self.blocks:
            of_blocks = [self.correlations.log_density(one.matrix(values)) for one in self.blocks]
            terms["correlations"] = np.sum(of_blocks, axis=0)
        return terms

    def draw(self, rng: np.random.Generator, size: int) -> Array:
        """u (size, q) from `parts`, with zeros for the covariances that are in none."""
        u = np.zeros((size, self.table.n_parameters))
        for prior, positions in self.parts.values():
            u[:, positions] = prior.draw(rng, (size, len(positions)))
        return u

    def correlation_units(self, values: Any, positions: Array, library: Any = np) -> Any:
        """The covariances at these `positions` in θ over their correlations, at cell `values`."""
        cells = np.flatnonzero(np.isin(self.table.index, positions) & (self.correlation_shares > 0))
        _, group, row, column = self.table.cells.take(cells)
        one, other = (values[..., self._variance_cells[group, own]] for own in (row, column))
        logs = library.log(one * other / self.table.coefficient[cells] ** 2) / 2
        is_own = self.table.index[cells, None] == positions
        return library.exp(logs @ (is_own * self.correlation_shares[cells, None]))

    def log_density(self, theta: Array) -> tuple[float, Array]:
        """With its gradient in θ. LKJ's constant is left out."""
        value, in_u = self._log_density_of_parts(self.exchangeable.from_theta(theta))
        gradient = self.exchangeable.pullback(theta, in_u)
        for block in self.blocks:
            matrix = block.matrix(self.table.values(theta))
            value += float(self.correlations.log_density(matrix))
            gradient += block.pullback(self.table, self.correlations.gradient(matrix))
        return value, gradient

    def curvature(self, theta: Array) -> Array:
        u, in_u = self.exchangeable.from_theta(theta), np.zeros((len(theta), len(theta)))
        for prior, positions in self.parts.values():
            in_u[np.ix_(positions, positions)] = prior.curvature(u[positions])
        gradient = self._log_density_of_parts(u)[1]
        curvature = self.exchangeable.pull_back_curvature(theta, gradient, in_u)
        for block in self.blocks:
            # log|R| = log|M| − Σ log Mᵢᵢ
            matrix = block.matrix(self.table.values(theta))
            inverse, on_diagonal = np.linalg.inv(matrix), block.rows == block.columns
            variances = matrix.diagonal()[block.rows[on_diagonal]]
            of_logs = np.diag(1 / variances) @ self.table.jacobian(block.cells[on_diagonal])
            of_log_det = block.trace_form(self.table, inverse, inverse) - of_logs.T @ of_logs
            curvature += (self.correlations.eta - 1) * of_log_det
        return curvature

    def _log_density_of_parts(self, u: Array) -> tuple[float, Array]:
        value, gradient = 0.0, np.zeros(len(u))
        for prior, positions in self.parts.values():
            value += float(prior.log_density(u[positions]))
            gradient[positions] = prior.gradient(u[positions])
        return value, gradient

    @cached_property
    def _variance_cells(self) -> Array:
        """The cell of each variable's variance (groups, p + k)."""
        table, variances = self.table, np.flatnonzero(self.table.cells.is_variance)
        cells = np.zeros((len(table.groups), table.n_variables + table.n_factors), dtype=int)
        cells[table.cells.group[variances], table.cells.row[variances]] = variances
        return cells


def as_stated(table: ParameterTable, cell: int) -> tuple[float, float]:
    """a and b, such that a + bθ is the value on which a cell's own prior is stated."""
    _, _, origin, unit = table.term_priors_by_cell[cell]
    return float(origin + unit * table.offset[cell]), float(unit * table.coefficient[cell])


def as_variable_name(term: str) -> str:
    """PyMC and DataTrees take a slash, and PyMC a colon, for a separator."""
    return term.replace("/", "_").replace(":", "_")


def _correlation_shares(table: ParameterTable, is_exchangeable: bool) -> Array:
    """Equal among a covariance's cells, or else all its first cell's."""
    is_covariance = (table.cells.op == COVARIANCE) & ~table.cells.is_variance
    cells = np.flatnonzero(is_covariance & table.is_free & ~table.has_term_prior)
    firsts = table.first_cells[table.index[cells]]
    cells = cells[is_covariance[firsts] if is_exchangeable else cells == firsts]
    shares = np.zeros(len(table.index))
    shares[cells] = 1 / np.bincount(table.index[cells])[table.index[cells]]
    return shares
