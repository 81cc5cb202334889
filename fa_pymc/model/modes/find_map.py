"""`find_map`: the modes of any PyMC model, described in the model's own variables."""

from collections import Counter
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.blocking import DictToArrayBijection, RaveledVars
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad
from pymc.util import is_transformed_name

from fa_pymc import display, progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.graph.precision import as_double
from fa_pymc.graph.uncompiled import numpy_function
from fa_pymc.model.distributions import FactorRV
from fa_pymc.model.modes.local_minimum import (
    MOVES,
    SAME_LOSS,
    SAME_PLACE,
    Loss,
    Minimization,
    Minimum,
    NoMinimum,
    find_minimum,
)
from fa_pymc.model.modes.mode import Mode, Origin
from fa_pymc.model.moments.likelihood import is_prior
from fa_pymc.model.priors import RotationFree
from fa_pymc.model.user_model import entry_labels, entry_name, initial_point
from fa_pymc.optimize.ties import group_alike
from fa_pymc.rotation.orientation import haar

MOST_ITERATIONS = 10_000
JITTERS = (0.5, 1, 2)  # how far starts may lie from the initial point, by turns
MOST_HALVINGS = 12  # of a jitter that lands where the density is not finite
AGREE = 1e-3  # two converged ends of one mode agree this well, in log densities or relatively
SAME_CORRELATION = 0.1  # of common parts: far above a climb's error, and far below a change of sign
NUDGE = 1e-4  # in spreads: the step by which a transform is differentiated


@progress.shown("Finding the mode")
def find_map(
    model: Any = None,
    *,
    n_starts: int = 8,
    max_iterations: int = MOST_ITERATIONS,
    initvals: dict[str, Any] | None = None,
    random_seed: int | np.random.Generator | None = 0,
    compile_kwargs: dict[str, Any] | None = None,
    with_priors: bool = True,
) -> Mode:
    """The highest mode found of any PyMC model with continuous variables.

    The model is compiled once. Starts are jittered, which avoids the saddle at zero loadings, and
    each must pass a check of gradient and curvature.

    Parameters
    ----------
    model : pm.Model, optional
        By default it is the model in context.
    n_starts : int
        The number of starting points.
    max_iterations : int
        The iteration limit for each start.
    initvals : dict, optional
        The values that starts are jittered about.
    compile_kwargs : dict, optional
        `{"mode": "FAST_COMPILE"}` skips the compiler, which suits small models.
    with_priors : bool
        False maximises the likelihood. That is the observed variables' density, and any Potential
        without "prior" or "lkj" in its name.

    Raises
    ------
    RuntimeError
        If no start reaches a mode. The message gives the reasons.
    """
    model, rng = pm.modelcontext(model), np.random.default_rng(random_seed)
    n_starts = as_integer(n_starts, "n_starts", 1)
    max_iterations = as_integer(max_iterations, "max_iterations", 1)
    if not model.value_vars:
        raise ValueError("The model has no free variables, so it has no mode to find.")
    if model.discrete_value_vars:
        raise ValueError(
            "find_map needs free variables that are all continuous. Marginalise or fix the "
            f"discrete ones: {display.listing(v.name for v in model.discrete_value_vars)}."
        )
    model, loadings = with_plain_loadings(model)
    given = {getattr(variable, "name", variable) for variable in initvals or {}}
    to_rotate = [name for name in loadings if name not in given]
    initial = initial_point(model, int(rng.integers(2**30)), overrides=initvals)
    flat = FlatModel(model, initial)
    limits.check_parameters(flat.center.size, "parameters", "Use pm.find_MAP.")
    problem = flat.problem(compile_kwargs or {}, with_priors)

    reached: Counter[Minimum] = Counter()
    failures: Counter[str] = Counter()
    with one_blas_thread(), np.errstate(all="ignore"):
        for i, jitter in enumerate(islice(cycle(JITTERS), n_starts)):
            center = flat.rotated_center(to_rotate, reflect=i % 2 == 1, rng=rng)
            start = _jittered(problem, center, jitter, rng)
            try:
                reached[find_minimum(problem, start, max_iterations, list(reached))] += 1
            except NoMinimum as reason:
                failures[str(reason)] += 1
        if not reached:
            raise RuntimeError(f"No start converged to a mode: {'; '.join(failures)}.")
        return _describe_modes(flat, problem, reached, dict(failures))


