"""A table's posterior as a function of z. `table_coordinates.py` explains z.

A group's log-likelihood goes by way of `spec.matrices.Reduction`, written here for compiled code.
The intercepts are treated as a last column of the loadings. With T = (I − B)⁻¹ and Z = CCᵀ,

    [ΛTC, μ] = [Λ, ν] F,    where F = [[TC, Tα], [0, 1]] solves F = B̃F + R,

for B̃ = [[B, 0], [0, 0]] and R = [[C, α], [0, 1]]. Residual covariances become further factors:
among their variables Θ = D + LLᵀ, where D is a share of Θ's diagonal.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.common import (
    LowRankUpdate,
    Positive,
    StudentT,
    cholesky,
    multiply,
    positive_log_density,
    student_t_log_density,
    to_variance,
)
from fa_pymc.sampling.kernels.compiler import SUCCESS, hand_over, kernel
from fa_pymc.sampling.kernels.likelihood import Rows, Values, log_likelihood

MOST_HALVINGS = 40  # of the share in D; a Θ that needs more is singular to rounding
PADDING = 1e-12  # of Z's diagonal, so that it has a root where a correlation is fixed at 1


class Entries(NamedTuple):
    """A matrix with the entries `offset + coefficient * θ[position]`."""

    offset: Array
    coefficient: Array
    position: Array


class Block(NamedTuple):
    """Factors, or residuals, that covariances join. All matrices are (b, b).

    Take a block M = LLᵀ whose variances are known. In row i, with the earlier columns done, let
    sᵢⱼ² = Mᵢᵢ − Σ_{a<j} Lᵢₐ² be the variance that is left. Then

        Mᵢⱼ = Σ_{a<j} LᵢₐLⱼₐ + LᵢⱼLⱼⱼ,        Lᵢⱼ = πᵢⱼ sᵢⱼ,        Lᵢᵢ = sᵢᵢ,

    where πᵢⱼ is a partial correlation. M is positive definite exactly if every π lies in (−1, 1). A
    cell that brings a new parameter takes π = tanh(y), and the equation gives the parameter. For a
    cell that is fixed, or equal to an earlier one, the equation gives Lᵢⱼ instead; if that leaves
    no variance, the log density is NaN, and NUTS rejects the point.
    """

    entries: Entries
    is_new: Array  # 1 below the diagonal where a parameter is met for the first time
    variance_powers: Array  # (b,): the prior's Jacobian has Mᵢᵢ to minus this power


class Rescaling(NamedTuple):
    """This and `Polynomial` are the steps of `Exchangeable`, the map from θ to u."""

    variances: Array
    powers: Array


class Polynomial(NamedTuple):
    targets: Array
    coefficients: Array
    positions: Array  # negative where unused


class Group(NamedTuple):
    rows: Rows
    loadings: Entries  # (p, k + 1): [Λ, ν]
    higher_order: Entries  # (k + 1, k + 1): B̃
    disturbances: Entries  # (k, k): Z
    factor_intercepts: Entries  # (k, 1): α
    uniquenesses: Entries  # (p, 1)
    residuals: Entries  # (r, r): Θ among the `correlated` variables
    correlated: Array  # (r,)


class Dependent(NamedTuple):
    """A factor that loads on others: the places in θ of its loadings, and of those on it."""

    on_others: Array
    on_it: Array


class FreeScale(NamedTuple):
    """Factors whose scale is not identified: a variance's place in θ, and what changes with it."""

    variance: int
    positions: Array
    powers: Array  # of that variance


class Whitened(NamedTuple):
    """Some entries of z, and the symmetric matrix that multiplies them."""

    positions: Array
    matrix: LowRankUpdate


class Bends(NamedTuple):
    """A shear that adds h(t) to x for each ridge, where t = direction · x.

    Each h is a cubic spline, at right angles to all the directions. So no t changes, and the
    Jacobian is 1. A piece holds from its knot on; a ridge's first piece holds before its knot.
    """

    directions: Array  # (r, q): orthonormal
    first_pieces: Array  # (r + 1,)
    knots: Array  # (pieces,)
    coefficients: Array  # (pieces, 4, q): of the powers of t − knot, the constant first


