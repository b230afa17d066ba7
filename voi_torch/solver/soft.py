"""Soft solutions: minimise ``F = D + I / β``, and split groups that are past their critical β."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from voi_torch.solver.critical import split_strengths
from voi_torch.solver.problem import Groups, Problem
from voi_torch.solver.regroup import best_partners, choose_merges, pool
from voi_torch.solver.schedule import is_check
from voi_torch.solver.terms import floored
from voi_torch.solver.updates import assign_states, information, uncertainty

Penalty = Literal["information", "entropy"]


class Trace(NamedTuple):
    """One value per update, each ``[..., iterations]``."""

    free_energy: Tensor
    distortion: Tensor
    cross_entropy: Tensor
    """``−Σ γ_i ψ_ij log ψ'_ij``, with ``ψ'`` the partition one update earlier."""


@dataclass(frozen=True)
class FreeEnergy:
    """The objective at one β per member, ``[B]``, and the update that lowers it.

    The entropy penalty is ``F = D − H(group | state) / β``: its update leaves α out.
    """

    problem: Problem
    beta: Tensor
    penalty: Penalty = "information"

    def update(self, groups: Groups) -> Tensor:
        prior = groups.alpha if self.penalty == "information" else groups.alpha.sign()
        costs = self.problem.costs(groups)
        # Taking the least cost out first keeps a huge beta from swamping log(alpha).
        nearest = costs.masked_fill(prior.unsqueeze(1) == 0, torch.inf).amin(-1, keepdim=True)
        return assign_states(costs.sub_(nearest).clamp_(min=0), prior, self.beta[:, None, None])

    def value(self, psi: Tensor, groups: Groups) -> Tensor:
        weights = self.problem.weights
        if self.penalty == "information":
            return self.problem.distortion(groups) + information(psi, weights) / self.beta
        return self.problem.distortion(groups) - uncertainty(psi, weights) / self.beta


def relax(objective: FreeEnergy, psi: Tensor, max_cycles: int = 512) -> tuple[Tensor, Tensor]:
    """Iterate the updates to a fixed point. Returns ``psi`` and whether it converged, ``[B]``.

    Near a critical β the plain updates crawl, so each cycle extrapolates from two of them
    (Varadhan and Roland's SQUAREM) and keeps the jump only if it lowers F further.
    """
    problem = objective.problem
    weights = problem.weights.unsqueeze(-1)
    groups = problem.gather_soft(psi)
    done = torch.zeros_like(weights[:, :1], dtype=torch.bool)
    reach = torch.full_like(weights[:, :1], 4.0)
    for cycle in range(1, max_cycles + 1):
        once = objective.update(groups)
        twice = objective.update(problem.gather_soft(once))
        step, bend = once - psi, twice - 2 * once + psi
        norms = [(weights * x.square()).sum((1, 2), keepdim=True) for x in (step, bend)]
        length = (norms[0] / floored(norms[1])).sqrt_().clamp_(min=1).minimum(reach)
        jump = (psi + 2 * length * step + length.square() * bend).maximum(twice / 64)
        jump = objective.update(problem.gather_soft(jump / jump.sum(-1, keepdim=True)))
        values = [objective.value(x, problem.gather_soft(x)) for x in (jump, twice)]
        blur = 4 * torch.finfo(psi.dtype).eps * (1 + values[1].abs())
        better = (values[0] <= values[1] + blur)[:, None, None]
        reach = torch.where(better, reach.maximum(4 * length), (length / 4).clamp(min=2))
        psi = torch.where(done, psi, torch.where(better, jump, twice))
        done = done | (step.abs().amax((1, 2), keepdim=True) <= tolerance(psi))
        if is_check(cycle):
            members = (~done.flatten()).nonzero().squeeze(1)
            if not len(members):
                break
            if 4 * len(members) <= len(psi):
                # The few that crawl go on alone.
                rest = FreeEnergy(
                    problem.select(members), objective.beta[members], objective.penalty
                )
                psi[members], done[members, 0, 0] = relax(rest, psi[members], max_cycles - cycle)
                break
        groups = problem.gather_soft(psi)
    return psi, done.flatten()


def trace_updates(
    objective: FreeEnergy, psi: Tensor, max_steps: int = 16_384
) -> tuple[Tensor, Tensor, Trace]:
    """Like ``relax``, with the paper's plain updates and a record of each."""
    problem = objective.problem
    groups, rows = problem.gather_soft(psi), []
    for step in range(1, max_steps + 1):
        previous, psi = psi, objective.update(groups)
        groups = problem.gather_soft(psi)
        surprise = -((psi * floored(previous).log()).sum(-1) * problem.weights).sum(-1)
        rows.append((objective.value(psi, groups), problem.distortion(groups), surprise))
        done = (psi - previous).abs().amax((1, 2)) <= tolerance(psi)
        if is_check(step) and done.all():
            break
    return psi, done, Trace(*(torch.stack(column, -1) for column in zip(*rows, strict=True)))


def solve_soft(
    objective: FreeEnergy, psi: Tensor, max_groups: int, seed: int, record: bool = False
) -> tuple[Tensor, Tensor, Trace | None]:
    """Relax ``psi``, merge duplicate groups and split unstable ones, until none is left.

    Returns ``psi`` with its groups in use first, whether each member converged and, if ``record``
    is set, the trace of the updates since the last split.
    """
    problem = objective.problem

    def settle(psi: Tensor) -> tuple[Tensor, Tensor, Trace | None]:
        psi, done, trace = (
            trace_updates(objective, psi) if record else (*relax(objective, psi), None)
        )
        return merge_duplicates(problem, psi), done, trace

    psi, converged, trace = settle(psi)
    if objective.penalty == "entropy":
        return psi, converged, trace
    value = objective.value(psi, problem.gather_soft(psi))
    active = torch.ones_like(converged)
    for round_ in range(max_groups):
        trial, grew = split_unstable(objective, psi, max_groups, seed + round_)
        active &= grew
        if not active.any():
            break
        trial, settled, trial_trace = settle(_either(active, trial, psi))
        trial_value = objective.value(trial, problem.gather_soft(trial))
        active &= trial_value < value
        psi = _either(active, trial, psi)
        value, converged = trial_value.where(active, value), settled.where(active, converged)
        trace = trial_trace if record and active.any() else trace
    return _used_first(psi, problem.weights), converged, trace


def solve_for_information(
    problem: Problem, limit: float, max_groups: int, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Find by bisection the largest β whose solution has ``I <= limit`` (Definition 3.11).

    Returns ``psi``, ``beta`` and ``converged``.
    """
    psi = torch.ones_like(problem.weights).unsqueeze(-1)
    first = split_strengths(problem, psi, seed)[0].squeeze(1)
    low = first.where(first > 0, 1).reciprocal()
    high = torch.full_like(low, torch.inf)
    converged = torch.ones_like(low, dtype=torch.bool)
    done = (first == 0) | (limit == 0)
    ceiling, beyond = 1e6 * low, psi
    for step in range(1, 49):
        if is_check(step) and done.all():
            break
        beta = torch.where(high.isinf(), 2 * low, (low * high).sqrt())
        trial, settled, _ = solve_soft(FreeEnergy(problem, beta), psi, max_groups, seed)
        used = information(trial, problem.weights)
        fits, exceeds = (used <= limit) & ~done, (used > limit) & ~done
        psi = _either(fits, trial, psi)
        beyond = _either(exceeds, trial, beyond)
        low, high = beta.where(fits, low), beta.where(exceeds, high)
        converged = settled.where(fits, converged)
        done = done | (fits & (used >= 0.999 * limit)) | (high < 1.0005 * low) | (low > ceiling)

    # Where I jumps over the limit, the best partition uses each side for a share of the time.
    under, over = (information(x, problem.weights) for x in (psi, beyond))
    room = psi.any(1).sum(1) + beyond.any(1).sum(1) <= max_groups
    share = (limit * (1 - 1e-9) - under) / (over - under)
    share = share.where(room & (under < 0.99 * limit) & (over > limit), 0)[:, None, None]
    psi = torch.cat([(1 - share) * psi, share * beyond], -1)
    return _used_first(psi, problem.weights), low, converged


def split_unstable(
    objective: FreeEnergy, psi: Tensor, max_groups: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Divide the groups that are past their critical β, as far as there is room.

    Returns the new ``psi``, and whether each member gained a group.
    """
    problem = objective.problem
    alpha = (psi * problem.weights.unsqueeze(-1)).sum(1)
    strength, direction = split_strengths(problem, psi, seed, max_restarts=8)
    excess = (objective.beta.unsqueeze(1) * strength - 1).clamp_(min=0, max=1e6)
    place = (alpha * excess).argsort(descending=True, stable=True).argsort()
    room = max_groups - (alpha > 0).sum(1, keepdim=True)
    splits = (excess > 1e-6) & (place < room)
    # The two halves start as far apart as they settle just past a continuous transition.
    leaving = (2 * (3 * excess).sqrt().unsqueeze(1) * direction).sigmoid_()
    leaving *= psi * splits.unsqueeze(1)
    return _used_first(torch.cat([psi - leaving, leaving], -1), problem.weights), splits.any(1)


def merge_duplicates(problem: Problem, psi: Tensor) -> Tensor:
    """Pool groups whose centres coincide, and drop those that have faded out."""
    psi = psi * (psi.amax(1, keepdim=True) > 1e-6)
    psi = psi / psi.sum(-1, keepdim=True)
    for _ in range(psi.shape[-1]):
        groups = problem.gather_soft(psi)
        costs, partner = best_partners(problem, groups)
        lighter = groups.alpha.minimum(groups.alpha.gather(1, partner))
        costs = costs - tolerance(psi) * lighter
        if not (costs <= 0).any():
            break
        psi = pool(psi, choose_merges(costs, partner, quota=0))
    return _used_first(psi, problem.weights)


def _either(mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Take ``new`` for the members in ``mask``, padding the narrower partition with free slots."""
    width = max(new.shape[-1], old.shape[-1])
    new, old = (torch.nn.functional.pad(psi, (0, width - psi.shape[-1])) for psi in (new, old))
    return torch.where(mask[:, None, None], new, old)


def _used_first(psi: Tensor, weights: Tensor) -> Tensor:
    """Move the groups in use to the front, and cut the columns that no member uses."""
    free = (psi * weights.unsqueeze(-1)).sum(1) == 0
    order = free.long().argsort(stable=True)[:, : int((~free).sum(1).max())]
    return psi.gather(2, order.unsqueeze(1).expand(-1, psi.shape[1], -1))


def tolerance(psi: Tensor) -> float:
    """Return the change in ``psi`` below which an update counts as standing still."""
    return 1e-10 if psi.dtype == torch.float64 else 2e-5
