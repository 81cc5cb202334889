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
from fa_pymc.model.distributions.normal import FactorNormalRV
from fa_pymc.model.distributions.rotation_free import RotationFree
from fa_pymc.model.distributions.student import FactorStudentTRV
from fa_pymc.model.modes.local_minimum import Landscape


class FlatModel:
    """`initial` is a point of the model, by value variable; `center` is the same as a vector."""

    def __init__(self, model: Any, initial: dict[str, Array]) -> None:
        self.model = model
        self._initial = {value.name: initial[value.name] for value in model.value_vars}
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
        function = pm.compile([vector], [cost, pt.grad(cost, vector)], **compile_kwargs)

        def loss(x: Array) -> tuple[float, Array]:
            value, gradient = function(x.astype(vector.dtype))
            return float(value), np.array(gradient, dtype=float)

        sizes = [values.size for values in self._initial.values()]
        names = [variable.name for variable in self._variables]
        is_bounded = [
            _has_bounds(model.rvs_to_transforms[variable]) for variable in self._variables
        ]
        return Landscape(loss, np.repeat(names, sizes), np.repeat(is_bounded, sizes))

    def split(self, x: Array) -> dict[str, Array]:
        """The parts of a vector like x, by free variable."""
        return dict(zip((variable.name for variable in self._variables), self._point(x).values()))

    def free_values(self, x: Array) -> dict[str, Array]:
        """The free variables on their own scales."""
        values = self._free_function(self._point(x))
        return {variable.name: np.array(value) for variable, value in zip(self._variables, values)}

    def all_values(self, x: Array) -> dict[str, Array]:
        """The free variables and the Deterministics."""
        names, function = self._named_function
        return {name: np.array(value) for name, value in zip(names, function(self._point(x)))}

    def pointwise_log_likelihood(self, x: Array) -> Array:
        """The log density of each observation, in one vector."""
        if not self.model.observed_RVs:
            return np.empty(0)
        return np.concatenate([np.ravel(part) for part in self._pointwise_function(self._point(x))])

    def block_loadings(self, x: Array) -> list[Array]:
        """Λ (..., p, k) of each observed `FactorNormal` or `FactorStudentT`."""
        return self._loadings_function(self._point(x))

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
        return self.model.compile_fn(
            outputs, inputs=self.model.value_vars, on_unused_input="ignore", mode="FAST_COMPILE"
        )


def _has_bounds(transform: Any) -> bool:
    """The coordinates of `Loadings` are transformed too, but only for scale and orientation."""
    return transform is not None and not isinstance(transform, RotationFree)
