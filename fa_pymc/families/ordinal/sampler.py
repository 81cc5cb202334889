"""The ordered-probit posterior: by the Gibbs sampler, or where that cannot go, by NUTS.

A draw is θ of the latent responses' table, for responses of variance 1, and then the thresholds.

Mirror images, as of unlinked forms, have equal masses by symmetry, and each gets a run. No other
mode can be weighed, so a run is only checked for having reached it.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding
from fa_pymc.data.threads import sharing_cores
from fa_pymc.data.tolerances import LOWEST_FLOOR, SAME_ESTIMATE
from fa_pymc.display import listing
from fa_pymc.families.choose import choose_family
from fa_pymc.families.family import model_table
from fa_pymc.families.ordinal.correlations import Margins
from fa_pymc.families.ordinal.gibbs import chains, tables
from fa_pymc.families.ordinal.gibbs.model import Draws, Structure
from fa_pymc.families.ordinal.quadrature import row_log_likelihoods
from fa_pymc.families.ordinal.rows import Rows
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.families.refusals import Feature
from fa_pymc.families.sampler import OTHER_PARAMETERS, KnownSolutions, Sampler
from fa_pymc.gaussian.objective import GaussianLikelihood
from fa_pymc.identification.equivalents import Status
from fa_pymc.inference.estimate import Estimate
from fa_pymc.model.sampler.mixing import Assess, Modes, Run, Settings
from fa_pymc.model.sampler.modes import NEGLIGIBLE, combine, pooled
from fa_pymc.model.sampler.nuts import NUTS, run_nutpie
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.solve import pose_table
from fa_pymc.sampling.bridge import LogIntegral
from fa_pymc.sampling.kernels.compiler import showing_compilation
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.table import ParameterTable

MOST_SWEEPS = 16  # to a kept draw
TARGET_ACCEPT = 0.8  # for NUTS, as in PyMC
FEWEST_TO_JUDGE = 400  # draws in all; a shorter run was not meant to converge
LEAST_UNIQUENESS = 0.02  # of an optimum whose likelihood is taken: the quadrature needs some


@dataclass(frozen=True)
class OrdinalSampler(Sampler):
    coding: Coding

    def pose(self, data: GroupedMoments, model: FactorModel, priors: Priors) -> Problem:
        """The table and priors of the latent responses. `data` may be their moments already."""
        family = choose_family(model, self.coding)
        family.check_posterior(model)
        priors = priors.matched(self.coding.names, model.factors)
        if model.is_exploratory and not priors.of_loadings.rotation_invariant:
            family.require(Feature.UNEQUAL_LOADING_SCALES)
        if data.items is not None:
            data = GroupedMoments.single(Statistics.of(data.items).latent_moments)
        table = model_table(data, model, priors)
        if table.has_feedback:
            family.require(Feature.FEEDBACK_POSTERIOR)
        if len(cells := np.flatnonzero(table.is_regression & (table.cells.row < len(table.names)))):
            family.require(Feature.REGRESSED_COLUMNS, listing(map(table.describe, cells)))
        problem = pose_table(GaussianLikelihood.of(data), table, LOWEST_FLOOR, priors, False)
        if len(cells := tables.constraints_on_variables(problem.table)):
            terms = listing(map(problem.table.describe, cells))
            family.require(Feature.CONSTRAINED_POSTERIOR, terms)
        return problem

    def rows(self, data: GroupedMoments) -> tuple[Rows, Array]:
        """The standardised rows, and the cuts (p, C + 1) that reproduce their margins."""
        assert data.items is not None
        margins = Margins.of(data.items)
        return Rows(margins.standardize(data.items.values), margins.is_ordinal), margins.cuts

    def draw(
        self,
        problem: Problem,
        known: KnownSolutions,
        settings: Settings,
        assess: Assess,
        rng: np.random.Generator,
        explore_rotations: bool = False,
    ) -> Run:
        assert problem.priors is not None
        table, (rows, cuts) = problem.table, self.rows(known.data)
        structure = tables.structure_of(table, problem.priors, known.estimate.model.is_exploratory)
        if structure is None:
            run = self._run_nuts(problem, rows, cuts, settings, assess, rng)
        else:
            # Cross-loadings may break the symmetry.
            images = _mirror_images(known)[: 1 if structure.is_cross.any() else None]
            runs = []
            for one in images:
                start = Draws(
                    one.loadings, one.disturbance_covariance, one.uniquenesses, one.intercepts, cuts
                )
                runs.append(self._run_gibbs(table, structure, rows, start, settings, assess, rng))
            run = runs[0]
            if len(runs) > 1:
                labels = _nearest(known, table, pooled([run.theta for run in runs]), images)
                weights = np.full(len(runs), 1 / len(runs))
                modes = Modes(weights, errors=0 * weights, log_mass=LogIntegral(np.nan, np.nan))
                run = combine(runs, labels, modes, settings, assess, rng)
        return replace(run, n_unvisited=_count_unvisited(known, table, rows, cuts, run))

    def _run_gibbs(
        self,
        table: ParameterTable,
        structure: Structure,
        rows: Rows,
        start: Draws,
        settings: Settings,
        assess: Assess,
        rng: np.random.Generator,
    ) -> Run:
        """Chains that have not mixed go on for as long again, and keep every other draw."""
        state = chains.starting_state(start, rows, structure.free, settings.chains, rng)
        with sharing_cores(settings.chains, settings.cores, rows.values.size) as for_chains:
            with progress.task("Tuning", "sweeps", total=settings.tune) as task:
                gibbs = chains.Sampler(rows, structure, state, for_chains, rng)
                for _ in range(settings.tune):
                    gibbs.tune(gibbs.sweep())
                    task.advance()
            n_sweeps, kept = 1, gibbs.draws(settings.draws, n_sweeps=1)
            while True:
                each_draw, acceptance = zip(*kept)
                draws = Draws(*(np.stack(part, axis=1) for part in zip(*each_draw)))
                thresholds = draws.cuts[..., rows.is_ordinal, 1:-1]
                theta = self._theta_of(table, tables.cell_values(table, draws), thresholds)
                stats = {"acceptance_rate": np.stack(acceptance, axis=1)}
                mixing = assess(theta, stats)
                if mixing.ok or mixing.n_draws < FEWEST_TO_JUDGE or n_sweeps == MOST_SWEEPS:
                    attrs = {"sampler": "Gibbs", "sampler_plan": f"sweeps to a draw: {n_sweeps}"}
                    return Run(theta, stats, mixing, attrs)
                n_sweeps, kept = 2 * n_sweeps, kept[::-2][::-1]
                kept += gibbs.draws(settings.draws - len(kept), n_sweeps)

    def _run_nuts(
        self,
        problem: Problem,
        rows: Rows,
        cuts: Array,
        settings: Settings,
        assess: Assess,
        rng: np.random.Generator,
    ) -> Run:
        """NUTS on the PyMC model, with every row's factors as parameters: general, but slow."""
        import nutpie

        from fa_pymc.families.ordinal.probit_model import ordinal_model
        from fa_pymc.model.build import CELLS

        model = ordinal_model(problem, rows, cuts, as_matrix=False)
        # nutpie refuses a start at which any slope is exactly zero, as some are if all factors are.
        with showing_compilation("Compiling the model"):
            compiled = nutpie.compile_pymc_model(
                model, var_names=[CELLS, "thresholds"], jitter_rvs={model["factors_std"]}
            )
        settings = replace(settings, target_accept=settings.target_accept or TARGET_ACCEPT)
        tree = run_nutpie(compiled, settings, int(rng.integers(2**63)))
        theta = self.read_pymc_draws(problem, tree.posterior)
        stats = {name: tree.sample_stats[name].to_numpy() for name in ("diverging", "n_steps")}
        attrs = {"sampler": NUTS, "sampler_plan": "every row's factors are parameters"}
        return Run(theta, stats, assess(theta, stats), attrs)

    def read_pymc_draws(self, problem: Problem, posterior: xr.Dataset) -> Array:
        """θ (chain, draw, q), from the posterior group of the family's PyMC model."""
        from fa_pymc.model.build import CELLS

        table, cells = problem.table, posterior[CELLS].transpose("chain", "draw", ...).to_numpy()
        thresholds = posterior["thresholds"].transpose("chain", "draw", "ordinal", "threshold")
        if (cells.shape[2:], thresholds.shape[2:]) != (table.index.shape, self._places.shape):
            raise ValueError(OTHER_PARAMETERS)
        cells = tables.with_unit_responses(table, cells, self.coding.is_ordinal)
        return self._theta_of(table, cells, thresholds.to_numpy())

    def own_variables(self, problem: Problem, theta: Array) -> dict[str, Array]:
        thresholds = np.full((*theta.shape[:-1], *self._places.shape), np.nan)
        thresholds[..., self._places] = theta[..., problem.n_structural :]
        return {"thresholds": thresholds}

    def observed(self, data: GroupedMoments, rows: pd.DataFrame) -> Array:
        assert data.items is not None
        return self.coding.scored(data.items.values)

    @property
    def attrs(self) -> dict[str, Any]:
        return {"coding": self.coding.to_json(), "variables": self.coding.describe()}

    @property
    def _places(self) -> Array:
        """True (ordinal items, C − 1) for the thresholds that each item has."""
        n_thresholds = self.coding.n_categories[self.coding.is_ordinal] - 1
        return np.arange(n_thresholds.max()) < n_thresholds[:, None]

    def _theta_of(self, table: ParameterTable, cells: Array, thresholds: Array) -> Array:
        """θ for cells that keep the table's constraints."""
        first = table.first_cells
        structural = (cells[..., first] - table.offset[first]) / table.coefficient[first]
        return np.concatenate([structural, thresholds[..., self._places]], axis=-1)


