"""The PyMC engine: an objective as a PyTensor graph in θ, and `pm.find_MAP` climbing it.

The graph is differentiated and compiled once, since that costs more than a whole climb. The many
starts of a search are screened on that function. That tells how high the best optimum is and
where to start, but the point reported is always one that `pm.find_MAP` reached.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data
from pytensor.graph import Apply, Op, graph_replace
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.exploratory.preconditioned import Preconditioner, starting_point
from fa_pymc.exploratory.solve import usual_start
from fa_pymc.gaussian.objective import with_stacks
from fa_pymc.graph.uncompiled import numpy_function
from fa_pymc.model.build import Observe, constrained_model
from fa_pymc.optimize.newton import BarrierProblem
from fa_pymc.optimize.prior import as_stated
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.quasi_newton import Coordinates, Whitened
from fa_pymc.optimize.search import Search
from fa_pymc.optimize.solve import starts
from fa_pymc.rotation.orientation import procrustes
from fa_pymc.spec.point import Point

# A fit needs thousands of gradients, not millions: NumPy finishes before Numba would compile.
UNCOMPILED = "FAST_COMPILE"
# L-BFGS-B stops only on the gradient, or when rounding ends all progress.
OPTIONS = {"ftol": 0.0, "gtol": 1e-10, "maxcor": 20, "maxls": 40, "maxiter": 3000}
MOST_RESTARTS = 4  # each is in steps scaled anew to where the last one ended
# Starts, as shares of the way from the screened optimum back to the usual start.
# The nearer ones serve only if the farther lead to a lower optimum.
START_DISTANCES = (1.0, 0.3, 0.1, 0.01)
AS_HIGH = 1e-8  # in the objective, which is per row: what a converged climb may still lack
# A singular covariance is no bound that L-BFGS-B knows. It is approached under the barrier
# weight × log|covariance − floor|. The last weight is how far ℓ per row may end from the edge's.
BARRIER_WEIGHTS = (1e-3, 1e-5, 1e-7, 1e-9)


@dataclass(frozen=True, eq=False)
class Graph:
    """A problem's `log_density` as the graph `logp` of the vector `theta`.

    If a solver changes the objective as it goes, `follow` takes the current one, and sets the
    graph's shared variables to it.
    """

    problem: Problem
    theta: Tensor
    logp: Tensor
    follow: Callable[[Any], None] | None = None

    coordinates: ClassVar[type[Coordinates]] = Coordinates

    def density(self, theta: Array) -> tuple[float, Array]:
        """The value, and PyTensor's gradient."""
        return self._density_for(self.problem, theta)

    @cached_property
    def on_graph(self) -> Problem:
        """The problem with this graph as its `log_density`, so that solvers climb the graph."""
        return replace(self.problem, density=self._density_for)

    def finish(self, found: Search) -> Search:
        """A search on this graph, with its best optimum as `pm.find_MAP` reaches it."""
        if not self.problem.table.n_parameters:
            return found
        with one_blas_thread():
            return found.with_best(self._reach(found.optima[0].theta))

    def _reach(self, optimum: Array) -> Solution:
        """The end of the first of `pm.find_MAP`'s climbs that gets as high as a screened optimum.

        If none does, the best is returned with an infinite `stationarity`: it has not converged.
        """
        assess = self.on_graph.assess
        screened, usual, ends = assess(optimum), self._usual_start(optimum), []
        for distance in START_DISTANCES:
            end = assess(distance * usual + (1 - distance) * optimum)
            for _ in range(MOST_RESTARTS):
                before, end = end, assess(self._climb(end.theta, optimum))
                if end.converged or not end.objective < before.objective:
                    break
            if end.converged and end.objective <= screened.objective + AS_HIGH:
                return end
            ends.append(end)
        best = min(ends, key=lambda end: end.objective)
        return replace(best, stationarity=np.inf) if best.converged else best

    @cached_property
    def _function(self) -> Callable[[Array], tuple[float, Array]]:
        return with_gradient(self.theta, self.logp)

    def _density_for(self, problem: Problem, theta: Array) -> tuple[float, Array]:
        if self.follow is not None:
            self.follow(problem.objective)
        return self._function(theta)

    def _usual_start(self, optimum: Array) -> Array:
        return next(starts(self.problem, np.random.default_rng(0)))

    def _climb(self, theta: Array, optimum: Array) -> Array:
        """Where `pm.find_MAP` ends: under ever weaker barriers, if the optimum is on an edge."""
        boundary = self.problem.boundary
        if not boundary.edges(optimum):
            return self._maximize(self.coordinates(self.problem, theta), weight=0)
        for weight in BARRIER_WEIGHTS:
            of_barrier = weight * boundary.barrier_curvature(theta)
            steps = Whitened(self.problem, theta, of_barrier, boundary.on_bound(optimum))
            theta = self._maximize(steps, weight)
        return theta

    def _maximize(self, steps: Coordinates, weight: float) -> Array:
        """One call to `pm.find_MAP`, in these steps and under a barrier of this weight."""
        function = BarrierProblem(self.on_graph, weight)
        worse_than_start = function.at(steps.origin).height - 1

        def log_density(step: Array) -> tuple[float, Array]:
            theta = steps.theta_after(step)
            if not self.problem.boundary.contains(theta):  # L-BFGS-B backs off from a low value
                return worse_than_start, np.zeros(len(step))
            _, height, gradient = function.at(theta)
            return height, steps.gradient_in_steps(gradient)

        return steps.theta_after(_best_step(_Compiled(log_density), *steps.bounds))


