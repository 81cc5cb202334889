"""`fit` beside scikit-learn, factanal and lavaan, from raw rows; then its growth in n and p."""

import tracemalloc
from functools import partial

from sklearn.decomposition import FactorAnalysis

import fa_pymc as fa
from tests.benchmarks.common import header, in_r, row, simulated, timed
from tests.helpers import BFI, HS

SIZES = [(5000, 200, 10), (5000, 1000, 10), (200, 10_000, 5), (200_000, 50, 5)]


def rotated(*arguments, **options):
    fit = fa.fit(*arguments, **options)
    return fit, fit.loadings


header(
    "n × p, k",
    "`fit`",
    "its pass over the data",
    "scikit-learn",
    "ratio",
    "with varimax",
    "gain in ℓ",
)
for n, p, k in SIZES:
    rows = simulated(n, p, k)
    ours, fit = timed(partial(fa.fit, rows, k), 7)
    summing, turning = (
        timed(partial(fa.Moments.from_data, rows), 7)[0],
        timed(partial(rotated, rows, k), 5)[0],
    )
    theirs, peer = timed(partial(FactorAnalysis(k).fit, rows), 3)
    gain = fit.log_likelihood - fa.log_likelihood(
        fa.Parameters(peer.components_.T, peer.noise_variance_), rows
    )
    times = (f"{1e3 * t:,.0f} ms" for t in (ours, summing, theirs))
    row(
        f"{n:,} × {p:,}, {k}",
        *times,
        f"{theirs / ours:.1f}×",
        f"{theirs / turning:.1f}×",
        f"{gain:.1e}",
    )

header("Data, k, starts", "`fit`", "factanal", "ratio", "with varimax", "gain in D")
for name, rows, k in [("Holzinger–Swineford", HS, 3), ("bfi, complete rows", BFI.dropna(), 5)]:
    for starts in (1, 10):
        ours, fit = timed(partial(fa.fit, rows, k, n_starts=starts), 20)
        turning = timed(partial(rotated, rows, k, n_starts=starts), 20)[0]
        peer = in_r("factanal", rows, k, starts)
        times = (f"{1e3 * t:.1f} ms" for t in (ours, peer["seconds"]))
        gain = peer["discrepancy"] - fit.discrepancy
        ratios = (f"{peer['seconds'] / t:.1f}×" for t in (ours, turning))
        row(f"{name}, {k}, {starts}", *times, *ratios, f"{gain:.0e}")

header("bfi with missing cells, k = 5", "seconds", "ℓ")
ours, (fit, _) = timed(partial(rotated, BFI, 5), 3)
row("`fit` with varimax", f"{ours:.2f}", f"{fit.log_likelihood:.4f}")
for name, option in [
    ("lavaan's `efa`", "default"),
    ("with varimax and no standard errors", "lean"),
]:
    peer = in_r("lavaan", BFI, 5, option)
    seconds = f"{peer['seconds']:.2f} ({peer['seconds'] / ours:.1f}×)"
    row(name, seconds, f"{peer['log_likelihood']:.4f}")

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
