"""A posterior with ordinal items: its thresholds, its rows, and what is computed from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Coding, threshold_names
from fa_pymc.families.ordinal.margins import FAR
from fa_pymc.workflow.bayes.layout import DRAWS, by_name, merge_chains
from fa_pymc.workflow.bayes.posterior import Posterior

THRESHOLDS = ("ordinal", "threshold")


@dataclass(frozen=True, eq=False)
class OrdinalPosterior:
    """What `read` cannot say, since it sees only the latent responses."""

    read: Posterior

    @cached_property
    def coding(self) -> Coding:
        assert self.read.coding is not None
        return self.read.coding

    @cached_property
    def cuts(self) -> Array:
        """(s, p, C + 1), as `Margins` has them."""
        coding, group = self.coding, self.read.tree.posterior
        if "thresholds" not in group:
            raise ValueError(
                "The posterior has lost its variable thresholds. Pass the whole of it."
            )
        size = coding.n_categories.max() + 1
        labels = {"ordinal": coding.ordinal, "threshold": threshold_names(size - 2)}
        thresholds = merge_chains(by_name(group["thresholds"], (*DRAWS, *THRESHOLDS), labels))
        cuts = np.full((self.read.size, len(coding.names), size), FAR)
        cuts[:, coding.is_ordinal, 1:-1] = np.nan_to_num(thresholds, nan=FAR)
        cuts[..., 0] = -FAR
        return cuts
