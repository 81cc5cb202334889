"""Maximum likelihood, MAP, Laplace and NUTS, side by side."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import display, progress
from fa_pymc.data.arrays import Array
from fa_pymc.families.choose import family_of
from fa_pymc.families.refusals import Feature
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.orientation import match
from fa_pymc.spec.measurement import Estimates
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.spec.scales import standardized_values
from fa_pymc.spec.signs import cell_signs
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.bayes.diagnose import diagnose
from fa_pymc.workflow.bayes.laplace import RELIABLE_PARETO_K, laplace
from fa_pymc.workflow.bayes.sample import sample
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, fit
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import N_CHAINS, N_DRAWS, N_TUNE, Seed, as_probability
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.posterior.layout import MATRIX
from fa_pymc.workflow.posterior.reader import Posterior
from fa_pymc.workflow.problems import as_model


@dataclass(frozen=True, eq=False, repr=False)
class MethodComparison(display.Printable):
    """Loadings and uniquenesses by four methods, in one orientation and the data's units.

    Any regressions and defined parameters follow them, on the model's own scale.

    Attributes
    ----------
    estimates, widths : DataFrame
        One row per parameter and one column per method. MAP has no intervals.
    overview : DataFrame
        For each method: seconds, median interval width, largest gap from NUTS, and remarks.
    """

    estimates: pd.DataFrame
    widths: pd.DataFrame
    overview: pd.DataFrame

    def presentation(self) -> list[display.Part]:
        uniquenesses = self.estimates.xs("uniquenesses", level="parameter").droplevel("column")
        kinds = self.estimates.index.get_level_values("parameter")
        paths = self.estimates[kinds.isin(["regressions", "defined"])]
        caption = f"Interval widths, and the largest difference from NUTS, {display.IN_UNITS}"
        tables: list[display.Part] = [
            display.Table(caption, self.overview),
            display.Table(f"Uniquenesses, {display.IN_UNITS}", uniquenesses),
        ]
        if len(paths):
            caption = "Regressions and defined parameters, on the model's own scale"
            tables.append(display.Table(caption, paths.droplevel("parameter")))
        return tables


@progress.shown("Comparing the methods")
def compare_methods(
    data: Any,
    model: Any = None,
    *,
    priors: Priors = DEFAULT_PRIORS,
    rotation: str | Rotation | None = "varimax",
    prob: float = 0.9,
    draws: int = N_DRAWS,
    tune: int = N_TUNE,
    chains: int = N_CHAINS,
    cores: int | None = None,
    target_accept: float | None = None,
    random_seed: Seed = 0,
    progressbar: bool = True,
    n_factors: int | None = None,
    pattern: Any = None,
) -> MethodComparison:
    """Fit the same model by ML, MAP, Laplace and NUTS. The first NUTS time includes compiling.

    The options of the chains are those of `sample`.
    """
    model, tail = as_model(model, n_factors, pattern), (1 - as_probability(prob)) / 2
    moments = observe(data, model, gaussian_for=Feature.COMPARE_METHODS).moments
    family_of(moments, model).require(Feature.COMPARE_METHODS)
    model = replace(model, ordinal=False)
    if model.family == "normal":  # summarised once, so that the times are the methods' own
        data = dict(moments.groups) if moments.is_grouped else moments.pooled
    bayesian: dict[str, Any] = {"priors": priors, "rotation": rotation, "random_seed": random_seed}
    ml, ml_seconds = _timed(lambda: fit(data, model, rotation=rotation))
    mode, mode_seconds = _timed(lambda: fit(data, model, **bayesian))
    gaussian, gaussian_seconds = _timed(lambda: laplace(data, model, **bayesian))
    table = ml.standard_errors().intervals(prob)
    sampling: dict[str, Any] = {"draws": draws, "tune": tune, "chains": chains, "cores": cores}
    sampling |= {"target_accept": target_accept, "progressbar": progressbar}
    exact, exact_seconds = _timed(lambda: sample(data, model, **bayesian, **sampling))

    table = table[~table.index.isin(["factor_correlation"], level="parameter")]
    estimates = {"ML": table["estimate"], "MAP": _oriented_like(mode, ml).loc[table.index]}
    widths = {"ML": table["upper"] - table["lower"], "MAP": np.nan}
    for name, posterior in [("Laplace", gaussian), ("NUTS", exact)]:
        read = Posterior.read(posterior)
        draws_of = read.by_group("loadings", *MATRIX), read.by_group("uniquenesses", "indicator")
        values = _listed(ml, *draws_of)
        if read.table is not None:
            values = _with_paths(values, ml, read.table, read.values)
        values = values.loc[table.index]
        estimates[name] = values.mean(axis=1)
        widths[name] = values.quantile(1 - tail, axis=1) - values.quantile(tail, axis=1)
    values, spans = pd.DataFrame(estimates, table.index), pd.DataFrame(widths, table.index)
    overview = {
        "seconds": [ml_seconds, mode_seconds, gaussian_seconds, exact_seconds],
        "median_width": spans.median(),
        "gap_from_nuts": values.sub(values["NUTS"], axis=0).abs().max(),
        "remarks": [_of_fit(ml), _of_fit(mode), _of_laplace(gaussian), _of_nuts(exact)],
    }
    return MethodComparison(values, spans, pd.DataFrame(overview, values.columns))


def _timed[T](call: Callable[[], T]) -> tuple[T, float]:
    with warnings.catch_warnings():  # the remarks carry these
        warnings.simplefilter("ignore", ConvergenceWarning)
        began = time.perf_counter()
        return call(), time.perf_counter() - began


def _oriented_like(mode: Fit, ml: Fit) -> pd.Series:
    """The MAP estimates, with the signs of the ML factors, and their order if that is open."""
    shown, scale = mode.measurement, ml.data.pooled.standardized.scale[:, None]
    if ml.model.is_exploratory:
        matrices = match(shown.loadings / scale, ml.measurement.loadings[0] / scale)
        return _listed(ml, (shown.loadings @ matrices)[None], shown.uniquenesses[None])[0]
    # A prior may free cells that the ML fit does not list.
    table = mode.stated
    by_cell = dict(zip(zip(*ml.stated.cells), standardized_values(ml.stated, ml.values)))
    reference = np.array([by_cell.get(cell, 0.0) for cell in zip(*table.cells)])
    reversible = [linked.members for linked in mode.problem.scaling.open_signs]
    unit = standardized_values(table, mode.values)
    values = (mode.values * cell_signs(table, unit, reference, reversible))[None]
    shown = Estimates.of(table, values)
    return _with_paths(_listed(ml, shown.loadings, shown.uniquenesses), ml, table, values)[0]


def _with_paths(
    listed: pd.DataFrame, ml: Fit, table: ParameterTable, values: Array
) -> pd.DataFrame:
    """With rows for any regressions and defined parameters, from the cells (s, cells)."""
    if (paths := ml.standard_errors().paths) is None:
        return listed
    draws = np.hstack([values[:, table.is_regression], ml.model.defined(table, values)])
    return pd.concat([listed, pd.DataFrame(draws.T, paths.index)])


def _listed(ml: Fit, loadings: Array, uniquenesses: Array) -> pd.DataFrame:
    """Draws (s, groups, ·) as columns, with rows labelled as in `StandardErrors.intervals`."""
    names, factors, groups = ml.labels.names, ml.labels.factors, ml.labels.groups
    rows = [("loadings", name, factor) for name in names for factor in factors]
    rows += [("uniquenesses", name, "") for name in names]
    index = pd.MultiIndex.from_tuples([(group, *row) for group in groups for row in rows])
    values = np.concatenate([loadings.reshape(*uniquenesses.shape[:2], -1), uniquenesses], axis=-1)
    return pd.DataFrame(
        values.reshape(len(values), -1).T, index if ml.labels.is_grouped else index.droplevel(0)
    )


def _of_fit(result: Fit) -> str:
    if not result.converged:
        return "NOT CONVERGED"
    return f"Heywood case: {display.listing(result.heywood)}" if result.heywood else ""


def _of_laplace(posterior: xr.DataTree) -> str:
    pareto_k = posterior.attrs["pareto_k"]
    return f"Pareto k {pareto_k:.2f}{'' if pareto_k <= RELIABLE_PARETO_K else ', unreliable'}"


def _of_nuts(posterior: xr.DataTree) -> str:
    mixing = diagnose(posterior)
    return f"least ESS {mixing.ess:.0f}{'' if mixing.ok else ', poor mixing'}"
