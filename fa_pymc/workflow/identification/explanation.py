"""The findings of `identify`, in words."""

from typing import TYPE_CHECKING

from fa_pymc.display import count, listing
from fa_pymc.identification.equivalents import Status
from fa_pymc.identification.support import MODEST_LOADING
from fa_pymc.spec.syntax import COVARIANCE
from fa_pymc.workflow.fitting.rivals import describe_difference

if TYPE_CHECKING:
    from fa_pymc.workflow.identification.result import Identification

MOST_ADVICE = 5
MOST_SETS = 4


def sentences(found: "Identification") -> list[str]:
    lines = [verdict(found), *_ties(found), *_rotations(found), *support(found)]
    lines += [*_absent_in_groups(found), *_prior(found)]
    lines += _design(found) if found.is_design and found.has_pattern else _advice(found)
    lines.append(
        f"Degrees of freedom: {found.degrees_of_freedom} (at least 0 is necessary, not sufficient)."
    )
    return lines


def verdict(found: "Identification") -> str:
    but_for = "but for signs and rotations" if found.n_rotational else "but for signs"
    where = " at generic values" if found.is_design else ""
    if found.status == Status.GLOBAL:
        if found.unsupported:
            return (
                f"Identified only if every factor is real, which the proof assumes: {found.proof}."
            )
        return f"Globally identified{where}, {but_for}. Proof: {found.proof}."
    if found.status == Status.UNIDENTIFIED:
        return f"Not identified{where}: a continuum of solutions has the same observable moments."
    if found.status == Status.AMBIGUOUS:
        where = " at some values, such as these" if found.is_design else ""
        return (
            f"Ambiguous{where}: {len(found.points)} separate solutions were found with the same "
            "observable moments, so more such rows cannot choose between them. "
            + describe_difference(*found.points[:2])
        )
    search = "the model is too large to search for distant solutions"
    if n_starts := found.equivalents.n_starts:
        search = f"a search from {count(n_starts, 'start')} found no second solution"
    return f"Locally identified{where}, {but_for}. No proof of uniqueness applies, and {search}."


def _ties(found: "Identification") -> list[str]:
    if not found.tied_optima:
        return []
    others = count(len(found.tied_optima), "other solution")
    return [
        f"In this sample, though, {others} with different moments fit equally well. "
        + describe_difference(found.point, found.tied_optima[0])
    ]


def support(found: "Identification") -> list[str]:
    shown = f"{found.n_supported} of {count(found.n_factors, 'factor')}"
    if found.unsupported:
        return _unsupported_factors(found, shown)
    if found.overfactored:
        return [f"Overfactored: only {shown} can be told from a surplus one. Use fewer."]
    if found.too_few_rows:
        return [
            f"Too few rows to tell: these data show {shown}, and neither show nor rule out the "
            "rest. That is no reason to drop a factor."
        ]
    return []


def _unsupported_factors(found: "Identification", shown: str) -> list[str]:
    lines = [
        f"The data do not show {listing(found.unsupported)}: what that adds to the fit could be "
        f"chance. They show {shown}."
    ]
    if found.surplus:
        lines.append(
            f"Overfactored: loadings of {MODEST_LOADING} on {listing(found.surplus)} would have "
            "been seen. Use fewer factors, or better indicators."
        )
    if undecided := [factor for factor in found.unsupported if factor not in found.surplus]:
        lines.append(
            f"Too few rows to tell: these data do not rule out {listing(undecided)} either."
        )
    return lines


def _absent_in_groups(found: "Identification") -> list[str]:
    if not found.absent:
        return []
    where = listing(f"{factor} in group {group}" for factor, group in found.absent)
    return [f"The data do not show {where}: there, the indicators' correlations could be chance."]


def _prior(found: "Identification") -> list[str]:
    if not found.is_prior_in_conflict:
        return []
    return [
        "The priors hold the estimates far from what the data say, so these findings are for the "
        "fit without priors. Widen the priors."
    ]


def _rotations(found: "Identification") -> list[str]:
    rotations = count(found.n_rotational, "rotational direction")
    if not found.has_pattern:
        return [f"{rotations}, as expected."] if found.n_rotational else []
    if found.n_rotational:
        return [f"The pattern leaves {rotations}: fix more loadings to settle the orientation."]
    return []


def _advice(found: "Identification") -> list[str]:
    kinds = "structural", "singular", "weak"
    advice = list(dict.fromkeys(d.advice for kind in kinds for d in found.of_kind(kind)))
    if found.point.table.is_cross_loading.any():
        return ["That is the likelihood's verdict. The cross-loadings' prior holds the solution."]
    if advice or found.status != Status.GLOBAL:
        return advice[:MOST_ADVICE]
    if found.unsupported or found.absent:  # the proof needs loadings that are not zero
        return ["The estimates for a factor that is not shown should not be interpreted."]
    if found.too_few_rows or found.tied_optima or found.imprecise is None:
        return ["Every uniqueness is identified."]
    if found.imprecise:
        return [
            "Every uniqueness is identified, but these data leave some uncertain. For "
            f"{listing(found.imprecise)}, the estimate or its 95% interval reaches the lower bound "
            "of zero, or the interval spans half of the variance."
        ]
    return ["Every uniqueness is identified, and these data pin each one down."]


def _design(found: "Identification") -> list[str]:
    """What would close an open design, or what a closed one leans on."""
    lines = []
    if found.status == Status.UNIDENTIFIED:
        lines.append(f"Open parameters: {listing(found.open_parameters, most=24)}.")
    if sets := found.closing_constraints:
        choices = "; or ".join(listing(terms) for terms in sets[:MOST_SETS])
        more = "; closing_constraints has more" if len(sets) > MOST_SETS else ""
        needed = count(len(sets[0]), "more constraint")
        lines.append(f"It needs {needed}, or more indicators. Fix {choices}{more}.")
    covariances = [term for term in found.leans_on if f" {COVARIANCE} " in term]
    if covariances:
        lines.append(
            f"It is identified only while these correlate: {'; '.join(covariances)}. Near zero, "
            "the estimates will be unstable."
        )
    if loadings := [term for term in found.leans_on if term not in covariances]:
        lines.append(f"It needs each of these to differ from zero: {listing(loadings)}.")
    return lines
