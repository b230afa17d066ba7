"""Choose a way to solve the balance equations of one large chain with no transient states.

Iteration is quick on chains that mix quickly, where factors would be dense. Factors stay sparse on
rings and grids, where iteration crawls. ``rates`` and ``roots`` are as in ``elimination``.
"""

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import LinearOperator, gmres

from voi_torch._runtime import warn
from voi_torch.chains.elimination import (
    censor,
    normalise,
    normalise_logs,
    solve_by_gth,
    solve_by_lu,
    solve_dense,
    without_loops,
)
from voi_torch.chains.linear import Envelope, bicgstab, entry_rows
from voi_torch.chains.structure import find_classes, search_from, sum_to_roots

DENSE_STATES = 200
_QUICK_STEPS = 48
CHEAP_FACTOR_STEPS = 500
MAX_STEPS = 5000
MAX_FACTOR_WORK = 3e10  # In steps times entries: a few minutes.
_WEAK_LINK = 1e-3
_STRIDE = 4


def solve_sparse(rates: sp.csr_array, roots: np.ndarray) -> np.ndarray:
    """Return the stationary distribution of each class, overwriting ``rates``."""
    n = len(roots)
    if n <= DENSE_STATES:
        dense = torch.from_numpy(rates.toarray()).unsqueeze(0)
        return solve_dense(dense, torch.from_numpy(roots).unsqueeze(0))[0].numpy()
    if not without_loops(rates).nnz:
        return np.ones(n)
    if (logs := reversible_logs(rates, roots)) is not None:
        return normalise_logs(logs, roots)
    if rates.nnz <= 2 * n and (mass := _solve_around_paths(rates, roots)) is not None:
        return mass
    mass, trusted = iterate(rates, roots, _QUICK_STEPS)
    if trusted:
        return mass
    envelope = Envelope(rates)
    if envelope.steps > CHEAP_FACTOR_STEPS:
        if (exact := _solve_around_paths(rates, roots)) is not None:
            return exact
        steps = min(envelope.steps, MAX_STEPS)
        blocks = _find_blocks(rates)
        if blocks.max() + 1 > np.count_nonzero(roots == np.arange(n)):
            mass, trusted = _aggregate_and_iterate(rates, roots, blocks, steps)
        else:
            mass, trusted = iterate(rates, roots, steps, mass)
        if trusted:
            return mass
        if envelope.steps * rates.nnz > MAX_FACTOR_WORK:
            warn(
                "The chain mixes too slowly to iterate and is too entangled to factorise, so its "
                "stationary distribution is approximate.",
                RuntimeWarning,
            )
            return mass
    # LU is most accurate when the root is visited often.
    heaviest = np.zeros(n)
    np.maximum.at(heaviest, roots, mass)
    best = np.arange(n)
    candidates = (mass == heaviest.take(roots)).nonzero()[0]
    best[roots[candidates]] = candidates
    exact = solve_by_lu(rates, best.take(roots), envelope)
    return solve_by_gth(rates, roots) if exact is None else exact


def _solve_around_paths(rates: sp.csr_array, roots: np.ndarray) -> np.ndarray | None:
    """Eliminate the states on paths and trees, if there are many, and solve for the rest."""
    core, kept, extend = censor(rates, only_cheap=True)
    if len(kept) > 0.99 * len(roots):
        return None
    with np.errstate(divide="ignore"):
        logs = np.log(solve_sparse(core, _roots_of(roots[kept])))
    return normalise_logs(extend(logs), roots)


