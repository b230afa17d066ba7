"""The search for the best hard partition with a given number of groups.

Each stage runs only for the members of a batch that the stage before left in doubt:

1. a quick spectral start, accepted if the groups stand clear of anything that could replace them;
2. a converged spectral start, exact moves, and splitting and merging;
3. annealing, in as many runs as are cheap.

Small chains go straight from the first stage to the last.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from voi_torch.solver.annealing import anneal
from voi_torch.solver.exact import best_partitions
from voi_torch.solver.moves import Mover, is_stable
from voi_torch.solver.problem import Groups, Problem, group_totals, suits_float32
from voi_torch.solver.regroup import (
    best_partners,
    close_gaps,
    merge_bounds,
    merge_down,
    propose_splits,
)
from voi_torch.solver.spectral import (
    Spectrum,
    converge_spectrum,
    leading_spectrum,
    spectral_labels,
)
from voi_torch.solver.updates import harden, nearest_groups

#: Up to this many states, or a little more for few groups, enumeration is quicker than a search.
ENUMERATE_UP_TO = 10


def partition(
    problem: Problem, n_groups: int, seed: int = 0, start: Tensor | None = None, effort: float = 1.0
) -> Tensor:
    """Return the labels, ``[B, n]``, of the least distortion found with at most ``n_groups``.

    Fewer groups are used where more would gain nothing. Labels have no gaps.

    Args:
        problem: The weights and terms.
        n_groups: The most groups to use.
        seed: Fixes the result.
        start: Labels below ``n_groups`` to improve, in place of a new start.
        effort: Scales the length of the annealing. At 0 there is none.
    """
    m = min(n_groups, problem.n_states)
    if m == 1:
        return torch.zeros_like(problem.weights, dtype=torch.int64)
    if problem.n_states <= ENUMERATE_UP_TO + (m <= 8) + (m <= 4):
        return exact_partition(problem, m)
    if start is not None:
        return improve(problem.narrowed(), start, n_groups, seed, effort)
    return _search(problem, m, seed, effort)


def exact_partition(problem: Problem, n_groups: int) -> Tensor:
    """Return the optimal labels, with the fewest groups that reach the optimum."""
    labels, scores = best_partitions(problem, min(n_groups, problem.n_states))
    level = (scores < scores[:, -1:] - 1e-13 * (1 + scores.abs())).sum(1)
    members = torch.arange(problem.batch, device=level.device)
    return place_weightless(problem, labels[members, level], n_groups)


def prepare(problem: Problem, size: int, seed: int) -> tuple[Problem, Spectrum]:
    """Return the problem in the precision that its search needs, and its leading spectrum."""
    size = min(size, problem.n_states)
    narrow = problem.narrowed()
    spectrum = leading_spectrum(narrow, size, seed)
    # Rounding can inflate a value, but its vector then shrinks by as much.
    size_of_first = (narrow.weights * spectrum.vectors[..., 0].square()).sum(1).clamp_(max=1)
    if not suits_float32((spectrum.values[:, 0] * size_of_first).min()):
        # Rows this alike differ by little more than float32 rounds away.
        narrow = problem.to(torch.float64)
        spectrum = leading_spectrum(narrow, size, seed)
    return narrow, spectrum


def _search(problem: Problem, m: int, seed: int, effort: float) -> Tensor:
    problem, spectrum = prepare(problem, m + 3, seed)
    n, unused = problem.n_states, spectrum.values[:, m - 1]
    small = effort > 0 and n <= 300 and n * m <= 2500
    # On a small chain the spectral start costs as much as the search, so it must promise something.
    hopeful = (spectrum.values[:, m - 2] > 1.5 * unused) | (not small)
    labels, clear = torch.zeros_like(problem.weights, dtype=torch.int64), hopeful
    if hopeful.any():
        labels = spectral_labels(problem, spectrum, m, n_steps=1).mul_(hopeful.unsqueeze(1))
        groups = problem.gather(labels, m)
        # A split of a group gains at most about its mass times half the first unused eigenvalue.
        clear = _stands_clear(problem, groups, labels, groups.alpha.amax(1) * unused / 2)

    if clear.all():
        return labels
    members = (~clear).nonzero().squeeze(1)
    problem, spectrum, start = problem.select(members), spectrum.select(members), labels[members]
    points = spectrum.vectors

    # Annealing alone would not even out the groups of a chain that mixes slowly.
    if len(slow := ((unused[members] > 0.7) | (not small)).nonzero().squeeze(1)):
        part = problem.select(slow)
        better = converge_spectrum(part, spectrum.select(slow))
        start[slow], points[slow] = spectral_labels(part, better, m, n_steps=4), better.vectors
    if small:  # Each stage before the annealing would take as long as it does.
        found = _tidied(
            problem, _anneal_and_mend(Mover(problem, m, seed), start, points, effort), m
        )
    else:
        found = improve(problem, start, m, seed, effort, points)
    return labels.index_copy(0, members, found)


def _tidied(problem: Problem, labels: Tensor, m: int) -> Tensor:
    labels = place_weightless(problem, labels, m)
    return close_gaps(group_totals(problem.weights, labels, m)).gather(1, labels)


def improve(
    problem: Problem, labels: Tensor, m: int, seed: int, effort: float, points: Tensor | None = None
) -> Tensor:
    """Improve a start, leaving its groups in their slots if they stand clear.

    ``points`` are the leading eigenvectors, if they are known.
    """
    labels = harden(problem, labels, m, max_steps=1)
    groups = problem.gather(labels, m)
    clear = _stands_clear(problem, groups, labels, torch.zeros_like(groups.alpha[:, 0]))
    if clear.any():
        gain = propose_splits(problem, labels, m, seed, n_steps=3, n_updates=0).gain.amax(1)
        clear &= merge_bounds(problem, groups).amin((1, 2)) > 2 * gain

    def search(members: Tensor) -> Tensor:
        mover = Mover(problem.select(members), m, seed)
        known = None if points is None else points[members]
        return _tidied(mover.problem, _refine(mover, labels[members], known, effort), m)

    return redo(labels, ~clear, search)


def _refine(mover: Mover, labels: Tensor, points: Tensor | None, effort: float) -> Tensor:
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
        found = _anneal_and_mend(exact, start, vectors, effort, always_regroup=m > 8)
        score, before = (part.score(part.gather(x, m)) for x in (found, start))
        return torch.where((score > before + _rounding(part, before)).unsqueeze(1), found, start)

    return redo(labels, ~settled, search) if effort else labels


def _anneal_and_mend(
    mover: Mover, start: Tensor, points: Tensor, effort: float, always_regroup: bool = False
) -> Tensor:
    problem, m = mover.problem, mover.n_groups
    found, restless = anneal(problem, start, points, m, mover.seed, effort)
    # Where every move upsets the balance, as when states mostly stay put, few go ahead at once.
    n_sweeps = max(8, min(64, 2**23 // (problem.n_entries + problem.n_states * m)))
    labels = redo(found, restless, lambda some: mover.select(some).descend(found[some], n_sweeps))
    # Groups may be empty or alike, and a very heavy state moves only along with its followers.
    done = (m * problem.weights.amax(1) < 1) & (not always_regroup)
    done &= _stand_apart(problem, problem.gather(labels, m), 1e-6)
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


def _stands_clear(problem: Problem, groups: Groups, labels: Tensor, split_gain: Tensor) -> Tensor:
    """Say whether all slots are in use, and no move, or merge and split, could help."""
    apart = _stand_apart(problem, groups, split_gain.clamp(min=1e-6))
    return apart & is_stable(problem, groups, labels) if apart.any() else apart


def _stand_apart(problem: Problem, groups: Groups, least: Tensor | float) -> Tensor:
    """Say whether all slots are in use, and every merge costs more than ``least``."""
    return (merge_bounds(problem, groups).amin((1, 2)) > least) & groups.alpha.all(1)


def place_weightless(problem: Problem, labels: Tensor, m: int) -> Tensor:
    """Put states without weight, which no gain moves, with their nearest centre."""
    weightless = problem.weights == 0
    if not weightless.any():
        return labels
    return torch.where(weightless, nearest_groups(problem, problem.gather(labels, m)), labels)
