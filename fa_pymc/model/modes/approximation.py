"""Laplace's approximation to a user's PyMC model, about the mode that `find_map` found.

The Gaussian is for the transformed variables, such as log ψ. Their density has the transforms'
Jacobians, which `find_map` leaves out, so its peak is sought anew from that mode.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.model.modes.find_map import MOST_ITERATIONS, NUDGE
from fa_pymc.model.modes.local_minimum import MOVES, Loss, Minimum, NoMinimum, find_minimum
from fa_pymc.model.modes.mode import Mode
from fa_pymc.model.sampler.modes import NEGLIGIBLE
from fa_pymc.sampling.peak import Gaussian, gaussian_at_peak

MOST_ROWS = 500  # a taller variable is likelier to hold observations, and its ΛΛᵀ is large


class Approximation(NamedTuple):
    """Draws (s, ...) by variable, their log importance ratios, and the modes that matter."""

    draws: dict[str, Array]
    log_ratios: Array
    n_modes: int


def approximate(mode: Mode, size: int, rng: np.random.Generator) -> Approximation:
    """Draws of the free variables and Deterministics. Refuses a mode that is flat."""
    if mode.flat_directions:
        raise ValueError(_why_flat(mode))
    try:
        peaks = [_peak_near(mode, known=[])]
    except NoMinimum as reason:
        raise ValueError(
            f"The posterior has no mode for a Laplace approximation: {reason}. Use pm.sample."
        ) from None
    gaussian, log_mass = _gaussian(mode, peaks[0])

    n_modes = 1
    for other in mode.others:
        try:
            if (peak := _peak_near(other, peaks)) in peaks:
                continue
            peaks.append(peak)
            shortfall = log_mass - _gaussian(other, peak)[1]
        except (NoMinimum, ValueError):  # with no Gaussian for its mass, its height must tell
            shortfall = mode.logp - other.logp
        n_modes += shortfall < NEGLIGIBLE

    z, log_ratios = gaussian.draw(size, rng)
    points = [mode.origin.flat.all_values(x) for x in peaks[0].x + peaks[0].spread * z]
    draws = {name: np.array([point[name] for point in points]) for name in mode.point}
    return Approximation(draws, log_ratios + np.log(peaks[0].spread).sum(), int(n_modes))


def _loss_with_jacobian(mode: Mode) -> Loss:
    def loss(x: Array) -> tuple[float, Array]:
        value, gradient = mode.origin.problem.loss(x)
        log_jacobian, its_gradient = mode.origin.flat.log_jacobian(x)
        return value - log_jacobian, gradient - its_gradient

    return loss


def _peak_near(mode: Mode, known: list[Minimum]) -> Minimum:
    problem = replace(mode.origin.problem, loss=_loss_with_jacobian(mode))
    return find_minimum(problem, mode.origin.minimum.x, MOST_ITERATIONS, known)


def _gaussian(mode: Mode, peak: Minimum) -> tuple[Gaussian, float]:
    """The Gaussian in z, where x = peak + spread × z; and the log of the mass that it gives x."""
    loss = _loss_with_jacobian(mode)

    def log_density(z: Array) -> tuple[float, Array]:
        value, gradient = loss(peak.x + peak.spread * z)
        return -value if np.isfinite(value) else -np.inf, -gradient * peak.spread

    gaussian = gaussian_at_peak(log_density, len(peak.x))
    return gaussian, gaussian.log_mass + np.log(peak.spread).sum()


def _why_flat(mode: Mode) -> str:
    n_flat, n_rotations = len(mode.flat_directions), _count_rotations(mode)
    sentences = [
        "This posterior has no normal approximation. At its mode it is flat in "
        f"{display.count(n_flat, 'direction')}, along {display.listing(mode.flat_entries)}."
    ]
    if n_rotations:
        sentences.append(
            f"The factors' rotation accounts for {n_rotations}. Fix the loadings above the "
            "diagonal at zero, or use laplace(data, n_factors), or use pm.sample and then align."
        )
    if n_flat > n_rotations:
        which = "each other direction" if n_rotations else "each direction"
        sentences.append(
            f"For {which}, fix a parameter or give it an informative prior. "
            "identify(find_map(model)) lists the parameters that each direction involves."
        )
    return " ".join(sentences)


def _count_rotations(mode: Mode) -> int:
    """The flat directions that move a matrix Λ, and leave ΛΛᵀ as it is.

    The matrices tried are the factor blocks' loadings, or in a model without one, its variables.
    """
    flat, minimum = mode.origin.flat, mode.origin.minimum

    def matrices(x: Array) -> list[Array]:
        return flat.block_loadings(x) or [
            np.nan_to_num(values.astype(float))
            for values in flat.all_values(x).values()
            if values.ndim >= 2 and values.size and values.shape[-2] <= MOST_ROWS
        ]

    nudges = NUDGE * minimum.spread * minimum.flat_axes.T
    ends = [(matrices(minimum.x + nudge), matrices(minimum.x - nudge)) for nudge in nudges]
    counts = [0]
    for i, loadings in enumerate(matrices(minimum.x)):
        lengths = np.linalg.norm(loadings, axis=-1, keepdims=True)
        lengths[lengths == 0] = 1
        changes = np.array([(ahead[i] - behind[i]) / lengths for ahead, behind in ends])
        _, sizes, basis = np.linalg.svd(changes.reshape(len(ends), -1), full_matrices=False)
        basis = basis[sizes > MOVES * max(sizes[0], MOVES * NUDGE)].reshape(-1, *loadings.shape)
        products = basis @ (loadings / lengths).mT
        in_covariance = (products + products.mT).reshape(len(basis), products[:1].size)
        counts.append(int(np.sum(np.linalg.svdvals(in_covariance) < MOVES)))
    return max(counts)
