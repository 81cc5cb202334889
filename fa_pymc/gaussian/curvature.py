"""The information matrix: minus the second derivatives of the log-likelihood.

Take the n rows that share a pattern of missing cells. Let K = Σ⁻¹ on their observed variables and
zero elsewhere, and u = K(x − μ) for each row. Between two changes of the parameters, 1 and 2,

    Σ with Σ:   ½ tr(K dΣ₁ V dΣ₂) − ½ n tr(B d²Σ)      V = 2 ∑uuᵀ − nK,  nB = ∑uuᵀ − nK
    Σ with μ:   (∑u)ᵀ dΣ₁ K dμ₂
    μ with μ:   n dμ₁ᵀ K dμ₂

where dΣ = dΛ Λᵀ + Λ dΛᵀ + dΨ. In expectation V = nK, and B and ∑u vanish.
"""

from typing import NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Stack
from fa_pymc.gaussian.likelihood import condition, score_matrix, split_rows
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.point import Point


class _Blocks(NamedTuple):
    """The information's blocks on and above its diagonal."""

    loadings_loadings: Array  # (p, k, p, k)
    loadings_uniquenesses: Array  # (p, k, p)
    loadings_mean: Array  # (p, k, p)
    uniquenesses_uniquenesses: Array  # (p, p)
    uniquenesses_mean: Array  # (p, p)
    mean_mean: Array  # (p, p)

    @classmethod
    def zeros(cls, p: int, k: int) -> "_Blocks":
        return cls(
            loadings_loadings=np.zeros((p, k, p, k)),
            loadings_uniquenesses=np.zeros((p, k, p)),
            loadings_mean=np.zeros((p, k, p)),
            uniquenesses_uniquenesses=np.zeros((p, p)),
            uniquenesses_mean=np.zeros((p, p)),
            mean_mean=np.zeros((p, p)),
        )

    def assemble(self) -> Array:
        p, k, _ = self.loadings_mean.shape
        with_uniquenesses = self.loadings_uniquenesses.reshape(p * k, p)
        with_mean = self.loadings_mean.reshape(p * k, p)
        return np.block(
            [
                [self.loadings_loadings.reshape(p * k, p * k), with_uniquenesses, with_mean],
                [with_uniquenesses.T, self.uniquenesses_uniquenesses, self.uniquenesses_mean],
                [with_mean.T, self.uniquenesses_mean.T, self.mean_mean],
            ]
        )


def information(stack: Stack, point: Point, expected: bool = False) -> Array:
    """Minus the Hessian of ℓ, or its expectation, over `point.ravel()`."""
    loadings = point.loadings
    p, k = loadings.shape
    parts = condition(loadings, point.uniquenesses, stack.observed)
    _, solved, _ = split_rows(stack.residuals(point.mean), loadings, parts, stack.missingness)
    rows_of = stack.rows_by_pattern()

    blocks = _Blocks.zeros(p, k)
    for patterns in batches(len(stack.counts), p * p):
        basis = parts.basis[patterns]
        precision = parts.weights[patterns, :, None] * np.eye(p) - basis @ basis.mT  # K
        total_precision = stack.counts[patterns, None, None] * precision  # nK
        blocks.mean_mean[:] += total_precision.sum(axis=0)
        if expected:
            _add_covariance_terms(blocks, loadings, precision, total_precision)
        else:
            members = [rows_of[pattern] for pattern in patterns]
            scatter = np.array([solved[rows].T @ solved[rows] for rows in members])  # ∑uuᵀ
            totals = np.array([stack.mean_weights[rows] @ solved[rows] for rows in members])  # ∑u
            _add_covariance_terms(blocks, loadings, precision, 2 * scatter - total_precision)
            _add_mixed_terms(blocks, loadings, precision, totals)
        progress.tick()

    if not expected:  # only the loadings have a d²Σ
        total_score = stack.counts.sum() * score_matrix(stack, point)  # nB
        for factor in range(k):
            blocks.loadings_loadings[:, factor, :, factor] -= total_score
    return blocks.assemble()


def _add_covariance_terms(blocks: _Blocks, loadings: Array, precision: Array, data: Array) -> None:
    """½ tr(K dΣ₁ V dΣ₂), for K = `precision` and V = `data`, both (g, p, p).

    The subscripts are g for patterns, i and j for variables, and a and b for factors.
    """
    precision_loadings, data_loadings = precision @ loadings, data @ loadings
    # dΣ = dΛ Λᵀ + Λ dΛᵀ has two terms, which exchange the roles of K and V.
    for one, one_loadings, other_loadings in [
        (precision, precision_loadings, data_loadings),
        (data, data_loadings, precision_loadings),
    ]:
        straight = _sum_over_patterns("gij,gab->iajb", one, loadings.T @ other_loadings)
        crossed = _sum_over_patterns("gib,gja->iajb", one_loadings, other_loadings)
        blocks.loadings_loadings[:] += (straight + crossed) / 2
        blocks.loadings_uniquenesses[:] += (
            _sum_over_patterns("gij,gja->iaj", one, other_loadings) / 2
        )
    blocks.uniquenesses_uniquenesses[:] += np.sum(precision * data, axis=0) / 2


def _add_mixed_terms(blocks: _Blocks, loadings: Array, precision: Array, totals: Array) -> None:
    """(∑u)ᵀ dΣ₁ K dμ₂, for K = `precision` (g, p, p) and ∑u = `totals` (g, p)."""
    blocks.loadings_mean[:] += _sum_over_patterns("gij,ga->iaj", precision, totals @ loadings)
    blocks.loadings_mean[:] += _sum_over_patterns("gja,gi->iaj", precision @ loadings, totals)
    blocks.uniquenesses_mean[:] += _sum_over_patterns("gij,gi->ij", precision, totals)


def _sum_over_patterns(subscripts: str, first: Array, second: Array) -> Array:
    return np.einsum(subscripts, first, second, optimize=True)


def curvature(problem: Problem, point: Point) -> Array:
    """Minus the Hessian of `log_density`: the observed information, plus that of the priors."""
    matrix = information(problem.data.stack, point)
    if (priors := problem.priors) is None:
        return matrix
    p, k = point.loadings.shape
    blocks = [
        (priors.of_loadings, np.arange(p * k)),
        (priors.of_uniquenesses, p * k + np.arange(p)),
        (priors.of_means, p * k + p + np.arange(p)),
    ]
    for prior, positions in blocks:
        matrix[np.ix_(positions, positions)] += prior.curvature(point.ravel()[positions])
    return matrix


def natural_units(point: Point) -> Array:
    """Steps (pk + 2p,) over which one row's log-likelihood bends by about 1.

    With s each variable's standard deviation given the others: s for Λ and μ, and √2 s² for ψ.
    """
    spread = point.precisions() ** -0.5
    return Point(
        loadings=np.repeat(spread, point.loadings.shape[1]),
        uniquenesses=np.sqrt(2) * spread**2,
        mean=spread,
    ).ravel()
