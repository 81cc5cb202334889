"""The PyMC engine: the model's own log density and PyTensor's gradient, under `pm.find_MAP`."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data
from pytensor.graph import graph_replace

from fa_pymc.core.problem import Problem, Solution
from fa_pymc.core.solvers.quasi_newton import OPTIONS, Frame, assess
from fa_pymc.core.solvers.search import Search
from fa_pymc.core.solvers.solve import solve_density
from fa_pymc.model.build import factor_model
from fa_pymc.spec.point import Point

# A fit needs thousands of gradients, not millions: NumPy finishes before Numba would compile.
UNCOMPILED = "FAST_COMPILE"


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's log density on the standardised scale, as a function of (Λ, ψ, μ)."""

    problem: Problem
    model: Any
    inputs: list[Any]
    logp: Any
    function: Any

    @classmethod
    def of(cls, problem: Problem) -> "Graph":
        model = factor_model(problem, tuple(range(problem.data.n_variables)))
        plain = remove_value_transforms(freeze_dims_and_data(model, data=[]))
        inputs = [plain.rvs_to_values[plain[f"{name}_std"]] for name in Point._fields]
        logp = plain.logp() - problem.data.log_jacobian
        if problem.priors is not None and problem.priors.loading_scale is not None:
            # Fixed loadings stay in the model's vector at 0, where each adds a constant.
            fixed = np.sum(~problem.free)
            logp += fixed * np.log(2 * np.pi * problem.priors.loading_scale**2) / 2
        function = pm.compile(inputs, [logp, *pt.grad(logp, inputs)], mode=UNCOMPILED)
        return cls(problem, model, inputs, logp, function)

    def density(self, point: Point) -> tuple[float, Point]:
        value, *gradient = self.function(*point)
        return float(value), Point(*gradient)

    def find_mode(self, start: Point) -> Solution:
        """`pm.find_MAP` from `start`, in well-scaled steps and with the floor as a bound."""
        best = assess(self.problem, self.density, start)
        for _ in range(4):
            frame = Frame.at(self.problem, best.point)
            bounds = [(low, None) for low in frame.lower_bounds]
            with pm.Model(model=None), warnings.catch_warnings():
                # Convergence is judged below, by the score and not by the optimiser's flag.
                warnings.filterwarnings("ignore", "The optimizer did not converge")
                moved = frame.move(pm.Flat("step", shape=len(bounds)))
                pairs = {old: old.type.filter_variable(new) for old, new in zip(self.inputs, moved)}
                pm.Potential("density", graph_replace(self.logp, pairs) / self.problem.data.n_obs)
                result = pm.find_MAP(
                    bounds=bounds,
                    jitter=False,
                    random_seed=0,
                    progressbar=False,
                    return_inferencedata=True,
                    compile_kwargs={"mode": UNCOMPILED},
                    **OPTIONS | {"gtol": 1e-10, "maxiter": 3000},
                )
            step = result.posterior["step"].to_numpy().ravel()
            best = assess(self.problem, self.density, frame.move_within_bounds(step))
            if best.converged:
                break
        return best

    def transformed_gradient(self, points: list[Point]) -> list[Point]:
        """The gradient of the model's logp as samplers see it: in (Λ, log ψ, μ), with Jacobian."""
        inputs = [self.model.rvs_to_values[self.model[f"{name}_std"]] for name in Point._fields]
        function = pm.compile(inputs, pt.grad(self.model.logp(), inputs), mode=UNCOMPILED)
        return [Point(*function(lam, np.log(psi), mu)) for lam, psi, mu in points]


def solve(graph: Graph, n_starts: int | None, rng: np.random.Generator) -> Search:
    """Screen the starts with L-BFGS-B on the graph, and give the best to `pm.find_MAP`.

    `pm.find_MAP` rebuilds its graph on every call, which costs more than a whole climb.
    """
    return solve_density(graph.problem, graph.density, graph.find_mode, n_starts, rng)
