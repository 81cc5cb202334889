"""The bootstrap. Every replicate has its own seed, so results do not depend on the workers."""

from collections import Counter
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fa_pymc import progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, Names, as_integer, members_of
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Items
from fa_pymc.data.moments import summarize_rows
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.tolerances import SEARCH_SCORE
from fa_pymc.data.weights import with_rows
from fa_pymc.families.choose import family_of
from fa_pymc.inference.few_clusters import too_few_clusters
from fa_pymc.inference.sampling_error import CONSTANT
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.measurement import Estimates
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.scales import standardized_values
from fa_pymc.spec.signs import cell_signs
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.standard_errors import StandardErrors, paths_of, withhold
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.problems import as_model
from fa_pymc.workflow.tasks import run_all

COPIES = 6  # of the replicates, while they are aligned and standardised
TASK_SIZE = 20  # replicates per task, so that the rows are not sent again for each


@progress.shown("Resampling")
def bootstrap(
    data: Any,
    model: Any = None,
    *,
    weights: Any = None,
    cluster: Any = None,
    rotation: str | Rotation | None = "varimax",
    n_replicates: int = 500,
    min_uniqueness: float = 1e-6,
    random_seed: Seed = 0,
    executor: Executor | None = None,
    n_factors: int | None = None,
    pattern: Any = None,
) -> StandardErrors:
    """Standard errors and percentile intervals from the nonparametric bootstrap.

    Observations are resampled within their groups, and keep any `weights`. With `cluster`, whole
    clusters are resampled: within their groups, unless some span groups. Each replicate is fitted
    as `fit` would fit it, rotated, and given the order and signs of the fit to all the data. The
    result's `intervals` include those of any regressions and defined parameters.
    """
    model = as_model(model, n_factors, pattern)
    seen = observe(data, model, weights, cluster)
    if seen.rows is None:
        raise ValueError("bootstrap needs the raw data, as a DataFrame or an array.")
    rng, n_replicates = as_rng(random_seed), as_integer(n_replicates, "n_replicates", 2)
    whole = fit_model(seen.moments, model, floor=min_uniqueness, rotation=rotation)
    n_values = COPIES * n_replicates * whole.values.size
    limits.check_memory(n_values, "the replicates", "Lower n_replicates.")
    rngs = rng.spawn(n_replicates)
    resampling = _Resampling.of(seen.moments, whole, min_uniqueness)
    tasks = [rngs[i : i + TASK_SIZE] for i in range(0, len(rngs), TASK_SIZE)]
    parts = run_all(resampling.replicates, tasks, executor, "Bootstrap")
    results = [result for part in parts for result in part]
    values = np.array([result for result in results if not isinstance(result, str)])
    causes = Counter(result for result in results if isinstance(result, str))
    why = "".join(f" The commonest reason: {cause}" for cause, _ in causes.most_common(1))
    if len(values) < max(n_replicates / 2, 2):
        raise ValueError(
            f"Only {len(values)} of {n_replicates} replicates could be fitted. N is too small.{why}"
        )

    table, values = whole.stated, whole.orientation.aligned(values)
    unit, reference = (standardized_values(table, at) for at in (values, whole.values))
    # Paths are on the model's own scale, so only the signs that it leaves open are matched.
    reversible = [linked.members for linked in whole.problem.scaling.open_signs]
    paths = paths_of(whole, False, values * cell_signs(table, unit, reference, reversible))
    # A weak first indicator changes sign between replicates, and would reverse its factor.
    values *= cell_signs(table, unit, reference)
    estimates, replicates = Estimates.of(table, whole.values), Estimates.of(table, values)
    spreads = replicates.flatten().std(axis=0, ddof=1)
    spreads[spreads < CONSTANT * estimates.units().flatten()] = 0
    errors, reasons = withhold(whole, estimates.unflatten(spreads))
    if lost := n_replicates - len(values):
        reasons.append(f"{lost} replicates could not be fitted, and are left out.{why}")
    clustering = seen.moments.pooled.clustering
    of_clusters = f" of {clustering.n_clusters} clusters" if clustering else ""
    return StandardErrors(
        labels=whole.labels,
        estimates=estimates,
        errors=errors,
        method=f"{len(values)} bootstrap replicates{of_clusters}",
        withheld=(*reasons, *too_few_clusters(seen.moments)),
        replicates=replicates,
        units=whole.scale,
        paths=paths,
    )


