"""Partitions of observed counts: the structure, not the sampling noise."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, membership
from voi_torch.solver.block_choice import choose_blocks
from voi_torch.solver.blocks import (
    block_problem,
    fit_blocks,
    posterior,
    spectral_blocks,
)
from voi_torch.solver.choice import Choice, Rule, choose_partition
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.regroup import (
    close_gaps,
    pool,
    propose_splits,
)
from voi_torch.solver.search import ENUMERATE_UP_TO, partition
from voi_torch.solver.spectral import Spectrum, filter_spectrum, leading_spectrum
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
    blocks, doubtful = _fit_links(links, n_groups, max_groups, seed, first)
    if len(rivals := (doubtful | loners).nonzero().squeeze(1)):
        rows, part = fit_rows(members[rivals]), links.select(rivals)
        wins = _evidence(part, rows.labels) >= _evidence(part, blocks.labels[rivals])
        blocks = blocks.replace(rivals[wins], Choice(*(x[wins] for x in rows)))
    return choice.replace(members, blocks)


def _without_laziness(counts: Rows, totals: Tensor) -> tuple[Rows, Tensor]:
    """Cut self-transitions to what chance gives: they tie a state to its group, right or wrong.

    If only a few states keep to themselves, that is what marks them out. Such members are left
    whole, and flagged.
    """
    totals = totals.float()
    chance = totals.square() / totals.sum(1, keepdim=True)
    caps = chance + 3 * chance.sqrt() + 1
    lazy = (counts.diagonal() > caps + (0.1 * totals).clamp(min=4)).sum(1)
    loners = (lazy > 0) & (lazy < (totals > 0).sum(1) / 4)
    return counts.cap_diagonal(caps.masked_fill_(loners.unsqueeze(1), torch.inf)), loners


def _fit_links(
    links: Rows, n_groups: int | None, max_groups: int, seed: int, start: Tensor | None
) -> tuple[Choice, Tensor]:
    """Fit the block likelihood. Also says whether the blocks may have missed something."""
    n = links.shape[1]
    totals = links.row_sums()
    n_samples = floored(totals.sum(1))
    m = min(n_groups or 16, n, max_groups)
    excess = torch.zeros_like(n_samples)
    if start is None:
        # Pure noise reaches (√rows + √columns)² / counts.
        edge = 4 * (totals > 0).sum(1) / n_samples
        spectrum = _count_spectrum(links, totals, edge, m, seed)
        excess = (spectrum.values[:, : m - 1] - 1.05 * edge.unsqueeze(1)).clamp_(min=0).sum(1)
        signal = floored(spectrum.values - edge.unsqueeze(1))
        trust = (signal / signal[:, :1]).sqrt_()
        trust[:, : m - 1].clamp_(min=0.5)
        trust /= trust[:, :m].square().mean(1, keepdim=True).sqrt_()
        psi = spectral_blocks(links, spectrum.vectors, trust, m, seed)
    else:
        psi = membership(start, torch.ones_like(totals), n_groups or int(start.max()) + 1)

    undecided = n_samples < 1
    if n_groups is not None or start is None:
        psi, undecided = _fit_or_retry(links, psi, seed, max_rounds=24 if n_groups else 4)
    if n_groups is None:
        choice = choose_blocks(links, psi, n_samples, max_groups, seed)
        undecided = n_samples < 1  # Spare groups leave states undecided even in a good fit.
    else:
        choice = Choice(
            _fill_slots(links, totals, psi, seed), torch.ones_like(excess, dtype=torch.bool)
        )
    if not totals.all():
        choice = choice._replace(labels=_place_unleft(links, choice.labels))
    if not excess.any():
        return choice, undecided
    hard = membership(choice.labels, torch.ones_like(totals), int(choice.labels.max()) + 1)
    table = torch.bmm(hard.mT, links.matmul(hard))
    expected = floored(table.sum(1, keepdim=True) * table.sum(2, keepdim=True))
    explained = (table.square() / expected).sum((1, 2)) - 1
    return choice, undecided | (explained < 0.9 * excess) | (~choice.clear & (excess > 0))


def _fit_or_retry(links: Rows, psi: Tensor, seed: int, max_rounds: int) -> tuple[Tensor, Tensor]:
    """Fit blocks. If the states stay undecided, try again from how often each was reached.

    Also says whether they still are.
    """
    psi = fit_blocks(links, psi, seed, max_rounds)
    undecided = psi[:, :: max(1, psi.shape[1] // 4096)].amax(-1).mean(1) < 0.8
    if len(members := undecided.nonzero().squeeze(1)):
        part, m = links.select(members), psi.shape[-1]
        size = part.transpose().row_sums().sqrt()
        bands = (size / floored(size.amax(1, keepdim=True)) * m).long().clamp_(max=m - 1)
        again = fit_blocks(part, membership(bands, torch.ones_like(size), m), seed, max_rounds)
        better = (again.amax(-1).mean(1) > 0.9) & (again.amax(1) > 0.5).sum(1).gt(1)
        psi[members[better]], undecided[members] = again[better], ~better
    return psi, undecided


def _count_spectrum(links: Rows, totals: Tensor, edge: Tensor, m: int, seed: int) -> Spectrum:
    """Iterate briefly where the structure stands far above the noise, and longer where not."""
    n = links.shape[1]
    arrivals = links.transpose().row_sums()
    # Rarely seen states would give vectors of their own, so they count as seen a usual amount.
    usual = floored(2 / edge.unsqueeze(1))
    if (arrivals < usual / 2).any():
        links = links.transpose().scale_rows((arrivals / usual).clamp_(max=1)).transpose()
    totals = totals.maximum(usual)
    problem = Problem(totals / totals.sum(1, keepdim=True), [KLTerm(links.scale_rows(1 / totals))])
    # A random start holds a share m / n of the structure, so large chains need a step more.
    spectrum = leading_spectrum(problem, min(-(-m // 8) * 8, n), seed, 4 + (n > 2000 * m), edge)
    weak = spectrum.values[:, m // 4] < 1.1 * edge
    for _ in range(4):
        if not len(members := weak.nonzero().squeeze(1)):
            break
        before, cut = spectrum.select(members), 0.9 * edge[members]
        better = filter_spectrum(problem.select(members), before, cut, max_degree=4)
        spectrum = Spectrum(
            *(x.index_copy(0, members, y) for x, y in zip(spectrum, better, strict=True))
        )
        weak[members] = better.values[:, 0] < 1.25 * cut
    return spectrum


def _fill_slots(links: Rows, totals: Tensor, psi: Tensor, seed: int) -> Tensor:
    """Harden ``psi``. Where that leaves slots free, give them the best splits of the rows."""
    labels, m = psi.max(-1).indices, psi.shape[-1]
    ones = torch.ones_like(psi[..., 0])
    rows = Problem(ones / ones.shape[1], [KLTerm(links)])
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
