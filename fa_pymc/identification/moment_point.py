"""What a search for other solutions needs of a model: a vector, its moments and their Jacobian."""

from abc import ABC, abstractmethod
from typing import Self

from fa_pymc.data.arrays import Array


class MomentPoint(ABC):
    """A model at one value θ of its parameters, in which a step of 1 is a large one.

    `n_moments` of its moments can be observed, and they are on about the standardised scale.
    """

    theta: Array

    @property
    @abstractmethod
    def n_moments(self) -> int: ...

    @property
    @abstractmethod
    def rotations(self) -> Array:
        """An orthonormal basis (q, r) of the rotations that count as no change of the solution."""

    @property
    def step_cost(self) -> float:
        """The multiplications in one Gauss–Newton step."""
        return float(max(self.n_moments, len(self.theta))) * max(len(self.theta), 1) ** 2

    @property
    def values(self) -> Array:
        """The parameters in the user's terms and units."""
        return self.values_at(self.theta)

    @abstractmethod
    def values_at(self, theta: Array) -> Array: ...

    @abstractmethod
    def at(self, theta: Array) -> Self:
        """The same model, on the same scales, at another θ."""

    @abstractmethod
    def moments(self, theta: Array) -> Array:
        """The observable moments (..., moments) at θ (..., q)."""

    @abstractmethod
    def jacobian(self, theta: Array) -> Array:
        """The Jacobian of `moments` (s, moments, q), at a batch of θ (s, q)."""

    @abstractmethod
    def is_admissible(self, theta: Array) -> bool: ...

    @abstractmethod
    def distance(self, theta: Array) -> float:
        """The largest difference from this point that signs and rotations do not explain."""

    def aligned(self, theta: Array) -> Array:
        """θ with this point's signs and rotation, as far as they are known to be open."""
        return theta
