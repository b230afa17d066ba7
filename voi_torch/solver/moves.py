"""Moves of single states, scored by their exact change in distortion.

Lloyd's updates freeze on sparse rows, because a state's own row sits in its group's centre. Here
each state is first taken out. A random share of the states moves at once, in one tensor update.
"""

import torch
from torch import Tensor

from voi_torch.solver.problem import Groups, Problem, group_totals, total
from voi_torch.solver.schedule import is_check, noise
from voi_torch.solver.terms import floored, own

# Annealing temperatures, as shares of the mean gap between a state's two best groups.
# Much hotter would melt the groups of a lattice, which only a search with several runs can risk.
_HOT, _COLD = 0.22, 0.05


class Mover:
    """Improves partitions of one problem into ``n_groups`` by moving states."""

    def __init__(self, problem: Problem, n_groups: int, seed: int, rough: bool = False) -> None:
        self.problem, self.n_groups, self.seed = problem, n_groups, seed
        self._parts = [term.move_costs(problem.weights, rough) for term in problem.terms]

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
            if is_check(sweep) and not (wanted & (share > 1e-3)).any():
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

    def anneal(self, labels: Tensor, n_sweeps: int, n_runs: int) -> Tensor:
        """Move states at a falling temperature, so that they can leave a local optimum.

        Each ``n_runs`` members in a row are copies of one chain, and get different noise.
        """
        problem, m = self.problem, self.n_groups
        weights, n = problem.weights, problem.n_states
        size = n_runs * n * m
        uniform = noise(weights, (size + 4096,), self.seed, stream=2)
        jitter = floored(uniform).log().neg_().log_()
        starts = [(sweep * 2_654_435_761 + self.seed) % 4093 for sweep in range(2 * n_sweeps)]

        groups = problem.gather(labels, m)
        costs = self.costs(groups, labels)
        lowest = costs.topk(2, largest=False).values
        margin = (weights * (lowest[..., 1] - lowest[..., 0])).sum(1, keepdim=True)
        # Light states take more noise: their moves cost less.
        typical = weights.square().sum(1, keepdim=True)
        scale = (
            (1.4 if n_runs > 1 else 1) * margin * (typical / weights.maximum(1e-3 * typical)).sqrt()
        )
        scale = scale.view(-1, n_runs * n, 1)
        for sweep in range(n_sweeps):
            temperature = _HOT * (_COLD / _HOT) ** (sweep / (n_sweeps - 1))
            first, second = starts[2 * sweep : 2 * sweep + 2]
            noisy = costs.view(-1, n_runs * n, m)
            noisy.addcmul_(scale, jitter[first : first + size].view(-1, m), value=temperature)
            target = costs.min(-1).indices
            room = self._room(groups, target != labels, target).view(-1, n_runs * n)
            chosen = uniform[second : second + n_runs * n] < 0.8 * room
            labels = torch.where(chosen.view(-1, n), target, labels)
            groups = problem.gather(labels, m)
            costs = self.costs(groups, labels)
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
