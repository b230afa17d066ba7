"""Groups from sparse counts, by the block likelihood.

On sparse counts the least distortion is reached by partitions that memorise which transitions
happened to be seen. Here a state is described only by its counts to and from each *group*. Those
are two KL terms, and the paper's update, at β = 1 per count, is their posterior.
"""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, membership
from voi_torch.solver.problem import Groups, Problem, group_totals
from voi_torch.solver.regroup import merge_bounds, merge_down, propose_splits
from voi_torch.solver.schedule import noise
from voi_torch.solver.spectral import cluster_directions
from voi_torch.solver.terms import KLTerm, floored
from voi_torch.solver.updates import assign_states, normalised_exp_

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


def spectral_blocks(counts: Rows, vectors: Tensor, trust: Tensor, m: int, seed: int) -> Tensor:
    """Return a soft start from the left singular vectors and the right ones that they imply.

    ``trust``, ``[B, k]``, weights each vector.
    """
    n = vectors.shape[1]
    arrivals = counts.rmatmul(torch.ones_like(vectors[..., :1]))
    right = counts.rmatmul(vectors).div_(floored(arrivals))
    chosen = torch.arange(n, device=vectors.device)
    if n > 2 * (size := min(_SAMPLE * m, max(4096, 16 * m))):
        chosen = (noise(vectors, (size,), seed, stream=5) * n).long() % n
    sample = torch.cat([vectors.index_select(1, chosen), right.index_select(1, chosen)], -1)
    scale = floored(sample.square().mean(1, keepdim=True)).rsqrt_()
    scale *= trust.repeat(1, 2).unsqueeze(1)
    sample *= scale
    # What the two sides share comes first, and picks the seeds.
    axes = torch.linalg.eigh(torch.bmm(sample.mT, sample)).eigenvectors.flip(-1)
    ones = torch.ones_like(sample[..., 0])
    labels = cluster_directions(torch.bmm(sample, axes), ones / len(chosen), m, n_steps=2)
    centres = torch.bmm(sample.mT, membership(labels, ones, m))
    centres *= scale.mT / floored(centres.norm(dim=1, keepdim=True))
    on_left, on_right = (2 * centres).chunk(2, 1)
    return normalised_exp_(torch.bmm(vectors, on_left).baddbmm_(right, on_right))


def fit_blocks(counts: Rows, psi: Tensor, seed: int, max_rounds: int = 24) -> Tensor:
    """Alternate posterior updates with splitting and merging, from ``psi``, until both rest."""
    m = psi.shape[-1]
    active = torch.ones_like(psi[:, :1, :1], dtype=torch.bool)
    for round_ in range(max_rounds):
        features = block_problem(counts, psi)
        groups = features.gather_soft(psi)
        update = posterior(features, groups)
        step = max(1, psi.shape[1] // 4096)
        moved = (update[:, ::step] - psi[:, ::step]).abs_().sum(2, keepdim=True).mean(
            1, keepdim=True
        ) / 2
        resting = moved < (0.015 if round_ else 0.03)
        # If two blocks share a group, another block has two, and those are unusually alike.
        nearest = merge_bounds(features, groups).amin(2)
        alike = (nearest.amin(1) < 0.4 * nearest.median(1).values) | (groups.alpha == 0).any(1)
        due = (
            (resting & alike[:, None, None])
            | (~resting & bool(round_ % 2))
            | (resting & (round_ > 1))
        )
        if (due := due & active).any():
            update, changed = _regroup(features, update, m, seed + round_, due)
            resting &= ~changed
        psi = update if len(psi) == 1 else torch.where(active, update, psi)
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
    cheapest = merge_bounds(sample, groups).amin((1, 2)).where(groups.alpha.all(1), 0)
    changed = due & (splits.gain.amax(1) > 1.2 * cheapest)[:, None, None]
    if not changed.any():
        return psi, changed
    going = (splits.gain > 1.2 * cheapest.unsqueeze(1)).gather(1, labels)
    labels = merge_down(sample, labels + m * (splits.side & going), 2 * m, m)
    update = posterior(features, sample.gather(labels, m))
    return update if len(psi) == 1 else torch.where(changed, update, psi), changed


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
