"""Pictures of what the likelihood cannot tell: its curvature and its profiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from arviz_plots import PlotCollection
from matplotlib.ticker import MaxNLocator
from scipy.special import chdtri

from fa_pymc.plots.canvas import BLUE, COLORS, GREEN, GREY, ORANGE, PINK, RED, literal, panels
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.identification.profiles import Profile
from fa_pymc.workflow.identification.result import Identification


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
    """Results of `fa_pymc.profile`, each with the ends of the values that the data allow."""
    profiles = [profiles] if isinstance(profiles, Profile) else profiles
    collection, (ax,) = panels(ax, 1, (6.5, 4))
    cut = chdtri(1, 1 - profiles[0].prob) / 2
    for i, one in enumerate(profiles):
        style = {"color": COLORS[i % len(COLORS)], "linestyle": ("-", "--", "-.")[i % 3]}
        heights = one.log_likelihood - one.log_likelihood.max()
        ax.plot(one.positions, heights, label=literal(one.coordinate), **style)
        ends = np.ravel(one.ranges)
        ax.plot(ends, np.full_like(ends, -chdtri(1, 1 - one.prob) / 2), "o", color=style["color"])
    ax.axhline(
        -cut, color=GREY, linewidth=0.8, linestyle=":", label=f"{profiles[0].prob:.0%} interval"
    )
    ax.set(xlabel="value, in the data's units", ylabel="log-likelihood, from its maximum")
    ax.set(ylim=(-3.5 * cut, 0.25 * cut), title="Profile likelihood")
    ax.legend(loc="best")
    return collection
