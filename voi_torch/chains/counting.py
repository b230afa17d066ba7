"""Count the transitions in trajectories."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.chains.ends import find_ends
from voi_torch.chains.journeys import GAP, number_journeys, split_journeys
from voi_torch.chains.names import read_names
from voi_torch.chains.states import read_count
from voi_torch.chains.tables import Named, with_names
from voi_torch.chains.validation import MAX_STATES, read_counts, read_table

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
    skip_missing: bool = False,
) -> Tensor | Named:
    """Count how often each state is followed, ``lag`` steps later, by each other.

    Args:
        trajectories: One sequence of states, or several: a list, dict or Series of any lengths, a
            grouped column, or an array with time on its last axis. No transition is counted from
            one into the next. Whole numbers in lists, arrays and tensors are positions from 0.
            Any other value is a label, and so is every value in a pandas object.
        n_states: The number of positions, by default the largest plus 1. It makes the numbers in
            pandas objects positions too.
        lag: Every pair of steps this far apart is counted. Overlapping pairs repeat the same
            evidence, so the counts are scaled to total the number that fit without overlap. A
            journey stays at its last state if that is an end: often reached and never left.
        sparse: Whether to return a sparse COO tensor. By default, above 2,048 states.
        states: All the labels, in the order wanted. By default those seen, sorted. It makes any
            numbers or tuples labels.
        skip_missing: Count only the pairs whose two steps are known, instead of refusing None, NaN,
            NA and NaT. A gap still takes time, and padding at either end is dropped.

    Returns:
        Counts ``[n, n]``, with row = from: int64 at a lag of 1, and otherwise float64. They come in
        a ``Named`` if the states have labels other than 0 to ``n - 1``.
    """
    lag = read_count(lag, "lag", 1)
    n_states = None if n_states is None else read_count(n_states, "n_states", 1, MAX_STATES)
    states = None if states is None else read_names(states, "states")
    journeys = split_journeys(trajectories, states or ())
    first = journeys[0].steps if journeys else None
    device = first.device if isinstance(first, Tensor) else torch.device("cpu")
    parts, states = number_journeys(journeys, states, n_states, skip_missing)
    for part in parts:
        if part.ndim == 0 or (part.ndim > 1 and part.shape[-1] == 1 and part.size > 1):
            raise ValueError(
                f"A trajectory has shape {part.shape}. Put time on the last axis: flatten a column."
            )
    if states is None:
        largest = (int(part.max(initial=GAP)) for part in parts)
        states = range(n_states or max(largest, default=GAP) + 1)
    if not (n := len(states)):
        raise ValueError("The trajectories are empty. Pass some states, or n_states.")
    if n_states not in (None, n):
        raise ValueError(f"n_states is {n_states}, but {n} states have names. Pass states instead.")
    sparse = n > _DENSE_BY_DEFAULT if sparse is None else sparse
    if not sparse and n > _MAX_DENSE:
        raise ValueError(f"Dense counts are limited to {_MAX_DENSE:,} states. Pass sparse=True.")
    if lag > 1:
        counts = _count_windows(parts, n, lag, sparse, skip_missing)
    else:
        counts = _tally([(part, 1) for part in parts], n, sparse, skip_missing)
    return with_names(counts.to(device), states)


@plain_tensors()
def from_counts(counts: Any) -> Tensor | Named:
    """Return the chain that counts estimate, ``[..., n, n]``.

    A state that was reached but never left absorbs. One with no count in or out is transient, and
    leaves the stationary distribution and the timescales of the others as they are without it.
    """
    chain = read_counts(counts)
    return chain._replace(rows=chain.rows.walk()).matrix()


def _tally(spans: list[tuple[np.ndarray, int]], n: int, sparse: bool, gaps: bool) -> Tensor:
    """Count the pairs of known steps in each array of journeys, at the lag that comes with it."""
    cells = _cells(spans, n, gaps)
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


def _count_windows(parts: list[np.ndarray], n: int, lag: int, sparse: bool, gaps: bool) -> Tensor:
    """Count all the windows, and scale them by the share of windows that fit without overlap."""
    # A state that is followed by another, even after a gap, is no end.
    moves = [*_by_length(part, part != GAP) for part in parts] if gaps else parts
    steps = _tally([(part, 1) for part in moves], n, sparse=True, gaps=False)
    ends = find_ends(read_table(steps, "The counts")[0])[0].numpy()
    parts = [*_by_length(part, _unpadded(part)) for part in parts] if gaps else parts
    spans = [span for part in parts for span in _stay_at_ends(part, lag, ends)]
    counts = _tally(spans, n, sparse, gaps).double()
    n_disjoint = sum(part[..., width::width].size for part, width in spans)
    n_windows = sum(part[..., width:].size for part, width in spans)
    entries = counts.values() if sparse else counts
    if (n_known := float(entries.sum())) > 1:
        # A table that sums to 1 would be read as exact probabilities.
        entries *= max(n_disjoint / n_windows, 2 / n_known)
    return counts


def _unpadded(part: np.ndarray) -> np.ndarray:
    """Mark the steps from each journey's first known one to its last."""
    known, since = part != GAP, np.logical_or.accumulate
    return since(known, axis=-1) & since(known[..., ::-1], axis=-1)[..., ::-1]


def _by_length(part: np.ndarray, kept: np.ndarray) -> list[np.ndarray]:
    """Keep the marked steps, and return an array of journeys for each length that is left."""
    if kept.all():
        return [part]
    lengths = kept.sum(-1, keepdims=True)
    return [part[kept & (lengths == k)].reshape(-1, k) for k in np.unique(lengths) if k]


def _stay_at_ends(part: np.ndarray, lag: int, ends: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Extend the journeys that reach an end, so that their last steps start windows too."""
    if part.shape[-1] < 2 or not (ended := ends[part[..., -1]]).any():
        return [(part, lag)]
    width = min(lag, part.shape[-1] - 1)  # Any longer window lands on the end as well.
    done = part[ended]
    return [(part[~ended], lag), (np.hstack((done, done[:, -1:].repeat(width - 1, 1))), width)]


def _cells(spans: list[tuple[np.ndarray, int]], n: int, gaps: bool) -> np.ndarray:
    """Return ``source * n + target`` for every transition. With ``gaps``, for the known ones."""
    pairs = [(part[..., :-lag].ravel(), part[..., lag:].ravel()) for part, lag in spans]
    size = sum(len(sources) for sources, _ in pairs)
    cells, done = np.empty(size, dtype=np.int32 if n * n < 2**31 else np.int64), 0
    for sources, targets in pairs:
        for start in range(0, len(sources), _CHUNK):  # Temporaries of this size stay in cache.
            source, target = sources[start : start + _CHUNK], targets[start : start + _CHUNK]
            chunk = source * n
            chunk += target
            if gaps:
                chunk = chunk[(source != GAP) & (target != GAP)]
            cells[done : done + len(chunk)] = chunk
            done += len(chunk)
    return cells[:done]
