"""Re-orienting fits, posteriors and draws from anyone's model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.core.rotation.alignment import align_draws, consensus, procrustes
from fa_pymc.core.rotation.criteria import Rotation, as_rotation
from fa_pymc.core.rotation.orientation import find_rotation
from fa_pymc.display import listing
from fa_pymc.workflow.bayes.layout import DRAWS, merge_chains, rotation_to_json
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.tree import aligned_variables
from fa_pymc.workflow.fitting.fit import matched_target
from fa_pymc.workflow.fitting.result import Fit


def rotate(result: Any, rotation: str | Rotation | None = "varimax", **options: Any) -> Any:
    """The same fit or posterior under another rotation. Σ, ψ and the fit indices do not change.

    `options` are those of `Rotation`: `rotate(fit, "geomin", epsilon=0.01)`.
    """
    read = result.problem if isinstance(result, Fit) else Posterior.read(result)
    if not (result.model.is_exploratory if isinstance(result, Fit) else read.pattern is None):
        raise ValueError("A rotation would undo this result's zero pattern. Fit without pattern.")
    turn = as_rotation(rotation, **options)
    if isinstance(result, Fit):
        return replace(result, rotation=matched_target(turn, result.names, result.n_factors))
    assert isinstance(read, Posterior)
    turn = matched_target(turn, read.names, read.reference.loadings.shape[1])
    tree, attrs = result.copy(), {"rotation": rotation_to_json(turn)}
    group = tree.posterior.to_dataset().drop_dims("factor_bis", errors="ignore")
    group = group.assign(aligned_variables(read, turn)).assign_attrs(attrs)
    if "factor_bis" in group.dims:
        group = group.assign_coords(factor_bis=group["factor"].to_numpy())
    tree["posterior"], tree.attrs = group, tree.attrs | attrs
    return tree


def align(
    tree: xr.DataTree,
    loadings: str = "loadings",
    also: Sequence[str] = (),
    *,
    rotation: str | Rotation | None = "varimax",
    factor_dim: str | None = None,
) -> xr.DataTree:
    """Bring the draws of any model's loadings into one orientation. ΛΛᵀ does not change.

    Parameters
    ----------
    tree : DataTree
        From `pm.sample` or elsewhere. It is not modified; a copy is returned.
    loadings : str
        A posterior variable with two dims besides chain and draw.
    also : sequence of str
        Variables that turn with the factors, such as factor scores and coefficients on them. The
        factor dim is turned if they have it, and otherwise their only dim of that length.
    rotation : str, Rotation or None
        An orthogonal rotation. None turns each draw as near as it can go to the draws' mean.
    factor_dim : str, optional
        By default "factor" if the loadings have such a dim, and otherwise their last.
    """
    if not isinstance(tree, xr.DataTree) or "posterior" not in tree.children:
        raise ValueError("tree must be a DataTree with a posterior group, as pm.sample returns.")
    group, also = tree.posterior.to_dataset(), [also] if isinstance(also, str) else also
    if absent := [name for name in (loadings, *also) if name not in group]:
        raise ValueError(f"The posterior has no {listing(absent)}; it has {listing(group)}.")
    own = [dim for dim in group[loadings].dims if dim not in DRAWS]
    factor_dim = factor_dim or ("factor" if "factor" in own else own[-1] if own else None)
    if len(own) != 2 or factor_dim not in own:
        raise ValueError(
            f"{loadings} must have one dim of variables and one of factors; got {own}."
        )
    ordered = group[loadings].transpose(*DRAWS, ..., factor_dim)
    draws = merge_chains(ordered.to_numpy())
    _, p, k = draws.shape
    if k == 0:
        return tree.copy()
    turn = matched_target(
        as_rotation(rotation), tuple(ordered[ordered.dims[2]].to_numpy().tolist()), k
    )
    if turn is not None and turn.oblique:
        raise ValueError(
            "align takes orthogonal rotations only, since an oblique one turns scores and "
            "coefficients differently. Pass Rotation(..., oblique=False)."
        )
    # Without ψ there is no standardised scale; one common factor keeps tolerances meaningful.
    draws = draws / (1.0 if turn and turn.target is not None else np.sqrt(k * np.mean(draws**2)))
    center = consensus(draws)
    center = center @ find_rotation(center, np.ones(p), turn)
    if turn is None:
        matrices = procrustes(draws, center)
    else:
        matrices = align_draws(draws, np.ones(draws.shape[:2]), turn, center, np.eye(k))

    for name in dict.fromkeys([loadings, *also]):
        variable = group[name]
        fitting = [d for d, size in variable.sizes.items() if size == k and d not in (*DRAWS, *own)]
        if factor_dim not in variable.dims and len(fitting) != 1:
            raise ValueError(
                f"Cannot tell which dim of {name} holds the {k} factors: {dict(variable.sizes)}. "
                f"Name it {factor_dim!r}, as in {loadings}."
            )
        dim = factor_dim if factor_dim in variable.dims else fitting[0]
        ordered = variable.transpose(*DRAWS, ..., dim)
        turned = ordered.to_numpy().reshape(len(matrices), -1, k) @ matrices
        group[name] = ordered.copy(data=turned.reshape(ordered.shape)).transpose(*variable.dims)
    result = tree.copy()
    result["posterior"] = group
    return result
