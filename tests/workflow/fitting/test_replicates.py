from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import BFI, HS, standard

MODEL = standard(np.kron(np.eye(2), np.full((4, 1), 0.7)) + np.array([0.1, 0]))


def test_the_bootstrap_agrees_on_gaussian_rows_and_widens_on_heavy_tails():
    rows = MODEL.simulate(1500)
    theory = fa.fit(rows, 2, rotation="promax").standard_errors(robust=False)
    resampled = fa.bootstrap(rows, 2, rotation="promax", n_replicates=300)
    assert_allclose(resampled.intervals()["se"], theory.intervals()["se"], rtol=0.2)
    assert_allclose(resampled.intervals()["lower"], theory.intervals()["lower"], atol=0.02)
    heavy = rows / np.sqrt(np.random.default_rng(0).chisquare(6, (1500, 1)) / 6)
    ratio = (
        fa.bootstrap(heavy, 2, n_replicates=100).uniquenesses
        / fa.fit(heavy, 2).standard_errors(robust=False).uniquenesses
    )
    assert ratio.mean() > 1.2


def jobs(executor):
    def discrepancy(rows):
        return {"D": fa.fit(rows, 2).discrepancy}

    return [
        fa.bootstrap(MODEL.simulate(300), 2, n_replicates=45, executor=executor).intervals(),
        fa.compare(HS, [1, 2, 3], loo=False, executor=executor),
        fa.compare(
            HS.iloc[:, :6], [1, 2], draws=300, chains=2, progressbar=False, executor=executor
        ),
        fa.simulation_study(MODEL, 200, discrepancy, n_replicates=6, executor=executor),
    ]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_results_do_not_depend_on_the_workers():
    serial = jobs(None)
    options = {
        "n_workers": 1,
        "threads_per_worker": 2,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        LocalCluster(**options) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(3) as threads,
    ):
        for executor in (client.get_executor(), threads):
            for ours, expected in zip(jobs(executor), serial):
                pd.testing.assert_frame_equal(ours, expected, rtol=1e-9)
        moments = fa.Moments.from_data(dd.from_pandas(BFI, npartitions=5))
    assert_allclose(fa.fit(moments, 5, n_starts=1).log_likelihood, -112815.3001, atol=1e-4)
