"""A fit of ordinal items as a DataTree, and back. It holds no rows."""

import json
from dataclasses import replace

import numpy as np
import xarray as xr

from fa_pymc.data.items import Coding
from fa_pymc.families.ordinal.inference import Mixture, Sandwich
from fa_pymc.families.ordinal.margins import Margins
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.ordinal.fit import fit_at, pose_least_squares
from fa_pymc.workflow.ordinal.result import OrdinalExploratoryFit, OrdinalFit

ORDINAL_GROUP = "ordinal"
SQUARE = ("indicator", "indicator_bis")


def ordinal_dataset(fit: OrdinalFit) -> xr.Dataset:
    """What such a fit has beyond what every fit saves."""
    statistics, margins, sandwich = fit.statistics, fit.statistics.margins, fit.sandwich
    variables = {
        "theta": ("parameter", fit.solution),
        "multipliers": ("indicator", fit.least_squares.multipliers + np.zeros(len(fit.names))),
        "cuts": (("indicator", "cut"), margins.cuts),
        "center": ("indicator", margins.center),
        "scale": ("indicator", margins.scale),
        "counts": ("indicator", margins.counts),
        "correlations": (SQUARE, statistics.correlations),
        "weights": (SQUARE, statistics.weights),
        "answer_covariance": (SQUARE, statistics.answer_covariance),
        "corrected": (("pair", "member"), statistics.corrected),
        "score_covariance": (("parameter", "parameter_bis"), sandwich.score_covariance),
        "mixtures": (("test", "power"), np.array([sandwich.model, sandwich.baseline])),
    }
    attrs = {
        "coding": statistics.coding.to_json(),
        "n_obs": statistics.n_obs,
        "stiffness": fit.least_squares.stiffness,
    }
    return xr.Dataset(variables, attrs=attrs)


def ordinal_fit_from_tree(
    tree: xr.DataTree, model: FactorModel, rotation: Rotation | None
) -> OrdinalFit:
    settings, saved = json.loads(tree.attrs["settings"]), tree[ORDINAL_GROUP]
    arrays = {name: variable.to_numpy() for name, variable in saved.data_vars.items()}
    coding = Coding.from_json(saved.attrs["coding"])
    statistics = Statistics(
        coding=coding,
        margins=Margins(
            coding.is_ordinal, arrays["cuts"], arrays["center"], arrays["scale"], arrays["counts"]
        ),
        n_obs=int(saved.attrs["n_obs"]),
        correlations=arrays["correlations"],
        weights=arrays["weights"],
        answer_covariance=arrays["answer_covariance"],
        corrected=arrays["corrected"],
    )
    mixtures = [Mixture(*sums) for sums in arrays["mixtures"].tolist()]
    problem = pose_least_squares(statistics, model, settings["floor"])
    fit = fit_at(
        arrays["theta"],
        model,
        replace(problem, multipliers=arrays["multipliers"], stiffness=saved.attrs["stiffness"]),
        saved_sandwich=Sandwich(arrays["score_covariance"], *mixtures),
        rotation=rotation,
        stationarity=float(tree["figures"][1]),
        found=tree["optima"].to_numpy(),
        engine=settings["engine"],
        n_starts=settings["n_starts"],
        is_standardized=settings["is_standardized"],
    )
    # The saved orientation stands, even if a later release would choose it differently.
    if isinstance(fit, OrdinalExploratoryFit):
        vars(fit)["matrix"] = tree["rotation_matrix"].to_numpy()
    else:
        vars(fit)["values"] = tree["estimates"].to_numpy()
    return fit
