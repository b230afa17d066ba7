"""Tell the states where journeys end from those that were only seen too rarely to be left."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows

#: The number of ordinary states that one matrix of counts may be expected to pass off as ends.
_FALSE_ENDS = 0.01


def are_shares(counts: Rows) -> Tensor:
    """Say whether the rows are fractions that add up to at most 1, and so exact, ``[B]``."""
    small = counts.row_sums().amax(1) < 1.05
    return small & (counts.sum_rows(counts.values.frac()).sum(1) > 0) if small.any() else small


def find_ends(counts: Rows) -> Tensor:
    """Mark the states that are never left, though reached too often for chance, ``[B, n]``.

    A journey's record may stop anywhere, and links need not be returned. Both show as states with
    more arrivals than departures. An end stands out even from the state that is left most rarely.
    """
    stuck = counts.diagonal() >= counts.row_sums()
    if not stuck.any():
        return stuck
    moves = counts.cap_diagonal(torch.zeros_like(stuck, dtype=counts.dtype))
    departures, arrivals = moves.row_sums(), moves.transpose().row_sums()
    reached, left = arrivals > 0, departures > 0
    n_reached = reached.sum(1, keepdim=True)
    # A journey has at least two states, so at most half of all visits are last ones.
    stop = ((arrivals > departures).sum(1, keepdim=True) / n_reached).clamp_(max=0.5)
    stop = stop.maximum((1 - departures / arrivals).where(left, 0).amax(1, keepdim=True))
    often = (n_reached * stop**arrivals < _FALSE_ENDS) | are_shares(counts).unsqueeze(1)
    return reached & ~left & often
