"""Maximum likelihood, MAP, Laplace and NUTS, side by side."""

import time
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.core.rotation.alignment import match
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.bayes.diagnose import diagnose
from fa_pymc.workflow.bayes.layout import merge_chains
from fa_pymc.workflow.bayes.sample import RELIABLE_PARETO_K, laplace, sample
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, fit
from fa_pymc.workflow.inputs import N_CHAINS, N_DRAWS, N_TUNE, Seed, as_probability
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.ordinal.detection import refuse_ordinal
from fa_pymc.workflow.problems import as_model


@dataclass(frozen=True, eq=False, repr=False)
class MethodComparison(display.Printable):
    """Loadings and uniquenesses by four methods, in one orientation and the data's units.

    Attributes
    ----------
    estimates, widths : DataFrame
        One row per parameter and one column per method. MAP has no intervals.
    overview : DataFrame
        For each method: seconds, median interval width, largest gap from NUTS, and remarks.
    """

    estimates: pd.DataFrame
    widths: pd.DataFrame
    overview: pd.DataFrame

    def __str__(self) -> str:
        uniquenesses = self.estimates.xs("uniquenesses").droplevel(1)
        return f"{display.table(self.overview)}\n\nUniquenesses:\n{display.table(uniquenesses)}"


def compare_methods(
    data: Any,
    n_factors: Any,
    *,
    priors: Priors = DEFAULT_PRIORS,
    rotation: str | Rotation | None = "varimax",
    prob: float = 0.9,
    draws: int = N_DRAWS,
    tune: int = N_TUNE,
    chains: int = N_CHAINS,
    cores: int | None = None,
    target_accept: float | None = None,
    random_seed: Seed = 0,
    progressbar: bool = True,
) -> MethodComparison:
    """Fit the same model by ML, MAP, Laplace and NUTS. The first NUTS time includes compiling.

    The options of the chains are those of `sample`.
    """
    seen = observe(data, as_model(n_factors)).moments
    refuse_ordinal(seen, "A comparison with ML, MAP and Laplace", "Use fit and sample")
    moments, tail = seen.pooled, (1 - as_probability(prob)) / 2
    shared: dict[str, Any] = {"rotation": rotation, "random_seed": random_seed}
    calls = {
        "ML": lambda: fit(moments, n_factors, rotation=rotation),
        "MAP": lambda: fit(moments, n_factors, priors=priors, **shared),
        "Laplace": lambda: laplace(moments, n_factors, priors=priors, **shared),
        "NUTS": lambda: sample(
            moments,
            n_factors,
            priors=priors,
            draws=draws,
            tune=tune,
            chains=chains,
            cores=cores,
            target_accept=target_accept,
            progressbar=progressbar,
            **shared,
        ),
    }
    results, seconds = {}, {}
    for name, call in calls.items():
        with warnings.catch_warnings():  # the remarks carry these
            warnings.simplefilter("ignore", ConvergenceWarning)
            began, results[name] = time.perf_counter(), call()
            seconds[name] = time.perf_counter() - began

    ml, mode = results["ML"], results["MAP"]
    table = ml.standard_errors().intervals(prob).query("parameter != 'factor_correlation'")
    standard = mode.standardized().loadings.to_numpy()
    order = match(standard[None], ml.standardized().loadings.to_numpy())[0]
    estimates = {
        "ML": table["estimate"],
        "MAP": np.append(mode.loadings @ order, mode.uniquenesses),
    }
    widths = {"ML": table["upper"] - table["lower"], "MAP": np.nan}
    for name in ("Laplace", "NUTS"):
        group = results[name].posterior
        parts = (merge_chains(group[key].to_numpy()) for key in ("loadings", "uniquenesses"))
        draws = np.hstack([part.reshape(len(part), -1) for part in parts])
        estimates[name] = draws.mean(axis=0)
        widths[name] = np.ptp(np.quantile(draws, [tail, 1 - tail], axis=0), axis=0)

    def remark(result: Any) -> str:
        floor = f"on the floor: {display.listing(result.heywood)}" * bool(result.heywood)
        return floor if result.converged else "NOT CONVERGED"

    pareto_k, mixing = results["Laplace"].attrs["pareto_k"], diagnose(results["NUTS"])
    remarks = [
        remark(ml),
        remark(mode),
        f"Pareto k {pareto_k:.2f}" + ", unreliable" * (pareto_k > RELIABLE_PARETO_K),
    ]
    remarks.append(f"least ESS {mixing.ess:.0f}" + ", poor mixing" * (not mixing.ok))
    values, spans = pd.DataFrame(estimates), pd.DataFrame(widths)
    gaps = values.sub(values["NUTS"], axis=0).abs().max()
    overview = {
        "seconds": pd.Series(seconds),
        "median_width": spans.median(),
        "gap_from_nuts": gaps,
    }
    return MethodComparison(values, spans, pd.DataFrame(overview).assign(remarks=remarks))
