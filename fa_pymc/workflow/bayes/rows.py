"""What a posterior says of single observations: their density, factors and missing values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, batches
from fa_pymc.families.distribution import ParameterDraws
from fa_pymc.workflow.bayes.layout import DRAWS, dataset, row_labels
from fa_pymc.workflow.bayes.posterior import SAME_VALUE, Posterior
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.observations import group_numbers


@dataclass(frozen=True, eq=False)
class MatchedRows:
    """Rows, sampled or new, with their columns in the order of `read.names`."""

    read: Posterior
    in_units: Array  # (n, p)
    labels: Array
    membership: Array  # the number of each row's group; −1 if it has none

    @classmethod
    def of(cls, read: Posterior, rows: Any, purpose: str) -> "MatchedRows":
        """The user's `rows`; or for None, those that were sampled."""
        if rows is None:
            values = read.require_rows(purpose)
            return cls(read, values, read.tree.observed_data["row"].to_numpy(), read.row_groups)
        if not read.tree.posterior.attrs["has_mean"]:
            raise ValueError(f"{purpose} needs the means: pass mean= to Moments.from_covariance.")
        # Rows without names are in the order of the data, which sorting a tree does not change.
        order = [read.names.index(name) for name in read.data_names]
        center, scale = read.center[order], read.scale[order]
        values, index = read.distribution.encode(rows, read.data_names, center, scale)
        membership = np.zeros(len(values), dtype=int)
        if read.group_dims:
            membership = group_numbers(rows, read.model, read.groups)
        return cls(read, values[:, np.argsort(order)], row_labels(index), membership)

    def take(self, chosen: Array) -> "MatchedRows":
        return MatchedRows(
            self.read, self.in_units[chosen], self.labels[chosen], self.membership[chosen]
        )

    def by_group(self) -> Iterator[tuple[int, Array | slice, Array, ParameterDraws]]:
        """Each group's number, its rows' positions, those rows standardised, and its draws."""
        read = self.read
        standardized = read.distribution.standardize(self.in_units, read.center, read.scale)
        offsets = self._offsets()
        for group in np.intersect1d(self.membership, range(len(read.groups))):
            # A slice is much quicker to index with.
            own = np.flatnonzero(self.membership == group) if read.group_dims else slice(None)
            own_offsets = None if offsets is None else offsets[:, own]
            draws = ParameterDraws(read.points[group], read.own, own_offsets)
            yield group, own, standardized[own], draws

    def _offsets(self) -> Array | None:
        """The `row_offsets` of these rows, which must then be among the sampled ones."""
        read = self.read
        if read.row_offsets is None or read.rows is None:
            return None
        found = read.tree.observed_data["y"].get_index("row").get_indexer(self.labels)
        differ = np.abs(self.in_units - read.rows[found]) > SAME_VALUE * read.scale
        if (found < 0).any() or differ.any():
            raise ValueError(
                "This model's mean differs by row, and is known only for the rows that were "
                "sampled. Give those, under their own index."
            )
        return read.row_offsets[:, found]


def pointwise_log_likelihood(read: Posterior, rows: Any = None) -> xr.DataArray:
    """Each row's log density (chain, draw, row) in the data's units, missing values integrated out.

    `attrs["error"]` is the root mean square error of any quadrature.
    """
    matched = MatchedRows.of(read, rows, "The pointwise log-likelihood, and so LOO,")
    limits.check_draws(read.size * len(matched.labels), "Select fewer draws with posterior.sel.")
    values, largest_error = np.full((read.size, len(matched.labels)), np.nan), 0.0
    for _, own, standardized, draws in matched.by_group():
        values[:, own], error = read.distribution.log_density(standardized, draws)
        values[:, own] += read.distribution.log_jacobian(standardized, read.scale)
        largest_error = max(largest_error, error)
    return read.labelled(values, "row", row=matched.labels).assign_attrs(error=largest_error)


def factor_scores(
    posterior: xr.DataTree, rows: Any = None, *, random_seed: Seed = 0
) -> xr.DataArray:
    """One draw of each row's factors for each posterior draw, in the aligned orientation.

    `rows` defaults to the rows that were sampled. New ones are matched by column name and may
    have missing cells; for a model in groups, they need its group column. The factors have
    variance 1 in the first group. The result has dims (chain, draw, row, factor).
    """
    read, rng = Posterior.read(posterior), as_rng(random_seed)
    matched, k = MatchedRows.of(read, rows, "Scoring"), read.model.n_factors
    size = read.size * len(matched.labels) * (k + len(read.correlated))
    limits.check_draws(size, "Score fewer rows, or select fewer draws.")
    scores = np.full((read.size, len(matched.labels), k), np.nan)
    for group, own, standardized, draws in matched.by_group():
        # With Φ = CCᵀ, the reduced point's first k factors are uncorrelated, and C takes them back.
        reduction = read.reduction(group)
        aligned = draws._replace(points=reduction.point)
        uncorrelated = read.distribution.draw_factors(standardized, aligned, rng)[..., :k]
        factors = uncorrelated @ reduction.disturbance_root.mT
        if "factor_mean" in read.tree.posterior:
            factors *= read.by_group("factor_sd", "factor")[:, group, None]
            factors += read.by_group("factor_mean", "factor")[:, group, None]
        scores[:, own] = factors
    return read.labelled(scores, "row", "factor", row=matched.labels).rename("scores")


def completed_rows(read: Posterior, rows: Any, rng: np.random.Generator) -> xr.DataArray:
    """The rows (chain, draw, row, indicator), with each missing value drawn given its row."""
    matched = MatchedRows.of(read, rows, "Imputation")
    limits.check_draws(read.size * matched.in_units.size, "Lower draws, or impute fewer rows.")
    filled, is_missing = np.tile(matched.in_units, (read.size, 1, 1)), np.isnan(matched.in_units)
    incomplete = np.flatnonzero(is_missing.any(axis=1))
    for _, own, standardized, draws in matched.take(incomplete).by_group():
        drawn = read.distribution.draw_missing(standardized, draws, rng)
        i, j = np.nonzero(np.isnan(standardized))
        in_units = read.distribution.in_units(drawn, read.center, read.scale)
        filled[:, incomplete[own][i], j] = in_units[:, i, j]
    return read.labelled(filled, "row", "indicator", row=matched.labels).rename("imputed")


def replicates(read: Posterior, rng: np.random.Generator) -> xr.Dataset:
    """A predictive group: for each draw a new table of as many rows, in the same groups."""
    matched = MatchedRows.of(read, None, "A predictive draw")
    limits.check_draws(read.size * matched.in_units.size, "Lower draws.")
    rows = np.empty((read.size, *matched.in_units.shape))
    for _, own, standardized, draws in matched.by_group():
        for some in batches(read.size, matched.in_units.size):
            drawn = read.distribution.simulate(len(standardized), draws.take(some), rng)
            in_units = read.distribution.in_units(drawn, read.center, read.scale)
            rows[some[0] : some[-1] + 1, own] = in_units
    labels = read.labels | {dim: read.tree.posterior[dim].to_numpy() for dim in DRAWS}
    variable = (*DRAWS, "row", "indicator"), read.by_chain(rows)
    return dataset({"y": variable}, row=matched.labels, **labels)
