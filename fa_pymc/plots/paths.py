"""The path diagram of a confirmatory model. Its coordinates are inches, with y running down."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.patches import Ellipse, FancyArrowPatch, Rectangle
from matplotlib.path import Path
from rich.cells import cell_len

from fa_pymc.data.arrays import Array
from fa_pymc.plots.canvas import BLUE, GREY, RED, group_number, literals, panels
from fa_pymc.spec.measurement import are_measured
from fa_pymc.spec.scales import standardized_values
from fa_pymc.spec.syntax import COVARIANCE, LOADING, REGRESSION
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.draws.standardized import standardized_cells
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.tables import term_columns
from fa_pymc.workflow.posterior.reader import Posterior

ROW, BOX_HEIGHT, OVAL_HEIGHT = 0.4, 0.28, 0.5
CHARACTER = 0.085  # the width of one, in the type below
FONT_SIZE = 9
LEAST_ARROW, LONGEST_ARROW = 1.5, 3.0
CURVE_BASE, CURVE_STEP = 0.3, 0.32  # how far a curve bulges, and further for each node it passes
PAST_SHARE = np.array([0.45, 0])  # from a variable's right side, past its unique share
BEND = 0.2  # as a share of its length: of a correlation, or of each arrow of a feedback loop
COLORS = {LOADING: BLUE, REGRESSION: "black"}
MARGINS = np.array([[-0.25, -0.1], [0.5, 0.1]])


@dataclass(frozen=True)
class Node:
    x: float
    y: float
    width: float
    label: str

    def side(self, direction: float) -> Array:
        return np.array([self.x + np.sign(direction) * self.width / 2, self.y])


def path_diagram(fit: Fit | xr.DataTree, *, group: Any = None, ax: Any = None) -> PlotCollection:
    """A confirmatory model's factors and variables, with its standardised estimates.

    `fit` is a fit, or a posterior, whose means are shown.

    Blue arrows are loadings, black ones regressions, and red ones negative. Dotted grey curves are
    correlations: of the residuals, for whatever an arrow points at. Those among covariates are not
    drawn. The number beside a variable is its unique share of variance, and a factor that is
    regressed has its R². By default the `group` is the first.
    """
    table, values, shown = _estimates(fit, group)
    paths = _paths(table, values, shown)
    directed = paths[paths["op"].isin([LOADING, REGRESSION])]
    covariances = paths[paths["op"] == COVARIANCE]
    variables, sources = _lay_out(table, directed)
    nodes = variables | sources

    is_new_figure = ax is None  # then it is sized to the diagram, once that is drawn
    collection, (ax,) = panels(ax, 1, (1, 1))
    for name, node in nodes.items():
        if name in table.factors[: table.n_latent]:
            _draw_node(ax, node, Ellipse((node.x, node.y), node.width, OVAL_HEIGHT))
        else:
            corner = node.x - node.width / 2, node.y - BOX_HEIGHT / 2
            _draw_node(ax, node, Rectangle(corner, node.width, BOX_HEIGHT))
    pairs = {*zip(directed["lhs"], directed["rhs"])}
    for _, arrows in directed.groupby("rhs", sort=False):
        for number, (source, op, target, _, value) in enumerate(arrows.to_numpy()):
            start, end = nodes[source], nodes[target]
            if op == LOADING:
                _draw_arrow(ax, start, end, value, number)
            elif start.x == end.x:
                _draw_curve(ax, start, end, value, list(nodes.values()), op)
            else:
                _draw_link(ax, start, end, value, BEND * ((target, source) in pairs), op)
    outcomes = set(directed["rhs"][directed["op"] == REGRESSION])
    for first, second, value in covariances[["lhs", "rhs", "value"]].to_numpy():
        if first != second:
            if (first in variables) == (second in variables):
                _draw_curve(ax, nodes[first], nodes[second], value, list(nodes.values()))
            else:
                _draw_link(ax, nodes[first], nodes[second], value, BEND, COVARIANCE)
        elif first in variables:
            x, y = variables[first].side(1)
            ax.text(x + 0.08, y, f"{value:z.2f}", va="center", color=GREY, size=FONT_SIZE - 1)
        elif first in outcomes:
            x, y = nodes[first].x, nodes[first].y + OVAL_HEIGHT / 2 + 0.04
            share = f"R² = {1 - value:z.2f}"
            ax.text(x, y, share, ha="center", va="top", color=GREY, size=FONT_SIZE - 1)
            ax.update_datalim([(x, y + 0.1)])

    (left, top), (right, bottom) = ax.dataLim.get_points() + MARGINS
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    ax.set_axis_off()
    if is_new_figure:
        ax.figure.set_size_inches(right - left, bottom - top)
    return collection


def _estimates(result: Fit | xr.DataTree, group: Any) -> tuple[ParameterTable, Array, int]:
    """The table, its standardised cells, and the number of the group to show."""
    if isinstance(result, xr.DataTree):
        if not (read := Posterior.read(result)).model.is_exploratory:
            table, draws = standardized_cells(read)
            return table, draws.mean(axis=0), group_number(group, read.groups, "posterior")
    elif isinstance(result, Fit) and not result.model.is_exploratory:
        number = result.shown_groups[group_number(group, result.labels.groups, "fit")]
        return result.stated, standardized_values(result.stated, result.values), number
    raise ValueError(
        "A path diagram needs the fit or posterior of a confirmatory model. Otherwise use "
        "plots.loadings."
    )


def _paths(table: ParameterTable, values: Array, number: int) -> pd.DataFrame:
    """One group's parameters with their standardised `value`, but for those fixed at zero.

    A regression is turned round, so that every arrow runs from `lhs` to `rhs`.
    """
    paths = term_columns(table, table.cells).assign(value=values)
    is_present = (table.is_free | (values != 0)) & ~table.is_cross_loading
    is_present &= ~(table.is_implicit | table.is_given)
    turned = table.is_regression
    paths.loc[turned, ["lhs", "rhs"]] = paths.loc[turned, ["rhs", "lhs"]].to_numpy()
    return paths[(table.cells.group == number) & is_present]


def _lay_out(
    table: ParameterTable, arrows: pd.DataFrame
) -> tuple[dict[Any, Node], dict[Any, Node]]:
    """Indicators and outcomes in a column at x = 0; and the rest, left of what they point at."""
    loadings = arrows[arrows["op"] == LOADING]
    structural = [table.names[j] for j in table.structural_columns]
    measured = set(compress(table.names, are_measured(table)))
    predictors = [
        name for name in structural if name not in measured and name in set(arrows["lhs"])
    ]
    targets = {
        name: list(arrows["rhs"][arrows["lhs"] == name])
        for name in (*table.factors[: table.n_latent], *predictors)
    }
    indicators = {name: list(loadings["rhs"][loadings["lhs"] == name]) for name in targets}
    levels = _levels(targets, indicators)
    rising = sorted(targets, key=lambda factor: levels[factor])
    # A variable sits with the factor that it loads on most, unless that is a general one.
    specific = loadings[loadings["lhs"].map(_levels(indicators, indicators)) == 0]
    strongest = specific.sort_values("value", key=abs).drop_duplicates("rhs", keep="last")
    homes = dict(zip(strongest["rhs"], map(rising.index, strongest["lhs"])))
    # An outcome sits with its first predictor.
    homes = {
        name: rising.index(source)
        for source in rising[::-1]
        for name in targets[source]
        if name not in measured and name not in targets
    } | homes
    names = [name for name in table.names if name not in predictors]
    names.sort(key=lambda name: homes.get(name, len(rising)))
    labels = literals(names)
    width = CHARACTER * max(map(cell_len, labels), default=0) + 0.3
    variables = {
        name: Node(0, ROW * i, width, label) for i, (name, label) in enumerate(zip(names, labels))
    }

    factor_labels = dict(zip(targets, literals(targets)))
    oval = max(CHARACTER * 1.1 * max(map(cell_len, factor_labels.values()), default=0) + 0.35, 0.8)
    reach = np.clip(0.2 * max(map(len, targets.values()), default=0), LEAST_ARROW, LONGEST_ARROW)
    nodes = dict(variables)
    for factor in rising:
        x = -(width + oval) / 2 - reach - levels[factor] * (oval + LEAST_ARROW)
        if _is_general(factor, indicators):
            x = (width + oval) / 2 + LONGEST_ARROW
        own = [name for name in targets[factor] if homes.get(name) == rising.index(factor)]
        placed = [name for name in targets[factor] if name in nodes]
        y = np.mean([nodes[target].y for target in own or placed] or [0])
        if outcomes := [nodes[name] for name in placed if name not in indicators[factor]]:
            y = _clear_height(Node(x, float(y), oval, ""), outcomes, list(nodes.values()))
        while any(node.x == x and abs(node.y - y) < 1.5 * OVAL_HEIGHT for node in nodes.values()):
            y += ROW / 2
        nodes[factor] = Node(x, float(y), oval, factor_labels[factor])
    return variables, {factor: nodes[factor] for factor in targets}


def _clear_height(source: Node, targets: list[Node], nodes: list[Node]) -> float:
    """The height near the source's at which its arrows to `targets` cross the fewest nodes."""

    def crossings(y: float) -> int:
        return sum(
            abs(float(np.interp(node.x + shift, [source.x, end.x], [y, end.y])) - node.y)
            < 0.8 * OVAL_HEIGHT
            for end in targets
            for node in nodes
            for shift in (-node.width / 2, node.width / 2)
            if source.x < node.x < end.x
        )

    return min((source.y + step * ROW for step in sorted(range(-5, 6), key=abs)), key=crossings)


