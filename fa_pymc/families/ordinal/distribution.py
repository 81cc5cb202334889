"""Single observations with ordinal items, whose own variable is `thresholds`.

On the standardised scale an answer is its category's number, and in the data's units its score.
What runs compiled kernels is imported on first use, since a fit must not load Numba.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.items import Coding, Items, threshold_names
from fa_pymc.families.distribution import (
    CHECK_LEVEL,
    Discrepancies,
    Distribution,
    Kurtosis,
    Measurement,
    ParameterDraws,
)
from fa_pymc.families.ordinal.correlations import FAR
from fa_pymc.families.ordinal.scores import answers_to
from fa_pymc.inference.estimate import Estimate

LEAST_SPREAD = 1e-9  # of a pair's correlation over the replicates; it is 0 if never observed


@dataclass(frozen=True)
class OrdinalDistribution(Distribution):
    """Normal responses, of which the ordinal ones are seen only as cut at their thresholds."""

    coding: Coding

    @property
    def own_dims(self) -> dict[str, dict[str, list[Any]]]:
        names = threshold_names(self.coding.n_categories.max() - 1)
        return {"thresholds": {"ordinal": self.coding.ordinal, "threshold": names}}

    def thresholds(self, cuts: Array) -> Array:
        """The thresholds (..., items, C − 1) in `cuts`, with NaN where an item has no more."""
        inner = cuts[..., self.coding.is_ordinal, 1:-1]
        return np.where(inner < FAR, inner, np.nan)

    def cuts(self, thresholds: Array) -> Array:
        """The inverse of `thresholds`: (..., p, C + 1), as `Margins` has them."""
        *batch, _, most = thresholds.shape
        cuts = np.full((*batch, len(self.coding.names), most + 2), FAR)
        cuts[..., self.coding.is_ordinal, 1:-1] = np.nan_to_num(thresholds, nan=FAR)
        cuts[..., 0] = -FAR
        return cuts

    def own_estimates(self, estimate: Estimate[Any]) -> dict[str, Array]:
        cuts = estimate.problem.objective.statistics.margins.cuts
        return {"thresholds": self.thresholds(cuts[None])}

    def draw_own_prior(self, uniquenesses: Array, rng: np.random.Generator) -> dict[str, Array]:
        """In units of √ψ, an item's thresholds are sorted draws from Normal(0, CUT_SCALE)."""
        from fa_pymc.families.ordinal.gibbs.model import CUT_SCALE

        n_categories = self.coding.n_categories[:, None]
        number = np.arange(n_categories.max() + 1)
        drawn = rng.standard_normal((*uniquenesses.shape, len(number)))
        drawn *= CUT_SCALE * np.sqrt(uniquenesses)[..., None]
        cuts = np.where(number == 0, -FAR, np.where(number < n_categories, drawn, FAR))
        return {"thresholds": self.thresholds(np.sort(cuts))}

    def log_prior(
        self, terms: dict[str, Array], own: dict[str, Array], measurement: Measurement
    ) -> dict[str, Array]:
        """An item has no ψ or μ of its own: its loadings and thresholds are in units of √ψ."""
        from fa_pymc.families.ordinal.log_prior import of_loadings, of_thresholds

        (_, uniquenesses, mean), priors = measurement.points, measurement.priors
        is_ordinal, continuous = self.coding.is_ordinal, np.flatnonzero(~self.coding.is_ordinal)
        replaced = ("loadings", "cross_loadings", "uniquenesses", "mean")
        terms = {name: term for name, term in terms.items() if name not in replaced}
        terms["loadings"] = of_loadings(measurement, is_ordinal)
        terms["thresholds"] = of_thresholds(own["thresholds"], uniquenesses[:, is_ordinal])
        if len(continuous):
            of_uniquenesses = priors.of_uniquenesses.take(continuous)
            terms["uniquenesses"] = of_uniquenesses.log_density(uniquenesses[:, continuous])
            terms["mean"] = priors.of_means.log_density(mean[:, continuous])
        return terms

    def is_latent(self, n_variables: int) -> Array:
        return self.coding.is_ordinal

    def encode(self, rows: Any, names: Names, center: Array, scale: Array) -> tuple[Array, Any]:
        coding = self.coding.in_order(names)
        values, index = coding.encode(rows)
        return coding.scored(values), index

    def standardize(self, in_units: Array, center: Array, scale: Array) -> Array:
        numbers = self.coding.unscored(in_units)
        return np.where(self.coding.is_ordinal, numbers, (in_units - center) / scale)

    def in_units(self, rows: Array, center: Array, scale: Array) -> Array:
        values = np.where(self.coding.is_ordinal, rows, center + scale * rows)
        return self.coding.scored(values.reshape(-1, len(scale))).reshape(rows.shape)

    def items(self, in_units: Array) -> Items:
        table = pd.DataFrame(in_units, columns=list(self.coding.names))
        return Items.of(table, self.coding.is_ordinal)

    def log_density(self, rows: Array, draws: ParameterDraws) -> tuple[Array, float]:
        from fa_pymc.families.ordinal.gibbs.likelihood import row_log_likelihoods
        from fa_pymc.families.ordinal.gibbs.model import Rows

        cuts = self.cuts(draws.own["thresholds"])
        return row_log_likelihoods(Rows(rows, self.coding.is_ordinal), draws.points, cuts)

    def simulate(self, n_rows: int, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        return np.array(
            [
                self._observe(draws.points.take(i).simulate(n_rows, rng), cuts)
                for i, cuts in enumerate(self.cuts(draws.own["thresholds"]))
            ]
        )

    def draw_factors(self, rows: Array, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        from fa_pymc.families.ordinal.gibbs.likelihood import draw_row_factors
        from fa_pymc.families.ordinal.gibbs.model import Rows

        cuts = self.cuts(draws.own["thresholds"])
        return draw_row_factors(Rows(rows, self.coding.is_ordinal), draws.points, cuts, rng)

    def draw_missing(self, rows: Array, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        filled, cuts = np.empty((draws.size, *rows.shape)), self.cuts(draws.own["thresholds"])
        for i, factors in enumerate(self.draw_factors(rows, draws, rng)):
            loadings, uniquenesses, mean = draws.points.take(i)
            noise = np.sqrt(uniquenesses) * rng.standard_normal(rows.shape)
            filled[i] = self._observe(mean + factors @ loadings.T + noise, cuts[i])
        return np.where(np.isnan(rows), filled, rows)

    def _observe(self, responses: Array, cuts: Array) -> Array:
        return np.where(self.coding.is_ordinal, answers_to(responses, cuts), responses)

    def discrepancies(
        self, rows: Array, draws: ParameterDraws, rng: np.random.Generator
    ) -> Discrepancies:
        """A pair's residual is its scored answers' correlation, less the replicates' mean."""
        summaries = []
        for i in range(draws.size):
            replicate = self.simulate(len(rows), draws.take(slice(i, i + 1)), rng)[0]
            replicate[np.isnan(rows)] = np.nan
            summaries.append(_summarize(self.coding.scored(replicate)))
        correlations, sums, squares = map(np.array, zip(*summaries))
        observed, observed_sum, observed_squares = _summarize(self.coding.scored(rows))

        def beside(of_data: float, of_replicates: Array) -> Array:
            return np.column_stack([np.full(draws.size, of_data), of_replicates])

        expected = correlations.mean(axis=0)
        spread = np.maximum(correlations.std(axis=0), LEAST_SPREAD)
        z = (observed - expected) / spread
        replicated_z = (correlations - expected) / spread
        return Discrepancies(
            largest_z=beside(np.abs(z).max(initial=0), np.abs(replicated_z).max(axis=1, initial=0)),
            sum_of_squared_z=beside(z @ z, np.vecdot(replicated_z, replicated_z)),
            distances=beside(observed_sum, sums),
            squared_distances=beside(observed_squares, squares),
            residuals=observed - expected,
            z=z,
        )

    def describe_kurtosis(self, kurtosis: Kurtosis) -> str:
        return (
            f"The answers' multivariate kurtosis is {kurtosis.ratio:.2f} times the expected "
            f"(p < {CHECK_LEVEL}), so the latent responses are not Gaussian. Look for careless or "
            "extreme responders, or a mixture of populations."
        )


def _summarize(rows: Array) -> tuple[Array, float, float]:
    """Each pair's correlation, and the sums of the squared Mahalanobis distances and their squares.

    For the distances, missing values are set to their columns' means.
    """
    observed, spread = 1.0 * ~np.isnan(rows), np.nanstd(rows, axis=0)
    scores = np.nan_to_num(rows - np.nanmean(rows, axis=0)) / np.where(spread > 0, spread, 1)
    products = scores.T @ scores
    correlations = products / np.maximum(observed.T @ observed, 1)
    distances = np.vecdot(scores @ np.linalg.pinv(products, hermitian=True), scores)
    return correlations[np.triu_indices(len(products), 1)], distances.sum(), distances @ distances
