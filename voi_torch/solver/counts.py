"""Partitions of observed counts: the structure, not the sampling noise."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, membership
from voi_torch.solver.block_choice import choose_blocks, paying_blocks
from voi_torch.solver.block_start import degree_start, set_apart, spectral_start
from voi_torch.solver.blocks import block_problem, fill_slots, fit_blocks, merge_blocks, posterior
from voi_torch.solver.choice import Choice, Rule, choose_partition
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.regroup import (
    pool,
)
from voi_torch.solver.search import ENUMERATE_UP_TO, partition
from voi_torch.solver.terms import KLTerm, floored

#: With this many counts per state and group, rows are fitted as if they were probabilities.
_PLENTY = 50


def count_problem(counts: Rows) -> Problem:
    """Return the observed chain, with each state weighted by its share of the counts."""
    totals = counts.row_sums()
    rows = counts.scale_rows(floored(totals).reciprocal_())
    return Problem(totals / totals.sum(1, keepdim=True), [KLTerm(rows)])


def partition_counts(
    counts: Rows,
    problem: Problem,
    n_groups: int | None,
    max_groups: int,
    seed: int,
    effort: float,
    start: Tensor | None = None,
    rule: Rule = "knee",
) -> Choice:
    """Fit blocks where counts are scarce and rows where they are plentiful.

    In between, or where blocks leave structure unexplained, both are fitted and the partition
    with the greater evidence wins.
    """
    totals = counts.row_sums()
    n_samples, n_seen = totals.sum(1), (totals > 0).sum(1)
    # Rows that add up to at most 1 are shares, not counts: there is no noise to allow for.
    if (small := totals.amax(1) < 1.05).any():
        whole = counts.sum_rows(counts.values.frac()).sum(1) == 0
        n_samples = n_samples.where(whole | ~small, torch.inf)
    plenty = n_samples >= _PLENTY * n_seen * (n_groups or 8)
    plenty |= problem.n_states <= ENUMERATE_UP_TO or max_groups == 1 or rule != "knee"

    def fit_rows(members: Tensor) -> Choice:
        part = problem.select(members)
        if n_groups is None:
            found = choose_partition(part, max_groups, seed, effort, rule, n_samples[members])
        else:
            labels = partition(
                part, n_groups, seed, None if start is None else start[members], effort
            )
            found = Choice(labels, torch.ones_like(members, dtype=torch.bool))
        return found._replace(labels=_place_unleft(counts.select(members), found.labels))

    choice = Choice(torch.zeros_like(totals, dtype=torch.int64), torch.ones_like(plenty))
    if len(members := plenty.nonzero().squeeze(1)):
        choice = choice.replace(members, fit_rows(members))
    if not len(members := (~plenty).nonzero().squeeze(1)):
        return choice

    links, loners = _without_laziness(counts.select(members).to(torch.float32), totals[members])
    # One group has no features to grow from, so it is no start.
    first = start[members] if start is not None and start[members].any(1).all() else None
    blocks, doubtful = _fit_links(links, loners, n_groups, max_groups, seed, first)
    if len(rivals := doubtful.nonzero().squeeze(1)):
        rows, part = fit_rows(members[rivals]), links.select(rivals)
        wins = _evidence(part, rows.labels) >= _evidence(part, blocks.labels[rivals])
        blocks = blocks.replace(rivals[wins], Choice(*(x[wins] for x in rows)))
    return choice.replace(members, blocks)


def _without_laziness(counts: Rows, totals: Tensor) -> tuple[Rows, Tensor]:
    """Cut self-transitions to what chance gives: they tie a state to its group, right or wrong.

    If only a few states keep to themselves, that is what marks them out. Those loners keep
    their counts, and are flagged, ``[B, n]``.
    """
    totals = totals.float()
    chance = totals.square() / totals.sum(1, keepdim=True)
    caps = chance + 3 * chance.sqrt() + 1
    lazy = counts.diagonal() > caps + (0.25 * totals).clamp(min=3)
    loners = lazy & (lazy.sum(1) < ((totals > 0).sum(1) / 4).clamp(max=256)).unsqueeze(1)
    return counts.cap_diagonal(caps.masked_fill_(loners, torch.inf)), loners


def _fit_links(
    links: Rows,
    loners: Tensor,
    n_groups: int | None,
    max_groups: int,
    seed: int,
    start: Tensor | None,
) -> tuple[Choice, Tensor]:
    """Fit the block likelihood. Also says whether the blocks may have missed something."""
    n, totals = links.shape[1], links.row_sums()
    # A start with few groups halves a large block sooner than it finds a small one.
    m = min(max(n_groups, 6) if n_groups else min(16, max_groups), n)

    def fit(members: Tensor, psi: Tensor, warm: bool = False) -> tuple[Choice, Tensor]:
        """Return the blocks, and whether the fit found nothing to hold on to."""
        part, n_samples = links.select(members), totals[members].sum(1, keepdim=True)
        if loners.any():
            # Noise in a large block gains more than parting two loners does, but it does not pay.
            labels = paying_blocks(part, psi, n_samples, max_groups, seed)[0]
            psi = membership(
                labels, torch.ones_like(psi[..., 0]), max(int(labels.max()) + 1, n_groups or 0)
            )
        elif psi.shape[-1] > max_groups or not (n_groups or warm):
            psi = fit_blocks(part, psi, seed, max_rounds=4)
        if psi.shape[-1] > max_groups:
            psi = merge_blocks(part, psi, max_groups)
        if n_groups is None:
            found = choose_blocks(part, psi, n_samples, max_groups, seed)
            return found, ~found.labels.any(1)
        psi = psi if loners.any() else fit_blocks(part, psi, seed)
        lost = psi[:, :: max(1, n // 4096)].amax(-1).mean(1) < 0.8
        return Choice(fill_slots(part, totals[members], psi, seed), torch.ones_like(lost)), lost

    if start is None:
        psi, excess = spectral_start(links, totals, m, seed)
        psi = set_apart(psi, loners)
    else:
        psi = membership(start, torch.ones_like(totals), n_groups or int(start.max()) + 1)
        excess = torch.zeros_like(totals[:, 0])
    choice, lost = fit(torch.arange(len(psi), device=psi.device), psi, warm=start is not None)
    if len(members := lost.nonzero().squeeze(1)):
        again, lost[members] = fit(members, degree_start(links.select(members), m))
        found = ~lost[members]
        choice = choice.replace(members[found], Choice(*(x[found] for x in again)))
    if not totals.all():
        choice = choice._replace(labels=_place_unleft(links, choice.labels))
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


def _place_unleft(counts: Rows, labels: Tensor) -> Tensor:
    """Give states that were never left the group that their incoming counts make likeliest."""
    unleft = counts.row_sums() == 0
    if not unleft.any():
        return labels
    psi = membership(labels, (~unleft).to(counts.dtype), int(labels.max()) + 1)
    features = block_problem(counts, psi)
    return torch.where(unleft, posterior(features, features.gather_soft(psi)).argmax(-1), labels)


def _evidence(counts: Rows, labels: Tensor) -> Tensor:
    """Return the log probability of the counts and the labels, ``[B]``.

    Each group's row is Dirichlet around the row that the blocks predict, at the concentration that
    fits best. So blocks need not explain everything, and memorised noise earns nothing.
    """
    m = int(labels.max()) + 1
    ones = torch.ones_like(labels, dtype=torch.float64)
    seen = counts.to(torch.float64).group_sums(labels, ones, m)
    table = pool(seen.mT.contiguous(), labels)[..., :m]
    arrivals = seen.sum(2)
    within = arrivals / floored(group_totals(arrivals, labels, m)).gather(1, labels)
    rates = (table + 0.5) / (table + 0.5).sum(2, keepdim=True)
    mean = rates.mT.gather(1, labels.unsqueeze(-1).expand_as(seen)) * within.unsqueeze(-1)
    member, column, group = seen.nonzero(as_tuple=True)
    seen_cells, mean_cells, totals = (
        seen[member, column, group],
        mean[member, column, group],
        seen.sum(1),
    )
    options = []
    for concentration in (labels.shape[1] * 4.0**k for k in range(-3, 7)):
        prior = concentration * mean_cells
        cells = (seen_cells + prior).lgamma() - prior.lgamma()
        whole = torch.full_like(totals, concentration)
        options.append(
            (whole.lgamma() - (whole + totals).lgamma()).sum(1).index_add(0, member, cells)
        )
    sizes = group_totals(ones, labels, m)
    naming = torch.xlogy(sizes, sizes / labels.shape[1]).sum(1)
    rates_price = (sizes > 0).sum(1) * (totals / m).log1p().sum(1) / 2
    return torch.stack(options).amax(0) + naming - rates_price
