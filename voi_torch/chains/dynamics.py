"""Where a chain goes: n-step transitions, distributions over time, and paths."""

from bisect import bisect_right
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.chains.linear import entry_rows
from voi_torch.chains.names import is_named, locate
from voi_torch.chains.rows import Rows, SparseRows
from voi_torch.chains.states import read_count
from voi_torch.chains.tables import Named
from voi_torch.chains.validation import order_weights, read_chain, read_table, read_weights

_MAX_POWER_ENTRIES = 2**28
_FEW_PATHS = 16


def _multiply(a: Any, b: Any) -> Any:
    """Multiply stochastic matrices, removing the rounding error that powers would amplify."""
    if isinstance(a, Tensor):
        product = a @ b
        return product.div_(product.sum(-1, keepdim=True))
    lengths = np.bincount(entry_rows(a), np.diff(b.indptr).take(a.indices))
    if lengths.clip(max=b.shape[1]).sum() > _MAX_POWER_ENTRIES:
        raise ValueError(
            f"This power could have over {_MAX_POWER_ENTRIES:,} entries. "
            "Use evolve() to follow the starting states that you need."
        )
    product = a @ b
    product.data /= product.sum(axis=1).take(entry_rows(product))
    return product


def matrix_power(matrix: Any, steps: int) -> Any:
    """Raise a dense or SciPy stochastic matrix to a power of at least 1, by squaring."""
    result = matrix
    for bit in bin(steps)[3:]:
        result = _multiply(result, result)
        if bit == "1":
            result = _multiply(result, matrix)
    return result


@plain_tensors()
def n_step(transitions: Any, steps: int) -> Tensor | Named:
    """Return the transition matrix of ``steps`` steps, ``[..., n, n]``: sparse COO for sparse."""
    chain, steps = read_chain(transitions), read_count(steps, "steps")
    rows = chain.rows
    if steps == 0:
        power = rows.with_values(torch.zeros_like(rows.values)).walk()
    elif isinstance(rows, SparseRows):
        power = read_table(matrix_power(rows.to_scipy(), steps), "The power")[0].to_device(
            rows.device
        )
    else:
        power = rows.with_values(matrix_power(rows.values, steps))
    return chain._replace(rows=power).matrix()


@plain_tensors()
def evolve(transitions: Any, distribution: Any, steps: int = 1) -> Tensor:
    """Return the distribution over states after ``steps`` steps, ``[..., n]``.

    ``distribution`` is ``[n]`` or ``[..., n]``: one for each chain, or several for one chain.
    """
    rows, batch_shape, states = read_chain(transitions)
    steps, (batch, n, _) = read_count(steps, "steps"), rows.shape
    start = order_weights(distribution, states, "distribution")
    shape = batch_shape or start.shape[:-1]
    columns = read_weights(start, rows, shape, "distribution", states).reshape(batch, -1, n).mT
    # A step is bound by memory and call overhead, and a squaring by far quicker arithmetic.
    stepping = steps * (columns.shape[-1] * batch * rows.n_entries + 10_000)
    if steps and n <= 8192 and stepping > steps.bit_length() * (batch * n**3 / 10 + 20_000):
        dense = rows.values
        if isinstance(rows, SparseRows):
            dense = torch.from_numpy(rows.to_scipy().toarray()).to(rows.device).unsqueeze(0)
        columns = matrix_power(dense, steps).mT @ columns
    else:
        for _ in range(steps):
            columns = rows.rmatmul(columns)
    return (columns / columns.sum(1, keepdim=True)).mT.reshape(*shape, n)


