"""The coverage of cluster-robust intervals, and how often the scaled test rejects a true model."""

import sys

import numpy as np

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.helpers import pupils

TEXT = "f =~ y1 + y2 + y3\n g =~ y4 + y5 + y6"
TRUTH = np.repeat([1, 0.51, 0.49, 0.196], [4, 6, 2, 1])
KINDS = slice(0, 4), slice(4, 12), slice(12, 13)  # loadings, variances and the covariance
DESIGNS = {
    **{f"{n} of 12": np.full(n, 12) for n in (50, 30, 20, 10)},
    "45 of 6, and 5 of 66": np.repeat([6, 66], [45, 5]),
}


def outcomes(fit):
    table = fit.table().query("se != 0")
    table = table.iloc[
        np.argsort((table["op"] == "~~") & (table["lhs"] != table["rhs"]), kind="stable")
    ]
    covers = ((table["lower"] < TRUTH) & (table["upper"] > TRUTH)).to_numpy()
    return [
        *(covers[kind].mean() for kind in KINDS),
        covers.mean(),
        fit.indices.p_value < 0.05,
    ]


def main(n_samples=400):
    header("Clusters", "worth", "loadings", "variances", "covariance", "all", "test rejects")
    runs = [(name, sizes, "school") for name, sizes in DESIGNS.items()]
    for name, sizes, cluster in [*runs, ("50 of 12, ignored", DESIGNS["50 of 12"], None)]:
        rng = np.random.default_rng(0)
        samples = (pupils(len(sizes), sizes, rng) for _ in range(n_samples))
        found = [outcomes(fa.fit(rows, TEXT, cluster=cluster, n_starts=1)) for rows in samples]
        worth = round(sizes.sum() ** 2 / (sizes @ sizes))
        row(name, worth, *(f"{share:.1%}" for share in np.mean(found, axis=0)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
