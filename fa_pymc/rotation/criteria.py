"""What each rotation minimises. A criterion maps loadings (..., p, k) to a value and a gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing

type Criterion = Callable[[Array], tuple[Array, Array]]

MOST_GAMMA = 0.8  # the customary limit for direct oblimin


class Defaults(NamedTuple):
    oblique: bool
    normalize: bool


DEFAULTS = {
    "varimax": Defaults(oblique=False, normalize=True),
    "quartimax": Defaults(oblique=False, normalize=False),
    "equamax": Defaults(oblique=False, normalize=False),
    "parsimax": Defaults(oblique=False, normalize=False),
    "crawford_ferguson": Defaults(oblique=True, normalize=False),
    "promax": Defaults(oblique=True, normalize=True),
    "oblimin": Defaults(oblique=True, normalize=False),
    "quartimin": Defaults(oblique=True, normalize=False),
    "geomin": Defaults(oblique=True, normalize=False),
    "bigeomin": Defaults(oblique=True, normalize=False),
    "biquartimin": Defaults(oblique=True, normalize=False),
    "target": Defaults(oblique=True, normalize=False),
}
BIFACTOR = ("bigeomin", "biquartimin")
SPELLINGS = {name.replace("bi", prefix): name for name in BIFACTOR for prefix in ("bi-", "bi_")}


@dataclass(frozen=True, eq=False)
class Rotation:
    """A rotation with its options. Wherever one is taken, its name alone gives the defaults.

    Parameters
    ----------
    method : str
        Orthogonal by default: "varimax", "quartimax", "equamax", "parsimax". Oblique by default:
        "promax", "oblimin", "quartimin", "geomin", "crawford_ferguson", "target", and the bifactor
        rotations "bigeomin" and "biquartimin" (or "bi-geomin" and "bi-quartimin").
    normalize : bool, optional
        Kaiser normalisation. By default, only for varimax and promax.
    oblique : bool, optional
        Whether the factors may correlate. A general factor never does.
    kappa : float
        The Crawford–Ferguson weight on factor complexity, from 0 to 1.
    gamma : float
        Oblimin's obliqueness; 0 is quartimin.
    epsilon : float
        The offset of geomin and bi-geomin. lavaan uses 0.001, and GPArotation 0.01.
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
        if isinstance(self.method, str):
            object.__setattr__(self, "method", SPELLINGS.get(self.method, self.method))
        if not isinstance(self.method, str) or self.method not in DEFAULTS:
            raise ValueError(
                f"rotation must be None or one of {listing(DEFAULTS)}; got {self.method!r}."
            )
        for name, default in DEFAULTS[self.method]._asdict().items():
            value = getattr(self, name)
            object.__setattr__(self, name, default if value is None else bool(value))
        _require(0 <= self.kappa <= 1, "kappa between 0 and 1")
        _require(
            self.gamma <= MOST_GAMMA,
            f"gamma of at most {MOST_GAMMA}, above which the factors collapse",
        )
        _require(self.epsilon > 0, "epsilon above 0")
        _require(self.power > 1, "power above 1")
        if self.method == "promax":
            _require(bool(self.oblique), "oblique=True for promax")
        _require(
            (self.method == "target") == (self.target is not None),
            "a target= matrix if, and only if, it is 'target'",
        )

    @property
    def has_general_factor(self) -> bool:
        """Whether this is a bifactor rotation, whose first factor is the general one."""
        return self.method in BIFACTOR

    @property
    def searches_oblique(self) -> bool:
        """Promax is oblique, but it is a step beyond an orthogonal search."""
        return bool(self.oblique) and self.method != "promax"

    @property
    def is_orthomax(self) -> bool:
        """Whether the search is orthogonal, and in the Crawford–Ferguson family."""
        others = ("target", "geomin", "oblimin", *BIFACTOR)
        return not self.searches_oblique and self.method not in others

    def complexity_weight(self, p: int, k: int) -> float:
        """The κ that makes this method a member of the Crawford–Ferguson family."""
        return {
            "quartimax": 0.0,
            "quartimin": 0.0,
            "varimax": 1 / p,
            "promax": 1 / p,
            "equamax": k / (2 * p),
            "parsimax": (k - 1) / max(p + k - 2, 1),
            "crawford_ferguson": self.kappa,
        }[self.method]

    def criterion(self, p: int, k: int, weights: Array) -> Criterion:
        """The criterion for loadings whose rows have been divided by `weights` (..., p, 1)."""
        if self.method == "target":
            return partial(_target, target=self.target / weights)
        if self.method == "bigeomin":
            return partial(_bifactor, of_groups=partial(_geomin, epsilon=self.epsilon))
        if self.method == "biquartimin":
            return partial(_bifactor, of_groups=partial(_oblimin, gamma=0.0))
        if self.method == "geomin":
            return partial(_geomin, epsilon=self.epsilon)
        if self.method == "oblimin":
            return partial(_oblimin, gamma=self.gamma)
        family = _orthomax if self.is_orthomax else _crawford_ferguson
        return partial(family, kappa=self.complexity_weight(p, k))


