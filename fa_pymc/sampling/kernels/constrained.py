"""A constrained model's posterior as a function of z. `table_coordinates.py` explains z."""

import math
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.algebra import LowRankUpdate, multiply, to_variance
from fa_pymc.sampling.kernels.compiler import SUCCESS, hand_over, kernel
from fa_pymc.sampling.kernels.covariances import Block, fill_block, pull_back_block
from fa_pymc.sampling.kernels.exchangeable import (
    Polynomial,
    Rescaling,
    add_terms,
    pull_back_rescaling,
    pull_back_terms,
    rescale,
)
from fa_pymc.sampling.kernels.groups import Group, group_log_likelihood
from fa_pymc.sampling.kernels.likelihood import log_likelihood
from fa_pymc.sampling.kernels.priors import (
    Positive,
    StudentT,
    positive_log_density,
    student_t_log_density,
)


class Dependent(NamedTuple):
    """A factor that loads on others: the places in θ of its loadings, and of those on it."""

    on_others: Array
    on_it: Array


class Coordinates(NamedTuple):
    """The constants of the map from z to θ, by way of y = center + scale ∘ (whitening z).

    A variance is transition × softplus(y). A covariance is set by its block. A loading on a
    dependent factor is y/√(1 + Σγ²), for that factor's own loadings γ. Any other θ is y.
    """

    center: Array  # (q,)
    scale: Array  # (q,)
    whitening: LowRankUpdate  # symmetric
    transition: Array  # (q,): 0 for what is no variance
    lower: Array  # (q,): with `cap`, a variance's bounds, as in `positive.py`
    cap: Array
    blocks: list[Block]
    largest_block: int
    dependents: list[Dependent]  # higher orders first
    jacobian_powers: Array  # (q,): the Jacobian from θ to u has each variance to this power
    log_jacobian_constant: float


class Tabulated(NamedTuple):
    """Positive parameters that each have the prior in `table`."""

    table: Positive
    positions: Array


class Inputs(NamedTuple):
    coordinates: Coordinates
    groups: list[Group]
    has_data: int  # 0 leaves the likelihood out, for draws from the prior
    scale: Rescaling  # with the next two, the map from θ to the u that has the priors
    origin: Polynomial
    contrasts: Polynomial
    student_priors: list[StudentT]
    tabulated_priors: list[Tabulated]
    lkj_eta: float


class Mapped(NamedTuple):
    """θ at z, the log-Jacobian there, and what the gradient needs of the steps between."""

    theta: Array
    log_jacobian: float
    log_lkj: float
    y: Array
    roots: Array  # (blocks, largest_block, largest_block): their Cholesky factors, padded


def density(size: int, z: Any, gradient_out: Any, value_out: Any, inputs_pointer: Any) -> int:
    """The C function for log likelihood + log prior + log-Jacobian, and its gradient in z."""
    inputs = inputs_pointer[0]
    mapped = to_theta(inputs.coordinates, inputs.lkj_eta, z)
    theta, in_theta = mapped.theta, np.zeros(len(mapped.theta))
    value = mapped.log_jacobian + mapped.log_lkj
    if inputs.has_data:
        for g in range(len(inputs.groups)):
            group = inputs.groups[g]
            value += group_log_likelihood(group, theta, in_theta, log_likelihood, group.rows)
    value += log_prior(inputs, theta, in_theta)
    in_z = pull_back(inputs.coordinates, inputs.lkj_eta, mapped, in_theta)
    return hand_over(value, in_z, value_out, gradient_out)


def parameters(size: int, n_outputs: int, z: Any, outputs: Any, inputs_pointer: Any) -> int:
    """The C function for θ, followed by the log-Jacobian."""
    inputs = inputs_pointer[0]
    mapped = to_theta(inputs.coordinates, inputs.lkj_eta, z)
    for i in range(len(mapped.theta)):
        outputs[i] = mapped.theta[i]
    outputs[len(mapped.theta)] = mapped.log_jacobian
    return SUCCESS


