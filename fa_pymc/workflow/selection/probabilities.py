"""From each model's evidence to its posterior probability, and what to say of that."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from fa_pymc import display

if TYPE_CHECKING:  # it brings in the sampler, which a comparison of fits does not need
    from fa_pymc.workflow.bayes.evidence import Evidence

CERTAIN = 0.9995  # which would be rounded to 100%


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
