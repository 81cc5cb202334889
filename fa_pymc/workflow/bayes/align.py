"""`align`: one orientation for the draws of anyone's factor model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.display import listing
from fa_pymc.rotation.criteria import Rotation, as_rotation
from fa_pymc.rotation.orientation import (
    SYMMETRIES,
    factor_correlation,
    groups_turn_apart,
    orient_draws,
)
from fa_pymc.workflow.bayes.factor_axes import FactorAxes
from fa_pymc.workflow.draws.standardized import without_standardized
from fa_pymc.workflow.fitting.fit import matched_target
from fa_pymc.workflow.posterior.layout import DRAWS, posterior_group

CORRELATION = "factor_correlation"


@progress.shown("Aligning the draws")
def align(
    tree: xr.DataTree,
    loadings: str = "loadings",
    also: Sequence[str] = (),
    *,
    rotation: str | Rotation | None = "varimax",
    symmetry: str | None = None,
    scores: Sequence[str] = (),
    coefficients: Sequence[str] = (),
    factor_dim: str | None = None,
    group_dim: str | None = None,
    per_group: bool | None = None,
) -> xr.DataTree:
    """Bring the draws of any model's loadings into one orientation. ΛΦΛᵀ does not change.

    Parameters
    ----------
    tree : DataTree
        From `pm.sample` or elsewhere. It is not modified; a copy is returned.
    loadings : str
        A posterior variable with dims of variables and of factors, and perhaps one of groups.
    also : sequence of str
        Variables to rotate with the factors. Their factor dim is rotated if they have it, and
        otherwise their only dim of that length. A factor-by-factor variable, such as Φ, is rotated
        on both axes. One named `factor_correlation` is always included.
    rotation : str, Rotation or None
        None applies a Procrustes rotation toward the draws' mean. An oblique rotation adds
        `factor_correlation`, unless the factors' covariance is among the variables already.
    symmetry : {"rotations", "permutations", "signs"}, optional
        What leaves the model unchanged, and so may be done to a draw. By default "signs" if some
        loadings are exactly zero in every draw, and otherwise "rotations". "permutations" is for
        signs and order alone, as under a horseshoe prior.
    scores, coefficients : sequence of str
        In place of `also` under an oblique rotation, which treats them differently: values of the
        factors, and weights on the factors.
    factor_dim : str, optional
        By default "factor" if the loadings have such a dim, and otherwise their last.
    group_dim : str, optional
        By default "group" if the loadings have such a dim, and otherwise the first of three.
    per_group : bool, optional
        Whether each group is oriented by itself. By default, only if the draws show that the
        groups rotate independently. Groups that share their factors are rotated together.
    """
    posterior = posterior_group(tree)
    also, scores, coefficients = (_as_names(names) for names in (also, scores, coefficients))
    if absent := [x for x in (loadings, *also, *scores, *coefficients) if x not in posterior]:
        raise ValueError(f"The posterior has no {listing(absent)}; it has {listing(posterior)}.")
    axes = FactorAxes.of(posterior[loadings], factor_dim, group_dim)
    if axes.n_factors == 0:
        return tree.copy()
    if CORRELATION in posterior and axes.factor_dim in posterior[CORRELATION].dims:
        also.append(CORRELATION)
    also = [name for name in dict.fromkeys(also) if name not in (loadings, *scores, *coefficients)]

    draws = axes.draws()
    symmetry = symmetry_of(draws, symmetry, rotation)
    chosen = _rotation(axes, rotation) if symmetry == "rotations" else None
    is_oblique = chosen is not None and bool(chosen.oblique)
    covariance = _factor_covariance(posterior, axes, also) if is_oblique else None
    if covariance is None:
        matrices = _orient(draws, symmetry, chosen, per_group)
    else:  # an oblique rotation starts from uncorrelated factors
        root = np.linalg.cholesky(covariance)
        matrices = root @ _orient(draws @ root, symmetry, chosen, per_group)

    inverses = np.linalg.inv(matrices).mT if is_oblique else matrices
    for name in dict.fromkeys([loadings, *coefficients]):
        posterior[name] = axes.multiplied(posterior[name], matrices)
    for name in dict.fromkeys([*also, *scores]):
        posterior[name] = axes.multiplied(posterior[name], inverses)
    if is_oblique and covariance is None:
        posterior[CORRELATION] = _correlation_draws(axes, matrices)
    if "priors" in posterior.attrs and symmetry != "signs":  # those of `sample` would be stale
        posterior = without_standardized(posterior)
    result = tree.copy()
    result["posterior"] = posterior
    return result


def _as_names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def symmetry_of(draws: Array, symmetry: str | None, rotation: str | Rotation | None) -> str:
    """What may be done to these draws of the loadings, given what the user asked for."""
    if symmetry not in (None, *SYMMETRIES):
        raise ValueError(f"symmetry must be one of {listing(SYMMETRIES)}; got {symmetry!r}.")
    has_zeros = bool((draws == 0).all(axis=0).any())
    if has_zeros and symmetry not in (None, "signs"):
        raise ValueError(
            "Some loadings are zero in every draw. That fixes the factors up to their signs, so "
            f"they allow no {symmetry}: leave symmetry out."
        )
    symmetry = symmetry or ("signs" if has_zeros else "rotations")
    if symmetry != "rotations" and rotation not in ("varimax", None):  # which is only the default
        reason = (
            "Some loadings are zero in every draw" if has_zeros else f"symmetry is {symmetry!r}"
        )
        raise ValueError(f"{reason}, so the factors cannot be rotated: leave rotation out.")
    return symmetry


def _rotation(axes: FactorAxes, rotation: str | Rotation | None) -> Rotation | None:
    names = tuple(axes.loadings[axes.variable_dim].to_numpy().tolist())
    if axes.n_factors > len(names):
        raise ValueError(
            f"Cannot rotate {axes.n_factors} factors of only {len(names)} variables. If "
            f"{axes.factor_dim!r} is not the factors' dim, name theirs with factor_dim=."
        )
    return matched_target(as_rotation(rotation), names, axes.n_factors)


def _orient(
    draws: Array, symmetry: str, rotation: Rotation | None, per_group: bool | None
) -> Array:
    """M (s, groups, k, k) for `draws` (s, groups, p, k); (s, 1, k, k) if groups turn together."""
    n_draws, n_groups, p, k = draws.shape
    if per_group is None:
        per_group = n_groups > 1 and groups_turn_apart(draws, symmetry)
    if per_group:  # as further draws, so that the groups agree in order and signs
        matrices = orient_draws(draws.reshape(-1, p, k), symmetry, rotation)
        return matrices.reshape(n_draws, n_groups, k, k)
    if rotation is not None and rotation.target is not None:
        rotation = replace(rotation, target=np.tile(rotation.target, (n_groups, 1)))
    return orient_draws(draws.reshape(n_draws, -1, k), symmetry, rotation)[:, None]


def _factor_covariance(posterior: xr.Dataset, axes: FactorAxes, also: list[str]) -> Array | None:
    """Φ (s, groups or 1, k, k), which is all that `also` may hold under an oblique rotation."""
    if unclear := [name for name in also if len(axes.of_variable(posterior[name])) == 1]:
        raise ValueError(
            "An oblique rotation transforms scores and coefficients differently. List "
            f"{listing(unclear)} under scores= or coefficients=, or use an orthogonal rotation."
        )
    if not also:
        return None
    variable, k = posterior[also[0]], axes.n_factors
    groups = [dim for dim in variable.dims if dim == axes.group_dim]
    values = variable.transpose(*DRAWS, *groups, ...).to_numpy()
    is_matrix = variable.ndim == len(DRAWS) + len(groups) + 2
    if not (is_matrix and np.allclose(values, values.mT) and np.linalg.eigvalsh(values).min() > 0):
        raise ValueError(
            f"An oblique rotation takes {also[0]} for the factors' covariance, but it is not a "
            "positive definite matrix. List the covariance first, or use an orthogonal rotation."
        )
    return values.reshape(values.shape[0] * values.shape[1], -1, k, k)


def _correlation_draws(axes: FactorAxes, matrices: Array) -> xr.DataArray:
    second = f"{axes.factor_dim}_bis"
    groups = [axes.group_dim] if matrices.shape[1] > 1 else []
    dims = (*DRAWS, *groups, axes.factor_dim)
    shape = (*(axes.loadings.sizes[dim] for dim in dims), axes.n_factors)
    labels = {second: axes.loadings[axes.factor_dim].to_numpy()}
    return xr.DataArray(factor_correlation(matrices).reshape(shape), labels, (*dims, second))
