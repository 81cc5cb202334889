"""A constrained model's posterior in the sampler's coordinates: the function that NUTS calls."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling import laplace, whitening
from fa_pymc.sampling.density import as_rows
from fa_pymc.sampling.kernels import constrained
from fa_pymc.sampling.kernels.compiler import CompiledDensity, compile_density
from fa_pymc.sampling.kernels.exchangeable import Polynomial, Rescaling
from fa_pymc.sampling.kernels.groups import Group
from fa_pymc.sampling.kernels.priors import Positive, as_positive, as_student_t
from fa_pymc.sampling.positive import TRANSITION
from fa_pymc.sampling.table_coordinates import (
    ABSENT,
    entries_of,
    locate,
    recentred,
    rough_coordinates,
    rough_errors,
)
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.priors import Gamma, Normal, Priors
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.tabulated import Tabulated

MOST_WHITENED = 2500  # parameters; with more, the eigenvectors would cost more than the sampling
NEAR_ONE = 1.25  # as in `whitening`, but here each direction that is kept has all q entries
LEAST_CURVATURE = 1e-4  # per squared rough error, in case the peak was not reached
# Chains start about one unit from θ, and under tied covariances a long way is seldom proper.
PRIOR_UNIT = 0.05


class Evaluation(NamedTuple):
    """At one z. `value` is the problem's `log_density` at θ, plus `log_jacobian`."""

    value: float
    gradient: Array
    theta: Array
    log_jacobian: float


@dataclass(frozen=True, eq=False)
class ConstrainedDensity:
    """Only LKJ's constant is dropped: `prior_density` integrates to it. Apart from that, the
    integral over all z, and so all signs, is the marginal likelihood of the standardised data.
    """

    coordinates: constrained.Coordinates
    compiled: CompiledDensity

    @property
    def size(self) -> int:
        return self.compiled.size

    def evaluate(self, z: Array) -> Evaluation:
        value, gradient = self.compiled.log_density(z)
        outputs = self.compiled.outputs(z)
        return Evaluation(value, gradient, self.read(outputs), float(outputs[-1]))

    def thetas(self, z: Array) -> Array:
        """θ at z (..., size)."""
        return self.read(self.compiled.outputs(z))

    def locate(self, theta: Array) -> Array:
        """The z (..., size) of each θ."""
        return locate(self.coordinates, theta)

    def read(self, outputs: Array) -> Array:
        """θ, from the compiled function's `outputs` (..., n_outputs)."""
        return outputs[..., :-1]


def constrained_density(
    problem: Problem, theta: Array, whiten: bool = True, transition: float = TRANSITION
) -> ConstrainedDensity:
    """For a problem with priors, centred on the peak that is uphill of a proper θ."""
    table, priors = problem.table, problem.priors
    assert priors is not None
    groups, prior = _groups(table, problem.stacks), TablePrior.of(table, priors)
    rough = rough_coordinates(prior, theta, rough_errors(problem, theta), transition)
    # Under a learned scale the peak can lie at Λ = 0, far from the posterior's mass.
    guide = _bind(TablePrior.of(table, priors.for_mode()), rough, groups).compiled
    peak = laplace.climb(guide, np.zeros(len(theta)))
    if whiten and len(theta) <= MOST_WHITENED:
        curvature = np.nan_to_num(laplace.curvature(guide, peak))
        spreads = _spreads(curvature.diagonal())
        decorrelation = whitening.inverse_root(curvature * np.outer(spreads, spreads), NEAR_ONE)
    else:
        diagonal = [laplace.curvature_column(guide, peak, i)[i] for i in range(len(theta))]
        spreads, decorrelation = _spreads(np.nan_to_num(diagonal)), rough.whitening
    center = rough.center + rough.scale * peak
    coordinates = recentred(prior, rough, center, rough.scale * spreads, decorrelation)
    return _bind(prior, coordinates, groups)


def prior_density(table: ParameterTable, priors: Priors, theta: Array) -> ConstrainedDensity:
    """The prior alone, in coordinates centred on a proper θ."""
    prior = TablePrior.of(table, priors)
    rough = rough_coordinates(prior, theta, np.ones(len(theta)), TRANSITION)
    coordinates = recentred(prior, rough, rough.center, PRIOR_UNIT * rough.scale, rough.whitening)
    p = table.n_variables
    no_rows = Stack(np.zeros((0, p)), np.zeros(0), np.arange(0), np.zeros((0, p)), np.zeros(0))
    return _bind(prior, coordinates, _groups(table, (no_rows,)), has_data=False)


def _spreads(curvatures: Array) -> Array:
    return np.maximum(np.abs(curvatures), LEAST_CURVATURE) ** -0.5


def _bind(
    prior: TablePrior,
    coordinates: constrained.Coordinates,
    groups: list[Group],
    has_data: bool = True,
) -> ConstrainedDensity:
    q = prior.table.n_parameters
    # The compiled code takes no empty list, so each begins with a prior on nothing.
    student = [as_student_t(Normal(1.0), np.zeros(q, dtype=bool))]
    tabulated = [constrained.Tabulated(Positive(), np.zeros(0, dtype=int))]
    for part, positions in prior.parts.values():
        if isinstance(part, Gamma | Tabulated):
            tabulated.append(constrained.Tabulated(as_positive(part), positions))
        else:
            student.append(as_student_t(part, np.isin(np.arange(q), positions)))
    inputs = constrained.Inputs(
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
    compiled = compile_density(
        constrained.density, constrained.parameters, inputs, size=q, n_outputs=q + 1
    )
    return ConstrainedDensity(coordinates, compiled)


def _groups(table: ParameterTable, stacks: tuple[Stack, ...]) -> list[Group]:
    """Each group's rows, and where its matrices' entries are in θ."""
    # `arrange` leaves 0 where no cell is listed, so the cells are counted from 1 on the way in.
    numbers = Matrices(*(part - 1 for part in table.arrange(np.arange(len(table.index)) + 1)))
    groups = []
    for g, stack in enumerate(stacks):
        cells = numbers.take(g)
        residuals = cells.residual_covariance.copy()
        np.fill_diagonal(residuals, cells.uniquenesses[table.correlated])
        higher_order = np.pad(cells.higher_order, (0, 1), constant_values=ABSENT)
        group = Group(
            rows=as_rows(stack),
            loadings=entries_of(table, np.column_stack([cells.loadings, cells.intercepts])),
            higher_order=entries_of(table, higher_order),
            n_orders=_longest_chain(cells.higher_order != ABSENT),
            disturbances=entries_of(table, cells.disturbance_covariance),
            factor_intercepts=entries_of(table, cells.factor_intercepts[:, None]),
            uniquenesses=entries_of(table, cells.uniquenesses[:, None]),
            residuals=entries_of(table, residuals),
            correlated=table.correlated.astype(int),
        )
        groups.append(group)
    return groups


def _longest_chain(loads_on: Array) -> int:
    length, reaches = 0, loads_on
    while reaches.any():
        length, reaches = length + 1, reaches @ loads_on
    return length
