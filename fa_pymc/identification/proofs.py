"""Sufficient conditions for a solution to be the only one, but for signs and rotations."""

from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.optimize.derivatives import mean_design
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.scales import linked_factors
from fa_pymc.spec.syntax import INTERCEPT
from fa_pymc.spec.table import ParameterTable

ANDERSON_RUBIN = "Anderson–Rubin row deletion"
LINKED = ", within variables that are observed together and link all the others"
ZEROS = ", with zeros that fix the rotation"
RECURSIVE = "the recursive rule"
INSTRUMENTS = "the rank condition for instruments"
INDICATOR_RULES = {
    3: "the three-indicator rule",
    2: "the two-indicator rule",
    1: "the rule for single indicators of known error variance",
}

NONZERO = 1e-5  # a proof leans on no standardised loading, covariance or singular value below this
FULL_RANK = 1e-7  # the least singular value of [Λ, DΛ], which falls quickly as k grows
INDISPENSABLE = 1 - 1e-11  # the leverage of a row without which the rank would fall
# Multiplying a factor by d multiplies its loadings by d ** -1, and its variance by d ** 2.
LOADING_EXPONENT, VARIANCE_EXPONENT = -1, 2


def prove_unique(point: ModelPoint) -> str | None:
    """The name of a proof that holds at this point, if one does."""
    if point.is_exploratory:
        return _prove_exploratory(point.matrices.loadings[0], point.paired[0])
    if not (_scales_are_set(point) and _means_are_determined(point)):
        return None
    table, proofs = point.table, []
    allowed = table.arrange(1.0 * table.is_nonzero)
    free = table.arrange(1.0 * table.is_free)
    for group, paired in enumerate(point.paired):
        own = _Group(point.matrices.take(group), allowed.take(group), free.take(group), paired)
        proofs.append(_by_indicators(own, table) or _by_row_deletion(own))
    if not all(proofs):
        return None
    return " and ".join(dict.fromkeys(map(str, proofs)))


def row_deletion_holds(loadings: Array) -> bool:
    """Anderson and Rubin's condition: without any one row, Λ has two disjoint rank-k blocks.

    Two such blocks exist exactly when [Λ, DΛ] has rank 2k for a generic diagonal D, and every row
    can be spared when none has leverage 1. It makes ψ unique if every pair is observed.
    """
    p, k = loadings.shape
    if k == 0:
        return True
    if p <= 2 * k:
        return False
    well_spread = np.linspace(-1, 1, p) + np.sqrt(np.arange(p)) % 1 / p
    diagonal = np.random.default_rng(0).permutation(well_spread)
    doubled = np.hstack([loadings, diagonal[:, None] * loadings])
    basis, sizes, _ = np.linalg.svd(doubled, full_matrices=False)
    return bool(sizes[-1] > FULL_RANK and np.vecdot(basis, basis).max() < INDISPENSABLE)


def _prove_exploratory(loadings: Array, paired: Array) -> str | None:
    """Row deletion within variables that are all paired, and from there to the others.

    Once the loadings of k independent variables are known, the covariances of another variable
    with them give its loadings.
    """
    known = np.zeros(len(paired), dtype=bool)
    for j in np.argsort(-paired.sum(axis=1), kind="stable"):
        known[j] = paired[j, known].all()
    if not row_deletion_holds(loadings[known]):
        return None
    if known.all():
        return ANDERSON_RUBIN
    while not known.all():
        others = np.flatnonzero(~known)
        linked = [j for j in others if _rank(loadings[known & paired[j]]) == loadings.shape[1]]
        if not linked:
            return None
        known[linked] = True
    return ANDERSON_RUBIN + LINKED


class _Group(NamedTuple):
    """One group's matrices; and in their layout, 1 for entries that may be nonzero, or are free."""

    matrices: Matrices
    allowed: Matrices
    free: Matrices
    paired: Array


