"""The alternating updates of the paper, soft and in the hard limit."""

import math

import torch
from torch import Tensor

from voi_torch.solver.problem import Groups, Problem
from voi_torch.solver.schedule import is_check
from voi_torch.solver.terms import plogp


def nearest_groups(problem: Problem, groups: Groups) -> Tensor:
    """Return the group in use whose centre is nearest to each state, ``[B, n]``."""
    closed = torch.where(groups.alpha > 0, 0, torch.inf).to(groups.alpha.dtype).unsqueeze(1)
    return problem.costs(groups).add_(closed).min(-1).indices


def harden(problem: Problem, labels: Tensor, n_groups: int, max_steps: int) -> Tensor:
    """Run the updates at infinite β, which are Lloyd's, until the labels stand still."""
    for step in range(1, max_steps + 1):
        previous, labels = labels, nearest_groups(problem, problem.gather(labels, n_groups))
        if step < max_steps and is_check(step) and torch.equal(previous, labels):
            break
    return labels


def assign_states(costs: Tensor, alpha: Tensor, beta: Tensor | float) -> Tensor:
    """Return ``ψ_ij ∝ α_j exp(−β g_ij)``, ``[..., n, m]`` (Proposition 3.1).

    A group without mass receives no states. A constant may be added to any row of ``costs``.
    """
    # Stay in log space: exp(-beta * costs) underflows late in annealing.
    return normalised_exp_((costs * -beta).add_(alpha.log().unsqueeze(-2)))


def normalised_exp_(logits: Tensor) -> Tensor:
    """Take the softmax of the last axis in place, with negligible probabilities as exact zeros.

    As subnormal numbers they would slow the exponential and every product after it.
    """
    least = -40 if logits.dtype == torch.float32 else -300
    odds = logits.sub_(logits.amax(-1, keepdim=True)).clamp_(min=least).exp_()
    odds = torch.threshold_(odds, 2 * math.exp(least), 0)
    return odds.div_(odds.sum(-1, keepdim=True))


def information(psi: Tensor, weights: Tensor) -> Tensor:
    """Return ``I = Σ γ_i ψ_ij log(ψ_ij / α_j)``, ``[...]``, for ``psi`` ``[..., n, m]``."""
    alpha = (psi * weights.unsqueeze(-1)).sum(-2)
    return (-uncertainty(psi, weights) - plogp(alpha).sum(-1)).clamp_(min=0)


def uncertainty(psi: Tensor, weights: Tensor) -> Tensor:
    """Return the entropy of a state's group, averaged over the states, ``[...]``."""
    return -(plogp(psi).sum(-1) * weights).sum(-1)
