"""The checks of a density that NUTS is given, in whatever coordinates z it has.

Its value must be the witness's, plus the log Jacobian of the map from z to the parameters. There
is no second formula for its gradient or for that Jacobian, so finite differences stand in.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.workflow.verification.comparison import Findings, worst
from fa_pymc.workflow.verification.witness import Testimony

N_POINTS = 3
SPREAD = 0.3  # of the z that are tried, in the coordinates' own standard deviations
STEP = 1e-3  # of the differences, in the same units
# A difference of two values is good to about 1e-15 of them over STEP. So that this stays below the
# tolerance, a gradient counts as being at least this share of the value.
LEAST_SLOPE = 1e-5
MOST_COORDINATES = 600  # with more, the Jacobian is too large to take by differences


@dataclass(frozen=True)
class SamplerDensity:
    """A sampler's density, and what it should be. All are functions of z (size,).

    `log_volume` is the log Jacobian up to a constant, from `jacobian_by_differences`.
    """

    size: int
    log_density: Callable[[Array], tuple[float, Array]]
    log_jacobian: Callable[[Array], float]
    witness: Callable[[Array], Testimony]
    log_volume: Callable[[Array], float]


def check_sampler(density: SamplerDensity, rng: np.random.Generator) -> Findings:
    points = SPREAD * rng.standard_normal((N_POINTS, density.size))
    value_errors = [
        density.witness(z).error_of(density.log_density(z)[0] - density.log_jacobian(z))
        for z in points
    ]
    derivatives = {"gradient": worst([_slope_error(density, z, rng) for z in points])}
    if density.size <= MOST_COORDINATES:
        constants = [density.log_jacobian(z) - density.log_volume(z) for z in points]
        derivatives["Jacobian"] = worst([np.ptp(constants)])
    return Findings(values={"the sampler": worst(value_errors)}, derivatives=derivatives)


def jacobian_by_differences(function: Callable[[Array], Array], z: Array) -> Array:
    """The change (size, m) per unit of each coordinate, in a `function` that takes batches."""
    steps = STEP * np.eye(len(z))
    return _five_point(lambda multiple: function(z + multiple * steps))


def _slope_error(density: SamplerDensity, z: Array, rng: np.random.Generator) -> float:
    """Along a random direction, relative to the gradient's length.

    The differences are the witness's. Where a uniqueness is fixed at zero the sampler's own value
    loses a few digits, which do NUTS no harm but would swamp a difference.
    """

    def after_steps(multiple: int) -> float:
        moved = z + multiple * STEP * direction
        return density.witness(moved).value + density.log_jacobian(moved)

    direction = rng.standard_normal(density.size)
    direction /= np.linalg.norm(direction)
    value, gradient = density.log_density(z)
    slope = _five_point(after_steps)
    size = max(float(np.linalg.norm(gradient)), LEAST_SLOPE * abs(value))
    return float(abs(gradient @ direction - slope) / size)


def _five_point[T: (float, Array)](after_steps: Callable[[int], T]) -> T:
    """The central difference whose error is of fourth order in STEP."""
    near, far = after_steps(1) - after_steps(-1), after_steps(2) - after_steps(-2)
    return (8 * near - far) / (12 * STEP)
