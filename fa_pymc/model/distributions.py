"""`FactorNormal` and `FactorStudentT`: the factor model as PyMC distributions.

Missing values reach the densities as NaN, and are integrated out. Left to itself, PyMC would impute
the NaN in an array, and pass a masked array on without its mask.

A PyMC distribution must give the log density of each row, which LOO needs. Samplers and
optimisers use only the sum, and rows that share a mean give that from their moments. So the graph
carries both, and two rewrites keep whichever is used.
"""

import inspect
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import implicit_size_from_params, maybe_resize, rv_size_is_none
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import normalize_rng_param
from pytensor.compile import SharedVariable
from pytensor.gradient import disconnected_type
from pytensor.graph import (
    Apply,
    Constant,
    FunctionGraph,
    Op,
    Variable,
    ancestors,
    graph_inputs,
    graph_replace,
    node_rewriter,
)
from pytensor.tensor import TensorType
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.math import Sum
from pytensor.tensor.random.basic import gamma, normal
from pytensor.tensor.random.utils import normalize_size_param
from pytensor.tensor.rewriting.basic import register_canonicalize, register_specialize

from fa_pymc.data.arrays import Array, as_rows
from fa_pymc.data.standardized import regroup, standardize
from fa_pymc.graph.likelihood import (
    log_likelihood_in_units,
    row_log_likelihood,
    student_row_log_likelihood,
)
from fa_pymc.model.covariances import absorb_factor_covariance, absorb_residual_covariance


class FactorBlock(Continuous):
    """A distribution of rows whose last three parameters are the mean, Λ and ψ."""

    def __new__(cls, name: str, *args: Any, observed: Any = None, **kwargs: Any) -> Any:
        observed = as_observed(observed, name)
        names = inspect.signature(cls.dist).parameters
        loadings = (dict(zip(names, args)) | kwargs).get("loadings")
        if observed is not None and loadings is not None:
            _check_width(observed, pt.as_tensor(loadings))
        return super().__new__(cls, name, *args, observed=observed, **kwargs)


def _check_width(observed: Tensor, loadings: Tensor) -> None:
    if observed.ndim == 0 or loadings.ndim < 2:
        return
    n_columns, n_variables = observed.type.shape[-1], loadings.type.shape[-2]
    if None not in (n_columns, n_variables) and n_columns != n_variables:
        raise ValueError(f"observed has {n_columns} columns, but loadings has {n_variables} rows.")


def as_parameters(
    mean: Any, loadings: Any, uniquenesses: Any, factor_covariance: Any, residual_covariance: Any
) -> list[Tensor]:
    """The mean (..., p), Λ (..., p, k) and ψ (..., p) of uncorrelated factors and residuals."""
    loadings = pt.as_tensor(loadings).astype("float64")
    if loadings.ndim < 2:
        raise ValueError(
            f"loadings must have shape (..., p, k); got {loadings.ndim} dimension(s). "
            "For one factor, use loadings[:, None]."
        )
    uniquenesses = _one_per_variable(uniquenesses, loadings, "uniquenesses")
    mean = _one_per_variable(mean, loadings, "mean")
    if factor_covariance is not None:
        loadings, uniquenesses = absorb_factor_covariance(loadings, uniquenesses, factor_covariance)
    if residual_covariance is not None:
        loadings, uniquenesses = absorb_residual_covariance(
            loadings, uniquenesses, residual_covariance
        )
    return [mean, loadings, uniquenesses]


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


def where_proper(log_density: Tensor, uniquenesses: Tensor) -> Tensor:
    """The log density, or −∞ where NaN uniquenesses mark an improper covariance matrix."""
    is_improper = pt.isnan(uniquenesses)
    log_density = pt.switch(is_improper.any(axis=-1), -np.inf, log_density)
    return check_parameters(log_density, (uniquenesses > 0) | is_improper, msg="uniquenesses > 0")


def repeated_to_size(log_density: Tensor, size: Tensor) -> Tensor:
    """One log density for each row of the variable, even if a single row stood for them all."""
    if rv_size_is_none(size):
        return log_density
    if log_density.ndim >= size.type.shape[0] and not any(log_density.type.broadcastable):
        return log_density
    return maybe_resize(log_density, size)


class FactorRV(SymbolicRandomVariable):
    """A random variable whose last three parameters are the mean, Λ and ψ."""

    @classmethod
    def rv_op(cls, *given: Any, rng: Any = None, size: Any = None) -> Any:
        parameters = [pt.as_tensor(x) for x in given]
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(*parameters, ndims_params=cls.ndims_params)
        next_rng, residuals = cls.draw_residuals(rng, size, parameters)
        inputs = [rng, size, *parameters]
        return cls(inputs=inputs, outputs=[next_rng, parameters[-3] + residuals])(*inputs)

    @classmethod
    def draw_residuals(cls, rng: Any, size: Tensor, parameters: list[Tensor]) -> tuple[Any, Tensor]:
        """The generator's next state, and draws (*size, p) of Λf + ε from N(0, ΛΛᵀ + Ψ)."""
        loadings, uniquenesses = parameters[-2:]
        p, k = loadings.shape[-2], loadings.shape[-1]
        rng, factors = normal(size=(*size, k), rng=rng, return_next_rng=True)
        rng, errors = normal(size=(*size, p), rng=rng, return_next_rng=True)
        return rng, pt.matvec(loadings, factors) + pt.sqrt(uniquenesses) * errors


