"""`adopt`: the draws of a user's own model, in the layout of `sample`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data.arrays import Array, as_names
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments, summarize_rows
from fa_pymc.model.build import THETA
from fa_pymc.rotation import orienting
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.bayes.adoption_checks import (
    SAME,
    check_covariance,
    check_not_probit,
    check_same_data,
)
from fa_pymc.workflow.bayes.align import symmetry_of
from fa_pymc.workflow.bayes.extend import add_small_groups
from fa_pymc.workflow.bayes.implied_model import cell_values, implied_model
from fa_pymc.workflow.bayes.layout import DRAWS, MATRIX, rotation_to_json
from fa_pymc.workflow.bayes.own_draws import OwnDraws, degrees_of_freedom, posterior_group
from fa_pymc.workflow.bayes.posterior import ADOPTED, Posterior
from fa_pymc.workflow.bayes.tree import StudentDraws, build_tree
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.observations import Observations, as_frame, observe, only_variables
from fa_pymc.workflow.ordinal.sample import adopt_ordinal
from fa_pymc.workflow.problems import as_model, pose

MISMATCH = "Give the data, model and priors that build_model had."


def adopt(
    tree: xr.DataTree,
    data: Any,
    *,
    loadings: Any = "loadings",
    uniquenesses: Any = "uniquenesses",
    mean: Any = None,
    factor_correlation: Any = None,
    nu: Any = None,
    rotation: str | Rotation | None = "varimax",
    symmetry: str | None = None,
    model: Any = None,
    priors: Priors = DEFAULT_PRIORS,
) -> xr.DataTree:
    """The draws of your own model in the layout of `sample`, for every tool that takes one.

    Each part of the model is the name of a posterior variable, a DataArray computed from them, or
    a constant. Its dims may have any names and order. Loadings that are zero in every draw make
    the model confirmatory; it then keeps your factors, and any values that are fixed or equal in
    every draw. The priors stay unknown, so what needs them is refused.

    A probit model's draws are refused, and so are draws whose covariance matrix is nothing like
    the data's, as when standard deviations are given for the uniquenesses.

    Parameters
    ----------
    tree : DataTree
        From `pm.sample` or elsewhere. It is not modified, and its other variables are not copied.
    data : DataFrame, array (n, p) or Moments
        What the model observed, in the same units.
    loadings : (p, k)
    uniquenesses : (p,) or one value
        Variances.
    mean : (p,), or (n, p) if it differs by row, optional
        By default a variable named "mean", or else the sample means.
    factor_correlation : (k, k), optional
        The factors' correlations or covariances. By default a variable of this name, if any.
    nu : one value, optional
        The degrees of freedom of `FactorStudentT`, or `np.inf` for normal rows. By default a
        variable of this name, if it has one value in each draw.
    rotation, symmetry
        As in `align`, except that for correlated factors the default symmetry is "signs".
    model, priors : optional
        Those given to `build_model`, if the draws are its own. They keep all that a text says,
        such as groups and residual covariances. Only such draws can be of ordinal items.
    """
    posterior = posterior_group(tree)
    model, nu = None if model is None else as_model(model), degrees_of_freedom(posterior, nu)
    if model is not None and model.is_student != (nu is not None):
        has = "no nu" if nu is None else "a nu"
        raise ValueError(f"The model's family is {model.family!r}, but the draws have {has}.")
    if "thresholds" in posterior:
        return _ordinal(tree, data, model, priors, rotation)
    if model is not None and not model.is_exploratory:
        return _from_build_model(tree, data, model, priors, nu)
    if {"residual_correlation", "residual_covariance"} & set(posterior):
        raise ValueError("These draws have correlated residuals: pass the model= of build_model.")
    if THETA in posterior and "group" in posterior.dims:
        raise ValueError("These draws are of a model in groups: pass the model= of build_model.")
    if mean is None and "mean" in posterior:
        mean = "mean"
    if factor_correlation is None and "factor_correlation" in posterior:
        factor_correlation = "factor_correlation"

    data = data if isinstance(data, Moments) else _with_plain_names(as_frame(data))
    own = OwnDraws.of(posterior, loadings, _column_names(data))
    all_free = pd.DataFrame(True, list(own.names), list(own.factors))
    factors = FactorModel(all_free, ordinal=False)
    seen = observe(only_variables(data, own.names, None), factors)
    draws = Point(own.loadings(loadings), own.uniquenesses(uniquenesses), _means(own, mean, seen))
    k, row_means, rows, moments = len(own.factors), None, seen.rows, seen.moments
    covariance = own.factor_covariance(
        np.eye(k) if factor_correlation is None else factor_correlation
    )
    if draws.mean.ndim == 3:
        row_means, draws = draws.mean, draws._replace(mean=draws.mean.mean(axis=1))
        rows = seen.rows - (row_means.mean(axis=0) - draws.mean.mean(axis=0))
        moments = GroupedMoments.single(summarize_rows(np.asarray(rows), seen.moments.pooled.names))
    uncorrelated = draws._replace(loadings=draws.loadings @ np.linalg.cholesky(covariance))
    check_not_probit(tree, seen, uncorrelated)
    check_same_data(tree, seen)
    if rows is not None or nu is None:  # a t model without rows is refused when it is fitted
        check_covariance(uncorrelated, moments.pooled.standardized, rows, nu)

    if factor_correlation is not None and symmetry is None and rotation in ("varimax", None):
        symmetry = "signs"
    symmetry = symmetry_of(draws.loadings, symmetry, rotation)
    if not draws.loadings.any(axis=0).all():
        result = _confirmatory(tree, seen, moments, own, draws, covariance, nu)
    else:
        result = _exploratory(tree, seen, moments, factors, uncorrelated, rotation, nu)
        if symmetry != "rotations":
            _keep_factors(result, draws.loadings, covariance, symmetry)
    if row_means is not None:
        read, labels = Posterior.read(result), result.observed_data["row"].to_numpy()
        result["posterior/row_mean"] = read.labelled(row_means, "row", "indicator", row=labels)
    return add_small_groups(result)


def _with_plain_names(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(list(as_names(frame.columns)), axis=1)


def _column_names(data: Moments | pd.DataFrame) -> tuple[Any, ...]:
    return data.names if isinstance(data, Moments) else tuple(data.columns)


def _means(own: OwnDraws, mean: Any, seen: Observations) -> Array:
    """(s, p), or (s, n, p) for the rows that have values."""
    if mean is None:
        mean = seen.moments.pooled.standardized.center
    means = own.means(mean, None if seen.table is None else seen.table.index)
    return means if means.ndim == 2 else means[:, seen.has_values]


def _exploratory(
    tree: xr.DataTree,
    seen: Observations,
    moments: GroupedMoments,
    model: FactorModel,
    draws: Point,
    rotation: str | Rotation | None,
    nu: Array | None,
) -> xr.DataTree:
    problem = pose(moments, model, DEFAULT_PRIORS)
    standardized = draws.standardize(problem.data.center, problem.data.scale)
    by_chain = Point(*(_by_chain(tree, part) for part in standardized))
    reference = fit_model(moments, _in_family(model, nu), rotation=rotation)
    return _laid_out(tree, seen, reference, problem, by_chain, nu)


def _confirmatory(
    tree: xr.DataTree,
    seen: Observations,
    moments: GroupedMoments,
    own: OwnDraws,
    draws: Point,
    covariance: Array,
    nu: Array | None,
) -> xr.DataTree:
    loadings, uniquenesses, mean = draws
    model = implied_model(own.names, own.factors, loadings, uniquenesses, covariance)
    problem = pose(moments, model, DEFAULT_PRIORS)
    values = cell_values(problem.scaling.stated, loadings, uniquenesses, covariance, mean)
    theta = _by_chain(tree, problem.scaling.theta_of(values))
    return _laid_out(tree, seen, fit_model(moments, _in_family(model, nu)), problem, theta, nu)


def _in_family(model: FactorModel, nu: Array | None) -> FactorModel:
    return model if nu is None else replace(model, family="student")


def _from_build_model(
    tree: xr.DataTree, data: Any, model: FactorModel, priors: Priors, nu: Array | None
) -> xr.DataTree:
    if THETA not in tree.posterior:
        raise ValueError(
            f"model= is for the draws of build_model, which have {THETA}. For others, leave it out."
        )
    seen = observe(data, model)
    problem = pose(seen.moments, replace(model, family="normal"), priors)
    theta = tree.posterior[THETA].transpose(*DRAWS, ...).to_numpy()
    if theta.shape[-1] != problem.table.n_parameters:
        raise ValueError(f"These draws have other parameters than this model. {MISMATCH}")
    result = _laid_out(tree, seen, fit_model(seen.moments, model), problem, theta, nu)
    _check_follow(result, tree, "uniquenesses", "loadings", "mean")
    return add_small_groups(result)


def _ordinal(
    tree: xr.DataTree,
    data: Any,
    model: FactorModel | None,
    priors: Priors,
    rotation: str | Rotation | None,
) -> xr.DataTree:
    from fa_pymc.families.ordinal.probit_model import CELLS

    posterior = tree.posterior.to_dataset()
    if CELLS not in posterior:
        raise ValueError(
            "These draws have thresholds, and of ordinal models only those of build_model can be "
            "adopted. If the indicators are continuous, give that variable another name."
        )
    if model is None:
        if not posterior["loadings"].any(DRAWS).all():
            raise ValueError("These draws have fixed zeros: pass the model= of build_model.")
        model = FactorModel(posterior.sizes["factor"], ordinal=list(posterior.indexes["ordinal"]))
    seen = observe(data, model)
    if seen.moments.items is None:
        raise ValueError(f"These draws are of ordinal items, and this model has none. {MISMATCH}")
    reference = fit_model(seen.moments, model, rotation=rotation)
    result = _under_chains_of(tree, adopt_ordinal(seen, reference, priors, posterior, _attrs(tree)))
    _check_follow(result, tree, "uniquenesses", "thresholds", "mean")
    return add_small_groups(result)


def _check_follow(result: xr.DataTree, tree: xr.DataTree, *names: str) -> None:
    """What was worked out from the free parameters must be what the user's model recorded."""
    for name in names:
        ours, theirs = (abs(x.posterior[name]) for x in (result, tree))
        gaps = abs(ours - theirs)  # where their labels agree
        if gaps.size != theirs.size or not gaps.max() <= SAME * ours.max():
            raise ValueError(f"The {name} of these draws do not follow from this model. {MISMATCH}")


