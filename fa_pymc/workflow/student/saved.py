"""What a saved t fit has beside a Gaussian one's estimates and moments."""

from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.families.student.problem import StudentProblem
from fa_pymc.workflow.fitting.exploratory import ExploratoryFit
from fa_pymc.workflow.problems import pose_constrained
from fa_pymc.workflow.student.result import StudentConstrainedFit, StudentExploratoryFit, StudentFit

STUDENT_GROUP = "student"


def student_dataset(fit: StudentFit) -> xr.Dataset:
    variables = {
        name: ([f"{name}_{axis}" for axis in range(np.ndim(values))], values)
        for name, values in fit.from_rows.items()
    }
    return xr.Dataset(variables | {"nu": ((), fit.nu)})


def as_student_fit(loaded: Any, saved: Any) -> StudentFit:
    """The t fit, from the file as `loaded` without its `saved` group."""
    from_rows = {str(name): variable.to_numpy() for name, variable in saved.data_vars.items()}
    normal = pose_constrained(loaded.data, loaded.model, loaded.priors, loaded.problem.floor)
    parts = {name: getattr(loaded, name) for name in loaded.__dataclass_fields__}
    parts |= {
        "problem": StudentProblem.of(normal, rows=()),
        "estimated_nu": float(from_rows.pop("nu")),
        "from_rows": from_rows,
    }
    kind = StudentExploratoryFit if isinstance(loaded, ExploratoryFit) else StudentConstrainedFit
    fit = kind(**parts)
    vars(fit).update(
        {name: vars(loaded)[name] for name in {"matrix", "values"} & vars(loaded).keys()}
    )
    return fit
