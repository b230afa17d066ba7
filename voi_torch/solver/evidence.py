"""Grouping rows of counts by Bayesian evidence, which also says how many groups there are.

This is the KL term with each state's sample count as its β and the centres integrated out. A row
holds several multinomials, each with a Dirichlet prior of mass 1 on the overall frequencies. The
total of each multinomial is one more column, with sign -1, so that every formula is one signed
sum over columns.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from voi_torch.chains.rows import SparseRows
from voi_torch.solver.schedule import noise
from voi_torch.solver.terms import floored

_LEVELS = 128


class CountMixture:
    """A mixture of multinomials over ``n`` rows of counts.

    Args:
        rows: Float64 counts ``[1, n, c]``, in which each multinomial's total is a column too.
        total_of: For each column, the column that holds its multinomial's total, ``[c]``.
    """

    def __init__(self, rows: SparseRows, total_of: Tensor) -> None:
        self.rows, self.counts = rows, rows.values
        self.state, self.column = rows.row_indices.long(), rows.indices.long()
        _, self.n_states, self.width = rows.shape
        overall = self._add(self.column, self.counts, self.width) + 1e-9
        self.prior = overall / overall[total_of]
        is_total = total_of == torch.arange(self.width, device=rows.device)
        self.sign = 1 - 2 * is_total.to(rows.dtype)
        self.mass = self._by_state(self.counts) / 2
        self.present = (self.mass > 0).to(rows.dtype)

    def posterior(self, labels: Tensor, n_groups: int) -> Tensor:
        """Return each state's log posterior over the groups, with itself left out, ``[n, m]``."""
        sums, sizes = self._gather(labels, n_groups)
        members, cell, column, count = self._cells
        present, sign = (sums + self.prior).T[column], self.sign[column, None]
        level = present.lgamma()
        join = (present + count).lgamma_().sub_(level).mul_(sign)
        stay = (present - count).maximum(self.prior[column, None]).lgamma_().sub_(level).mul_(-sign)
        scores = members.matmul(join.float()[None])[0].add_(sizes.log().float())
        stay = self._by_state(stay.flatten().index_select(0, self._key(cell, labels, n_groups)))
        stay += (sizes[labels] - 1).clamp_(min=1).log_()
        return scores.scatter_(1, labels[:, None], stay.float()[:, None]).log_softmax(1)

    def splits(
        self, labels: Tensor, n_groups: int, seed: int, n_steps: int = 6, n_updates: int = 8
    ) -> tuple[Tensor, Tensor]:
        """Cut every group in two. Return who leaves, ``[n]``, and the evidence gained, ``[m]``.

        The cut starts along the top singular vector. The gain is the variational bound, which
        credits a cut for the states that it leaves undecided.
        """
        m, size = n_groups, n_groups * self.width
        sums, sizes = self._gather(labels, m)
        key = labels.index_select(0, self.state).mul_(self.width).add_(self.column)

        def collect(shares: Tensor) -> Tensor:
            entries = shares.index_select(0, self.state).mul_(self.counts)
            return self._add(key, entries, size).view(m, -1)

        def score(table: Tensor) -> Tensor:
            return self._by_state(
                (table * self.sign).flatten().index_select(0, key).mul_(self.counts)
            )

        direction = noise(self.mass, (self.n_states,), seed, stream=7).sub_(0.5)
        damped = self.mass + self.mass.mean()
        for _ in range(n_steps):
            direction = score(collect(direction) / (sums + 2)) / damped
            spread = self._add(labels, direction.square(), m) / sizes.clamp(min=1)
            direction /= floored(spread).sqrt_()[labels]
        shares = direction.mul_(2).sigmoid_()
        for update in range(n_updates + 1):
            leaving = collect(shares)
            staying = (sums - leaving).clamp_(min=0)
            n_leaving = self._add(labels, shares * self.present, m)
            if update < n_updates:
                odds = score(((leaving + self.prior) / (staying + self.prior)).log_())
                odds += ((n_leaving + 1) / (sizes - n_leaving + 1)).log_()[labels]
                shares = odds.sigmoid_()
        entropy = torch.special.entr(shares) + torch.special.entr(1 - shares)
        gain = self._add(labels, entropy * self.present, m) - self._evidence(sums, sizes)
        gain += self._evidence(leaving, n_leaving) + self._evidence(staying, sizes - n_leaving)
        side = shares > 0.5
        n_leaving = self._add(labels, side * self.present, m)
        return side, gain.masked_fill_((n_leaving == 0) | (n_leaving == sizes), -math.inf)

    def merges(self, labels: Tensor, n_groups: int, n_tried: int = 4) -> tuple[Tensor, Tensor]:
        """Return each group's best partner and the log evidence that merging gains, ``[m]``."""
        sums, sizes = self._gather(labels, n_groups)
        roots = (sums * (self.sign > 0)).sqrt_()
        roots /= floored(roots.norm(dim=1, keepdim=True))
        likeness = (roots @ roots.T).fill_diagonal_(-1)
        partners = likeness.topk(min(n_tried, n_groups - 1)).indices
        alone = self._evidence(sums, sizes)
        together = self._evidence(sums[:, None] + sums[partners], sizes[:, None] + sizes[partners])
        gain, choice = (together - alone[:, None] - alone[partners]).max(1)
        return partners.gather(1, choice[:, None])[:, 0], gain

    def _evidence(self, sums: Tensor, sizes: Tensor) -> Tensor:
        """Return the log evidence of groups, with their Chinese-restaurant prior."""
        fit = (sums + self.prior).lgamma_().sub_(self.prior.lgamma()) @ self.sign
        return fit + sizes.clamp(min=1).lgamma_()

    @cached_property
    def _cells(self) -> tuple[SparseRows, Tensor, Tensor, Tensor]:
        """Pool the entries of a column that nearly agree, so that they share one log-gamma."""
        level = self.counts.log1p().mul_(8).round_().clamp_(max=_LEVELS - 1).long()
        key = level.add_(self.column, alpha=_LEVELS)
        exact = self.counts > 30  # A rounded large count would outweigh the evidence.
        used = torch.zeros(self.width * _LEVELS, dtype=torch.bool, device=key.device)
        used[key[~exact]] = True
        n_pooled = int(used.sum())
        cell = torch.where(exact, exact.cumsum(0) + n_pooled, used.cumsum(0)[key]) - 1
        column = torch.cat([used.nonzero()[:, 0] // _LEVELS, self.column[exact]])
        ones = torch.ones_like(self.counts)
        count = self._add(cell, self.counts, len(column)) / self._add(cell, ones, len(column))
        members = SparseRows(self.rows.indptr, cell, ones.float(), len(column))
        return members, cell, column, count[:, None]

    def _gather(self, labels: Tensor, n_groups: int) -> tuple[Tensor, Tensor]:
        key = labels.index_select(0, self.state).mul_(self.width).add_(self.column)
        sums = self._add(key, self.counts, n_groups * self.width).view(n_groups, -1)
        return sums, self._add(labels, self.present, n_groups)

    def _key(self, cell: Tensor, labels: Tensor, n_groups: int) -> Tensor:
        return labels.index_select(0, self.state).add_(cell, alpha=n_groups)

    def _by_state(self, entries: Tensor) -> Tensor:
        return self.rows.sum_rows(entries)[0]

    @staticmethod
    def _add(keys: Tensor, values: Tensor, size: int) -> Tensor:
        return values.new_zeros(size).scatter_add_(0, keys, values)
