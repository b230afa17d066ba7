"""Where a chain ends up, and how long it takes to get there."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.chains.elimination import without_loops
from voi_torch.chains.names import locate
from voi_torch.chains.rows import DenseRows, Rows, membership
from voi_torch.chains.structure import find_classes, search_from
from voi_torch.chains.transient import collect_dense, collect_sparse
from voi_torch.chains.validation import Chain, read_chain

_MAX_CELLS = 2**28


@plain_tensors()
def absorption_probabilities(transitions: Any, targets: Any = None) -> Tensor:
    """Return, from each state, the probability of reaching each target first, ``[..., n, k]``.

    Args:
        transitions: ``[..., n, n]``.
        targets: ``k`` states, which need not absorb. A row sums to less than 1 if all of them can
            be missed. By default the closed classes, as ``stationary_distributions`` orders them.
    """
    chain = read_chain(transitions)
    rows, graph, n = chain.rows.to(torch.float64), chain.rows.to_scipy(), len(chain.states)
    goals = _goals(chain, graph, targets)
    k = int(goals.max()) + 1
    if k * n > _MAX_CELLS:
        raise ValueError(
            f"{k:,} targets for each of {n:,} states are too many (the limit is {_MAX_CELLS:,} in "
            "all). Pass the targets that you need."
        )
    column = _per_state(goals, rows)
    arrived = membership(column.clamp(min=0), (column >= 0).double(), k)
    on_the_way = _per_state(_leads_to(graph, goals >= 0) & (goals < 0), rows)
    found = arrived + _collect(rows, on_the_way, rows.matmul(arrived))[..., 1:]
    return found.clamp_(0, 1).to(chain.rows.dtype).reshape(*chain.batch_shape, n, k)


@plain_tensors()
def mean_passage_times(transitions: Any, targets: Any = None) -> Tensor:
    """Return, from each state, the mean number of steps until a target is reached, ``[..., n]``.

    It is 0 on the targets, and infinite wherever the chain may never reach one.

    Args:
        transitions: ``[..., n, n]``.
        targets: One state or several. By default those of the closed classes, which gives the time
            to absorption.
    """
    chain = read_chain(transitions)
    rows, graph = chain.rows.to(torch.float64), chain.rows.to_scipy()
    is_goal = _goals(chain, graph, targets) >= 0
    stopped = sp.diags_array(~is_goal, dtype=graph.dtype) @ graph
    stopped.eliminate_zeros()
    may_miss = _leads_to(stopped, ~_leads_to(stopped, is_goal))
    on_the_way = _per_state(~may_miss & ~is_goal, rows)
    times = _collect(rows, on_the_way, rows.values.new_zeros(*rows.shape[:2], 0))[..., 0]
    times.masked_fill_(_per_state(may_miss, rows) | times.isnan(), torch.inf)  # NaN is overflow.
    return times.to(chain.rows.dtype).reshape(*chain.batch_shape, -1)


def _goals(chain: Chain, graph: sp.csr_array, targets: Any) -> np.ndarray:
    """Return which target each state belongs to, or -1, ``[B * n]``."""
    batch, n, _ = chain.rows.shape
    if targets is None:
        first, closed = find_classes(graph)
        counted = (closed & (first == np.arange(batch * n))).reshape(batch, n).cumsum(axis=1)
        return np.where(closed, counted.take(first) - 1, -1)
    states = np.atleast_1d(locate(targets, chain.states, "targets"))
    if states.ndim > 1 or not 0 < len(states) == len(np.unique(states)):
        raise ValueError("targets must be one state, or a flat list of distinct states.")
    goals = np.full(n, -1)
    goals[states] = np.arange(len(states))
    return np.tile(goals, batch)


def _leads_to(graph: sp.csr_array, marked: np.ndarray) -> np.ndarray:
    return search_from(graph.T.tocsr(), marked.nonzero()[0]) >= 0


def _per_state(array: np.ndarray, rows: Rows) -> Tensor:
    return torch.from_numpy(array).to(rows.device).view(rows.shape[:2])


def _collect(rows: Rows, inside: Tensor, gains: Tensor) -> Tensor:
    """Return the time spent ``inside``, ``[B, n]``, and then the ``gains`` of that time."""
    gains = torch.nn.functional.pad(gains, (1, 0), value=1.0) * inside.unsqueeze(-1)
    exits = rows.matmul((~inside).double().unsqueeze(-1)).squeeze(-1)
    if isinstance(rows, DenseRows):
        rates = rows.values * (inside.unsqueeze(1) & inside.unsqueeze(2))
        rates.diagonal(dim1=1, dim2=2).zero_()
        return collect_dense(rates, exits.where(inside, 1), gains)
    if inside.any():
        kept, left, paid = (x.cpu().numpy() for x in (inside[0], exits[inside], gains[inside]))
        rates = without_loops(rows.to_scipy()[kept][:, kept])
        gains[inside] = torch.from_numpy(collect_sparse(rates, left, paid)).to(rows.device)
    return gains
