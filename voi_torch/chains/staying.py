"""Chains that mostly stay put.

Their rows are all about equally far apart, since each is mostly its own diagonal. The partition of
least distortion then only balances the weights. What tells states apart is where they move.
"""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows


def mostly_stay(rows: Rows) -> Tensor:
    """Say whether ``cap_stays`` takes over half the row from most states that move, ``[B]``."""
    totals, stays = rows.row_sums(), rows.diagonal()
    lazy, moving = stays > totals / 2, stays < totals
    if (2 * (lazy & moving).sum(1) > moving.sum(1)).any():
        lazy = stays - cap_stays(rows).diagonal() > totals / 2
    return 2 * (lazy & moving).sum(1) > moving.sum(1)


def cap_stays(rows: Rows) -> Rows:
    """Make each state's stay no likelier than the moves into it typically are.

    Its row then looks like the rows that lead to it. With no stay at all, it would have nothing in
    common with its neighbours on a path or a grid. A state that never moves shrinks as the others
    do, so that it keeps its share.
    """
    totals = rows.row_sums()
    moves = rows.cap_diagonal(torch.zeros_like(totals))
    leaving = moves.row_sums()
    shares = moves.scale_rows(leaving.reciprocal().where(leaving > 0, 0))
    ones = torch.ones_like(totals).unsqueeze(-1)
    arrivals = moves.rmatmul(ones).squeeze(-1)
    typical = moves.with_values(moves.values * shares.values).rmatmul(ones).squeeze(-1)
    typical *= leaving / arrivals.where(arrivals > 0, 1)
    rate = leaving.sum(1, keepdim=True) / totals.sum(1, keepdim=True)
    return rows.cap_diagonal(typical.where(leaving > 0, totals * rate.where(rate > 0, 1)))
