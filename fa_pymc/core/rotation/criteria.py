"""What each rotation minimises. A criterion maps loadings (..., p, k) to a value and a gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing

type Criterion = Callable[[Array], tuple[Array, Array]]

# name: (oblique by default, Kaiser-normalised by default)
DEFAULTS = {
    "varimax": (False, True),
    "quartimax": (False, False),
    "equamax": (False, False),
    "parsimax": (False, False),
    "crawford_ferguson": (True, False),
    "promax": (True, True),
    "oblimin": (True, False),
    "quartimin": (True, False),
    "geomin": (True, False),
    "target": (True, False),
}


@dataclass(frozen=True, eq=False)
class Rotation:
    """A rotation with its options. Wherever one is taken, its name alone gives the defaults.

    Parameters
    ----------
    method : str
        Orthogonal by default: "varimax", "quartimax", "equamax", "parsimax". Oblique by default:
        "promax", "oblimin", "quartimin", "geomin", "crawford_ferguson", "target".
    normalize : bool, optional
        Kaiser normalisation. By default, only for varimax and promax.
    oblique : bool, optional
        Whether the factors may correlate.
    kappa : float
        The Crawford–Ferguson weight on factor complexity, from 0 to 1.
    gamma : float
        Oblimin's obliqueness; 0 is quartimin.
    epsilon : float
        Geomin's offset. lavaan uses 0.001, and GPArotation 0.01.
    power : float
        Promax's exponent.
    target : array or DataFrame (p, k), optional
        Standardised loadings to approach, NaN where unspecified. It also sets the order of the
        factors and, where it has non-zero entries, their signs.
    """

    method: str
    normalize: bool | None = None
    oblique: bool | None = None
    kappa: float = 0.0
    gamma: float = 0.0
    epsilon: float = 0.001
    power: float = 4.0
    target: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.method, str) or self.method not in DEFAULTS:
            raise ValueError(
                f"rotation must be None or one of {listing(DEFAULTS)}; got {self.method!r}."
            )
        for name, default in zip(("oblique", "normalize"), DEFAULTS[self.method]):
            value = getattr(self, name)
            object.__setattr__(self, name, default if value is None else bool(value))
        for fine, need in [
            (0 <= self.kappa <= 1, "kappa between 0 and 1"),
            (self.gamma <= 0.8, "gamma of at most 0.8, above which the factors collapse"),
            (self.epsilon > 0, "epsilon above 0"),
            (self.power > 1, "power above 1"),
            (self.method != "promax" or self.oblique, "oblique=True for promax"),
            (
                (self.method == "target") == (self.target is not None),
                "a target= matrix if, and only if, it is 'target'",
            ),
        ]:
            if not fine:
                raise ValueError(f"A rotation needs {need}.")

    @property
    def searches_oblique(self) -> bool:
        """Promax is oblique, but it is a step beyond an orthogonal search."""
        return bool(self.oblique) and self.method != "promax"

    def criterion(self, p: int, k: int, weights: Array) -> Criterion:
        """The criterion for loadings whose rows have been divided by `weights` (..., p, 1)."""
        if self.method == "target":
            return partial(_target, target=self.target / weights)
        if self.method == "geomin":
            return partial(_geomin, epsilon=self.epsilon)
        if self.method == "oblimin":
            return partial(_oblimin, gamma=self.gamma)
        kappa = {
            "varimax": 1 / p,
            "promax": 1 / p,
            "equamax": k / (2 * p),
            "parsimax": (k - 1) / max(p + k - 2, 1),
            "crawford_ferguson": self.kappa,
        }.get(self.method, 0.0)
        return partial(_crawford_ferguson if self.searches_oblique else _orthomax, kappa=kappa)


def as_rotation(rotation: "str | Rotation | None", **options: Any) -> Rotation | None:
    if isinstance(rotation, Rotation) or rotation is None:
        if options:
            raise ValueError(f"Options ({listing(options)}) go with a rotation's name.")
        return rotation
    return Rotation(rotation, **options)


def _total(a: Array, b: Array) -> Array:
    return np.einsum("...ij,...ij->...", a, b)


def _column_sums(values: Array) -> Array:
    return np.ones((1, values.shape[-2])) @ values


def _others_in_row(squares: Array) -> Array:
    return squares @ (1 - np.eye(squares.shape[-1]))


def _crawford_ferguson(loadings: Array, kappa: float) -> tuple[Array, Array]:
    squares = loadings**2
    rivals = (1 - kappa) * _others_in_row(squares) + kappa * (_column_sums(squares) - squares)
    return _total(squares, rivals) / 4, loadings * rivals


def _orthomax(loadings: Array, kappa: float) -> tuple[Array, Array]:
    """Crawford–Ferguson without the row sums, which an orthogonal rotation cannot change."""
    squares = loadings**2
    rivals = kappa * _column_sums(squares) - squares
    return _total(squares, rivals) / 4, loadings * rivals


def _oblimin(loadings: Array, gamma: float) -> tuple[Array, Array]:
    squares = loadings**2
    rivals = _others_in_row(squares)
    rivals -= gamma * rivals.mean(axis=-2, keepdims=True)
    return _total(squares, rivals) / 4, loadings * rivals


def _geomin(loadings: Array, epsilon: float) -> tuple[Array, Array]:
    squares = loadings**2 + epsilon
    means = np.exp(np.log(squares).mean(axis=-1, keepdims=True))
    return means.sum(axis=(-2, -1)), 2 / loadings.shape[-1] * loadings / squares * means


def _target(loadings: Array, target: Array) -> tuple[Array, Array]:
    gaps = np.nan_to_num(loadings - target)
    return _total(gaps, gaps), 2 * gaps
