"""A report's content for scripts, which `--json` prints."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.report.study import Study
from fa_pymc.report.verdict import Verdict

OF_FIT = (
    *("n_factors", "converged", "log_likelihood", "discrepancy", "heywood", "notes"),
    *("loadings", "uniquenesses", "mean", "factor_correlation", "thresholds", "determinacy"),
)
OF_IDENTIFICATION = (
    *("status", "n_rotational", "n_structural", "unidentified", "weak"),
    *("n_supported", "overfactored"),
)


def of_data(study: Study, verdict: Verdict) -> dict[str, Any]:
    """What every command gives."""
    moments = study.fit.moments
    return {
        "verdict": verdict.sentences,
        "n_obs": moments.n_obs,
        "variables": moments.names,
        "n_missing_cells": _n_missing(study),
        "left_out": study.request.source.left_out,
        "ordinal": study.fit.ordinal,
        "dependent_rows": study.dependence is not None,
        "parallel_analysis": study.parallel and study.parallel.n_factors,
        "invariance": study.invariance,
        "invariance_verdict": study.ladder and study.ladder.table.attrs,
        "call": study.request.call,
        "seed": study.request.seed,
    }


def _n_missing(study: Study) -> int:
    """An ordinal fit's own moments are those of its latent responses, which have no gaps."""
    rows = study.request.source.rows
    if study.fit.ordinal and rows is not None:
        return int(rows[list(study.fit.names)].isna().sum(axis=None))
    return study.fit.moments.n_missing


def of_fit(study: Study) -> dict[str, Any]:
    fit, unit = study.fit, study.fit.standardized()
    found, errors = study.identification, study.errors
    has_parameters = errors is not None and not fit.model.is_exploratory
    return {key: getattr(fit, key) for key in OF_FIT} | {
        "rotation": fit.rotation and fit.rotation.method,
        "standardized_loadings": unit.loadings,
        "standardized_uniquenesses": unit.uniquenesses,
        "standardized_loading_errors": errors and errors.standardized().loadings,
        "error_method": errors and errors.method,
        "parameters": fit.table().to_dict("records") if has_parameters else None,
        "reliability": study.reliability and study.reliability.with_ends(),
        "indices": asdict(fit.indices),
        "optima": fit.optima.to_dict("records"),
        "identification": found and {key: getattr(found, key) for key in OF_IDENTIFICATION},
    }


def plain(value: Any) -> Any:
    """`value` in JSON's types. Tables are keyed by any group and then by row; NaN is null."""
    if isinstance(value, pd.DataFrame | pd.Series) and value.index.nlevels > 1:
        value = {label: value.xs(label) for label in value.index.unique(0)}
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("index")
    if isinstance(value, dict | pd.Series):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