def _mirror_images(known: KnownSolutions) -> list[Matrices]:
    """The estimate, and the equivalent solutions that differ from it by reflections alone."""
    own, table = _estimate(known), known.estimate.problem.table
    if known.equivalents.status != Status.AMBIGUOUS:
        return [own]

    def sizes(one: Matrices) -> Array:
        """All that the prior depends on."""
        one = one.standardized(table.correlated)
        if known.estimate.model.is_exploratory:
            return one.uniquenesses
        return np.append(np.abs(one.loadings), np.linalg.det(one.disturbance_covariance))

    others = [_with_unit_factors(one.matrices) for one in known.equivalents.others]
    return [own, *(one for one in others if np.abs(sizes(one) - sizes(own)).max() < SAME_ESTIMATE)]


def _count_unvisited(
    known: KnownSolutions, table: ParameterTable, rows: Rows, cuts: Array, run: Run
) -> int:
    """How many solutions are nearest to no draw, though about as likely as one that is."""
    rivals = [_with_unit_factors(one.matrices) for one in known.rivals]
    solutions = [_estimate(known), *rivals, *_normal_optima(known.estimate)]
    if len(solutions) == 1:
        return 0
    nearest = _nearest(known, table, pooled([run.theta]), solutions)
    is_visited = np.isin(np.arange(len(solutions)), nearest)
    if is_visited.all():
        return 0
    heights = np.empty(len(solutions))
    for i, solution in enumerate(solutions):
        loadings, uniquenesses, mean = Reduction.of(solution, table.correlated).point
        point = Point(loadings, np.maximum(uniquenesses, LEAST_UNIQUENESS), 0 * mean)
        heights[i] = row_log_likelihoods(rows, point.as_batch(), cuts[None])[0].sum()
    return int(np.sum(heights[~is_visited] > heights[is_visited].max() - NEGLIGIBLE))


