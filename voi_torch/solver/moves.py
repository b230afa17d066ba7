"""Moves of single states, scored by their exact change in distortion.

Lloyd's updates freeze on sparse rows, because a state's own row sits in its group's centre. Here
each state is first taken out. A random share of the states moves at once, in one tensor update.
"""

from functools import cached_property

import torch
from torch import Tensor

from voi_torch.solver.problem import Groups, Problem, group_totals, total
from voi_torch.solver.schedule import is_check, noise
from voi_torch.solver.terms import MoveCosts, floored, own


class Mover:
    """Improves partitions of one problem into ``n_groups`` by moving states."""

    def __init__(self, problem: Problem, n_groups: int, seed: int) -> None:
        self.problem, self.n_groups, self.seed = problem, n_groups, seed

    def select(self, members: Tensor) -> Mover:
        part = self.problem.select(members)
        return self if part is self.problem else Mover(part, self.n_groups, self.seed)

    @cached_property
    def _parts(self) -> list[MoveCosts]:
        return [term.move_costs(self.problem.weights, self.n_groups) for term in self.problem.terms]

    def costs(self, groups: Groups, labels: Tensor) -> Tensor:
        """Return the cost per unit weight of each state in each group, ``[B, n, m]``."""
        parts = zip(self._parts, groups.sums, strict=True)
        return total(part(sums, groups.alpha, labels) for part, sums in parts)

    def descend(self, labels: Tensor, max_sweeps: int) -> Tensor:
        """Make improving moves until none is left. The distortion never rises."""
        problem, weights = self.problem, self.problem.weights
        groups = problem.gather(labels, self.n_groups)
        score, share = problem.score(groups), torch.ones_like(weights[:, :1])
        draws = noise(weights, (problem.n_states + max_sweeps,), self.seed, stream=1)
        rounding = 16 * torch.finfo(weights.dtype).eps
        for sweep in range(1, max_sweeps + 1):
            costs = self.costs(groups, labels)
            best, target = costs.min(-1)
            gain = (own(costs, labels) - best).sub_(rounding * (1 + best.abs())).mul_(weights)
            wanted = gain > 0
            if (labels.is_cpu or is_check(sweep)) and not (wanted & (share > 1e-3)).any():
                break
            # Moves interfere, so after a loss fewer are tried. The best one alone is always safe.
            chosen = draws[sweep : sweep + problem.n_states] < share * self._room(
                groups, wanted, target
            )
            chosen.scatter_(1, gain.max(1, keepdim=True).indices, True)
            trial = torch.where(wanted & chosen, target, labels)
            trial_groups = problem.gather(trial, self.n_groups)
            trial_score = problem.score(trial_groups)
            better = trial_score > score
            labels = torch.where(better.unsqueeze(1), trial, labels)
            groups, score = _choose(better, trial_groups, groups), score.maximum(trial_score)
            share = torch.where(better.unsqueeze(1), share.mul(1.5).clamp_(max=0.75), share / 4)
        return labels

    def _room(self, groups: Groups, wanted: Tensor, target: Tensor) -> Tensor:
        """Return the chance with which each move may go ahead, ``[B, n]``.

        A light group looks cheap to every state, so its intake is held to its own mass.
        """
        weights = self.problem.weights
        intake = group_totals(weights * wanted, target, self.n_groups).gather(1, target)
        return groups.alpha.gather(1, target).add_(weights).div_(floored(intake)).clamp_(max=1)


def is_stable(problem: Problem, groups: Groups, labels: Tensor) -> Tensor:
    """Say, for each member, whether bounds prove that no single move helps."""
    bounds = total(
        term.move_bounds(problem.weights, sums, groups.alpha, labels)
        for term, sums in problem.each(groups)
    )
    return ((own(bounds, labels) <= bounds.amin(-1)) | (problem.weights == 0)).all(1)


def _choose(mask: Tensor, new: Groups, old: Groups) -> Groups:
    sums = (
        torch.where(mask[:, None, None], *pair) for pair in zip(new.sums, old.sums, strict=True)
    )
    return Groups(torch.where(mask[:, None], new.alpha, old.alpha), tuple(sums))
