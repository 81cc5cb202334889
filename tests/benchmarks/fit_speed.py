"""`fit` with its varimax loadings read, on one thread, beside scikit-learn, factanal and lavaan.

With the argument `growth`: its growth in n and p instead. With `scikit-learn`: only that peer.
With `R`: only the other two.
"""

import os
import sys
import tracemalloc
from functools import partial

import numpy as np
from sklearn.decomposition import FactorAnalysis

import fa_pymc as fa
from fa_pymc.data.threads import one_blas_thread
from tests.benchmarks.common import header, in_r, row, simulated, timed
from tests.helpers import BFI, HS

SIZES = [(5000, 200, 10), (5000, 1000, 10), (200, 10_000, 5), (200_000, 50, 5)]


def with_loadings(*arguments, **options):
    fit = fa.fit(*arguments, **options)
    return fit, fit.loadings


def mixed_sizes(n, p, k):
    """Each variable has one loading from 0.3 to 0.85, and small ones on the other factors."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(0, 0.1, (p, k))
    loadings[np.arange(p), np.arange(p) % k] = rng.uniform(0.3, 0.85, p)
    uniquenesses = np.maximum(1 - np.sum(loadings**2, axis=1), 0.1)
    return fa.Parameters(loadings, uniquenesses).simulate(n)


def beside_scikit_learn():
    titles = "`fit`", "its pass over the data", "scikit-learn, unrotated", "ratio", "gain in ℓ"
    header("n × p, k", "loadings", *titles)
    for n, p, k in SIZES:
        for kind, simulate in [("clustered", mixed_sizes), ("normal", simulated)]:
            rows = simulate(n, p, k)
            ours, (fit, _) = timed(partial(with_loadings, rows, k), 5)
            summing = timed(partial(fa.Moments.from_data, rows), 3)[0]
            theirs, peer = timed(partial(FactorAnalysis(k).fit, rows), 2 if n < 10**5 else 1)
            estimates = fa.Parameters(peer.components_.T, peer.noise_variance_)
            gain = fit.log_likelihood - fa.log_likelihood(estimates, rows)
            times = (f"{1e3 * t:,.0f} ms" for t in (ours, summing, theirs))
            row(f"{n:,} × {p:,}, {k}", kind, *times, f"{theirs / ours:.1f}×", f"{gain:.1e}")


def beside_factanal():
    header("Data, k, starts", "`fit`", "factanal", "ratio", "gain in D")
    for name, rows, k in [("Holzinger–Swineford", HS, 3), ("bfi, complete cases", BFI.dropna(), 5)]:
        for starts in (1, 10, None):  # by default factanal takes one start
            call, own_times, peers = partial(with_loadings, rows, k, n_starts=starts), [], []
            for _ in range(2):  # by turns, so that a slow spell of the machine falls on both
                own_times.append(timed(call, 10)[0])
                peers.append(in_r("factanal", rows, k, starts or 1))
            ours, fit = min(own_times), call()[0]
            peer = min(peers, key=lambda one: one["seconds"])
            times = (f"{1e3 * t:.1f} ms" for t in (ours, peer["seconds"]))
            gain = peer["discrepancy"] - fit.discrepancy
            label = f"{name}, {k}, {starts or f'default: {fit.n_starts} against 1'}"
            row(label, *times, f"{peer['seconds'] / ours:.2g}×", f"{gain:.0e}")


def beside_lavaan():
    header("bfi with missing values, k = 5", "seconds", "ℓ")
    ours, (fit, _) = timed(partial(with_loadings, BFI, 5), 3)
    row("`fit` with varimax", f"{ours:.2f}", f"{fit.log_likelihood:.4f}")
    peer = in_r("lavaan", BFI, 5)
    seconds = f"{peer['seconds']:.2f} ({peer['seconds'] / ours:.1f}×)"
    row(
        "lavaan's `efa`, without standard errors or tests", seconds, f"{peer['log_likelihood']:.4f}"
    )


def growth():
    header("n × p, k", "time, memory", "at 10 n", "at 10 p")
    for n, p, k in SIZES:
        cells = []
        for shape in [(n, p), (10 * n, p), (n, 10 * p)]:
            rows = simulated(*shape, k)
            seconds = timed(partial(fa.fit, rows, k), 2)[0]
            tracemalloc.start()
            fa.fit(rows, k)
            cells.append(
                f"{1e3 * seconds:,.0f} ms, {tracemalloc.get_traced_memory()[1] / rows.nbytes:.2f}×"
            )
            tracemalloc.stop()
        row(f"{n:,} × {p:,}, {k}", *cells)


os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for R
with one_blas_thread():
    if sys.argv[1:] == ["growth"]:
        growth()
    elif sys.argv[1:] == ["scikit-learn"]:
        beside_scikit_learn()
    else:
        if sys.argv[1:] != ["R"]:
            beside_scikit_learn()
        beside_factanal()
        beside_lavaan()
