"""Figures of identification: profiles, other solutions, orbits and ridges."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator
from scipy.interpolate import RectBivariateSpline
from scipy.special import chdtri

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import SAME_ESTIMATE
from fa_pymc.display import visible
from fa_pymc.identification.equivalents import Status, flat_directions, follow_ridge
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.identification.profile import Surface
from fa_pymc.plots.canvas import (
    BLUE,
    COLORS,
    GREEN,
    GREY,
    MARKERS,
    ORANGE,
    PINK,
    RED,
    group_number,
    literal,
    literals,
    panels,
)
from fa_pymc.spec.matrices import Matrices
from fa_pymc.workflow.bayes.surface import surface_around
from fa_pymc.workflow.draws.tree import AS_SAMPLED
from fa_pymc.workflow.identification.identify import ModeIdentification, identify
from fa_pymc.workflow.identification.posteriors import MOST_PAIRS, term_draws
from fa_pymc.workflow.identification.profiles import Profile, walk
from fa_pymc.workflow.identification.projection import NOTHING_OPEN, Projection
from fa_pymc.workflow.identification.result import Identification
from fa_pymc.workflow.inputs import position_of
from fa_pymc.workflow.posterior.reader import Posterior

SOLUTION_DRAWS = 2000
RIDGE_STEP, RIDGE_STEPS = 0.025, 80

ORBIT_DRAWS, RIDGE_DRAWS = 800, 1500  # about this many are shown
PATH_DRAWS = 40  # consecutive draws of the first chain that a line joins
FALLS = (0, 0.5, 2, 8)  # in log-likelihood: one, two and four standard errors from the maximum
SMOOTHING = 12  # points that are interpolated for each one of the likelihood's grid
MOST_PANELS, N_BARS = 12, 30
SHADES = {"prior": "0.65", "posterior": BLUE}
SHOWN = (0.002, 0.998)  # the quantiles between which draws are shown
PRIOR_REACH = 2  # how many of the posterior's widths the prior is followed to either side


def spectrum(result: Any, *, ax: Any = None) -> PlotCollection:
    """The curvature about the uniquenesses, with the null and weak directions marked.

    `result` is an `Identification`, or anything that `identify` takes. For a model of your own or
    its mode, the curvature is that in all the free variables.
    """
    found, extra = _identified(result), []
    if isinstance(found, Identification):
        extra = ["rotational"] * found.n_rotational + ["singular"] * found.n_singular
    kinds = np.array([*extra, *found.spectrum.index])
    values = np.concatenate([np.zeros(len(extra)), found.spectrum])
    lowest = np.floor(np.log10(values[values > 0].min(initial=0.1)))
    zero = 10 ** (lowest - 0.7)
    collection, (ax,) = panels(ax, 1, (6.5, 4))
    styles = {"rotational": (GREEN, "s"), "singular": (PINK, "v"), "structural": (RED, "X")}
    styles |= {"weak": (ORANGE, "D"), "identified": (BLUE, "o")}
    heights, size = np.maximum(values, zero), 7 if len(values) <= 30 else 4
    for kind, (color, marker) in styles.items():
        if (where := np.flatnonzero(kinds == kind)).size:
            label = f"{kind} ({len(where)})"
            ax.plot(where + 1, heights[where], marker, color=color, markersize=size, label=label)
    ax.set_yscale("log")
    ticks = 10 ** np.arange(lowest, 1)
    ax.set_yticks([zero, *ticks], ["0", *(f"{tick:g}" for tick in ticks)])
    ax.minorticks_off()
    ax.axhline(2 * zero, color=GREY, linewidth=0.6, linestyle=":")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="direction", ylabel="curvature (1 = well identified)", title="Curvature spectrum")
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


def solutions(result: Any, *, ax: Any = None) -> PlotCollection:
    """The equivalent solutions, on the two standardised quantities where they differ most.

    `result` is a posterior, whose draws are shown and counted by their nearest solution; or an
    `Identification`, or anything else that `identify` takes. Of a continuum, one line is drawn.
    """
    found = _identified(result)
    is_continuum = found.status == Status.UNIDENTIFIED
    marks, sizes = _marks(found, is_continuum)
    draws = marks[:0]
    if isinstance(result, xr.DataTree):
        read = Posterior.read(result)
        draws = _quantities(found.point, read.matrices.take(read.spacing(SOLUTION_DRAWS)))
    x, y = _most_different(marks / sizes, draws)

    collection, (ax,) = panels(ax, 1, (6.5, 4.8))
    if is_continuum:
        if len(draws):
            ax.scatter(draws[x], draws[y], s=6, color=GREY, alpha=0.4, linewidths=0, label="draws")
        ax.plot(marks[x], marks[y], color=COLORS[0], linewidth=2, label="equivalent solutions")
        ax.set_title("A continuum of solutions with the same observable moments")
    else:
        _isolated(ax, marks[[x, y]].to_numpy(), draws[[x, y]].to_numpy())
        many = f"{len(marks)} solutions with the same observable moments"
        ax.set_title(many if len(marks) > 1 else "No second solution was found")
    ax.set(xlabel=x, ylabel=y)
    ax.legend(loc="best")
    return collection


def _marks(found: Any, is_continuum: bool) -> tuple[pd.DataFrame, Any]:
    """The solutions' quantities, and the sizes that make their differences comparable."""
    points: Sequence[Any]
    if isinstance(found, ModeIdentification):
        points = walk(found.mode).parameters if is_continuum else found.solutions
        entries = pd.DataFrame([found.entries(point) for point in points])
    else:
        points = _ridge(found.point) if is_continuum else found.points
        values = np.array([point.values for point in points])
        if isinstance(found, Identification):
            matrices = found.point.scaling.stated.arrange(values).with_unit_factors()
            return _quantities(found.point, matrices), 1.0
        entries = pd.DataFrame(values, columns=found.point.labels)
    if len(found.open_parameters) > 1:
        entries = entries[found.open_parameters]
    entries = entries.set_axis(literals(entries.columns), axis=1)
    return entries, entries.abs().max()


