"""One chain's sweeps, compiled. They hold no GIL, so chains can share the cores.

A sweep has three steps, each of which leaves the posterior as it is. The first two take the items
in turn, and those that share thresholds together.

1. **The responses** are truncated normals given the rest of their rows. The factors are integrated
   out, so any Σ will do. Each is mirrored within a slice of its density (Neal, 2003),
   which needs no rejection and cancels some autocorrelation.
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
from fa_pymc.sampling.kernels.compiler import SUCCESS, compiled, kernel
from fa_pymc.sampling.kernels.variates import exponentials, truncated_normal, uniforms

# In a standard normal, a path this long ends at a correlation of −0.8 with its start. That cancels
# some of the autocorrelation that Gibbs steps have (Adler, 1981).
PATH_LENGTH = 2.5
MOST_STEPS = 16
SHARE_CAUTIOUS, CAUTION = 0.05, 0.2  # steps that are this much shorter lead out of a narrow place
TUNING_RATE = 0.15
JITTER = 0.5  # of a response's mirror image, as a share of the slice in which it is mirrored
SLICE_WIDTH, MOST_SHRINKINGS = 20.0, 50  # in standard deviations


class Layout(NamedTuple):
    """What the chains share. A group's cells (p, rows) begin at p × its entry in `starts`."""

    answers: Array
    order: Array  # laid out as the answers: each response's rows, sorted by their answers
    edges: Array  # (responses, C + 2): in that order, where the missing and each category begin
    starts: Array  # (groups + 1,)
    n_categories: Array  # (p,)
    counts: Array  # (responses, C)
    typical_widths: Array  # (responses, C)
    positions: Array  # (responses, C + 1): each cut's place in τ, or negative
    members: Array  # the responses that are drawn, in the sets that share thresholds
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
    for draw in range(len(kept_z)):
        kept_acceptance[draw] = 0
        for _ in range(n_sweeps):
            for s in range(len(layout.member_starts) - 1):
                members = layout.members[layout.member_starts[s] : layout.member_starts[s + 1]]
                draw_set(layout, chain, members, means, precisions, prior, tau, rng)
            _add_up(layout, chain, sums)
            if step > 0:
                chance = hamiltonian_step(density, layout.record, z, outputs, root, step, rng)
                kept_acceptance[draw] += chance / n_sweeps
                if wanted_acceptance > 0:
                    step = min(step * math.exp(TUNING_RATE * (chance - wanted_acceptance)), 1.0)
        for i in range(kept_z.shape[1]):
            kept_z[draw, i] = z[i]
        for i in range(q):
            kept_theta[draw, i] = outputs[i]
        for r in range(len(cuts)):
            for c in range(cuts.shape[1]):
                is_threshold = 0 < c < layout.n_categories[r % p]
                kept_cuts[draw, r, c] = cuts[r, c] - outputs[q + r] * is_threshold
    return step


@kernel
def _of_group(starts: Array, p: int, cells: Array, g: int) -> Array:
    return cells[p * starts[g] : p * starts[g + 1]].reshape(p, starts[g + 1] - starts[g])


@kernel
def _conditional_means(responses: Array, j: int, mean: Array, weights: Array) -> Array:
    """Of response j given the rest of each row, from its row of Σ⁻¹."""
    found, at_mean, own = np.dot(weights, responses), np.dot(weights, mean), responses[j]
    variance = 1 / weights[j]
    for i in range(len(found)):
        found[i] = own[i] - (found[i] - at_mean) * variance
    return found


@kernel
def draw_response(
    own: Array, centers: Array, variance: float, order: Array, edges: Array, cuts: Array, rng: Any
) -> None:
    """Rows with the same answer are put side by side, so the processor takes several at once."""
    size = edges[-1]
    gaps, sorted_centers = np.empty(size), np.empty(size)
    for i in range(size):
        sorted_centers[i], gaps[i] = centers[order[i]], own[order[i]] - centers[order[i]]
    levels, jitters = exponentials(size, rng), uniforms(size, rng)
    for c in range(len(edges) - 1):
        below, above = (cuts[c - 1], cuts[c]) if c else (-math.inf, math.inf)
        for i in range(np.uint64(edges[c]), np.uint64(edges[c + 1])):
            lower, upper = below - sorted_centers[i], above - sorted_centers[i]
            now = min(max(gaps[i], lower), upper)  # a start may lie outside
            reach = math.sqrt(now * now + 2 * variance * levels[i])
            lower, upper = max(lower, -reach), min(upper, reach)
            width = upper - lower
            across = abs(upper - now + JITTER * width * (jitters[i] - 0.5))
            gaps[i] = upper - abs(width - across)
    for i in range(size):
        own[order[i]] = sorted_centers[i] + gaps[i]


