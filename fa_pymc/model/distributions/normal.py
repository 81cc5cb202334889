"""`FactorNormal`: the factor model as a PyMC distribution."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import normalize_rng_param
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.random.utils import normalize_size_param

from fa_pymc.data.arrays import Array
from fa_pymc.data.blocks import regroup
from fa_pymc.data.standardized import standardize
from fa_pymc.graph.known_sum import with_known_sum
from fa_pymc.graph.likelihood import (
    dense_total_log_likelihood,
    row_log_likelihood,
    total_log_likelihood,
)
from fa_pymc.graph.rows import FEW_VARIABLES
from fa_pymc.model.distributions.factor_block import (
    FactorBlock,
    as_parameters,
    draw_residuals,
    repeated_to_size,
)
from fa_pymc.model.distributions.observed import as_value


class FactorNormalRV(SymbolicRandomVariable):
    name = "factor_normal"
    extended_signature = "[rng],[size],(p),(p,k),(p)->[rng],(p)"
    _print_name = ("FactorNormal", "\\operatorname{FactorNormal}")

    @classmethod
    def rv_op(
        cls, mean: Any, loadings: Any, uniquenesses: Any, *, rng: Any = None, size: Any = None
    ) -> Any:
        parameters = mean, loadings, uniquenesses = [
            pt.as_tensor(x) for x in (mean, loadings, uniquenesses)
        ]
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(*parameters, ndims_params=cls.ndims_params)
        next_rng, residuals = draw_residuals(loadings, uniquenesses, size, rng)
        inputs = [rng, size, *parameters]
        return cls(inputs=inputs, outputs=[next_rng, mean + residuals])(*inputs)


class FactorNormal(FactorBlock):
    """Multivariate normal with covariance ΛΛᵀ + diag(ψ), at a cost linear in p.

    Use it as any PyMC distribution: `FactorNormal(name, mean, loadings, uniquenesses,
    observed=..., dims=...)` in a model, or `FactorNormal.dist(...)` outside one. Missing cells
    (NaN or masked) are integrated out, with no parameter per cell. An observed table whose rows
    share their parameters is reduced to its moments, so that its cost does not grow with n.

    Parameters
    ----------
    mean : tensor_like (..., p) or scalar
    loadings : tensor_like (..., p, k)
    uniquenesses : tensor_like (..., p) or scalar
        Positive variances. Leading axes of the three broadcast, so each row can have its own.
    """

    rv_type = FactorNormalRV
    rv_op = FactorNormalRV.rv_op

    @staticmethod
    def loadings_among(mean: Any = None, loadings: Any = None, *_: Any, **__: Any) -> Any:
        return loadings

    @classmethod
    def dist(cls, mean: Any, loadings: Any, uniquenesses: Any, **kwargs: Any) -> Any:
        return super().dist(as_parameters(mean, loadings, uniquenesses), **kwargs)

    def support_point(
        rv: Tensor, size: Tensor, mean: Tensor, loadings: Tensor, _: Tensor
    ) -> Tensor:
        return pt.full((*size, loadings.shape[-2]), mean)

    def logp(value: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor) -> Tensor:
        def checked(log_density: Tensor) -> Tensor:
            return check_parameters(log_density, uniquenesses > 0, msg="uniquenesses > 0")

        rows = as_value(value)
        by_row = checked(row_log_likelihood(rows, mean, loadings, uniquenesses))
        share_parameters = (mean.ndim, loadings.ndim, uniquenesses.ndim) == (1, 2, 1)
        if not (share_parameters and _is_worth_summarising(rows)):
            return by_row
        total = checked(_total_from_moments(rows.data, mean, loadings, uniquenesses))
        return with_known_sum(by_row, total)


@_logprob.register(FactorNormalRV)
def _log_density(
    op: Any, values: list[Tensor], rng: Any, size: Tensor, *parameters: Tensor, **_: Any
) -> Tensor:
    # PyMC's own wrapper always broadcasts the result, which would hide its known sum.
    [value] = values
    return repeated_to_size(FactorNormal.logp(value, *parameters), size)


def _is_worth_summarising(rows: Tensor) -> bool:
    """Whether these are a fixed table with more rows than its moments would have."""
    if not isinstance(rows, Constant) or rows.ndim != 2 or np.isinf(rows.data).any():
        return False
    n_rows_with_values = np.sum(~np.isnan(rows.data).all(axis=1))
    return bool(n_rows_with_values > rows.data.shape[1] + 1)


def _total_from_moments(
    rows: Array, mean: Tensor, loadings: Tensor, uniquenesses: Tensor
) -> Tensor:
    """The sum of the rows' log densities, worked out on the standardised scale."""
    has_values = ~np.isnan(rows).all(axis=1)
    data = standardize(*regroup((), rows[has_values]))
    if data.is_complete and data.n_variables <= FEW_VARIABLES:
        log_likelihood = dense_total_log_likelihood
    else:
        log_likelihood = total_log_likelihood
    standardized = log_likelihood(
        stack=[pt.constant(part) for part in data.stack],
        mean=(mean - data.center) / data.scale,
        loadings=loadings / data.scale[:, None],
        uniquenesses=uniquenesses / data.scale**2,
    )
    return standardized + np.float64(data.log_jacobian)
