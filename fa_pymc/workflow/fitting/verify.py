"""`verify`: each engine checked against the other, and every likelihood against a dense one."""

from typing import Any

from fa_pymc.data.moments import as_moments
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.inputs import Seed, as_rng, make_problem, raw_rows
from fa_pymc.workflow.verification.exploratory import verify_exploratory
from fa_pymc.workflow.verification.result import Verification


def verify(
    data: Any,
    n_factors: int,
    priors: Priors | None = None,
    *,
    min_uniqueness: float = 1e-6,
    pattern: Any = None,
    random_seed: Seed = 0,
) -> Verification:
    """Fit with both engines, and check the value and gradient of every likelihood.

    The arguments are those of `fit`. Neither engine sees the other's answer. Values are held to a
    dense `scipy.stats` density on the rows themselves, so give rows where you have them: given
    `Moments`, it can check only what is done with those.
    """
    moments, rows = as_moments(data), raw_rows(data)
    problem = make_problem(moments, n_factors, priors, min_uniqueness, pattern)
    values = None if rows is None else rows.to_numpy()
    return verify_exploratory(moments, values, problem, as_rng(random_seed))
