"""A zero score proves little: a point that is not stationary, a ridge and a saddle."""

import numpy as np

import fa_pymc as fa

cases = {
    "Two variables, off the optimum": ([0.5, 0.4], [0.75, 0.84], [[1.1, 0.25], [0.25, 0.9]]),
    "One variable: only λ² + ψ is identified": ([np.sqrt(0.7)], [0.3], [[1.0]]),
    "Zero loadings, although the variables correlate": ([0, 0], [1, 1], [[1, 0.2], [0.2, 1]]),
}
for title, (loadings, uniquenesses, S) in cases.items():
    point, data = fa.Parameters(loadings, uniquenesses), fa.Moments.from_covariance(S, n_obs=100)
    score = fa.score(point, data)
    print(title, score, f"B = {score.residual.round(4).tolist()}", sep="\n")
    print(fa.classify(point, data), end="\n\n")