def _by_chain(tree: xr.DataTree, values: Array) -> Array:
    return values.reshape(*(tree.posterior.sizes[dim] for dim in DRAWS), *values.shape[1:])


def _laid_out(
    tree: xr.DataTree,
    seen: Observations,
    reference: Fit,
    problem: Any,
    draws: Any,
    nu: Array | None,
) -> xr.DataTree:
    if nu is not None:
        draws = StudentDraws(draws, nu)
    ours = build_tree(seen, reference, problem, draws, stats={}, attrs=_attrs(tree), rng=None)
    return _under_chains_of(tree, ours)


def _attrs(tree: xr.DataTree) -> dict[str, Any]:
    attrs = {"sampler": ADOPTED, "random_seed": 0}
    if "tuning_steps" in tree.posterior.attrs:
        attrs["tuning_steps"] = tree.posterior.attrs["tuning_steps"]
    return attrs


def _under_chains_of(tree: xr.DataTree, result: xr.DataTree) -> xr.DataTree:
    """`result`, with the user's chains, draws and sampler statistics."""
    labels = {dim: tree.posterior[dim].to_numpy() for dim in DRAWS}
    result["posterior"] = result.posterior.to_dataset().assign_coords(labels)
    if "sample_stats" in tree.children:
        result["sample_stats"] = tree.sample_stats.to_dataset()
    return result


def _keep_factors(result: xr.DataTree, loadings: Array, covariance: Array, symmetry: str) -> None:
    """Put the user's own factors, with variance 1, in the place of rotated ones."""
    read, spread = Posterior.read(result), np.sqrt(np.linalg.diagonal(covariance))[:, None]
    loadings, correlation = loadings * spread, covariance / (spread * spread.mT)
    orient = orienting.by_sign if symmetry == "signs" else orienting.by_permutation
    matrices = orient(loadings / read.scale[:, None])
    variables = {"loadings": read.labelled(loadings @ matrices, *MATRIX)}
    if not np.allclose(correlation, np.eye(correlation.shape[-1])):
        correlation = matrices.mT @ correlation @ matrices
        variables["factor_correlation"] = read.labelled(correlation, "factor", "factor_bis")
    attrs = {"rotation": rotation_to_json(None)}
    result["posterior"] = result.posterior.to_dataset().assign(variables).assign_attrs(attrs)
    result.attrs |= attrs