def _levels(targets: dict[Any, list[Any]], indicators: dict[Any, list[Any]]) -> dict[Any, int]:
    """0 for what points only at variables, 1 for what points at those or is general, and so on."""
    levels: dict[Any, int] = {}

    def level(name: Any) -> int:
        if name not in levels:
            levels[name] = -1  # which ends a feedback loop
            below = [level(target) for target in targets[name] if target in targets]
            levels[name] = 1 + max(below) if below else int(_is_general(name, indicators))
        return levels[name]

    return {name: level(name) for name in targets}


def _is_general(factor: Any, targets: dict[Any, list[Any]]) -> bool:
    """Whether it covers the variables of two other factors or more, as in a bifactor model."""
    own = set(targets[factor])
    return sum(set(others) < own for others in targets.values() if others) >= 2


def _draw_node(ax: Any, node: Node, shape: Any) -> None:
    shape.set(facecolor="#EAF3F9" if isinstance(shape, Ellipse) else "white", edgecolor="black")
    ax.add_patch(shape)
    ax.text(node.x, node.y, node.label, ha="center", va="center", color="black", size=FONT_SIZE)


def _draw_arrow(ax: Any, source: Node, target: Node, value: float, number: int) -> None:
    """`number` counts the earlier arrows into the target, whose labels this one keeps clear of."""
    direction = target.x - source.x
    start, end = source.side(direction), target.side(-direction)
    if direction < 0:  # from the right, past the unique share
        end = end + PAST_SHARE
        number = 0
    share = min(0.4 * (1 + number) / abs(direction) * 1.6, 0.7)
    _draw_path(ax, [start, end], LOADING, value, end + (start - end) * share)


