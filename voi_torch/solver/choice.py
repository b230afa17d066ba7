"""Choosing the number of groups from the curve of distortion against group count."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from voi_torch.chains.scatter import add_up
from voi_torch.solver.exact import best_partitions
from voi_torch.solver.hierarchy import labels_at, level_betas, merge_tree, split_groups
from voi_torch.solver.knee import CLEAR, FEW, REAL, find_knee, measure_curve
from voi_torch.solver.moves import Mover, is_stable
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.refining import regroup
from voi_torch.solver.regroup import merge_bounds, propose_splits
from voi_torch.solver.search import ENUMERATE_UP_TO, partition, place_weightless, prepare
from voi_torch.solver.spectral import Spectrum, converge_spectrum, leading_spectrum, spectral_labels
from voi_torch.solver.terms import floored, plogp

Rule = Literal["knee", "finite_sample"]

#: The curve is always drawn this far.
_LEVELS = 40
#: The count is chosen with this seed, so that it depends on the chain alone.
COUNT_SEED = 0


class Choice(NamedTuple):
    labels: Tensor
    """``[B, n]``."""
    clear: Tensor
    """Whether the curve has a clear knee there, ``[B]``."""

    def replace(self, members: Tensor, other: Choice) -> Choice:
        return Choice(*(x.index_copy(0, members, y) for x, y in zip(self, other, strict=True)))


def choose_partition(
    problem: Problem,
    max_groups: int,
    seed: int,
    effort: float,
    rule: Rule = "knee",
    n_samples: Tensor | None = None,
) -> Choice:
    """Choose the group count and the partition. ``n_samples``, ``[B]``, marks rows as counted."""
    n = problem.n_states
    labels = torch.zeros_like(problem.weights, dtype=torch.int64)
    choice = Choice(labels, torch.full_like(labels[:, 0], n == 1, dtype=torch.bool))
    if n == 1:
        return choice
    least_gain = torch.zeros_like(problem.weights[:, 0])
    if n_samples is not None:
        least_gain += _noise_gain(least_gain + 2 * n) / n_samples
    if n <= ENUMERATE_UP_TO and rule == "knee":
        return _choose_among_optima(problem, max_groups, least_gain)
    problem, spectrum = prepare(problem, 16, COUNT_SEED)
    n_levels, most = _LEVELS, min(n, max(max_groups + 4, _LEVELS))
    # Look ever further down the spectrum for a gap, while it is still high where it ends.
    for attempt in range(8 if n > 2 * ENUMERATE_UP_TO else 0):
        values = spectrum.values
        gap = _last_gap(values)
        if rule == "knee":
            choice = _take_gaps(
                problem, spectrum, gap.where(gap <= max_groups, 0), least_gain, choice
            )
        if choice.clear.all():
            return choice
        # A lesser gap further down may be the finest knee, so the curve must reach it too.
        lesser = _last_gap(values, least_value=0.25, enough=1.25)
        n_levels = max(n_levels, int(gap.maximum(lesser).max()) * 5 // 4)
        if attempt == 0 and (values[:, 0] < 0.25).all():
            spectrum = converge_spectrum(problem, spectrum, max_rounds=2)
        elif values.shape[1] < most and (values[:, -1] > 0.1 * values[:, 0]).any():
            spectrum = leading_spectrum(problem, min(most, 3 * values.shape[1]), COUNT_SEED)
        else:
            break

    members = (~choice.clear).nonzero().squeeze(1)
    problem, spectrum = problem.select(members), spectrum.select(members)
    n_samples = None if n_samples is None else n_samples[members]
    leaves, slots, gains = _draw_curve(problem, spectrum, n_levels, COUNT_SEED)
    if rule == "finite_sample":
        count, clear = _finite_sample_count(problem, leaves, slots), choice.clear[members]
    else:
        floor = None if n_samples is None else _noise_floor(problem, leaves, slots, n_samples)
        count, sharp, clear = find_knee(measure_curve(problem, leaves, slots, gains), n, floor)
        count = count.where(sharp | ~_looks_random(problem, spectrum), 1)
        count = count.where(sharp | ~_overflows(problem, spectrum, max_groups), max_groups)
    clear, count = clear & (count <= max_groups), count.clamp(max=max_groups)

    labels = labels_at(leaves, slots, count.clamp(max=slots.shape[1]))
    for m in count.unique().tolist():
        same = (count == m).nonzero().squeeze(1)
        # Past the end of the curve lie more blocks than groups, and any union of them will do.
        start, heat = (labels[same], effort) if m <= slots.shape[1] else (None, 0)
        labels[same] = partition(problem.select(same), m, seed, start, heat)
    return choice.replace(members, Choice(labels, clear))


def _choose_among_optima(problem: Problem, max_groups: int, least_gain: Tensor) -> Choice:
    """Find the knee on the curve of the enumerated optima."""
    n = problem.n_states
    labels, scores = best_partitions(problem, n)
    gains = scores.diff(prepend=scores[:, :1])
    states = torch.arange(n, device=labels.device).expand(problem.batch, -1)
    curve = measure_curve(problem.to(gains.dtype), states, labels, gains)
    count, sharp, clear = find_knee(curve, n, least_gain.unsqueeze(1).expand_as(gains))
    if not sharp.all():
        count = count.where(
            sharp | ~_looks_random(problem, leading_spectrum(problem, n, COUNT_SEED)), 1
        )
    labels = labels[torch.arange(len(count), device=count.device), count.clamp(max=max_groups) - 1]
    return Choice(place_weightless(problem, labels, n), clear & (count <= max_groups))


def _last_gap(values: Tensor, least_value: float = 1e-3, enough: float = 2) -> Tensor:
    """Return the group count where the spectrum last drops enough, or else most; 0 if nowhere."""
    drops = values[:, :-1] / floored(values[:, 1:]) * (values[:, :-1] > least_value * values[:, :1])
    wide = drops >= drops.amax(1, keepdim=True).clamp(1.25, enough)
    return (wide * torch.arange(2, values.shape[1] + 1, device=values.device)).amax(1)


def _take_gaps(
    problem: Problem, spectrum: Spectrum, gap: Tensor, least_gain: Tensor, choice: Choice
) -> Choice:
    """Accept the groups at a spectral gap if they make a clear knee and hold only noise."""
    gap = gap.where(~choice.clear & (8 * gap <= problem.n_states), 0)
    for m in filter(None, gap.unique().tolist()):
        members = (gap == m).nonzero().squeeze(1)
        part = problem.select(members)
        labels = spectral_labels(part, spectrum.select(members), m, n_steps=1)
        groups = part.gather(labels, m)
        splits = propose_splits(part, labels, m, COUNT_SEED, n_steps=4, n_updates=0)
        merges = merge_bounds(part, groups)
        cheapest = merges.amin((1, 2))
        sharp = cheapest > 1.5 * CLEAR * splits.gain.amax(1)
        values = spectrum.values[members]
        sharp |= values[:, m - 2] > 10 * values[:, m - 1]
        # Independent entries in a group of r states, with distortion D, reach about 10 D / r.
        spread = group_totals(part.weights * part.offset(), labels, m) - part.kept(groups)
        inverse_size = group_totals(part.weights.square(), labels, m) / groups.alpha.square()
        edge = 12 * spread / groups.alpha * inverse_size + 1e-3 * values[:, :1]
        clear = sharp & (splits.strength < edge).all(1)
        clear &= groups.alpha.all(1) & (cheapest > least_gain[members])
        # Where two groups differ by little more than their scatter, a coarser knee may be the one.
        shares = inverse_size * groups.alpha
        scatter = spread.sum(1) / floored(1 - shares.sum(1))
        faint = merges < REAL * scatter[:, None, None] * (shares.unsqueeze(1) + shares.unsqueeze(2))
        if (clear & faint.any(2).any(1)).any():
            slots, gains = merge_tree(part, groups)
            gains = torch.cat([gains, splits.gain.amax(1, keepdim=True)], 1)
            count, _, sure = find_knee(measure_curve(part, labels, slots, gains), part.n_states)
            clear &= ~faint.any(2).any(1) | (sure & (count == m))
        if clear.any() and len(loose := (clear & ~is_stable(part, groups, labels)).nonzero()[:, 0]):
            labels[loose] = partition(part.select(loose), m, COUNT_SEED, labels[loose], effort=0)
        choice = choice.replace(members, Choice(labels, clear))
    return choice


def _draw_curve(
    problem: Problem, spectrum: Spectrum, n_levels: int, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return fine labels, their ``merge_tree`` slots, and the gain of each level."""
    n = problem.n_states
    if n <= max(FEW, n_levels):
        leaves = torch.arange(n, device=problem.weights.device).expand(problem.batch, -1)
        problem, n_levels = problem.to(torch.float64), n
    else:
        if spectrum.values.shape[1] < n_levels:
            spectrum = leading_spectrum(problem, n_levels, seed)
        leaves = spectral_labels(problem, spectrum, n_levels, n_steps=4)
        mover = Mover(problem, n_levels, seed)
        leaves = regroup(mover, mover.descend(leaves, max_sweeps=4), max_rounds=2)[0]
    slots, gains = merge_tree(problem, problem.gather(leaves, n_levels))
    # The finest levels of a search that ran out of groups say little.
    return leaves, slots, gains if n_levels == n else gains[:, :-3]


