"""The free variables of a user's model as one vector x, without redundant coordinates.

A variable whose entries are only bounded is in x as it is. One whose entries constrain each other,
such as a simplex or a correlation matrix, is there in the coordinates of its transform.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.graph import ancestors, graph_replace
from pytensor.graph.traversal import toposort
from pytensor.scalar import Add, Mul, Sub
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.graph.precision import as_double
from fa_pymc.model.moments.vectorize import batched
from fa_pymc.model.priors import RotationFree
from fa_pymc.model.user_model import entry_labels, entry_name

BOUNDS = (LogTransform, LogOddsTransform, IntervalTransform, transforms.LogExpM1)


class Variables:
    """Some free variables of a model. `initial` has a value for each of the model's own.

    Their *entries* are their values on their own scales, ravelled and joined.
    """

    def __init__(self, model: Any, names: tuple[str, ...], initial: Mapping[str, Array]) -> None:
        self.model, self.names, self._initial = model, names, initial
        self.shapes = {name: np.shape(initial[name]) for name in names}
        self.transforms = {
            name: transform for name in names if (transform := _joint_transform(model, model[name]))
        }
        entries = pt.tensor("entries", shape=(len(self.labels),), dtype="float64")
        own = self._split(entries, self.shapes)
        coordinates = [
            self.transforms[name].forward(value, *model[name].owner.inputs)
            if name in self.transforms
            else value
            for name, value in own.items()
        ]
        self._forward = batched(entries, self._given(coordinates, own))
        first = self._forward(self.entries_of(initial))
        self.coordinate_shapes = {name: part.shape[1:] for name, part in zip(names, first)}
        size = sum(part.size for part in first)
        self.x = pt.tensor("x", shape=(size,), dtype="float64")
        self.positions: dict[str, Array] = self._split(np.arange(size), self.coordinate_shapes)
        self.is_transformed = np.concatenate(
            [np.full(at.size, name in self.transforms) for name, at in self.positions.items()]
        )

    @cached_property
    def labels(self) -> list[str]:
        """A name such as `L[x1, F2]` for each entry."""
        return [
            entry_name(name, label)
            for name, shape in self.shapes.items()
            for label in entry_labels(self.model, name, shape)
        ]

    @cached_property
    def owners(self) -> Array:
        """Each entry's variable."""
        return np.repeat(self.names, [int(np.prod(shape)) for shape in self.shapes.values()])

    def in_x(self, outputs: list[Tensor]) -> list[Tensor]:
        """Expressions of the model, as functions of x."""
        values = self._split(self.x, self.coordinate_shapes)
        return self._given(outputs, values, self.transforms)

    def entries_at(self, x: Array) -> Array:
        """The entries (s, entries) at a batch of x."""
        return np.hstack([part.reshape(len(x), -1) for part in self._backward(x)])

    @cached_property
    def _backward(self) -> Callable[[Array], list[Array]]:
        return batched(self.x, self.in_x([self.model[name] for name in self.names]))

    def by_name(self, entries: Array) -> dict[str, Array]:
        return self._split(entries, self.shapes)

    def entries_of(self, values: Mapping[str, Any]) -> Array:
        """The entries (s, entries) of the variables' values, with any leading axes of draws."""
        if absent := [name for name in self.names if name not in values]:
            raise ValueError(
                f"The values lack the model's free variable {absent[0]!r}. They must come from "
                "this model, as those of pm.sample or find_map do."
            )
        parts = []
        for name, shape in self.shapes.items():
            own = np.asarray(values[name], dtype=float)
            if own.shape[own.ndim - len(shape) :] != shape:
                raise ValueError(f"{name} has the shape {shape} in the model; got {own.shape}.")
            parts.append(own.reshape(-1, int(np.prod(shape))))
        return np.hstack(parts)

    def x_of(self, entries: Array) -> Array:
        """The x (s, coordinates) of a batch of entries."""
        return np.hstack([part.reshape(len(entries), -1) for part in self._forward(entries)])

    def centers(self, outputs: list[Tensor], x: Array) -> Array:
        """The values (·, entries) about which an entry may be mirrored, when a sign is flipped.

        They are zero, and the root of each a + b × variable in `outputs`. `x` has two vectors.
        """
        linear = {self.model[name]: name for name in self.names}
        for node in toposort(outputs, blockers=self.model.basic_RVs):
            own = [variable for variable in node.inputs if variable in linear]
            if len(own) == 1 and isinstance(getattr(node.op, "scalar_op", None), Add | Sub | Mul):
                others = [variable for variable in node.inputs if variable not in linear]
                if set(self.model.basic_RVs).isdisjoint(ancestors(others)):
                    linear[node.outputs[0]] = linear[own[0]]
        entries, found = self.entries_at(x), [np.zeros(len(self.labels))]
        for name, values in zip(linear.values(), batched(self.x, self.in_x(list(linear)))(x)):
            is_own, (first, second) = self.owners == name, values.reshape(2, -1)
            if len(first) == is_own.sum():
                at_first, at_second = entries[:, is_own]
                root = np.zeros(len(is_own))
                root[is_own] = (at_first * second - at_second * first) / (second - first)
                found.append(np.where(np.isfinite(root), root, 0))
        return np.unique(found, axis=0)

    def within_bounds(self, x: Array) -> Array:
        """A batch of x, with any entry that is outside its variable's bounds put inside."""
        return self._within_bounds(x)[0]

    @cached_property
    def _within_bounds(self) -> Callable[[Array], list[Array]]:
        model, parts = self.model, []
        for name, value in self._split(self.x, self.coordinate_shapes).items():
            variable = model[name]
            bounds, inputs = _bounds(model, variable), variable.owner.inputs
            if bounds is not None and name not in self.transforms:
                inside = bounds.backward(value, *inputs)
                for choice in (abs(value), value):
                    inside = pt.switch(pt.isnan(bounds.forward(choice, *inputs)), inside, choice)
                # A bound that is itself a parameter can give way.
                if set(model.free_RVs).isdisjoint(ancestors([inside], blockers=model.basic_RVs)):
                    value = inside
            parts.append(value.ravel())
        return batched(self.x, [pt.concatenate(parts)])

    def _given(
        self,
        outputs: list[Tensor],
        values: dict[str, Tensor],
        through: dict[str, Any] | None = None,
    ) -> list[Tensor]:
        """The outputs at these values of the variables, taken back `through` any transforms."""
        model, through = self.model, through or {}
        known = {variable: model.rvs_to_values[variable] for variable in model.observed_RVs}
        known |= {v: pt.constant(self._initial[v.name], dtype=v.dtype) for v in model.free_RVs}
        places = {}
        for name, value in values.items():
            variable = model[name]
            place = (model.rvs_to_values[variable] if name in through else variable).type()
            known[variable], places[place] = (
                place,
                place.type.filter_variable(value.astype(place.dtype), allow_convert=True),
            )
        by_variable = {model[name]: transform for name, transform in through.items()}
        outputs = replace_rvs_by_values(outputs, rvs_to_values=known, rvs_to_transforms=by_variable)
        outputs = graph_replace(outputs, places, strict=False)
        return as_double(outputs, {}) if any(p.dtype == "float32" for p in places) else outputs

    @staticmethod
    def _split(vector: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        ends = np.cumsum([0, *(int(np.prod(shape)) for shape in shapes.values())]).tolist()
        return {
            name: vector[start:end].reshape(shape)
            for (name, shape), start, end in zip(shapes.items(), ends, ends[1:])
        }


def _joint_transform(model: Any, variable: Tensor) -> Any:
    """A variable's transform, unless that only bounds each entry, or only serves the sampler."""
    transform = model.rvs_to_transforms[variable]
    return None if isinstance(transform, (*BOUNDS, RotationFree)) else transform


def _bounds(model: Any, variable: Tensor) -> Any:
    """The transform that has a variable's bounds, even if the model does without it."""
    transform = model.rvs_to_transforms[variable]
    transform = transform or transforms._default_transform(variable.owner.op, variable)
    return transform if isinstance(transform, BOUNDS) else None
