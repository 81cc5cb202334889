"""The normal family: the distribution of single observations, given the parameters."""

from dataclasses import dataclass

from fa_pymc.families.distribution import Distribution


@dataclass(frozen=True)
class NormalDistribution(Distribution):
    pass
