"""Soft solutions: minimise ``F = D + I / β``, and split groups that are past their critical β."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from voi_torch.chains.rows import membership
from voi_torch.chains.scatter import add_up, running_totals
from voi_torch.solver.critical import split_strengths
from voi_torch.solver.free_energy import (
    Bounded,
    FreeEnergy,
    Trace,
    relax,
    tolerance,
    trace_updates,
)
from voi_torch.solver.hierarchy import labels_at, merge_tree
from voi_torch.solver.problem import Problem, suits_float32
from voi_torch.solver.regroup import best_partners, choose_merges, pool
from voi_torch.solver.schedule import SMALL
from voi_torch.solver.terms import floored, plogp
from voi_torch.solver.updates import information

_FIRST_STEPS, _MAX_STEPS = 16, 16_384
#: Steps between two rounds of splits. They need not converge to split right.
_ROUND_STEPS = 256


def solve_soft(
    objective: FreeEnergy,
    psi: Tensor,
    max_groups: int,
    seed: int,
    record: bool = False,
    greedy: bool = False,
    n_samples: Tensor | None = None,
    rival: Callable[[int], Tensor] | None = None,
) -> tuple[Tensor, Tensor, Trace | None]:
    """Relax ``psi``, merge groups that coincide and split unstable ones, until none is left.

    Args:
        record: Finish with plain updates from the last split, and return their trace.
        greedy: Also make any merge that lowers F, which may leave the branch of ``psi``.
        n_samples: The counts behind each member, ``[B]``. Their noise then splits no group.
        rival: Gives the hard fit with so many groups. If splits were needed, it is tried too.

    Returns:
        ``psi`` with its groups in use first, whether each member converged, and the trace.
    """
    # Single precision is four times as quick, and finds the groups unless they hardly differ.
    small = objective.problem.batch * objective.problem.n_entries <= SMALL
    rough = objective
    if not (small or record) and suits_float32(objective.beta.reciprocal()):
        rough = objective.to(objective.problem.narrowed())
    dtype, search = psi.dtype, (max_groups, seed, greedy, n_samples)
    first = psi = psi.to(rough.beta.dtype)
    psi, converged, start = _grow(rough, first, *search)
    if rival is not None and start is not first:
        other = loosened(rival(psi.shape[-1]), rough.problem.weights)
        other, _ = _settle(rough, other, converged & False, greedy, rough=True)
        values = [rough.value(x, rough.problem.gather_soft(x)) for x in (other, psi)]
        if len(members := (values[0] < values[1] * (1 - 1e-6)).nonzero().squeeze(1)):
            samples = None if n_samples is None else n_samples[members]
            other, done, _ = _grow(rough.select(members), other[members], *search[:3], samples)
            psi, converged[members] = _put(psi, members, other), done
    if isinstance(objective, Bounded):
        objective.beta = rough.beta.to(dtype)
    if record:
        psi, converged, trace = trace_updates(objective, start)
        return _used_first(_merge(objective, psi, None)[0]), converged, trace
    if not small and n_samples is not None:  # Counts have no further digits to find.
        return *_settle(rough, psi, converged, greedy, rough=False), None
    converged &= dtype != torch.float64
    return *_settle(objective, psi.to(dtype), converged, greedy, rough=False), None


def solve_for_information(
    problem: Problem,
    labels: Tensor,
    limit: float,
    max_groups: int,
    seed: int,
    n_samples: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the least distortion with ``I <= limit``. Returns ``psi``, ``beta`` and ``converged``.

    It starts from the fewest merged groups of ``labels`` that hold more than the limit.
    """
    weights, m = problem.weights, int(labels.max()) + 1
    if limit == 0:
        psi = torch.ones_like(weights).unsqueeze(-1)
        strength = split_strengths(problem, psi, seed)[0].squeeze(1)
        return psi, strength.where(strength > 0, 1).reciprocal(), strength >= 0
    groups = problem.gather(labels, m)
    slots, gains = merge_tree(problem, groups, n_tried=1)
    nats = -plogp(add_up(groups.alpha.unsqueeze(1).expand_as(slots), slots, m)).sum(2)
    level = (nats < limit).sum(1, keepdim=True).clamp_(max=m - 1)
    labels = labels_at(labels, slots, level.squeeze(1) + 1)
    beta = (floored(nats) / floored(running_totals(gains))).gather(1, level).squeeze(1)
    objective = Bounded(problem, beta, limit=limit)
    psi = _blurred(loosened(labels, weights), weights, limit)
    psi, converged, _ = solve_soft(objective, psi, max_groups, seed, n_samples=n_samples)
    return _blurred(psi.to(weights.dtype), weights, limit), objective.beta, converged


