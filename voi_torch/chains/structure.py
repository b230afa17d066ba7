"""What a chain's graph decides: reachability, communicating classes and periods.

Only the pattern of the entries matters, so every function takes counts as well as probabilities.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import breadth_first_order, connected_components
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.chains.linear import entry_rows
from voi_torch.chains.names import locate
from voi_torch.chains.rows import DenseRows, Rows
from voi_torch.chains.validation import Chain, read_counts

_MAX_REACHABILITY_STATES = 20_000


@dataclass(frozen=True)
class Classes:
    """The communicating classes of a chain.

    Attributes:
        labels: The class of each state, ``[..., n]``, numbered in order of first states.
        closed: Whether each state's class is never left, ``[..., n]``. The others are transient.
        n_classes: ``[...]``.
    """

    labels: Tensor
    closed: Tensor
    n_classes: Tensor


def find_classes(graph: sp.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each state, the first state of its class and whether that class is closed."""
    n = graph.shape[0]
    n_classes, labels = connected_components(graph, connection="strong")
    if n_classes == 1:
        return np.zeros(n, dtype=np.int64), np.ones(n, dtype=bool)
    first = np.full(n_classes, n)
    np.minimum.at(first, labels, np.arange(n))
    sources = labels.repeat(np.diff(graph.indptr))
    closed = np.ones(n_classes, dtype=bool)
    closed[sources[sources != labels.take(graph.indices)]] = False
    return first[labels], closed[labels]


def plainly_irreducible(rows: Rows) -> bool:
    """Return True if a quick look shows that all the chains are irreducible. False says nothing.

    It spares well-filled dense matrices the conversion to a graph.
    """
    if not isinstance(rows, DenseRows):
        return False
    if rows.values.min() > 0:
        return True
    for side in (rows, rows.transpose()):
        reached = side.values[:, :, :1] > 0
        for _ in range(3):
            if not reached.all():
                reached = reached | (side.matmul(reached.to(rows.dtype)) > 0)
        if not reached.all():
            return False
    return True


def search_from(graph: sp.csr_array, starts: np.ndarray) -> np.ndarray:
    """Return the parents ``[n]`` in a breadth-first forest: ``n`` at a start, < 0 if unreached."""
    n, size = graph.shape[0], graph.nnz + len(starts)
    indices = np.concatenate((graph.indices, starts), dtype=graph.indices.dtype)
    indptr = np.concatenate((graph.indptr, [size]), dtype=graph.indptr.dtype)
    rooted = sp.csr_array((np.ones(size), indices, indptr), shape=(n + 1, n + 1))
    return breadth_first_order(rooted, n)[1][:n]


