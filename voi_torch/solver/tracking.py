"""Following data that change, with a partition that changes no more than it must."""

import torch
from torch import Tensor

from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.regroup import best_partners, merge_down, propose_splits
from voi_torch.solver.terms import own


def track(
    problem: Problem, labels: Tensor, m: int, inertia: float, min_gain: float, seed: int
) -> Tensor:
    """Improve ``labels``, ``[B, n]``, with at most ``m`` groups.

    Args:
        inertia: The price of each unit of weight that changes groups, unless to a free slot.
        min_gain: What a split must gain for each unit of its group's weight.
    """
    for round_ in range(m.bit_length() + 4):
        labels = _update(problem, labels, m, inertia)
        groups = problem.gather(labels, m)
        splits = propose_splits(problem, labels, m, seed + round_, n_steps=3, n_updates=1)
        leaving = group_totals(problem.weights * splits.side, labels, m)
        costs, partner = best_partners(problem, groups, n_tried=1)
        # The k-th best split takes the k-th cheapest slot: a free one, or one that a merge frees.
        prices = costs + inertia * groups.alpha.minimum(groups.alpha.gather(1, partner))
        prices = prices.where(groups.alpha > 0, 0).sort().values
        price = prices.gather(1, splits.gain.argsort(descending=True, stable=True).argsort())
        price += inertia * leaving.minimum(groups.alpha - leaving) * (price > 0)
        going = splits.gain > price + (min_gain + 1e-9) * groups.alpha
        if not going.any():
            break
        labels = merge_down(problem, labels + m * (splits.side & going.gather(1, labels)), 2 * m, m)
    return labels


def _update(problem: Problem, labels: Tensor, m: int, inertia: float) -> Tensor:
    """Update Θ and then Ψ at infinite β, with each state's own group ``inertia`` nearer."""
    groups = problem.gather(labels, m)
    costs = problem.costs(groups).masked_fill_(groups.alpha.unsqueeze(1) == 0, torch.inf)
    least, nearest = costs.min(-1)
    return torch.where(own(costs, labels) > least + inertia, nearest, labels)
