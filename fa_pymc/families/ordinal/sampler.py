"""The ordered-probit posterior of any model, by the Gibbs sampler of `gibbs/`.

A draw is θ of the latent responses' table, on the model's own scale, and then every threshold.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding
from fa_pymc.data.threads import one_blas_thread, sharing_cores
from fa_pymc.data.tolerances import LOWEST_FLOOR, SAME_ESTIMATE
from fa_pymc.families.choose import choose_family
from fa_pymc.families.family import model_table
from fa_pymc.families.ordinal.gibbs.chains import BATCH, TARGET_ACCEPTANCE, Augmented, Chains, Draws
from fa_pymc.families.ordinal.gibbs.model import Responses
from fa_pymc.families.ordinal.gibbs.modes import LEAST_UNIQUENESS, OrdinalTarget
from fa_pymc.families.ordinal.gibbs.prior import log_prior_terms
from fa_pymc.families.ordinal.kernel_inputs import Rows
from fa_pymc.families.ordinal.least_squares import LeastSquares
from fa_pymc.families.ordinal.observed import samples_of
from fa_pymc.families.refusals import Feature, check_design
from fa_pymc.families.sampler import (
    LOG_PRIOR,
    OTHER_PARAMETERS,
    KnownSolutions,
    Sampler,
    checked_number,
    theta_for,
)
from fa_pymc.gaussian.objective import GaussianLikelihood
from fa_pymc.identification.equivalents import Status
from fa_pymc.inference.estimate import Estimate
from fa_pymc.model.sampler.mixing import Assess, Run, Settings
from fa_pymc.model.sampler.modes import NEGLIGIBLE, Target, sample_modes, separate
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.solve import HOPELESS, MOST_IMAGES, pose_table, project_to_feasible
from fa_pymc.sampling.bridge import LogIntegral
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.spec.signs import mirror_signs

MOST_SWEEPS = 16  # to a kept draw
FEWEST_TO_JUDGE = 400  # draws in all; a shorter run was not meant to converge


@dataclass(frozen=True)
class OrdinalSampler(Sampler):
    coding: Coding

    records_log_prior = True

    def pose(self, data: GroupedMoments, model: FactorModel, priors: Priors) -> Problem:
        """The table and priors of the latent responses. `data` may be their moments already."""
        check_design(Feature.POSTERIOR, data.pooled.weighting, data.pooled.clustering)
        choose_family(model, self.coding).check_terms(model, priors)
        priors = priors.matched(self.coding.names, model.factors)
        if model.is_exploratory and not priors.of_loadings.rotation_invariant:
            choose_family(model, self.coding).require(Feature.UNEQUAL_LOADING_SCALES)
        if data.items is not None:
            data = LeastSquares.of(data.labels, samples_of(data.items)).latent
        table = model_table(data, model, priors, self.coding.n_categories)
        rotates = can_rotate(model, priors)
        problem = pose_table(GaussianLikelihood.of(data), table, LOWEST_FLOOR, priors, rotates)
        assert problem.prior is not None  # either of these may refuse the model
        Responses.of(problem.table, model, self.coding)
        return problem

    def augmented(self, problem: Problem, data: GroupedMoments, model: FactorModel) -> Augmented:
        assert data.items is not None
        is_ordinal, center, scale = self.coding.is_ordinal, problem.data.center, problem.data.scale
        rows = [
            Rows(np.where(is_ordinal, own.values, (own.values - center) / scale), is_ordinal)
            for own in data.items.by_group
        ]
        return Augmented(problem, Responses.of(problem.table, model, self.coding), rows)

    def draw(
        self,
        problem: Problem,
        known: KnownSolutions,
        settings: Settings,
        assess: Assess,
        rng: np.random.Generator,
        explore_rotations: bool = False,
    ) -> Run:
        with one_blas_thread():
            target = self.target(problem, known)
        run = sample_modes(_sample_mode, target, settings, assess, rng)
        if run.modes is None:
            return run
        return replace(run, modes=replace(run.modes, log_mass=LogIntegral(np.nan, np.nan)))

    def target(self, problem: Problem, known: KnownSolutions) -> OrdinalTarget:
        """The posterior, with the known solutions that are likely enough to matter, best first."""
        estimate, (mirrored, others) = known.estimate, _solutions(problem, known)
        augmented, peaks = self.augmented(problem, known.data, estimate.model), mirrored + others
        target = OrdinalTarget(
            problem, peaks, self.density_at, augmented, estimate.model.is_exploratory, False
        )
        if problem.table.term_priors:
            return replace(target, peaks=_with_mirror_images(target))
        if len(peaks) == 1:
            return target
        heights = np.array(target.heights(peaks))
        order = np.argsort(-heights, kind="stable")
        order = order[heights[order] >= heights.max() - NEGLIGIBLE]
        target = replace(target, peaks=[peaks[i] for i in order])
        # The prior of cross-loadings may break the symmetry.
        is_symmetric = len(mirrored) > 1 and not problem.table.is_cross_loading.any()
        if is_symmetric and len(separate(target)) == len(mirrored):
            return replace(target, peaks=mirrored, are_mirrored=True)
        return target

    def read_pymc_draws(self, problem: Problem, posterior: xr.Dataset) -> Array:
        """θ (chain, draw, q), from the posterior group of the family's PyMC model."""
        from fa_pymc.model.build import CELLS

        table, cells = problem.table, posterior[CELLS].transpose("chain", "draw", ...).to_numpy()
        thresholds = posterior["thresholds"].transpose(
            "chain", "draw", ..., "indicator", "threshold"
        )
        if (cells.shape[2:], thresholds.shape[-2:]) != (table.index.shape, self._places.shape):
            raise ValueError(OTHER_PARAMETERS)
        drawn = thresholds.to_numpy()[..., self._places].reshape(*cells.shape[:2], -1)
        return np.dstack([table.nearest_theta(cells), drawn])

    def own_variables(self, problem: Problem, theta: Array) -> dict[str, Array]:
        groups = problem.table.groups
        shape = *theta.shape[:-1], *[len(groups)] * (groups != (None,))
        thresholds = np.full((*shape, *self._places.shape), np.nan)
        drawn = theta[..., problem.n_structural :][..., : len(groups) * self._places.sum()]
        thresholds[..., self._places] = drawn.reshape(*shape, -1)
        return {"thresholds": thresholds}

    def observed(self, data: GroupedMoments, rows: pd.DataFrame) -> Array:
        """Integers where they can be, since that is how ArviZ knows discrete data."""
        assert data.items is not None
        scored = self.coding.scored(data.items.values)
        is_whole = self.coding.is_ordinal.all() and (scored == scored.round()).all()
        return scored.astype(int) if is_whole else scored

    @property
    def _places(self) -> Array:
        """True (p, C − 1) for the thresholds that each variable has."""
        n_thresholds = self.coding.n_categories - 1
        return np.arange(n_thresholds.max()) < n_thresholds[:, None]


