"""The plain PyMC model behind `sample`."""

from dataclasses import replace
from typing import Any

from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.ordinal.sample import build_ordinal_model
from fa_pymc.workflow.problems import as_model, pose

THETA = "parameters_std"  # a constrained model's free parameters as one vector, for `adopt`


def build_model(
    data: Any,
    model: Any = None,
    priors: Priors | None = DEFAULT_PRIORS,
    *,
    n_factors: int | None = None,
    pattern: Any = None,
) -> Any:
    """The model as a plain `pm.Model`, to read and extend. The arguments are those of `sample`.

    Its free variables are standardised: `loadings_std`, `uniquenesses_std`, `mean_std` and, if
    the scale is learned, `loading_variance`. A text may add others, such as `factor_correlations`,
    and labels their entries by its terms. In groups, `mean_std` is the average over the groups, and
    contrasts such as `intercept_differences_std` set them apart. `loadings` (for factors of
    variance 1), `uniquenesses`, `mean` and a constrained model's `factor_correlation` are in the
    data's units.

    Rows are observed as the `FactorNormal` variable `y`, or in groups as `y_1`, `y_2`, …; moments
    enter as a Potential. It starts away from the saddle at Λ = 0. `priors=None` gives flat priors.
    With `family="student"`, `y` is a `FactorStudentT`, and `nu` is one more free variable.

    With ordinal columns each row has `factors_std`, and the answers of the items with C categories
    are the `pm.OrderedProbit` variable `y_C`. `thresholds` is for latent responses of variance 1.
    """
    import pymc as pm

    from fa_pymc.model.build.constrained import constrained_model
    from fa_pymc.model.build.exploratory import exploratory_model

    model = as_model(model, n_factors, pattern)
    seen = observe(data, model)
    if seen.moments.items is not None:
        return build_ordinal_model(seen.moments, model, priors)
    if model.is_student:
        pose(seen.moments, model)  # for its refusals
    # In groups even flat priors take the working table of a posterior, in which `adopt` reads θ.
    posed_with = priors if model.group is None else priors or DEFAULT_PRIORS
    problem = pose(seen.moments, replace(model, family="normal"), posed_with)
    if priors is None:
        problem = replace(problem, priors=None)
    rows = None if seen.rows is None else seen.rows.to_numpy()
    if problem.can_rotate:
        names = seen.moments.pooled.names
        return exploratory_model(
            problem, names, rows, model.factors, rotation_free=True, is_student=model.is_student
        )
    by_group = None
    if rows is not None:
        by_group = [rows[seen.row_groups == group] for group in range(len(problem.stacks))]
    is_plain_pattern = not model.is_text and model.group is None
    built, free = constrained_model(
        problem, by_group, as_matrix=is_plain_pattern, is_student=model.is_student
    )
    with built:
        pm.Deterministic(THETA, free.theta)
    return built