def _roots_of(labels: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first[inverse]


def reversible_logs(rates: sp.csr_array, roots: np.ndarray) -> np.ndarray | None:
    """Add up log ratios of rates along a spanning forest, if detailed balance turns out to hold."""
    n = len(roots)
    if not np.array_equal(np.bincount(rates.indices, minlength=n), np.diff(rates.indptr)):
        return None
    rates.sort_indices()
    back = rates.T.tocsr()
    if not np.array_equal(back.indices, rates.indices):
        return None
    with np.errstate(over="ignore", divide="ignore"):
        rises = np.log(back.data / rates.data)
    if not np.isfinite(rises).all():
        return None
    parents = search_from(rates, (roots == np.arange(n)).nonzero()[0])
    sources = entry_rows(rates)
    tree = (rates.indices == parents.take(sources)).nonzero()[0]
    logs = sum_to_roots(parents, np.bincount(sources.take(tree), rises.take(tree), n))
    error = np.abs(logs.take(sources) - logs.take(rates.indices) - rises).max()
    return logs if error <= 1e-13 + 4e-15 * np.abs(logs).max() else None


class _Flows:
    """The balance equations, in terms of the flow out of each state."""

    def __init__(self, rates: sp.csr_array | np.ndarray, roots: np.ndarray) -> None:
        self.roots, self.inflow = roots, rates.T
        outflow = rates @ np.ones(len(roots))
        self.alone = (outflow == 0).nonzero()[0]
        outflow[self.alone] = 1.0
        self.stay = 1 / outflow
        self.sizes = np.bincount(roots).take(roots)

    def _class_means(self, x: np.ndarray) -> np.ndarray:
        if self.sizes[0] == len(x):
            return x.mean()
        return np.bincount(self.roots, x).take(self.roots) / self.sizes

    def settle(
        self, flow: np.ndarray, tolerance: float, steps: int, unit: np.ndarray | float = 1.0
    ) -> tuple[np.ndarray, bool]:
        """Iterate until the imbalance, measured in ``unit``, is relatively below ``tolerance``."""
        dense, scale = not sp.issparse(self.inflow), self.stay * unit

        def imbalance(x: np.ndarray) -> np.ndarray:
            moved = self.inflow @ (x * scale)
            if not dense:
                # Sparse chains have many fast, complex modes, on which BiCGSTAB stalls. A few more
                # steps of the chain remove them, and the mean of two powers damps every period.
                for _ in range(_STRIDE - 1):
                    before, moved = moved, self.inflow @ (moved * self.stay)
                moved = (moved + before) / 2
            net = x - moved / unit
            net[self.alone] = 0.0
            # Pinning each class's mean makes the system regular.
            return net + self._class_means(x)

        start, n = flow / unit, len(flow)
        pinned = np.broadcast_to(self._class_means(start), n)
        if dense:  # Products cost most here, and GMRES needs the fewest.
            system = LinearOperator((n, n), imbalance, dtype=np.float64)
            x, status = gmres(system, pinned, start, rtol=tolerance, restart=2 * steps, maxiter=1)
            return np.abs(x * unit), status == 0
        size = np.abs(start + pinned - imbalance(start)).max()
        x, solved = bicgstab(imbalance, pinned, start, tolerance * size, steps // _STRIDE)
        return np.abs(x * unit), solved

    def mass(self, flow: np.ndarray) -> np.ndarray:
        """Return probabilities. One more step makes the small ones right in relative terms."""
        flow = self.inflow @ (flow * self.stay)
        return normalise(np.maximum(flow, 1e-300) * self.stay, self.roots)


def _uneven(n: int) -> np.ndarray:
    """Return a start that gives every set of states a clearly wrong share."""
    return 1 / (np.random.default_rng(0).random(n) + 1e-3)


def follow_powers(chain: sp.csr_array | np.ndarray) -> np.ndarray | None:
    """Return the limit of a chain's powers if they reach one quickly, positive everywhere.

    Such a chain is primitive, so this needs no look at its graph. Others cost a few products.
    """
    n, inflow = chain.shape[0], chain.T

    def converge(x: np.ndarray, goal: np.ndarray | None, tolerance: float) -> np.ndarray | None:
        error, step = np.inf, 0
        while error > tolerance:
            before, x, last, step = x, inflow @ x, error, step + 1
            x /= x.sum()
            if not x.min() > 1e-200:
                return None
            relative = (before if goal is None else goal) / x - 1
            error = np.sqrt(relative @ relative / n)
            if step > 2 and error > max(0.6 * last, tolerance):
                return None
        return x

    mass = converge(np.full(n, 1 / n), None, 1e-13)
    # As in ``iterate``, a second start exposes nearly uncoupled parts.
    return mass if mass is not None and converge(_uneven(n), mass, 1e-6) is not None else None


def iterate(
    rates: sp.csr_array | np.ndarray, roots: np.ndarray, steps: int, guess: np.ndarray | None = None
) -> tuple[np.ndarray, bool]:
    """Return a Krylov solution, and whether it can be trusted.

    A small residual proves nothing, since mass that is wrongly shared between nearly uncoupled
    parts leaves none. A second, very uneven start must lead to the same answer. To retry
    after a failure pass its result as ``guess``: the second run is then more precise, which lets
    slower chains pass.
    """
    flows, n = _Flows(rates, roots), len(roots)
    flow, solved = flows.settle(np.ones(n) if guess is None else guess / flows.stay, 5e-14, steps)
    mass = flows.mass(flow)
    if not solved:
        return mass, False
    flow, solved = flows.settle(_uneven(n), 1e-10 if guess is None else 1e-12, steps)
    floor = 1e-2 / flows.sizes
    return mass, solved and bool((np.abs(flows.mass(flow) - mass) <= 1e-5 * (mass + floor)).all())


def _find_blocks(rates: sp.csr_array) -> np.ndarray:
    """Number the sets that only weak links leave. Other states join the set nearest downstream."""
    sources = entry_rows(rates)
    largest = np.zeros(rates.shape[0])
    np.maximum.at(largest, sources, rates.data)
    strong = rates.copy()
    strong.data[rates.data < _WEAK_LINK * largest.take(sources)] = 0
    strong.eliminate_zeros()
    first, closed = find_classes(strong)
    if not closed.all():
        _, _, nearest = dijkstra(
            strong.T,
            indices=closed.nonzero()[0],
            unweighted=True,
            min_only=True,
            return_predecessors=True,
        )
        first = first[nearest]
    return np.unique(first, return_inverse=True)[1]


def _aggregate_and_iterate(
    rates: sp.csr_array, roots: np.ndarray, blocks: np.ndarray, steps: int
) -> tuple[np.ndarray, bool]:
    """Alternate iteration, which shapes each block, with the exact chain between the blocks."""
    flows, n, k = _Flows(rates, roots), len(roots), blocks.max() + 1
    members = sp.csr_array((np.ones(n), blocks, np.arange(n + 1)), shape=(n, k))
    into_blocks, block_roots = rates @ members, np.empty(k, dtype=np.int64)
    block_roots[blocks] = roots
    mass, sizes = flows.stay, np.bincount(blocks)
    for turn in range(20):
        flow = mass / flows.stay
        unit = (np.bincount(blocks, flow) / sizes).take(blocks)
        tolerance = max(1e-3 ** (turn + 1), 1e-13)
        flow, solved = flows.settle(flow, tolerance, steps, unit)
        shape = normalise(flows.mass(flow), blocks)
        between = (members.T @ (sp.diags_array(shape) @ into_blocks)).tocsr()
        shares = np.maximum(solve_sparse(between, _roots_of(block_roots)), 1e-250)
        change = np.abs(np.bincount(blocks, mass) / shares - 1).max()
        mass = shape * shares.take(blocks)
        if not solved or (tolerance < 1e-12 and change < 1e-9):
            return mass, solved
    return mass, False
