"""`Loadings`: the sampler's rotation-free coordinates, in a model of one's own."""

from typing import Any

from fa_pymc.data.arrays import as_integer
from fa_pymc.model.loadings import rotation_free_loadings
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.problems import pose


def Loadings(
    name: str,
    data: Any,
    n_factors: int,
    *,
    scale: Any = 1.0,
    dims: tuple[str, str] | None = None,
    explore_rotations: bool = True,
) -> Any:
    """A loading matrix (p, k) with the prior `pm.Normal(name, 0, scale)`, that samples much faster.

    The posterior is that of `pm.Normal` loadings in every model. The gain in speed is for models
    that a rotation of the factors leaves unchanged. Their draws wander over the rotations, so use
    `align` or `adopt` before you summarise them.

    Parameters
    ----------
    data : DataFrame, array (n, p) or Moments
        The variables that load on the factors, in the model's order and units. They only choose
        the coordinates and the start, so they affect speed and never the posterior.
    scale : float or tensor
        The prior's standard deviation, in the data's units: one, or one for each variable (p, 1),
        factor (1, k) or loading (p, k). It may be a random variable.
    dims : (str, str), optional
        The dims of the variables and of the factors.
    explore_rotations : bool
        It has no effect: the rotation is always sampled.
    """
    model = FactorModel(as_integer(n_factors, "n_factors", 1), ordinal=False)
    problem = pose(observe(data, model).moments, model)
    return rotation_free_loadings(name, problem, problem.data.scale, scale, dims)
