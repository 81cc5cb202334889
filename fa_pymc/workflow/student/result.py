"""The fit of the t family. Its Σ is the scale matrix."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.families.student.problem import Curvatures, StudentProblem
from fa_pymc.families.student.tails import LEAST_NU, MOST_NU, NU_PRIOR
from fa_pymc.families.student.unrestricted import Unrestricted
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import can_rotate
from fa_pymc.workflow.fitting import withholding
from fa_pymc.workflow.fitting.constrained import ConstrainedFit
from fa_pymc.workflow.fitting.exploratory import ExploratoryFit
from fa_pymc.workflow.fitting.indices_result import Indices
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.standard_errors import wald_interval
from fa_pymc.workflow.fitting.tables import captioned_parameters
from fa_pymc.workflow.student import indices


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StudentFit(Fit):
    """`from_rows` holds what has been computed from the rows so far. It is saved in their place."""

    problem: StudentProblem
    estimated_nu: float
    from_rows: dict[str, Array] = field(default_factory=dict)

    @property
    def nu(self) -> float:
        return self.estimated_nu

    @cached_property
    def groups(self) -> dict[Any, Self]:
        if not self.labels.is_grouped:
            return {}
        return {
            label: replace(self, view_of=self, group=group, log_likelihood=float(own))
            for group, (label, own) in enumerate(zip(self.data.labels, self._by_group))
        }

    @property
    def discrepancy(self) -> float:
        bound = self.saturated.log_likelihood + self.problem.data.log_jacobian
        return float(np.maximum(2 * (bound - self.whole.log_likelihood) / self.whole.n_obs, 0))

    @cached_property
    def indices(self) -> Indices:
        assert isinstance(self.whole, StudentFit)
        return indices.student_indices(self.whole)

    def observed_moments(self, group: int) -> tuple[Array, Array]:
        """Those of the saturated t model: its location and its scale matrix."""
        if reason := indices.why_unsaturated(self):
            raise ValueError(f"There are no residuals: {reason}.")
        unpaired = self.data.groups[self.data.labels[group]].standardized.unpaired()
        return self.saturated.means[group], np.where(unpaired, np.nan, self.saturated.scales[group])

    def table(self, robust: bool = True, prob: float = 0.95) -> pd.DataFrame:
        """The last row is ν, whose interval is symmetric in log ν."""
        table, error = super().table(robust, prob), np.nan
        if not (withholding.reason_for_none(self) or self._is_nu_on_bound):
            joint = self._joint_error(robust)
            is_known = np.isfinite(joint.spreads)
            error = np.linalg.norm(joint.spreads[is_known] * joint.directions[is_known, -1])
        with np.errstate(over="ignore"):
            lower, upper = np.exp(wald_interval(np.log(self.nu), np.asarray(error), prob))
        row = {"lhs": "nu", "op": "df", "rhs": "", "group": table["group"].iloc[0]}
        row |= {"estimate": self.nu, "se": self.nu * error, "lower": lower, "upper": upper}
        last = pd.DataFrame([row | {"standardized": self.nu}])
        return captioned_parameters(pd.concat([table, last], ignore_index=True))

    def modification_indices(self, equalities: bool = False) -> pd.DataFrame:
        raise self.model.not_offered(
            "modification_indices", "See fit.residuals, and compare models that free a parameter."
        )

    @property
    def estimator(self) -> str:
        return f"{super().estimator} for Student t rows"

    def describe_objective(self) -> str:
        height = f"Log-likelihood {self.log_likelihood:.4f}, {self.df} degrees of freedom."
        if self.nu == MOST_NU:
            return f"{height} ν is at its limit, {MOST_NU:,.0f}: the normal family will do."
        tails = f"The tails have ν = {self.nu:.3g}"
        if self.nu == LEAST_NU:
            tails += ", its lower limit"
        if self.priors is not None:
            tails += f", under the prior {NU_PRIOR}"
        covariance = "the rows have no finite covariance"
        if self.nu > 2:
            covariance = f"the covariance is {self.nu / (self.nu - 2):.3g} times that"
        return f"{height} {tails}. The estimates are of the scale matrix Σ; {covariance}."

    def sampling_error(self, robust: bool) -> SamplingError:
        joint = self._joint_error(robust)
        return SamplingError(joint.directions[:, :-1], joint.spreads)

    def error_method(self, robust: bool) -> str:
        source = "the sandwich estimator (robust)" if robust else "the observed information"
        return f"{source} of the Student t likelihood"

    def without_rows(self) -> Self:
        """The same fit, having computed all that it will need of the rows, and let them go."""
        if not self.problem.rows:
            return self
        _ = self.indices, self._by_group
        if self.priors is None and len(self.solution) <= limits.DENSE_PARAMETERS:
            _ = self._curvatures
        groups = {
            label: replace(moments, source=None, excerpt=None)
            for label, moments in self.data.groups.items()
        }
        bare = replace(
            self,
            data=replace(self.data, groups=groups),
            problem=replace(self.problem, rows=()),
            view_of=self.view_of.without_rows() if isinstance(self.view_of, StudentFit) else None,
        )
        oriented = {"matrix", "values"} & vars(self).keys()
        vars(bare).update({name: vars(self)[name] for name in oriented})
        return bare

    @property
    def solution(self) -> Array:
        """The θ of `problem`."""
        raise NotImplementedError

    @property
    def saturated(self) -> Unrestricted:
        return self._kept("saturated", Unrestricted, lambda: indices.saturated(self))

    @property
    def diagonal(self) -> Unrestricted:
        return self._kept("diagonal", Unrestricted, lambda: indices.diagonal(self))

    @property
    def _curvatures(self) -> Curvatures:
        def compute() -> Curvatures:
            return self.problem.curvatures(
                self.solution, self.problem.terms(self.solution, self.nu)
            )

        return self._kept("joint", Curvatures, compute)

    @property
    def _by_group(self) -> Array:
        """Each group's log-likelihood, in the data's units."""
        if "log_likelihoods" not in self.from_rows:
            log_scale = np.log(self.problem.data.scale)
            in_units = [stack.counts @ stack.observed @ log_scale for stack in self.data.stacks]
            terms = self.problem.terms(self.solution, self.nu)
            self.from_rows["log_likelihoods"] = terms.log_likelihoods - in_units
        return self.from_rows["log_likelihoods"]

    def _kept(self, name: str, record: Any, compute: Any) -> Any:
        keys = [f"{name}_{part}" for part in record._fields]
        if keys[0] not in self.from_rows:
            self.from_rows.update(zip(keys, compute()))
        return record(*(self.from_rows[key] for key in keys))

    @property
    def _is_nu_on_bound(self) -> bool:
        return self.nu in (LEAST_NU, MOST_NU)

    def _joint_error(self, robust: bool) -> SamplingError:
        """Of θ and then log ν. Whatever lies on a boundary is held there."""
        problem, theta, n_obs = self.problem, self.solution, self.problem.data.n_obs
        information, score_covariance = self._curvatures
        held = np.pad(problem.boundary.normals(theta), [(0, 0), (0, 1)])
        if self._is_nu_on_bound:
            held = np.vstack([held, np.eye(1, len(information), len(theta))])
        unit_of_nu = np.sqrt(n_obs / abs(information[-1, -1]))
        error = SamplingError.from_information(
            information,
            units=np.append(problem.natural_units(theta), unit_of_nu),
            held=held,
            n_obs=n_obs,
            is_expected=False,
        )
        return error.sandwich(score_covariance) if robust else error


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StudentExploratoryFit(StudentFit, ExploratoryFit):
    @property
    def solution(self) -> Array:
        return self.point.ravel()

    @cached_property
    def on_floor(self) -> Array:
        return self.problem.variances_on_floor(self.solution)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StudentConstrainedFit(StudentFit, ConstrainedFit):
    @property
    def solution(self) -> Array:
        return self.theta


def student_fit(
    model: FactorModel, problem: StudentProblem, theta: Array, nu: float, **shared: Any
) -> StudentFit:
    """`shared` are the other fields of `Fit`."""
    shared |= {"model": model, "problem": problem, "estimated_nu": nu}
    if can_rotate(model, problem.priors):
        return StudentExploratoryFit(point=problem.table.points(theta).take(0), **shared)
    # With the signs that loading will give, so that what is saved beside θ still belongs to it.
    values = StudentConstrainedFit(theta=theta, **shared).values
    settled = problem.boundary.clip(problem.scaling.theta_of(values))
    return StudentConstrainedFit(theta=settled, **shared)