def _noise_floor(problem: Problem, leaves: Tensor, slots: Tensor, n_samples: Tensor) -> Tensor:
    """Bound the gain that sampling noise could give the split at each level, ``[B, K]``."""
    m = slots.shape[1]
    groups = problem.gather(leaves, m)
    sizes = group_totals((problem.weights > 0).to(groups.alpha.dtype), leaves, m)
    joined = torch.nn.functional.pad(split_groups(slots), (0, 0, 1, 0)).to(sizes.dtype)
    cells = sum((torch.bmm(sums, joined.mT) > 0).sum(1) for sums in groups.sums)
    freedom = cells + torch.bmm(joined, sizes.unsqueeze(-1)).squeeze(-1)
    floor = _noise_gain(freedom) / n_samples.unsqueeze(1)
    return floor if m == problem.n_states else floor[:, :-3]


def _noise_gain(freedom: Tensor) -> Tensor:
    """Return the nats that describe a split of this many states plus successors, with a margin."""
    return 0.7 * freedom + 2 * freedom.sqrt() + 4


def _looks_random(problem: Problem, spectrum: Spectrum) -> Tensor:
    """Say whether the top of the spectrum is no higher than independent entries would reach."""
    top = spectrum.values[:, 0]
    edge = 16 * problem.distortion(problem.whole()) / problem.n_states
    return top < edge.clamp(max=0.5)


