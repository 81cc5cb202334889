"""The exploratory posterior as a function of the coordinates z. `coordinates.py` explains them."""

import math
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.common import (
    LowRankUpdate,
    Positive,
    StudentT,
    multiply,
    positive_log_density,
    student_t_log_density,
    to_variance,
)
from fa_pymc.sampling.kernels.compiler import SUCCESS, hand_over, kernel
from fa_pymc.sampling.kernels.likelihood import Rows, Values, log_likelihood


class Coordinates(NamedTuple):
    """The constants of the map from z to (Λ, ψ, μ). With ∘ the product cell by cell:

        δ      = u_scale ∘ (u_whitening z[:p])
        ψ      = transition ∘ softplus(u_center + δ), or as in `transforms.py` between bounds
        [T, m] = center + scale ∘ Z − response ∘ Uᵀ diag(δ) directions
        [Λ, μ] = diag(unique_sd) U [T, m]

    U is `basis`. Z holds the rest of z, row by row, in the cells whose `scale` is not 0.
    """

    u_center: Array  # (p,)
    u_scale: Array  # (p,)
    u_whitening: LowRankUpdate  # symmetric
    transition: Array  # (p,): ψ is like exp(u) below this value, and like u above it
    lower: Array  # (p,)
    cap: Array  # (p,)
    unique_sd: Array  # (p,): √ψ at the mode
    basis: LowRankUpdate  # orthogonal
    center: Array  # (p, k + 1), like the next three
    scale: Array
    directions: Array
    response: Array
    n_pinned: int  # the rows of T that are zero right of the diagonal
    log_jacobian_constant: float


class Inputs(NamedTuple):
    coordinates: Coordinates
    rows: Rows
    loading_prior: StudentT
    uniqueness_prior: Positive
    mean_prior: StudentT


class Mapped(NamedTuple):
    """The point at z, the log-Jacobian there, and what the gradient needs of the steps between."""

    point: Values
    log_jacobian: float
    triangle: Array  # (p, k + 1): [T, m]
    slopes: Array  # (p, 2): of each ψ in its u, and of the log-Jacobian


def density(size: int, z: Any, gradient_out: Any, value_out: Any, inputs_pointer: Any) -> int:
    """The C function for log likelihood + log prior + log-Jacobian, and its gradient in z."""
    inputs = inputs_pointer[0]
    mapped = to_point(inputs.coordinates, z)
    value, gradient = log_likelihood(inputs.rows, mapped.point)
    value += log_prior(inputs, mapped.point, gradient) + mapped.log_jacobian
    in_z = pull_back(inputs.coordinates, mapped, gradient, size)
    return hand_over(value, in_z, value_out, gradient_out)


def parameters(size: int, n_outputs: int, z: Any, outputs: Any, inputs_pointer: Any) -> int:
    """The C function for Λ, ψ and μ as in `Point.ravel`, followed by the log-Jacobian."""
    mapped = to_point(inputs_pointer[0].coordinates, z)
    p, k = mapped.point.loadings.shape
    for j in range(p):
        for a in range(k):
            outputs[j * k + a] = mapped.point.loadings[j, a]
        outputs[p * k + j] = mapped.point.uniquenesses[j]
        outputs[p * k + p + j] = mapped.point.mean[j]
    outputs[p * k + 2 * p] = mapped.log_jacobian
    return SUCCESS


@kernel
def log_prior(inputs: Inputs, point: Values, gradient: Values) -> float:
    size = point.loadings.size
    value = student_t_log_density(
        inputs.loading_prior, point.loadings.reshape(size), gradient.loadings.reshape(size)
    )
    value += student_t_log_density(inputs.mean_prior, point.mean, gradient.mean)
    for j in range(len(point.uniquenesses)):
        term, slope = positive_log_density(inputs.uniqueness_prior, j, point.uniquenesses[j])
        value += term
        gradient.uniquenesses[j] += slope
    return value


