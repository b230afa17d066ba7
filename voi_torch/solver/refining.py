"""Improving a partition whose groups do not stand clear."""

from collections.abc import Callable

import torch
from torch import Tensor

from voi_torch.solver.annealing import anneal
from voi_torch.solver.moves import Mover
from voi_torch.solver.problem import Groups, Problem, group_totals
from voi_torch.solver.regroup import (
    best_partners,
    merge_bounds,
    merge_down,
    propose_splits,
)
from voi_torch.solver.spectral import (
    leading_spectrum,
)


def refine(mover: Mover, labels: Tensor, points: Tensor | None, effort: float) -> Tensor:
    """Improve labels by exact moves, splitting and merging, and annealing."""
    labels = mover.descend(labels, max_sweeps=4)
    labels, settled = regroup(mover, labels, max_rounds=1 if effort else 6)

    def search(members: Tensor) -> Tensor:
        exact, start, m = mover.select(members), labels[members], mover.n_groups
        part = exact.problem
        if points is None:
            vectors = leading_spectrum(part, min(m + 3, part.n_states), mover.seed).vectors
        else:
            vectors = points[members]
        # Many groups leave time for few runs, which would seldom part two that share a slot.
        found = anneal_and_mend(exact, start, vectors, effort, always_regroup=m > 8)
        score, before = (part.score(part.gather(x, m)) for x in (found, start))
        return torch.where((score > before + _rounding(part, before)).unsqueeze(1), found, start)

    return redo(labels, ~settled, search) if effort else labels


def anneal_and_mend(
    mover: Mover, start: Tensor, points: Tensor, effort: float, always_regroup: bool = False
) -> Tensor:
    problem, m = mover.problem, mover.n_groups
    found, restless = anneal(problem, start, points, m, mover.seed, effort)
    # Where every move upsets the balance, as when states mostly stay put, few go ahead at once.
    n_sweeps = max(8, min(64, 2**23 // (problem.n_entries + problem.n_states * m)))
    labels = redo(found, restless, lambda some: mover.select(some).descend(found[some], n_sweeps))
    # Groups may be empty or alike, and a very heavy state moves only along with its followers.
    done = (m * problem.weights.amax(1) < 1) & (not always_regroup)
    done &= stand_apart(problem, problem.gather(labels, m), 1e-6)
    return redo(labels, ~done, lambda rest: regroup(mover.select(rest), labels[rest], 6)[0])


def _rounding(problem: Problem, score: Tensor) -> Tensor:
    return 4 * torch.finfo(problem.weights.dtype).eps * score.abs()


def redo(labels: Tensor, mask: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
    """Replace the labels of the members in ``mask`` by ``solve`` of their indices."""
    members = mask.nonzero().squeeze(1)
    return labels.index_copy(0, members, solve(members)) if len(members) else labels


def regroup(mover: Mover, labels: Tensor, max_rounds: int) -> tuple[Tensor, Tensor]:
    """Split every group and merge back down, for as long as that pays.

    Returns the labels, and whether they have settled with no split near the cost of a merge.
    """
    problem, m = mover.problem, mover.n_groups
    groups = problem.gather(labels, m)
    score = problem.score(groups)
    splits = propose_splits(problem, labels, m, mover.seed + max_rounds, n_steps=4, n_updates=1)
    trial = merge_down(problem, labels + m * splits.side, 2 * m, m)
    trial = mover.descend(trial, max_sweeps=6)
    rise = problem.score(problem.gather(trial, m)) - score
    # A tie goes to the trial, whose groups are distinct.
    taken = rise >= -_rounding(problem, score)
    labels = torch.where(taken.unsqueeze(1), trial, labels)
    rising = rise > 1e-3 * (score - problem.score(problem.whole()))

    # A round that only fills free slots is not counted.
    before = groups.alpha.count_nonzero(1)
    after = group_totals(problem.weights, labels, m).count_nonzero(1)
    filling = (rise > 0) & (before < after) & (after < m)
    rounds_left = max_rounds - int(not filling.any())
    if (after < m).any():  # Rounding may have moved a state to a free slot, for no gain.
        labels = merge_down(problem, labels, m, m)

    def again(members: Tensor) -> Tensor:
        return regroup(mover.select(members), labels[members], rounds_left)[0]

    if rounds_left:
        return redo(labels, rising | filling, again), torch.zeros_like(rising)
    cheapest = best_partners(problem, groups)[0].amin(1)
    return labels, (cheapest > 3 * splits.gain.amax(1)) & ~rising


def stand_apart(problem: Problem, groups: Groups, least: Tensor | float) -> Tensor:
    """Say whether all slots are in use, and every merge costs more than ``least``."""
    return (merge_bounds(problem, groups).amin((1, 2)) > least) & groups.alpha.all(1)
