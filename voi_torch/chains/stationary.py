"""Stationary distributions of any chain: periodic, reducible or nearly uncoupled."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.chains.balance import follow_powers, iterate, solve_sparse
from voi_torch.chains.elimination import normalise, solve_dense
from voi_torch.chains.linear import entry_rows
from voi_torch.chains.rows import DenseRows, Rows, membership
from voi_torch.chains.scatter import add_up
from voi_torch.chains.structure import find_classes, plainly_irreducible
from voi_torch.chains.validation import read_transitions

_POWERS_FROM = 180
_ITERATE_FROM = 500  # Below this many states, dense LU costs less than iterating.


class Occupancy(NamedTuple):
    """Where a chain spends its time. Its transient states together count as one class.

    Attributes:
        within: Each state's share of its class, ``[B, n]``, in float64: the stationary probability
            or, for a transient state, the share of visits from a uniform start.
        roots: One state of each state's class, ``[B, n]``: the first, for a closed class.
        closed: ``[B, n]``.
    """

    within: Tensor
    roots: Tensor
    closed: Tensor

    def class_totals(self, amounts: Tensor) -> Tensor:
        """Give each state the sum of ``amounts [B, n]`` over its class."""
        return add_up(amounts, self.roots, amounts.shape[1]).gather(1, self.roots)


def occupancy(rows: Rows) -> Occupancy:
    """Solve all the classes of all the chains at once."""
    batch, n, _ = rows.shape
    rows = rows.to(torch.float64)
    roots = torch.zeros(batch, n, dtype=torch.int64, device=rows.device)
    if batch == 1 and n >= _POWERS_FROM and rows.device.type == "cpu":
        chain = rows.values[0].numpy() if isinstance(rows, DenseRows) else _view(rows)
        if (mass := follow_powers(chain)) is not None:
            return Occupancy(torch.from_numpy(mass).unsqueeze(0), roots, roots == 0)
    if plainly_irreducible(rows):
        return Occupancy(_solve_dense(rows.values, roots), roots, roots == 0)
    graph = rows.to_scipy()
    first, is_closed = find_classes(graph)
    if not is_closed.all():
        leaders = is_closed.reshape(batch, n).argmin(axis=1) + np.arange(batch) * n
        first = np.where(is_closed, first, leaders.repeat(n))
    roots, closed = (
        torch.from_numpy(x).to(rows.device).view(batch, n) for x in (first % n, is_closed)
    )
    if not isinstance(rows, DenseRows) or (n >= _ITERATE_FROM and graph.nnz < 0.05 * batch * n * n):
        within = torch.from_numpy(_sparse_occupancy(graph, first, is_closed, n))
        return Occupancy(within.to(rows.device).view(batch, n), roots, closed)
    rates = rows.values
    if is_closed.all():
        return Occupancy(_solve_dense(rates, roots), roots, closed)
    # Send what leaves the transient states to an extra state that restarts them uniformly. The
    # stationary distribution of that class is proportional to their expected visits.
    padded = rates.new_zeros(batch, n + 1, n + 1)
    exits = ~closed.unsqueeze(2) & closed.unsqueeze(1)
    padded[:, :n, :n], padded[:, :n, n], padded[:, n, :n] = (
        rates * ~exits,
        (rates * exits).sum(2),
        ~closed,
    )
    padded[:, n] /= n
    with_restart = torch.nn.functional.pad(roots.masked_fill(~closed, n), (0, 1), value=n)
    result = Occupancy(_solve_dense(padded, with_restart)[:, :n], roots, closed)
    return result._replace(within=result.within / result.class_totals(result.within))


def _view(rows: Any) -> sp.csr_array:
    """Return sparse rows as a SciPy matrix that shares their memory."""
    arrays = rows.values.numpy(), rows.indices.numpy(), rows.indptr.numpy()
    return sp.csr_array(arrays, shape=rows.shape[1:])


def _operator(matrix: Tensor) -> np.ndarray | LinearOperator:
    """Let NumPy multiply by a matrix. On another device, only the vectors travel."""
    if matrix.is_cpu:
        return matrix.numpy()

    def times(factor: Tensor, x: np.ndarray) -> np.ndarray:
        return (factor @ torch.from_numpy(x).to(factor.device)).cpu().numpy()

    products = partial(times, matrix), partial(times, matrix.T)
    return LinearOperator(tuple(matrix.shape), *products, dtype=np.float64)


def _solve_dense(rates: Tensor, roots: Tensor) -> Tensor:
    batch, n, _ = rates.shape
    if batch == 1 and n >= _ITERATE_FROM:
        matrix = rates[0]
        if matrix.diagonal().max() > 0.9:
            matrix = matrix.clone().fill_diagonal_(0)
        mass, trusted = iterate(_operator(matrix), roots[0].cpu().numpy(), 25 + n // 100)
        if trusted:
            return torch.from_numpy(mass).unsqueeze(0).to(rates.device)
    return solve_dense(rates, roots)


def _sparse_occupancy(
    graph: sp.csr_array, roots: np.ndarray, closed: np.ndarray, n: int
) -> np.ndarray:
    """The sparse form of the restart construction, with one extra state a chain."""
    if closed.all():
        return solve_sparse(graph, roots)
    size, batch = len(roots), len(roots) // n
    sources, transient = entry_rows(graph), (~closed).nonzero()[0]
    restart = size + np.arange(size) // n
    exits = ~closed.take(sources) & closed.take(graph.indices)
    targets = np.where(exits, restart.take(sources), graph.indices)
    entries = (
        np.concatenate((sources, restart[transient]), dtype=sources.dtype),
        np.concatenate((targets, transient), dtype=sources.dtype),
    )
    data = np.concatenate((graph.data, np.full(len(transient), 1 / n)))
    padded = sp.csr_array((data, entries), shape=(size + batch, size + batch))
    with_restart = np.concatenate((np.where(closed, roots, restart), size + np.arange(batch)))
    return normalise(solve_sparse(padded, with_restart)[:size], roots)


def long_run(rows: Rows) -> Tensor:
    """Return the long-run distribution from a uniform start, ``[B, n]``, in the rows' dtype."""
    found = occupancy(rows)
    if not found.roots.any():
        return found.within.to(rows.dtype)
    arrivals = found.closed.double()
    if not found.closed.all():
        visits = found.within.clamp(min=1e-200) * ~found.closed
        exits = rows.to(torch.float64).rmatmul(visits.unsqueeze(-1)).squeeze(-1) * found.closed
        n_transient = (~found.closed).sum(-1, keepdim=True)
        arrivals += n_transient * (exits / exits.sum(-1, keepdim=True)).nan_to_num()
    mass = found.within * found.class_totals(arrivals)
    return (mass / mass.sum(-1, keepdim=True)).to(rows.dtype)