class Coordinates(NamedTuple):
    """The constants of the map from z to θ, by way of y = center + scale ∘ bend(whitening z).

    A variance, or whatever else a prior bounds, is lower + transition × softplus(y). Any other
    covariance is set by its block. A loading on a dependent factor is y/√(1 + Σγ²), for that
    factor's own loadings γ. What changes with a free scale is then multiplied by a power of its
    variance. An intercept is y plus its terms in `origin`. Any other θ is y.
    """

    center: Array  # (q,)
    scale: Array  # (q,)
    whitening: list[Whitened]  # no two share an entry
    bends: Bends
    transition: Array  # (q,): 0 for what has no bound, and negative if it has only an upper one
    lower: Array  # (q,): with `cap`, the bounds, as in `transforms.py`
    cap: Array
    blocks: list[Block]
    largest_block: int
    dependents: list[Dependent]  # higher orders first
    free_scales: list[FreeScale]
    origin: Polynomial  # no term holds an intercept that has terms
    jacobian_powers: Array  # (q,): the Jacobian from θ to u has each variance to this power
    log_jacobian_constant: float


class TabulatedPrior(NamedTuple):
    """Parameters that each have the prior in `table`."""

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
    tabulated_priors: list[TabulatedPrior]
    lkj_eta: float


class Mapped(NamedTuple):
    """θ at z, the log-Jacobian there, and what the gradient needs of the steps between."""

    theta: Array
    log_jacobian: float
    log_lkj: float
    along: Array  # each ridge's t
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
    """The log prior without its LKJ terms. Its gradient is added to `in_theta`."""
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
    _whiten(coordinates, whitened)
    along = _bend(coordinates.bends, whitened)

    y, theta, log_jacobian = np.empty(q), np.empty(q), coordinates.log_jacobian_constant
    for i in range(q):
        y[i] = theta[i] = coordinates.center[i] + coordinates.scale[i] * whitened[i, 0]
        if coordinates.transition[i] != 0:
            theta[i], _, log_slope, _ = _variance(coordinates, i, y[i])
            log_jacobian += log_slope

    for f in range(len(coordinates.dependents)):
        dependent = coordinates.dependents[f]
        spread = _spread(dependent, theta)
        for position in dependent.on_it:
            theta[position] /= spread
        log_jacobian -= len(dependent.on_it) * math.log(spread)

    for s in range(len(coordinates.free_scales)):
        variance, positions, powers = coordinates.free_scales[s]
        for i in range(len(positions)):
            log_multiplier = powers[i] * math.log(theta[variance])
            theta[positions[i]] *= math.exp(log_multiplier)
            log_jacobian += log_multiplier
    for i in range(q):
        if coordinates.jacobian_powers[i] != 0:
            log_jacobian += coordinates.jacobian_powers[i] * math.log(theta[i])

    n_blocks, largest = len(coordinates.blocks), coordinates.largest_block
    roots, log_lkj = np.empty((n_blocks, largest, largest)), 0.0
    for b in range(n_blocks):
        log_prior, of_block = fill_block(coordinates.blocks[b], lkj_eta, y, theta, roots[b])
        log_lkj += log_prior
        log_jacobian += of_block
    return Mapped(add_terms(coordinates.origin, theta), log_jacobian, log_lkj, along, y, roots)


