"""One chain's sweeps, compiled. They hold no GIL, so chains can share the cores.

A sweep has three steps, each of which leaves the posterior as it is.

1. **The responses**, item by item, are truncated normals given the rest of their rows. The factors
   are integrated out, so any Σ will do. Each is mirrored within a slice of its density (Neal,
   2003), which needs no rejection and cancels some autocorrelation.
2. **The thresholds** could hardly move between the responses on their two sides. So each response
   keeps its relative place within its category, or in an end category its distance from the
   threshold, and moves with them. That is linear in τ, so τ has a normal density times the
   Jacobian Π width^count. A plain draw between the responses follows, for categories that are rare.
3. **The other parameters** take a Hamiltonian step on the density of `density.py`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.correlations import FAR
from fa_pymc.families.ordinal.kernels import CONTINUOUS, MISSING, truncated_normal
from fa_pymc.sampling.kernels.compiler import SUCCESS, compiled, kernel

# In a standard normal, a path this long ends at a correlation of −0.8 with its start. That cancels
# some of the autocorrelation that Gibbs steps have (Adler, 1981).
PATH_LENGTH = 2.5
MOST_STEPS = 16
SHARE_CAUTIOUS, CAUTION = 0.05, 0.2  # steps that are this much shorter lead out of a narrow place
TUNING_RATE = 0.15
JITTER = 0.5  # of a response's mirror image, as a share of the slice in which it is mirrored
SLICE_WIDTH, MOST_SHRINKINGS = 8.0, 50  # in standard deviations


class Layout(NamedTuple):
    """What the chains share. A group's cells (p, rows) begin at p × its entry in `starts`."""

    answers: Array
    starts: Array  # (groups + 1,)
    n_categories: Array  # (p,)
    counts: Array  # (responses, C)
    typical_widths: Array  # (responses, C)
    positions: Array  # (responses, C + 1): each cut's place in τ, or negative
    members: Array  # the responses, set by set
    member_starts: Array  # (sets + 1,)
    n_parameters: int
    record: int  # the address of the density's inputs


class Chain(NamedTuple):
    z: Array
    responses: Array  # laid out as the answers
    cuts: Array  # (responses, C + 1), which follow τ
    outputs: Array  # of the density at z


@compiled
def run_sweeps(
    density: Any,
    parameters: Any,
    layout: Layout,
    chain: Chain,
    root: Array,
    step: float,
    wanted_acceptance: float,
    n_sweeps: int,
    rng: np.random.Generator,
    kept_z: Array,
    kept_theta: Array,
    kept_cuts: Array,
    kept_acceptance: Array,
) -> float:
    """Keep the state after every `n_sweeps`, with the cuts less their responses' means.

    x moves along the rows of `root`. The `step` is tuned unless the wanted acceptance is 0, and
    is given back. With a step of 0, only the responses and thresholds move.
    """
    (z, _, cuts, outputs), q = chain, layout.n_parameters
    n_groups, p, size = len(layout.starts) - 1, len(layout.n_categories), root.shape[1]
    n_thresholds = (len(outputs) - q - n_groups * p * (1 + p)) // 2
    means = outputs[q : q + n_groups * p].reshape(n_groups, p)
    precisions = outputs[q + means.size : q + means.size * (1 + p)].reshape(n_groups, p, p)
    prior = outputs[len(outputs) - 2 * n_thresholds :].reshape(2, n_thresholds)
    tau, sums = z[size : size + n_thresholds], z[size + n_thresholds :]
    parameters(len(z), len(outputs), z.ctypes.data, outputs.ctypes.data, layout.record)
    for draw in range(len(kept_z)):
        kept_acceptance[draw] = 0
        for _ in range(n_sweeps):
            draw_responses(layout, chain, means, precisions, rng)
            for s in range(len(layout.member_starts) - 1):
                members = layout.members[layout.member_starts[s] : layout.member_starts[s + 1]]
                draw_thresholds(layout, chain, members, means, precisions, prior, tau, rng)
            _add_up(layout, chain, sums)
            if step > 0:
                chance = hamiltonian_step(density, layout.record, z, root, step, rng)
                kept_acceptance[draw] += chance / n_sweeps
                if wanted_acceptance > 0:
                    step = min(step * math.exp(TUNING_RATE * (chance - wanted_acceptance)), 1.0)
                parameters(len(z), len(outputs), z.ctypes.data, outputs.ctypes.data, layout.record)
        for i in range(kept_z.shape[1]):
            kept_z[draw, i] = z[i]
        for i in range(q):
            kept_theta[draw, i] = outputs[i]
        for r in range(len(cuts)):
            for c in range(cuts.shape[1]):
                kept_cuts[draw, r, c] = cuts[r, c] - outputs[q + r] * (abs(cuts[r, c]) < FAR)
    return step


