"""The directions in which the observable moments do not move, or too little to tell.

They are the small eigenvectors of the information about ψ, once the other parameters have absorbed
what they can of a change in it. For an exploratory model that p × p matrix has a closed form, so
the Jacobian of Σ is never formed. In a confirmatory model it comes from the information in θ.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from scipy.special import chdtri

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, standardize
from fa_pymc.data.tolerances import DIFFERENCE_STEP, SINGULAR
from fa_pymc.gaussian.objective import GaussianLikelihood
from fa_pymc.identification.model_point import Forms, ModelPoint
from fa_pymc.identification.support import LEVEL
from fa_pymc.optimize.blocks import (
    SHARED,
    Axes,
    Matrix,
    as_dense,
    diagonalize,
    least_eigenpairs,
    owners_of,
    rescaled,
    submatrix,
)
from fa_pymc.spec.freedom import rotation_directions
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import standard_deviations, standardized_values, unit_of
from fa_pymc.spec.syntax import INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable

EMPTY_FACTOR = 1e-7  # ΛᵀΨ⁻¹Λ below this in some direction makes Λ rank-deficient
FEW_OBSERVATIONS = 4  # information worth fewer observations than this is always weak
NEVER_WEAK = 0.5  # information above this is not due to sampling error; see `Move` for its scale
MOVED = 0.2  # a weak direction names the variables that move by this share of the most
MOVED_AT_ALL = 1e-6  # and an exact one, those that move by this share
EIGENVALUE_ROUNDING = 1e-16  # in an eigenvalue of the information

# A ridge that one estimate's sampling error has tilted gets the information of about χ²(1)
# observations.
CHANCE_INFORMATION = float(chdtri(1, LEVEL))
NEARLY_SINGULAR = 0.05  # information above this is low because N is small, and not from a ridge
SCALE_ALLOWANCE = 4  # a move with this many times too much information is weak on no scale
SEARCHED_PER_VECTOR = 5  # in a smaller matrix, finding all the eigenvectors is as quick
UNMOVED = 1e-5  # a standardised cell that a unit move changes by less is determined


@dataclass(frozen=True, eq=False)
class ProfiledOut:
    """For the blocks [[A, C], [Cᵀ, B]] of an information matrix, the Schur complement A − CB⁺Cᵀ."""

    alone: Matrix  # A
    axes_of_others: Axes  # of B
    inverse_root: Matrix  # R, with RRᵀ = B⁺
    coupling: Matrix  # RᵀCᵀ
    owners: Array  # of the parameters of A, as in `optimize.blocks`
    is_joined: bool  # whether any parameter is shared, and so joins the groups in the complement

    @classmethod
    def of(
        cls, matrix: Matrix, kept: Array, others: Array, owners: Array | None = None
    ) -> "ProfiledOut":
        owners = np.full(matrix.shape[0], SHARED) if owners is None else owners
        axes = diagonalize(submatrix(matrix, others), owners[others])
        root = axes.inverse_root(SINGULAR).vectors
        coupling = root.T @ matrix[others][:, kept]
        is_joined = SHARED in owners[np.append(kept, others)]
        return cls(submatrix(matrix, kept), axes, root, coupling, owners[kept], is_joined)

    @cached_property
    def information(self) -> Matrix:
        if not self.is_joined:
            return self.alone - self.coupling.T @ self.coupling
        limits.require(len(self.owners), limits.DENSE_PARAMETERS, "parameters", "Study a subset.")
        # Only the few axes of the shared parameters fill it in.
        is_shared = self.axes_of_others.owners[self.axes_of_others.values > SINGULAR] == SHARED
        own, shared = self.coupling[~is_shared], as_dense(self.coupling[is_shared])
        return as_dense(self.alone - own.T @ own) - shared.T @ shared

    def least_eigenvectors(self, n_wanted: int) -> tuple[Array, Array]:
        """At least so many of the complement's least eigenvalues, and their vectors."""
        size = len(self.owners)
        if isinstance(self.alone, np.ndarray) or size < SEARCHED_PER_VECTOR * n_wanted:
            return np.linalg.eigh(as_dense(self.information))

        def product(move: Array) -> Array:
            return self.alone @ move - self.coupling.T @ (self.coupling @ move)

        return least_eigenpairs(product, size, n_wanted)

    @property
    def flat(self) -> Array:
        """The moves of the others alone (b, ·) about which there is no information."""
        return as_dense(self.axes_of_others.take(self.axes_of_others.values <= SINGULAR).vectors)

    def offsetting(self, change: Array) -> Array:
        """−B⁺Cᵀ `change`: the move of the others that best offsets it."""
        return -(self.inverse_root @ (self.coupling @ change))


