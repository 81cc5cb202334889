"""The data that a posterior was sampled from, out of its tree."""

from fa_pymc.data.groups import GroupedMoments
from fa_pymc.workflow.bayes.posterior import Posterior


def sampled_data(read: Posterior) -> GroupedMoments | None:
    return read.data
