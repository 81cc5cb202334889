"""Refusing draws that cannot be those of a normal or t factor model of the data given.

A model that misfits is no reason to refuse. Its posterior still lies where its own likelihood is
high, so draws are refused only if a simple change, which their model allows, fits far better.
"""

from collections.abc import Callable

import numpy as np
import xarray as xr

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import MAX_CATEGORIES
from fa_pymc.data.standardized import Standardized
from fa_pymc.display import listing
from fa_pymc.families.student.likelihood import StudentTerms, stack_of_rows
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.spec.point import Point
from fa_pymc.workflow.observations import Observations

SAME = 1e-5  # relative: values that differ by no more than rounding to single precision
N_COMPARED = 20  # draws over which a gain in log-likelihood is averaged
WRONG_SCALE = 10  # a Σ is refused if it fits far better when multiplied or divided by this
# A prior whose log density has the slope g in log ψ costs a variable about g²/N in log-likelihood.
# This allows for a slope that is steep for a weakly informative prior.
PRIOR_SLOPE = 10
CHANCE_GAIN = 10  # in log-likelihood, beyond the one unit that is allowed for each parameter

type Changed = Callable[[Point], Point]


def check_same_data(tree: xr.DataTree, seen: Observations) -> None:
    """The usual slip is to model standardised columns, and then give the raw ones."""
    if seen.rows is None:
        return
    alike, ours = _observed_tables(tree, seen), _sorted_values(seen.rows)
    for theirs in map(_sorted_values, alike):
        if len(theirs) == len(ours) and np.abs(theirs - ours).max() <= SAME * np.abs(ours).max():
            return
    if alike:
        raise ValueError(
            f"data differ from the observed {alike[0].name} in the tree. Give the rows as the "
            "model saw them: standardised, if they were."
        )


def check_not_probit(tree: xr.DataTree, seen: Observations, draws: Point) -> None:
    """A probit model is known by its latent responses, whose ψ or variance is 1 in every draw.

    PyMC records what a continuous distribution observed as floats, which shows that a normal
    model with such a constraint is no probit model.
    """
    if seen.rows is None or any(table.dtype.kind == "f" for table in _observed_tables(tree, seen)):
        return
    is_categorical = (seen.rows.nunique() <= MAX_CATEGORIES) & ~(seen.rows % 1 > 0).any()
    has_unit_scale = (np.abs(draws.uniquenesses - 1) <= SAME).all(axis=0)
    has_unit_scale |= (np.abs(draws.variances() - 1) <= SAME).all(axis=0)
    if len(items := seen.rows.columns[is_categorical & has_unit_scale]):
        raise ValueError(
            f"These look like the draws of a probit model: the data of {listing(items, most=6)} "
            "are categories, and the uniqueness or variance is 1 in every draw. adopt would give "
            "them a normal likelihood. Of ordinal models it takes only those of build_model, with "
            "all their variables; sample fits such a model too."
        )


def check_covariance(
    draws: Point, data: Standardized, rows: Array | None, nu: Array | None
) -> None:
    """Raise if the Σ of `draws`, which are in the data's units, is nothing like the data's.

    `rows` are needed only for a t model, whose draws have `nu`.
    """
    standardized = draws.standardize(data.center, data.scale)
    n_draws, p, k = draws.loadings.shape
    compared = np.unique(np.linspace(0, n_draws - 1, N_COMPARED).astype(int))
    stack = data.stack if nu is None else stack_of_rows(np.asarray(rows), data)

    def log_likelihood(change: Changed) -> float:
        values = []
        for i in compared:
            point = change(standardized.take(i))
            if nu is None:
                values.append(evaluate(stack, point)[0])
            else:
                values.append(StudentTerms.at([stack], [point], nu.flat[i]).log_likelihoods[0])
        return float(np.mean(values))

    to_beat = log_likelihood(lambda point: point) + CHANCE_GAIN + p * PRIOR_SLOPE**2 / data.n_obs
    is_free = _varies(draws.uniquenesses)

    def with_power(power: float) -> Changed:
        def change(point: Point) -> Point:
            psi = point.uniquenesses * data.scale**2
            return point._replace(uniquenesses=np.where(is_free, psi**power, psi) / data.scale**2)

        return change

    def uncorrelated(point: Point) -> Point:
        return Point(np.zeros_like(point.loadings), 1 + point.mean**2, point.mean)

    alternatives: list[tuple[str, Changed, int]] = [
        ("if the uniquenesses are squared, as if they were standard deviations", with_power(2), p),
        ("if the uniquenesses are inverted, as if they were precisions", with_power(-1), p),
        (f"if Σ is multiplied by {WRONG_SCALE}", _scaled(WRONG_SCALE), 1),
        (f"if Σ is divided by {WRONG_SCALE}", _scaled(1 / WRONG_SCALE), 1),
    ]
    if _allows_independence(draws):
        alternatives.append(("as uncorrelated variables", uncorrelated, p * (k + 1)))
    heights = {
        description: log_likelihood(change) - n_parameters
        for description, change, n_parameters in alternatives
    }
    best = max(heights, key=heights.__getitem__)
    if heights[best] > to_beat:
        raise ValueError(
            "The covariance matrix of these draws is unlike the data's: the data are far likelier "
            f"{best}. The uniquenesses must be variances, the data must have the units and the "
            "order of columns that the model saw, and any mean, factor_correlation and nu must be "
            "given. If all that holds, the model is not one of normal or t variables, or its "
            "priors overrule the data."
        )


def _scaled(factor: float) -> Changed:
    return lambda point: Point(
        np.sqrt(factor) * point.loadings, factor * point.uniquenesses, point.mean
    )


def _varies(draws: Array) -> Array:
    return np.ptp(draws, axis=0) > SAME * np.abs(draws).max(axis=0)


def _allows_independence(draws: Point) -> bool:
    """Whether no common or total variance is fixed, and no uniqueness is fixed or tied."""
    common = np.vecdot(draws.loadings, draws.loadings)
    if not (_varies(draws.variances()) & (_varies(common) | ~common.any(axis=0))).all():
        return False
    logs = np.log(draws.uniquenesses)
    rank = np.linalg.matrix_rank(logs - logs.mean(axis=0), tol=SAME * np.sqrt(len(logs)))
    return bool(rank == logs.shape[1])


def _observed_tables(tree: xr.DataTree, seen: Observations) -> list[xr.DataArray]:
    """The tree's observed variables that have the shape of the data."""
    if "observed_data" not in tree.children:
        return []
    shape = np.shape(seen.table)
    return [x for x in tree.observed_data.data_vars.values() if x.shape in (shape, shape[::-1])]


def _sorted_values(table: xr.DataArray | Array) -> Array:
    values = np.asarray(table, dtype=float)
    return np.sort(values[~np.isnan(values)])
