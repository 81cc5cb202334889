"""How far a Gaussian posterior's width is off for rows that are not Gaussian, and the remedy."""

from dataclasses import fields, replace

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import summarize_rows
from fa_pymc.data.weights import with_rows
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.fitting.fit import fit_model

MOST_PARAMETERS = 1500  # with more, the errors would take longer than the check itself


def width_ratios(read: Posterior, kurtosis_ratio: float) -> Array:
    """Robust over normal-theory errors, for each loading and uniqueness that has them.

    Where there are none, elliptical theory gives the ratios for a correlation and for a variance:
    √r and √((3r − 1)/2), if kurtosis is r times the Gaussian's.
    """
    size = len(read.groups) * len(read.names) * (read.model.n_factors + 2)
    can_refit = read.row_offsets is None and len(read.row_groups) == read.n_obs
    if size <= MOST_PARAMETERS and can_refit:
        ratios = _ratios_of_errors(read)
        if ratios.size:
            return ratios
    return np.sqrt([kurtosis_ratio, max(3 * kurtosis_ratio - 1, 0) / 2])


def student_call(model: FactorModel) -> str:
    """The same model in the t family, as a user would write it."""
    definition = "text" if model.is_text else "pattern"
    if isinstance(model.definition, int):
        definition = str(model.definition)
    student = replace(model, family="student")
    options = [
        f"{field.name}={getattr(student, field.name)!r}"
        for field in fields(student)[1:]
        if getattr(student, field.name) != field.default
    ]
    return f"fa.FactorModel({', '.join([definition, *options])})"


def _ratios_of_errors(read: Posterior) -> Array:
    assert read.rows is not None
    groups = {}
    for group, label in enumerate(read.groups):
        rows = read.rows[read.row_groups == group]
        groups[label] = with_rows(summarize_rows(rows, read.names), rows)
    fit = fit_model(GroupedMoments(groups), read.model)
    robust, normal = (
        np.append(found.errors.loadings, found.errors.uniquenesses)
        for found in (fit.standard_errors(True), fit.standard_errors(False))
    )
    has_both = (robust > 0) & (normal > 0)
    return robust[has_both] / normal[has_both]