@kernel
def pull_back(coordinates: Coordinates, lkj_eta: float, mapped: Mapped, in_theta: Array) -> Array:
    """The chain rule through `to_theta`, last step first, with the gradient of its two logs."""
    q, theta = len(in_theta), mapped.theta.copy()
    in_theta = pull_back_terms(coordinates.origin, theta, in_theta)
    for b in range(len(coordinates.blocks) - 1, -1, -1):
        block = coordinates.blocks[b]
        pull_back_block(block, lkj_eta, mapped.y, theta, mapped.roots[b], in_theta)

    for i in range(q):
        if coordinates.jacobian_powers[i] != 0:
            in_theta[i] += coordinates.jacobian_powers[i] / theta[i]
    for s in range(len(coordinates.free_scales) - 1, -1, -1):
        variance, positions, powers = coordinates.free_scales[s]
        for i in range(len(positions)):
            position, multiplier = positions[i], math.exp(powers[i] * math.log(theta[variance]))
            in_log_multiplier = in_theta[position] * theta[position] + 1
            in_theta[variance] += in_log_multiplier * powers[i] / theta[variance]
            in_theta[position] *= multiplier
            theta[position] /= multiplier

    for f in range(len(coordinates.dependents) - 1, -1, -1):
        dependent = coordinates.dependents[f]
        spread, in_log_spread = _spread(dependent, theta), 0.0
        for position in dependent.on_it:
            in_log_spread -= in_theta[position] * theta[position] + 1
            in_theta[position] /= spread
        for position in dependent.on_others:
            in_theta[position] += in_log_spread * theta[position] / (spread * spread)

    in_whitened = np.empty((q, 1))
    for i in range(q):
        in_y = in_theta[i]
        if coordinates.transition[i] != 0:
            _, slope, _, of_jacobian = _variance(coordinates, i, mapped.y[i])
            in_y = in_y * slope + of_jacobian
        in_whitened[i, 0] = coordinates.scale[i] * in_y
    _pull_back_bends(coordinates.bends, mapped.along, in_whitened)
    _whiten(coordinates, in_whitened)
    return in_whitened.reshape(q)


@kernel
def _whiten(coordinates: Coordinates, x: Array) -> None:
    for b in range(len(coordinates.whitening)):
        positions, matrix = coordinates.whitening[b]
        own = np.empty((len(positions), 1))
        for i in range(len(positions)):
            own[i, 0] = x[positions[i], 0]
        multiply(matrix.left, matrix.right, own)
        for i in range(len(positions)):
            x[positions[i], 0] = own[i, 0]


@kernel
def _bend(bends: Bends, x: Array) -> Array:
    """Shear x (q, 1) in place. Gives each ridge's t."""
    along = np.zeros(len(bends.directions))
    for r in range(len(along)):
        for i in range(len(x)):
            along[r] += bends.directions[r, i] * x[i, 0]
        c, s = _piece(bends, r, along[r])
        for i in range(len(x)):
            x[i, 0] += c[0, i] + s * (c[1, i] + s * (c[2, i] + s * c[3, i]))
    return along


@kernel
def _pull_back_bends(bends: Bends, along: Array, in_x: Array) -> None:
    for r in range(len(along) - 1, -1, -1):
        (c, s), in_t = _piece(bends, r, along[r]), 0.0
        for i in range(len(in_x)):
            in_t += in_x[i, 0] * (c[1, i] + s * (2 * c[2, i] + 3 * s * c[3, i]))
        for i in range(len(in_x)):
            in_x[i, 0] += in_t * bends.directions[r, i]


@kernel
def _piece(bends: Bends, r: int, t: float) -> tuple[Array, float]:
    """The coefficients of ridge r at t, and how far t is past their knot."""
    piece = bends.first_pieces[r]
    while piece + 1 < bends.first_pieces[r + 1] and bends.knots[piece + 1] <= t:
        piece += 1
    return bends.coefficients[piece], t - bends.knots[piece]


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


@kernel
def rescale(step: Rescaling, x: Array) -> Array:
    result = _multipliers(step, x)
    for i in range(len(x)):
        result[i] *= x[i]
    for position in step.variances:
        result[position] = math.log(x[position])
    return result


@kernel
def pull_back_rescaling(step: Rescaling, x: Array, in_result: Array, in_x: Array) -> None:
    """Add the gradient in x to `in_x`."""
    pulled = _multipliers(step, x)
    for i in range(len(x)):
        pulled[i] *= in_result[i]
    for v in range(len(step.variances)):
        position = step.variances[v]
        for i in range(len(x)):
            pulled[position] += step.powers[i, v] * pulled[i] * x[i]
        pulled[position] /= x[position]
    for i in range(len(x)):
        in_x[i] += pulled[i]


@kernel
def add_terms(step: Polynomial, x: Array) -> Array:
    result = x.copy()
    for t in range(len(step.targets)):
        term = step.coefficients[t]
        for a in range(step.positions.shape[1]):
            if step.positions[t, a] >= 0:
                term *= x[step.positions[t, a]]
        result[step.targets[t]] += term
    return result


