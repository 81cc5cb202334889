"""The checks that are made on a `Point`: those of `FactorNormal`, for every Gaussian model."""

from collections.abc import Callable

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, find_patterns
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.model.engine.factor_normal import factor_normal_density
from fa_pymc.spec.point import Point
from fa_pymc.workflow.verification.comparison import Density, Findings, Reference
from fa_pymc.workflow.verification.witness import Testimony, Witness

N_RANDOM_POINTS = 3
# FactorNormal is checked on a table of at most this size, which takes the same code as any larger.
N_ROWS, N_COLUMNS = 100, 50
N_GAPS = 3  # rows that lose a cell, so that the density of incomplete rows is checked too


def random_points(p: int, k: int, rng: np.random.Generator) -> list[Point]:
    """Points far from any optimum, where a gradient that is wrong has no reason to vanish."""
    return [
        Point(rng.normal(0, 0.6, (p, k)), rng.uniform(0.1, 1.5, p), rng.normal(0, 0.5, p))
        for _ in range(N_RANDOM_POINTS)
    ]


def dense_log_likelihood(witness: Witness, point: Point) -> Testimony:
    covariance = point.loadings @ point.loadings.T + np.diag(point.uniquenesses)
    return witness.log_likelihood(point.mean, covariance)


def on_vectors(density: Callable[[Point], tuple[float, Point]], layout: Point) -> Density:
    """`density` as a function of `Point.ravel`'s vector."""

    def flat(vector: Array) -> tuple[float, Array]:
        value, gradient = density(layout.unravel(vector))
        return value, gradient.ravel()

    return flat


def point_reference(
    layout: Point,
    witness: Callable[[Point], Testimony],
    score: Callable[[Point], Point],
    n_obs: int,
) -> Reference:
    """A reference for points of this layout. The terms of their scores are like n/√ψ and n/ψ."""

    def units(vector: Array) -> Array:
        ones = layout.unravel(np.ones_like(vector))
        return ones.rescaled(np.sqrt(layout.unravel(vector).uniquenesses)).ravel()

    return Reference(
        witness=lambda vector: witness(layout.unravel(vector)),
        score=lambda vector: score(layout.unravel(vector)).ravel(),
        kinds=np.repeat(Point._fields, [part.size for part in layout]),
        units=units,
        n_obs=n_obs,
    )


def check_factor_normal(
    witness: Witness, center: Array, scale: Array, n_factors: int, rng: np.random.Generator
) -> Findings:
    """Both of `FactorNormal`'s routes, on some of the witness's rows once standardised.

    Data that came as moments have no rows, so random ones stand in.
    """
    rows = witness.part(N_ROWS, N_COLUMNS).rows
    p = rows.shape[1]
    rows = rng.standard_normal((N_ROWS, p)) if witness.blocks else (rows - center[:p]) / scale[:p]
    gappy = rows[:N_GAPS].copy()
    gappy[np.arange(len(gappy)), rng.integers(p, size=len(gappy))] = np.nan
    gappy = np.vstack([rows, gappy[~np.isnan(gappy).all(axis=1)]])

    points = random_points(p, min(max(n_factors, 1), p), rng)
    return _check_rows("FactorNormal", rows, points, by_row=False) | _check_rows(
        "FactorNormal by row", gappy, points, by_row=True
    )


def _check_rows(name: str, rows: Array, points: list[Point], by_row: bool) -> Findings:
    observed, missingness, counts = find_patterns(~np.isnan(rows))
    each_for_itself = Stack(
        values=np.nan_to_num(rows),
        mean_weights=np.ones(len(rows)),
        missingness=missingness,
        observed=observed.astype(float),
        counts=counts.astype(float),
    )
    reference = point_reference(
        layout=points[0],
        witness=lambda point: dense_log_likelihood(Witness(rows), point),
        score=lambda point: evaluate(each_for_itself, point)[1],
        n_obs=len(rows),
    )
    density = on_vectors(factor_normal_density(rows, by_row), points[0])
    vectors = [point.ravel() for point in points]
    return Findings(
        values={name: reference.value_error(density, vectors)},
        gradients={name: reference.gradient_errors(density, vectors)},
    )
