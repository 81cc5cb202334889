"""The normal family: how the posterior is drawn."""

from dataclasses import dataclass

from fa_pymc.families.sampler import Sampler


@dataclass(frozen=True)
class NormalSampler(Sampler):
    pass
