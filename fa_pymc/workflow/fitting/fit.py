"""Maximum-likelihood and MAP fits."""

from dataclasses import replace
from typing import Any

import numpy as np

from fa_pymc import display, progress
from fa_pymc.data.arrays import Names, as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.families.choose import family_of
from fa_pymc.families.refusals import Feature
from fa_pymc.optimize.problem import Problem, from_objective
from fa_pymc.optimize.search import Search
from fa_pymc.rotation.criteria import Rotation, as_rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.workflow.fitting.orientation import orient
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import Seed, as_rng, by_variable
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.problems import as_model, pose


class ConvergenceWarning(UserWarning):
    """An optimiser stopped short of the score equations, or chains did not mix."""


@progress.shown("Fitting the model")
def fit(
    data: Any,
    model: Any = None,
    *,
    weights: Any = None,
    cluster: Any = None,
    engine: str = "scipy",
    priors: Priors | None = None,
    rotation: str | Rotation | None = "varimax",
    min_uniqueness: float = 1e-6,
    n_starts: int | None = None,
    random_seed: Seed = 0,
    n_factors: int | None = None,
    pattern: Any = None,
) -> Fit:
    """Fit a factor model by maximum likelihood, or by MAP if `priors` are given.

    Ordinal columns (see `FactorModel`) are fitted by weighted least squares, as lavaan's WLSMV.

    Parameters
    ----------
    data : DataFrame, array (n, p) or Moments
        Missing values are integrated out, so every observation with a value is used. Model syntax
        uses the columns that it names. For groups, this can be a dict from label to data.
    model : int, str or FactorModel
        A number of factors, from 0 to p; or a model in lavaan's syntax. Negative degrees of freedom
        are allowed, and the result says so.
    weights : column name or array (n,), optional
        Sampling weights, as lavaan's `sampling.weights`: they are scaled to a mean of 1 in each
        group, and robust standard errors allow for them. An observation of weight 0 is left out.
    cluster : column name or array (n,), optional
        Each observation's cluster, as lavaan's `cluster`. Robust standard errors and scaled tests
        then allow for any dependence within clusters. A cluster may span groups.
    engine : {"scipy", "pymc"}
        "pymc" optimises the PyMC model with PyTensor's gradients. It is slower, and independent.
    priors : Priors, optional
    rotation : str, Rotation or None
        For a number of factors. None makes ΛᵀΨ⁻¹Λ diagonal.
    min_uniqueness : float
        The lower bound of each uniqueness, as a share of its variable's variance.
    n_starts : int, optional
        By default, as many as the problem seems to need: from one to several hundred.
    random_seed : int, Generator or None
    n_factors : int, optional
        Short for `model=n_factors`.
    pattern : boolean array or DataFrame (p, k), optional
        Short for `model=FactorModel(pattern)`: False fixes a loading at zero, and the factors
        are uncorrelated.
    """
    if engine not in ("scipy", "pymc"):
        raise ValueError(f"engine must be 'scipy' or 'pymc'; got {engine!r}.")
    model = as_model(model, n_factors, pattern)
    result = fit_model(
        observe(data, model, weights, cluster, gaussian_for=Feature.MAP if priors else "").moments,
        model,
        priors=priors,
        floor=min_uniqueness,
        rotation=rotation,
        n_starts=None if n_starts is None else as_integer(n_starts, "n_starts", 1),
        rng=as_rng(random_seed),
        engine=engine,
    )
    if not result.converged:
        display.warn(result.notes[0], ConvergenceWarning)
    if result.data.has_rows_that_can_change:
        return result.without_rows()
    return result


def fit_model(
    data: GroupedMoments,
    model: FactorModel,
    *,
    priors: Priors | None = None,
    floor: float = 1e-6,
    rotation: str | Rotation | None = "varimax",
    n_starts: int | None = None,
    rng: np.random.Generator | None = None,
    engine: str = "scipy",
) -> Fit:
    """`fit` for moments, without its warning. The default `rng` is that of `fit`."""
    rng = rng or np.random.default_rng(0)
    family = family_of(data, model)
    model = family.as_fitted(model)
    problem = pose(data, model, priors, floor).for_mode()
    checked = rotation_for(model, data.pooled.names, rotation, priors)
    if engine == "scipy":
        found = family.search(data, model, problem, n_starts, rng)
    else:
        from fa_pymc.graph.precision import double_precision

        with double_precision():
            found = family.pymc.search(data, model, problem, n_starts, rng)
    return make_fit(data, model, problem, found, checked, engine)


def rotation_for(
    model: FactorModel, names: Names, rotation: str | Rotation | None, priors: Priors | None = None
) -> Rotation | None:
    """The checked rotation; None for a model whose zeros, or priors, any rotation would undo."""
    checked = as_rotation(rotation)
    if can_rotate(model, priors):
        return matched_target(checked, names, model.n_factors)
    if checked is not None and rotation != "varimax":  # which is only the default
        cause = "A scale for each loading" if model.is_exploratory else "Model syntax or a pattern"
        raise ValueError(f"{cause} fixes the orientation, so it takes no rotation.")
    return None


def matched_target(rotation: Rotation | None, names: Names, k: int) -> Rotation | None:
    """The rotation, checked against the number of factors, with its target in the data's order."""
    if rotation is not None and rotation.has_general_factor and k < 3:
        raise ValueError(
            f"The {rotation.method} rotation needs at least 3 factors, a general factor and two "
            f"group factors; got {k}. The number of factors includes the general one."
        )
    if rotation is None or rotation.target is None:
        return rotation
    target = by_variable(rotation.target, names, "target").astype(float)
    if target.shape != (len(names), k):
        raise ValueError(f"target must have shape {(len(names), k)}; got {target.shape}.")
    return replace(rotation, target=target)


def make_fit(
    data: GroupedMoments,
    model: FactorModel,
    problem: Problem,
    found: Search,
    rotation: Rotation | None = None,
    engine: str = "scipy",
) -> Fit:
    """The result for the best optimum of a search."""
    family = family_of(data, model)
    estimate = family.estimate(data, model, problem, found.optima[0])
    heights = [from_objective(optimum.objective, problem.data) for optimum in found.optima]
    return Fit(
        family=family,
        estimate=estimate,
        orientation=orient(estimate.problem, estimate.theta, rotation),
        engine=engine,
        n_starts=found.n_starts,
        found=np.column_stack([np.add(heights, problem.objective.log_jacobian), found.counts]),
        search=found,
    )
