"""Splitting and merging whole groups."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from voi_torch.chains.rows import membership
from voi_torch.solver.problem import Groups, Problem, group_totals
from voi_torch.solver.schedule import noise
from voi_torch.solver.terms import floored, own


class Splits(NamedTuple):
    """A way to cut every group in two."""

    side: Tensor
    """Whether each state leaves its group, ``[B, n]``."""
    gain: Tensor
    """The fall in distortion, ``[B, m]``."""
    strength: Tensor
    """An estimate of each group's ``1 / β_c``, ``[B, m]``."""


def propose_splits(
    problem: Problem, labels: Tensor, n_groups: int, seed: int, n_steps: int = 6, n_updates: int = 2
) -> Splits:
    """Cut all groups at once along their top singular vectors, then run two-group updates."""
    m = n_groups
    direction, strength = split_directions(
        problem, problem.gather(labels, m), labels, seed, n_steps
    )
    side = direction > 0
    for _ in range(n_updates):
        side = nearer_half(problem.costs(problem.gather(labels + m * side, 2 * m)), labels)
    return Splits(side, split_gains(problem, labels, side, m), strength)


def split_directions(
    problem: Problem, groups: Groups, labels: Tensor, seed: int, n_steps: int
) -> tuple[Tensor, Tensor]:
    """Return the leading eigenvectors of all groups in one ``[B, n]``, and their eigenvalues."""
    weights, m, respond = problem.weights, groups.alpha.shape[1], problem.linearise(groups)
    direction = noise(weights, (problem.n_states,), seed, stream=3).sub_(0.5).expand_as(weights)
    for _ in range(n_steps):
        direction = own(respond(membership(labels, weights * direction, m)), labels)
        strength = group_totals(weights * direction.square(), labels, m).sqrt_()
        direction = direction / floored(strength).gather(1, labels)
    return direction, strength


def nearer_half(costs: Tensor, labels: Tensor) -> Tensor:
    """Say whether each state of group ``j`` prefers slot ``m + j`` to slot ``j``."""
    return own(costs, labels + costs.shape[-1] // 2) < own(costs, labels)


def split_gains(problem: Problem, labels: Tensor, side: Tensor, m: int) -> Tensor:
    """Return the fall in distortion if the states in ``side`` leave their groups, ``[B, m]``."""
    halves = problem.gather(labels + m * side, 2 * m)
    apart, together = (
        problem.kept(halves),
        problem.kept(halves.map(lambda x: x[..., :m] + x[..., m:])),
    )
    return apart[:, :m] + apart[:, m:] - together


def merge_bounds(problem: Problem, groups: Groups) -> Tensor:
    """Estimate from below what merging each pair costs, ``[B, m, m]``; infinite if impossible."""
    return problem.merges(groups).bounds


def best_partners(problem: Problem, groups: Groups, n_tried: int = 3) -> tuple[Tensor, Tensor]:
    """Return each group's cheapest merge, as its exact cost and the partner, both ``[B, m]``.

    A cost within rounding of nothing is returned as 0.
    """
    merges = problem.merges(groups)
    bounds, partners = merges.bounds.topk(min(n_tried, groups.alpha.shape[1]), largest=False)
    costs = torch.stack([merges.exact(partner) for partner in partners.unbind(-1)], -1)
    costs, choice = costs.masked_fill_(bounds.isinf(), torch.inf).min(-1)
    return costs, own(partners, choice)


def choose_merges(costs: Tensor, partner: Tensor, quota: Tensor | int) -> Tensor:
    """Pick the ``quota`` cheapest merges that share no group, and any that cost nothing.

    Returns the slot that each slot goes to, ``[B, m]``.
    """
    rank = costs.argsort(stable=True).argsort()
    # A merge goes ahead if no cheaper one involves either of its groups.
    first = rank.scatter_reduce(1, partner, rank, "amin")
    leads = (first == rank) & (first.gather(1, partner) == rank) & costs.isfinite()
    place = costs.where(leads, torch.inf).argsort(stable=True).argsort()
    slots = torch.arange(costs.shape[1], device=costs.device)
    return torch.where(leads & ((place < quota) | (costs <= 0)), partner, slots)


def pool(x: Tensor, target: Tensor) -> Tensor:
    """Add each column of ``x``, ``[B, any, m]``, into the slot that ``target`` names."""
    if not x.is_cpu and x.is_floating_point():  # A GPU's scatter adds in no fixed order.
        return torch.bmm(x, membership(target, torch.ones_like(x[:, 0]), x.shape[2]))
    return torch.zeros_like(x).scatter_add_(2, target.unsqueeze(1).expand_as(x), x)


def merge_down(problem: Problem, labels: Tensor, capacity: int, n_groups: Tensor | int) -> Tensor:
    """Merge the cheapest pairs until at most ``n_groups`` are left and no two are alike.

    The labels come in below ``capacity``, and go out without gaps.
    """
    groups = problem.gather(labels, capacity)
    slots = torch.arange(capacity, device=labels.device).expand(problem.batch, -1)
    for _ in range(capacity):
        excess = (groups.alpha > 0).sum(1, keepdim=True) - n_groups
        costs, partner = best_partners(problem, groups)
        if not ((excess > 0) | (costs <= 0)).any():
            break
        # Each round takes most of the excess, so there are few rounds.
        target = choose_merges(costs, partner, (3 * excess + 3) // 4)
        groups, slots = groups.map(partial(pool, target=target)), target.gather(1, slots)
    return close_gaps(groups.alpha).gather(1, slots).gather(1, labels)


def close_gaps(alpha: Tensor) -> Tensor:
    """Number the slots in use from 0, in order. A free slot shares a neighbour's number."""
    return ((alpha > 0).cumsum(1) - 1).clamp_(min=0)


def either(mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Take the ``psi`` of ``new`` for the members in ``mask``, padding the narrower with zeros."""
    if len(mask) == 1:
        return new if mask else old
    width = max(new.shape[-1], old.shape[-1])
    new, old = (torch.nn.functional.pad(psi, (0, width - psi.shape[-1])) for psi in (new, old))
    return torch.where(mask[:, None, None], new, old)