def _jittered(
    problem: Minimization, center: Array, jitter: float, rng: np.random.Generator
) -> Array:
    for halvings in range(MOST_HALVINGS):
        start = center + jitter / 2**halvings * rng.uniform(-1, 1, len(center))
        if np.isfinite(problem.loss(start)[0]):
            break
    return start


class FlatModel:
    """A PyMC model as functions of one vector x, which holds its transformed free variables.

    `initial` is a point of the model, by value variable; `center` is the same as a vector.
    """

    def __init__(self, model: Any, initial: dict[str, Array]) -> None:
        self.model = model
        self._initial = {
            value.name: initial[value.name].astype(float) for value in model.value_vars
        }
        self._raveled = DictToArrayBijection.map(self._initial)
        self._variables = [model.values_to_rvs[value] for value in model.value_vars]
        self.center: Array = self._raveled.data

    def problem(self, compile_kwargs: dict[str, Any], with_priors: bool = True) -> Minimization:
        """The loss is minus the log density without Jacobians, as in `pm.find_MAP`."""
        model = self.model
        terms = [*model.observed_RVs, *(one for one in model.potentials if not is_prior(one))]
        if not (with_priors or terms):
            raise ValueError("This model has no observed variable, and so no likelihood.")
        [logp], vector = join_nonshared_inputs(
            self._initial,
            [model.logp(None if with_priors else terms, jacobian=False)],
            model.value_vars,
        )
        cost = rewrite_pregrad(-logp)
        function = _compile(vector, [cost, pt.grad(cost, vector)], **compile_kwargs)

        def loss(x: Array) -> tuple[float, Array]:
            value, gradient = function(x)
            return float(value), np.array(gradient, dtype=float)

        sizes = [values.size for values in self._initial.values()]
        names = [variable.name for variable in self._variables]
        is_bounded = [model.rvs_to_transforms[variable] is not None for variable in self._variables]
        return Minimization(loss, np.repeat(names, sizes), np.repeat(is_bounded, sizes))

    def rotated_center(self, names: list[str], reflect: bool, rng: np.random.Generator) -> Array:
        """`center`, with these loading matrices rotated at random, and reflected if asked."""
        point = dict(self._initial)
        for name in names:
            rotation = haar(rng, (), point[name].shape[-1])
            if (np.linalg.det(rotation) < 0) != reflect:
                rotation[:, -1:] *= -1
            point[name] = point[name] @ rotation
        return DictToArrayBijection.map(point).data

    def split(self, x: Array) -> dict[str, Array]:
        """The parts of a vector like x, by free variable."""
        return dict(zip((variable.name for variable in self._variables), self._point(x).values()))

    def free_values(self, x: Array) -> dict[str, Array]:
        """The free variables on their own scales."""
        values = self._free_function(x)
        return {variable.name: np.array(value) for variable, value in zip(self._variables, values)}

    def all_values(self, x: Array) -> dict[str, Array]:
        """The free variables and the Deterministics."""
        names, function = self._named_function
        return {name: np.array(value) for name, value in zip(names, function(x))}

    def entries(self, point: dict[str, Array]) -> dict[str, float]:
        """The values of some variables, by names such as `g[0]`."""
        return {
            entry_name(name, label): value
            for name, values in point.items()
            for label, value in zip(entry_labels(self.model, name, values.shape), values.flat)
        }

    def entry(self, wanted: str) -> Loss:
        """One entry of a free variable or a Deterministic, and its gradient, as a function of x."""
        values = self.all_values(self.center)
        if wanted not in (known := list(self.entries(values))):
            raise ValueError(f"The model has no entry {wanted!r}. It has {display.listing(known)}.")
        places = [(name, i) for name in values for i in range(values[name].size)]
        name, place = places[known.index(wanted)]
        [variable] = [output for output in self.model.unobserved_value_vars if output.name == name]
        return self._with_gradient(variable.ravel()[place])

    @cached_property
    def log_jacobian(self) -> Loss:
        """What the transforms add to the log density of x, and the gradient of that."""
        model, total = self.model, pt.zeros(())
        for variable, value in zip(self._variables, model.value_vars):
            if (transform := model.rvs_to_transforms[variable]) is not None:
                total += transform.log_jac_det(value, *variable.owner.inputs).sum()
        return self._with_gradient(*model.replace_rvs_by_values([total]))

    def pointwise_log_likelihood(self, x: Array) -> Array:
        """The log density of each observation, in one vector."""
        if not self.model.observed_RVs:
            return np.empty(0)
        return np.concatenate([np.ravel(part) for part in self._pointwise_function(x)])

    def block_loadings(self, x: Array) -> list[Array]:
        """Λ (..., p, k) of each observed `FactorNormal` or `FactorStudentT`."""
        return self._loadings_function(x)

    def _point(self, x: Array) -> dict[str, Array]:
        return DictToArrayBijection.rmap(RaveledVars(x, self._raveled.point_map_info))

    @cached_property
    def _free_function(self) -> Any:
        return self._uncompiled(self.model.replace_rvs_by_values(self._variables))

    @cached_property
    def _named_function(self) -> tuple[list[str], Any]:
        outputs = [v for v in self.model.unobserved_value_vars if not is_transformed_name(v.name)]
        return [output.name for output in outputs], self._uncompiled(outputs)

    @cached_property
    def _pointwise_function(self) -> Any:
        return self._uncompiled(self.model.logp(self.model.observed_RVs, sum=False))

    @cached_property
    def _loadings_function(self) -> Any:
        nodes = [variable.owner for variable in self.model.observed_RVs]
        blocks = [node for node in nodes if isinstance(node.op, FactorRV)]
        loadings = [block.op.dist_params(block)[-2] for block in blocks]  # they end in Λ and ψ
        return self._uncompiled(self.model.replace_rvs_by_values(loadings))

    def _with_gradient(self, scalar: Any) -> Loss:
        scalar = rewrite_pregrad(scalar)
        gradients = pt.grad(scalar, self.model.value_vars, disconnected_inputs="ignore")
        function = self._uncompiled([scalar, *gradients])

        def value_and_gradient(x: Array) -> tuple[float, Array]:
            value, *parts = function(x)
            return float(value), np.concatenate([np.ravel(part) for part in parts])

        return value_and_gradient

    def _uncompiled(self, outputs: list[Any]) -> Any:
        """These outputs as a function of x, which is called too seldom to repay compiling."""
        outputs, vector = join_nonshared_inputs(self._initial, outputs, self.model.value_vars)
        return _compile(vector, outputs, mode="FAST_COMPILE")