@plain_tensors()
def stationary_distribution(transitions: Any) -> Tensor:
    """Return the share of time spent in each state in the long run, ``[..., n]``.

    An irreducible chain has only one stationary distribution. For any other, this is the one that
    a uniform start leads to; transient states get 0.
    """
    rows, batch_shape = read_transitions(transitions)
    return long_run(rows).reshape(*batch_shape, -1)


@plain_tensors()
def stationary_distributions(transitions: Any) -> Tensor:
    """Return one stationary distribution for each closed class, ``[..., k, n]``.

    Classes are in the order of their first states. In a batch, chains with fewer than ``k`` closed
    classes end with rows of zeros. The result is dense, except that sparse input whose result would
    exceed 2**24 entries gives a sparse COO tensor.
    """
    rows, batch_shape = read_transitions(transitions)
    within, roots, closed = occupancy(rows)
    n = rows.shape[1]
    states = torch.arange(n, device=rows.device)
    counted = (closed & (roots == states)).cumsum(-1)
    labels, k = (counted.gather(1, roots) - 1).clamp(min=0), int(counted.max())
    mass = (within * closed).to(rows.dtype)
    if isinstance(rows, DenseRows) or k * n <= 2**24:
        return membership(labels, mass, k).mT.reshape(*batch_shape, k, n)
    indices = torch.stack((labels[0], states))[:, closed[0]]
    return torch.sparse_coo_tensor(
        indices, mass[closed], (k, n), device=rows.device, check_invariants=False
    ).coalesce()
