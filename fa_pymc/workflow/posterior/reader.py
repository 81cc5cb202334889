"""Reading the model and its draws back from a posterior's DataTree, by name."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, Names, as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding
from fa_pymc.data.moments import Moments, summarize_rows
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.data.weights import with_rows
from fa_pymc.families.choose import choose_family
from fa_pymc.families.distribution import Distribution
from fa_pymc.families.family import Family
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.sampling.table_coordinates import VARIANCE_FOR_ZERO
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.measurement import unit_loadings
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.not_asked import for_items_asked
from fa_pymc.spec.point import Point, factor_names
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.spec.scales import Scaling, unit_of, with_scales
from fa_pymc.spec.signs import OpenSigns, signs
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.term_priors import with_term_priors
from fa_pymc.workflow.labels import Labels
from fa_pymc.workflow.posterior.layout import (
    DRAWS,
    MATRIX,
    by_name,
    check_draw_dims,
    group_labels,
    merge_chains,
)
from fa_pymc.workflow.posterior.table_variables import parameter_labels, residual_pairs

DATA_GROUPS = ("constant_data", "observed_data")
ADOPTED = "adopted from another model"  # the `sampler` attribute of what `adopt` returns
SAME_VALUE = 1e-5  # relative to a value's size or spread: rounding to single precision changes less
SAME_CHECKSUM = 0.01  # a log-likelihood that moves by less is that of the same data, rounded


@dataclass(frozen=True, eq=False)
class Posterior:
    """A DataTree from `sample` as plain arrays. Draws have one leading axis, for all the chains.

    A model with a number of factors, or a plain zero pattern, is all in Λ, ψ and μ. Any other has
    a parameter `table`.
    """

    tree: xr.DataTree
    names: Names
    groups: Names
    model: FactorModel
    recorded_priors: Priors

    @classmethod
    def read(cls, tree: Any) -> "Posterior":
        group = tree.children.get("posterior") if isinstance(tree, xr.DataTree) else None
        if group is None or "priors" not in group.attrs or "constant_data" not in tree.children:
            raise ValueError(
                f"Expected a posterior from sample or laplace; got a {type(tree).__name__} that "
                "is not one. For draws from your own model, use adopt."
            )
        check_draw_dims(group)
        names = tuple(np.atleast_1d(group["indicator"]).tolist())
        if "groups" in group.attrs:  # a table needs all its variables, in their first order
            names = tuple(json.loads(group.attrs["indicators"]))
        model, priors = _model_of(tree, names), Priors.from_dict(json.loads(group.attrs["priors"]))
        return cls(
            tree=tree,
            names=names,
            groups=tuple(json.loads(group.attrs.get("groups", "[null]"))),
            model=model,
            recorded_priors=priors.matched(names, model.factors),
        )

    @classmethod
    def read_prior(cls, tree: Any) -> "Posterior":
        """A tree's `prior` group, which has the variables of a posterior."""
        if not isinstance(tree, xr.DataTree) or "loadings_raw" not in tree.get("prior", ()):
            raise ValueError(
                "Expected draws from the prior: call sample_prior, or extend(posterior, "
                "'prior_predictive')."
            )
        return cls.read(_with_draws(tree, tree.prior.to_dataset().assign_attrs(tree.attrs)))

    def with_draws(self, draws: xr.Dataset) -> "Posterior":
        """The same model and data, with these in place of the posterior group."""
        draws = draws.assign_attrs(self.tree.posterior.attrs)
        return replace(self, tree=_with_draws(self.tree, draws))

    def thinned(self, most: int | None) -> "Posterior":
        """The posterior with at most this many draws of each chain, evenly spaced."""
        if most is None:
            return self
        count = min(as_integer(most, "draws", 1), self.shape[1])
        kept = np.arange(count) * self.shape[1] // count
        return self.with_draws(self.tree.posterior.to_dataset().isel(draw=kept))

    @property
    def is_adopted(self) -> bool:
        return self.tree.posterior.attrs.get("sampler") == ADOPTED

    @property
    def priors(self) -> Priors:
        if self.is_adopted:
            raise ValueError(
                "This needs the priors, and those of adopted draws are unknown. Use PyMC's own "
                "functions on your model."
            )
        return self.recorded_priors

    @cached_property
    def family(self) -> Family:
        recorded = self.tree.posterior.attrs.get("coding")
        coding = None if recorded is None else Coding.from_json(recorded).in_order(self.names)
        return choose_family(self.model, coding)

    @cached_property
    def distribution(self) -> Distribution:
        return self.family.distribution

    @cached_property
    def own(self) -> dict[str, Array]:
        """The draws (s, ·) of the family's own variables, such as `nu` or `thresholds`."""
        return {name: self.variable(name, *dims, **dims) for name, dims in self.own_dims.items()}

    @property
    def own_dims(self) -> dict[str, dict[str, list[Any]]]:
        return self.distribution.own_dims(group_labels(self.groups) if self.group_dims else [])

    @property
    def shape(self) -> tuple[int, int]:
        return self.tree.posterior.sizes["chain"], self.tree.posterior.sizes["draw"]

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @cached_property
    def n_obs(self) -> int:
        return int(self.tree.posterior.attrs["n_obs"])

    @property
    def data_names(self) -> Names:
        """`names` in the order of the data's columns, where the tree records that."""
        recorded = tuple(json.loads(self.tree.posterior.attrs.get("indicators", "[]")))
        return recorded if set(recorded) == set(self.names) else self.names

    @property
    def group_dims(self) -> tuple[str, ...]:
        return () if self.groups == (None,) else ("group",)

    @cached_property
    def labels(self) -> dict[str, Any]:
        """The labels of each dim, in the order of this record's arrays."""
        names, factors = list(self.names), list(self.model.latent_factors)
        labels = {"indicator": names, "indicator_bis": names, "group": group_labels(self.groups)}
        labels |= {"factor": factors, "factor_bis": factors}
        if "observed_data" in self.tree.children:
            labels["row"] = self.tree.observed_data["row"].to_numpy()
        if self.table is not None:
            labels["parameter"] = parameter_labels(self.table) + list(self.model.definitions)
            labels["pair"] = residual_pairs(self.table).labels
        return labels

    @property
    def shown(self) -> Labels:
        """The labels for tables of the variables and the latent factors."""
        return Labels(self.names, self.model.latent_factors, self.groups)

    @cached_property
    def center(self) -> Array:
        return self._constant("center", "indicator")

    @cached_property
    def scale(self) -> Array:
        return self._constant("scale", "indicator")

    @property
    def can_rotate(self) -> bool:
        return can_rotate(self.model, self.recorded_priors)

    @property
    def pattern(self) -> Array:
        """True (p, k) where a loading is free."""
        if self.can_rotate:
            return np.ones((len(self.names), self.model.n_factors), dtype=bool)
        if self.table is not None:
            return self.table.free_loadings
        return self._constant("pattern", *MATRIX).astype(bool)

    @property
    def reference(self) -> Point:
        """Without a table: the maximum-likelihood fit, unrotated and with unit variances."""
        uniquenesses = self._constant("ml_uniquenesses", "indicator")
        return Point(
            self._constant("ml_loadings", *MATRIX), uniquenesses, np.zeros(len(self.names))
        )

    @cached_property
    def table(self) -> ParameterTable | None:
        """The parameter table, on the scale of the model syntax."""
        if "groups" not in self.tree.posterior.attrs:
            return None
        has_cross_loadings = self.recorded_priors.cross_loading_scale is not None
        n_categories = self.family.n_categories
        table = self.model.table(self.names, self.groups, has_cross_loadings, n_categories)
        if is_asked := self.tree.posterior.attrs.get("is_asked"):
            table = for_items_asked(table, np.array(json.loads(is_asked)))
        if table.covariates:
            means, covariances = json.loads(self.tree.posterior.attrs["covariate_moments"])
            table = table.given(np.array(means), np.array(covariances))
        return with_term_priors(table, self.model, self.recorded_priors.terms)

    @property
    def covariates(self) -> tuple[int, ...]:
        """The variables that are taken as given."""
        return () if self.table is None else self.table.covariates

    @cached_property
    def parameters(self) -> Array:
        """With a table: its `reported_cells` (s, ·): `parameters` without the defined ones."""
        assert self.table is not None
        return self.variable("parameters", "parameter", parameter=parameter_labels(self.table))

    @cached_property
    def scaling(self) -> Scaling:
        """With a table: its working form, on which the priors are."""
        assert self.table is not None
        scaling = Scaling.standardize(self.table, self.center, self.scale)
        return scaling.with_free_markers(by_means=self.recorded_priors.exchangeable)

    @cached_property
    def values(self) -> Array:
        """With a table: its cells (s, cells)."""
        assert self.table is not None
        return self.table.values_from_reported(self.parameters)

    @cached_property
    def on_one_scale(self) -> Matrices:
        """With a table: its matrices (s, groups, ·), as `with_scales` has them."""
        assert self.table is not None
        nu = self.own.get("nu", np.empty(0))[:, None]
        return self.table.arrange(with_scales(self.table, self.values, nu))

    @cached_property
    def theta(self) -> Array:
        """The θ (s, q) that makes μ and Σ. A table's has the same signs in every draw."""
        if self.table is None:
            loadings, uniquenesses, mean = self.draws
            return np.hstack([loadings[:, self.pattern], uniquenesses, mean])
        working, theta = self.scaling.working, self.scaling.theta_of(self.values)
        return OpenSigns.of(working).align_to(theta, theta[0])

    @property
    def correlated(self) -> Array:
        """The variables that have residual covariances."""
        return np.arange(0) if self.table is None else self.table.correlated

    @cached_property
    def matrices(self) -> Matrices:
        """The standardised matrices (s, groups, ·), for aligned, standardised factors."""
        in_units = self._with_paths() if self.has_paths else self._as_shown()
        return in_units.rescaled(1 / self.scale, -self.center / self.scale, self.correlated)

    @property
    def has_paths(self) -> bool:
        """Whether the model has regressions or structural columns, which `loadings` leaves out."""
        table = self.table
        return table is not None and bool(table.regressions or table.structural_columns)

    @cached_property
    def _factor_signs(self) -> Array:
        """With a table: ±1 (s, groups, factors), from the signs of `values` to those of `loadings`.

        They differ where a marker's loading has crossed zero, and taken its factor's sign along.
        """
        assert self.table is not None
        stated, k = self.table.arrange(self.values), self.table.n_latent
        unit = stated.with_unit_factors()
        # The columns' covariances with a factor change sign with it, whatever its order.
        ours = unit_loadings(self.table, stated) @ unit.disturbance_covariance[..., :k, :k]
        correlation = self.by_group("factor_correlation", "factor", "factor_bis")
        turns = np.ones(unit.factor_intercepts.shape)
        turns[..., :k] = signs(ours, self.by_group("loadings", *MATRIX) @ correlation)
        return turns

    @cached_property
    def aligned_values(self) -> Array:
        """`values` with each factor facing as it does in `loadings`, so a marker's may be −1."""
        assert self.table is not None
        of_variables = np.ones((*self._factor_signs.shape[:2], len(self.names)))
        return self.values * unit_of(
            self.table.cells, np.dstack([of_variables, self._factor_signs])
        )

    def _with_paths(self) -> Matrices:
        """`matrices` in the data's units, from `parameters`, with the signs of `loadings`."""
        assert self.table is not None
        unit, turns = (
            self.table.arrange(self.values).with_unit_factors(),
            self._factor_signs[..., None, :],
        )
        return unit._replace(
            loadings=unit.loadings * turns,
            disturbance_covariance=unit.disturbance_covariance * turns * turns.mT,
            intercepts=unit.mean(),
            factor_intercepts=np.zeros_like(unit.factor_intercepts),
        )

    def _as_shown(self) -> Matrices:
        """`matrices` in the data's units, from the variables of the same names."""
        loadings, k = self.by_group("loadings", *MATRIX), self.model.n_factors
        batch, r = loadings.shape[:2], len(self.correlated)
        correlation = np.broadcast_to(np.eye(k), (*batch, k, k))
        residuals = np.zeros((*batch, r, r))
        if "factor_correlation" in self.tree.posterior:
            correlation = self.by_group("factor_correlation", "factor", "factor_bis")
        if self.table is not None and r:
            first, second, _ = residual_pairs(self.table)
            residuals[..., first, second] = self.by_group("residual_covariance", "pair")
        return Matrices(
            loadings=loadings,
            higher_order=np.broadcast_to(0.0, (*batch, k, k)),
            disturbance_covariance=correlation,
            uniquenesses=self.by_group("uniquenesses", "indicator"),
            residual_covariance=residuals + residuals.mT,
            intercepts=self.by_group("mean", "indicator"),
            factor_intercepts=np.zeros((*batch, k)),
        )

    @cached_property
    def points(self) -> list[Point]:
        """Each group's standardised draws, with the same μ and Σ as `matrices`."""
        if self.table is None:
            in_units = Point(
                loadings=self.variable("loadings_raw", *MATRIX),
                uniquenesses=self.variable("uniquenesses", "indicator"),
                mean=self.variable("mean", "indicator"),
            )
            return [in_units.standardize(self.center, self.scale)]
        return [self.reduction(g).point for g in range(len(self.groups))]

    @property
    def draws(self) -> Point:
        """The first group's `points`."""
        return self.points[0]

    def reduction(self, group: int) -> Reduction:
        """One group's `matrices` as a point. A uniqueness of zero is raised, as in the sampler."""
        matrices = self.matrices.take(np.s_[:, group])
        raised = np.where(matrices.uniquenesses > 0, matrices.uniquenesses, LEAST_VARIANCE)
        if self.table is not None:  # a smaller one would cost the other columns' densities digits
            raised[:, list(self.table.structural_columns)] = VARIANCE_FOR_ZERO
        return Reduction.of(matrices._replace(uniquenesses=raised), self.correlated)

    @cached_property
    def rows(self) -> Array | None:
        """The observations in the data's units, and in the order of `observed_data`."""
        if "observed_data" not in self.tree.children:
            return None
        rows = by_name(
            self.tree.observed_data["y"], ("row", "indicator"), {"indicator": self.names}
        )
        return rows.astype(float, copy=False)

    @cached_property
    def row_groups(self) -> Array:
        """The number of each row's group."""
        if not self.group_dims:
            return np.zeros(len(self.labels["row"]), dtype=int)
        return pd.Index(self.labels["group"]).get_indexer(self._constant("row_group", "row"))

    @property
    def fitted_model(self) -> FactorModel:
        """The model with its ordinal items listed, so that a fit of it has the same family."""
        return replace(self.model, ordinal=list(self.family.categories) or False)

    @cached_property
    def data(self) -> GroupedMoments | None:
        """The data that were sampled, as a fit takes them; None if the tree lacks them."""
        if self.rows is None:
            return self._recorded_moments()
        if len(self.rows) != self.n_obs:  # some were selected, and they have another likelihood
            return None
        values, groups = self.rows, {}
        if self.row_offsets is not None:  # the likelihood is that at the rows' average means
            values = values - self.row_offsets.mean(axis=0) * self.scale
        for group, label in enumerate(self.groups):
            rows = values[self.row_groups == group]
            groups[label] = with_rows(summarize_rows(rows, self.names), rows)
        if (items := self.distribution.items(values)) is not None:
            row_groups = self.row_groups if self.group_dims else None
            items = replace(items, groups=row_groups, covariates=self.model.covariates)
        return replace(GroupedMoments(groups), items=items)

    def _recorded_moments(self) -> GroupedMoments | None:
        if "sample_covariance" not in self.tree.constant_data:
            return None
        p, by_group = len(self.names), self.group_dims
        sizes = self._constant("sample_size", *by_group).reshape(-1)
        means = self._constant("sample_mean", *by_group, "indicator").reshape(-1, p)
        covariances = self._constant("sample_covariance", *by_group, "indicator", "indicator_bis")
        groups = {}
        for label, n, mean, matrix in zip(self.groups, sizes, means, covariances.reshape(-1, p, p)):
            moments = Moments.from_covariance(matrix, int(n), mean=mean)
            groups[label] = replace(moments, names=self.names)
        return GroupedMoments(groups)

    @cached_property
    def row_offsets(self) -> Array | None:
        """If the mean differs by row: each row's (s, n, p), less that of `points`; standardised."""
        if "row_mean" not in self.tree.posterior:
            return None
        by_row = self.variable("row_mean", "row", "indicator")
        return (by_row - self.variable("mean", "indicator")[:, None]) / self.scale

    def variable(self, name: str, *dims: str, **labels: Any) -> Array:
        """A variable of the posterior group, as (s, *dims)."""
        if name not in self.tree.posterior:
            raise ValueError(f"The posterior has lost its variable {name}. Pass the whole of it.")
        values = by_name(self.tree.posterior[name], (*DRAWS, *dims), self.labels | labels)
        return merge_chains(values)

    def by_group(self, name: str, *dims: str) -> Array:
        """A variable as (s, groups, *dims), even if the model has no groups."""
        values = self.variable(name, *self.group_dims, *dims)
        return values if self.group_dims else values[:, None]

    def standardized(self, name: str) -> Array:
        """The `by_group` "uniquenesses", or the aligned or raw loadings, for variances of 1."""
        uniquenesses = self.by_group("uniquenesses", "indicator")
        variances = uniquenesses + self.by_group("communalities", "indicator")
        if name == "uniquenesses":
            return uniquenesses / variances
        return self.by_group(name, *MATRIX) / np.sqrt(variances)[..., None]

    def spacing(self, most: int) -> slice:
        """At most this many draws, evenly spaced."""
        return slice(None, None, -(-self.size // most))

    def by_chain(self, values: Array) -> Array:
        return values.reshape(*self.shape, *values.shape[1:])

    def labelled(self, values: Array, *dims: str, **labels: Any) -> xr.DataArray:
        """Label an array (s, *dims) with the posterior's own chains and draws."""
        known = {dim: self.tree.posterior[dim].to_numpy() for dim in DRAWS} | self.labels | labels
        coords = {dim: known[dim] for dim in (*DRAWS, *dims)}
        return xr.DataArray(self.by_chain(values), coords, (*DRAWS, *dims))

    def _constant(self, name: str, *dims: str) -> Array:
        return by_name(self.tree.constant_data[name], dims, self.labels)


def _with_draws(tree: xr.DataTree, draws: xr.Dataset) -> xr.DataTree:
    data = {name: tree[name].to_dataset() for name in DATA_GROUPS if name in tree.children}
    return xr.DataTree.from_dict(data | {"posterior": draws})


def _model_of(tree: xr.DataTree, names: Names) -> FactorModel:
    """Format 1 recorded only the pattern, if there was one."""
    if "model" in tree.posterior.attrs:
        return FactorModel.from_json(tree.posterior.attrs["model"])
    k = tree.constant_data.sizes["factor"]
    if "pattern" not in tree.constant_data:
        return FactorModel(k)
    labels = {"indicator": names, "factor": factor_names(k)}
    pattern = by_name(tree.constant_data["pattern"], MATRIX, labels)
    return FactorModel(pd.DataFrame(pattern, list(names), factor_names(k)))


@progress.shown("Taking the covariances")
def covariance_draws(posterior: xr.DataTree) -> xr.DataArray:
    """Σ for every draw, with dims (chain, draw, indicator, indicator_bis).

    A model in groups has a `group` dim after `draw`. For the t family, Σ is the scale matrix.
    """
    read = Posterior.read(posterior)
    n_values = read.size * len(read.groups) * len(read.names) ** 2
    limits.check_draws(n_values, "Select fewer draws with posterior.sel.")
    if read.has_paths:
        in_units = read.on_one_scale
    else:
        in_units = read.matrices.rescaled(read.scale, 0.0, read.correlated)
    matrices = in_units.covariance(read.correlated)
    dims = *read.group_dims, "indicator", "indicator_bis"
    return read.labelled(matrices if read.group_dims else matrices[:, 0], *dims).rename(
        "covariance"
    )


def checksum(data: GroupedMoments) -> float:
    """The log-likelihood at an arbitrary point, which changes if the correlations do."""
    p = len(data.pooled.names)
    point = Point(np.full((p, 1), 0.5), np.full(p, 0.75), np.zeros(p))
    return sum(evaluate(stack, point)[0] for stack in data.stacks)


def was_sampled(data: GroupedMoments, read: Posterior) -> bool:
    if (data.pooled.names, data.labels, data.pooled.n_obs) != (read.names, read.groups, read.n_obs):
        return False
    shared = data.pooled.standardized
    gaps = np.abs([shared.center - read.center, shared.scale - read.scale])
    if (gaps > SAME_VALUE * read.scale).any():
        return False
    recorded = read.tree.posterior.attrs.get("data_checksum")  # format 1 has none
    return recorded is None or abs(checksum(data) - recorded) <= SAME_CHECKSUM