@kernel
def pull_back_terms(step: Polynomial, x: Array, in_result: Array) -> Array:
    in_x, degree = in_result.copy(), step.positions.shape[1]
    for t in range(len(step.targets)):
        for a in range(degree):
            if step.positions[t, a] >= 0:
                slope = step.coefficients[t] * in_result[step.targets[t]]
                for b in range(degree):
                    if b != a and step.positions[t, b] >= 0:
                        slope *= x[step.positions[t, b]]
                in_x[step.positions[t, a]] += slope
    return in_x


@kernel
def _multipliers(step: Rescaling, x: Array) -> Array:
    multipliers = np.zeros(len(x))
    for v in range(len(step.variances)):
        log_variance = math.log(x[step.variances[v]])
        for i in range(len(x)):
            multipliers[i] += step.powers[i, v] * log_variance
    for i in range(len(x)):
        multipliers[i] = math.exp(multipliers[i]) if multipliers[i] != 0 else 1.0
    return multipliers


@kernel
def group_log_likelihood(
    group: Group, theta: Array, in_theta: Array, log_likelihood: Any, rows: Any
) -> float:
    """A family's `log_likelihood` kernel of its `rows`, adding the gradient to `in_theta`."""
    loadings, higher_order = _matrix(group.loadings, theta), _matrix(group.higher_order, theta)
    p, k, r = len(loadings), len(higher_order) - 1, len(group.correlated)
    disturbance_root = cholesky(_matrix(group.disturbances, theta), -PADDING)
    share, residual_root = _split_residuals(_matrix(group.residuals, theta))
    factors = _source(disturbance_root, _matrix(group.factor_intercepts, theta))
    factors = _total_effect(higher_order, factors)
    reduced, variances = np.dot(loadings, factors), _matrix(group.uniquenesses, theta)

    point = Values(np.zeros((p, k + r)), np.empty(p), np.empty(p))
    for j in range(p):
        for a in range(k):
            point.loadings[j, a] = reduced[j, a]
        point.uniquenesses[j], point.mean[j] = variances[j, 0], reduced[j, k]
    for i in range(r):
        point.uniquenesses[group.correlated[i]] *= share
        for a in range(r):
            point.loadings[group.correlated[i], k + a] = residual_root[i, a]

    # Twin models have more factors than variables, and ψ = 0. Surplus factors then cost digits.
    evaluated = _with_fewest_factors(point) if k > p else point
    value, gradient = log_likelihood(rows, evaluated)
    if k > p:
        in_sigma = _in_covariance(gradient.loadings, evaluated.loadings)
        in_loadings = np.dot(in_sigma, point.loadings)
        for j in range(p):
            for a in range(k + r):
                in_loadings[j, a] *= 2
        gradient = Values(in_loadings, gradient.uniquenesses, gradient.mean)

    in_reduced, in_variances = np.empty((p, k + 1)), np.empty((p, 1))
    for j in range(p):
        for a in range(k):
            in_reduced[j, a] = gradient.loadings[j, a]
        in_variances[j, 0], in_reduced[j, k] = gradient.uniquenesses[j], gradient.mean[j]
    in_residual_root = np.empty((r, r))
    for i in range(r):
        in_variances[group.correlated[i], 0] = 0  # it is counted in Θ
        for a in range(r):
            in_residual_root[i, a] = gradient.loadings[group.correlated[i], k + a]
    in_source = np.dot(loadings.T, in_reduced)
    in_source = _total_effect(_transposed(higher_order), in_source)
    in_intercepts = np.empty((k, 1))
    for a in range(k):
        in_intercepts[a, 0] = in_source[a, k]

    _add_gradient(group.loadings, np.dot(in_reduced, factors.T), in_theta)
    _add_gradient(group.higher_order, np.dot(in_source, factors.T), in_theta)
    _add_gradient(group.disturbances, _in_covariance(in_source, disturbance_root), in_theta)
    _add_gradient(group.factor_intercepts, in_intercepts, in_theta)
    _add_gradient(group.uniquenesses, in_variances, in_theta)
    _add_gradient(group.residuals, _in_covariance(in_residual_root, residual_root), in_theta)
    return value