@kernel
def log_prior(inputs: Inputs, theta: Array, in_theta: Array) -> float:
    """All but LKJ, adding the gradient to `in_theta`."""
    rescaled = rescale(inputs.scale, theta)
    shifted = add_terms(inputs.origin, rescaled)
    u, in_u, value = add_terms(inputs.contrasts, shifted), np.zeros(len(theta)), 0.0
    for i in range(len(inputs.student_priors)):
        value += student_t_log_density(inputs.student_priors[i], u, in_u)
    for i in range(len(inputs.tabulated_priors)):
        prior = inputs.tabulated_priors[i]
        for j, position in enumerate(prior.positions):
            term, slope = positive_log_density(prior.table, j, u[position])
            value += term
            in_u[position] += slope
    in_shifted = pull_back_terms(inputs.contrasts, shifted, in_u)
    in_rescaled = pull_back_terms(inputs.origin, rescaled, in_shifted)
    pull_back_rescaling(inputs.scale, theta, in_rescaled, in_theta)
    return value


@kernel
def to_theta(coordinates: Coordinates, lkj_eta: float, z: Any) -> Mapped:
    q = len(coordinates.center)
    whitened = np.empty((q, 1))
    for i in range(q):
        whitened[i, 0] = z[i]
    multiply(coordinates.whitening.left, coordinates.whitening.right, whitened)

    y, theta, log_jacobian = np.empty(q), np.empty(q), coordinates.log_jacobian_constant
    for i in range(q):
        y[i] = theta[i] = coordinates.center[i] + coordinates.scale[i] * whitened[i, 0]
        if coordinates.transition[i] > 0:
            theta[i], _, log_slope, _ = _variance(coordinates, i, y[i])
            log_jacobian += log_slope
            if coordinates.jacobian_powers[i] != 0:
                log_jacobian += coordinates.jacobian_powers[i] * math.log(theta[i])

    for f in range(len(coordinates.dependents)):
        dependent = coordinates.dependents[f]
        spread = _spread(dependent, theta)
        for position in dependent.on_it:
            theta[position] /= spread
        log_jacobian -= len(dependent.on_it) * math.log(spread)

    n_blocks, largest = len(coordinates.blocks), coordinates.largest_block
    roots, log_lkj = np.empty((n_blocks, largest, largest)), 0.0
    for b in range(n_blocks):
        log_prior, of_block = fill_block(coordinates.blocks[b], lkj_eta, y, theta, roots[b])
        log_lkj += log_prior
        log_jacobian += of_block
    return Mapped(theta, log_jacobian, log_lkj, y, roots)


@kernel
def pull_back(coordinates: Coordinates, lkj_eta: float, mapped: Mapped, in_theta: Array) -> Array:
    """The chain rule through `to_theta`, last step first, with the gradient of its two logs."""
    q = len(in_theta)
    for b in range(len(coordinates.blocks) - 1, -1, -1):
        block = coordinates.blocks[b]
        pull_back_block(block, lkj_eta, mapped.y, mapped.theta, mapped.roots[b], in_theta)

    for f in range(len(coordinates.dependents) - 1, -1, -1):
        dependent = coordinates.dependents[f]
        spread, in_log_spread = _spread(dependent, mapped.theta), 0.0
        for position in dependent.on_it:
            in_log_spread -= in_theta[position] * mapped.theta[position] + 1
            in_theta[position] /= spread
        for position in dependent.on_others:
            in_theta[position] += in_log_spread * mapped.theta[position] / (spread * spread)

    in_whitened = np.empty((q, 1))
    for i in range(q):
        in_y = in_theta[i]
        if coordinates.transition[i] > 0:
            _, slope, _, of_jacobian = _variance(coordinates, i, mapped.y[i])
            if coordinates.jacobian_powers[i] != 0:
                in_y += coordinates.jacobian_powers[i] / mapped.theta[i]
            in_y = in_y * slope + of_jacobian
        in_whitened[i, 0] = coordinates.scale[i] * in_y
    multiply(coordinates.whitening.right, coordinates.whitening.left, in_whitened)
    return in_whitened.reshape(q)


@kernel
def _variance(coordinates: Coordinates, i: int, y: float) -> tuple[float, float, float, float]:
    return to_variance(y, coordinates.transition[i], coordinates.lower[i], coordinates.cap[i])


@kernel
def _spread(dependent: Dependent, theta: Array) -> float:
    """The factor's standard deviation, if its disturbance and what it loads on have variance 1."""
    variance = 1.0
    for position in dependent.on_others:
        variance += theta[position] * theta[position]
    return math.sqrt(variance)
