"""Keep the states where journeys end in groups of their own."""

from collections.abc import Callable

import torch
from torch import Tensor

from voi_torch.chains.rows import membership
from voi_torch.chains.scatter import running_totals
from voi_torch.solver.choice import Choice
from voi_torch.solver.free_energy import Trace
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.regroup import close_gaps, merge_down
from voi_torch.solver.search import place_weightless
from voi_torch.solver.terms import floored, plogp


class Ends:
    """Shares the groups between the ends of journeys and the ordinary states.

    Distortion alone would put a state that mostly leads to an end in that end's group, which then
    no longer absorbs, and would merge rare ends. So hard and soft fits alike see only the ordinary
    states, and each end is then put wholly in a group that holds none of those.

    With ``w`` the weight of the ordinary states, ``D = w D' + D_ends`` and ``I = w I' + H``, where
    ``H`` is the entropy of "ordinary, or which group of ends". So β keeps its meaning.

    Args:
        problem: The chain, in which the ends absorb.
        marked: The ends, ``[1, n]``. A batch has none.
        capacity: The most groups in all.
        budget: The most groups for the ordinary states; below ``capacity`` if there are ends.

    Attributes:
        others: The problem in which the ends have no weight.
        slots: The most groups for the ends.
        limit: The bound on ``I'``, if there is one.
    """

    def __init__(self, problem: Problem, marked: Tensor | None, capacity: int, budget: int) -> None:
        self.problem, self.others, self.capacity, self.budget = problem, problem, capacity, budget
        self.marked = problem.weights < 0 if marked is None else marked
        self.exist, self.slots = marked is not None, 0
        self.limit: float | None = None
        if self.exist:
            weights = problem.weights * ~self.marked
            self.share, self.slots = weights.sum(1, keepdim=True), int(self.marked.sum())
            self.others = Problem(weights / self.share, problem.terms)

    def select(self, members: Tensor) -> Ends:
        if len(members) == self.problem.batch:
            return self
        return Ends(self.problem.select(members), None, self.capacity, self.budget)

    def pay(self, limit: float) -> bool:
        """Keep as many ``slots`` as a bound on I pays for, and leave the rest of it in ``limit``.

        Says whether the bound is enough to tell the ends from the ordinary states.
        """
        # Leave room for the rounding of the information that is reported.
        limit -= 16 * torch.finfo(self.problem.weights.dtype).eps * (1 + limit)
        if not self.exist:
            self.limit = max(limit, 0)
            return True
        weights = (self.problem.weights * self.marked)[0].double().sort(descending=True).values
        weights = weights[: self.slots]
        own, pooled = plogp(weights), plogp(running_totals(weights.flip(0)).flip(0))
        left = limit + plogp(self.share[0].double()) + running_totals(own) - own + pooled
        self.slots = min(int((left >= 0).sum()), self.capacity - self.budget)
        self.limit = float(left[self.slots - 1] / self.share)
        return self.slots > 0

    def around(
        self, fit: Callable[[Problem, int, Tensor | None], Choice], start: Tensor | None
    ) -> Choice:
        """Call ``fit(problem, n_groups, start)`` for the ordinary states, and add the ends."""
        found = fit(self.others, self.budget, None if start is None else self.detach(start))
        return found._replace(labels=self.attach(found.labels))

    def detach(self, partition: Tensor) -> Tensor:
        """Keep only the ordinary states' groups of labels or a ``psi``, within their budget."""
        if not self.exist:
            return partition
        if partition.ndim == 3:
            psi = partition[..., self._ordinary_groups(partition)]
            if psi.shape[-1] > self.budget:
                return self.detach(partition.argmax(-1))
            return psi / floored(psi.sum(-1, keepdim=True))
        labels, m = partition, int(partition.max()) + 1
        alpha = group_totals(self.others.weights, labels, m)
        labels = labels.where(alpha.gather(1, labels) > 0, place_weightless(self.others, labels, m))
        if alpha.count_nonzero(1).max() <= self.budget:
            return close_gaps(alpha).gather(1, labels)
        return merge_down(self.others, labels, m, self.budget)

    def attach(self, partition: Tensor) -> Tensor:
        """Give each end a new group. If those run out, the lightest ends share the last."""
        if not self.exist:
            return partition
        partition = self.detach(partition)
        m = partition.shape[-1] if partition.ndim == 3 else int(partition.max()) + 1
        width = min(self.capacity, m + self.slots)
        rank = (self.problem.weights * self.marked).argsort(descending=True, stable=True).argsort()
        own = (m + rank).clamp_(max=width - 1)
        if partition.ndim == 2:
            return own.where(self.marked, partition)
        psi = torch.nn.functional.pad(partition, (0, width - m)) * ~self.marked.unsqueeze(-1)
        return psi + membership(own, self.marked.to(psi.dtype), width)

    def in_order_of(self, psi: Tensor, start: Tensor) -> Tensor:
        """Move the ends' groups of an attached ``psi`` back to their places in ``start``."""
        if not self.exist:
            return psi
        if start.ndim == 2:
            start = membership(start, torch.ones_like(psi[..., 0]), int(start.max()) + 1)
        k, m = start.shape[-1], len(self._ordinary_groups(psi))
        fresh = torch.arange(k, k + m, device=psi.device)
        places = torch.cat([self._ordinary_groups(start), fresh])[:m]
        overlap = psi[0, :, m:].T @ (start[0] * self.problem.weights.T).to(psi.dtype)
        # An end that has only now been parted from other states comes last.
        known = overlap.argmax(1)
        known = known.masked_fill((known.unsqueeze(1) == places).any(1), k + m)
        return psi[..., torch.cat([places, known]).argsort(stable=True)]

    def whole_trace(self, trace: Trace, psi: Tensor, beta: Tensor, with_entropy: bool) -> Trace:
        """Turn the trace of the ordinary states into that of all, given the attached ``psi``."""
        if not self.exist:
            return trace
        weights = self.problem.weights * self.marked
        alone = Problem(weights, self.problem.terms)
        groups = alone.gather_soft(psi.to(weights.dtype))
        distortion = alone.distortion(groups).unsqueeze(1)
        nats = -plogp(torch.cat([self.share, groups.alpha], 1)).sum(1, keepdim=True)
        added = distortion + with_entropy * nats / beta.unsqueeze(1), distortion, 0 * nats
        return Trace(*(self.share * x + y for x, y in zip(trace, added, strict=True)))

    def _ordinary_groups(self, psi: Tensor) -> Tensor:
        """Return the columns of ``psi`` in which an ordinary state has weight."""
        return (self.others.weights.to(psi.dtype) @ psi[0])[0].nonzero().squeeze(1)
