"""Any prior on single values, held as polynomial pieces of its log density.

The pieces agree with the density to about ten digits. They are plain numbers, so the solvers and
the compiled sampler take them without PyMC, and a saved file holds them without any code.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, polynomial
from scipy.special import expit

from fa_pymc.data.arrays import Array, Names, positions

type LogDensity = Callable[[Array], Array]  # of each value, (n, m) → (n, m)

DEGREE = 11  # enough for exp(t) to rounding on a piece of length 1
REACH = 36  # of t: values from 2e-16 to 4e15. Beyond the pieces, the log density is linear in t.
NEAREST = 1e-8  # the pieces end this near to a bound, relatively, before rounding swamps the gap
TOLERANCE, ROUNDING = 1e-10, 1e-14  # relative errors of a piece, and of a value's gap to a bound
SHORTEST_PIECE, MOST_PIECES = 1e-9, 20_000  # pieces are halved toward a kink or a jump
N_KNOTS = 2**14  # of the grids on which the support is sought and the density is integrated
N_BISECTIONS = 56  # which narrow a step of those grids to rounding
TINY = 1e-100  # a bound this near to 0 is 0
OVERFLOWING = 1e100  # the pieces end where the log density has fallen this far
REMOTE = 200  # spreads, and fall in log density: exp overflows at 709 of a logistic's scales
NEGLIGIBLE = 40  # a fall in log density beyond which nothing is integrated
ARRAYS = ("lower", "upper", "edges", "coefficients")
SHOWN_LEVELS = (0.05, 0.5, 0.95)
SAME_LOG_DENSITY = 1e-7  # a prior that differs by less at opposite values is symmetric


@dataclass(frozen=True, eq=False, repr=False)
class Tabulated:
    """Independent values between `lower` and `upper`, with one density for all or one for each.

    Each log density is a polynomial in t = `unbounded(value)` between neighbouring `edges`. If
    `lower` is −∞, then `upper` is ∞ and there is one density.
    """

    label: str
    lower: Array  # (m,), where m is 1 or the number of values
    upper: Array
    edges: Array  # (pieces + 1,)
    coefficients: Array  # (m, pieces, DEGREE + 1), of powers of the place in a piece, in [−1, 1]
    names: Names | None = None  # of the m variables, once they are known
    source: Any = field(default=None)  # the PyMC distribution, which is neither saved nor pickled

    @property
    def support(self) -> tuple[Array, Array]:
        return self.lower, self.upper

    def log_densities(self, values: Array) -> Array:
        inside = (values > self.lower) & (values < self.upper)
        t = unbounded(np.where(inside, values, bounded(0.0, *self.support)), *self.support)
        return np.where(inside, self._in_t(t)[0], -np.inf)

    def log_density(self, values: Array) -> Array:
        return self.log_densities(values).sum(axis=-1)

    def gradient(self, values: Array) -> Array:
        _, slope, _ = self._in_t(unbounded(values, *self.support))
        return slope * _derivatives_of_t(values, *self.support)[0]

    def curvature(self, values: Array) -> Array:
        _, slope, bend = self._in_t(unbounded(values, *self.support))
        first, second = _derivatives_of_t(values, *self.support)
        return np.diag(-bend * first**2 - slope * second)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        """Random values, by the inverse of the distribution function."""
        (t, cumulative), draws = self._distribution_function, rng.random(shape)
        for j, own in enumerate(self._densities(shape[-1])):
            draws[..., j] = np.interp(draws[..., j], cumulative[:, own], t[:, own])
        return bounded(draws, *self.support)

    def take(self, chosen: Array) -> "Tabulated":
        if len(self.lower) == 1 or np.array_equal(chosen, np.arange(len(self.lower))):
            return self
        lower, upper = self.lower[chosen], self.upper[chosen]
        return Tabulated(self.label, lower, upper, self.edges, self.coefficients[chosen])

    def matched(self, names: Names) -> "Tabulated":
        """The prior for these variables, matched by position at first, and by name from then on."""
        if len(self.lower) == 1:
            return self
        if self.names is not None:
            return replace(self.take(positions(self.names, names, "uniquenesses")), names=names)
        if len(self.lower) != len(names):
            raise ValueError(
                f"uniquenesses must be one distribution, or one for each of the model's "
                f"{len(names)} variables; got {len(self.lower)}."
            )
        return replace(self, names=names)

    def of_unbounded(self) -> "Tabulated":
        """The prior with t's density in place of the value's, so zero at both bounds."""

        def of_t(values: Array) -> Array:
            return self._log_density_of_t(unbounded(values, *self.support))

        coefficients, _ = _fit_pieces(of_t, self.edges, *self.support)
        return replace(self, coefficients=coefficients, source=None)

    def to_pymc(self, name: str, **options: Any) -> Any:
        """A variable of the current model: the user's distribution if at hand, or its pieces."""
        import pymc as pm
        import pytensor
        import pytensor.tensor as pt
        from pymc.distributions.shape_utils import change_dist_size

        model = pm.modelcontext(None)
        size = len(model.coords[options["dims"]])
        transform = pm.distributions.transforms.Interval(bounds_fn=lambda *_: self.support)
        if not self.lower.any() and np.isinf(self.upper).all():
            transform = pm.distributions.transforms.log
        if self.source is not None and self.source.dtype == pytensor.config.floatX:
            variable = change_dist_size(self.source, (size,))
            return model.register_rv(variable, name, **options, default_transform=transform)
        return pm.CustomDist(
            name,
            logp=lambda value: _graph_of_log_density(self, value),
            random=lambda rng, size: self.draw(rng, tuple(size)),
            support_point=lambda rv, size: pt.full(size, bounded(0.0, *self.support)),
            **options,
            default_transform=transform,
        )

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).tolist() for name in ARRAYS}
        return {"label": self.label, "names": self.names, **arrays}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Tabulated":
        arrays = {name: np.array(saved[name], dtype=float) for name in ARRAYS}
        names = None if saved["names"] is None else tuple(saved["names"])
        return cls(label=saved["label"], names=names, source=None, **arrays)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("label", "names", *ARRAYS)}

    def __repr__(self) -> str:
        if len(self.lower) > 1:
            return f"{self.label} (one for each variable)"
        return _summary(self.label, self.quantiles(SHOWN_LEVELS), digits=2)

    def quantiles(self, levels: Any) -> Array:
        """The quantiles of the first density; NaN beyond the pieces."""
        t, cumulative = self._distribution_function
        found = np.interp(levels, cumulative[:, 0], t[:, 0], left=np.nan, right=np.nan)
        return bounded(found, self.lower[:1], self.upper[:1])

    def _densities(self, n_values: int) -> Array:
        """Which of the m densities each value has."""
        return np.broadcast_to(np.arange(len(self.lower)), n_values)

    def _in_t(self, t: Array) -> tuple[Array, Array, Array]:
        """The log density at t (..., m), and its first and second derivatives in t."""
        within = t.clip(self.edges[0], self.edges[-1])
        piece = np.searchsorted(self.edges[1:-1], within)
        half = (self.edges[piece + 1] - self.edges[piece]) / 2
        place = (within - self.edges[piece]) / half - 1
        densities = self._densities(t.shape[-1])
        rows: Any = (self.coefficients[densities, piece, power] for power in range(DEGREE, -1, -1))
        if t.size == 1:  # as for a term in a solver: Python's floats are then much quicker
            place, rows = place.item(), self.coefficients[0, piece.item(), ::-1].tolist()
        value: Any = 0.0
        slope = bend = value
        for coefficient in rows:  # Horner's rule
            bend, slope = bend * place + 2 * slope, slope * place + value
            value = value * place + coefficient
        slope, bend = slope / half, np.where(t == within, bend / half**2, 0)
        return value + slope * (t - within), slope, bend

    def _log_density_of_t(self, t: Array) -> Array:
        return self._in_t(t)[0] + log_jacobian(t, *self.support)

    @cached_property
    def _masses(self) -> tuple[Array, Array]:
        """A grid of t (n, m) over the bulk, and the mass below, between and above its knots."""
        ends = np.outer(self.edges[[0, -1]], np.ones(len(self.lower)))
        t = np.linspace(ends[0], ends[1], N_KNOTS)
        heights, step = self._log_density_of_t(t), t[1] - t[0]
        bulk = np.where(heights > heights.max(axis=0) - NEGLIGIBLE, t, np.nan)
        t = np.linspace(np.nanmin(bulk, axis=0) - step, np.nanmax(bulk, axis=0) + step, N_KNOTS)
        between = np.exp(self._log_density_of_t((t[1:] + t[:-1]) / 2)) * (t[1] - t[0])
        # Beyond the pieces the density of t is exponential, and has an integral if it falls.
        at_ends = self._log_density_of_t(ends)
        falls = at_ends - self._log_density_of_t(ends + np.array([[-1], [1]]))
        tails = np.divide(np.exp(at_ends), falls, out=np.full_like(ends, np.inf), where=falls > 0)
        return t, np.vstack([tails[0], between, tails[1]])

    @cached_property
    def _distribution_function(self) -> tuple[Array, Array]:
        t, masses = self._masses
        return t, np.cumsum(masses[:-1], axis=0) / masses.sum(axis=0)

    @property
    def deepest_valley(self) -> float:
        """How far the log density of t falls between two peaks, below the lower of them."""
        heights = self._log_density_of_t(self._masses[0])
        heights = np.maximum(heights, heights.max(axis=0) - NEGLIGIBLE)
        highest_before = np.maximum.accumulate(heights)
        highest_after = np.maximum.accumulate(heights[::-1])[::-1]
        return float(np.max(np.minimum(highest_before, highest_after) - heights))

    @property
    def is_proper(self) -> bool:
        """Whether each density integrates to 1, as far as a grid and the tails' slopes can tell."""
        masses = self._masses[1]
        total, on_grid = masses.sum(axis=0), masses[1:-1].sum(axis=0)
        return bool((np.isfinite(total) & (total > 0.99) & (on_grid < 1.01)).all())