def _with_mirror_images(target: OrdinalTarget) -> list[Array]:
    """The peaks and their reversals that terms' own priors leave likely enough, best first."""
    boundary = target.problem.boundary
    peaks = [project_to_feasible(boundary, peak) for peak in target.peaks]
    heights = target.heights(peaks)
    for sign in mirror_signs(target.problem.table):
        likely = [peak for peak, at in zip(peaks, heights) if at >= max(heights) - HOPELESS]
        images = [project_to_feasible(boundary, sign * peak) for peak in likely[:MOST_IMAGES]]
        images = [one for one in images if not any(np.array_equal(one, x) for x in peaks)]
        peaks, heights = peaks + images, heights + target.heights(images)
    order = np.argsort(np.negative(heights), kind="stable")
    return checked_number([peaks[i] for i in order if heights[i] >= max(heights) - NEGLIGIBLE])


def _sample_mode(
    target: Target, settings: Settings, assess: Assess, rng: np.random.Generator
) -> Run:
    """Chains that have not mixed go on for as long again, and keep every other draw."""
    assert isinstance(target, OrdinalTarget)
    augmented = target.augmented
    n_cells = BATCH * sum(rows.values.size for rows in augmented.rows)
    with sharing_cores(settings.chains, settings.cores, n_cells) as for_chains:
        start = augmented.start(target.peaks[0])
        chains = Chains.at(augmented, start, rng.spawn(settings.chains), for_chains)
        chains.tune(settings.tune, settings.target_accept or TARGET_ACCEPTANCE)
        n_sweeps, kept = 1, chains.draws(settings.draws, n_sweeps=1)
        while True:
            theta, stats = _as_kept(augmented, kept), {"acceptance_rate": kept.acceptance}
            mixing = assess(theta, stats)
            if mixing.ok or mixing.n_draws < FEWEST_TO_JUDGE or n_sweeps == MOST_SWEEPS:
                plan = f"sweeps to a draw: {n_sweeps}"
                attrs = {"sampler": "Gibbs", "sampler_plan": plan, "sampler_runs": 1}
                return Run(theta, stats | _log_prior(augmented, kept), mixing, attrs)
            n_sweeps, old = 2 * n_sweeps, [part[:, ::-2][:, ::-1] for part in kept]
            new = chains.draws(settings.draws // 2, n_sweeps)
            kept = Draws(*(np.concatenate(parts, axis=1) for parts in zip(old, new)))


def _as_kept(augmented: Augmented, draws: Draws) -> Array:
    """The draws as `Kept` has them."""
    responses, scaling = augmented.responses, augmented.problem.scaling
    theta, cuts = responses.as_stated(draws.theta, draws.cuts)
    theta, cuts = responses.from_zero_covariates(scaling, theta, cuts)
    return np.dstack([theta, responses.thresholds_in(cuts), augmented.hidden_variances(draws.z)])


def _log_prior(augmented: Augmented, draws: Draws) -> dict[str, Array]:
    """The log prior's terms (chain, draw), which need the hidden units that a posterior lacks."""
    theta, tau, _ = augmented.hidden_state(draws)
    terms = log_prior_terms(augmented.responses, augmented.prior, theta, tau)
    return {LOG_PRIOR + name: term.reshape(draws.acceptance.shape) for name, term in terms.items()}


def _solutions(problem: Problem, known: KnownSolutions) -> tuple[list[Array], list[Array]]:
    """θ of the estimate and its mirror images, as of unlinked forms; and of other solutions."""
    estimate, table = known.estimate, problem.table
    scaling = estimate.problem.scaling.structure
    own = theta_for(
        problem,
        scaling.stated,
        scaling.stated_values(estimate.theta[: estimate.problem.n_structural]),
    )

    def sizes(theta: Array) -> Array:
        """All that the prior depends on."""
        one = table.matrices(theta).with_unit_factors().standardized(table.correlated)
        if estimate.model.is_exploratory:
            return one.uniquenesses
        return np.append(np.abs(one.loadings), np.linalg.det(one.disturbance_covariance))

    is_ambiguous = known.equivalents.status == Status.AMBIGUOUS
    equivalents = known.equivalents.others if is_ambiguous else ()
    others = [theta_for(problem, one.scaling.stated, one.values) for one in equivalents]
    images = [one for one in others if np.abs(sizes(one) - sizes(own)).max() < SAME_ESTIMATE]
    return [own, *images], known.starts_for(problem) + _normal_optima(problem, estimate)


def _normal_optima(wanted: Problem, estimate: Estimate) -> list[Array]:
    """The optima of a normal likelihood for the latent correlations, if it has several.

    Least squares can have one optimum where the likelihood has more.
    """
    samples = estimate.problem.objective.samples
    if not all(sample.statistics.least_eigenvalue >= LEAST_UNIQUENESS for sample in samples):
        return []
    if wanted.table.restricts_means:  # the correlations then say too little
        return []
    latent, model, normal = estimate.data, estimate.model, choose_family(estimate.model, None)
    problem = pose_table(
        normal.objective(latent, wanted.can_rotate),
        estimate.problem.scaling.stated.structure,
        LEAST_UNIQUENESS,
        None,
        wanted.can_rotate,
    )
    optima = normal.search(latent, model, problem, None, np.random.default_rng(0)).optima
    # One that is at its lower bound owes its height to a uniqueness that the prior rules out.
    return [
        theta_for(wanted, problem.scaling.stated, problem.scaling.stated_values(one.theta))
        for one in (optima if len(optima) > 1 else ())
        if not problem.variances_on_floor(one.theta).any()
    ]
