"""The density of an ordinal model's parameters, given its latent responses and thresholds.

Given the responses, their unit and origin are as well known as a continuous column's. Chains would
therefore move them only in tiny steps if the model held them fixed. So the responses have a
*working* unit and origin, which are drawn with the parameters and divided out afterward (Liu and
Wu, 1999). A prior keeps these near 1 and 0, and has no bearing on what is left.

The density's argument z has these parts, of which the first three are its coordinates x.

    y        θ in the working units, made unbounded as in `sampling/table_coordinates.py`
    hidden   for each hidden unit, its first response's residual variance in it, made unbounded
    origins  for each set of free thresholds, the working mean of its first response
    τ        the thresholds
    counts   (groups,), totals (groups, p) and products (groups, p, p) of the responses

It ends in enough zeros to be as long as what the density gives back: the gradient in x, and then
its *outputs*. Those are θ, each μ, each Σ⁻¹, and the means and variances of τ's prior.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray, njit

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.gibbs.model import Derived
from fa_pymc.sampling.kernels import constrained
from fa_pymc.sampling.kernels.common import to_variance
from fa_pymc.sampling.kernels.compiler import hand_over, kernel
from fa_pymc.sampling.kernels.constrained import Entries, Mapped, entry
from fa_pymc.sampling.kernels.likelihood import Values

# The priors' standard deviations for a working mean and for the log of a working unit. Both must be
# wide beside 1/√n, or they hold the chains back. But one mass matrix must serve for all the units.
ORIGIN_SPREAD, UNIT_SPREAD = 2.0, 0.15

# Each level of calls compiles all that lies below it anew, so the upper ones are written out.
in_place = njit(error_model="numpy", inline="always")


class Units(NamedTuple):
    """The hidden units, and the constants of `to_variance` for their coordinates."""

    firsts: Array  # responses
    positions: Array  # of their residual variances in θ
    scaled: Array  # with the next two: a place in θ, a unit, and that unit's power there
    scaled_by: Array
    powers: Array
    jacobian_powers: Array
    transition: Array
    lower: Array
    cap: Array


class ThresholdPrior(NamedTuple):
    """For each free cell, its place in τ, its response, and its share in its parameter's prior."""

    positions: Array
    responses: Array
    shares: Array
    size: int
    scale: float


class Inputs(NamedTuple):
    table: constrained.Inputs
    covariate_precisions: Array  # (groups, p, p), and 0 for other columns
    residual_variances: Entries  # (responses, 1)
    units: Units
    derived: Derived
    origin_of: Array  # (responses,): negative without one
    origin_firsts: Array
    thresholds: ThresholdPrior


class _Moments(NamedTuple):
    """Each group's μ (groups, p) and Σ (groups, p, p), or a gradient in them."""

    mean: Array
    covariance: Array


class _State(NamedTuple):
    """The model at z. `errors` (groups, p, p) takes the covariates' part out of each response."""

    mapped: Mapped
    moments: _Moments
    errors: Array
    variances: Array  # (responses,), given the covariates


def density(length: int, address: Any, results: Any, value_out: Any, inputs_pointer: Any) -> int:
    """The C function for the log density up to a constant, its gradient in x and its outputs."""
    inputs, z = inputs_pointer[0], carray(address, length)
    state, table, derived = _state_at(inputs, z), inputs.table, inputs.derived
    mapped, (n_groups, p) = state.mapped, state.moments.mean.shape
    q, n_units = len(mapped.theta), len(inputs.units.firsts)
    size = q + n_units + len(inputs.origin_firsts)
    in_x, in_theta, in_variances = np.zeros(size), np.zeros(q), np.zeros(n_groups * p)
    in_moments = _Moments(np.zeros((n_groups, p)), np.zeros((n_groups, p, p)))
    in_means, sums = in_moments.mean.reshape(n_groups * p), z[size + inputs.thresholds.size :]

    outputs = carray(results, length)[size:]
    at = _write(state.moments.mean.ravel(), outputs, _write(mapped.theta, outputs, 0))
    precisions, of_tau = outputs[at : at + n_groups * p * p], outputs[at + n_groups * p * p :]

    value = mapped.log_jacobian + mapped.log_lkj
    value += _log_likelihood(state.moments, sums, in_moments, precisions)
    value += _log_prior(inputs, mapped.theta, z[q:], in_theta, in_x[q:])
    value += _log_prior_of_thresholds(
        inputs.thresholds,
        inputs.residual_variances,
        mapped.theta,
        state.moments.mean.ravel(),
        z[size:],
        in_means,
        in_theta,
        of_tau,
    )
    for first in inputs.units.firsts:
        deviation = math.log(state.variances[first]) / (2 * UNIT_SPREAD)
        value -= deviation * deviation / 2
        in_variances[first] -= deviation / (2 * UNIT_SPREAD * state.variances[first])
    for response in range(n_groups * p):
        if inputs.origin_of[response] >= 0:
            in_x[q + n_units + inputs.origin_of[response]] += in_means[response]
    for o in range(len(inputs.origin_firsts)):
        at = q + n_units + o
        in_means[inputs.origin_firsts[o]] -= in_x[at]
        value -= (z[at] / ORIGIN_SPREAD) ** 2 / 2
        in_x[at] -= z[at] / ORIGIN_SPREAD**2

    # The second round passes the gradient in the derived variances on to what gives them.
    for _ in range(2 if len(derived.positions) else 1):
        _add_variance_gradient(state.errors, in_variances, in_moments.covariance)
        _moments(table.groups, mapped.theta, in_moments, in_theta)
        in_y = constrained.pull_back(table.coordinates, table.lkj_eta, mapped, in_theta.copy())
        _write(in_y, in_x, 0)
        in_moments = _Moments(np.zeros((n_groups, p)), np.zeros((n_groups, p, p)))
        in_variances = np.zeros(n_groups * p)
        for d in range(len(derived.positions)):
            in_variances[derived.responses[d]] -= in_y[derived.positions[d]]
            in_variances[derived.others[d]] += derived.ratios[d] * in_y[derived.positions[d]]
    return hand_over(value, in_x, value_out, results)


