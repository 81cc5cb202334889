"""The ordinal family: the distribution of single observations, given the parameters."""

from dataclasses import dataclass

from fa_pymc.data.items import Coding
from fa_pymc.families.distribution import Distribution


@dataclass(frozen=True)
class OrdinalDistribution(Distribution):
    coding: Coding
