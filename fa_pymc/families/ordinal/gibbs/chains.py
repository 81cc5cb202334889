"""Running the Gibbs sampler: its start, its sweep and its tuning."""

from dataclasses import dataclass, field

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.gibbs import factors, items
from fa_pymc.families.ordinal.gibbs.model import Draws, State, Structure
from fa_pymc.families.ordinal.rows import Rows, scaled_cuts

# A step that lands on the far side of its conditional's centre cancels some of the autocorrelation
# that Gibbs steps have (Adler, 1981). An item whose steps are often rejected takes shorter ones.
OVERSHOOT, CAUTIOUS = -0.7, 0.98
TARGET_ACCEPTANCE = 0.6
TUNING_RATE = 0.1
SHARE_CAUTIOUS, HALFWAY = 0.05, 0.8  # steps with this persistence lead out of a skewed tail
LEAST_START_UNIQUENESS = 0.1
START_SPREAD = 2.0  # of the chains' first loadings, times √n: about twice the posterior's
SETTLING_STEPS = 10  # for the factors, before any parameter is drawn given them


@dataclass(eq=False)
class Sampler:
    """All the chains, in step."""

    rows: Rows
    structure: Structure
    state: State
    for_chains: items.ForChains
    rng: np.random.Generator
    chain_rngs: list[np.random.Generator] = field(init=False)
    persistence: Array = field(init=False)

    def __post_init__(self) -> None:
        self.chain_rngs = self.rng.spawn(len(self.state.mean))
        self.persistence = np.zeros(self.state.mean.shape)
        for _ in range(SETTLING_STEPS):
            factors.draw_factors(self.state, self.rows, 0.0, self.for_chains, self.chain_rngs)

    def sweep(self) -> Array:
        """Draw everything once. Returns each item's chance of acceptance (chains, p)."""
        state, rows, structure, rng = self.state, self.rows, self.structure, self.rng
        precisions = structure.draw_precisions(state.loadings, rng)
        persistence = self.persistence
        if rng.random() < SHARE_CAUTIOUS:
            persistence = np.maximum(persistence, HALFWAY)
        chances = items.draw_ordinal_items(
            state, rows, structure, precisions, persistence, self.for_chains, rng
        )
        items.draw_hidden_scales(state, rows, structure, precisions, rng)
        if not rows.is_ordinal.all():
            items.draw_continuous_items(state, rows, structure, precisions, rng)
        if structure.free.shape[1]:
            factors.draw_factors(state, rows, OVERSHOOT, self.for_chains, self.chain_rngs)
            factors.shift_factors(state, rows, rng)
            factors.stretch_factors(state, structure, rng)
        return chances

    def tune(self, chances: Array) -> None:
        """After a sweep that is not kept. Each item's persistence is shared by the chains."""
        boldness = np.exp(TUNING_RATE * (chances.mean(axis=0) - TARGET_ACCEPTANCE))
        self.persistence = (1 - (1 - self.persistence) * boldness).clip(OVERSHOOT, CAUTIOUS)

    def draws(self, length: int, n_sweeps: int) -> list[tuple[Draws, Array]]:
        """Draws `n_sweeps` apart, each with the chains' mean chance of accepting an item's step."""
        found, is_ordinal = [], self.rows.is_ordinal
        with progress.task("Sampling", "draws", total=length) as task:
            for _ in range(length):
                chances = np.mean([self.sweep() for _ in range(n_sweeps)], axis=0)
                found.append((self.state.as_draws(is_ordinal), chances[:, is_ordinal].mean(axis=1)))
                task.advance()
        return found


def starting_state(
    estimate: Draws, rows: Rows, free: Array, chains: int, rng: np.random.Generator
) -> State:
    """Scattered about a point estimate, and away from any boundary that it is on."""
    n, (p, k) = len(rows.values), free.shape
    spread = np.sqrt(np.maximum(estimate.uniquenesses, LEAST_START_UNIQUENESS))
    noise = START_SPREAD / np.sqrt(n) * rng.standard_normal((chains, p, k))
    correlation = 0.9 * estimate.factor_correlation + 0.1 * np.eye(k)
    return State(
        slopes=np.ascontiguousarray((estimate.loadings + noise) * free / spread[:, None]),
        cuts=np.tile(scaled_cuts(estimate.cuts, 1 / spread[:, None]), (chains, 1, 1)),
        uniquenesses=np.tile(spread**2, (chains, 1)),
        mean=np.zeros((chains, p)),
        factor_correlation=np.tile(correlation, (chains, 1, 1)),
        factors=np.zeros((chains, n, k)),
    )
