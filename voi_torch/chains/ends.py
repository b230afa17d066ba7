"""Tell the states where journeys end from those that were only seen too rarely to be left."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows

#: The number of ordinary states that one matrix of counts may be expected to pass off as ends.
_FALSE_ENDS = 0.01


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
    ends = reached & ~left & (n_reached * stop**arrivals < _FALSE_ENDS)
    if not ends.any():
        return ends
    rarest = (1 - departures / arrivals).where(left, 0).amax(1, keepdim=True).clamp_(min=0)
    # Heavier links are no better proof that a state which only receives is special.
    unit = counts.smallest().clamp_(min=1)
    unit = unit.where(counts.are_multiples(unit), 1).unsqueeze(1)
    return ends & (n_reached * rarest ** (arrivals / unit) < _FALSE_ENDS)
