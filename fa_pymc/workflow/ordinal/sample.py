"""The PyMC definition of a model with ordinal items."""

from typing import Any

from fa_pymc.data.groups import GroupedMoments
from fa_pymc.families.choose import family_of
from fa_pymc.families.refusals import Feature
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.bayes.tree import posterior_tree
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import as_priors
from fa_pymc.workflow.observations import Observations
from fa_pymc.workflow.problems import check_model


def build_ordinal_model(data: GroupedMoments, model: FactorModel, priors: Priors | None) -> Any:
    from fa_pymc.families.ordinal.probit_model import ordinal_model

    check_model(data, model)
    family = family_of(data, model)
    if as_priors(priors) is None:
        family.require(Feature.NO_PRIORS)
    model = family.as_fitted(model)
    problem = family.sampler.pose(data, model, priors)
    return ordinal_model(problem, *family.sampler.rows(data), as_matrix=not model.is_text)


def adopt_ordinal(
    seen: Observations, reference: Fit, priors: Priors, posterior: Any, attrs: dict[str, Any]
) -> Any:
    """A tree like that of `sample`, from the `posterior` of `build_ordinal_model`."""
    sampler = reference.family.sampler
    problem = sampler.pose(reference.data, reference.model, priors)
    theta = sampler.read_pymc_draws(problem, posterior)
    own = sampler.own_variables(problem, theta)
    return posterior_tree(seen, reference, problem, theta, own, {}, attrs)
