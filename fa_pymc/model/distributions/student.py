"""`FactorStudentT`: the factor model with heavy tails, as a PyMC distribution."""

from typing import Any

import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.random.basic import gamma
from pytensor.tensor.random.utils import normalize_size_param

from fa_pymc.graph.likelihood import student_row_log_likelihood
from fa_pymc.model.distributions.factor_block import FactorBlock, as_parameters, draw_residuals
from fa_pymc.model.distributions.observed import as_value


class FactorStudentTRV(SymbolicRandomVariable):
    name = "factor_student_t"
    extended_signature = "[rng],[size],(),(p),(p,k),(p)->[rng],(p)"
    _print_name = ("FactorStudentT", "\\operatorname{FactorStudentT}")

    @classmethod
    def rv_op(
        cls,
        nu: Any,
        mean: Any,
        loadings: Any,
        uniquenesses: Any,
        *,
        rng: Any = None,
        size: Any = None,
    ) -> Any:
        """A normal residual over √w, with one w ~ Gamma(ν/2, rate ν/2) for the whole row."""
        parameters = nu, mean, loadings, uniquenesses = [
            pt.as_tensor(x) for x in (nu, mean, loadings, uniquenesses)
        ]
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(*parameters, ndims_params=cls.ndims_params)
        next_rng, residuals = draw_residuals(loadings, uniquenesses, size, rng)
        next_rng, weight = gamma(
            nu / 2, scale=2 / nu, size=size, rng=next_rng, return_next_rng=True
        )
        draws = mean + residuals / pt.sqrt(weight)[..., None]
        inputs = [rng, size, *parameters]
        return cls(inputs=inputs, outputs=[next_rng, draws])(*inputs)


class FactorStudentT(FactorBlock):
    """Multivariate Student-t with the scale matrix ΛΛᵀ + diag(ψ), at a cost linear in p.

    It is used as `FactorNormal` is, and integrates missing cells out in the same way. For ν > 2
    the covariance is ν / (ν − 2) times the scale matrix.

    Parameters
    ----------
    nu : tensor_like (...) or scalar
        Positive degrees of freedom.
    mean : tensor_like (..., p) or scalar
    loadings : tensor_like (..., p, k)
    uniquenesses : tensor_like (..., p) or scalar
        Positive. Leading axes of the four broadcast, so each row can have its own.
    """

    rv_type = FactorStudentTRV
    rv_op = FactorStudentTRV.rv_op

    @staticmethod
    def loadings_among(
        nu: Any = None, mean: Any = None, loadings: Any = None, *_: Any, **__: Any
    ) -> Any:
        return loadings

    @classmethod
    def dist(cls, nu: Any, mean: Any, loadings: Any, uniquenesses: Any, **kwargs: Any) -> Any:
        nu = pt.as_tensor(nu).astype("float64")
        return super().dist([nu, *as_parameters(mean, loadings, uniquenesses)], **kwargs)

    def support_point(
        rv: Tensor, size: Tensor, nu: Tensor, mean: Tensor, loadings: Tensor, _: Tensor
    ) -> Tensor:
        return pt.full((*size, loadings.shape[-2]), mean)

    def logp(
        value: Tensor, nu: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor
    ) -> Tensor:
        by_row = student_row_log_likelihood(as_value(value), nu, mean, loadings, uniquenesses)
        return check_parameters(by_row, nu > 0, uniquenesses > 0, msg="nu > 0, uniquenesses > 0")
