"""The ordinal family: how the posterior is drawn."""

from dataclasses import dataclass

from fa_pymc.data.items import Coding
from fa_pymc.families.sampler import Sampler


@dataclass(frozen=True)
class OrdinalSampler(Sampler):
    coding: Coding
