import matplotlib
import pytest
from hypothesis import settings

import fa_pymc as fa
from tests.helpers import HS

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def hs_fit():
    return fa.fit(HS, 3)


@pytest.fixture(scope="session")
def hs_posterior():
    return fa.sample(HS, 3, progressbar=False)
