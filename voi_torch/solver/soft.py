"""Soft solutions: minimise ``F = D + I / β``, and split groups that are past their critical β."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from voi_torch.solver.critical import split_strengths
from voi_torch.solver.problem import Groups, Problem
from voi_torch.solver.regroup import best_partners, choose_merges, either, pool
from voi_torch.solver.schedule import is_check
from voi_torch.solver.terms import floored
from voi_torch.solver.updates import assign_states, information, uncertainty

Penalty = Literal["information", "entropy"]

_MAX_CYCLES = 512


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


def relax(
    objective: FreeEnergy, psi: Tensor, max_cycles: int = _MAX_CYCLES
) -> tuple[Tensor, Tensor]:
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
        rounding = 4 * torch.finfo(psi.dtype).eps * (1 + values[1].abs())
        better = (values[0] <= values[1] + rounding)[:, None, None]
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
    psi, converged, last_start = _grow(objective, psi, max_groups, seed)
    trace = None
    if record:
        psi, converged, trace = trace_updates(objective, last_start)
    elif not converged.all():
        psi, converged = relax(objective, psi, 8 * _cycles(objective.problem, psi))
    else:
        return psi, converged, None
    return merge_duplicates(objective.problem, psi), converged, trace


def _grow(
    objective: FreeEnergy, psi: Tensor, max_groups: int, seed: int, limit: float = math.inf
) -> tuple[Tensor, Tensor, Tensor]:
    """Split until all groups are stable or I passes ``limit``. Also returns the last split."""
    problem, start = objective.problem, psi

    def settle(psi: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        psi, done = relax(objective, psi, _cycles(problem, psi))
        psi = merge_duplicates(problem, psi)
        return psi, done, objective.value(psi, problem.gather_soft(psi))

    psi, converged, value = settle(psi)
    active = torch.full_like(converged, objective.penalty == "information")
    for round_ in range(max_groups):
        split, grew = split_unstable(objective, psi, max_groups, seed + round_)
        active &= grew & (information(psi, problem.weights) <= limit)
        if not active.any():
            break
        trial, settled, trial_value = settle(either(active, split, psi))
        # Where groups keep splitting and merging again, F alone says when to stop.
        gained = trial.any(1).sum(1) > psi.any(1).sum(1)
        active &= trial_value < value * torch.where(gained, 1.0, 1 - 1e-6)
        psi, start = either(active, trial, psi), either(active, split, start)
        value, converged = trial_value.where(active, value), settled.where(active, converged)
    return _used_first(psi, problem.weights), converged, start


def _cycles(problem: Problem, psi: Tensor) -> int:
    """Give a large problem fewer cycles between splits: they need not converge to split right."""
    work = (problem.n_states + problem.n_entries / 16) * psi.shape[-1]
    return int(min(_MAX_CYCLES // 4, max(8, 2e5 / work)))


def solve_for_information(
    problem: Problem, limit: float, max_groups: int, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Find by bisection the largest β whose solution has ``I <= limit`` (Definition 3.11).

    Returns ``psi``, ``beta`` and ``converged``.
    """
    weights = problem.weights
    psi = torch.ones_like(weights).unsqueeze(-1)
    first = split_strengths(problem, psi, seed)[0].squeeze(1)
    low = first.where(first > 0, 1).reciprocal()
    high = torch.full_like(low, torch.inf)
    converged = torch.ones_like(low, dtype=torch.bool)
    done = (first == 0) | (limit == 0)
    ceiling, beyond = 1e6 * low, psi
    for _ in range(48):
        if done.all():
            break
        beta = torch.where(high.isinf(), 2 * low, (low * high).sqrt())
        trial, settled, _start = _grow(FreeEnergy(problem, beta), psi, max_groups, seed, limit)
        used = information(trial, weights)
        fits, exceeds = (used <= limit) & ~done, (used > limit) & ~done
        psi, beyond = either(fits, trial, psi), either(exceeds, trial, beyond)
        low, high = beta.where(fits, low), beta.where(exceeds, high)
        converged = settled.where(fits, converged)
        done = done | (fits & (used >= 0.999 * limit)) | (high < 1.002 * low) | (low > ceiling)

    blend = _blend(psi, beyond, weights, limit)
    losses = [problem.distortion(problem.gather_soft(x)) for x in (blend, psi)]
    psi = either((losses[0] < losses[1]) & high.isfinite(), blend, psi)
    return _used_first(psi, weights), low, converged


def _blend(coarse: Tensor, fine: Tensor, weights: Tensor, limit: float) -> Tensor:
    """Go from ``coarse`` towards ``fine`` until I reaches ``limit``, which it may have jumped."""
    overlap = torch.bmm(coarse.mT, fine * weights.unsqueeze(-1))
    base = torch.bmm(coarse, overlap / floored(overlap.sum(-1, keepdim=True)))
    share = torch.zeros_like(base[:, :1, :1])
    for bit in range(1, 21):
        fits = information(base.lerp(fine, share + 2.0**-bit), weights) <= limit
        share += 2.0**-bit * fits[:, None, None]
    return base.lerp(fine, share)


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


def _used_first(psi: Tensor, weights: Tensor) -> Tensor:
    """Move the groups in use to the front, and cut the columns that no member uses."""
    free = (psi * weights.unsqueeze(-1)).sum(1) == 0
    order = free.long().argsort(stable=True)[:, : int((~free).sum(1).max())]
    return psi.gather(2, order.unsqueeze(1).expand(-1, psi.shape[1], -1))


def tolerance(psi: Tensor) -> float:
    """Return the change in ``psi`` below which an update counts as standing still."""
    return 1e-10 if psi.dtype == torch.float64 else 2e-5