@kernel
def _of_group(layout: Layout, cells: Array, g: int) -> Array:
    p, start, end = len(layout.n_categories), layout.starts[g], layout.starts[g + 1]
    return cells[p * start : p * end].reshape(p, end - start)


@kernel
def _weighted_residuals(responses: Array, mean: Array, weights: Array) -> Array:
    found, at_mean = np.dot(weights, responses), np.dot(weights, mean)
    for i in range(len(found)):
        found[i] -= at_mean
    return found


@kernel
def draw_responses(layout: Layout, chain: Chain, means: Array, precisions: Array, rng: Any) -> None:
    n_groups, p = means.shape
    for g in range(n_groups):
        responses, answers = (
            _of_group(layout, chain.responses, g),
            _of_group(layout, layout.answers, g),
        )
        for j in range(p):
            own, cuts, answered = responses[j], chain.cuts[g * p + j], answers[j]
            weighted = _weighted_residuals(responses, means[g], precisions[g, j])
            variance = 1 / precisions[g, j, j]
            for i in range(len(own)):
                center, answer = own[i] - weighted[i] * variance, answered[i]
                if answer == CONTINUOUS:
                    continue
                lower, upper = -math.inf, math.inf
                if answer != MISSING:
                    lower, upper = cuts[answer] - center, cuts[answer + 1] - center
                now = min(max(own[i] - center, lower), upper)  # a start may lie outside
                reach = math.sqrt(now * now + 2 * variance * rng.standard_exponential())
                lower, upper = max(lower, -reach), min(upper, reach)
                width = upper - lower
                across = abs(upper - now + JITTER * width * (rng.random() - 0.5))
                own[i] = center + upper - abs(width - across)


