"""`FactorNormal`: the factor model as a PyMC distribution."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable, ancestors
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.random.basic import normal
from pytensor.tensor.random.utils import normalize_size_param

from fa_pymc.data.arrays import as_rows
from fa_pymc.data.blocks import find_patterns
from fa_pymc.graph.likelihood import row_log_likelihood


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
        p, k = loadings.shape[-2], loadings.shape[-1]
        next_rng, factors = normal(size=(*size, k), rng=rng, return_next_rng=True)
        next_rng, errors = normal(size=(*size, p), rng=next_rng, return_next_rng=True)
        draws = mean + pt.matvec(loadings, factors) + pt.sqrt(uniquenesses) * errors
        return cls(inputs=[rng, size, *parameters], outputs=[next_rng, draws])(
            rng, size, *parameters
        )


class FactorNormal(Continuous):
    """Multivariate normal with covariance ΛΛᵀ + diag(ψ), at a cost linear in p.

    Use it as any PyMC distribution: `FactorNormal(name, mean, loadings, uniquenesses,
    observed=..., dims=...)` in a model, or `FactorNormal.dist(...)` outside one. NaN in `observed`
    is integrated out, with no parameter per cell.

    Parameters
    ----------
    mean : tensor_like (..., p) or scalar
    loadings : tensor_like (..., p, k)
    uniquenesses : tensor_like (..., p) or scalar
        Positive variances. Leading axes of the three broadcast, so each row can have its own.
    """

    rv_type = FactorNormalRV
    rv_op = FactorNormalRV.rv_op

    def __new__(cls, name: str, *args: Any, observed: Any = None, **kwargs: Any) -> Any:
        if observed is not None and not isinstance(observed, Variable):
            if isinstance(observed, pd.DataFrame):
                observed = as_rows(observed)[0]
            # PyMC would impute the NaN in an array, but it passes a tensor through untouched.
            observed = pt.constant(np.ma.filled(np.ma.array(observed, float, True), np.nan), name)
        loadings = args[1] if len(args) > 1 else kwargs.get("loadings")
        if observed is not None and loadings is not None and observed.ndim:
            widths = observed.type.shape[-1], *pt.as_tensor(loadings).type.shape[-2:-1]
            if None not in widths and len(set(widths)) > 1:
                raise ValueError(
                    f"observed has {widths[0]} columns, but loadings has {widths[1]} rows."
                )
        return super().__new__(cls, name, *args, observed=observed, **kwargs)

    @classmethod
    def dist(cls, mean: Any, loadings: Any, uniquenesses: Any, **kwargs: Any) -> Any:
        loadings = pt.as_tensor(loadings).astype("float64")
        if loadings.ndim < 2:
            raise ValueError(
                f"loadings must have shape (..., p, k); got {loadings.ndim} dimension(s). "
                "For one factor, use loadings[:, None]."
            )
        p, vectors = loadings.type.shape[-2], []
        for name, value in [("mean", mean), ("uniquenesses", uniquenesses)]:
            vector = pt.atleast_1d(pt.as_tensor(value).astype("float64"))
            length = vector.type.shape[-1]
            if length == 1:
                vector = vector + pt.zeros(loadings.shape[-2:-1])
            elif None not in (p, length) and length != p:
                raise ValueError(
                    f"{name} must have {p} entries, as loadings has rows; got {length}."
                )
            vectors.append(vector)
        return super().dist([vectors[0], loadings, vectors[1]], **kwargs)

    def support_point(
        rv: Tensor, size: Tensor, mean: Tensor, loadings: Tensor, _: Tensor
    ) -> Tensor:
        return pt.full((*size, loadings.shape[-2]), mean)

    def logp(value: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor) -> Tensor:
        rows, observed, missingness = value, None, None
        if isinstance(value, Constant):
            if (missing := np.isnan(value.data)).any():
                rows, observed = pt.constant(np.where(missing, 0, value.data)), ~missing
                if (value.ndim, loadings.ndim, uniquenesses.ndim) == (2, 2, 1):
                    observed, missingness, _ = find_patterns(observed)
                observed = pt.constant(observed.astype(float))
        elif any(map(_holds_nan, ancestors([value]))):
            observed = 1.0 - pt.isnan(value)
            rows = pt.switch(observed, value, 0.0)
        result = row_log_likelihood(rows, mean, loadings, uniquenesses, observed, missingness)
        return check_parameters(result, uniquenesses > 0, msg="uniquenesses > 0")


def _holds_nan(variable: Variable) -> bool:
    if not isinstance(variable, Tensor) or variable.dtype[:5] != "float":
        return False
    if isinstance(variable, SharedVariable):
        return bool(np.isnan(np.ma.getdata(variable.get_value(borrow=True))).any())
    return isinstance(variable, Constant) and bool(np.isnan(variable.data).any())
