"""The part of a family that says how its posterior is drawn.

By default that is NUTS, on the compiled density that the family supplies, from every mode that
matters. `sample`, `laplace`, `sample_prior` and `evidence` know a family only through this.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.families.choose import family_of
from fa_pymc.families.refusals import Feature, check_design
from fa_pymc.identification.equivalents import Equivalents
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.inference.estimate import Estimate
from fa_pymc.model.sampler import nuts
from fa_pymc.model.sampler.mixing import Assess, Run, Settings
from fa_pymc.model.sampler.modes import Target, sample_modes
from fa_pymc.optimize import solve
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search, tally
from fa_pymc.sampling.density import USUAL, Density, Parameterization
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.signs import with_polarities
from fa_pymc.spec.table import ParameterTable

RIVAL = 15  # in log density below the best: no peak that is lower can be wide enough to matter
IMAGE_REACH = 10  # the same for a mirror image, which is about as wide as its original
# The likelihood's best optima are followed however low they are: a higher one may rest on a
# uniqueness near zero, which the prior rules out.
N_BEST_OPTIMA = 4
TOWARD_MODE = 0.02  # the share of the way to a mode that takes a θ off the boundary
MODE_TOLERANCE = 1e-6
LOG_PRIOR = "log_prior_"  # begins the names of the statistics that are terms of the log prior
OTHER_PARAMETERS = (
    "These draws have other parameters than this model. Give the data, model and priors that "
    "build_model had."
)


@dataclass(frozen=True, eq=False)
class KnownSolutions:
    """What a fit has found, which says where to look for the posterior's modes.

    Attributes
    ----------
    data : GroupedMoments
        The data that were fitted.
    optima : tuple of Solution
        The optima of the fit's search, best first.
    rivals : tuple of ModelPoint
        The other isolated solutions that fit as well as the `estimate`.
    """

    data: GroupedMoments
    estimate: Estimate
    optima: tuple[Solution, ...]
    rivals: tuple[ModelPoint, ...]
    equivalents: Equivalents

    @property
    def best_thetas(self) -> list[Array]:
        """θ of the fit's problem at the optima that are worth following."""
        if not self.optima:
            return [self.estimate.theta]
        n_followed = max(N_BEST_OPTIMA, len(highest_peaks(self.optima, self.estimate.problem)))
        return [optimum.theta for optimum in self.optima[:n_followed]]

    def starts_for(self, problem: Problem) -> list[Array]:
        """The best optima and the rivals as θ of `problem`; none if there is just one solution."""
        scaling, size = self.estimate.problem.scaling.structure, self.estimate.problem.n_structural
        found = [(scaling.stated, scaling.stated_values(x[:size])) for x in self.best_thetas]
        found += [(rival.scaling.stated, rival.values) for rival in self.rivals]
        return [theta_for(problem, *one) for one in found] if len(found) > 1 else []


def theta_for(problem: Problem, table: ParameterTable, values: Array) -> Array:
    """The θ of `problem` that has the `values` of a fit's stated `table`, but for signs."""
    # A prior may free cells that the fit's table does not list. They start at zero.
    wanted, by_cell = problem.scaling.structure, dict(zip(zip(*table.cells), values))
    cells = np.array([by_cell.get(cell, 0.0) for cell in zip(*wanted.stated.cells)])
    assert problem.prior is not None
    return problem.completed(with_polarities(wanted.theta_of(cells), problem.prior.polarities))


