"""Pictures of what the data cannot tell."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator
from scipy.special import chdtri

from fa_pymc.plots.canvas import BLUE, COLORS, GREEN, GREY, ORANGE, PINK, RED, literal, panels
from fa_pymc.workflow.bayes.layout import merge_chains
from fa_pymc.workflow.bayes.posterior import Posterior, standardized_draws
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.identification.profiles import Profile
from fa_pymc.workflow.identification.result import Identification
from fa_pymc.workflow.inputs import position_of


def orbit(
    posterior: xr.DataTree, variables: Sequence[Any] | None = None, *, ax: Any = None
) -> PlotCollection:
    """Draws of some variables' loadings, circling the rotations as sampled, and once aligned.

    The panels show the first two factors; with one factor, its loading against the uniqueness.
    By default the variables are those that load most on each of the first three factors.
    """
    draws = standardized_draws(posterior)
    names, k = tuple(draws["indicator"].to_numpy().tolist()), draws.sizes["factor"]
    if k == 0:
        raise ValueError("A model with no factors has no orbit to plot.")
    sizes = np.abs(draws["loadings"].mean(("chain", "draw")).to_numpy())
    picks = (
        sizes.argmax(axis=0)[:3]
        if variables is None
        else [position_of(v, names) for v in variables]
    )
    collection, axes = panels(ax, 2, (9, 4.9), sharex=True, sharey=True)
    step = max(draws.sizes["chain"] * draws.sizes["draw"] // 800, 1)
    psi = merge_chains(draws["uniquenesses"].to_numpy())[::step]
    for panel, key, title in zip(axes, ("loadings_raw", "loadings"), ("As sampled", "Aligned")):
        values = merge_chains(draws[key].to_numpy())[::step]
        picked, handles = list(dict.fromkeys(picks)), []
        for i, j in enumerate(picked):
            y = values[:, j, 1] if k > 1 else psi[:, j]
            style = {"color": COLORS[i % 6], "marker": "os^Dv<"[i % 6], "linewidths": 0}
            handles.append(panel.scatter(values[:, j, 0], y, s=9, alpha=0.5, **style))
            if k > 1:  # the orbit's radius; with more than two factors, draws fall inside it
                radius = np.linalg.norm(values[:, j], axis=1).mean()
                panel.add_patch(Circle((0, 0), radius, fill=False, color=COLORS[i % 6], lw=0.6))
        panel.locator_params(nbins=5)
        vertical = "standardised loading on F2" if k > 1 else "standardised uniqueness"
        panel.set(title=title, xlabel="standardised loading on F1", ylabel=vertical, aspect="equal")
        panel.set(xlim=(-1.05, 1.05), ylim=(-1.05 if k > 1 else 0, 1.05))
    axes[1].legend(handles, [literal(names[j]) for j in picked], markerscale=2.5, loc="lower left")
    return collection


def ridge(posterior: xr.DataTree, variable: Any = None, *, ax: Any = None) -> PlotCollection:
    """One variable's draws of (λ, ψ) over the contours of its own likelihood, which fixes λ² + ψ.

    With several factors λ is the length of its row of loadings, signed as the first of them. By
    default the variable is the one whose uniqueness is least certain.
    """
    read = Posterior.read(posterior)
    draws = read.spaced(1500)
    spreads = draws.uniquenesses.std(axis=0)
    j = int(spreads.argmax()) if variable is None else position_of(variable, read.names)
    row, psi = draws.loadings[:, j], draws.uniquenesses[:, j]
    length = np.linalg.norm(row, axis=1) * np.sign(row[:, :1].sum(axis=1))
    collection, (ax,) = panels(ax, 1, (6.5, 4.4))
    reach = 1.15 * max(np.abs(length).max(), 1)
    x, y = np.meshgrid(
        np.linspace(-reach, reach, 500), np.linspace(1e-3, 1.25 * max(psi.max(), 1), 500)
    )
    n = read.n_obs if read.rows is None else np.sum(~np.isnan(read.rows[:, j]))
    drop = n / 2 * (np.log(x**2 + y) + 1 / (x**2 + y) - 1)
    shades = ax.contourf(x, y, drop, [0, 0.5, 2, 8, 32], colors=["0.55", "0.7", "0.83", "0.94"])
    ax.scatter(length, psi, s=6, color=BLUE, alpha=0.6, linewidths=0, label="posterior draws")
    ax.figure.colorbar(shades, ax=ax, label="fall in log-likelihood")
    ax.set(xlabel="loading λ (standardised)", ylabel="uniqueness ψ (standardised)")
    ax.set_title(f"The ridge λ² + ψ = variance, for {literal(read.names[j])}")
    ax.legend(markerscale=2.5, loc="upper right")
    return collection


def spectrum(result: Any, *, ax: Any = None) -> PlotCollection:
    """The curvature about the uniquenesses, with the null and weak directions marked.

    `result` is an `Identification`, or anything that `identify` takes.
    """
    found = result if isinstance(result, Identification) else identify(result)
    extra = ["rotational"] * found.n_rotational + ["singular"] * found.n_singular
    kinds = np.array([*extra, *found.spectrum.index])
    values = np.concatenate([np.zeros(len(extra)), found.spectrum])
    lowest = np.floor(np.log10(values[values > 0].min(initial=0.1)))
    zero = 10 ** (lowest - 0.7)
    collection, (ax,) = panels(ax, 1, (6.5, 4))
    styles = {"rotational": (GREEN, "s"), "singular": (PINK, "v"), "structural": (RED, "X")}
    for kind, (color, marker) in (
        styles | {"weak": (ORANGE, "D"), "identified": (BLUE, "o")}
    ).items():
        if (where := np.flatnonzero(kinds == kind)).size:
            size, label = 7 if len(values) <= 30 else 4, f"{kind} ({len(where)})"
            ax.plot(
                where + 1,
                np.maximum(values[where], zero),
                marker,
                color=color,
                markersize=size,
                label=label,
            )
    ax.set_yscale("log")
    ticks = 10 ** np.arange(lowest, 1)
    ax.set_yticks([zero, *ticks], ["0", *(f"{tick:g}" for tick in ticks)])
    ax.minorticks_off()
    ax.axhline(2 * zero, color=GREY, linewidth=0.6, linestyle=":")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="direction", ylabel="curvature (1 = pinned down)", title="Curvature spectrum")
    ax.legend(loc="lower right")
    return collection


def profile(profiles: Profile | Sequence[Profile], *, ax: Any = None) -> PlotCollection:
    """Results of `fa_pymc.profile`, each with its interval."""
    profiles = [profiles] if isinstance(profiles, Profile) else profiles
    collection, (ax,) = panels(ax, 1, (6.5, 4))
    cut = chdtri(1, 1 - profiles[0].prob) / 2
    for i, one in enumerate(profiles):
        style = {"color": COLORS[i % 6], "linestyle": ("-", "--", "-.")[i % 3]}
        heights = one.log_likelihood - one.log_likelihood.max()
        ax.plot(one.positions, heights, label=literal(one.coordinate), **style)
        ax.plot(one.interval, [-chdtri(1, 1 - one.prob) / 2] * 2, "o", color=style["color"])
    ax.axhline(
        -cut, color=GREY, linewidth=0.8, linestyle=":", label=f"{profiles[0].prob:.0%} interval"
    )
    ax.set(xlabel="uniqueness, in the data's units", ylabel="log-likelihood, from its maximum")
    ax.set(ylim=(-3.5 * cut, 0.25 * cut), title="Profile likelihood")
    ax.legend(loc="best")
    return collection
