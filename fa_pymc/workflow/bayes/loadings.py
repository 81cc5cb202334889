"""`Loadings`: the sampler's rotation-free coordinates, in a model of one's own."""

from typing import Any

from fa_pymc.core.problem import Problem
from fa_pymc.data.arrays import as_integer
from fa_pymc.model.distributions.loadings import rotation_free_loadings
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
    explore_rotations: bool = False,
) -> Any:
    """A loading matrix (p, k) with the prior `pm.Normal(name, 0, scale)`, that samples much faster.

    It is for a model that rotation leaves unchanged: one that uses the loadings only through ΛΛᵀ,
    or together with scores or coefficients whose priors treat all directions among the factors
    alike. The draws then have the posterior of `pm.Normal` loadings, in one orientation, which
    `align` can change. `FactorNormal` refuses loadings built from these in a way that rotation
    changes. A prior or a Potential that singles out a factor cannot be detected, and would give a
    wrong posterior.

    Parameters
    ----------
    data : DataFrame, array (n, p) or Moments
        The variables that load on the factors, in the model's order and units. They only choose
        the coordinates and the start, so they affect speed and never the posterior.
    scale : float or tensor
        The prior's standard deviation, in the data's units: one, or one for each variable (p, 1).
        It may be a random variable.
    dims : (str, str), optional
        The dims of the variables and of the factors.
    explore_rotations : bool
        Sample the rotation as well. The draws then wander as those of `pm.Normal` do, and the
        posterior is right for any model, though only those above gain speed.
    """
    model = FactorModel(as_integer(n_factors, "n_factors", 1), ordinal=False)
    problem = pose(observe(data, model).moments, model)
    assert isinstance(problem, Problem)
    units = problem.data.scale
    return rotation_free_loadings(name, problem, units, scale, dims, bool(explore_rotations))
