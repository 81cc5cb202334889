"""The exploratory posterior in the sampler's coordinates: the very function that NUTS calls."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling.coordinates import (
    choose_coordinates,
    locate,
    n_coordinates,
    symmetric_coordinates,
)
from fa_pymc.sampling.kernels import exploratory
from fa_pymc.sampling.kernels.compiler import CompiledDensity, compile_density
from fa_pymc.sampling.kernels.likelihood import Rows
from fa_pymc.sampling.kernels.priors import as_positive, as_student_t
from fa_pymc.sampling.positive import TRANSITION
from fa_pymc.spec.point import Point


class Evaluation(NamedTuple):
    """At one z. `value` is ℓ + log prior + `log_jacobian`, on the standardised scale."""

    value: float
    gradient: Array
    point: Point
    log_jacobian: float


@dataclass(frozen=True, eq=False)
class ExploratoryDensity:
    """No constant is dropped: over the z whose pinned Tᵢᵢ are positive, as `locate` gives them,
    the density integrates to the marginal likelihood of the standardised data.
    """

    coordinates: exploratory.Coordinates
    compiled: CompiledDensity

    @property
    def size(self) -> int:
        return self.compiled.size

    def evaluate(self, z: Array) -> Evaluation:
        value, gradient = self.compiled.log_density(z)
        outputs = self.compiled.outputs(z)
        return Evaluation(value, gradient, self.read(outputs), float(outputs[-1]))

    def points(self, z: Array) -> Point:
        """The points at z (..., size)."""
        return self.read(self.compiled.outputs(z))

    def locate(self, points: Point) -> Array:
        """The z (..., size) with the same Σ and μ as `points`."""
        return locate(self.coordinates, points)

    def read(self, outputs: Array) -> Point:
        """The points in the compiled function's `outputs` (..., n_outputs)."""
        layout = Point(self.coordinates.center[:, :-1], np.empty(0), np.empty(0))
        return layout.unravel(outputs[..., :-1])


def exploratory_density(
    problem: Problem,
    mode: Point,
    n_pinned: int | None = None,
    whiten: bool = True,
    transition: float = TRANSITION,
) -> ExploratoryDensity:
    """For a problem with priors, centred on `mode`. By default all k rows are pinned."""
    n_pinned = problem.n_factors if n_pinned is None else n_pinned
    return _bind(problem, choose_coordinates(problem, mode, n_pinned, whiten, transition))


def rotating_density(problem: Problem, mode: Point) -> ExploratoryDensity:
    """The same posterior with all of Λ free, so that a sampler must travel along the rotations."""
    return _bind(problem, symmetric_coordinates(problem, mode))


def _bind(problem: Problem, coordinates: exploratory.Coordinates) -> ExploratoryDensity:
    priors, p, k = problem.priors, problem.data.n_variables, problem.n_factors
    assert priors is not None
    inputs = exploratory.Inputs(
        coordinates=coordinates,
        rows=as_rows(problem.data.stack),
        loading_prior=as_student_t(priors.of_loadings, np.ones(p * k, dtype=bool)),
        uniqueness_prior=as_positive(priors.of_uniquenesses),
        mean_prior=as_student_t(priors.of_means, np.ones(p, dtype=bool)),
    )
    compiled = compile_density(
        exploratory.density,
        exploratory.parameters,
        inputs,
        size=n_coordinates(coordinates),
        n_outputs=p * (k + 2) + 1,
    )
    return ExploratoryDensity(coordinates, compiled)


def as_rows(stack: Stack) -> Rows:
    """The stack as the compiled likelihood takes it."""
    observed, counts = stack.observed.astype(float), stack.counts.astype(float)
    in_scatter = observed.all(axis=1)[stack.missingness] & (stack.mean_weights == 0)
    if in_scatter.sum() < observed.shape[1] / 2:  # then the rows themselves cost less
        in_scatter[:] = False
    order, scattered = np.argsort(~in_scatter, kind="stable"), stack.values[in_scatter]
    return Rows(
        values=stack.values[order],
        mean_weights=stack.mean_weights[order].astype(float),
        missingness=stack.missingness[order].astype(int),
        observed=observed,
        counts=counts,
        column_counts=counts @ observed,
        scatter=scattered.T @ scattered if len(scattered) else np.zeros((0, 0)),
        n_scatter_rows=len(scattered),
    )