@in_place
def _state_at(inputs: Inputs, z: Array) -> _State:
    table, derived, given = inputs.table, inputs.derived, inputs.covariate_precisions
    (n_groups, p, _), q = given.shape, len(table.coordinates.center)
    y, nothing = z[:q].copy(), _Moments(np.zeros((n_groups, p)), np.zeros((n_groups, p, p)))
    for position in derived.positions:
        y[position] = 1
    is_complete = len(derived.positions) == 0
    while True:  # a first round finds the derived variances
        mapped = constrained.to_theta(table.coordinates, table.lkj_eta, y)
        moments = _moments(table.groups, mapped.theta, nothing, np.zeros(q))
        errors, variances = _given_covariates(moments.covariance, given)
        if is_complete:
            break
        for d in range(len(derived.positions)):
            wanted = derived.constants[d] + derived.ratios[d] * variances[derived.others[d]]
            y[derived.positions[d]] += wanted - variances[derived.responses[d]]
        is_complete = True
    means = moments.mean.reshape(n_groups * p)
    before, origins = means.copy(), z[q + len(inputs.units.firsts) :]
    for response in range(len(means)):
        o = inputs.origin_of[response]
        if o >= 0:
            means[response] += origins[o] - before[inputs.origin_firsts[o]]
    return _State(mapped, moments, errors, variances)


@kernel
def _given_covariates(covariances: Array, precisions: Array) -> tuple[Array, Array]:
    n_groups, p, _ = covariances.shape
    errors, variances = np.empty((n_groups, p, p)), np.zeros(n_groups * p)
    for g in range(n_groups):
        slopes = np.dot(covariances[g], precisions[g])
        for j in range(p):
            for i in range(p):
                errors[g, j, i] = (i == j) - slopes[j, i]
                variances[g * p + j] += errors[g, j, i] * covariances[g, j, i]
    return errors, variances


@in_place
def _moments(groups: Any, theta: Array, gradient: _Moments, in_theta: Array) -> _Moments:
    """The moments at θ. A `gradient` in them is added to `in_theta`."""
    found = _Moments(np.empty(gradient.mean.shape), np.empty(gradient.covariance.shape))
    for g in range(len(groups)):
        own = found.mean[g], found.covariance[g], gradient.mean[g], gradient.covariance[g]
        constrained.group_log_likelihood(groups[g], theta, in_theta, _exchange, own)
    return found


@kernel
def _exchange(own: Any, point: Values) -> tuple[float, Values]:
    """In place of a likelihood: writes out the point's μ and Σ, and takes in their gradient."""
    mean, covariance, in_mean, in_covariance = own
    in_loadings, in_uniquenesses = np.dot(in_covariance, point.loadings), np.empty(len(mean))
    _write(np.dot(point.loadings, point.loadings.T).ravel(), covariance.ravel(), 0)
    for j in range(len(mean)):
        mean[j], in_uniquenesses[j] = point.mean[j], in_covariance[j, j]
        covariance[j, j] += point.uniquenesses[j]
        for a in range(in_loadings.shape[1]):
            in_loadings[j, a] *= 2
    return 0.0, Values(in_loadings, in_uniquenesses, in_mean.copy())


@kernel
def _add_variance_gradient(errors: Array, in_variances: Array, in_covariance: Array) -> None:
    """A variance is eᵀΣe for its row e of `errors`, which minimises it."""
    n_groups, p, _ = errors.shape
    for g in range(n_groups):
        for j in range(p):
            for a in range(p):
                weight = in_variances[g * p + j] * errors[g, j, a]
                if weight != 0:
                    for b in range(p):
                        in_covariance[g, a, b] += weight * errors[g, j, b]