@kernel
def draw_set(
    layout: Layout,
    chain: Chain,
    members: Array,
    means: Array,
    precisions: Array,
    prior: Array,
    tau: Array,
    rng: Any,
) -> None:
    """Draw a set of responses, and then their thresholds, which `places` numbers within the set."""
    starts, edges, cuts, p = layout.starts, layout.edges, chain.cuts, means.shape[1]
    n_cuts, size = cuts.shape[1], 0
    places, positions = np.empty((len(members), n_cuts), np.int64), np.empty(len(tau), np.int64)
    for m in range(len(members)):
        for c in range(n_cuts):
            place, position = 0, layout.positions[members[m], c]
            while place < size and positions[place] != position:
                place += 1
            if position >= 0 and place == size:
                positions[size], size = position, size + 1
            places[m, c] = place if position >= 0 else -1

    # The log density of a change Δ is slopesᵀΔ − ΔᵀHΔ/2. Index −1 gathers what is fixed.
    slopes, curvature = np.zeros(size + 1), np.zeros((size + 1, size + 1))
    for a in range(size):
        curvature[a, a] = 1 / prior[1, positions[a]]
        slopes[a] = (prior[0, positions[a]] - tau[positions[a]]) * curvature[a, a]
    for m in range(len(members)):
        r = members[m]
        g, j = r // p, r % p
        responses = _of_group(starts, p, chain.responses, g)
        own, order = responses[j], _of_group(starts, p, layout.order, g)[j]
        centers, weight = (
            _conditional_means(responses, j, means[g], precisions[g, j]),
            precisions[g, j, j],
        )
        before = own.copy()
        draw_response(own, centers, 1 / weight, order, edges[r], cuts[r], rng)
        for c in range(layout.n_categories[j]):
            intercept, slope = _upper_share(cuts[r], c, layout.n_categories[j])
            gaps = moved_gaps = shares = squares = 0.0
            for row in order[edges[r, c + 1] : edges[r, c + 2]]:
                gap, share = own[row] - centers[row], intercept + slope * own[row]
                gaps, moved_gaps = gaps + gap, moved_gaps + gap * share
                shares, squares = shares + share, squares + share * share
            low, high = places[m, c], places[m, c + 1]
            slopes[low] -= weight * (gaps - moved_gaps)
            slopes[high] -= weight * moved_gaps
            curvature[low, low] += weight * (layout.counts[r, c] - 2 * shares + squares)
            curvature[high, high] += weight * squares
            _add_twice(curvature, low, high, weight * (shares - squares))

        # A set can have several responses in one group, as when an item is repeated over time.
        answers = _of_group(starts, p, layout.answers, g)
        for other in range(m):
            if members[other] // p == g:
                k = members[other] % p
                for i in range(len(own)):
                    ours, theirs = np.int64(answers[j, i]), np.int64(answers[k, i])
                    if theirs < 0:
                        continue
                    intercept, slope = _upper_share(cuts[g * p + k], theirs, layout.n_categories[k])
                    their_share = intercept + slope * responses[k, i]
                    for b in range(2):
                        second, pull = (
                            places[other, theirs + b],
                            precisions[g, j, k] * abs(their_share + b - 1),
                        )
                        slopes[second] -= pull * (own[i] - before[i])
                        if ours >= 0:
                            intercept, slope = _upper_share(cuts[r], ours, layout.n_categories[j])
                            both = pull * (intercept + slope * own[i])
                            _add_twice(curvature, places[m, ours], second, pull - both)
                            _add_twice(curvature, places[m, ours + 1], second, both)
    if size == 0:
        return

    change = _draw_change(layout, cuts, members, places, slopes, curvature, rng)
    least, most = np.empty(size + 1), np.empty(size + 1)  # the responses beside each threshold
    for a in range(size + 1):
        least[a], most[a] = -math.inf, math.inf
    for m in range(len(members)):
        r = members[m]
        g, j = r // p, r % p
        own, order = (
            _of_group(starts, p, chain.responses, g)[j],
            _of_group(starts, p, layout.order, g)[j],
        )
        for c in range(layout.n_categories[j]):
            low, high = places[m, c], places[m, c + 1]
            intercept, slope = _upper_share(cuts[r], c, layout.n_categories[j])
            shift = change[low] + intercept * (change[high] - change[low])
            stretch, lowest, highest = 1 + slope * (change[high] - change[low]), math.inf, -math.inf
            for row in order[edges[r, c + 1] : edges[r, c + 2]]:
                own[row] = value = shift + stretch * own[row]
                lowest, highest = min(lowest, value), max(highest, value)
            most[low], least[high] = min(most[low], lowest), max(least[high], highest)
        for c in range(n_cuts):
            cuts[r, c] += change[places[m, c]]

    for a in range(size):
        lower, upper, position = least[a], most[a], positions[a]
        for m in range(len(members)):
            for c in range(n_cuts):
                if places[m, c] == a:
                    lower = max(lower, cuts[members[m], c - 1])
                    upper = min(upper, cuts[members[m], c + 1])
        center, spread = prior[0, position], math.sqrt(prior[1, position])
        lower, upper = (lower - center) / spread, (upper - center) / spread
        tau[position] = center + spread * truncated_normal(lower, upper, rng)
        for m in range(len(members)):
            for c in range(n_cuts):
                if places[m, c] == a:
                    cuts[members[m], c] = tau[position]


