"""The best hard partition of a small problem, by enumerating its subsets."""

from functools import lru_cache

import torch
from torch import Tensor

from voi_torch.solver.problem import Problem

MAX_EXACT_STATES = 16


def best_partitions(problem: Problem, max_groups: int) -> tuple[Tensor, Tensor]:
    """Return the optimum for at most 1, 2, ..., ``max_groups`` groups.

    Returns:
        Labels, ``[B, max_groups, n]``, and their ``Problem.score``, ``[B, max_groups]``.
    """
    n, problem = problem.n_states, problem.to(torch.float64)
    if n > MAX_EXACT_STATES:
        raise ValueError(
            f"The exact optimum takes 3^n steps, so it is limited to {MAX_EXACT_STATES} states, "
            f"and this chain has {n:,}. Leave out exact=True."
        )
    members = torch.arange(problem.batch, device=problem.weights.device)
    chunks = members.split(max(1, 2**24 // 3**n))
    parts = [_solve(problem.select(chunk), max_groups) for chunk in chunks]
    return torch.cat([labels for labels, _ in parts]), torch.cat([score for _, score in parts])


def _solve(problem: Problem, m: int) -> tuple[Tensor, Tensor]:
    n, batch = problem.n_states, problem.batch
    subsets, bits, whole, part, rest = _tables(n, problem.weights.device)
    kept = problem.kept(problem.gather_soft(bits.T.double().expand(batch, -1, -1)))

    # best[k, S] is the most that k groups keep of S. The first group takes the top state, so
    # only the lower half of the subsets is ever left over.
    half = 2 ** (n - 1)
    best = kept.new_full((batch, m, half), -torch.inf)
    best[:, :, 0] = 0
    best[:, 1:] = kept[:, None, :half]
    kept_part = kept.index_select(1, part)
    for k in range(2, m):
        options = best[:, k - 1].index_select(1, rest).add_(kept_part)
        best[:, k].scatter_reduce_(1, whole.expand(batch, -1), options, "amax")

    # Walk back through the table, for all group counts at once.
    left = subsets.new_full((batch, m, 1), 2**n - 1)
    labels = subsets.new_zeros(batch, m, n)
    scores = kept[:, -1:].repeat(1, m)
    for step in range(m - 1):
        todo = left[:, step + 1 :]
        remainder = todo ^ subsets
        allowed = ((subsets & todo) == subsets) & (remainder <= subsets)
        options = best[:, 1 : m - step].gather(2, remainder % half).add_(kept.unsqueeze(1))
        value, taken = options.masked_fill_(~allowed, -torch.inf).max(2)
        if step == 0:
            scores[:, 1:] = value
        todo ^= taken.unsqueeze(-1)
        labels[:, step + 1 :] += bits[todo.squeeze(-1)]
    return labels, scores


@lru_cache(maxsize=4)
def _tables(n: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return all subsets, their bits, and each way to cut a set of the first ``n - 1`` states."""
    subsets = torch.arange(2**n, device=device)
    bits = subsets.unsqueeze(1) >> torch.arange(n, device=device) & 1
    part = rest = subsets[:1]
    for bit in (2**state for state in range(n - 1)):
        part, rest = torch.cat([part, part + bit, part]), torch.cat([rest, rest, rest + bit])
    once = part > rest
    return subsets, bits, (part + rest)[once], part[once], rest[once]
