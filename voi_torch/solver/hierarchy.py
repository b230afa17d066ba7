"""The levels between one group and a given partition."""

from functools import partial

import torch
from torch import Tensor

from voi_torch.solver.critical import split_strengths
from voi_torch.solver.problem import Groups, Problem, suits_float32
from voi_torch.solver.regroup import best_partners, close_gaps, pool
from voi_torch.solver.schedule import SMALL


def merge_tree(problem: Problem, groups: Groups, n_tried: int = 3) -> tuple[Tensor, Tensor]:
    """Merge the cheapest pair of groups again and again, as ``best_partners`` finds it.

    Returns:
        ``slots``, ``[B, m, m]``, where row ``k - 1`` maps each slot to its slot when ``k`` groups
        are left, and ``gains``, ``[B, m]``, where entry ``k - 1`` is the fall in distortion from
        ``k - 1`` to ``k`` groups. A member with fewer groups repeats its last level.
    """
    batch, m = groups.alpha.shape
    identity = torch.arange(m, device=groups.alpha.device).expand(batch, -1)
    n_used = (groups.alpha > 0).sum(1, keepdim=True)
    # A free slot may still hold weightless states. They go with the heaviest group.
    slots, gains = [identity.where(groups.alpha > 0, groups.alpha.argmax(1, keepdim=True))], []
    for k in range(m, 1, -1):
        costs, partner = best_partners(problem, groups, n_tried)
        cost, source = costs.min(1, keepdim=True)
        due = n_used >= k
        target = torch.where(due & (identity == source), partner, identity)
        groups = groups.map(partial(pool, target=target))
        slots.append(target.gather(1, slots[-1]))
        gains.append(cost.where(due, 0))
    gains.append(torch.zeros_like(groups.alpha[:, :1]))
    return torch.stack(slots[::-1], 1), torch.cat(gains[::-1], 1)


def labels_at(leaves: Tensor, slots: Tensor, n_groups: Tensor) -> Tensor:
    """Return the labels, without gaps, of each member's level with ``n_groups`` (``[B]``)."""
    level = slots[torch.arange(len(slots), device=slots.device), n_groups - 1].gather(1, leaves)
    used = torch.zeros_like(slots[:, 0]).scatter_(1, level, 1)
    return close_gaps(used).gather(1, level)


def split_groups(slots: Tensor) -> Tensor:
    """Mark the slots of the group that splits after each level, ``[B, m - 1, m]``."""
    moved = (slots[:, :-1] != slots[:, 1:]).long().argmax(-1, keepdim=True)
    return slots[:, :-1] == slots[:, :-1].gather(2, moved)


def level_betas(problem: Problem, leaves: Tensor, slots: Tensor) -> Tensor:
    """Return the critical β at which each level appears, ``[B, m]``; 0 for the first.

    That is the β at which the least stable group of the level before it splits. A tree has only
    ``2m - 1`` different groups, and its leaves matter only if they are less stable than a parent.
    """
    batch, m, _ = slots.shape
    if m == 1:
        return torch.zeros_like(problem.weights[:, :1])
    parents, dtype = split_groups(slots), problem.weights.dtype
    singles = torch.eye(m, dtype=torch.bool, device=slots.device).expand(batch, -1, -1)
    leaving = slots[:, :-1] != slots[:, 1:]
    marks = [
        x.mT.gather(1, leaves.unsqueeze(-1).expand(-1, -1, x.shape[1]))
        for x in (parents, singles, leaving)
    ]
    narrow = problem.narrowed() if batch * problem.n_entries > SMALL else problem
    for version in (narrow, problem):
        of_parents, of_singles, sides = (x.to(version.weights.dtype) for x in marks)
        strengths = split_strengths(version, of_parents, start=sides)[0].to(dtype)
        if version is problem or suits_float32(strengths[:, 0]):
            break
    weakest = strengths.amin(1, keepdim=True)
    current, betas = split_strengths(version, of_singles, bar=weakest)[0].to(dtype), []
    for k in range(m - 2, -1, -1):
        current = torch.where(parents[:, k], strengths[:, k : k + 1], current)
        betas.append(current.amax(1).reciprocal())
    betas.append(torch.zeros_like(current[:, 0]))
    # A group cannot split before it exists.
    return torch.stack(betas[::-1], 1).cummax(1).values
