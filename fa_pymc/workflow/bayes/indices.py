"""A posterior's indices of fit (Garnier-Villarreal and Jorgensen, 2020), and its χ² check.

A draw's χ² is twice its shortfall in log-likelihood from the saturated model's maximum. With pD
effective parameters and p* in the saturated model, χ² − pD is judged on p* − pD degrees of freedom.
"""

from dataclasses import replace

import numpy as np
import xarray as xr

from fa_pymc import progress
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import summarize_rows
from fa_pymc.data.weights import with_rows
from fa_pymc.families.refusals import Feature
from fa_pymc.inference.covariates import covariate_log_likelihoods
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import ChiSquareTest
from fa_pymc.workflow.bayes.diagnose import dic_terms, quiet_fit
from fa_pymc.workflow.bayes.rows import MatchedRows
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.posterior.layout import draws_group
from fa_pymc.workflow.posterior.reader import Posterior

N_REFERENCE = 50_000  # draws of a replicate's χ², which then add under 0.002 to a p-value's error
# A model without degrees of freedom has indices only if its priors supply this many. The defaults
# supply up to about one.
LEAST_DF_FROM_PRIORS = 2


@progress.shown("Taking the fit indices")
def fit_indices(
    posterior: xr.DataTree, *, replicates: int = 100, random_seed: Seed = 0
) -> xr.Dataset:
    """Draws of the Bayesian RMSEA, CFI and TLI, and the χ² posterior predictive p-value.

    They are blavaan's BRMSEA, BCFI and BTLI with `pD="dic"` and a mean structure. The baseline is
    the independence model at its maximum. A t model is compared with the saturated t model. Ordinal
    items are refused: use `predictive_checks`.

    Parameters
    ----------
    replicates : int
        With missing values or the t family, how many replicates of the data are drawn, and fitted
        by the saturated model, for the p-value. With 0 it is then NaN. Complete normal data need
        none, so a covariance matrix has a p-value too.

    Returns
    -------
    Dataset
        `rmsea`, `cfi` and `tli`, with dims (chain, draw); NaN without degrees of freedom. In
        `attrs`, `p_value` is the chance that a replicate's χ² exceeds the data's, which is near 0.5
        for a true model. `chi_square`, `df` and `effective_parameters` are the mean of χ² − pD,
        p* − pD and pD.
    """
    read, rng = Posterior.read(posterior), as_rng(random_seed)
    family, replicates = read.family, as_integer(replicates, "replicates", 0)
    family.require(Feature.FIT_INDICES)
    if (data := read.data) is None:
        raise ValueError(
            "The fit indices need the data that were sampled, and this posterior does not hold "
            "them all. Sample from the raw data or a covariance matrix, and select no "
            "observations afterward."
        )
    if read.row_offsets is not None:
        raise ValueError(
            "This model's mean differs between observations, so it has no saturated model. Use LOO."
        )
    estimate = quiet_fit(data, read.fitted_model).estimate
    if reason := family.why_unsaturated(estimate):
        raise ValueError(f"There are no fit indices: {reason}.")

    saturated = _saturated_value(read, estimate) - data.log_jacobians.sum()
    of_draws, n_effective = dic_terms(read, data)
    chi_squares = 2 * (saturated - of_draws)
    df = family.count_statistics(estimate) - n_effective

    indices = np.full((read.size, 3), np.nan)
    if df > (0 if family.df(estimate) > 0 else LEAST_DF_FROM_PRIORS):
        independence = 2 * (family.saturated_value(estimate) - family.independence_value(estimate))
        baseline = independence, family.count_pairs(estimate)
        for row, statistic in zip(indices, chi_squares - n_effective):
            test = ChiSquareTest(statistic, df, read.n_obs / len(read.groups))
            row[:] = test.rmsea, test.cfi(*baseline), test.tli(*baseline)

    if family.offers(Feature.SUMMARIES) and data.pooled.standardized.is_complete:
        reference = _exact_chi_squares(data, len(read.covariates), rng)
    else:
        reference = _scaled_chi_squares(read, estimate, replicates, rng)
    p_value = 1 - np.searchsorted(np.sort(reference), chi_squares).mean() / N_REFERENCE
    variables = dict(zip(("rmsea", "cfi", "tli"), map(read.labelled, indices.T)))
    return draws_group(variables).assign_attrs(
        p_value=float(p_value) if len(reference) else np.nan,
        chi_square=float(chi_squares.mean() - n_effective),
        df=df,
        effective_parameters=n_effective,
    )


def _saturated_value(read: Posterior, estimate: Estimate) -> float:
    """The saturated log-likelihood of all the columns, covariates too, in the data's units."""
    given = read.family.saturated_value(estimate) - estimate.covariate_values.sum()
    return float(given + covariate_log_likelihoods(estimate.data, read.covariates).sum())


def _exact_chi_squares(data: GroupedMoments, n_covariates: int, rng: np.random.Generator) -> Array:
    """Draws of the χ² of complete normal data at their true parameters, whatever those are.

    For m variables, whitened, it is tr W − n log|W/n| − nm for the Wishart scatter W about the
    regression on the covariates, plus a χ² for that regression's coefficients. By Bartlett's
    decomposition, W gives one χ² for each variable, and one for all the pairs.
    """
    m, total = len(data.pooled.names) - n_covariates, np.zeros(N_REFERENCE)
    for n in (moments.n_obs for moments in data.groups.values()):
        total += rng.chisquare(m * (m - 1) / 2 + m * (n_covariates + 1), N_REFERENCE)
        for j in range(m):
            ratio = rng.chisquare(n - n_covariates - 1 - j, N_REFERENCE) / n
            total += n * (ratio - 1 - np.log(ratio))
    return total


def _scaled_chi_squares(
    read: Posterior, estimate: Estimate, n_replicates: int, rng: np.random.Generator
) -> Array:
    """Draws of a χ² on p* degrees of freedom, scaled to the replicates' mean (Bartlett's factor).

    A replicate has the data's missing values, and counts only if it has a saturated model too.
    """
    family, found = read.family, []
    groups = list(MatchedRows.of(read, None, "The p-value").by_group())
    with progress.task("Fitting replicates", "replicates", total=n_replicates) as task:
        for i in rng.integers(read.size, size=n_replicates):
            moments, at_draw = {}, 0.0
            for group, _, rows, draws in groups:
                draw = draws.take(slice(i, i + 1))
                new = read.distribution.replicate(rows, draw, rng)[0]
                new[np.isnan(rows)] = np.nan
                at_draw += read.distribution.log_density(new, draw)[0].sum()
                moments[read.groups[group]] = with_rows(summarize_rows(new, read.names), new)
            data = GroupedMoments(moments)
            with progress.silenced():  # the estimate serves only to start the saturated fit
                objective = family.objective(data, estimate.problem.can_rotate)
                problem = replace(estimate.problem, objective=objective)
                other = replace(estimate, data=data, problem=problem, row_sums={})
                if not family.why_unsaturated(other):
                    found.append(2 * (_saturated_value(read, other) - at_draw))
            task.advance()
    if not found:
        return np.empty(0)
    df = family.count_statistics(estimate)
    return np.mean(found) / df * rng.chisquare(df, N_REFERENCE)
