"""The data that a posterior was sampled from, out of its tree."""

from dataclasses import replace

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments, summarize_rows
from fa_pymc.workflow.bayes.layout import by_name
from fa_pymc.workflow.bayes.posterior import Posterior


def sampled_data(read: Posterior) -> GroupedMoments | None:
    """None if the tree lacks them. Their standardisation is the posterior's."""
    if read.rows is not None:
        values = read.rows
        if read.row_offsets is not None:  # the likelihood is that at the rows' average means
            values = values - read.row_offsets.mean(axis=0) * read.scale
        rows = [values[read.row_groups == g] for g in range(len(read.groups))]
        if len(read.rows) != read.n_obs:  # some were selected, and they have another likelihood
            return None
        return GroupedMoments(dict(zip(read.groups, (summarize_rows(x, read.names) for x in rows))))
    constants = read.tree.constant_data
    if "sample_covariance" not in constants:
        return None

    def by_group(name: str, *dims: str) -> Array:
        values = by_name(constants[name], (*read.group_dims, *dims), read.labels)
        return values if read.group_dims else values[None]

    groups = {}
    for label, size, mean, covariance in zip(
        read.groups,
        by_group("sample_size"),
        by_group("sample_mean", "indicator"),
        by_group("sample_covariance", "indicator", "indicator_bis"),
    ):
        moments = Moments.from_covariance(covariance, int(size), mean=mean)
        groups[label] = replace(moments, names=read.names)
    return GroupedMoments(groups)
