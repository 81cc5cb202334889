"""What the figures share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from fa_pymc.data.arrays import Names
from fa_pymc.display import listing, shortened

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLORS = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"
BLUE, ORANGE, GREEN, PINK, _, RED = COLORS
MARKERS = "os^Dv<"
GREY = "#666666"
LONGEST_LABEL = 32  # characters


def panels(
    ax: Any, count: int, size: tuple[float, float], columns: int | None = None, **options: Any
) -> tuple[PlotCollection, list[Any]]:
    """`count` axes, new or the caller's, and the collection that holds them."""
    if ax is None:
        columns = columns or count
        rows = -(-count // columns)
        ax = plt.subplots(
            rows, columns, figsize=size, layout="constrained", squeeze=False, **options
        )[1]
        for spare in ax.flat[count:]:
            spare.remove()
        ax = ax.flat[:count]
    axes = np.ravel(np.asarray(ax, dtype=object))
    if len(axes) != count:
        raise ValueError(f"ax must hold {count} axes; got {len(axes)}.")
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
    coords = {"panel": np.arange(count)}
    figure = np.array(axes[0].get_figure(root=True), dtype=object)
    viz = xr.DataTree(xr.Dataset({"figure": ((), figure), "plot": ("panel", axes)}, coords))
    return PlotCollection(xr.Dataset(coords=coords), viz, backend="matplotlib"), list(axes)


def literal(label: object) -> str:
    """A user's label as Matplotlib must be given it, so that `$x$` stays `$x$`."""
    return literals([label])[0]


def literals(labels: Any) -> list[str]:
    """`literal` for several labels, which stay distinct when long ones are shortened."""
    return [text.replace("$", r"\$") for text in shortened(labels, LONGEST_LABEL)]


def group_number(group: Any, groups: Names, owner: str) -> int:
    """The position of a `group=` among the groups of a fit or posterior; by default, the first."""
    if group is not None and group not in groups:
        known = "it has none" if groups == (None,) else f"its groups are {listing(groups)}"
        raise ValueError(f"The {owner} has no group {group!r}: {known}.")
    return 0 if group is None else groups.index(group)
