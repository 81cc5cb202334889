"""The data that a posterior was sampled from, out of its tree."""

from dataclasses import replace

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments, summarize_rows
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.layout import by_name
from fa_pymc.workflow.bayes.posterior import SAME_VALUE, Posterior

SAME_CHECKSUM = 0.01  # a log-likelihood that moves by less is that of the same data, rounded


def checksum(data: GroupedMoments) -> float:
    """The log-likelihood at an arbitrary point, which changes if the correlations do."""
    p = len(data.pooled.names)
    point = Point(np.full((p, 1), 0.5), np.full(p, 0.75), np.zeros(p))
    return sum(evaluate(stack, point)[0] for stack in data.stacks)


def was_sampled(data: GroupedMoments, read: Posterior) -> bool:
    if (data.pooled.names, data.labels, data.pooled.n_obs) != (read.names, read.groups, read.n_obs):
        return False
    shared = data.pooled.standardized
    gaps = np.abs([shared.center - read.center, shared.scale - read.scale])
    if (gaps > SAME_VALUE * read.scale).any():
        return False
    recorded = read.tree.posterior.attrs.get("data_checksum")  # format 1 has none
    return recorded is None or abs(checksum(data) - recorded) <= SAME_CHECKSUM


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