@kernel
def _log_likelihood(moments: _Moments, sums: Array, gradient: _Moments, precisions: Array) -> float:
    """For the `precisions` K = Σ⁻¹ and the scatter S about μ, the gradient is (KSK − nK)/2 in Σ."""
    (n_groups, p), value = moments.mean.shape, 0.0
    for g in range(n_groups):
        n, mean, totals = sums[g], moments.mean[g], sums[n_groups + g * p :]
        products, scatter = sums[n_groups * (1 + p) + g * p * p :], np.empty((p, p))
        precision, log_det = _inverse(moments.covariance[g])
        _write(precision.ravel(), precisions, g * p * p)
        value -= n * log_det / 2
        for i in range(p):
            for j in range(p):
                gap = totals[j] - n * mean[j]
                scatter[i, j] = products[i * p + j] - totals[i] * mean[j] - mean[i] * gap
                value -= precision[i, j] * scatter[i, j] / 2
                gradient.mean[g, i] += precision[i, j] * gap
        both = np.dot(precision, np.dot(scatter, precision))
        for i in range(p):
            for j in range(p):
                gradient.covariance[g, i, j] = (both[i, j] - n * precision[i, j]) / 2
    return value


@kernel
def _inverse(matrix: Array) -> tuple[Array, float]:
    """With the log determinant, which is NaN unless the matrix is positive definite."""
    size, log_det = len(matrix), 0.0
    inverse, pivots = matrix.copy(), np.empty(len(matrix))
    for c in range(size):  # Gauss–Jordan elimination in place
        pivot, inverse[c, c] = inverse[c, c], 1
        log_det += math.log(pivot)
        for j in range(size):
            pivots[j] = inverse[c, j] / pivot
        for i in range(size):
            multiple, inverse[i, c] = inverse[i, c], 0
            for j in range(size):
                inverse[i, j] -= multiple * pivots[j]
        for j in range(size):
            inverse[c, j] = pivots[j]
    return inverse, log_det


@in_place
def _log_prior(inputs: Inputs, theta: Array, z: Array, in_theta: Array, in_z: Array) -> float:
    """The table's prior in the hidden units, whose coordinates z begins with; and the Jacobian."""
    units, q, value = inputs.units, len(theta), 0.0
    n_units = len(units.firsts)
    log_units, slopes = np.empty(n_units), np.empty(n_units)
    for u in range(n_units):
        variance, slope, log_slope, in_z[u] = to_variance(
            z[u], units.transition[u], units.lower[u], units.cap[u]
        )
        log_units[u] = math.log(variance / theta[units.positions[u]]) / 2
        slopes[u] = slope / variance
        value += units.jacobian_powers[u] * log_units[u] + log_slope - math.log(variance)
    hidden, multipliers, in_hidden = np.empty(q), np.zeros(q), np.zeros(q)
    for s in range(len(units.scaled)):
        multipliers[units.scaled[s]] += units.powers[s] * log_units[units.scaled_by[s]]
    for i in range(q):
        multipliers[i] = math.exp(multipliers[i])
        hidden[i] = theta[i] * multipliers[i]
    value += constrained.log_prior(inputs.table, hidden, in_hidden)
    in_logs = units.jacobian_powers.copy()
    for i in range(q):
        in_theta[i] += in_hidden[i] * multipliers[i]
    for s in range(len(units.scaled)):
        i = units.scaled[s]
        in_logs[units.scaled_by[s]] += units.powers[s] * in_hidden[i] * hidden[i]
    for u in range(n_units):
        in_z[u] += (in_logs[u] / 2 - 1) * slopes[u]
        in_theta[units.positions[u]] -= in_logs[u] / (2 * theta[units.positions[u]])
    return value


@kernel
def _log_prior_of_thresholds(
    prior: ThresholdPrior,
    residuals: Entries,
    theta: Array,
    mean: Array,
    tau: Array,
    in_means: Array,
    in_theta: Array,
    outputs: Array,
) -> float:
    """The `outputs` are the means and the variances of the thresholds' priors."""
    means, variances, value = np.zeros(prior.size), np.zeros(prior.size), 0.0
    for c in range(len(prior.positions)):
        residual = entry(residuals, theta, prior.responses[c], 0)
        means[prior.positions[c]] += prior.shares[c] * mean[prior.responses[c]]
        variances[prior.positions[c]] += prior.shares[c] * math.log(residual)
    for i in range(prior.size):
        log_variance = variances[i] + 2 * math.log(prior.scale)
        variances[i] = math.exp(log_variance)
        value -= ((tau[i] - means[i]) ** 2 / variances[i] + log_variance) / 2
    _write(variances, outputs, _write(means, outputs, 0))
    for c in range(len(prior.positions)):
        i, response = prior.positions[c], prior.responses[c]
        gap, residual = tau[i] - means[i], entry(residuals, theta, response, 0)
        in_means[response] += prior.shares[c] * gap / variances[i]
        slope = prior.shares[c] * (gap * gap / variances[i] - 1) / (2 * residual)
        in_theta[residuals.position[response, 0]] += residuals.coefficient[response, 0] * slope
    return value


@kernel
def _write(values: Array, target: Array, start: int) -> int:
    """Copy them in from `start` on. Gives the place after the last."""
    for i in range(len(values)):
        target[start + i] = values[i]
    return start + len(values)
