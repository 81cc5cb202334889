"""Applying each draw's change of factors to the variables of a user's posterior.

If the loadings become ΛM, coefficients on the factors become βM too, scores become M⁻¹f, and the
factors' covariance becomes M⁻¹ΦM⁻ᵀ. For an orthogonal M these are all the same on each axis.
"""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import SINGLE_PRECISION
from fa_pymc.workflow.posterior.layout import DRAWS


@dataclass(frozen=True, eq=False)
class FactorAxes:
    """The dims of the loadings, by which the factor axes of other variables are recognised."""

    loadings: xr.DataArray
    factor_dim: str
    variable_dim: str
    group_dim: str | None

    @classmethod
    def of(
        cls, loadings: xr.DataArray, factor_dim: str | None, group_dim: str | None
    ) -> "FactorAxes":
        own = [dim for dim in loadings.dims if dim not in DRAWS]
        if factor_dim is None and own:
            factor_dim = "factor" if "factor" in own else own[-1]
        rest = [dim for dim in own if dim != factor_dim]
        if group_dim is None and len(rest) == 2:
            is_second = rest[1] == "group" or rest[0] == "indicator"
            group_dim = rest[1] if is_second else rest[0]
        variable_dims = [dim for dim in rest if dim != group_dim]
        if factor_dim not in own or len(variable_dims) != 1 or group_dim not in (*rest, None):
            raise ValueError(
                f"{loadings.name} must have one dim of variables and one of factors, and may have "
                f"one of groups; got {own}."
            )
        return cls(loadings, str(factor_dim), variable_dims[0], group_dim)

    @property
    def n_factors(self) -> int:
        return self.loadings.sizes[self.factor_dim]

    def draws(self) -> Array:
        """The loadings (s, groups, p, k)."""
        groups = [self.group_dim] if self.group_dim else []
        values = self.loadings.transpose(*DRAWS, *groups, self.variable_dim, self.factor_dim)
        n_draws = values.shape[0] * values.shape[1]
        return values.to_numpy().reshape(n_draws, -1, *values.shape[-2:]).astype(float)

    def of_variable(self, variable: xr.DataArray) -> list[int]:
        """The positions of its axes that run over the factors: one, or two for such as Φ."""
        taken = (*DRAWS, self.variable_dim, self.group_dim)
        fitting = [
            axis
            for axis, (dim, size) in enumerate(zip(variable.dims, variable.shape))
            if size == self.n_factors and dim not in taken
        ]
        named = [axis for axis in fitting if self._is_named_for_factors(variable, axis)]
        if len(named) < 2 and len(fitting) == 2 and self._is_symmetric(variable, fitting):
            return fitting
        if len(named) in (1, 2):
            return named
        if len(fitting) == 1:
            return fitting
        raise ValueError(
            f"Cannot tell which dim of {variable.name} holds the {self.n_factors} factors: "
            f"{dict(variable.sizes)}. Name it {self.factor_dim!r}, as in {self.loadings.name}, and "
            f"a second one '{self.factor_dim}_bis'."
        )

    def multiplied(self, variable: xr.DataArray, matrices: Array) -> xr.DataArray:
        """Multiply each factor axis by the `matrices` (s, groups or 1, k, k) of its draw."""
        leading = list(DRAWS)
        if matrices.shape[1] > 1:
            if self.group_dim is None or self.group_dim not in variable.dims:
                raise ValueError(
                    f"Each {self.group_dim} has an orientation of its own, so {variable.name} "
                    "cannot be rotated with all of them. If the groups share their factors, pass "
                    "per_group=False."
                )
            leading.append(self.group_dim)
        values = variable.to_numpy()
        for axis in self.of_variable(variable):
            sources = [*(variable.dims.index(dim) for dim in leading), axis]
            places = [*range(len(leading)), -1]
            moved = np.moveaxis(values, sources, places)
            product = moved.reshape(*matrices.shape[:2], -1, self.n_factors) @ matrices
            values = np.moveaxis(product.reshape(moved.shape), places, sources)
        return variable.copy(data=values)

    def _is_named_for_factors(self, variable: xr.DataArray, axis: int) -> bool:
        """Whether the axis has a name such as `factor_bis`, or has the factors' labels."""
        dim = str(variable.dims[axis])
        if dim.startswith(self.factor_dim):
            return True
        labels = self.loadings[self.factor_dim].to_numpy().tolist()
        return labels != list(range(len(labels))) and variable[dim].to_numpy().tolist() == labels

    def _is_symmetric(self, variable: xr.DataArray, axes: list[int]) -> bool:
        values = variable.to_numpy()
        gap = np.abs(values - values.swapaxes(*axes)).max()
        if self.n_factors == 1:  # any 1 × 1 matrix is, so ask whether it could be a variance
            return bool((values > 0).all())
        return bool(gap <= SINGLE_PRECISION * np.abs(values).max())
