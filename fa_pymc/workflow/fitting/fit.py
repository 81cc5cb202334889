"""Maximum-likelihood and MAP fits."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from fa_pymc.core.gaussian.likelihood import evaluate
from fa_pymc.core.problem import Problem, from_objective
from fa_pymc.core.rotation.criteria import Rotation, as_rotation
from fa_pymc.core.solvers.search import Search
from fa_pymc.core.solvers.solve import solve
from fa_pymc.data.arrays import Names, as_integer
from fa_pymc.data.moments import Moments, as_moments
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import Seed, as_rng, by_variable, make_problem


class ConvergenceWarning(UserWarning):
    """An optimiser stopped short of the score equations, or chains did not mix."""


def fit(
    data: Any,
    n_factors: int,
    *,
    engine: str = "scipy",
    priors: Priors | None = None,
    rotation: str | Rotation | None = "varimax",
    min_uniqueness: float = 1e-6,
    n_starts: int | None = None,
    random_seed: Seed = 0,
    pattern: Any = None,
) -> Fit:
    """Fit Σ = ΛΦΛᵀ + Ψ by maximum likelihood, or by MAP if `priors` are given.

    Parameters
    ----------
    data : DataFrame, array (n, p) or Moments
        Missing cells are integrated out; no row with a value is dropped.
    n_factors : int
        From 0 to p. Too few degrees of freedom is allowed, and the result says so.
    engine : {"scipy", "pymc"}
        "pymc" optimises the PyMC model with PyTensor's gradients. It is slower, and independent.
    priors : Priors, optional
    rotation : str, Rotation or None
        None makes ΛᵀΨ⁻¹Λ diagonal.
    min_uniqueness : float
        The floor on each uniqueness, as a share of its variable's variance.
    n_starts : int, optional
        By default, as many as the problem seems to need: from one to several hundred.
    random_seed : int, Generator or None
    pattern : boolean array or DataFrame (p, k), optional
        False fixes a loading at zero. The factors stay uncorrelated and are not rotated.
    """
    if engine not in ("scipy", "pymc"):
        raise ValueError(f"engine must be 'scipy' or 'pymc'; got {engine!r}.")
    starts = None if n_starts is None else as_integer(n_starts, "n_starts", 1)
    moments, rng = as_moments(data), as_rng(random_seed)
    problem = make_problem(moments, n_factors, priors, min_uniqueness, pattern).for_mode()
    turn = rotation_for(problem, moments.names, rotation)
    if engine == "scipy":
        found = solve(problem, starts, rng)
    else:
        from fa_pymc.model.engine import exploratory as pymc_engine

        found = pymc_engine.solve(pymc_engine.Graph.of(problem), starts, rng)
    result = make_fit(moments, problem, found, turn, engine)
    if not result.converged:
        warnings.warn(result.notes[0], ConvergenceWarning, stacklevel=2)
    return result


def rotation_for(
    problem: Problem, names: Names, rotation: str | Rotation | None
) -> Rotation | None:
    """The checked rotation; None under a pattern, whose zeros any rotation would undo."""
    turn = as_rotation(rotation)
    if problem.pattern is not None and turn is not None:
        if rotation != "varimax":
            raise ValueError("pattern fixes the orientation, so it takes no rotation. Drop one.")
        return None
    return matched_target(turn, names, problem.n_factors)


def matched_target(rotation: Rotation | None, names: Names, k: int) -> Rotation | None:
    if rotation is None or rotation.target is None:
        return rotation
    target = by_variable(rotation.target, names, "target").astype(float)
    if target.shape != (len(names), k):
        raise ValueError(f"target must have shape {(len(names), k)}; got {target.shape}.")
    return replace(rotation, target=target)


def make_fit(
    moments: Moments,
    problem: Problem,
    found: Search,
    rotation: Rotation | None = None,
    engine: str = "scipy",
) -> Fit:
    data, best = problem.data, found.optima[0]
    heights = [from_objective(optimum.objective, data) for optimum in found.optima]
    value = heights[0] if problem.priors is None else evaluate(data.stack, best.point)[0]
    optima = np.column_stack([np.add(heights, data.log_jacobian), found.counts])
    return Fit(
        *(moments, problem, best.point, rotation, engine),
        *(value + data.log_jacobian, best.stationarity, found.n_starts, optima),
    )
