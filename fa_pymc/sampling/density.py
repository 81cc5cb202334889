"""A posterior in the sampler's coordinates z: the very function that NUTS calls.

The Gaussian that matches it at its peak gives a table its coordinates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from fa_pymc.data.arrays import Array, members_of
from fa_pymc.data.standardized import Stack
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling import table_coordinates
from fa_pymc.sampling.coordinates import (
    STEADY_FACTOR,
    STRONG_FACTOR,
    choose_coordinates,
    locate,
    n_coordinates,
    n_strong_factors,
    symmetric_coordinates,
)
from fa_pymc.sampling.kernels import constrained, exploratory
from fa_pymc.sampling.kernels.common import Positive, as_positive, as_student_t
from fa_pymc.sampling.kernels.compiler import CompiledDensity, compile_density
from fa_pymc.sampling.kernels.constrained import Group, Polynomial, Rescaling, Whitened
from fa_pymc.sampling.kernels.likelihood import Rows
from fa_pymc.sampling.kernels.products import STRIDE
from fa_pymc.sampling.peak import curvature_at, curvature_column, find_peak
from fa_pymc.sampling.ridges import follow_ridges
from fa_pymc.sampling.table_coordinates import (
    ABSENT,
    entries_of,
    recentred,
    rough_coordinates,
    rough_errors,
)
from fa_pymc.sampling.transforms import TRANSITION, inverse_root
from fa_pymc.spec.priors import Gamma, Normal, Priors
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.tabulated import Rescaled, Tabulated

MOST_WHITENED = 2500  # parameters; with more, the eigenvectors would cost more than the sampling
MOST_IN_CURVATURE = 4000  # parameters, whose curvature then takes 128 MB
UNRELATED = 0.01  # a partial correlation so small that the sampler does not notice it
NEAR_ONE = 1.25  # as in `transforms`, but here each direction that is kept has all q entries
LEAST_CURVATURE = 1e-4  # per squared rough error, in case the peak was not reached
# Chains start about one unit from θ, and under tied covariances a long way is seldom proper.
PRIOR_UNIT = 0.05
CHUNK_CELLS = 16384  # rows are taken about this many cells at a time, to stay in the CPU's cache
NEAR_CENTER = 2  # standard deviations; a mean that is further out would cost a scatter digits
LEAST_CHUNK_ROWS = 64  # with fewer, matrix products are slow


@dataclass(frozen=True)
class Parameterization:
    """A choice of coordinates. It affects the sampler's speed, and never the posterior.

    Attributes
    ----------
    careful : bool
        Whether an exploratory model pins only its strong factors; unwhitened, only its steady ones.
        And whether any other model, if it is whitened, has its ridges straightened.
    whiten : bool
        Whether the correlations at the mode are undone.
    transition : float
        Where a variance's coordinate turns from logarithmic to linear; see `transforms.py`.
    keeps_rotation : bool
        Whether all of an exploratory Λ is free, so that a sampler must travel along the rotations.
    """

    careful: bool = False
    whiten: bool = True
    transition: float = TRANSITION
    keeps_rotation: bool = False


USUAL = Parameterization()


class Evaluation(NamedTuple):
    """The density at one z. `value` is the problem's `log_density` at θ, plus `log_jacobian`."""

    value: float
    gradient: Array
    theta: Array
    log_jacobian: float


@dataclass(frozen=True, eq=False)
class Density:
    """A compiled log density, whose outputs are θ and then the log-Jacobian.

    Attributes
    ----------
    locate : function
        The z (..., size) of each θ; where the rotation is left out, the z with the same Σ and μ.
    cost : float
        The `gradient_cost` of one evaluation.
    """

    compiled: CompiledDensity
    locate: Callable[[Array], Array]
    cost: float

    @property
    def size(self) -> int:
        return self.compiled.size

    def evaluate(self, z: Array) -> Evaluation:
        outputs = self.compiled.outputs(z)
        return Evaluation(*self.compiled.log_density(z), outputs[:-1], float(outputs[-1]))

    def thetas(self, z: Array) -> Array:
        """θ at z (..., size)."""
        return self.compiled.outputs(z)[..., :-1]


def gaussian_density(problem: Problem, theta: Array, how: Parameterization = USUAL) -> Density:
    """The posterior of a Gaussian problem with priors, in coordinates centred on a proper θ."""
    if not problem.can_rotate:
        return constrained_density(problem, theta, how)
    mode, n_pinned = problem.point_at(theta), problem.n_factors
    if how.keeps_rotation:
        return exploratory_density(problem, symmetric_coordinates(problem, mode))
    if how.careful:
        n_pinned = n_strong_factors(mode, STRONG_FACTOR if how.whiten else STEADY_FACTOR)
    coordinates = choose_coordinates(problem, mode, n_pinned, how.whiten, how.transition)
    return exploratory_density(problem, coordinates)