def without(vectors: Array, removed: Array) -> Array:
    """An orthonormal basis of what `vectors` span beyond the orthonormal vectors `removed`."""
    basis = np.linalg.qr(vectors)[0]
    rest, sizes, _ = np.linalg.svd(basis - removed @ (removed.T @ basis), full_matrices=False)
    return rest[:, sizes > 0.5]  # each size is 0 or 1, but for rounding


def simplest_basis(vectors: Array) -> Array:
    """Unit vectors with the same span, each of which leaves the others' lead entries alone."""
    from scipy.linalg import qr

    if not vectors.size:
        return vectors
    leads = np.sort(qr(vectors.T, pivoting=True, mode="r")[1][: vectors.shape[1]])
    simple = vectors @ np.linalg.inv(vectors[leads])
    return simple / np.linalg.norm(simple, axis=0)


class Move(NamedTuple):
    """A direction, as a change in the parameters.

    `information` is 1 for a uniqueness when all other parameters are known.
    """

    kind: str
    change: Array  # of θ; in an exploratory model, of `Point.ravel()`
    variables: Array
    information: float = 0.0


@dataclass(frozen=True, eq=False)
class Directions:
    moves: tuple[Move, ...]
    n_singular: int  # the dimensions that empty factors add to the Jacobian's null space
    n_empty: int  # the factors that have no loadings
    spectrum: Array  # rising: the information about ψ with all else profiled out
    kinds: Array  # what each of those eigenvalues is


class _Span(NamedTuple):
    """The singular value decomposition of Ψ^(-1/2) Λ, split at its rank r."""

    basis: Array  # (p, r)
    sizes: Array  # (r,)
    axes: Array  # (r, k): the combinations of factors that have loadings
    empty_axes: Array  # (k − r, k)
    outside: Array  # (p, p): Ψ⁻¹ with the span of Λ projected out

    @classmethod
    def of(cls, point: Point) -> "_Span":
        spread = np.sqrt(point.uniquenesses)
        basis, sizes, axes = np.linalg.svd(point.loadings / spread[:, None], full_matrices=False)
        rank = int(np.sum(sizes**2 > EMPTY_FACTOR))
        basis = basis[:, :rank]
        outside = (np.eye(len(spread)) - basis @ basis.T) / np.outer(spread, spread)
        return cls(basis, sizes[:rank], axes[:rank], axes[rank:], outside)


class _AboutUniquenesses(NamedTuple):
    information: Array  # (p, p): about ψ in units of 1 / diag Σ⁻¹, with Λ profiled out
    offsetting: Callable[[Array], Array]  # the change in Λ that best offsets a change in ψ
    loading_error: Array  # (k, k): n times the sampling covariance of Λ outside its own span
    loadings_alone: Array  # (pk, m): moves of Λ that leave Σ as it is, rotations excepted


