"""The search for the best hard partition with a given number of groups.

Each stage runs only for the members of a batch that the stage before left in doubt:

1. a quick spectral start, accepted if the groups stand clear of anything that could replace them;
2. a converged spectral start, exact moves, and splitting and merging;
3. annealing, in several runs if the problem is small.
"""

from collections.abc import Callable

import torch
from torch import Tensor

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

#: Up to this many states, enumeration is quicker than a search.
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
    if problem.n_states <= ENUMERATE_UP_TO:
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
    labels = spectral_labels(problem, spectrum, m, n_steps=1)
    groups = problem.gather(labels, m)
    # A split of a group gains at most about its mass times half the first unused eigenvalue.
    split_gain = groups.alpha.amax(1) * spectrum.values[:, m - 1] / 2
    clear = _stands_clear(problem, groups, labels, split_gain)

    def search(members: Tensor) -> Tensor:
        part = problem.select(members)
        better = converge_spectrum(part, spectrum.select(members))
        start = spectral_labels(part, better, m, n_steps=4)
        return improve(part, start, m, seed, effort)

    return redo(labels, ~clear, search)


def improve(problem: Problem, labels: Tensor, m: int, seed: int, effort: float) -> Tensor:
    """Improve a start, leaving its groups in their slots if they stand clear."""
    labels = harden(problem, labels, m, max_steps=1)
    groups = problem.gather(labels, m)
    clear = _stands_clear(problem, groups, labels, torch.zeros_like(groups.alpha[:, 0]))
    if clear.any():
        gain = propose_splits(problem, labels, m, seed, n_steps=3, n_updates=0).gain.amax(1)
        clear &= merge_bounds(problem, groups).amin((1, 2)) > 2 * gain

    def search(members: Tensor) -> Tensor:
        part = problem.select(members)
        found = place_weightless(part, refine(part, labels[members], m, seed, effort), m)
        return close_gaps(group_totals(part.weights, found, m)).gather(1, found)

    return redo(labels, ~clear, search)


def refine(problem: Problem, labels: Tensor, m: int, seed: int, effort: float) -> Tensor:
    """Improve labels by exact moves, splitting and merging, and annealing."""
    mover = Mover(problem, m, seed)
    labels = mover.descend(labels, max_sweeps=4)
    labels, settled = regroup(mover, labels, max_rounds=1 if effort else 6)
    # The work of one sweep, in entries touched.
    work = problem.n_entries + problem.n_states * m
    # With few groups, runs end further apart and cost less, so there are more of them.
    n_runs = max(1, min(16, int(effort * max(12_000 / work, min(16 / m - 2, 2e5 / work)))))
    n_sweeps = int(effort * min(40, 1e8 / work, 1.5 * problem.n_states))

    def anneal(members: Tensor) -> Tensor:
        part, found = problem.select(members), labels[members]
        if n_sweeps >= 4:
            runs = Mover(part.repeat(n_runs), m, seed, rough=True)
            found = runs.anneal(found.repeat_interleave(n_runs, 0), n_sweeps, n_runs)
            found = runs.descend(found, max_sweeps=4)
            if n_runs > 1:
                found = regroup(runs, found, max_rounds=1)[0]
            run = runs.problem.score(runs.problem.gather(found, m)).view(-1, n_runs).argmax(1)
            found = found[run + n_runs * torch.arange(len(run), device=run.device)]
        exact = mover if part is problem else Mover(part, m, seed)
        found = regroup(exact, exact.descend(found, max_sweeps=8), max_rounds=6)[0]
        better = part.score(part.gather(found, m)) > part.score(part.gather(labels[members], m))
        return torch.where(better.unsqueeze(1), found, labels[members])

    return redo(labels, ~settled, anneal) if effort else labels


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
    taken = rise >= -4 * torch.finfo(groups.alpha.dtype).eps * score.abs()
    labels = torch.where(taken.unsqueeze(1), trial, labels)
    rising = rise > 1e-3 * (score - problem.score(problem.whole()))

    # A round that only fills free slots is not counted.
    before = groups.alpha.count_nonzero(1)
    after = group_totals(problem.weights, labels, m).count_nonzero(1)
    filling = (rise > 0) & (before < after) & (after < m)
    rounds_left = max_rounds - int(not filling.any())

    def again(members: Tensor) -> Tensor:
        part = problem.select(members)
        part_mover = mover if part is problem else Mover(part, m, mover.seed)
        return regroup(part_mover, labels[members], rounds_left)[0]

    if rounds_left:
        return redo(labels, rising | filling, again), torch.zeros_like(rising)
    cheapest = best_partners(problem, groups)[0].amin(1)
    return labels, (cheapest > 3 * splits.gain.amax(1)) & ~rising


def _stands_clear(problem: Problem, groups: Groups, labels: Tensor, split_gain: Tensor) -> Tensor:
    """Say whether all slots are in use, and no move, or merge and split, could help."""
    cheapest = merge_bounds(problem, groups).amin((1, 2))
    apart = (cheapest > split_gain.clamp(min=1e-6)) & (groups.alpha > 0).all(1)
    return apart & is_stable(problem, groups, labels) if apart.any() else apart


def place_weightless(problem: Problem, labels: Tensor, m: int) -> Tensor:
    """Put states without weight, which no gain moves, with their nearest centre."""
    weightless = problem.weights == 0
    if not weightless.any():
        return labels
    return torch.where(weightless, nearest_groups(problem, problem.gather(labels, m)), labels)