def _by_row_deletion(group: _Group) -> str | None:
    """ψ is unique by row deletion, and each column of Λ by its zeros (Howe, 1955).

    A column is fixed, but for its scale, if the rows where it is zero have rank k − 1. A fixed
    factor that is uncorrelated with all others can then be left out, which lowers k.
    """
    loadings, allowed = group.matrices.loadings, group.allowed
    if allowed.higher_order.any() or allowed.residual_covariance.any() or not group.paired.all():
        return None
    k = loadings.shape[1]
    if not row_deletion_holds(loadings) or _rank(group.matrices.factor_covariance()) < k:
        return None
    stands_alone = allowed.disturbance_covariance.sum(axis=0) == 1
    is_fixed = np.zeros(k, dtype=bool)
    for _ in range(k):
        others = ~(is_fixed & stands_alone)
        for factor in np.flatnonzero(~is_fixed):
            where_zero = loadings[allowed.loadings[:, factor] == 0][:, others]
            is_fixed[factor] = _rank(where_zero) == others.sum() - 1
    return ANDERSON_RUBIN + ZEROS if is_fixed.all() else None


def _by_indicators(group: _Group, table: ParameterTable) -> str | None:
    """The two-step rule: first Λ and Φ from the indicators, then what explains Φ, if anything."""
    if not (fewest := _first_order_indicators(group, table)):
        return None
    all_have_indicators = group.allowed.loadings.any(axis=0).all()
    if table.regressions and all_have_indicators:
        if (of_paths := _by_equations(group)) is None or not table.n_latent:
            return of_paths
        return f"{INDICATOR_RULES[fewest]}, then {of_paths}"
    if group.allowed.higher_order.any():
        return INDICATOR_RULES.get(min(fewest, _higher_order_indicators(group)))
    return INDICATOR_RULES[fewest] if all_have_indicators else None


def _first_order_indicators(group: _Group, table: ParameterTable) -> int:
    """`_fewest_indicators` for the factors that have observed indicators."""
    matrices, allowed, correlated = group.matrices, group.allowed, table.correlated
    covariance, lower = matrices.factor_covariance(), allowed.loadings.any(axis=0)
    has_covariance = np.zeros_like(group.paired)
    has_covariance[np.ix_(correlated, correlated)] = allowed.residual_covariance != 0
    if (has_covariance & ~group.paired).any() or not group.paired.diagonal().all():
        return 0
    return _fewest_indicators(
        loadings=matrices.loadings[:, lower],
        allowed=allowed.loadings[:, lower] != 0,
        factor_covariance=covariance[np.ix_(lower, lower)],
        usable=group.paired & ~has_covariance,
        has_known_error=group.free.uniquenesses == 0,
        n_latent=int(lower[: table.n_latent].sum()),
    )


def _higher_order_indicators(group: _Group) -> int:
    """The same count for factors of factors, whose indicators are the first-order factors."""
    matrices, allowed = group.matrices, group.allowed
    lower = allowed.loadings.any(axis=0)
    upper, joined = ~lower, allowed.disturbance_covariance != 0
    above_each_other = allowed.higher_order[upper].any() or allowed.higher_order[:, lower].any()
    if above_each_other or joined[np.ix_(lower, upper)].any():
        return 0
    return _fewest_indicators(
        loadings=matrices.higher_order[np.ix_(lower, upper)],
        allowed=allowed.higher_order[np.ix_(lower, upper)] != 0,
        factor_covariance=matrices.factor_covariance()[np.ix_(upper, upper)],
        usable=~joined[np.ix_(lower, lower)],
        has_known_error=np.zeros(lower.sum(), dtype=bool),
        n_latent=int(upper.sum()),
    )


def _by_equations(group: _Group) -> str | None:
    """B and Z from Φ, one equation at a time.

    Once an equation is known, so are its disturbance's covariances with all the factors. It is then
    an instrument for any equation whose disturbance is uncorrelated with it. That equation is known
    in turn if its instruments' covariances with its predictors have full rank.
    """
    matrices, paths = group.matrices, group.allowed.higher_order != 0
    joined = group.allowed.disturbance_covariance != 0
    with_factors = matrices.disturbance_covariance @ matrices.total_effects().T
    known = ~paths.any(axis=1)
    is_recursive = True
    while not known.all():
        solved = [
            i
            for i in np.flatnonzero(~known)
            if _rank(with_factors[np.ix_(known & ~joined[i], paths[i])]) == paths[i].sum()
        ]
        if not solved:
            return None
        plain = [i for i in solved if (known & ~joined[i])[paths[i]].all()]
        is_recursive &= bool(plain)
        known[plain or solved] = True
    return RECURSIVE if is_recursive else INSTRUMENTS


