"""Choosing the number of factors."""

import warnings
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.core.problem import Problem
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments, as_moments
from fa_pymc.data.screening.fittable import check_fittable
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, fit_model
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.inputs import (
    N_CHAINS,
    N_DRAWS,
    N_TUNE,
    Seed,
    as_priors,
    as_probability,
    as_rng,
    as_seed,
    make_problem,
    raw_rows,
)
from fa_pymc.workflow.tasks import run_all


class Comparison(pd.DataFrame):
    """A DataFrame that wraps in a terminal, where pandas would hide the middle columns."""

    def __repr__(self) -> str:
        return str(self.to_string(float_format=display.figure, na_rep="-", line_width=100))


def compare(
    data: Any,
    n_factors: Iterable[int],
    *,
    loo: bool = True,
    priors: Priors = DEFAULT_PRIORS,
    draws: int = N_DRAWS,
    tune: int = N_TUNE,
    chains: int = N_CHAINS,
    cores: int | None = None,
    random_seed: Seed = 0,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Compare numbers of factors, in a table indexed by k with the best first.

    The order is that of LOO; or of BIC with `loo=False`, which skips sampling and takes moments
    too. An `executor` runs each k as one task. Other arguments are those of `sample`.

    Returns
    -------
    DataFrame
        `recommended` marks the smallest k that is not clearly worse than the best: within 4 or
        two standard errors of its `elpd_loo`, or without LOO within 6 of its BIC. `elpd_diff` is
        the shortfall from the best, `dse` its error, and `bad_pareto_k` counts rows where LOO is
        unreliable. `chi_square`, `df` and `p_value` test each k against the saturated model.
        `flags` names trouble with identification, the floor or convergence.
    """
    if not isinstance(n_factors, Iterable) or not (wanted := list(n_factors)):
        raise ValueError(f"n_factors must be a list such as [1, 2, 3]; got {n_factors!r}.")
    moments, rows, seed = as_moments(data), raw_rows(data) if loo else None, as_seed(random_seed)
    if loo and rows is None:
        raise ValueError(
            "LOO leaves out one row at a time, so it needs the rows and not only their moments or "
            "covariance. Give the rows, or compare by AIC and BIC with loo=False."
        )
    ks = sorted({as_integer(k, "n_factors", 0) for k in wanted})
    make_problem(moments, ks[-1], as_priors(priors, required=True))
    if loo:
        limits.check_draws(4 * chains * draws * moments.n_obs, "Lower draws, or pass loo=False.")
    options = {"draws": draws, "tune": tune, "chains": chains, "cores": cores}
    task = partial(_one, moments, rows, priors, seed, progressbar and not executor, options)
    records, scores = zip(*run_all(task, ks, executor, "Comparing"))
    table = pd.DataFrame(records, pd.Index(ks, name="n_factors"))
    if loo:
        best = scores[int(table["elpd_loo"].argmax())]
        gaps = best - np.array(scores)
        table.insert(2, "elpd_diff", gaps.sum(axis=1))
        table.insert(3, "dse", np.sqrt(len(best)) * gaps.std(axis=1))
        close, order = table["elpd_diff"] <= np.maximum(2 * table["dse"], 4), "elpd_diff"
    else:
        close, order = table["bic"] <= table["bic"].min() + 6, "bic"
    table.insert(0, "recommended", table.index == table.index[close].min())
    if (failed := table.index[table["flags"].str.contains("not converged|poor mixing")]).size:
        message = (
            f"With k = {display.listing(failed)} a fit or its chains did not converge: see flags."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Comparison(table.sort_values(order, kind="stable"))


def _one(
    moments: Moments,
    rows: pd.DataFrame | None,
    priors: Priors,
    seed: int,
    progressbar: bool,
    options: dict[str, Any],
    k: int,
) -> tuple[dict[str, Any], Array | None]:
    fit = fit_model(GroupedMoments.single(moments), FactorModel(k), rng=np.random.default_rng(seed))
    flags = {"not converged": not fit.converged, "Heywood": bool(fit.heywood)}
    if len(moments.names) <= limits.DENSE_VARIABLES:
        found = identify(fit)
        flags |= {"overfactored": found.overfactored, "unidentified": bool(found.unidentified)}
        flags["weak"] = bool(found.weak)
    record, pointwise = {}, None
    if rows is not None:
        import arviz as az

        from fa_pymc.workflow.bayes.extend import extend
        from fa_pymc.workflow.bayes.sample import run_nuts

        problem = Problem(moments.standardized, k, priors=priors)
        tree = run_nuts(moments, problem, rows, None, seed, progressbar, **options)
        flags["poor mixing"] = not tree.attrs["mixed_well"]
        with warnings.catch_warnings():  # the table reports it, by k
            warnings.filterwarnings("ignore", "Estimated shape parameter of Pareto")
            result = az.loo(extend(tree, "log_likelihood"), pointwise=True)
        pointwise, bad = result.elpd_i.to_numpy(), int((result.pareto_k > result.good_k).sum())
        record = {"elpd_loo": result.elpd, "se": result.se, "p_loo": result.p, "bad_pareto_k": bad}
    record["log_likelihood"] = fit.log_likelihood
    record |= {
        key: getattr(fit.indices, key) for key in ("aic", "bic", "chi_square", "df", "p_value")
    }
    return record | {"flags": ", ".join(flag for flag, on in flags.items() if on)}, pointwise


@dataclass(frozen=True, eq=False, repr=False)
class ParallelAnalysis(display.Printable):
    """The correlation matrix's leading eigenvalues, beside those that noise would give.

    Attributes
    ----------
    eigenvalues, thresholds : array
    n_factors : int
        How many in a row exceed their thresholds.
    """

    eigenvalues: Array
    thresholds: Array

    @property
    def n_factors(self) -> int:
        return int(np.cumprod(self.eigenvalues > self.thresholds).sum())

    def __str__(self) -> str:
        frame = pd.DataFrame({"eigenvalue": self.eigenvalues, "noise": self.thresholds})
        table = display.table(frame.rename(index=lambda i: i + 1).head(self.n_factors + 3))
        return f"Parallel analysis suggests {display.count(self.n_factors, 'factor')}.\n{table}"


def parallel_analysis(
    data: Any, *, n_replicates: int = 200, prob: float = 0.95, random_seed: Seed = 0
) -> ParallelAnalysis:
    """Horn's parallel analysis: eigenvalues against the `prob` quantile for independent columns.

    Missing cells are filled with their columns' means, which errs toward fewer factors.
    """
    moments, rng = as_moments(data), as_rng(random_seed)
    check_fittable(moments)
    n, p = moments.n_obs, len(moments.names)
    rank = min(n - 1, p)

    def spectrum(root: Array) -> Array:
        root = root / np.linalg.norm(root, axis=0)
        return np.linalg.eigvalsh(root @ root.T if len(root) < p else root.T @ root)[
            : -rank - 1 : -1
        ]

    def noise() -> Array:
        # Bartlett's factor of a Wishart matrix, so the cost does not grow with n.
        root = np.triu(rng.standard_normal((rank, p)), 1)
        np.fill_diagonal(root, np.sqrt(rng.chisquare(n - 1 - np.arange(rank))))
        return spectrum(root)

    simulated = [noise() for _ in range(as_integer(n_replicates, "n_replicates", 1))]
    thresholds = np.quantile(simulated, as_probability(prob), axis=0)
    return ParallelAnalysis(spectrum(moments.standardized.stack.values), thresholds)
