"""Policy evaluation and policy iteration, on float64 NumPy arrays.

A model is a matrix ``[n * A, n]`` of the probabilities of moving on without terminating, with
rewards ``[n, A]``. No one method suits every model, so evaluation starts with the cheapest and
moves on when it sees slow progress.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from voi_torch.chains.linear import Csr, Envelope, bicgstab, entry_rows

Matrix = Csr | np.ndarray

_ROUNDING = 16 * np.finfo(np.float64).eps
_DIRECT_STATES = 64  # Up to here one dense solve costs less than a few sweeps.
_SMALL_STATES = 800  # Up to here a round's overhead is worth many backups.
_PATIENCE = 40


def _look_ahead(
    matrix: Matrix, rewards: np.ndarray, discount: float, values: np.ndarray
) -> np.ndarray:
    """Return ``rewards + discount * matrix @ values``."""
    if isinstance(matrix, Csr):
        return matrix.add_product(discount * values, rewards.copy())
    return rewards + matrix @ (discount * values)


def _back_up(
    matrix: Matrix, rewards: np.ndarray, discount: float, values: np.ndarray, times: int
) -> np.ndarray:
    """Run steps of value iteration."""
    n_actions = rewards.shape[1]
    for _ in range(times):
        q = _look_ahead(matrix, rewards.ravel(), discount, values)
        if n_actions > 16:
            values = q.reshape(-1, n_actions).max(axis=1)
            continue
        values = q[::n_actions].copy()  # NumPy is slow to reduce a short last axis.
        for action in range(1, n_actions):
            np.maximum(values, q[action::n_actions], out=values)
    return values


def _is_deterministic(matrix: Csr) -> bool:
    indptr = matrix.indptr
    return len(matrix.data) < len(indptr) and (indptr[1:] - indptr[:-1]).max() <= 1


def _successors(matrix: Csr, discount: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's one successor and its discounted probability, which may be 0."""
    moves = matrix.indptr[1:] > matrix.indptr[:-1]
    successor, factor = np.zeros(len(moves), dtype=np.intp), np.zeros(len(moves))
    successor[moves], factor[moves] = matrix.indices, discount * matrix.data
    return successor, factor


def _follow(chain: Csr, rewards: np.ndarray, discount: float) -> np.ndarray:
    """Evaluate a chain with at most one successor a state, doubling the horizon at each step."""
    successor, factor = _successors(chain, discount)
    values = rewards.copy()
    while factor.max() > 1e-17:
        values += factor * values.take(successor)
        factor *= factor.take(successor)
        successor = successor.take(successor)
    return values


