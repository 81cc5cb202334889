"""Random designs, and verdicts on them that share no code with the package.

The local verdict is the rank of a Jacobian in exact arithmetic, modulo a large prime. The global
one comes from SciPy's least squares, from many starts.
"""

from dataclasses import dataclass
from itertools import combinations, count

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

import fa_pymc as fa

PRIME = 2**61 - 1
KINDS = "clusters", "second order", "groups", "oblique zeros", "pattern", "exploratory"
NONE = -1


@dataclass(frozen=True)
class Part:
    """A matrix in each group: θ[index] where an entry has an index, and `fixed` elsewhere."""

    index: np.ndarray
    fixed: np.ndarray

    def at(self, theta):
        return np.where(self.index == NONE, self.fixed.astype(theta.dtype), theta[..., self.index])


@dataclass(frozen=True)
class Design:
    """Σ = ΛTΦTᵀΛᵀ + Θ in each group, with T = (I − B)⁻¹, seen through `forms`."""

    kind: str
    model: fa.FactorModel
    names: list
    forms: np.ndarray
    loadings: Part
    higher: Part
    factors: Part
    residuals: Part
    size: int

    @property
    def options(self):
        observed = {"observed": [list(np.array(self.names)[form]) for form in self.forms]}
        return observed | ({"variables": self.names} if self.kind == "exploratory" else {})

    def structure(self, theta):
        """Λ, the factors' covariance, and Θ."""
        total = _total_effects(self.higher.at(theta))
        between = total @ self.factors.at(theta) @ total.mT
        return self.loadings.at(theta), between, self.residuals.at(theta)

    def common(self, theta):
        loadings, between, _ = self.structure(theta)
        return loadings @ between @ loadings.mT

    def covariance(self, theta):
        return self.common(theta) + self.residuals.at(theta)

    def moments(self, theta):
        seen = self.covariance(theta)[..., np.tril(self.forms.T @ self.forms)]
        return seen.reshape(*theta.shape[:-1], -1)

    def parameters(self, theta):
        """The same Σ as `fa.Parameters`."""
        if self.kind in ("pattern", "exploratory"):
            loadings, _, residuals = self.structure(theta)
            return fa.Parameters(pd.DataFrame(loadings[0], self.names), residuals[0].diagonal())
        by_group = {}
        for group, covariance in enumerate(self.covariance(theta)):
            unique = np.full(len(covariance), np.linalg.eigvalsh(covariance)[0] / 2)
            root = np.linalg.cholesky(covariance - np.diag(unique))
            by_group[group] = fa.Parameters(pd.DataFrame(root, self.names), unique)
        return by_group if self.kind == "groups" else by_group[0]

    def rows(self, n_rows=120):
        """Normal rows of each group, shared among the forms."""
        rng, frames = np.random.default_rng(0), []
        for group, covariance in enumerate(self.covariance(self.draw(rng))):
            values = rng.multivariate_normal(np.zeros(len(covariance)), covariance, n_rows)
            values[~self.forms[np.arange(n_rows) % len(self.forms)]] = np.nan
            frame = pd.DataFrame(values, columns=self.names)
            frames.append(frame.assign(g=group) if self.kind == "groups" else frame)
        return pd.concat(frames, ignore_index=True)

    def draw(self, rng):
        """Admissible values, with loadings and covariances of either sign."""
        variances = [part.index.diagonal(0, 1, 2) for part in (self.factors, self.residuals)]
        is_variance = np.isin(np.arange(self.size), np.concatenate(variances, axis=None))
        is_loading = np.isin(
            np.arange(self.size), np.append(self.loadings.index, self.higher.index)
        )
        while True:
            signed = rng.uniform(0.35, 0.9, self.size) * rng.choice([-1, 1, 1], self.size)
            theta = np.where(is_loading, signed, signed / 2)
            theta[is_variance] = rng.uniform(0.4, 1.2, is_variance.sum())
            if self.least_eigenvalue(theta) > 0.1:
                return theta

    def least_eigenvalue(self, theta):
        is_exact = np.diag(self.residuals.index[0].diagonal() == NONE)  # a column without error
        matrices = self.factors.at(theta), self.residuals.at(theta) + is_exact
        return min(np.linalg.eigvalsh(matrix).min() for matrix in matrices)


def _total_effects(paths):
    """(I − B)⁻¹; for whole numbers, modulo the prime's square, which keeps first derivatives."""
    identity = np.eye(paths.shape[-1], dtype=int)
    if paths.dtype != object:
        return np.linalg.inv(identity - paths)
    rows = np.concatenate([identity - paths, identity + 0 * paths], axis=-1)
    reciprocal = np.frompyfunc(lambda number: pow(number, -1, PRIME**2), 1, 1)
    for j in range(len(identity)):
        pivot = rows[..., [j], :] * reciprocal(rows[..., [j], :][..., [j]])
        rows = (rows - (rows[..., [j]] - identity[:, [j]]) * pivot) % PRIME**2
    return rows[..., len(identity) :]


