"""What `FactorNormal` and `FactorStudentT` share: their arguments, draws and shapes."""

from typing import Any

import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous
from pymc.distributions.shape_utils import maybe_resize, rv_size_is_none
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.random.basic import normal

from fa_pymc.model.distributions.observed import as_observed


class FactorBlock(Continuous):
    """A distribution of rows whose last three parameters are the mean, Λ and ψ."""

    def __new__(cls, name: str, *args: Any, observed: Any = None, **kwargs: Any) -> Any:
        observed = as_observed(observed, name)
        loadings = cls.loadings_among(*args, **kwargs)
        if observed is not None and loadings is not None:
            _check_width(observed, pt.as_tensor(loadings))
        return super().__new__(cls, name, *args, observed=observed, **kwargs)

    @staticmethod
    def loadings_among(*args: Any, **kwargs: Any) -> Any:
        """The loadings among the arguments of `dist`, or None if they were left out."""
        raise NotImplementedError


def _check_width(observed: Tensor, loadings: Tensor) -> None:
    if observed.ndim == 0 or loadings.ndim < 2:
        return
    n_columns, n_variables = observed.type.shape[-1], loadings.type.shape[-2]
    if None not in (n_columns, n_variables) and n_columns != n_variables:
        raise ValueError(f"observed has {n_columns} columns, but loadings has {n_variables} rows.")


def as_parameters(mean: Any, loadings: Any, uniquenesses: Any) -> list[Tensor]:
    """The mean (..., p), Λ (..., p, k) and ψ (..., p), as tensors of floats."""
    loadings = pt.as_tensor(loadings).astype("float64")
    if loadings.ndim < 2:
        raise ValueError(
            f"loadings must have shape (..., p, k); got {loadings.ndim} dimension(s). "
            "For one factor, use loadings[:, None]."
        )
    uniquenesses = _one_per_variable(uniquenesses, loadings, "uniquenesses")
    return [_one_per_variable(mean, loadings, "mean"), loadings, uniquenesses]


def _one_per_variable(values: Any, loadings: Tensor, name: str) -> Tensor:
    vector = pt.atleast_1d(pt.as_tensor(values).astype("float64"))
    length, n_variables = vector.type.shape[-1], loadings.type.shape[-2]
    if length == 1:
        return vector + pt.zeros(loadings.shape[-2:-1])
    if None not in (length, n_variables) and length != n_variables:
        raise ValueError(
            f"{name} must have {n_variables} entries, as loadings has rows; got {length}."
        )
    return vector


def draw_residuals(
    loadings: Tensor, uniquenesses: Tensor, size: Tensor, rng: Any
) -> tuple[Any, Tensor]:
    """The generator's next state, and draws (*size, p) of Λf + ε from N(0, ΛΛᵀ + Ψ)."""
    p, k = loadings.shape[-2], loadings.shape[-1]
    rng, factors = normal(size=(*size, k), rng=rng, return_next_rng=True)
    rng, errors = normal(size=(*size, p), rng=rng, return_next_rng=True)
    return rng, pt.matvec(loadings, factors) + pt.sqrt(uniquenesses) * errors


def repeated_to_size(log_density: Tensor, size: Tensor) -> Tensor:
    """One log density for each row of the variable, even if a single row stood for them all."""
    if rv_size_is_none(size):
        return log_density
    if log_density.ndim >= size.type.shape[0] and not any(log_density.type.broadcastable):
        return log_density
    return maybe_resize(log_density, size)
