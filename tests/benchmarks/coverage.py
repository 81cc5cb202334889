"""How often 95% intervals cover, in samples of 500 from the Holzinger–Swineford fit."""

from functools import partial

import numpy as np

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.helpers import HS, permutation_to


def covers(truth, bootstrap, heavy, rows):
    if heavy:  # a multivariate t with 8 degrees of freedom and the same covariance
        rng = np.random.default_rng(rows[0].view(np.uint64))
        rows = (rows - truth.mean.to_numpy()) * np.sqrt(6 / rng.chisquare(8, (len(rows), 1)))
    options = {"rotation": truth.rotation}
    errors = (
        fa.bootstrap(rows, 3, n_replicates=200, **options)
        if bootstrap
        else fa.fit(rows, 3, **options).standard_errors()
    )
    order = permutation_to(errors.estimates.standardized_loadings, truth.standardized().loadings)
    phi = (order @ truth.factor_correlation.to_numpy() @ order.T)[np.triu_indices(3, 1)]
    true = np.r_[np.ravel(truth.loadings.to_numpy() @ order.T), truth.uniquenesses, phi]
    table = errors.intervals()
    true = true[: len(table)]
    inside = (
        ((table["lower"] < true) & (true < table["upper"])).mask(table["se"].isna()).astype(float)
    )
    return inside.groupby("parameter").mean().to_dict()


header(
    "Rotation", "rows", "intervals", "samples", "loadings", "uniquenesses", "factor correlations"
)
for rotation, heavy, bootstrap, size in [
    *((name, False, False, 1000) for name in ("varimax", "oblimin", "promax")),
    ("promax", True, False, 1000),
    ("promax", True, True, 60),
]:
    truth = fa.fit(HS, 3, rotation=rotation)
    statistic = partial(covers, truth, bootstrap, heavy)
    means = fa.simulation_study(truth.parameters, 500, statistic, n_replicates=size).mean()
    cells = (
        f"{means[key]:.1%}" if key in means else ""
        for key in ("loadings", "uniquenesses", "factor_correlation")
    )
    row(
        rotation,
        "t₈" if heavy else "Gaussian",
        "bootstrap" if bootstrap else "Wald",
        f"{size:,}",
        *cells,
    )
