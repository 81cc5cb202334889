"""The t posterior in the sampler's coordinates: the function that NUTS calls."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.families.student.likelihood import StudentTerms
from fa_pymc.families.student.tails import NU_PRIOR
from fa_pymc.sampling.density import ExploratoryDensity, as_rows
from fa_pymc.sampling.kernels import student
from fa_pymc.sampling.kernels.compiler import CompiledDensity, compile_density
from fa_pymc.sampling.table_density import ConstrainedDensity


class StudentDraws(NamedTuple):
    """What the Gaussian density would give, and ν."""

    normal: Any
    nu: Array


@dataclass(frozen=True, eq=False)
class StudentDensity:
    """z is that of `normal`, and then a coordinate for log ν."""

    normal: ExploratoryDensity | ConstrainedDensity
    compiled: CompiledDensity

    @property
    def size(self) -> int:
        return self.compiled.size

    def locate(self, mode: Any) -> Array:
        """The z of a mode of `normal`, with ν at the centre."""
        return np.append(self.normal.locate(mode), 0.0)

    def locate_nu(self, nu: Array) -> Array:
        """The last coordinate of z."""
        inputs = self.compiled.inputs
        assert isinstance(inputs, student.Inputs)
        tails = inputs.tails
        return (np.log(nu) - tails.center) / tails.scale

    def read(self, outputs: Array) -> StudentDraws:
        return StudentDraws(self.normal.read(np.delete(outputs, -2, axis=-1)), outputs[..., -2])


def student_density(
    normal: ExploratoryDensity | ConstrainedDensity, at_mode: StudentTerms
) -> StudentDensity:
    """With the coordinates and priors of `normal`, and the rows of `at_mode`."""
    nu = at_mode.nu
    information = -sum(own.second_derivatives(nu).sum() for own in at_mode.distances)
    tails = student.Tails(
        center=np.log(nu),
        scale=(max(information, 0) + NU_PRIOR.rate * nu) ** -0.5,
        shape=NU_PRIOR.shape,
        rate=NU_PRIOR.rate,
    )
    density, parameters = student.constrained_density, student.constrained_parameters
    if isinstance(normal, ExploratoryDensity):
        density, parameters = student.exploratory_density, student.exploratory_parameters
    inputs = student.Inputs(normal.compiled.inputs, list(map(as_rows, at_mode.stacks)), tails)
    compiled = compile_density(
        density, parameters, inputs, size=normal.size + 1, n_outputs=normal.compiled.n_outputs + 1
    )
    return StudentDensity(normal, compiled)