def sum_to_roots(parents: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Add up ``steps`` along each state's path to its start in a forest from ``search_from``."""
    n = len(parents)
    above, total = np.concatenate((parents, [n]), dtype=np.intp), np.concatenate((steps, [0]))
    while above.min() < n:
        total += total.take(above)
        above = above.take(above)
    return total[:n]


def _read_edges(transitions: Any) -> Chain:
    """Read probabilities, or counts with the edges of the chain that ``from_counts`` makes."""
    return read_counts(transitions, "The matrix")


def _like_states(array: np.ndarray, rows: Rows, batch_shape: torch.Size) -> Tensor:
    return torch.from_numpy(array).to(rows.device).reshape(*batch_shape, rows.shape[1])


@plain_tensors()
def communicating_classes(transitions: Any) -> Classes:
    """Return the classes of states that can all reach one another."""
    rows, batch_shape, _ = _read_edges(transitions)
    batch, n, _ = rows.shape
    if plainly_irreducible(rows):
        first, closed = np.arange(batch).repeat(n) * n, np.ones(batch * n, dtype=bool)
    else:
        first, closed = find_classes(rows.to_scipy())
    counted = (first == np.arange(batch * n)).reshape(batch, n).cumsum(axis=1)
    labels = _like_states(counted.take(first) - 1, rows, batch_shape)
    return Classes(labels, _like_states(closed, rows, batch_shape), labels.amax(-1) + 1)


def is_irreducible(transitions: Any) -> Tensor:
    """Return whether every state can reach every other, ``[...]``."""
    return communicating_classes(transitions).n_classes == 1


def _periods(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return each state's period, and whether each chain is irreducible."""
    batch, n, _ = rows.shape
    if plainly_irreducible(rows) and (rows.values.diagonal(dim1=1, dim2=2) > 0).any(1).all():
        return np.ones(batch * n, dtype=np.int64), np.ones(batch, dtype=bool)
    graph = rows.to_scipy()
    first, _ = find_classes(graph)
    n_classes = (first == np.arange(batch * n)).reshape(batch, n).sum(axis=1)
    return class_periods(within_classes(graph, first), first), n_classes == 1


def within_classes(graph: sp.csr_array, first: np.ndarray) -> sp.csr_array:
    """Drop the moves between classes, in place."""
    graph.data[first.take(entry_rows(graph)) != first.take(graph.indices)] = 0
    graph.eliminate_zeros()
    return graph


def class_periods(graph: sp.csr_array, first: np.ndarray) -> np.ndarray:
    """Return each state's period, in a graph with no moves between classes."""
    starts = (first == np.arange(len(first))).nonzero()[0]
    depth = sum_to_roots(search_from(graph, starts), np.ones_like(first))
    # Each edge closes a walk whose length, up to a multiple of the period, is this lag.
    sources = entry_rows(graph)
    lags = depth.take(sources) + 1 - depth.take(graph.indices)
    periods = np.zeros(len(first), dtype=np.int64)
    np.gcd.at(periods, first.take(sources), lags)
    return periods.take(first)


@plain_tensors()
def periods(transitions: Any) -> Tensor:
    """Return the greatest common divisor of each state's return times, ``[..., n]``.

    A state that can never return has period 0.
    """
    rows, batch_shape, _ = _read_edges(transitions)
    return _like_states(_periods(rows)[0], rows, batch_shape)


@plain_tensors()
def period(transitions: Any) -> Tensor:
    """Return the period of the chain, ``[...]``: 1 if it is aperiodic.

    For a reducible chain it is the least common multiple of the closed classes' periods, which is
    the length of the cycle that the powers of the matrix settle into.
    """
    rows, batch_shape, _ = _read_edges(transitions)
    lengths, irreducible = _periods(rows)
    if not irreducible.all():
        lengths[~find_classes(rows.to_scipy())[1]] = 1
    result = np.lcm.reduce(lengths.reshape(rows.shape[:2]), axis=1)
    if (result[:, None] % lengths.reshape(rows.shape[:2])).any():
        raise OverflowError("The period exceeds 64 bits. Call periods() for one number a state.")
    return torch.from_numpy(result).to(rows.device).reshape(batch_shape)


@plain_tensors()
def is_primitive(transitions: Any) -> Tensor:
    """Return whether some power of the matrix is positive everywhere, ``[...]``."""
    rows, batch_shape, _ = _read_edges(transitions)
    lengths, irreducible = _periods(rows)
    primitive = irreducible & (lengths[:: rows.shape[1]] == 1)
    return torch.from_numpy(primitive).to(rows.device).reshape(batch_shape)


@plain_tensors()
def reachable(transitions: Any, start: Any = None) -> Tensor:
    """Return which states can be reached in zero or more steps.

    Args:
        transitions: ``[..., n, n]``.
        start: One state or several. The result is then ``[..., n]``: reachable from any of them.
            Without it the result is ``[..., n, n]``, with row = from.
    """
    rows, batch_shape, states = _read_edges(transitions)
    batch, n, _ = rows.shape
    if start is not None:
        starts = np.arange(batch)[:, None] * n + np.unique(locate(start, states, "start"))
        return _like_states(search_from(rows.to_scipy(), starts.ravel()) >= 0, rows, batch_shape)
    if n > _MAX_REACHABILITY_STATES:
        raise ValueError(
            f"All pairs of {n:,} states are too many (the limit is {_MAX_REACHABILITY_STATES:,}). "
            "Pass start=, or use communicating_classes."
        )
    graph = rows.to_scipy()
    first, _ = find_classes(graph)
    reach = _closure(graph, first, n)
    return torch.from_numpy(reach).to(rows.device).reshape(*batch_shape, n, n)


def _closure(graph: sp.csr_array, first: np.ndarray, n: int) -> np.ndarray:
    """Return ``[B * n, n]``, passing sets of states up from the closed classes, level by level."""
    size = len(first)
    sources, targets = first.take(entry_rows(graph)), first.take(graph.indices)
    between = sources != targets
    feeders = sp.csr_array(
        (between[between], (targets[between], sources[between])), shape=(size, size)
    )
    reach = np.zeros((size, n), dtype=bool)
    reach[first, np.arange(size) % n] = True
    bits = np.packbits(reach, axis=1)
    waiting = np.bincount(feeders.indices, minlength=size)
    done = (waiting == 0).nonzero()[0]
    while len(done):
        edges = feeders[done]
        np.bitwise_or.at(bits, edges.indices, bits[done.take(entry_rows(edges))])
        np.subtract.at(waiting, edges.indices, 1)
        done = np.unique(edges.indices[waiting[edges.indices] == 0])
    return np.unpackbits(bits[first], axis=1, count=n).view(bool)
