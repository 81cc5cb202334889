"""Standard errors of oblimin loadings, ours and lavaan's two kinds, over the simulated spread.

The samples are 100 times as large as Holzinger and Swineford's, so that asymptotics hold.
"""

import numpy as np
from scipy.stats import wishart

import fa_pymc as fa
from tests.benchmarks.common import header, in_r, row
from tests.helpers import HS, permutation_to

fit, n = fa.fit(HS, 3, rotation="oblimin"), 100 * len(HS)
replicates = []
for S in wishart(n, fit.covariance / n, seed=0).rvs(5000):
    found = fa.fit(fa.Moments.from_covariance(S, n), 3, rotation="oblimin", n_starts=1).loadings
    replicates.append(found.to_numpy() @ permutation_to(found, fit.loadings))
spread = 10 * np.std(replicates, axis=0)
found = {"fa_pymc": fit.standard_errors(robust=False).loadings.to_numpy()}
for name, kind in [("lavaan's default", "bordered"), ('with `rotation.se="delta"`', "delta")]:
    peer = in_r("errors", HS, 3, kind)
    found[name] = peer["se"] @ np.abs(permutation_to(peer["loadings"], fit.loadings))
header("Standard error / simulated spread", "least", "largest")
for name, errors in found.items():
    row(name, f"{np.min(errors / spread):.2f}", f"{np.max(errors / spread):.2f}")
