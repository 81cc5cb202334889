"""`identify` for a user's PyMC model: which of its variables the likelihood does not identify."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pytensor
from pymc.initial_point import make_initial_point_fn
from pytensor.graph.traversal import ancestors

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import SAME_ESTIMATE
from fa_pymc.display import count, listing
from fa_pymc.identification.design import judge_points
from fa_pymc.identification.directions import UNMOVED, simplest_basis
from fa_pymc.identification.equivalents import (
    THOROUGH,
    Equivalents,
    Status,
    can_take_rank,
    flat_directions,
    search_equivalents,
)
from fa_pymc.model.moments.graph import MomentGraph
from fa_pymc.model.moments.likelihood import Ignored, read_likelihood
from fa_pymc.model.moments.point import GraphPoint, generic_points, generic_sizes
from fa_pymc.model.moments.variables import Variables
from fa_pymc.workflow.identification.own_draws import own_projection
from fa_pymc.workflow.identification.result import MOST_ADVICE, Direction, RankAnalysis

FOR_EACH_VALUE = THOROUGH._replace(for_search=3e7, most_starts=12)
FOR_ONE_VALUE = THOROUGH._replace(for_search=2e8, most_starts=60)
# With no degrees of freedom a second solution is usual, but it may be admissible at only a fifth of
# the values, as for six variables and three factors. So this many sets of generic values are tried.
SETS_IF_SATURATED = 3
MOST_DRAWS = 200  # among which a typical one is sought


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelIdentification(RankAnalysis[GraphPoint]):
    """Whether the likelihood of a PyMC model determines its free variables, whatever the priors.

    Attributes
    ----------
    directions : tuple of Direction
        A basis of the rotations and of the other flat directions. Each one's `parameters` are the
        entries that it moves; `changes()` says by how much.
    prior_only : list of str
        The variables and entries that enter only priors, or nothing. The status ignores them.
    ignored : tuple of (name, reason, variables)
        The observed variables and Potentials that were not judged.
    not_judged : list of str
        The variables and entries that enter only those.
    """

    model: Any
    prior_only: list[str]
    not_judged: list[str]
    ignored: tuple[Ignored, ...]
    tree: Any = None  # the posterior of which the point is a draw

    @property
    def status(self) -> Status:
        """One of "local", "ambiguous" and "unidentified", as for `Identification`; or "undecided",
        if a part that was `ignored` could change the verdict. Signs and rotations do not count."""
        found = self.equivalents.status
        if found == Status.LOCAL:
            return Status.UNDECIDED if self.not_judged else found
        involved = {name for part in self.ignored for name in part.variables}
        is_involved = np.isin(self.point.graph.variables.owners, list(involved))
        stands = any(not (is_moved & is_involved).any() for is_moved in self._open_sets)
        return found if stands else Status.UNDECIDED

    @property
    def open_parameters(self) -> list[str]:
        """The entries that are not identified, as in "g[0]" or "L[x1, F2]"."""
        return self._named(np.any(self._open_sets, axis=0))

    @cached_property
    def open_signs(self) -> list[str]:
        """The entries whose sign differs in some copy of the solution that the search met."""
        point = self.point
        copies = [end for end in self.equivalents.ends if point.distance(end) < SAME_ESTIMATE]
        if not copies or self.n_rotational:
            return []
        gaps = (point.values_at(np.array(copies)) - point.values) / point.units
        return self._named((np.abs(gaps) > 2 * SAME_ESTIMATE).any(axis=0))

    @property
    def solutions(self) -> tuple[dict[str, Array], ...]:
        """Values of the variables with the same observable moments; of a continuum, a sample."""
        return tuple(point.variables_at(point.theta) for point in self.points)

    @property
    def spectrum(self) -> pd.Series:
        """The squared singular values of the Jacobian with unit columns, rising, by kind."""
        jacobian = self.point.jacobian(self.point.theta[None])[0]
        values = np.linalg.eigvalsh(jacobian.T @ jacobian)
        kinds = [direction.kind for direction in self.directions]
        values[: len(kinds)] = 0
        return pd.Series(values, kinds + ["identified"] * (len(values) - len(kinds)))

    def table(self) -> pd.DataFrame:
        """One row for each direction that is not a rotation."""
        rows = [(d.kind, listing(d.parameters, 6)) for d in self.open_directions]
        return pd.DataFrame(rows, columns=["kind", "parameters"])

    def changes(self) -> pd.DataFrame:
        """Those directions side by side: the change in each entry that moves, on its own scale."""
        moves = {i: d.cells for i, d in enumerate(self.open_directions, 1)}
        frame = pd.DataFrame(moves, index=self.point.labels)
        return frame[frame.any(axis=1)]

    def differences(self) -> pd.DataFrame:
        """The entries on which `solutions` disagree, with one column for each solution."""
        values = {f"solution {i}": point.values for i, point in enumerate(self.points, 1)}
        frame = pd.DataFrame(values, index=self.point.labels)
        differs = np.zeros(len(frame), dtype=bool)
        return frame[np.any([differs, *map(self._differing, self.points[1:])], axis=0)]

    @property
    def explanation(self) -> list[str]:
        """The findings as sentences."""
        lines = [verdict := self._verdict]
        if self.status == Status.UNDECIDED:
            judged = listing(observed.name for observed in self.point.graph.likelihood.observed)
            lines = [
                "Identification is undecided, because a part of the model cannot be judged.",
                f"Judged by {judged} alone, {verdict[0].lower()}{verdict[1:]}",
            ]
        lines += [f"{part.name} is not judged: {part.reason}." for part in self.ignored]
        if self.not_judged:
            lines.append(f"The identification of {listing(self.not_judged)} is therefore unknown.")
        if self.open_parameters:
            lines.append(f"Not identified: {listing(self.open_parameters, most=24)}.")
        lines += dict.fromkeys(self._advice(d) for d in self.open_directions[:MOST_ADVICE])
        if turned := [name for d in self.of_kind("rotational") for name in d.variables]:
            lines.append(
                f"The rotation of {listing(dict.fromkeys(turned))} is not determined, in "
                f"{count(self.n_rotational, 'dimension')}. Use align on the draws."
            )
        if self.open_signs:
            lines.append(
                f"Some signs among {listing(self.open_signs)} can be reversed together without "
                "changing the fit."
            )
        if self.prior_only:
            lines.append(
                f"The likelihood does not involve {listing(self.prior_only)}. A parameter that "
                "appears only in priors is not counted as unidentified."
            )
        if priors := self.point.graph.likelihood.priors:
            lines.append(
                f"By their names, these Potentials are treated as priors: {listing(priors)}."
            )
        lines.append(
            "These findings are for the likelihood alone. Where a parameter is not identified, "
            "its posterior depends on the prior however large N is."
        )
        return lines

    def presentation(self) -> list[display.Part]:
        parts: list[display.Part] = [*self.explanation]
        if self.equivalents.status == Status.AMBIGUOUS:
            frame = self.differences().iloc[:, :6]
            parts.append(display.Table("Where the solutions differ", frame, most=16))
        return parts + ([] if self.projection is None else self.projection.presentation())

    @cached_property
    def _open_sets(self) -> list[Array]:
        """True for the entries that a flat direction moves, or else that another solution does."""
        sets = [np.isin(self.point.labels, d.parameters) for d in self.of_kind("structural")]
        return sets or [self._differing(other) for other in self.points[1:]]

    def _advice(self, direction: Direction) -> str:
        """The direction's advice, unless it moves random effects: their distribution may fix it."""
        free = set(self.model.free_RVs)
        effects = [
            name
            for name in direction.variables
            if free.intersection(ancestors(self.model[name].owner.inputs))
        ]
        if not effects:
            return direction.advice
        return (
            f"The prior of {listing(effects)} has free parameters, as that of random effects does. "
            "Their distribution is not judged here. It may identify these parameters, as it does "
            "in an ordinary multilevel model, and then no constraint is needed. Fit the model, and "
            "check its convergence and its sensitivity to the priors."
        )

    def _differing(self, other: GraphPoint) -> Array:
        point = self.point
        differs = point.gaps(other.theta) > SAME_ESTIMATE
        if differs.any():
            return differs
        return np.abs(other.values - point.values) > SAME_ESTIMATE * point.units  # in signs alone

    def _named(self, is_chosen: Array) -> list[str]:
        return [self.point.labels[i] for i in np.flatnonzero(is_chosen)]