def _normal_optima(estimate: Estimate) -> list[Matrices]:
    """The optima of a normal likelihood for the latent correlations, if it has several.

    Least squares can have one optimum where the likelihood has more.
    """
    correlations = estimate.problem.objective.samples[0].statistics.correlations
    if np.isnan(correlations).any() or np.linalg.eigvalsh(correlations)[0] < LEAST_UNIQUENESS:
        return []
    latent, model, normal = estimate.data, estimate.model, choose_family(estimate.model, None)
    problem = normal.pose(latent, model, None, LEAST_UNIQUENESS)
    optima = normal.search(latent, model, problem, None, np.random.default_rng(0)).optima
    if len(optima) == 1:
        return []
    found = [_with_unit_factors(problem.table.matrices(one.theta)) for one in optima]
    # One that is at its lower bound owes its height to a uniqueness that the prior rules out.
    return [one for one in found if one.uniquenesses.min() > 2 * LEAST_UNIQUENESS]


def _nearest(
    known: KnownSolutions, table: ParameterTable, theta: Array, solutions: list[Matrices]
) -> Array:
    """For each θ (s, q), the solution with the nearest ΛΦΛᵀ; and if Λ cannot rotate, |Λ| too."""
    theta = theta[:, : table.n_parameters]
    draws = table.matrices(theta).take(np.s_[:, 0]).with_unit_factors()
    roots = table.points(theta).loadings[:, 0]
    distances = []
    for one in solutions:
        # |AAᵀ − BBᵀ|² = |AᵀA|² − 2|AᵀB|² + |BᵀB|², and the first is the same for every solution.
        root = Reduction.of(one, table.correlated).point.loadings
        distance = np.sum((root.T @ root) ** 2) - 2 * np.sum((roots.mT @ root) ** 2, axis=(1, 2))
        if not known.estimate.model.is_exploratory:
            distance += np.sum((np.abs(draws.loadings) - np.abs(one.loadings)) ** 2, axis=(1, 2))
        distances.append(distance)
    return np.argmin(distances, axis=0)


def _estimate(known: KnownSolutions) -> Matrices:
    return _with_unit_factors(known.estimate.problem.table.matrices(known.estimate.theta))


def _with_unit_factors(of_groups: Matrices) -> Matrices:
    return of_groups.take(0).with_unit_factors()