@kernel
def draw_thresholds(
    layout: Layout,
    chain: Chain,
    members: Array,
    means: Array,
    precisions: Array,
    prior: Array,
    tau: Array,
    rng: Any,
) -> None:
    """Those of one set of responses. A response's cuts are numbered within the set by `places`."""
    n_cuts, p = chain.cuts.shape[1], means.shape[1]
    places, positions, size = (
        np.empty((len(members), n_cuts), np.int64),
        np.empty(len(tau), np.int64),
        0,
    )
    for m in range(len(members)):
        for c in range(n_cuts):
            place, position = 0, layout.positions[members[m], c]
            while place < size and positions[place] != position:
                place += 1
            if position >= 0 and place == size:
                positions[size], size = position, size + 1
            places[m, c] = place if position >= 0 else -1
    if size == 0:
        return

    # The log density of a change Δ is slopesᵀΔ − ΔᵀHΔ/2. Index −1 gathers what is fixed.
    slopes, curvature = np.zeros(size + 1), np.zeros((size + 1, size + 1))
    for a in range(size):
        curvature[a, a] = 1 / prior[1, positions[a]]
        slopes[a] = (prior[0, positions[a]] - tau[positions[a]]) * curvature[a, a]
    shares = [_upper_shares(layout, chain, response) for response in members]
    for m in range(len(members)):
        g, j = divmod(members[m], p)
        answers = _of_group(layout, layout.answers, g)
        weighted = _weighted_residuals(
            _of_group(layout, chain.responses, g), means[g], precisions[g, j]
        )
        sums, own, answered = np.zeros((n_cuts, 4)), shares[m], answers[j]
        for i in range(len(own)):
            c = answered[i]
            if c >= 0:
                sums[c, 0] += weighted[i]
                sums[c, 1] += weighted[i] * own[i]
                sums[c, 2] += own[i]
                sums[c, 3] += own[i] * own[i]
        for c in range(layout.n_categories[j]):
            low, high, weight = places[m, c], places[m, c + 1], precisions[g, j, j]
            slopes[low] -= sums[c, 0] - sums[c, 1]
            slopes[high] -= sums[c, 1]
            curvature[low, low] += weight * (
                layout.counts[members[m], c] - 2 * sums[c, 2] + sums[c, 3]
            )
            curvature[high, high] += weight * sums[c, 3]
            _add_twice(curvature, low, high, weight * (sums[c, 2] - sums[c, 3]))
        for other in range(m):
            if members[other] // p == g:  # as when an item is repeated over time
                theirs, weight = answers[members[other] % p], precisions[g, j, members[other] % p]
                for i in range(len(own)):
                    if answered[i] >= 0 and theirs[i] >= 0:
                        for a in range(2):
                            for b in range(2):
                                both = (own[i] + a - 1) * (shares[other][i] + b - 1)
                                first, second = (
                                    places[m, answered[i] + a],
                                    places[other, theirs[i] + b],
                                )
                                _add_twice(curvature, first, second, weight * abs(both))

    change = _draw_change(layout, chain, members, places, slopes, curvature, rng)
    lower, upper = np.empty(places.shape), np.empty(places.shape)  # the responses beside each cut
    for m in range(len(members)):
        g, j = divmod(members[m], p)
        own, answered = (
            _of_group(layout, chain.responses, g)[j],
            _of_group(layout, layout.answers, g)[j],
        )
        moves, share, below, above = np.empty(n_cuts), shares[m], lower[m], upper[m]
        for c in range(n_cuts):
            moves[c], below[c], above[c] = change[places[m, c]], -FAR, FAR
            chain.cuts[members[m], c] += moves[c]
        for i in range(len(own)):
            c = answered[i]
            if c >= 0:
                own[i] += moves[c] + share[i] * (moves[c + 1] - moves[c])
                below[c + 1], above[c] = max(below[c + 1], own[i]), min(above[c], own[i])

    for a in range(size):
        least, most, position = -FAR, FAR, positions[a]
        for m in range(len(members)):
            for c in range(n_cuts):
                if places[m, c] == a:
                    least = max(least, lower[m, c], chain.cuts[members[m], c - 1])
                    most = min(most, upper[m, c], chain.cuts[members[m], c + 1])
        center, spread = prior[0, position], math.sqrt(prior[1, position])
        least, most = (least - center) / spread, (most - center) / spread
        tau[position] = center + spread * truncated_normal(least, most, rng)
        for m in range(len(members)):
            for c in range(n_cuts):
                if places[m, c] == a:
                    chain.cuts[members[m], c] = tau[position]


@kernel
def _add_twice(matrix: Array, a: int, b: int, amount: float) -> None:
    matrix[a, b] += amount
    matrix[b, a] += amount


@kernel
def _upper_shares(layout: Layout, chain: Chain, response: int) -> Array:
    """How much each row's response follows the cut above it. The rest follows the one below."""
    g, j = divmod(response, len(layout.n_categories))
    own, answers = _of_group(layout, chain.responses, g)[j], _of_group(layout, layout.answers, g)[j]
    cuts, lines, shares = (
        chain.cuts[response],
        np.zeros((chain.cuts.shape[1], 2)),
        np.empty(len(own)),
    )
    lines[0, 0] = 1
    for c in range(1, layout.n_categories[j] - 1):
        lines[c, 1] = 1 / (cuts[c + 1] - cuts[c])
        lines[c, 0] = -cuts[c] * lines[c, 1]
    for i in range(len(own)):
        shares[i] = lines[answers[i], 0] + lines[answers[i], 1] * own[i]
    return shares


