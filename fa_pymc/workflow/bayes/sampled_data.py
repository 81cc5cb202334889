"""The data that a posterior was sampled from, out of its tree."""

import numpy as np

from fa_pymc.data.groups import GroupedMoments
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.spec.point import Point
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
    return read.data
