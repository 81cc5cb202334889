"""A user's model at one value of its free variables, in the form that the searches take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from scipy.linalg import null_space, orth

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import DIFFERENCE_STEP
from fa_pymc.identification.design import REVERSED_SHARES
from fa_pymc.identification.equivalents import FLAT
from fa_pymc.identification.moment_point import MomentPoint
from fa_pymc.model.moments.graph import MomentGraph
from fa_pymc.rotation.orientation import procrustes

NO_EFFECT = 1e-10  # on the standardised moments, of a change by a coordinate's generic size
# A generic value is resized if doubling it would change the standardised moments by less or more.
LEAST_EFFECT, USUAL_EFFECT, MOST_EFFECT = 0.01, 0.3, 30
MOST_RESIZINGS, MOST_GROWTH = 12, 30
WIDE_SPREAD = 1.5  # of the logs of a start's sizes
PYTHON_COST = 30  # of a number in one step of a graph, in multiplications, over all of its steps


@dataclass(frozen=True, eq=False)
class GraphPoint(MomentPoint):
    """θ is the departure of the used coordinates from `origin`, in `steps`.

    At the origin, each step changes the moments, in their `scales`, by a vector of length 1.
    `values` are the entries of the free variables, which `labels` names.
    """

    graph: MomentGraph
    origin: Array
    steps: Array
    scales: Array
    sizes: Array  # of generic values of x
    theta: Array

    @classmethod
    def of(cls, graph: MomentGraph, x: Array, sizes: Array) -> "GraphPoint":
        effects = _effects(graph, x)[graph.is_used]
        own = sizes[graph.is_used]
        steps = np.divide(1, effects, out=own.copy(), where=effects * own > NO_EFFECT)
        return cls(graph, x, steps, graph.scales(x), sizes, np.zeros(len(steps)))

    def at(self, theta: Array) -> "GraphPoint":
        return replace(self, theta=theta)

    @property
    def labels(self) -> list[str]:
        return self.graph.variables.labels

    @property
    def n_moments(self) -> int:
        return self.graph.n_moments

    @property
    def step_cost(self) -> float:
        return max(super().step_cost, PYTHON_COST * self.graph.jacobian_values)

    def x_at(self, theta: Array) -> Array:
        """The x (s, coordinates) at θ (..., q)."""
        theta = np.reshape(theta, (int(np.prod(theta.shape[:-1])), len(self.steps)))
        x = np.tile(self.origin, (len(theta), 1))
        x[:, self.graph.is_used] += theta * self.steps
        return x

    def theta_at(self, x: Array) -> Array:
        return (x - self.origin)[..., self.graph.is_used] / self.steps

    def theta_of(self, values: Mapping[str, Any]) -> Array:
        """The θ (s, q) of the variables' values, which may have leading axes of draws."""
        variables = self.graph.variables
        return self.theta_at(variables.x_of(variables.entries_of(values)))

    def values_at(self, theta: Array) -> Array:
        entries = self.graph.variables.entries_at(self.x_at(theta))
        return entries.reshape(*theta.shape[:-1], entries.shape[-1])

    def variables_at(self, theta: Array) -> dict[str, Array]:
        return self.graph.variables.by_name(self.values_at(theta))

    def change(self, direction: Array) -> Array:
        """How the entries (..., entries) move with a `direction` (..., q) of θ."""
        return direction @ self._slopes

    @cached_property
    def units(self) -> Array:
        """How far a step of θ can move each entry. It is infinite for one that none moves."""
        lengths = np.linalg.norm(self._slopes, axis=0)
        return np.where(lengths > 0, lengths, np.inf)

    def moments(self, theta: Array) -> Array:
        moments = self.graph.moments(self.x_at(theta)) / self.scales
        return moments.reshape(*theta.shape[:-1], self.n_moments)

    def jacobian(self, theta: Array) -> Array:
        jacobian = self.graph.jacobian(self.x_at(theta))[..., self.graph.is_used]
        return jacobian * self.steps / self.scales[:, None]

    def is_admissible(self, theta: Array) -> bool:
        return self.graph.is_admissible(self.x_at(theta)[0])

    @property
    def rotations(self) -> Array:
        return self._rotation[0]

    @property
    def rotated_axes(self) -> dict[str, int]:
        """The axis of the factors, for each variable that a rotation turns."""
        return self._rotation[1]

    def distance(self, theta: Array) -> float:
        """Two solutions also differ if they disagree on a moment that is never observed."""
        unseen = self.graph.standardized(self.x_at(theta)[0]) - self._all_moments
        return float(np.abs(np.append(self.gaps(theta), unseen)).max())

    def gaps(self, theta: Array) -> Array:
        """By how many `units` each entry differs from this point's, but for signs and rotations."""
        variables, is_used = self.graph.variables, np.isfinite(self.units)
        own = variables.by_name(self._own_values * is_used)
        other = variables.by_name(self.values_at(theta) * is_used)
        for name, axis in self.rotated_axes.items():
            target, turned = (_factors_last(values[name], axis) for values in (own, other))
            for place in np.ndindex(turned.shape[:-2]):
                turned[place] = turned[place] @ procrustes(turned[place], target[place])
        sizes = [
            np.abs(variables.entries_of(values) - self.graph.centers) for values in (own, other)
        ]
        return np.abs(sizes[0] - sizes[1]).min(axis=0) / self.units

    def random_starts(self, n_starts: int, rng: np.random.Generator) -> Array:
        """Starts (s, q): by turns with the point's signs, with any signs, and near the point.

        Half as many again follow whose sizes vary widely, as a second solution may be a reciprocal.
        """
        x, starts = self.x_at(self.theta)[0], []
        sizes = np.where(self.graph.variables.is_transformed, 1, self._usual_sizes(x))
        for i in range(n_starts):
            if i % 3 < 2:
                start = self.graph.anywhere(rng, 0.5 * (i % 3), np.where(x < 0, -sizes, sizes))
            else:
                start = x * rng.lognormal(0, 0.7, len(x)) * rng.choice([-1, 1, 1, 1], len(x))
                start = self.graph.variables.within_bounds(start[None])[0]
            starts.append(self.theta_at(start))
        for _ in range(n_starts // 2):
            wide = np.where(x < 0, -sizes, sizes) * rng.lognormal(0, WIDE_SPREAD, len(x))
            starts.append(self.theta_at(self.graph.anywhere(rng, 0, wide)))
        return np.reshape(starts, (len(starts), len(self.theta)))

    def _usual_sizes(self, x: Array) -> Array:
        """The sizes of the point's coordinates, but at least a step, so that none is zero."""
        sizes = np.abs(x)
        sizes[self.graph.is_used] = np.maximum(1.5 * sizes[self.graph.is_used], self.steps / 2)
        return sizes

    @cached_property
    def _own_values(self) -> Array:
        return self.values

    @cached_property
    def _all_moments(self) -> Array:
        return self.graph.standardized(self.x_at(self.theta)[0])

    @cached_property
    def _slopes(self) -> Array:
        """The derivatives of the entries in θ (q, entries)."""
        nudges = DIFFERENCE_STEP * np.eye(len(self.theta))
        ahead, behind = (self.values_at(self.theta + side * nudges) for side in (1, -1))
        return (ahead - behind) / (2 * DIFFERENCE_STEP)

    @cached_property
    def _rotation(self) -> tuple[Array, dict[str, int]]:
        """The flat directions that only rotate free variables; and each one's axis of factors.

        One of those variables must be a matrix, whose shorter axis is taken to be the factors'.
        Loadings that are named one by one are confirmatory, as those of model syntax are.
        """
        variables, x = self.graph.variables, self.x_at(self.theta)[0] * self.graph.is_used
        plain = {n: at for n, at in variables.positions.items() if n not in variables.transforms}
        found = [np.empty((len(self.theta), 0))]
        axes: dict[str, int] = {}
        widths = {min(at.shape[-2:]) for at in plain.values() if at.ndim > 1} - {0, 1}
        jacobian = self.jacobian(self.theta[None])[0] if widths else None
        for k in sorted(widths):
            turning = {
                name: -1 if at.shape[-1] == k else -2
                for name, at in plain.items()
                if k in at.shape[-2:]
            }
            moves = [m for name, axis in turning.items() for m in _turns(x, plain[name], axis)]
            candidates = orth(self.theta_at(self.origin + np.array(moves)).T)
            flat = candidates @ _null_space(jacobian @ candidates)
            is_matrix = np.zeros(len(x), dtype=bool)
            for name in turning:
                is_matrix[plain[name]] = plain[name].ndim > 1
            flat = flat @ null_space(_null_space(flat[is_matrix[self.graph.is_used]]).T)
            is_moved = np.zeros(len(x), dtype=bool)
            is_moved[self.graph.is_used] = np.linalg.norm(flat, axis=1) > FLAT
            axes |= {name: axis for name, axis in turning.items() if is_moved[plain[name]].any()}
            found.append(flat)
        return orth(np.hstack(found)), axes


def _null_space(matrix: Array) -> Array:
    _, sizes, vectors = np.linalg.svd(np.linalg.qr(matrix, mode="r"))
    return vectors[np.sum(sizes > FLAT) :].T


def _factors_last(values: Array, axis: int) -> Array:
    """A view (..., rows, k) of a variable that has the factors on this axis."""
    return np.atleast_2d(values) if axis == -1 else values.mT


def _turns(x: Array, positions: Array, axis: int) -> Iterator[Array]:
    """The change in x when one matrix of a variable turns in the plane of two factors."""
    positions = _factors_last(positions, axis)
    for place in np.ndindex(positions.shape[:-2]):
        for first, second in combinations(positions[place].T, 2):
            move = np.zeros(len(x))
            move[first], move[second] = x[second], -x[first]
            yield move


def _effects(graph: MomentGraph, x: Array) -> Array:
    """The length of the change in the standardised moments, per unit of each coordinate."""
    return np.linalg.norm(graph.jacobian(x[None])[0] / graph.scales(x)[:, None], axis=0)


def generic_sizes(graph: MomentGraph) -> Array:
    """Sizes of x at which every coordinate matters, whatever the units of the model's constants."""
    x, sizes = graph.start, np.ones(len(graph.start))
    for _ in range(MOST_RESIZINGS):
        effects = _effects(graph, x) * np.abs(x)
        is_off = (effects > MOST_EFFECT) | ((effects < LEAST_EFFECT) & (effects > 0))
        is_off &= graph.is_used & ~graph.variables.is_transformed
        if not is_off.any():
            break
        growth = np.ones(len(x))
        growth[is_off] = np.sqrt(USUAL_EFFECT / effects[is_off]).clip(1 / MOST_GROWTH, MOST_GROWTH)
        growth[graph.variables.within_bounds((x * growth)[None])[0] != x * growth] = 1
        if (growth == 1).all() or not graph.is_admissible(x * growth):
            break
        x, sizes = x * growth, sizes * growth
    return sizes


def generic_points(graph: MomentGraph, seed: int = 0) -> list[GraphPoint]:
    """Generic points: some with positive values, and some with values of either sign."""
    rng, sizes = np.random.default_rng(seed), generic_sizes(graph)
    found = [graph.generic(rng, share, sizes) for share in REVERSED_SHARES]
    return [
        GraphPoint.of(graph, x, sizes) for x in [x for x in found if x is not None] or [graph.start]
    ]
