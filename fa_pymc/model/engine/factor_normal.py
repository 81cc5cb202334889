"""`FactorNormal`'s log density and gradient as NumPy functions, so that `verify` can check them."""

from collections.abc import Callable

import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad

from fa_pymc.data.arrays import Array
from fa_pymc.model.distributions import FactorNormal
from fa_pymc.model.engine.optimiser import UNCOMPILED
from fa_pymc.spec.point import Point


def factor_normal_density(rows: Array, by_row: bool) -> Callable[[Point], tuple[float, Point]]:
    """The summed log density of `rows`, differentiated as PyMC's samplers do it.

    A fixed table is reduced to its moments. With `by_row` it is held as `pm.Data` holds it, and
    each row is evaluated.
    """
    loadings, uniquenesses, mean = inputs = [pt.dmatrix(), pt.dvector(), pt.dvector()]
    value = pytensor.shared(rows) if by_row else pt.constant(rows)
    logp = rewrite_pregrad(pm.logp(FactorNormal.dist(mean, loadings, uniquenesses), value).sum())
    function = pm.compile(inputs, [logp, *pt.grad(logp, inputs)], mode=UNCOMPILED)

    def density(point: Point) -> tuple[float, Point]:
        total, *gradient = function(*point)
        return float(total), Point(*gradient)

    return density
