"""Generated chains with known groups, and a loader for real ones. State numbers are shuffled."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from scipy.spatial import KDTree


@dataclass
class Case:
    """A chain as the joint matrix or counts that the peers take, and as ``aggregate`` takes it."""

    joint: Any
    n_groups: int
    truth: np.ndarray | None = None
    counts: bool = False

    def __post_init__(self) -> None:
        totals = np.asarray(self.joint.sum(1), dtype=float).ravel()
        self.weights = totals / totals.sum()
        if self.counts:
            self.matrix, self.options = self.joint, {"counts": True}
            return
        # A state that is never left has no weight, so any row will do.
        scale = scipy.sparse.diags_array(1 / np.where(totals > 0, totals, 1))
        self.matrix = scale @ self.joint + scipy.sparse.diags_array(1.0 * (totals == 0))
        self.options = {"weights": self.weights}


def stationary_joint(transitions: np.ndarray) -> np.ndarray:
    n = len(transitions)
    weights = np.linalg.solve(np.eye(n) - transitions.T + 1, np.ones(n))
    return weights[:, None] * transitions


def from_blocks(
    truth: np.ndarray, targets: list[tuple[np.ndarray, float]], rng: Any, shape: float = 1
) -> Case:
    """Each row puts a share on each set of targets, Dirichlet(``shape``) within the set."""
    n = len(truth)
    transitions = np.zeros((n, n))
    for mask, share in targets:
        part = rng.gamma(shape, size=(n, n)) * mask
        transitions += share * part / np.maximum(part.sum(1, keepdims=True), 1e-300)
    transitions /= transitions.sum(1, keepdims=True)
    return Case(stationary_joint(transitions), int(truth.max()) + 1, truth)


def block_labels(n: int, m: int, rng: Any, unequal: bool = False) -> np.ndarray:
    """Equal blocks, or blocks whose sizes span a factor of eight."""
    if not unequal:
        return rng.permutation(np.arange(n) % m)
    shares = 8 ** rng.random(m)
    sizes = 2 + rng.multinomial(n - 2 * m, shares / shares.sum())
    return rng.permutation(np.repeat(np.arange(m), sizes))


def dense(
    n: int, m: int, seed: int, inside: float = 0.95, shift: int = 0, unequal: bool = False
) -> Case:
    rng = np.random.default_rng(seed)
    truth = block_labels(n, m, rng, unequal)
    mask = (truth[:, None] + shift) % m == truth
    return from_blocks(truth, [(mask, inside), (~mask, 1 - inside)], rng)


def cycle(n: int, m: int, seed: int) -> Case:
    return dense(n, m, seed, inside=0.9, shift=1)


def nested(n: int, m: int, seed: int) -> Case:
    """Blocks that lie in pairs inside larger, weakly coupled blocks."""
    rng = np.random.default_rng(seed)
    truth = block_labels(n, m, rng)
    own, family = truth[:, None] == truth, truth[:, None] // 2 == truth // 2
    return from_blocks(truth, [(own, 0.85), (family & ~own, 0.13), (~family, 0.02)], rng)


def outliers(n: int, m: int, seed: int) -> Case:
    """One block, and ``m - 1`` states that each keep to themselves."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.maximum(np.arange(n) - (n - m), 0))
    own = truth[:, None] == truth
    return from_blocks(truth, [(own, 0.9), (~own, 0.1)], rng)


