"""Random variates that NumPy's generators lack in compiled code, or give too slowly."""

import math

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import kernel

TAIL = 0.4  # beyond this, exponential proposals are accepted more often than normal ones
NARROW = 2.0  # an interval about zero that is narrower takes uniform proposals

# The constants of the generator SplitMix64 (Steele, Lea and Flood, 2014).
INCREMENT = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
FRACTION_BITS = 52  # of a float, below its exponent
BITS_OF_ONE, BITS_OF_ROOT_HALF = np.array([1, math.sqrt(0.5)]).view(np.int64).tolist()
# log m = 2 atanh s = 2 (s + s³/3 + …) for s = (m − 1)/(m + 1). These terms give all its digits.
ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))


@kernel
def truncated_normal(lower: float, upper: float, rng: np.random.Generator) -> float:
    """A standard normal draw between these bounds, by rejection sampling (Robert, 1995)."""
    sign = 1.0
    if lower + upper < 0:
        lower, upper, sign = -upper, -lower, -1.0
    nearest, width = max(lower, 0.0), upper - lower
    if width * (1 + nearest) < NARROW:
        while True:
            x = lower + width * rng.random()
            if 2 * rng.standard_exponential() > x * x - nearest * nearest:
                return sign * x
    if lower > TAIL:
        rate = (lower + math.sqrt(lower * lower + 4)) / 2
        while True:
            x = lower + rng.standard_exponential() / rate
            if x < upper and 2 * rng.standard_exponential() > (x - rate) ** 2:
                return sign * x
    while True:
        x = rng.standard_normal()
        if lower > 0:
            x = abs(x)
        if lower < x < upper:
            return sign * x


@kernel
def uniforms(size: int, rng: np.random.Generator) -> Array:
    """Uniform draws in (0, 1), from a stream that `rng` seeds.

    A Generator gives one number at a time. Here none depends on the one before, so the processor
    works on several at once.
    """
    seed, found = np.uint64(rng.random() * 2.0**64), np.empty(size)
    for i in range(size):
        bits = seed + np.uint64(i) * INCREMENT
        bits = (bits ^ (bits >> np.uint64(30))) * MULTIPLIERS[0]
        bits = (bits ^ (bits >> np.uint64(27))) * MULTIPLIERS[1]
        fraction = np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(64 - FRACTION_BITS))
        found[i] = np.int64(BITS_OF_ONE | fraction).view(np.float64) - (1 - 2.0**-53)
    return found


@kernel
def exponentials(size: int, rng: np.random.Generator) -> Array:
    """Exponential draws −log u, by a series, since `math.log` would take one number at a time."""
    found = uniforms(size, rng)
    for i in range(size):
        bits = np.float64(found[i]).view(np.int64)
        power = (bits - BITS_OF_ROOT_HALF) >> FRACTION_BITS  # u = 2^power m, with √½ ≤ m < √2
        m = np.int64(bits - (power << FRACTION_BITS)).view(np.float64)
        s, series = (m - 1) / (m + 1), 0.0
        for coefficient in ATANH_SERIES:
            series = series * (s * s) + coefficient
        found[i] = -np.int32(power) * math.log(2) - s * series
    return found
