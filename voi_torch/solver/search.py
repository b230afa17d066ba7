"""The search for the best hard partition with a given number of groups.

Each stage runs only for the members of a batch that the stage before left in doubt:

1. a quick spectral start, accepted if the groups stand clear of anything that could replace them;
2. a converged spectral start, exact moves, and splitting and merging;
3. annealing, in as many runs as are cheap.

Small chains go straight from the first stage to the last.
"""

import torch
from torch import Tensor

from voi_torch.solver.exact import best_partitions
from voi_torch.solver.moves import Mover, is_stable
from voi_torch.solver.problem import Groups, Problem, group_totals, suits_float32
from voi_torch.solver.refining import anneal_and_mend, redo, refine, stand_apart
from voi_torch.solver.regroup import (
    close_gaps,
    merge_bounds,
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
    n, unused = problem.n_states, spectrum.values[:, m - 1]
    small = effort >= 0.5 and n <= 300 and n * m <= 2500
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

    def search(members: Tensor) -> Tensor:
        part = problem.select(members)
        if n <= ENUMERATE_UP_TO + (m <= 8) + (m <= 4):  # Still quicker than annealing.
            return exact_partition(part, m)
        known, start = spectrum.select(members), labels[members]
        # Annealing alone would not even out the groups of a chain that mixes slowly.
        if len(slow := ((unused[members] > 0.7) | (not small)).nonzero().squeeze(1)):
            better = converge_spectrum(some := part.select(slow), known.select(slow))
            start[slow], known.vectors[slow] = spectral_labels(some, better, m, 4), better.vectors
        if not small:
            return improve(part, start, m, seed, effort, known.vectors)
        # Each stage before the annealing would take as long as it does.
        return _tidied(part, anneal_and_mend(Mover(part, m, seed), start, known.vectors, effort), m)

    return redo(labels, ~clear, search)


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
        return _tidied(mover.problem, refine(mover, labels[members], known, effort), m)

    return redo(labels, ~clear, search)


def _stands_clear(problem: Problem, groups: Groups, labels: Tensor, split_gain: Tensor) -> Tensor:
    """Say whether all slots are in use, and no move, or merge and split, could help."""
    apart = stand_apart(problem, groups, split_gain.clamp(min=1e-6))
    return apart & is_stable(problem, groups, labels) if apart.any() else apart


def place_weightless(problem: Problem, labels: Tensor, m: int) -> Tensor:
    """Put states without weight, which no gain moves, with their nearest centre."""
    weightless = problem.weights == 0
    if not weightless.any():
        return labels
    return torch.where(weightless, nearest_groups(problem, problem.gather(labels, m)), labels)
