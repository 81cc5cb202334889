"""Maximum likelihood for large complete data: one product with R per iteration.

The leading eigenvectors of A = Ψ^(-1/2) R Ψ^(-1/2) barely move when ψ does, so each step of
subspace iteration is followed by a step in ψ. With approximate eigenpairs (θ, u), the loadings are
Ψ^(1/2) u √(θ − 1), and Ψ^(-1/2) Σ Ψ^(-1/2) has the "fitted" eigenvalues max(θ, 1).
"""

from typing import NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Standardized
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.spec.point import Point

TARGET_SCORE = 1e-7
FULL_EIGENPROBLEM = 150  # variables up to which a full eigendecomposition is affordable
SPARE_VECTORS = 10  # beyond those wanted: they speed convergence where eigenvalues lie close
POWER_STEPS = 8  # enough for eigenvectors that only start a solver or judge a gap
BLAS_WIDTH = 4  # its kernels take this many vectors at once, so rounding a block up is free
LEAST_SHIFT = 0.1  # keeps a block's rank when R has less
WELL_SEPARATED = 0.01  # the least eigenvalue of cosines at which Cholesky loses only two digits
LEAST_RATIO = 0.01  # no ψ falls by more than this factor in one step
LEAST_UNEXPLAINED = 1e-8  # keeps the step finite for a variable that is itself a factor


class _Ritz(NamedTuple):
    """The best eigenpairs of A within the span of b vectors, largest first."""

    values: Array  # θ (b,)
    vectors: Array  # u (p, b)
    images: Array  # Au (p, b)

    def first(self, number: int) -> "_Ritz":
        return _Ritz(self.values[:number], self.vectors[:, :number], self.images[:, :number])


def leading(data: Standardized, uniquenesses: Array, number: int) -> tuple[Array, Array]:
    """The largest eigenvalues of A and their vectors (p, number); approximate if p is large."""
    if data.n_variables <= FULL_EIGENPROBLEM:
        whiten = uniquenesses[:, None] ** -0.5
        values, vectors = np.linalg.eigh(data.dense() * whiten * whiten.T)
        return values[::-1][:number], vectors[:, ::-1][:, :number]
    block = _random_block(data, number + SPARE_VECTORS)
    for _ in range(POWER_STEPS):
        pairs = _ritz(data, uniquenesses, block)
        block = _power_step(pairs)
    return pairs.values[:number], pairs.vectors[:, :number]


def iterate(
    problem: Problem, start: Array, spare: int, max_iterations: int
) -> tuple[Solution, Array]:
    """Iterate from ψ = `start` with `spare` extra vectors. Also returns the eigenvalues."""
    k = problem.n_factors
    width = BLAS_WIDTH * int(np.ceil((k + spare) / BLAS_WIDTH))
    proposal, block = start, _random_block(problem.data, width)
    with progress.task("Fitting", "iterations") as task:
        for _ in range(max_iterations):
            uniquenesses = proposal
            pairs = _ritz(problem.data, uniquenesses, block)
            stationarity = _stationarity(pairs.first(k), uniquenesses, problem.floor)
            if stationarity < TARGET_SCORE:
                break
            proposal = _next_uniquenesses(pairs.first(k), uniquenesses).clip(problem.floor, 1)
            block = _power_step(pairs)
            block *= np.sqrt(uniquenesses / proposal)[:, None]
            task.advance()
    return _solution(pairs.first(k), uniquenesses, stationarity), pairs.values


def _random_block(data: Standardized, number: int) -> Array:
    """Columns (p, number). Blocks are stored by column throughout, for the sake of speed."""
    shape = min(number, data.n_variables), data.n_variables
    return np.random.default_rng(0).standard_normal(shape).T


def _ritz(data: Standardized, uniquenesses: Array, block: Array) -> _Ritz:
    whiten = 1 / np.sqrt(uniquenesses)[:, None]
    basis = _orthonormal(block)
    images = whiten * data.multiply(whiten * basis)
    values, mixtures = np.linalg.eigh(basis.T @ images)
    as_rows = np.ascontiguousarray(mixtures.T[::-1])
    return _Ritz(values[::-1], vectors=(as_rows @ basis.T).T, images=(as_rows @ images.T).T)


def _orthonormal(block: Array) -> Array:
    """A basis of the columns' span: by Cholesky if they are near orthogonal, as they soon are."""
    products = block.T @ block
    lengths = np.sqrt(products.diagonal())
    cosines = products / np.outer(lengths, lengths)
    if np.linalg.eigvalsh(cosines)[0] > WELL_SEPARATED:
        return (np.linalg.inv(np.linalg.cholesky(cosines)) / lengths @ block.T).T
    return np.asfortranarray(np.linalg.qr(block).Q)


def _power_step(pairs: _Ritz) -> Array:
    """(A − shift) u, with the shift that centres the unwanted part of the spectrum on zero."""
    return pairs.images - max(pairs.values[-1] / 2, LEAST_SHIFT) * pairs.vectors


def _stationarity(pairs: _Ritz, uniquenesses: Array, floor: float) -> float:
    """The largest scaled score. It is exact for these vectors, whatever their errors Au − θu."""
    fitted = np.maximum(pairs.values, 1)
    shrinkage = 1 - 1 / fitted
    squares, errors = pairs.vectors**2, pairs.images - pairs.vectors * pairs.values
    precision = np.maximum(1 - squares @ shrinkage, uniquenesses)  # ψ diag Σ⁻¹

    of_uniquenesses = 1 / uniquenesses - 1 - squares @ (fitted - 1)  # ψ diag B
    of_uniquenesses -= 2 * ((pairs.vectors * errors) @ shrinkage)
    of_uniquenesses[(uniquenesses <= floor) & (of_uniquenesses < 0)] = 0
    of_loadings = errors**2 @ (shrinkage / fitted)  # ψ times the squared length of a row of BΛ
    return max(np.abs(of_uniquenesses / precision).max(), np.sqrt((of_loadings / precision).max()))


def _next_uniquenesses(pairs: _Ritz, uniquenesses: Array) -> Array:
    """A scoring step in each ψ alone, shortened just enough to be stable at any leverage.

    Outside the factors' span, diag A should equal the diagonal of the projection on that space.
    """
    fitted, is_factor = np.maximum(pairs.values, 1), (pairs.values > 1).astype(float)
    expected = np.maximum(1 - pairs.vectors**2 @ is_factor, LEAST_UNEXPLAINED)
    found = 1 / uniquenesses - pairs.images**2 @ (is_factor / fitted)
    ratio = 1 + 2 * (found - expected) / (expected * (1 + expected))
    return uniquenesses * np.maximum(ratio, LEAST_RATIO)


def _solution(pairs: _Ritz, uniquenesses: Array, stationarity: float) -> Solution:
    """F = ∑ (log ψ + 1/ψ) + ∑ (log θ + 1 − θ), since R has a unit diagonal."""
    fitted = np.maximum(pairs.values, 1)
    objective = np.sum(np.log(uniquenesses) + 1 / uniquenesses)
    objective += np.sum(np.log(fitted) + 1 - fitted)
    loadings = np.sqrt(uniquenesses)[:, None] * pairs.vectors * np.sqrt(fitted - 1)
    point = Point(loadings, uniquenesses, np.zeros_like(uniquenesses))
    return Solution.at(point, float(objective), float(stationarity))
