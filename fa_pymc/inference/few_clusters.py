"""When there are too few clusters for robust standard errors and scaled tests."""

from fa_pymc.data.groups import GroupedMoments
from fa_pymc.display import visible

# With fewer, the 5% test rejects about one true model in eight, or more: see the benchmarks.
FEWEST_CLUSTERS = 25


def too_few_clusters(data: GroupedMoments) -> list[str]:
    """A warning, if the clusters of some group are too few or too unequal in size."""
    by_label = {label: own.clustering for label, own in data.groups.items() if own.clustering}
    if not by_label:
        return []
    label, fewest = min(by_label.items(), key=lambda pair: pair[1].effective_clusters)
    if (worth := round(fewest.effective_clusters)) >= FEWEST_CLUSTERS:
        return []
    found = str(fewest.n_clusters)
    if data.is_grouped:
        found += f" in group {visible(label)}"
    if fewest.n_clusters >= FEWEST_CLUSTERS:
        found += f", so unequal in size that their effective number is {worth}"
    return [
        f"The clusters are too few: {found}. With under {FEWEST_CLUSTERS}, tests reject far too "
        "often, and intervals tend to be too narrow."
    ]


def fewer_than_parameters(data: GroupedMoments, n_parameters: int) -> list[str]:
    """A caution, if the clusters cannot show the error of every combination of the parameters."""
    clustering = data.pooled.clustering
    if clustering is None or clustering.n_clusters > n_parameters:
        return []
    return [
        f"The {clustering.n_clusters} clusters do not outnumber the {n_parameters} parameters, so "
        "the estimates' covariance matrix is singular. Each standard error can still be used, but "
        "the tests of fit are only approximate."
    ]
