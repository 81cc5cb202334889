"""How often 95% intervals cover, in samples of 500 from fits to Holzinger and Swineford's data."""

import numpy as np
import pandas as pd

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.helpers import HS, THREE, permutation_to

N_OBS, SAMPLES = 500, 400
KINDS = ("loadings", "uniquenesses", "factor_correlation")
# Factors and errors (n, m), each with mean 0 and variance 1.
SOURCES = {
    "Gaussian": lambda rng, size: rng.standard_normal(size),
    "t₈": lambda rng, size: rng.standard_normal(size) * np.sqrt(6 / rng.chisquare(8, (size[0], 1))),
    "skewed": lambda rng, size: (rng.chisquare(4, size) - 4) / np.sqrt(8),
}


def covered(truth, source, rng):
    """The share of each kind of interval that covers, and whether each test of fit rejects."""
    loadings, spreads = truth.parameters.loadings, np.sqrt(truth.uniquenesses.to_numpy())
    rows = source(rng, (N_OBS, 12)) @ np.hstack([loadings, np.diag(spreads)]).T
    fit = fa.fit(pd.DataFrame(rows, columns=HS.columns), truth.model, rotation=truth.rotation)
    order = permutation_to(fit.standardized().loadings, truth.standardized().loadings)
    true = {
        "loadings": truth.loadings.to_numpy() @ order.T,
        "uniquenesses": truth.uniquenesses.to_numpy(),
        "factor_correlation": order @ truth.factor_correlation.to_numpy() @ order.T,
    }
    found = {}
    for robust, p_value in [(True, fit.indices.p_value_scaled), (False, fit.indices.p_value)]:
        errors = fit.standard_errors(robust)
        for kind in KINDS:
            error = getattr(errors, kind).to_numpy()
            gaps = np.abs(getattr(fit, kind).to_numpy() - true[kind])[error > 0]
            found[robust, kind] = np.mean(gaps < 1.96 * error[error > 0]) if gaps.size else np.nan
        found[robust, "test"] = p_value < 0.05
    return found


if __name__ == "__main__":
    header("Model", "rows", "loadings", "uniquenesses", "factor correlations", "test rejects")
    truths = {"promax": fa.fit(HS, 3, rotation="promax"), "confirmatory": fa.fit(HS, THREE)}
    for model, truth in truths.items():
        for name, source in SOURCES.items():
            rng = np.random.default_rng(0)
            means = pd.DataFrame([covered(truth, source, rng) for _ in range(SAMPLES)]).mean()
            cells = (f"{means[True, x]:.1%} ({means[False, x]:.1%})" for x in (*KINDS, "test"))
            row(model, name, *cells)
