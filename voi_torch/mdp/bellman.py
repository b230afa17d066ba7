"""Policy evaluation and policy iteration, on float64 NumPy arrays.

A model is a matrix ``[n * A, n]`` of the probabilities of moving on without terminating, with
rewards ``[n * A]``; or the same with any number of pairs for each state. No one method suits every
model, so evaluation starts with the cheapest and moves on when it sees slow progress.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from voi_torch.chains.linear import Csr, Envelope, Operator, bicgstab, entry_rows

type Matrix = sp.csr_array | np.ndarray

_ROUNDING = 16 * np.finfo(np.float64).eps
_DIRECT_STATES = 64  # Up to here one dense solve costs less than a few iterations.
_SMALL_STATES = 800  # Up to here a round's overhead is worth many backups.
_BURST = 24  # Backups in a row, where they are cheap.
_PATIENCE = 40


class Segments(NamedTuple):
    """Where each state's pairs begin and the last one's end, ``[n + 1]``.

    Attributes:
        width: The number of pairs of every state, if it is the same for all.
    """

    bounds: np.ndarray
    width: int | None

    def maxima(self, q: np.ndarray) -> np.ndarray:
        """Return the largest of each state's entries."""
        if self.width is None:
            return np.maximum.reduceat(q, self.bounds[:-1])
        # NumPy is slow to reduce a short inner axis.
        return np.maximum.reduce(np.asfortranarray(q.reshape(-1, self.width)), axis=1)

    def greedy(self, q: np.ndarray) -> np.ndarray:
        """Return the first of each state's pairs with the largest entry."""
        if self.width is not None:
            return q.reshape(-1, self.width).argmax(axis=1) + self.bounds[:-1]
        best = np.flatnonzero(q == self.maxima(q).repeat(np.diff(self.bounds)))
        return best[best.searchsorted(self.bounds[:-1])]


def _is_deterministic(matrix: Csr | Matrix) -> bool:
    if isinstance(matrix, np.ndarray) or len(matrix.data) >= len(matrix.indptr):
        return False
    return (matrix.indptr[1:] - matrix.indptr[:-1]).max() <= 1


def _store(matrix: Csr | Matrix, n: int) -> Matrix:
    """Return a matrix over ``n`` states as a SciPy array, or dense if its solves will be."""
    if isinstance(matrix, np.ndarray):
        return matrix
    if n <= _DIRECT_STATES and len(matrix.indptr) * n < 2**21 and not _is_deterministic(matrix):
        cells = entry_rows(matrix) * np.int64(n) + matrix.indices
        return np.bincount(cells, matrix.data, (len(matrix.indptr) - 1) * n).reshape(-1, n)
    return matrix.to_scipy() if isinstance(matrix, Csr) else matrix