def random_structural_design(seed):
    """Paths among factors and columns, from up to two covariates. Every third may have loops."""
    rng = np.random.default_rng(seed)
    n_covariates = rng.integers(0, 3)
    sizes = np.append(np.ones(n_covariates, int), rng.choice([1, 1, 2, 3], rng.integers(2, 5)))
    k, mask = len(sizes), np.repeat(np.eye(len(sizes), dtype=bool), sizes, axis=0)
    names, is_modelled = [f"x{j}" for j in range(len(mask))], np.arange(k) >= n_covariates
    nodes = [f"f{i}" if sizes[i] > 1 else names[mask[:, i].argmax()] for i in range(k)]
    possible = (~np.eye(k, dtype=bool) if seed % 3 == 0 else np.tri(k, k, -1)) * is_modelled[
        :, None
    ]
    paths = np.zeros((k, k), dtype=bool)
    while not (paths | paths.T).any(axis=0).all():
        paths = possible * rng.random((k, k)) > 0.5
    is_outcome, predicts = paths.any(axis=1), paths.any(axis=0)
    joined = np.tril(rng.random((k, k)) < 0.3, -1) & np.outer(is_modelled, is_modelled)

    lines = [
        f"{nodes[i]} =~ {' + '.join(np.array(names)[mask[:, i]])}"
        for i in np.flatnonzero(sizes > 1)
    ]
    lines += [f"{nodes[i]} ~ {nodes[j]}" for i, j in np.argwhere(paths)]
    for j, i in combinations(range(n_covariates, k), 2):
        pair = [i, j]
        if joined[i, j] or not is_outcome[pair].any() or not predicts[pair].any():
            lines.append(f"{nodes[j]} ~~ {'' if joined[i, j] else '0*'}{nodes[i]}")
    lines += [f"{nodes[i]} ~~ {nodes[i]}" for i in range(n_covariates, k)]
    joined[:n_covariates, :n_covariates] = np.tri(n_covariates)
    numbers, marker = count(), mask & (mask.cumsum(axis=0) == 1)

    def part(free, fixed=False, symmetric=False):
        index = np.full((1, *free.shape), NONE)
        index[0, free] = [next(numbers) for _ in range(free.sum())]
        return Part(np.maximum(index, index.mT) if symmetric else index, 0 * free + fixed)

    parts = (
        part(mask & ~marker, marker),
        part(paths),
        part(joined | np.eye(k, dtype=bool), symmetric=True),
        part(np.diag(mask @ sizes > 1)),
    )
    model, forms = fa.FactorModel("\n".join(lines)), np.ones((1, len(names)), dtype=bool)
    return Design("paths", model, names, forms, *parts, size=next(numbers))


