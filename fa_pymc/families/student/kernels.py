"""The t posteriors: a Gaussian density's coordinates and priors, and log ν as a last z."""

import math
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels import constrained, exploratory
from fa_pymc.sampling.kernels.compiler import SUCCESS, hand_over, kernel
from fa_pymc.sampling.kernels.groups import group_log_likelihood
from fa_pymc.sampling.kernels.likelihood import Rows
from fa_pymc.sampling.kernels.student_likelihood import StudentRows, student_log_likelihood

_exploratory_outputs = kernel(exploratory.parameters)
_constrained_outputs = kernel(constrained.parameters)


class Tails(NamedTuple):
    """log ν = `center` + `scale` z, and ν has the prior Gamma(`shape`, `rate`).

    `n_free` is 1; or 0 if the model fixes ν, which then has no z and no prior.
    """

    n_free: int
    center: float
    scale: float
    shape: float
    rate: float


class Inputs(NamedTuple):
    normal: Any  # the Gaussian density's own; its rows go unused
    rows: list[Rows]  # of each group
    tails: Tails


def exploratory_density(
    size: int, z: Any, gradient_out: Any, value_out: Any, inputs_pointer: Any
) -> int:
    inputs = inputs_pointer[0]
    normal, n_normal = inputs.normal, np.int64(size) - inputs.tails.n_free
    student = StudentRows(inputs.rows[0], _nu(inputs.tails, z, size), np.zeros(1))
    mapped = exploratory.to_point(normal.coordinates, z)
    value, gradient = student_log_likelihood(student, mapped.point)
    value += exploratory.log_prior(normal, mapped.point, gradient) + mapped.log_jacobian
    in_z = exploratory.pull_back(normal.coordinates, mapped, gradient, n_normal)
    return _hand_over(
        inputs.tails, student.nu, student.in_log_nu[0], value, in_z, value_out, gradient_out
    )


def constrained_density(
    size: int, z: Any, gradient_out: Any, value_out: Any, inputs_pointer: Any
) -> int:
    inputs = inputs_pointer[0]
    normal, nu, in_log_nu = inputs.normal, _nu(inputs.tails, z, size), np.zeros(1)
    mapped = constrained.to_theta(normal.coordinates, normal.lkj_eta, z)
    theta, in_theta = mapped.theta, np.zeros(len(mapped.theta))
    value = mapped.log_jacobian + mapped.log_lkj
    for g in range(len(normal.groups)):
        student = StudentRows(inputs.rows[g], nu, in_log_nu)
        value += group_log_likelihood(normal.groups[g], theta, in_theta, student)
    value += constrained.log_prior(normal, theta, in_theta)
    in_z = constrained.pull_back(normal.coordinates, normal.lkj_eta, mapped, in_theta)
    return _hand_over(inputs.tails, nu, in_log_nu[0], value, in_z, value_out, gradient_out)


def exploratory_parameters(
    size: int, n_outputs: int, z: Any, outputs: Any, inputs_pointer: Any
) -> int:
    inputs = inputs_pointer[0]
    n_free = inputs.tails.n_free
    _exploratory_outputs(size - n_free, n_outputs - n_free, z, outputs, (inputs.normal,))
    return _insert_nu(inputs.tails, _nu(inputs.tails, z, size), outputs, np.int64(n_outputs))


def constrained_parameters(
    size: int, n_outputs: int, z: Any, outputs: Any, inputs_pointer: Any
) -> int:
    inputs = inputs_pointer[0]
    n_free = inputs.tails.n_free
    _constrained_outputs(size - n_free, n_outputs - n_free, z, outputs, (inputs.normal,))
    return _insert_nu(inputs.tails, _nu(inputs.tails, z, size), outputs, np.int64(n_outputs))


@kernel
def _nu(tails: Tails, z: Any, size: int) -> float:
    shift = tails.scale * z[np.int64(size) - 1] if tails.n_free else 0.0
    return math.exp(tails.center + shift)


@kernel
def _hand_over(
    tails: Tails,
    nu: float,
    in_log_nu: float,
    value: float,
    in_z: Array,
    value_out: Any,
    gradient_out: Any,
) -> int:
    """With ν's prior and Jacobian in the value, and its entry after the rest of the gradient."""
    if tails.n_free:
        value += tails.shape * math.log(tails.rate * nu) - tails.rate * nu
        value += math.log(tails.scale) - math.lgamma(tails.shape)
        gradient_out[len(in_z)] = tails.scale * (in_log_nu + tails.shape - tails.rate * nu)
    return hand_over(value, in_z, value_out, gradient_out)


@kernel
def _insert_nu(tails: Tails, nu: float, outputs: Any, n_outputs: int) -> int:
    """End θ with 1/ν, if that is free. The log-Jacobian stays last."""
    if tails.n_free:
        outputs[n_outputs - 1] = outputs[n_outputs - 2] + math.log(tails.scale * nu)
        outputs[n_outputs - 2] = 1 / nu
    return SUCCESS