@kernel
def to_point(coordinates: Coordinates, z: Any) -> Mapped:
    """The four equations of `Coordinates`, in order.

    The log-Jacobian is a constant, plus Σⱼ log softplus′(uⱼ), plus Σᵢ (k − i) log|Tᵢᵢ| over the
    pinned rows i = 1, 2, … for the rotations that were left out.
    """
    p, k = len(coordinates.center), coordinates.center.shape[1] - 1
    log_jacobian = coordinates.log_jacobian_constant

    whitened = np.empty((p, 1))
    for j in range(p):
        whitened[j, 0] = z[j]
    multiply(coordinates.u_whitening.left, coordinates.u_whitening.right, whitened)
    uniquenesses, slopes, shift = np.empty(p), np.empty((p, 2)), np.empty((p, k + 1))
    for j in range(p):
        delta = coordinates.u_scale[j] * whitened[j, 0]
        u = coordinates.u_center[j] + delta
        uniquenesses[j], slopes[j, 0], log_slope, slopes[j, 1] = to_variance(
            u, coordinates.transition[j], coordinates.lower[j], coordinates.cap[j]
        )
        log_jacobian += log_slope
        for a in range(k + 1):
            shift[j, a] = delta * coordinates.directions[j, a]
    multiply(coordinates.basis.right, coordinates.basis.left, shift)

    triangle, rotated, position = np.empty((p, k + 1)), np.empty((p, k + 1)), p
    for j in range(p):
        for a in range(k + 1):
            cell = coordinates.center[j, a] - coordinates.response[j, a] * shift[j, a]
            if coordinates.scale[j, a] != 0:
                cell += coordinates.scale[j, a] * z[position]
                position += 1
            triangle[j, a] = rotated[j, a] = cell
    for i in range(min(coordinates.n_pinned, k - 1)):
        log_jacobian += (k - 1 - i) * math.log(abs(triangle[i, i]))

    multiply(coordinates.basis.left, coordinates.basis.right, rotated)
    loadings, mean = np.empty((p, k)), np.empty(p)
    for j in range(p):
        for a in range(k):
            loadings[j, a] = coordinates.unique_sd[j] * rotated[j, a]
        mean[j] = coordinates.unique_sd[j] * rotated[j, k]
    return Mapped(Values(loadings, uniquenesses, mean), log_jacobian, triangle, slopes)


@kernel
def pull_back(coordinates: Coordinates, mapped: Mapped, gradient: Values, size: int) -> Array:
    """The chain rule through `to_point`, last step first, with the log-Jacobian's own gradient."""
    p, k = gradient.loadings.shape
    in_z = np.empty(size)

    in_triangle = np.empty((p, k + 1))
    for j in range(p):
        for a in range(k):
            in_triangle[j, a] = coordinates.unique_sd[j] * gradient.loadings[j, a]
        in_triangle[j, k] = coordinates.unique_sd[j] * gradient.mean[j]
    multiply(coordinates.basis.right, coordinates.basis.left, in_triangle)
    for i in range(min(coordinates.n_pinned, k - 1)):
        in_triangle[i, i] += (k - 1 - i) / mapped.triangle[i, i]

    in_shift, position = np.empty((p, k + 1)), p
    for j in range(p):
        for a in range(k + 1):
            in_shift[j, a] = -coordinates.response[j, a] * in_triangle[j, a]
            if coordinates.scale[j, a] != 0:
                in_z[position] = coordinates.scale[j, a] * in_triangle[j, a]
                position += 1
    multiply(coordinates.basis.left, coordinates.basis.right, in_shift)

    in_whitened = np.empty((p, 1))
    for j in range(p):
        in_delta = gradient.uniquenesses[j] * mapped.slopes[j, 0] + mapped.slopes[j, 1]
        for a in range(k + 1):
            in_delta += coordinates.directions[j, a] * in_shift[j, a]
        in_whitened[j, 0] = coordinates.u_scale[j] * in_delta
    multiply(coordinates.u_whitening.right, coordinates.u_whitening.left, in_whitened)
    for j in range(p):
        in_z[j] = in_whitened[j, 0]
    return in_z
