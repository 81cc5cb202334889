"""The terms of each row's density, with its missing cells (NaN) integrated out.

Integrating a cell out of a normal or a Student-t deletes its row and column from Σ.
"""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable, optdb
from pytensor.graph import Apply, Constant, FunctionGraph, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.shape import Shape_i

from fa_pymc.data.blocks import find_patterns
from fa_pymc.graph import mahalanobis

FEW_VARIABLES = 20  # up to here, factorising Σ itself takes less time than avoiding it


class RowTerms(NamedTuple):
    """Over each row's observed cells: rᵀΣ⁻¹r, log|Σ|, and how many they are."""

    distance: Tensor
    log_det: Tensor
    n_observed: Tensor


class IncompleteRows(NamedTuple):
    """The positions (m,) of rows, their patterns of observed cells (g, p), and whose is which."""

    positions: Tensor
    observed: Tensor
    missingness: Tensor | slice


def row_terms(rows: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor) -> RowTerms:
    """The terms for `rows` (..., p). Leading axes of all arguments broadcast.

    Constant rows are searched for NaN now, and any others each time that the graph is run.
    """
    few = has_few_variables(rows, loadings)
    if isinstance(rows, Constant) and not np.isnan(rows.data).any():
        return _complete_terms(rows - mean, loadings, uniquenesses, few)

    is_missing = pt.isnan(rows)
    residuals = pt.switch(is_missing, 0.0, rows) - mean
    is_table = rows.ndim == residuals.ndim == 2 and not rows.type.broadcastable[0]
    if not (is_table and _has_one_covariance(loadings, uniquenesses)):
        observed = 1.0 - is_missing.astype("float64")
        terms = mahalanobis.low_rank(residuals, loadings, uniquenesses, observed)
        return RowTerms(terms.distance, terms.log_det, n_observed=observed.sum(axis=-1))

    # Complete rows share one factorisation. Only the others pay for their own.
    positions, observed, missingness = _incomplete_rows(rows)
    terms = mahalanobis.low_rank(
        residuals[positions], loadings, uniquenesses, observed, missingness
    )
    if_complete = _complete_terms(residuals, loadings, uniquenesses, few)

    def by_row(for_complete: Tensor, for_incomplete: Tensor) -> Tensor:
        return pt.full(rows.shape[:1], for_complete)[positions].set(for_incomplete)

    return RowTerms(
        distance=by_row(if_complete.distance, terms.distance),
        log_det=by_row(if_complete.log_det, terms.log_det[missingness]),
        n_observed=by_row(if_complete.n_observed, observed.sum(axis=-1)[missingness]),
    )


def has_few_variables(rows: Tensor, loadings: Tensor) -> bool:
    """Whether p is known to be small. Only speed depends on the answer."""
    if isinstance(rows, SharedVariable):
        n_variables = rows.get_value(borrow=True).shape[-1]
    else:
        n_variables = rows.type.shape[-1] or loadings.type.shape[-2]
    return n_variables is not None and n_variables <= FEW_VARIABLES


def _has_one_covariance(loadings: Tensor, uniquenesses: Tensor) -> bool:
    return loadings.ndim == 2 and uniquenesses.ndim == 1


def _complete_terms(
    residuals: Tensor, loadings: Tensor, uniquenesses: Tensor, few_variables: bool
) -> RowTerms:
    if few_variables and _has_one_covariance(loadings, uniquenesses):
        terms = mahalanobis.dense(residuals, loadings, uniquenesses)
    else:
        terms = mahalanobis.low_rank(residuals, loadings, uniquenesses)
    return RowTerms(terms.distance, terms.log_det, residuals.shape[-1].astype("float64"))


def _incomplete_rows(rows: Tensor) -> IncompleteRows:
    if isinstance(rows, Constant):
        is_observed = ~np.isnan(rows.data)
        positions = np.flatnonzero(~is_observed.all(axis=1))
        patterns, missingness, _ = find_patterns(is_observed[positions])
        return IncompleteRows(
            pt.constant(positions), pt.constant(patterns.astype(float)), pt.constant(missingness)
        )
    # The first row is always taken: PyTensor cannot factorise an empty batch of matrices.
    positions = _AtLeastTheseRows()(pt.isnan(rows).any(axis=1)[:1].set(np.True_))
    observed = 1.0 - pt.isnan(rows[positions]).astype("float64")
    return IncompleteRows(positions, observed, missingness=slice(None))  # each has its own


class _AtLeastTheseRows(Nonzero):
    """The positions at which a vector is true, for a use in which more would only cost time."""


@node_rewriter([_AtLeastTheseRows])
def _take_every_row(fgraph: FunctionGraph, node: Apply) -> list[Tensor]:
    """JAX cannot compile an array whose length depends on the values of the data."""
    return [pt.arange(Shape_i(0)(node.inputs[0]), dtype="int64")]


# This comes after constant folding, which spares the complete rows of data that are frozen.
optdb.register("take_every_row", in2out(_take_every_row), "jax", position=100)