def random_design(seed):
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    mask = _random_mask(kind, rng)
    p, k = mask.shape
    names = [f"x{j}" for j in range(p)]
    forms = np.ones((1, p), dtype=bool)
    if p > 3 and rng.random() < 0.3:
        order, cut = rng.permutation(p), rng.integers(p // 2, p - 1)
        forms = np.array([order <= cut, order > cut - rng.integers(0, min(cut, k + 1) + 1)])
    numbers, n_groups = count(), 2 if kind == "groups" else 1

    def part(free, fixed, symmetric=False, shared=False):
        index = np.full((n_groups, *free.shape), NONE)
        for own in index[: 1 if shared else None]:
            for i, j in np.argwhere(np.tril(free) if symmetric else free):
                own[i, j] = next(numbers)
        index = np.maximum(index, index[0]) if shared else index
        return Part(np.maximum(index, index.mT) if symmetric else index, fixed.astype(int))

    if kind in ("pattern", "exploratory"):
        model = fa.FactorModel(k if kind == "exploratory" else pd.DataFrame(mask, names))
        higher = joined = np.zeros((k, k), dtype=bool)
        marker, top_marker, unit, pairs = 0 * mask, higher, np.eye(k), np.zeros((p, p), dtype=bool)
    else:
        higher = np.zeros((k, k), dtype=bool)
        if kind == "second order":
            higher[: rng.integers(2, k), -1] = True
        stands = ~higher.any(axis=1)
        joined = np.tril(rng.random((k, k)) < 0.7, -1) & np.outer(stands, stands)
        pairs = np.tril(rng.random((p, p)) < rng.choice([0, 2, 4]) / p**2, -1)
        has_markers = kind == "groups" or rng.random() < 0.5
        marker, top_marker = (m & (m.cumsum(axis=0) == 1) & has_markers for m in (mask, higher))
        unit = np.eye(k) * (not has_markers)
        options = {"group": "g", "equal": ["loadings"]} if kind == "groups" else {}
        text = _text(mask, higher, joined, pairs)
        model = fa.FactorModel(text, unit_variance=not has_markers, **options)
    parts = (
        part(mask & (marker == 0), marker, shared=True),
        part(higher & ~top_marker, top_marker),
        part(joined | (np.eye(k) > unit), unit, symmetric=True),
        part(pairs | np.eye(p, dtype=bool), 0 * pairs, symmetric=True),
    )
    return Design(kind, model, names, forms, *parts, size=next(numbers))


def _random_mask(kind, rng):
    k = rng.integers(1, 4)
    if kind == "exploratory" and rng.random() < 0.4:  # no degrees of freedom, and often two roots
        return np.ones((6, 3), dtype=bool)
    if kind == "pattern" and rng.random() < 0.4:  # just as many zeros as rotations
        mask = np.ones((rng.integers(7, 10), 3), dtype=bool)
        mask[range(3), rng.integers(0, 3, 3)] = False
        return mask
    if kind == "exploratory":
        return np.ones((rng.integers(max(2 * k - 1, 2), 2 * k + 4), k), dtype=bool)
    while kind in ("pattern", "oblique zeros"):
        k = rng.integers(2, 4)
        mask = rng.random((rng.integers(2 * k, 2 * k + 4), k)) < rng.uniform(0.5, 0.85)
        if mask.any(axis=1).all() and (mask.sum(axis=0) > 1).all():
            return mask
    k = rng.integers(2, 4) if kind == "second order" else k
    mask = np.repeat(np.eye(k, dtype=bool), rng.integers(2, 5, k), axis=0)
    mask |= rng.random(mask.shape) < rng.choice([0, 0.15])
    return np.pad(mask, [(0, 0), (0, 1)]) if kind == "second order" else mask


def _text(mask, higher, joined, pairs):
    lines = []
    for f in range(mask.shape[1]):
        terms = [f"x{j}" for j in np.flatnonzero(mask[:, f])]
        terms += [f"f{j}" for j in np.flatnonzero(higher[:, f])]
        lines.append(f"f{f} =~ {' + '.join(terms)}")
    for f, g in combinations(np.flatnonzero(~higher.any(axis=1)), 2):
        if not joined[g, f]:
            lines.append(f"f{f} ~~ 0*f{g}")
    return "\n".join(lines + [f"x{i} ~~ x{j}" for i, j in np.argwhere(pairs)])


def exact_nullities(design):
    """Of the Jacobian at random whole numbers: the rotations' dimensions, and the others."""
    theta = np.random.default_rng(0).integers(1, PRIME, design.size).astype(object)
    # For a rational function with whole coefficients, (f(θ + P e) − f(θ)) / P is f′(θ) modulo P.
    moved = theta + PRIME * np.eye(design.size, dtype=int).astype(object)

    def rank(function):
        return _rank_modulo_prime((function(moved) - function(theta)) // PRIME % PRIME)

    n_rotational = 0
    if design.kind in ("pattern", "exploratory"):
        n_rotational = np.sum(design.loadings.index != NONE) - rank(design.common)
    return n_rotational, design.size - rank(design.moments) - n_rotational


def _rank_modulo_prime(rows):
    rows, rank = list(rows.reshape(len(rows), -1)), 0
    while rows:
        row = rows.pop()
        if (nonzero := np.flatnonzero(row)).size:
            rank, j = rank + 1, nonzero[0]
            rows = [(other * row[j] - row * other[j]) % PRIME for other in rows]
    return rank


def has_second_solution(design, theta, n_starts, rotates):
    """Whether any start ends at other admissible values with the same observable moments."""
    rng, target = np.random.default_rng(0), design.moments(theta)

    def essence(x):
        """What no change in a factor's sign alters; nor, if it `rotates`, any rotation."""
        loadings, between, residuals = design.structure(x)
        terms = np.einsum("gia,gab,gjb->gijab", loadings, between, loadings)
        own = design.common(x) if rotates else terms
        return np.concatenate([own, residuals, design.factors.at(x) ** 2], axis=None)

    def misfit(x):
        return design.moments(x) - target

    def jacobian(x):
        return design.moments(x + 1e-20j * np.eye(len(x))).imag.T / 1e-20

    method = "lm" if len(target) >= design.size else "trf"
    for _ in range(n_starts):
        end = least_squares(misfit, design.draw(rng), jacobian, method=method, max_nfev=60).x
        is_solution = np.abs(misfit(end)).max() < 1e-9 and design.least_eigenvalue(end) > 0
        if is_solution and np.abs(essence(end) - essence(theta)).max() > 0.01:
            return True
    return False
