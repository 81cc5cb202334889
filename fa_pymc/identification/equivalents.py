"""Is a solution the only one with its observable moments?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.identification.matching import (
    SAME_MOMENTS,
    flat_directions,
    match_moments,
    ridge_neighbour,
)
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.identification.proofs import prove_unique
from fa_pymc.identification.starts import random_starts, reflections, rotations_keeping_zeros

DIFFERENT = 1e-3  # standardised solutions that are nearer than this would be printed alike
MOST_IMAGES = 64  # all the solutions of seven unlinked forms
JACOBIAN_VALUES = 2e7  # the most that are held at a time


class Status(StrEnum):
    """How many solutions have the same observable moments. Signs and rotations do not count."""

    GLOBAL = "global"  # one, by a proof
    LOCAL = "local"  # none nearby, and a search found no other
    AMBIGUOUS = "ambiguous"  # several, each isolated
    UNIDENTIFIED = "unidentified"  # a continuum


class Effort(NamedTuple):
    """Budgets in multiplications. One step from one start takes moments × parameters²."""

    for_rank: float
    for_search: float
    most_starts: int


QUICK = Effort(for_rank=2e9, for_search=3e7, most_starts=40)  # for every fit that is shown
THOROUGH = Effort(for_rank=1e11, for_search=6e8, most_starts=160)


@dataclass(frozen=True, eq=False)
class Equivalents:
    """A verdict, with its grounds.

    Attributes
    ----------
    others : tuple of ModelPoint
        The other solutions found; of a continuum, a sample.
    n_starts : int
        Of the search. It is 0 if none was needed, or the model is too large for one.
    """

    status: Status
    others: tuple[ModelPoint, ...] = ()
    proof: str | None = None
    n_starts: int = 0


def find_equivalents(
    point: ModelPoint, effort: Effort = THOROUGH, leads: Sequence[Array] = ()
) -> Equivalents:
    """Try a proof, then look for a ridge through the point, then for solutions elsewhere.

    `leads` are values of θ that are already suspected of being solutions.
    """
    if proof := prove_unique(point):
        return Equivalents(Status.GLOBAL, proof=proof)
    with one_blas_thread():
        leads = [*leads, *rotations_keeping_zeros(point, np.random.default_rng(0))]
        if not can_take_rank(point, effort):
            others = _distinct(point, _already_exact(point, leads))
            return _verdict(_with_mirror_images(point, others), n_starts=0)
        if (neighbour := ridge_neighbour(point, flat_directions(point))) is not None:
            return Equivalents(Status.UNIDENTIFIED, _distinct(point, [neighbour]))
        n_starts = min(int(effort.for_search / _step_cost(point)), effort.most_starts)
        rng = np.random.default_rng(0)
        starts = np.vstack([*leads, reflections(point), random_starts(point, n_starts, rng)])
        others = _distinct(point, _match_in_batches(point, starts))
        # The point is isolated, but a ridge may lie elsewhere.
        if any(ridge_neighbour(other, flat_directions(other)) is not None for other in others):
            return Equivalents(Status.UNIDENTIFIED, others, n_starts=n_starts)
        return _verdict(_with_mirror_images(point, others), n_starts)


def can_take_rank(point: ModelPoint, effort: Effort) -> bool:
    n_values = point.n_moments * len(point.theta)
    return _step_cost(point) <= effort.for_rank and n_values <= JACOBIAN_VALUES


def _step_cost(point: ModelPoint) -> float:
    return float(max(point.n_moments, len(point.theta))) * max(len(point.theta), 1) ** 2


def _verdict(others: tuple[ModelPoint, ...], n_starts: int) -> Equivalents:
    return Equivalents(Status.AMBIGUOUS if others else Status.LOCAL, others, n_starts=n_starts)


def _match_in_batches(point: ModelPoint, starts: Array) -> list[Array]:
    size = max(int(JACOBIAN_VALUES / 10 / (point.n_moments * max(len(point.theta), 1))), 1)
    chunks = [starts[i : i + size] for i in range(0, len(starts), size)]
    return [end for chunk in chunks for end in match_moments(point, chunk)]


def _already_exact(point: ModelPoint, starts: Iterable[Array]) -> list[Array]:
    """Those that need no polishing, and so no Jacobian."""
    target = point.moments(point.theta)
    return [one for one in starts if np.abs(point.moments(one) - target).max() < SAME_MOMENTS]


def _with_mirror_images(
    point: ModelPoint, others: tuple[ModelPoint, ...]
) -> tuple[ModelPoint, ...]:
    """With every reflection of each solution, and of those in turn: m forms have 2^(m − 1)."""
    known = [point, *others]
    for solution in known:  # which grows meanwhile
        for image in _already_exact(solution, reflections(solution)):
            if len(known) >= MOST_IMAGES:
                return tuple(known[1:])
            if all(other.distance(image) > DIFFERENT for other in known):
                known.append(point.at(point.aligned(image)))
    return tuple(known[1:])


def _distinct(point: ModelPoint, ends: list[Array]) -> tuple[ModelPoint, ...]:
    """Each end that differs from the point and from the ends before it."""
    known = [point]
    for end in ends:
        if all(other.distance(end) > DIFFERENT for other in known):
            known.append(point.at(point.aligned(end)))
    return tuple(known[1:])
