"""Groups from sparse counts, by the block likelihood.

On sparse counts the least distortion is reached by partitions that memorise which transitions
happened to be seen. Here a state is described only by its counts to and from each *group*. Those
are two KL terms, and the paper's update, at β = 1 per count, is their posterior.
"""

import torch
from torch import Tensor

from voi_torch.chains.rows import DenseRows, Rows, membership
from voi_torch.solver.problem import Groups, Problem, group_totals
from voi_torch.solver.regroup import (
    Splits,
    close_gaps,
    merge_bounds,
    merge_down,
    nearer_half,
    possible_merges,
    propose_splits,
    split_gains,
)
from voi_torch.solver.schedule import noise
from voi_torch.solver.terms import KLTerm, own, plogp
from voi_torch.solver.updates import assign_states

#: Splits and merges are decided on a sample of about this many states a group.
_SAMPLE = 64


def block_problem(counts: Rows, psi: Tensor) -> Problem:
    """Describe each state by its counts to and from the groups of ``psi``, ``[B, n, m]``."""
    return _equally_weighted(DenseRows(counts.matmul(psi)), DenseRows(counts.rmatmul(psi)))


def _equally_weighted(*tables: Rows) -> Problem:
    """Return one KL term for each table. A state then counts by its row's total alone."""
    batch, n, _ = tables[0].shape
    return Problem(tables[0].values.new_full((batch, n), 1 / n), [KLTerm(x) for x in tables])


def posterior(features: Problem, groups: Groups) -> Tensor:
    """Return each state's probability of each group."""
    return assign_states(features.costs(_smoothed(groups, features.n_states)), groups.alpha, 1.0)


def _smoothed(groups: Groups, n_states: int) -> Groups:
    """Add half a count, which keeps every cell possible."""
    return Groups(groups.alpha, tuple(x + 0.5 / n_states for x in groups.sums))


