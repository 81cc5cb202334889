"""A PyMC model as functions of one vector x, which holds its transformed free variables."""

from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.blocking import DictToArrayBijection, RaveledVars
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad
from pymc.util import is_transformed_name

from fa_pymc.data.arrays import Array
from fa_pymc.graph.precision import as_double
from fa_pymc.model.distributions import FactorNormalRV, FactorStudentTRV
from fa_pymc.model.loadings import RotationFree
from fa_pymc.model.modes.local_minimum import Landscape
from fa_pymc.rotation.orientation import haar


class FlatModel:
    """`initial` is a point of the model, by value variable; `center` is the same as a vector."""

    def __init__(self, model: Any, initial: dict[str, Array]) -> None:
        self.model = model
        self._initial = {
            value.name: initial[value.name].astype(float) for value in model.value_vars
        }
        self._raveled = DictToArrayBijection.map(self._initial)
        self._variables = [model.values_to_rvs[value] for value in model.value_vars]
        self.center: Array = self._raveled.data

    def landscape(self, compile_kwargs: dict[str, Any]) -> Landscape:
        """The loss is minus the log density without Jacobians, as in `pm.find_MAP`."""
        model = self.model
        [logp], vector = join_nonshared_inputs(
            self._initial, [model.logp(jacobian=False)], model.value_vars
        )
        cost = rewrite_pregrad(-logp)
        function = _compile(vector, [cost, pt.grad(cost, vector)], **compile_kwargs)

        def loss(x: Array) -> tuple[float, Array]:
            value, gradient = function(x)
            return float(value), np.array(gradient, dtype=float)

        sizes = [values.size for values in self._initial.values()]
        names = [variable.name for variable in self._variables]
        is_bounded = [model.rvs_to_transforms[variable] is not None for variable in self._variables]
        return Landscape(loss, np.repeat(names, sizes), np.repeat(is_bounded, sizes))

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

    def pointwise_log_likelihood(self, x: Array) -> Array:
        """The log density of each observation, in one vector."""
        if not self.model.observed_RVs:
            return np.empty(0)
        return np.concatenate([np.ravel(part) for part in self._pointwise_function(x)])

    def block_loadings(self, x: Array) -> list[Array]:
        """Λ (..., p, k) of each observed `FactorNormal` or `FactorStudentT`."""
        return self._loadings_function(x)

    def entry_labels(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """Such as `x1, F2` for each entry of a variable: by its coords, or else by position."""
        dims = self.model.named_vars_to_dims.get(name) or [None] * len(shape)
        axes = [self.model.coords.get(dim) or range(size) for dim, size in zip(dims, shape)]
        return [", ".join(map(str, labels)) for labels in product(*axes)]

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
        blocks = [node for node in nodes if isinstance(node.op, FactorNormalRV | FactorStudentTRV)]
        loadings = [block.op.dist_params(block)[-2] for block in blocks]  # they end in Λ and ψ
        return self._uncompiled(self.model.replace_rvs_by_values(loadings))

    def _uncompiled(self, outputs: list[Any]) -> Any:
        """For what is called too seldom to repay compiling."""
        outputs, vector = join_nonshared_inputs(self._initial, outputs, self.model.value_vars)
        return _compile(vector, outputs, on_unused_input="ignore", mode="FAST_COMPILE")


def _compile(vector: Any, outputs: list[Any], **options: Any) -> Any:
    """In double precision, whatever the model's: the curvature is taken by differences."""
    if vector.dtype == "float32":
        double = vector.type.clone(dtype="float64")()
        vector, outputs = double, as_double(outputs, {vector: double})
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
