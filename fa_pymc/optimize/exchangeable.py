"""A form of a table's parameters that singles out no group, on which their prior is stated.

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
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import helmert

from fa_pymc.data.arrays import Array
from fa_pymc.spec.scales import Linked, linked_factors
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable

UNUSED = -1  # in place of a position, in a product of fewer entries than the longest
COMPLEX_STEP = 1e-30  # f(x + ih) has the imaginary part h f′(x), with no rounding from a difference

# A target, a coefficient, and the positions that it multiplies.
type Monomial = tuple[int, float, tuple[int, ...]]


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

    targets: Array  # (monomials,)
    coefficients: Array  # (monomials,)
    positions: Array  # (monomials, degree)

    @classmethod
    def of(cls, monomials: list[Monomial]) -> "Polynomial":
        degree = max((len(own) for _, _, own in monomials), default=1)
        positions = np.full((len(monomials), degree), UNUSED)
        for row, (_, _, own) in zip(positions, monomials):
            row[: len(own)] = own
        targets = np.array([target for target, _, _ in monomials], dtype=int)
        return cls(targets, np.array([value for _, value, _ in monomials], dtype=float), positions)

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
        forward, backward, log_determinant = list[Monomial](), list[Monomial](), 0.0
        for one in compared:
            matrix, constant = one.as_linear()
            inverse = np.linalg.inv(matrix)
            forward += _linear_monomials(one.positions, matrix, constant)
            backward += _linear_monomials(one.positions, inverse, -inverse @ constant)
            log_determinant += float(np.linalg.slogdet(matrix)[1])
        return cls(
            compared=compared,
            scale=scale,
            origin=Polynomial.of(_origin_monomials(table, compared)),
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
        # The origin's monomials hold none of their own targets, so their negatives undo them.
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
    """The scale step, for the sets of factors whose scale is set only by a variance of 1."""
    first = table.cells.take(table.first_cells)
    is_variance = fills_only(table, table.cells.is_variance)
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
    """The intercepts and factor means that are compared: a factor's, where it is linked."""
    op, group, row, _ = table.cells
    set_of = np.zeros((len(table.groups), table.n_variables + table.n_factors), dtype=int)
    for number, linked in enumerate(sets):
        set_of[linked.members] = number
    free, fixed = defaultdict(list), defaultdict(set)
    for position in np.flatnonzero(fills_only(table, op == INTERCEPT)):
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


def _origin_monomials(table: ParameterTable, compared: list[Compared]) -> list[Monomial]:
    """ν + ΛTᾱ, where ᾱ averages the means of each factor that has its origin in some group."""
    op, group, row, _ = table.cells
    averaged = {
        row[table.first_cells[one.positions[0]]]: one.positions
        for one in compared
        if one.kind == "factor means" and one.fixed is not None
    }
    if not averaged:
        return []
    monomials: list[Monomial] = []
    is_intercept = fills_only(table, (op == INTERCEPT) & (row < table.n_variables))
    for target in np.flatnonzero(is_intercept):
        cell = table.first_cells[target]
        for factor, coefficient, loadings in paths(table, group[cell], row[cell]):
            means = averaged.get(factor, ())
            share = coefficient / (len(means) + 1)
            monomials += [(int(target), share, (*loadings, mean)) for mean in means]
    return monomials


def paths(table: ParameterTable, in_group: int, variable: int, *passed: int) -> Iterator[Monomial]:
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
        for factor, higher, others in paths(table, in_group, column[cell], variable, *passed):
            yield factor, value * higher, (*own, *others)


def _linear_monomials(positions: Array, matrix: Array, constant: Array) -> list[Monomial]:
    change = matrix - np.eye(len(positions))
    monomials: list[Monomial] = [(at, value, ()) for at, value in zip(positions, constant) if value]
    return monomials + [
        (positions[i], change[i, j], (positions[j],)) for i, j in np.argwhere(change)
    ]


def fills_only(table: ParameterTable, cells: Array) -> Array:
    """True (q,) for the parameters with default priors that fill no cells but those marked."""
    return ~np.isin(np.arange(table.n_parameters), table.index[~cells | table.has_term_prior])
