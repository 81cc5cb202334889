"""A group's data in a PyMC model: observed rows, or a Potential on their moments."""

import numpy as np
import pymc as pm
import pytensor
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.families.student.tails import NU_PRIOR
from fa_pymc.graph.likelihood import total_log_likelihood
from fa_pymc.model.distributions import FactorNormal, FactorStudentT


def units_of(data: Standardized) -> tuple[Tensor, Tensor]:
    """The columns' centres and scales, as data of the current model."""
    center = pm.Data("center", data.center, dims="indicator")
    return center, pm.Data("scale", data.scale, dims="indicator")


def observe_rows(
    rows: Array,
    mean: Tensor,
    loadings: Tensor,
    uniquenesses: Tensor,
    suffix: str = "",
    nu: Tensor | None = None,
) -> None:
    """Add `y`, which with `nu` is Student t. The suffix tells groups apart."""
    pm.modelcontext(None).add_coord(f"row{suffix}", range(len(rows)))
    dims = (f"row{suffix}", "indicator")
    if nu is None:
        FactorNormal(f"y{suffix}", mean, loadings, uniquenesses, observed=rows, dims=dims)
    else:
        FactorStudentT(f"y{suffix}", nu, mean, loadings, uniquenesses, observed=rows, dims=dims)


def degrees_of_freedom(has_prior: bool) -> Tensor:
    """Add `nu`."""
    return NU_PRIOR.to_pymc("nu") if has_prior else pm.HalfFlat("nu")


def observe_moments(
    stack: Stack,
    data: Standardized,
    mean: Tensor,
    loadings: Tensor,
    uniquenesses: Tensor,
    suffix: str = "",
) -> None:
    """Add `likelihood`, for parameters in the data's units and a stack standardised as `data`."""
    # Large constants would defeat the compiler's cache, so the stack enters as shared variables.
    shared = [pytensor.shared(part, shape=part.shape) for part in stack]
    standardized = total_log_likelihood(
        shared,
        (mean - data.center) / data.scale,
        loadings / data.scale[:, None],
        uniquenesses / data.scale**2,
    )
    log_jacobian = -(stack.counts @ stack.observed) @ np.log(data.scale)
    pm.Potential(f"likelihood{suffix}", standardized + log_jacobian)
