"""For models of one's own: the plain PyMC model behind `sample`, and its coordinates for Λ."""

from dataclasses import replace
from typing import Any

from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.families.choose import family_of, unequal_scales
from fa_pymc.families.refusals import Feature, check_design
from fa_pymc.model.priors import rotation_free_loadings
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.inputs import as_priors
from fa_pymc.workflow.observations import Observations, observe
from fa_pymc.workflow.problems import as_model, check_model, pose


def build_model(
    data: Any,
    model: Any = None,
    priors: Priors | None = DEFAULT_PRIORS,
    *,
    cluster: Any = None,
    n_factors: int | None = None,
    pattern: Any = None,
) -> Any:
    """The model as a plain `pm.Model`, to read and extend. The arguments are those of `sample`.

    Its free variables are standardised: `loadings_std`, `uniquenesses_std`, `mean_std` and, if
    the scale is learned, `loading_variance`. Model syntax may add others, such as
    `factor_correlations`, and labels their entries by its terms. In groups, `mean_std` is the
    average over the groups, and contrasts such as `intercept_differences_std` set them apart.
    `loadings` (for factors of variance 1), `uniquenesses`, `mean` and a constrained model's
    `factor_correlation` are in the data's units.

    The raw data are observed as the `FactorNormal` variable `y`, or in groups as `y_1`, `y_2`, …;
    moments enter as a Potential. It starts away from the saddle at Λ = 0. `priors=None` gives flat
    priors. A column that predicts is one more factor. `y` includes any covariates, whose moments
    are fixed, so its density is the conditional one plus a constant. With `family="student"`, `y`
    is a `FactorStudentT`, and `nu` is one more free variable. It leaves out any covariates, which
    enter its mean, and its columns are then the dim `outcome`.

    With ordinal columns each observation has `factors_std`, and the responses to the items with C
    categories are the `pm.OrderedProbit` variable `y_C`. `thresholds` is on the model's own scale.
    It comes from `cuts_C`, or from `other_cuts` where an item's are partly fixed or partly equal.
    """
    check_design(Feature.POSTERIOR, clusters=cluster)
    model = as_model(model, n_factors, pattern)
    gaussian_for = unequal_scales(model, priors) if as_priors(priors) else Feature.NO_PRIORS
    seen = observe(data, model, gaussian_for=gaussian_for)
    family = family_of(seen.moments, model)
    model = family.as_fitted(model)
    if priors is not None:
        problem = pose_posterior(seen.moments, model, priors)
    else:
        family.require(Feature.NO_PRIORS)
        # In groups even flat priors take a posterior's working table, in which `adopt` reads θ.
        posed_with = None if model.group is None else DEFAULT_PRIORS
        problem = replace(pose(seen.moments, model, posed_with), priors=None)
    return family.pymc.model(seen.moments, model, problem, rows_by_group(seen))


def pose_posterior(data: GroupedMoments, model: FactorModel, priors: Priors) -> Problem:
    """The problem that `sample` would draw from, or its refusal."""
    family = family_of(data, model)
    check_model(data, model)
    problem = family.sampler.pose(data, model, as_priors(priors))
    _ = problem.prior  # a table may refuse priors
    return problem


def rows_by_group(seen: Observations) -> list[Array] | None:
    """Each group's observations, or None if only moments were given."""
    if seen.rows is None:
        return None
    rows, n_groups = seen.rows.to_numpy(), len(seen.moments.groups)
    return [rows] if n_groups == 1 else [rows[seen.row_groups == g] for g in range(n_groups)]


def Loadings(
    name: str,
    data: Any,
    n_factors: int,
    *,
    scale: Any = 1.0,
    dims: tuple[str, str] | None = None,
    explore_rotations: bool = True,
) -> Any:
    """A loading matrix (p, k) with the prior `pm.Normal(name, 0, scale)`, that samples much faster.

    The posterior is that of `pm.Normal` loadings in every model. The gain in speed is for models
    that a rotation of the factors leaves unchanged. Their draws wander over the rotations, so use
    `align` or `adopt` before you summarise them.

    Parameters
    ----------
    data : DataFrame, array (n, p) or Moments
        The variables that load on the factors, in the model's order and units. They only choose
        the coordinates and the start, so they affect speed and never the posterior.
    scale : float or tensor
        The prior's standard deviation, in the data's units: one, or one for each variable (p, 1),
        factor (1, k) or loading (p, k). It may be a random variable.
    dims : (str, str), optional
        The dims of the variables and of the factors.
    explore_rotations : bool
        It has no effect: the rotation is always sampled.
    """
    model = FactorModel(as_integer(n_factors, "n_factors", 1), ordinal=False)
    problem = pose(observe(data, model).moments, model)
    return rotation_free_loadings(name, problem, problem.data.scale, scale, dims)
