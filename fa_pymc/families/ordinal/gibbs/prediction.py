"""From draws of the parameters to draws of factors and of answers."""

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.gibbs.chains import sharing_cores
from fa_pymc.families.ordinal.gibbs.factors import draw_factors
from fa_pymc.families.ordinal.gibbs.model import Rows, State, scaled_cuts
from fa_pymc.spec.point import Point

N_STREAMS = 8  # runs of consecutive draws, which are worked through side by side
FIRST_STEPS, STEPS = 100, 4  # for the factors of a stream's first draw, and of each later one
OVERSHOOT = -0.5


def draw_row_factors(rows: Rows, points: Point, cuts: Array, rng: np.random.Generator) -> Array:
    """(s, n, k): each row's factors given each of the `points`, which must be aligned.

    They have no direct draw, so a few Gibbs steps are taken from those for the draw before. That
    start is nearly a draw already, since the parameters are much surer than any row's factors.
    """
    (size, _, k), n = points.loadings.shape, len(rows.values)
    found, n_streams = np.zeros((size, n, k)), min(N_STREAMS, size)
    length, rngs = -(-size // n_streams), rng.spawn(n_streams)
    factors, spreads = np.zeros((n_streams, n, k)), np.sqrt(points.uniquenesses)[..., None]
    with (
        sharing_cores(n_streams, None, rows.values.size) as for_streams,
        progress.task("Drawing factors", "steps", total=length) as task,
    ):
        for step in range(length if k else 0):
            draws = np.minimum(np.arange(n_streams) * length + step, size - 1)
            state = State(
                slopes=np.ascontiguousarray(points.loadings[draws] / spreads[draws]),
                cuts=np.ascontiguousarray(scaled_cuts(cuts[draws], 1 / spreads[draws])),
                uniquenesses=points.uniquenesses[draws],
                mean=points.mean[draws],
                factor_correlation=np.tile(np.eye(k), (n_streams, 1, 1)),
                factors=factors,
            )
            for _ in range(STEPS if step else FIRST_STEPS):
                draw_factors(state, rows, OVERSHOOT, for_streams, rngs)
            found[draws] = factors
            task.advance()
    return found
