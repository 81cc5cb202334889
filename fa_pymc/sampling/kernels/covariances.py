"""Covariances from unbounded coordinates, through a Cholesky factor built row by row.

Take a block M = LLᵀ whose variances are known. In row i, with the earlier columns done, let
sᵢⱼ² = Mᵢᵢ − Σ_{a<j} Lᵢₐ² be the variance that is left. Then

    Mᵢⱼ = Σ_{a<j} LᵢₐLⱼₐ + LᵢⱼLⱼⱼ,        Lᵢⱼ = πᵢⱼ sᵢⱼ,        Lᵢᵢ = sᵢᵢ,

where πᵢⱼ is a partial correlation. M is positive definite exactly if every π lies in (−1, 1).
A cell that brings a new parameter takes π = tanh(y), and the equation gives the parameter. For a
cell that is fixed, or equal to an earlier one, the equation gives Lᵢⱼ instead; if that leaves no
variance, the log density is NaN, and NUTS rejects the point.
"""

import math
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import kernel


class Entries(NamedTuple):
    """A matrix with the entries `offset + coefficient * θ[position]`."""

    offset: Array
    coefficient: Array
    position: Array


class Block(NamedTuple):
    """Factors, or residuals, that covariances join. All matrices are (b, b)."""

    entries: Entries
    is_new: Array  # 1 below the diagonal where a parameter is met for the first time
    variance_powers: Array  # (b,): the prior's Jacobian has Mᵢᵢ to minus this power


@kernel
def entry(entries: Entries, theta: Array, i: int, j: int) -> float:
    return entries.offset[i, j] + entries.coefficient[i, j] * theta[entries.position[i, j]]


@kernel
def fill_block(
    block: Block, eta: float, y: Array, theta: Array, root: Array
) -> tuple[float, float]:
    """Write the new parameters to `theta`, and L to `root`. Gives the log prior and log-Jacobian.

    The LKJ(η) prior is (η − 1) Σᵢ log(Lᵢᵢ²/Mᵢᵢ). A new cell has ∂Mᵢⱼ/∂y = (1 − π²) sᵢⱼ Lⱼⱼ.
    """
    entries, size = block.entries, len(block.variance_powers)
    log_prior, log_jacobian = 0.0, 0.0
    for i in range(size):
        variance = left = entry(entries, theta, i, i)
        for j in range(i):
            shared = 0.0
            for c in range(j):
                shared += root[i, c] * root[j, c]
            if block.is_new[i, j]:
                position = entries.position[i, j]
                partial, spread = math.tanh(y[position]), math.sqrt(left)
                root[i, j] = partial * spread
                covariance = shared + root[i, j] * root[j, j]
                theta[position] = (covariance - entries.offset[i, j]) / entries.coefficient[i, j]
                log_jacobian += math.log((1 - partial * partial) * spread * root[j, j])
            else:
                root[i, j] = (entry(entries, theta, i, j) - shared) / root[j, j]
            left -= root[i, j] * root[i, j]
        root[i, i] = math.sqrt(left)
        log_prior += (eta - 1) * math.log(left / variance)
        log_jacobian -= block.variance_powers[i] * math.log(variance)
    return log_prior, log_jacobian


@kernel
def pull_back_block(
    block: Block, eta: float, y: Array, theta: Array, root: Array, in_theta: Array
) -> None:
    """The chain rule through `fill_block`, last step first, with the gradient of its two logs.

    In `in_theta`, each new parameter's entry becomes the gradient in its y, and passes its share
    on to the parameters that came before it.
    """
    entries, size = block.entries, len(block.variance_powers)
    in_root = np.zeros((size, size))
    for i in range(size - 1, -1, -1):
        left = root[i, i] * root[i, i]
        in_left = in_root[i, i] / (2 * root[i, i]) + (eta - 1) / left
        for j in range(i - 1, -1, -1):
            left += root[i, j] * root[i, j]
            in_cell, position = in_root[i, j] - 2 * root[i, j] * in_left, entries.position[i, j]
            if block.is_new[i, j]:
                partial = math.tanh(y[position])
                in_shared = in_theta[position] / entries.coefficient[i, j]
                in_cell += in_shared * root[j, j]
                in_root[j, j] += in_shared * root[i, j] + 1 / root[j, j]
                in_partial = in_cell * math.sqrt(left)
                in_theta[position] = in_partial * (1 - partial * partial) - 2 * partial
                in_left += (in_cell * root[i, j] + 1) / (2 * left)
            else:
                in_shared = -in_cell / root[j, j]
                in_root[j, j] += in_shared * root[i, j]
                in_theta[position] -= in_shared * entries.coefficient[i, j]
            for c in range(j):
                in_root[i, c] += in_shared * root[j, c]
                in_root[j, c] += in_shared * root[i, c]
        in_variance = in_left - (eta - 1 + block.variance_powers[i]) / entry(entries, theta, i, i)
        in_theta[entries.position[i, i]] += in_variance * entries.coefficient[i, i]
