"""Maximum likelihood for large complete data: one product with R per iteration.

The leading eigenvectors of Ψ^(-1/2) R Ψ^(-1/2) barely move when ψ does, so each step of
subspace iteration is followed by a step in ψ.
"""

import numpy as np

from fa_pymc.core.problem import Problem, Solution
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Standardized
from fa_pymc.spec.point import Point

TARGET_SCORE = 1e-7  # on the scaled score
FULL_EIGENPROBLEM = 150  # variables up to which a full eigendecomposition is affordable
SPARE_VECTORS = 10


def leading(data: Standardized, uniquenesses: Array, number: int) -> tuple[Array, Array]:
    """The largest eigenvalues and their vectors (p, number); approximate if p is large."""
    whiten = uniquenesses[:, None] ** -0.5
    if data.n_variables <= FULL_EIGENPROBLEM:
        values, vectors = np.linalg.eigh(data.dense() * whiten * whiten.T)
        return values[::-1][:number], vectors[:, ::-1][:, :number]
    block = _random_block(data, number + 10)
    for _ in range(8):
        values, vectors, images = _ritz(data, whiten, block)
        block = _advance(values, vectors, images)
    return values[:number], vectors[:, :number]


def solve(
    problem: Problem, start: Array, spare: int, max_iterations: int
) -> tuple[Solution, Array]:
    """Iterate from ψ = `start` with `spare` extra vectors. Also returns the eigenvalues."""
    data, k = problem.data, problem.n_factors
    # BLAS kernels work in fours, so rounding the block up is free.
    proposal, block = start, _random_block(data, -(-(k + spare) // 4) * 4)
    for _ in range(max_iterations):
        uniquenesses = proposal
        whiten = uniquenesses[:, None] ** -0.5
        values, vectors, images = _ritz(data, whiten, block)
        fitted = np.maximum(values[:k], 1)
        head = values[:k] > 1
        top, top_images = vectors[:, :k], images[:, :k]
        squares, errors = top**2, top_images - top * values[:k]

        # The score equations at Λ = Ψ^(1/2) U √(θ − 1), exact for these approximate vectors.
        precision = np.maximum(1 - squares @ (1 - 1 / fitted), uniquenesses)
        of_uniquenesses = 1 / uniquenesses - 1 - squares @ (fitted - 1)
        of_uniquenesses -= 2 * (top * errors) @ (1 - 1 / fitted)
        of_uniquenesses[(uniquenesses <= problem.floor) & (of_uniquenesses < 0)] = 0
        of_loadings = np.sqrt(errors**2 @ ((fitted - 1) / fitted**2) / precision)
        stationarity = max(np.abs(of_uniquenesses / precision).max(), of_loadings.max())
        if stationarity < TARGET_SCORE:
            break

        # A diagonal scoring step, shortened just enough to be stable at any leverage.
        outside = np.maximum(1 - squares @ head, 1e-8)
        left = 1 / uniquenesses - top_images**2 @ (head / fitted)
        ratio = 1 + 2 * (left - outside) / (outside * (1 + outside))
        proposal = (uniquenesses * np.maximum(ratio, 0.01)).clip(problem.floor, 1)
        block = _advance(values, vectors, images) * np.sqrt(uniquenesses / proposal)[:, None]

    objective = np.sum(np.log(uniquenesses) + 1 / uniquenesses) + np.sum(
        np.log(fitted) + 1 - fitted
    )
    point = Point(top * np.sqrt(fitted - 1) / whiten, uniquenesses, np.zeros_like(uniquenesses))
    return Solution(point, float(objective), float(stationarity)), values


def _random_block(data: Standardized, number: int) -> Array:
    shape = min(number, data.n_variables), data.n_variables
    return np.random.default_rng(0).standard_normal(shape).T


def _ritz(data: Standardized, whiten: Array, block: Array) -> tuple[Array, Array, Array]:
    """The best eigenpairs within the block's span, largest first, and the vectors' images."""
    basis = np.linalg.qr(block)[0]
    images = whiten * data.multiply(whiten * basis)
    values, turn = np.linalg.eigh(basis.T @ images)
    turn = np.ascontiguousarray(turn.T[::-1])
    return values[::-1], (turn @ basis.T).T, (turn @ images.T).T


def _advance(values: Array, vectors: Array, images: Array) -> Array:
    """A power step, shifted to centre the unwanted part of the spectrum on zero."""
    return images - max(values[-1] / 2, 0.1) * vectors
