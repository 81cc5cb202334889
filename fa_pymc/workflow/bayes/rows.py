"""Rows set beside a posterior, sampled or new, and their density at each draw."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.missing_codes import check_against_fit, declared_real, rows_for
from fa_pymc.families.student.tails import Distances
from fa_pymc.gaussian.rows import RowTerms, row_terms
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.layout import row_labels
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.observations import group_numbers
from fa_pymc.workflow.ordinal.posterior import OrdinalPosterior


@dataclass(frozen=True, eq=False)
class MatchedRows:
    """Continuous rows, with their columns in the order of `read.names`."""

    read: Posterior
    in_units: Array  # (n, p)
    labels: Array
    membership: Array  # the number of each row's group; −1 if it has none

    @classmethod
    def of(cls, read: Posterior, rows: Any, purpose: str) -> "MatchedRows":
        """For `rows` of None, those that were sampled."""
        if rows is None:
            read.require_rows(purpose)
            assert read.rows is not None
            return cls(read, read.rows, read.tree.observed_data["row"].to_numpy(), read.row_groups)
        if not read.tree.posterior.attrs["has_mean"]:
            raise ValueError(f"{purpose} needs the means: pass mean= to Moments.from_covariance.")
        # Rows without names are in the order of the data, which sorting a tree does not change.
        values, index = rows_for(rows, read.data_names)
        values = values[:, [read.data_names.index(name) for name in read.names]]
        standardized = (values - read.center) / read.scale
        check_against_fit(values, standardized, read.names, declared_real(rows))
        membership = np.zeros(len(values), dtype=int)
        if read.group_dims:
            membership = group_numbers(rows, read.model, read.groups)
        return cls(read, values, row_labels(index), membership)

    def take(self, chosen: Array) -> "MatchedRows":
        return MatchedRows(
            self.read, self.in_units[chosen], self.labels[chosen], self.membership[chosen]
        )

    def by_group(self) -> Iterator["GroupRows"]:
        read = self.read
        standardized = (self.in_units - read.center) / read.scale
        offsets = read.offsets_for(self.in_units, self.labels)
        for group in np.intersect1d(self.membership, range(len(read.groups))):
            # A slice is much quicker to index with.
            own = np.flatnonzero(self.membership == group) if read.group_dims else slice(None)
            own_offsets = None if offsets is None else offsets[:, own]
            yield GroupRows(group, own, standardized[own], own_offsets, read.nu)


@dataclass(frozen=True, eq=False)
class GroupRows:
    """One group's standardised rows, which are at `positions` among all the rows."""

    group: int
    positions: Array | slice
    values: Array
    offsets: Array | None  # (s, n, p), if the mean differs by row
    nu: Array | None  # (s,), for the Student t family

    def terms(self, points: Point) -> Iterator[RowTerms]:
        """For a chunk of the draws at a time, with the log density of the posterior's family."""
        for terms in row_terms(self.values, points, self.offsets):
            if self.nu is not None:
                ratio = self._distances(terms).log_ratio_to_normal(self.nu[terms.positions, None])
                terms = terms._replace(log_density=terms.log_density + ratio)
            yield terms

    def draw_factors(self, terms: RowTerms, rng: np.random.Generator) -> tuple[Array, Array]:
        """The points' factors (c, n, k) given each row, and the spread (c, n, 1) of its noise."""
        noise = rng.standard_normal(terms.location.shape)
        spreads = np.ones((*terms.distance.shape, 1))
        if self.nu is not None:
            nu = self.nu[terms.positions, None]
            spreads = self._distances(terms).draw_spreads(nu, rng)[..., None]
        return np.matvec(terms.root, terms.location + spreads * noise), spreads

    def _distances(self, terms: RowTerms) -> Distances:
        return Distances.of(terms.distance, self.values)


def pointwise_log_likelihood(read: Posterior, rows: Any = None) -> xr.DataArray:
    """(chain, draw, row), in the data's units and with missing cells integrated out."""
    if read.coding is not None:
        return OrdinalPosterior(read).log_likelihood(rows)
    matched = MatchedRows.of(read, rows, "The pointwise log-likelihood, and so LOO,")
    limits.check_draws(read.size * len(matched.labels), "Select fewer draws with posterior.sel.")
    values = np.full((read.size, len(matched.labels)), np.nan)
    for own in matched.by_group():
        for terms in own.terms(read.points[own.group]):
            values[terms.positions[0] : terms.positions[-1] + 1, own.positions] = terms.log_density
    values -= ~np.isnan(matched.in_units) @ np.log(read.scale)  # back to the data's units
    return read.labelled(values, "row", row=matched.labels)