def identify_model(model: Any, given: Any = None) -> ModelIdentification:
    """Judge a model at generic values, or at those `given` as a dict, a `Mode` or a posterior."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        initial = make_initial_point_fn(model=model, return_transformed=False)(0)
    likelihood = read_likelihood(model, {name: np.shape(value) for name, value in initial.items()})
    if not likelihood.variables:
        raise ValueError("No free variable enters this model's likelihood: there is none to judge.")
    size = sum(np.size(initial[name]) for name in likelihood.variables)
    limits.check_parameters(size, "parameters for identify", "Study a subset.")
    with one_blas_thread(), np.errstate(all="ignore"):
        graph = MomentGraph(likelihood, Variables(model, likelihood.variables, initial))
        if given is None:
            point, found = _at_generic_values(graph)
        else:
            point = GraphPoint.of(graph, _typical(graph, given), generic_sizes(graph))
            _check_size(point)
            found = search_equivalents(point, FOR_ONE_VALUE, point.random_starts)
        directions = _directions(point, found.status)
    involved = {name for part in likelihood.ignored for name in part.variables}
    idle = _idle(point, [variable.name for variable in model.free_RVs])
    result = ModelIdentification(
        model=model,
        point=point,
        equivalents=found,
        directions=directions,
        prior_only=[one for name in idle if name not in involved for one in idle[name]],
        not_judged=[one for name in idle if name in involved for one in idle[name]],
        ignored=likelihood.ignored,
        is_design=given is None,
        tree=given if hasattr(given, "posterior") else None,
    )
    if result.tree is None:
        return result
    return replace(result, projection=own_projection(point, result.open_directions, result.tree))


def _at_generic_values(graph: MomentGraph) -> tuple[GraphPoint, Equivalents]:
    """No point has a higher rank than a generic one, so one of lower rank is set aside."""
    points = generic_points(graph)
    _check_size(points[0])
    nullities = [flat_directions(p).shape[1] + p.rotations.shape[1] for p in points]
    best = [point for point, nullity in zip(points, nullities) if nullity == min(nullities)]
    n_varying = best[0].jacobian(best[0].theta[None])[0].any(axis=1).sum()
    is_saturated = n_varying == len(best[0].theta) - min(nullities)
    seeds = range(1, SETS_IF_SATURATED if is_saturated else 1)
    further = (point for seed in seeds for point in generic_points(graph, seed))
    return judge_points(
        chain(best, further), lambda at: search_equivalents(at, FOR_EACH_VALUE, at.random_starts)
    )


def _check_size(point: GraphPoint) -> None:
    if not can_take_rank(point, THOROUGH):
        raise ValueError(
            f"This model is too large for identify: {count(len(point.theta), 'parameter')} and "
            f"{count(point.n_moments, 'moment')}. Study it with fewer variables or observations."
        )


def _typical(graph: MomentGraph, given: Any) -> Array:
    """x at the given values; of several draws, at the one whose moments are nearest the median.

    A mean of the draws would be no solution, where they differ in signs or lie along a curve.
    """
    variables = graph.variables
    if hasattr(given, "posterior"):
        draws = given.posterior.to_dataset().transpose("chain", "draw", ...)
        values = {name: draws[name].to_numpy() for name in variables.names if name in draws}
    elif not isinstance(values := getattr(given, "point", given), Mapping):
        raise ValueError(
            "With a PyMC model, identify takes a posterior of it, its Mode, or a dict with the "
            f"values of its free variables; got {type(given).__name__}."
        )
    entries = variables.entries_of(values)
    x = variables.x_of(entries[:: -(-len(entries) // MOST_DRAWS)])
    moments = graph.moments(x) / graph.scales(x[0])
    typical = x[np.argsort(np.linalg.norm(moments - np.median(moments, axis=0), axis=1))[0]]
    if not (graph.is_admissible(typical) and np.isfinite(graph.jacobian(typical[None])).all()):
        raise ValueError(
            "These values are outside the model, or on its boundary. Each must be inside its "
            "variable's bounds, and each covariance matrix positive definite."
        )
    return typical


def _directions(point: GraphPoint, status: Status) -> tuple[Direction, ...]:
    """A flat direction that leads to no other solution is only weak."""
    of_flat = "structural" if status == Status.UNIDENTIFIED else "weak"
    found = []
    for kind, basis in [("rotational", point.rotations), (of_flat, flat_directions(point))]:
        for change in point.change(simplest_basis(basis).T):
            is_moved = np.abs(change) > UNMOVED * point.units
            direction = Direction(
                kind=kind,
                variables=tuple(dict.fromkeys(point.graph.variables.owners[is_moved].tolist())),
                parameters=tuple(point.labels[i] for i in np.flatnonzero(is_moved)),
                cells=change * is_moved,
            )
            found.append(direction)
    return tuple(found)


def _idle(point: GraphPoint, names: list[str]) -> dict[str, list[str]]:
    """For each variable, its name if the moments do not involve it, or any such entries of it."""
    variables, found = point.graph.variables, {}
    for name in names:
        if name.endswith("_unobserved"):  # the missing values that PyMC imputes
            continue
        is_used = point.graph.is_used[variables.positions.get(name, [])]
        if not is_used.any():
            found[name] = [name]
        elif not is_used.all():
            is_idle = (variables.owners == name) & np.isinf(point.units)
            found[name] = [point.labels[i] for i in np.flatnonzero(is_idle)]
    return found
