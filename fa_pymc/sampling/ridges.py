"""Following a posterior's curved ridges, so that the sampler's coordinates can straighten them.

A ridge leaves the peak in a direction of little curvature. At each distance t that way, its crest
is the highest point of the slice at right angles. A spline through those points gives a shear,
`Bends`, after which the crest is a straight line. A shear is an exact change of variables however
poorly it follows the ridge.

Positions x are measured from the peak, in each parameter's standard deviation given the others.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.linalg import polar, qr

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.common import LowRankUpdate
from fa_pymc.sampling.kernels.constrained import Bends
from fa_pymc.sampling.peak import LogDensity, find_peak
from fa_pymc.sampling.transforms import inverse_root

RIDGE = 0.1  # the curvature below which a direction is followed: over three times the usual width
MOST_RIDGES = 8
DEPTH = 12  # in log density below the peak: no chain goes further along a ridge
MOST_STEPS = 40  # to either side of the peak
# A step is shortened if the crest is this many of its own widths off the line of the last two
# points. The spline between the points is several times nearer than that.
MOST_MISS = 1.0


class Ridges(NamedTuple):
    """The shear, and the posterior's standard deviation (r,) along each of its directions."""

    bends: Bends
    lengths: Array

    def whitening(self, curvature: Array, near_one: float) -> LowRankUpdate:
        """The whitening matrix: by the `curvature` across the ridges, and their lengths along."""
        along = self.bends.directions.T
        across = np.eye(len(along)) - along @ along.T
        left, right = inverse_root(across @ curvature @ across + along @ along.T, near_one)
        return LowRankUpdate(
            np.hstack([left, along * (self.lengths - 1)]), np.hstack([right, along])
        )


@dataclass(frozen=True, eq=False)
class _Slice:
    """A density on the points `origin` + `axes` z."""

    density: LogDensity
    origin: Array
    axes: Array

    @property
    def size(self) -> int:
        return self.axes.shape[1]

    def log_density(self, z: Array) -> tuple[float, Array]:
        value, gradient = self.density(self.origin + self.axes @ z)
        return value, gradient @ self.axes


def no_bends(size: int) -> Bends:
    return Bends(np.zeros((0, size)), np.arange(1), np.zeros(0), np.zeros((0, 4, size)))


def straighten(bends: Bends, x: Array) -> Array:
    """The shear's inverse, at x (..., q)."""
    for direction, first, end in zip(bends.directions, bends.first_pieces, bends.first_pieces[1:]):
        t = x @ direction
        piece = first + np.searchsorted(bends.knots[first + 1 : end], t, side="right")
        x = x - np.vecmat(
            (t - bends.knots[piece])[..., None] ** range(4), bends.coefficients[piece]
        )
    return x


def follow_ridges(
    density: LogDensity, peak: Array, spreads: Array, curvature: Array
) -> Ridges | None:
    """The ridges of a density whose argument is `peak` + `spreads` ∘ x, with a `curvature` in x."""
    values, vectors = np.linalg.eigh(curvature)
    n_ridges = min(int(np.sum(values < RIDGE)), MOST_RIDGES, len(values) - 1)
    if not n_ridges:
        return None
    directions = _apart(vectors[:, :n_ridges]).T
    across = vectors[:, n_ridges:] / np.sqrt(np.maximum(values[n_ridges:], RIDGE))
    at_peak = _Slice(density, peak, spreads[:, None] * across)
    knots, coefficients, lengths = [], [], []
    for direction in directions:
        back, forth = (_crest(at_peak, spreads * direction, step) for step in (-1.0, 1.0))
        t, heights, *offsets = np.vstack([back[:0:-1], forth]).T
        if len(t) < 3:
            return None
        spline = CubicSpline(t, np.transpose(offsets) @ across.T, bc_type="natural")
        # Beyond its ends the crest goes straight on.
        before, after = (
            [spline(end), spline(end, 1), *np.zeros((2, len(peak)))] for end in t[[0, -1]]
        )
        coefficients += [before, *spline.c[::-1].transpose(1, 0, 2), after]
        knots.append(np.append(t[0], t))
        weights = np.exp(heights - heights.max()) * np.gradient(t)
        lengths.append(np.sqrt(np.cov(t, aweights=weights, ddof=0)))
    first_pieces = np.cumsum([0, *map(len, knots)])
    bends = Bends(directions, first_pieces, np.concatenate(knots), np.array(coefficients))
    return Ridges(bends, np.maximum(lengths, 1))


def _apart(vectors: Array) -> Array:
    """An orthonormal basis of the same span, which mixes no ridges that share no parameter."""
    pivots = qr(vectors.T, mode="r", pivoting=True)[1][: vectors.shape[1]]
    return vectors @ polar(vectors[pivots].T)[0]


def _crest(at_peak: _Slice, direction: Array, step: float) -> Array:
    """A row for each point to one side: its t, its height, and its z in the slice."""
    points = [
        np.append([0, at_peak.log_density(np.zeros(at_peak.size))[0]], np.zeros(at_peak.size))
    ]
    slope = np.zeros(at_peak.size)
    for _ in range(MOST_STEPS):
        progress.tick()
        t, guess = points[-1][0] + step, points[-1][2:] + step * slope
        own = _Slice(at_peak.density, at_peak.origin + t * direction, at_peak.axes)
        is_proper = np.isfinite(own.log_density(guess)[0])
        z = find_peak(own.log_density, guess) if is_proper else guess
        miss = np.linalg.norm(z - guess)
        if not is_proper or miss > MOST_MISS:
            step /= 2
            continue
        slope = (z - points[-1][2:]) / step
        points.append(np.append([t, own.log_density(z)[0]], z))
        if points[-1][1] < points[0][1] - DEPTH:
            break
        if miss < MOST_MISS / 3:
            step *= 1.7
    return np.array(points)
