"""The divergences that a group's centre is fitted to.

Both are Bregman divergences, so a group is summed up by its mass ``alpha``, ``[B, m]``, and the
weighted sum of its rows, ``sums``, ``[B, c, m]``, and a state's cost is linear in its row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from voi_torch.chains.memory import room
from voi_torch.chains.names import States, is_instance, read_names
from voi_torch.chains.rows import DenseRows, Rows, SparseRows, membership
from voi_torch.chains.scatter import add_up
from voi_torch.chains.validation import read_table
from voi_torch.solver.cavity import cavity_costs

#: Maps ``(sums, alpha, labels)`` to exact costs, ``[B, n, m]``; see ``Term.move_costs``.
MoveCosts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Merges(NamedTuple):
    """The distortion that merging two groups adds."""

    bounds: Tensor
    """An estimate from below for every pair, ``[B, m, m]``."""
    exact: Callable[[Tensor], Tensor]
    """The cost of merging each group with a given partner, ``[B, m]``; 0 within rounding."""


def floored(x: Tensor) -> Tensor:
    """Replace zeros by a number small enough to ignore, whose inverse does not overflow."""
    return torch.clamp(x, min=1e-30 if x.dtype == torch.float32 else 1e-290, out=room(x))


def plogp(x: Tensor) -> Tensor:
    return floored(x).log_().mul_(x)


def own(table: Tensor, labels: Tensor) -> Tensor:
    """Pick each state's own group from ``[B, n, m]``."""
    return table.gather(-1, labels.unsqueeze(-1)).squeeze(-1)