@kernel
def _draw_change(
    layout: Layout,
    chain: Chain,
    members: Array,
    places: Array,
    slopes: Array,
    curvature: Array,
    rng: Any,
) -> Array:
    """Slice sampling (Neal, 2003), along directions in which the density is about independent."""
    size, n_inner = len(slopes) - 1, 0
    ends, widths = np.empty((places.size, 2), np.int64), np.empty(places.size)
    counts, whole = np.empty(places.size), curvature.copy()
    for m in range(len(members)):
        response = members[m]
        for c in range(1, layout.n_categories[response % len(layout.n_categories)] - 1):
            low, high, count = places[m, c], places[m, c + 1], layout.counts[response, c]
            ends[n_inner, 0], ends[n_inner, 1], counts[n_inner] = low, high, count
            widths[n_inner] = chain.cuts[response, c + 1] - chain.cuts[response, c]
            n_inner += 1
            bend = (count + 1) / layout.typical_widths[response, c] ** 2
            whole[low, low] += bend
            whole[high, high] += bend
            _add_twice(whole, low, high, -bend)

    change, directions = np.zeros(size + 1), np.zeros((size, size + 1))
    for a in range(size):
        direction = directions[a]  # by Gram–Schmidt, with `whole` for the inner product
        direction[a] = 1
        for earlier in range(a):
            overlap = np.dot(whole[a], directions[earlier])
            for b in range(a):
                direction[b] -= overlap * directions[earlier, b]
        length = math.sqrt(np.dot(whole[a], direction))
        for b in range(size):
            direction[b] /= length

        bent = np.dot(curvature, direction)
        slope, bend = np.dot(slopes, direction) - np.dot(bent, change), np.dot(bent, direction)
        level, left = -rng.standard_exponential(), -SLICE_WIDTH * rng.random()
        right = left + SLICE_WIDTH
        for _ in range(MOST_SHRINKINGS):
            t = left + (right - left) * rng.random()
            rise = t * (slope - t * bend / 2)
            for i in range(n_inner):
                ratio = 1 + t * (direction[ends[i, 1]] - direction[ends[i, 0]]) / widths[i]
                rise += counts[i] * math.log(ratio) if ratio > 0 else -math.inf
            if rise > level:
                for i in range(n_inner):
                    widths[i] += t * (direction[ends[i, 1]] - direction[ends[i, 0]])
                for b in range(size):
                    change[b] += t * direction[b]
                break
            left, right = (t, right) if t < 0 else (left, t)
    return change


@kernel
def _add_up(layout: Layout, chain: Chain, sums: Array) -> None:
    n_groups, p = len(layout.starts) - 1, len(layout.n_categories)
    for g in range(n_groups):
        responses = _of_group(layout, chain.responses, g)
        totals = np.dot(responses, np.ones(responses.shape[1]))
        products, sums[g] = np.dot(responses, responses.T), responses.shape[1]
        for i in range(p):
            sums[n_groups + g * p + i] = totals[i]
            for j in range(p):
                sums[n_groups * (1 + p) + (g * p + i) * p + j] = products[i, j]


@kernel
def hamiltonian_step(
    density: Any, record: int, z: Array, root: Array, step: float, rng: Any
) -> float:
    """Move the coordinates of z in place. Gives the chance that the move had of being accepted."""
    n_steps = min(math.ceil(PATH_LENGTH / step), MOST_STEPS)
    step = min(step, PATH_LENGTH / n_steps) * (0.8 + 0.4 * rng.random())
    if rng.random() < SHARE_CAUTIOUS:
        step *= CAUTION
    moved, gradient, value = z.copy(), np.zeros(root.shape[1]), np.zeros(1)
    momentum, gain = np.empty(len(root)), 0.0
    for i in range(len(root)):
        momentum[i] = rng.standard_normal()
    for leap in range(n_steps + 1):
        status = density(len(z), moved.ctypes.data, gradient.ctypes.data, value.ctypes.data, record)
        if status != SUCCESS:
            return 0.0
        if leap == 0:
            gain = np.dot(momentum, momentum) / 2 - value[0]
        force, duration = np.dot(root, gradient), step if 0 < leap < n_steps else step / 2
        for i in range(len(root)):
            momentum[i] += duration * force[i]
        if leap < n_steps:
            velocity = np.dot(momentum, root)
            for i in range(len(velocity)):
                moved[i] += step * velocity[i]
    chance = math.exp(min(gain + value[0] - np.dot(momentum, momentum) / 2, 0.0))
    if rng.random() < chance:
        for i in range(len(gradient)):
            z[i] = moved[i]
    return chance
