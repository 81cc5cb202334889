"""Comparing numbers of factors, or any models of the same data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from fa_pymc import display, progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.autocorrelation import dependent_rows
from fa_pymc.families.choose import family_of, needs_numbers
from fa_pymc.families.refusals import Feature, check_design
from fa_pymc.inference.few_clusters import too_few_clusters
from fa_pymc.inference.indices import REJECTED
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.design import Design
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.identification.identify import identification_flags
from fa_pymc.workflow.inputs import N_CHAINS, N_DRAWS, N_TUNE, Seed, as_priors, as_seed
from fa_pymc.workflow.observations import Observations, observe, only_variables
from fa_pymc.workflow.problems import as_model, check_model
from fa_pymc.workflow.selection.ranking import (
    DifferenceTest,
    difference_test,
    fit_flags,
    misfit,
    rank,
    refit_to_implied,
    with_scaled_criterion,
)
from fa_pymc.workflow.tasks import run_all

if TYPE_CHECKING:
    from fa_pymc.workflow.bayes.evidence import Evidence

LOO_COPIES = 3  # of the pointwise log-likelihood, while it is worked out
CERTAIN = 0.9995  # which would be rounded to 100%


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A model's fit, with LOO's columns, each row's elpd and the evidence if they were wanted."""

    fit: Fit
    flags: list[str]
    loo: dict[str, float]
    pointwise: Array | None = None
    evidence: "Evidence | None" = None


