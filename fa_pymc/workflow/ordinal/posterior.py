"""A posterior with ordinal items: its thresholds, its rows, and what is computed from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Coding, threshold_names
from fa_pymc.families.ordinal.gibbs.likelihood import row_log_likelihoods
from fa_pymc.families.ordinal.gibbs.model import Rows
from fa_pymc.families.ordinal.gibbs.prediction import draw_row_factors, prior_cuts
from fa_pymc.families.ordinal.normal import FAR
from fa_pymc.families.ordinal.scores import answers_to
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.layout import DRAWS, by_name, dataset, merge_chains, row_labels
from fa_pymc.workflow.bayes.posterior import Posterior

THRESHOLDS = ("ordinal", "threshold")


def threshold_variable(coding: Coding, cuts: Array) -> xr.DataArray:
    """From `cuts` (chain, draw, p, C + 1), with NaN where an item has no more."""
    inner = cuts[:, :, coding.is_ordinal, 1:-1]
    coords = {"ordinal": coding.ordinal, "threshold": threshold_names(inner.shape[-1])}
    return xr.DataArray(np.where(inner < FAR, inner, np.nan), coords, (*DRAWS, *THRESHOLDS))


@dataclass(frozen=True, eq=False)
class OrdinalPosterior:
    """What `read` cannot say, since it sees only the latent responses."""

    read: Posterior

    @cached_property
    def coding(self) -> Coding:
        assert self.read.coding is not None
        return self.read.coding

    @cached_property
    def cuts(self) -> Array:
        """(s, p, C + 1), as `Margins` has them."""
        coding, group = self.coding, self.read.tree.posterior
        if "thresholds" not in group:
            raise ValueError(
                "The posterior has lost its variable thresholds. Pass the whole of it."
            )
        size = coding.n_categories.max() + 1
        labels = {"ordinal": coding.ordinal, "threshold": threshold_names(size - 2)}
        thresholds = merge_chains(by_name(group["thresholds"], (*DRAWS, *THRESHOLDS), labels))
        cuts = np.full((self.read.size, len(coding.names), size), FAR)
        cuts[:, coding.is_ordinal, 1:-1] = np.nan_to_num(thresholds, nan=FAR)
        cuts[..., 0] = -FAR
        return cuts

    @cached_property
    def rows(self) -> Rows:
        """Those that were sampled."""
        if self.read.rows is None:
            raise ValueError("The posterior has lost its observed_data. Pass the whole of it.")
        return self._standardized(self.coding.unscored(self.read.rows))

    def rows_for(self, rows: Any) -> tuple[Rows, Array]:
        """New rows, or for None the sampled ones, with their labels."""
        if rows is None:
            return self.rows, self.read.tree.observed_data["row"].to_numpy()
        values, index = self.coding.in_order(self.read.data_names).encode(rows)
        order = [self.read.data_names.index(name) for name in self.read.names]
        return self._standardized(values[:, order]), row_labels(index)

    def log_likelihood(self, new_rows: Any = None) -> xr.DataArray:
        """`attrs["error"]` is the quadrature's, as a root mean square over its entries."""
        read, (rows, labels) = self.read, self.rows_for(new_rows)
        limits.check_draws(read.size * len(labels), "Select fewer draws with posterior.sel.")
        values, error = row_log_likelihoods(rows, read.draws, self.cuts)
        values -= (~np.isnan(rows.values) & ~rows.is_ordinal) @ np.log(read.scale)
        return read.labelled(values, "row", row=labels).assign_attrs(error=error)

    def factor_scores(self, rows: Any, rng: np.random.Generator) -> xr.DataArray:
        read, (values, labels) = self.read, self.rows_for(rows)
        reduction = read.reduction(0)
        uncorrelated = self._factors(values, reduction.point, rng)[..., : read.model.n_factors]
        scores = uncorrelated @ reduction.disturbance_root.mT
        return read.labelled(scores, "row", "factor", row=labels).rename("scores")

    def impute(self, new_rows: Any, rng: np.random.Generator) -> xr.DataArray:
        """Completed tables, scored and in the data's units: each gap drawn given its row."""
        read, (rows, labels) = self.read, self.rows_for(new_rows)
        limits.check_draws(read.size * rows.values.size, "Lower draws, or impute fewer rows.")
        filled = np.tile(self._scored(rows.values), (read.size, 1, 1))
        has_gap = np.isnan(rows.values).any(axis=1)
        if has_gap.any():
            incomplete = Rows(rows.values[has_gap], rows.is_ordinal)
            for draw, factors in enumerate(self._factors(incomplete, read.draws, rng)):
                loadings, uniquenesses, mean = read.draws.take(draw)
                noise = np.sqrt(uniquenesses) * rng.standard_normal(incomplete.values.shape)
                drawn = self._in_units(mean + factors @ loadings.T + noise, self.cuts[draw])
                filled[draw, has_gap] = np.where(
                    np.isnan(incomplete.values), drawn, filled[draw, has_gap]
                )
        return read.labelled(filled, "row", "indicator", row=labels).rename("imputed")

    def replicates(
        self, points: Point, cuts: Array, labels: dict[str, Array], rng: np.random.Generator
    ) -> xr.Dataset:
        """A predictive group: every row again, for each of these draws."""
        (n, p), size = self.rows.values.shape, len(cuts)
        limits.check_draws(size * n * p, "Lower draws.")
        rows = np.array([self.simulate(points.take(i), cuts[i], rng) for i in range(size)])
        variable = (*DRAWS, "row", "indicator"), rows.reshape(self.read.shape[0], -1, n, p)
        return dataset({"y": variable}, row=self.read.tree.observed_data["row"], **labels)

    def simulate(self, point: Point, cuts: Array, rng: np.random.Generator) -> Array:
        """As many rows as were sampled, scored and in the data's units."""
        return self._in_units(point.simulate(len(self.rows.values), rng), cuts)

    def prior_thresholds(self, uniquenesses: xr.DataArray, rng: np.random.Generator) -> Any:
        """A draw for each of the prior's `uniquenesses` (chain, draw, indicator)."""
        cuts = prior_cuts(self.cuts[0], np.sqrt(merge_chains(uniquenesses.to_numpy())), rng)
        return threshold_variable(self.coding, cuts.reshape(*uniquenesses.shape, -1))

    def _factors(self, rows: Rows, points: Point, rng: np.random.Generator) -> Array:
        size = self.read.size * len(rows.values) * points.loadings.shape[-1]
        limits.check_draws(size, "Use fewer rows, or select fewer draws.")
        return draw_row_factors(rows, points, self.cuts, rng)

    def _standardized(self, values: Array) -> Rows:
        is_ordinal = self.coding.is_ordinal
        standardized = (values - self.read.center) / self.read.scale
        return Rows(np.where(is_ordinal, values, standardized), is_ordinal)

    def _in_units(self, responses: Array, cuts: Array) -> Array:
        return self._scored(
            np.where(self.coding.is_ordinal, answers_to(responses, cuts), responses)
        )

    def _scored(self, values: Array) -> Array:
        """The inverse of `_standardized`, with scores in place of category numbers."""
        in_units = values * self.read.scale + self.read.center
        return self.coding.scored(np.where(self.coding.is_ordinal, values, in_units))
