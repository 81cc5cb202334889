"""How often rows are called dependent: false alarms first, and then power."""

import numpy as np
from scipy.signal import lfilter

from fa_pymc.data.autocorrelation import find_autocorrelation

SAMPLES = 500
SHAPES = [(30, 4), (100, 6), (100, 20), (1000, 10)]


def one_factor(rng, n, p, loading=0.8):
    noise = np.sqrt(1 - loading**2) * rng.standard_normal((n, p))
    return loading * rng.standard_normal((n, 1)) + noise


def by_group(rng, n, p):
    """Four groups whose means are about three standard deviations apart."""
    return one_factor(rng, n, p) + 2 * rng.standard_normal((4, p))[np.sort(rng.integers(4, size=n))]


def by_total(rng, n, p):
    rows = one_factor(rng, n, p, loading=0.9)
    return rows[np.argsort(rows.sum(axis=1))]


def by_column(rng, n, p):
    rows = one_factor(rng, n, p, loading=0.9)
    return rows[np.argsort(rows[:, 0])]


def by_answers(rng, n, p):
    rows = 1.0 * (one_factor(rng, n, p) > 0)
    return rows[np.lexsort(rows.T[::-1])]


def autoregressive(coefficient):
    return lambda rng, n, p: lfilter([1], [1, -coefficient], rng.standard_normal((n, p)), axis=0)


KINDS = {
    "independent": one_factor,
    "sorted by group": by_group,
    "sorted by total score": by_total,
    "sorted by a column": by_column,
    "binary, sorted by answers": by_answers,
    "autoregressive, 0.3": autoregressive(0.3),
    "autoregressive, 0.7": autoregressive(0.7),
    "autoregressive, 0.9": autoregressive(0.9),
    "random walks": autoregressive(1),
}


def share_flagged(kind, n, p, samples=SAMPLES):
    rng = np.random.default_rng(0)
    return np.mean([find_autocorrelation(kind(rng, n, p)) is not None for _ in range(samples)])


if __name__ == "__main__":
    print(f"| Rows | {' | '.join(f'{n:,} × {p}' for n, p in SHAPES)} |")
    print("| --- " * (len(SHAPES) + 1) + "|")
    for name, kind in KINDS.items():
        print(f"| {name} | {' | '.join(f'{share_flagged(kind, *s):.1%}' for s in SHAPES)} |")