@_support_point.register(FactorRV)
def _at_the_mean(op: Any, rv: Tensor, rng: Any, size: Tensor, *parameters: Tensor) -> Tensor:
    mean, loadings, _ = parameters[-3:]
    return pt.full((*size, loadings.shape[-2]), mean)


class FactorNormalRV(FactorRV):
    name = "factor_normal"
    extended_signature = "[rng],[size],(p),(p,k),(p)->[rng],(p)"
    _print_name = ("FactorNormal", "\\operatorname{FactorNormal}")


class FactorNormal(FactorBlock):
    """Multivariate normal with covariance ΛΦΛᵀ + diag(ψ) + Θ, at a cost linear in p without Θ.

    Use it as any PyMC distribution: `FactorNormal(name, mean, loadings, uniquenesses,
    observed=..., dims=...)` in a model, or `FactorNormal.dist(...)` outside one. Missing values
    (NaN or masked) are integrated out, as in full-information maximum likelihood, and add no
    parameters. Observations that share their parameters are reduced to their moments, so the cost
    does not grow with N.

    Parameters
    ----------
    mean : tensor_like (..., p) or scalar
    loadings : tensor_like (..., p, k)
    uniquenesses : tensor_like (..., p) or scalar
        The residual variances, which must be positive. Leading axes of all parameters broadcast,
        so each observation can have its own.
    factor_covariance : tensor_like (..., k, k), optional
        This is Φ itself, and not its Cholesky factor. By default it is the identity matrix.
    residual_covariance : tensor_like (..., p, p), optional
        Θ, which is symmetric with a zero diagonal. The log density is −∞ unless diag(ψ) + Θ is
        positive definite and Φ positive semidefinite.
    """

    rv_type = FactorNormalRV
    rv_op = FactorNormalRV.rv_op

    @classmethod
    def dist(
        cls,
        mean: Any,
        loadings: Any,
        uniquenesses: Any,
        *,
        factor_covariance: Any = None,
        residual_covariance: Any = None,
        **kwargs: Any,
    ) -> Any:
        block = as_parameters(mean, loadings, uniquenesses, factor_covariance, residual_covariance)
        return super().dist(block, **kwargs)

    def logp(value: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor) -> Tensor:
        rows = as_value(value)
        by_row = where_proper(row_log_likelihood(rows, mean, loadings, uniquenesses), uniquenesses)
        share_parameters = (mean.ndim, loadings.ndim, uniquenesses.ndim) == (1, 2, 1)
        if not (share_parameters and _is_worth_summarising(rows)):
            return by_row
        total = _total_from_moments(rows.data, mean, loadings, uniquenesses)
        return with_known_sum(by_row, where_proper(total, uniquenesses))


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
    parameters = mean, loadings, uniquenesses
    return log_likelihood_in_units(data.stack, data.center, data.scale, parameters)


class FactorStudentTRV(FactorRV):
    name = "factor_student_t"
    extended_signature = "[rng],[size],(),(p),(p,k),(p)->[rng],(p)"
    _print_name = ("FactorStudentT", "\\operatorname{FactorStudentT}")

    @classmethod
    def draw_residuals(cls, rng: Any, size: Tensor, parameters: list[Tensor]) -> tuple[Any, Tensor]:
        """Normal residuals over √w, with one w ~ Gamma(ν/2, rate ν/2) for each observation."""
        nu = parameters[0]
        rng, residuals = super().draw_residuals(rng, size, parameters)
        rng, weight = gamma(nu / 2, scale=2 / nu, size=size, rng=rng, return_next_rng=True)
        return rng, residuals / pt.sqrt(weight)[..., None]


class FactorStudentT(FactorBlock):
    """Multivariate Student-t with the scale matrix ΛΦΛᵀ + diag(ψ) + Θ.

    It is used as `FactorNormal` is, and integrates missing values out in the same way. For ν > 2
    the covariance is ν / (ν − 2) times the scale matrix.

    Parameters
    ----------
    nu : tensor_like (...) or scalar
        Positive degrees of freedom.
    mean : tensor_like (..., p) or scalar
    loadings : tensor_like (..., p, k)
    uniquenesses : tensor_like (..., p) or scalar
        They must be positive. Leading axes of all parameters broadcast, so each observation can
        have its own.
    factor_covariance, residual_covariance : tensor_like, optional
        Φ and Θ, as in `FactorNormal`.
    """

    rv_type = FactorStudentTRV
    rv_op = FactorStudentTRV.rv_op

    @classmethod
    def dist(
        cls,
        nu: Any,
        mean: Any,
        loadings: Any,
        uniquenesses: Any,
        *,
        factor_covariance: Any = None,
        residual_covariance: Any = None,
        **kwargs: Any,
    ) -> Any:
        block = as_parameters(mean, loadings, uniquenesses, factor_covariance, residual_covariance)
        return super().dist([pt.as_tensor(nu).astype("float64"), *block], **kwargs)

    def logp(
        value: Tensor, nu: Tensor, mean: Tensor, loadings: Tensor, uniquenesses: Tensor
    ) -> Tensor:
        by_row = student_row_log_likelihood(as_value(value), nu, mean, loadings, uniquenesses)
        return check_parameters(where_proper(by_row, uniquenesses), nu > 0, msg="nu > 0")


