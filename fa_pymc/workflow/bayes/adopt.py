"""`adopt`: the draws of a user's own model, in the layout of `sample`."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data.arrays import Array, as_names
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments, summarize_rows
from fa_pymc.data.tolerances import SINGLE_PRECISION
from fa_pymc.families.choose import family_of
from fa_pymc.model.build import CELLS, THETA
from fa_pymc.optimize.problem import Problem
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.orientation import orient_draws
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.spec.syntax import COVARIANCE, LOADING
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.bayes.align import symmetry_of
from fa_pymc.workflow.bayes.extend import add_small_groups
from fa_pymc.workflow.bayes.layout import DRAWS, MATRIX, merge_chains, rotation_to_json
from fa_pymc.workflow.bayes.own_draws import (
    OwnDraws,
    check_covariance,
    check_not_probit,
    check_same_data,
    family_of_draws,
    posterior_group,
)
from fa_pymc.workflow.bayes.posterior import ADOPTED, SAME_VALUE, Posterior
from fa_pymc.workflow.bayes.tree import posterior_tree
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.observations import Observations, as_frame, observe, only_variables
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
    posterior, model = posterior_group(tree), None if model is None else as_model(model)
    family, own = family_of_draws(posterior, nu)
    if model is not None and model.family != family:
        has = "a nu" if own else "no nu"
        raise ValueError(f"The model's family is {model.family!r}, but the draws have {has}.")
    if "thresholds" in posterior:
        return _from_ordinal_model(tree, data, model, priors, rotation)
    if model is not None and not model.is_exploratory:
        return _from_build_model(tree, data, model, priors, own)
    if {"residual_correlation", "residual_covariance"} & set(posterior):
        raise ValueError("These draws have correlated residuals: pass the model= of build_model.")
    if THETA in posterior and "group" in posterior.dims:
        raise ValueError("These draws are of a model in groups: pass the model= of build_model.")
    if mean is None and "mean" in posterior:
        mean = "mean"
    if factor_correlation is None and "factor_correlation" in posterior:
        factor_correlation = "factor_correlation"

    data = data if isinstance(data, Moments) else _with_plain_names(as_frame(data))
    columns = data.names if isinstance(data, Moments) else tuple(data.columns)
    given = OwnDraws.of(posterior, loadings, columns)
    all_free = pd.DataFrame(True, list(given.names), list(given.factors))
    model = FactorModel(all_free, family=family, ordinal=False)
    seen = observe(only_variables(data, given.names, None), model)
    draws = Point(
        given.loadings(loadings), given.uniquenesses(uniquenesses), _means(given, mean, seen)
    )
    covariance = given.factor_covariance(
        np.eye(len(given.factors)) if factor_correlation is None else factor_correlation
    )
    row_means, rows, moments = None, seen.rows, seen.moments
    if draws.mean.ndim == 3:
        row_means, draws = draws.mean, draws._replace(mean=draws.mean.mean(axis=1))
        assert seen.rows is not None
        rows = seen.rows - (row_means.mean(axis=0) - draws.mean.mean(axis=0))
        moments = GroupedMoments.single(summarize_rows(np.asarray(rows), moments.pooled.names))
    uncorrelated = draws._replace(loadings=draws.loadings @ np.linalg.cholesky(covariance))
    check_not_probit(tree, seen, uncorrelated)
    check_same_data(tree, seen)
    family_of(moments, model).objective(moments, False)  # refuses moments if it needs the rows
    distribution = family_of(moments, model).distribution
    check_covariance(uncorrelated, own, distribution, moments.pooled.standardized, rows)

    if factor_correlation is not None and symmetry is None and rotation in ("varimax", None):
        symmetry = "signs"
    symmetry = symmetry_of(draws.loadings, symmetry, rotation)
    if not draws.loadings.any(axis=0).all():
        model = replace(_implied_model(given, draws, covariance), family=family)
        problem = pose(moments, model, DEFAULT_PRIORS)
        scaling = problem.scaling.structure
        theta = scaling.theta_of(_cell_values(scaling.stated, draws, covariance))
        result = _laid_out(tree, seen, fit_model(moments, model), problem, theta, own)
    else:
        problem = pose(moments, model, DEFAULT_PRIORS)
        standardized = uncorrelated.standardize(problem.data.center, problem.data.scale)
        theta = np.hstack([part.reshape(len(part), -1) for part in standardized])
        reference = fit_model(moments, model, rotation=rotation)
        result = _laid_out(tree, seen, reference, problem, theta, own)
        if symmetry != "rotations":
            _keep_factors(result, draws.loadings, covariance, symmetry)
    if row_means is not None:
        read, labels = Posterior.read(result), result.observed_data["row"].to_numpy()
        result["posterior/row_mean"] = read.labelled(row_means, "row", "indicator", row=labels)
    return add_small_groups(result)


def _with_plain_names(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(list(as_names(frame.columns)), axis=1)


def _means(given: OwnDraws, mean: Any, seen: Observations) -> Array:
    """(s, p), or (s, n, p) for the rows that have values."""
    if mean is None:
        mean = seen.moments.pooled.standardized.center
    means = given.means(mean, None if seen.table is None else seen.table.index)
    return means if means.ndim == 2 else means[:, seen.has_values]


def _from_build_model(
    tree: xr.DataTree, data: Any, model: FactorModel, priors: Priors, own: dict[str, Array]
) -> xr.DataTree:
    if THETA not in tree.posterior:
        raise ValueError(
            f"model= is for the draws of build_model, which have {THETA}. For others, leave it out."
        )
    seen = observe(data, model)
    problem = pose(seen.moments, model, priors)
    theta = merge_chains(tree.posterior[THETA].transpose(*DRAWS, ...).to_numpy())
    if theta.shape[-1] != problem.n_structural:
        raise ValueError(f"These draws have other parameters than this model. {MISMATCH}")
    result = _laid_out(tree, seen, fit_model(seen.moments, model), problem, theta, own)
    _check_follow(result, tree, "uniquenesses", "loadings", "mean")
    return add_small_groups(result)


def _from_ordinal_model(
    tree: xr.DataTree,
    data: Any,
    model: FactorModel | None,
    priors: Priors,
    rotation: str | Rotation | None,
) -> xr.DataTree:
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
    reference = fit_model(seen.moments, model, rotation=rotation)
    if not reference.ordinal:
        raise ValueError(f"These draws are of ordinal items, and this model has none. {MISMATCH}")
    sampler = reference.family.sampler
    problem = sampler.pose(reference.data, reference.model, priors)
    theta = merge_chains(sampler.read_pymc_draws(problem, posterior))
    result = _laid_out(tree, seen, reference, problem, theta, sampler.own_variables(problem, theta))
    _check_follow(result, tree, "uniquenesses", "thresholds", "mean")
    return add_small_groups(result)


def _check_follow(result: xr.DataTree, tree: xr.DataTree, *names: str) -> None:
    """What was worked out from the free parameters must be what the user's model recorded."""
    for name in names:
        ours, theirs = (abs(x.posterior[name]) for x in (result, tree))
        gaps = abs(ours - theirs)  # where their labels agree
        if gaps.size != theirs.size or not gaps.max() <= SAME_VALUE * ours.max():
            raise ValueError(f"The {name} of these draws do not follow from this model. {MISMATCH}")


