"""The directions in which an exploratory model's Σ does not move, or too little to tell.

Nothing here forms the Jacobian of Σ. Once the loadings have absorbed what they can of a change in
ψ, what is left has a p × p information matrix, whose null space is the structural directions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.gaussian.information import information, natural_units
from fa_pymc.identification.model_point import Forms
from fa_pymc.identification.profiling_out import NULL, ProfiledOut, simplest_basis, without
from fa_pymc.identification.support import LEVEL
from fa_pymc.rotation.freedom import rotation_directions
from fa_pymc.spec.point import Point

EMPTY_FACTOR = 1e-7  # ΛᵀΨ⁻¹Λ below this in some direction makes Λ rank-deficient
FEW_ROWS = 4  # information worth fewer rows than this is weak, whatever its source
NEVER_WEAK = 0.5  # and with this share of a pinned-down uniqueness's, it is not due to noise
MOVED = 0.2  # a weak direction names the variables that move by this share of the most
MOVED_AT_ALL = 1e-6  # and an exact one, those that move by this share
ROUNDING = 1e-16  # in an eigenvalue of the information


class Move(NamedTuple):
    """A direction, as a change in the parameters.

    `information` is 1 for a pinned-down uniqueness: one with everything else known.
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
        about = _for_complete_rows(point, span)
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
    is_null, is_weak = spectrum < NULL, np.zeros(p, dtype=bool)
    precisions = point.precisions()
    if n_obs is not None and rank < p:
        for i in np.flatnonzero(~is_null & (spectrum < NEVER_WEAK)):
            noise = _from_noise(about.offsetting(vectors[:, i] / precisions), about, span)
            is_weak[i] = n_obs * spectrum[i] < max(noise, FEW_ROWS)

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
    return 30 * float(np.sqrt(np.abs(eigenvalues).max(initial=ROUNDING)))


def expecting(forms: Forms) -> Stack:
    """A stack without data, which is all that the expected information needs."""
    n_forms = len(forms.counts)
    return Stack(
        values=np.zeros_like(forms.observed),
        mean_weights=np.zeros(n_forms),
        missingness=np.arange(n_forms),
        observed=forms.observed,
        counts=forms.counts,
    )


def _of_loadings(kind: str, change: Array) -> Move:
    still = np.zeros(len(change))
    variables = largest(np.abs(change).max(axis=1), MOVED_AT_ALL)
    return Move(kind, Point(change, still, still).ravel(), variables)


def _from_noise(change: Array, about: _AboutUniquenesses, span: _Span) -> float:
    """The information, times n, that sampling error in Λ can give a `change` on an exact ridge.

    It is a known amount times χ²/df; this is its upper quantile.
    """
    df = len(change) - len(span.sizes)
    expected = 2 * np.sum(change.T @ span.outside @ change * about.loading_error)
    return float(expected * chdtri(df, LEVEL) / df)


def _for_complete_rows(point: Point, span: _Span) -> _AboutUniquenesses:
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
    """From the whole information matrix, since missing cells leave no closed form."""
    (p, k), units = point.loadings.shape, natural_units(point)
    matrix = information(expecting(forms), point, expected=True) * np.outer(units, units)
    of_loadings, of_uniquenesses = np.arange(p * k), p * k + np.arange(p)
    profiled = ProfiledOut.of(matrix / forms.counts.sum(), of_uniquenesses, of_loadings)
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