def fit_blocks(counts: Rows, psi: Tensor, seed: int, max_rounds: int = 64) -> Tensor:
    """Alternate posterior updates with splitting and merging, from ``psi``, until both rest."""
    _, n, m = psi.shape
    active = torch.ones_like(psi[:, 0, 0], dtype=torch.bool)
    may_dig = active.clone()
    for round_ in range(max_rounds):
        features = block_problem(counts, psi)
        groups = features.gather_soft(psi)
        update = posterior(features, groups)
        stride = max(1, n // 4096)
        moved = (update[:, ::stride] - psi[:, ::stride]).abs_().sum(2).mean(1) / 2
        resting = moved < (0.015 if round_ else 0.03)
        # If two blocks share a group, another block has two, and those are unusually alike.
        nearest = merge_bounds(features, groups).amin(2).where(groups.alpha > 0, 0)
        ranked = nearest.sort().values
        alike = ranked[:, 0] <= 0.4 * ranked[:, m // 2]
        due = active & torch.where(resting, alike | (round_ > 1), bool(round_ % 2))
        if due.any():
            update, changed = _regroup(features, update, seed + round_, due, resting | (round_ > 6))
            resting &= ~changed
            spare = (nearest <= 2 * _noise_gain(groups.alpha, n)).any(1)
            if (digging := due & resting & spare & may_dig).any():
                update, changed = _dig(counts, features, update, seed + round_, digging)
                resting, may_dig = resting & ~changed, may_dig & (changed | ~digging)
        psi = _either(active, update, psi)
        active &= ~resting
        if not active.any():
            break
    return psi


def merge_blocks(counts: Rows, psi: Tensor, n_groups: int) -> Tensor:
    """Merge the groups of ``psi`` down to ``n_groups``."""
    labels = merge_down(block_problem(counts, psi), psi.argmax(-1), psi.shape[-1], n_groups)
    return membership(labels, torch.ones_like(psi[..., 0]), n_groups)


def fill_slots(counts: Rows, totals: Tensor, psi: Tensor, seed: int) -> Tensor:
    """Harden ``psi``. Where that leaves slots free, give them the best splits of the rows."""
    labels, m = psi.max(-1).indices, psi.shape[-1]
    rows = _equally_weighted(counts)
    for round_ in range(m.bit_length() + 4):
        sizes = group_totals(totals, labels, m)
        if sizes.all():
            break
        labels, used = close_gaps(sizes).gather(1, labels), (sizes > 0).sum(1, keepdim=True)
        splits = propose_splits(rows, labels, m, seed + round_, n_steps=2, n_updates=0)
        slot = used + splits.gain.argsort(descending=True, stable=True).argsort()
        going = ((slot < m) & (splits.gain > 1e-5)).gather(1, labels) & splits.side
        labels = torch.where(going, slot.gather(1, labels), labels)
    return labels


def feature_splits(features: Problem, labels: Tensor, m: int, seed: int) -> Splits:
    """Find each group's cut on a sample, and score it on all the states."""
    sample, sample_labels = sample_groups(features, labels, m, seed)
    splits = propose_splits(sample, sample_labels, m, seed, n_steps=4, n_updates=0)
    if sample is features:
        return splits
    halves = sample.gather(sample_labels + m * splits.side, 2 * m)
    side = nearer_half(features.costs(_smoothed(halves, sample.n_states)), labels)
    return Splits(side, split_gains(features, labels, side, m), splits.strength)


def hidden_splits(counts: Rows, labels: Tensor, m: int, seed: int) -> tuple[Splits, Problem]:
    """Cut each group by its rows, and score the cuts by the block likelihood.

    Two blocks that differ only in their counts to each other look the same from outside, so no
    cut of the features parts them. Also returns the features of the ``2m`` halves.
    """
    rows = _equally_weighted(counts)
    splits = propose_splits(rows, labels, m, seed, n_steps=4, n_updates=0)
    halves = labels + m * splits.side
    features = block_problem(counts, membership(halves, torch.ones_like(rows.weights), 2 * m))
    groups = features.gather(halves, 2 * m)
    sibling = torch.arange(2 * m, device=labels.device).roll(m).expand(len(labels), -1)
    gain = possible_merges(features, groups).exact(sibling) - counted_twice(groups, sibling)
    return splits._replace(gain=gain[:, :m]), features


def counted_twice(groups: Groups, partner: Tensor) -> Tensor:
    """Return by how much the features overstate a merge's cost, ``[B, m]``.

    Counts between the two groups stand in them twice, as leaving and as arriving.
    """
    table = groups.sums[0]
    inside = table.diagonal(dim1=1, dim2=2)
    cells = [inside, own(table, partner), own(table.mT, partner), inside.gather(1, partner)]
    return dependence(torch.stack(cells, -1).unflatten(-1, (2, 2)))


def dependence(table: Tensor) -> Tensor:
    """Return the mutual information of the last two axes, times the table's total."""
    whole = plogp(table).sum((-2, -1)) + plogp(table.sum((-2, -1)))
    return whole - plogp(table.sum(-2)).sum(-1) - plogp(table.sum(-1)).sum(-1)


def _dig(
    counts: Rows, features: Problem, psi: Tensor, seed: int, due: Tensor
) -> tuple[Tensor, Tensor]:
    """Like ``_regroup``, but on all the states and with hidden splits too.

    In a sample, the noise of a large group can outweigh a true split of a small one.
    """
    labels, m = psi.max(-1).indices, psi.shape[-1]
    groups = features.gather(labels, m)
    cheapest = _price_of_a_slot(features, groups)
    splits = propose_splits(features, labels, m, seed, n_steps=6, n_updates=0)
    # Most groups hold only noise, and show how far below the bound it stays.
    bound = _noise_gain(groups.alpha, features.n_states)
    usual = (splits.gain / bound).sort().values[:, m // 2, None]
    least = cheapest.maximum(bound * (1.3 * usual).clamp(0.6, 1))
    if not (due & (splits.gain > least).any(1)).any():
        splits, features = hidden_splits(counts, labels, m, seed)
    going = splits.gain > least
    if not (changed := due & going.any(1)).any():
        return psi, changed
    labels = merge_down(features, labels + m * (splits.side & going.gather(1, labels)), 2 * m, m)
    return _either(changed, membership(labels, torch.ones_like(psi[..., 0]), m), psi), changed


def _price_of_a_slot(features: Problem, groups: Groups) -> Tensor:
    """Bound the cheapest merge from below, ``[B, 1]``. It is 0 if a slot is free already."""
    return merge_bounds(features, groups).amin((1, 2)).where(groups.alpha.all(1), 0).unsqueeze(1)


def _noise_gain(alpha: Tensor, n_states: int) -> Tensor:
    """Bound what splitting each group on the noise of its ``2m`` features gains, per state."""
    return 0.55 * (alpha.sqrt() + (2 * alpha.shape[1] / n_states) ** 0.5).square()


def _either(mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Take ``new`` for the members in ``mask``, which holds at least one."""
    return new if len(mask) == 1 else torch.where(mask[:, None, None], new, old)


def _regroup(
    features: Problem, psi: Tensor, seed: int, due: Tensor, strict: Tensor
) -> tuple[Tensor, Tensor]:
    """Trade merges for splits where that raises the likelihood. Says for which members it did.

    Early on, any split may help the groups to form. A ``strict`` one must beat the noise.
    """
    m = psi.shape[-1]
    sample, labels = sample_groups(features, psi.max(-1).indices, m, seed)
    groups = sample.gather(labels, m)
    splits = propose_splits(sample, labels, m, seed, n_steps=3, n_updates=0)
    cheapest = _price_of_a_slot(sample, groups)
    going = splits.gain > 1.2 * cheapest + 2 * groups.alpha * strict.unsqueeze(1)
    if not (changed := due & going.any(1)).any():
        return psi, changed
    going = going.gather(1, labels)
    labels = merge_down(sample, labels + m * (splits.side & going), 2 * m, m)
    return _either(changed, posterior(features, sample.gather(labels, m)), psi), changed


def sample_groups(features: Problem, labels: Tensor, m: int, seed: int) -> tuple[Problem, Tensor]:
    """Draw about equally many states from each group, weighted to stand for all of them."""
    if features.n_states <= 2 * _SAMPLE * m:
        return features, labels
    mass = group_totals(features.weights, labels, m)
    priority = noise(mass, (features.n_states,), seed, stream=6) * mass.gather(1, labels)
    chosen = priority.topk(_SAMPLE * m, largest=False, sorted=False).indices
    labels = labels.gather(1, chosen)
    drawn = group_totals(torch.ones_like(chosen, dtype=mass.dtype), labels, m)
    index = chosen.unsqueeze(-1).expand(-1, -1, features.terms[0].rows.shape[2])
    terms = [KLTerm(term.rows.values.gather(1, index)) for term in features.terms]
    return Problem((mass / drawn).gather(1, labels), terms), labels