def _laid_out(
    tree: xr.DataTree,
    seen: Observations,
    reference: Fit,
    problem: Problem,
    theta: Array,
    own: dict[str, Array],
) -> xr.DataTree:
    """A tree of θ (s, q) and `own`, with the user's chains, draws and sampler statistics."""
    labels = {dim: tree.posterior[dim].to_numpy() for dim in DRAWS}

    def by_chain(values: Array) -> Array:
        return values.reshape(*map(len, labels.values()), *values.shape[1:])

    attrs = {"sampler": ADOPTED, "random_seed": 0}
    if "tuning_steps" in tree.posterior.attrs:
        attrs["tuning_steps"] = tree.posterior.attrs["tuning_steps"]
    own = {name: by_chain(values) for name, values in own.items()}
    result = posterior_tree(seen, reference, problem, by_chain(theta), own, {}, attrs)
    result["posterior"] = result.posterior.to_dataset().assign_coords(labels)
    if "sample_stats" in tree.children:
        result["sample_stats"] = tree.sample_stats.to_dataset()
    return result


def _keep_factors(result: xr.DataTree, loadings: Array, covariance: Array, symmetry: str) -> None:
    """Put the user's own factors, with variance 1, in the place of rotated ones."""
    read, spread = Posterior.read(result), np.sqrt(np.linalg.diagonal(covariance))[:, None]
    loadings, correlation = loadings * spread, covariance / (spread * spread.mT)
    among = "signs" if symmetry == "signs" else "permutations"
    matrices = orient_draws(loadings / read.scale[:, None], among)
    variables = {"loadings": read.labelled(loadings @ matrices, *MATRIX)}
    if not np.allclose(correlation, np.eye(correlation.shape[-1])):
        correlation = matrices.mT @ correlation @ matrices
        variables["factor_correlation"] = read.labelled(correlation, "factor", "factor_bis")
    attrs = {"rotation": rotation_to_json(None)}
    result["posterior"] = result.posterior.to_dataset().assign(variables).assign_attrs(attrs)
    result.attrs |= attrs


