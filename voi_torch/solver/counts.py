"""Partitions of observed counts: the structure, not the sampling noise."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows
from voi_torch.chains.scatter import add_up
from voi_torch.solver.block_search import assign_unvisited, partition_blocks
from voi_torch.solver.choice import COUNT_SEED, Choice, Rule, choose_partition
from voi_torch.solver.ends import Ends
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.regroup import pool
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
    ends: Ends,
    fill: bool,
    seed: int,
    effort: float,
    start: Tensor | None = None,
    rule: Rule = "knee",
) -> Choice:
    """Fit blocks where counts are scarce and rows where they are plentiful.

    In between, or where blocks leave structure unexplained, both are fitted and the partition
    with the greater evidence wins. With ``fill`` every group is used, and the count is not chosen.
    """
    max_groups, n_groups = ends.capacity, ends.capacity if fill else None
    totals = counts.row_sums() * ~ends.marked
    n_samples, n_seen = totals.sum(1), (totals > 0).sum(1)
    plenty = n_samples >= _PLENTY * n_seen * (ends.budget if fill else 8)
    plenty |= counts.shape[1] <= ENUMERATE_UP_TO or ends.budget == 1 or rule != "knee"

    def fit_rows(members: Tensor, start: Tensor | None, effort: float) -> Choice:
        def fit(part: Problem, m: int, first: Tensor | None) -> Choice:
            if n_groups is None:
                return choose_partition(part, m, seed, effort, rule, n_samples[members])
            return Choice(partition(part, m, seed, first, effort), torch.ones_like(plenty[members]))

        found = ends.select(members).around(fit, None if start is None else start[members])
        return found._replace(labels=assign_unvisited(counts.select(members), found.labels))

    choice = Choice(torch.zeros_like(totals, dtype=torch.int64), torch.ones_like(plenty))
    if len(members := plenty.nonzero().squeeze(1)):
        choice = choice.replace(members, fit_rows(members, start, effort))
    if not len(members := (~plenty).nonzero().squeeze(1)):
        return choice

    first = None if start is None else start[members]
    links, blocks, doubts = partition_blocks(
        counts.select(members), n_groups, max_groups, seed if fill else COUNT_SEED, first
    )
    blocks = blocks._replace(labels=ends.select(members).attach(blocks.labels))
    choice = choice.replace(members, blocks)
    # Blocks that only miss some detail are a good start for the rows.
    trials = (doubts.structure, start, effort), (doubts.detail, choice.labels, 0)
    for marked, first, heat in trials:
        if len(rivals := marked.nonzero().squeeze(1)):
            rows = fit_rows(members[rivals], first, heat)
            if torch.equal(rows.labels, blocks.labels[rivals]) and fill:
                continue
            part = counts.select(members[rivals]) if fill else links.select(rivals)
            wins = _rows_win(part, rows.labels, blocks.labels[rivals], fill)
            choice = choice.replace(members[rivals[wins]], Choice(*(x[wins] for x in rows)))
    return choice


def _rows_win(links: Rows, rows: Tensor, blocks: Tensor, fill: bool) -> Tensor:
    """Say whether the labels fitted to the rows are at least as good as the blocks, ``[B]``."""
    if not fill:
        return _evidence(links, rows) + _naming(rows) >= _evidence(links, blocks) + _naming(blocks)
    # With the count given, what matters is the prediction of new steps. The block of a rarely
    # reached state was chosen to fit the few steps into it, so those would flatter the blocks.
    arrivals = links.transpose().row_sums()
    common = 2 * arrivals * arrivals.count_nonzero(1).unsqueeze(1) >= arrivals.sum(1, keepdim=True)
    links = links.transpose().scale_rows(common.to(links.dtype)).transpose()
    return _evidence(links, rows) >= _evidence(links, blocks)


def _naming(labels: Tensor) -> Tensor:
    """Return the log probability of the labels, ``[B]``."""
    sizes = group_totals(
        torch.ones_like(labels, dtype=torch.float64), labels, int(labels.max()) + 1
    )
    return torch.xlogy(sizes, sizes / labels.shape[1]).sum(1)


def _evidence(counts: Rows, labels: Tensor) -> Tensor:
    """Return the log probability of the counts, given the labels, ``[B]``.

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
            (whole.lgamma() - (whole + totals).lgamma()).sum(1) + add_up(cells, member, len(whole))
        )
    sizes = group_totals(ones, labels, m)
    rates_price = (sizes > 0).sum(1) * (totals / m).log1p().sum(1) / 2
    return torch.stack(options).amax(0) - rates_price