def _successors(matrix: sp.csr_array, discount: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's one successor and its discounted probability, which may be 0."""
    moves = matrix.indptr[1:] > matrix.indptr[:-1]
    successor, factor = np.zeros(len(moves), dtype=np.intp), np.zeros(len(moves))
    successor[moves], factor[moves] = matrix.indices, discount * matrix.data
    return successor, factor


def _look_ahead(matrix: Matrix, rewards: np.ndarray, discount: float) -> Operator:
    """Return the map from values ``[n]`` to action values in the shape of ``rewards``."""
    if not _is_deterministic(matrix):
        return lambda values: rewards + (matrix @ (discount * values)).reshape(rewards.shape)
    # A gather is faster than a sparse product, and can store the actions apart, as backups need.
    successor, factor, paid = (
        table.reshape(rewards.shape).T.copy() for table in (*_successors(matrix, discount), rewards)
    )

    def gather(values: np.ndarray) -> np.ndarray:
        q = values.take(successor, mode="wrap")
        q *= factor
        q += paid
        return q.T

    return gather


def _back_up(
    look_ahead: Operator, segments: Segments, values: np.ndarray, times: int
) -> np.ndarray:
    """Run steps of value iteration, or fewer if the values stop changing."""
    for _ in range(times):
        previous, values = values, segments.maxima(look_ahead(values))
        if values.tobytes() == previous.tobytes():
            break
    return values


def _follow(chain: sp.csr_array, rewards: np.ndarray, discount: float) -> np.ndarray:
    """Evaluate a chain with at most one successor a state, doubling the horizon at each step."""
    successor, factor = _successors(chain, discount)
    values = rewards.copy()
    while factor.max() > 1e-17:
        values += factor * values.take(successor)
        factor *= factor.take(successor)
        successor = successor.take(successor)
    return values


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
        if _is_deterministic(chain):
            return _follow(chain, rewards, self.discount)
        if len(rewards) <= _DIRECT_STATES:
            return self._directly(chain, rewards)
        values, self.mixes_fast = self._iterate(chain, rewards, values, tolerance)
        if self.mixes_fast or not exact:
            return values
        system = (lambda v: v - chain @ (self.discount * v), rewards)
        steps = len(rewards) // 30 if isinstance(chain, np.ndarray) else self.krylov_steps or 60
        values, solved = bicgstab(*system, values, tolerance, steps)
        if not (solved or self.krylov_steps or isinstance(chain, np.ndarray)):
            # Spend as much on iterating as a factorisation would cost.
            self.krylov_steps = 60 + Envelope(chain).steps
            values, solved = bicgstab(*system, values, tolerance, self.krylov_steps)
        return values if solved else self._directly(chain, rewards)

    def _iterate(
        self, chain: Matrix, rewards: np.ndarray, values: np.ndarray, tolerance: float
    ) -> tuple[np.ndarray, bool]:
        """Step along the chain a few times, and say if that was enough."""
        for times in range(2, 8):  # On a small chain a check costs as much as a step.
            for _ in range(times):
                previous, values = values, chain @ (self.discount * values)
                values += rewards
            change = values - previous
            low, high = change.min(), change.max()
            size = max(high, -low) if self.terminates else (high - low) / 2
            if size <= tolerance:
                if not self.terminates:
                    # What is left of the change is a constant, whose future sum is known.
                    values += (high + low) / 2 * self.discount / (1 - self.discount)
                return values, True
        return values, False

    def _directly(self, chain: Matrix, rewards: np.ndarray) -> np.ndarray:
        if isinstance(chain, np.ndarray):
            return np.linalg.solve(np.eye(len(rewards)) - self.discount * chain, rewards)
        system = sp.eye_array(len(rewards), format="csr") - self.discount * chain
        return Envelope(chain).factorize(system)(rewards, False)


def _residual_limit(values: np.ndarray, discount: float, tolerance: float) -> float:
    """Return the Bellman residual below which the relative error is at most ``tolerance``."""
    if not (largest := np.abs(values).max()) < 1e150:
        raise ValueError("The values are so large that they overflow. Scale the rewards down.")
    # The floor lets values that should be 0 get there from a warm start.
    return max(tolerance * (1 - discount), _ROUNDING) * max(largest, 1e-100)


def evaluate_chain(
    chain: Csr | Matrix, rewards: np.ndarray, discount: float, terminates: bool, tolerance: float
) -> np.ndarray:
    """Return the values ``[n]`` of a chain ``[n, n]`` that pays ``rewards``."""
    chain = _store(chain, len(rewards))
    evaluate, values = Evaluator(discount, terminates), rewards
    for _ in range(10):
        limit = _residual_limit(values, discount, tolerance)
        residual = np.abs(rewards + chain @ (discount * values) - values).max()
        if residual <= limit:
            break
        # The size of the values sets the limit, and only a rough pass reveals it.
        target = max(limit / 2, 1e-3 * residual if values is rewards else 0.0)
        values = evaluate(chain, rewards, values, target, exact=True)
    return values.copy()


def optimal_q_values(
    matrix: Csr | Matrix,
    rewards: np.ndarray,
    discount: float,
    terminates: bool,
    start: np.ndarray | None,
    tolerance: float,
    segments: Segments | None = None,
) -> np.ndarray:
    """Return the optimal action values, by policy iteration with rough evaluations.

    They have the shape of ``rewards``: ``[n, A]``, or ``[P]`` with ``segments``.
    """
    shape = rewards.shape
    if segments is None:
        segments = Segments(np.arange(0, rewards.size + 1, shape[1]), shape[1])
    n = len(segments.bounds) - 1
    rewards = rewards if segments.width is None else rewards.reshape(n, segments.width)
    small_and_sparse = n <= _SMALL_STATES and not isinstance(matrix, np.ndarray)
    matrix = _store(matrix, n)
    look_ahead, evaluate = _look_ahead(matrix, rewards, discount), Evaluator(discount, terminates)
    values = np.zeros(n) if start is None else start
    deterministic = _is_deterministic(matrix)
    if deterministic or (start is None and terminates and small_and_sparse):
        values = _back_up(look_ahead, segments, values, _BURST)
    chain: Matrix | None = None
    highest, idle = -math.inf, 0
    policy, least, stalls = None, math.inf, 0
    for _ in range(1000 + n):
        q = np.ascontiguousarray(look_ahead(values)) if values.any() else rewards.copy()
        greedy = segments.greedy(q)
        best = q.take(greedy)
        residual = np.abs(best - values).max()
        limit = _residual_limit(best, discount, tolerance)
        if residual <= limit:
            return q.reshape(shape)
        if stalls > _PATIENCE:
            # Each exact round raises the values, until only rounding tells the policies apart.
            idle = 0 if values.sum() > highest else idle + 1
            highest = max(highest, values.sum())
            if idle == 10:
                return q.reshape(shape)
        settled = policy is not None and (best - q.take(policy)).max() <= limit / 2
        rough = not settled
        if rough:
            if isinstance(chain, np.ndarray):
                changed = (greedy != policy).nonzero()[0]
                chain[changed] = matrix[greedy[changed]]
                rough = len(changed) > n / 4  # Another round would cost more than precision does.
            else:
                chain = matrix[greedy]
            policy = greedy
        assert policy is not None and chain is not None
        stalls = 0 if residual < 0.5 * least else stalls + 1
        least = min(least, residual)
        # Rough evaluations can cycle. Exact ones cannot, so they take over when progress stops.
        target = max(limit / 4, 0.02 * residual * (rough and stalls < _PATIENCE))
        exact = settled or stalls % 8 == 7 or stalls >= _PATIENCE
        values = evaluate(chain, rewards.take(policy), best, target, exact)
        if not settled and (deterministic or not evaluate.mixes_fast):
            # Without chance, news of a reward travels one step a backup, however well policies
            # are evaluated.
            values = _back_up(look_ahead, segments, values, _BURST if deterministic else 2)
    raise RuntimeError("Policy iteration did not converge. Lower the discount.")