def _fewest_indicators(
    loadings: Array,
    allowed: Array,
    factor_covariance: Array,
    usable: Array,
    has_known_error: Array,
    n_latent: int,
) -> int:
    """The indicators that the worst-measured factor leans on: 3, 2 or 1; 0 if the rules fail.

    `usable` (p, p) marks the pairs whose covariance is observed, and due to the factors alone.
    Each factor needs indicators of its own whose loadings are known. Their covariances give Φ,
    and then any other variable's covariances with them give its loadings. Factors after the first
    `n_latent` are columns, and do not count.
    """
    k = loadings.shape[1]
    if _rank(factor_covariance) < k:
        return 0
    usable = usable & ~np.eye(len(usable), dtype=bool)
    informative = usable & (np.abs(loadings @ factor_covariance @ loadings.T) > NONZERO)
    is_own = (allowed.sum(axis=1, keepdims=True) == 1) & (np.abs(loadings) > NONZERO)
    known, fewest = np.zeros_like(is_own), 3
    for factor, own in enumerate(is_own.T):
        first, number = _first_known_loading(own, informative, has_known_error)
        if not number:
            return 0
        known[first, factor] = True
        if factor < n_latent:
            fewest = min(fewest, number)
        while (new := own & ~known[:, factor] & usable[known[:, factor]].any(axis=0)).any():
            known[new, factor] = True
    meets = usable @ known  # (p, k): whether a variable is paired with a known indicator
    gives_correlations = ((known.T @ meets) | np.eye(k, dtype=bool)).all()
    gives_loadings = (meets | known | ~allowed).all()
    return fewest if gives_correlations and gives_loadings else 0


def _first_known_loading(own: Array, informative: Array, has_known_error: Array) -> tuple[int, int]:
    """One of a factor's `own` indicators whose loading is known, and how many it takes.

    For own indicators i and j and any third variable m, λᵢ² Var(f) = σᵢⱼ σᵢₘ / σⱼₘ.
    """
    for number, thirds in [(3, own), (2, ~own)]:
        for i in np.flatnonzero(own):
            if informative[np.ix_(informative[i] & own, informative[i] & thirds)].any():
                return int(i), number
    singles = np.flatnonzero(own & has_known_error)
    return (int(singles[0]), 1) if len(singles) else (0, 0)


def _scales_are_set(point: ModelPoint) -> bool:
    """Whether each factor has a fixed loading or variance, or shares loadings with one that has."""
    table = point.table
    values = table.values(point.theta)
    for linked in linked_factors(table):
        anchors = linked.anchors(table)
        anchors = anchors[~table.is_regression[anchors]]  # a path ties one scale only to another
        if not np.isin(linked.powers[anchors], (LOADING_EXPONENT, VARIANCE_EXPONENT)).any():
            return False
        own = linked.own_loadings(table)  # one sum of loadings cannot carry a scale to many
        if linked.members.sum() > 1 and (
            np.abs(values[own]).min() < NONZERO or table.is_dependent[own].any()
        ):
            return False
    return True


def _means_are_determined(point: ModelPoint) -> bool:
    """Given the loadings, μ is linear in the intercepts."""
    table = point.table
    if not table.restricts_means:
        return True
    is_intercept = (table.cells.op == INTERCEPT) & table.is_free
    parameters = np.unique(table.index[is_intercept & ~table.is_dependent])
    return bool((mean_design(table, point.theta, parameters)[1].values > NONZERO**2).all())


def _rank(matrix: Array) -> int:
    return int(np.sum(np.linalg.svd(matrix, compute_uv=False) > NONZERO))
