"""`verify`: each engine checked against the other, and every likelihood against a dense one."""

from typing import Any

from fa_pymc.graph.precision import double_precision
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.ordinal.verify import verify_ordinal
from fa_pymc.workflow.problems import as_model, pose
from fa_pymc.workflow.student.verify import verify_student
from fa_pymc.workflow.verification.constrained import verify_constrained
from fa_pymc.workflow.verification.exploratory import verify_exploratory
from fa_pymc.workflow.verification.result import Verification


@double_precision()
def verify(
    data: Any,
    model: Any = None,
    priors: Priors | None = None,
    *,
    min_uniqueness: float = 1e-6,
    random_seed: Seed = 0,
    n_factors: int | None = None,
    pattern: Any = None,
) -> Verification:
    """Fit with both engines, and check the value and gradient of every likelihood.

    The arguments are those of `fit`. Neither engine sees the other's answer. Values are held to a
    dense `scipy.stats` density on the rows themselves, so give rows where you have them: given
    `Moments`, it can check only what is done with those.
    """
    model = as_model(model, n_factors, pattern)
    seen, rng = observe(data, model), as_rng(random_seed)
    if seen.moments.items is not None:
        return verify_ordinal(seen.moments, model, priors, min_uniqueness, rng)
    if model.is_student:
        posed = pose(seen.moments, model, priors, min_uniqueness).for_mode()
        return verify_student(seen, model, posed, rng)
    problem = pose(seen.moments, model, priors, min_uniqueness)
    if problem.can_rotate:
        return verify_exploratory(seen, model, problem, rng)
    return verify_constrained(seen, model, problem, rng)
