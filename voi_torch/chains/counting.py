"""Count the transitions in trajectories."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.chains.ends import find_ends
from voi_torch.chains.journeys import number_journeys, split_journeys
from voi_torch.chains.names import read_names
from voi_torch.chains.states import read_count
from voi_torch.chains.tables import Named, with_names
from voi_torch.chains.validation import MAX_STATES, read_links, read_table

_DENSE_BY_DEFAULT = 2048
_MAX_DENSE = 2**15
_CHUNK = 2**16


@plain_tensors()
def count_transitions(
    trajectories: Any,
    n_states: int | None = None,
    lag: int = 1,
    *,
    sparse: bool | None = None,
    states: Any = None,
) -> Tensor | Named:
    """Count how often each state is followed, ``lag`` steps later, by each other.

    Args:
        trajectories: One sequence of states, or several: a list, dict or Series of any lengths, a
            grouped column, or an array with time on its last axis. No transition is counted from
            one into the next. States are whole numbers from 0, or names such as strings.
        n_states: For numbered states. By default the largest plus 1.
        lag: Every pair of steps this far apart is counted. Overlapping pairs repeat the same
            evidence, so the counts are scaled to total the number that fit without overlap. A
            journey stays at its last state if that is an end: often reached and never left.
        sparse: Whether to return a sparse COO tensor. By default, above 2,048 states.
        states: All the names, in the order wanted. By default those seen, sorted. This is also the
            way to use numbers or tuples as names.

    Returns:
        Counts ``[n, n]``, with row = from: int64 at a lag of 1, and otherwise float64. They come in
        a ``Named`` if the states have names.
    """
    lag = read_count(lag, "lag", 1)
    limit = MAX_STATES if n_states is None else read_count(n_states, "n_states", 1, MAX_STATES)
    states = None if states is None else read_names(states, "states")
    journeys = split_journeys(trajectories, states or ())
    first = next(iter(journeys.values()), None)
    device = first.device if isinstance(first, Tensor) else torch.device("cpu")
    parts, states = number_journeys(journeys, states, limit)
    for part in parts:
        if part.ndim == 0 or (part.ndim > 1 and part.shape[-1] == 1 and part.size > 1):
            raise ValueError(
                f"A trajectory has shape {part.shape}. Put time on the last axis: flatten a column."
            )
    if not (n_states or states or any(part.size for part in parts)):
        raise ValueError("The trajectories are empty. Pass some states, or n_states.")
    if states is None:
        states = range(n_states or max(int(part.max(initial=0)) for part in parts) + 1)
    n = len(states)
    if n_states not in (None, n):
        raise ValueError(f"n_states is {n_states}, but {n} states have names. Pass states instead.")
    sparse = n > _DENSE_BY_DEFAULT if sparse is None else sparse
    if not sparse and n > _MAX_DENSE:
        raise ValueError(f"Dense counts are limited to {_MAX_DENSE:,} states. Pass sparse=True.")
    if lag > 1:
        return with_names(_count_windows(parts, n, lag, sparse).to(device), states)
    return with_names(_tally([(part, 1) for part in parts], n, sparse).to(device), states)


@plain_tensors()
def from_counts(counts: Any) -> Tensor | Named:
    """Return the chain that counts estimate, ``[..., n, n]``. A state never left absorbs."""
    chain = read_links(counts)
    return chain._replace(rows=chain.rows.walk()).matrix()


def _tally(spans: list[tuple[np.ndarray, int]], n: int, sparse: bool) -> Tensor:
    """Count the pairs of steps in each array of journeys, at the lag that comes with it."""
    cells = _cells(spans, n)
    if n * n <= min(len(cells), _DENSE_BY_DEFAULT**2) or not sparse:
        table = np.zeros(n * n, dtype=np.int64)
        np.add.at(table, cells, 1)
        counts = torch.from_numpy(table).view(n, n)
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
        device="cpu",
        is_coalesced=True,
        check_invariants=False,
    )


def _count_windows(parts: list[np.ndarray], n: int, lag: int, sparse: bool) -> Tensor:
    """Count all the windows, and scale them to the number that fit without overlap."""
    steps = _tally([(part, 1) for part in parts], n, sparse=True)
    ends = find_ends(read_table(steps, "The counts")[0])[0].numpy()
    spans = [span for part in parts for span in _stay_at_ends(part, lag, ends)]
    counts = _tally(spans, n, sparse).double()
    n_disjoint = sum(part[..., width::width].size for part, width in spans)
    entries = counts.values() if sparse else counts
    if (n_windows := float(entries.sum())) > 1:
        # A table that sums to 1 would be read as exact probabilities.
        entries *= max(n_disjoint, 2) / n_windows
    return counts


def _stay_at_ends(part: np.ndarray, lag: int, ends: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Extend the journeys that reach an end, so that their last steps start windows too."""
    if part.shape[-1] < 2 or not (ended := ends[part[..., -1]]).any():
        return [(part, lag)]
    width = min(lag, part.shape[-1] - 1)  # Any longer window lands on the end as well.
    done = part[ended]
    return [(part[~ended], lag), (np.hstack((done, done[:, -1:].repeat(width - 1, 1))), width)]


def _cells(spans: list[tuple[np.ndarray, int]], n: int) -> np.ndarray:
    """Return ``source * n + target`` for every transition."""
    pairs = [(part[..., :-lag].ravel(), part[..., lag:].ravel()) for part, lag in spans]
    size = sum(len(sources) for sources, _ in pairs)
    cells, done = np.empty(size, dtype=np.int32 if n * n < 2**31 else np.int64), 0
    for sources, targets in pairs:
        for start in range(0, len(sources), _CHUNK):  # Temporaries of this size stay in cache.
            chunk = sources[start : start + _CHUNK] * n
            chunk += targets[start : start + _CHUNK]
            cells[done : done + len(chunk)] = chunk
            done += len(chunk)
    return cells
