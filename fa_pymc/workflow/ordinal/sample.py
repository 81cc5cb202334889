"""The posterior of a model with ordinal items, and its PyMC definition."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.display import listing
from fa_pymc.families.choose import family_of
from fa_pymc.families.ordinal.gibbs import tables
from fa_pymc.families.ordinal.gibbs.model import Draws, Rows
from fa_pymc.families.ordinal.refusals import not_offered
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.gaussian.objective import exploratory_problem
from fa_pymc.model.sampler.chains import Settings
from fa_pymc.model.sampler.mixing import Modes
from fa_pymc.model.sampler.ordinal import OrdinalRun, read_draws, run_gibbs, run_nuts
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.solve import starts
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.bayes.modes import with_modes
from fa_pymc.workflow.bayes.tree import build_tree
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import as_priors
from fa_pymc.workflow.observations import Observations
from fa_pymc.workflow.ordinal.modes import count_unvisited, in_equal_shares, mirror_images
from fa_pymc.workflow.ordinal.posterior import threshold_variable
from fa_pymc.workflow.problems import check_model, pose_constrained

NO_FLOOR = 1e-6  # a posterior has none, but a problem asks for one


def sample_ordinal(
    seen: Observations,
    reference: Fit,
    priors: Priors,
    settings: Settings,
    rng: np.random.Generator,
    attrs: dict[str, Any],
) -> xr.DataTree:
    """`sample_fitted`, from the least-squares fit. `attrs` are added to the tree's."""
    assert seen.rows is not None
    items, statistics = seen.moments.items, reference.problem.objective.statistics
    assert items is not None
    problem = _pose(statistics, reference.model, priors)
    rows = _rows(statistics, items.values)
    run, modes = _run(reference, problem, rows, settings, rng)
    n_unvisited = count_unvisited(reference, problem.table, rows, run)
    attrs = attrs | {
        "sampler": run.sampler,
        "sampler_plan": run.plan,
        "tuning_steps": settings.tune,
        "mixed_well": int(run.mixing.ok and not n_unvisited),
        "n_modes": n_unvisited + (1 if modes is None else len(modes.weights)),
    }
    tree = _tree(seen, reference, problem, run.theta, run.cuts, run.stats, attrs, rng)
    return tree if n_unvisited else with_modes(tree, modes)


def ordinal_layout(
    seen: Observations,
    reference: Fit,
    priors: Priors,
    attrs: dict[str, Any],
    rng: np.random.Generator,
) -> xr.DataTree:
    """A tree like that of `sample_ordinal`, whose one draw is any proper point."""
    problem = _pose(reference.problem.objective.statistics, reference.model, priors)
    theta, cuts = next(starts(problem, rng)), reference.problem.objective.statistics.margins.cuts
    return _tree(seen, reference, problem, theta[None, None], cuts[None, None], {}, attrs, rng)


def adopt_ordinal(
    seen: Observations, reference: Fit, priors: Priors, posterior: xr.Dataset, attrs: dict[str, Any]
) -> xr.DataTree:
    """A tree like that of `sample_ordinal`, from the `posterior` of `build_ordinal_model`."""
    margins = reference.problem.objective.statistics.margins
    problem = _pose(reference.problem.objective.statistics, reference.model, priors)
    theta, cuts = read_draws(problem.table, margins.is_ordinal, margins.cuts, posterior)
    return _tree(seen, reference, problem, theta, cuts, {}, attrs, rng=None)


def _tree(
    seen: Observations,
    reference: Fit,
    problem: Problem,
    theta: Array,
    cuts: Array,
    stats: dict[str, Array],
    attrs: dict[str, Any],
    rng: np.random.Generator | None,
) -> xr.DataTree:
    assert seen.rows is not None
    items, statistics = seen.moments.items, reference.problem.objective.statistics
    assert items is not None
    coding = statistics.coding
    scored = pd.DataFrame(coding.scored(items.values), seen.rows.index, seen.rows.columns)
    seen = replace(seen, table=scored)
    if reference.model.is_exploratory:
        points = problem.table.points(theta).take(np.s_[:, :, 0])
        exploratory = exploratory_problem(problem.data, reference.n_factors, priors=problem.priors)
        tree = build_tree(seen, reference, exploratory, points, stats, attrs, rng)
    else:
        tree = build_tree(seen, reference, problem, theta, stats, attrs, rng)
    described = {
        "coding": coding.to_json(),
        "data": reference.describe_data(),
        "variables": coding.describe(),
    }
    posterior = tree.posterior.to_dataset().assign(thresholds=threshold_variable(coding, cuts))
    tree["posterior"], tree.attrs = posterior.assign_attrs(described), tree.attrs | described
    return tree


def build_ordinal_model(data: GroupedMoments, model: FactorModel, priors: Priors | None) -> Any:
    from fa_pymc.model.build.ordinal import ordinal_model

    check_model(data, model)
    items = data.items
    assert items is not None
    if priors is None:
        raise not_offered("A model without priors", items.coding.ordinal, "Give priors")
    statistics, model = Statistics.of(items), family_of(data, model).as_fitted(model)
    problem, rows = _pose(statistics, model, priors), _rows(statistics, items.values)
    return ordinal_model(problem, rows, statistics.margins.cuts, as_matrix=not model.is_text)


def _pose(statistics: Statistics, model: FactorModel, priors: Priors) -> Problem:
    """The table and priors of the latent responses, or a refusal."""
    coding, given = statistics.coding, as_priors(priors, required=True)
    assert given is not None
    priors = given.matched(coding.names, model.factors)
    if model.is_exploratory and not priors.of_loadings.rotation_invariant:
        raise not_offered(
            "A loading_scale that differs within a row",
            coding.ordinal,
            "Use a text with cross_loading_scale",
        )
    latent = GroupedMoments.single(statistics.latent_moments)
    problem = pose_constrained(latent, model, priors, NO_FLOOR)
    if len(cells := tables.constraints_on_variables(problem.table)):
        terms = listing(map(problem.table.describe, cells))
        raise not_offered(
            f"A posterior with fixed or equal values ({terms})",
            coding.ordinal,
            "Free them, or use fit (in compare, loo=False)",
        )
    return problem


def _rows(statistics: Statistics, values: Any) -> Rows:
    return Rows(statistics.margins.standardize(values), statistics.margins.is_ordinal)


def _run(
    reference: Fit,
    problem: Problem,
    rows: Rows,
    settings: Settings,
    rng: np.random.Generator,
) -> tuple[OrdinalRun, Modes | None]:
    assert problem.priors is not None
    cuts = reference.problem.objective.statistics.margins.cuts
    structure = tables.structure_of(problem.table, problem.priors, reference.model.is_exploratory)
    if structure is None:
        return run_nuts(problem, rows, cuts, settings, int(rng.integers(2**63))), None
    images = mirror_images(reference)
    if structure.is_cross.any():  # cross-loadings may break the symmetry
        images = images[:1]
    runs = []
    for image in images:
        estimate = Draws(
            loadings=image.loadings,
            factor_correlation=image.disturbance_covariance,
            uniquenesses=image.uniquenesses,
            mean=image.intercepts,
            cuts=cuts,
        )
        runs.append(run_gibbs(problem.table, structure, rows, estimate, settings, rng))
    if len(runs) == 1:
        return runs[0], None
    return in_equal_shares(reference, problem.table, runs, settings, rng)
