"""What the fits of the Gaussian likelihood share: robust errors and the scaled test."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.inference.row_scores import correlation_correction
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.inference.scaled_test import Share
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.workflow.fitting import indices, second_pass
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.second_pass import Sum


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GaussianFit(Fit):
    """`row_sums` holds what has been summed over the rows so far. Rotated copies share it."""

    row_sums: dict[Sum, Array] = field(default_factory=dict)

    @property
    def has_rows(self) -> bool:
        """Whether the fit was made from rows, and not from their moments alone."""
        return bool(self.row_sums) or second_pass.can_read_rows(self.data)

    def sampling_error(self, robust: bool) -> SamplingError:
        """The sandwich around the observed information, or else normal theory as in lavaan."""
        if robust and self.has_rows:
            return self.inverse_observed.sandwich(second_pass.sums(self, [Sum.SCORES])[0])
        if not self.problem.data.is_complete:
            return self.inverse_observed
        expected = self.inverse_information(expected=True)
        if not self._is_of_correlations:
            return expected
        return expected.sandwich(self._score_covariance_of_correlations())

    def error_method(self, robust: bool) -> str:
        if robust and self.has_rows:
            return "the sandwich estimator (robust)"
        method = f"{super().error_method(robust)} (normal theory"
        if self._is_of_correlations:
            return f"{method}, for a correlation matrix)"
        if self.data.pooled.weighting is not None:
            return f"{method}, which ignores the precision lost to the weights)"
        return f"{method}; robust errors need the rows)" if robust else f"{method})"

    @cached_property
    def indices(self) -> "indices.Indices":
        if self.view_of is not None:
            return self.view_of.indices
        found = indices.fit_indices(self)
        if np.isnan(found.p_value):
            return found
        if reason := second_pass.why_unscaled(self):
            return replace(found, scaling_unavailable=reason)
        return indices.with_scaling_factors(found, self.data, *second_pass.scaling_factors(self))

    @cached_property
    def inverse_observed(self) -> SamplingError:
        return self.inverse_information(expected=False)

    def without_rows(self) -> Self:
        """The same fit, having summed all that it will need of the rows, and let them go."""
        whole = self.view_of.without_rows() if isinstance(self.view_of, GaussianFit) else None
        bare = replace(self, data=second_pass.release_rows(self), view_of=whole)
        oriented = {"matrix", "values"} & vars(self).keys()
        vars(bare).update({name: vars(self)[name] for name in oriented})
        return bare

    def __getstate__(self) -> dict[str, Any]:
        """A pickle, like a saved file, holds no more rows than the moments do."""
        return vars(self.without_rows())

    @abstractmethod
    def inverse_information(self, expected: bool) -> SamplingError:
        """For the solver's parameters θ. Whatever lies on the boundary is held there."""

    @abstractmethod
    def derivatives(self) -> list[tuple[CellDerivatives, Any]]:
        """For each group, how its free cells move μ and Σ, and their Jacobian in θ (cells, q)."""

    @property
    def has_closed_trace(self) -> bool:
        """Whether the scaled test uses `closed_trace`, and so forms no information matrix."""
        return False

    def closed_trace(self) -> Share:
        raise NotImplementedError

    @property
    def _is_of_correlations(self) -> bool:
        return any(moments.is_correlation for moments in self.data.groups.values())

    def _score_covariance_of_correlations(self) -> Array:
        total = 0.0
        for moments, (moves, jacobian) in zip(self.data.groups.values(), self.derivatives()):
            precision = np.linalg.inv(moves.covariance)
            of_row = moves.trace_form(precision[None], precision[None])
            of_row += moves.of_mean().T @ precision @ moves.of_mean()
            if moments.is_correlation:
                of_row += correlation_correction(moves)
            total = total + moments.n_obs * (jacobian.T @ of_row @ jacobian)
        return np.asarray(total)
