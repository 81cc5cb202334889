"""Coordinates in which `optimize/quasi_newton.py` fits an exploratory model quickly.

It serves where the loadings cannot be profiled out: with priors, or with missing values.
"""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.exploratory import subspace
from fa_pymc.optimize import quasi_newton
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.spec.point import Point

WEAKEST_START = 0.05  # of θ − 1: a factor that starts without loadings would never get any


class Preconditioner(quasi_newton.Coordinates):
    """Steps from `origin` in which the likelihood is about equally curved every way.

    ψ steps in units of 1 / diag Σ⁻¹. Λ and μ step through a square root of Σ: with U diag(s) Vᵀ
    the singular value decomposition of Ψ^(-1/2) Λ, that is Ψ^(1/2) [I + U diag(√(1 + s²) − 1) Uᵀ].
    A step holds the p × (k + 1) matrix for Λ and μ, row by row, and then the p values for ψ.
    """

    rounds = (10, 30, 60, 100, 200, 400, 800, 1600)

    def __init__(self, problem: Problem, origin: Array) -> None:
        self.origin, self.point = origin, problem.point_at(origin)
        loadings, psi, _ = self.point
        self.deviations = np.sqrt(psi)[:, None]
        self.directions, sizes, _ = np.linalg.svd(loadings / self.deviations, full_matrices=False)
        self.stretches = self.deviations * self.directions * (np.hypot(1, sizes) - 1)
        self.units = 1 / self.point.precisions()
        self.lower = problem.point_at(problem.boundary.lower).uniquenesses
        self.upper = problem.point_at(problem.boundary.upper).uniquenesses
        free = np.full(len(origin) - len(psi), np.inf)
        down, up = (self.lower - psi) / self.units, (self.upper - psi) / self.units
        self.bounds = np.append(-free, down), np.append(free, up)

    def theta_after(self, step: Array) -> Array:
        """The θ after `step`, with rounding at the bounds undone."""
        p, k = self.point.loadings.shape
        block = step[:-p].reshape((p, k + 1))
        block = block * self.deviations + (block.T @ self.directions @ self.stretches.T).T
        psi = (step[-p:] * self.units + self.point.uniquenesses).clip(self.lower, self.upper)
        psi = np.where(step[-p:] <= self.bounds[0][-p:], self.lower, psi)
        return Point(block[:, :k] + self.point.loadings, psi, block[:, k] + self.point.mean).ravel()

    def gradient_in_steps(self, gradient: Array) -> Array:
        of_loadings, of_uniquenesses, of_mean = self.point.unravel(gradient)
        block = np.column_stack([of_loadings, of_mean])
        block = block * self.deviations + self.directions @ (self.stretches.T @ block)
        return np.concatenate([block.ravel(), of_uniquenesses * self.units])


def starting_point(problem: Problem, uniquenesses: Array) -> Point:
    """The best loadings for this ψ, kept off the stationary point at a zero column."""
    values, vectors = subspace.leading(problem.data, uniquenesses, problem.n_factors)
    strengths = np.sqrt(np.maximum(values - 1, WEAKEST_START))
    loadings = np.sqrt(uniquenesses)[:, None] * vectors * strengths
    return Point(loadings, uniquenesses, np.zeros_like(uniquenesses))


def climb(problem: Problem, start: Array, tolerance: float) -> Solution:
    """The optimum that L-BFGS-B reaches from `start`, preconditioned each round."""
    inside = problem.boundary.brought_inside(start)
    return quasi_newton.climb(problem, inside, tolerance, Preconditioner)