def _describe_modes(
    flat: FlatModel, problem: Minimization, reached: Counter[Minimum], failures: dict[str, int]
) -> Mode:
    """The best mode, with its ties and its rivals. `reached` counts the starts of each minimum."""
    best_first, modes = sorted(reached, key=lambda minimum: minimum.loss), []
    for copies in group_alike(best_first, partial(_is_relabelled, flat)):
        first, *ties = (
            _describe(Origin(flat, problem, one), reached[one], failures) for one in copies
        )
        n_starts = sum(reached[one] for one in copies)
        modes.append(replace(first, ties=tuple(ties), n_starts=n_starts))
    return replace(modes[0], others=tuple(modes[1:]))


def _is_relabelled(flat: FlatModel, first: Minimum, second: Minimum) -> bool:
    """Whether two minima are as high, and differ only by flipped signs and swapped labels.

    Then each variable holds the same numbers up to sign and order: on its own scale, or on its
    transformed one, where a share w that becomes 1 − w changes sign. Every observation is also
    fitted alike, which tells a relabelling from a mirror image of symmetric data. And a factor
    block keeps its ΛΛᵀ, which it does not if one of two unlinked forms changes sign by itself.
    """
    if not abs(first.loss - second.loss) < SAME_LOSS:
        return False
    spreads = flat.split(first.spread)
    transformed = [flat.split(minimum.x) for minimum in (first, second)]
    own = [flat.free_values(minimum.x) for minimum in (first, second)]
    for name, spread in spreads.items():
        transformed_gap = _gap_in_sizes(transformed[0][name], transformed[1][name])
        if transformed_gap <= SAME_PLACE * spread.min(initial=np.inf):
            continue
        if _gap_in_sizes(own[0][name], own[1][name]) > AGREE * np.abs(own[0][name]).max():
            return False
    if not all(map(_same_covariance, flat.block_loadings(first.x), flat.block_loadings(second.x))):
        return False
    pointwise = [flat.pointwise_log_likelihood(minimum.x) for minimum in (first, second)]
    return bool(np.allclose(pointwise[0], pointwise[1], rtol=AGREE, atol=AGREE))


