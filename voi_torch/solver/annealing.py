"""Deterministic annealing: the paper's update at a rising β, in several runs side by side.

Plain updates freeze on sparse rows, because a state's own row sits in its group's centre. These
take each state's share out first, and so can still move it when the groups have become hard.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from voi_torch.chains.rows import membership
from voi_torch.solver.problem import Problem, total
from voi_torch.solver.schedule import is_check, noise
from voi_torch.solver.terms import floored

#: The first β of the run from the start, and of the hottest and the coldest other run, and the last
#: β of all, each times the mean gap between a state's two best groups. Hot runs do best on average,
#: but tend to end in one place.
_WARM, _HOT, _COLD, _LAST = 2.0, 0.4, 11.0, 14.0
#: The share of an update that is made. All states move at once, so a whole one would overshoot.
_STEP = 0.85
#: The most weight that one update may send to a group, over what it holds.
_GROWTH = 1.05


def anneal(
    problem: Problem, start: Tensor, points: Tensor, m: int, seed: int, effort: float
) -> tuple[Tensor, Tensor]:
    """Return the labels of the best run, and whether a single move could still improve them.

    One run begins at ``start``, ``[B, n]``. Each of the others gathers the states around ``m``
    random ones, by the directions of their ``points``, ``[B, n, d]``.
    """
    n_runs, n_sweeps = _plan(problem, m, effort)
    if n_sweeps < 4 or m > problem.n_states:
        return start, start[:, 0] >= 0
    # On the CPU, parts of a batch that fit in the cache are quicker than the whole.
    size = max(1, 2**17 // (n_runs * m * problem.n_states)) if start.is_cpu else problem.batch
    draws = noise(points, (n_runs, 1, problem.n_states + n_sweeps), seed, stream=2)
    if size >= problem.batch:
        return _run(problem, _starts(problem, start, points, m, draws), draws)
    parts = []
    for members in torch.arange(problem.batch, device=start.device).split(size):
        part = problem.select(members)
        parts.append(_run(part, _starts(part, start[members], points[members], m, draws), draws))
    labels, restless = map(torch.cat, zip(*parts, strict=True))
    return labels, restless


def _plan(problem: Problem, m: int, effort: float) -> tuple[int, int]:
    """Return the number of runs, and of the sweeps in each."""
    n, entries = problem.n_states, problem.n_entries
    width, side = entries / n, max(n, sum(term.rows.shape[2] for term in problem.terms))
    # Small tables take hardly longer for more runs. With few groups, runs end further apart.
    free = min(16, 11_000 / (side * m))
    useful = min(32, n / 4, min(width, 256) / (3 * m) + 64 / m**2)
    affordable = 5e7 / (m * (entries + 50 * side))
    n_runs = max(1, int(min(effort, 1) * max(free, min(useful, affordable))))
    n_sweeps = max(min(8 + n / 7, 16), width / 4, 100 / n_runs)
    work = entries + m * (min(entries, 3 * m * side) + 2 * side)  # Few entries need a logarithm.
    return n_runs, int(effort * min(36, n_sweeps, 1.5e8 / work))


def _starts(problem: Problem, start: Tensor, points: Tensor, m: int, draws: Tensor) -> Tensor:
    """Return the memberships of each run, ``[B, runs, m, n]``.

    States come last, where reductions over the groups are several times quicker.
    """
    batch, n = start.shape
    keys = draws[:, 0, :n].log() / problem.weights.unsqueeze(1)  # This samples by weight.
    chosen = keys.topk(m).indices.view(batch, -1, 1).expand(-1, -1, points.shape[2])
    points = points / floored(points.norm(dim=2, keepdim=True))
    psi = torch.bmm(points.gather(1, chosen).mul_(4), points.mT).view(batch, -1, m, n).softmax(2)
    psi[:, 0].fill_(1e-9).scatter_(1, start.unsqueeze(1), 1.0)
    return psi


def _run(problem: Problem, psi: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Anneal ``psi`` in place, for as many sweeps as there are more ``draws`` than states."""
    (batch, n_runs, m, n), column = psi.shape, problem.weights.unsqueeze(-1)
    parts = [term.cavity_costs(problem.weights, m) for term in problem.terms]
    weights, side_by_side = column.view(batch, 1, 1, n), psi.view(batch, -1, n).mT

    def masses(x: Tensor) -> Tensor:
        return torch.bmm(x.view(batch, -1, n), column).view(batch, n_runs, -1, 1)

    # A heavy state moves whole or not at all: shared out, it would blur several groups.
    grain, step = (4 * m * weights).clamp_(max=1), weights.new_tensor(_STEP)
    kicks, slack = (draws < step).to(psi.dtype), weights / 2
    # Light states are kept warmer, since their moves cost less.
    chill = (weights / weights.square().sum(3, keepdim=True)).clamp_(min=1e-3).pow_(0.25)
    for sweep, beta in enumerate(_schedule(n_runs, draws.shape[2] - n).to(psi)):
        memberships, alpha = side_by_side.contiguous(), masses(psi)
        costs = total(part(memberships) for part in parts).mT.contiguous().view_as(psi)
        costs -= costs.amin(2, keepdim=True)
        if is_check(sweep + 1):
            gaps = torch.threshold(costs, 0, torch.inf).amin(2).nan_to_num_(0, 0)
            scale = chill / floored(masses(gaps))
        update = torch.addcmul(alpha.log(), costs, scale * beta).clamp_(min=-50).softmax(2)
        # A light group looks cheap to every state, so it may only grow a little at a time.
        update *= slack.add(alpha, alpha=_GROWTH).div_(masses(update)).clamp_(max=1)
        # What a group turns away stays where it was.
        share = torch.lerp(step, kicks[..., sweep : sweep + n], grain)
        psi.addcmul_(psi, update.sum(2, keepdim=True).mul_(share), value=-0.999_999)
        psi.addcmul_(update, share)

    labels = psi.max(2, keepdim=True).indices
    psi.zero_().scatter_(2, labels, 1.0)
    kept = problem.kept(problem.gather_soft(side_by_side)).view(batch, -1, m)
    best = kept.sum(2, dtype=torch.float64).argmax(1)
    labels = labels[torch.arange(batch, device=best.device), best, 0]
    hard = membership(labels, torch.ones_like(problem.weights), m)
    return labels, (total(part(hard) for part in parts).argmin(2) != labels).any(1)


@lru_cache(maxsize=8)
def _schedule(n_runs: int, n_sweeps: int) -> Tensor:
    """Return ``−β`` in units of the mean gap, ``[n_sweeps, n_runs, 1, 1]``."""
    firsts = np.r_[_WARM, np.geomspace(_HOT, _COLD, n_runs)[1:]]
    return torch.from_numpy(-np.geomspace(firsts, _LAST, n_sweeps)[..., None, None])
