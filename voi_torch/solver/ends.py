"""Keep the states where journeys end in groups of their own."""

from collections.abc import Callable

from torch import Tensor

from voi_torch.solver.choice import Choice
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.regroup import close_gaps, merge_down
from voi_torch.solver.search import place_weightless


class Ends:
    """Shares the groups between the ends of journeys and the ordinary states.

    Distortion alone would put a state that mostly leads to an end in that end's group, which then
    no longer absorbs, and would merge rare ends.

    Args:
        problem: The chain, in which the ends absorb.
        marked: The ends, ``[B, n]``. Every member has equally many, and all have weight.
        capacity: The most groups in all.
        fill: Whether the ordinary states would use every group that they are offered.

    Attributes:
        others: The problem in which the ends have no weight.
        budget: The most groups for the ordinary states.
    """

    def __init__(self, problem: Problem, marked: Tensor, capacity: int, fill: bool) -> None:
        self.marked, self.capacity, self.count = marked, capacity, int(marked[0].sum())
        self.problem, self.others, self.budget, self.fill = problem, problem, capacity, fill
        if self.count:
            weights = problem.weights * ~marked
            self.others = Problem(weights / weights.sum(1, keepdim=True), problem.terms)
            spare = capacity - (self.count if fill else 1)
            self.budget = spare if spare > 0 else capacity - capacity // 2

    def select(self, members: Tensor) -> "Ends":
        return Ends(self.problem.select(members), self.marked[members], self.capacity, self.fill)

    def around(
        self, fit: Callable[[Problem, int, Tensor | None], Choice], start: Tensor | None
    ) -> Choice:
        """Call ``fit(problem, n_groups, start)`` for the ordinary states, and add the ends."""
        if not self.count:
            return fit(self.others, self.budget, start)
        found = fit(self.others, self.budget, None if start is None else self._ordinary(start))
        return found._replace(labels=self.attach(found.labels))

    def attach(self, labels: Tensor) -> Tensor:
        """Give each end a new group. If those run out, the lightest ends share the last."""
        if not self.count:
            return labels
        labels = self._ordinary(labels)
        rank = (self.problem.weights * self.marked).argsort(descending=True, stable=True).argsort()
        own = (labels.amax(1, keepdim=True) + 1 + rank).clamp_(max=self.capacity - 1)
        return own.where(self.marked, labels)

    def _ordinary(self, labels: Tensor) -> Tensor:
        """Number the groups of the ordinary states without gaps, within their budget."""
        m = int(labels.max()) + 1
        alpha = group_totals(self.others.weights, labels, m)
        labels = labels.where(alpha.gather(1, labels) > 0, place_weightless(self.others, labels, m))
        if alpha.count_nonzero(1).max() <= self.budget:
            return close_gaps(alpha).gather(1, labels)
        return merge_down(self.others, labels, m, self.budget)