def find_directions(point: Point, n_obs: int | None, forms: Forms | None = None) -> Directions:
    """Rotational, singular, structural and (given `n_obs`) weak directions at a point."""
    (p, k), span = point.loadings.shape, _Span.of(point)
    rank = len(span.sizes)
    rotations = rotation_directions(
        point.loadings @ span.axes.T @ span.axes, np.ones((p, k), dtype=bool)
    )
    if forms is None:
        about = _for_complete_data(point, span)
        n_singular = (k - rank) * (p - rank)
    else:
        about = _for_forms(point, span, forms, rotations)
        n_singular = about.loadings_alone.shape[1] if rank < k else 0

    moves = [_of_loadings("rotational", change.reshape(p, k)) for change in rotations.T]
    # Any variable's uniqueness can pass to an empty factor, though only at second order.
    moves += [_of_loadings("singular", np.outer(np.ones(p), axis)) for axis in span.empty_axes]
    if rank == k:
        moves += [_of_loadings("structural", m.reshape(p, k)) for m in about.loadings_alone.T]

    spectrum, vectors = np.linalg.eigh(about.information)
    is_null, is_weak = spectrum < SINGULAR, np.zeros(p, dtype=bool)
    precisions = point.precisions()
    if n_obs is not None and rank < p:
        for i in np.flatnonzero(~is_null & (spectrum < NEVER_WEAK)):
            by_chance = _chance_information(
                about.offsetting(vectors[:, i] / precisions), about, span
            )
            is_weak[i] = n_obs * spectrum[i] < max(by_chance, FEW_OBSERVATIONS)

    def move(kind: str, vector: Array, least_share: float) -> Move:
        change = Point(about.offsetting(vector / precisions), vector / precisions, np.zeros(p))
        known = float(vector @ about.information @ vector) if kind == "weak" else 0.0
        return Move(kind, change.ravel(), largest(vector, least_share), known)

    inexact = error_of_null_vectors(spectrum[is_null])
    moves += [move("structural", v, inexact) for v in simplest_basis(vectors[:, is_null]).T]
    moves += [move("weak", v, MOVED) for v in simplest_basis(vectors[:, is_weak]).T]
    kinds = np.select([is_null, is_weak], ["structural", "weak"], "identified")
    return Directions(tuple(moves), n_singular, k - rank, np.where(is_null, 0, spectrum), kinds)


def largest(change: Array, least_share: float) -> Array:
    """The positions that move by more than this share of the largest move."""
    return np.flatnonzero(np.abs(change) > least_share * np.abs(change).max(initial=0))


def error_of_null_vectors(eigenvalues: Array) -> float:
    """Some multiple of the root of what rounding has left of their eigenvalues."""
    return 30 * float(np.sqrt(np.abs(eigenvalues).max(initial=EIGENVALUE_ROUNDING)))


def _of_loadings(kind: str, change: Array) -> Move:
    still = np.zeros(len(change))
    variables = largest(np.abs(change).max(axis=1), MOVED_AT_ALL)
    return Move(kind, Point(change, still, still).ravel(), variables)


def _chance_information(change: Array, about: _AboutUniquenesses, span: _Span) -> float:
    """The information, times n, that sampling error in Λ can give a `change` on an exact ridge.

    It is a known amount times χ²/df; this is its upper quantile.
    """
    df = len(change) - len(span.sizes)
    expected = 2 * np.sum(change.T @ span.outside @ change * about.loading_error)
    return float(expected * chdtri(df, LEVEL) / df)


def _for_complete_data(point: Point, span: _Span) -> _AboutUniquenesses:
    """In closed form: the information is the elementwise square of `span.outside`."""
    (p, k), precisions = point.loadings.shape, point.precisions()
    dual = span.basis / np.sqrt(point.uniquenesses)[:, None] / span.sizes @ span.axes  # dualᵀΛ = I

    def offsetting(change: Array) -> Array:
        return point.loadings @ (dual.T * change @ dual) / 2 - change[:, None] * dual

    return _AboutUniquenesses(
        information=span.outside**2 / np.outer(precisions, precisions),
        offsetting=offsetting,
        loading_error=(p - len(span.sizes)) * span.axes.T * (1 + span.sizes**-2) @ span.axes,
        loadings_alone=np.empty((p * k, 0)),
    )


def _for_forms(point: Point, span: _Span, forms: Forms, rotations: Array) -> _AboutUniquenesses:
    """From the whole information matrix, since missing values leave no closed form."""
    p, k = point.loadings.shape
    table = FactorModel(k).table(tuple(range(p)))
    matrix, units = _information_per_observation(table, point.ravel(), (forms,))
    of_loadings, of_uniquenesses = np.arange(p * k), p * k + np.arange(p)
    profiled = ProfiledOut.of(matrix, of_uniquenesses, of_loadings)
    loading_units = units[of_loadings, None]

    def offsetting(change: Array) -> Array:
        steps = profiled.offsetting(change / units[of_uniquenesses])
        return (steps * units[of_loadings]).reshape(p, k)

    roots = (profiled.inverse_root * loading_units).reshape(p, k, profiled.inverse_root.shape[1])
    return _AboutUniquenesses(
        information=profiled.information,
        offsetting=offsetting,
        loading_error=np.einsum("iam,ij,jbm->ab", roots, span.outside, roots, optimize=True),
        loadings_alone=without(profiled.flat * loading_units, rotations),
    )