@progress.shown("Comparing the models")
def compare(
    data: Any,
    n_factors: Iterable[int] | None = None,
    *,
    models: Mapping[Any, Any] | None = None,
    ordinal: Any = "auto",
    family: str | None = None,
    weights: Any = None,
    cluster: Any = None,
    loo: bool = True,
    evidence: bool = False,
    priors: Priors = DEFAULT_PRIORS,
    draws: int = N_DRAWS,
    tune: int = N_TUNE,
    chains: int = N_CHAINS,
    cores: int | None = None,
    target_accept: float | None = None,
    random_seed: Seed = 0,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Compare numbers of factors, or `models` by name, in a table with the best first.

    The order is that of LOO; or of BIC with `loo=False`, which skips sampling and takes moments
    too. All `models` must be about the same variables, and have the same covariates. An
    `executor` runs each as one task. Other arguments are those of `sample`.

    `evidence=True` samples too, with or without LOO, and adds each model's `log_evidence`, its
    `evidence_error`, and its `probability` if all were equally probable beforehand. The verdict
    says how far that depends on the priors, or why it is withheld. The order stays the same.

    `ordinal` is that of `FactorModel`, for every model. A fit of ordinal items has no BIC, and in
    its place `criterion`, the scaled BIC: the scaled chi-square less df × log n.
    `attrs["ordinal"]` lists those items. Models that take different columns as ordinal are refused.

    `family` too is for every model; to compare the families, give `models` one of each. `weights`
    and `cluster` are as in `fit`, and need `loo=False`. With clusters the order is always that of
    `criterion`, and every p-value is that of a scaled test.

    Returns
    -------
    DataFrame
        `recommended` marks the simplest model that is not clearly worse than the best: within 4
        or two standard errors of its `elpd_loo`, or without LOO within 6 of its BIC. A proper
        solution is preferred, and `attrs["verdict"]` says if there was none, or if the criteria
        disagree. `elpd_diff` is the shortfall from the best, `dse` its standard error, and
        `bad_pareto_k` counts the observations for which LOO is unreliable. `chi_square`, `df` and
        `p_value` test each model against the saturated one. `flags` names trouble with
        identification, a boundary or convergence.

        With `models`, `nested_in` names the nearest model that contains each one,
        and `chi_square_diff`, `df_diff` and `p_diff` are the likelihood-ratio test against it.
        Columns that end in `_scaled` or `_robust` allow for non-normality, and need the raw
        data. Where tails or weights inflate chi-square by more than half, `criterion` takes
        BIC's place, as for ordinal items. If the data are strongly autocorrelated, the verdict
        says so, and nothing is recommended. Nor is anything if the choice falls on the largest
        number of factors tried, unless its test of fit passes at the 5% level. The verdict also
        says if the recommended model clearly does not fit, or if a difference test rejects it.
    """
    if isinstance(n_factors, Mapping) and models is None:
        n_factors, models = None, n_factors
    wanted = _wanted_models(n_factors, models)
    if (ordinal := FactorModel(0, ordinal=ordinal).ordinal) != "auto":
        wanted = {label: replace(model, ordinal=ordinal) for label, model in wanted.items()}
    if family is not None:
        wanted = {label: replace(model, family=family) for label, model in wanted.items()}
    if loo:
        check_design(Feature.LOO, weights, cluster)
    if evidence:
        check_design(Feature.EVIDENCE, weights, cluster)
    seen = _observe_alike(data, wanted, evidence, Design(weights, cluster))
    as_priors(priors, required=True)
    for label, model in wanted.items():  # every refusal comes before any work
        if evidence:
            family_of(seen[label].moments, model).require(Feature.EVIDENCE)
        check_model(seen[label].moments, model)
    dependence = dependent_rows(next(iter(seen.values())).moments)
    sampling = None
    if loo:
        _check_loo(next(iter(seen.values())), chains * draws)
    if loo or evidence:
        sampling = {"priors": priors, "draws": draws, "tune": tune, "chains": chains}
        sampling |= {"cores": cores, "target_accept": target_accept}
        sampling |= {"progressbar": progressbar and executor is None}

    task = partial(
        _evaluate, seed=as_seed(random_seed), sampling=sampling, loo=loo, evidence=evidence
    )
    jobs = [(seen[label], model) for label, model in wanted.items()]
    candidates = dict(zip(wanted, run_all(task, jobs, executor, "Comparing")))
    _flag_identification(candidates)
    table = _tabulate(candidates)
    evidences = {label: own.evidence for label, own in candidates.items() if own.evidence}
    if evidence:
        table = with_evidence(table, evidences)
    if (failed := table.index[table["flags"].str.contains("not converged|poor mixing")]).size:
        which = f"k = {display.listing(failed)}" if models is None else display.listing(failed)
        message = f"With {which} a fit or its chains did not converge: see flags."
        display.warn(message, ConvergenceWarning)
    name_of: Any = partial(display.count, noun="factor") if models is None else display.visible
    fits = {label: own.fit for label, own in candidates.items()}
    if models is not None:
        for label, fit in fits.items():  # another process has sent them back without their rows
            fits[label] = replace(
                fit, estimate=fit.family.with_rows(fit.estimate, seen[label].moments)
            )
        table = _with_nested_tests(table, fits)
    table = table.rename_axis("n_factors" if models is None else "model")
    sizes = {model.n_factors for model in wanted.values()}
    all_exploratory = all(model.is_exploratory for model in wanted.values())
    is_choice_of_k = models is None or (all_exploratory and len(sizes) > 1)
    table = rank(table, name_of, dependence, fits if is_choice_of_k else None)
    if table["recommended"].any():
        chosen = table["recommended"].idxmax()
        table.attrs["verdict"] += misfit(fits[chosen].indices, name_of(chosen))
        has_spare_factor = is_choice_of_k and "overfactored" in table["flags"][chosen]
        if has_spare_factor and fits[chosen].n_factors - 1 not in sizes:
            advice = "The data do not show all of that model's factors. Try fewer factors."
            table.attrs["verdict"].append(advice)
        if models is not None:
            table.attrs["verdict"] += _rejections(chosen, fits, name_of)
    if evidence:
        table.attrs["verdict"] += evidence_verdict(evidences, name_of)
    first = next(iter(candidates.values())).fit
    table.attrs["ordinal"] = first.ordinal
    table.attrs["verdict"] += too_few_clusters(first.data)
    if first.ordinal:
        table.attrs["verdict"].append(first.describe_variables())
    return table


def _wanted_models(n_factors: Any, models: Any) -> dict[Any, FactorModel]:
    if models is not None:
        if n_factors is not None or not isinstance(models, Mapping) or not models:
            raise ValueError("models must be a dict from names to models, in place of n_factors.")
        return {label: as_model(model) for label, model in models.items()}
    if isinstance(n_factors, str) or not np.iterable(n_factors) or not (ks := list(n_factors)):
        raise ValueError(f"n_factors must be a list such as [1, 2, 3]; got {n_factors!r}.")
    return {k: FactorModel(k) for k in sorted({as_integer(k, "n_factors", 0) for k in ks})}


def _observe_alike(
    data: Any, models: dict[Any, FactorModel], evidence: bool, design: Design
) -> dict[Any, Observations]:
    """Each model's observations, which must be the same values. Syntax chooses the columns."""
    needs = [Feature.EVIDENCE if evidence else "", *map(needs_numbers, models.values())]
    observed = partial(observe, gaussian_for=next(filter(None, needs), ""))
    texts = {
        label: observed(data, model, *design) for label, model in models.items() if model.is_text
    }
    seen, shared = {}, dict[Any, Observations]()
    for label, model in models.items():
        reading = model.group, model.ordinal, model.family  # all that `observe` asks of it
        if not model.is_text and reading not in shared:
            names = next(iter(texts.values())).moments.pooled.names if texts else None
            if names is not None:
                names = (*names, *design.columns)
            shared[reading] = observed(only_variables(data, names, model.group), model, *design)
        seen[label] = texts[label] if model.is_text else shared[reading]

    ordinal = {
        label: set(family_of(seen[label].moments, models[label]).categories) for label in seen
    }
    (first, reference), *others = ((label, own.moments.pooled) for label, own in seen.items())
    for label, moments in others:
        pair = display.listing([first, label])
        if differing := set(models[first].covariates) ^ set(models[label].covariates):
            raise ValueError(
                f"Likelihoods compare only given the same covariates, and {pair} differ in "
                f"{display.listing(sorted(differing, key=str))}. To keep a covariate without an "
                "effect, fix its path: y ~ 0*x. If one model explains it, add x ~~ x to the other."
            )
        if differing := set(reference.names) ^ set(moments.names):
            raise ValueError(
                f"Likelihoods compare only on the same variables, and {pair} differ in "
                f"{display.listing(sorted(differing, key=str))}. To keep a variable in a model "
                "without a loading, give it its variance: x ~~ x."
            )
        if differing := ordinal[first] ^ ordinal[label]:
            raise ValueError(
                f"{pair} treat different columns as ordinal: "
                f"{display.listing(sorted(differing, key=str), most=6)}. The probability of an "
                "ordinal response cannot be compared with the density of a continuous value. "
                "Pass one ordinal= for all the models."
            )
        if moments.n_obs != reference.n_obs:
            raise ValueError(f"{pair} use different observations. Drop those without a group.")
    return seen


def _check_loo(seen: Observations, n_draws: int) -> None:
    if seen.table is None:
        raise ValueError(
            "LOO leaves out one observation at a time, so it needs the raw data and not only their "
            "moments. Give the raw data, or pass loo=False to compare by AIC, BIC or evidence."
        )
    n_values = LOO_COPIES * n_draws * seen.moments.pooled.n_obs
    limits.check_draws(n_values, "Lower draws, or pass loo=False.")


def _evaluate(
    job: tuple[Observations, FactorModel],
    seed: int,
    sampling: dict[str, Any] | None,
    loo: bool,
    evidence: bool,
) -> _Candidate:
    seen, model = job
    data = seen.moments
    # The scaled tests would read the rows once more for each model. Only clusters must have them.
    if data.has_rows_that_can_change and data.pooled.clustering is None:
        data = data.without_rows()
    fit = fit_model(data, model, rotation=None)
    flags = fit_flags(fit)
    if sampling is None:
        return _Candidate(fit, flags, {})

    from fa_pymc.workflow.bayes.evidence import evidence_of
    from fa_pymc.workflow.bayes.rows import pointwise_log_likelihood
    from fa_pymc.workflow.bayes.sample import sample_fitted
    from fa_pymc.workflow.posterior.reader import Posterior
    from fa_pymc.workflow.selection.loo import leave_one_out, relative_efficiency

    tree = sample_fitted(seen, fit, random_seed=seed, **sampling)
    if not tree.attrs["mixed_well"]:
        flags.append("poor mixing")
    found = None
    if evidence:
        found = evidence_of(Posterior.read(tree), data, np.random.default_rng(seed))
    if not loo:
        return _Candidate(fit, flags, {}, evidence=found)
    values = pointwise_log_likelihood(Posterior.read(tree)).to_numpy()
    efficiency = relative_efficiency(tree.posterior.to_dataset())
    left_out = leave_one_out(values.reshape(-1, values.shape[-1]), efficiency)
    return _Candidate(fit, flags, left_out.columns, left_out.elpd, found)


def _flag_identification(candidates: dict[Any, _Candidate]) -> None:
    """Each number of factors is judged against the fits already made with fewer."""
    fits = [candidate.fit for candidate in candidates.values()]
    normal = [
        fit
        for fit in fits
        if fit.model.is_exploratory and fit.family.normal_data(fit.estimate) is not None
    ]
    heights = {fit.n_factors: fit.log_likelihood for fit in normal}
    for candidate in candidates.values():
        candidate.flags.extend(identification_flags(candidate.fit, heights))


def _tabulate(candidates: dict[Any, _Candidate]) -> pd.DataFrame:
    records = [
        own.loo
        | ({"log_likelihood": own.fit.log_likelihood} if own.fit.family.has_likelihood else {})
        | {name: getattr(own.fit.indices, name) for name in own.fit.family.comparison_columns}
        | {"flags": ", ".join(own.flags)}
        for own in candidates.values()
    ]
    table = pd.DataFrame(records, list(candidates))
    fits = [candidate.fit for candidate in candidates.values()]
    is_clustered = fits[0].data.pooled.clustering is not None
    if len({fit.has_mean_structure for fit in fits}) > 1:  # then all must count their means
        n_means = len(fits[0].names) - len(fits[0].model.covariates)
        added = np.array([0 if fit.has_mean_structure else n_means for fit in fits])
        table["n_parameters"] += added
        table["aic"] += 2 * added
        table["bic"] += np.log(fits[0].n_obs) * added
    if len({(fit.model.group, fit.model.family) for fit in fits}) == 1:
        table = with_scaled_criterion(table, fits[0].n_obs, is_clustered)
    if is_clustered and "criterion" not in table:
        raise ValueError(
            "With clusters, AIC and BIC favour models that are too large, so models are compared "
            "by their scaled tests. Each needs one, and all need the same groups, family and ν."
        )
    if "elpd_loo" in table:
        pointwise = np.array([candidate.pointwise for candidate in candidates.values()])
        gaps = pointwise[table["elpd_loo"].argmax()] - pointwise
        table.insert(2, "elpd_diff", gaps.sum(axis=1))
        table.insert(3, "dse", np.sqrt(gaps.shape[1]) * gaps.std(axis=1))
    return table


def _with_nested_tests(table: pd.DataFrame, fits: dict[Any, Fit]) -> pd.DataFrame:
    """Each model against the smallest other that contains it."""
    tests = pd.DataFrame(np.nan, table.index, list(DifferenceTest(np.nan, 0).columns))
    nested_in, flags = pd.Series("", table.index, dtype=object), table["flags"].copy()
    for label, narrow in fits.items():
        if (nearest := next(_containing(narrow, fits), None)) is None:
            continue
        other, refit = nearest
        nested_in[label], tests.loc[label] = other, difference_test(narrow, fits[other]).columns
        if narrow.is_proper and not refit.is_proper:
            flags[label] = ", ".join(filter(None, [flags[label], "conservative p_diff"]))
    return table.drop(columns="flags").assign(nested_in=nested_in).join(tests).assign(flags=flags)


def _containing(narrow: Fit, fits: dict[Any, Fit]) -> Iterator[tuple[Any, Fit]]:
    """The models that contain `narrow`, smallest first: each one's label and `refit_to_implied`."""
    for label, wide in sorted(fits.items(), key=lambda pair: pair[1].n_effective_parameters):
        # Where the wider model has a factor to spare, the statistic is not chi-square.
        if wide.model.is_exploratory and wide.n_factors > narrow.n_factors:
            continue
        if (refit := refit_to_implied(narrow, wide)) is not None:
            yield label, refit


def _rejections(chosen: Any, fits: dict[Any, Fit], name_of: Callable[[Any], str]) -> list[str]:
    """A sentence for each model against which a difference test rejects the `chosen` one."""
    sentences = []
    for label, _ in _containing(fits[chosen], fits):
        test = difference_test(fits[chosen], fits[label]).columns
        scaled = "" if np.isnan(test["p_diff_scaled"]) else "_scaled"
        if (p_value := test[f"p_diff{scaled}"]) < REJECTED:
            sentences.append(
                f"The {'scaled ' if scaled else ''}difference test rejects {name_of(chosen)} in "
                f"favour of {name_of(label)}: chi-square {test[f'chi_square_diff{scaled}']:.2f} on "
                f"{test['df_diff']} df, {display.p_value(p_value)}."
            )
    if sentences:
        sentences.append(
            f"So the constraints of {name_of(chosen)} do not hold exactly, and it is recommended "
            "only for being simpler."
        )
    return sentences


# From each model's evidence to its posterior probability.


def with_evidence(table: pd.DataFrame, found: dict[Any, "Evidence"]) -> pd.DataFrame:
    """For models that are equally probable beforehand. One that is withheld could be the best."""
    log_evidence = np.array([one.log_evidence for one in found.values()])
    columns = {
        "log_evidence": log_evidence,
        "evidence_error": [one.error for one in found.values()],
        "probability": softmax(log_evidence),
    }
    table, first = table.copy(), list(table.columns).index("log_likelihood")
    for offset, (name, values) in enumerate(columns.items()):
        table.insert(first + offset, name, values)
    return table


def evidence_verdict(found: dict[Any, "Evidence"], name_of: Callable[[Any], str]) -> list[str]:
    withheld = [
        f"The evidence for {name_of(label)} is withheld. {one.withheld}"
        for label, one in found.items()
        if one.withheld is not None
    ]
    if withheld:
        return [*withheld, "There are probabilities only if every model has its evidence."]
    labels = list(found)
    log_evidence = np.array([one.log_evidence for one in found.values()])
    best = int(log_evidence.argmax())
    sentences = [
        f"By the evidence, the most probable is {name_of(labels[best])}, at "
        f"{_chance(softmax(log_evidence)[best])}."
    ]
    # A model that lacks a prior, such as that of correlations, is unchanged by it.
    priors = dict.fromkeys(prior for one in found.values() for prior in one.sensitivity.index)
    changes = np.array(
        [one.sensitivity.reindex(list(priors), fill_value=0.0) for one in found.values()]
    )
    is_known = np.isfinite(changes).all(axis=0)
    if is_known.any():
        varied = softmax(log_evidence[:, None] + changes[:, is_known], axis=0)
        low, high = _chance(varied[best].min()), _chance(varied[best].max())
        span = low if low == high else f"{low} to {high}"
        sentence = f"Halving or doubling the scale of any one prior makes that {span}"
        if others := sorted(set(varied.argmax(axis=0)) - {best}):
            sentence += f", and can put {display.listing(name_of(labels[i]) for i in others)} first"
        sentences.append(f"{sentence}.")
    names = [prior.replace("_", " ") for prior in priors]
    if unknown := [name for name, known in zip(names, is_known.all(axis=1)) if not known]:
        sentences.append(
            f"For the prior of the {display.listing(unknown)} these draws cannot tell in full: "
            "compare again under other priors."
        )
    # Each free mean gains log 2 when the scale of its prior is halved.
    if "mean" in priors and np.ptp(changes[:, list(priors).index("mean"), 0]) > np.log(2) / 2:
        sentences.append(
            "These models differ in how many means are free, and the very wide prior of means "
            "strongly favours fewer. Rely on LOO here, and not on the probabilities."
        )
    return sentences


def _chance(probability: float) -> str:
    return "over 99.9%" if probability >= CERTAIN else display.percent(probability)