def _isolated(ax: Any, marks: Array, draws: Array) -> None:
    nearest = np.linalg.norm(draws[:, None] - marks, axis=-1).argmin(axis=1)
    for i, mark in enumerate(marks):
        color, label = COLORS[i % len(COLORS)], f"solution {i + 1}"
        if len(draws):
            ax.scatter(*draws[nearest == i].T, s=6, color=color, alpha=0.4, linewidths=0)
            label += f", nearest here to {np.mean(nearest == i):.0%} of draws"
        style = {"marker": MARKERS[i % len(MARKERS)], "edgecolors": "black", "zorder": 3}
        ax.scatter(*mark, s=90, color=color, label=label, **style)
    ax.margins(0.1)


def _ridge(point: Any) -> list[Any]:
    """Equivalent solutions to either side of the point, on the first flat direction with any."""
    for direction in flat_directions(point).T:
        path = follow_ridge(point, direction, RIDGE_STEP, RIDGE_STEPS)
        if len(path) > 1:
            return [point.at(theta) for theta in path.values()]
    return [point]


def _quantities(point: ModelPoint, matrices: Matrices) -> pd.DataFrame:
    """The quantities that no signs or rotation change, of a batch with unit factors."""
    table, columns = point.table, {}
    names, factors = literals(table.names), literals(table.factors)
    unit = matrices.standardized(table.correlated)
    for g, group in enumerate(table.groups):
        own, where = unit.take(np.s_[:, g]), "" if group is None else f" in {literal(group)}"
        common = own.loadings @ own.disturbance_covariance
        for j, name in enumerate(names):
            columns[f"standardised uniqueness of {name}{where}"] = own.uniquenesses[:, j]
        for i, j in np.argwhere(np.triu(~point.paired[g]))[:MOST_PAIRS]:
            pair = f"{names[i]} and {names[j]}{where}"
            columns[f"unobserved correlation of {pair}"] = np.vecdot(
                common[:, i], own.loadings[:, j]
            )
        if not point.rotates:
            for j, f in np.argwhere(own.loadings.any(axis=0)):
                label = f"size of the loading of {names[j]} on {factors[f]}{where}"
                columns[label] = np.abs(own.loadings[:, j, f])
            for f, h in np.argwhere(np.triu(own.disturbance_covariance.any(axis=0), 1)):
                label = f"size of the correlation of {factors[f]} and {factors[h]}"
                columns[label + where] = np.abs(own.disturbance_covariance[:, f, h])
    return pd.DataFrame(columns)


