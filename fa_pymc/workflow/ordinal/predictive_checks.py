"""Posterior predictive checks of ordinal items, on the answers as they are scored."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.predictive_checks import LEVEL, N_PAIRS, PredictiveChecks
from fa_pymc.workflow.ordinal.posterior import OrdinalPosterior

LEAST_SPREAD = 1e-9  # of a pair's correlation over the replicates; it is 0 if never observed


@dataclass(frozen=True, eq=False, repr=False)
class OrdinalChecks(PredictiveChecks):
    """A residual is the answers' correlation less the replicates' mean. Kurtosis is theirs too."""

    @property
    def explanation(self) -> list[str]:
        residuals, kurtosis = super().explanation
        if not self.kurtosis_ok:
            kurtosis = (
                f"The answers' multivariate kurtosis is {self.kurtosis_ratio:.2f} times the "
                f"expected (p < {LEVEL}), so the latent responses are not Gaussian. Look for "
                "careless or extreme responders, or a mixture of populations."
            )
        return [residuals, kurtosis]


def check_ordinal_posterior(read: Posterior, most: int, rng: np.random.Generator) -> OrdinalChecks:
    posterior = OrdinalPosterior(read)
    is_missing, measures = np.isnan(posterior.rows.values), []
    for draw in np.arange(read.size)[read.spacing(most)]:
        replicate = posterior.simulate(read.draws.take(draw), posterior.cuts[draw], rng)
        measures.append(_measure(np.where(is_missing, np.nan, replicate)))
    correlations, kurtoses = map(np.array, zip(*measures))
    assert read.rows is not None
    observed, kurtosis = _measure(read.rows)

    expected, spread = correlations.mean(axis=0), np.maximum(correlations.std(axis=0), LEAST_SPREAD)
    z = (observed - expected) / spread
    largest = np.abs((correlations - expected) / spread).max(axis=1, initial=0)
    worst, (first, second) = np.argsort(-np.abs(z))[:N_PAIRS], np.triu_indices(len(read.names), 1)
    heavier = np.mean(kurtoses >= kurtosis)
    return OrdinalChecks(
        residual_p_value=float(np.mean(largest >= np.abs(z).max(initial=0))),
        worst_pairs=pd.DataFrame(
            {
                "first": [read.names[j] for j in first[worst]],
                "second": [read.names[j] for j in second[worst]],
                "residual": (observed - expected)[worst],
                "z": z[worst],
            }
        ),
        kurtosis_p_value=float(2 * min(heavier, 1 - heavier)),
        kurtosis_ratio=float(kurtosis / kurtoses.mean()),
        model=read.model,
    )


def _measure(rows: Array) -> tuple[Array, float]:
    """Each pair's correlation, and Mardia's kurtosis with missing cells at their columns' means."""
    observed, spread = 1.0 * ~np.isnan(rows), np.nanstd(rows, axis=0)
    scores = np.nan_to_num(rows - np.nanmean(rows, axis=0)) / np.where(spread > 0, spread, 1)
    products = scores.T @ scores
    correlations = products / np.maximum(observed.T @ observed, 1)
    distances = np.vecdot(scores @ np.linalg.pinv(products, hermitian=True), scores)
    kurtosis = np.mean(distances**2) / np.mean(distances) ** 2
    return correlations[np.triu_indices(len(products), 1)], float(kurtosis)
