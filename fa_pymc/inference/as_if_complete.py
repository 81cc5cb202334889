"""The misfit that complete data would have shown (Zhang and Savalei, 2023; FIML-C, version 3).

Missing values hide misfit. So the robust indices take the complete-data discrepancy between the
saturated estimates and the model's, less its expectation under a true model. A row with the
saturated score s moves the former by u = A⁻¹s, and the latter by ΔE⁻¹a, where a = Δᵀs and E = ΔᵀAΔ.
With C the information of complete data, and b = ΔᵀCu, the expectation is the sum over the rows of

    uᵀCu − 2 bᵀE⁻¹a + aᵀE⁻¹(ΔᵀCΔ)E⁻¹a.

All is in the natural parameters of `missing_information`, packed as they are there.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.clusters import ClusterSums
from fa_pymc.data.moments import Moments
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.saturated import Saturated
from fa_pymc.data.standardized import Standardized
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import normal_discrepancy
from fa_pymc.inference.missing_information import SaturatedInformation, positions
from fa_pymc.inference.row_scores import BATCH_VALUES, added, sum_over_rows
from fa_pymc.inference.score_sums import ScoreSums, covariance_of, total_trace
from fa_pymc.optimize.blocks import Matrix, rescaled, sum_of_blocks
from fa_pymc.optimize.derivatives import CellDerivatives, derivatives_by_group


class GroupTerms(NamedTuple):
    """One group's part. The last five are over its cells, and the last three are sums of rows."""

    saturated_trace: float
    baseline: float  # the independence model's statistic
    baseline_expected: float
    statistic: float
    own: float  # Σ uᵀCu
    observed: Array  # E
    complete: Array  # ΔᵀCΔ
    of_a: ScoreSums
    of_sum: ScoreSums  # of a + b
    of_difference: ScoreSums  # of a − b. Only the difference of these two is used.


def misfit_as_if_complete(estimate: Estimate) -> tuple[float, Array]:
    """The saturated trace; and each statistic beside its expectation, the baseline's second."""
    problem = estimate.problem
    by_group, jacobians = zip(*derivatives_by_group(problem.table, estimate.theta))
    terms = []
    for moments, moves in zip(estimate.data.groups.values(), by_group):
        if (own := _group_terms(moments, moves, problem.data, problem.table.covariates)) is None:
            return np.nan, np.full((2, 2), np.nan)
        terms.append(own)
    columns = list(zip(*terms))
    trace, baseline, baseline_expected, statistic, expected = np.sum(columns[:5], axis=1)
    observed, complete = (sum_of_blocks(blocks, jacobians) for blocks in columns[5:7])
    of_a, of_sum, of_difference = (covariance_of(zip(sums, jacobians)) for sums in columns[7:])
    inverse = estimate.inverse(observed, is_expected=True)
    root = rescaled(inverse.directions, np.sqrt(inverse.variances))
    expected += _fitted_part(root, complete, of_a, (of_sum - of_difference) / 4)
    return trace, np.array([[statistic, expected], [baseline, baseline_expected]])


def _fitted_part(root: Matrix, complete: Matrix, of_a: Matrix, crossed: Matrix) -> float:
    """The last two terms of the expectation, where E⁻¹ is `root`ᵀ `root`."""
    squares = (root @ complete @ root.T) * (root @ of_a @ root.T)
    return float(squares.sum() - 2 * ((root @ crossed) * root).sum())