class ExploratoryGraph(Graph):
    """A graph whose θ is a `Point`. It takes steps that cost no more than the loadings do."""

    coordinates = Preconditioner

    def _usual_start(self, optimum: Array) -> Array:
        """The usual start, rotated to face the optimum."""
        problem = self.problem
        start = starting_point(problem, usual_start(problem))
        usual = problem.point_at(problem.boundary.brought_inside(start.ravel()))
        facing = procrustes(usual.loadings, problem.point_at(optimum).loadings)
        return usual._replace(loadings=usual.loadings @ facing).ravel()


class _Compiled(Op):
    """A vector → the value and gradient of a graph that has been compiled already."""

    def __init__(self, function: Callable[[Array], tuple[float, Array]]) -> None:
        self.function = function

    def make_node(self, theta: Tensor) -> Apply:
        return Apply(self, [theta], [pt.dscalar(), theta.type()])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[Any]) -> None:
        for storage, result in zip(output_storage, self.function(*inputs)):
            storage[0] = np.array(result)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [cotangents[0] * outputs[1]]


def _best_step(log_density: _Compiled, lower: Array, upper: Array) -> Array:
    """The step at which `pm.find_MAP`, starting from no step, finds `log_density` highest."""
    with pm.Model(model=None), warnings.catch_warnings():
        # Convergence is judged by the score, and not by the optimiser's flag.
        warnings.filterwarnings("ignore", "The optimizer did not converge")
        pm.Potential("density", log_density(pm.Flat("step", shape=len(lower)))[0])
        result = pm.find_MAP(
            bounds=list(zip(lower, upper)),
            jitter=False,
            random_seed=0,
            progressbar=False,
            return_inferencedata=True,
            compile_kwargs={"mode": UNCOMPILED},
            **OPTIONS,
        )
    return result.posterior["step"].to_numpy().ravel()


def with_gradient(theta: Tensor, logp: Tensor, *data: Tensor) -> Callable[..., tuple[float, Array]]:
    """A graph of one vector and any `data`, as a NumPy function for its value and gradient."""
    outputs = [logp, pt.grad(logp, theta, disconnected_inputs="ignore")]
    function = numpy_function([theta, *data], outputs)

    def density(*values: Array) -> tuple[float, Array]:
        value, gradient = function(*values)
        return float(value), gradient

    return density


def without_units(problem: Problem) -> Problem:
    """The Gaussian problem with the standardised data as the data: units then cost no digits."""
    data = problem.data
    unitless = replace(data, center=np.zeros_like(data.center), scale=np.ones_like(data.scale))
    gaussian = with_stacks(problem, problem.stacks)
    return replace(gaussian, objective=replace(gaussian.objective, data=unitless))


def symbolic_point(p: int, k: int) -> tuple[Tensor, Point]:
    """A vector, and the `Point` of tensors that ravels to it."""
    theta = pt.tensor("theta", shape=(p * (k + 2),))
    return theta, Point(theta[: p * k].reshape((p, k)), theta[p * k : -p], theta[-p:])


def log_density_at(model: Any, values: dict[str, Tensor], transformed: bool = False) -> Tensor:
    """A model's logp, with these tensors for its free variables or their `transformed` values."""
    if not transformed:
        model = remove_value_transforms(freeze_dims_and_data(model, data=[]))
    replacements = {}
    for name, expression in values.items():
        variable = model.rvs_to_values[model[name]]
        replacements[variable] = variable.type.filter_variable(expression)
    return graph_replace(model.logp(), replacements)


def table_log_density(problem: Problem, theta: Tensor, observe: Observe, **own: Tensor) -> Tensor:
    """The logp of a problem's PyMC model on the standardised scale, as a graph in θ.

    `own` has the values of any free variables that `observe` adds.
    """
    gaussian, theta = without_units(problem), theta[: problem.n_structural]
    model, free = constrained_model(gaussian, observe)
    u, cells = free.prior.exchangeable.from_theta(theta, pt), gaussian.table.values(theta)
    values = {name: u[positions] for name, positions in free.direct.items()}
    constant = 0.0  # the normalising constants of the correlations, which fits leave out
    for name, positions in free.correlations.items():
        values[name] = theta[positions] / free.prior.correlation_units(cells, positions, pt)
        at_zero = pm.logp(model[name], np.zeros(len(positions)))
        constant += numpy_function([], [at_zero])()[0].sum()
    for name, cell in free.terms.items():  # the fits' densities are on the standardised scale
        shift, multiplier = as_stated(gaussian.table, cell)
        values[name] = shift + multiplier * theta[gaussian.table.index[cell]]
        constant -= np.log(abs(multiplier))
    return log_density_at(model, values | own) - constant
