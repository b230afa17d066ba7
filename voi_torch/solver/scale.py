"""How many observations a table of counts is worth, whatever it was multiplied by."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows
from voi_torch.solver.block_checks import are_few
from voi_torch.solver.counts import count_problem
from voi_torch.solver.spectral import leading_spectrum
from voi_torch.solver.terms import floored

#: What a table of probabilities counts as: enough to leave no noise.
_EXACT = 1e14


def in_observations(counts: Rows, fill: bool) -> Rows:
    """Return the counts on the scale of their sampling noise.

    Entries of at least 1 are believed. Smaller ones are scaled up until they reach 1, or until they
    are as noisy as their size says, so no factor can hide what the table plainly shows.

    Args:
        counts: If the whole or every row sums to 1, they are exact probabilities.
        fill: The group count is given, so no evidence is at stake. Whole multiples of the smallest
            entry are then taken for the sample that they were, and no factor matters at all.
    """
    least = counts.smallest()
    unit = least.clamp(max=1)
    if ((least if fill else unit) == 1).all():
        return counts
    totals = counts.row_sums()
    total = totals.sum(1)
    normalised = ((totals - 1).abs() < 0.05).logical_or(totals == 0).all(1)
    exact = (unit < 1) & (normalised | ((total - 1).abs() < 1e-3))
    whole = ~exact & counts.are_multiples(least) if fill else torch.zeros_like(exact)
    # A few heavy links are a drawing, such as a ring, and no sample.
    whole &= (least <= 1) | ~are_few(totals / least.unsqueeze(1))
    if len(members := ((unit < 1) & ~exact & ~whole).nonzero().squeeze(1)):
        unit[members] = _dispersion(counts.select(members)).clamp_(max=1).maximum(unit[members])
    unit = least.where(whole, unit).masked_fill_(exact, 0).maximum(total / _EXACT)
    scaled = counts.scale_rows(unit.reciprocal().unsqueeze(1).expand_as(totals))
    # Rounding errors would make the scales differ.
    return scaled.with_values(scaled.values.round_()) if whole.all() else scaled


def _dispersion(counts: Rows) -> Tensor:
    """Bound from above the variance of an entry over its mean, which is 1 for a sample, ``[B]``.

    All that the leading singular vectors leave of Pearson's χ² is taken for noise.
    """
    arrivals = counts.transpose().row_sums()
    total = arrivals.sum(1)
    problem = count_problem(counts).to(torch.float32)
    rows, inverse = (
        problem.terms[0].rows,
        floored((arrivals / total.unsqueeze(1)).float()).reciprocal_(),
    )
    squares = rows.with_values(rows.values.square()).matmul(inverse.unsqueeze(-1)).squeeze(-1)
    spread = (squares * problem.weights).sum(1) - 1
    sides = torch.stack([problem.weights > 0, arrivals > 0]).count_nonzero(2).sub_(1).clamp_(min=1)
    size = min(16, counts.shape[1])
    rank = (sides.amin(0) // 3).clamp_(max=size)
    values = leading_spectrum(problem, size, seed=0).values
    spread -= (values * (torch.arange(size, device=rank.device) < rank.unsqueeze(1))).sum(1)
    # The largest of noise's k singular values hold about 4k / n of it. The 2 is a margin.
    freedom = sides.prod(0) * (1 - rank / sides.amin(0)) ** 4
    return 2 * total * spread.clamp(min=0) / freedom
