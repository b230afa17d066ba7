"""The KL cost of joining a soft group from which the state's own share was first taken out.

With ``T`` what the group holds in a column and ``x`` what the state brings, the gain is the mean of
``log t`` from ``T − ψx`` to ``T − ψx + x``. Only entries that can sway their column need a
logarithm of their own. The rest take two matrix products.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, SparseRows

#: An entry sways its column if it is over this share of what an average group holds there.
_SWAY = 1 / 3


class _Block(NamedTuple):
    """The large entries of some rows."""

    states: Tensor
    columns: Tensor
    inverse: Tensor
    """``1 / x``."""
    by_entry: SparseRows
    """Adds up one number for each entry within its row, weighted by minus half the entry."""


def cavity_costs(rows: Rows, weights: Tensor, n_groups: int) -> Callable[[Tensor], Tensor]:
    """Return the map from memberships, ``[B, n, k]``, to their costs less a row constant."""
    column = weights.unsqueeze(-1)
    least = rows.rmatmul(column).squeeze(-1)
    # In a very small table, a logarithm for every entry is quicker than the products.
    least *= _SWAY / n_groups if math.prod(rows.shape[1:]) * n_groups > 2500 else 1e-9
    sways = rows.values * rows.by_row(weights) > rows.by_column(_positive(least))
    blocks = _blocks(rows.with_values(rows.values * sways).without_zeros(), weights, n_groups)
    small = rows.values.masked_fill(sways, 0)
    flipped, totals = rows.transpose(), rows.row_sums().unsqueeze(-1)
    mass, pooled = totals * column, None
    if small.amax() > 0:
        pooled = _pooled(rows.with_values(small), weights, mass)
        totals = rows.sum_rows(rows.values - small).unsqueeze(-1)
    per_mass = _positive(mass.add(mass.sum(1, keepdim=True), alpha=1e-15)).reciprocal_()
    # Gauss's two-point rule needs one logarithm. With this offset it is exact at T = ψx.
    half, offset = mass.new_tensor([0.5, math.exp(-2) - 0.25])

    def twice_mean_log(middle: Tensor) -> Tensor:
        return torch.addcmul(offset, middle, middle, out=middle).log_()

    def costs(psi: Tensor) -> Tensor:
        sums, rest = flipped.matmul(psi * column), half - psi
        by_column, by_state, parts = sums.flatten(0, 1), rest.flatten(0, 1), []
        for states, columns, inverse, by_entry in blocks:
            middle = by_state.index_select(0, states)
            middle.addcmul_(by_column.index_select(0, columns), inverse)
            parts.append(by_entry.matmul(twice_mean_log(middle)[None]))
        result = (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).view_as(psi)
        sizes = sums.sum(1, keepdim=True)
        if pooled is not None:
            result -= pooled(torch.cat([sums, sizes], 1), rest)
        middle = rest.addcmul_(sizes, per_mass)
        return result.addcmul_(twice_mean_log(middle), totals, value=0.5)

    return costs


def _blocks(rows: SparseRows, weights: Tensor, n_groups: int) -> list[_Block]:
    """Cut the rows into blocks whose entries, for all groups, fit in the cache."""
    n_blocks = 1 + len(rows.values) * n_groups // (2**17 if weights.is_cpu else 2**28)
    inverse = rows.by_row(weights).mul_(rows.values).reciprocal_().unsqueeze(1)
    blocks = []
    for states, entries in rows.blocks(-(-weights.numel() // n_blocks)):
        indptr, values = rows.indptr[states.start : states.stop + 1], rows.values[entries]
        places = torch.arange(len(values), dtype=indptr.dtype, device=indptr.device)
        by_entry = SparseRows(indptr - entries.start, places, values / -2, len(values))
        blocks.append(
            _Block(rows.row_indices[entries], rows.indices[entries], inverse[entries], by_entry)
        )
    return blocks


def _pooled(rows: Rows, weights: Tensor, mass: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Expand the gain to first order around a typical entry of each column.

    The groups' sizes, in a last column, are expanded likewise. Where rows are alike, the errors of
    the two then cancel.
    """
    column, totals = weights.unsqueeze(-1), rows.row_sums().unsqueeze(-1)
    squares = rows.with_values(rows.values.square() * rows.by_row(weights))
    sized = totals * mass
    above = torch.cat([squares.rmatmul(column), torch.bmm(sized.mT, column)], 1)
    below = torch.cat([rows.rmatmul(column), torch.bmm(totals.mT, column)], 1)
    shift = _positive(above.div_(_positive(below.mul_(2))))

    def gains(sums: Tensor, rest: Tensor) -> Tensor:
        present = sums.add_(shift)
        inverse = present.reciprocal()
        logs = present.log_().addcmul_(inverse, shift, value=-1)
        level = rows.matmul(logs[:, :-1]).addcmul_(totals, logs[:, -1:], value=-1)
        slope = squares.matmul(inverse[:, :-1]).addcmul_(sized, inverse[:, -1:], value=-1)
        return level.addcmul_(slope, rest)

    return gains


def _positive(mass: Tensor) -> Tensor:
    """Raise masses whose inverse, squared, would overflow."""
    return mass.clamp_(min=1e-18 if mass.dtype == torch.float32 else 1e-150)