def _require(is_met: bool, need: str) -> None:
    if not is_met:
        raise ValueError(f"A rotation needs {need}.")


def as_rotation(rotation: "str | Rotation | None", **options: Any) -> Rotation | None:
    if isinstance(rotation, Rotation) or rotation is None:
        if options:
            raise ValueError(f"Options ({listing(options)}) go with a rotation's name.")
        return rotation
    return Rotation(rotation, **options)


def inner(a: Array, b: Array) -> Array:
    """∑ⱼ ∑ₐ of the elementwise product."""
    return np.einsum("...ij,...ij->...", a, b)


def _column_sums(values: Array) -> Array:
    return np.ones((1, values.shape[-2])) @ values


def _others_in_row(squares: Array) -> Array:
    """For each entry, the sum of the other entries in its row."""
    return squares @ (1 - np.eye(squares.shape[-1]))


def _crawford_ferguson(loadings: Array, kappa: float) -> tuple[Array, Array]:
    """¼ ∑ λ² [(1 − κ) × the other λ² in its row + κ × the other λ² in its column]."""
    squares = loadings**2
    weights = (1 - kappa) * _others_in_row(squares) + kappa * (_column_sums(squares) - squares)
    return inner(squares, weights) / 4, loadings * weights


def _orthomax(loadings: Array, kappa: float) -> tuple[Array, Array]:
    """Crawford–Ferguson without the row sums, which an orthogonal rotation cannot change."""
    squares = loadings**2
    weights = kappa * _column_sums(squares) - squares
    return inner(squares, weights) / 4, loadings * weights


def _oblimin(loadings: Array, gamma: float) -> tuple[Array, Array]:
    """¼ ∑ λ² [the other λ² in its row − γ × the mean of that over the rows]."""
    squares = loadings**2
    weights = _others_in_row(squares)
    weights -= gamma * weights.mean(axis=-2, keepdims=True)
    return inner(squares, weights) / 4, loadings * weights


def _geomin(loadings: Array, epsilon: float) -> tuple[Array, Array]:
    """The sum over the rows of the geometric mean of λ² + ε."""
    squares = loadings**2 + epsilon
    means = np.exp(np.log(squares).mean(axis=-1, keepdims=True))
    return means.sum(axis=(-2, -1)), 2 / loadings.shape[-1] * loadings / squares * means


def _bifactor(loadings: Array, of_groups: Criterion) -> tuple[Array, Array]:
    """A criterion of all factors but the first, which is general (Jennrich and Bentler 2011)."""
    gradient = np.zeros_like(loadings)
    value, gradient[..., 1:] = of_groups(loadings[..., 1:])
    return value, gradient


def _target(loadings: Array, target: Array) -> tuple[Array, Array]:
    """∑ (λ − target)², over the entries that the target specifies."""
    gaps = np.nan_to_num(loadings - target)
    return inner(gaps, gaps), 2 * gaps