def sized(sizes: Sequence[int], seed: int, coupling: float, shape: float = 5) -> Case:
    """Blocks of these sizes, each of which is left with a chance of ``coupling``."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    own = truth[:, None] == truth
    return from_blocks(truth, [(own, 1 - coupling), (~own, coupling)], rng, shape)


def lopsided(n: int, m: int, seed: int) -> Case:
    """One block, and ``m - 1`` of 3 to 5 states, or of fewer if those would hold most states."""
    small = np.random.default_rng(seed).integers(3, 6, m - 1).clip(max=max(2, n // (2 * m - 2)))
    return sized([n - small.sum(), *small], seed, coupling=0.02)


def many_small(n: int, m: int, seed: int) -> Case:
    """Blocks of about 4 states, but at least ``m`` of them and at most 250."""
    return sized(np.bincount(np.arange(n) % np.clip(n // 4, m, 250)), seed, coupling=0.05)


def random_chain(n: int, m: int, seed: int, concentration: float = 1.0) -> Case:
    rng = np.random.default_rng(seed)
    return Case(stationary_joint(rng.dirichlet(np.full(n, concentration), size=n)), m)


def blocks(
    n: int,
    m: int,
    seed: int,
    stay: float = 0.0,
    steps_per_state: int = 30,
    unequal: bool = False,
    uneven: bool = False,
) -> Case:
    """Counts of one trajectory. Block-to-block rows are Dirichlet(1), mixed with ``stay``.

    With ``unequal``, block sizes span a factor of eight. With ``uneven``, so do the visits to the
    states of a block.
    """
    rng = np.random.default_rng(seed)
    truth = block_labels(n, m, rng, unequal)
    sizes = np.bincount(truth)
    phi = rng.dirichlet(np.ones(m), size=m) * sizes
    phi = (1 - stay) * phi / phi.sum(1, keepdims=True) + stay * np.eye(m)
    steps = steps_per_state * n
    # Draw each block's successors in bulk, so that the walk itself is one list look-up a step.
    visits = stationary_joint(phi).sum(1) * steps
    successors = [
        iter(rng.choice(m, int(1.3 * count) + 1000, p=row).tolist())
        for count, row in zip(visits, phi, strict=True)
    ]
    block = 0
    walk = np.array([block := next(successors[block]) for _ in range(steps + 1)], dtype=np.int16)
    states = np.empty(steps + 1, dtype=np.int32)
    order = np.split(np.argsort(walk, kind="stable"), np.bincount(walk, minlength=m).cumsum())
    for j in range(m):
        shares = 8 ** rng.random(sizes[j]) if uneven else np.ones(sizes[j])
        members = np.flatnonzero(truth == j)
        states[order[j]] = rng.choice(members, len(order[j]), p=shares / shares.sum())
    counts = scipy.sparse.csr_array((np.ones(steps), (states[:-1], states[1:])), shape=(n, n))
    return Case(counts, m, truth, counts=True)


def metastable(n: int, m: int, seed: int, **options: Any) -> Case:
    return blocks(n, m, seed, stay=0.5, **options)


def grid(side: int, m: int, seed: int) -> Case:
    """The lazy walk on a square lattice. A step off the edge stays put."""
    cells = np.random.default_rng(seed).permutation(side * side).reshape(side, side)
    padded = np.pad(cells, 1, mode="edge")
    moves = [padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]]
    targets = np.concatenate([*moves, cells], axis=None).astype(np.int32)
    sources = np.tile(cells.ravel(), 5).astype(np.int32)
    return Case(scipy.sparse.csr_array((np.ones(len(sources)), (sources, targets))), m)


def landscape(n: int, m: int, seed: int) -> Case:
    """100 Metropolis steps among random points of random energy. A few hold most of the weight."""
    rng = np.random.default_rng(seed)
    points, energy = rng.random((n, 6)), 3 * rng.standard_normal(n)
    nearest = KDTree(points).query(points, 6)[1][:, 1:]
    linked = np.zeros((n, n), bool)
    linked[np.arange(n)[:, None], nearest] = True
    linked |= linked.T
    step = linked * np.exp((energy[:, None] - energy).clip(max=0)) / linked.sum(1).max()
    step += np.diag(1 - step.sum(1))
    weights = np.exp(-energy) / np.exp(-energy).sum()
    return Case(weights[:, None] * np.linalg.matrix_power(step, 100), m)


def hubs(n: int, m: int, seed: int, degree: int = 10, tail: float = 1.5) -> Case:
    """The walk on a block graph whose degrees follow Pareto's law. 70% of links stay in a block."""
    rng = np.random.default_rng(seed)
    block, pull = block_labels(n, m, rng), 1 + rng.pareto(tail, n)
    sources = np.r_[np.arange(n), rng.choice(n, n * (degree // 2 - 1), p=pull / pull.sum())]
    targets = rng.choice(n, len(sources), p=pull / pull.sum())
    for j in range(m):
        stay = (block[sources] == j) & (rng.random(len(sources)) < 0.7)
        targets[stay] = rng.choice(n, stay.sum(), p=pull * (block == j) / pull[block == j].sum())
    ends = sources.astype(np.int32), targets.astype(np.int32)
    links = scipy.sparse.csr_array((np.ones(len(sources)), ends), shape=(n, n))
    return Case(links + links.T, m)


def load(path: Path) -> Case:
    """Read ``n_groups``, ``kind``, and a dense ``matrix`` or the arrays of a CSR matrix."""
    with np.load(path) as file:
        if "matrix" in file:
            joint = file["matrix"].astype(float)
        else:
            arrays = (file["data"].astype(float), file["indices"], file["indptr"])
            joint = scipy.sparse.csr_array(arrays, shape=tuple(file["shape"]))
        if "probabilities" in str(file["kind"]):
            joint = joint / joint.sum(1, keepdims=True)
            # Rows keep equal weights where a state absorbs all the stationary weight.
            joint = joint if (np.diag(joint) == 1).any() else stationary_joint(joint)
        return Case(joint, int(file["n_groups"]))