def find_table_directions(
    point: ModelPoint, n_obs: int | None, forms: tuple[Forms, ...]
) -> Directions:
    """As `find_directions`, with the expected information in θ under each group's `forms`."""
    table = point.table
    matrix, units = _information_per_observation(table, point.theta, forms)
    is_uniqueness = table.is_free & table.cells.is_variance & (table.cells.row < table.n_variables)
    uniquenesses = np.unique(table.index[is_uniqueness])
    empty = _empty_factors(point)
    idle = np.concatenate([np.arange(0), *(table.index[cells] for cells in empty)])
    others = np.setdiff1d(np.arange(len(units)), np.union1d(uniquenesses, idle))
    profiled = ProfiledOut.of(matrix, uniquenesses, others, owners_of(table))

    def of_others(vectors: Array) -> Array:
        changes = np.zeros((len(units), vectors.shape[1]))
        changes[others] = vectors * units[others, None]
        return changes

    def of_uniquenesses(kind: str, vector: Array, least_share: float) -> Move:
        steps = np.zeros(len(units))
        steps[uniquenesses], steps[others] = vector, profiled.offsetting(vector)
        moved = np.isin(table.index, uniquenesses[largest(vector, least_share)]) & is_uniqueness
        known = float(vector @ profiled.information @ vector) if kind == "weak" else 0.0
        return Move(kind, steps * units, np.unique(table.cells.row[moved]), known)

    moves = [_move(table, "rotational", change) for change in point.rotations.T]
    for cells in empty:
        moves.append(_move(table, "singular", np.isin(range(len(units)), table.index[cells]) * 1.0))
    alone = simplest_basis(without(of_others(profiled.flat), point.rotations))
    moves += [_move(table, "structural", change) for change in alone.T]

    if profiled.is_joined:
        spectrum = np.linalg.eigvalsh(profiled.information)
    else:
        spectrum = diagonalize(profiled.information, profiled.owners).values
    is_null = spectrum < SINGULAR
    is_weak = ~is_null & (spectrum < _weak_below(n_obs, NEVER_WEAK))
    inexact = error_of_null_vectors(spectrum[is_null])
    if (is_null | is_weak).any():
        vectors = diagonalize(profiled.information, profiled.owners).vectors
        for kind, chosen, least_share in [
            ("structural", is_null, inexact),
            ("weak", is_weak, MOVED),
        ]:
            basis = simplest_basis(as_dense(vectors[:, chosen]))
            moves += [of_uniquenesses(kind, vector, least_share) for vector in basis.T]
    listed = np.array([move.change / units for move in moves]).reshape(-1, len(units)).T
    active = np.union1d(uniquenesses, others)
    for steps in _other_weak_steps(point, matrix, units, active, listed, n_obs):
        moves.append(_move(table, "weak", steps * units, float(steps @ matrix @ steps)))

    kinds = np.select([is_null, is_weak], ["structural", "weak"], "identified")
    return Directions(tuple(moves), len(idle), len(empty), np.where(is_null, 0, spectrum), kinds)


