"""The number of blocks in sparse counts: as many as shorten their description."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, membership
from voi_torch.solver.blocks import (
    block_problem,
    counted_twice,
    dependence,
    feature_splits,
    hidden_splits,
    posterior,
)
from voi_torch.solver.choice import Choice, find_knee
from voi_torch.solver.hierarchy import labels_at, merge_tree
from voi_torch.solver.problem import group_totals
from voi_torch.solver.regroup import (
    Splits,
    best_partners,
    choose_merges,
    close_gaps,
)
from voi_torch.solver.terms import plogp


def choose_blocks(
    links: Rows, psi: Tensor, n_samples: Tensor, max_groups: int, seed: int
) -> Choice:
    """Grow ``psi`` to the blocks that the counts can pay for, then look for the knee among them."""
    n = links.shape[1]
    labels, next_gain, capped = paying_blocks(links, psi, n_samples, max_groups, seed)
    m = int(labels.max()) + 1
    features = block_problem(links, membership(labels, torch.ones_like(psi[..., 0]), m))
    groups = features.gather(labels, m)
    used = (groups.alpha > 0).sum(1, keepdim=True)
    slots, gains = merge_tree(features, groups)
    # Past the last level lies noise, so that level is the answer unless the curve has a knee.
    levels = torch.arange(m + 1, device=gains.device)
    gains = torch.nn.functional.pad(gains, (0, 1)).where(levels < used, next_gain.clamp(min=1e-9))
    count, clear = find_knee(gains, n)
    count = count.where(clear, used[:, 0]).minimum(used[:, 0])

    # Groups that were fitted to noise together can each look worth keeping. The whole must pay too.
    saved = n * (dependence(groups.sums[0].double()) + plogp(groups.alpha).sum(1))
    rates = (used - 1) ** 2 / 2 * (n_samples / used**2).clamp(min=4).log()
    count = count.where(saved > rates[:, 0] + 6, 1)
    clear = (clear & ~(capped & (count == used[:, 0]))) | (count == 1)
    return Choice(labels_at(labels, slots, count), clear)


def paying_blocks(
    links: Rows, psi: Tensor, n_samples: Tensor, max_groups: int, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Split and merge for as long as each shortens the description of ``n_samples``, ``[B, 1]``.

    Returns the labels, the gain that noise could give a further split, ``[B, 1]``, and whether the
    cap held a split back.
    """
    n = links.shape[1]
    for round_ in range(40):
        features = block_problem(links, psi)
        labels, m = posterior(features, features.gather_soft(psi)).max(-1).indices, psi.shape[-1]
        alpha = group_totals(features.weights, labels, m)
        used = (alpha > 0).sum(1, keepdim=True)

        groups = features.gather(labels, m)
        costs, partner = best_partners(features, groups)
        loss = costs - counted_twice(groups, partner)
        price = _split_price(alpha, alpha.gather(1, partner), n, used, n_samples)
        loss -= price

        splits = feature_splits(features, labels, m, seed + round_)
        profit = splits.gain - _price_of(splits, labels, alpha, n_samples)
        if (stuck := (profit <= 0).all(1) & (loss > 0).all(1)).any():
            hidden = hidden_splits(links, labels, m, seed + round_)[0]
            hidden_profit = hidden.gain - _price_of(hidden, labels, alpha, n_samples)
            profit = hidden_profit.where(stuck.unsqueeze(1), profit)
            splits = splits._replace(side=hidden.side.where(stuck.unsqueeze(1), splits.side))
        place = profit.argsort(descending=True, stable=True).argsort()
        # The last rounds only merge, so that nothing is left that has not been tested.
        going = (profit > 0) & (place < max_groups - used) & (round_ < 24)
        if not (going | (loss <= 0)).any():
            break
        merged = choose_merges(loss, partner, quota=0).gather(1, labels)
        divided = labels + m * (splits.side & going.gather(1, labels))
        labels = torch.where(going.any(1, keepdim=True), divided, merged)
        labels = close_gaps(group_totals(features.weights, labels, 2 * m)).gather(1, labels)
        psi = membership(labels, torch.ones_like(features.weights), int(labels.max()) + 1)
    # Noise is judged at the scale of the last split kept, which may be between two single states.
    noise = splits.gain.amax(1, keepdim=True).minimum(
        price.gather(1, costs.argmin(1, keepdim=True))
    )
    return labels, noise, (used[:, 0] >= max_groups) & (profit > 0).any(1)


def _price_of(splits: Splits, labels: Tensor, alpha: Tensor, n_samples: Tensor) -> Tensor:
    n, used = labels.shape[1], (alpha > 0).sum(1, keepdim=True)
    leaving = group_totals(splits.side.to(alpha.dtype), labels, alpha.shape[1]) / n
    return _split_price(leaving, (alpha - leaving).clamp_(min=0), n, used, n_samples)


def _split_price(
    mass: Tensor, other: Tensor, n_states: int, n_groups: Tensor, n_samples: Tensor
) -> Tensor:
    """Return the nats per state that it takes to describe two groups of these masses, not one.

    They say which state is in which, and give the new group's rates to and from all the groups.
    """
    naming = plogp(mass + other) - plogp(mass) - plogp(other)
    samples = (n_samples * mass.minimum(other) / n_groups).clamp(min=4)
    return naming + (n_groups * samples.log() + 6) / n_states
