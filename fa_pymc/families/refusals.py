"""What is not offered for a family, with sampling weights or with clusters, and what to do instead.

Each row of the table is a `Feature`, and each column a dict of remedies: a family's `remedies`,
`WITH_WEIGHTS` or `WITH_CLUSTERS`. A feature that a column does not list is offered. The manual's
list is tested against this table.
"""

from enum import StrEnum


class Feature(StrEnum):
    """What a user can ask for. Each value is the subject of its refusal."""

    OTHER_FAMILY = "A family other than the default"
    SUMMARIES = "An analysis of moments, a matrix or a Dask table"
    MAP = "A MAP fit"
    POSTERIOR = "A posterior"
    LOO = "LOO"
    EVIDENCE = "The evidence"
    FIT_INDICES = "A posterior of the fit indices"
    LAPLACE = "Laplace's approximation"
    COMPARE_METHODS = "A comparison with ML, MAP and Laplace"
    PROFILE = "A profile interval"
    WALK = "A walk"
    BARTLETT_SCORES = "Bartlett's method for factor scores"
    IMPUTE_FROM_FIT = "Imputation from a fit"
    LIKELIHOOD_OF_FIT = "The likelihood of a least-squares fit"
    GAUSSIAN_LIKELIHOOD = "The Gaussian likelihood"
    EXPLORE_ROTATIONS = "explore_rotations"
    NO_PRIORS = "A PyMC model without priors"
    UNEQUAL_LOADING_SCALES = "A loading_scale that differs within a row"


WITH_WEIGHTS = {
    Feature.MAP: (
        "Sampling weights are for maximum likelihood, since a weighted posterior is too narrow. "
        "Use fit(weights=) without priors"
    ),
    Feature.POSTERIOR: (
        "A posterior cannot take sampling weights, which would make it too narrow. Use fit, or "
        "fa-pymc fit for --weights"
    ),
    Feature.LOO: (
        "Sampling weights are for maximum likelihood, and LOO needs a posterior: pass loo=False, "
        "or add --fast"
    ),
    Feature.EVIDENCE: (
        "Sampling weights are for maximum likelihood, and the marginal likelihood cannot allow for "
        "them"
    ),
    Feature.PROFILE: (
        "The interval would be too narrow. Use standard_errors or table, which allow for the "
        "sampling design"
    ),
}
_INDEPENDENT = "A posterior takes the observations as independent, so it would be too narrow"
WITH_CLUSTERS = {
    Feature.MAP: f"{_INDEPENDENT}. Use fit(cluster=) without priors",
    Feature.POSTERIOR: (
        f"{_INDEPENDENT}. Use fit or bootstrap, or fa-pymc fit for --cluster; or model the "
        "clusters in a PyMC model of your own"
    ),
    Feature.LOO: f"{_INDEPENDENT}, and LOO needs one: pass loo=False, or add --fast",
    Feature.EVIDENCE: f"{_INDEPENDENT}. The marginal likelihood would favour too large a model",
    Feature.PROFILE: WITH_WEIGHTS[Feature.PROFILE],
}


def check_design(feature: Feature, weights: object = None, clusters: object = None) -> None:
    """Refuse a feature that cannot allow for the sampling weights or clusters that are given."""
    for name, given, remedies in (
        ("sampling weights", weights, WITH_WEIGHTS),
        ("clusters", clusters, WITH_CLUSTERS),
    ):
        if given is not None and feature in remedies:
            raise ValueError(f"{feature} is not offered with {name}. {remedies[feature]}.")