def exploratory_density(problem: Problem, coordinates: exploratory.Coordinates) -> Density:
    """The posterior of a problem that can rotate, in these coordinates.

    No constant is dropped: over the z whose pinned Tᵢᵢ are positive, as `locate` gives them, the
    density integrates to the marginal likelihood of the standardised data.
    """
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

    def locate_theta(theta: Array) -> Array:
        return locate(coordinates, problem.point_at(theta))

    cost = gradient_cost(inputs.rows.values.size, k)
    return Density(compiled, locate_theta, cost)


def constrained_density(problem: Problem, theta: Array, how: Parameterization = USUAL) -> Density:
    """The posterior of any table, centred on the peak that is uphill of a proper θ.

    Only LKJ's constant is dropped: `prior_density` integrates to it. Apart from that, the integral
    over all z, and so all signs, is the marginal likelihood of the standardised data.
    """
    table, priors = problem.table, problem.priors
    assert priors is not None
    groups, prior = table_groups(table, problem.stacks), TablePrior.of(table, priors)
    rough = rough_coordinates(
        prior, theta, rough_errors(problem, theta), how.transition, has_ridges=True
    )
    # Under a learned scale the peak can lie at Λ = 0, far from the posterior's mass.
    guide = _bind_table(TablePrior.of(table, priors.for_mode()), rough, groups).compiled.log_density
    peak = find_peak(guide, np.zeros(len(theta)))
    center, decorrelation, bends = rough.center + rough.scale * peak, rough.whitening, rough.bends
    if how.whiten and len(theta) <= MOST_IN_CURVATURE:
        curvature = np.nan_to_num(curvature_at(guide, peak))
        spreads = _spreads(curvature.diagonal())
        curvature *= np.outer(spreads, spreads)
        is_followed = how.careful and len(theta) <= MOST_WHITENED
        if is_followed and (ridges := follow_ridges(guide, peak, spreads, curvature)):
            decorrelation = [Whitened(np.arange(len(theta)), ridges.whitening(curvature, NEAR_ONE))]
            bends = ridges.bends
        else:
            decorrelation = _whitening(curvature) or decorrelation
    else:
        diagonal = [curvature_column(guide, peak, i)[i] for i in range(len(theta))]
        spreads = _spreads(np.nan_to_num(diagonal))
    bent = rough._replace(bends=bends)
    coordinates = recentred(prior, bent, center, rough.scale * spreads, decorrelation)
    return _bind_table(prior, coordinates, groups)


def prior_density(table: ParameterTable, priors: Priors, theta: Array) -> Density:
    """The prior alone, in coordinates centred on a proper θ."""
    prior = TablePrior.of(table, priors)
    rough = rough_coordinates(prior, theta, np.ones(len(theta)), TRANSITION)
    coordinates = recentred(prior, rough, rough.center, PRIOR_UNIT * rough.scale, rough.whitening)
    p = table.n_variables
    no_rows = Stack(np.zeros((0, p)), np.zeros(0), np.arange(0), np.zeros((0, p)), np.zeros(0))
    return _bind_table(prior, coordinates, table_groups(table, (no_rows,)), has_data=False)


def _whitening(curvature: Array) -> list[Whitened]:
    """A whitening matrix for each set of parameters that is hardly correlated with the others."""
    labels = connected_components(np.abs(curvature) > UNRELATED, directed=False)[1]
    return [
        Whitened(own, inverse_root(curvature[np.ix_(own, own)], NEAR_ONE))
        for own in members_of(labels)
        if len(own) <= MOST_WHITENED
    ]


def _spreads(curvatures: Array) -> Array:
    return np.maximum(np.abs(curvatures), LEAST_CURVATURE) ** -0.5


def _bind_table(
    prior: TablePrior,
    coordinates: constrained.Coordinates,
    groups: list[Group],
    has_data: bool = True,
) -> Density:
    q = prior.table.n_parameters
    inputs = table_inputs(prior, coordinates, groups, has_data)
    compiled = compile_density(
        constrained.density, constrained.parameters, inputs, size=q, n_outputs=q + 1
    )
    n_columns = prior.table.n_factors + len(prior.table.correlated)
    cost = sum(gradient_cost(group.rows.values.size, n_columns) for group in groups)
    return Density(compiled, partial(table_coordinates.locate, coordinates), cost)