def _draw_link(ax: Any, source: Node, target: Node, value: float, bend: float, op: str) -> None:
    """A regression or a correlation, from one column of the diagram to another."""
    direction = target.x - source.x
    start, end = source.side(direction), target.side(-direction)
    if direction < 0 and target.x == 0:  # from the right, past the unique share
        end = end + PAST_SHARE
    control = (start + end) / 2 + bend * (end - start)[::-1] * [1, -1]
    label_at = 0.36 * start + 0.48 * control + 0.16 * end  # two fifths of the way
    _draw_path(ax, [start, control, end], op, value, label_at)


def _draw_curve(
    ax: Any, first: Node, second: Node, value: float, nodes: list[Node], op: str = COVARIANCE
) -> None:
    """Factors' curves bulge to the left, and variables' to the right."""
    outward = 1 if min(first.x, second.x) >= 0 else -1
    low, high = sorted([first.y, second.y])
    n_passed = sum(node.x == first.x and low < node.y < high for node in nodes)
    start, end = first.side(outward), second.side(outward)
    step = CURVE_STEP
    if outward > 0:
        start, end, step = start + PAST_SHARE, end + PAST_SHARE, CURVE_STEP / 3
    bulge = np.array([outward * (CURVE_BASE + step * n_passed), 0])
    middle = (start + end) / 2 + bulge
    # A cubic's middle lies three quarters of the way to its control points.
    _draw_path(ax, [start, start + bulge / 0.75, end + bulge / 0.75, end], op, value, middle)
    ax.update_datalim([middle])


def _draw_path(ax: Any, points: list[Array], op: str, value: float, label_at: Array) -> None:
    """A line or Bézier curve, with its estimate. None is dashed, which would read as a minus."""
    code = {2: Path.LINETO, 3: Path.CURVE3, 4: Path.CURVE4}[len(points)]
    is_correlation = op == COVARIANCE
    arrow = FancyArrowPatch(
        path=Path(points, [Path.MOVETO, *[code] * (len(points) - 1)]),
        arrowstyle="<|-|>" if is_correlation else "-|>",
        color=GREY if is_correlation else RED if value < 0 else COLORS[op],
        linestyle=":" if is_correlation else "-",
        linewidth=0.6 + 1.2 * min(abs(np.nan_to_num(value)), 1),
        mutation_scale=9,
    )
    ax.add_patch(arrow)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
    style = {"ha": "center", "va": "center", "color": "black", "size": FONT_SIZE - 1}
    ax.text(*label_at, f"{value:z.2f}".replace("-", "−"), bbox=backing, **style)