def _overflows(problem: Problem, spectrum: Spectrum, max_groups: int) -> Tensor:
    """Say whether the chain has more blocks than ``max_groups``, so that its knee is out of sight.

    Its slow processes then fill the spectrum and are all about equally slow, unlike a lattice's.
    """
    values = spectrum.values
    if not _LEVELS <= values.shape[1] >= max_groups:
        return torch.zeros_like(values[:, 0], dtype=torch.bool)
    if not (crowded := values[:, 3 * max_groups // 4] > 0.5).any():
        return crowded
    top = Spectrum(values[:, :16], spectrum.vectors[..., :16].contiguous())
    better = converge_spectrum(problem, top, max_rounds=2).values
    # On a large lattice the first estimates are alike too, but they are far from settled.
    return crowded & (1 - values[:, 0].minimum(better[:, -2]) < 2 * (1 - better[:, 0]) + 1e-3)


def _finite_sample_count(problem: Problem, leaves: Tensor, slots: Tensor) -> Tensor:
    """Take the last level that appears below ``β* = 2n / 2^I``, with I in bits (Proposition 3.5).

    The paper prints the inverse, which never exceeds 1/2 and so always gives one group.
    """
    m = slots.shape[1]
    alpha = group_totals(problem.weights, leaves, m).unsqueeze(1).expand(-1, m, -1)
    nats = -plogp(add_up(alpha, slots, m)).sum(-1)
    reached = level_betas(problem, leaves, slots) <= 2 * problem.n_states / nats.exp()
    return reached.long().cumprod(1).sum(1)