def look_up(rows: Rows, members: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Return the entries at these indices, which broadcast together. Sparse rows are one chain."""
    if not isinstance(rows, SparseRows):
        return rows.values[members, sources, targets]
    n = rows.shape[2]
    stored, wanted = rows.row_indices.long() * n + rows.indices, sources.long() * n + targets
    at = torch.searchsorted(stored, wanted.contiguous()).clamp_(max=len(stored) - 1)
    return rows.values[at] * (stored[at] == wanted)


@plain_tensors()
def path_probability(
    transitions: Any, path: Any, initial: Any = None, *, log: bool = False
) -> Tensor:
    """Return the probability of following ``path``, given its first state.

    Args:
        transitions: ``[..., n, n]``.
        path: States ``[..., T]``. The leading axes broadcast against the batch.
        initial: The distribution of the first state, whose probability is then included.
        log: Return the logarithm, which does not underflow on long paths.
    """
    rows, batch_shape, names = read_chain(transitions)
    states = torch.tensor(locate(path, names, "path").copy(), device=rows.device)
    if states.ndim == 0 or states.shape[-1] == 0:
        raise ValueError("path must be a sequence of at least one state.")
    broadcast_batches(batch_shape, states.shape[:-1], "path")
    members = torch.arange(rows.shape[0], device=rows.device).reshape(*batch_shape, 1)
    logs = look_up(rows, members, states[..., :-1], states[..., 1:]).double().log().sum(-1)
    if initial is not None:
        first = read_weights(initial, rows, batch_shape, "initial", names)[members, states[..., :1]]
        logs += first.squeeze(-1).log()
    return (logs if log else logs.exp()).to(rows.dtype)


def broadcast_batches(batch_shape: torch.Size, other: torch.Size, name: str) -> torch.Size:
    """Return the common batch shape of the chains and of another argument."""
    try:
        return torch.Size(np.broadcast_shapes(batch_shape, other))
    except ValueError:
        raise ValueError(
            f"{name} has batch shape {tuple(other)}, but the chains have {tuple(batch_shape)}. "
            "Pass one for all chains, or one for each."
        ) from None


@plain_tensors()
def sample(
    transitions: Any,
    steps: int,
    start: Any = None,
    *,
    initial: Any = None,
    n_paths: int | None = None,
    seed: int | None = None,
) -> Tensor | np.ndarray:
    """Simulate the chain, and return its states ``[..., steps + 1]``, the first included.

    States that have names come as a NumPy array of those names.

    Args:
        transitions: ``[..., n, n]``.
        steps: The number of transitions.
        start: The first state: one, or one for each path. By default it is drawn from ``initial``.
        initial: The distribution of the first state, ``[n]`` or ``[..., n]``. Uniform by default.
        n_paths: Simulate this many paths of each chain, giving ``[..., n_paths, steps + 1]``.
        seed: Makes the result repeatable. Global random state is never used.
    """
    rows, batch_shape, states = read_chain(transitions)
    steps, (batch, n, _) = read_count(steps, "steps"), rows.shape
    shape = torch.Size(
        [*batch_shape, *([] if n_paths is None else [read_count(n_paths, "n_paths")])]
    )
    members = np.arange(batch).reshape(batch_shape if n_paths is None else (*batch_shape, 1))
    generator = np.random.default_rng(seed)
    if start is None:
        weights = read_weights(
            np.ones(n) if initial is None else initial, rows, batch_shape, "initial", states
        )
        choose = _Sampler(sp.csr_array(weights.cpu().numpy()))
        first = choose.step(np.broadcast_to(members, shape), generator.random(shape))
    elif initial is None:
        first = locate(start, states, "start")
        shape = broadcast_batches(shape, torch.Size(first.shape), "start")
    else:
        raise ValueError("Pass either start (a state) or initial (a distribution), not both.")
    offsets = np.broadcast_to(members * n, shape)
    paths = _Sampler(rows.to_scipy()).walk((first + offsets).ravel(), steps, generator)
    paths -= offsets.reshape(-1, 1)
    if is_named(states):
        return np.fromiter(states, object, n).take(paths).reshape(*shape, steps + 1)
    return torch.from_numpy(paths).to(rows.device).reshape(*shape, steps + 1)


class _Sampler:
    """Draws columns from the rows of a sparse matrix, by inverting their cumulative sums."""

    def __init__(self, matrix: sp.csr_array) -> None:
        self.columns, self.last = matrix.indices, matrix.indptr[1:] - 1
        self.cumulative = matrix.data.cumsum(dtype=np.float64)
        self.below = np.append(0.0, self.cumulative[self.last[:-1]])
        self.total = self.cumulative[self.last] - self.below

    def step(self, states: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        at = self.cumulative.searchsorted(
            self.below[states] + uniform * self.total[states], "right"
        )
        return self.columns[np.minimum(at, self.last[states])]

    def walk(self, first: np.ndarray, steps: int, generator: np.random.Generator) -> np.ndarray:
        paths = np.empty((len(first), steps + 1), dtype=np.int64)
        paths[:, 0] = first
        if len(first) > _FEW_PATHS:
            for t in range(steps):
                paths[:, t + 1] = self.step(paths[:, t], generator.random(len(first)))
            return paths
        # For a few paths, a step in plain Python is far quicker than a call of NumPy.
        lowest = np.concatenate(([0], self.last[:-1] + 1), dtype=np.int64)
        cumulative, columns, below, total, low, last = (
            array.data
            for array in (self.cumulative, self.columns, self.below, self.total, lowest, self.last)
        )
        for path in paths:
            i = int(path[0])
            path[1:] = [
                i := columns[bisect_right(cumulative, below[i] + u * total[i], low[i], last[i])]
                for u in generator.random(steps).data
            ]
        return paths
