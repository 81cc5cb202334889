"""The plain PyMC model behind `sample`."""

from typing import Any

from fa_pymc.core.solvers.quasi_newton import starting_point
from fa_pymc.core.solvers.search import usual_start
from fa_pymc.data.moments import as_moments
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.inputs import make_problem, raw_rows


def build_model(
    data: Any, n_factors: int, priors: Priors | None = DEFAULT_PRIORS, *, pattern: Any = None
) -> Any:
    """The model as a plain `pm.Model`, to read and extend.

    Its free variables are standardised: `loadings_std`, `uniquenesses_std`, `mean_std` and, if
    the scale is learned, `loading_variance`. `loadings`, `uniquenesses` and `mean` are in the
    data's units. Rows are observed as the `FactorNormal` variable `y`; moments enter as a
    Potential. Initial values avoid the saddle at Λ = 0. `priors=None` gives flat priors.
    """
    from fa_pymc.model.build import factor_model

    moments, rows = as_moments(data), raw_rows(data)
    problem = make_problem(moments, n_factors, priors, pattern=pattern)
    start = starting_point(problem, usual_start(problem).clip(0.05))
    return factor_model(problem, moments.names, None if rows is None else rows.to_numpy(), start)