@kernel
def _with_fewest_factors(point: Values) -> Values:
    """The same μ and Σ from p factors, with uniquenesses that are a fair share of the variances."""
    covariance = np.dot(point.loadings, point.loadings.T)
    for j in range(len(covariance)):
        covariance[j, j] += point.uniquenesses[j]
    share, root = _split_residuals(covariance)
    uniquenesses = np.empty(len(covariance))
    for j in range(len(covariance)):
        uniquenesses[j] = share * covariance[j, j]
    return Values(root, uniquenesses, point.mean)


@kernel
def _matrix(entries: Entries, theta: Array) -> Array:
    matrix = np.empty((entries.offset.shape[0], entries.offset.shape[1]))
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            parameter = theta[entries.position[i, j]]
            matrix[i, j] = entries.offset[i, j] + entries.coefficient[i, j] * parameter
    return matrix


@kernel
def _add_gradient(entries: Entries, in_matrix: Array, in_theta: Array) -> None:
    for i in range(entries.offset.shape[0]):
        for j in range(entries.offset.shape[1]):
            if entries.coefficient[i, j] != 0:
                in_theta[entries.position[i, j]] += entries.coefficient[i, j] * in_matrix[i, j]


@kernel
def _source(disturbance_root: Array, factor_intercepts: Array) -> Array:
    """R = [[C, α], [0, 1]]."""
    k = len(disturbance_root)
    source = np.zeros((k + 1, k + 1))
    for a in range(k):
        for b in range(k):
            source[a, b] = disturbance_root[a, b]
        source[a, k] = factor_intercepts[a, 0]
    source[k, k] = 1
    return source


@kernel
def _total_effect(direct: Array, source: Array) -> Array:
    """(I − B)⁻¹R, by Gauss–Jordan elimination with pivoting. It is not finite if I − B is singular.

    Zeros are passed over, so a model with few paths costs little.
    """
    size = len(direct)
    system, total = np.empty((size, size)), source.copy()
    for a in range(size):
        for b in range(size):
            system[a, b] = -direct[a, b]
        system[a, a] += 1
    for c in range(size):
        pivot = c
        for a in range(c + 1, size):
            if abs(system[a, c]) > abs(system[pivot, c]):
                pivot = a
        if pivot != c:
            for b in range(size):
                system[c, b], system[pivot, b] = system[pivot, b], system[c, b]
                total[c, b], total[pivot, b] = total[pivot, b], total[c, b]
        for a in range(size):
            if a != c and system[a, c] != 0:
                multiple = system[a, c] / system[c, c]
                for b in range(size):
                    system[a, b] -= multiple * system[c, b]
                    total[a, b] -= multiple * total[c, b]
    for a in range(size):
        if system[a, a] != 1:
            for b in range(size):
                total[a, b] /= system[a, a]
    return total


@kernel
def _transposed(matrix: Array) -> Array:
    result = np.empty((len(matrix), len(matrix)))
    for a in range(len(matrix)):
        for b in range(len(matrix)):
            result[a, b] = matrix[b, a]
    return result


@kernel
def _split_residuals(covariance: Array) -> tuple[float, Array]:
    """The share for D, and L, in Θ = D + LLᵀ. Twice the share would do, so L is not singular."""
    share, last = 0.25, len(covariance) - 1
    for _ in range(MOST_HALVINGS):
        if last < 0 or cholesky(covariance, 2 * share)[last, last] > 0:
            break
        share /= 2
    return share, cholesky(covariance, share)


@kernel
def _in_covariance(in_root: Array, root: Array) -> Array:
    """The symmetric gradient G in LLᵀ, from that in all the entries of L, which is 2GL."""
    size = len(root)
    gradient = np.empty((size, size))
    for i in range(size):
        for j in range(size - 1, -1, -1):
            rest = in_root[i, j] / 2
            for c in range(j + 1, size):
                rest -= gradient[i, c] * root[c, j]
            gradient[i, j] = rest / root[j, j]
    return gradient
