"""Tell the states where journeys end from those that were only seen too rarely to be left."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, SparseRows
from voi_torch.chains.scatter import add_up

#: The number of ordinary states that one matrix of counts may be expected to pass off as ends.
_FALSE_ENDS = 0.01
#: Scales the prior of false exits from an end. About one end in 13 then has any.
_STRAYS = 0.1


def find_ends(counts: Rows) -> Tensor:
    """Mark the states that are left too rarely to be ordinary ones, ``[B, n]``.

    A journey's record may stop anywhere, and links need not be returned. So a state with ``a``
    arrivals and ``d`` departures is compared with the ordinary state that is left most rarely, by
    a share ``q`` of its arrivals:

    - A binomial test, with Bonferroni's correction, must reject that its rate of exit is ``q``.
    - Errors in the record, whose number has the heavy-tailed prior ``_STRAYS / (d (d + 2))``, must
      be likelier than a real rate between 0 and ``q``, under which any ``d`` has the probability
      ``1 / (a q)``. With no departures they always are.
    """
    stays = counts.diagonal()
    if not (counts.row_sums() - stays < _STRAYS * (_column_sums(counts) - stays)).any():
        return torch.zeros_like(stays, dtype=torch.bool)
    # Count again without the stays, whose rounding errors could pass for exits.
    moves = counts.cap_diagonal(torch.zeros_like(stays)).to(torch.float64)
    departures, arrivals = moves.row_sums(), _column_sums(moves)
    n_reached = (arrivals > 0).sum(1, keepdim=True)

    def too_few(rate: Tensor, unit: Tensor) -> Tensor:
        return n_reached * _binomial_tail(departures / unit, arrivals / unit, rate) < _FALSE_ENDS

    least = counts.smallest().double().unsqueeze(1)
    unit = _common_divisor(torch.cat([departures, arrivals], 1), least)
    # Heavier links are no better proof that a state which only receives is special.
    link = unit.where(unit == least, 1).clamp(min=1)
    # A journey has at least two states, so at most half of all visits are last ones.
    typical = 1 - ((arrivals > departures).sum(1, keepdim=True) / n_reached).clamp_(max=0.5)
    rates = (departures / arrivals).where(departures > 0, 1).clamp_(max=1)
    ends = arrivals > 0
    while True:  # A state that fails is ordinary, and may raise the bar for the others.
        rarest = rates.masked_fill(ends, 1).amin(1, keepdim=True)
        # Fractions may be overlapping windows, which stop in clumps. A clump is one observation.
        clump = (arrivals - departures).masked_fill_(ends, 0).amax(1, keepdim=True)
        clump = clump.maximum(unit).clamp_(max=1)
        strays = departures * (departures / unit + 2) < 0.9999 * _STRAYS * arrivals * rarest
        kept = ends & strays & too_few(typical, clump) & too_few(rarest, clump * link)
        if torch.equal(kept, ends):
            return ends
        ends = kept


def _common_divisor(sums: Tensor, least: Tensor) -> Tensor:
    """Return the weight of one observation, ``[B, 1]``, from sums of entries and the least entry.

    It is the largest whole fraction of ``least`` that divides all the sums. If none down to a
    sixteenth does, it is that, or 1 if that is less.
    """
    units = least / torch.arange(1, 17, device=least.device)
    ratios = sums.unsqueeze(1) / units.unsqueeze(2)
    divides = ((ratios - ratios.round()).abs_() < 0.01).all(2)
    return units.where(divides, units[:, -1:].clamp(max=1)).amax(1, keepdim=True)


def _binomial_tail(departures: Tensor, arrivals: Tensor, rate: Tensor) -> Tensor:
    """Return Chernoff's bound on the chance of so few departures at this rate of exit.

    With no departures it is exact: ``(1 - rate) ** arrivals``.
    """
    expected, stopped = arrivals * rate, arrivals - departures
    surprise = torch.xlogy(departures, departures / expected)
    surprise += torch.xlogy(stopped, stopped / (arrivals - expected))
    return surprise.neg_().exp_().where(departures < expected, 1)


def _column_sums(counts: Rows) -> Tensor:
    """Add up the columns of square matrices. Transposing a sparse one takes far longer."""
    if not isinstance(counts, SparseRows):
        return counts.transpose().row_sums()
    batch, n, _ = counts.shape
    return add_up(counts.values, counts.indices.long(), batch * n).view(batch, n)
