"""Pictures of posterior draws along what the data cannot tell: rotations and ridges."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.patches import Circle
from scipy.interpolate import RectBivariateSpline

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing
from fa_pymc.identification.surface import Surface
from fa_pymc.plots.canvas import BLUE, COLORS, GREY, MARKERS, literal, panels
from fa_pymc.workflow.bayes.layout import MATRIX
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.surface import surface_around
from fa_pymc.workflow.bayes.tree import AS_SAMPLED
from fa_pymc.workflow.inputs import position_of

ORBIT_DRAWS, RIDGE_DRAWS = 800, 1500  # about this many are shown
PATH_DRAWS = 40  # consecutive draws of the first chain that a line joins
FALLS = (0, 0.5, 2, 8)  # in log-likelihood: one, two and four standard errors from the maximum
SMOOTHING = 12  # points that are interpolated for each one of the likelihood's grid


def orbit(
    posterior: xr.DataTree,
    variables: Sequence[Any] | None = None,
    *,
    group: Any = None,
    ax: Any = None,
) -> PlotCollection:
    """Draws of some variables' raw loadings, and of the same loadings once aligned.

    From `sample(..., explore_rotations=True)` the raw draws are as NUTS sampled them, and a line
    follows the start of one chain. Otherwise their rotations were added at random, as the title
    says. The panels show the first two factors; with one factor, its loading against the
    uniqueness. By default the variables are those that load most on each of the first three
    factors, and the `group` is the first.
    """
    read = Posterior.read(posterior)
    if read.model.n_factors == 0:
        raise ValueError("A model with no factors has no orbit to plot.")
    g = _group_number(read, group)
    uniquenesses = read.by_group("uniquenesses", "indicator")[:, g]
    variances = uniquenesses + read.by_group("communalities", "indicator")[:, g]
    raw, aligned = (
        read.by_group(name, *MATRIX)[:, g] / np.sqrt(variances)[..., None]
        for name in ("loadings_raw", "loadings")
    )
    picks = np.abs(aligned.mean(axis=0)).argmax(axis=0)[:3].tolist()
    if variables is not None:
        picks = [position_of(variable, read.names) for variable in variables]
    picks = list(dict.fromkeys(picks))

    is_sampled = posterior.posterior.attrs.get("raw_loadings") == AS_SAMPLED
    collection, (left, right) = panels(ax, 2, (9, 4.9), sharex=True, sharey=True)
    shares = (uniquenesses / variances)[:, picks]
    _orbit_panel(left, read, raw[:, picks], shares, with_path=is_sampled)
    handles = _orbit_panel(right, read, aligned[:, picks], shares, with_path=False)
    left.set_title("As sampled" if is_sampled else "Rotated at random after sampling")
    right.set_title("Aligned" + _in_group(read, g))
    names = [literal(read.names[j]) for j in picks]
    right.legend(handles, names, markerscale=2.5, loc="lower left")
    return collection


def _orbit_panel(
    ax: Any, read: Posterior, loadings: Array, uniquenesses: Array, with_path: bool
) -> list[Any]:
    """For some variables' standardised draws (s, variables, ·). Gives the legend's handles."""
    factors, shown = read.model.factors, slice(None, None, max(read.size // ORBIT_DRAWS, 1))
    handles = []
    for i in range(loadings.shape[1]):
        color, marker = COLORS[i % len(COLORS)], MARKERS[i % len(MARKERS)]
        x, y = loadings[:, i, 0], loadings[:, i, 1] if len(factors) > 1 else uniquenesses[:, i]
        handles.append(
            ax.scatter(x[shown], y[shown], s=9, alpha=0.5, color=color, marker=marker, linewidths=0)
        )
        if with_path and i == 0:
            length = min(PATH_DRAWS, read.shape[1])
            label = f"the first {length} draws of one chain"
            path = ax.plot(x[:length], y[:length], color="black", linewidth=0.7, label=label)
            ax.legend(handles=path, loc="lower left", fontsize="small")
        if len(factors) > 1 and read.model.is_exploratory:
            # The orbit's radius. With more than two factors, the draws fall inside it.
            radius = np.linalg.norm(loadings[:, i], axis=1).mean()
            ax.add_patch(Circle((0, 0), radius, fill=False, color=color, linewidth=0.6))
    ax.locator_params(nbins=5)
    ax.set(
        xlabel=f"standardised loading on {literal(factors[0])}", xlim=(-1.1, 1.1), aspect="equal"
    )
    if len(factors) > 1:
        ax.set(ylabel=f"standardised loading on {literal(factors[1])}", ylim=(-1.1, 1.1))
    else:
        ax.set(ylabel="standardised uniqueness", ylim=(0, 1.1))
    return handles


def ridge(
    posterior: xr.DataTree, variable: Any = None, *, group: Any = None, ax: Any = None
) -> PlotCollection:
    """One variable's draws of (λ, ψ) over the model's likelihood, maximised over all else.

    λ is the length of its row of loadings: the root of its communality. Where the data pin ψ down
    the shading is a small patch; on a ridge it stretches along λ² + ψ = variance. By default the
    variable is the one whose uniqueness is least certain, and the `group` is the first.
    """
    read = Posterior.read(posterior)
    g = _group_number(read, group)
    uniquenesses, communalities = (
        read.by_group(name, "indicator")[:, g] / read.scale**2
        for name in ("uniquenesses", "communalities")
    )
    candidates = ridge_candidates(posterior, g)
    j = next(iter(candidates), 0) if variable is None else position_of(variable, read.names)
    if j not in candidates:
        raise ValueError(
            f"The uniqueness or the loadings of {read.names[j]!r} do not vary among the draws, so "
            "there is no ridge to plot."
        )
    psi, common = uniquenesses[:, j], communalities[:, j]

    collection, (ax,) = panels(ax, 1, (6.5, 4.4))
    title = literal(read.names[j]) + _in_group(read, g)
    surface = surface_around(read, j, g, psi, psi + common)
    if surface is None:
        ax.set_title(f"Draws for {title} (the tree lacks the data for a likelihood)")
    else:
        ax.set_title(f"Likelihood and draws for {title}")
        _shade(ax, surface)
    variance = np.mean(psi + common)
    lengths = np.linspace(0, np.sqrt(variance), 100)
    ax.plot(lengths, variance - lengths**2, ":", color=GREY, lw=0.8, label="λ² + ψ = variance")
    shown = slice(None, None, -(-read.size // RIDGE_DRAWS))
    style = {"s": 5, "color": BLUE, "alpha": 0.5, "linewidths": 0}
    ax.scatter(np.sqrt(common[shown]), psi[shown], label="posterior draws", **style)
    ax.set(xlabel="length of the loadings, λ (standardised)", ylabel="uniqueness ψ (standardised)")
    ax.set(xlim=(0, None), ylim=(0, None))
    ax.legend(markerscale=2.5, loc="lower left")
    return collection


def ridge_candidates(posterior: xr.DataTree, group: int = 0) -> Array:
    """The variables whose uniqueness and communality both vary, least certain uniqueness first."""
    read = Posterior.read(posterior)
    uniquenesses = read.by_group("uniquenesses", "indicator")[:, group]
    communalities = read.by_group("communalities", "indicator")[:, group]
    order = np.argsort(-uniquenesses.std(axis=0) / read.scale**2, kind="stable")
    both_vary = (np.ptp(uniquenesses, axis=0) > 0) & (np.ptp(communalities, axis=0) > 0)
    return order[both_vary[order]]


def _shade(ax: Any, surface: Surface) -> None:
    psi, communality, height = (_interpolated(values) for values in surface)
    lengths, falls = np.sqrt(communality.clip(0)), (-height).clip(0)
    shades = ax.contourf(lengths, psi, falls, FALLS, colors=["0.55", "0.72", "0.88"])
    ax.figure.colorbar(shades, ax=ax, label="fall in profile log-likelihood")


def _interpolated(values: Array) -> Array:
    """A grid of values on a finer grid, by cubic splines."""
    rows, columns = (np.arange(size) for size in values.shape)
    fine = (np.linspace(0, size - 1, SMOOTHING * (size - 1) + 1) for size in values.shape)
    return RectBivariateSpline(rows, columns, values)(*fine)


def _group_number(read: Posterior, group: Any) -> int:
    if group is None:
        return 0
    if group not in read.groups:
        known = f"its groups are {listing(read.groups)}" if read.group_dims else "it has none"
        raise ValueError(f"The posterior has no group {group!r}: {known}.")
    return read.groups.index(group)


def _in_group(read: Posterior, group: int) -> str:
    return f", in {literal(read.groups[group])}" if read.group_dims else ""
