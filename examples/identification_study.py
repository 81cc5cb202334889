"""An identification study, from the design to the posterior. Writes its figures here."""

import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import fa_pymc as fa

# 1. The design: nine variables on one factor, and only two of them on a second.
names = [f"x{j}" for j in range(1, 10)]
loadings = pd.DataFrame({"F1": 0.6, "F2": 0.6 * np.isin(names, ["x3", "x6"])}, names)
design = fa.Parameters(loadings, 1 - (loadings**2).sum(axis=1))
on_paper = fa.identify(design)
print(on_paper, fa.walk(design, on_paper.of_kind("structural")[0], steps=5), sep="\n", end="\n\n")

# 2. In a sample, noise hides the exact ridge, and leaves a weak direction.
data = pd.DataFrame(design.simulate(800), columns=names)
fit, posterior = fa.fit(data, 2), fa.sample(data, 2, progressbar=False)
profiles = [fa.profile(fit, name) for name in ("x3", "x6", "x1")]
print(fa.identify(posterior), *profiles, sep="\n", end="\n\n")

figure, axes = plt.subplots(2, 2, figsize=(10, 7.2), layout="constrained")
fa.plots.loadings(fit, ax=axes[0, 0])
fa.plots.spectrum(fit, ax=axes[0, 1])
fa.plots.profile(profiles, ax=axes[1, 0])
fa.plots.ridge(posterior, "x3", ax=axes[1, 1])
figure.savefig("ridge_study.png")

# By default the sampler leaves the rotation out. Here NUTS itself travels along it, slowly.
with warnings.catch_warnings():
    warnings.simplefilter("ignore", fa.ConvergenceWarning)  # a short run, for the picture
    wandering = fa.sample(data, 2, explore_rotations=True, draws=500, chains=2, progressbar=False)
fa.plots.orbit(wandering, ["x1", "x3"]).savefig("orbit.png")

# 3. A triangular constraint asks the leading variables to tell the factors apart. Holzinger and
# Swineford's three verbal tests cannot: they measure the same one.
data = fa.datasets.holzinger_swineford()[["x4", "x5", "x6", "x1", "x2", "x3", "x7", "x8", "x9"]]
free = fa.sample(data, 3, progressbar=False)
with warnings.catch_warnings():
    warnings.simplefilter("ignore", fa.ConvergenceWarning)  # printed below
    triangular = fa.sample(data, 3, pattern=np.tri(9, 3), progressbar=False)

figure, axes = plt.subplots(1, 2, figsize=(9, 4.9), layout="constrained", sharex=True, sharey=True)
for ax, (title, tree) in zip(axes, [("Triangular", triangular), ("Unconstrained, aligned", free)]):
    draws = tree.posterior["loadings"]
    effort = tree.sample_stats["n_steps"].sum() / az.ess(draws.isel(indicator=slice(3, None))).min()
    print(f"{title}: {float(effort):.0f} gradients per effective draw. {fa.diagnose(tree)}")
    for name, color, marker in [("x3", "#0072B2", "o"), ("x7", "#E69F00", "s")]:
        points = draws.sel(indicator=name).to_numpy().reshape(-1, 3)[::4]
        ax.scatter(
            points[:, 1], points[:, 2], 8, color, marker=marker, alpha=0.5, linewidths=0, label=name
        )
    ax.set(title=title, xlabel="loading on F2", ylabel="loading on F3", aspect="equal")
ax.legend(markerscale=2.5)
figure.savefig("triangular.png")

# 4. Local is not global. Two forms share one variable, which cannot link two factors: either form
# can be mirrored about it. And six variables leave three factors two exact solutions.
on_two = [[0.7, 0.2], [0.2, 0.7], [0.6, -0.4], [0.5, 0.5], [0.7, -0.1]]
on_two += [[0.6, 0.3], [0.1, 0.8], [0.7, 0.3], [0.3, -0.6]]
loadings = pd.DataFrame(on_two, names)
truth = fa.Parameters(loadings, 1 - (loadings**2).sum(axis=1))
data = pd.DataFrame(truth.simulate(1000), columns=names)
data.iloc[:500, 5:] = data.iloc[500:, :4] = np.nan
linked = fa.sample(data, 2, progressbar=False)
print(fa.identify(linked), fa.diagnose(linked), sep="\n", end="\n\n")

on_three = [[-5, 7, -2], [3, -4, 6], [7, -2, 2], [-3, 6, -4], [-1, -2, 8], [-5, 2, 6]]
loadings = pd.DataFrame(on_three, names[:6]) / 10
truth = fa.Parameters(loadings, 1 - (loadings**2).sum(axis=1))
exact = fa.Moments.from_covariance(pd.DataFrame(truth.covariance, columns=names[:6]), 1_000_000)
two_roots = fa.sample(exact, 3, progressbar=False)
print(fa.identify(two_roots), fa.diagnose(two_roots), sep="\n")

figure, axes = plt.subplots(1, 2, figsize=(11, 4.6), layout="constrained")
fa.plots.solutions(linked, ax=axes[0])
fa.plots.solutions(two_roots, ax=axes[1])
figure.savefig("solutions.png")

# 5. A second-order factor with two indicators: the data determine only its loadings' product.
text = "visual =~ x1 + x2 + x3; verbal =~ x4 + x5 + x6; g =~ visual + verbal"
second_order = fa.sample(fa.datasets.holzinger_swineford(), text, chains=2, progressbar=False)
figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
fa.plots.directions(second_order, ax=axes[0])
fa.plots.ridge(second_order, ax=axes[1])
figure.savefig("directions.png")