def _implied_model(given: OwnDraws, draws: Point, covariance: Array) -> FactorModel:
    """The constraints that draws with zeros in Λ obey, where the factors have this `covariance`.

    An entry that is the same in every draw is fixed, and entries that always agree are equal.
    """
    names, factors, (loadings, uniquenesses, _) = given.names, given.factors, draws
    pattern = loadings.any(axis=0)
    terms = [
        (factor, LOADING, names[j], loadings[:, j, m])
        for m, factor in enumerate(factors)
        for j in np.flatnonzero(pattern[:, m])
    ]
    terms += [(name, COVARIANCE, name, values) for name, values in zip(names, uniquenesses.T)]
    has_only_zeros = set(_modifiers([term[-1] for term in terms])) == {"NA*"}
    if has_only_zeros and (covariance == np.eye(len(factors))).all():
        return FactorModel(pd.DataFrame(pattern, list(names), list(factors)), ordinal=False)

    pairs = zip(*np.triu_indices(len(factors)))
    terms += [(factors[a], COVARIANCE, factors[b], covariance[:, a, b]) for a, b in pairs]
    lines = [
        f"`{lhs}` {op} {modifier}`{rhs}`"
        for (lhs, op, rhs, _), modifier in zip(terms, _modifiers([term[-1] for term in terms]))
    ]
    return FactorModel("\n".join(lines), unit_variance=True, ordinal=False)


def _cell_values(table: ParameterTable, draws: Point, covariance: Array) -> Array:
    """The draws (s, cells) of the table of an `_implied_model`."""
    loadings, uniquenesses, mean = draws
    (op, _, row, column), p = table.cells, table.n_variables
    values = np.zeros((len(loadings), len(op)))  # the factors' means stay zero
    for cell in range(len(op)):
        i, j = row[cell], column[cell]
        if op[cell] == LOADING:
            values[:, cell] = loadings[:, i, j - p]
        elif op[cell] == COVARIANCE:
            values[:, cell] = uniquenesses[:, i] if i < p else covariance[:, i - p, j - p]
        elif i < p:
            values[:, cell] = mean[:, i]
    return values


def _modifiers(entries: list[Array]) -> list[str]:
    """What the text puts before each entry: its value, a label that it shares, or NA."""
    are_constant = [np.ptp(draws) <= SINGLE_PRECISION * np.abs(draws).max() for draws in entries]
    if all(are_constant):  # a single point shows only the zeros and ones that were fixed
        return [f"{draws[0]:g}*" if draws[0] in (0, 1) else "NA*" for draws in entries]
    uses = Counter(draws.tobytes() for draws in entries)
    shared = [key for key, n_uses in uses.items() if n_uses > 1]
    modifiers = []
    for draws, is_constant in zip(entries, are_constant):
        if is_constant:
            modifiers.append(f"{draws.mean():.12g}*")
        elif draws.tobytes() in shared:
            modifiers.append(f"NA*equal{shared.index(draws.tobytes()) + 1}*")
        else:
            modifiers.append("NA*")
    return modifiers
