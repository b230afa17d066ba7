"""Groups from sparse counts, by the block likelihood.

On sparse counts the least distortion is reached by partitions that memorise which transitions
happened to be seen. Here a state is described only by its counts to and from each *group*. Those
are two KL terms, and the paper's update, at β = 1 per count, is their posterior.
"""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, membership
from voi_torch.solver.problem import Groups, Problem, group_totals
from voi_torch.solver.regroup import best_partners, merge_down, propose_splits
from voi_torch.solver.schedule import noise
from voi_torch.solver.spectral import cluster_directions
from voi_torch.solver.terms import KLTerm, floored, plogp
from voi_torch.solver.updates import assign_states

#: Splits and merges are decided on a sample of about this many states a group.
_SAMPLE = 64


def block_problem(counts: Rows, psi: Tensor) -> Problem:
    """Describe each state by its counts to and from the groups of ``psi``, ``[B, n, m]``."""
    weights = psi.new_full(psi.shape[:2], 1 / psi.shape[1])
    return Problem(weights, [KLTerm(counts.matmul(psi)), KLTerm(counts.rmatmul(psi))])


def posterior(features: Problem, groups: Groups) -> Tensor:
    """Return each state's probability of each group. Half a count keeps every cell possible."""
    smoothed = Groups(groups.alpha, tuple(x + 0.5 / features.n_states for x in groups.sums))
    return assign_states(features.costs(smoothed), groups.alpha, 1.0)


def spectral_blocks(counts: Rows, vectors: Tensor, m: int, seed: int) -> Tensor:
    """Return a soft start from the left singular vectors and the right ones that they imply."""
    left = torch.nn.functional.pad(vectors, (0, 1), value=1.0)
    right = counts.rmatmul(left)
    right = right / floored(right[..., -1:])
    points = torch.cat([left, right / floored(right.square().mean(1, keepdim=True).sqrt())], -1)
    n = points.shape[1]
    sample = points
    if n > 2 * _SAMPLE * m:
        sample = points.index_select(1, (noise(points, (_SAMPLE * m,), seed, 5) * n).long() % n)
    ones = torch.ones_like(sample[..., 0])
    labels = cluster_directions(sample, ones / sample.shape[1], m, n_steps=3)
    centres = torch.bmm(sample.mT, membership(labels, ones, m))
    centres /= floored(centres.norm(dim=1, keepdim=True))
    return torch.bmm(points, 2 * centres).softmax(-1)


def fit_blocks(counts: Rows, psi: Tensor, seed: int, max_rounds: int = 16) -> Tensor:
    """Alternate posterior updates with splitting and merging, from ``psi``, until both rest."""
    m = psi.shape[-1]
    active = torch.ones_like(psi[:, :1, :1], dtype=torch.bool)
    for round_ in range(max_rounds):
        features = block_problem(counts, psi)
        update = posterior(features, features.gather_soft(psi))
        moved = (update - psi).abs_().sum((1, 2), keepdim=True) / (2 * psi.shape[1])
        resting = moved < 0.02
        if round_ % 2 or resting.any():
            update, changed = _regroup(
                features, update, m, seed + round_, resting | bool(round_ % 2)
            )
            resting &= ~changed
        psi = update if round_ == 0 or len(psi) == 1 else torch.where(active, update, psi)
        active &= ~resting
        if not active.any():
            break
    return psi


def _regroup(
    features: Problem, psi: Tensor, m: int, seed: int, due: Tensor
) -> tuple[Tensor, Tensor]:
    """Trade merges for splits where that raises the likelihood. Says for which members it did."""
    sample, labels = sample_groups(features, psi.max(-1).indices, m, seed)
    groups = sample.gather(labels, m)
    splits = propose_splits(sample, labels, m, seed, n_steps=3, n_updates=0)
    cheapest = best_partners(sample, groups, n_tried=1)[0].amin(1) * (groups.alpha > 0).all(1)
    changed = due & (splits.gain.amax(1) > cheapest.nan_to_num(0))[:, None, None]
    if not changed.any():
        return psi, changed
    labels = merge_down(sample, labels + m * splits.side, 2 * m, m)
    return torch.where(changed, posterior(features, sample.gather(labels, m)), psi), changed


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


def split_price(
    mass: Tensor, other: Tensor, n_states: int, n_groups: Tensor, n_samples: Tensor
) -> Tensor:
    """Return the nats per state that it takes to describe two groups of these masses, not one.

    They say which state is in which, and give the new group's rates to and from all the groups.
    """
    naming = plogp(mass + other) - plogp(mass) - plogp(other)
    samples = (n_samples * mass.minimum(other) / n_groups).clamp(min=4)
    return naming + (n_groups * samples.log() + 6) / n_states
