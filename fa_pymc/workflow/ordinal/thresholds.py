"""Thresholds as tables."""

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Coding, threshold_names
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.spec.syntax import LOADING
from fa_pymc.workflow.fitting.standard_errors import wald_interval

THRESHOLD = "|"


def by_variable(coding: Coding, thresholds: Array) -> pd.DataFrame:
    """The ordinal variables' rows of `thresholds` (p, C − 1)."""
    columns = threshold_names(thresholds.shape[1])
    return pd.DataFrame(thresholds[coding.is_ordinal], coding.ordinal, columns)


def with_threshold_rows(table: pd.DataFrame, statistics: Statistics, prob: float) -> pd.DataFrame:
    """A fit's `table`, with lavaan's `|` rows after the loadings."""
    margins, n = statistics.margins, statistics.n_obs
    variables, numbers = np.nonzero(~np.isnan(margins.thresholds))
    estimates = margins.thresholds[variables, numbers]
    errors = margins.threshold_errors[variables, numbers] * np.sqrt(n / (n - 1))
    lower, upper = wald_interval(estimates, errors, prob)
    names = threshold_names(margins.thresholds.shape[1])
    rows = pd.DataFrame(
        {
            "lhs": [statistics.coding.names[j] for j in variables],
            "op": THRESHOLD,
            "rhs": [names[number] for number in numbers],
            "group": 1,
            "estimate": estimates,
            "se": errors,
            "lower": lower,
            "upper": upper,
            "standardized": estimates,
        }
    )
    is_loading = table["op"] == LOADING
    return pd.concat([table[is_loading], rows, table[~is_loading]], ignore_index=True)