def _other_weak_steps(
    point: ModelPoint, matrix: Matrix, units: Array, active: Array, listed: Array, n_obs: int | None
) -> Array:
    """Weak moves (·, q) of the `active` parameters, beyond those `listed` (q, ·).

    A ridge may move the uniquenesses little or not at all, as that of traits and methods does.
    A move is measured by the standardised loadings, variances and correlations, which do not
    depend on the group or the indicator that sets a factor's scale. Intercepts are profiled out:
    that they trade off against factor means is no sign of a ridge.
    """
    from scipy.sparse import diags_array

    table, owners, none = point.table, owners_of(point.table), np.empty((0, len(units)))
    if n_obs is None:
        return none
    intercepts = np.intersect1d(active, table.index[table.cells.op == INTERCEPT])
    rest = np.setdiff1d(active, intercepts)
    most = SCALE_ALLOWANCE * _weak_below(n_obs, NEARLY_SINGULAR)
    # The complement has as many eigenvalues under `most` as this has negative ones (Sylvester).
    lowered = matrix - diags_array(most * np.isin(np.arange(len(units)), rest))
    n_low = np.sum(diagonalize(submatrix(lowered, active), owners[active]).values < 0)
    if not n_low:
        return none
    profiled = ProfiledOut.of(matrix, rest, intercepts, owners)
    sizes, axes = profiled.least_eigenvectors(int(n_low))
    if not (is_low := (sizes >= SINGULAR) & (sizes < most)).any():
        return none
    errors = axes[:, is_low] / np.sqrt(sizes[is_low])  # independent, and each of one row's size

    def completed(of_rest: Array) -> Array:
        steps = np.zeros((of_rest.shape[1], len(units)))
        steps[:, rest], steps[:, intercepts] = of_rest.T, profiled.offsetting(of_rest).T
        return steps

    lengths = np.linalg.norm(errors, axis=0)[:, None]
    nudges = DIFFERENCE_STEP * completed(errors) / lengths * units
    ahead, behind = (
        standardized_values(table, table.values(point.theta + side * nudges)) for side in (1, -1)
    )
    changes = ((ahead - behind) / (2 * DIFFERENCE_STEP) * lengths)[:, table.cells.op != INTERCEPT]
    variances, combinations = np.linalg.eigh(changes @ changes.T)
    is_weak = 1 / variances.clip(SINGULAR) < _weak_below(n_obs, NEARLY_SINGULAR)
    return completed(without(errors @ combinations[:, is_weak], orth(listed[rest])))


def stated_change(point: ModelPoint, change: Array) -> Array:
    """How the cells in the user's terms (..., cells) move with a `change` (..., q) in θ."""
    ahead, behind = (
        point.values_at(point.theta + step * change) for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
    )
    return (ahead - behind) / (2 * DIFFERENCE_STEP)


def standardized_change(point: ModelPoint, change: Array) -> Array:
    """`stated_change`, with each cell in the standard deviations of its variables."""
    stated = point.scaling.stated
    units = unit_of(stated.cells, standard_deviations(stated, point.values))
    return stated_change(point, change) / units


def open_cells(point: ModelPoint, flat: Array) -> Array:
    """True for the cells in the user's terms that any of the unit vectors `flat` (q, d) moves."""
    return np.linalg.norm(standardized_change(point, flat.T), axis=0) > UNMOVED


def _information_per_observation(
    table: ParameterTable, theta: Array, forms: tuple[Forms, ...]
) -> tuple[Matrix, Array]:
    """The expected information in natural units, and those units. It needs no observed values."""
    stacks = tuple(
        Stack(0 * observed, np.zeros(len(counts)), np.arange(len(counts)), observed, counts)
        for observed, counts in forms
    )
    likelihood = GaussianLikelihood(standardize((), np.zeros((1, table.n_variables))), stacks)
    units, n_obs = likelihood.natural_units(table, theta), sum(own.counts.sum() for own in forms)
    matrix = likelihood.information(table, theta, expected=True)
    return rescaled(matrix / n_obs, units, units), units


def _weak_below(n_obs: int | None, most: float) -> float:
    """The information that sampling error could give a ridge, up to `most`; or that is tiny."""
    if n_obs is None:
        return 0.0
    return max(min(CHANCE_INFORMATION / n_obs, most), FEW_OBSERVATIONS / n_obs)


def _empty_factors(point: ModelPoint) -> list[Array]:
    """The free loadings' cells, for each factor whose loadings are all zero.

    The rank of Λ says nothing here: zeros can identify factors whose loadings are dependent.
    """
    table, values = point.table, point.table.values(point.theta)
    found = []
    for factor in table.n_variables + np.arange(table.n_factors):
        own = (table.cells.op == LOADING) & (table.cells.column == factor)
        if np.sum(values[own] ** 2) < EMPTY_FACTOR:
            found.append(np.flatnonzero(own & table.is_free))
    return found


def _move(table: ParameterTable, kind: str, change: Array, information: float = 0.0) -> Move:
    """A move of any parameters, with the observed variables that it involves."""
    parameters = np.asarray(largest(change, MOVED if kind == "weak" else MOVED_AT_ALL))
    moved = np.isin(table.index, parameters) & ~table.is_dependent
    moved[table.summands.cell[np.isin(table.summands.parameter, parameters)]] = True
    rows = np.unique(table.cells.row[moved])
    return Move(kind, change, rows[rows < table.n_variables], information)
