"""The levels between one group and a given partition."""

from functools import partial

import torch
from torch import Tensor

from voi_torch.solver.critical import split_strengths
from voi_torch.solver.problem import Groups, Problem
from voi_torch.solver.regroup import best_partners, pool


def merge_tree(problem: Problem, groups: Groups) -> tuple[Tensor, Tensor]:
    """Merge the cheapest pair of groups again and again.

    Returns:
        ``slots``, ``[B, m, m]``, where row ``k - 1`` maps each slot to its slot when ``k`` groups
        are left, and ``gains``, ``[B, m]``, where entry ``k - 1`` is the fall in distortion from
        ``k - 1`` to ``k`` groups. A member with fewer groups repeats its last level.
    """
    batch, m = groups.alpha.shape
    identity = torch.arange(m, device=groups.alpha.device).expand(batch, -1)
    n_used = (groups.alpha > 0).sum(1, keepdim=True)
    slots, gains = [identity], []
    for k in range(m, 1, -1):
        costs, partner = best_partners(problem, groups)
        cost, source = costs.min(1, keepdim=True)
        due = n_used >= k
        target = torch.where(due & (identity == source), partner, identity)
        groups = groups.map(partial(pool, target=target))
        slots.append(target.gather(1, slots[-1]))
        gains.append(cost.where(due, 0))
    gains.append(torch.zeros_like(groups.alpha[:, :1]))
    return torch.stack(slots[::-1], 1), torch.cat(gains[::-1], 1)


def level_strengths(
    problem: Problem, labels: Tensor, slots: Tensor, max_restarts: int = 32
) -> Tensor:
    """Return ``1 / β_c`` of the least stable group on each level of a tree, ``[B, m]``.

    A tree has only ``2m - 1`` different groups, and they share one iteration.
    """
    batch, m, _ = slots.shape
    identity = torch.arange(m, device=slots.device)
    # Level k holds one group that level k + 1 does not: the one that a moving slot joins.
    moved = (slots[:, :-1] != slots[:, 1:]).long().argmax(-1, keepdim=True)
    joined = slots[:, :-1].gather(2, moved)
    nodes = torch.cat(
        [slots[:, :-1] == joined, (identity[:, None] == identity).expand(batch, -1, -1)], 1
    )
    psi = nodes.mT.to(problem.weights.dtype).gather(
        1, labels.unsqueeze(-1).expand(-1, -1, 2 * m - 1)
    )
    strengths = split_strengths(problem, psi, max_restarts=max_restarts)[0]
    current, levels = strengths[:, m - 1 :], [strengths[:, m - 1 :].amax(1)]
    for k in range(m - 2, -1, -1):
        current = torch.where(nodes[:, k], strengths[:, k : k + 1], current)
        levels.append(current.amax(1))
    return torch.stack(levels[::-1], 1)