def _same_covariance(first: Array, second: Array) -> bool:
    """Whether two Λ have the same ΛΛᵀ, each entry relative to its variables' common spreads."""
    spread = np.linalg.norm(first, axis=-1, keepdims=True)
    spread += AGREE * spread.max(initial=0) + np.finfo(float).eps
    gaps = np.abs(first @ first.mT - second @ second.mT)
    return bool((gaps <= SAME_CORRELATION * spread * spread.mT).all())


def _gap_in_sizes(first: Array, second: Array) -> float:
    """The largest difference between two arrays, once signs and order are set aside."""
    gaps = np.sort(np.abs(first), axis=None) - np.sort(np.abs(second), axis=None)
    return float(np.abs(gaps).max(initial=0))


def _describe(origin: Origin, n_starts: int, failures: dict[str, int]) -> Mode:
    flat, _, minimum = origin
    point, model = flat.all_values(minimum.x), flat.model
    at_bound = flat.split(minimum.at_bound.astype(float))
    return Mode(
        point=point,
        logp=-minimum.loss,
        n_starts=n_starts,
        flat_directions=tuple(_direction(flat, minimum, axis) for axis in minimum.flat_axes.T),
        flat_changes=_flat_changes(flat, minimum),
        at_bound=tuple(name for name, is_held in at_bound.items() if is_held.any()),
        failures=failures,
        origin=origin,
        dims={
            name: tuple(dims) for name, dims in model.named_vars_to_dims.items() if name in point
        },
        coords={dim: labels for dim, labels in model.coords.items() if labels is not None},
    )


def _direction(flat: FlatModel, minimum: Minimum, axis: Array) -> dict[str, Array]:
    """The change along a flat axis, in each free variable that takes part in it."""
    changes = flat.split(minimum.spread * axis)
    shares = flat.split(np.abs(axis))
    return {name: changes[name] for name in changes if shares[name].max(initial=0) > MOVES}


def _flat_changes(flat: FlatModel, minimum: Minimum) -> pd.DataFrame:
    """The flat axes, carried through the transforms to the free variables' own entries."""
    names = ["variable", "coordinate"]
    if not minimum.flat_axes.size:
        return pd.DataFrame(index=pd.MultiIndex.from_tuples([], names=names))

    def entries(x: Array) -> Array:
        return np.concatenate([values.ravel() for values in flat.free_values(x).values()])

    nudges = np.diag(NUDGE * minimum.spread)
    differences = [entries(minimum.x + nudge) - entries(minimum.x - nudge) for nudge in nudges]
    jacobian = np.transpose(differences) / (2 * NUDGE)
    changes = jacobian @ minimum.flat_axes
    moves = np.linalg.norm(changes, axis=1) > MOVES * np.linalg.norm(jacobian, axis=1)
    labels = [
        (name, label)
        for name, values in flat.free_values(minimum.x).items()
        for label in entry_labels(flat.model, name, values.shape)
    ]
    return pd.DataFrame(changes, pd.MultiIndex.from_tuples(labels, names=names))[moves]


def _compile(vector: Any, outputs: list[Any], **options: Any) -> Any:
    """A function in double precision, whatever the model's, as the Hessian is by differences."""
    if vector.dtype == "float32":
        double = vector.type.clone(dtype="float64")()
        vector, outputs = double, as_double(outputs, {vector: double})
    if options == {"mode": "FAST_COMPILE"}:
        return numpy_function([vector], outputs)
    return pm.compile([vector], outputs, **options)


def with_plain_loadings(model: Any) -> tuple[Any, list[str]]:
    """A view of the model in which each `Loadings` is untransformed, and the names of those.

    Their coordinates outnumber their entries, so every mode would seem flat in them. PyMC's
    `remove_value_transforms` cannot serve: it refuses a model that has an `initval`.
    """
    view = object.__new__(type(model))
    vars(view).update(vars(model))
    view.rvs_to_transforms = dict(model.rvs_to_transforms)
    view.rvs_to_values, view.values_to_rvs = dict(model.rvs_to_values), dict(model.values_to_rvs)
    loadings = [v for v in model.free_RVs if isinstance(model.rvs_to_transforms[v], RotationFree)]
    for variable in loadings:
        del view.values_to_rvs[model.rvs_to_values[variable]]
        view.create_value_var(variable, transform=None, default_transform=None)
    return view, [variable.name for variable in loadings]
