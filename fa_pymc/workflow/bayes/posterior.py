"""The layout of a posterior's DataTree: building one, and reading the model back from it."""

import json
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.core.rotation.alignment import align_draws, procrustes, within_pattern
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.core.rotation.orientation import factor_correlation, find_rotation, haar, signs
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, Names
from fa_pymc.spec.point import Point, factor_names
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.fitting.result import Fit

DRAWS = ("chain", "draw")
MATRIX = ("indicator", "factor")


@dataclass(frozen=True, eq=False)
class Posterior:
    """What a DataTree from `sample` holds. `draws` are standardised, with one leading axis."""

    shape: tuple[int, int]
    draws: Point
    names: Names
    n_obs: int
    center: Array
    scale: Array
    priors: Priors
    pattern: Array | None
    reference: Point  # the maximum-likelihood fit, unrotated and with unit variances
    rows: Array | None  # in the data's units

    @classmethod
    def read(cls, tree: Any) -> "Posterior":
        group = tree.children.get("posterior") if isinstance(tree, xr.DataTree) else None
        if group is None or "priors" not in group.attrs or "constant_data" not in tree.children:
            raise ValueError(
                f"Expected a posterior from sample or laplace; got a {type(tree).__name__} that "
                "is not one. For draws from your own model, use align."
            )
        if not set(DRAWS) <= set(group.dims):
            raise ValueError(
                "The posterior lacks its chain or draw dim. Select with a list: chain=[0]."
            )
        constants = {name: value.to_numpy() for name, value in tree.constant_data.items()}
        center, scale = constants["center"], constants["scale"]
        parts = (group[name].to_numpy() for name in ("loadings_raw", "uniquenesses", "mean"))
        draws = Point(*(merge_chains(part) for part in parts)).standardize(center, scale)
        return cls(
            (group.sizes["chain"], group.sizes["draw"]),
            draws,
            tuple(group["indicator"].to_numpy().tolist()),
            int(group.attrs["n_obs"]),
            center,
            scale,
            Priors(**json.loads(group.attrs["priors"])),
            constants.get("pattern"),
            Point(constants["ml_loadings"], constants["ml_uniquenesses"], np.zeros_like(center)),
            tree.observed_data["y"].to_numpy() if "observed_data" in tree.children else None,
        )

    def require_rows(self, purpose: str) -> Array:
        """The standardised rows."""
        if self.rows is None:
            raise ValueError(
                f"{purpose} needs the individual rows, and this posterior came from moments "
                "alone. Sample from the rows instead."
            )
        return (self.rows - self.center) / self.scale

    def spaced(self, most: int) -> Point:
        """At most this many draws, evenly spaced."""
        return self.draws.take(slice(None, None, -(-len(self.draws.mean) // most)))

    def by_chain(self, values: Array) -> Array:
        return values.reshape(*self.shape, *values.shape[1:])


def merge_chains(values: Array) -> Array:
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def dataset(variables: dict[str, Any], **coords: Any) -> xr.Dataset:
    """A group in ArviZ's conventions; dimensions without labels are numbered."""
    group = xr.Dataset(variables)
    labels = {dim: coords.get(dim, np.arange(size)) for dim, size in group.sizes.items()}
    attrs = {"sample_dims": list(DRAWS)} if "draw" in labels else {}
    return group.assign_coords(labels).assign_attrs(attrs)


def aligned_variables(posterior: Posterior, rotation: Rotation | None) -> dict[str, Any]:
    """`loadings`, and for an oblique rotation `factor_correlation`, oriented as the fit is."""
    unit, reference = posterior.draws.unit_variance(), posterior.reference
    if posterior.pattern is None:
        turn = find_rotation(reference.loadings, reference.uniquenesses, rotation)
        target, correlation = reference.loadings @ turn, factor_correlation(turn)
        matrices = align_draws(unit.loadings, unit.uniquenesses, rotation, target, correlation)
    else:
        target = reference.loadings * signs(reference.loadings)
        matrices = within_pattern(
            posterior.pattern,
            len(unit.mean),
            lambda alike: procrustes(unit.loadings[:, :, alike], target[:, alike]),
        )
    loadings = posterior.scale[:, None] * posterior.draws.loadings @ matrices
    variables = {"loadings": ((*DRAWS, *MATRIX), posterior.by_chain(loadings))}
    if rotation is not None and rotation.oblique:
        correlations = posterior.by_chain(factor_correlation(matrices))
        variables["factor_correlation"] = ((*DRAWS, "factor", "factor_bis"), correlations)
    return variables


def build_tree(
    reference: Fit,
    priors: Priors,
    draws: Point,
    stats: dict[str, Array],
    rows: pd.DataFrame | None,
    rng: np.random.Generator,
    attrs: dict[str, Any],
) -> xr.DataTree:
    """Spread standardised `draws` (chain, draw, ...) over the rotations, align and label them."""
    problem, data = reference.problem, reference.problem.data
    shape, flat = draws.mean.shape[:2], Point(*map(merge_chains, draws))
    size = len(flat.mean)
    turns = within_pattern(problem.free, size, lambda alike: haar(rng, (size,), len(alike)))
    posterior = Posterior(
        shape=shape,
        draws=flat._replace(loadings=flat.loadings @ turns),
        names=reference.names,
        n_obs=data.n_obs,
        center=data.center,
        scale=data.scale,
        priors=priors,
        pattern=problem.pattern,
        reference=reference.point.unit_variance(),
        rows=None,
    )
    raw = Point(*map(posterior.by_chain, posterior.draws.rescaled(data.scale, data.center)))
    factors, vector = factor_names(problem.n_factors), (*DRAWS, "indicator")
    coords = {"indicator": list(reference.names), "factor": factors, "factor_bis": factors}
    variables = aligned_variables(posterior, reference.rotation) | {
        "uniquenesses": (vector, raw.uniquenesses),
        "communalities": (vector, np.vecdot(raw.loadings, raw.loadings)),
        "mean": (vector, raw.mean),
        "loadings_raw": ((*DRAWS, *MATRIX), raw.loadings),
    }
    constants = {
        "center": ("indicator", data.center.copy()),
        "scale": ("indicator", data.scale.copy()),
        "ml_loadings": (MATRIX, posterior.reference.loadings),
        "ml_uniquenesses": ("indicator", posterior.reference.uniquenesses),
    } | ({} if problem.pattern is None else {"pattern": (MATRIX, problem.pattern)})
    packages = "fa_pymc", "pymc", "pytensor", "nutpie", "arviz"
    attrs = attrs | {f"{name}_version": version(name) for name in packages}
    attrs |= {"priors": json.dumps(asdict(priors)), "n_obs": data.n_obs}
    attrs["has_mean"] = int(reference.moments.has_mean)
    attrs |= {
        "rotation": rotation_to_json(reference.rotation),
        "data": reference.moments.describe(),
    }
    groups = {
        "/": xr.Dataset(attrs=attrs),
        "posterior": dataset(variables, **coords).assign_attrs(attrs),
        "sample_stats": dataset({name: (DRAWS, value) for name, value in stats.items()}),
        "constant_data": dataset(constants, **coords),
    }
    if rows is not None:
        observed = {"y": (("row", "indicator"), rows.to_numpy(copy=True))}
        groups["observed_data"] = dataset(observed, row=row_labels(rows.index), **coords)
    return xr.DataTree.from_dict(groups)


def row_labels(index: pd.Index) -> Array:
    """The index where netCDF and ArviZ can take it, and positions otherwise."""
    plain = index.is_unique and not index.hasnans if index.nlevels == 1 else False
    if plain and index.inferred_type in ("integer", "string"):
        return np.array(index.tolist())
    return np.arange(len(index))


def rotation_to_json(rotation: Rotation | None) -> str:
    return json.dumps(rotation and asdict(rotation), default=lambda array: array.tolist())


def covariance_draws(posterior: xr.DataTree) -> xr.DataArray:
    """Σ for every draw, with dims (chain, draw, indicator, indicator_bis)."""
    read = Posterior.read(posterior)
    draws, names = read.draws.rescaled(read.scale), list(read.names)
    limits.check_draws(draws.mean.size * len(names), "Select fewer draws with posterior.sel.")
    matrices = draws.loadings @ draws.loadings.mT
    matrices[:, *np.diag_indices(len(names))] += draws.uniquenesses
    variable = (*DRAWS, "indicator", "indicator_bis"), read.by_chain(matrices)
    coords = {dim: posterior.posterior[dim] for dim in DRAWS}
    return dataset({"covariance": variable}, indicator=names, indicator_bis=names, **coords)[
        "covariance"
    ]


def standardized_draws(posterior: xr.DataTree) -> xr.Dataset:
    """Loadings, aligned and raw, and uniquenesses, on the correlation scale of each draw's Σ."""
    Posterior.read(posterior)
    group = posterior.posterior.to_dataset()
    variances = group["communalities"] + group["uniquenesses"]
    loadings = group[["loadings", "loadings_raw"]] / np.sqrt(variances)
    return loadings.assign(uniquenesses=group["uniquenesses"] / variances)