def _back_up_deterministic(
    matrix: Csr, rewards: np.ndarray, discount: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a burst of value iteration for a model with at most one successor a pair.

    There, news of a reward travels one step a backup, however well policies are evaluated.
    """
    n, n_actions = rewards.shape
    successor, factor, paid = (
        table.reshape(n, n_actions).T.copy() for table in (*_successors(matrix, discount), rewards)
    )

    def burst(values: np.ndarray) -> np.ndarray:
        for _ in range(8):
            for _ in range(3):
                previous, q = values, values.take(successor, mode="wrap")
                q *= factor
                q += paid
                values = np.maximum.reduce(q)
            if values.tobytes() == previous.tobytes():
                break
        return values

    return burst


def _gauss_seidel(
    chain: Csr, rewards: np.ndarray, discount: float, order: np.ndarray
) -> tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], np.ndarray]:
    """Return a sweep ``(source, values) -> values`` over the states in ``order``, and its source.

    Both vectors are in that order. Self-loops are solved exactly.
    """
    n = len(order)
    rank = np.empty(n, dtype=chain.indptr.dtype)
    rank[order] = np.arange(n, dtype=rank.dtype)
    rows = chain.take(order)
    lengths = rows.indptr[1:] - rows.indptr[:-1]
    columns, owners = rank.take(rows.indices), entry_rows(rows)
    loops = (columns == owners).nonzero()[0]
    scale = 1 / (1 - discount * np.bincount(owners.take(loops), rows.data.take(loops), n))
    data = rows.data * (discount * scale).repeat(lengths)
    data[loops] = 0.0
    # One buffer holds the new values, then the old. A row reads new values of earlier states.
    columns += (columns > owners) * rank.dtype.type(n)
    step = Csr(rows.indptr, columns, data, 2 * n)

    def sweep(source: np.ndarray, values: np.ndarray) -> np.ndarray:
        buffer = np.concatenate((source, values))
        return step.add_product(buffer, buffer[:n])

    return sweep, rewards.take(order) * scale


class Evaluator:
    """Solves ``v = r + discount * P v`` for a run of similar chains, remembering what was slow."""

    def __init__(self, discount: float, terminates: bool) -> None:
        self.discount, self.terminates = discount, terminates
        self.mixes_fast = True
        self.krylov_steps: int | None = None

    def __call__(
        self, chain: Matrix, rewards: np.ndarray, values: np.ndarray, tolerance: float, exact: bool
    ) -> np.ndarray:
        """Improve ``values`` until the residual is below ``tolerance``.

        Unless ``exact``, stop early where progress is costly.
        """
        n = len(rewards)
        if n <= _DIRECT_STATES:
            return self._directly(chain, rewards)
        if isinstance(chain, Csr) and _is_deterministic(chain):
            return _follow(chain, rewards, self.discount)
        if self.mixes_fast:
            iterated, self.mixes_fast = self._iterate(chain, rewards, values, tolerance)
            if self.mixes_fast:
                return iterated
        if isinstance(chain, Csr):
            return self._sweep(chain, rewards, values, tolerance, exact)
        values, solved = bicgstab(
            lambda v: v - chain @ (self.discount * v), rewards, values, tolerance, n // 30
        )
        return values if solved else self._directly(chain, rewards)

    def _iterate(
        self, chain: Matrix, rewards: np.ndarray, values: np.ndarray, tolerance: float
    ) -> tuple[np.ndarray, bool]:
        """Repeat the backup for as long as that converges quickly."""
        allowed = math.inf
        while True:
            updated = _look_ahead(chain, rewards, self.discount, values)
            change, values = updated - values, updated
            low, high = change.min(), change.max()
            size = max(high, -low) if self.terminates else (high - low) / 2
            if size <= tolerance:
                break
            if not size < allowed:
                return values, False
            allowed = min(0.8 * allowed, 1.2 * size)
        if not self.terminates:
            # What is left of the change is a constant, whose future sum is known.
            values += (high + low) / 2 * self.discount / (1 - self.discount)
        return values, True

    def _sweep(
        self, chain: Csr, rewards: np.ndarray, values: np.ndarray, tolerance: float, exact: bool
    ) -> np.ndarray:
        """Sweep from the best states to the worst, which is the way that value flows."""
        order = (-values).argsort()
        sweep, source = _gauss_seidel(chain, rewards, self.discount, order)
        ordered, size = values.take(order), math.inf
        for _ in range(8 if exact else 5):
            first = sweep(source, sweep(source, ordered))
            second = sweep(source, first)
            ordered = sweep(source, second)
            earlier, change = second - first, ordered - second
            last, size = size, np.abs(change).max()
            if size <= tolerance:
                break
            # Once a single slow mode is left, the remaining changes are a geometric series.
            rate = (change @ earlier) / max(earlier @ earlier, 1e-300)
            if np.abs(change - rate * earlier).max() < (1 - rate) * size:
                ordered += rate / (1 - rate) * change
            elif size > 0.8 * last:
                break
        if exact and size > tolerance:
            zeros = np.zeros(len(order))
            system = (lambda v: v - sweep(zeros, v), sweep(source, zeros))
            solved = False
            if self.krylov_steps is None:
                ordered, solved = bicgstab(*system, ordered, tolerance, 30)
            if not solved:
                if self.krylov_steps is None:
                    self.krylov_steps = Envelope(chain.to_scipy()).steps
                ordered, solved = bicgstab(*system, ordered, tolerance, 30 + self.krylov_steps)
            if not solved:
                return self._directly(chain, rewards)
        values = np.empty(len(order))
        values[order] = ordered
        return values

    def _directly(self, chain: Matrix, rewards: np.ndarray) -> np.ndarray:
        n = len(rewards)
        if isinstance(chain, Csr):
            if n > _DIRECT_STATES:
                matrix = chain.to_scipy()
                system = sp.eye_array(n, format="csr") - self.discount * matrix
                return Envelope(matrix).factorize(system)(rewards, False)
            cells = entry_rows(chain) * n + chain.indices
            chain = np.bincount(cells, chain.data, n * n).reshape(n, n)
        return np.linalg.solve(np.eye(n) - self.discount * chain, rewards)


def _residual_limit(values: np.ndarray, discount: float, tolerance: float) -> float:
    """Return the Bellman residual below which the relative error is at most ``tolerance``."""
    if not (largest := np.abs(values).max()) < 1e150:
        raise ValueError("The values are so large that they overflow. Scale the rewards down.")
    # The floor lets values that should be 0 get there from a warm start.
    return max(tolerance * (1 - discount), _ROUNDING) * max(largest, 1e-100)


def evaluate_chain(
    chain: Matrix, rewards: np.ndarray, discount: float, terminates: bool, tolerance: float
) -> np.ndarray:
    """Return the values ``[n]`` of a chain ``[n, n]`` that pays ``rewards``."""
    evaluate, values = Evaluator(discount, terminates), rewards
    for _ in range(10):
        limit = _residual_limit(values, discount, tolerance)
        residual = np.abs(_look_ahead(chain, rewards, discount, values) - values).max()
        if residual <= limit:
            break
        # The size of the values sets the limit, and only a rough pass reveals it.
        target = max(limit / 2, 1e-3 * residual if values is rewards else 0.0)
        values = evaluate(chain, rewards, values, target, exact=True)
    return values.copy()


def optimal_q_values(
    matrix: Matrix,
    rewards: np.ndarray,
    discount: float,
    terminates: bool,
    start: np.ndarray | None,
    tolerance: float,
) -> np.ndarray:
    """Return the optimal action values ``[n, A]``, by policy iteration with rough evaluations."""
    n, n_actions = rewards.shape
    flat, first = rewards.ravel(), np.arange(0, n * n_actions, n_actions)
    evaluate = Evaluator(discount, terminates)
    values = np.zeros(n) if start is None else start
    burst = None
    if isinstance(matrix, Csr) and _is_deterministic(matrix):
        burst = _back_up_deterministic(matrix, rewards, discount)
        values = burst(values)
    elif start is None and terminates and isinstance(matrix, Csr) and n <= _SMALL_STATES:
        values = _back_up(matrix, rewards, discount, values, 16)
    q = _look_ahead(matrix, flat, discount, values) if values.any() else flat.copy()
    chain: Matrix | None = None
    highest, idle = -math.inf, 0
    policy, least, stalls = None, math.inf, 0
    for _ in range(1000 + n):
        greedy = q.reshape(n, n_actions).argmax(axis=1) + first
        best = q.take(greedy)
        residual = np.abs(best - values).max()
        limit = _residual_limit(best, discount, tolerance)
        if residual <= limit:
            return q.reshape(n, n_actions)
        if stalls > _PATIENCE:
            # Each exact round raises the values, until only rounding tells the policies apart.
            idle = 0 if values.sum() > highest else idle + 1
            highest = max(highest, values.sum())
            if idle == 10:
                return q.reshape(n, n_actions)
        settled = policy is not None and (best - q.take(policy)).max() <= limit / 2
        rough = not settled
        if rough:
            if isinstance(matrix, Csr):
                chain = matrix.take(greedy)
            elif isinstance(chain, np.ndarray):
                changed = (greedy != policy).nonzero()[0]
                chain[changed] = matrix[greedy[changed]]
                rough = len(changed) > n / 4  # Another round would cost more than precision does.
            else:
                chain = matrix.take(greedy, axis=0)
            policy = greedy
        assert policy is not None and chain is not None
        stalls = 0 if residual < 0.5 * least else stalls + 1
        least = min(least, residual)
        # Rough evaluations can cycle. Exact ones cannot, so they take over when progress stops.
        target = max(limit / 4, 0.02 * residual * (rough and stalls < _PATIENCE))
        exact = settled or stalls % 8 == 7 or stalls >= _PATIENCE
        values = evaluate(chain, flat.take(policy), best, target, exact)
        if burst is not None and not settled:
            values = burst(values)
        elif not (evaluate.mixes_fast or settled):
            values = _back_up(matrix, rewards, discount, values, 2)
        q = _look_ahead(matrix, flat, discount, values)
    raise RuntimeError("Policy iteration did not converge. Lower the discount.")
