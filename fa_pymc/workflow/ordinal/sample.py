"""The PyMC definition of a model with ordinal items."""

from typing import Any

from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.bayes.tree import posterior_tree
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.observations import Observations


def adopt_ordinal(
    seen: Observations, reference: Fit, priors: Priors, posterior: Any, attrs: dict[str, Any]
) -> Any:
    """A tree like that of `sample`, from the `posterior` of `build_ordinal_model`."""
    sampler = reference.family.sampler
    problem = sampler.pose(reference.data, reference.model, priors)
    theta = sampler.read_pymc_draws(problem, posterior)
    own = sampler.own_variables(problem, theta)
    return posterior_tree(seen, reference, problem, theta, own, {}, attrs)
