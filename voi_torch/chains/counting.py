"""Count the transitions in trajectories."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.chains.states import read_count, read_states
from voi_torch.chains.validation import MAX_STATES

_DENSE_BY_DEFAULT = 2048
_MAX_DENSE = 2**15
_CHUNK = 2**16


@plain_tensors()
def count_transitions(
    trajectories: Any, n_states: int | None = None, lag: int = 1, *, sparse: bool | None = None
) -> Tensor:
    """Count how often each state is followed, ``lag`` steps later, by each other.

    Args:
        trajectories: One sequence of states, or several: a list of any lengths, or an array with
            time on its last axis. No transition is counted from one into the next.
        n_states: By default the largest state plus 1.
        lag: Every pair of steps this far apart is counted.
        sparse: Whether to return a sparse COO tensor. By default, above 2,048 states.

    Returns:
        int64 counts ``[n, n]``, with row = from.
    """
    lag = read_count(lag, "lag", 1)
    limit = MAX_STATES if n_states is None else read_count(n_states, "n_states", 1, MAX_STATES)
    if not isinstance(trajectories, np.ndarray | Tensor):
        trajectories = list(trajectories)
    several = isinstance(trajectories, list) and trajectories and np.ndim(trajectories[0]) > 0
    first = trajectories[0] if several else trajectories
    device = first.device if isinstance(first, Tensor) else torch.device("cpu")
    if several:
        parts = [read_states(x, f"trajectories[{i}]", limit) for i, x in enumerate(trajectories)]
    else:
        parts = [read_states(trajectories, "trajectories", limit)]
    for part in parts:
        if part.ndim == 0 or (part.ndim > 1 and part.shape[-1] == 1 and part.size > 1):
            raise ValueError(
                f"A trajectory has shape {part.shape}. Put time on the last axis: flatten a column."
            )
    if n_states is None and not any(part.size for part in parts):
        raise ValueError("The trajectories are empty. Pass some states, or n_states.")
    n = max(int(part.max(initial=0)) for part in parts) + 1 if n_states is None else limit
    sparse = n > _DENSE_BY_DEFAULT if sparse is None else sparse
    if not sparse and n > _MAX_DENSE:
        raise ValueError(f"Dense counts are limited to {_MAX_DENSE:,} states. Pass sparse=True.")

    cells = _cells(parts, n, lag)
    if n * n <= min(len(cells), _DENSE_BY_DEFAULT**2) or not sparse:
        table = np.zeros(n * n, dtype=np.int64)
        np.add.at(table, cells, 1)
        counts = torch.from_numpy(table).view(n, n).to(device)
        return counts.to_sparse() if sparse else counts
    cells.sort()
    is_last = np.ones(len(cells), dtype=bool)
    np.not_equal(cells[1:], cells[:-1], out=is_last[:-1])
    ends = is_last.nonzero()[0]
    distinct, indices = cells.take(ends), np.empty((2, len(ends)), dtype=np.int64)
    np.floor_divide(distinct, n, out=indices[0])
    np.subtract(distinct, indices[0] * n, out=indices[1])
    return torch.sparse_coo_tensor(
        torch.from_numpy(indices),
        torch.from_numpy(np.diff(ends, prepend=-1)),
        (n, n),
        device=device,
        is_coalesced=True,
        check_invariants=False,
    )


def _cells(parts: list[np.ndarray], n: int, lag: int) -> np.ndarray:
    """Return ``source * n + target`` for every transition."""
    pairs = [(part[..., :-lag].ravel(), part[..., lag:].ravel()) for part in parts]
    size = sum(len(sources) for sources, _ in pairs)
    cells, done = np.empty(size, dtype=np.int32 if n * n < 2**31 else np.int64), 0
    for sources, targets in pairs:
        for start in range(0, len(sources), _CHUNK):  # Temporaries of this size stay in cache.
            chunk = sources[start : start + _CHUNK] * n
            chunk += targets[start : start + _CHUNK]
            cells[done : done + len(chunk)] = chunk
            done += len(chunk)
    return cells