def _group_terms(
    moments: Moments, moves: CellDerivatives, shared: Standardized, covariates: tuple[int, ...]
) -> GroupTerms | None:
    """None if the saturated model's information is singular."""
    from scipy.sparse import csr_array

    data, saturated, n = moments.standardized, moments.saturated, moments.n_obs
    assert isinstance(saturated, Saturated)
    if (information := SaturatedInformation.of(data, saturated)) is None:
        return None
    p, units, dtype = data.n_variables, shared.scale / data.scale, information.root.dtype
    precision, lower = information.precision, np.linalg.cholesky(saturated.covariance).astype(dtype)

    # The baseline's cells, a mean and a variance for each modelled variable, follow the model's.
    modelled, size = np.delete(np.eye(p), covariates, axis=1), len(moves.a)
    basis, is_mean = moves.basis * units[:, None], np.repeat([1.0, 0.0], modelled.shape[1])
    first, second = (np.hstack([basis[:, at], modelled, modelled]) for at in (moves.a, moves.b))
    w, m = np.append(moves.w, (1 - is_mean) / 2), np.append(moves.m, is_mean)
    of_moments = csr_array(_packed_moves(first, second, w, m, dtype).T)  # a loading moves one row
    natural = _packed_moves(precision @ first, precision @ second, w, m, dtype)
    natural[positions(p).diagonal()] /= 2
    observed, complete = information.between(natural), n * (of_moments @ natural).astype(float)

    def solved(scores: Array) -> tuple[float, float, Array, Array]:
        whitened = information.whitened(scores)
        changes = information.solved(whitened)
        a, b = (scores @ natural).astype(float), n * (of_moments @ changes.T).T.astype(float)
        return np.sum(whitened**2, dtype=float), n * _variances(changes, lower), a, b

    def summed(scores: Array) -> list[Any]:
        """Σ sᵀA⁻¹s and Σ uᵀCu; and then Σ aaᵀ and Σ abᵀ, for the model and for the baseline."""
        trace, own, a, b = solved(scores)
        pairs = (a[:, :size], b[:, :size]), (a[:, size:], b[:, size:])
        return [trace, own, *(one.T @ other for one, b in pairs for other in (one, b))]

    def share(chunk: Chunk) -> Any:
        if chunk.clusters is not None:
            return information.score_sums(chunk)
        return reduce(added, map(summed, information.score_roots(chunk)), [0.0] * 6)

    (found,) = sum_over_rows(moments, [share])
    sums: list[ScoreSums]
    if isinstance(found, ClusterSums):
        trace, own, a, b = solved(found.values.astype(dtype))
        sums = [ClusterSums(one[:, :size]) for one in (a, a + b, a - b)]
        widening = total_trace(found) / np.sum(found.values**2)
        trace, own = widening * trace, widening * own
        of_a, crossed = (widening * a[:, size:].T @ one[:, size:] for one in (a, b))
    else:
        trace, own, aa, ab, of_a, crossed = found
        sums = [aa, ab + ab.T, -ab - ab.T]  # without Σ aaᵀ + bbᵀ, which the difference cancels
    root = np.linalg.inv(np.linalg.cholesky(observed[size:, size:]))

    is_given = ~modelled.any(axis=1)
    independent = np.where(np.outer(is_given, is_given), saturated.covariance, np.eye(p))
    mean = (moves.mean * shared.scale + shared.center - data.center) / data.scale
    fitted = moves.covariance * np.outer(units, units)
    return GroupTerms(
        trace,
        n * normal_discrepancy(saturated.covariance, independent, saturated.mean),
        own + _fitted_part(root, complete[size:, size:], of_a, crossed),
        n * normal_discrepancy(saturated.covariance, fitted, saturated.mean - mean),
        own,
        observed[:size, :size],
        complete[:size, :size],
        *sums,
    )


def _packed_moves(a: Array, b: Array, w: Array, m: Array, dtype: Any) -> Array:
    """The moves (entries, cells) of Σ by w (abᵀ + baᵀ), and of μ by m a."""
    p = len(a)
    found = np.zeros(((p + 1) * (p + 2) // 2, len(w)), dtype)
    for i, start in enumerate(positions(p)[:, 0]):
        found[start : start + i + 1] = w * a[i] * b[: i + 1] + w * b[i] * a[: i + 1]
    found[-p - 1 : -1] = m * a
    return found


def _variances(changes: Array, lower: Array) -> float:
    """Σ Var(uᵀT) over the `changes` u (m, entries), where Σ has this Cholesky factor."""
    p, total = len(lower), 0.0
    position, doubled = positions(p), (1 + np.eye(p)).astype(lower.dtype)
    for some in batches(len(changes), p * p, 4 * BATCH_VALUES):
        own = np.ascontiguousarray(changes[some])
        whitened = lower.T @ (own.take(position, axis=1) * doubled) @ lower
        of_means = own[:, -p - 1 : -1] @ lower
        total += np.sum(whitened**2, dtype=float) / 2 + np.sum(of_means**2, dtype=float)
    return float(total)
