"""The judgement of chains, against ArviZ's own diagnostics."""

import numpy as np
import pytest
from arviz_stats.base import array_stats

from fa_pymc.model.sampler.mixing import assess_mixing
from fa_pymc.spec.point import Point


@pytest.mark.parametrize("length", [200, 201])
@pytest.mark.parametrize(("shift", "spread"), [(1, 1), (0, 3)])
def test_mixing_is_the_bulk_ess_and_the_rank_rhat(length, shift, spread):
    mean = np.random.default_rng(0).standard_t(3, (4, length, 2))
    mean[0] = shift + spread * mean[0]
    mean = mean.round(1)  # for ties
    found = assess_mixing(
        [Point(np.ones((*mean.shape, 1)), np.ones_like(mean), mean)], mean[..., :0], 0
    )
    assert found.ess == pytest.approx(array_stats.ess(mean, chain_axis=0, draw_axis=1).min())
    assert found.rhat == pytest.approx(array_stats.rhat(mean, chain_axis=0, draw_axis=1).max())