def _most_different(marks: pd.DataFrame, draws: pd.DataFrame) -> list[str]:
    """The two quantities that differ most among the solutions, or else among the draws."""
    if marks.shape[1] < 2:
        raise ValueError("A model of one variable has too few quantities to plot.")
    gaps = marks.max() - marks.min()
    order = pd.DataFrame({"gap": gaps.where(gaps > SAME_ESTIMATE, 0), "spread": draws.std()})
    return list(order.sort_values(["gap", "spread"], ascending=False).index[:2])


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
    if not read.shown.factors:
        raise ValueError("A model with no factors has no orbit to plot.")
    g = group_number(group, read.groups, "posterior")
    raw, aligned = (read.standardized(name)[:, g] for name in ("loadings_raw", "loadings"))
    picks = np.abs(aligned.mean(axis=0)).argmax(axis=0)[:3].tolist()
    if variables is not None:
        picks = [position_of(variable, read.names) for variable in variables]
    picks = list(dict.fromkeys(picks))

    is_sampled = posterior.posterior.attrs.get("raw_loadings") == AS_SAMPLED
    collection, (left, right) = panels(ax, 2, (9, 4.9), sharex=True, sharey=True)
    shares = read.standardized("uniquenesses")[:, g, picks]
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
    """Draw some variables' standardised draws (s, variables, ·); return the legend's handles."""
    factors, shown = read.shown.factors, slice(None, None, max(read.size // ORBIT_DRAWS, 1))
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


def directions(result: Any, model: Any = None, *, ax: Any = None) -> PlotCollection:
    """The posterior beside the prior along the first twelve poorly identified directions.

    `result` is a posterior, with the PyMC `model` if that is your own, or what `identify` found of
    it. Where the two distributions coincide, the data have added nothing.
    """
    projection = _identified(result, model).projected
    if not (terms := projection.leads[:MOST_PANELS]):
        raise ValueError(
            "No direction is unidentified or weakly identified, so there is none to plot."
        )
    columns = min(len(terms), 3)
    size = max(4.0 * columns, 5.5), 3.4 * -(-len(terms) // columns)
    collection, axes = panels(ax, len(terms), size, columns)
    for one, term, is_exact in zip(axes, terms, projection.is_exact):
        draws = _prior_and_posterior(projection, term)
        edges = np.linspace(*_limits(draws), N_BARS + 1)
        for group, values in draws.items():
            # Draws beyond the edges count too, so that the heights are those of the densities.
            density = np.histogram(values, edges)[0] / len(values) / np.diff(edges)
            one.stairs(density, edges, fill=True, alpha=0.5, color=SHADES[group], label=group)
        title = "Not identified" if is_exact else "Weakly identified"
        if "prior" in draws:
            title += f": overlap {projection.comparison['overlap'][term]:.0%}"
        one.set(xlabel=_axis_label(projection, term), ylabel="density", title=title)
    axes[0].legend(loc="best")
    return collection


def _identified(result: Any, model: Any = None) -> Any:
    return result if hasattr(result, "open_parameters") else identify(result, model)


def _prior_and_posterior(projection: Projection, term: str) -> dict[str, Array]:
    groups = {"prior": projection.prior, "posterior": projection.posterior}
    return {name: np.ravel(own.sel(term=term)) for name, own in groups.items() if own is not None}


def _limits(draws: dict[str, Array]) -> tuple[float, float]:
    """Nearly all of the draws, but no more of the prior's than leaves the posterior visible."""
    lower, upper = np.quantile(draws["posterior"], SHOWN)
    reach = PRIOR_REACH * (upper - lower)
    wider = np.quantile(draws.get("prior", draws["posterior"]), SHOWN)
    return np.clip(wider[0], lower - reach, lower), np.clip(wider[1], upper, upper + reach)


def _axis_label(projection: Projection, term: str) -> str:
    text = visible(term).replace("$", r"\$")
    return f"{text} (standardised)" if projection.is_standardized(term) else text


def ridge(
    posterior: xr.DataTree,
    variable: Any = None,
    *,
    model: Any = None,
    group: Any = None,
    ax: Any = None,
) -> PlotCollection:
    """The draws of two quantities that trade off. They form a ridge if they are not identified.

    Parameters
    ----------
    variable : name or str, optional
        A term such as "g =~ f", a label, or an entry such as "g[0]" in your own `model`, is shown
        against the term that moves most closely with it, over the prior's draws. For an indicator,
        the root λ of its communality and its uniqueness ψ are shown over the likelihood, maximised
        over all else; a ridge then stretches along λ² + ψ = variance. By default, the term that
        measures the first unidentified or weakly identified direction; if there is none, the least
        certain indicator.
    model : pm.Model, optional
        For draws from a model of your own.
    group : label, optional
        By default, the first.
    """
    if model is not None:
        from fa_pymc.workflow.identification.own_draws import entry_draws  # loads PyMC

        projection = identify(posterior, model).projected
        term = next(iter(projection.leads), None) if variable is None else variable
        if term is None:
            raise ValueError(NOTHING_OPEN)
        is_known = term in projection.changes.index
        draws = projection.posterior.sel(term=term) if is_known else entry_draws(posterior, term)
        return _trade_off(projection, term, draws, ax)
    read = Posterior.read(posterior)
    g = group_number(group, read.groups, "posterior")
    if variable is not None and (variable in read.names or not isinstance(variable, str)):
        return _indicator_ridge(read, variable, g, ax)
    if variable is None and len(read.names) > limits.DENSE_VARIABLES:
        return _indicator_ridge(read, None, g, ax)
    found = identify(posterior)
    if variable is None:
        variable = next(iter(found.projected.leads), None)
        of_indicators = {f"{name} ~~ {name}": name for name in read.names}
        if variable is None or (found.point.rotates and variable in of_indicators):
            return _indicator_ridge(read, of_indicators.get(variable), g, ax)
    return _trade_off(found.projected, *term_draws(read, found, variable, g), ax)


def _trade_off(projection: Projection, term: str, draws: xr.DataArray, ax: Any) -> PlotCollection:
    partner = projection.partner(term, draws)
    y = _prior_and_posterior(projection, partner)
    is_known = term in projection.changes.index
    x = _prior_and_posterior(projection, term) if is_known else {"posterior": np.ravel(draws)}
    collection, (ax,) = panels(ax, 1, (6.5, 4.4))
    for group in x:
        shown = slice(None, None, -(-len(x[group]) // RIDGE_DRAWS))
        style = {"s": 6, "color": SHADES[group], "alpha": 0.5, "linewidths": 0}
        ax.scatter(x[group][shown], y[group][shown], label=f"{group} draws", **style)
    ax.set(xlim=_limits(x), ylim=_limits({group: y[group] for group in x}))
    ax.set(xlabel=_axis_label(projection, term), ylabel=_axis_label(projection, partner))
    ax.set_title(
        "Draws along a poorly identified direction"
        if projection.moves(term)
        else "Draws of two terms"
    )
    ax.legend(markerscale=2.5, loc="best")
    return collection


def _indicator_ridge(read: Posterior, variable: Any, g: int, ax: Any) -> PlotCollection:
    uniquenesses, communalities = (
        read.by_group(name, "indicator")[:, g] / read.scale**2
        for name in ("uniquenesses", "communalities")
    )
    candidates = ridge_candidates(read.tree, g)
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
        ax.set_title(f"Draws for {title} (no likelihood is available)")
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
    if read.table is not None:  # the likelihood has no uniqueness for a structural column
        both_vary[list(read.table.structural_columns)] = False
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


def _in_group(read: Posterior, group: int) -> str:
    return f", in {literal(read.groups[group])}" if read.group_dims else ""
