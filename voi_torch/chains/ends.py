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


def find_ends(rows: Rows, counted: bool) -> Tensor:
    """Mark the states that are reached from others and never left, ``[B, n]``.

    In counts that can be chance, since a journey's record may stop anywhere. Such stops show as
    states with more arrivals than departures, whose share is a cautious estimate of the chance of a
    stop. An end was reached too often for every one of its visits to be a stop.
    """
    stuck = rows.diagonal() >= rows.row_sums()
    if not stuck.any():
        return stuck
    moves = rows.cap_diagonal(torch.zeros_like(stuck, dtype=rows.dtype))
    departures, arrivals = moves.row_sums(), moves.transpose().row_sums()
    reached = arrivals > 0
    ends = reached & (departures == 0)
    if not counted:
        return ends
    n_reached = reached.sum(1, keepdim=True)
    # A journey has at least two states, so at most half of all visits are last ones.
    stop = ((arrivals > departures).sum(1, keepdim=True) / n_reached).clamp_(max=0.5)
    return ends & ((n_reached * stop**arrivals < _FALSE_ENDS) | are_shares(rows).unsqueeze(1))


def close_ends(counts: Rows, ends: Tensor) -> Rows:
    """Let each end that has no counts of its own stay put once for every arrival."""
    bare = ends & (counts.row_sums() == 0)
    return counts.add_diagonal(counts.transpose().row_sums() * bare) if bare.any() else counts
