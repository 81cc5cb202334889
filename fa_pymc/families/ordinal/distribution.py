"""Single observations with ordinal items, whose own variable is `thresholds`.

On the standardised scale an answer is its category's number, and in the data's units its score.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline
from scipy.special import gammaln, logsumexp

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.items import Coding, Items, threshold_names
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.families.choose import choose_family
from fa_pymc.families.distribution import (
    CHECK_LEVEL,
    DATA,
    REPLICATE,
    Discrepancies,
    Distribution,
    DrawTheta,
    Kurtosis,
    Measurement,
    ParameterDraws,
)
from fa_pymc.families.normal.distribution import NormalDistribution
from fa_pymc.families.ordinal.answer_covariances import AnswerScores
from fa_pymc.families.ordinal.gibbs.model import Responses, shifted_cuts
from fa_pymc.families.ordinal.normal_integrals import FAR
from fa_pymc.families.ordinal.quadrature import draw_row_factors, row_log_likelihoods
from fa_pymc.families.ordinal.rows import CUT_SCALE, Rows
from fa_pymc.families.ordinal.scores import answers_to
from fa_pymc.inference.estimate import Estimate
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Gamma, Normal
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import THRESHOLD, describe
from fa_pymc.spec.tabulated import Tabulated, bounded, log_jacobian

LEAST_SPREAD = 1e-9  # of a pair's correlation over the replicates; it is 0 if never observed
SHRINKAGE = 10  # a direction that the data alone determine keeps an eleventh of its residual
RESPONSES = NormalDistribution()  # of the latent responses
LOG_SQUARES = np.arange(-25, 20, 0.1)  # the knots in log q; the spline's error is about 1e-7
LOG_UNIQUENESSES = np.arange(-35, 35, 0.005)  # fine enough for a prior that holds ψ to 1%
WIDEST_STEP = 0.15  # in log ψ, which is enough unless the prior is narrower than twice this
LOG_PRECISIONS = (-12, 7)  # the range of the shared 1/s², relative to its prior mean
UNDERFLOW = 700  # a fall in log density beyond which a node adds nothing


@dataclass(frozen=True)
class OrdinalDistribution(Distribution):
    """Normal responses, of which the ordinal ones are seen only as cut at their thresholds."""

    coding: Coding

    @property
    def own_dims(self) -> dict[str, dict[str, list[Any]]]:
        names = threshold_names(self.coding.n_categories.max() - 1)
        return {"thresholds": {"ordinal": self.coding.ordinal, "threshold": names}}

    def own_dims_in(self, groups: list[Any]) -> dict[str, dict[str, list[Any]]]:
        return {"thresholds": ({"group": groups} if groups else {}) | self.own_dims["thresholds"]}

    def own_in_group(self, own: dict[str, Array], group: int) -> dict[str, Array]:
        thresholds = own["thresholds"]
        return {"thresholds": thresholds[:, group] if thresholds.ndim == 4 else thresholds}

    def own_terms(self, own: dict[str, Array], spreads: Array, groups: Names) -> dict[str, Array]:
        (items, names), terms = self.own_dims["thresholds"].values(), {}
        for g, group in enumerate(groups):
            unit = (
                self.own_in_group(own, g)["thresholds"]
                / spreads[:, g, self.coding.is_ordinal, None]
            )
            place = f" in {group}" if len(groups) > 1 else ""
            for i, j in np.argwhere(~np.isnan(unit[0])):
                terms[describe(items[i], THRESHOLD, names[j]) + place] = unit[:, i, j]
        return terms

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
        cuts = choose_family(estimate.model, self.coding).cuts(estimate)
        assert cuts is not None
        # An answer that a group never gave has no room, so a threshold may be at either far end.
        is_threshold = np.arange(1, cuts.shape[-1] - 1) < self.coding.n_categories[:, None]
        inner = np.where(is_threshold, cuts[None, ..., 1:-1], np.nan)
        return {"thresholds": inner[:, :, self.coding.is_ordinal]}

    def draw_own_prior(self, uniquenesses: Array, rng: np.random.Generator) -> dict[str, Array]:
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
        """In the hidden units of `Responses`, which are then divided out."""
        responses = Responses.of(scaling.working, model, self.coding)
        theta, shares = draw(responses.table), responses.threshold_shares
        matrices = responses.table.matrices(theta)
        means, tau = matrices.mean(), rng.normal(0, CUT_SCALE, (len(theta), len(shares)))
        for where in responses.sorted_thresholds:
            tau[:, where] = np.sort(tau[:, where])
        variances = responses.table.values(theta)[:, responses.variance_cells]
        tau *= np.exp(np.log(variances.clip(LEAST_VARIANCE)) @ shares.T / 2)
        tau += means.reshape(len(theta), -1) @ shares.T
        theta, cuts = responses.as_stated(theta, shifted_cuts(responses.cuts(tau), -means))
        theta, cuts = responses.from_zero_covariates(scaling, theta, cuts)
        thresholds = self.thresholds(cuts)
        return theta, {"thresholds": thresholds if model.group is not None else thresholds[:, 0]}

    def lacking_groups(self, scaling: Scaling, model: FactorModel) -> tuple[str, ...]:
        """A posterior keeps no hidden units, and they integrate out only if each has one item.

        Direct draws need a prior that is not conditioned on scale factors or on an order.
        """
        table, responses = scaling.working, Responses.of(scaling.working, model, self.coding)
        n_sorted = sum(where.size for where in responses.sorted_thresholds)
        if len(responses.derived.positions) or n_sorted < responses.thresholds.n_parameters:
            return "log_prior", "prior_predictive"
        is_plain = len(responses.units) == len(self.coding.ordinal) and len(table.groups) == 1
        is_plain &= not (table.restricts_means or table.structural_columns)
        return () if is_plain else ("log_prior",)

    def log_prior(
        self, terms: dict[str, Array], own: dict[str, Array], measurement: Measurement
    ) -> dict[str, Array]:
        """An item has no ψ or μ of its own: its loadings and thresholds are in units of √ψ."""
        (_, uniquenesses, mean), priors = measurement.points, measurement.priors
        is_ordinal, continuous = self.coding.is_ordinal, np.flatnonzero(~self.coding.is_ordinal)
        replaced = ("loadings", "cross_loadings", "uniquenesses", "mean")
        terms = {name: term for name, term in terms.items() if name not in replaced}
        terms["loadings"] = _log_prior_of_loadings(measurement, is_ordinal)
        terms["thresholds"] = _log_prior_of_thresholds(
            own["thresholds"], uniquenesses[:, is_ordinal]
        )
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
        to the data has. Those would drown any misfit, so the z-scores all but leave them out.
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
        """(s, pairs), of the scored answers."""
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
            f"The answers' multivariate kurtosis is {ratio:.2f} times the expected "
            f"(p < {CHECK_LEVEL}), so the latent responses are not Gaussian. Look for careless or "
            "extreme responders, or a mixture of populations."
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


def _log_prior_of_thresholds(thresholds: Array, uniquenesses: Array) -> Array:
    """The log density (s,) of `thresholds` (s, items, C − 1) over √ψ, with NaN for none.

    They are sorted draws from Normal(0, CUT_SCALE), and sorting m values multiplies it by m!.
    """
    is_used = ~np.isnan(thresholds[0])
    values = (thresholds / np.sqrt(uniquenesses)[..., None])[:, is_used]
    return Normal(CUT_SCALE).log_density(values) + gammaln(is_used.sum(axis=1) + 1).sum()


def _log_prior_of_loadings(measurement: Measurement, is_ordinal: Array) -> Array:
    """The joint log density (s,) of the items' λ/√ψ and the continuous variables' λ.

    The priors are stated for an item's λ and ψ, but its answers depend on a = λ/√ψ alone, and a
    posterior keeps no more. So ψ is integrated out. For m loadings with prior variances v,

        p(a) = Π (2πv)^(−1/2) · E[ψ^(m/2) exp(−ψq/2)],  where q = Σ a²/v.

    If the loadings share a learned scale, that is integrated out as well. Both integrands are
    smooth and fall quickly on a log scale, where the trapezoid rule converges geometrically.
    """
    (loadings, uniquenesses, _), is_free, is_cross, priors = measurement
    is_listed = is_free & ~is_cross
    variances = np.where(is_cross, priors.of_cross_loadings.scale, priors.of_loadings.scale) ** 2
    squares = loadings**2 / variances / np.where(is_ordinal, uniquenesses, 1)[..., None]
    listed, cross = np.sum(squares * is_listed, axis=-1), np.sum(squares * is_cross, axis=-1)

    n_listed = int(is_listed.sum())
    precisions, log_weights = _shared_precisions(priors.of_loadings.degrees_of_freedom, n_listed)
    total = np.tile(log_weights + n_listed / 2 * np.log(precisions), (len(loadings), 1))
    for j in np.flatnonzero(is_free.any(axis=1)):
        q = np.outer(listed[:, j], precisions) + cross[:, j, None]
        if is_ordinal[j]:
            expectation = _log_expectation(priors.of_uniquenesses.take(j[None]), is_free[j].sum())
            total += expectation(np.log(q.clip(*np.exp(LOG_SQUARES[[0, -1]]))))
        else:
            total -= q / 2
    return logsumexp(total, axis=1) - np.log(2 * np.pi * variances[is_free]).sum() / 2


def _shared_precisions(degrees_of_freedom: float, n_loadings: int) -> tuple[Array, Array]:
    """Nodes and log weights for the Gamma factor by which a multivariate t scales its precision."""
    if np.isinf(degrees_of_freedom):
        return np.ones(1), np.zeros(1)
    # This is under the standard deviation of its log, given the loadings.
    step = (degrees_of_freedom + n_loadings) ** -0.5
    nodes, half = np.exp(np.arange(*LOG_PRECISIONS, step)), degrees_of_freedom / 2
    return nodes, Gamma(half, half).log_densities(nodes) + np.log(step * nodes)


def _log_expectation(prior: Gamma | Tabulated, n_loadings: int) -> CubicSpline:
    """log E[ψ^(m/2) exp(−ψq/2)] under one item's `prior`, as a function of log q."""
    t, (lower, upper) = LOG_UNIQUENESSES, map(np.asarray, prior.support)
    values = bounded(t, lower, upper)
    log_densities = prior.log_densities(values[:, None])[:, 0] + log_jacobian(t, lower, upper)
    spread = np.sqrt(np.cov(t, aweights=np.exp(log_densities), ddof=0))
    stride = max(int(min(WIDEST_STEP, spread / 2) / (t[1] - t[0])), 1)
    nodes = np.flatnonzero(log_densities > log_densities.max() - UNDERFLOW)[::stride]
    log_weights = log_densities[nodes] + np.log(stride * (t[1] - t[0]))
    log_weights += n_loadings / 2 * np.log(values[nodes])
    exponents = log_weights - np.outer(np.exp(LOG_SQUARES), values[nodes]) / 2
    return CubicSpline(LOG_SQUARES, logsumexp(exponents, axis=1))
