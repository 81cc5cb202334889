import gc
import os
import signal

import matplotlib
import pytest
from hypothesis import settings

import fa_pymc as fa
from tests.helpers import HS

# Compiling a graph takes far longer than a test runs it, so a test of Numba's route asks for that
# mode. PyTensor reads this when it is first imported, which importing the package does not do.
os.environ["PYTENSOR_FLAGS"] = ",".join(
    ["mode=FAST_COMPILE,cxx=,traceback__limit=0", os.environ.get("PYTENSOR_FLAGS", "")]
)
# Graphs and compilers make millions of objects, and each search for cycles goes through them all.
gc.set_threshold(100_000, 10, 100)
# A shell's background job ignores Ctrl-C, and so would the tests that press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture
def few_extras(monkeypatch):
    """For tests that read only the posterior: what is drawn beside it is made in token amounts."""
    monkeypatch.setattr("fa_pymc.workflow.bayes.extend.SMALL_LIKELIHOOD", 0)
    monkeypatch.setattr("fa_pymc.workflow.bayes.extend.PREDICTIVE_DRAWS", 4)


@pytest.fixture(scope="session")
def hs_fit():
    return fa.fit(HS, 3)


@pytest.fixture(scope="session")
def hs_posterior():
    return fa.sample(HS, 3, progressbar=False)
