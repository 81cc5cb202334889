"""The t posterior: NUTS, in the coordinates of a Gaussian posterior for the weighted rows."""

from dataclasses import dataclass, fields, replace

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.families.sampler import Sampler
from fa_pymc.families.student import kernels
from fa_pymc.families.student.likelihood import StudentTerms
from fa_pymc.families.student.tails import NU_PRIOR, nu_prior
from fa_pymc.gaussian.objective import with_stacks
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling.density import USUAL, Density, Parameterization, as_rows, gaussian_density
from fa_pymc.sampling.kernels.common import as_positive
from fa_pymc.sampling.kernels.compiler import compile_density
from fa_pymc.spec.priors import Gamma
from fa_pymc.spec.tabulated import Rescaled, log_jacobian, unbounded


@dataclass(frozen=True)
class StudentSampler(Sampler):
    """The table's last cell is 1/ν. If it is free, z ends with a coordinate for ν."""

    def density_at(self, problem: Problem, theta: Array, how: Parameterization = USUAL) -> Density:
        """The log-Jacobian is that of ν, on which the prior is stated."""
        terms, size = problem.objective.terms(problem.table, theta), problem.n_structural
        normal = gaussian_density(_reweighted(problem, terms), theta[:size], how)
        information = -sum(own.second_derivatives(terms.nu).sum() for own in terms.distances)
        tails = _tails(nu_prior(problem.priors), terms.nu, information, len(theta) - size)
        density, parameters = kernels.constrained_density, kernels.constrained_parameters
        if problem.can_rotate:
            density, parameters = kernels.exploratory_density, kernels.exploratory_parameters
        groups = [
            kernels.Group(as_rows(stack), len(terms.covariates), distances)
            for stack, distances in zip(terms.stacks, terms.covariate_distances)
        ]
        inputs = kernels.Inputs(normal.compiled.inputs, groups, tails)
        compiled = compile_density(
            density, parameters, inputs, normal.size + tails.n_free, n_outputs=len(theta) + 1
        )

        def locate(theta: Array) -> Array:
            t = unbounded(1 / theta[..., size:], np.array(tails.lower), np.array(tails.upper))
            of_nu = (t - tails.center) / tails.scale
            return np.concatenate([normal.locate(theta[..., :size]), of_nu], axis=-1)

        return Density(compiled, locate, cost=2 * normal.cost)  # the rows are gone over twice

    def own_variables(self, problem: Problem, theta: Array) -> dict[str, Array]:
        if problem.table.is_free[-1]:
            return {"nu": 1 / theta[..., -1]}
        return {"nu": np.full(theta.shape[:-1], 1 / problem.table.offset[-1])}

    def completed(self, problem: Problem, structural: Array, own: dict[str, Array]) -> Array:
        if problem.table.is_free[-1]:
            return np.column_stack([structural, 1 / own["nu"]])
        return structural


def _tails(prior: Gamma | Rescaled, nu: float, information: float, n_free: int) -> kernels.Tails:
    """The coordinate for ν, centred on `nu`. The `information` is that about log ν."""
    (lower, upper), at = prior.support, np.array([nu])
    center = unbounded(at, np.array(lower), np.array(upper))
    slope = np.exp(log_jacobian(center, np.array(lower), np.array(upper)))[0]  # dν/dt
    of_prior = prior.curvature(at)[0, 0] * slope**2 if isinstance(prior, Rescaled) else 0.0
    curvature = max(information, 0) * (slope / nu) ** 2 + max(of_prior, NU_PRIOR.rate * nu)
    return kernels.Tails(
        n_free, float(center[0]), curvature**-0.5, lower, upper, as_positive(prior)
    )


def _reweighted(problem: Problem, terms: StudentTerms) -> Problem:
    """The Gaussian problem of the rows, with the weights that they have in `terms`."""
    normal = with_stacks(problem, terms.weighted_stacks)
    if not problem.can_rotate:
        return normal
    data = _Weighted.of(problem.data, terms.weighted_stacks[0])
    return replace(normal, objective=replace(normal.objective, data=data))


@dataclass(frozen=True, eq=False)
class _Weighted(Standardized):
    """The data on their own scale, with weighted rows in place of their stand-in rows."""

    weighted: Stack

    @classmethod
    def of(cls, data: Standardized, weighted: Stack) -> "_Weighted":
        parts = {field.name: getattr(data, field.name) for field in fields(Standardized)}
        return replace(cls(**parts, weighted=weighted), blocks=(), rows=weighted.values)

    @property
    def stack(self) -> Stack:
        return self.weighted
