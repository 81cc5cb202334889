"""Draws of the rows' factors."""

from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.core.gaussian.rows import row_terms
from fa_pymc.core.student.tails import Distances
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.workflow.bayes.layout import row_labels
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.inputs import Seed, as_rng, rows_for
from fa_pymc.workflow.observations import group_numbers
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
    values, labels, membership = _rows_to_score(read, rows)
    shape = read.size, len(values), read.model.n_factors
    limits.check_draws(float(np.prod(shape)), "Score fewer rows, or select fewer draws.")
    scores = np.full(shape, np.nan)
    offsets = read.offsets_for(values * read.scale + read.center, labels)
    for group in np.intersect1d(membership, range(len(read.groups))):
        scores[:, membership == group] = _draw_factors(
            read, group, values[membership == group], offsets, rng
        )
    return read.labelled(scores, "row", "factor", row=labels).rename("scores")


def _rows_to_score(read: Posterior, rows: Any) -> tuple[Array, Array, Array]:
    """The standardised rows, their labels and the numbers of their groups."""
    if rows is None:
        values = read.require_rows("Scoring")
        return values, read.tree.observed_data["row"].to_numpy(), read.row_groups
    if not read.tree.posterior.attrs["has_mean"]:
        raise ValueError("Factor scores need the means: pass mean= to Moments.from_covariance.")
    # Rows without names are in the order of the data, which sorting a tree does not change.
    values, index = rows_for(rows, read.data_names)
    values = values[:, [read.data_names.index(name) for name in read.names]]
    membership = np.zeros(len(values), dtype=int)
    if read.group_dims:
        membership = group_numbers(rows, read.model, read.groups)
    return (values - read.center) / read.scale, row_labels(index), membership


def _draw_factors(
    read: Posterior, group: int, rows: Array, offsets: Array | None, rng: np.random.Generator
) -> Array:
    """With Φ = CCᵀ, the reduced point's first k factors are uncorrelated, and C takes them back."""
    reduction, k = read.reduction(group), read.model.n_factors
    factors = np.empty((read.size, len(rows), k))
    for terms in row_terms(rows, reduction.point, offsets):
        noise = rng.standard_normal(terms.location.shape)
        if read.nu is not None:
            nu = read.nu[terms.positions, None]
            noise *= Distances.of(terms.distance, rows).draw_spreads(nu, rng)[..., None]
        white = terms.location + noise
        uncorrelated = np.matvec(terms.root, white)[..., :k]
        factors[terms.positions] = uncorrelated @ reduction.disturbance_root[terms.positions].mT
    if "factor_mean" in read.tree.posterior:
        factors *= read.by_group("factor_sd", "factor")[:, group, None]
        factors += read.by_group("factor_mean", "factor")[:, group, None]
    return factors