class Sampler:
    """How a family's posterior is drawn. Draws are θ, with the family's own parameters last."""

    # Whether the prior is on more than the draws keep, so that their statistics have its terms.
    records_log_prior = False

    def pose(self, data: GroupedMoments, model: FactorModel, priors: Priors) -> Problem:
        """The posterior's problem, for data that a fit has accepted; or a refusal."""
        check_design(Feature.POSTERIOR, data.pooled.weighting, data.pooled.clustering)
        family = family_of(data, model)
        family.check_terms(model, priors)
        return family.pose(data, model, priors.matched(data.pooled.names, model.factors))

    def draw(
        self,
        problem: Problem,
        known: KnownSolutions,
        settings: Settings,
        assess: Assess,
        rng: np.random.Generator,
        explore_rotations: bool = False,
    ) -> Run:
        """Draws from the posterior. The run goes on until `assess` is satisfied, if it can."""
        sampler = nuts.explore_rotations if explore_rotations else nuts.sample_posterior
        return sample_modes(sampler, self.target(problem, known), settings, assess, rng)

    def target(self, problem: Problem, known: KnownSolutions) -> Target:
        """The posterior with its peaks, for NUTS and for Laplace's approximation."""
        if not problem.table.n_parameters:
            raise ValueError("The model fixes every parameter, so there is nothing to sample.")
        with one_blas_thread():
            held = problem.for_center()
            climb = partial(solve.climb, held, tolerance=MODE_TOLERANCE)
            found = solve.with_mirror_images(held, self.search(held, known), climb, IMAGE_REACH)
        peaks = [peak.theta for peak in highest_peaks(found.optima, problem)]
        peaks = checked_number(peaks) if problem.table.term_priors else peaks
        return Target(problem, peaks, self.density_at)

    def search(self, problem: Problem, known: KnownSolutions) -> Search:
        """The peaks that the family's search finds, and those uphill of the `known` solutions."""
        data, model = known.data, known.estimate.model
        found = family_of(data, model).search(data, model, problem, None, np.random.default_rng(0))
        if not (starts := known.starts_for(problem)):
            return found
        best = found.optima[0].theta
        ends = [solve.climb(problem, x + TOWARD_MODE * (best - x), MODE_TOLERANCE) for x in starts]
        return tally([*found.optima, *ends], problem)

    def density_at(self, problem: Problem, theta: Array, how: Parameterization = USUAL) -> Density:
        """The compiled posterior density, in coordinates that are centred on a proper θ."""
        raise NotImplementedError("A family that has no density must `draw` in its own way.")

    def read_pymc_draws(self, problem: Problem, posterior: xr.Dataset) -> Array:
        """θ (chain, draw, ·), from the posterior group of the family's PyMC model.

        It leaves out those of the family's own parameters that the group has as they are.
        """
        from fa_pymc.model.build import THETA

        theta = posterior[THETA].transpose("chain", "draw", ...).to_numpy()
        if theta.shape[-1] != problem.n_structural:
            raise ValueError(OTHER_PARAMETERS)
        return theta

    # The family's own parameters, under the names and in the layout that the tree has.

    def own_variables(self, problem: Problem, theta: Array) -> dict[str, Array]:
        """The values of the family's own parameters at θ (..., q)."""
        return {}

    def completed(self, problem: Problem, structural: Array, own: dict[str, Array]) -> Array:
        """The θ (s, q) that has these `own_variables`."""
        return structural

    def observed(self, data: GroupedMoments, rows: pd.DataFrame) -> Array:
        """The numbers (n, p) that stand for the `rows` in a tree's `observed_data`."""
        return rows.to_numpy(copy=True)


def highest_peaks(optima: tuple[Solution, ...], problem: Problem) -> list[Solution]:
    """The `optima`, which come best first, that are high enough to matter."""
    # The objective is −2/n times the log density.
    reach = optima[0].objective + 2 * RIVAL / problem.data.n_obs
    return [optimum for optimum in optima if optimum.objective <= reach]


def checked_number(peaks: list[Array]) -> list[Array]:
    """The peaks under terms' own priors, unless there are too many to have found them all."""
    if len(peaks) > solve.MOST_IMAGES:
        raise ValueError(
            "For many factors, the priors on single terms favour one sign without ruling out the "
            "other. The posterior then has too many separate modes to sample. Use strong "
            "indicators as markers, or give the loadings positive priors, such as pm.HalfNormal."
        )
    return peaks