def loosened(labels: Tensor, weights: Tensor) -> Tensor:
    """Return labels as a ``psi`` with no zeros, which would hold a sparse chain's states fast."""
    psi = membership(labels, torch.ones_like(weights), int(labels.max()) + 1)
    return psi.lerp(weights.unsqueeze(1) @ psi, 1e-4)


def _blurred(psi: Tensor, weights: Tensor, limit: float) -> Tensor:
    """Mix α into the rows, if need be, so that I is below the limit. I is convex in ``psi``."""
    allowed = limit * (1 - 8 * torch.finfo(psi.dtype).eps)
    share = (1 - allowed / floored(information(psi, weights))).clamp_(min=0)
    return psi.lerp(weights.unsqueeze(1) @ psi, share[:, None, None])


def _grow(
    objective: FreeEnergy,
    psi: Tensor,
    max_groups: int,
    seed: int,
    greedy: bool,
    n_samples: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split while that lowers F. Returns ``psi``, whether it converged, and its last start."""
    problem, start = objective.problem, psi
    unsettled = torch.zeros_like(objective.beta, dtype=torch.bool)
    psi, converged = _settle(objective, psi, unsettled, greedy, rough=True)
    members = torch.arange(problem.batch * (objective.penalty == "information"), device=psi.device)
    for round_ in range(max_groups):
        members = members[psi[members].any(1).sum(1) < max_groups]
        if not len(members):
            break
        part, old = objective.select(members), _used_first(psi[members])
        value = part.value(old, part.problem.gather_soft(old))
        samples = None if n_samples is None else n_samples[members]
        split, grew = _split_unstable(part, old, max_groups, seed + round_, samples)
        if not len(growing := grew.nonzero().squeeze(1)):
            break
        part, split, members = part.select(growing), split[growing], members[growing]
        trial, settled = _settle(part, split, unsettled[members], greedy, rough=True)
        # Where groups keep splitting and merging again, F alone says when to stop.
        gained = trial.any(1).sum(1) > old[growing].any(1).sum(1)
        bar = value[growing] * torch.where(gained, 1.0, 1 - 1e-6)
        lower = part.value(trial, part.problem.gather_soft(trial)) < bar
        if not len(members := members[lower]):
            break
        psi, start = _put(psi, members, trial[lower]), _put(start, members, split[lower])
        converged[members] = settled[lower]
        objective.beta = objective.beta.index_copy(0, members, part.beta[lower])
    return psi, converged, start


def _settle(
    objective: FreeEnergy, psi: Tensor, converged: Tensor, greedy: bool, rough: bool
) -> tuple[Tensor, Tensor]:
    """Relax and merge the members that have not converged. Those that are done drop out."""
    converged, steps, spent = converged.clone(), _FIRST_STEPS, 0
    max_steps = _ROUND_STEPS if rough else _MAX_STEPS
    while spent < max_steps and len(members := (~converged).nonzero().squeeze(1)):
        part = objective.select(members)
        relaxed, done = relax(part, _used_first(psi[members]), steps, rough)
        merged = torch.zeros_like(done)
        if rough or spent or not done.all():  # Otherwise the groups have been tested as they are.
            # Early on, groups that will part may still look better together.
            eager = (done | (spent >= 2 * _FIRST_STEPS)) if greedy else None
            relaxed, merged = _merge(part, relaxed, eager)
        psi, converged[members] = _put(psi, members, relaxed), done & ~merged
        objective.beta = objective.beta.index_copy(0, members, part.beta)
        spent += steps
        # Each call loses the momentum, and a slow chain needs thousands of steps to gain it.
        steps = spent
    return _used_first(psi), converged


def _split_unstable(
    objective: FreeEnergy, psi: Tensor, max_groups: int, seed: int, n_samples: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Divide the groups that are past their critical β, as far as there is room.

    Returns the new ``psi``, and whether each member gained a group.
    """
    problem = objective.problem
    alpha = (psi * problem.weights.unsqueeze(-1)).sum(1)
    noise = torch.zeros_like(alpha) if n_samples is None else _noise(problem, psi, n_samples)
    # No chain has a strength above 1.
    if n_samples is not None and (noise.where(alpha > 0, 1) >= 1).all():
        return psi, alpha[:, 0] < 0
    bar = None if isinstance(objective, Bounded) else objective.beta.reciprocal().unsqueeze(1)
    if n_samples is not None:
        bar = noise if bar is None else bar.maximum(noise)
    strength, direction = split_strengths(problem, psi, seed, 8, bar)
    strength = strength.where(strength > noise, 0)
    objective.before_splits(psi, strength)
    excess = (objective.beta.unsqueeze(1) * strength - 1).clamp_(min=0, max=1e6)
    place = (alpha * excess).argsort(descending=True, stable=True).argsort()
    room = max_groups - (alpha > 0).sum(1, keepdim=True)
    splits = (excess > 1e-6 + tolerance(psi)) & (place < room)
    # The two halves start as far apart as they settle just past a continuous transition.
    leaving = (2 * (3 * excess).sqrt().unsqueeze(1) * direction).sigmoid_()
    leaving *= psi * splits.unsqueeze(1)
    return _used_first(torch.cat([psi - leaving, leaving], -1)), splits.any(1)


def _noise(problem: Problem, psi: Tensor, n_samples: Tensor) -> Tensor:
    """Return twice the strength that sampling alone gives each group, ``[B, m]``."""
    groups, n_samples = problem.gather_soft(psi), n_samples.to(psi.dtype).unsqueeze(1)
    n_rows = (psi * problem.weights.unsqueeze(-1) * n_samples.unsqueeze(1)).clamp_(max=psi).sum(1)
    n_columns = (groups.sums[0] * n_samples.unsqueeze(1)).clamp_(max=1).sum(1)
    return 2 * (n_rows.sqrt() + n_columns.sqrt()).square() / floored(groups.alpha * n_samples)


def _merge(objective: FreeEnergy, psi: Tensor, greedy: Tensor | None) -> tuple[Tensor, Tensor]:
    """Drop the groups that have faded out, and pool those that coincide or, where ``greedy``, gain.

    Returns the new ``psi``, and whether it has fewer groups than before, ``[B]``.
    """
    problem, before = objective.problem, psi.any(1).sum(1)
    weights = problem.weights.unsqueeze(1)
    psi = psi * ((psi.amax(1, keepdim=True) > 1e-6) & (weights @ psi > 0))
    psi = psi / floored(psi.sum(-1, keepdim=True))
    groups = problem.gather_soft(psi)
    for _ in range(psi.shape[-1] - 1):
        costs, partner = best_partners(problem, groups, n_tried=1)
        alpha = groups.alpha, groups.alpha.gather(1, partner)
        costs = costs - tolerance(psi) * alpha[0].minimum(alpha[1])
        alike = costs <= 0
        if greedy is not None:
            others = psi.gather(2, partner.unsqueeze(1).expand_as(psi))
            saved = _mixing(*alpha) - (weights @ _mixing(psi, others)).squeeze(1)
            costs -= saved.clamp_(min=0) * (greedy / objective.beta).unsqueeze(1)
        if not (costs <= 0).any():
            break
        gaining = choose_merges(costs, partner, quota=0)
        target = torch.where(alike.any(1, keepdim=True), _joined(alike, partner), gaining)
        psi, groups = pool(psi, target), groups.map(partial(pool, target=target))
    return psi, psi.any(1).sum(1) < before


def _joined(alike: Tensor, partner: Tensor) -> Tensor:
    """Send each slot that is like its partner far down the chain of such slots, ``[B, m]``."""
    slots = torch.arange(alike.shape[1], device=alike.device).expand_as(partner)
    partner = partner.where(alike, slots)
    target = partner.minimum(slots).scatter_reduce(1, partner, slots, "amin")
    for _ in range(3):
        target = target.gather(1, target)
    return target


def _mixing(one: Tensor, other: Tensor) -> Tensor:
    return plogp(one + other).sub_(plogp(one)).sub_(plogp(other))


def _put(psi: Tensor, members: Tensor, part: Tensor) -> Tensor:
    """Return ``psi`` with these members replaced, padding the narrower with zeros."""
    if len(members) == len(psi):
        return part
    width = max(psi.shape[-1], part.shape[-1])
    psi, part = (torch.nn.functional.pad(x, (0, width - x.shape[-1])) for x in (psi, part))
    return psi.index_copy(0, members, part)


def _used_first(psi: Tensor) -> Tensor:
    """Move the groups in use to the front, and cut the columns that no member uses."""
    free = psi.sum(1) == 0
    order = free.long().argsort(stable=True)[:, : int((~free).sum(1).max())]
    return psi.gather(2, order.unsqueeze(1).expand(-1, psi.shape[1], -1))
