"""Single observations with ordinal items, whose own variable is `thresholds`.

On the standardised scale an answer is its category's number, and in the data's units its score.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.items import Coding, Items, threshold_names
from fa_pymc.families.choose import choose_family
from fa_pymc.families.distribution import (
    CHECK_LEVEL,
    DATA,
    REPLICATE,
    Discrepancies,
    Distribution,
    DrawTheta,
    Kurtosis,
    ParameterDraws,
)
from fa_pymc.families.normal.distribution import NormalDistribution
from fa_pymc.families.ordinal.answer_covariances import AnswerScores
from fa_pymc.families.ordinal.gibbs.model import Responses
from fa_pymc.families.ordinal.kernel_inputs import CUT_SCALE, Rows
from fa_pymc.families.ordinal.normal_integrals import FAR
from fa_pymc.families.ordinal.quadrature import draw_row_factors, row_log_likelihoods
from fa_pymc.families.ordinal.scores import answers_to
from fa_pymc.families.ordinal.thresholds_and_scales import shifted_cuts
from fa_pymc.inference.estimate import Estimate
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import THRESHOLD, describe

LEAST_SPREAD = 1e-9  # of a pair's correlation over the replicates; it is 0 if never observed
SHRINKAGE = 10  # a direction that the data alone determine keeps an eleventh of its residual
RESPONSES = NormalDistribution()  # of the latent responses


@dataclass(frozen=True)
class OrdinalDistribution(Distribution):
    """Normal responses, of which the ordinal ones are seen only as cut at their thresholds."""

    coding: Coding

    def own_dims(self, groups: Sequence[Any] = ()) -> dict[str, dict[str, list[Any]]]:
        names = threshold_names(self.coding.n_categories.max() - 1)
        dims = {"group": list(groups), "indicator": list(self.coding.names), "threshold": names}
        return {"thresholds": {dim: labels for dim, labels in dims.items() if labels}}

    def own_in_group(self, own: dict[str, Array], group: int) -> dict[str, Array]:
        thresholds = own["thresholds"]
        return {"thresholds": thresholds[:, group] if thresholds.ndim == 4 else thresholds}

    def own_terms(self, own: dict[str, Array], spreads: Array, groups: Names) -> dict[str, Array]:
        (items, names), terms = self.own_dims()["thresholds"].values(), {}
        for g, group in enumerate(groups):
            unit = self.own_in_group(own, g)["thresholds"] / spreads[:, g, :, None]
            place = f" in {group}" if len(groups) > 1 else ""
            for i, j in np.argwhere(~np.isnan(unit[0])):
                terms[describe(items[i], THRESHOLD, names[j]) + place] = unit[:, i, j]
        return terms

    def thresholds(self, cuts: Array) -> Array:
        """The thresholds (..., p, C − 1) in `cuts`, with NaN where a variable has no more."""
        inner = cuts[..., 1:-1]
        return np.where(inner < FAR, inner, np.nan)

    def cuts(self, thresholds: Array) -> Array:
        """The inverse of `thresholds`: (..., p, C + 1), as `Margins` has them."""
        *batch, _, most = thresholds.shape
        cuts = np.full((*batch, len(self.coding.names), most + 2), FAR)
        cuts[..., 1:-1] = np.nan_to_num(thresholds, nan=FAR)
        cuts[..., 0] = -FAR
        return cuts

    def own_estimates(self, estimate: Estimate[Any]) -> dict[str, Array]:
        cuts = choose_family(estimate.model, self.coding).cuts(estimate)
        assert cuts is not None
        # An answer that a group never gave has no room, so a threshold may be at either far end.
        is_threshold = np.arange(1, cuts.shape[-1] - 1) < self.coding.n_categories[:, None]
        return {"thresholds": np.where(is_threshold, cuts[None, ..., 1:-1], np.nan)}

    def draw_own_prior(
        self, uniquenesses: Array, model: FactorModel, priors: Priors, rng: np.random.Generator
    ) -> dict[str, Array]:
        """In units of √ψ, an item's thresholds are sorted draws from Normal(0, CUT_SCALE)."""
        n_categories = self.coding.n_categories[:, None]
        number = np.arange(n_categories.max() + 1)
        drawn = rng.standard_normal((*uniquenesses.shape, len(number)))
        drawn *= CUT_SCALE * np.sqrt(uniquenesses)[..., None]
        cuts = np.where(number == 0, -FAR, np.where(number < n_categories, drawn, FAR))
        return {"thresholds": self.thresholds(np.sort(cuts))}

    def draw_table_prior(
        self, scaling: Scaling, model: FactorModel, draw: DrawTheta, rng: np.random.Generator
    ) -> tuple[Array, dict[str, Array]]:
        """The draws are made in the hidden units of `Responses`, which are then divided out."""
        responses = Responses.of(scaling.working, model, self.coding)
        theta = draw(responses.table)
        centers, spreads = responses.threshold_prior(theta)
        z = rng.normal(0, CUT_SCALE, centers.shape)
        for where in responses.sorted_thresholds:
            z[:, where] = np.sort(z[:, where])
        cuts, means = responses.cuts(centers + spreads * z), responses.table.matrices(theta).mean()
        theta, cuts = responses.as_stated(theta, shifted_cuts(cuts, -means))
        theta, cuts = responses.from_zero_covariates(scaling, theta, cuts)
        thresholds = self.thresholds(cuts)
        return theta, {"thresholds": thresholds if model.group is not None else thresholds[:, 0]}

    def has_prior_draws(self, scaling: Scaling, model: FactorModel) -> bool:
        """Direct draws need a prior that is not conditioned on scale factors or on an order."""
        responses = Responses.of(scaling.working, model, self.coding)
        n_sorted = sum(where.size for where in responses.sorted_thresholds)
        return (
            not len(responses.derived.positions) and n_sorted == responses.thresholds.n_parameters
        )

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
        answers, cuts = Rows(rows, self.coding.is_ordinal), self.cuts(draws.own["thresholds"])
        found, error = row_log_likelihoods(answers, draws.points, cuts, draws.covariates)
        if draws.covariates:
            found += RESPONSES.log_density(draws.only_covariates(rows), draws.take(slice(1)))[0]
        return found, error

    def simulate(self, n_rows: int, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        return self._observe(RESPONSES.simulate(n_rows, draws, rng), draws)

    def replicate(self, rows: Array, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        return self._observe(RESPONSES.replicate(rows, draws, rng), draws)

    def draw_factors(self, rows: Array, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        cuts = self.cuts(draws.own["thresholds"])
        return draw_row_factors(Rows(rows, self.coding.is_ordinal), draws.points, cuts, rng)

    def draw_missing(self, rows: Array, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        loadings, uniquenesses, mean = draws.points
        responses = mean[:, None] + self.draw_factors(rows, draws, rng) @ loadings.mT
        responses += np.sqrt(uniquenesses[:, None]) * rng.standard_normal(responses.shape)
        return np.where(np.isnan(rows), self._observe(responses, draws), rows)

    def _observe(self, responses: Array, draws: ParameterDraws) -> Array:
        """Cut the ordinal columns of `responses` (s, n, p), in place."""
        for own, cuts in zip(responses, self.cuts(draws.own["thresholds"])):
            np.copyto(own, answers_to(own, cuts), where=self.coding.is_ordinal)
        return responses

    def discrepancies(
        self, rows: Array, draws: ParameterDraws, rng: np.random.Generator
    ) -> Discrepancies:
        """A pair's residual is its scored answers' correlation, less the one that a draw implies.

        A replicate's residuals also vary in directions that a fit to it would take up, as the fit
        to the data has. Those would mask any misfit, so the z-scores all but leave them out.
        """
        summaries = [_summarize(self.coding.scored(rows))]  # and then those of the replicates
        for i in range(draws.size):
            replicate = self.replicate(rows, draws.take(slice(i, i + 1)), rng)[0]
            replicate[np.isnan(rows)] = np.nan
            summaries.append(_summarize(self.coding.scored(replicate)))
        correlations, distances, squares = map(np.array, zip(*summaries))
        # Each draw has the data, beside its own replicate.
        compared = np.array([(0, i + 1) for i in range(draws.size)])
        observed, pairs = 1.0 * ~np.isnan(rows), np.triu_indices(rows.shape[1], 1)
        is_modelled = (observed.T @ observed > 1)[pairs]
        is_modelled &= ~np.isin(pairs, draws.covariates).all(axis=0)
        implied = self._implied_correlations(draws) * is_modelled
        residuals = correlations[compared] * is_modelled - implied[:, None]
        residuals -= residuals[:, REPLICATE].mean(axis=0)
        z = _beyond_parameters(residuals, implied)
        return Discrepancies(
            largest_z=np.abs(z).max(axis=-1, initial=0),
            sums=np.array([np.vecdot(z, z), distances[compared], squares[compared]]),
            residuals=residuals[:, DATA].mean(axis=0),
            z=z[:, DATA].mean(axis=0),
        )

    def _implied_correlations(self, draws: ParameterDraws) -> Array:
        """The correlations (s, pairs) of the scored responses under each draw."""
        found, p = [], len(self.coding.names)
        for loadings, uniquenesses, mean, cuts in zip(
            *draws.points, self.cuts(draws.own["thresholds"])
        ):
            latent = loadings @ loadings.T + np.diag(uniquenesses)
            standard = (cuts - mean[:, None]) / np.sqrt(np.diag(latent))[:, None]
            scores = AnswerScores.of(self.coding, standard)
            covariance = scores.covariance(latent[None], np.arange(p))[0]
            spreads = np.sqrt(np.diag(covariance).clip(LEAST_SPREAD))
            found.append((covariance / np.outer(spreads, spreads))[np.triu_indices(p, 1)])
        return np.array(found)

    def explain_kurtosis(
        self, ratio: float, model: FactorModel, from_refit: Callable[[], Array]
    ) -> Kurtosis:
        return Kurtosis(
            f"The multivariate kurtosis is {ratio:.2f} times the expected value (p < "
            f"{CHECK_LEVEL}), so the latent responses are not multivariate normal. Look for "
            "careless or extreme responders, or a mixture of populations."
        )


def _beyond_parameters(residuals: Array, implied: Array) -> Array:
    """The z-scores of `residuals` (s, 2, pairs), shrunk where the `implied` correlations vary."""
    spreads = np.maximum(residuals[:, REPLICATE].std(axis=0), LEAST_SPREAD)
    moves = (implied - implied.mean(axis=0)) / spreads / np.sqrt(len(implied))
    _, lengths, directions = np.linalg.svd(moves, full_matrices=False)
    z = residuals / spreads
    z -= (z @ directions.T * (1 - 1 / (1 + SHRINKAGE * lengths**2))) @ directions
    return z / np.maximum(z[:, REPLICATE].std(axis=0), LEAST_SPREAD)


def _summarize(rows: Array) -> tuple[Array, float, float]:
    """Each pair's correlation, and the sums of the squared Mahalanobis distances and their squares.

    For the distances, missing values are set to their columns' means.
    """
    observed = 1.0 * ~np.isnan(rows)
    counts = np.maximum(observed.sum(axis=0), 1)  # a group may not have been asked an item
    scores = np.nan_to_num(rows - np.nansum(rows, axis=0) / counts)
    scores /= np.maximum(np.sqrt(np.sum(scores**2, axis=0) / counts), LEAST_SPREAD)
    products = scores.T @ scores
    correlations = products / np.maximum(observed.T @ observed, 1)
    distances = np.vecdot(scores @ np.linalg.pinv(products, hermitian=True), scores)
    return correlations[np.triu_indices(len(products), 1)], distances.sum(), distances @ distances
