"""Signs that fitted blocks leave something in the counts unexplained."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, SparseRows, membership
from voi_torch.chains.scatter import add_up
from voi_torch.solver.problem import group_totals
from voi_torch.solver.terms import floored


def block_table(links: Rows, labels: Tensor) -> Tensor:
    """Return the counts from each block to each, ``[B, m, m]``."""
    m = int(labels.max()) + 1
    if labels.numel() * m >= 2**21 and isinstance(links, SparseRows) and len(labels) == 1:
        # Labels fit in the cache where memberships do not.
        cells = links.by_row(labels * m).add_(links.by_column(labels))
        return add_up(links.values, cells, m * m).view(1, m, m)
    hard = membership(labels, torch.ones_like(labels, dtype=links.dtype), m)
    return torch.bmm(hard.mT, links.matmul(hard))


def explained(table: Tensor) -> Tensor:
    """Return the sum of the reduced chain's σ², ``[B]``."""
    expected = floored(table.sum(1, keepdim=True) * table.sum(2, keepdim=True))
    return (table.square() / expected).sum((1, 2)) - 1


def are_few(totals: Tensor) -> Tensor:
    """Say whether rows with these totals are so short that noise could fill the whole spectrum."""
    return totals.sum(1) <= 4 * totals.count_nonzero(1)


def misfit(links: Rows, labels: Tensor, table: Tensor) -> Tensor:
    """Say whether the counts fail to confirm that blocks and noise are all there is, ``[B]``.

    They do if two counts share an entry more or less often than the blocks predict, or if they are
    too few to tell.
    """

    def pairs(x: Tensor) -> Tensor:
        return x * (x - 1)

    def chance(totals: Tensor) -> Tensor:
        """Return how often two counts of a block belong to the same state, ``[B, m]``."""
        together = pairs(group_totals(totals, labels, m)).clamp_(min=1)
        return group_totals(pairs(totals), labels, m) / together

    # The blocks say nothing of self-transitions.
    m, stays = table.shape[1], links.diagonal()
    totals, arrivals = links.row_sums() - stays, links.transpose().row_sums() - stays
    table = pairs(table - group_totals(stays, labels, m).diag_embed())
    expected = torch.einsum("bj,bjk,bk->b", chance(totals), table, chance(arrivals))
    seen = (links.sums_of(torch.square) - stays.square() - totals).sum(1)
    return are_few(totals) | ((seen - expected).abs() > 4 * (2 * expected.clamp(min=1)).sqrt())
