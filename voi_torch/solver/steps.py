"""An MDP's counts: the terms that hold them, and the mixture that they make."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, SparseRows, membership, row_starts
from voi_torch.chains.states import read_count
from voi_torch.solver.mixture import Mixture
from voi_torch.solver.problem import group_totals
from voi_torch.solver.terms import KLTerm
from voi_torch.solver.updates import normalised_exp_

#: An action leads to few groups, so the prior favours sparse rows.
_PRIOR_MASS = 1.0


class CountTerm(KLTerm):
    """How often each outcome followed each action, in column ``outcome * n_actions + action``."""

    def __init__(self, rows: Any, n_actions: int = 1) -> None:
        super().__init__(rows)
        self.n_actions = read_count(n_actions, "n_actions", least=1)
        if self.rows.shape[2] % self.n_actions:
            raise ValueError(
                f"{self.rows.shape[2]} columns do not divide among {n_actions} actions. "
                "Pass one column for each outcome and action."
            )

    def with_rows(self, rows: Rows) -> Self:
        return type(self)(rows, self.n_actions)


class StepTerm(CountTerm):
    """Counts whose first ``n`` outcomes are the next states. Any others end the episode."""


class Steps:
    """The entries of count terms, ready to be added up by the group of the ``other`` state.

    The ``fixed`` columns come first and hold the outcomes that are no state. The ``repeated``
    columns follow once for each group. Both name the multinomial of each column.
    ``own`` says of each multinomial whether it counts a state's own steps, and not its arrivals.
    """

    def __init__(self, terms: Sequence[CountTerm]) -> None:
        self.terms, own = terms, []
        self.shape = batch, n = terms[0].rows.shape[:2]
        self.fixed = self.repeated = torch.arange(0, device=terms[0].rows.device)
        self.n_parts = 0
        entries: list[tuple[Tensor, ...]] = []
        for term in terms:
            rows, k = term.rows.to_sparse(), term.n_actions
            state, column = rows.row_indices.long(), rows.indices.long() % rows.shape[2]
            first = n * k if isinstance(term, StepTerm) else 0
            moves, action = column < first, column % k
            other = torch.where(moves, column // k + state // n * n, batch * n)
            place = torch.where(
                moves, action + len(self.repeated), column - first + len(self.fixed)
            )
            entries.append((state, other, place, action + self.n_parts, rows.values))
            actions = torch.arange(k, device=rows.device) + self.n_parts
            self.fixed = torch.cat([self.fixed, actions.repeat((rows.shape[2] - first) // k)])
            self.n_parts += k
            own += [True] * k + [False] * (first > 0)
            if first:
                # The group and the action by which a state was reached are one more multinomial.
                arrivals = (
                    other,
                    state,
                    place + k,
                    torch.full_like(state, self.n_parts),
                    rows.values,
                )
                entries.append(tuple(x[moves] for x in arrivals))
                reached = torch.full_like(actions, self.n_parts)
                self.repeated = torch.cat([self.repeated, actions, reached])
                self.n_parts += 1
        self.state, self.other, self.place, part, counts = map(
            torch.cat, zip(*entries, strict=True)
        )
        self.counts = counts.float().unsqueeze(0)
        cell = part.add_(self.state, alpha=self.n_parts).unsqueeze(0)
        self.totals = group_totals(self.counts, cell, batch * n * self.n_parts).view(batch, n, -1)
        self.seen = self.totals.any(-1).float()
        self.own = self.seen.new_tensor(own)

    def select(self, members: Tensor) -> Steps:
        """Return these members of the batch, whose indices are distinct and in order."""
        if len(members) == self.shape[0]:
            return self
        return Steps([term.with_rows(term.rows.select(members)) for term in self.terms])

    @cached_property
    def moves(self) -> StepTerm | None:
        """The first term that has next states, if any does."""
        return next((term for term in self.terms if isinstance(term, StepTerm)), None)

    @cached_property
    def links(self) -> SparseRows:
        """The counts of ``moves`` from state to state, under any action."""
        assert self.moves is not None
        (batch, n), rows, k = self.shape, self.moves.rows.to_sparse(), self.moves.n_actions
        state, outcome = rows.row_indices.long(), rows.indices.long() % rows.shape[2] // k
        kept = (outcome < n).nonzero().squeeze(1)
        return _tabulate(state[kept] * n + outcome[kept], rows.values[kept].float(), batch, n, n)

    def by_group(self, labels: Tensor, m: int) -> tuple[SparseRows, Tensor]:
        """Return the ``rows`` and the ``parts`` of the mixture with these ``m`` groups."""
        batch, n = self.shape
        part = torch.cat([self.fixed, self.repeated.repeat(m)])
        c = len(part)
        starts = labels.flatten() * len(self.repeated) + len(self.fixed)
        keys = torch.nn.functional.pad(starts, (0, 1)).index_select(0, self.other).add_(self.place)
        parts = membership(part, torch.ones_like(part, dtype=self.counts.dtype), self.n_parts).T
        return _tabulate(keys.add_(self.state, alpha=c), self.counts[0], batch, n, c), parts


def _tabulate(cells: Tensor, counts: Tensor, batch: int, n: int, c: int) -> SparseRows:
    """Add up counts by their places in a flattened ``[batch, n, c]``."""
    cells, places = cells.unique(return_inverse=True)
    counts, row = group_totals(counts, places, len(cells)), cells // c
    columns = cells.sub_(row - row // n, alpha=c)
    return SparseRows(row_starts(row, batch * n), columns, counts, c, batch)


class StepMixture(Mixture):
    """Describes each state by its steps to and from the likeliest groups of ``psi``.

    A state has far fewer steps than there are groups and actions, so its row is sparse.
    """

    def __init__(self, steps: Steps, psi: Tensor) -> None:
        self.steps, self.labels, m = steps, psi.max(-1).indices, psi.shape[-1]
        hard = membership(self.labels, torch.ones_like(steps.seen), m)
        super().__init__(*steps.by_group(self.labels, m), steps.seen, hard, _PRIOR_MASS)

    def posterior(self) -> Tensor:
        """Take each state out of its group first, where its own few counts would hold it."""
        rows, labels, own_totals = self.rows, self.labels, self.steps.totals
        sums, sizes = self.groups.sums[0], self.groups.alpha.gather(1, labels)
        # A state that is alone stays in. The evidence of a merge decides what becomes of it.
        out = self.weights * (sizes > 1)
        cells = rows.pick(sums, labels).sub_(rows.values * rows.by_row(out)).clamp_(min=0)
        cells += rows.pick(self.prior, torch.zeros_like(labels))
        totals = (self.parts @ sums).mT.gather(1, labels.unsqueeze(-1).expand_as(own_totals))
        totals.sub_(own_totals * out.unsqueeze(-1)).clamp_(min=0).add_(self.prior_mass)
        stay = rows.sum_rows(cells.log_().mul_(rows.values)) + (sizes - out).log_()
        stay -= totals.log_().mul_(own_totals).sum(-1)
        return normalised_exp_(
            self.log_odds().scatter_(2, labels.unsqueeze(-1), stay.unsqueeze(-1))
        )
