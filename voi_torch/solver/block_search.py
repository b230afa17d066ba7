"""The search for blocks in scarce counts, from the starts to the final labels."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, membership
from voi_torch.solver.block_choice import choose_blocks, paying_blocks
from voi_torch.solver.block_start import degree_start, set_apart, spectral_start
from voi_torch.solver.blocks import block_problem, fill_slots, fit_blocks, merge_blocks, posterior
from voi_torch.solver.choice import Choice
from voi_torch.solver.terms import floored


def partition_blocks(
    counts: Rows, n_groups: int | None, max_groups: int, seed: int, start: Tensor | None
) -> tuple[Rows, Choice, Tensor]:
    """Return the counts that were fitted, the blocks, and whether those may miss something."""
    caps, loners = _loop_caps(counts)
    whole = counts.to(torch.float32)
    links = whole.cap_diagonal(caps)
    # One group has no features to grow from, so it is no start.
    first = start if start is not None and start.any(1).all() else None
    blocks, doubtful = _fit_links(links, n_groups, max_groups, seed, first)
    if len(marked := loners.any(1).nonzero().squeeze(1)):
        labels = blocks.labels[marked]
        if n_groups:
            # The loners will take some of the groups, so find how many the rest can pay for.
            labels = _fit_links(links.select(marked), None, max_groups, seed, None)[0].labels
        links = whole.cap_diagonal(caps.masked_fill(loners, torch.inf))
        psi = set_apart(labels, loners[marked], links.dtype)
        blocks = blocks.replace(
            marked, _fit_loners(links.select(marked), psi, n_groups, max_groups, seed)
        )
    return links, blocks, doubtful


def _loop_caps(counts: Rows) -> tuple[Tensor, Tensor]:
    """Return the self-transitions that chance could give each state, and which states are loners.

    More would tie a state to its group, right or wrong, so the block fit drops them. But if only a
    few states keep to themselves, that is what marks them out.
    """
    totals = counts.row_sums()
    chance = totals.square() / totals.sum(1, keepdim=True)
    caps = chance + 3 * chance.sqrt() + 1
    lazy = counts.diagonal() > caps + (0.25 * totals).clamp(min=3)
    few = lazy.sum(1) < ((totals > 0).sum(1) / 4).clamp(max=256)
    return caps.float(), lazy & few.unsqueeze(1)


def _fit_loners(
    links: Rows, psi: Tensor, n_groups: int | None, max_groups: int, seed: int
) -> Choice:
    """Keep the groups that pay: noise in a large block gains more than parting two loners does."""
    totals = links.row_sums()
    ones, n_samples = torch.ones_like(totals), totals.sum(1, keepdim=True)
    labels = paying_blocks(links, psi, n_samples, max_groups, seed)[0]
    psi = membership(labels, ones, max(int(labels.max()) + 1, n_groups or 0))
    if psi.shape[-1] > max_groups:
        psi = merge_blocks(links, psi, max_groups)
    if n_groups is None:
        return choose_blocks(links, psi, n_samples, max_groups, seed)
    return Choice(fill_slots(links, totals, psi, seed), ones[:, 0].bool())


def _fit_links(
    links: Rows, n_groups: int | None, max_groups: int, seed: int, start: Tensor | None
) -> tuple[Choice, Tensor]:
    """Fit the block likelihood. Also says whether the blocks may have missed something."""
    n, totals = links.shape[1], links.row_sums()
    # A start with few groups halves a large block sooner than it finds a small one.
    m = min(max(n_groups, 6) if n_groups else min(16, max_groups), n)

    def fit(members: Tensor, psi: Tensor, warm: bool = False) -> tuple[Choice, Tensor]:
        """Return the blocks, and whether the fit found nothing to hold on to."""
        part, sums = links.select(members), totals[members]
        if n_groups is None:
            psi = psi if warm else fit_blocks(part, psi, seed, max_rounds=4)
            found = choose_blocks(part, psi, sums.sum(1, keepdim=True), max_groups, seed)
            return found, ~found.labels.any(1)
        if psi.shape[-1] > n_groups:
            psi = merge_blocks(part, fit_blocks(part, psi, seed, max_rounds=4), n_groups)
        psi = fit_blocks(part, psi, seed)
        lost = psi[:, :: max(1, n // 4096)].amax(-1).mean(1) < 0.8
        return Choice(fill_slots(part, sums, psi, seed), torch.ones_like(lost)), lost

    if start is None:
        psi, excess = spectral_start(links, totals, m, seed)
    else:
        psi = membership(start, torch.ones_like(totals), n_groups or int(start.max()) + 1)
        excess = torch.zeros_like(totals[:, 0])
    choice, lost = fit(torch.arange(len(psi), device=psi.device), psi, warm=start is not None)
    if len(members := lost.nonzero().squeeze(1)):
        again, lost[members] = fit(members, degree_start(links.select(members), m))
        found = ~lost[members]
        choice = choice.replace(members[found], Choice(*(x[found] for x in again)))
    if not totals.all():
        choice = choice._replace(labels=place_unleft(links, choice.labels))
    # A small chain can afford a second opinion. A large one with no blocks has only noise to fit.
    doubtful = (lost & (n <= 2000) | (n <= 256)) & (n_groups is not None)
    if excess.any():
        doubtful |= (excess > 0) & (
            ~choice.clear | (_explained(links, choice.labels) < 0.9 * excess)
        )
    return choice, doubtful


def _explained(links: Rows, labels: Tensor) -> Tensor:
    """Return the sum of the reduced chain's σ², ``[B]``."""
    ones = torch.ones_like(labels, dtype=links.dtype)
    hard = membership(labels, ones, int(labels.max()) + 1)
    table = torch.bmm(hard.mT, links.matmul(hard))
    expected = floored(table.sum(1, keepdim=True) * table.sum(2, keepdim=True))
    return (table.square() / expected).sum((1, 2)) - 1


def place_unleft(counts: Rows, labels: Tensor) -> Tensor:
    """Give states that were never left the group that their incoming counts make likeliest."""
    unleft = counts.row_sums() == 0
    if not unleft.any():
        return labels
    psi = membership(labels, (~unleft).to(counts.dtype), int(labels.max()) + 1)
    features = block_problem(counts, psi)
    return torch.where(unleft, posterior(features, features.gather_soft(psi)).argmax(-1), labels)
