"""Draws of the rows' factors."""

from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.rows import GroupRows, MatchedRows
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.ordinal.posterior import OrdinalPosterior


def factor_scores(
    posterior: xr.DataTree, rows: Any = None, *, random_seed: Seed = 0
) -> xr.DataArray:
    """One draw of each row's factors for each posterior draw, in the aligned orientation.

    `rows` defaults to the rows that were sampled. New ones are matched by column name and may
    have missing cells; for a model in groups, they need its group column. The factors have
    variance 1 in the first group. The result has dims (chain, draw, row, factor).
    """
    read, rng = Posterior.read(posterior), as_rng(random_seed)
    if read.coding is not None:
        return OrdinalPosterior(read).factor_scores(rows, rng)
    matched = MatchedRows.of(read, rows, "Scoring")
    shape = read.size, len(matched.labels), read.model.n_factors
    limits.check_draws(float(np.prod(shape)), "Score fewer rows, or select fewer draws.")
    scores = np.full(shape, np.nan)
    for own in matched.by_group():
        scores[:, own.positions] = _draw_factors(read, own, rng)
    return read.labelled(scores, "row", "factor", row=matched.labels).rename("scores")


def _draw_factors(read: Posterior, rows: GroupRows, rng: np.random.Generator) -> Array:
    """With Φ = CCᵀ, the reduced point's first k factors are uncorrelated, and C takes them back."""
    reduction, k = read.reduction(rows.group), read.model.n_factors
    factors = np.empty((read.size, len(rows.values), k))
    for terms in rows.terms(reduction.point):
        uncorrelated = rows.draw_factors(terms, rng)[0][..., :k]
        factors[terms.positions] = uncorrelated @ reduction.disturbance_root[terms.positions].mT
    if "factor_mean" in read.tree.posterior:
        factors *= read.by_group("factor_sd", "factor")[:, rows.group, None]
        factors += read.by_group("factor_mean", "factor")[:, rows.group, None]
    return factors
