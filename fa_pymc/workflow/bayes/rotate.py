"""`rotate`: a fit or a posterior of ours, under another rotation."""

from typing import Any

import xarray as xr

from fa_pymc import progress
from fa_pymc.data.arrays import Names
from fa_pymc.rotation.criteria import Rotation, as_rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.workflow.draws.standardized import with_standardized
from fa_pymc.workflow.draws.tree import aligned_variables
from fa_pymc.workflow.fitting.fit import matched_target
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.posterior.layout import rotation_to_json
from fa_pymc.workflow.posterior.reader import Posterior


@progress.shown("Rotating the factors")
def rotate(result: Any, rotation: str | Rotation | None = "varimax", **options: Any) -> Any:
    """The same fit or posterior under another rotation. Σ, ψ and the fit indices do not change.

    `options` are those of `Rotation`: `rotate(fit, "geomin", epsilon=0.01)`.
    """
    chosen = as_rotation(rotation, **options)
    if isinstance(result, Fit):
        return result.rotated(_checked(chosen, result.model, result.priors, result.names))
    return _rotate_posterior(result, chosen)


def _rotate_posterior(tree: xr.DataTree, rotation: Rotation | None) -> xr.DataTree:
    read = Posterior.read(tree)
    rotation = _checked(rotation, read.model, read.recorded_priors, read.names)
    attrs = {"rotation": rotation_to_json(rotation)}
    rotated = tree.copy()
    rotated["posterior"] = _realigned(read, rotation).assign_attrs(attrs)
    if "loadings_raw" in tree.get("prior", ()):
        prior = _realigned(read.with_draws(tree.prior.to_dataset()), rotation)
        rotated["prior"] = prior.drop_attrs().assign_attrs(tree.prior.attrs)
    rotated.attrs = tree.attrs | attrs
    return rotated


def _realigned(read: Posterior, rotation: Rotation | None) -> xr.Dataset:
    draws = read.tree.posterior.to_dataset().drop_dims("factor_bis", errors="ignore")
    draws = draws.assign(aligned_variables(read, rotation))
    if "factor_bis" in draws.dims:
        draws = draws.assign_coords(factor_bis=draws["factor"].to_numpy())
    return with_standardized(read.with_draws(draws)) if "standardized" in draws else draws


def _checked(
    rotation: Rotation | None, model: FactorModel, priors: Priors | None, names: Names
) -> Rotation | None:
    if not model.is_exploratory:
        raise ValueError(
            "A rotation would undo the zero loadings of this confirmatory model. To explore, fit "
            "a number of factors."
        )
    if not can_rotate(model, priors):
        raise ValueError(
            "This result's scale for each loading fixes its orientation. To rotate, give one "
            "loading_scale, or one for each variable."
        )
    return matched_target(rotation, names, model.n_factors)