def table_inputs(
    prior: TablePrior, coordinates: constrained.Coordinates, groups: list[Group], has_data: bool
) -> constrained.Inputs:
    """A table and its prior, as compiled code takes them."""
    q = prior.table.n_parameters
    # The compiled code takes no empty list, so each begins with a prior on nothing.
    student = [as_student_t(Normal(1.0), np.zeros(q, dtype=bool))]
    tabulated = [constrained.TabulatedPrior(Positive(), np.zeros(0, dtype=int))]
    for part, positions in prior.parts.values():
        if isinstance(part, Gamma | Tabulated | Rescaled):
            tabulated.append(constrained.TabulatedPrior(as_positive(part), positions))
        else:
            student.append(as_student_t(part, np.isin(np.arange(q), positions)))
    return constrained.Inputs(
        coordinates=coordinates,
        groups=groups,
        has_data=int(has_data),
        scale=Rescaling(*prior.exchangeable.scale),
        origin=Polynomial(*prior.exchangeable.origin),
        contrasts=Polynomial(*prior.exchangeable.contrasts),
        student_priors=student,
        tabulated_priors=tabulated,
        lkj_eta=float(prior.correlations.eta),
    )


def table_groups(table: ParameterTable, stacks: tuple[Stack, ...]) -> list[Group]:
    """Each group's rows, and where its matrices' entries are in θ."""
    groups = []
    for g, stack in enumerate(stacks):
        cells = table.cell_numbers.take(g)
        residuals = cells.residual_covariance.copy()
        np.fill_diagonal(residuals, cells.uniquenesses[table.correlated])
        higher_order = np.pad(cells.higher_order, (0, 1), constant_values=ABSENT)
        group = Group(
            rows=as_rows(stack),
            loadings=entries_of(table, np.column_stack([cells.loadings, cells.intercepts])),
            higher_order=entries_of(table, higher_order),
            disturbances=entries_of(table, cells.disturbance_covariance),
            factor_intercepts=entries_of(table, cells.factor_intercepts[:, None]),
            uniquenesses=entries_of(table, cells.uniquenesses[:, None]),
            residuals=entries_of(table, residuals),
            correlated=table.correlated.astype(int),
        )
        groups.append(group)
    return groups


def as_rows(stack: Stack) -> Rows:
    """The stack as the compiled likelihood takes it."""
    observed, counts = stack.observed.astype(float), stack.counts.astype(float)
    p, sizes = observed.shape[1], observed.sum(axis=1).astype(int)
    is_near = np.abs(stack.values).max(axis=1, initial=0) <= NEAR_CENTER * stack.mean_weights
    is_complete = (sizes == p)[stack.missingness]
    is_spread = (stack.mean_weights == 0) & ~is_near
    # A scatter pays only for many rows that stand for a covariance, which the t family never has.
    in_scatter = is_complete & (is_spread | is_near) & (np.sum(is_complete & is_spread) >= p / 2)
    # Rows that share their missingness are quicker to solve for, so a large set is kept apart.
    is_large = (np.bincount(stack.missingness) >= LEAST_CHUNK_ROWS)[stack.missingness]
    kinds = np.where(in_scatter, -2, np.where(is_large, stack.missingness, -1))
    order = np.lexsort((stack.missingness, sizes[stack.missingness], kinds))
    most_rows = max(CHUNK_CELLS // p, LEAST_CHUNK_ROWS)
    chunks = [
        chunk
        for own in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1)
        if len(own)
        for chunk in np.array_split(own, math.ceil(len(own) / most_rows))
    ]
    positions = [_padded(own, "edge") for own in chunks]
    order = np.concatenate([order[:0], *positions])
    scattered = np.column_stack([stack.values[in_scatter], stack.mean_weights[in_scatter]])

    def by_chunk(values: Array) -> Array:
        return np.concatenate([[], *(_padded(values[own].T).ravel() for own in chunks)])

    return Rows(
        starts=np.cumsum([0, *map(len, positions)]),
        values=by_chunk(stack.values),
        seen=by_chunk(observed[stack.missingness]),
        positions=order,
        mean_weights=by_chunk(stack.mean_weights),
        missingness=stack.missingness[order].astype(int),
        observed=_padded(observed.T),
        counts=_padded(counts),
        sizes=_padded(sizes, "edge"),
        column_counts=counts @ observed,
        scatter=scattered.T @ scattered if len(scattered) else np.zeros((0, 0)),
        n_scatter_chunks=sum(bool(in_scatter[own[0]]) for own in chunks),
    )


def _padded(values: Array, mode: Literal["constant", "edge"] = "constant") -> Array:
    """The values, with their last axis padded to whole strides, unless it is less than one."""
    length = values.shape[-1]
    widths = [(0, 0)] * (values.ndim - 1) + [(0, -length % STRIDE if length > STRIDE else 0)]
    return np.ascontiguousarray(np.pad(values, widths, mode))


def gradient_cost(n_cells: int, n_factors: int) -> float:
    """The multiplications in one gradient, roughly, allowing for small problems' fixed costs."""
    return (n_cells + 2000) * (n_factors + 8)
