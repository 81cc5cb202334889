"""Putting a bootstrap replicate's estimates in the terms of the fit to all rows."""

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Standardized
from fa_pymc.rotation.alignment import align_draws
from fa_pymc.spec.point import Point
from fa_pymc.workflow.fitting.exploratory import ExploratoryFit


def aligned_values(whole: ExploratoryFit, point: Point, own: Standardized) -> Array:
    """The cells of `whole.stated` at a `point` on the scale of the replicate's `own` data."""
    shared = whole.problem.data
    in_units = point.rescaled(own.scale, own.center)
    points = in_units.standardize(shared.center, shared.scale).as_batch()
    unit, target = points.unit_variance(), whole.standardized().shown.take(0)
    matrices = align_draws(
        unit.loadings,
        unit.uniquenesses,
        whole.rotation,
        target.loadings,
        target.disturbance_covariance,
    )
    return whole.values_at(points, matrices)[0]