class Term(ABC):
    """One divergence between a state's row and its group's centre."""

    origin: Tensor | None = None
    """What ``centred`` took from every row, ``[B, c, 1]``."""
    states: States | None = None
    """The names of the rows, if they came in a DataFrame."""

    def __init__(self, rows: Any) -> None:
        """Take a row for each state: a dense ``[..., n, c]`` or a sparse ``[n, c]``."""
        if isinstance(rows, Rows):
            self.rows, self.batch_shape = rows, torch.Size(rows.shape[:1] * (rows.shape[0] > 1))
        else:
            self.rows, self.batch_shape = read_table(rows, f"The table of a {type(self).__name__}")
        if is_instance(rows, "pandas", "DataFrame"):
            self.states = read_names(rows.index, f"the rows of a {type(self).__name__}")

    def with_rows(self, rows: Rows) -> Self:
        return type(self)(rows)

    def centred(self) -> Self:
        """Return a term with the same divergences that loses less to rounding."""
        return self

    @property
    @abstractmethod
    def offset(self) -> Tensor:
        """The part of a state's divergence that no centre changes, ``[B, n]``."""

    @abstractmethod
    def centres(self, sums: Tensor, alpha: Tensor) -> Tensor:
        """Return the best centres, ``[B, c, m]``."""

    @abstractmethod
    def costs(self, sums: Tensor, alpha: Tensor) -> Tensor:
        """Return each state's divergence from each centre, less ``offset``, ``[B, n, m]``."""

    @abstractmethod
    def kept(self, sums: Tensor, alpha: Tensor) -> Tensor:
        """Return ``[B, m]``: a group's distortion is its weighted ``offset`` less this."""

    @abstractmethod
    def linearise(self, sums: Tensor, alpha: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the map from a small shift of mass into groups to the fall in ``costs``."""

    @abstractmethod
    def merges(self, sums: Tensor, alpha: Tensor) -> Merges:
        """Return what merging groups adds to the distortion."""

    @abstractmethod
    def cavity_costs(self, weights: Tensor, n_groups: int) -> Callable[[Tensor], Tensor]:
        """Prepare the cost, per unit weight, of adding a state to each soft group that lacks it.

        The map takes the memberships of one or more partitions into ``n_groups``, side by side,
        ``[B, n, k]``. Each state's share is first taken out of every group. Costs may be estimates,
        and leave out a row constant.
        """

    def move_costs(self, weights: Tensor, n_groups: int) -> MoveCosts:
        """Prepare the same for one hard partition.

        The difference between two columns is the change in distortion that the move causes.
        """
        costs, ones = self.cavity_costs(weights, n_groups), torch.ones_like(weights)
        return lambda sums, alpha, labels: costs(membership(labels, ones, n_groups))

    def move_bounds(self, weights: Tensor, sums: Tensor, alpha: Tensor, labels: Tensor) -> Tensor:
        """Bound ``move_costs`` cheaply: from above at the state's own group, else from below."""
        return self.move_costs(weights, alpha.shape[1])(sums, alpha, labels)


class KLTerm(Term):
    """KL divergence between non-negative rows. A row's total scales its divergence."""

    @cached_property
    def totals(self) -> Tensor:
        return self.rows.row_sums()

    @cached_property
    def offset(self) -> Tensor:
        return self.rows.sums_of(plogp) - plogp(self.totals)

    def centres(self, sums: Tensor, alpha: Tensor) -> Tensor:
        return torch.div(sums, floored(sums.sum(1, keepdim=True)), out=room(sums))

    def costs(self, sums: Tensor, alpha: Tensor) -> Tensor:
        # The floor keeps 0 log 0 at 0 in a dense product, as it is in a sparse one.
        return self.rows.matmul(floored(self.centres(sums, alpha)).log_().neg_())

    def kept(self, sums: Tensor, alpha: Tensor) -> Tensor:
        return floored(self.centres(sums, alpha)).log_().mul_(sums).sum(1)

    def linearise(self, sums: Tensor, alpha: Tensor) -> Callable[[Tensor], Tensor]:
        sums = floored(sums)
        mass = sums.sum(1, keepdim=True)

        def respond(shift: Tensor) -> Tensor:
            change = self.rows.rmatmul(shift)
            drift = change.sum(1, keepdim=True).div_(mass).neg_()
            return self.rows.matmul(change.div_(sums).add_(drift))

        return respond

    def merges(self, sums: Tensor, alpha: Tensor) -> Merges:
        groups = DenseRows(sums).compact(most_filled=0.2).transpose()
        entries, mass = floored(groups.values), floored(sums.sum(1))
        # Hellinger distance: equal to the cost to second order, and never above it.
        roots = groups.with_values(entries.sqrt())
        overlap = roots.matmul(roots.values.mT if roots.values.ndim == 3 else floored(sums).sqrt_())
        overlap *= mass.rsqrt().unsqueeze(1) * mass.rsqrt().unsqueeze(2)
        bounds = (1 - overlap).clamp_(min=0).mul_(_pair_mass(mass)).mul_(2)

        def exact(partner: Tensor) -> Tensor:
            # Only the columns that both groups reach make the merge cheaper than naming it.
            naming = _mixing(mass, mass.gather(1, partner))
            cost = naming - groups.sum_rows(_mixing(entries, floored(groups.pick(sums, partner))))
            return cost.where(cost > 8 * torch.finfo(cost.dtype).eps * naming, 0)

        return Merges(bounds, exact)

    def cavity_costs(self, weights: Tensor, n_groups: int) -> Callable[[Tensor], Tensor]:
        return cavity_costs(self.rows, weights, n_groups)

    def move_costs(self, weights: Tensor, n_groups: int) -> MoveCosts:
        if self.rows.n_entries >= max(2**17, 128 * self.rows.shape[1]):
            return super().move_costs(weights, n_groups)  # Few entries sway their columns.
        rows = self.rows.to_sparse()
        entries = floored(rows.values * rows.by_row(weights))
        cell_rows, cell_columns, cell_entries = _distinct_entries(rows, entries)
        mass = floored(weights * self.totals).unsqueeze(-1)

        def costs(sums: Tensor, alpha: Tensor, labels: Tensor) -> Tensor:
            m = sums.shape[-1]
            present = floored(sums.view(-1, m).index_select(0, cell_columns))
            gains = cell_rows.matmul(_growth(present, cell_entries).unsqueeze(0))
            rest = floored(rows.pick(sums, labels).sub_(entries))
            stay = rows.sum_rows(_growth(rest, entries).mul_(rows.values))
            gains = gains.view(*labels.shape, m).scatter_(-1, labels[..., None], stay[..., None])
            return self._mass_costs(mass, sums, labels).sub_(gains)

        return costs

    def move_bounds(self, weights: Tensor, sums: Tensor, alpha: Tensor, labels: Tensor) -> Tensor:
        # With x at most the largest entry, log T + 1 - min(x / T, 1) is at most the growth at the
        # state's own group, and log(T + x / 2) + 1 is at least the growth at any other.
        largest, present = self.rows.column_maxima(weights).unsqueeze(-1), floored(sums)
        join = torch.add(present, largest, alpha=0.5).log_().add_(1)
        stay = present.log().sub_((largest / present).clamp_(max=1)).add_(1)
        join, stay = self.rows.matmul(torch.cat([join, stay], -1)).chunk(2, -1)
        gains = join.scatter(-1, labels.unsqueeze(-1), own(stay, labels).unsqueeze(-1))
        mass = floored(weights * self.totals).unsqueeze(-1)
        return self._mass_costs(mass, sums, labels).sub_(gains)

    def _mass_costs(self, mass: Tensor, sums: Tensor, labels: Tensor) -> Tensor:
        group_mass = floored(sums.sum(1))
        rest = floored(group_mass.gather(1, labels).unsqueeze(-1) - mass)
        costs = _growth(group_mass.unsqueeze(1), mass)
        costs.scatter_(-1, labels.unsqueeze(-1), _growth(rest, mass))
        return costs.mul_(self.totals.unsqueeze(-1))


class SquaredTerm(Term):
    """Squared Euclidean distance between feature rows. Scale the features to weight the term."""

    def centred(self) -> Self:
        """Measure each column from a typical entry: the squares of an offset would drown the rest.

        A column that holds a zero stays as it is, so that sparse rows stay sparse.
        """
        rows, (batch, n, _) = self.rows, self.rows.shape
        states = torch.arange(n, device=rows.device).expand(batch, -1)
        ones = rows.values.new_ones(batch, n, 1)
        full = rows.with_values(rows.values.ne(0).to(rows.dtype)).rmatmul(ones) == n
        sample = (states.unsqueeze(-1) == states[0, :: -(-n // 9)]).to(rows.dtype)
        origin = rows.rmatmul(sample).median(2, keepdim=True).values * full
        term = self.with_rows(rows.with_values(rows.values - rows.pick(origin, 0 * states)))
        term.origin = origin
        return term

    @cached_property
    def offset(self) -> Tensor:
        return self.rows.sums_of(torch.square)

    def centres(self, sums: Tensor, alpha: Tensor) -> Tensor:
        return sums / floored(alpha).unsqueeze(1)

    def costs(self, sums: Tensor, alpha: Tensor) -> Tensor:
        centres = self.centres(sums, alpha)
        return self.rows.matmul(-2 * centres).add_(centres.square().sum(1, keepdim=True))

    def kept(self, sums: Tensor, alpha: Tensor) -> Tensor:
        return self.centres(sums, alpha).mul_(sums).sum(1)

    def linearise(self, sums: Tensor, alpha: Tensor) -> Callable[[Tensor], Tensor]:
        centres, scale = self.centres(sums, alpha), 2 / floored(alpha).unsqueeze(1)

        def respond(shift: Tensor) -> Tensor:
            change = (self.rows.rmatmul(shift) - centres * shift.sum(1, keepdim=True)) * scale
            return self.rows.matmul(change).sub_((centres * change).sum(1, keepdim=True))

        return respond

    def merges(self, sums: Tensor, alpha: Tensor) -> Merges:
        centres, mass = self.centres(sums, alpha), _pair_mass(alpha)

        def exact(partner: Tensor) -> Tensor:
            others = centres.gather(2, partner.unsqueeze(1).expand_as(centres))
            distance = (others - centres).square_().sum(1)
            rounding = (16 * torch.finfo(distance.dtype).eps) ** 2 * centres.square().sum(1)
            return distance.where(distance > rounding, 0) * own(mass, partner)

        return Merges(torch.cdist(centres.mT, centres.mT).square_().mul_(mass), exact)

    def cavity_costs(self, weights: Tensor, n_groups: int) -> Callable[[Tensor], Tensor]:
        def costs(psi: Tensor) -> Tensor:
            mass = psi * weights.unsqueeze(-1)
            alpha = mass.sum(1, keepdim=True)
            distances = self.costs(self.rows.rmatmul(mass), alpha.squeeze(1))
            distances.add_(self.offset.unsqueeze(-1)).clamp_(min=0)
            # Without the state a centre lies further off. A state that is alone costs nothing.
            left = 1 - mass / floored(alpha)
            share = alpha / floored(alpha * left + weights.unsqueeze(-1))
            return distances.mul_(share.div_(left).where(left > 1e-5, 0))

        return costs


def _pair_mass(mass: Tensor) -> Tensor:
    a, b = mass.unsqueeze(-1), mass.unsqueeze(-2)
    return a * b / floored(a + b)


def _mixing(x: Tensor, y: Tensor) -> Tensor:
    """Return ``f(x + y) - f(x) - f(y)`` for ``f(x) = x log x``, free of cancellation."""
    small, large = x.minimum(y), x.maximum(y)
    ratio = floored(small / large)
    return ratio.log1p().mul_(small + large).sub_(ratio.log_().mul_(small))


def _growth(present: Tensor, added: Tensor) -> Tensor:
    """Return ``(f(T + x) - f(T)) / x`` for ``f(x) = x log x``, free of cancellation."""
    ratio = added / present
    step = ratio.log1p()
    return step.addcdiv_(step, ratio).add_(present.log())


def _distinct_entries(rows: SparseRows, entries: Tensor) -> tuple[SparseRows, Tensor, Tensor]:
    """Pool the entries of a column that agree within 2%, so that they share one logarithm.

    Returns the rows over these cells, each cell's column, and each cell's mean entry.
    """
    levels = entries.log2().mul_(-32).round_().clamp_(0, 2**15 - 1).long()
    keys, cell, size = torch.unique(
        levels.add_(rows.indices, alpha=2**15), return_inverse=True, return_counts=True
    )
    total = add_up(entries.double(), cell, len(keys))
    mean = (total / size).to(entries.dtype).unsqueeze(-1)
    return SparseRows(rows.indptr, cell, rows.values, len(keys)), keys >> 15, mean