@dataclass(frozen=True, eq=False, repr=False)
class Rescaled:
    """The prior of `location + scale × w`, where each w has the prior `base`.

    A term's own prior is one, with a `Tabulated` base; `source` is then the PyMC distribution
    that it was made from, which is neither saved nor pickled.
    """

    base: Any
    location: float = 0.0
    scale: float = 1.0  # it may be negative
    source: Any = field(default=None)

    @property
    def support(self) -> tuple[float, float]:
        lower, upper = sorted(self.location + self.scale * np.ravel(self.base.support))
        return float(lower), float(upper)

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether a value and its negative are equally likely."""
        values = self.quantiles(np.linspace(0.001, 0.999, 200))[:, None]
        gaps = self.log_density(values) - self.log_density(-values)
        return bool((np.abs(gaps[np.isfinite(values[:, 0])]) < SAME_LOG_DENSITY).all())

    def moved(self, shift: float, multiplier: float) -> "Rescaled":
        """The prior of `shift + multiplier × value`."""
        return Rescaled(self.base, shift + multiplier * self.location, multiplier * self.scale)

    def quantiles(self, levels: Any) -> Array:
        levels = np.asarray(levels) if self.scale > 0 else 1 - np.asarray(levels)
        return self.location + self.scale * self.base.quantiles(levels)

    def log_density(self, values: Array) -> Array:
        of_base = self.base.log_density((values - self.location) / self.scale)
        return of_base - values.shape[-1] * np.log(abs(self.scale))

    def gradient(self, values: Array) -> Array:
        return self.base.gradient((values - self.location) / self.scale) / self.scale

    def curvature(self, values: Array) -> Array:
        return self.base.curvature((values - self.location) / self.scale) / self.scale**2

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.location + self.scale * self.base.draw(rng, shape)

    def take(self, chosen: Array) -> "Rescaled":
        return self

    def of_unbounded(self) -> "Rescaled":
        """The prior with its density made to fall to zero at any bound."""
        if np.isinf(self.support).all():
            return self
        return Rescaled(self.base.of_unbounded(), self.location, self.scale)

    def distribution(self) -> Any:
        """The prior as a scalar `.dist()`: a copy of the user's if at hand, or else its pieces."""
        import pymc as pm
        import pytensor
        import pytensor.tensor as pt
        from pymc.distributions.shape_utils import change_dist_size

        if self.source is not None and self.source.dtype == pytensor.config.floatX:
            return change_dist_size(self.source, ())

        def logp(value: Any) -> Any:
            w = ((value - self.location) / self.scale)[..., None]
            return _graph_of_log_density(self.base, w)[..., 0] - np.log(abs(self.scale))

        return pm.CustomDist.dist(
            logp=logp,
            random=lambda rng, size: self.draw(rng, (*(() if size is None else size), 1))[..., 0],
            support_point=lambda rv, size: pt.full_like(rv, self.quantiles([0.5])[0]),
        )

    def to_pymc(self, name: str, **options: Any) -> Any:
        """A scalar variable of the current model."""
        import pymc as pm

        ends = [None if np.isinf(end) else end for end in self.support]
        transform = None if ends == [None, None] else pm.distributions.transforms.Interval(*ends)
        model = pm.modelcontext(None)
        return model.register_rv(self.distribution(), name, **options, default_transform=transform)

    def to_dict(self) -> dict[str, Any]:
        return {"base": self.base.to_dict(), "location": self.location, "scale": self.scale}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Rescaled":
        return cls(Tabulated.from_dict(saved["base"]), saved["location"], saved["scale"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("base", "location", "scale")}

    def __repr__(self) -> str:
        quantiles = self.quantiles(SHOWN_LEVELS)
        # The grid leaves a median of 0 a little off it.
        is_zero = np.abs(quantiles) < 1e-5 * np.ptp(quantiles)
        return _summary(self.base.label, np.where(is_zero, 0, quantiles), digits=3)


def _summary(label: str, quantiles: Array, digits: int) -> str:
    if np.isnan(quantiles).any():
        return f"{label} (over 5% of it too extreme to tabulate)"
    low, median, high = (f"{value:.{digits}g}" for value in quantiles)
    return f"{label} (median {median}, 90% from {low} to {high})"


def unbounded(values: Array, lower: Array, upper: Array) -> Array:
    """t = log(value − lower) − log(upper − value), without the second term if upper is ∞.

    With no bound at all it is asinh(value), which is likewise a logarithm in the tails.
    """
    if np.isinf(lower).all():
        return np.arcsinh(values)
    return np.log(values - lower) - np.log(np.where(np.isinf(upper), 1, upper - values))


def bounded(t: Any, lower: Array, upper: Array) -> Array:
    """The inverse of `unbounded`."""
    if np.isinf(lower).all():
        return np.sinh(t + np.zeros_like(lower))
    return lower + np.where(np.isinf(upper), np.exp(t), _widths(lower, upper) * expit(t))


def log_jacobian(t: Array, lower: Array, upper: Array) -> Array:
    """log d(value)/dt."""
    if np.isinf(lower).all():
        return np.logaddexp(t, -t) - np.log(2)
    return t + np.where(np.isinf(upper), 0, np.log(_widths(lower, upper)) - 2 * np.logaddexp(0, t))


def _derivatives_of_t(values: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """The first and second derivatives of `unbounded`."""
    if np.isinf(lower).all():
        return (1 + values**2) ** -0.5, -values * (1 + values**2) ** -1.5
    below, above = 1 / (values - lower), 1 / (upper - values)
    return below + above, above**2 - below**2


def tabulate(log_density: LogDensity, size: int, label: str) -> Tabulated:
    """The prior of variances, from `size` log densities that are −∞ outside their support."""
    grid = np.exp(np.linspace(-REACH, REACH, N_KNOTS))
    if np.isfinite(log_density(-np.outer(grid, np.ones(size)))).any():
        raise ValueError(
            f"A prior on variances must be positive, and {label} is not. Use one such as "
            "pm.HalfNormal or pm.InverseGamma, or pm.Truncated.dist(…, lower=0)."
        )
    lower, upper = _support(log_density, grid, size, label)
    return _tabulate_between(log_density, np.maximum(lower, 0), upper, label)


def tabulate_anywhere(
    log_density: LogDensity, center: float, spread: float, label: str
) -> Rescaled:
    """One log density on any interval, whose bulk is about `spread` wide and near `center`."""
    grid = center + spread * np.sinh(np.linspace(-REACH, REACH, N_KNOTS + 1))
    lower, upper = _support(log_density, np.union1d(grid, [-TINY, 0, TINY]), 1, label)
    ends = np.array([lower, upper])
    ends[np.abs(ends) <= TINY] = 0
    # Where a formula only overflows, as Gumbel's and the logistic's do, there is no bound.
    heights = log_density(ends + (center - ends.clip(grid[0], grid[-1])) / 100)
    is_remote = (ends != 0) & (np.abs(ends - center) > REMOTE * spread)
    is_open = (heights < -OVERFLOWING) | (is_remote & (heights < -REMOTE))
    lower, upper = np.where(is_open, [[-np.inf], [np.inf]], ends)
    location, scale = 0.0, 1.0
    if np.isinf(lower) and np.isinf(upper):
        location, scale = center, spread
    elif np.isinf(lower):
        scale, lower, upper = -1.0, -upper, -lower

    def of_base(w: Array) -> Array:
        return log_density(location + scale * w) + np.log(abs(scale))

    return Rescaled(_tabulate_between(of_base, lower, upper, label), location, scale)


def _tabulate_between(log_density: LogDensity, lower: Array, upper: Array, label: str) -> Tabulated:
    first, last = -REACH, REACH
    if np.isfinite(lower).all():
        widths, size = _widths(lower, upper), np.maximum(np.abs(lower), np.abs(upper))
        first = np.log(np.maximum(NEAREST * np.abs(lower) / widths, np.exp(-REACH))).max()
        last = -np.log(np.where(np.isinf(upper), np.exp(-REACH), NEAREST * size / widths)).max()
    t = np.linspace(first, last, N_KNOTS)
    t = t[(log_density(bounded(t[:, None], lower, upper)) > -OVERFLOWING).all(axis=1)]
    first, last = t[[0, -1]] if len(t) > 1 else (first, last)
    edges = np.linspace(first, last, int(np.ceil(last - first)) + 1)
    while len(edges) <= MOST_PIECES:
        coefficients, is_close = _fit_pieces(log_density, edges, lower, upper)
        to_halve = ~is_close & (np.diff(edges) > SHORTEST_PIECE)
        if not np.isfinite(coefficients).all():
            break
        if not to_halve.any():
            return Tabulated(label, lower, upper, edges, coefficients)
        edges = np.union1d(edges, ((edges[1:] + edges[:-1]) / 2)[to_halve])
    raise ValueError(
        f"The log density of {label} is too irregular to approximate. Choose a smoother prior."
    )


def _widths(lower: Array, upper: Array) -> Array:
    return np.where(np.isinf(upper), 1, upper - lower)


def _support(log_density: LogDensity, grid: Array, size: int, label: str) -> tuple[Array, Array]:
    """Where each density begins and ends: found on a grid, and then by bisection."""
    is_inside, end = np.isfinite(log_density(np.outer(grid, np.ones(size)))), len(grid) - 1
    if not is_inside.any(axis=0).all():
        raise ValueError(f"{label} has no density at any value. Check its parameters.")
    first, last = is_inside.argmax(axis=0), end - is_inside[::-1].argmax(axis=0)
    if (is_inside.sum(axis=0) <= last - first).any():
        raise ValueError(f"{label} has a gap in its support, which no sampler could cross.")
    inside = grid[np.array([first, last])]
    outside = grid[np.array([first - 1, last + 1]).clip(0, end)]
    for _ in range(N_BISECTIONS):
        middle = (inside + outside) / 2
        is_finite = np.isfinite(log_density(middle))
        inside, outside = np.where(is_finite, middle, inside), np.where(is_finite, outside, middle)
    return np.where(first == 0, -np.inf, inside[0]), np.where(last == end, np.inf, inside[1])


def _fit_pieces(
    log_density: LogDensity, edges: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """Each piece's coefficients from Chebyshev's points, and whether it fits between them too."""
    places = chebyshev.chebpts2(2 * DEGREE + 1)
    t = edges[:-1] + np.outer(places + 1, np.diff(edges) / 2)
    values = bounded(t[..., None], lower, upper)  # (places, pieces, m)
    heights = log_density(values.reshape(-1, len(lower))).reshape(len(places), -1)
    powers = polynomial.polyvander(places, DEGREE)
    coefficients = np.linalg.solve(powers[::2], heights[::2])
    errors = np.abs(powers @ coefficients - heights) / np.maximum(np.abs(heights).max(axis=0), 1)
    sizes = np.maximum(np.abs(values), np.where(np.isinf(lower), 0, np.abs(lower)))
    allowed = TOLERANCE + ROUNDING * (sizes / np.minimum(values - lower, upper - values))
    is_close = errors.reshape(values.shape).max(axis=0) < allowed.max(axis=0)
    return coefficients.reshape(DEGREE + 1, *values.shape[1:]).T, is_close.all(axis=1)


def _graph_of_log_density(prior: Tabulated, values: Any) -> Any:
    """`Tabulated.log_densities` as a graph."""
    import pytensor.tensor as pt

    lower, upper, edges = prior.lower, prior.upper, pt.as_tensor(prior.edges)
    is_open = np.isinf(upper)
    t = pt.log(values - lower) - pt.log(pt.where(is_open, 1, np.where(is_open, 0, upper) - values))
    if np.isinf(lower).all():
        t = pt.arcsinh(values)
    within = pt.clip(t, prior.edges[0], prior.edges[-1])
    piece = pt.sum(within[..., None] > prior.edges[1:-1], axis=-1)
    half = (edges[piece + 1] - edges[piece]) / 2
    place = (within - edges[piece]) / half - 1
    coefficients = pt.as_tensor(prior.coefficients)[np.arange(len(lower)), piece]
    value, slope = pt.zeros_like(t), pt.zeros_like(t)
    for power in range(DEGREE, -1, -1):
        value, slope = value * place + coefficients[..., power], slope * place + value
    value += slope / half * (t - within)
    return pt.where((values > lower) & (values < upper), value, -np.inf)
