"""What the figures share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from fa_pymc.display import shortened

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, PINK, SKY, RED = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
)
COLORS = BLUE, ORANGE, GREEN, PINK, SKY, RED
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


def label_variables(ax: Any, names: Any) -> None:
    """Variable names down the y axis, thinned if there are more than can be read."""
    step = -(-len(names) // 70)
    ax.set_yticks(range(0, len(names), step), literals(names[::step]))
    ax.tick_params(axis="y", labelsize=10 if len(names) <= 25 else 8, length=0)
    ax.set_ylim(len(names) - 0.5, -0.5)


def height_for(p: int) -> float:
    return 1.4 + min(0.3 * p, 4.5 + 0.09 * p, 11)
