"""What the solver works on: state weights and a list of terms."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from voi_torch.chains.memory import room
from voi_torch.chains.rows import Rows
from voi_torch.chains.scatter import add_up
from voi_torch.solver.terms import Merges, Term


class Groups(NamedTuple):
    """The statistics of ``m`` groups. ``alpha == 0`` marks a free slot."""

    alpha: Tensor
    """Group masses, ``[B, m]``."""
    sums: tuple[Tensor, ...]
    """For each term, the weighted sum of each group's rows, ``[B, c, m]``."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Groups:
        """Apply a function of the group axis, taking and giving ``[B, any, groups]``."""
        alpha = function(self.alpha.unsqueeze(1)).squeeze(1)
        return Groups(alpha, tuple(function(sums) for sums in self.sums))


def total(parts: Iterable[Tensor]) -> Tensor:
    """Add up fresh tensors, in place."""
    return reduce(Tensor.add_, parts)


class Problem:
    """A batch of ``B`` aggregation problems over ``n`` states each.

    Args:
        weights: State weights that sum to 1, ``[n]`` or ``[B, n]``, of the terms' dtype.
        terms: The divergences, which are added up.
    """

    def __init__(self, weights: Tensor, terms: Sequence[Term]) -> None:
        self.weights = weights if weights.ndim == 2 else weights.unsqueeze(0)
        self.terms = tuple(terms)
        self.batch, self.n_states = self.weights.shape

    @property
    def n_entries(self) -> int:
        """Stored entries per member of the batch."""
        return sum(term.rows.n_entries for term in self.terms)

    def to(self, dtype: torch.dtype) -> Problem:
        if dtype == self.weights.dtype:
            return self
        return self._map(self.weights.to(dtype), lambda rows: rows.to(dtype))

    def narrowed(self) -> Problem:
        """Return it in float32, unless some weights are too light for that to notice."""
        faint = (self.weights > 0) & (self.weights < 1e-6 / self.n_states)
        return self.to(torch.float64 if faint.any() else torch.float32)

    def select(self, members: Tensor) -> Problem:
        """Return these members, whose indices are distinct and in order."""
        if len(members) == self.batch:
            return self
        return self._map(self.weights[members], lambda rows: rows.select(members))

    def _map(self, weights: Tensor, function: Callable[[Rows], Rows]) -> Problem:
        return Problem(weights, [term.with_rows(function(term.rows)) for term in self.terms])

    def gather(self, labels: Tensor, n_groups: int) -> Groups:
        """Return the groups of a hard partition, ``[B, n]``."""
        sums = tuple(term.rows.group_sums(labels, self.weights, n_groups) for term in self.terms)
        return Groups(group_totals(self.weights, labels, n_groups), sums)

    def gather_soft(self, psi: Tensor) -> Groups:
        """Return the groups of a soft partition, ``[B, n, m]``: the updates of α and Θ."""
        mass = torch.mul(psi, self.weights.unsqueeze(-1), out=room(psi))
        return Groups(mass.sum(1), tuple(term.rows.rmatmul(mass) for term in self.terms))

    def whole(self) -> Groups:
        """Return all the states as one group."""
        return self.gather_soft(torch.ones_like(self.weights).unsqueeze(-1))

    def each(self, groups: Groups) -> Iterator[tuple[Term, Tensor]]:
        return zip(self.terms, groups.sums, strict=True)

    def offset(self) -> Tensor:
        """Return what ``costs`` leaves out of each state's divergence, ``[B, n]``."""
        return reduce(torch.add, (term.offset for term in self.terms))

    def costs(self, groups: Groups) -> Tensor:
        """Return ``g`` less a row constant, ``[B, n, m]``. Free slots have a finite, idle cost."""
        return total(term.costs(sums, groups.alpha) for term, sums in self.each(groups))

    def kept(self, groups: Groups) -> Tensor:
        """Return ``[B, m]``, whose sum rises by as much as the distortion falls."""
        return total(term.kept(sums, groups.alpha) for term, sums in self.each(groups))

    def score(self, groups: Groups) -> Tensor:
        """Return the sum of ``kept``, ``[B]``, for comparing partitions."""
        return self.kept(groups).sum(-1, dtype=torch.float64)

    def distortion(self, groups: Groups) -> Tensor:
        """Return D at the best centres for these groups, ``[B]``."""
        most = (self.weights * self.offset()).sum(-1, dtype=torch.float64)
        return (most - self.score(groups)).clamp_(min=0).to(self.weights.dtype)

    def merges(self, groups: Groups) -> Merges:
        """Add up the terms' costs of merging. The bound is infinite where there is no pair."""
        parts = [term.merges(sums, groups.alpha) for term, sums in self.each(groups)]
        bounds, free = total(part.bounds for part in parts), groups.alpha == 0
        bounds.masked_fill_(free.unsqueeze(1) | free.unsqueeze(2), torch.inf)
        bounds.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        return Merges(bounds, lambda partner: total(part.exact(partner) for part in parts))

    def linearise(self, groups: Groups) -> Callable[[Tensor], Tensor]:
        """Return the update's response to a shift of mass, whose eigenvalues are ``1 / β_c``."""
        parts = [term.linearise(sums, groups.alpha) for term, sums in self.each(groups)]
        return lambda shift: total(part(shift) for part in parts)


def suits_float32(strengths: Tensor) -> bool:
    """Say whether splits with these ``1 / β_c`` stand well clear of float32's rounding."""
    return bool(((strengths > 1e-3) & (strengths < 1e6)).all())


def group_totals(values: Tensor, labels: Tensor, n_groups: int) -> Tensor:
    """Add up one number per state within each group, giving ``[B, n_groups]``."""
    return add_up(values.double(), labels, n_groups).to(values.dtype)