@kernel
def _add_twice(matrix: Array, a: int, b: int, amount: float) -> None:
    matrix[a, b] += amount
    matrix[b, a] += amount


@kernel
def _upper_share(cuts: Array, c: int, n_categories: int) -> tuple[float, float]:
    """How much a response in category c follows the cut above it, as an intercept and a slope.

    The rest follows the cut below.
    """
    if c == 0 or c == n_categories - 1:
        return 1.0 * (c == 0), 0.0
    slope = 1 / (cuts[c + 1] - cuts[c])
    return -cuts[c] * slope, slope


@kernel
def _draw_change(
    layout: Layout,
    cuts: Array,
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
            widths[n_inner] = cuts[response, c + 1] - cuts[response, c]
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
        responses = _of_group(layout.starts, p, chain.responses, g)
        totals = np.dot(responses, np.ones(responses.shape[1]))
        products, sums[g] = np.dot(responses, responses.T), responses.shape[1]
        for i in range(p):
            sums[n_groups + g * p + i] = totals[i]
            for j in range(p):
                sums[n_groups * (1 + p) + (g * p + i) * p + j] = products[i, j]


@kernel
def hamiltonian_step(
    density: Any, record: int, z: Array, outputs: Array, root: Array, step: float, rng: Any
) -> float:
    """Move the coordinates of z in place. Gives the chance that the move had of being accepted."""
    n_steps = min(math.ceil(PATH_LENGTH / step), MOST_STEPS)
    step = min(step, PATH_LENGTH / n_steps) * (0.8 + 0.4 * rng.random())
    if rng.random() < SHARE_CAUTIOUS:
        step *= CAUTION
    # With these in place of step/2 and step, a leap is exact for a standard normal density.
    kick, drift = math.tan(step / 2), math.sin(step)
    moved, results, value = z.copy(), np.zeros(len(z)), np.zeros(1)
    gradient = results[: root.shape[1]]
    momentum, gain = np.empty(len(root)), 0.0
    for i in range(len(root)):
        momentum[i] = rng.standard_normal()
    for leap in range(n_steps + 1):
        status = density(len(z), moved.ctypes.data, results.ctypes.data, value.ctypes.data, record)
        if status != SUCCESS:
            return 0.0
        if leap == 0:
            gain = np.dot(momentum, momentum) / 2 - value[0]
        force, duration = np.dot(root, gradient), 2 * kick if 0 < leap < n_steps else kick
        for i in range(len(root)):
            momentum[i] += duration * force[i]
        if leap < n_steps:
            velocity = np.dot(momentum, root)
            for i in range(len(velocity)):
                moved[i] += drift * velocity[i]
    chance = math.exp(min(gain + value[0] - np.dot(momentum, momentum) / 2, 0.0))
    if rng.random() < chance:
        for i in range(len(gradient)):
            z[i] = moved[i]
        for i in range(len(outputs)):
            outputs[i] = results[len(gradient) + i]
    return chance