@dataclass(frozen=True, eq=False)
class _Resampling:
    """What a worker needs to fit replicates.

    Attributes
    ----------
    rows : dict
        Each group's rows, weights and clusters, by label.
    start : array or None
        The estimates of the cells that make μ and Σ; None if each replicate needs a whole search.
    """

    model: FactorModel
    names: Names
    rows: dict[Any, Chunk]
    items: Items | None
    floor: float
    start: Array | None

    @classmethod
    def of(cls, data: GroupedMoments, whole: Fit, floor: float) -> "_Resampling":
        """Replicates start from the estimates, unless those are improper or beat other optima.

        Among solutions that fit equally well, a search would end at any.
        """
        rows = {label: moments.rows_in_memory() for label, moments in data.groups.items()}
        is_sure = whole.is_proper and (len(whole.optima) == 1 or bool(whole.rivals.points))
        if whole.family.has_quick_search(whole.problem):
            is_sure = is_sure and bool(whole.rivals.points)
        start = whole.problem.scaling.structure.stated_values(
            whole.theta[: whole.problem.n_structural]
        )
        if not whole.problem.can_rotate:  # with the signs that are reported
            start = whole.values[whole.stated.cells.is_structural]
        return cls(whole.model, whole.names, rows, data.items, floor, start if is_sure else None)

    def replicates(self, rngs: list[np.random.Generator]) -> list[Array | str]:
        """For each replicate, the cells that make μ and Σ; or why it is left out."""
        return [self._replicate(rng) for rng in rngs]

    @cached_property
    def _members(self) -> list[dict[int, Array]]:
        """For each group, the positions of each cluster's rows."""
        codes = (own.clusters for own in self.rows.values() if own.clusters is not None)
        return [{code: at for code, at in enumerate(members_of(own)) if len(at)} for own in codes]

    def _draw(self, rng: np.random.Generator) -> list[tuple[Array, Array | None]]:
        """The positions of each group's rows, and codes that count each cluster drawn as new."""
        if not self._members:
            sizes = [len(own.values) for own in self.rows.values()]
            return [(rng.integers(size, size=size), None) for size in sizes]
        strata = [list(own) for own in self._members]
        if len(every := sorted(set().union(*strata))) < sum(map(len, strata)):
            strata = [every]
        drawn = np.concatenate([rng.choice(codes, len(codes)) for codes in strata])
        found: list[tuple[Array, Array | None]] = []
        for members in self._members:
            rows = [members.get(code, np.empty(0, dtype=int)) for code in drawn]
            codes = np.repeat(np.arange(len(drawn)), [len(own) for own in rows])
            found.append((np.concatenate(rows), codes))
        return found

    def _resampled(self, rng: np.random.Generator) -> GroupedMoments | None:
        """A bootstrap sample; None if one of its columns is constant."""
        groups, drawn = {}, self._draw(rng)
        for (label, rows), (chosen, codes) in zip(self.rows.items(), drawn):
            values, weights, _ = rows.take(chosen)
            moments = summarize_rows(values, self.names)
            if not moments.standardized.variance.all():
                return None
            groups[label] = with_rows(moments, values, weights, codes)
        return GroupedMoments(groups, items=self.items and _items_drawn(self.items, drawn))

    def _replicate(self, rng: np.random.Generator) -> Array | str:
        try:  # a sample that `fit` would refuse is left out; a failure in the search is raised
            if (data := self._resampled(rng)) is None:
                return "A column was constant."
            family = family_of(data, self.model)
            problem = family.pose(data, self.model, floor=self.floor)
        except ValueError as refusal:
            return str(refusal)
        if self.start is None:
            best = family.search(data, self.model, problem, None, rng).optima[0]
        else:
            best = family.climb(problem, problem.start_at(self.start), SEARCH_SCORE)
        if not best.converged:
            return "The fit did not converge."
        return problem.scaling.stated_values(best.theta)[problem.table.cells.is_structural]


def _items_drawn(items: Items, drawn: list[tuple[Array, Array | None]]) -> Items:
    """The same sample of the items, which hold the rows of all groups in the table's order."""
    members = [np.arange(len(items.values))] if items.groups is None else members_of(items.groups)
    sample = items.take(np.concatenate([own[rows] for own, (rows, _) in zip(members, drawn)]))
    codes = [own for _, own in drawn if own is not None]
    return replace(sample, clusters=np.concatenate(codes)) if codes else sample