def as_observed(observed: Any, name: str) -> Tensor | None:
    """`observed=` as a tensor, which PyMC passes through without imputing anything."""
    if observed is None:
        return None
    if isinstance(observed, Variable):
        _keep_masks(observed)
        return observed
    if isinstance(observed, pd.DataFrame):
        observed = as_rows(observed)[0]
    return pt.constant(_with_nan(observed), name)


def as_value(value: Tensor) -> Tensor:
    """The rows that a log density is asked about, as floats: a constant if they cannot change."""
    _refuse_imputation(value)
    _keep_masks(value)
    sources = list(graph_inputs([value]))
    masked = {
        source: pt.constant(_with_nan(source.data))
        for source in sources
        if isinstance(source, Constant) and np.ma.isMaskedArray(source.data)
    }
    if value in masked:
        return masked[value]
    if masked:
        value = graph_replace(value, masked, strict=False)
    if isinstance(value, Constant):
        return pt.constant(_with_nan(value.data))
    if all(isinstance(source, Constant) for source in sources):
        return pt.constant(_with_nan(value.eval(mode="FAST_COMPILE")))
    return value.astype("float64")


def _with_nan(values: Any) -> Array:
    """A copy as floats, with NaN in the masked entries."""
    return np.ma.filled(np.ma.array(values, dtype=float, copy=True), np.nan)


class _MaskAsNan(TensorType):
    """Makes the storage of a `pm.Data` hold NaN in the masked entries of whatever it is given."""

    def filter(self, data: Any, *arguments: Any, **options: Any) -> Array:
        if np.ma.is_masked(data):
            if np.dtype(self.dtype).kind != "f":
                raise ValueError(
                    "A pm.Data of integers cannot hold missing values. Create it from floats."
                )
            data = _with_nan(data).astype(self.dtype)
        return super().filter(np.ma.getdata(data), *arguments, **options)


def _keep_masks(value: Tensor) -> None:
    """Have `pm.set_data` store missing values as NaN, now and later, in the data behind `value`.

    `pm.set_data` makes a masked array of any table with missing values. Compiled code would read
    the numbers beneath the mask.
    """
    for source in graph_inputs([value]):
        if isinstance(source, SharedVariable) and isinstance(source.type, TensorType):
            storage = source.container
            if not isinstance(storage.type, _MaskAsNan):
                storage.type = _MaskAsNan(source.type.dtype, source.type.shape)
                storage.value = storage.value


def _refuse_imputation(value: Tensor) -> None:
    """PyMC names the parameters that it adds for the missing values of y `y_unobserved`."""
    for variable in ancestors([value]):
        if variable.name and variable.name.endswith("_unobserved"):
            raise ValueError(
                "PyMC is imputing the missing values of "
                f"{variable.name.removesuffix('_unobserved')}, with a parameter for each. That "
                "biases the uniquenesses. To have them integrated out, pass "
                "observed=pytensor.tensor.constant(data), where data is a NumPy array with NaN for "
                "each missing value."
            )


class WithKnownSum(Op):
    """A vector whose sum has a cheaper formula: (entries, total) → entries."""

    __props__ = ()
    view_map = {0: [0]}  # noqa: RUF012

    def make_node(self, entries: Tensor, total: Tensor) -> Apply:
        return Apply(self, [pt.as_tensor(entries), pt.as_tensor(total)], [entries.type()])

    def perform(self, node: Apply, inputs: list[Any], output_storage: list[Any]) -> None:
        output_storage[0][0] = inputs[0]

    def infer_shape(self, node: Apply, input_shapes: list[Any]) -> list[Any]:
        return [input_shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: list[Tensor]) -> list[Any]:
        return [cotangents[0], disconnected_type()]


with_known_sum = WithKnownSum()


@register_canonicalize("fast_compile")
@node_rewriter([Sum])
def use_known_sum(fgraph: FunctionGraph, node: Apply) -> list[Tensor] | None:
    """PyMC runs this stage before it differentiates, so the gradient is the cheap one too."""
    source = node.inputs[0].owner
    if source is None or source.op != with_known_sum or node.outputs[0].ndim > 0:
        return None
    return [source.inputs[1].astype(node.outputs[0].dtype)]


@register_specialize("fast_compile")
@node_rewriter([WithKnownSum])
def use_entries(fgraph: FunctionGraph, node: Apply) -> list[Tensor]:
    """Whatever is left after `use_known_sum` needs the entries."""
    return [node.inputs[0]]
